"""The paper's Fig. 3: encode, condition, denoise, decode.

A diffusion model that has only ever seen ordinary photos is handed HDR pictures in PU21, where they look like photos.
Its VAE stays as it is, a LoRA teaches its denoiser their statistics, and inverting PU21 on what it draws gives light.

    import x2hdr
    linear = x2hdr.text_to_hdr(x2hdr.load("text", "nano"), "a street at night")  # (3, H, W), linear Rec.709
    x2hdr.save("street.exr", linear)
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import camera
import denoise
import devices
import diffusion
import fuse
import hdr_io
import highlights
import photo
import pu21
import rgb
from backbones import Backbone
from camera import Capture
from loader import Model, load

__all__ = ["Options", "ldr_to_hdr", "load", "raw_to_hdr", "save", "text_to_hdr"]
MAX_SIDE, MAX_STEPS = 4096, 1000


@dataclass(frozen=True)
class Options:
    """The keyword arguments of text_to_hdr, raw_to_hdr and ldr_to_hdr. None means the model's default."""

    width: int | None = None
    height: int | None = None
    steps: int | None = None
    guidance: float | None = None
    seed: int | None = None
    solver: str = "euler"
    fuse: bool = True
    denoise: bool = True

    def __post_init__(self) -> None:
        limits = {
            "width": (1, MAX_SIDE),
            "height": (1, MAX_SIDE),
            "steps": (1, MAX_STEPS),
            "guidance": (0, 100),
            "seed": (0, 2**63),
        }
        for name, (low, high) in limits.items():
            if getattr(self, name) is not None and not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {getattr(self, name)}")
        if self.solver not in diffusion.SOLVERS:
            raise ValueError(f"solver must be one of {', '.join(diffusion.SOLVERS)}")

    def seed_for(self, task: str) -> int:
        return self.seed if self.seed is not None else 2026 if task == "text" else 42  # the authors' defaults

    def size(self, shape: tuple[int, ...], pixels: int) -> tuple[int, int]:
        """(height, width) to work at. A side not given follows the aspect of `shape`; with neither, about `pixels`."""
        if not self.height and not self.width:
            height, width = rgb.fit(shape, pixels)
        else:
            height = self.height or round((self.width or 0) * shape[0] / shape[1])
            width = self.width or round(height * shape[1] / shape[0])
        return min(max(1, height), MAX_SIDE), min(max(1, width), MAX_SIDE)


def to_model(linear: Tensor, encoding: str = "pu21") -> Tensor:
    """Section 3.1: peak at 4000 cd/m2, then PU21, then the VAE's range of [-1, 1]."""
    return 2 * pu21.ENCODINGS[encoding].encode(pu21.scale_to_peak(linear)) - 1


def from_model(picture: Tensor, encoding: str = "pu21") -> Tensor:
    return pu21.ENCODINGS[encoding].decode((picture + 1) / 2)


def authors_scale(linear: Tensor, task: str) -> Tensor:
    """A drawn picture has no exposure of its own. These are the ones that the authors' scripts give it."""
    if task == "raw":
        return pu21.scale_to_peak(linear, 32)
    nits = pu21.scale_to_peak(linear)
    return nits * 16 / max(16, rgb.quantile(rgb.luminance(nits), 0.995))


def condition_picture(capture: Capture, task: str, size: tuple[int, int], encoding: str = "pu21") -> Tensor:
    """A capture at the working size, in [-1, 1], prepared as the authors' LoRAs saw theirs in training."""
    if task == "ldr":  # 8-bit sRGB as it is, with no PU21
        srgb = rgb.to_srgb(rgb.transform(capture.matrix, capture.linear))
        return (255 * F.interpolate(srgb[None], size, mode="bicubic", antialias=True)[0]).round().clamp(
            0, 255
        ) / 127.5 - 1
    small = replace(capture, linear=rgb.resize(capture.linear, size, antialias=False))  # unsmoothed: noise survives
    if capture.daylight is None:
        return to_model(rgb.transform(capture.matrix, small.linear), encoding)
    return to_model(small.plain(capture.daylight).clamp(0, 1), encoding)


