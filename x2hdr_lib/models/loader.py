"""Choose and open a model for a task: which weights, which LoRA, which device.

There are two families. The paper's models (flux, sd15 and nano) are a backbone with a LoRA, and generate a picture
from a latent. The `pixel` model is the small networks of x2hdr_lib/restore. `none` does nothing, for comparison.
A network loads at its first use, so a wrong choice is told before the slow part begins.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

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
    lora_scale: float = 1.0
    bits: int = 16

    def __str__(self) -> str:
        weights = f" ({self.weights})" if self.weights else ""
        precision = devices.name(self.dtype) + (", 8-bit weights" if self.bits == 8 else "")
        return f"model {self.name}{weights}, LoRA {self.lora or 'none'}, device {self.device}, {precision}"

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
    lora_scale: float = 1.0,
    bits: int = 16,
) -> Choice:
    """`task` is text, raw or ldr. A LoRA written by train.py names its own model. `lora="none"` asks for no LoRA."""
    file = lora_files.find(Path(lora)) if lora and lora != "none" else None
    header = checkpoint.read(file)[1] if file else {}
    name = model or header.get("model") or ("flux" if task == "text" or file else "pixel")
    weights = weights or header.get("weights")
    vae = vae or header.get("vae")
    if name not in MODELS:
        raise ValueError(f"there is no model {name}: choose from {', '.join(MODELS)}")
    if task not in MODELS[name].tasks:
        raise ValueError(f"model {name} cannot do {task} to HDR")
    if not math.isfinite(lora_scale) or (lora_scale != 1 and (lora == "none" or name not in BACKBONES)):
        raise ValueError("--lora-scale must be a finite number, and needs a LoRA")
    placement = devices.choose(device, dtype)

    if name not in BACKBONES:
        if file or vae or bits != 16:
            raise ValueError(f"model {name} takes no LoRA, no VAE and no --bits")
        parts = (task, "noise", "mosaic") if task == "raw" else (task,)
        if weights and not any(Path(weights, f"{part}.safetensors").is_file() for part in parts):
            raise ValueError(f"{weights} is not a folder from train.py with {' or '.join(parts)}.safetensors")
        return Choice(name, task, *placement, weights)

    encoding = header.get("encoding", "pu21")
    trigger = header.get("trigger", prompts.TRIGGER)
    if name == "sd15" and not lora:
        command = "python train.py --task text --model sd15 --data my_hdrs/"
        raise ValueError(f"SD-1.5 needs an HDR --lora, and none is published. Train one with `{command}`")
    if file:
        lora_files.check_header(file, model=name, task=task)
    if vae:
        lora_files.check_header(Path(vae), model=name, encoding=encoding)
    refuse_slow_download(name, weights, device)

    choice = Choice(
        name, task, *placement, weights, file, Path(vae) if vae else None, encoding, trigger, lora_scale, bits
    )
    if lora:
        return choice
    open_backbone(choice)  # it refuses the user's own files before the LoRA is downloaded
    return replace(choice, lora=checkpoint.Source(MODELS[name].loras).file(f"{task}2hdr_lora.safetensors"))


def open_backbone(choice: Choice) -> Backbone:
    backbone = BACKBONES[choice.name](choice.weights, choice.device, choice.dtype, choice.bits)
    if choice.vae:
        backbone.replace_vae(choice.vae)
    if choice.lora:
        backbone.read_lora(choice.lora, choice.task, choice.lora_scale)
    return backbone


def refuse_slow_download(name: str, weights: str | None, device: str | None) -> None:
    if name == "flux" and not weights and not device and devices.choose(None, None)[0].type == "cpu":
        raise ValueError(
            "FLUX is a 34 GB download and takes minutes a step without a GPU, and none was found. "
            "Use --model nano for a small picture now, or --device cpu to go ahead"
        )
