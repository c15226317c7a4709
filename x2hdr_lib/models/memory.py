"""How a network that is too large for its device runs anyway. The network itself knows nothing of it.

First, memory is reserved for the work. Weights that do not fit beside it are offloaded: they stay on the host, and each
is fetched for the moment that its layer needs it, which is exact. Keeping them in 8 bits is lossy, and halves them.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import flux_model
import sd15_model
from x2hdr_lib.models import speedups
from x2hdr_lib.models.devices import GB

GROUP = 128  # weights that share a scale in 8 bits. With one scale for a whole row, an outlier coarsens all of it
PINNED = 8 * GB  # the most host memory to lock for one network's offloaded weights


class Workload(NamedTuple):
    """What the denoiser will be asked to do."""

    pixels: int  # of one picture
    pictures: int = 1  # in one pass
    conditional: bool = False
    rank: int = 0  # of the LoRA in training, and 0 in sampling
    recompute: bool = False


def reserve(config: Any, work: Workload, dtype: torch.dtype) -> int:
    """The bytes to leave free beside the weights. The factors come from `python -m benchmarks.speed --count`."""
    kept = trained = 0.0  # values alive at the peak of one picture's pass, and the LoRA's parameters
    if isinstance(config, flux_model.Config):
        blocks = config.num_layers + config.num_single_layers
        image = work.pixels / 256
        condition = image * work.conditional
        at_work = 42 if work.rank and work.recompute else 22  # widths for each token, in the block that is running
        kept = (512 + image) * at_work + 2 * condition * blocks  # the second term is the KV cache
        if work.rank:  # each block keeps its input, or else all its activations
            kept += (512 + image + condition) * blocks * (1 if work.recompute else 18 if work.conditional else 29)
        kept *= config.width
        doubles, singles = (8, 6) if work.conditional else (50, 21)  # the inputs and outputs of their layers, in widths
        trained = work.rank * config.width * (doubles * config.num_layers + singles * config.num_single_layers)
    elif isinstance(config, sd15_model.UNetConfig):
        kept = work.pixels * (2500 if work.rank and not work.recompute else 500)
        trained = work.rank * 424_000
    else:  # a text encoder, which is gone before any picture is made
        return GB
    decoding = 3200 * min(work.pixels, speedups.WHOLE)  # bytes; the VAE and the denoiser never run at once
    needed = 16 * trained + max(work.pictures * kept * dtype.itemsize, decoding)  # weight, gradient and Adam's moments
    return int(1.1 * needed) + GB  # for the allocator's gaps and the libraries' workspaces


def quantize(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(out, in) as whole numbers from -127 to 127, and a scale for each group of a row, (out, groups, 1)."""
    groups = weight.unflatten(1, (-1, math.gcd(weight.shape[1], GROUP)))
    scale = (groups.abs().amax(2, keepdim=True) / 127).to(dtype).clamp(min=2**-24)
    return (groups / scale).round_().clamp_(-127, 127).to(torch.int8).flatten(1), scale


class Prefetcher:
    """Copies weights to a CUDA device on a second stream, each while the layers before it compute.

    It expects the order in which they were last asked for. A wrong guess costs one copy.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.following: dict[Tensor | None, Tensor] = {}
        self.last: Tensor | None = None
        self.ahead: dict[Tensor, Tensor] = {}

    def __deepcopy__(self, memo: dict) -> "Prefetcher":  # a network's twin shares it, as it shares the weights
        return self

    def start(self, weight: Tensor) -> Tensor:
        copy = torch.empty_like(weight, device=self.device)
        self.stream.wait_stream(torch.cuda.current_stream(self.device))  # earlier work may still be using this memory
        with torch.cuda.stream(self.stream):
            return copy.copy_(weight, non_blocking=True)

    def __call__(self, weight: Tensor) -> Tensor:
        copy = self.ahead[weight] if weight in self.ahead else self.start(weight)
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
        self.following[self.last] = weight
        self.last = weight
        upcoming = self.following.get(weight)
        self.ahead = {} if upcoming is None else {upcoming: self.start(upcoming)}
        return copy


class Stored(nn.Module):
    """A parametrization: torch calls it whenever the weight is read, and drops the result after its use."""

    def __init__(self, device: torch.device, dtype: torch.dtype, scale: Tensor | None = None) -> None:
        super().__init__()
        self.device = device
        self.dtype = dtype
        self.scale = None if scale is None else nn.Parameter(scale, requires_grad=False)
        self.prefetcher: Prefetcher | None = None

    def forward(self, weight: Tensor) -> Tensor:
        if self.prefetcher:
            weight = self.prefetcher(weight)
        if weight.dtype == torch.int8 and self.scale is not None:
            return (weight.to(self.device).unflatten(1, (self.scale.shape[1], -1)) * self.scale).flatten(1)
        weight = weight.to(self.device, self.dtype)
        return weight if self.scale is None else weight * self.scale


def matrices(network: nn.Module) -> Iterator[tuple[Any, Tensor]]:
    """Each layer whose weight is large enough to offload, with that weight as it is stored."""
    for layer in list(network.modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding):
            stored: Any = getattr(layer, "parametrizations", None)
            yield layer, layer.weight if stored is None else stored.weight.original


def spread(sizes: list[int], total: float) -> Iterator[bool]:
    """Choose items that add up to `total`, evenly spaced, so that each copy has other layers' work to hide behind."""
    share = total / max(1, sum(sizes))
    owed = 0.0
    for size in sizes:
        owed += share * size
        yield owed > 0
        owed -= size * (owed > 0)


