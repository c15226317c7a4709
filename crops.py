"""The pictures that a latent model trains on (section D.1), and a cache of their latents and captions on disk.

The VAE and the text encoders never change, so each crop and each caption goes through them once, and they are then let
go. The cache is one small file for each scene and each caption, read on demand, so memory does not grow with the data.

    python train.py --task text --export-crops to_caption/
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import starmap
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

import brackets
import camera
import checkpoint
import hdr_data
import hdr_io
import hdr_metrics
import photo
import rgb
import simulate
import x2hdr
from backbones import Backbone, Text
from camera import Capture
from hdr_data import Scene
from trainer import Settings, gaussian, processes

MIN_STOPS = 5


def views(scene: Tensor, settings: Settings, rng: np.random.Generator) -> Iterator[Tensor]:
    """More views from a larger picture. Those under 5 stops teach nothing of HDR; pretraining takes them all."""
    small = hdr_data.shrunk(scene, 32 * settings.size**2) if hdr_data.is_panorama(scene) else scene
    for _ in range(crop_count(scene, settings)):
        view = hdr_data.random_view(small, settings.size, rng)
        if settings.task == "pretrain" or hdr_metrics.dynamic_range(view) >= MIN_STOPS:
            yield view


def crop_count(scene: Tensor, settings: Settings) -> int:
    already_cut = max(scene.shape[1:]) <= settings.size and not hdr_data.is_panorama(scene)
    return 1 if already_cut else max(4, math.ceil(settings.crops * min(32, scene[0].numel() / 1e6)))


def simulated_capture(view: Tensor, task: str, rng: np.random.Generator) -> Capture:
    """A RAW or a photo of a view, from four stops under to far overexposed."""
    exposed = view * simulate.exposure(view, simulate.log_uniform(rng, 0.005, 0.4))
    if task == "ldr":
        return photo.from_srgb(simulate.random_photo(simulate.tone_curve(exposed, simulate.random_look(rng)), rng))
    exposed = exposed * 2 ** -rng.uniform(0, 4) if rng.random() < 0.3 else exposed
    capture = camera.develop(simulate.raw_file(exposed, simulate.random_sensor(rng), rng))
    # Its light counts as daylight, so that the condition keeps the target's colour.
    return replace(capture, daylight=torch.ones(3, 1, 1))


def real_pairs(scene: Scene, settings: Settings, rng: np.random.Generator) -> Iterator[tuple[Tensor, Capture]]:
    """Crops of the same place in the target and in a real capture of it, at the sensor's own scale."""
    if scene.source:
        target, frames = scene.read(), [(photo.read if settings.task == "ldr" else camera.read)(scene.source)]
    else:
        target, frames = brackets.merge(scene.path)
        # The condition will have the daylight balance, so the target must too.
        if (gains := frames[0].daylight) is not None:
            target = rgb.transform(frames[0].matrix * gains.flatten() @ frames[0].matrix.inverse(), target)
    for frame in frames:
        if frame.linear.shape != target.shape:
            raise ValueError(f"its size differs from that of {scene.source}")
        side = min(settings.size, *target.shape[1:])
        for _ in range(crop_count(target, settings)):
            top, left = (int(rng.integers(length - side + 1)) for length in target.shape[1:])
            crop = rgb.resize(target[:, top : top + side, left : left + side], (settings.size,) * 2)
            yield crop, brackets.window(frame, top, left, side, side)


def examples(scene: Scene, settings: Settings, rng: np.random.Generator) -> Iterator[list[Tensor]]:
    """The VAE's inputs, in [-1, 1]: a target, and for raw and ldr its condition."""
    task, encoding, size = settings.task, settings.encoding, (settings.size, settings.size)

    def pair(view: Tensor, capture: Capture) -> list[Tensor]:
        return [x2hdr.to_model(view, encoding), x2hdr.condition_picture(capture, task, size, encoding)]

    if (scene.source and task in ("raw", "ldr")) or (scene.path.is_dir() and task == "raw"):
        yield from starmap(pair, real_pairs(scene, settings, rng))
        return
    for view in views(scene.read(), settings, rng):
        if task == "pretrain":
            yield [2 * hdr_data.render_ldr(view, rng, any("night" in caption for caption in scene.captions)) - 1]
        elif task == "text":
            yield [x2hdr.to_model(view, encoding)]
        else:
            yield pair(view, simulated_capture(view, task, rng))


