"""FLUX: a transformer that gives the flow's velocity for a noisy latent, a time and a text.

Each 2x2 patch of the latent is one token. In the double blocks, text and image tokens have separate weights but attend
together; in the single blocks they share weights too. Time, guidance and the prompt's summary never become tokens:
they shift, scale and gate every block ("modulation"). The parts are called apart, so that each runs only when needed:
velocity = flux(z, flux.text_in(tokens), flux.modulation(t, guidance, pooled)).

A condition picture (Sec. 5) is more image tokens. They attend only to each other and always at time 0, so nothing
about them changes between steps. `Flux.kv_cache` runs them once, and later passes attend to their keys and values, as a
language model does.

Shapes: B pictures, N tokens (T of text, then those of the image), D the width, and d = D / heads.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

KeysValues = tuple[Tensor, Tensor]  # each (B, heads, N, d)


@dataclass(frozen=True)
class Config:  # the defaults are FLUX.1-dev
    in_channels: int = 64
    num_layers: int = 19
    num_single_layers: int = 38
    num_attention_heads: int = 24
    attention_head_dim: int = 128
    joint_attention_dim: int = 4096
    pooled_projection_dim: int = 768
    guidance_embeds: bool = True
    axes_dims_rope: tuple[int, ...] = (16, 56, 56)

    def __post_init__(self) -> None:
        if sum(self.axes_dims_rope) != self.attention_head_dim:
            raise ValueError("the transformer's axes_dims_rope must add up to its attention_head_dim")

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


def sinusoids(values: Tensor, width: int) -> Tensor:
    """(B,) numbers to (B, width) waves of many frequencies, cosines first, so that a network can tell them apart."""
    frequencies = torch.exp(-math.log(10000) * torch.arange(width // 2, device=values.device) / (width // 2))
    angles = values.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Embedder(nn.Module):
    """A small MLP, for what is no token: the time, the guidance and the prompt's summary."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(in_width, width)
        self.linear_2 = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(F.silu(self.linear_1(x)))


def to_tokens(x: Tensor) -> Tensor:
    """(B, C, H, W) to (B, H * W, C)."""
    return x.flatten(2).transpose(1, 2)


def to_grid(tokens: Tensor, height: int) -> Tensor:
    """(B, H * W, C) to (B, C, H, W)."""
    return tokens.transpose(1, 2).unflatten(2, (height, -1))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, N, D) to (B, heads, N, D / heads)."""
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, scale: float | None = None) -> Tensor:
    """softmax(scale * q k^T + bias) v on (B, heads, N, d), with the heads joined again: (B, N, D)."""
    return F.scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(1, 2).flatten(2)


def rope_table(text_length: int, rows: int, columns: int, axes: tuple[int, ...], device: torch.device) -> Tensor:
    """RoPE: for each token, unit complex numbers (N, d / 2) whose angles grow with its row and column.

    Turning queries and keys by them makes their product depend on the tokens' distance. Text sits at (0, 0).
    FLUX has a third axis before those two, which is always 0.
    """
    image = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (1, rows, columns)))
    positions = F.pad(image, (0, 0, text_length, 0)).float()  # (N, 3)
    frequencies = [10000 ** -(torch.arange(0, d, 2, device=device) / d) for d in axes]
    angles = torch.cat([positions[:, [axis]] * f for axis, f in enumerate(frequencies)], dim=1)
    return torch.complex(angles.cos(), angles.sin())


def apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rope).flatten(-2)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """shift + norm(x) * (1 + scale). Here and below, addcmul(a, b, c) is a + b * c in one pass."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


class JointAttention(nn.Module):
    """The tokens attend to each other, and to a condition's `cached` keys and values. It also returns their own."""

    attend = staticmethod(attend)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, rope: Tensor, cached: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        q, k = (apply_rope(x, rope).to(v.dtype) for x in (q, k))
        if cached is None:
            return self.attend(q, k, v), (k, v)
        # The 1 * gives the cache a gradient of its own. A view of the concatenation's would keep all of that in memory.
        keys, values = (torch.cat([own, 1 * other], dim=2) for own, other in zip((k, v), cached, strict=True))
        return self.attend(q, keys, values), (k, v)


