"""The options of sample.py. Nothing here imports torch, so --help answers at once."""

import argparse
from pathlib import Path
from typing import Any

from x2hdr_lib.cli import console
from x2hdr_lib.models.registry import MODELS


def parser(description: str | None) -> argparse.ArgumentParser:
    p = console.parser(description)
    many_files: dict[str, Any] = {"nargs": "+", "action": "extend", "type": Path, "metavar": "FILE"}
    add = p.add_mutually_exclusive_group().add_argument
    add("--raw", **many_files, help="camera RAW files, linear .exr or .hdr, or folders")
    add("--ldr", **many_files, help="ordinary photos, or folders")
    add = p.add_mutually_exclusive_group().add_argument
    add("--prompt", metavar="TEXT", help="what to draw; with --raw or --ldr, a guide for flux or nano")
    add("--prompts", type=Path, metavar="FILE", help="one prompt a line; each may end in options, such as --seed 7")

    add = p.add_argument_group("the files").add_argument
    add("--bracket", action="store_true", help="merge the RAW frames of one scene: those named, or each folder's")
    add("--out", default="out", help="a folder, or one file in the format of its suffix (default: out)")
    add("--formats", metavar="LIST", help="for a folder: any of exr,hdr,tif,dng,jpg,avif,png (default: exr,jpg,png)")
    add("--exposure", type=float, default=0.0, metavar="STOPS", help="brighten or darken the JPEG, AVIF and previews")
    add("--keep-location", action="store_true", help="also copy the input's GPS position and serial numbers")

    add = p.add_argument_group("the model").add_argument
    add("--model", choices=list(MODELS), help="(default: the LoRA's; else pixel, the one-step model, or flux for text)")
    add("--weights", metavar="FOLDER_OR_HUB_ID", help="another checkpoint, a flux1-dev.safetensors, or a pixel run")
    add("--lora", metavar="FILE", help="another LoRA, or none")
    add("--lora-scale", type=float, default=1.0, metavar="SCALE", help="scales the LoRA's update (default: 1)")
    add("--vae", metavar="FILE", help="a VAE from train.py --task vae")
    add("--device", help="cuda, mps or cpu (default: the best there is)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="of large networks (default: bfloat16 if fast)")
    add("--bits", type=int, choices=[8, 16], default=16, help="8 halves the weights' memory, at a small error")

    add = p.add_argument_group("the picture").add_argument
    add("--strength", type=float, default=1, help="0 to 2: scales the light that is added, in stops (default: 1)")
    add("--denoise", type=float, default=1, help="0 to 1: how much of a RAW's noise to remove (default: 1)")
    add("--no-denoise", dest="denoise", action="store_const", const=0, help="the same as --denoise 0")
    add("--no-fuse", dest="fuse", action="store_false", help="give the model's own small picture, as the paper does")
    add("--width", type=int, help="of the model's own picture; a fused result always has the input's size")
    add("--height", type=int, help="likewise")
    add("--steps", type=int, help="(default: 30; for pixel, 1 on a RAW file, and its photo model has no steps)")
    add("--guidance", type=float, help="how strongly to follow the prompt (default: flux 3.5, sd15 7.5, nano 2)")
    add("--seed", type=int, help="(default: 2026 for text, else 42)")
    add("--solver", choices=["euler", "multistep"], default="euler", help="multistep needs fewer steps; not for sd15")
    return p


def parse(p: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    args = p.parse_args(argv)
    if not (args.raw or args.ldr or args.prompts or args.prompt is not None):
        p.error("give --raw, --ldr, --prompt or --prompts")
    if args.bracket and not args.raw:
        p.error("--bracket merges RAW frames: give them with --raw")
    if not abs(args.exposure) <= 20:
        p.error("--exposure must be from -20 to 20 stops")
    return args


def model_choices(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `x2hdr.load`."""
    names = ("model", "weights", "lora", "lora_scale", "vae", "device", "dtype", "bits")
    return {name: getattr(args, name) for name in names}
