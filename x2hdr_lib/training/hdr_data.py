"""Training scenes, straight from a folder of .exr or .hdr files (Sec. D.1).

A hundred panoramas become endless training pictures by looking at each in many random directions. All
chance comes from the generator passed in, so a sample can be made again from its seed alone.
"""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.models import prompts
from x2hdr_lib.pictures import brackets, camera, files, hdr_io, rgb

Item = TypeVar("Item")


@dataclass(frozen=True)
class Scene:
    path: Path  # an HDR picture, or a folder with one RAW bracket
    captions: tuple[str, ...] = ()
    source: Path | None = None  # a real capture of the same view

    def read(self) -> Tensor:
        if self.path.is_dir():
            return brackets.merge(self.path)[0].clamp(min=0)
        return hdr_io.read(self.path).clamp(min=0)


def catalogue(data: Path, captions: Path | None = None) -> list[Scene]:
    """The scenes that a metadata file lists, or else those of a folder, with captions from NAME.txt or the metadata."""
    if not data.exists():
        raise FileNotFoundError(f"{data}: no such file or folder")
    if not data.is_dir():
        return read_metadata(data)
    metadata = [captions] if captions else sorted(data.glob("metadata.json*"))
    listed = [scene for path in metadata for scene in read_metadata(path)]
    if any(scene.source for scene in listed):
        return listed
    listed_captions = {scene.path.stem: scene.captions for scene in listed}
    texts = {path.stem: path for path in files.find(data, {".txt"})}

    def scene(path: Path, name: str) -> Scene:
        if name in texts:
            return Scene(path, prompts.captions(files.read_text(texts[name])))
        return Scene(path, listed_captions.get(name, ()))

    pictures = [scene(path, path.stem) for path in files.find(data, hdr_io.SUFFIXES)]
    folders = [path for path in sorted(data.iterdir()) if path.is_dir() and files.find(path, camera.SUFFIXES)]
    return pictures + [scene(folder, folder.name) for folder in folders]


def read_metadata(path: Path) -> list[Scene]:
    """The authors' formats: one object of path -> captions, or one {source, target, caption} object on each line."""
    text = files.read_text(path)

    def beside(name: str) -> Path:
        return path.parent / name.replace("\\", "/")

    def scene(target: str, entry: dict) -> Scene:
        captions: list[str] = []
        for key in ("caption", "caption_long"):  # each may be one text or a list
            value = entry.get(key) or []
            for caption in [value] if isinstance(value, str) else value:
                captions += prompts.captions(caption)
        return Scene(beside(target), tuple(captions), beside(entry["source"]) if "source" in entry else None)

    try:
        if path.suffix.lower() == ".jsonl":
            rows = [json.loads(line) for line in text.split("\n") if line.strip()]
            return [scene(row["target"], row) for row in rows]
        return [scene(target, entry) for target, entry in json.loads(text).items()]
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise ValueError(f"{path} is not a .json or .jsonl metadata file: {error!r}") from error


@contextmanager
def skip_if_bad(scene: Scene) -> Iterator[None]:
    """One unreadable file must not stop a long run, so it is named and passed over."""
    try:
        yield
    except (OSError, ValueError) as error:
        print(f"skipping {scene.path}: {error}", file=sys.stderr)


class Split(Generic[Item]):
    """What comes from every 12th scene is held out of training, for validation."""

    def __init__(self) -> None:
        self.training: list[Item] = []
        self.held_out: list[Item] = []

    def add(self, scene_number: int, items: list[Item]) -> None:
        (self.held_out if scene_number % 12 == 3 else self.training).extend(items)

    def all(self) -> list[Item]:
        return self.training + self.held_out

    def pick(self, rng: np.random.Generator, held_out: bool) -> Item:
        """With too few scenes for both sets, one set stands in for the other."""
        items = (self.held_out if held_out else self.training) or self.training or self.held_out
        return items[rng.integers(len(items))]