def export(settings: Settings, folder: Path) -> int:
    """Each crop as an EXR and a tone-mapped PNG. With a NAME.txt for each, the folder is a captioned training set."""
    count = 0
    for i, scene in enumerate(catalogue(settings)):
        try:
            picture = scene.read()
        except (OSError, ValueError) as error:
            hdr_data.skip(scene, error)
            continue
        for view in views(picture, settings, np.random.default_rng((settings.seed, i))):
            count += 1
            hdr_io.write(folder / f"{count:06}.exr", view)
            hdr_io.write_png(folder / f"{count:06}.png", hdr_data.drago(view))
    return count


def catalogue(settings: Settings) -> list[Scene]:
    return hdr_data.catalogue(Path(settings.data), Path(settings.captions) if settings.captions else None)


class Cache:
    """Latents of every usable crop and, if asked, the encoding of every prompt. Processes share the work."""

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        self.backbone, self.settings, self.folder = backbone, settings, Path(settings.out, "cache")
        self.read: Callable[[Path], dict[str, Tensor]] = lru_cache(256)(lambda path: checkpoint.read(path)[0])
        scenes, (rank, world) = list(enumerate(catalogue(settings))), processes()
        for i, scene in tqdm(scenes[rank::world], "encoding pictures", unit="scene", leave=False, disable=None):
            try:
                path = self.latents_path(i, scene)
                latents = {} if path.exists() else self.encode(scene, np.random.default_rng((settings.seed, i)))
            except (OSError, ValueError) as error:
                hdr_data.skip(scene, error)
                continue
            if latents:
                checkpoint.write(path, latents, {})
        self.wait()

        self.crops: dict[bool, list[tuple[Scene, Path, int]]] = {False: [], True: []}
        for i, scene in scenes:
            if (path := self.latents_path(i, scene)).exists():
                self.crops[hdr_data.is_held_out(i)] += [(scene, path, n) for n in range(len(self.read(path)["mean"]))]
        if not any(self.crops.values()):
            raise ValueError(f"{settings.data} holds no readable .exr or .hdr picture with {MIN_STOPS} stops or more")

    def path(self, *key: object) -> Path:
        """Named after everything that the content depends on, so that a stale entry is never found."""
        digest = hashlib.sha256(repr((self.settings.model, self.settings.weights, key)).encode()).hexdigest()
        return self.folder / f"{digest[:24]}.safetensors"

    def latents_path(self, i: int, scene: Scene) -> Path:
        s = self.settings
        changed = [path.stat().st_mtime for path in (scene.path, scene.source) if path and path.exists()]
        return self.path(i, scene, changed, s.task, s.size, s.crops, s.encoding, s.seed)

    @torch.no_grad()
    def encode(self, scene: Scene, rng: np.random.Generator) -> dict[str, Tensor]:
        """The posterior's mean and spread, (crops, 1 or 2, C, h, w), so that each use can draw a latent anew."""
        pictures = examples(scene, self.settings, rng)
        encoded = [self.backbone.vae.encode(torch.stack(pair).to(self.backbone.device)) for pair in pictures]
        if not encoded:
            raise ValueError(f"no crop of it spans {MIN_STOPS} stops")
        return {
            name: torch.stack(values).half()
            for name, values in zip(("mean", "std"), zip(*encoded, strict=True), strict=True)
        }

    @torch.no_grad()
    def encode_prompts(self, prompts: set[str]) -> None:
        rank, world = processes()
        if new := [prompt for prompt in sorted(prompts)[rank::world] if not self.path(prompt).exists()]:
            texts = self.backbone.encode_text(tqdm(new, "encoding captions", leave=False, disable=None))
            for prompt, text in zip(new, texts, strict=True):
                checkpoint.write(self.path(prompt), {"tokens": text.tokens[0], "pooled": text.pooled[0].clone()}, {})
        self.wait()

    def wait(self) -> None:
        if dist.is_initialized():
            dist.barrier()

    def scenes(self) -> list[Scene]:
        return list(dict.fromkeys(scene for crops in self.crops.values() for scene, _, _ in crops))

    def pick(self, rng: np.random.Generator, held_out: bool) -> tuple[Scene, Tensor]:
        """A crop's scene, and its latents (1 or 2, C, h, w), drawn from the posterior."""
        crops = self.crops[held_out] or self.crops[not held_out]
        scene, path, n = crops[rng.integers(len(crops))]
        mean, std = (self.read(path)[name][n].float() for name in ("mean", "std"))
        return scene, mean + std * gaussian(rng, mean.shape)

    def text(self, prompt: str) -> Text:
        return Text(**self.read(self.path(prompt)))
