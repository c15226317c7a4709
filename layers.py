"""The few pieces that more than one network uses: a number as waves, attention, and a residual block.

Convolutions see a picture as a grid, (B, C, H, W). Attention sees it as a list of tokens, (B, H * W, C). Attributes
are named as the published checkpoints name them.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def sinusoids(values: Tensor, width: int) -> Tensor:
    """(B,) numbers to (B, width) waves of many frequencies, cosines first, so that a network can tell them apart."""
    frequencies = torch.exp(-math.log(10000) * torch.arange(width // 2, device=values.device) / (width // 2))
    angles = values.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, N, D) to (B, heads, N, D / heads)."""
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, scale: float | None = None) -> Tensor:
    """softmax(scale * q k^T + bias) v on (B, heads, N, d), with the heads joined again: (B, N, D)."""
    if v.is_cpu and v.dtype == torch.bfloat16 and bias is None:
        return attend_written_out(q * (scale or q.shape[-1] ** -0.5), k, v)
    return F.scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(1, 2).flatten(2)


def attend_written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """An exact speed-up: in bfloat16 on a CPU, the formula itself beats torch's fused kernel, if done in blocks."""
    rows = max(1, 2**22 // (len(k) * k.shape[2]))  # queries at a time, so that their scores stay in the CPU's cache
    heads = max(1, rows // q.shape[2])
    groups = []
    for queries, keys, values in zip(q.split(heads, dim=1), k.split(heads, dim=1), v.split(heads, dim=1), strict=True):
        keys, values = keys.mT.contiguous(), values.contiguous()
        blocks = [(block @ keys).softmax(-1) @ values for block in queries.split(rows, dim=2)]
        groups.append(torch.cat(blocks, dim=2).transpose(1, 2))
    return torch.cat(groups, dim=2).flatten(2)


class Attention(nn.Module):
    """Tokens look at `context`, or at each other if there is none."""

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
        return self.to_out(attend(q, k, v, mask))


class Embedder(nn.Module):
    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(in_width, width)
        self.linear_2 = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(F.silu(self.linear_1(x)))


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


def to_tokens(x: Tensor) -> Tensor:
    """(B, C, H, W) to (B, H * W, C)."""
    return x.flatten(2).transpose(1, 2)


def to_grid(tokens: Tensor, height: int) -> Tensor:
    """(B, H * W, C) to (B, C, H, W)."""
    return tokens.transpose(1, 2).unflatten(2, (height, -1))
