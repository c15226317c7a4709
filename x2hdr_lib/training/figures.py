"""The pictures that show how a run is doing, with no plotting library. A figure is an sRGB picture, (3, H, W)."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from x2hdr_lib.pictures import rgb


def labelled(srgb: Tensor, text: str, size: int = 12) -> Tensor:
    """With a line of text above it."""
    line = Image.new("RGB", (srgb.shape[2], size + 6), "white")
    ImageDraw.Draw(line).text((3, 2), " ".join(text.split()), "black", font_size=size)
    return torch.cat([rgb.from_array(np.asarray(line)), srgb], dim=1)


def before_and_after(before: Tensor, after: Tensor, step: int) -> Tensor:
    """Side by side, or one above the other if they are wide."""
    pair = [labelled(before, "Before training", 18), labelled(after, f"After {step} steps", 18)]
    height, width = max(x.shape[1] for x in pair), max(x.shape[2] for x in pair)
    pair = [F.pad(x, (6, width - x.shape[2] + 6, 0, height - x.shape[1] + 6), value=1) for x in pair]
    return torch.cat(pair, dim=1 if width > 2 * height else 2)


def loss_curve(log: list[list[float]]) -> Tensor:
    """From each step's loss, and its validation loss or NaN."""
    losses, validation = np.array(log).T
    steps = np.arange(1, len(log) + 1)
    window = np.ones(len(log) // 50 + 1)
    smooth = np.convolve(losses, window, "same") / np.convolve(np.ones(len(log)), window, "same")
    low, high = np.nanmin([smooth, validation]), np.nanmax([smooth, validation]) + 1e-6

    def points(values: np.ndarray) -> list[tuple[float, float]]:
        xs, ys = 60 + 560 * steps / len(log), 290 - 260 * (values - low) / (high - low)
        return [(x, y) for x, y in zip(xs, ys, strict=True) if np.isfinite(y)]

    image = Image.new("RGB", (640, 320), "white")
    canvas = ImageDraw.Draw(image)
    for share in np.linspace(0, 1, 5):
        canvas.line([(60, 290 - 260 * share), (620, 290 - 260 * share)], "lightgrey")
        canvas.text((54, 290 - 260 * share), f"{low + share * (high - low):.4g}", "black", anchor="rm")
        canvas.text((60 + 560 * share, 300), f"{share * len(log):g}", "black", anchor="ma")
    canvas.line(points(smooth), "blue")
    for point in points(validation):
        canvas.circle(point, 3, "red")
    canvas.text((60, 8), f"loss at each step (the mean of {len(window)})", "blue")
    canvas.text((300, 8), "validation loss", "red")
    return rgb.from_array(np.asarray(image))
