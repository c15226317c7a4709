"""Teach a pretrained diffusion model HDR, by training a LoRA (Sec. 4 and 5).

It is ordinary fine-tuning. The only thing that makes it HDR is that the pictures go through PU21 on their way in:

    picture -> PU21 -> VAE -> latent -> add noise, for a random time -> denoiser + LoRA -> loss -> backward -> step

`train` is the only loop. The other recipes (the VAE, nano's base, the pixel models) hand it a loss of their own.

    python train.py --task text        # nano, on the starter scenes, in a few minutes
    python train.py --task raw --model flux --data my_hdrs/ --out runs/raw
    torchrun --nproc-per-node 4 train.py --task text --model flux --data my_hdrs/
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import lora
import pu21
from x2hdr_lib.cli import console, train_command, train_options
from x2hdr_lib.models import devices, prompts
from x2hdr_lib.models.backbones import Text
from x2hdr_lib.models.condition import condition_picture
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.training import batches, latent_recipes, nano_recipes, pixel_recipes, run_folder, second_paper
from x2hdr_lib.training.muon import Muon
from x2hdr_lib.training.recipe import Batch, Recipe
from x2hdr_lib.training.simulate import gaussian
from x2hdr_lib.training.train_settings import Settings

PROMPT_DROPOUT = 0.5  # of RAW and LDR examples, so that the result works with no prompt too


class LoRA(latent_recipes.LatentRecipe):
    """The paper's recipe. All of the backbone is frozen, and only each adapted layer's A and B learn."""

    keeps_saves = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)  # opens the backbone (text encoders, VAE, denoiser), and a cache of the data's crops
        backbone = self.backbone
        self.conditional = settings.task != "text"  # the denoiser is also given a RAW or a photo
        start = backbone.start_from(Path(settings.lora), settings.task) if settings.lora else {}

        # The VAE and the text encoders never change, so each crop and each caption goes through them once.
        self.cache.encode_pictures(self.encode)
        captions = {"", *settings.preview_prompts}.union(*(scene.captions for scene in self.cache.scenes()))
        self.cache.encode_prompts({self.prompt(caption) for caption in captions})

        # The LoRA goes in, as a branch B A beside each chosen layer. B starts at zero, so nothing has changed yet.
        backbone.workload = latent_recipes.workload(settings, start)
        network, layers = backbone.lora_target(self.conditional, settings.layers)
        updates = start or lora.fresh(network, layers, settings.rank, self.conditional, settings.alpha)
        self.matrices = lora.trainable(network, updates).to(backbone.device)
        self.adapted = [network]  # in a list, so that torch does not count its frozen weights as this module's

    def encode(self, linear: Tensor, capture: Capture | None) -> tuple[Tensor, Tensor]:
        """A crop (3, H, W), and a camera's capture of it, to their latents' mean and spread: (1 or 2, C, h, w)."""
        task, encoding = self.settings.task, self.settings.encoding
        pictures = [pu21.to_model(linear, encoding)]  # the one line that makes it HDR
        if capture:
            pictures.append(condition_picture(capture, task, (linear.shape[1], linear.shape[2]), encoding))
        return self.backbone.vae.encode(torch.stack(pictures).to(self.backbone.device))

    def prompt(self, caption: str) -> str:
        """A text LoRA ties what it learns to a trigger word, "PU21"."""
        return (caption or prompts.EMPTY) if self.conditional else prompts.with_trigger(caption)

    def text(self, caption: str) -> Text:
        return self.cache.text(self.prompt(caption))

    def example(self, rng: np.random.Generator, held_out: bool, size: int | None = None) -> Batch:
        """Draw a crop's latent x0, a time, noise and a caption."""
        scene, mean, std = self.cache.pick(rng, held_out, size)
        x0, *condition = mean + std * gaussian(rng, mean.shape)
        u = torch.tensor([rng.uniform(1e-6, 1 - 1e-6)])
        (t,) = self.backbone.objective.training_times(u, x0[None], self.conditional)  # 0 is clean, 1 all noise
        noise = gaussian(rng, x0.shape)

        dropped = self.conditional and rng.random() < PROMPT_DROPOUT
        captions = scene.captions if scene.captions and not dropped else [""]
        text = self.text(captions[rng.integers(len(captions))])
        example = {"x0": x0, "t": t, "noise": noise, "tokens": text.tokens, "pooled": text.pooled}
        return example | {"condition": condition[0]} if condition else example

    def forward(self, batch: Batch) -> Tensor:
        """The loss: at z = (1 - t) x0 + t noise, the velocity should be noise - x0. See `diffusion.flow_loss`."""
        text = Text(batch["tokens"], batch["pooled"])
        velocity = self.backbone.velocity(text, batch.get("condition"), guidance=1)  # flux_model.Flux.forward(z, t)
        return self.backbone.objective.loss(velocity, batch["x0"], batch["noise"], batch["t"]).mean()

    def save(self, folder: Path) -> None:
        self.backbone.write_lora(folder / "lora.safetensors", self.adapted[0], latent_recipes.header(self.settings))


