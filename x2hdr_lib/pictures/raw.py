"""A mosaic that is ready to be demosaicked, by LibRaw or by a network, and the steps on either side of that."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rawpy
import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures import dng_writer, files, rgb, sensor
from x2hdr_lib.pictures.capture import Capture, turned

# No tone curve, and no scaling by the frame's own brightest value.
LINEAR: dict[str, Any] = {"gamma": (1, 1), "no_auto_bright": True, "output_bps": 16, "adjust_maximum_thr": 0}
# "Ignore" balances before demosaicking, but scales the largest gain to 1 so that nothing more clips.
CAMERA_RGB = {**LINEAR, "output_color": rawpy.ColorSpace.raw, "highlight_mode": rawpy.HighlightMode.Ignore}


class Colour(NamedTuple):
    balance: np.ndarray  # (3,) the gains as shot, of which the smallest is 1
    daylight: np.ndarray  # (3,) the same for daylight
    matrix: Tensor  # from balanced camera RGB to Rec.709


@dataclass
class Raw:
    """What a sensor measured: upright and cropped, with faulty pixels repaired, before white balance and shading."""

    mosaic: Tensor  # (H, W): black at 0 and the declared white at 1. It stops at `levels`, and noise goes below 0
    pattern: np.ndarray | None  # the square of colours that repeats from the top left corner
    levels: Tensor  # (3,) where each colour clips
    clipped: Tensor  # (3, H, W), as in Capture
    noise: tuple[float, float] | None  # variance = shot * value + read
    colour: Colour
    shading: Tensor | None = None  # (3, h, w) gains that undo the lens's dark corners, on a grid from corner to corner
    path: Path | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.mosaic.shape[-2], self.mosaic.shape[-1]

    @property
    def balance(self) -> Tensor:
        return torch.tensor(self.colour.balance).float().view(3, 1, 1)

    @property
    def red(self) -> tuple[int, int] | None:
        """The (row, column) of red in the 2x2 cell, or None if the mosaic is not Bayer's."""
        for y, x in np.ndindex(2, 2):
            if self.pattern is not None and np.array_equal(self.pattern, np.roll(dng_writer.RGGB, (y, x), (0, 1))):
                return y, x
        return None

    def develop(self, demosaic: Callable[["Raw"], Tensor] | None = None) -> Capture:
        """`demosaic` returns balanced camera RGB, (3, H, W), which is changed in place. It is for Bayer only."""
        return self.finish(demosaic(self) if demosaic and self.red else libraw_demosaic(self))

    def finish(self, linear: Tensor) -> Capture:
        ceiling = self.levels.view(3, 1, 1) * self.balance
        for plane, top in zip(linear, ceiling, strict=True):
            plane.clamp_(max=float(top))
        shading = None
        if self.shading is not None:
            shading = torch.empty(linear.shape, dtype=torch.float16)
            for plane, gains, grid in zip(linear, shading, self.shading, strict=True):
                gains.copy_(F.interpolate(grid[None, None], self.size, mode="bilinear", align_corners=True)[0, 0])
                plane.mul_(gains)
        daylight = torch.tensor(self.colour.daylight).float().view(3, 1, 1) / self.balance
        matrix = self.colour.matrix
        return Capture(
            linear, self.clipped, ceiling, matrix, self.balance, daylight, self.noise, self.path, shading=shading
        )


def analyse(
    samples: np.ndarray, pattern: np.ndarray | None, colour: Colour, flip: int = 0, shading: Tensor | None = None
) -> Raw | Capture:
    """From the samples and pattern of sensor.py, which it may change. A mosaic is turned now, while it is small."""
    if pattern is not None:  # a piece of the pattern with the same corners as the mosaic turns as the mosaic does
        period = len(pattern)
        piece = sensor.tiled(pattern.astype(np.uint8), *(period + side % period for side in samples.shape[1:]))
        pattern = turned(piece[None], flip)[0, :period, :period].copy()
    samples = np.ascontiguousarray(turned(samples, flip))
    shading = None if shading is None else torch.from_numpy(turned(shading.numpy(), flip).copy())

    noise = sensor.green_noise(samples, pattern)
    if pattern is not None:
        sensor.repair(samples[0], pattern, noise)
    levels = sensor.clip_levels(samples, pattern)
    clipped = sensor.clip_mask(samples, pattern, levels)
    raw = Raw(torch.from_numpy(samples[0]), pattern, torch.from_numpy(levels), clipped, noise, colour, shading)
    if pattern is None:
        return raw.finish(torch.from_numpy(samples).mul_(raw.balance))
    for y, row in enumerate(levels[pattern]):
        raw.mosaic[y :: len(pattern)].clamp_(max=torch.from_numpy(np.resize(row, raw.size[1])))
    return raw


@files.decoding()
def libraw_demosaic(raw: Raw) -> Tensor:
    """LibRaw takes only files, so the repaired mosaic is handed to it as a DNG in memory."""
    assert raw.pattern is not None
    counts = raw.mosaic.clamp(min=0).mul_(65535).round_().numpy().astype(np.uint16)
    balance = raw.colour.balance
    xyz_to_camera = np.linalg.inv(rgb.to_xyz(rgb.REC709) @ raw.colour.matrix.numpy())
    tags = {"CFARepeatPatternDim": (dng_writer.SHORT, raw.pattern.shape), "CFAPattern": (dng_writer.BYTE, raw.pattern)}
    with rawpy.imread(io.BytesIO(dng_writer.encode(counts, xyz_to_camera, balance.tolist(), tags))) as libraw:
        pixels = libraw.postprocess(user_wb=[*balance, balance[1]], **CAMERA_RGB)
        return rgb.from_array(pixels).mul_(float(balance.max()))


def rec709_to_camera(xyz_to_camera: np.ndarray) -> Tensor:
    """Rows are scaled to sum to 1, since white balance has already made white equal in all channels."""
    matrix = xyz_to_camera @ rgb.to_xyz(rgb.REC709)
    return torch.from_numpy(matrix / matrix.sum(1, keepdims=True)).float()
