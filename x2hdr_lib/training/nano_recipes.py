"""Make nano from nothing: first its VAE, then its transformer and word vectors.

Both see only ordinary sRGB renderings of the scenes, so nano knows as little of HDR as FLUX does, and what a LoRA then
teaches it is the paper's experiment in small. The result is a folder in the hub's layout.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import flux_model
import sd15_model
from x2hdr_lib.models import model_parts, speedups, text_encoder, tokenizer
from x2hdr_lib.models.backbones import Text
from x2hdr_lib.pictures import rgb
from x2hdr_lib.training import simulate
from x2hdr_lib.training.latent_recipes import LatentRecipe, TuneVAE
from x2hdr_lib.training.recipe import Batch, Recipe
from x2hdr_lib.training.simulate import gaussian
from x2hdr_lib.training.train_settings import Settings

VAE = sd15_model.VAEConfig(
    block_out_channels=(16, 32, 64),
    layers_per_block=1,
    latent_channels=8,
    norm_num_groups=8,
    scaling_factor=1.0,
    use_quant_conv=False,
    use_post_quant_conv=False,
)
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


class PretrainVAE(TuneVAE):
    from_scratch = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, sd15_model.VAE(VAE))

    def picture(self, view: Tensor, rng: np.random.Generator) -> Tensor:
        return 2 * simulate.render_ldr(view, rng, night=rng.random() < 0.2) - 1

    def penalty(self, mean: Tensor, std: Tensor) -> Tensor:
        """A little KL divergence from the unit Gaussian, which keeps the latents near the size of the flow's noise."""
        return 0.003 * ((mean**2 + std**2 - 1) / 2 - std.log()).mean()

    def save(self, folder: Path) -> None:
        model_parts.VAE.write(folder, self.vae)


class Pretrain(LatentRecipe):
    from_scratch = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.backbone.dtype = torch.float32  # as trained weights are
        self.cache.encode_pictures(lambda srgb, _: self.backbone.vae.encode(2 * srgb[None].to(settings.device) - 1))
        captions = " ".join(caption for scene in self.cache.scenes() for caption in scene.captions)
        self.words = text_encoder.Words(text_encoder.WordsConfig(tuple(sorted(tokenizer.words(captions)))))
        self.network = flux_model.Flux(TRANSFORMER)
        gates = self.network.modulation
        for layer in (*gates.text, *gates.image, *gates.single, gates.last, self.network.image_out):
            for weight in layer.parameters():
                nn.init.zeros_(weight)  # every gate starts shut, so every block starts as the identity
        self.to(settings.device)
        speedups.apply(self.network)
        self.backbone.denoiser = self.network

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        """Words are dropped at random, so that short prompts work, and the empty one that guidance needs."""
        scene, mean, std = self.cache.pick(rng, held_out)
        (x0,) = mean + std * gaussian(rng, mean.shape)
        (t,) = self.backbone.objective.training_times(torch.tensor([rng.uniform(1e-6, 1 - 1e-6)]), x0[None])
        noise = gaussian(rng, x0.shape)
        words = tokenizer.words(scene.captions[rng.integers(len(scene.captions))]) if scene.captions else []
        keep = rng.choice([0.0, 0.5, 1.0], p=[0.1, 0.45, 0.45])
        ids = self.ids(" ".join(word for word in words if rng.random() < keep))
        return {"x0": x0, "t": t, "noise": noise, "ids": ids}

    def forward(self, batch: Batch) -> Tensor:
        velocity = self.backbone.velocity(Text(*self.words(batch["ids"])), None, guidance=1)
        return self.backbone.objective.loss(velocity, batch["x0"], batch["noise"], batch["t"]).mean()

    def ids(self, prompt: str) -> Tensor:
        return torch.tensor(tokenizer.word_ids(prompt, self.words.config.vocabulary, self.words.config.length))

    def text(self, caption: str) -> Text:
        return Text(*(x[0] for x in self.words(self.ids(caption)[None].to(self.backbone.device))))

    def show(self, picture: Tensor) -> tuple[Tensor, str]:
        return rgb.from_signed(picture), ""

    def preview(self) -> Tensor:
        self.backbone.no_prompt = Text(*(x[None] for x in self.text("")))  # it is learned too
        return super().preview()

    def save(self, folder: Path) -> None:
        model_parts.VAE.write(folder, self.backbone.vae)
        model_parts.TRANSFORMER.write(folder, self.network)
        model_parts.WORDS.write(folder, self.words)


RECIPES: dict[str, type[Recipe]] = {"pretrain-vae": PretrainVAE, "pretrain": Pretrain}