def draw(model: Model, backbone: Backbone, prompt: str, capture: Capture | None, options: Options) -> Tensor:
    """Fig. 3 from left to right. Returns cd/m2 at the working size."""
    text = model.text(prompt)

    config = backbone.vae.config
    height, width = options.size(capture.linear.shape[1:] if capture else (1, 1), backbone.size**2)
    cell = config.stride * backbone.patch
    size = (math.ceil(height / cell) * cell, math.ceil(width / cell) * cell)
    backbone.pixels = size[0] * size[1]
    generator = torch.Generator().manual_seed(options.seed_for(model.task))  # on the CPU, so all devices draw the same
    shape = (1, config.latent_channels, size[0] // config.stride, size[1] // config.stride)
    noise = torch.randn(shape, generator=generator).to(model.device)

    condition = None
    if capture:
        mean, std = backbone.vae.encode(
            condition_picture(capture, model.task, size, model.encoding)[None].to(model.device)
        )
        condition = mean + std * torch.randn(shape, generator=generator).to(model.device)

    steps = options.steps or backbone.steps
    guidance = backbone.guidance if options.guidance is None else options.guidance
    with tqdm(total=steps, unit="step", leave=False, disable=None, delay=0.5) as bar:
        latent = backbone.sample(noise, text, condition, steps, guidance, options.solver, bar.update)

    nits = from_model(backbone.vae.decode(latent)[0].cpu(), model.encoding)
    if nits.isnan().any():
        raise ValueError(f"the model gave NaN in {model.dtype}: check its weights, or try --dtype bfloat16 or float32")
    return rgb.resize(nits, (height, width)) if capture else nits[:, :height, :width]


def guess(model: Model, capture: Capture, prompt: str, options: Options) -> Tensor:
    """The model's small picture of the scene, in the capture's own RGB, at any exposure."""
    if model.backbone:
        drawn = rgb.transform(capture.matrix.inverse(), draw(model, model.backbone, prompt, capture, options))
        return drawn if capture.daylight is None else drawn / capture.daylight
    size = options.size(capture.linear.shape[1:], min(highlights.PIXELS, capture.linear[0].numel()))
    measured, clipped = (x.to(model.device) for x in fuse.shrink(capture, size))
    network, white, seed = model.highlights, float(capture.ceiling.min()), options.seed_for(model.task)
    steps = options.steps or network.steps
    result = network.reconstruct(measured / white, clipped, steps, seed, options.guidance, options.solver)
    if model.task == "ldr" and isinstance(network, highlights.Flow):
        result = highlights.cautious(result, measured)
    return result.cpu()


@torch.no_grad()
def reconstruct(model: Model, capture: Capture, prompt: str, options: Options) -> Tensor:
    """Section 5, and then back to full size."""
    if model.name == "none":
        return capture.plain()
    if model.backbone and not options.fuse:
        return authors_scale(draw(model, model.backbone, prompt, capture, options), model.task)

    clean = capture
    if options.denoise and capture.noise:
        with devices.autocast(model.device, model.dtype):
            clean = replace(capture, linear=denoise.denoise(model.noise_network, capture))
    if not options.fuse:
        return authors_scale(rgb.transform(capture.matrix, guess(model, clean, prompt, options)), model.task)
    if not capture.clipped.any():
        return rgb.transform(clean.matrix, clean.linear)
    return fuse.fuse(clean, guess(model, capture if model.backbone else clean, prompt, options))


def check_task(model: Model, task: str) -> None:
    if model.task != task:
        raise ValueError(f"this model was loaded for {model.task}: use x2hdr.load({task!r})")


@torch.no_grad()
def text_to_hdr(model: Model, prompt: str, **options: Any) -> Tensor:
    """Section 4."""
    check_task(model, "text")
    assert model.backbone, "load() gives every text model a backbone"
    return authors_scale(draw(model, model.backbone, prompt, None, Options(**options)), "text")


def raw_to_hdr(model: Model, path: str | Path, prompt: str = "", **options: Any) -> Tensor:
    check_task(model, "raw")
    return reconstruct(model, camera.read(Path(path)), prompt, Options(**options))


def ldr_to_hdr(model: Model, path: str | Path, prompt: str = "", **options: Any) -> Tensor:
    check_task(model, "ldr")
    return reconstruct(model, photo.read(Path(path)), prompt, Options(**options))


def save(path: str | Path, linear: Tensor, header: Mapping[str, str] | None = None) -> None:
    """.exr, .hdr, .jpg (Ultra HDR) or .png (the EV strip)."""
    hdr_io.write(Path(path), linear, header)
