"""Stable Diffusion 1.5's U-Net: it predicts the noise in a latent, given the timestep and CLIP's reading of the prompt.

Convolutions do the local work at four sizes. After most of them, a small transformer lets every position look at
all the others and then at the prompt. The way up receives every result of the way down.

    python -c "import checkpoint, sd15_model as m; print(checkpoint.blank(m.UNet, m.Config()).mid_block)"
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from layers import Attention, Embedder, ResNet, sinusoids, to_grid, to_tokens


@dataclass(frozen=True)
class Config:
    in_channels: int = 4
    out_channels: int = 4
    block_out_channels: tuple[int, ...] = (320, 640, 1280, 1280)
    down_block_types: tuple[str, ...] = (*["CrossAttnDownBlock2D"] * 3, "DownBlock2D")
    up_block_types: tuple[str, ...] = ("UpBlock2D", *["CrossAttnUpBlock2D"] * 3)
    layers_per_block: int = 2
    attention_head_dim: int = 8  # misnamed in the checkpoint: it is the number of heads
    cross_attention_dim: int = 768
    norm_num_groups: int = 32
    norm_eps: float = 1e-5


class Transformer(nn.Module):
    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(config.norm_num_groups, width, 1e-6)
        self.proj_in, self.proj_out = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.attn1 = Attention(width, config.attention_head_dim, bias=False)
        self.attn2 = Attention(width, config.attention_head_dim, config.cross_attention_dim, bias=False)
        self.ff_in, self.ff_out = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        h = to_tokens(self.proj_in(self.norm(x)))
        h = h + self.attn1(self.norm1(h))
        h = h + self.attn2(self.norm2(h), text)
        value, gate = self.ff_in(self.norm3(h)).chunk(2, dim=-1)
        h = h + self.ff_out(value * F.gelu(gate))
        return x + self.proj_out(to_grid(h, x.shape[2]))


class Level(nn.Module):
    """ResNets with the given input widths, the first `attentions` of them followed by a transformer."""

    def __init__(self, in_widths: list[int], width: int, attentions: int, config: Config) -> None:
        super().__init__()
        settings = config.norm_num_groups, config.norm_eps, 4 * config.block_out_channels[0]
        self.resnets = nn.ModuleList(ResNet(in_width, width, *settings) for in_width in in_widths)
        self.attentions = nn.ModuleList(Transformer(width, config) for _ in range(attentions))
        self.downsample: nn.Module | None = None
        self.upsample: nn.Module | None = None

    def forward(self, i: int, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x = self.resnets[i](x, time)
        return self.attentions[i](x, text) if i < len(self.attentions) else x


class UNet(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.recompute = False  # gradient checkpointing
        widths, count = config.block_out_channels, config.layers_per_block
        self.time_embedding = Embedder(widths[0], 4 * widths[0])
        self.conv_in = nn.Conv2d(config.in_channels, widths[0], 3, padding=1)

        self.down_blocks, skips = nn.ModuleList(), [widths[0]]  # the widths that forward() will hand to the way up
        for i, (width, kind) in enumerate(zip(widths, config.down_block_types, strict=True)):
            level = Level([skips[-1]] + [width] * (count - 1), width, count * ("Attn" in kind), config)
            skips += [width] * count
            if i < len(widths) - 1:
                level.downsample = nn.Conv2d(width, width, 3, stride=2, padding=1)
                skips.append(width)
            self.down_blocks.append(level)

        self.mid_block = Level([widths[-1]] * 2, widths[-1], 1, config)

        self.up_blocks, below = nn.ModuleList(), widths[-1]
        for width, kind in zip(reversed(widths), config.up_block_types, strict=True):
            in_widths = [w + skips.pop() for w in [below] + [width] * count]
            level, below = Level(in_widths, width, (count + 1) * ("Attn" in kind), config), width
            if skips:
                level.upsample = nn.Conv2d(width, width, 3, padding=1)
            self.up_blocks.append(level)

        self.conv_norm_out = nn.GroupNorm(config.norm_num_groups, widths[0], config.norm_eps)
        self.conv_out = nn.Conv2d(widths[0], config.out_channels, 3, padding=1)

    def forward(self, latent: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        """(B, C, H, W), (B,) in 0..999 and (B, 77, text width) to the float32 noise."""
        time = self.time_embedding(sinusoids(timestep, self.config.block_out_channels[0]).to(text.dtype))

        def run(level: nn.Module, i: int, x: Tensor) -> Tensor:
            inputs = (i, x, time, text)
            return checkpoint(level, *inputs, use_reentrant=False) if self.recompute else level(*inputs)

        skips = [self.conv_in(latent.to(text.dtype, memory_format=torch.channels_last))]
        for level in self.down_blocks:
            for i in range(self.config.layers_per_block):
                skips.append(run(level, i, skips[-1]))
            if isinstance(level.downsample, nn.Module):
                skips.append(level.downsample(skips[-1]))
        x = run(self.mid_block, 1, run(self.mid_block, 0, skips[-1]))
        for level in self.up_blocks:
            for i in range(self.config.layers_per_block + 1):
                x = run(level, i, torch.cat([x, skips.pop()], dim=1))
            if isinstance(level.upsample, nn.Module):
                x = level.upsample(F.interpolate(x, skips[-1].shape[2:]))  # an odd size was rounded up on the way down
        return self.conv_out(F.silu(self.conv_norm_out(x))).float().contiguous()
