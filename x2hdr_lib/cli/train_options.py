"""The options of train.py. Their defaults are in train_settings.py."""

import argparse
from pathlib import Path

from x2hdr_lib.cli import console
from x2hdr_lib.models import registry


def parser(description: str | None) -> argparse.ArgumentParser:
    count, amount = console.positive(int), console.positive(float)
    p = console.parser(description)
    add = p.add_argument
    add("--task", choices=[*registry.TRAINING_TASKS, "mosaic"], help="(default: text)")
    add("--model", choices=registry.TRAINABLE_MODELS, help="(default: nano)")
    add("--weights", metavar="FOLDER_OR_HUB_ID", help="a checkpoint to start from; pretrain takes only its VAE")
    add("--out", metavar="FOLDER", help="(default: runs/MODEL-TASK)")
    add("--resume", action="store_true", help="go on with the run in --out, to --steps if that is given")

    add = p.add_argument_group("the data").add_argument
    add("--data", metavar="PATH", help="a folder of .exr, .hdr or RAW brackets, or a metadata file (default: starter)")
    add("--captions", metavar="FILE", help="a metadata file with captions for the pictures of --data")
    add("--size", type=count, metavar="PIXELS", help="the side of a training picture")
    add("--crops", type=amount, help="crops to cut from each megapixel of data")
    add("--encoding", choices=["pu21", "pq", "linear"], help="(default: pu21)")
    add("--export-crops", type=Path, metavar="FOLDER", help="train nothing: write the crops, and PNGs for a captioner")

    add = p.add_argument_group("the run (defaults depend on the model and the task)").add_argument
    add("--steps", type=count, help="updates of the weights")
    add("--batch", type=count, help="pictures in one step, over all processes")
    add("--lr", type=amount, help="learning rate")
    add("--rank", type=count, help="the LoRA's rank")
    add("--seed", type=int, help="(default: 42)")
    add("--save-every", type=count, metavar="STEPS", help="how often to validate, save and draw a preview")

    add = p.add_argument_group("the machine").add_argument
    add("--device", help="cuda, mps or cpu (default: the best there is)")
    add("--dtype", choices=["float32", "bfloat16"], help="for matrix products; trained weights are always float32")
    add("--accumulate", type=count, help="split each process's share of a step into this many passes")
    add("--recompute", action=argparse.BooleanOptionalAction, help="gradient checkpointing (default: flux, sd15 LoRAs)")

    add = p.add_argument_group("for --model pixel").add_argument
    add("--refine", action="store_true", default=None, help="for raw and ldr: a second stage that minds small errors")
    add("--objective", choices=["flow", "ddpm"], help="for ldr: ddpm is the second paper's model (default: flow)")
    add("--losses", metavar="LIST", help="for ddpm: all (default), none, or multiscale,reconstruction,lpips,exposure")
    add("--loss-weights", metavar="NAME=VALUE,...", help="for ddpm: other weights for those losses")
    add("--photos", metavar="FOLDER", help="ordinary photographs to learn from beside the HDR scenes")
    return p
