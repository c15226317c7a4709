"""What train.py does and says before a run and after it."""

import argparse
from pathlib import Path

import torch

from x2hdr_assets import ASSETS
from x2hdr_lib.cli import console
from x2hdr_lib.models import devices, loader
from x2hdr_lib.training import crops, train_settings
from x2hdr_lib.training.run_folder import Run, say
from x2hdr_lib.training.train_settings import Settings


def settle(args: argparse.Namespace) -> Settings:
    """The arguments given, over the defaults or the stopped run's own."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    del given["resume"]
    exporting = given.pop("export_crops", None)
    settings = train_settings.choose(given, args.resume)
    if not args.resume and not exporting:
        loader.refuse_slow_download(settings.model, settings.weights, args.device)
    devices.set_tf32(getattr(torch, settings.dtype))
    return settings


def export(settings: Settings, args: argparse.Namespace) -> int:
    folder = args.export_crops
    train_settings.refuse_used(folder, "choose another folder")
    print(f"wrote {crops.export(settings, folder)} crops to {folder}: caption each NAME.png in a NAME.txt")
    return 0


def conclude(run: Run) -> int:
    if not run.finished:
        say(f"saved at step {run.step}. To go on: {console.command('train', '--resume', '--out', run.folder)}")
        return console.INTERRUPTED
    say(f"before: {run.preview_path(0)}\nafter:  {run.preview_path(run.step)}")
    say(f"losses: {run.folder / 'log.csv'}\ntry next: {next_command(run.settings)}")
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
