"""Count what a GPU would hold, with no GPU: torch's meta device stands for it, and has shapes but no data."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from x2hdr_lib.models import devices


class Counter(TorchDispatchMode):
    """The bytes of the meta tensors that are alive, and their peak."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self.seen: weakref.WeakSet = weakref.WeakSet()

    def add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta and (storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result


def flash_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """CUDA never holds the matrix of scores, and the meta device's default kernel would."""
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]


def casting(function: Callable, dtype: torch.dtype) -> Callable:
    def cast(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(dtype), (args, kwargs))
        return function(*args, **kwargs)

    return cast


@contextmanager
def counting(autocast: torch.dtype | None) -> Iterator[Counter]:
    """With `autocast`, by CUDA's rules: products run in that dtype, and norms in float32."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(F, "scaled_dot_product_attention", flash_attention))
        stack.enter_context(patch.object(devices, "autocast", lambda *_: nullcontext()))
        stack.enter_context(patch.object(devices, "room", lambda device, reserve=0: 2**40 * (device.type == "meta")))
        if autocast:
            rules = dict.fromkeys(("linear", "conv2d", "scaled_dot_product_attention"), autocast)
            for name, dtype in (rules | dict.fromkeys(("layer_norm", "rms_norm", "group_norm"), torch.float32)).items():
                stack.enter_context(patch.object(F, name, casting(getattr(F, name), dtype)))
        yield stack.enter_context(Counter())
