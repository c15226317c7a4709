"""Where a network runs: the device, its precision and free memory, and several processes at once."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
GB = 2**30


def choose(device: str | None, dtype: str | None) -> tuple[torch.device, torch.dtype]:
    """The best device, and bfloat16 where the hardware has it. Emulated, it is far slower than float32."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind, available in present.items() if available]
    kind, _, index = (device or kinds[0]).partition(":")
    if kind not in kinds or (index and not (index.isdecimal() and int(index) < max(1, torch.cuda.device_count()))):
        raise ValueError(f"there is no device {device} here: choose from {', '.join(kinds)}")
    if dtype is None:
        dtype = "bfloat16" if has_bfloat16(kind) else "float32"
    if dtype not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"there is no dtype {dtype}: choose from float32, bfloat16, float16")
    return torch.device(device or kind), getattr(torch, dtype)


def set_tf32(dtype: torch.dtype) -> None:
    """For a command's main, since it is global. By default CUDA keeps only 10 bits in a float32 convolution."""
    torch.backends.cudnn.allow_tf32 = dtype != torch.float32


def has_bfloat16(kind: str) -> bool:
    if kind == "cpu":
        return any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return kind == "mps" or torch.cuda.is_bf16_supported(including_emulation=False)


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Matrix products in `dtype` on float32 weights."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def room(device: torch.device, reserve: int = 0) -> int:
    """The bytes that one network's weights may take, with `reserve` left free."""
    if device.type == "cuda":
        gc.collect()  # a text encoder that was let go may still hold its memory
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0] - reserve
    if device.type == "mps":
        return torch.mps.recommended_max_memory() // 2
    return 4 * GB  # only copies count: weights used straight from their file can be paged in and out


# Several processes. torchrun starts one for each GPU, and tells each its place through the environment.


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def my_share(items: list[T]) -> list[T]:
    return items[rank() :: world_size()]


def for_this_process(device: torch.device) -> torch.device:
    """Of several processes, each has a GPU of its own, or else they share the CPU."""
    if world_size() == 1:
        return device
    return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if device.type == "cuda" else "cpu")


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Inside it, the processes can exchange tensors. The long timeout lets one wait while another encodes data."""
    if world_size() > 1:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    yield
    if dist.is_initialized():
        wait_for_all()
        dist.destroy_process_group()


def wait_for_all() -> None:
    if dist.is_initialized():
        dist.barrier()
