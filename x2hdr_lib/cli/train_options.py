"""The options of train.py. Their defaults are in train_settings.py."""

import argparse
from pathlib import Path

from x2hdr_lib.cli import console
from x2hdr_lib.models import registry

CAPTIONER = "HuggingFaceTB/SmolVLM-Instruct"


def parser(description: str | None) -> argparse.ArgumentParser:
    count, amount = console.positive(int), console.positive(float)
    p = console.parser(description)
    add = p.add_argument
    add("--task", choices=registry.TRAINING_TASKS, help="(default: text)")
    add("--model", choices=registry.TRAINABLE_MODELS, help="(default: nano)")
    add("--weights", metavar="FOLDER_OR_HUB_ID", help="a checkpoint to start from; pretrain takes only its VAE")
    add("--vae", metavar="FILE", help="a tuned VAE, from --task vae, in place of the checkpoint's")
    add("--out", metavar="FOLDER", help="(default: runs/MODEL-TASK)")
    add("--resume", action="store_true", help="go on with the run in --out, to --steps if that is given")

    add = p.add_argument_group("the data").add_argument
    add("--data", metavar="PATH", help="a folder of .exr, .hdr or RAW brackets, or a metadata file (default: starter)")
    add("--captions", metavar="FILE", help="a metadata file with captions for the pictures of --data")
    add("--size", type=count, nargs="+", metavar="PIXELS", help="the side of a training picture; a LoRA takes several")
    add("--crops", type=amount, help="crops to cut from each megapixel of data")
    add("--encoding", choices=["pu21", "pq", "linear"], help="(default: pu21)")
    add("--cache", metavar="FOLDER", help="for latents and encoded captions; runs can share one (default: OUT/cache)")

    add = p.add_argument_group("captioning, which trains nothing").add_argument
    add("--export-crops", type=Path, metavar="FOLDER", help="write the crops as a data set, with PNGs for a captioner")
    add(
        "--caption",
        action="store_true",
        help="export the crops (by default to OUT-crops), and have a model caption them",
    )
    add("--captioner", metavar="HUB_ID", help=f"a vision-language model for --caption (default: {CAPTIONER})")

    add = p.add_argument_group("the LoRA").add_argument
    add("--rank", type=count, help="the inner size of B A")
    add("--alpha", type=amount, help="the update is B A times alpha / rank (default: the rank)")
    add("--layers", choices=["attention", "all"], help="(default: all for text, attention for raw and ldr)")
    add("--lora", metavar="FILE", help="a LoRA to start from, with its own rank, alpha and layers")

    add = p.add_argument_group("the run (defaults depend on the model and the task)").add_argument
    add("--steps", type=count, help="updates of the weights")
    add("--batch", type=count, help="pictures in one step, over all processes")
    add("--lr", type=amount, help="learning rate")
    add("--seed", type=int, help="(default: 42)")
    add("--save-every", type=count, metavar="STEPS", help="how often to validate, save and draw a preview")
    add("--preview-prompts", nargs="+", metavar="TEXT", help="or a .txt file of them (default: training captions)")

    add = p.add_argument_group("the machine").add_argument
    add("--device", help="cuda, mps or cpu (default: the best there is)")
    add("--dtype", choices=["float32", "bfloat16"], help="for matrix products; trained weights are always float32")
    add("--bits", type=int, choices=[8, 16], help="8 halves the memory of FLUX's frozen weights (default: 16)")
    add("--accumulate", type=count, help="split each process's share of a step into this many passes")
    add("--recompute", action=argparse.BooleanOptionalAction, help="gradient checkpointing (default: flux, sd15 LoRAs)")

    add = p.add_argument_group("for --model pixel").add_argument
    add("--refine", action="store_true", default=None, help="for raw and ldr: a second stage that minds small errors")
    add("--objective", choices=["curves", "flow", "ddpm"], help="for ldr: ddpm is the second paper's (default: curves)")
    add("--losses", metavar="LIST", help="for ddpm: all (default), none, or multiscale,reconstruction,lpips,exposure")
    add("--loss-weights", metavar="NAME=VALUE,...", help="for ddpm: other weights for those losses")
    add("--photos", metavar="FOLDER", help="ordinary photographs to learn from beside the HDR scenes")
    return p
