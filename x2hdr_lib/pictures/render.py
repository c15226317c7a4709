"""From scene light to what a screen shows. Scene light has no upper limit and looks flat, so it needs a `Look`.

    scene light -> into the gamut -> exposure -> contrast -> HDR rendition -> roll-off -> SDR rendition

Both renditions are linear with the screen's ordinary white at 1, and are equal in shadows and mid-tones. Pictures are
rendered as NumPy arrays (3, rows, W), a few rows at a time, so that every step works in the processor's cache.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures import rgb

WHITE_NITS = 203.0  # where HDR formats put the screen's ordinary white (ITU-R BT.2408)
HDR_LIMIT = 10_000 / WHITE_NITS  # and where they end
SPILL = 0.04  # the share of a channel's light above white that goes to all three


class Table:
    """A function of positive float32 values as a look-up table. A float's top bits are 256 steps to each stop."""

    def __init__(self, function: Callable[[np.ndarray], np.ndarray], dtype: type = np.float32) -> None:
        middles = (np.arange(255 << 8, dtype=np.int32) << 15 | 1 << 14).view(np.float32)
        self.values: np.ndarray = function(middles.astype(np.float64)).astype(dtype)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.values.take(x.view(np.int32) >> 15, mode="clip")  # negative values count as 0


def bands(height: int, width: int) -> Iterator[slice]:
    rows = max(1, 2**15 // width)
    return (slice(top, top + rows) for top in range(0, height, rows))


def sample(picture: Tensor) -> Tensor:
    """Evenly spaced pixels, about 256 x 256, for statistics."""
    step = max(1, round(math.sqrt(picture[0].numel()) / 256))
    return picture[:, ::step, ::step].float().contiguous()


def roll_off(x: np.ndarray, knee: float, top: float) -> np.ndarray:
    """Leave values below `knee`, and bend those from there to `top` so that they end at 1, with no kink."""
    bend = 1 / (1 - knee) - 1 / (max(top, 1) - knee)
    low = np.minimum(x, knee)
    over = x - low
    over /= 1 + bend * over
    over += low
    return np.minimum(over, 1, out=over)


def add_contrast(x: np.ndarray, contrast: float | np.ndarray) -> np.ndarray:
    """A power around middle grey, which deepens shadows and colours. Far above white it becomes a plain gain."""
    return x * (x / (1 + x) * (1 + rgb.MIDDLE_GREY) / rgb.MIDDLE_GREY) ** (contrast - 1)


def saturation(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """0 for grey, 1 at the edge of the gamut and more outside, where a channel is negative; and the largest channel."""
    largest = np.maximum(x.max(0), 1e-12)
    return 1 - np.maximum(x.min(0), -1e20) / largest, largest


@dataclass(frozen=True)
class Look:
    """The defaults only make room for highlights, and change nothing else."""

    gain: float = 1.0
    contrast: float = 1.0
    knee: float = 0.5  # the SDR rendition rolls off above this
    white: tuple[float, float] = (1.0, 6.0)  # and is white at the picture's peak, held within this range
    limit: float = HDR_LIMIT  # the HDR rendition rolls off from half of this
    peak: float = 1.0  # the picture's largest value, in scene light
    most_saturated: float = 1.0  # what is brought to the edge of the gamut

    def fitted(self, linear: Tensor, peak: float) -> "Look":
        """Compress only as much as this picture needs. One that fits the screen stays as it is."""
        amount, largest = saturation(sample(linear).numpy())
        visible = amount[largest * self.gain > 0.05]  # in the shadows, noise has any saturation
        most = float(np.quantile(visible, 0.999)) if visible.size else 1.0
        return replace(self, peak=max(peak, 0.0), most_saturated=min(most, 2.0))

    @cached_property
    def top(self) -> float:
        """The peak after exposure and contrast."""
        return float(add_contrast(np.array(self.peak * self.gain), self.contrast))

    @cached_property
    def curve(self) -> Table:
        limit = self.limit
        return Table(
            lambda x: limit * roll_off(add_contrast(x * self.gain, self.contrast) / limit, 0.5, self.top / limit)
        )

    def into_gamut(self, x: np.ndarray) -> np.ndarray:
        """Cutting negative channels would shift hues and flatten detail, so colours move towards grey instead."""
        if self.most_saturated <= 1:
            return x
        amount, largest = saturation(x)
        np.maximum(amount, 0.5, out=amount)
        x = x - largest
        x *= roll_off(amount, 0.85, self.most_saturated) / amount
        x += largest
        return x

    def hdr(self, x: np.ndarray) -> np.ndarray:
        x = self.into_gamut(x)
        is_straight = self.contrast == 1 and self.top <= self.limit
        return np.maximum(x * self.gain, 0) if is_straight else self.curve(x)

    def sdr(self, hdr: np.ndarray) -> np.ndarray:
        """As on film, each channel rolls off alone, and a bright light pales however pure its colour is."""
        spill = SPILL * np.maximum(hdr.max(0) - 1, 0)
        return roll_off(hdr + spill, self.knee, float(np.clip(self.top, *self.white)))


# An S-curve like that of a camera's own JPEG. A screen scales all highlights down until the brightest fits, so the
# limit keeps a few glints from dulling the rest.
CAMERA = Look(contrast=1.4, knee=0.25, white=(3.0, 6.0), limit=16.0)


def auto_exposure(linear: Tensor) -> float:
    """The gain for a picture with no scale of its own: middle grey on average, unless that burns a tenth of it."""
    light = rgb.luminance(sample(linear)).flatten()
    light = light[(light > 0) & light.isfinite()]
    if not len(light):
        return 1.0
    bright = rgb.quantile(light, 0.9)
    average = float(torch.log(light.clamp(bright / 64, bright)).mean().exp())
    return min(rgb.MIDDLE_GREY / average, 0.6 / bright)


def default_look(linear: Tensor, baseline: float) -> Look:
    """For a RAW with no preview: its BaselineExposure, and half of what it then still lacks, up to 1.5 stops."""
    lacking = math.log2(auto_exposure(linear)) - baseline
    return replace(CAMERA, gain=2 ** (baseline + min(max(lacking / 2, 0), 1.5)))


def typical_colours(picture: Tensor) -> Tensor:
    """(3, 32, 1): the mean colours of equal shares of the pixels, from dark to bright."""
    pixels = sample(picture).flatten(1)[..., None]
    ordered = pixels[:, rgb.luminance(pixels).flatten().argsort(stable=True), 0]
    return F.adaptive_avg_pool1d(ordered, 32)[..., None]


def matched_look(linear: Tensor, preview: Tensor, default: Look) -> Look:
    """The exposure and contrast that give the tones of a camera's sRGB preview. Histograms need no alignment."""
    ours = default.fitted(linear, 1).into_gamut(typical_colours(linear).numpy()).clip(0)
    grid = np.meshgrid(np.arange(-5, 5, 0.05), np.arange(1, 1.7, 0.05))
    stops, contrast = (values.ravel() for values in grid)
    tones = add_contrast(ours * default.gain * 2**stops, contrast)  # (3, 32, candidates)
    srgb = rgb.to_srgb(torch.from_numpy(roll_off(tones, default.knee, sum(default.white) / 2)))
    error = rgb.luminance(srgb - typical_colours(preview))[0].square().mean(0).numpy()
    doubt = 1e-5 * stops**2 + 6e-4 * (contrast - default.contrast) ** 2  # decides where a flat preview cannot
    best = (error + doubt).argmin()
    return replace(default, gain=default.gain * 2 ** float(stops[best]), contrast=float(contrast[best]))
