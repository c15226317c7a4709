"""What a sensor's values tell about the sensor: where it clips, how noisy it is, and which pixels are faulty.

All three are judged before demosaicking, which would smear them. `samples` is (1, H, W) for a mosaic, whose `pattern`
is the square of colours that repeats across it, or (C, H, W) with no pattern where every pixel has every colour.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

BAND = 96  # rows worked on at a time, which stay in the processor's cache; a multiple of every pattern's height


def normalise(values: np.ndarray, black: np.ndarray, white: np.ndarray) -> np.ndarray:
    """(H, W, C) raw values to samples, with black at 0 and white at 1. `black` is a (rows, columns, C) that repeats."""
    samples = values.transpose(2, 0, 1).astype(np.float32, order="C")
    for plane, cell, top in zip(samples, black.transpose(2, 0, 1), white, strict=True):
        if not top > cell.max():
            raise ValueError("damaged: its white level is not above its black level")
        for y, row in enumerate(cell):
            plane[y :: len(cell)] -= np.resize(row, plane.shape[1]).astype(np.float32)
        plane *= np.float32(1 / (top - cell.max()))
    return samples


def planes(samples: np.ndarray, pattern: np.ndarray | None) -> Iterator[tuple[int, np.ndarray]]:
    """Each regular grid of samples of one colour, as a view, with that colour."""
    if pattern is None:
        return enumerate(samples)
    return ((int(c), samples[0, y :: len(pattern), x :: len(pattern)]) for (y, x), c in np.ndenumerate(pattern))


def clip_levels(samples: np.ndarray, pattern: np.ndarray | None) -> np.ndarray:
    """Where each colour really clips. Many sensors stop short of the white level that their files declare."""
    found = [(colour, plane[plane > 0.6]) for colour, plane in planes(samples, pattern)]
    bright = [np.concatenate([v for c, v in found if c == colour]) for colour in range(1 + max(c for c, _ in found))]
    few = 8 + samples[0].size * 7e-7  # so many faulty pixels are no pile
    piles = [pile_level(values, few) for values in bright]
    lowest = min(level or 1.0 for level in piles)
    # A colour with no pile would clip where the others do, unless it is seen to go higher.
    usual = [lowest if (values > 1.02 * lowest).sum() < few else 1.0 for values in bright]
    return np.array([level or other for level, other in zip(piles, usual, strict=True)], np.float32)


def pile_level(bright: np.ndarray, few: float) -> float | None:
    """Clipping piles values up at the top of the histogram. This is the pile's lower edge, if there is one.

    A flat, bright patch makes a pile too, but the bins below it are empty. So a pile counts if it is near the declared
    white, or if the histogram runs unbroken up to it. It can be a few percent wide, as pixels fill at different levels.
    """
    counts, edges = np.histogram(bright.clip(max=1), bins=100, range=(0.6, 1))
    filled = np.flatnonzero(counts >= few)
    if not filled.size or (top := filled[-1]) < 24:
        return None
    peak = top - int(counts[top : top - 8 : -1].argmax())
    below = counts[peak - 16 : peak - 6]
    if counts[peak - 1 : peak + 1].sum() <= 6 * below.mean() or not (edges[peak] > 0.92 or below.min() > 0):
        return None
    pile = bright[bright >= edges[peak - max(1, top - peak)]].clip(max=1)
    pile = pile[:: 1 + len(pile) // 50000]
    middle = np.median(pile)
    return float(middle - 4 * np.median(np.abs(pile - middle)))  # 2.7 standard deviations down


def clip_mask(samples: np.ndarray, pattern: np.ndarray | None, levels: np.ndarray) -> Tensor:
    """(3, H, W): at each pixel, the share of the nearby samples of each colour that clipped."""
    near = 0.995 * levels
    if pattern is None:
        return torch.from_numpy(samples >= near[:, None, None]).half()

    def blur(mask: np.ndarray) -> Tensor:
        m = np.pad(mask.view(np.uint8), 1)
        m = m[:-2] + 2 * m[1:-1] + m[2:]
        return torch.from_numpy(m[:, :-2] + 2 * m[:, 1:-1] + m[:, 2:]).float()

    period = len(pattern)
    mask = torch.from_numpy(np.zeros((3, *samples.shape[1:]), np.float16))  # takes no memory where it is never written
    for top in range(0, samples.shape[1], BAND):
        above = min(top, period)
        band = samples[0, top - above : top + BAND + 1]
        if not (columns := np.flatnonzero(band.max(0) >= near.min())).size:
            continue
        span = slice(max(0, columns[0] - 2) // period * period, columns[-1] + 3)
        band = band[:, span]
        colours = tiled(pattern, *band.shape)
        for colour in range(3):
            own = colours == colour
            if (hit := own & (band >= near[colour])).any():
                share = blur(hit).div_(blur(own).clamp_(min=1))
                share.lerp_(torch.from_numpy(hit).float(), torch.from_numpy(own).float())
                mask[colour, top : top + BAND, span] = share[above : above + BAND]
    return mask


def tiled(pattern: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.tile(pattern, (height // len(pattern) + 1, width // len(pattern) + 1))[:height, :width]


def repair(mosaic: np.ndarray, pattern: np.ndarray, noise: tuple[float, float] | None) -> None:
    """Replace hot and dead pixels by the median of their colour's neighbours.

    A lens spreads even a star over the next pixels, and a fault has no such halo. So a pixel is hot only if it is twice
    as bright as all around it, and a halo of a twentieth of it can be ruled out in spite of the noise. It is dead
    if it is nearly black where all around it is lit and fairly even.
    """
    shot, read = noise or (0.0, 1e-8)
    margin = np.float32(6 * read**0.5)
    height, width = mosaic.shape
    for top in range(0, height, BAND):
        band = mosaic[top : top + BAND]
        middle, left, right = band[:, 2:-2], band[:, :-4], band[:, 4:]  # a quick first test, along the row
        odd = (middle > 2 * np.maximum(left, right) + margin) | (middle < 0.1 * np.minimum(left, right) - margin)
        y, x = np.divmod(np.flatnonzero(odd), width - 4) + np.array([[top], [2]])

        rows, columns = mirrored(y, height)[:, :, None], mirrored(x, width)[:, None]
        patch = mosaic[rows, columns]  # (N, 7, 7)
        value = patch[:, 3, 3].copy()
        patch[:, 3, 3] = patch[:, 3, 1]  # which leaves the neighbours alone
        around = patch[:, 1:-1, 1:-1]
        high = around.max((1, 2)).clip(min=0)
        cross = patch[:, 3] + patch[:, :, 3]
        halo = (cross[:, 2] + cross[:, 4] - cross[:, 0] - cross[:, 6]) / 4  # one pixel away, less three pixels away
        hot = (value > 2 * high) & (halo.clip(min=0) + 1.5 * np.sqrt(shot * high + read) < 0.05 * (value - high))

        colours = pattern[rows % len(pattern), columns % len(pattern)][:, 1:-1, 1:-1]
        same = np.where(colours == colours[:, 2:3, 2:3], around, np.nan)
        low, spread = around.min((1, 2)), np.nanmax(same, (1, 2)) - np.nanmin(same, (1, 2))
        faulty = hot | ((value < 0.1 * low - margin) & (low - value > 2 * spread))
        mosaic[y[faulty], x[faulty]] = torch.from_numpy(same[faulty]).flatten(1).nanmedian(1).values.numpy()


def mirrored(centres: np.ndarray, size: int) -> np.ndarray:
    """(N, 7): the positions around each centre, reflected at the picture's edges."""
    return size - 1 - np.abs(size - 1 - np.abs(centres[:, None] + np.arange(-3, 4)))


