"""Carry a small reconstruction back onto the full-size measurement.

A model sees a fraction of a megapixel, and a large one repaints everything it sees. The sensor is right wherever it
did not clip, so those values stay. Where one channel clipped, the model gives the colour and the other channels give
the detail. Only where all three clipped does the model give the brightness too.

    python sample.py --raw x2hdr_assets/example.dng            # compare with --no-fuse
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import rgb
from camera import Capture

BAND = 2**20  # pixels fused at a time, which bounds the memory used


def shrink(capture: Capture, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The measurement at a model's working size, and the share of each of its values that clipped."""
    clipped = torch.cat([rgb.resize(plane[None].float(), size) for plane in capture.clipped])
    return rgb.resize(capture.linear, size), clipped.clamp(0, 1)


def fill(values: Tensor, weight: Tensor) -> Tensor:
    """Keep `values` where `weight` is 1, and fill the holes smoothly from ever smaller copies (push-pull)."""
    if max(values.shape[1:]) == 1:
        return values * (weight > 0)
    total, coarse_weight = (F.avg_pool2d(F.pad(x, (0, 1, 0, 1)), 2) for x in (values * weight, weight))
    coarse = fill(total / coarse_weight.clamp(min=1e-12), (2 * coarse_weight).clamp(max=1))
    return torch.lerp(rgb.resize(coarse, values.shape[1:], antialias=False), values, weight)


def match(guess: Tensor, capture: Capture) -> Tensor:
    """Give a model's picture the measurement's exposure and colour, judged from the unclipped pixels nearby."""
    measured, clipped = shrink(capture, (guess.shape[1], guess.shape[2]))
    bright = (measured / capture.ceiling).amax(0, keepdim=True).clamp(1e-3, 1)  # shadows say little about highlights
    weight = (clipped == 0) * bright * 0.25  # well under 1, so that `fill` smooths the known gains too
    if not weight.any():  # all clipped: the darkest part of the guess is put at the clip level
        return guess * (capture.ceiling / guess.amin((1, 2), keepdim=True).clamp(min=1e-6))
    stops = (measured.clamp(min=1e-4) / guess.clamp(min=1e-4 * float(guess.median()) + 1e-12)).log2()
    typical = (stops * weight).sum() / weight.sum()
    return guess * (typical + fill((stops - typical).clamp(-3, 3), weight)).exp2()


def fuse(capture: Capture, guess: Tensor) -> Tensor:
    """Full-size linear Rec.709. `guess` is in the capture's RGB, at any size and exposure."""
    result = rgb.resize(match(guess.clamp(min=0), capture).clamp(min=1e-6), capture.linear.shape[1:], antialias=False)
    rows = max(1, BAND // result.shape[2])
    for out, measured, clipped in zip(
        *(x.split(rows, 1) for x in (result, capture.linear, capture.clipped)), strict=True
    ):
        if clipped.any():
            measured = restore(measured, clipped.float(), out, capture.ceiling)
        out.copy_(rgb.transform(capture.matrix, measured))
    return result


def restore(measured: Tensor, clipped: Tensor, guess: Tensor, ceiling: Tensor) -> Tensor:
    """Full-size pixels with their clipped channels replaced.

    Say green clipped at 1 and the guess is (1.2, 1.5, 1.0), but red and blue measure 10% more than guessed. That is
    detail too fine for the guess, so green gets it too: 1.65. With no channel to trust, the 0.05s make the ratio 1.
    """
    # A channel's say fades out over the last quarter of its range, so that no seam shows where it clips.
    trust = (1 - clipped) * (4 * (1 - measured / ceiling)).clamp(0, 1)
    detail = ((trust * measured).sum(0) + 0.05) / ((trust * guess).sum(0) + 0.05)
    at_least = torch.maximum(measured, clipped * ceiling)
    return torch.lerp(measured, torch.maximum(guess * detail, at_least), clipped)
