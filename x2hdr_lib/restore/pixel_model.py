"""The attention-gated residual U-Net of Dalal Fig. 2, which works on pixels with no VAE.

Each level halves the size, so deep levels see far and shallow ones see detail. On the way back up, a gate
driven by the deep features decides where the shallow ones may pass. One vector, made of the time and a
summary of the whole frame, scales and shifts every block. No layer normalises over the picture, so a pixel's
result depends on its neighbourhood alone and a large picture can be run in tiles.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from x2hdr_lib.restore.filters import blur


@dataclass(frozen=True)
class Config:
    in_channels: int
    widths: tuple[int, ...]  # channels at each level
    context: int = 0  # length of the conditioning vector, or 0 for none
    patch: int = 2  # the first level holds patch x patch pixels in one cell, for 1/patch^2 of the work
    out_channels: int = 3
    smooth: bool = False  # enlarge by interpolation; repeating pixels leaves plaid in flat skies
    whole_frame: bool = False  # every place learns the mean of all places, and the output has one value for each cell

    @property
    def stride(self) -> int:
        return self.patch * 2 ** (len(self.widths) - 1)


NOISE = Config(in_channels=6, widths=(32, 48, 64))  # for denoise.py
EMBEDDING = 64  # the width of the vector that scales and shifts the blocks


class ResBlock(nn.Module):
    def __init__(self, width: int, conditioned: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.modulation = nn.Linear(EMBEDDING, 2 * width) if conditioned else None
        nn.init.zeros_(self.conv2.weight)  # starting as the identity is what lets it train without normalisation

    def forward(self, x: Tensor, embedding: Tensor | None) -> Tensor:
        h = self.conv1(x)
        if self.modulation is not None:
            scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
            h = torch.addcmul(shift, h, 1 + scale)
        return x + self.conv2(F.relu(h))


class AttentionGate(nn.Module):
    """Weighs the skip connection at each pixel by a number in (0, 1)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_skip = nn.Conv2d(width, width // 2, 1)
        self.from_deep = nn.Conv2d(width, width // 2, 1, bias=False)
        self.score = nn.Conv2d(width // 2, 1, 1)

    def forward(self, skip: Tensor, deep: Tensor) -> Tensor:
        return skip * torch.sigmoid(self.score(F.relu(self.from_skip(skip) + self.from_deep(deep))))


class UNet(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        widths, conditioned = config.widths, config.context > 0
        self.embed = None
        if conditioned:
            self.embed = nn.Sequential(nn.Linear(config.context, EMBEDDING), nn.SiLU(), nn.Linear(EMBEDDING, EMBEDDING))
        self.conv_in = nn.Conv2d(config.in_channels * config.patch**2, widths[0], 3, padding=1)
        self.down = nn.ModuleList(ResBlock(width, conditioned) for width in widths[:-1])
        self.widen = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in pairwise(widths))
        self.middle = ResBlock(widths[-1], conditioned)
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairwise(widths))
        self.gates = nn.ModuleList(AttentionGate(width) for width in widths[:-1])
        self.up = nn.ModuleList(ResBlock(width, conditioned) for width in widths[:-1])
        self.from_mean = nn.Conv2d(widths[-1], widths[-1] + EMBEDDING, 1) if config.whole_frame else None
        outputs = config.out_channels * (1 if config.whole_frame else config.patch**2)
        self.conv_out = nn.Conv2d(widths[0], outputs, 3, padding=1)
        nn.init.zeros_(self.conv_out.weight)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """(B, in_channels, H, W) of any size, and (B, context), to float32 (B, 3, H, W)."""
        height, width = x.shape[-2:]
        x = F.pad(x, (0, -width % self.config.stride, 0, -height % self.config.stride), mode="replicate")
        x = F.pixel_unshuffle(x, self.config.patch).contiguous(memory_format=torch.channels_last)
        embedding = None if self.embed is None else self.embed(context)

        x, skips = self.conv_in(x), []
        for block, widen in zip(self.down, self.widen, strict=True):
            skips.append(block(x, embedding))
            x = widen(F.max_pool2d(skips[-1], 2))
        if self.from_mean is not None:
            shift, verdict = self.from_mean(F.relu(x).mean((2, 3), keepdim=True)).split([x.shape[1], EMBEDDING], dim=1)
            x = x + shift
            embedding = embedding + verdict.flatten(1)
        x = self.middle(x, embedding)
        for level, skip in reversed(list(enumerate(skips))):
            x = F.interpolate(
                self.narrow[level](x), scale_factor=2, mode="bilinear" if self.config.smooth else "nearest"
            )
            x = self.up[level](x + self.gates[level](skip, x), embedding)

        x = self.conv_out(x).float()
        if self.config.whole_frame:
            return x[..., : -(-height // self.config.patch), : -(-width // self.config.patch)]
        x = F.pixel_shuffle(x, self.config.patch)[..., :height, :width]
        return blur(x.contiguous()) if self.config.smooth else x
