"""Token ids to vectors. SD-1.5 reads CLIP's tokens, FLUX reads T5's and CLIP's summary, and nano a bag of words.

CLIP was trained to match captions with pictures, and each of its tokens sees only those before it. T5 is a language
model whose tokens all see each other, padding included.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flux_model import attend, split_heads
from sd15_model import Attention


@dataclass(frozen=True)
class CLIPConfig:  # the defaults are CLIP-L
    vocab_size: int = 49408
    max_position_embeddings: int = 77
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_attention_heads: int = 12
    num_hidden_layers: int = 12
    layer_norm_eps: float = 1e-5


class CLIPLayer(nn.Module):
    def __init__(self, config: CLIPConfig) -> None:
        super().__init__()
        self.layer_norm1, self.layer_norm2 = (nn.LayerNorm(config.hidden_size, config.layer_norm_eps) for _ in range(2))
        self.self_attn = Attention(config.hidden_size, config.num_attention_heads)
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.self_attn(self.layer_norm1(x), mask=mask)
        hidden = self.fc1(self.layer_norm2(x))
        return x + self.fc2(hidden * torch.sigmoid(1.702 * hidden))  # CLIP's stand-in for GELU


class CLIP(nn.Module):
    def __init__(self, config: CLIPConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embedding = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.layers = nn.ModuleList(CLIPLayer(config) for _ in range(config.num_hidden_layers))
        self.final_layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 77) ids to (B, 77, width) states, and the state at the first end-of-text, which has seen it all."""
        position = torch.arange(ids.shape[1], device=ids.device)
        x = self.token_embedding(ids) + self.position_embedding(position)
        for layer in self.layers:
            x = layer(x, position[:, None] >= position)
        x = self.final_layer_norm(x)
        return x, x[torch.arange(len(x)), ids.argmax(dim=1)]  # end-of-text has the largest id


@dataclass(frozen=True)
class T5Config:  # the defaults are T5-XXL
    vocab_size: int = 32128
    d_model: int = 4096
    d_ff: int = 10240
    d_kv: int = 64
    num_heads: int = 64
    num_layers: int = 24
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6


def distance_buckets(length: int, config: T5Config) -> Tensor:
    """(length, length) classes of distance: one for each near distance, wider ones further off, apart for each side."""
    offset = torch.arange(length) - torch.arange(length)[:, None]
    side, distance = config.relative_attention_num_buckets // 2, offset.abs()
    near = side // 2
    log_scale = (distance / near).log() / math.log(config.relative_attention_max_distance / near)  # 0 to 1
    far = near + (log_scale * (side - near)).long()
    return (offset > 0) * side + torch.where(distance < near, distance, far.clamp(max=side - 1))


class T5Block(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.heads = config.num_heads
        inner = config.num_heads * config.d_kv
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(config.d_model, config.layer_norm_epsilon) for _ in range(2))
        self.q, self.k, self.v = (nn.Linear(config.d_model, inner, bias=False) for _ in range(3))
        self.o = nn.Linear(inner, config.d_model, bias=False)
        self.wi_0, self.wi_1 = (nn.Linear(config.d_model, config.d_ff, bias=False) for _ in range(2))
        self.wo = nn.Linear(config.d_ff, config.d_model, bias=False)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (split_heads(layer(h), self.heads) for layer in (self.q, self.k, self.v))
        x = x + self.o(attend(q, k, v, bias, scale=1.0))  # T5 has the usual 1 / sqrt(d) in its weights
        h = self.mlp_norm(x)
        return x + self.wo(F.gelu(self.wi_0(h), approximate="tanh") * self.wi_1(h))


class T5(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.shared = nn.Embedding(config.vocab_size, config.d_model)
        self.distance_bias = nn.Embedding(config.relative_attention_num_buckets, config.num_heads)
        self.block = nn.ModuleList(T5Block(config) for _ in range(config.num_layers))
        self.final_layer_norm = nn.RMSNorm(config.d_model, config.layer_norm_epsilon)

    def forward(self, ids: Tensor) -> Tensor:
        """(B, N) ids to (B, N, width)."""
        buckets = distance_buckets(ids.shape[1], self.config).to(ids.device)
        bias = self.distance_bias(buckets).permute(2, 0, 1)[None].contiguous()  # (1, heads, N, N)
        x = self.shared(ids)
        for block in self.block:
            x = block(x, bias)
        return self.final_layer_norm(x)


@dataclass(frozen=True)
class WordsConfig:
    vocabulary: tuple[str, ...]
    width: int = 64
    length: int = 8


class Words(nn.Module):
    """One learned vector for each word. Id 0 is padding."""

    def __init__(self, config: WordsConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(1 + len(config.vocabulary), config.width)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """(B, N) ids to (B, N, width) tokens and their (B, width) summary."""
        tokens, used = self.embedding(ids), (ids > 0)[..., None]
        return tokens, (tokens * used).sum(1) / used.sum(1).clamp(min=1).sqrt().to(tokens)
