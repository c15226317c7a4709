"""The paper's Fig. 3, which is `LatentModel.generate`, and the Python API.

    prompt -> text encoder -------------------.
    RAW -> demosaic -> PU21 -> VAE encoder ---+-> denoiser + LoRA -> VAE decoder -> inverse PU21 -> HDR
    noise ------------------------------------'

The networks have only ever seen ordinary (LDR) photos. In PU21 an HDR picture looks like one, so the VAE stays as it
is, and a LoRA is enough to teach the denoiser the difference. A `Capture` is a RAW or a photo as linear values.

The models `flux`, `nano` and `sd15` are this method. The default for RAW files and photos, `pixel`, is not: it is a
small one-step network, in x2hdr_lib/restore. Either kind's picture is then fused with the camera's full-size one.

    python sample.py --prompt "a forest" --model nano
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pu21 import authors_scale, from_model, to_model
from x2hdr_lib.models import loader, prompts
from x2hdr_lib.models.backbones import Text
from x2hdr_lib.models.condition import condition_picture
from x2hdr_lib.models.memory import Workload
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.models.pretrained import offloading
from x2hdr_lib.pictures import camera, photo, rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.pictures.export import save
from x2hdr_lib.pictures.raw import Raw
from x2hdr_lib.pictures.result import Result
from x2hdr_lib.restore.model import Model, PixelModel, Restorer

__all__ = ["authors_scale", "from_model", "ldr_to_hdr", "load", "raw_to_hdr", "save", "text_to_hdr", "to_model"]


class LatentModel(Restorer):
    """The paper's system: a pretrained backbone (text encoders, a VAE and a denoiser) with a LoRA."""

    def __init__(self, choice: loader.Choice) -> None:
        super().__init__(choice)
        self.backbone = loader.open_backbone(choice)

    def run(self, source: Raw | Capture | None, prompt: str, options: Options) -> Result:
        """What sample.py and the API call. The paper's result is the generated picture, scaled as its authors do."""
        if source and options.fuse:
            return super().run(source, prompt, options)  # beyond the paper: `generate` supplies only what clipped
        capture = camera.developed(source) if source else None
        nits = self.generate(prompt, capture, options)
        return Result(authors_scale(nits, self.task), self.header(prompt, options), capture)

    @offloading
    @torch.no_grad()
    def generate(self, prompt: str, capture: Capture | None, options: Options) -> Tensor:
        """Fig. 3: a prompt, and perhaps a capture, to (3, H, W) cd/m2 at the working size."""
        backbone = self.backbone
        generator = options.generator(self.task)
        height, width = options.size(capture.size if capture else (1, 1), backbone.size**2)
        rows, columns = (math.ceil(side / backbone.cell) * backbone.cell for side in (height, width))  # whole tokens

        # Encode the prompt, c_p in the paper, and draw the noise z.
        text = self.text(prompt)
        noise = torch.randn(1, *backbone.vae.latent_shape(rows, columns), generator=generator).to(self.device)

        # Condition: the capture becomes a latent too, c_RAW.
        condition = None
        if capture:
            picture = condition_picture(capture, self.task, (rows, columns), self.choice.encoding)
            mean, std = backbone.vae.encode(picture[None].to(self.device))
            condition = mean + std * torch.randn(mean.shape, generator=generator).to(self.device)

        # Denoise: the only step that the LoRA changes. The objective is diffusion.FlowMatching, or DDPM for SD-1.5.
        # velocity(z, t) is flux_model.Flux.forward (or SD-1.5's U-Net), with the prompt and the condition filled in.
        steps = options.steps or 30
        backbone.workload = Workload(rows * columns, conditional=capture is not None)
        velocity = backbone.velocity(text, condition, options.guidance, backbone.objective.sampling_times(noise, steps))
        latent = backbone.objective.sample(velocity, noise, steps, options.solver)

        # Decode, and leave PU21.
        nits = from_model(backbone.vae.decode(latent)[0].cpu(), self.choice.encoding)
        if nits.isnan().any():
            raise ValueError("the model gave NaN: check its weights, or try --dtype bfloat16 or float32")
        return rgb.resize(nits, (height, width)) if capture else nits[:, :height, :width]

    def full_prompt(self, prompt: str) -> str:
        """Only the text LoRAs were trained with the trigger."""
        return prompts.with_trigger(prompt, self.choice.trigger) if self.task == "text" else prompt or prompts.EMPTY

    def text(self, prompt: str) -> Text:
        return self.backbone.text(self.full_prompt(prompt), map(self.full_prompt, self.upcoming))


# The Python API. Each result is float32, (3, H, W) and linear Rec.709, and `options` are the fields of Options.


def load(task: str, model: str | None = None, **choices: Any) -> Model:
    """`task` is text, raw or ldr, and `choices` are weights, lora, lora_scale, vae, device, dtype and bits."""
    choice = loader.choose(task, model, **choices)
    return {"pixel": PixelModel, "none": Model}.get(choice.name, LatentModel)(choice)


def text_to_hdr(model: Model, prompt: str, **options: Any) -> Tensor:
    """Sec. 4: text to HDR."""
    model.choice.require("text")
    return model.run(None, prompt, Options(**options)).linear


def raw_to_hdr(model: Model, path: str | Path, prompt: str = "", **options: Any) -> Tensor:
    """Sec. 5: one RAW file to HDR."""
    model.choice.require("raw")
    return model.run(camera.measure(Path(path)), prompt, Options(**options)).linear


def ldr_to_hdr(model: Model, path: str | Path, prompt: str = "", **options: Any) -> Tensor:
    """The same for an ordinary photo."""
    model.choice.require("ldr")
    return model.run(photo.read(Path(path)), prompt, Options(**options)).linear
