"""The paper's training: a LoRA for text (Sec. 4) or for a capture (Sec. 5), and the VAE's fine-tuning (Sec. D.4).

It is ordinary fine-tuning. The only thing that makes it HDR is that the pictures went through PU21 on their way in.
One example's way: crops.py cuts it and applies PU21, latent_cache.py puts it through the VAE, `LatentRecipe.example`
adds noise and a caption, and the backbone's `loss` hands it to `diffusion.flow_loss`.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import lora
import pu21
import vae
from x2hdr_lib.models import checkpoint, devices, layouts, prompts
from x2hdr_lib.models.backbones import BACKBONES, Backbone, Flux, Text
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import hdr_io, rgb
from x2hdr_lib.training import hdr_data
from x2hdr_lib.training.hdr_data import Scene
from x2hdr_lib.training.latent_cache import Cache
from x2hdr_lib.training.recipe import Batch, Recipe
from x2hdr_lib.training.simulate import gaussian
from x2hdr_lib.training.train_settings import Settings

PROMPT_DROPOUT = 0.5  # of RAW and LDR examples, so that the result works with no prompt too


def open_backbone(settings: Settings) -> Backbone:
    return BACKBONES[settings.model](settings.weights, torch.device(settings.device), getattr(torch, settings.dtype))


class LatentRecipe(Recipe):
    """A denoiser's objective on cached latents. A subclass says what is trained, and how a scene gets its text."""

    def __init__(self, settings: Settings, backbone: Backbone) -> None:
        super().__init__(settings)
        self.check_size(backbone.cell)
        self.backbone, self.cache = backbone, Cache(backbone, settings)
        self.validation_size, self.previews = (128, 6) if settings.model == "nano" else (8, 1)

    def caption(self, scene: Scene, rng: np.random.Generator) -> Batch:
        raise NotImplementedError

    def text(self, batch: Batch) -> Text:
        return Text(batch["tokens"], batch["pooled"])

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        scene, (x0, *condition) = self.cache.pick(rng, held_out)
        u = torch.tensor(rng.uniform(1e-6, 1 - 1e-6))  # the backbone turns it into a time
        example = {"x0": x0, "noise": gaussian(rng, x0.shape), "u": u, **self.caption(scene, rng)}
        return example | {"condition": condition[0]} if condition else example

    def forward(self, batch: Batch) -> Tensor:
        text, condition = self.text(batch), batch.get("condition")
        return self.backbone.loss(batch["x0"], batch["noise"], batch["u"], text, condition).mean()

    def preview(self) -> Tensor:
        """The same few prompts and noises each time, one to a row, after their conditions if they have any."""
        backbone, rows = self.backbone, []
        for i in range(self.previews):
            example = self.example(np.random.default_rng(i), held_out=False)
            batch = {name: x[None].to(backbone.device) for name, x in example.items()}
            latent = backbone.sample(batch["noise"], self.text(batch), batch.get("condition"), Options(steps=20))
            given = [rgb.from_signed(backbone.vae.decode(batch["condition"])[0].cpu())] if "condition" in batch else []
            rows.append(torch.cat([*given, self.show(backbone.vae.decode(latent)[0].cpu())], dim=2))
        return torch.cat(rows, dim=1)

    def show(self, picture: Tensor) -> Tensor:
        nits = pu21.from_model(picture, self.settings.encoding)
        return hdr_io.ev_strip(pu21.authors_scale(nits, self.settings.task))


