"""Remove the noise of a RAW that is demosaicked already: X-Trans, a linear DNG, an EXR. Bayer's has demosaic.py.

A pixel counts photons, so its variance grows with its value ("shot" noise), and the electronics add a constant ("read"
noise): variance = shot * value + read. A square root, the generalised Anscombe transform, makes that variance 1
everywhere, for every camera and ISO, so one small network serves all. The network's correction is in those units too,
so a picture with little noise can only be changed a little.
"""

from collections.abc import Callable
from functools import reduce
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore.pixel_model import UNet

TILE, MARGIN = 512, 32  # multiples of the network's stride, so that all tiles share one grid


def stabilise(raw: Tensor, shot: Tensor, read: Tensor) -> Tensor:
    """To units of the noise: (2 / shot) (sqrt(shot * raw + read) - sqrt(read)), rearranged so that nothing cancels."""
    return 2 * raw / ((shot * raw + read).sqrt() + read.sqrt())


def unstabilise(sigmas: Tensor, shot: Tensor, read: Tensor) -> Tensor:
    return sigmas * (shot * sigmas / 4 + read.sqrt())


def clean(network: UNet, sigmas: Tensor) -> Tensor:
    """(B, 3, H, W) in units of noise. The local mean is split off, since it can be hundreds of times the noise."""
    mean = F.pad(sigmas / 25, (2, 2, 2, 2), mode="replicate")  # of 5x5 pixels
    for axis in (2, 3):  # several times faster as sums than as avg_pool2d
        mean = reduce(torch.add, (mean.narrow(axis, i, sigmas.shape[axis]) for i in range(5)))
    detail = sigmas - mean
    detail = detail * torch.rsqrt(4 + detail.abs() / 4)  # strong edges are compressed, noise is not
    level = mean.log1p() / 2 - 1  # about -1 to 2
    return sigmas + network(torch.cat([detail, level], dim=1))


def in_tiles(function: Callable[[Tensor], Tensor], picture: Tensor, tile: int, margin: int) -> Tensor:
    """Apply a local function to overlapping tiles, and keep the middle of each. Being local, it needs no blending."""
    result = torch.empty_like(picture)
    for y, x in product(range(0, picture.shape[1], tile), range(0, picture.shape[2], tile)):
        top, left = min(y, margin), min(x, margin)
        done = function(picture[:, y - top : y + tile + margin, x - left : x + tile + margin])
        result[:, y : y + tile, x : x + tile] = done[:, top : top + tile, left : left + tile]
    return result


def denoise(network: UNet, capture: Capture, strength: float = 1) -> Tensor:
    """The linear values, of a capture that has a noise estimate, with this share of the noise removed."""
    device = next(network.parameters()).device
    shot, read = torch.tensor(capture.noise, device=device)
    balance = capture.balance.to(device)

    def one_tile(linear: Tensor) -> Tensor:
        sigmas = stabilise(linear.to(device).clamp(min=0) / balance, shot, read)
        return unstabilise(clean(network, sigmas[None])[0].clamp(min=0), shot, read) * balance

    result = in_tiles(one_tile, capture.linear, TILE, MARGIN).lerp_(capture.linear, 1 - strength)
    return torch.where(capture.clipped < 1, result, capture.linear, out=result)
