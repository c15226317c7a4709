"""Training scenes, straight from a folder of .exr or .hdr files (section D.1).

A hundred panoramas become endless training pictures by looking at each in a new direction every time. All
chance comes from the generator passed in, so a sample can be made again from its seed alone.

    python -c "import hdr_data, pathlib; print(hdr_data.catalogue(pathlib.Path('x2hdr_assets/starter')))"
"""

import json
import math
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import brackets
import camera
import files
import hdr_io
import prompts
import rgb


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
    listed = [
        scene
        for path in ([captions] if captions else sorted(data.glob("metadata.json*")))
        for scene in read_metadata(path)
    ]
    if any(scene.source for scene in listed):
        return listed
    by_name = {scene.path.stem: scene.captions for scene in listed}
    texts = {path.stem: path for path in files.find(data, {".txt"})}
    paths = files.find(data, hdr_io.SUFFIXES)
    paths += [folder for folder in sorted(data.iterdir()) if folder.is_dir() and files.find(folder, camera.SUFFIXES)]
    names = [path.name if path.is_dir() else path.stem for path in paths]
    return [
        Scene(path, prompts.captions(files.read_text(texts[name])) if name in texts else by_name.get(name, ()))
        for path, name in zip(paths, names, strict=True)
    ]


def read_metadata(path: Path) -> list[Scene]:
    """The authors' formats: one object of path -> captions, or one {source, target, caption} object on each line."""
    text = files.read_text(path)

    def scene(target: str, entry: dict) -> Scene:
        values = (entry.get(key) or [] for key in ("caption", "caption_long"))
        captions = [caption for value in values for caption in ([value] if isinstance(value, str) else value)]
        source = path.parent / entry["source"].replace("\\", "/") if "source" in entry else None
        return Scene(
            path.parent / target.replace("\\", "/"),
            tuple(c for text in captions for c in prompts.captions(text)),
            source,
        )

    try:
        if path.suffix.lower() == ".jsonl":
            return [scene(row["target"], row) for row in map(json.loads, filter(str.strip, text.split("\n")))]
        return [scene(target, entry) for target, entry in json.loads(text).items()]
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise ValueError(f"{path} is not a .json or .jsonl metadata file: {error!r}") from error


def is_held_out(index: int) -> bool:
    """Every 12th scene is kept for validation."""
    return index % 12 == 3


def skip(scene: Scene, reason: object) -> None:
    print(f"skipping {scene.path}: {reason}", file=sys.stderr)


def shrunk(linear: Tensor, pixels: int) -> Tensor:
    return rgb.resize(linear, rgb.fit(linear.shape[1:], pixels)) if linear[0].numel() > pixels else linear


class Pool:
    """The readable scenes, shrunk to at most `pixels`, for recipes that cut a new picture at every use."""

    def __init__(self, data: Path, pixels: int) -> None:
        self.load = lru_cache(max(1, 2**28 // pixels))(lambda scene: shrunk(scene.read(), pixels))  # 3 GB at most
        self.scenes: dict[bool, list[Scene]] = {False: [], True: []}
        for i, scene in enumerate(catalogue(data)):
            try:
                self.load(scene)
                self.scenes[is_held_out(i)].append(scene)
            except (OSError, ValueError) as error:
                skip(scene, error)
        if not any(self.scenes.values()):
            raise ValueError(f"{data} holds no readable .exr or .hdr picture")

    def pick(self, rng: np.random.Generator, held_out: bool) -> Tensor:
        scenes = self.scenes[held_out] or self.scenes[not held_out]
        return self.load(scenes[rng.integers(len(scenes))])


def is_panorama(scene: Tensor) -> bool:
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


def random_crop(picture: Tensor, side: int, rng: np.random.Generator) -> Tensor:
    top, left = (rng.integers(length - side + 1) for length in picture.shape[1:])
    return picture[:, top : top + side, left : left + side]


def random_view(scene: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    """A square picture: what a camera would see inside a panorama, or a crop of any other picture."""
    height, width = scene.shape[1:]
    if is_panorama(scene):
        fov, pitch, yaw = math.radians(rng.uniform(60, 100)), rng.normal(0.1, 0.12), rng.uniform(-math.pi, math.pi)
        fine = size * math.ceil(fov / math.pi * height / size)  # sampled as finely as the scene, then shrunk
        x, y = (lattice(fine, fine) * 2 / fine * math.tan(fov / 2)).unbind(-1)  # rays (x, y, 1), with y down
        y, z = y * math.cos(pitch) - math.sin(pitch), y * math.sin(pitch) + math.cos(pitch)
        longitude, latitude = torch.atan2(x, z) + yaw, torch.atan2(y, torch.hypot(x, z))
        view = look_up(scene, torch.stack([longitude / 2 * width, latitude * height], dim=-1) / math.pi)
    else:
        view = random_crop(scene, int(rng.integers(min(size, height, width), min(height, width) + 1)), rng)
    return rgb.resize(view, (size, size))


def render_ldr(linear: Tensor, rng: np.random.Generator, night: bool = False) -> Tensor:
    """An ordinary sRGB photo of a scene: automatic exposure, give or take, and a soft shoulder."""
    key = (0.03 if night else 0.17) * 2 ** rng.normal(0, 0.25)
    exposed = linear * key / (rgb.luminance(linear) + 1e-3 * linear.median() + 1e-12).log().mean().exp()
    return rgb.to_srgb(exposed / (1 + exposed**2).sqrt())


def drago(linear: Tensor, bias: float = 0.85) -> Tensor:
    """Drago et al.'s tone mapping, for a captioner: a logarithm whose base grows from 2 to 10 with brightness."""
    light = rgb.luminance(linear) + 1e-9
    relative = light / light.log().mean().exp()
    base = 2 + 8 * (relative / relative.max()) ** math.log(bias, 0.5)
    shown = relative.log1p() / base.log() / (1 + relative.max()).log10()
    return rgb.to_srgb(linear / light * shown)
