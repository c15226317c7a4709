"""Choose and open a model for a task: which weights, which LoRA, which device.

There are two families. The paper's models (flux, sd15 and nano) are a backbone with a LoRA, and draw a whole picture
from a latent. The `pixel` model is a small U-Net that only brightens what clipped. `none` does nothing, for comparison.
A network loads at its first use, so a wrong choice is told before the slow part begins.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

import pu21
from x2hdr_lib.models import checkpoint, devices, lora_files, prompts
from x2hdr_lib.models.backbones import BACKBONES, Backbone
from x2hdr_lib.models.registry import MODELS


@dataclass(frozen=True)
class Choice:
    name: str
    task: str
    device: torch.device
    dtype: torch.dtype
    weights: str | None
    lora: Path | None = None
    vae: Path | None = None
    encoding: str = "pu21"  # what the LoRA was trained in
    trigger: str = prompts.TRIGGER

    def __str__(self) -> str:
        weights = f" ({self.weights})" if self.weights else ""
        return (
            f"model {self.name}{weights}, LoRA {self.lora or 'none'}, device {self.device}, {devices.name(self.dtype)}"
        )

    def require(self, task: str) -> None:
        if task != self.task:
            raise ValueError(f"this model was loaded for {self.task}: use x2hdr.load({task!r})")


def choose(
    task: str,
    model: str | None = None,
    *,
    weights: str | None = None,
    lora: str | Path | None = None,
    vae: str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Choice:
    """`task` is text, raw or ldr. A LoRA written by train.py names its own model. `lora="none"` asks for no LoRA."""
    file = Path(lora) if lora and lora != "none" else None
    if file and file.is_dir():
        file = file / "lora.safetensors"
    header = checkpoint.read(file)[1] if file else {}
    name = model or header.get("model") or ("flux" if task == "text" or file else "pixel")
    weights = weights or header.get("weights")
    if name not in MODELS:
        raise ValueError(f"there is no model {name}: choose from {', '.join(MODELS)}")
    if task not in MODELS[name].tasks:
        raise ValueError(f"model {name} cannot do {task} to HDR")
    placement = devices.choose(device, dtype)

    if name not in BACKBONES:
        if file or vae:
            raise ValueError(f"model {name} takes no LoRA and no VAE")
        if weights and not any(Path(weights, f"{part}.safetensors").is_file() for part in (task, "noise")):
            raise ValueError(f"{weights} is not a folder with {task}.safetensors or noise.safetensors from train.py")
        return Choice(name, task, *placement, weights)

    encoding, trigger = header.get("encoding", "pu21"), header.get("trigger", prompts.TRIGGER)
    if name == "sd15" and not lora:
        command = "python train.py --task text --model sd15 --data my_hdrs/"
        raise ValueError(f"SD-1.5 needs an HDR --lora, and none is published. Train one with `{command}`")
    if file:
        check_header(file, header, model=name, task=task)
    if vae:
        check_header(Path(vae), checkpoint.read(Path(vae))[1], model=name, encoding=encoding)
    refuse_slow_download(name, weights, device)

    if not lora:
        file = checkpoint.Source(MODELS[name].loras).file(f"{task}2hdr_lora.safetensors")
    return Choice(name, task, *placement, weights, file, Path(vae) if vae else None, encoding, trigger)


def open_backbone(choice: Choice) -> Backbone:
    backbone = BACKBONES[choice.name](choice.weights, choice.device, choice.dtype)
    if choice.vae:
        backbone.replace_vae(choice.vae)
    if choice.lora:
        backbone.adapter = read_lora(choice.lora, backbone, choice.task)
    return backbone


def check_header(file: Path, header: dict[str, str], **wanted: str) -> None:
    """A LoRA or VAE made for something else would load well enough, and draw nonsense."""
    if file.name.startswith(("raw2hdr", "ldr2hdr")):  # the authors' two files have no header, and differ only in name
        header = {"task": file.name[:3]} | header
    for key, value in wanted.items():
        if header.get(key, value) != value:
            raise ValueError(f"{file} was trained for {key} {header[key]}, not {value}")
    if header.get("encoding", "pu21") not in pu21.ENCODINGS:
        raise ValueError(f"{file} was trained for the unknown encoding {header['encoding']}")


def refuse_slow_download(name: str, weights: str | None, device: str | None) -> None:
    if name == "flux" and not weights and not device and devices.choose(None, None)[0].type == "cpu":
        raise ValueError(
            "FLUX is a 34 GB download and takes minutes a step without a GPU, and none was found. "
            "Use --model nano for a small picture now, or --device cpu to go ahead"
        )


def read_lora(file: Path, backbone: Backbone, task: str) -> lora_files.Adapter:
    adapter = lora_files.read(file, backbone.lora_targets())
    if adapter.conditional != (task != "text"):
        raise ValueError(f"{file} was trained for task {'raw or ldr' if adapter.conditional else 'text'}, not {task}")
    return adapter
