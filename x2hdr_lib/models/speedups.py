"""Speed-ups, applied to the plain networks from outside. Each is marked exact or lossy."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import flux_model
import sd15_model

Modulations = Callable[[Tensor], list[Tensor]]
WHOLE, TILE, OVERLAP = 1280**2, 1024, 256  # in pixels: up to WHOLE, a picture goes through the VAE in one piece


def apply(network: Any) -> Any:
    for layer in network.modules():
        if hasattr(layer, "attend"):
            layer.attend = attend_in_blocks
    if isinstance(network, sd15_model.VAE):
        stride = network.config.stride
        for coder, cells in ((network.encoder, (1, stride)), (network.decoder, (stride, 1))):
            coder.forward = partial(blended_tiles, coder.forward, *cells)  # type: ignore[method-assign]
    return network


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Exact: in bfloat16 on a CPU, the formula itself beats torch's fused kernel, if done in blocks."""
    if not (v.is_cpu and v.dtype == torch.bfloat16 and bias is None):
        return flux_model.attend(q, k, v, bias)
    q = q * q.shape[-1] ** -0.5
    rows = max(1, 2**22 // (len(k) * k.shape[2]))  # queries at a time, so that their scores stay in the CPU's cache
    heads = max(1, rows // q.shape[2])
    groups = []
    for queries, keys, values in zip(q.split(heads, dim=1), k.split(heads, dim=1), v.split(heads, dim=1), strict=True):
        keys, values = keys.mT.contiguous(), values.contiguous()
        blocks = [(block @ keys).softmax(-1) @ values for block in queries.split(rows, dim=2)]
        groups.append(torch.cat(blocks, dim=2).transpose(1, 2))
    return torch.cat(groups, dim=2).flatten(2)


def tabulated(modulations: Modulations, times: list[float], prompts: int, device: torch.device) -> Modulations:
    """Exact: FLUX's modulations for all these times and each prompt in one pass, and then a look-up."""
    known = torch.tensor(sorted({*times, 0.0}, reverse=True), device=device)  # a condition asks for time 0
    table = modulations(known.repeat(prompts))

    def look_up(t: Tensor) -> list[Tensor]:
        prompt = torch.arange(len(t), device=device) * prompts // len(t)
        rows = prompt * len(known) + (known - t[:, None]).abs().argmin(dim=1)
        return [block[rows] for block in table]

    return look_up


def blended_tiles(function: Callable[[Tensor], Tensor], cell: int, out_cell: int, x: Tensor) -> Tensor:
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
