"""What every model does with a capture: keep what the camera measured, and take from a guess only what it lost.

`Model` itself is `--model none`. The small one-step model is `PixelModel`, and the paper's is `x2hdr.LatentModel`.
"""

import math
from dataclasses import replace
from functools import cached_property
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
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.pictures.result import Result
from x2hdr_lib.restore import denoise, fuse, highlights, pixel_files


class Model:
    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.name = choice.name
        self.task = choice.task
        self.device = choice.device
        self.upcoming: list[str] = []  # prompts to encode along with the next one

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
        return header | {"lora": self.choice.lora.name} if self.choice.lora else header

    def run(self, capture: Any, prompt: str, options: Options) -> Result:
        return Result(capture.plain(), self.header(prompt, options), capture, fused=True)


class Restorer(Model):
    """A model that can guess. Its guess is small, so it is fused with the full-size capture, which loses its noise."""

    def generate(self, prompt: str, capture: Any, options: Options) -> Tensor:
        """The model's own picture: Rec.709 at the working size and any exposure."""
        raise NotImplementedError

    def fused(self, capture: Capture, clean: Capture, prompt: str, options: Options) -> Tensor:
        guess = capture.from_daylight(self.generate(prompt, capture, options))  # a LoRA learned from noisy captures
        return fuse.fuse(clean, guess, clean.shrunk(guess.shape[1:]))

    @torch.no_grad()
    def run(self, capture: Capture | None, prompt: str, options: Options) -> Result:
        header = self.header(prompt, options)
        if capture is None or not options.fuse:  # the paper stops here
            return Result(pu21.authors_scale(self.generate(prompt, capture, options), self.task), header, capture)
        clean = self.clean(capture, options)
        linear = self.fused(capture, clean, prompt, options) if capture.clipped.any() else clean.rec709()
        return Result(linear, header, clean, fused=True)

    def clean(self, capture: Capture, options: Options) -> Capture:
        if not (options.denoise and capture.noise):
            return capture
        with devices.autocast(self.device, self.choice.dtype):
            return replace(capture, linear=denoise.denoise(self.noise_network, capture))

    @cached_property
    def noise_network(self) -> Any:
        return self.pixel_network("noise")

    def pixel_network(self, task: str) -> Any:
        """A folder from train.py holds one pixel network. The shipped ones stand in for the others."""
        own = Path(self.choice.weights or ASSETS / "pixel", f"{task}.safetensors")
        return pixel_files.read(own if own.is_file() else ASSETS / "pixel" / own.name).to(self.device)


class PixelModel(Restorer):
    @cached_property
    def network(self) -> Any:
        return self.pixel_network(self.task)

    def guess(self, clean: Capture, options: Options) -> tuple[Tensor, Capture]:
        small = clean.shrunk(options.size(clean.size, min(highlights.PIXELS, math.prod(clean.size))))
        return self.network.reconstruct(small, self.task, options), small

    def generate(self, prompt: str, capture: Capture, options: Options) -> Tensor:
        return rgb.transform(capture.matrix, self.guess(self.clean(capture, options), options)[0])

    def fused(self, capture: Capture, clean: Capture, prompt: str, options: Options) -> Tensor:
        return fuse.fuse(clean, *self.guess(clean, options))
