"""Two ways to smooth: a small blur, and the filling of holes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures import rgb


def blur(picture: Tensor, step: int = 1) -> Tensor:
    """Weights of 1, 2, 1 along the last two axes, `step` pixels apart. It removes a checkerboard entirely."""
    for axis in (-2, -1):  # sums of shifted pictures are several times faster than a convolution of few channels
        length = picture.shape[axis]
        edge = min(step, length)
        padded = torch.cat([picture.narrow(axis, 0, edge), picture, picture.narrow(axis, length - edge, edge)], axis)
        picture = (padded.narrow(axis, 0, length) + padded.narrow(axis, 2 * edge, length)).add_(picture, alpha=2)
    return picture.div_(16)


def fill(values: Tensor, weight: Tensor) -> Tensor:
    """Keep `values` where `weight` is 1, and fill the holes smoothly from ever smaller copies, in which they close."""
    if max(values.shape[1:]) == 1:
        return values * (weight > 0)
    total, coarse_weight = (F.avg_pool2d(F.pad(x, (0, 1, 0, 1)), 2) for x in (values * weight, weight))
    coarse = fill(total / coarse_weight.clamp(min=1e-12), (2 * coarse_weight).clamp(max=1))
    return torch.lerp(rgb.resize(coarse, values.shape[1:], antialias=False), values, weight)
