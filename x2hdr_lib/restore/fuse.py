"""Carry a small reconstruction back onto the full-size measurement.

A model sees a fraction of a megapixel, and a large one repaints everything it sees. The sensor is right wherever it
did not clip, so those values stay. Where one channel clipped, the model gives the colour and the other channels give
the detail. Only where all three clipped does the model give the brightness too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures import rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore.filters import fill

BAND = 2**18  # pixels fused at a time, which bounds the memory used


def fuse(capture: Capture, guess: Tensor, strength: float = 1) -> Tensor:
    """Full-size linear Rec.709. `guess` has the capture's RGB and exposure, at any size."""
    height, width = capture.size
    guess = guess.clamp(min=1e-6)[None]
    result = torch.empty(3, height, width)
    rows = max(1, BAND // width)
    for top in range(0, height, rows):
        band = capture.window(slice(top, top + rows), slice(None))
        y, x = band.clipped.amax(0).nonzero().T  # most pixels need nothing, so those that do are taken out in a row
        result[:, top : top + rows] = rgb.transform(capture.matrix, band.linear)
        if len(y):
            lost = band.mapped(lambda picture: picture[:, y, x][:, None])  # noqa: B023
            points = torch.stack([(x + 0.5) / width, (y + top + 0.5) / height], dim=1) * 2 - 1
            guessed = F.grid_sample(guess, points[None, None], padding_mode="border", align_corners=False)[0]
            restored = restore(lost.linear, lost.clipped.float(), guessed, lost.limit)
            if strength != 1:  # one gain for all channels, so that the colour stays
                added = (restored / lost.linear.clamp(min=1e-6)).amax(0).clamp(min=1)
                restored = restored * added ** (strength - 1)
            result[:, y + top, x] = rgb.transform(capture.matrix, restored)[:, 0]
    return result


def restore(measured: Tensor, clipped: Tensor, guess: Tensor, ceiling: Tensor) -> Tensor:
    """Full-size pixels with their clipped channels replaced.

    Say green clipped at 1 and the guess is (1.2, 1.5, 1.0), but red and blue measure 10% more than guessed. That is
    detail too fine for the guess, so green gets it too: 1.65. With no channel to trust, the 0.05s make the ratio 1.
    """
    # A channel's say fades out over the last quarter of its range, so that no seam shows where it clips.
    trust = (1 - clipped) * (4 * (1 - measured / ceiling)).clamp(0, 1)
    detail = ((trust * measured).sum(0).clamp(min=0) + 0.05) / ((trust * guess).sum(0) + 0.05)
    guess = guess * detail

    # A guess below the clip level is too dim. Raising each channel only to its own ceiling would give magenta, so the
    # guess is raised as a whole, until it is bright enough or has become white.
    at_least = torch.maximum(measured, clipped * ceiling)
    shortfall = 1 + ((1 - trust) * (at_least / guess - 1)).amax(0).clamp(min=0)
    raised = torch.minimum(guess * shortfall, at_least.amax(0))
    return torch.lerp(measured, guess.maximum(raised).maximum(at_least), clipped)


def match(guess: Tensor, small: Capture) -> Tensor:
    """Give a model's picture the measurement's colour and exposure, judged from the unclipped values nearby.

    Colour is judged only where no channel clipped. Beside a clipped green, correcting red and blue alone would turn a
    guess that is merely too dim magenta. Exposure is judged wherever any channel is left, and corrects all three.
    """
    bright = (small.linear / small.limit).amax(0, keepdim=True).clamp(1e-3, 1)  # shadows say little about highlights
    weight = (small.clipped == 0) * bright * 0.25  # well under 1, so that `fill` smooths the known gains too
    if not weight.any():  # all clipped: the darkest part of the guess is put at the clip level
        return guess * (small.white / guess.min().clamp(min=1e-6))
    near_black = 1e-4 * float(guess.median()) + 1e-12
    stops = (small.linear.clamp(min=1e-4) / guess.clamp(min=near_black)).log2()  # the gain that each value asks for
    tint = smooth(stops - stops.mean(0), weight.amin(0, keepdim=True))
    asked = ((stops - tint) * weight).sum(0, keepdim=True) / weight.sum(0).clamp(min=1e-12)
    return guess * (tint + smooth(asked, weight.amax(0, keepdim=True))).exp2()


def smooth(stops: Tensor, weight: Tensor) -> Tensor:
    """One gain for the whole picture, plus a local one of up to 3 stops that carries on into what has no weight."""
    overall = (stops * weight).sum((1, 2), keepdim=True) / weight.sum().clamp(min=1e-12)
    return overall + fill((stops - overall).clamp(-3, 3), weight)
