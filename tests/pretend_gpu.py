"""Let real code believe in a CUDA or MPS device, while all data stay on the CPU.

A flag on each storage says where it "is". Whatever a real device would refuse raises here too: mixed devices, a CPU
generator, NumPy on the device, and on MPS float64 and tensors of zero length. So does reading a copy that a second
stream made, before waiting for that stream. Kernels, autocast's rules and speed remain the CPU's.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from x2hdr_lib.models import devices

TAKE_CPU_INDICES = ("aten::index.Tensor", "aten::index_put_", "aten::index_put", "aten::_index_put_impl_")


def tensors(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


def flag(tensor, name="on_gpu"):
    return getattr(tensor.untyped_storage(), name, False)


class Stream:
    def __init__(self, device=None):
        self.unfinished = []  # storages that its copies may still be writing

    def wait_stream(self, other):
        while other.unfinished:
            other.unfinished.pop().unfinished = False


class GPU(TorchFunctionMode):
    """It answers questions about devices, and carries out moves between them."""

    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.inside = [False]  # whether the function now running was given a tensor on the device
        self.stream = self.main_stream = Stream()
        self.background_copies = []  # for each, whether its source was pinned

    def put(self, result, on_gpu=True):
        for tensor in tensors(result):
            if on_gpu and self.device.type == "mps" and (tensor.dtype == torch.float64 or not tensor.numel()):
                raise TypeError(f"MPS cannot be trusted with {tensor.dtype} of shape {tuple(tensor.shape)}")
            tensor.untyped_storage().on_gpu = on_gpu
        return result

    @contextmanager
    def on_stream(self, stream):
        self.stream = stream
        yield
        self.stream = self.main_stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.inside.append(any(map(flag, tensors(args))))
        try:
            return self.answer(function, args, dict(kwargs or {}))
        finally:
            self.inside.pop()

    def answer(self, function, args, kwargs):
        name = getattr(function, "__name__", "")
        if name == "__get__" and flag(args[0]) and "site-packages" not in sys._getframe(2).f_code.co_filename:
            pretended = {"device": self.device, "is_cpu": False, "is_cuda": self.device.type == "cuda"}
            return pretended.get(getattr(function.__self__, "__name__", ""), function(*args))
        if function is Tensor.backward:  # the mode must stay on, for the blocks that are recomputed
            with self:
                roots = (args[0],), (torch.ones_like(args[0]),)
                return torch.autograd.graph._engine_run_backward(*roots, False, False, (), True, True)
        if name in ("numpy", "__array__") and flag(args[0]):
            raise TypeError("a tensor on the GPU cannot become a NumPy array")
        if name == "pin_memory":
            pinned = args[0].clone()
            pinned.untyped_storage().pinned = True
            return pinned
        if name == "is_pinned":
            return flag(args[0], "pinned")
        if name == "new_tensor" and flag(args[0]):
            return self.put(function(*args, **kwargs).clone())
        if function in (Tensor.to, Tensor.cpu):
            return self.move(args[0], args[1:] if function is Tensor.to else ("cpu",), kwargs)
        if kwargs.get("device") and torch.device(kwargs["device"]).type == self.device.type and name != "_parse_to":
            assert kwargs.get("generator") is None, f"{name} on the GPU with a generator of the CPU"
            return self.put(function(*args, **kwargs | {"device": "cpu"}))
        return function(*args, **kwargs)

    def move(self, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, _, order = torch._C._nn._parse_to(*args, **kwargs)
        wanted = flag(tensor) if device is None else device.type == self.device.type
        if tensors(args):  # x.to(y) follows y
            wanted = flag(args[0])
        copy |= wanted != flag(tensor)
        return self.put(
            tensor.to(dtype or tensor.dtype, copy=copy, memory_format=order or torch.preserve_format), wanted
        )


class Kernels(TorchDispatchMode):
    """It checks each operation's inputs, in backward too, and flags its results."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = tensors(args, kwargs)
        assert not any(flag(x, "unfinished") for x in given), f"{op} reads a copy that nothing has waited for"
        result = op(*args, **kwargs)
        if op is torch.ops.aten.copy_.default:
            if self.gpu.stream is not self.gpu.main_stream:
                result.untyped_storage().unfinished = True
                self.gpu.stream.unfinished.append(result.untyped_storage())
                self.gpu.background_copies.append(flag(args[1], "pinned"))
            return result
        if not (any(map(flag, given)) if given else self.gpu.inside[-1]):
            return result
        checked = given[:1] if op.name() in TAKE_CPU_INDICES else given
        assert all(flag(x) or not x.ndim for x in checked), f"{op} was given tensors on both the GPU and the CPU"
        assert kwargs.get("generator") is None, f"{op} on the GPU with a generator of the CPU"
        return self.gpu.put(result)


@contextmanager
def pretend(kind, room=2**40):
    """`room` is the bytes that one network's weights may take."""
    gpu = GPU(kind)
    real_room = devices.room
    replacements = {
        (devices, "choose"): lambda device, dtype: (torch.device(kind), getattr(torch, dtype or "bfloat16")),
        (devices, "autocast"): lambda device, dtype: torch.autocast("cpu", dtype, enabled=dtype != torch.float32),
        (devices, "room"): lambda device, reserve=0: real_room(device) if device.type == "cpu" else room,
        (torch.cuda, "Stream"): Stream,
        (torch.cuda, "stream"): gpu.on_stream,
        (torch.cuda, "current_stream"): lambda device=None: gpu.stream,
    }
    with ExitStack() as stack:
        for (module, name), replacement in replacements.items():
            stack.enter_context(patch.object(module, name, replacement))
        with gpu, Kernels(gpu):
            yield gpu
