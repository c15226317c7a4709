"""LoRA (Eq. 4): adapt a frozen layer W by adding a product of two thin matrices, W' = W + (alpha / r) B A.

With r = 32 beside a width of 3072, that is 2% of the weights to train and to store. The update can be merged into W,
and then costs nothing, or run as a side branch. A condition-only LoRA is the same thing on a second copy of the
network, which shares the first one's weights and is given only the condition's tokens.

    python train.py --task text
"""

import copy
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import checkpoint
import layouts
from checkpoint import Model


class Update(NamedTuple):
    A: Tensor  # (r, in), "down"
    B: Tensor  # (out, r), "up", with alpha / r folded in
    on_output: bool = False  # the authors' conditional LoRA feeds one layer's output, not its input, to the branch


class Branch(nn.Module):
    """A linear layer, or a 1x1 convolution, with its update beside it."""

    def __init__(self, layer: nn.Module, update: Update) -> None:
        super().__init__()
        self.layer, self.on_output = layer, update.on_output
        self.A, self.B = nn.Parameter(update.A, requires_grad=False), nn.Parameter(update.B, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.layer(x)
        x = y if self.on_output else x
        A, B = self.A.to(y), self.B.to(y)  # in training they are float32, whatever the layer's precision
        if isinstance(self.layer, nn.Conv2d):
            return y + F.conv2d(F.conv2d(x, A[:, :, None, None]), B[:, :, None, None])
        return torch.addmm(y.flatten(0, -2), F.linear(x, A).flatten(0, -2), B.T).view(y.shape)


def merged(weight: Tensor, update: Update, dtype: torch.dtype) -> Tensor | None:
    """Eq. 4, or None if rounding to `dtype` would lose over 5% of the update. bfloat16 keeps only 8 bits."""
    if len(weight) > 64 and merged(weight[:64], update._replace(B=update.B[:64]), dtype) is None:
        return None  # a few rows tell, before the whole product is paid for
    delta = (update.B.float() @ update.A.float()).view(weight.shape)
    exact = weight.float() + delta
    rounded = exact.to(dtype)
    return rounded if (rounded.float() - exact).norm() <= 0.05 * delta.norm() else None


def apply(model: Model, updates: Mapping[str, Update], merge_as: torch.dtype | None = None) -> Model:
    """Adapt the named layers: merged where `merge_as` is given and precise enough, and else as side branches."""
    for name, update in updates.items():
        layer = model.get_submodule(name)
        new = merged(layer.get_parameter("weight"), update, merge_as) if merge_as and not update.on_output else None
        if new is not None:
            layer.weight = nn.Parameter(new, requires_grad=False)
        else:
            model.set_submodule(name, Branch(layer, update))
    return model


def twin(model: Model) -> Model:
    """A second network on the same weights, to carry a condition-only LoRA."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters()})


def adaptable(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of each linear layer and 1x1 convolution."""
    sizes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            sizes[name] = layer.out_features, layer.in_features
        elif isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1):
            sizes[name] = layer.out_channels, layer.in_channels
    return sizes


def fresh(model: nn.Module, pattern: str, rank: int, conditional: bool) -> dict[str, Update]:
    """Updates to train, for the layers whose names match. B starts at zero, so the model starts unchanged."""
    updates = {}
    for name, (outputs, inputs) in adaptable(model).items():
        if re.search(pattern, name):
            A = (
                torch.randn(rank, inputs) / rank
                if conditional
                else (2 * torch.rand(rank, inputs) - 1) / math.sqrt(inputs)
            )
            updates[name] = Update(A, torch.zeros(outputs, rank), conditional and name.endswith(".out"))
    return updates


@dataclass
class Adapter:
    """A LoRA file, with its updates by network and layer."""

    updates: dict[str, dict[str, Update]] = field(default_factory=dict)
    conditional: bool = False


KEY = re.compile(
    r"(?P<prefix>lora_unet_|lora_transformer_|lora_te1?_|(?:transformer|unet|text_encoder|diffusion_model)\.)?"
    r"(?:text_model[._])?(?P<layer>.+?)"
    r"\.(?:(?P<A>lora_A|lora_down|down)\.weight|(?P<B>lora_B|lora_up|up)\.weight|(?P<alpha>alpha))"
)


def read(path: Path, networks: Mapping[str, tuple[nn.Module, Iterable[layouts.Layout]]]) -> Adapter:
    """A kohya, PEFT or EasyControl file, for these blank networks and the layouts that may name their layers."""
    sizes = {part: adaptable(network) for part, (network, _) in networks.items()}
    known = {  # kohya writes dots as underscores, so all names are compared that way
        theirs.replace(".", "_"): (part, theirs, ours)
        for part, (_, choices) in networks.items()
        for layout in choices
        for theirs, ours in layouts.group(sizes[part], layout).items()
    }
    tensors, header = checkpoint.read(path)
    peft = json.loads(header.get("lora_adapter_metadata", "{}"))
    if any(value for name, value in peft.items() if name.endswith(("alpha_pattern", "use_rslora"))):
        raise ValueError(f"{path}: LoRAs with alpha_pattern or use_rslora are not supported")

    found: dict[tuple[str, str], dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        match = KEY.fullmatch(key)
        if not match or (layer := match["layer"].replace(".", "_")) not in known:
            raise ValueError(f"{path} is not a LoRA for this model, which has no place for {key}")
        found.setdefault((match["prefix"] or "", layer), {})[str(match.lastgroup)] = tensor
    if not found:
        raise ValueError(f"{path} holds no weights")

    adapter = Adapter(conditional=any("_loras_" in layer for _, layer in found))
    for (prefix, layer), entry in found.items():
        part, theirs, ours = known[layer]
        if not {"A", "B"} <= entry.keys():
            raise ValueError(f"{path} has only half of the update for {theirs}")
        A, B = entry["A"].flatten(1), entry["B"].flatten(1)
        rows, inputs = [sizes[part][name][0] for name in ours], sizes[part][ours[0]][1]
        if (A.shape[1], B.shape) != (inputs, (sum(rows), len(A))):
            raise ValueError(f"{path} is a LoRA for a model of another size: {theirs} does not fit")
        alpha = float(entry.get("alpha", peft.get(f"{prefix}lora_alpha", peft.get("lora_alpha", len(A)))))
        for name, share in zip(ours, checkpoint.unstack(theirs, B.float() * (alpha / len(A)), rows), strict=True):
            adapter.updates.setdefault(part, {})[name] = Update(A.float(), share, "proj_loras" in layer)
    return adapter


def write(path: Path, model: nn.Module, prefix: str, layout: layouts.Layout, header: Mapping[str, str]) -> None:
    """A model's side branches, in PEFT's naming, or in the authors' if the layout is EasyControl's. alpha equals r."""
    down, up = ("down", "up") if layout is layouts.EASYCONTROL else ("lora_A", "lora_B")
    tensors = {}
    for name, branch in model.named_modules():
        if isinstance(branch, Branch):
            stem, kernel = prefix + layouts.rename(name, layout), getattr(branch.layer, "kernel_size", ())
            tensors[f"{stem}.{down}.weight"] = branch.A.view(*branch.A.shape, *kernel)
            tensors[f"{stem}.{up}.weight"] = branch.B.view(*branch.B.shape, *kernel)
    checkpoint.write(path, tensors, header)
