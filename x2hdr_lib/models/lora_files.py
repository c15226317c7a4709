"""LoRA files. Three trainers' namings are in use: kohya's, PEFT's and EasyControl's."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from lora import LoRALinear, Update, adaptable
from x2hdr_lib.models import checkpoint, layouts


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
