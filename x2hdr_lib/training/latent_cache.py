"""Latents and encoded captions on disk, so that a training step runs the denoiser alone.

The VAE and the text encoders never change, so each crop and each caption goes through them once. The cache is one
small file for each scene and each caption, read on demand, so memory does not grow with the data.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from x2hdr_lib.models import checkpoint, devices
from x2hdr_lib.models.backbones import Backbone, Text
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.training import crops, hdr_data
from x2hdr_lib.training.hdr_data import Scene
from x2hdr_lib.training.train_settings import Settings

Encoder = Callable[[Tensor, Capture | None], tuple[Tensor, Tensor]]


class Crop(NamedTuple):
    scene: Scene
    file: Path
    row: int  # in that file


class Cache:
    """Latents of every usable crop and, if asked, the encoding of every prompt. Processes share the work."""

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        self.backbone, self.settings = backbone, settings
        self.read: Callable[[Path], dict[str, Tensor]] = lru_cache(256)(lambda path: checkpoint.read(path)[0])
        self.crops = hdr_data.Split[Crop]()

    def encode_pictures(self, encode: Encoder) -> None:
        scenes = list(enumerate(crops.catalogue(self.settings)))
        for i, scene in tqdm(devices.my_share(scenes), "encoding pictures", unit="scene", leave=False, disable=None):
            if not (file := self.latents_path(i, scene)).exists() and (latents := self.latents(i, scene, encode)):
                checkpoint.write(file, latents, {})
        devices.wait_for_all()

        for i, scene in scenes:
            if (file := self.latents_path(i, scene)).exists():
                self.crops.add(i, [Crop(scene, file, row) for row in range(len(self.read(file)["mean"]))])
        if not self.crops.all():
            wanted = f"readable .exr or .hdr picture with {crops.MIN_STOPS} stops or more"
            raise ValueError(f"{self.settings.data} holds no {wanted}")

    def path(self, *key: object) -> Path:
        """Named after what it was made from, so that changed data or settings do not find an old entry."""
        digest = hashlib.sha256(repr((self.settings.model, self.settings.weights, key)).encode()).hexdigest()
        return Path(self.settings.out, "cache", f"{digest[:24]}.safetensors")

    def latents_path(self, i: int, scene: Scene) -> Path:
        run = self.settings
        inputs = [scene.path, scene.source, *sorted(scene.path.glob("*"))]  # the last are a bracket's frames
        changed = [path.stat().st_mtime for path in inputs if path and path.exists()]
        return self.path(i, scene, changed, run.task, run.size, run.crops, run.encoding, run.seed)

    @torch.no_grad()
    def latents(self, i: int, scene: Scene, encode: Encoder) -> dict[str, Tensor] | None:
        """The VAE's mean and spread for each crop and its condition, if it has one: (crops, 1 or 2, C, h, w)."""
        means, stds = [], []
        with hdr_data.skip_if_bad(scene):
            for example in crops.examples(scene, self.settings, np.random.default_rng((self.settings.seed, i))):
                mean, std = encode(*example)
                means.append(mean)
                stds.append(std)
            if not means:
                raise ValueError(f"no crop of it spans {crops.MIN_STOPS} stops")
            return {"mean": torch.stack(means).half(), "std": torch.stack(stds).half()}
        return None

    @torch.no_grad()
    def encode_prompts(self, prompts: set[str]) -> None:
        if new := [prompt for prompt in devices.my_share(sorted(prompts)) if not self.path(prompt).exists()]:
            texts = self.backbone.encode_text(tqdm(new, "encoding captions", leave=False, disable=None))
            for prompt, text in zip(new, texts, strict=True):
                checkpoint.write(self.path(prompt), {"tokens": text.tokens[0], "pooled": text.pooled[0].clone()}, {})
        devices.wait_for_all()

    def scenes(self) -> set[Scene]:
        return {crop.scene for crop in self.crops.all()}

    def pick(self, rng: np.random.Generator, held_out: bool) -> tuple[Scene, Tensor, Tensor]:
        """A random crop's scene, and its latents' mean and spread."""
        crop = self.crops.pick(rng, held_out)
        mean, std = (self.read(crop.file)[name][crop.row].float() for name in ("mean", "std"))
        return crop.scene, mean, std

    def text(self, prompt: str) -> Text:
        return Text(**self.read(self.path(prompt)))
