"""Where a network runs, and how one that is too large for the device runs anyway. All of it is exact.

Weights that do not fit stay in their memory-mapped file, and each is fetched for the moment that its layer needs it.
The network itself knows nothing of this.

    python -c "import devices; print(devices.choose(None, None))"
"""

import gc

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

GB = 2**30
DTYPES = ("float32", "bfloat16", "float16")


def choose(device: str | None, dtype: str | None) -> tuple[torch.device, torch.dtype]:
    """The best device, and bfloat16 where the hardware has it. Emulated, it is far slower than float32."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind, available in present.items() if available]
    kind, _, index = (device or kinds[0]).partition(":")
    if kind not in kinds or (index and not (index.isdecimal() and int(index) < max(1, torch.cuda.device_count()))):
        raise ValueError(f"there is no device {device} here: choose from {', '.join(kinds)}")
    if dtype is None:
        cpu = torch.cpu.get_capabilities()
        native = {"cpu": cpu.get("avx512_bf16") or cpu.get("amx_bf16"), "mps": True}
        dtype = "bfloat16" if (torch.cuda.is_bf16_supported(False) if kind == "cuda" else native[kind]) else "float32"
    if kind == "cuda":  # or "float32" convolutions would keep only 10 bits
        torch.backends.cudnn.allow_tf32 = dtype != "float32"
    return torch.device(device or kind), getattr(torch, dtype)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Matrix products in `dtype` on float32 weights."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def room(device: torch.device, reserve: int = 0) -> int:
    """The bytes that one network's weights may take, with `reserve` left for activations and the VAE."""
    if device.type == "cuda":
        gc.collect()  # a text encoder that was let go may still hold its memory
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0] - reserve
    if device.type == "mps":
        return torch.mps.recommended_max_memory() // 2
    return 4 * GB  # only copies count: weights used straight from their file can be paged in and out


def can_copy(network: nn.Module, dtype: torch.dtype) -> bool:
    """Whether a second set of its weights fits in the host's memory."""
    return sum(p.numel() for p in network.parameters()) * dtype.itemsize <= room(torch.device("cpu"))


class Fetch(nn.Module):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype)


def place(network: nn.Module, device: torch.device, dtype: torch.dtype, reserve: int, leave: nn.Module | None) -> None:
    """Move weights to the device while they fit. The rest, and all those of `leave`, are fetched at each use."""
    left, seldom = room(device, reserve), set(leave.modules()) if leave else set()
    for layer in list(network.modules()):
        for name, weight in list(layer.named_parameters(recurse=False)):
            size = weight.numel() * dtype.itemsize
            order = torch.channels_last if weight.ndim == 4 else torch.contiguous_format  # as the activations have it
            if (weight.device.type, weight.dtype) == (device.type, dtype) and weight.is_contiguous(memory_format=order):
                continue
            if size <= left and layer not in seldom:
                setattr(layer, name, nn.Parameter(weight.to(device, dtype, memory_format=order), False))
                left -= size
            else:
                parametrize.register_parametrization(layer, name, Fetch(device, dtype), unsafe=True)
