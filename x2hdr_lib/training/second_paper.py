"""The second paper's training (Dalal Sec. 4)."""

import numpy as np
import torch
from torch import Tensor

from x2hdr_lib.models.perceptual import Perceptual
from x2hdr_lib.pictures import rgb
from x2hdr_lib.restore import highlights, ldr_diffusion
from x2hdr_lib.training.pixel_recipes import Highlights
from x2hdr_lib.training.recipe import Batch
from x2hdr_lib.training.train_settings import Settings


class SecondPaper(Highlights):
    """The same photos, for the DDPM of ldr_diffusion.py."""

    validation_size = 64

    def __init__(self, settings: Settings) -> None:
        named = {"all": ldr_diffusion.LOSSES, "none": ()}
        losses = set(named.get(settings.losses, settings.losses.split(",")))
        if settings.task != "ldr" or not losses <= set(ldr_diffusion.LOSSES):
            raise ValueError(f"--objective ddpm needs --task ldr, and --losses from {','.join(ldr_diffusion.LOSSES)}")
        super().__init__(settings, ldr_diffusion.DDPM(ldr_diffusion.Config(settings.size)))
        self.losses = losses
        self.judge = Perceptual(settings.device) if "lpips" in losses else None

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        example = super().example(rng, held_out)
        t, keep = rng.random(), float(rng.random() >= ldr_diffusion.DROP_RATE)
        return example | {"t": torch.tensor(t), "keep": torch.tensor(keep)}

    def forward(self, batch: Batch) -> Tensor:
        x0, ldr = highlights.encode(batch["truth"]), rgb.to_srgb(batch["measured"])
        return self.network.loss(x0, ldr, batch["noise"], batch["t"], batch["keep"], self.losses, self.judge)
