"""LoRA: adapt a frozen layer W by adding a product of two thin matrices, W' = W + (alpha / r) B A.

With a rank r of 32 beside a width of 3072, that is 2% of the weights to train and to store. The update can run as a
side branch, which is how it is trained, or be merged into W, and then costs nothing.

For RAW to HDR, the denoiser is given the RAW as extra tokens, and the authors' LoRA acts on those tokens alone. Such a
"conditional" LoRA cannot be merged, so it goes on a `twin` of the network that sees only them.
"""

import copy
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


class Update(NamedTuple):
    A: Tensor  # (r, in), called "down" in files
    B: Tensor  # (out, r), "up"
    scale: float = 1.0  # alpha / r
    on_output: bool = False  # a quirk of the authors' conditional LoRA: one branch reads its layer's output, not input


def merged(weight: Tensor, update: Update) -> Tensor:
    """Eq. 4: W' = W + (alpha / r) B A, in float32."""
    return weight.float() + (update.scale * update.B.float() @ update.A.float()).view(weight.shape)


class LoRALinear(nn.Module):
    """The same, unmerged: W x + (alpha / r) B (A x), beside a linear layer or a 1x1 convolution."""

    def __init__(self, layer: nn.Module, update: Update) -> None:
        super().__init__()
        self.layer = layer
        self.scale = update.scale
        self.on_output = update.on_output
        self.A = nn.Parameter(update.A, requires_grad=False)
        self.B = nn.Parameter(update.B, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.layer(x)
        x = y if self.on_output else x
        A, B = self.A.to(y), self.B.to(y)  # in training they are float32, whatever the layer's precision
        if isinstance(self.layer, nn.Conv2d):
            return y + self.scale * F.conv2d(F.conv2d(x, A[:, :, None, None]), B[:, :, None, None])
        down = F.linear(x, A).flatten(0, -2)  # (tokens, r)
        return torch.addmm(y.flatten(0, -2), down, B.T, alpha=self.scale).view(y.shape)  # y + scale * down B^T, fused


def fresh(
    model: nn.Module, pattern: str = "", rank: int = 4, conditional: bool = False, alpha: float | None = None
) -> dict[str, Update]:
    """Updates to train, for the layers whose names match. B starts at zero, so the model starts unchanged."""
    updates = {}
    scale = 1.0 if alpha is None else alpha / rank
    for name, (outputs, inputs) in adaptable(model).items():
        if not re.search(pattern, name):
            continue
        # Any small random A would do. These are the choices of the authors' two trainers.
        A = torch.randn(rank, inputs) / rank if conditional else (2 * torch.rand(rank, inputs) - 1) / inputs**0.5
        updates[name] = Update(A, torch.zeros(outputs, rank), scale, on_output=conditional and name.endswith(".out"))
    return updates


def apply(model: Network, updates: Mapping[str, Update], merge_as: torch.dtype | None = None) -> Network:
    """Adapt the named layers: merged where `merge_as` is given and precise enough, and else as side branches."""
    for name, update in updates.items():
        layer = model.get_submodule(name)
        weight = None
        if merge_as and not update.on_output:
            weight = merged_if_faithful(layer.get_parameter("weight"), update, merge_as)
        if weight is None:
            model.set_submodule(name, LoRALinear(layer, update))
        else:
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


def trainable(model: nn.Module, updates: Mapping[str, Update]) -> nn.ParameterList:
    """Add the updates as side branches, and return their A and B: all that gets a gradient."""
    apply(model, updates)
    return nn.ParameterList(model.get_parameter(f"{name}.{m}") for name in updates for m in "AB").requires_grad_()


def merged_if_faithful(weight: Tensor, update: Update, dtype: torch.dtype) -> Tensor | None:
    """None if rounding to `dtype` would lose over 5% of the update. bfloat16 keeps only 8 bits."""
    for rows in (slice(64), slice(None)):  # a few rows tell, before the whole product is paid for
        exact = merged(weight[rows], update._replace(B=update.B[rows]))
        rounded = exact.to(dtype)
        if (rounded.float() - exact).norm() > 0.05 * (exact - weight[rows].float()).norm():
            return None
    return rounded


def twin(model: Network) -> Network:
    """A second network on the same weights: deepcopy is told that each weight has been copied already."""
    return copy.deepcopy(model, memo={id(p): p for p in model.parameters()})


def adaptable(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of each linear layer and 1x1 convolution."""
    sizes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            sizes[name] = layer.out_features, layer.in_features
        elif isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1):
            sizes[name] = layer.out_channels, layer.in_channels
    return sizes
