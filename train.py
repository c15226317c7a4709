"""Train any of the models. With no other argument, teach nano HDR from the starter scenes in a few minutes.

python train.py --task text
python train.py --task raw --model flux --data my_hdrs/ --out runs/raw
torchrun --nproc-per-node 4 train.py --task text --model flux --data my_hdrs/
"""

import argparse
import json
import os
import shlex
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cli
from x2hdr_assets import ASSETS

if TYPE_CHECKING:
    from trainer import Recipe, Settings

NANO = {"size": 64, "steps": 1000, "batch": 16, "lr": 2e-3, "crops": 1000}
LARGE = {"size": 512, "lr": 1e-4, "crops": 1.5, "recompute": True}
FLUX_CONDITIONAL = LARGE | {"steps": 22000, "batch": 8, "rank": 128, "weight_decay": 1e-4}
TUNE_VAE = {"size": 768, "steps": 3800, "batch": 32, "lr": 1e-5}
DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {  # flux and sd15 follow sections D.3, D.4 and D.5
    ("flux", "text"): LARGE | {"steps": 3000, "batch": 128, "rank": 32},
    ("flux", "raw"): FLUX_CONDITIONAL,
    ("flux", "ldr"): FLUX_CONDITIONAL,
    ("flux", "vae"): TUNE_VAE,
    ("sd15", "text"): LARGE | {"steps": 1000, "batch": 32, "rank": 8, "lr": 1e-5},
    ("sd15", "vae"): TUNE_VAE,
    ("nano", "text"): NANO | {"rank": 8},
    ("nano", "raw"): NANO | {"rank": 16},
    ("nano", "ldr"): NANO | {"rank": 16},
    ("nano", "vae"): {"size": 64, "steps": 500, "batch": 8, "lr": 2e-4},
    ("nano", "pretrain-vae"): {"size": 64, "steps": 4000, "batch": 8, "lr": 2e-3},
    ("nano", "pretrain"): {"size": 64, "steps": 6000, "batch": 64, "lr": 2e-3, "crops": 700, "weight_decay": 0.05},
    ("pixel", "raw"): {"size": 128, "steps": 8000, "batch": 16, "lr": 2e-3, "weight_decay": 0.1},
    ("pixel", "ldr"): {"size": 128, "steps": 2500, "batch": 16, "lr": 1e-3, "weight_decay": 0.1},
    ("pixel", "noise"): {"size": 128, "steps": 6000, "batch": 8, "lr": 1.5e-3},
}
FREE_ON_RESUME = {"steps", "out", "device", "accumulate", "save_every", "recompute"}


def parser() -> argparse.ArgumentParser:
    p = cli.parser(__doc__)
    add, count = p.add_argument, cli.positive(int)
    add("--task", choices=list(dict.fromkeys(task for _, task in DEFAULTS)), help="what to train (default: text)")
    add("--model", choices=["nano", "flux", "sd15", "pixel"], help="(default: nano)")
    add("--weights", metavar="FOLDER_OR_HUB_ID", help="the checkpoint to start from (default: the model's own)")
    add(
        "--data",
        metavar="PATH",
        help="a folder of .exr, .hdr or RAW brackets, or a metadata file (default: the starter scenes)",
    )
    add("--captions", metavar="FILE", help="a metadata file with captions for the pictures of --data")
    add("--out", metavar="FOLDER", help="(default: runs/MODEL-TASK)")
    add("--resume", action="store_true", default=None, help="go on with the run in --out, to --steps if that is given")
    add("--size", type=count, metavar="PIXELS", help="the side of a training picture")
    add("--steps", type=count)
    add("--batch", type=count, help="pictures in one step, over all processes")
    add("--accumulate", type=count, help="split each process's share of a step into this many passes")
    add("--lr", type=cli.positive(float), help="learning rate")
    add("--rank", type=count, help="the LoRA's rank")
    add("--crops", type=cli.positive(float), help="crops to cut from each megapixel of data")
    add("--encoding", choices=["pu21", "pq", "linear"], help="(default: pu21)")
    add("--objective", choices=["flow", "ddpm"], help="for --model pixel --task ldr (default: flow)")
    add(
        "--losses",
        metavar="LIST",
        help="for ddpm, any of multiscale,reconstruction,lpips,exposure, or none (default: all)",
    )
    add("--refine", action="store_true", default=None, help="pixel highlights: a second stage that minds small errors")
    add("--seed", type=int, help="(default: 42)")
    add("--save-every", type=count, metavar="STEPS", help="how often to validate, save and draw a preview")
    add(
        "--recompute", action=argparse.BooleanOptionalAction, help="gradient checkpointing (default: for flux and sd15)"
    )
    add("--device", help="cuda, mps or cpu (default: the best there is)")
    add("--dtype", choices=["float32", "bfloat16"], help="for matrix products; trained weights are always float32")
    add("--export-crops", type=Path, metavar="FOLDER", help="train nothing: write the crops, and PNGs for a captioner")
    return p


