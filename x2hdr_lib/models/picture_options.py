"""The choices for one picture, checked once, so that the command line and the Python API share their limits.

A model works at a size of its own, the working size, which is usually far smaller than a camera's picture.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import diffusion
from x2hdr_lib.pictures import rgb

MAX_SIDE = 4096
LIMITS = {  # each number's type, and its lowest and highest value
    "width": (int, 1, MAX_SIDE),
    "height": (int, 1, MAX_SIDE),
    "steps": (int, 1, 1000),
    "guidance": (float, 0, 100),
    "seed": (int, 0, 2**63),
    "strength": (float, 0, 2),
    "denoise": (float, 0, 1),
}


@dataclass(frozen=True)
class Options:
    """The keyword arguments of text_to_hdr, raw_to_hdr and ldr_to_hdr. None means the model's default."""

    width: int | None = None
    height: int | None = None
    steps: int | None = None
    guidance: float | None = None  # how strongly to follow the prompt
    seed: int | None = None
    solver: str = "euler"
    fuse: bool = True  # keep the input's own pixels wherever they did not clip
    strength: float = 1  # scales the light that is added to a fused result, in stops
    denoise: float = 1  # how much of a RAW's sensor noise to remove

    def __post_init__(self) -> None:
        for name, (kind, low, high) in LIMITS.items():
            value = getattr(self, name)
            if value is None:
                continue
            if not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")
            if kind is int and value != int(value):
                raise ValueError(f"{name} must be a whole number, not {value}")
            object.__setattr__(self, name, kind(value))  # torch takes no NumPy integer as a seed
        if self.strength != 1 and not self.fuse:
            raise ValueError("strength scales a fused result, so it cannot go with --no-fuse")
        if self.solver not in diffusion.SOLVERS:
            raise ValueError(f"solver must be one of {', '.join(diffusion.SOLVERS)}")

    def seed_for(self, task: str) -> int:
        authors_seed = 2026 if task == "text" else 42
        return authors_seed if self.seed is None else self.seed

    def generator(self, task: str) -> torch.Generator:
        """It lives on the CPU, so that a seed gives the same noise on every device."""
        return torch.Generator().manual_seed(self.seed_for(task))

    def size(self, shape: Sequence[int], pixels: int) -> tuple[int, int]:
        """The working (height, width). A side not given follows the aspect of `shape`; with neither, about `pixels`."""
        if not self.height and not self.width:
            height, width = rgb.fit(shape, pixels)
        else:
            height = self.height or round((self.width or 0) * shape[0] / shape[1])
            width = self.width or round(height * shape[1] / shape[0])
        return min(max(1, height), MAX_SIDE), min(max(1, width), MAX_SIDE)
