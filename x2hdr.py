"""The paper's Fig. 3, which is the function `draw`.

    prompt -> text encoder -------------------.
    RAW -> demosaic -> PU21 -> VAE encoder ---+-> denoiser + LoRA -> VAE decoder -> inverse PU21 -> HDR
    noise ------------------------------------'

The networks have only ever seen ordinary (LDR) photos. In PU21 an HDR picture looks like one, so the VAE stays as it
is, and a LoRA is enough to teach the denoiser the difference. `reconstruct` then takes a step that the paper does not:
it carries the model's small picture back onto the camera's full-size one. A `Capture` is a RAW or a photo as linear
values, with a mask of what clipped.

    python -c "import x2hdr; x2hdr.save('out/forest.png', x2hdr.text_to_hdr(x2hdr.load('text', 'nano'), 'a forest'))"
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import camera
import denoise
import devices
import fuse
import hdr_io
import highlights
import photo
import pu21
import rgb
from camera import Capture
from loader import LatentModel, Model, load
from picture_options import Options

__all__ = ["ldr_to_hdr", "load", "raw_to_hdr", "save", "text_to_hdr"]


@torch.no_grad()
def draw(model: LatentModel, prompt: str, capture: Capture | None, options: Options) -> Tensor:
    """Fig. 3: a prompt, and perhaps a capture, to (3, H, W) cd/m2 at the working size."""
    backbone, generator = model.backbone, options.generator(model.task)
    height, width = options.size(capture.size if capture else (1, 1), backbone.size**2)
    rows, columns = (math.ceil(side / backbone.cell) * backbone.cell for side in (height, width))  # in whole tokens

    # Encode the prompt, c_p in the paper, and draw the noise z.
    text = model.text(prompt)
    noise = torch.randn(1, *backbone.vae.latent_shape(rows, columns), generator=generator).to(model.device)

    # Condition: the capture becomes a latent too, c_RAW.
    condition = None
    if capture:
        picture = condition_picture(capture, model.task, (rows, columns), model.encoding)
        mean, std = backbone.vae.encode(picture[None].to(model.device))
        condition = mean + std * torch.randn(mean.shape, generator=generator).to(model.device)

    # Denoise: the only step that the LoRA changes.
    latent = backbone.sample(noise, text, condition, options)

    # Decode, and leave PU21.
    nits = from_model(backbone.vae.decode(latent)[0].cpu(), model.encoding)
    if nits.isnan().any():
        raise ValueError(f"the model gave NaN in {model.dtype}: check its weights, or try --dtype bfloat16 or float32")
    return rgb.resize(nits, (height, width)) if capture else nits[:, :height, :width]


def to_model(linear: Tensor, encoding: str = "pu21") -> Tensor:
    """Sec. 3.1: the peak at 4000 cd/m2, then PU21, then the VAE's range of [-1, 1]."""
    return 2 * pu21.ENCODINGS[encoding].encode(pu21.scale_to_peak(linear)) - 1


def from_model(picture: Tensor, encoding: str = "pu21") -> Tensor:
    """From the VAE's [-1, 1] to cd/m2. The picture's first exposure is not recovered."""
    return pu21.ENCODINGS[encoding].decode((picture + 1) / 2)


def condition_picture(capture: Capture, task: str, size: tuple[int, int], encoding: str = "pu21") -> Tensor:
    """Sec. 5: a capture at the working size, in [-1, 1], prepared as the authors' LoRAs saw theirs in training."""
    if task == "ldr":  # a photo goes in as the 8-bit sRGB that it is, with no PU21
        srgb = rgb.resize(rgb.to_srgb(capture.rec709()), size, mode="bicubic")
        return (255 * srgb).round().clamp(0, 255) / 127.5 - 1
    small = replace(capture, linear=rgb.resize(capture.linear, size, antialias=False))  # unsmoothed: noise survives
    if capture.daylight is None:  # an EXR, which has no white balance to undo
        return to_model(small.rec709(), encoding)
    return to_model(small.plain(capture.daylight).clamp(0, 1), encoding)  # at a fixed white balance, and cut at white


def authors_scale(linear: Tensor, task: str) -> Tensor:
    """A drawn picture has no exposure of its own. These are the ones that the authors' scripts give it."""
    if task == "raw":
        return pu21.scale_to_peak(linear, 32)
    nits = pu21.scale_to_peak(linear)
    return nits * 16 / max(16, rgb.quantile(rgb.luminance(nits), 0.995))  # dimmed until 99.5% of it is under 16


# That was the paper. What follows serves a photographer, and is easier to read after camera.py.


@torch.no_grad()
def reconstruct(model: Model, capture: Capture, prompt: str, options: Options) -> Tensor:
    """Keep what the camera measured, without its noise, and take what it clipped from the model."""
    if prompt.strip() and not isinstance(model, LatentModel):
        raise ValueError(f"model {model.name} reads no prompt: leave it out, or use model flux")
    if model.name == "none":
        return capture.plain()
    if isinstance(model, LatentModel) and not options.fuse:  # the paper stops here
        return authors_scale(draw(model, prompt, capture, options), model.task)

    clean = capture
    if options.denoise and capture.noise:  # the sensor's noise, which has nothing to do with diffusion's
        with devices.autocast(model.device, model.dtype):
            clean = replace(capture, linear=denoise.denoise(model.noise_network, capture))
    if options.fuse and not capture.clipped.any():
        return clean.rec709()

    if isinstance(model, LatentModel):  # its LoRA learned from noisy captures, so it gets the noisy one
        guess = capture.from_daylight(draw(model, prompt, capture, options))
        return fuse.fuse(clean, guess, clean.shrunk(guess.shape[1:]))
    small = clean.shrunk(options.size(capture.size, min(highlights.PIXELS, math.prod(capture.size))))
    guess = model.highlight_network.reconstruct(small, model.task, options)
    if not options.fuse:
        return authors_scale(rgb.transform(capture.matrix, guess), model.task)
    return fuse.fuse(clean, guess, small)


# The Python API. Each result is float32, (3, H, W) and linear Rec.709, and `options` are the fields of Options.


def text_to_hdr(model: Model, prompt: str, **options: Any) -> Tensor:
    """Sec. 4: text to HDR."""
    if not isinstance(model, LatentModel) or model.task != "text":
        raise wrong_task(model, "text")
    return authors_scale(draw(model, prompt, None, Options(**options)), "text")


def raw_to_hdr(model: Model, path: str | Path, prompt: str = "", **options: Any) -> Tensor:
    """Sec. 5: one RAW file to HDR."""
    if model.task != "raw":
        raise wrong_task(model, "raw")
    return reconstruct(model, camera.read(Path(path)), prompt, Options(**options))


def ldr_to_hdr(model: Model, path: str | Path, prompt: str = "", **options: Any) -> Tensor:
    """The same for an ordinary photo."""
    if model.task != "ldr":
        raise wrong_task(model, "ldr")
    return reconstruct(model, photo.read(Path(path)), prompt, Options(**options))


def wrong_task(model: Model, task: str) -> ValueError:
    return ValueError(f"this model was loaded for {model.task}: use x2hdr.load({task!r})")


def save(path: str | Path, linear: Tensor, header: Mapping[str, str] | None = None) -> None:
    """.exr, .hdr, .jpg (Ultra HDR) or .png (the EV strip)."""
    hdr_io.write(Path(path), linear, header)
