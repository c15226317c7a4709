"""Tables and figures for evaluate.py, with no plotting library. A figure is an sRGB picture, (3, H, W).

A mean alone hides how much pictures differ, so every figure in a summary comes with its standard deviation.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from x2hdr_lib.pictures import hdr_io, rgb
from x2hdr_lib.training.figures import labelled as labelled

Attempt = Callable[[object], AbstractContextManager]  # `with attempt(file):` reports a failure, and goes on
INKS = ("black", "red", "green", "blue", "darkorange", "purple")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print it as Markdown."""
    widths = [max(len(row[i]) for row in (header, *rows)) for i in range(len(header))]
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)


def spread(values: Sequence[float]) -> str:
    """Mean and standard deviation."""
    digits = 3 if max(map(abs, values)) <= 1 else 2
    return f"{np.mean(values):.{digits}f} +- {np.std(values):.{digits}f}"


def summary(title: str, scores: Mapping[str, Sequence[Mapping[str, float]]]) -> None:
    """One row for each method, from its scores on each picture."""
    metrics = list(next(iter(scores.values()))[0])
    rows = [[name, *(spread([row[m] for row in pictures]) for m in metrics)] for name, pictures in scores.items()]
    table([title, *metrics], rows)


def strips(pictures: Sequence[Tensor]) -> Tensor:
    """The EV strips of these linear pictures in a row, each exposed to put its median at middle grey."""
    return torch.cat([hdr_io.ev_strip(x * rgb.MIDDLE_GREY / x.median()) for x in pictures], dim=2)


def stacked(figures: Sequence[Tensor]) -> Tensor:
    width = max(figure.shape[2] for figure in figures)
    return torch.cat([F.pad(figure, (0, width - figure.shape[2], 0, 2), value=1) for figure in figures], dim=1)


def histograms(series: Mapping[str, Tensor], low: float, high: float, bins: int, title: str) -> Tensor:
    image = Image.new("RGB", (768, 240), "white")
    draw = ImageDraw.Draw(image)
    xs = np.linspace(20, 748, bins + 1)
    shares = [torch.histc(values.clamp(low, high), bins, low, high) / values.numel() for values in series.values()]
    top = max(float(share.max()) for share in shares)
    for i, (name, share) in enumerate(zip(series, shares, strict=True)):
        ink = INKS[i % len(INKS)]
        draw.line([(xs[b + side], 215 - 190 * float(share[b]) / top) for b in range(bins) for side in (0, 1)], ink, 2)
        draw.text((640, 5 + 12 * i), name, ink)
    for x, value in zip(np.linspace(20, 748, 6), np.linspace(low, high, 6), strict=True):
        draw.text((x - 6, 222), f"{value:g}", "black")
    draw.text((20, 5), title, "black")
    return rgb.from_array(np.asarray(image))
