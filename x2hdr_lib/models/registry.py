"""The one table of models and tasks. It imports no torch, so that a command's --help can use it at no cost."""

from typing import NamedTuple

from x2hdr_assets import ASSETS


class Entry(NamedTuple):
    tasks: tuple[str, ...]  # what it can turn into HDR
    trains: tuple[str, ...] = ()  # its tasks in train.py
    weights: str = ""  # a backbone's default checkpoint
    loras: str = ""  # where its published LoRAs are


TASKS = ("text", "raw", "ldr")
MODELS = {
    "flux": Entry(TASKS, (*TASKS, "vae"), "black-forest-labs/FLUX.1-dev", "x2hdr/HDR"),
    "sd15": Entry(("text",), ("text", "vae"), "stable-diffusion-v1-5/stable-diffusion-v1-5"),
    "nano": Entry(TASKS, (*TASKS, "vae", "pretrain-vae", "pretrain"), str(ASSETS / "nano"), str(ASSETS / "nano")),
    "pixel": Entry(("raw", "ldr"), ("raw", "ldr", "noise", "mosaic")),
    "none": Entry(("raw", "ldr")),
}
LATENT_MODELS = [name for name, entry in MODELS.items() if entry.weights]  # the paper's: a backbone with a LoRA
TRAINABLE_MODELS = [name for name, entry in MODELS.items() if entry.trains]
TRAINING_TASKS = list(dict.fromkeys(task for entry in MODELS.values() for task in entry.trains))
