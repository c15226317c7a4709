"""Make nano from nothing: first its VAE, then its transformer and word vectors.

Both see only ordinary sRGB renderings of the scenes, so nano knows as little of HDR as FLUX does, and what a LoRA then
teaches it is the paper's experiment in small. The result is a folder in the hub's layout.

    python train.py --task pretrain-vae --out runs/nano-vae
    python train.py --task pretrain --weights runs/nano-vae --out runs/nano
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import backbones
import checkpoint
import files
import flux_model
import hdr_data
import text_encoder
import tokenizer
import vae
from backbones import Text
from hdr_data import Scene
from latent_recipes import LatentRecipe, TuneVAE, open_backbone
from trainer import Batch, Settings

VAE = vae.Config((16, 32, 64), 1, 8, 8, scaling_factor=1.0, use_quant_conv=False, use_post_quant_conv=False)
TRANSFORMER = flux_model.Config(
    in_channels=32,
    num_layers=1,
    num_single_layers=6,
    num_attention_heads=6,
    attention_head_dim=32,
    joint_attention_dim=64,
    pooled_projection_dim=64,
    guidance_embeds=False,
    axes_dims_rope=(4, 14, 14),
)


def save_part(folder: Path, part: backbones.Part, network: Any) -> None:
    files.write(folder / part.folder / "config.json", json.dumps(asdict(network.config), indent=2).encode())
    tensors = checkpoint.export(network, part.layout, torch.float16)
    checkpoint.write(folder / part.folder / f"{part.stem}.safetensors", tensors, {})


class PretrainVAE(TuneVAE):
    from_scratch = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, vae.VAE(VAE))

    def picture(self, view: Tensor, rng: np.random.Generator) -> Tensor:
        return 2 * hdr_data.render_ldr(view, rng, night=rng.random() < 0.2) - 1

    def penalty(self, mean: Tensor, std: Tensor) -> Tensor:
        """A little KL divergence from the unit Gaussian, which keeps the latents near the size of the flow's noise."""
        return 0.003 * ((mean**2 + std**2 - 1) / 2 - std.log()).mean()

    def save(self, folder: Path) -> None:
        save_part(folder, backbones.VAE, self.vae)


class Pretrain(LatentRecipe):
    from_scratch = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, open_backbone(replace(settings, dtype="float32")))  # trained weights are float32
        words = {
            word for scene in self.cache.scenes() for caption in scene.captions for word in tokenizer.words(caption)
        }
        self.words = text_encoder.Words(text_encoder.WordsConfig(tuple(sorted(words))))
        self.network = flux_model.Flux(TRANSFORMER)
        m = self.network.modulation
        for layer in (*m.text, *m.image, *m.single, m.last, self.network.image_out):
            for weight in layer.parameters():
                nn.init.zeros_(weight)  # every gate starts shut, so every block starts as the identity
        self.to(settings.device)
        self.backbone.denoiser = self.network

    def caption(self, scene: Scene, rng: np.random.Generator) -> Batch:
        """Words are dropped at random, so that short prompts work, and the empty one that guidance needs."""
        words = tokenizer.words(scene.captions[rng.integers(len(scene.captions))]) if scene.captions else []
        keep = rng.choice([0.0, 0.5, 1.0], p=[0.1, 0.45, 0.45])
        kept, config = " ".join(word for word in words if rng.random() < keep), self.words.config
        return {"ids": torch.tensor(tokenizer.word_ids(kept, config.vocabulary, config.length))}

    def text(self, batch: Batch) -> Text:
        return Text(*self.words(batch["ids"]))

    def show(self, picture: Tensor) -> Tensor:
        return (picture.clamp(-1, 1) + 1) / 2

    def preview(self) -> Tensor:
        backbone = self.backbone
        backbone.no_prompt = self.text(
            {"ids": torch.zeros(1, self.words.config.length, dtype=torch.long, device=backbone.device)}
        )
        return super().preview()

    def save(self, folder: Path) -> None:
        save_part(folder, backbones.VAE, self.backbone.vae)
        save_part(folder, backbones.TRANSFORMER, self.network)
        save_part(folder, backbones.WORDS, self.words)