class QKV(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.q, self.k, self.v = (nn.Linear(config.width, config.width) for _ in range(3))
        self.q_norm, self.k_norm = (nn.RMSNorm(config.attention_head_dim, eps=1e-6) for _ in range(2))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (split_heads(layer(x), self.heads) for layer in (self.q, self.k, self.v))  # (B, heads, N, d)
        return self.q_norm(q.to(self.q_norm.weight.dtype)), self.k_norm(k.to(self.k_norm.weight.dtype)), v


class Stream(nn.Module):
    """One half of a double block: the weights for text tokens, or those for image tokens."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.qkv = QKV(config)
        self.out = nn.Linear(config.width, config.width)
        self.mlp_in = nn.Linear(config.width, 4 * config.width)
        self.mlp_out = nn.Linear(4 * config.width, config.width)

    def before_attention(self, x: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shift, scale, *_ = modulation.chunk(6, dim=-1)
        return self.qkv(modulate(x, shift, scale))

    def after_attention(self, x: Tensor, attended: Tensor, modulation: Tensor) -> Tensor:
        _, _, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, dim=-1)
        x = torch.addcmul(x, gate, self.out(attended))
        hidden = F.gelu(self.mlp_in(modulate(x, mlp_shift, mlp_scale)), approximate="tanh")  # (B, N, 4D)
        return torch.addcmul(x, mlp_gate, self.mlp_out(hidden))


class DoubleBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.text, self.image = Stream(config), Stream(config)
        self.attention = JointAttention()

    def forward(
        self, x: Tensor, text_length: int, modulation: Tensor, rope: Tensor, cached: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        text_modulation, image_modulation = modulation.chunk(2, dim=-1)  # each (B, 1, 6D)
        if text_length == 0:  # a condition, which runs alone
            attended, keys_values = self.attention(*self.image.before_attention(x, image_modulation), rope, cached)
            return self.image.after_attention(x, attended, image_modulation), keys_values
        text, image = x[:, :text_length], x[:, text_length:]  # (B, T, D) and (B, N - T, D)
        text_qkv = self.text.before_attention(text, text_modulation)
        image_qkv = self.image.before_attention(image, image_modulation)
        q, k, v = (torch.cat(pair, dim=2) for pair in zip(text_qkv, image_qkv, strict=True))  # (B, heads, N, d)
        attended, keys_values = self.attention(q, k, v, rope, cached)
        text = self.text.after_attention(text, attended[:, :text_length], text_modulation)
        image = self.image.after_attention(image, attended[:, text_length:], image_modulation)
        return torch.cat([text, image], dim=1), keys_values


class SingleBlock(nn.Module):
    """Attention and the MLP run side by side, on the same input."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.qkv = QKV(config)
        self.attention = JointAttention()
        self.mlp_in = nn.Linear(config.width, 4 * config.width)
        self.out = nn.Linear(5 * config.width, config.width)

    def forward(
        self, x: Tensor, text_length: int, modulation: Tensor, rope: Tensor, cached: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        shift, scale, gate = modulation.chunk(3, dim=-1)  # each (B, 1, D)
        h = modulate(x, shift, scale)  # (B, N, D)
        q, k, v = self.qkv(h)
        attended, keys_values = self.attention(q, k, v, rope, cached)
        hidden = F.gelu(self.mlp_in(h), approximate="tanh")  # (B, N, 4D)
        return torch.addcmul(x, gate, self.out(torch.cat([attended, hidden], dim=-1))), keys_values


class Modulation(nn.Module):
    """Every block's shifts, scales and gates: a quarter of FLUX's weights. It sees no token, so it can run ahead."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.time = Embedder(256, width)
        self.guidance = Embedder(256, width) if config.guidance_embeds else None
        self.pooled = Embedder(config.pooled_projection_dim, width)
        self.text = nn.ModuleList(nn.Linear(width, 6 * width) for _ in range(config.num_layers))
        self.image = nn.ModuleList(nn.Linear(width, 6 * width) for _ in range(config.num_layers))
        self.single = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(config.num_single_layers))
        self.last = nn.Linear(width, 2 * width)

    def forward(self, t: Tensor, guidance: float, pooled: Tensor) -> list[Tensor]:
        """(B,) times and (B, pooled width) to one (B, 1, n * D) for each block, and one for the last layer."""

        def waves(values: Tensor) -> Tensor:  # the frequencies were chosen for DDPM's timesteps, which go up to 1000
            return sinusoids(values, 256).to(pooled.dtype)

        vector = self.time(waves(1000 * t)) + self.pooled(pooled)
        if self.guidance is not None:
            vector = vector + self.guidance(waves(torch.full_like(t, 1000 * guidance)))
        vector = F.silu(vector)[:, None]  # (B, 1, D)
        pairs = zip(self.text, self.image, strict=True)
        double = [torch.cat([text(vector), image(vector)], dim=-1) for text, image in pairs]
        return [*double, *(layer(vector) for layer in self.single), self.last(vector)]


class Flux(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.recompute = False  # gradient checkpointing: keep only each block's input, and redo the rest in backward
        self.image_in = nn.Linear(config.in_channels, config.width)
        self.text_in = nn.Linear(config.joint_attention_dim, config.width)
        self.double_blocks = nn.ModuleList(DoubleBlock(config) for _ in range(config.num_layers))
        self.single_blocks = nn.ModuleList(SingleBlock(config) for _ in range(config.num_single_layers))
        self.image_out = nn.Linear(config.width, config.in_channels)
        self.modulation = Modulation(config)

    def forward(
        self,
        latent: Tensor,
        text: Tensor | None,
        modulations: list[Tensor],
        kv_cache: list[KeysValues] | None = None,
        new_kv_cache: list[KeysValues] | None = None,
    ) -> Tensor:
        """The float32 velocity of a (B, C, H, W) latent. `text` is (B, T, D), from `text_in`.

        Each block reads a condition's keys and values from `kv_cache`, and appends its own to `new_kv_cache`.
        """
        patches = F.pixel_unshuffle(latent, 2)  # (B, 4C, rows, columns)
        rows, columns = patches.shape[2:]
        image = self.image_in(to_tokens(patches).to(modulations[0].dtype))  # (B, rows * columns, D)
        x = image if text is None else torch.cat([text, image], dim=1)  # (B, N, D)
        text_length = x.shape[1] - rows * columns
        rope = rope_table(text_length, rows, columns, self.config.axes_dims_rope, latent.device)

        for i, block in enumerate([*self.double_blocks, *self.single_blocks]):
            inputs = (x, text_length, modulations[i], rope, kv_cache[i] if kv_cache else None)
            x, keys_values = checkpoint(block, *inputs, use_reentrant=False) if self.recompute else block(*inputs)
            if new_kv_cache is not None:
                new_kv_cache.append(keys_values)

        scale, shift = modulations[-1].chunk(2, dim=-1)  # the checkpoint has this one pair the other way round
        tokens = self.image_out(modulate(x[:, text_length:], shift, scale))  # (B, rows * columns, 4C)
        return F.pixel_shuffle(to_grid(tokens, rows), 2).float()

    def kv_cache(self, condition: Tensor, modulations: list[Tensor]) -> list[KeysValues]:
        """Sec. 5: each block's keys and values for a condition latent, run alone with the modulations of time 0."""
        cache: list[KeysValues] = []
        self(condition, None, modulations, new_kv_cache=cache)
        return cache
