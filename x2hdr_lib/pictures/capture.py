"""A RAW file or a photo as linear values, with a mask of what clipped: what every model starts from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from x2hdr_lib.pictures import rgb

FLIPS = {2: 1, 3: 3, 4: 2, 5: 4, 6: 6, 7: 7, 8: 5}  # EXIF's orientations as LibRaw's


@dataclass
class Capture:
    """What a camera measured, upright and white-balanced, in its own RGB. 1.0 is sensor white, or a photo's white.

    With a `balance` of (2.2, 1, 1.6), the `ceiling` is about (2.2, 1, 1.6) too, so red and blue can exceed 1.
    The paper's models were trained at one fixed white balance, that for daylight; `daylight` leads to it from this one.
    """

    linear: Tensor  # (3, H, W)
    clipped: Tensor  # (3, H, W): 0 where measured, 1 where only a lower bound, between at the edges
    ceiling: Tensor = field(default_factory=lambda: torch.ones(3, 1, 1))  # where each channel clips
    matrix: Tensor = field(default_factory=lambda: torch.eye(3))  # from this RGB to Rec.709
    balance: Tensor = field(default_factory=lambda: torch.ones(3, 1, 1))  # the white-balance gains applied
    daylight: Tensor | None = None  # (3, 1, 1) further gains
    noise: tuple[float, float] | None = None  # the shot and read of denoise.py, before white balance
    path: Path | None = None  # the file that it was read from
    is_hdr: bool = False  # a gain map, PQ or HLG: the file holds its own highlights, and needs no model
    shading: Tensor | None = None  # (3, H, W) float16: the gains already applied to undo a lens's dark corners

    @property
    def size(self) -> tuple[int, int]:
        return self.linear.shape[1], self.linear.shape[2]

    @property
    def white(self) -> float:
        """The level at which the first channel clips."""
        return float(self.ceiling.min())

    @property
    def limit(self) -> Tensor:
        """Where each value clips: the `ceiling`, raised with the values wherever `shading` raised them."""
        return self.ceiling if self.shading is None else self.ceiling * self.shading

    def rec709(self) -> Tensor:
        """All that was measured. Clipped lamps are magenta in it, since green stopped below red and blue."""
        return rgb.transform(self.matrix, self.linear)

    def plain(self, gains: Tensor | None = None) -> Tensor:
        """Rec.709 as an ordinary developer gives it, with every channel cut where the first one clips."""
        linear, limit = (self.linear, self.limit) if gains is None else (self.linear * gains, self.limit * gains)
        return rgb.transform(self.matrix, linear.clamp(max=limit.amin(0)))

    def from_daylight(self, rec709: Tensor) -> Tensor:
        """A picture at the daylight balance, as the paper's models draw it, to this capture's RGB and balance."""
        linear = rgb.transform(self.matrix.inverse(), rec709)
        return linear if self.daylight is None else linear / self.daylight

    def shrunk(self, size: Sequence[int]) -> "Capture":
        """At a model's working size, where `clipped` is the share of each pixel that clipped."""
        small = self.mapped(lambda picture: resized(picture, size))
        return replace(small, clipped=small.clipped.clamp(0, 1))

    def window(self, rows: slice, columns: slice) -> "Capture":
        return self.mapped(lambda picture: picture[:, rows, columns])

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Capture":
        """With a change of geometry applied to everything that has pixels."""
        shading = None if self.shading is None else function(self.shading)
        return replace(self, linear=function(self.linear), clipped=function(self.clipped), shading=shading)


def resized(picture: Tensor, size: Sequence[int]) -> Tensor:
    """Float16 is narrowed a band at a time, so that it never exists as float32 at full size."""
    if picture.dtype != torch.float32:
        picture = torch.cat([rgb.resize(band.float(), (band.shape[1], size[1])) for band in picture.split(64, 1)], 1)
    return rgb.resize(picture, size)


def turned(planes: np.ndarray, flip: int) -> np.ndarray:
    """A view of (C, H, W) under LibRaw's orientation code, whose three bits mirror, turn over and transpose."""
    view = planes[:, :: -1 if flip & 2 else 1, :: -1 if flip & 1 else 1]
    return view.transpose(0, 2, 1) if flip & 4 else view
