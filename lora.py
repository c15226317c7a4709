"""LoRA: adapt a frozen layer W by adding a product of two thin matrices, W' = W + (alpha / r) B A.

With a rank r of 32 beside a width of 3072, that is 2% of the weights to train and to store. The update can run as a
side branch, which is how it is trained, or be merged into W, and then costs nothing.

For RAW to HDR, the denoiser is given the RAW as extra tokens, and the authors' LoRA acts on those tokens alone. Such a
"conditional" LoRA cannot be merged, so it goes on a `twin` of the network that sees only them.

    python -c "import lora, torch; print(lora.apply(m := torch.nn.Sequential(torch.nn.Linear(9, 9)), lora.fresh(m)))"
"""

import copy
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from x2hdr_lib.models import checkpoint, layouts
from x2hdr_lib.models.checkpoint import Network


class Update(NamedTuple):
    A: Tensor  # (r, in), called "down" in files
    B: Tensor  # (out, r), "up"
    scale: float = 1.0  # alpha / r; we train with alpha = r
    on_output: bool = False  # a quirk of the authors' conditional LoRA: one branch reads its layer's output, not input


def merged(weight: Tensor, update: Update) -> Tensor:
    """Eq. 4: W' = W + (alpha / r) B A, in float32."""
    return weight.float() + (update.scale * update.B.float() @ update.A.float()).view(weight.shape)


class LoRALinear(nn.Module):
    """The same, unmerged: W x + (alpha / r) B (A x), beside a linear layer or a 1x1 convolution."""

    def __init__(self, layer: nn.Module, update: Update) -> None:
        super().__init__()
        self.layer, self.scale, self.on_output = layer, update.scale, update.on_output
        self.A = nn.Parameter(update.A, requires_grad=False)
        self.B = nn.Parameter(update.B, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.layer(x)
        x = y if self.on_output else x
        A, B = self.A.to(y), self.B.to(y)  # in training they are float32, whatever the layer's precision
        if isinstance(self.layer, nn.Conv2d):
            return y + self.scale * F.conv2d(F.conv2d(x, A[:, :, None, None]), B[:, :, None, None])
        down = F.linear(x, A).flatten(0, -2)
        return torch.addmm(y.flatten(0, -2), down, B.T, alpha=self.scale).view(y.shape)  # y + scale * down B^T, fused


def fresh(model: nn.Module, pattern: str = "", rank: int = 4, conditional: bool = False) -> dict[str, Update]:
    """Updates to train, for the layers whose names match. B starts at zero, so the model starts unchanged."""
    updates = {}
    for name, (outputs, inputs) in adaptable(model).items():
        if not re.search(pattern, name):
            continue
        # Any small random A would do. These are the choices of the authors' two trainers.
        A = torch.randn(rank, inputs) / rank if conditional else (2 * torch.rand(rank, inputs) - 1) / inputs**0.5
        updates[name] = Update(A, torch.zeros(outputs, rank), on_output=conditional and name.endswith(".out"))
    return updates


def apply(model: Network, updates: Mapping[str, Update], merge_as: torch.dtype | None = None) -> Network:
    """Adapt the named layers: merged where `merge_as` is given and precise enough, and else as side branches."""
    for name, update in updates.items():
        layer, weight = model.get_submodule(name), None
        if merge_as and not update.on_output:
            weight = merged_if_faithful(layer.get_parameter("weight"), update, merge_as)
        if weight is None:
            model.set_submodule(name, LoRALinear(layer, update))
        else:
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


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


# LoRA files, which a first reading can skip. Three trainers' namings are in use: kohya's, PEFT's and EasyControl's.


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
        for name, share in zip(ours, checkpoint.unstack(theirs, B.float(), rows), strict=True):
            adapter.updates.setdefault(part, {})[name] = Update(A.float(), share, alpha / len(A), "proj_loras" in layer)
    return adapter


def write(path: Path, model: nn.Module, prefix: str, layout: layouts.Layout, header: Mapping[str, str]) -> None:
    """A model's side branches, in PEFT's naming, or in the authors' if the layout is EasyControl's. alpha equals r."""
    down, up = ("down", "up") if layout is layouts.EASYCONTROL else ("lora_A", "lora_B")
    tensors = {}
    for name, branch in model.named_modules():
        if isinstance(branch, LoRALinear):
            stem, kernel = prefix + layouts.rename(name, layout), getattr(branch.layer, "kernel_size", ())
            tensors[f"{stem}.{down}.weight"] = branch.A.view(*branch.A.shape, *kernel)
            tensors[f"{stem}.{up}.weight"] = branch.scale * branch.B.view(*branch.B.shape, *kernel)
    checkpoint.write(path, tensors, header)