def green_noise(samples: np.ndarray, pattern: np.ndarray | None) -> tuple[float, float] | None:
    """In a picture that is already demosaicked, only every other pixel has noise of its own."""
    plane = dict(planes(samples, pattern)).get(1, samples[0])
    return estimate_noise(torch.from_numpy(plane[::2, ::2] if pattern is None else plane))


def estimate_noise(plane: Tensor) -> tuple[float, float] | None:
    """The (shot, read) of variance = shot * value + read, from samples of one colour. None if they do not tell."""
    if min(plane.shape) < 32:
        return None
    step = max(8, math.isqrt(plane.numel() // 16000))  # more blocks than this tell no more
    blocks = plane.unfold(0, 10, step).unfold(1, 10, step).flatten(0, 1)  # (N, 10, 10)
    blocks = blocks[(blocks.amax((1, 2)) < 0.98 * blocks.max()) & blocks.flatten(1).any(1)]  # not clipped, not all 0
    if len(blocks) < 8:
        return None
    # Second differences along both axes cancel slopes and straight edges, and multiply white noise's variance by 36.
    variance = blocks.diff(n=2, dim=1).diff(n=2, dim=2).square().mean((1, 2)) / 36
    mean = blocks.mean((1, 2)).clamp(min=0)

    # Texture adds variance too, so at each brightness only the flattest fifth of the blocks is believed.
    groups = mean.argsort().chunk(min(24, len(blocks) // 4))
    level = torch.stack([mean[g].median() for g in groups]).double()
    flattest = torch.stack([variance[g].quantile(0.2) for g in groups]).double()
    return fit_noise(level, flattest / 0.75)  # on pure noise, that quantile is 0.75 of the true variance


def fit_noise(level: Tensor, variance: Tensor) -> tuple[float, float] | None:
    """Try each ratio of read to shot, fit shot to it, and keep the best pair.

    What texture is left only adds variance, so the line is fitted from below: a point over it costs a quarter as much.
    """
    ratios = torch.logspace(-5, -1.5, 36, dtype=torch.float64)[:, None]
    log_shots = (variance + 1e-14).log() - (level + ratios).log()  # (ratios, levels): the shot that each point implies
    log_shot = log_shots.quantile(0.2, dim=1, keepdim=True)
    cost = torch.maximum(0.25 * (log_shots - log_shot), log_shot - log_shots).sum(1, keepdim=True)
    # shot is the value of one electron. No sensor reads to better than that, so read >= shot^2, or ratio >= shot.
    best = cost.masked_fill(log_shot.exp() > ratios, torch.inf).argmin()
    shot, ratio = float(log_shot[best].exp()), float(ratios[best])
    if not 1e-7 < shot <= ratio:  # too little or too much for any camera: a drawing or a test pattern
        return None
    return shot, max(shot * ratio, 1e-9)
