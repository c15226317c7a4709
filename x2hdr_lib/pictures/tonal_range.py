"""How many stops a picture spans: the paper's test of training crops (Sec. D.1) and of generated pictures."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures import rgb


def gaussian_blur(planes: Tensor, sigma: float, radius: int, padding: str) -> Tensor:
    """(C, H, W) to the same shape."""
    taps = (-0.5 * (torch.arange(-radius, radius + 1) / sigma) ** 2).softmax(0).to(planes)
    planes = F.pad(planes[None], (radius,) * 4, mode=padding)
    channels = planes.shape[1]
    planes = F.conv2d(planes, taps.expand(channels, 1, 1, -1), groups=channels)
    return F.conv2d(planes, taps[:, None].expand(channels, 1, -1, 1), groups=channels)[0]


def dynamic_range(linear: Tensor) -> float:
    """Eq. 6: the stops between the 0.5th and 99.5th percentiles of luminance, smoothed with a sigma of 3 pixels."""
    smooth = gaussian_blur(rgb.luminance(linear.clamp(min=0)), sigma=3, radius=12, padding="replicate")
    low, high = rgb.quantile(smooth, 0.005), rgb.quantile(smooth, 0.995)
    return math.log2(high / max(low, high * 2**-32)) if high > 0 else 0.0  # true black counts as 32 stops down
