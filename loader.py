"""Choose and open a model for a task: which weights, which LoRA, which device.

There are two families. The paper's models (flux, sd15 and nano) are a backbone with a LoRA, and draw a whole picture
from a latent. The `pixel` model is a small U-Net that only brightens what clipped. `none` does nothing, for comparison.
A network loads at its first use, so a wrong choice is told before the slow part begins.

    python -c "import loader; print(loader.load('raw')); print(loader.load('text', 'nano'))"
"""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import checkpoint
import devices
import highlights
import ldr_diffusion
import lora
import pixel_model
import prompts
import pu21
from backbones import BACKBONES, Backbone, Text
from picture_options import Options
from x2hdr_assets import ASSETS

TASKS = {name: kind.tasks for name, kind in BACKBONES.items()} | {"pixel": ("raw", "ldr"), "none": ("raw", "ldr")}


@dataclass
class Model:
    """`pixel` or `none`. Every model has the noise network, for the full-size RAW that its guess is fused with."""

    name: str
    task: str
    device: torch.device
    dtype: torch.dtype
    weights: str | None
    lora: Path | None
    upcoming: list[str] = field(default_factory=list, kw_only=True)  # prompts to encode along with the next one

    def __str__(self) -> str:
        weights, dtype = f" ({self.weights})" if self.weights else "", devices.name(self.dtype)
        return f"model {self.name}{weights}, LoRA {self.lora or 'none'}, device {self.device}, {dtype}"

    def full_prompt(self, prompt: str) -> str:
        return prompt or prompts.EMPTY

    def header(self, prompt: str, options: Options) -> dict[str, str]:
        """What a result's EXR records of its making."""
        seed = options.seed_for(self.task)
        header = {"model": self.name, "prompt": self.full_prompt(prompt).strip(), "seed": str(seed)}
        return header | {"lora": self.lora.name} if self.lora else header

    @cached_property
    def highlight_network(self) -> highlights.Flow | ldr_diffusion.DDPM:
        return self.pixel_network(self.task)

    @cached_property
    def noise_network(self) -> pixel_model.UNet:
        return self.pixel_network("noise")

    def pixel_network(self, task: str) -> Any:
        """A folder from train.py holds one pixel network. The shipped ones stand in for the others."""
        file = f"{task}.safetensors"
        if self.name == "pixel" and self.weights and Path(self.weights, file).is_file():
            return read_pixel(Path(self.weights, file)).to(self.device)
        return read_pixel(ASSETS / "pixel" / file).to(self.device)


@dataclass
class LatentModel(Model):
    """The paper's system: a backbone, and a LoRA that was trained on pictures in this encoding."""

    backbone: Backbone
    encoding: str
    trigger: str
    texts: dict[str, Text] = field(default_factory=dict)

    def full_prompt(self, prompt: str) -> str:
        """Only the text LoRAs were trained with the trigger."""
        return prompts.with_trigger(prompt, self.trigger) if self.task == "text" else super().full_prompt(prompt)

    def text(self, prompt: str) -> Text:
        """All prompts are encoded together, so the text encoders load once and are gone before the denoiser loads."""
        if self.full_prompt(prompt) not in self.texts:
            wanted = dict.fromkeys(map(self.full_prompt, [prompt, *self.upcoming]))
            new = [full for full in wanted if full not in self.texts]
            for full, text in zip(new, self.backbone.encode_text(new), strict=True):
                self.texts[full] = Text(text.tokens.cpu(), text.pooled.cpu())
        return self.texts[self.full_prompt(prompt)]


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
    if file and file.is_dir():
        file = file / "lora.safetensors"
    header = checkpoint.read(file)[1] if file else {}
    name = model or header.get("model") or ("flux" if task == "text" or file else "pixel")
    weights = weights or header.get("weights")
    if name not in TASKS:
        raise ValueError(f"there is no model {name}: choose from {', '.join(TASKS)}")
    if task not in TASKS[name]:
        raise ValueError(f"model {name} cannot do {task} to HDR")
    placement = devices.choose(device, dtype)

    if name not in BACKBONES:
        if file or vae:
            raise ValueError(f"model {name} takes no LoRA and no VAE")
        if weights and not any(Path(weights, f"{part}.safetensors").is_file() for part in (task, "noise")):
            raise ValueError(f"{weights} is not a folder with {task}.safetensors or noise.safetensors from train.py")
        return Model(name, task, *placement, weights, None)

    encoding, trigger = header.get("encoding", "pu21"), header.get("trigger", prompts.TRIGGER)
    if name == "sd15" and not lora:
        command = "python train.py --task text --model sd15 --data my_hdrs/"
        raise ValueError(f"SD-1.5 needs an HDR --lora, and none is published. Train one with `{command}`")
    if file:
        check_header(file, header, model=name, task=task)
    if vae:
        check_header(Path(vae), checkpoint.read(Path(vae))[1], model=name, encoding=encoding)
    refuse_slow_download(name, weights, device)

    backbone = BACKBONES[name](weights, *placement)
    if vae:
        backbone.replace_vae(Path(vae))
    if not lora:
        file = checkpoint.Source(backbone.lora_home).file(f"{task}2hdr_lora.safetensors")
    if file:
        backbone.adapter = read_lora(file, backbone, task)
    return LatentModel(name, task, *placement, weights, file, backbone, encoding, trigger)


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


def read_lora(file: Path, backbone: Backbone, task: str) -> lora.Adapter:
    adapter = lora.read(file, backbone.lora_targets())
    if adapter.conditional != (task != "text"):
        raise ValueError(f"{file} was trained for task {'raw or ldr' if adapter.conditional else 'text'}, not {task}")
    return adapter


PIXEL_NETWORKS: dict[str, tuple[Any, Any]] = {  # each kind's class, and its config's
    "flow": (highlights.Flow, pixel_model.Config),
    "ddpm": (ldr_diffusion.DDPM, ldr_diffusion.Config),
    "noise": (pixel_model.UNet, pixel_model.Config),
}


def read_pixel(path: Path) -> Any:
    tensors, header = checkpoint.read(path)
    if header.get("model") != "pixel":
        raise ValueError(f"{path} does not hold a pixel model")
    kind, config = PIXEL_NETWORKS["noise" if header["task"] == "noise" else header["objective"]]
    network = checkpoint.blank(kind, checkpoint.to_config(config, json.loads(header["config"])))
    return checkpoint.fill(network, tensors, []).to(torch.float32, memory_format=torch.channels_last)


def write_pixel(path: Path, network: Any, task: str, objective: str) -> None:
    header = {"model": "pixel", "task": task, "objective": objective, "config": json.dumps(asdict(network.config))}
    checkpoint.write(path, checkpoint.export(network, [], torch.float16), header)
