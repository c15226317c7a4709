"""The paper's training: a LoRA for text (Eq. 3) or for a condition picture (Eq. 5), and the VAE's fine-tuning (D.4).

It is ordinary fine-tuning. The only thing that makes it HDR is that the pictures went through PU21 on their way in.

    python train.py --task raw --model flux --data my_hdrs/
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import backbones
import checkpoint
import crops
import hdr_data
import hdr_io
import layouts
import lora
import prompts
import vae
import x2hdr
from backbones import BACKBONES, Backbone, Text
from hdr_data import Scene
from trainer import Batch, Recipe, Settings, gaussian

PROMPT_DROPOUT = 0.5


def open_backbone(settings: Settings) -> Backbone:
    return BACKBONES[settings.model](settings.weights, torch.device(settings.device), getattr(torch, settings.dtype))


def check_size(size: int, cell: int) -> None:
    if size % cell:
        raise ValueError(f"--size must be a multiple of {cell} for this model")


class LatentRecipe(Recipe):
    """A denoiser's objective on cached latents. A subclass says what is trained, and how a scene gets its text."""

    def __init__(self, settings: Settings, backbone: Backbone) -> None:
        super().__init__(settings)
        check_size(settings.size, backbone.vae.config.stride * backbone.patch)
        self.backbone, self.cache = backbone, crops.Cache(backbone, settings)
        self.validation_size = 128 if settings.model == "nano" else 8

    def caption(self, scene: Scene, rng: np.random.Generator) -> Batch:
        raise NotImplementedError

    def text(self, batch: Batch) -> Text:
        return Text(batch["tokens"], batch["pooled"])

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        scene, latents = self.cache.pick(rng, held_out)
        u = torch.tensor(rng.uniform(1e-6, 1 - 1e-6))
        return {"latents": latents, "noise": gaussian(rng, latents.shape[1:]), "u": u, **self.caption(scene, rng)}

    def forward(self, batch: Batch) -> Tensor:
        x0, *condition = batch["latents"].unbind(1)
        return self.backbone.loss(x0, batch["noise"], batch["u"], self.text(batch), next(iter(condition), None)).mean()

    def show(self, picture: Tensor) -> Tensor:
        return hdr_io.ev_strip(
            x2hdr.authors_scale(
                x2hdr.from_model(picture, self.settings.encoding), "raw" if self.settings.task == "raw" else "text"
            )
        )

    def preview(self) -> Tensor:
        """The same few prompts and noises each time, one to a row, after their conditions if they have any."""
        backbone, rows = self.backbone, []
        for i in range(6 if self.settings.model == "nano" else 1):
            batch = {
                name: x[None].to(backbone.device) for name, x in self.example(np.random.default_rng(i), False).items()
            }
            condition = batch["latents"][:, 1] if batch["latents"].shape[1] > 1 else None
            latent = backbone.sample(
                batch["noise"], self.text(batch), condition, 20, backbone.guidance, "euler", lambda: None
            )
            given = [] if condition is None else [(backbone.vae.decode(condition)[0].cpu().clamp(-1, 1) + 1) / 2]
            rows.append(torch.cat([*given, self.show(backbone.vae.decode(latent)[0].cpu())], dim=2))
        return torch.cat(rows, dim=1)


class LoRA(LatentRecipe):
    def __init__(self, settings: Settings) -> None:
        backbone = open_backbone(settings)
        super().__init__(settings, backbone)
        self.conditional = settings.task != "text"
        self.cache.encode_prompts({" "} | {prompt for scene in self.cache.scenes() for prompt in self.prompts(scene)})

        backbone.pixels, backbone.training = settings.size**2, True
        backbone.denoiser.recompute = settings.recompute
        network, layers = backbone.denoiser, backbone.lora_layers
        if self.conditional and isinstance(backbone, backbones.Flux):
            network, layers = backbone.condition_reader, backbone.condition_layers
        updates = lora.fresh(network, layers, settings.rank, self.conditional)
        lora.apply(network, updates)
        self.adapted = [network]  # in a list, so that torch does not count its frozen weights as this module's
        self.matrices = nn.ParameterList(network.get_parameter(f"{name}.{m}") for name in updates for m in "AB")
        self.matrices.to(backbone.device).requires_grad_()

    def prompts(self, scene: Scene) -> list[str]:
        if self.conditional:
            return [*scene.captions] or [" "]
        return [prompts.with_trigger(caption) for caption in scene.captions or [""]]

    def caption(self, scene: Scene, rng: np.random.Generator) -> Batch:
        choices = [" "] if self.conditional and rng.random() < PROMPT_DROPOUT else self.prompts(scene)
        return self.cache.text(choices[rng.integers(len(choices))])._asdict()

    def save(self, folder: Path) -> None:
        s, part = self.settings, self.backbone.part
        header = {
            "model": s.model,
            "task": s.task,
            "encoding": s.encoding,
            "trigger": "" if self.conditional else prompts.TRIGGER,
        }
        header |= {"weights": s.weights} if s.weights else {}
        prefix, layout = ("", layouts.EASYCONTROL) if self.conditional else (f"{part.folder}.", part.layout)
        lora.write(folder / "lora.safetensors", self.adapted[0], prefix, layout, header)


class TuneVAE(Recipe):
    """Section D.4: the mean absolute error of the round trip, on encoded HDR pictures."""

    validation_size = 32

    def __init__(self, settings: Settings, network: vae.VAE | None = None) -> None:
        super().__init__(settings)
        self.scenes = hdr_data.Pool(Path(settings.data), 32 * settings.size**2)
        self.vae = (network or open_backbone(settings).vae).to(settings.device).requires_grad_()
        check_size(settings.size, self.vae.config.stride)

    def picture(self, view: Tensor, rng: np.random.Generator) -> Tensor:
        return x2hdr.to_model(view, self.settings.encoding)

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        size, config = self.settings.size, self.vae.config
        picture = self.picture(hdr_data.random_view(self.scenes.pick(rng, held_out), size, rng), rng)
        return {
            "picture": picture,
            "noise": gaussian(rng, (config.latent_channels, size // config.stride, size // config.stride)),
        }

    def penalty(self, mean: Tensor, std: Tensor) -> Tensor | float:
        return 0.0

    def forward(self, batch: Batch) -> Tensor:
        mean, std = self.vae.encode(batch["picture"])
        return (self.vae.decode(mean + std * batch["noise"]) - batch["picture"]).abs().mean() + self.penalty(mean, std)

    def save(self, folder: Path) -> None:
        header = {"model": self.settings.model, "task": "vae", "encoding": self.settings.encoding}
        checkpoint.write(folder / "vae.safetensors", checkpoint.export(self.vae, layouts.VAE, torch.float32), header)

    def preview(self) -> Tensor:
        """The VAE's input above its output."""
        pictures = torch.stack([self.example(np.random.default_rng(i), True)["picture"] for i in range(3)])
        returned = self.vae.decode(self.vae.encode(pictures.to(self.settings.device))[0]).cpu()
        return (torch.cat(torch.cat([pictures, returned], dim=2).unbind(), dim=2).clamp(-1, 1) + 1) / 2
