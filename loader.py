"""Choose and open a model for a task: which weights, which LoRA, which device. Weights load at their first use.

python -c "import loader; print(loader.load('raw'))"
"""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import checkpoint
import devices
import ldr_diffusion
import lora
import pixel_model
import prompts
import pu21
from backbones import BACKBONES, Backbone, Text
from highlights import Flow
from x2hdr_assets import ASSETS

NAMES = (*BACKBONES, "pixel", "none")
AUTHORS_LORAS = "x2hdr/HDR"
PIXEL_NETWORKS: dict[str, tuple[Any, Any]] = {
    "flow": (Flow, pixel_model.Config),
    "ddpm": (ldr_diffusion.DDPM, ldr_diffusion.Config),
    "noise": (pixel_model.UNet, pixel_model.Config),
}


@dataclass
class Model:
    name: str
    task: str
    device: torch.device
    dtype: torch.dtype
    weights: str | None = None
    lora: Path | None = None
    backbone: Backbone | None = None  # None for pixel and none
    encoding: str = "pu21"
    trigger: str = prompts.TRIGGER
    upcoming: list[str] = field(default_factory=list)  # prompts to encode along with the first one asked for
    texts: dict[str, Text] = field(default_factory=dict)

    def __str__(self) -> str:
        weights, dtype = f" ({self.weights})" if self.weights else "", str(self.dtype).removeprefix("torch.")
        return f"model {self.name}{weights}, LoRA {self.lora or 'none'}, device {self.device}, {dtype}"

    def full_prompt(self, prompt: str) -> str:
        """Text takes the trigger. Reconstructions were trained without it, and with one space for no prompt."""
        return prompts.with_trigger(prompt, self.trigger) if self.task == "text" else prompt or " "

    def text(self, prompt: str) -> Text:
        """All prompts are encoded together, so the text encoders load once and are gone before the denoiser loads."""
        if self.backbone and self.full_prompt(prompt) not in self.texts:
            new = [p for p in dict.fromkeys(map(self.full_prompt, [prompt, *self.upcoming])) if p not in self.texts]
            for full, text in zip(new, self.backbone.encode_text(new), strict=True):
                self.texts[full] = Text(text.tokens.cpu(), text.pooled.cpu())
        return self.texts[self.full_prompt(prompt)]

    @cached_property
    def highlights(self) -> Flow | ldr_diffusion.DDPM:
        return load_pixel(pixel_file(self.task, self.weights if self.name == "pixel" else None)).to(self.device)

    @cached_property
    def noise_network(self) -> pixel_model.UNet:
        return load_pixel(pixel_file("noise", self.weights if self.name == "pixel" else None)).to(self.device)


def pixel_file(task: str, folder: str | None) -> Path:
    """A folder from train.py holds one pixel network. The shipped ones stand in for the others."""
    if folder and (own := Path(folder, f"{task}.safetensors")).is_file():
        return own
    return ASSETS / "pixel" / f"{task}.safetensors"


def load_pixel(path: Path) -> Any:
    tensors, header = checkpoint.read(path)
    if header.get("model") != "pixel":
        raise ValueError(f"{path} does not hold a pixel model")
    kind, config = PIXEL_NETWORKS["noise" if header["task"] == "noise" else header["objective"]]
    network = checkpoint.fill(
        checkpoint.blank(kind, checkpoint.to_config(config, json.loads(header["config"]))), tensors, []
    )
    return network.to(torch.float32, memory_format=torch.channels_last)


def load(
    task: str,
    model: str | None = None,
    *,
    weights: str | None = None,
    lora: str | Path | None = None,
    vae: str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Model:
    """`task` is text, raw or ldr. A LoRA written by train.py names its own model. `lora="none"` asks for no LoRA."""
    file = Path(lora) if lora and lora != "none" else None
    file = file / "lora.safetensors" if file and file.is_dir() else file
    header = checkpoint.read(file)[1] if file else {}
    name = model or header.get("model") or ("flux" if task == "text" or file else "pixel")
    if name not in NAMES:
        raise ValueError(f"there is no model {name}: choose from {', '.join(NAMES)}")
    if task not in (BACKBONES[name].tasks if name in BACKBONES else ("raw", "ldr")):
        raise ValueError(f"model {name} cannot do {task} to HDR")
    result = Model(name, task, *devices.choose(device, dtype), weights or header.get("weights"))

    if name not in BACKBONES:
        if file or vae:
            raise ValueError(f"model {name} takes no LoRA and no VAE")
        if weights and not any(Path(weights, f"{part}.safetensors").is_file() for part in (task, "noise")):
            raise ValueError(f"{weights} is not a folder with {task}.safetensors or noise.safetensors from train.py")
        return result

    if name == "sd15" and not lora:
        raise ValueError(
            "SD-1.5 needs an HDR LoRA, and none is published. Train one with "
            "`python train.py --task text --model sd15 --data my_hdrs/`, then pass it with --lora"
        )
    refuse_mismatch(file, header, name, task)
    refuse_slow_download(name, result.weights, device)
    result.backbone = BACKBONES[name](result.weights, result.device, result.dtype)
    if vae:
        tuned = checkpoint.read(Path(vae))[1]
        for key, wanted in (("model", name), ("encoding", header.get("encoding", "pu21"))):
            if tuned.get(key, wanted) != wanted:
                raise ValueError(f"{vae} is a VAE for {key} {tuned[key]}, not {wanted}")
        result.backbone.vae_file = Path(vae)
    if not lora:
        file = checkpoint.Source(ASSETS / "nano" if name == "nano" else AUTHORS_LORAS).file(
            f"{task}2hdr_lora.safetensors"
        )
    if file:
        attach(result, result.backbone, file, header)
    return result


def refuse_slow_download(name: str, weights: str | None, device: str | None) -> None:
    if name == "flux" and not weights and not device and devices.choose(None, None)[0].type == "cpu":
        raise ValueError(
            "FLUX is a 34 GB download and takes minutes a step without a GPU, and none was found. "
            "Use --model nano for a small picture now, or --device cpu to go ahead"
        )


def refuse_mismatch(file: Path | None, header: dict[str, str], name: str, task: str) -> None:
    by_name = {f"{t}2hdr": t for t in ("raw", "ldr")}  # the authors' two conditional files differ only in name
    its_task = header.get("task") or (file and by_name.get(file.name[:7])) or task
    if header.get("model", name) != name:
        raise ValueError(f"{file} is a LoRA for model {header['model']}, not {name}")
    if its_task != task:
        raise ValueError(f"{file} is a LoRA for task {its_task}, not {task}")
    if header.get("encoding", "pu21") not in pu21.ENCODINGS:
        raise ValueError(f"{file} is a LoRA for the unknown encoding {header['encoding']}")


def attach(model: Model, backbone: Backbone, file: Path, header: dict[str, str]) -> None:
    backbone.adapter = lora.read(file, backbone.lora_targets())
    if backbone.adapter.conditional != (model.task != "text"):
        raise ValueError(
            f"{file} is a LoRA for task {'raw or ldr' if model.task == 'text' else 'text'}, not {model.task}"
        )
    model.lora = file
    model.encoding, model.trigger = header.get("encoding", model.encoding), header.get("trigger", model.trigger)
