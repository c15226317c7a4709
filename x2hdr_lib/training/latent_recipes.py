"""Recipes on a backbone: what the LoRA of train.py shares with nano's pretraining, and the VAE's fine-tuning."""

from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import lora
import pu21
from sd15_model import VAE
from x2hdr_lib.models import checkpoint, layouts, lora_files, memory, prompts
from x2hdr_lib.models.backbones import BACKBONES, Backbone, Text
from x2hdr_lib.pictures import hdr_io, render, rgb, tonal_range
from x2hdr_lib.training import batches, figures, hdr_data
from x2hdr_lib.training.latent_cache import Cache
from x2hdr_lib.training.recipe import Batch, Recipe
from x2hdr_lib.training.simulate import gaussian
from x2hdr_lib.training.train_settings import TRAINED_FOR, Settings

PREVIEW_STEPS = 20


def open_backbone(settings: Settings) -> Backbone:
    device, dtype = torch.device(settings.device), getattr(torch, settings.dtype)
    backbone = BACKBONES[settings.model](settings.weights, device, dtype, settings.bits)
    if settings.vae:
        lora_files.check_header(Path(settings.vae), model=settings.model, encoding=settings.encoding)
        backbone.replace_vae(Path(settings.vae))
    return backbone


def header(settings: Settings) -> dict[str, str]:
    """What a LoRA was trained for, so that `sample.py --lora` needs no other argument."""
    trigger = prompts.TRIGGER if settings.task == "text" else ""
    return {name: value for name in TRAINED_FOR if (value := getattr(settings, name))} | {"trigger": trigger}


def workload(settings: Settings, start: dict[str, lora.Update]) -> memory.Workload:
    """The largest pass, for which the denoiser must leave memory free."""
    size = max(settings.sizes, key=lambda size: size**2 * settings.pass_at(size))
    rank = max((len(update.A) for update in start.values()), default=settings.rank)
    return memory.Workload(size**2, settings.pass_at(size), settings.task != "text", rank, settings.recompute)


class LatentRecipe(Recipe):
    """A backbone, a cache of latents, and previews."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.backbone = open_backbone(settings)
        self.cache = Cache(self.backbone, settings)
        self.validation_size = 128 if settings.model == "nano" else 8

    def sizes(self) -> list[int]:
        return self.cache.sizes()

    def describe(self) -> list[str]:
        return self.cache.describe()

    def text(self, caption: str) -> Text:
        raise NotImplementedError

    def preview_cases(self) -> list[tuple[int, str]]:
        """The seeds of examples from different scenes, each with its scene's caption or else one that was asked for."""
        seeds = {self.cache.pick(np.random.default_rng(seed), held_out=False)[0]: seed for seed in range(50)}
        if self.settings.preview_prompts:
            return list(zip(cycle(seeds.values()), self.settings.preview_prompts))
        cases = [(seed, scene.captions[0] if scene.captions else "") for scene, seed in seeds.items()]
        return cases[: 6 if self.settings.model == "nano" else 1]

    def preview(self) -> Tensor:
        """The same few prompts and noises each time, one to a row, after their conditions if they have any."""
        backbone = self.backbone
        rows = []
        for seed, caption in self.preview_cases():
            batch = batches.to_device(batches.collate(self, [(seed,)]), backbone.device)
            velocity = backbone.velocity(Text(*(x[None] for x in self.text(caption))), batch.get("condition"))
            latent = backbone.objective.sample(velocity, batch["noise"], PREVIEW_STEPS)
            row, legend = self.show(backbone.vae.decode(latent)[0].cpu())
            if "condition" in batch:
                given = rgb.from_signed(backbone.vae.decode(batch["condition"])[0].cpu())
                row, legend = torch.cat([given, row], dim=2), f"input, {legend}"
            zoom = max(1, 192 // row.shape[1])  # nano's pictures are too small to look at, or to hold a label
            rows.append(figures.labelled(row.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2), legend + caption))
        return torch.cat(rows, dim=1)

    def show(self, picture: Tensor) -> tuple[Tensor, str]:
        """The VAE's output as sRGB, and how its label begins."""
        nits = pu21.from_model(picture, self.settings.encoding)
        strip = hdr_io.ev_strip(nits * render.auto_exposure(nits), max(nits.shape))
        return strip, f"EV -4, 0, +4; {tonal_range.dynamic_range(nits):.1f} stops: "


class TuneVAE(Recipe):
    """Sec. D.4: the mean absolute error of the round trip, on encoded HDR pictures."""

    validation_size = 32

    def __init__(self, settings: Settings, network: VAE | None = None) -> None:
        super().__init__(settings)
        self.scenes = hdr_data.Pool(Path(settings.data), hdr_data.pixels_for_views(settings.size), settings.version > 1)
        self.vae = (network or open_backbone(settings).vae).to(settings.device).requires_grad_()
        self.check_size(self.vae.config.stride)

    def picture(self, view: Tensor, rng: np.random.Generator) -> Tensor:
        return pu21.to_model(view, self.settings.encoding)

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        size = self.settings.size
        view = hdr_data.random_view(self.scenes.pick(rng, held_out), size, rng)
        return {"picture": self.picture(view, rng), "noise": gaussian(rng, self.vae.latent_shape(size, size))}

    def penalty(self, mean: Tensor, std: Tensor) -> Tensor | float:
        """None in fine-tuning; pretraining adds one."""
        return 0.0

    def forward(self, batch: Batch) -> Tensor:
        mean, std = self.vae.encode(batch["picture"])
        returned = self.vae.decode(mean + std * batch["noise"])
        return (returned - batch["picture"]).abs().mean() + self.penalty(mean, std)

    def save(self, folder: Path) -> None:
        header = {"model": self.settings.model, "task": "vae", "encoding": self.settings.encoding}
        checkpoint.write_network(folder / "vae.safetensors", self.vae, layouts.VAE, torch.float32, header)

    def preview(self) -> Tensor:
        """Three of the VAE's inputs, each above its output."""
        pictures = torch.stack([self.example(np.random.default_rng(i), held_out=True)["picture"] for i in range(3)])
        mean, _ = self.vae.encode(pictures.to(self.settings.device))
        pairs = torch.cat([pictures, self.vae.decode(mean).cpu()], dim=2)
        return rgb.from_signed(torch.cat(pairs.unbind(), dim=2))
