"""What train.py does and says before a run and after it."""

import argparse
from pathlib import Path

import torch

from x2hdr_assets import ASSETS
from x2hdr_lib.cli import console, train_options
from x2hdr_lib.models import devices, loader, prompts
from x2hdr_lib.pictures import files
from x2hdr_lib.training import captioning, export, train_settings
from x2hdr_lib.training.run_folder import Run, say
from x2hdr_lib.training.train_settings import Settings

MEMORY_ADVICE = "raise --accumulate, lower --size or --rank, or for FLUX add --bits 8"


def settle(args: argparse.Namespace) -> Settings:
    """The arguments given, over the defaults or the stopped run's own."""
    others = ("resume", "export_crops", "caption", "captioner")
    given = {name: value for name, value in vars(args).items() if value is not None and name not in others}
    if args.captioner and not args.caption:
        raise ValueError("--captioner needs --caption")
    if wanted := args.preview_prompts:
        from_file = len(wanted) == 1 and wanted[0].lower().endswith(".txt")
        given["preview_prompts"] = tuple([text for text, _ in prompts.read(Path(wanted[0]))] if from_file else wanted)
    settings = train_settings.choose(given, args.resume)
    if not (args.resume or args.export_crops or args.caption):
        loader.refuse_slow_download(settings.model, settings.weights, args.device)
    devices.set_tf32(getattr(torch, settings.dtype))
    return settings


def write_crops(settings: Settings, args: argparse.Namespace) -> int:
    folder = args.export_crops or Path(f"{Path(settings.out)}-crops")
    with files.lock(folder / ".lock"):
        print(f"{export.export(settings, folder)} crops are in {folder}")
        if args.caption:
            captioner = args.captioner or train_options.CAPTIONER
            count = captioning.caption(folder, captioner, settings.device, getattr(torch, settings.dtype))
            print(f"wrote model-labelled captions for {count} of them, each in NAME.txt")
        else:
            print("caption each NAME.png in a NAME.txt, or run again with --caption")
    arguments = ["--model", settings.model, "--task", settings.task, "--data", folder, "--size", *settings.sizes]
    arguments += ["--weights", settings.weights] if settings.weights else []
    print(f"try next: {console.command('train', *arguments)}")
    return 0


def conclude(run: Run) -> int:
    if not run.finished:
        say(f"saved at step {run.step}. To go on: {console.command('train', '--resume', '--out', run.folder)}")
        return console.INTERRUPTED
    picture = run.folder / "before_after.png"
    say(f"before and after: {picture if picture.exists() else run.preview_path(run.step)}")
    say(f"losses: {run.folder / 'loss.png'}\ntry next: {next_command(run.settings)}")
    return 0


def next_command(run: Settings) -> str:
    """A command that uses the run's result."""
    text = ["--prompt", "a street at night with lamps"]
    raw, ldr = ["--raw", ASSETS / "example.dng"], ["--ldr", ASSETS / "example.jpg"]
    source = {"raw": raw, "noise": raw, "mosaic": raw, "ldr": ldr}.get(run.task, text)
    if run.model == "pixel":
        return console.command("sample", *source, "--weights", run.out)
    if run.task == "pretrain-vae":
        return console.command("train", "--task", "pretrain", "--weights", run.out, "--data", run.data)
    if run.task == "pretrain":
        return console.command("sample", *source, "--model", "nano", "--weights", run.out, "--lora", "none")
    if run.task == "vae":
        more = ["--weights", run.weights] if run.weights else []
        more += ["--lora", "YOUR_LORA"] if run.model == "sd15" or run.encoding != "pu21" else []
        return console.command(
            "sample", *source, "--model", run.model, "--vae", Path(run.out, "vae.safetensors"), *more
        )
    return console.command("sample", *source, "--lora", Path(run.out, "lora.safetensors"))
