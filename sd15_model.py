"""Stable Diffusion 1.5: its VAE, whose class FLUX and nano use too, and its U-Net.

The VAE turns a picture in [-1, 1] into a latent that is 8 times smaller each way (4 in nano), and back. It was trained
on ordinary photos. The paper's finding (Sec. 3.2) is that a PU21 picture passes through it unharmed.

The U-Net predicts the noise in a latent, given the timestep and CLIP's reading of the prompt. Convolutions do the local
work at four sizes, and after most of them a small transformer lets every position attend to the others and the prompt.

    python evaluate.py vae --model nano --size 64
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flux_model import Embedder, attend, sinusoids, split_heads, to_grid, to_tokens


class ResNet(nn.Module):
    """Two convolutions beside a shortcut. In SD-1.5's U-Net the time is added between them."""

    def __init__(self, in_width: int, width: int, groups: int, eps: float = 1e-6, time_width: int = 0) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(groups, in_width, eps)
        self.conv1 = nn.Conv2d(in_width, width, 3, padding=1)
        self.time_emb_proj = nn.Linear(time_width, width) if time_width else None
        self.norm2 = nn.GroupNorm(groups, width, eps)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.conv_shortcut = nn.Conv2d(in_width, width, 1) if in_width != width else nn.Identity()

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x), inplace=True))
        if self.time_emb_proj is not None and time is not None:
            h = h + self.time_emb_proj(F.silu(time))[:, :, None, None]
        h = self.conv2(F.silu(self.norm2(h), inplace=True))
        return self.conv_shortcut(x) + h


class Attention(nn.Module):
    """Tokens look at `context`, or at each other if there is none."""

    attend = staticmethod(attend)

    def __init__(self, width: int, heads: int, context_width: int | None = None, bias: bool = True) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(width, width, bias)
        self.to_k = nn.Linear(context_width or width, width, bias)
        self.to_v = nn.Linear(context_width or width, width, bias)
        self.to_out = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        context = x if context is None else context
        q, k, v = (split_heads(h, self.heads) for h in (self.to_q(x), self.to_k(context), self.to_v(context)))
        return self.to_out(self.attend(q, k, v, mask))


# The VAE


@dataclass(frozen=True)
class VAEConfig:  # the defaults are SD-1.5's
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


class CoderLevel(nn.Module):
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

    def __init__(self, config: VAEConfig, encoder: bool) -> None:
        super().__init__()
        widths = config.block_out_channels[:: 1 if encoder else -1]
        groups = config.norm_num_groups
        count = config.layers_per_block + (not encoder)
        self.is_encoder = encoder
        self.conv_in = nn.Conv2d(3 if encoder else config.latent_channels, widths[0], 3, padding=1)
        self.levels = nn.Sequential()
        for i, width in enumerate(widths):
            more = i < len(widths) - 1
            level = CoderLevel(widths[max(0, i - 1)], width, count, groups, more and encoder, more and not encoder)
            self.levels.append(level)
        self.mid_block = Middle(config.block_out_channels[-1], groups)
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], 1e-6)
        self.conv_out = nn.Conv2d(widths[-1], 2 * config.latent_channels if encoder else 3, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x.contiguous(memory_format=torch.channels_last))
        x = self.mid_block(self.levels(x)) if self.is_encoder else self.levels(self.mid_block(x))
        return self.conv_out(F.silu(self.conv_norm_out(x)))


class VAE(nn.Module):
    def __init__(self, config: VAEConfig) -> None:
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
        moments = self.quant_conv(self.encoder(pictures))  # (B, 2 * latent channels, H / stride, W / stride)
        mean, log_variance = moments.float().contiguous().chunk(2, dim=1)
        std = (log_variance.clamp(-30, 20) / 2).exp()
        return (mean - self.config.shift_factor) * self.config.scaling_factor, std * self.config.scaling_factor

    def decode(self, latent: Tensor) -> Tensor:
        unscaled = latent / self.config.scaling_factor + self.config.shift_factor
        return self.decoder(self.post_quant_conv(unscaled)).float().contiguous()  # (B, 3, H, W)


# The U-Net


@dataclass(frozen=True)
class UNetConfig:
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
    def __init__(self, width: int, config: UNetConfig) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(config.norm_num_groups, width, 1e-6)
        self.proj_in, self.proj_out = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.attn1 = Attention(width, config.attention_head_dim, bias=False)
        self.attn2 = Attention(width, config.attention_head_dim, config.cross_attention_dim, bias=False)
        self.ff_in, self.ff_out = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        h = to_tokens(self.proj_in(self.norm(x)))  # (B, H * W, C)
        h = h + self.attn1(self.norm1(h))
        h = h + self.attn2(self.norm2(h), text)
        value, gate = self.ff_in(self.norm3(h)).chunk(2, dim=-1)
        h = h + self.ff_out(value * F.gelu(gate))
        return x + self.proj_out(to_grid(h, x.shape[2]))


class Level(nn.Module):
    """ResNets with the given input widths, the first `attentions` of them followed by a transformer."""

    def __init__(self, in_widths: list[int], width: int, attentions: int, config: UNetConfig) -> None:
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
    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        self.recompute = False  # gradient checkpointing
        widths = config.block_out_channels
        count = config.layers_per_block
        self.time_embedding = Embedder(widths[0], 4 * widths[0])
        self.conv_in = nn.Conv2d(config.in_channels, widths[0], 3, padding=1)

        self.down_blocks = nn.ModuleList()
        skips = [widths[0]]  # the widths that forward() will hand to the way up
        for i, (width, kind) in enumerate(zip(widths, config.down_block_types, strict=True)):
            level = Level([skips[-1]] + [width] * (count - 1), width, count * ("Attn" in kind), config)
            skips += [width] * count
            if i < len(widths) - 1:
                level.downsample = nn.Conv2d(width, width, 3, stride=2, padding=1)
                skips.append(width)
            self.down_blocks.append(level)

        self.mid_block = Level([widths[-1]] * 2, widths[-1], 1, config)

        self.up_blocks = nn.ModuleList()
        below = widths[-1]
        for width, kind in zip(reversed(widths), config.up_block_types, strict=True):
            in_widths = [w + skips.pop() for w in [below] + [width] * count]
            level = Level(in_widths, width, (count + 1) * ("Attn" in kind), config)
            below = width
            if skips:
                level.upsample = nn.Conv2d(width, width, 3, padding=1)
            self.up_blocks.append(level)

        self.conv_norm_out = nn.GroupNorm(config.norm_num_groups, widths[0], config.norm_eps)
        self.conv_out = nn.Conv2d(widths[0], config.out_channels, 3, padding=1)

    def forward(self, latent: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        """(B, C, H, W), (B,) in 0..999 and (B, 77, text width) to the float32 noise, (B, C, H, W)."""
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
        x = run(self.mid_block, 1, run(self.mid_block, 0, skips[-1]))  # (B, 1280, H / 8, W / 8)
        for level in self.up_blocks:  # each step up also receives a result of the way down
            for i in range(self.config.layers_per_block + 1):
                x = run(level, i, torch.cat([x, skips.pop()], dim=1))
            if isinstance(level.upsample, nn.Module):
                x = level.upsample(F.interpolate(x, skips[-1].shape[2:]))  # an odd size was rounded up on the way down
        return self.conv_out(F.silu(self.conv_norm_out(x))).float().contiguous()