class Pool:
    """The readable scenes, shrunk to at most `pixels`, for recipes that cut a new picture at every use."""

    def __init__(self, data: Path, pixels: int) -> None:
        self.load = lru_cache(max(1, 2**28 // pixels))(lambda scene: rgb.shrunk(scene.read(), pixels))  # 3 GB at most
        self.scenes = Split[Scene]()
        for i, scene in enumerate(catalogue(data)):
            with skip_if_bad(scene):
                self.load(scene)
                self.scenes.add(i, [scene])
        if not self.scenes.all():
            raise ValueError(f"{data} holds no readable .exr or .hdr picture")

    def pick(self, rng: np.random.Generator, held_out: bool) -> Tensor:
        return self.load(self.scenes.pick(rng, held_out))


# Views of a scene


def pixels_for_views(size: int) -> int:
    """A panorama of 8 x 4 times `size` is as sharp as its narrowest views need."""
    return 32 * size**2


def is_panorama(scene: Tensor) -> bool:
    """A 2:1 picture is taken to show all directions, as a world map does: longitude across, and latitude down."""
    return abs(scene.shape[2] - 2 * scene.shape[1]) <= 2


def lattice(height: int, width: int) -> Tensor:
    """(height, width, 2): the x and y of each pixel's centre, in pixels from the middle of the picture."""
    y, x = torch.meshgrid(torch.arange(height) - (height - 1) / 2, torch.arange(width) - (width - 1) / 2, indexing="ij")
    return torch.stack([x, y], dim=-1)


def look_up(scene: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """The scene's values at (H, W, 2) points, in pixels from its middle. A panorama wraps round; others mirror."""
    grid = points / torch.tensor([scene.shape[2] / 2, scene.shape[1] / 2])
    if is_panorama(scene):
        grid[..., 0] = (grid[..., 0] + 1) % 2 - 1
    return F.grid_sample(scene[None], grid[None], mode, "reflection", align_corners=False)[0].clamp(min=0)


def random_warp(rng: np.random.Generator, scale: float) -> Tensor:
    """A 2x2 matrix that scales, mirrors half the time, and tilts and stretches a little."""
    angle, stretch = rng.normal(0, 0.15), math.exp(rng.normal(0, 0.15))
    turn = torch.tensor([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    return torch.tensor([[scale * stretch * float(rng.choice([-1, 1]))], [scale / stretch]]) * turn


def random_square(shape: Sequence[int], side: int, rng: np.random.Generator) -> tuple[slice, slice]:
    """The rows and columns of a square somewhere in a picture of this (height, width)."""
    top, left = (int(rng.integers(length - side + 1)) for length in shape)
    return slice(top, top + side), slice(left, left + side)


def random_view(scene: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    """A square picture: what a camera would see inside a panorama, or a crop of any other picture."""
    if is_panorama(scene):
        fov, pitch, yaw = math.radians(rng.uniform(60, 100)), rng.normal(0.1, 0.12), rng.uniform(-math.pi, math.pi)
        fine = size * math.ceil(fov / math.pi * scene.shape[1] / size)  # sampled as finely as the scene, then shrunk
        view = perspective(scene, fine, fov, pitch, yaw)
    else:
        shortest = min(scene.shape[1:])
        rows, columns = random_square(scene.shape[1:], int(rng.integers(min(size, shortest), shortest + 1)), rng)
        view = scene[:, rows, columns]
    return rgb.resize(view, (size, size))


def perspective(panorama: Tensor, size: int, fov: float, pitch: float, yaw: float) -> Tensor:
    """A pinhole camera with this field of view, tilted up by `pitch` and turned by `yaw`, all in radians."""
    height, width = panorama.shape[1:]
    x, y = (lattice(size, size) * 2 / size * math.tan(fov / 2)).unbind(-1)  # each pixel's ray is (x, y, 1), with y down
    y, z = y * math.cos(pitch) - math.sin(pitch), y * math.sin(pitch) + math.cos(pitch)
    longitude, latitude = torch.atan2(x, z) + yaw, torch.atan2(y, torch.hypot(x, z))
    return look_up(panorama, torch.stack([longitude / 2 * width, latitude * height], dim=-1) / math.pi)
