"""A backbone's networks: read each, give it its share of the LoRA, and put it where it will run.

Each network loads at its first use, and the text encoders are let go when their prompts are done, so the largest
network alone decides the memory.
"""

from collections.abc import Callable
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lora
import sd15_model
from x2hdr_lib.models import checkpoint, devices, layouts, lora_files, memory, single_file
from x2hdr_lib.models.model_parts import CLIP, PUBLISHED_CONFIGS, T5, TRANSFORMER, VAE, Part
from x2hdr_lib.models.registry import MODELS


class Pretrained:
    name: str
    denoiser_part: Part
    text_parts: tuple[Part, ...]
    tokenizer_files: tuple[str, ...]
    lora_layers: str  # a regular expression for the layers that a text LoRA trains
    attention_layers: str  # those of them that the paper names
    condition_layers: str  # and those of a RAW or LDR LoRA

    def __init__(self, weights: str | None, device: torch.device, dtype: torch.dtype, bits: int = 16) -> None:
        """It downloads nothing, so it refuses a file that cannot load before any download."""
        if bits != 16 and (bits, self.denoiser_part) != (8, TRANSFORMER):
            raise ValueError(f"--bits must be 16, or 8 with model flux or nano, not {bits} with {self.name}")
        self.device = device
        self.dtype = dtype
        self.bits = bits
        self.adapter = lora_files.Adapter()
        self.workload = memory.Workload(512**2)  # what the denoiser must leave memory for when it loads
        self.single_file = (
            Path(weights) if self.name == "flux" and weights and weights.endswith(".safetensors") else None
        )
        if self.single_file:  # what it does not hold lies beside it, or comes from the hub
            weights = str(self.single_file.parent) if (self.single_file.parent / "vae").is_dir() else None
        location = weights or MODELS[self.name].weights
        self.source = checkpoint.Source(location, PUBLISHED_CONFIGS.get(location))
        if self.single_file:
            for part in (TRANSFORMER, VAE, *self.text_parts):
                single_file.read(self.single_file, part, self.source)

    def read(self, part: Part) -> Any:
        return (self.single_file and single_file.read(self.single_file, part, self.source)) or part.read(self.source)

    def load(self, part: Part, dtype: torch.dtype) -> Any:
        network = self.read(part)
        bits = self.bits if part in (TRANSFORMER, T5) else 16
        if not self.adapter.conditional:  # merging copies each weight, so it is for networks that are small
            small = sum(p.numel() for p in network.parameters()) * dtype.itemsize <= devices.room(torch.device("cpu"))
            scaled = bits == 8 or any(hasattr(layer, "weight_scale") for layer in network.modules())
            lora.apply(network, self.adapter.updates.get(part.folder, {}), dtype if small and not scaled else None)
        # In sampling, FLUX's modulation runs once for a picture, so it need not take up a GPU's memory.
        seldom = part is TRANSFORMER and self.device.type != "cpu" and not self.workload.rank
        room = devices.room(self.device, memory.reserve(network.config, self.workload, dtype))
        memory.place(network, self.device, dtype, room, bits, network.modulation.modules() if seldom else ())
        return network

    @cached_property
    def denoiser(self) -> Any:
        if (self.name, self.bits) == ("flux", 8) and self.workload.rank and not self.workload.recompute:
            raise ValueError("--bits 8 needs --recompute: without it, a step keeps every weight in 16 bits as well")
        network = self.load(self.denoiser_part, self.dtype)
        network.recompute = self.workload.recompute
        return network

    @cached_property
    def condition_reader(self) -> Any:
        """The denoiser again, with the LoRA that acts on the condition's tokens only."""
        updates = self.adapter.updates.get(TRANSFORMER.folder, {}) if self.adapter.conditional else {}
        return lora.apply(lora.twin(self.denoiser), updates)

    @cached_property
    def vae(self) -> sd15_model.VAE:
        """It samples in float32: in bfloat16 its output has too few levels, and shadows band (Sec. D.10)."""
        return self.read(VAE).to(self.device, torch.float32)

    def replace_vae(self, file: Path) -> None:
        """Use a fine-tuned VAE in place of the checkpoint's."""
        network = checkpoint.fill(VAE.blank(self.source), checkpoint.read(file)[0], VAE.layout)
        self.vae = network.to(self.device, torch.float32)

    @property
    def vae_key(self) -> str:
        """A hash of all that decides a picture's latent."""
        return checkpoint.digest([self.vae.config, *self.vae.state_dict().values()])

    @property
    def text_key(self) -> str:
        """A hash of all that decides a prompt's encoding. It reads the text encoders' files through."""
        things: list[object] = [self.dtype, self.bits]
        things += [self.source.file(name).read_bytes() for name in self.tokenizer_files]
        for part in self.text_parts:
            network = self.read(part)
            things += [network.config, *network.state_dict().values()]
            things += [x for name, update in self.adapter.updates.get(part.folder, {}).items() for x in (name, *update)]
        return checkpoint.digest(things)

    # LoRAs

    def lora_targets(self) -> dict[str, tuple[nn.Module, list[layouts.Layout]]]:
        """The networks that a LoRA file may adapt, and the names that it may use for their layers."""
        namings = [layouts.FLUX, layouts.FLUX_SINGLE_FILE, layouts.EASYCONTROL]
        parts = [self.denoiser_part, *(part for part in self.text_parts if part is CLIP)]
        return {p.folder: (p.blank(self.source), namings if p is TRANSFORMER else [p.layout]) for p in parts}

    def read_lora(self, file: Path, task: str, scale: float = 1.0) -> None:
        """Networks that load from now on get this LoRA."""
        lora_files.check_header(file, model=self.name, task=task)
        self.adapter = lora_files.read(file, self.lora_targets(), scale)
        if self.adapter.conditional != (task != "text"):
            raise ValueError(f"{file} was trained for task {'raw or ldr' if task == 'text' else 'text'}, not {task}")

    def start_from(self, file: Path, task: str) -> dict[str, lora.Update]:
        """A file's updates of the denoiser, to train further. Those of the text encoder stay on, frozen."""
        self.read_lora(lora_files.find(file), task)
        updates = self.adapter.updates.pop(self.denoiser_part.folder, {})
        return {name: update._replace(A=update.A.clone(), B=update.B.clone()) for name, update in updates.items()}

    def lora_target(self, conditional: bool, layers: str | None = None) -> tuple[Any, str]:
        """The network in which a LoRA trains, and the pattern of its layers: "attention", or by default all it can."""
        if not conditional:
            return self.denoiser, self.attention_layers if layers == "attention" else self.lora_layers
        if layers == "all":
            raise ValueError("--layers all is for task text: the files of RAW and LDR LoRAs hold only attention layers")
        return self.condition_reader, self.condition_layers

    def write_lora(self, path: Path, network: nn.Module, header: dict[str, str]) -> None:
        """The side branches of the denoiser in PEFT's naming, or those of the condition's twin in the authors'."""
        part = self.denoiser_part
        naming = (f"{part.folder}.", part.layout) if network is self.denoiser else ("", layouts.EASYCONTROL)
        tensors = lora_files.named(lora_files.branches(network), *naming)
        tensors |= lora_files.named(self.adapter.updates.get(CLIP.folder, {}), "text_encoder.text_model.", CLIP.layout)
        checkpoint.write(path, tensors, header)


def offloading(generate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a method of a model with a backbone: when the GPU's memory runs out, offload more weights and start again."""

    @wraps(generate)
    def retry(model: Any, *arguments: Any, **keywords: Any) -> Tensor:
        backbone = model.backbone
        while True:
            try:
                return generate(model, *arguments, **keywords)
            except torch.OutOfMemoryError:
                loaded = [vars(backbone)[name] for name in ("denoiser", "condition_reader") if name in vars(backbone)]
                if not (loaded and memory.offload_more(loaded, backbone.device, backbone.dtype)):
                    raise

    return retry