def place(
    network: nn.Module, device: torch.device, dtype: torch.dtype, room: int, bits: int = 16, idle: Iterable = ()
) -> None:
    """Move `room` bytes of weights to the device, and offload the rest. `idle` layers run seldom, and stay on disk."""

    def size(layer: nn.Module, weight: Tensor) -> int:
        if bits == 8 and isinstance(layer, nn.Linear):
            return weight.numel() + weight.numel() // GROUP * dtype.itemsize
        return 0 if (weight.device.type, weight.dtype) == (device.type, dtype) else weight.numel() * dtype.itemsize

    idle = set(idle)
    layer: Any
    layers = [layer for layer, _ in matrices(network)]
    for layer in network.modules():  # biases, norms and LoRAs
        for key, small in list(layer.named_parameters(recurse=False)):
            if key != "weight" or small.ndim == 1:
                setattr(layer, key, nn.Parameter(small.to(device, dtype), requires_grad=False))
                room -= small.numel() * dtype.itemsize

    sizes = [0 if layer in idle else size(layer, layer.weight) for layer in layers]
    offloaded: list[Tensor] = []
    for layer, cost, overflows in zip(layers, sizes, spread(sizes, sum(sizes) - room), strict=True):
        weight = layer.weight.data
        scale = getattr(layer, "weight_scale", None)  # from a file in scaled fp8
        stays = layer in idle or (cost > 0 and overflows)
        if scale is not None and not stays and bits != 8:
            weight, scale = weight.float() * scale, None
        if bits == 8 and isinstance(layer, nn.Linear) and layer not in idle:
            weight = weight.to(device, torch.float32)
            weight, scale = quantize(weight if scale is None else weight * scale, dtype)
            weight = weight.cpu() if stays else weight
        elif not stays:
            order = torch.channels_last if weight.ndim == 4 else torch.contiguous_format  # as the activations have it
            weight = weight.to(device, dtype, memory_format=order)
        layer.weight = nn.Parameter(weight, requires_grad=False)
        if stays and layer not in idle:
            offloaded.append(layer.weight)
        if stays or scale is not None:
            stored = Stored(device, dtype, None if scale is None else scale.to(device))
            parametrize.register_parametrization(layer, "weight", stored, unsafe=True)
    stream([network], offloaded, device, dtype)


def offload_more(networks: list[nn.Module], device: torch.device, dtype: torch.dtype, amount: int = 4 * GB) -> bool:
    """Take weights off the device, from a network and its twin. Returns whether there were any."""
    resident = [weight for _, weight in matrices(networks[0]) if not weight.is_cpu and not weight.requires_grad]
    chosen = [w for w, taken in zip(resident, spread([w.nbytes for w in resident], amount), strict=True) if taken]
    for weight in chosen:
        weight.data = weight.data.cpu()
    stream(networks, chosen, device, dtype)
    return bool(chosen)


def locked(weight: Tensor) -> int:
    """The bytes that pinning takes: torch rounds up to a power of two."""
    return 1 << (weight.nbytes - 1).bit_length()


def stream(networks: list[nn.Module], weights: list[Tensor], device: torch.device, dtype: torch.dtype) -> None:
    """Have these weights, which are on the host, fetched at each use."""
    if not weights or device.type == "cpu":
        return
    advice = "" if any(weight.dtype == torch.int8 for weight in weights) else " For FLUX, --bits 8 halves the weights."
    amount = sum(weight.nbytes for weight in weights) / GB
    print(
        f"{amount:.1f} GiB of weights do not fit on {device} and will stream, which is slower.{advice}", file=sys.stderr
    )
    prefetcher = Prefetcher(device) if device.type == "cuda" else None
    if prefetcher:  # only a copy from pinned memory lets the host go on meanwhile
        budget = PINNED - sum(locked(weight) for _, weight in matrices(networks[0]) if weight.is_pinned())
        for weight in weights:
            if (budget := budget - locked(weight)) >= 0:
                weight.data = weight.data.pin_memory()
    wanted = set(weights)
    for layer, weight in (pair for network in networks for pair in matrices(network)):
        if weight in wanted:
            if not parametrize.is_parametrized(layer):
                parametrize.register_parametrization(layer, "weight", Stored(device, dtype), unsafe=True)
            layer.parametrizations.weight[0].prefetcher = prefetcher