class LoRA(LatentRecipe):
    """Sec. 4 and 5: all of the backbone is frozen, and only each adapted layer's A and B learn."""

    def __init__(self, settings: Settings) -> None:
        backbone = open_backbone(settings)
        super().__init__(settings, backbone)
        self.conditional = settings.task != "text"
        self.cache.encode_prompts({prompts.EMPTY}.union(*map(self.prompts_of, self.cache.scenes())))

        backbone.workload = devices.Workload(settings.size**2, training=True)
        backbone.denoiser.recompute = settings.recompute
        network, layers = backbone.denoiser, backbone.lora_layers
        if self.conditional and isinstance(backbone, Flux):
            network, layers = backbone.condition_reader, backbone.condition_layers
        updates = lora.fresh(network, layers, settings.rank, self.conditional)
        lora.apply(network, updates)
        self.adapted = [network]  # in a list, so that torch does not count its frozen weights as this module's
        self.matrices = nn.ParameterList(network.get_parameter(f"{name}.{m}") for name in updates for m in "AB")
        self.matrices.to(backbone.device).requires_grad_()

    def prompts_of(self, scene: Scene) -> list[str]:
        if self.conditional:
            return [*scene.captions] or [prompts.EMPTY]
        return [prompts.with_trigger(caption) for caption in scene.captions or [""]]

    def caption(self, scene: Scene, rng: np.random.Generator) -> Batch:
        dropped = self.conditional and rng.random() < PROMPT_DROPOUT
        choices = [prompts.EMPTY] if dropped else self.prompts_of(scene)
        return self.cache.text(choices[rng.integers(len(choices))])._asdict()

    def save(self, folder: Path) -> None:
        """With a header, so that `sample.py --lora` needs no other argument."""
        run, part = self.settings, self.backbone.denoiser_part
        trigger = "" if self.conditional else prompts.TRIGGER
        header = {"model": run.model, "task": run.task, "encoding": run.encoding, "trigger": trigger}
        header |= {"weights": run.weights} if run.weights else {}
        prefix, layout = ("", layouts.EASYCONTROL) if self.conditional else (f"{part.folder}.", part.layout)
        lora.write(folder / "lora.safetensors", self.adapted[0], prefix, layout, header)


class TuneVAE(Recipe):
    """Sec. D.4: the mean absolute error of the round trip, on encoded HDR pictures."""

    validation_size = 32

    def __init__(self, settings: Settings, network: vae.VAE | None = None) -> None:
        super().__init__(settings)
        self.scenes = hdr_data.Pool(Path(settings.data), hdr_data.pixels_for_views(settings.size))
        self.vae = (network or open_backbone(settings).vae).to(settings.device).requires_grad_()
        self.check_size(self.vae.config.stride)

    def picture(self, view: Tensor, rng: np.random.Generator) -> Tensor:
        return pu21.to_model(view, self.settings.encoding)

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        size = self.settings.size
        view = hdr_data.random_view(self.scenes.pick(rng, held_out), size, rng)
        return {"picture": self.picture(view, rng), "noise": gaussian(rng, self.vae.latent_shape(size, size))}

    def penalty(self, mean: Tensor, std: Tensor) -> Tensor | float:
        """None in fine-tuning; pretraining adds one."""
        return 0.0

    def forward(self, batch: Batch) -> Tensor:
        mean, std = self.vae.encode(batch["picture"])
        returned = self.vae.decode(mean + std * batch["noise"])
        return (returned - batch["picture"]).abs().mean() + self.penalty(mean, std)

    def save(self, folder: Path) -> None:
        header = {"model": self.settings.model, "task": "vae", "encoding": self.settings.encoding}
        checkpoint.write(folder / "vae.safetensors", checkpoint.export(self.vae, layouts.VAE, torch.float32), header)

    def preview(self) -> Tensor:
        """Three of the VAE's inputs, each above its output."""
        pictures = torch.stack([self.example(np.random.default_rng(i), held_out=True)["picture"] for i in range(3)])
        mean, _ = self.vae.encode(pictures.to(self.settings.device))
        pairs = torch.cat([pictures, self.vae.decode(mean).cpu()], dim=2)
        return rgb.from_signed(torch.cat(pairs.unbind(), dim=2))


RECIPES: dict[str, type[Recipe]] = {"text": LoRA, "raw": LoRA, "ldr": LoRA, "vae": TuneVAE}
