"""The second paper's training (Dalal Sec. 4): pairs of a photo and its HDR picture, for the DDPM of ldr_diffusion.py.

Where the data name a real photo of a scene, that is used. Otherwise a view of the scene is overexposed and saved as a
JPEG. In both, the photo's white is 1.0 in the HDR picture.
"""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.models.perceptual import Perceptual
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import photo, rgb
from x2hdr_lib.restore import ldr_diffusion, pixel_files
from x2hdr_lib.training import hdr_data, simulate
from x2hdr_lib.training.pixel_recipes import PixelRecipe
from x2hdr_lib.training.recipe import Batch
from x2hdr_lib.training.train_settings import Settings


def loss_weights(losses: str, changes: str) -> dict[str, float]:
    """The weight of each loss in use, from `--losses a,b` and `--loss-weights a=2,b=0.5`."""
    known = ldr_diffusion.WEIGHTS
    names = {"all": list(known), "none": []}.get(losses, losses.split(","))
    if not set(names) <= set(known):
        raise ValueError(f"--losses takes all, none, or some of {','.join(known)}")
    weights = {name: known[name] for name in names}
    for change in changes.split(",") if changes else []:
        name, _, value = change.partition("=")
        try:
            weights[name] = float(value)
        except ValueError:
            weights[name] = -1
        if name not in names or not 0 < weights[name] < float("inf"):
            raise ValueError(f"--loss-weights takes NAME=NUMBER, for one of --losses and above 0, not {change}")
    return weights


def configuration(settings: Settings) -> ldr_diffusion.Config:
    """That of the weights to start from, or of the version that began the run."""
    if settings.weights:
        path = Path(settings.weights)
        config = pixel_files.read(path / "ldr.safetensors" if path.is_dir() else path).config
        if isinstance(config, ldr_diffusion.Config):  # PixelRecipe refuses any other kind
            return replace(config, size=settings.size)
    if settings.version == 1:
        return ldr_diffusion.Config(settings.size)
    return ldr_diffusion.Config.for_size(settings.size)


class SecondPaper(PixelRecipe):
    validation_size = 64

    def __init__(self, settings: Settings) -> None:
        if settings.task != "ldr" or settings.photos:
            raise ValueError("--objective ddpm needs --task ldr, and takes no --photos")
        weights = loss_weights(settings.losses, settings.loss_weights)
        super().__init__(settings, ldr_diffusion.DDPM(configuration(settings)))
        self.weights = weights
        self.lpips = Perceptual(settings.device).lpips if "lpips" in weights else None
        self.real_pair = lru_cache(32)(self.read_pair)
        for scene in self.scenes.scenes.all():  # a bad photo is refused now, and not hours into the run
            if scene.source:
                self.real_pair(scene)

    def read_pair(self, scene: hdr_data.Scene) -> Tensor:
        """(6, H, W): the HDR picture at the photo's exposure, and the photo as linear values."""
        assert scene.source
        hdr = self.scenes.load(scene)
        try:
            ldr = photo.read(scene.source).plain()
        except ValueError as error:
            raise ValueError(f"{scene.source}: {error}") from error
        if abs(ldr.shape[1] * hdr.shape[2] / (ldr.shape[2] * hdr.shape[1]) - 1) > 0.01:
            raise ValueError(f"{scene.source} and {scene.path} differ in shape")
        ldr = rgb.resize(ldr, hdr.shape[1:])
        midtones = (ldr > 0.02) & (ldr < 0.7) & (hdr > 0)
        if not midtones.any():
            raise ValueError(f"{scene.source} has no mid-tones by which to match the exposure of {scene.path}")
        return torch.cat([hdr * (ldr / hdr)[midtones].median(), ldr])

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        scene = self.scenes.scenes.pick(rng, held_out)
        side = 2 * self.settings.size
        if scene.source:
            pair = hdr_data.random_view(self.real_pair(scene), side, rng)
        else:
            view = hdr_data.random_view(self.scenes.load(scene), side, rng)
            view = view * simulate.exposure(view, rng.uniform(0.01, 0.25))
            pair = torch.cat([view, rgb.from_srgb(simulate.random_photo(view, rng))])
        hdr, ldr = F.avg_pool2d(pair, 2).chunk(2)  # clipped and then shrunk, as a photo is to the working size
        return {
            "hdr": hdr,
            "ldr": rgb.to_srgb(ldr),
            "noise": simulate.gaussian(rng, hdr.shape),
            "t": torch.tensor(rng.random()),
            "keep": torch.tensor(float(rng.random() >= ldr_diffusion.DROP_RATE)),
        }

    def forward(self, batch: Batch) -> Tensor:
        return self.network.loss(**batch, weights=self.weights, lpips=self.lpips)

    def compare(self, example: Batch) -> list[Tensor]:
        capture = photo.from_srgb(example["ldr"])
        return [capture.linear, self.network.reconstruct(capture, "ldr", Options(seed=0)), example["hdr"]]
