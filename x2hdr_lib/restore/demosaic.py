"""Remove a sensor's noise and demosaic, in one pass over a Bayer mosaic. This is a plain regression, and no diffusion.

On the mosaic, each sample's noise is still its own, and shadows still swing below zero. A pixel counts photons, so
variance = shot * value + read, and a signed square root makes that about the same everywhere. The network has no
biases, so twice the contrast and twice the noise give twice the correction: one network serves every camera and ISO.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from x2hdr_lib.pictures.raw import Raw
from x2hdr_lib.restore.filters import blur

COLOURS = [0, 1, 1, 2]  # of the four samples of a 2x2 cell: RGGB
TILE, MARGIN = 256, 12  # in cells; multiples of the network's stride, so that all tiles share one grid


@dataclass(frozen=True)
class Config:
    widths: tuple[int, ...] = (32, 48, 64)  # at a half, a quarter and an eighth of the mosaic's size


def compress(linear: Tensor, toe: Tensor) -> Tensor:
    """A square root above `toe`, and a straight line through zero."""
    return linear * (linear.abs() + toe).rsqrt_()


def expand(root: Tensor, toe: Tensor) -> Tensor:
    return root * (root.abs() + torch.addcmul(4 * toe, root, root).sqrt()) / 2


def toe_for(shot: Tensor, read: Tensor) -> Tensor:
    """Where the electronics' noise takes over from the photons'."""
    return read / shot + 4 * shot + 1e-4


def sampled(pixels: Tensor) -> Tensor:
    """(..., 3, H, W) to (..., 4, H / 2, W / 2): the one colour that each pixel of a cell measures."""
    return F.pixel_unshuffle(pixels, 2)[..., [4 * colour + i for i, colour in enumerate(COLOURS)], :, :]


@cache
def bilinear_kernel() -> Tensor:
    """(12, 4, 3, 3): plain interpolation, as a convolution from a cell's 4 samples to its 4 pixels' 3 colours."""
    impulses = torch.eye(36).view(36, 4, 3, 3)
    samples = F.pixel_shuffle(impulses, 2)[:, 0]  # (36, 6, 6)
    colour = torch.tensor(COLOURS).view(2, 2).repeat(3, 3)
    red, green, blue = (samples * (colour == c) for c in range(3))
    green = torch.where(colour == 1, green, 2 * blur(green))
    pixels = torch.stack([4 * blur(red), green, 4 * blur(blue)], dim=1)[..., 2:4, 2:4]
    return pixels.flatten(1).T.reshape(12, 4, 3, 3)


def interpolate(cells: Tensor) -> Tensor:
    with torch.autocast(cells.device.type, enabled=False):  # 8 bits are enough only for the network's correction
        return F.conv2d(cells, bilinear_kernel().to(cells.device), padding=1)


def conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


class Demosaic(nn.Module):
    """A U-Net with one convolution where others have a block, since it runs on every pixel of a camera's picture."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        steps = list(pairwise(config.widths))
        self.conv_in = conv(8, config.widths[0])
        self.down = nn.ModuleList(conv(width, width) for width in config.widths)
        self.halve = nn.ModuleList(nn.Conv2d(a, b, 2, stride=2, bias=False) for a, b in steps)
        self.double_ = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, stride=2, bias=False) for a, b in steps)
        self.up = nn.ModuleList(conv(width, width) for width in config.widths)
        self.conv_out = conv(config.widths[0], 12)
        nn.init.zeros_(self.conv_out.weight)

    def forward(self, cells: Tensor, shot: Tensor) -> Tensor:
        """(B, 4, h, w) compressed samples and (B, 1, 1, 1) shot noise to (B, 3, 2h, 2w) compressed RGB."""
        mean = blur(blur(cells), 2)  # split off, since it can be hundreds of times the noise
        noise = shot.sqrt().expand_as(mean[:, :1])
        x = torch.cat([cells - mean, mean[:, :2] / 16, mean[:, 3:] / 16, noise], dim=1)
        x = self.conv_in(x.contiguous(memory_format=torch.channels_last))

        skips = []
        for level, layer in enumerate(self.down):
            x = self.halve[level - 1](x) if level else x
            x = x + layer(x).relu_()
            skips.append(x)
        for level in reversed(range(len(self.up))):
            x = x if x is skips[level] else self.double_[level](x).add_(skips[level])
            x = x + self.up[level](x).relu_()
        return F.pixel_shuffle(interpolate(cells).add_(self.conv_out(x)), 2)


def demosaic(network: Demosaic, strength: float, raw: Raw) -> Tensor:
    """Balanced camera RGB, (3, H, W), with this share of the noise removed."""
    assert raw.red is not None
    device = network.conv_in.weight.device
    shot, read = torch.tensor(raw.noise or (1e-7, 1e-12), device=device).view(2, 1, 1, 1, 1)
    toe = toe_for(shot, read)
    gains = raw.balance[COLOURS].to(device)

    # Mirroring keeps the pattern. Each tile starts on a red sample, so the first may start outside the picture.
    (height, width), side, margin = raw.size, 2 * TILE, 2 * MARGIN
    result = torch.empty(3, height, width)
    for top, left in product(range(-raw.red[0], height, side), range(-raw.red[1], width, side)):
        rows = slice(max(top, 0), min(top + side, height))
        columns = slice(max(left, 0), min(left + side, width))
        tall, wide = (n + -n % 8 + 2 * margin for n in (rows.stop - top, columns.stop - left))
        tile = mirrored(raw.mosaic, top - margin, left - margin, tall, wide).to(device)
        cells = compress(F.pixel_unshuffle(tile[None, None], 2) * gains, toe)
        root = network(cells, shot)
        if strength < 1:  # what it took from the measured samples is given back in part
            removed = cells - sampled(root)
            root = root + (1 - strength) * F.pixel_shuffle(interpolate(removed), 2)
        root = root[0, :, margin + rows.start - top :, margin + columns.start - left :]
        result[:, rows, columns] = expand(root[:, : rows.stop - rows.start, : columns.stop - columns.start], toe[0])
    return result


def mirrored(mosaic: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """A window that may reach past the edges."""
    inside = mosaic[max(top, 0) : top + height, max(left, 0) : left + width]
    above, before = max(-top, 0), max(-left, 0)
    padding = (above, height - above - inside.shape[0]), (before, width - before - inside.shape[1])
    return torch.from_numpy(np.pad(inside.numpy(), padding, mode="reflect"))
