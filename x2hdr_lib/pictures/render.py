"""From scene light to what a screen shows."""

import torch
from torch import Tensor

from x2hdr_lib.pictures import rgb


def auto_exposure(linear: Tensor) -> float:
    """The gain for a picture with no scale of its own: middle grey on average, unless that burns a tenth of it."""
    step = max(1, max(linear.shape[1:]) // 256)
    light = rgb.luminance(linear[:, ::step, ::step].float()).flatten()
    light = light[(light > 0) & light.isfinite()]
    if not len(light):
        return 1.0
    bright = rgb.quantile(light, 0.9)
    average = float(torch.log(light.clamp(bright / 64, bright)).mean().exp())
    return min(rgb.MIDDLE_GREY / average, 0.8 / bright)
