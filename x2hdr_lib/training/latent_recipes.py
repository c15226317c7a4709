"""Recipes on a backbone: what the LoRA of train.py shares with nano's pretraining, and the VAE's fine-tuning."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import pu21
from sd15_model import VAE
from x2hdr_lib.models import checkpoint, layouts, prompts
from x2hdr_lib.models.backbones import BACKBONES, Backbone, Text
from x2hdr_lib.pictures import hdr_io, rgb
from x2hdr_lib.training import hdr_data
from x2hdr_lib.training.latent_cache import Cache
from x2hdr_lib.training.recipe import Batch, Recipe
from x2hdr_lib.training.simulate import gaussian
from x2hdr_lib.training.train_settings import Settings


def open_backbone(settings: Settings) -> Backbone:
    return BACKBONES[settings.model](settings.weights, torch.device(settings.device), getattr(torch, settings.dtype))


def header(settings: Settings) -> dict[str, str]:
    """What a LoRA was trained for, so that `sample.py --lora` needs no other argument."""
    trigger = prompts.TRIGGER if settings.task == "text" else ""
    known = {"model": settings.model, "task": settings.task, "encoding": settings.encoding, "trigger": trigger}
    return known | ({"weights": settings.weights} if settings.weights else {})


class LatentRecipe(Recipe):
    """A backbone, a cache of latents, and previews."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.backbone = open_backbone(settings)
        self.check_size(self.backbone.cell)
        self.cache = Cache(self.backbone, settings)
        self.validation_size = 128 if settings.model == "nano" else 8

    def text(self, batch: Batch) -> Text:
        return Text(batch["tokens"], batch["pooled"])

    def preview(self) -> Tensor:
        """The same few prompts and noises each time, one to a row, after their conditions if they have any."""
        backbone, rows = self.backbone, []
        for i in range(6 if self.settings.model == "nano" else 1):
            example = self.example(np.random.default_rng(i), held_out=False)
            batch = {name: x[None].to(backbone.device) for name, x in example.items()}
            latent = backbone.objective.sample(
                backbone.velocity(self.text(batch), batch.get("condition")), batch["noise"], 20
            )
            given = [rgb.from_signed(backbone.vae.decode(batch["condition"])[0].cpu())] if "condition" in batch else []
            rows.append(torch.cat([*given, self.show(backbone.vae.decode(latent)[0].cpu())], dim=2))
        return torch.cat(rows, dim=1)

    def show(self, picture: Tensor) -> Tensor:
        nits = pu21.from_model(picture, self.settings.encoding)
        return hdr_io.ev_strip(pu21.authors_scale(nits, self.settings.task))


class TuneVAE(Recipe):
    """Sec. D.4: the mean absolute error of the round trip, on encoded HDR pictures."""

    validation_size = 32

    def __init__(self, settings: Settings, network: VAE | None = None) -> None:
        super().__init__(settings)
        self.scenes = hdr_data.Pool(Path(settings.data), hdr_data.pixels_for_views(settings.size))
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
