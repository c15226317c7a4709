"""Latents and encoded captions on disk, so that a training step runs the denoiser alone.

The cache is one small file for each scene and size and one for each caption, read on demand, so memory does not grow
with the data. A file is named by a hash of the pictures, weights and settings that made it, so runs can share a cache.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from x2hdr_lib.models import checkpoint, devices
from x2hdr_lib.models.backbones import Backbone, Text
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.training import crops, fingerprint, hdr_data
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
        self.backbone = backbone
        self.settings = settings
        self.read = lru_cache(256)(checkpoint.read)
        self.crops: dict[int, hdr_data.Split[Crop]] = {}  # for each size that has any
        self.enlarged: list[Scene] = []
        self.flat = 0  # crops that were dropped for their lack of range

    def path(self, *key: object) -> Path:
        return self.settings.cache_folder / f"{checkpoint.digest(key)[:32]}.safetensors"

    def encode_pictures(self, encode: Encoder) -> None:
        run = self.settings
        if any(size % self.backbone.cell for size in run.sizes):
            raise ValueError(f"--size must be a multiple of {self.backbone.cell} for this model")
        scenes = crops.catalogue(run)
        how = self.backbone.vae_key, run.task, run.sizes, run.crops, run.encoding, run.seed
        paths = []
        for i, content in enumerate(fingerprint.of_scenes(scenes, run.cache_folder / "hashes.json")):
            captions = scenes[i].captions if run.task == "pretrain" else ()  # they tell it which scenes are at night
            paths.append({size: self.path(how, content, captions, i, size) for size in run.sizes})
        new = [i for i in devices.my_share(list(range(len(scenes)))) if not all(p.exists() for p in paths[i].values())]
        for i in tqdm(new, "encoding pictures", unit="scene", leave=False, disable=None):
            for size, entry in self.latents(i, scenes[i], encode).items():
                checkpoint.write(paths[i][size], *entry)
        devices.wait_for_all()

        for scene, number, entries in zip(scenes, hdr_data.numbers(scenes, run.version > 1), paths, strict=True):
            for size, file in entries.items():
                tensors, header = self.read(file) if file.exists() else ({}, {})
                self.flat += int(header.get("flat", 0))
                if tensors:
                    found = [Crop(scene, file, row) for row in range(len(tensors["mean"]))]
                    self.crops.setdefault(size, hdr_data.Split()).add(number, found)
                    self.enlarged += [scene] if int(header["side"]) < size else []
        if not self.crops:
            raise crops.nothing_in(run)

    @torch.no_grad()
    def latents(self, i: int, scene: Scene, encode: Encoder) -> dict[int, tuple[dict[str, Tensor], dict[str, str]]]:
        """For each size, the VAE's mean and spread of each crop and its condition, (crops, 1 or 2, C, h, w)."""
        with hdr_data.skip_if_bad(scene):
            linear = scene.read()
            entries = {}
            for size in self.settings.sizes:
                encoded = [encode(*example) for example in crops.examples(scene, i, linear, self.settings, size)]
                tensors = [torch.stack(column).half() for column in zip(*encoded, strict=True)]
                flat = max(0, crops.crop_count(linear, self.settings, size) - len(encoded))
                header = {"side": str(hdr_data.largest_view(linear)), "flat": str(flat)}
                entries[size] = dict(zip(("mean", "std"), tensors, strict=False)), header
            if not any(tensors for tensors, _ in entries.values()):
                raise ValueError(f"no crop of it spans {crops.MIN_STOPS} stops")
            return entries
        return {}

    @cached_property
    def text_key(self) -> str:
        return self.backbone.text_key

    @torch.no_grad()
    def encode_prompts(self, prompts: set[str]) -> None:
        if new := [p for p in devices.my_share(sorted(prompts)) if not self.path(self.text_key, p).exists()]:
            texts = self.backbone.encode_text(tqdm(new, "encoding captions", leave=False, disable=None))
            for prompt, text in zip(new, texts, strict=True):
                tensors = {"tokens": text.tokens[0], "pooled": text.pooled[0].clone()}
                checkpoint.write(self.path(self.text_key, prompt), tensors, {})
        devices.wait_for_all()

    def scenes(self) -> set[Scene]:
        return {crop.scene for split in self.crops.values() for crop in split.all()}

    def pick(self, rng: np.random.Generator, held_out: bool, size: int | None = None) -> tuple[Scene, Tensor, Tensor]:
        """A random crop's scene, and its latents' mean and spread. The default size is the first."""
        crop = self.crops[size or self.sizes()[0]].pick(rng, held_out)
        tensors, _ = self.read(crop.file)
        return crop.scene, tensors["mean"][crop.row].float(), tensors["std"][crop.row].float()

    def text(self, prompt: str) -> Text:
        return Text(**self.read(self.path(self.text_key, prompt))[0])

    def sizes(self) -> list[int]:
        """A size whose crops are all held out is not trained on, unless no size has any others."""
        return sorted(size for size, split in self.crops.items() if split.training) or sorted(self.crops)

    def describe(self) -> list[str]:
        scenes = self.scenes()
        captions = {caption for scene in scenes for caption in scene.captions}
        bare = sum(not scene.captions for scene in scenes)
        lines = [f"{len(scenes)} scenes with {len(captions)} captions; {bare} scenes have none"]
        for size in self.settings.sizes:
            unused = f"no training scene is large enough for crops of {size} pixels"
            lines.append(self.crops[size].describe(f"crops of {size} pixels") if size in self.sizes() else unused)
        lines += [f"passed over {self.flat} crops of under {crops.MIN_STOPS} stops"] if self.flat else []
        return lines + hdr_data.describe_enlarged(self.enlarged, self.settings.size)