def make_settings(given: dict[str, Any], resume: bool, world: int) -> "Settings":
    """The arguments given, over the stopped run's settings or else the defaults."""
    import torch

    import checkpoint
    import devices
    from trainer import STATE, Settings

    for name in ("data", "captions", "weights"):
        if name in given and Path(given[name]).exists():
            given[name] = str(Path(given[name]).resolve())
    model, task = given.get("model", "nano"), given.get("task", "text")
    out = given.setdefault("out", f"runs/{model}-{task}")

    if resume:
        if not Path(out, STATE).is_file():
            raise ValueError(f"{out} holds no run to resume: start one without --resume")
        base = json.loads(checkpoint.read(Path(out, STATE))[1]["settings"])
        for name in given.keys() - FREE_ON_RESUME:
            if given[name] != base[name]:
                raise ValueError(f"the run in {out} has --{name} {base[name]}, and cannot go on with {given[name]}")
    elif (model, task) not in DEFAULTS:
        raise ValueError(
            f"model {model} has no task {task}: choose from {', '.join(t for m, t in DEFAULTS if m == model)}"
        )
    else:
        base = {"model": model, "task": task, "data": str(ASSETS / "starter")}
        base |= DEFAULTS[model, task]

    chosen = base | given
    device, dtype = devices.choose(chosen.get("device"), chosen.get("dtype"))
    if world > 1:  # one GPU for each process, or else the CPU
        device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if device.type == "cuda" else "cpu")
    settings = Settings(**chosen | {"device": str(device), "dtype": str(dtype).removeprefix("torch.")})
    if "accumulate" not in chosen and settings.model in ("flux", "sd15"):  # one or two large pictures at a time
        share = max(1, settings.batch // world)
        settings = replace(settings, accumulate=share if share % 2 or settings.task == "vae" else share // 2)

    foreign = {"encoding", "rank", "crops"} if settings.model == "pixel" else {"objective", "losses", "refine"}
    if foreign & given.keys():
        raise ValueError(f"--{min(foreign & given.keys())} does not apply to model {settings.model}")
    if settings.batch % (world * settings.accumulate):
        raise ValueError(
            f"--batch {settings.batch} must be a multiple of {world} processes times --accumulate {settings.accumulate}"
        )
    if not 32 <= settings.size <= 4096 or settings.seed < 0:
        raise ValueError("--size must be from 32 to 4096, and --seed must not be negative")
    return settings


def make_recipe(settings: "Settings") -> "Recipe":
    import latent_recipes
    import nano_recipes
    import pixel_recipes

    if settings.model == "pixel":
        return pixel_recipes.make(settings)
    others = {
        "vae": latent_recipes.TuneVAE,
        "pretrain-vae": nano_recipes.PretrainVAE,
        "pretrain": nano_recipes.Pretrain,
    }
    return others.get(settings.task, latent_recipes.LoRA)(settings)


def next_command(s: "Settings") -> str:
    """What to try with the result."""
    program, out = cli.program("sample"), Path(s.out)
    source = {"ldr": ["--ldr", "photo.jpg"], "raw": ["--raw", str(ASSETS / "example.dng")]}
    text = ["--prompt", "a street at night with lamps"]
    if s.task == "pretrain-vae":
        return f"{cli.program('train')} {shlex.join(['--task', 'pretrain', '--weights', s.out, '--data', s.data])}"
    if s.model == "pixel":
        arguments = [*source.get(s.task, source["raw"]), "--weights", s.out]
    elif s.task == "pretrain":
        arguments = [*text, "--model", "nano", "--weights", s.out, "--lora", "none"]
    elif s.task == "vae":
        arguments = [*text, "--model", s.model, "--vae", str(out / "vae.safetensors")]
        arguments += ["--weights", s.weights] if s.weights else []
        arguments += ["--lora", "YOUR_LORA"] if s.model == "sd15" or s.encoding != "pu21" else []
    else:
        arguments = [*source.get(s.task, text), "--lora", str(out / "lora.safetensors")]
    return f"{program} {shlex.join(arguments)}"


def run(args: argparse.Namespace) -> int:
    import torch  # here, so that --help answers at once
    import torch.distributed as dist

    import crops
    import loader
    from trainer import Trainer

    given = {name: value for name, value in vars(args).items() if value is not None}
    resume, export, world = (
        given.pop("resume", False),
        given.pop("export_crops", None),
        int(os.environ.get("WORLD_SIZE", 1)),
    )
    settings = make_settings(given, resume, world)
    folder = export or Path(settings.out)
    if (
        not resume
        and folder.exists()
        and any(path.name != "cache" and path.suffix != ".partial" for path in folder.iterdir())
    ):
        raise ValueError(f"{folder} is not empty: choose another folder{'' if export else ', or add --resume'}")
    if export:
        print(f"wrote {crops.export(settings, export)} crops to {export}: caption each NAME.png in a NAME.txt")
        return 0
    loader.refuse_slow_download(settings.model, settings.weights, args.device)

    if world > 1:
        if settings.device.startswith("cuda"):
            torch.cuda.set_device(settings.device)
        dist.init_process_group("nccl" if settings.device.startswith("cuda") else "gloo", timeout=timedelta(hours=2))
    first = world == 1 or dist.get_rank() == 0
    if first:
        print(f"model {settings.model}, task {settings.task}, device {settings.device}, {settings.dtype}", flush=True)
    torch.manual_seed(settings.seed)
    trainer = Trainer(make_recipe(settings))
    if resume:
        trainer.restore()
    finished = trainer.run()
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()

    if first and finished:
        print(f"before: {trainer.preview_path(0)}\nafter:  {trainer.preview_path(trainer.step)}")
        print(f"losses: {folder / 'log.csv'}\ntry next: {next_command(settings)}")
    elif first:
        print(
            f"saved at step {trainer.step}. To go on: {cli.program('train')} --resume --out {shlex.quote(settings.out)}"
        )
    return 0 if finished else cli.INTERRUPTED


def main(argv: list[str] | None = None) -> int:
    return cli.guard(run, parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
