"""Train any of the models. With no other argument, teach nano HDR from the starter scenes in a few minutes.

The model and the task choose a recipe, which says what an example and its loss are. One loop, in trainer.py, runs them
all. The paper's own training is the recipe LoRA in latent_recipes.py, and the defaults are in train_settings.py.

    python train.py --task text
    python train.py --task raw --model flux --data my_hdrs/ --out runs/raw
    torchrun --nproc-per-node 4 train.py --task text --model flux --data my_hdrs/
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from x2hdr_assets import ASSETS
from x2hdr_lib.cli import console

if TYPE_CHECKING:
    from x2hdr_lib.training.train_settings import Settings

TASKS = ["text", "raw", "ldr", "vae", "pretrain-vae", "pretrain", "noise", "mosaic"]


def parser() -> argparse.ArgumentParser:
    p, count, amount = console.parser(__doc__), console.positive(int), console.positive(float)
    add = p.add_argument
    add("--task", choices=TASKS, help="(default: text)")
    add("--model", choices=["nano", "flux", "sd15", "pixel"], help="(default: nano)")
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


def run(args: argparse.Namespace) -> int:
    import torch  # here, since it takes a second to import and --help should not wait

    from x2hdr_lib.models import devices, loader
    from x2hdr_lib.training import crops, latent_recipes, nano_recipes, pixel_recipes, second_paper, train_settings
    from x2hdr_lib.training.trainer import Trainer

    # 1. Settle the run: the arguments given, over the defaults or the stopped run's own.
    given = {name: value for name, value in vars(args).items() if value is not None}
    resume, export = given.pop("resume"), given.pop("export_crops", None)
    chosen = train_settings.choose(given, resume)
    if export:
        train_settings.refuse_used(export, "choose another folder")
        print(f"wrote {crops.export(chosen, export)} crops to {export}: caption each NAME.png in a NAME.txt")
        return 0
    if not resume:
        loader.refuse_slow_download(chosen.model, chosen.weights, args.device)
    say = print if devices.rank() == 0 else lambda *_, **__: None  # torchrun's other processes keep quiet
    say(f"model {chosen.model}, task {chosen.task}, device {chosen.device}, {chosen.dtype}", flush=True)

    # 2. Choose the recipe.
    recipes = pixel_recipes.RECIPES if chosen.model == "pixel" else latent_recipes.RECIPES | nano_recipes.RECIPES
    recipe = second_paper.SecondPaper if chosen.objective == "ddpm" else recipes[chosen.task]

    # 3. Train.
    with devices.process_group(torch.device(chosen.device)):
        trainer = Trainer(recipe, chosen, resume)
        trainer.run()

    # 4. Say what to do next.
    if not trainer.finished:
        say(f"saved at step {trainer.step}. To go on: {console.command('train', '--resume', '--out', chosen.out)}")
        return console.INTERRUPTED
    say(f"before: {trainer.preview_path(0)}\nafter:  {trainer.preview_path(trainer.step)}")
    say(f"losses: {trainer.folder / 'log.csv'}\ntry next: {next_command(chosen)}")
    return 0


def next_command(run: "Settings") -> str:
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


def main(argv: list[str] | None = None) -> int:
    return console.guard(run, parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
