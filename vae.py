"""The autoencoder of FLUX, SD-1.5 and nano: pictures in [-1, 1] to small latents, and back.

Diffusion runs on the latent, which is 8 times smaller each way (4 in nano). The VAE was trained on ordinary photos and
knows nothing of HDR. The paper's finding (Sec. 3.2) is that it need not: a PU21 picture passes through unharmed.

    python evaluate.py vae --model nano --size 64
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import Attention, ResNet, to_grid, to_tokens

WHOLE, TILE, OVERLAP = 1280**2, 1024, 256  # in pixels: up to WHOLE, a picture goes through in one piece


@dataclass(frozen=True)
class Config:  # the defaults are SD-1.5's
    block_out_channels: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: int = 2
    latent_channels: int = 4
    norm_num_groups: int = 32
    scaling_factor: float = 0.18215  # with the shift, it gives the latents the unit variance of the noise
    shift_factor: float = 0.0
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True

    @property
    def stride(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)


class Middle(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(ResNet(width, width, groups) for _ in range(2))
        self.group_norm = nn.GroupNorm(groups, width, 1e-6)
        self.attention = Attention(width, heads=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.resnets[0](x)
        x = x + to_grid(self.attention(to_tokens(self.group_norm(x))), x.shape[2])
        return self.resnets[1](x)


class Level(nn.Module):
    """The ResNets of one size, and the convolution that leads to the next."""

    def __init__(self, in_width: int, width: int, count: int, groups: int, down: bool, up: bool) -> None:
        super().__init__()
        self.resnets = nn.Sequential(*(ResNet(width if i else in_width, width, groups) for i in range(count)))
        self.downsample = nn.Conv2d(width, width, 3, stride=2) if down else None
        self.upsample = nn.Conv2d(width, width, 3, padding=1) if up else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.resnets(x)
        if self.downsample is not None:
            x = self.downsample(F.pad(x, (0, 1, 0, 1)))
        if self.upsample is not None:
            x = self.upsample(F.interpolate(x, scale_factor=2))
        return x


class Coder(nn.Module):
    """The encoder, or its mirror image, the decoder."""

    def __init__(self, config: Config, encoder: bool) -> None:
        super().__init__()
        widths, groups = config.block_out_channels[:: 1 if encoder else -1], config.norm_num_groups
        count = config.layers_per_block + (not encoder)
        self.is_encoder = encoder
        self.conv_in = nn.Conv2d(3 if encoder else config.latent_channels, widths[0], 3, padding=1)
        self.levels = nn.Sequential()
        for i, width in enumerate(widths):
            in_width, more = widths[max(0, i - 1)], i < len(widths) - 1
            self.levels.append(Level(in_width, width, count, groups, down=more and encoder, up=more and not encoder))
        self.mid_block = Middle(config.block_out_channels[-1], groups)
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], 1e-6)
        self.conv_out = nn.Conv2d(widths[-1], 2 * config.latent_channels if encoder else 3, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x.contiguous(memory_format=torch.channels_last))
        x = self.mid_block(self.levels(x)) if self.is_encoder else self.levels(self.mid_block(x))
        return self.conv_out(F.silu(self.conv_norm_out(x)))


def blended_tiles(function: Callable[[Tensor], Tensor], x: Tensor, cell: int, out_cell: int) -> Tensor:
    """Lossy, for bounded memory: each tile is normalised on its own, so tiles differ a little and are cross-faded.

    One position of `x` is `cell` pixels wide, and one of the function's result is `out_cell` pixels wide.
    """
    height, width = x.shape[2] * cell, x.shape[3] * cell
    if height * width <= WHOLE:
        return function(x)
    total: Tensor | float = 0.0
    weight: Tensor | float = 0.0
    for top, left in product(*(range(0, max(1, side - OVERLAP), TILE - OVERLAP) for side in (height, width))):
        tile = function(x[..., top // cell : (top + TILE) // cell, left // cell : (left + TILE) // cell])
        fade = torch.outer(*(torch.bartlett_window(n + 2, False, device=x.device)[1:-1] for n in tile.shape[2:]))
        row, column = top // out_cell, left // out_cell
        margins = (column, width // out_cell - column - tile.shape[3], row, height // out_cell - row - tile.shape[2])
        total, weight = total + F.pad(tile * fade, margins), weight + F.pad(fade, margins)
    return torch.as_tensor(total / weight)


class VAE(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        channels = config.latent_channels
        self.encoder, self.decoder = Coder(config, encoder=True), Coder(config, encoder=False)
        self.quant_conv = nn.Conv2d(2 * channels, 2 * channels, 1) if config.use_quant_conv else nn.Identity()
        self.post_quant_conv = nn.Conv2d(channels, channels, 1) if config.use_post_quant_conv else nn.Identity()

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return self.config.latent_channels, height // self.config.stride, width // self.config.stride

    def encode(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of the latent, on the denoiser's scale. A latent is mean + std * noise."""
        moments = self.quant_conv(blended_tiles(self.encoder, pictures, 1, self.config.stride))
        mean, log_variance = moments.float().contiguous().chunk(2, dim=1)
        std = (log_variance.clamp(-30, 20) / 2).exp()
        return (mean - self.config.shift_factor) * self.config.scaling_factor, std * self.config.scaling_factor

    def decode(self, latent: Tensor) -> Tensor:
        unscaled = latent / self.config.scaling_factor + self.config.shift_factor
        return blended_tiles(self.decoder, self.post_quant_conv(unscaled), self.config.stride, 1).float().contiguous()
