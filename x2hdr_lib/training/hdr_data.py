"""Training scenes, straight from a folder of .exr or .hdr files (Sec. D.1).

A hundred panoramas become endless training pictures by looking at each in many random directions. All
chance comes from the generator passed in, so a sample can be made again from its seed alone.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures import rgb
from x2hdr_lib.training.metadata import Scene, some, survey
from x2hdr_lib.training.metadata import read_metadata as read_metadata

Item = TypeVar("Item")


def catalogue(data: Path, captions: Path | None = None) -> list[Scene]:
    return survey(data, captions)[0]


def numbers(scenes: list[Scene], grouped: bool = True) -> list[int]:
    """Each scene's number for the split. Crops of one scene share theirs, as do pairs with one target."""
    first: dict[object, int] = {}
    return [first.setdefault((s.origin or s.path) if grouped else i, len(first)) for i, s in enumerate(scenes)]


def describe_enlarged(scenes: list[Scene], size: int) -> list[str]:
    names = sorted({scene.path.name for scene in scenes})
    return [f"too small for {size} pixels, and so enlarged: {some(names)}"] if names else []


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

    def describe(self, items: str) -> str:
        if self.training and self.held_out:
            return f"{len(self.training)} {items} to train on, and {len(self.held_out)} held out"
        return f"{len(self.all())} {items}, from too few scenes to hold any out: validation uses the training data"


class Pool:
    """The readable scenes, shrunk to at most `pixels`, for recipes that cut a new picture at every use."""

    def __init__(self, data: Path, pixels: int, grouped: bool = True) -> None:
        self.load = lru_cache(max(1, 2**28 // pixels))(lambda scene: rgb.shrunk(scene.read(), pixels))  # 3 GB at most
        self.scenes = Split[Scene]()
        self.sides: dict[Scene, int] = {}
        scenes = catalogue(data)
        for number, scene in zip(numbers(scenes, grouped), scenes, strict=True):
            with skip_if_bad(scene):
                self.sides[scene] = largest_view(self.load(scene))
                self.scenes.add(number, [scene])
        if not self.scenes.all():
            raise ValueError(f"{data} holds no readable .exr or .hdr picture")

    def pick(self, rng: np.random.Generator, held_out: bool) -> Tensor:
        return self.load(self.scenes.pick(rng, held_out))

    def describe(self, size: int) -> list[str]:
        small = [scene for scene, side in self.sides.items() if side < size]
        return [self.scenes.describe("scenes"), *describe_enlarged(small, size)]


# Views of a scene


def pixels_for_views(size: int) -> int:
    """A panorama of 8 x 4 times `size` is as sharp as its narrowest views need."""
    return 32 * size**2


def is_panorama(scene: Tensor) -> bool:
    """A 2:1 picture is taken to show all directions, as a world map does: longitude across, and latitude down."""
    return abs(scene.shape[2] - 2 * scene.shape[1]) <= 2


def largest_view(scene: Tensor) -> int:
    """The side of the largest view that needs no enlarging. A panorama's is 100 degrees of its 180."""
    return scene.shape[1] * 100 // 180 if is_panorama(scene) else min(scene.shape[1:])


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