def train(settings: Settings, resume: bool = False) -> run_folder.Run:
    """The loop. A recipe says what an example and its loss are; the `Run` logs, validates, saves and resumes."""
    device, dtype = torch.device(settings.device), getattr(torch, settings.dtype)
    with run_folder.started(settings, resume) as data:
        recipe = recipe_for(settings)
        weights: list[Tensor] = [weight for weight in recipe.parameters() if weight.requires_grad]
        optimisers = optimisers_for(recipe, weights)
        run = run_folder.Run(recipe, optimisers, data, resume)

        for passes in run.steps():
            # A batch stacks the recipe's examples. A large one is split into passes, whose gradients add up.
            step_loss = torch.zeros((), device=device)
            for batch, share in passes:
                with devices.autocast(device, dtype):
                    loss = share * recipe(batch)  # for the paper, LoRA.forward above
                loss.backward()
                step_loss += loss.detach()
            batches.sum_gradients(weights)
            gradient_norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)

            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = learning_rate(recipe, run.step)
                optimiser.step()
                optimiser.zero_grad()
            run.record(step_loss, gradient_norm)
    return run


def recipe_for(settings: Settings) -> Recipe:
    if settings.objective == "ddpm":
        return second_paper.SecondPaper(settings)
    if settings.model == "pixel":
        return pixel_recipes.RECIPES[settings.task](settings)
    if settings.task in nano_recipes.RECIPES:
        return nano_recipes.RECIPES[settings.task](settings)
    return latent_recipes.TuneVAE(settings) if settings.task == "vae" else LoRA(settings)


def optimisers_for(recipe: Recipe, weights: list[Tensor]) -> list[torch.optim.Optimizer]:
    """AdamW, as the authors use. A network that is trained from scratch has Muon for its matrices."""
    settings = recipe.settings
    for_muon = [weight for weight in weights if recipe.from_scratch and Muon.suits(weight)]
    for_adamw = [weight for weight in weights if not (recipe.from_scratch and Muon.suits(weight))]
    adamw = torch.optim.AdamW(for_adamw, settings.lr, weight_decay=settings.weight_decay, fused=True)
    if not for_muon:
        return [adamw]
    return [adamw, Muon(for_muon, settings.lr, settings.weight_decay, getattr(torch, settings.dtype))]


def learning_rate(recipe: Recipe, step: int) -> float:
    """Constant in fine-tuning. From scratch, it rises over 100 steps, holds, and falls to zero over the last 40%."""
    lr, steps = recipe.settings.lr, recipe.settings.steps
    return lr * min((step + 1) / 100, 1, (steps - step) / (0.4 * steps)) if recipe.from_scratch else lr


def parser() -> argparse.ArgumentParser:
    return train_options.parser(__doc__)


def command(args: argparse.Namespace) -> int:
    settings = train_command.settle(args)
    if args.export_crops or args.caption:
        return train_command.write_crops(settings, args)
    return train_command.conclude(train(settings, args.resume))


def main(argv: list[str] | None = None) -> int:
    return console.guard(command, parser().parse_args(argv), train_command.MEMORY_ADVICE)


if __name__ == "__main__":
    sys.exit(main())
