"""What every model does with a capture: keep what the camera measured, and take from a guess only what it lost.

`Model` itself is `--model none`. The small one-step model is `PixelModel`, and the paper's is `x2hdr.LatentModel`.
"""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pu21
from x2hdr_assets import ASSETS
from x2hdr_lib.models import devices, prompts
from x2hdr_lib.models.loader import Choice
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import rgb
from x2hdr_lib.pictures.camera import developed
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.pictures.raw import Raw
from x2hdr_lib.pictures.result import Result
from x2hdr_lib.restore import curves, demosaic, denoise, fuse, highlights, pixel_files


class Model:
    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.name = choice.name
        self.task = choice.task
        self.device = choice.device
        self.upcoming: list[str] = []  # prompts to encode along with the next one
        self.networks: dict[str, Any] = {}  # the small ones, each read at its first use

    def __str__(self) -> str:
        return str(self.choice)

    def full_prompt(self, prompt: str) -> str:
        if prompt.strip():
            raise ValueError(f"model {self.name} reads no prompt: leave it out, or use model flux")
        return prompts.EMPTY

    def header(self, prompt: str, options: Options) -> dict[str, str]:
        """What a result records of its making."""
        seed = options.seed_for(self.task)
        header = {"model": self.name, "prompt": self.full_prompt(prompt).strip(), "seed": str(seed)}
        if self.choice.lora:
            header |= {"lora": self.choice.lora.name, "lora_scale": f"{self.choice.lora_scale:g}"}
        return header | {"bits": "8"} if self.choice.bits == 8 else header

    def run(self, source: Any, prompt: str, options: Options) -> Result:
        capture = developed(source)
        return Result(capture.plain(), self.header(prompt, options), capture, fused=True)


class Restorer(Model):
    """A model that can guess. Its guess is small, so it is fused with the full-size capture, which loses its noise."""

    def generate(self, prompt: str, capture: Any, options: Options) -> Tensor:
        """The model's own picture: Rec.709 at the working size and any exposure."""
        raise NotImplementedError

    @torch.no_grad()
    def run(self, source: Raw | Capture, prompt: str, options: Options) -> Result:
        header = self.header(prompt, options)
        clean = self.clean(source, options)
        linear = clean.rec709() if clean.is_hdr else self.fused(source, clean, prompt, options)
        return Result(linear, header, clean, fused=True)

    def guess(self, source: Raw | Capture, clean: Capture, prompt: str, options: Options) -> Tensor:
        """In the capture's RGB and at its exposure. The paper's LoRAs learned from noisy captures, so they get one."""
        own = clean.from_daylight(self.generate(prompt, developed(source), options))
        return fuse.match(own.clamp(min=0), clean.shrunk(own.shape[1:]))

    def fused(self, source: Raw | Capture, clean: Capture, prompt: str, options: Options) -> Tensor:
        if clean.clipped.amax() == 0:
            return clean.rec709()
        guess = self.guess(source, clean, prompt, options)
        if self.task == "ldr":
            return curves.expand(clean, curves.fit(clean, guess), options.strength)
        return fuse.fuse(clean, guess, options.strength)

    def clean(self, source: Raw | Capture, options: Options) -> Capture:
        if not options.denoise:
            return developed(source)
        with devices.autocast(self.device, self.choice.dtype):
            own_noise_network = self.own_file("noise") and not self.own_file("mosaic")
            if isinstance(source, Raw) and source.red and not own_noise_network:
                return source.develop(partial(demosaic.demosaic, self.pixel_network("mosaic"), options.denoise))
            capture = developed(source)
            if not capture.noise:
                return capture
            return replace(capture, linear=denoise.denoise(self.pixel_network("noise"), capture, options.denoise))

    def own_file(self, task: str) -> Path | None:
        """A folder from train.py holds one pixel network. The shipped ones stand in for the others."""
        file = Path(self.choice.weights or "", f"{task}.safetensors")
        return file if self.name == "pixel" and self.choice.weights and file.is_file() else None

    def pixel_network(self, task: str) -> Any:
        if task not in self.networks:
            file = self.own_file(task) or ASSETS / "pixel" / f"{task}.safetensors"
            self.networks[task] = pixel_files.read(file).to(self.device)
        return self.networks[task]


class PixelModel(Restorer):
    @torch.no_grad()
    def run(self, source: Raw | Capture, prompt: str, options: Options) -> Result:
        if options.fuse:
            return super().run(source, prompt, options)
        header = self.header(prompt, options)
        clean = self.clean(source, options)
        return Result(pu21.authors_scale(self.generate(prompt, clean, options), self.task), header, clean)

    def generate(self, prompt: str, capture: Capture, options: Options) -> Tensor:
        return rgb.transform(capture.matrix, self.guess(capture, capture, prompt, options))

    def guess(self, source: Raw | Capture, clean: Capture, prompt: str, options: Options) -> Tensor:
        small = clean.shrunk(options.size(clean.size, min(highlights.PIXELS, math.prod(clean.size))))
        shading = 1 if small.shading is None else small.shading  # the network knows one clip level for the whole frame
        as_measured = replace(small, linear=small.linear / shading, shading=None)
        with devices.autocast(self.device, self.choice.dtype if self.task == "raw" else torch.float32):
            return self.pixel_network(self.task).reconstruct(as_measured, self.task, options) * shading

    def fused(self, source: Raw | Capture, clean: Capture, prompt: str, options: Options) -> Tensor:
        if self.task == "ldr" and isinstance(network := self.pixel_network("ldr"), curves.Curves):
            return curves.expand(clean, network.predict(clean), options.strength)  # it has its own way to full size
        return super().fused(source, clean, prompt, options)
