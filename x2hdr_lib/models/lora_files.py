"""LoRA files. Three trainers' namings are in use: kohya's, PEFT's and EasyControl's."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

import pu21
from lora import LoRALinear, Update, adaptable
from x2hdr_lib.models import checkpoint, layouts


@dataclass
class Adapter:
    """A LoRA file, with its updates by network and layer."""

    updates: dict[str, dict[str, Update]] = field(default_factory=dict)
    conditional: bool = False


KEY = re.compile(
    r"(?P<prefix>lora_unet_|lora_transformer_|lora_te1?_|(?:transformer|unet|text_encoder|diffusion_model)\.)?"
    r"(?:base_model\.model\.)?(?:text_model[._])?(?P<layer>.+?)"
    r"\.(?:(?:(?P<A>lora_A|lora_down|down)|(?P<B>lora_B|lora_up|up))(?:\.default)?\.weight|(?P<alpha>alpha))"
)


def find(path: Path) -> Path:
    """A run's folder, or one of PEFT's, stands for the LoRA in it."""
    if not path.is_dir():
        return path
    return peft if (peft := path / "adapter_model.safetensors").exists() else path / "lora.safetensors"


def check_header(file: Path, **wanted: str) -> None:
    """A LoRA or VAE made for something else would load well enough, and draw nonsense."""
    header = checkpoint.read(file)[1]
    if file.name.startswith(("raw2hdr", "ldr2hdr")):  # the authors' two files have no header, and differ only in name
        header = {"task": file.name[:3]} | header
    for key, value in wanted.items():
        if header.get(key, value) != value:
            raise ValueError(f"{file} was trained for {key} {header[key]}, not {value}")
    if header.get("encoding", "pu21") not in pu21.ENCODINGS:
        raise ValueError(f"{file} was trained for the unknown encoding {header['encoding']}")


def read(path: Path, networks: Mapping[str, tuple[nn.Module, Iterable[layouts.Layout]]], scale: float = 1) -> Adapter:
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
    if (
        any("base_model.model." in key for key in tensors)
        and (beside := path.with_name("adapter_config.json")).exists()
    ):
        peft = json.loads(beside.read_bytes())  # where PEFT's own save_pretrained puts alpha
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
            update = Update(A.float(), share, scale * alpha / len(A), on_output="proj_loras" in layer)
            adapter.updates.setdefault(part, {})[name] = update
    return adapter


def branches(model: nn.Module) -> dict[str, Update]:
    """A model's side branches. Beside a convolution, files give A and B the shape of 1x1 kernels."""
    updates = {}
    for name, branch in model.named_modules():
        if isinstance(branch, LoRALinear):
            kernel = getattr(branch.layer, "kernel_size", ())
            A, B = (x.view(*x.shape, *kernel) for x in (branch.A, branch.B))
            updates[name] = Update(A, B, branch.scale)
    return updates


def named(updates: Mapping[str, Update], prefix: str, layout: layouts.Layout) -> dict[str, Tensor]:
    """In PEFT's naming, or in the authors' if the layout is EasyControl's. B takes the scale, so alpha equals r."""
    down, up = ("down", "up") if layout is layouts.EASYCONTROL else ("lora_A", "lora_B")
    tensors: dict[str, Tensor] = {}
    for name, update in updates.items():
        stem = prefix + layouts.rename(name, layout)
        tensors |= {f"{stem}.{down}.weight": update.A, f"{stem}.{up}.weight": update.scale * update.B}
    return tensors
