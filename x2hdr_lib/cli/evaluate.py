"""Score HDR pictures as the paper does, and re-run its experiments. Each experiment prints a table and draws a figure.

With no --scenes, an experiment runs on the starter scenes. The shipped models were trained on most of those, so give
pictures of your own for a fair score.

    python evaluate.py score x2hdr_assets/starter
    python evaluate.py vae --model nano --size 64
    python evaluate.py captures --captures overexposed
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from x2hdr_assets import ASSETS
from x2hdr_lib.cli import console
from x2hdr_lib.models.registry import LATENT_MODELS

METRICS = ("stops", "pu21_psnr", "gfxdisp_psnr", "capture_psnr", "q_psnr", "q_ssim", "q_lpips", "q_dists", "jod")
CAPTURES = ("overexposed", "noisy", "clean", "photo")
SHARED: dict[str, dict[str, Any]] = {  # options that several experiments have
    "--scenes": {"type": Path, "default": ASSETS / "starter", "help": "HDR pictures to test on (default: starter)"},
    "--data": {"type": Path, "default": ASSETS / "starter", "help": "HDR pictures to learn from (default: starter)"},
    "--width": {"type": console.positive(int), "help": "as for sample.py"},
    "--steps": {"type": console.positive(int), "help": "as for sample.py"},
}


def some_of(choices: tuple[str, ...], default: str = "%(default)s") -> dict[str, Any]:
    """An option whose value is a list with commas."""

    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
        return text.split(",")

    return {"type": parse, "metavar": "LIST", "help": f"any of {','.join(choices)} (default: {default})"}


def parser() -> argparse.ArgumentParser:
    p = console.parser(__doc__)
    commands = p.add_subparsers(dest="command", required=True)
    add = commands.add_parser("score", help="metrics of files or folders").add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE", help=".exr or .hdr files, or folders")
    add("--reference", type=Path, metavar="PATH", help="the true picture, or a folder of them with the same names")
    add("--metrics", **some_of(METRICS, "stops; with --reference, also pu21_psnr, q_psnr and q_ssim"))
    add("--json", action="store_true", help="print JSON in place of a table")

    def experiment(name: str, summary: str, metrics: str | None, *shared: str) -> Callable[..., argparse.Action]:
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        add("--figure", type=Path, default=f"out/{name}.png", help="a PNG (default: %(default)s)")
        if metrics:
            add("--metrics", default=metrics, **some_of(METRICS))
        for option in shared:
            add(option, **SHARED.get(option, {"help": "as for sample.py"}))
        return add

    model = ("--model", "--weights", "--lora", "--vae", "--device")
    ordinary = "pu21_psnr,q_psnr,q_ssim"

    summary = "Table 1, Fig. 2 and Sec. D.4: the VAE's round trip"
    add = experiment("vae", summary, ordinary, "--scenes", "--weights", "--vae", "--device")
    add("--model", choices=LATENT_MODELS, default="sd15", help="(default: sd15, whose VAE is 335 MB)")
    add("--size", type=console.positive(int), default=256, help="the side of each view (default: %(default)s)")

    summary = "Tables 3 and 5: a model beside the untouched input and LibRaw"
    add = experiment("captures", summary, "capture_psnr", "--scenes", *model, "--width", "--steps")
    add("--captures", default=",".join(CAPTURES), **some_of(CAPTURES))
    add("--pairs", type=Path, metavar="FILE", help="real pairs in a .jsonl file, in place of simulated captures")
    add("--no-fuse", dest="fuse", action="store_false", help="score the model's own picture, enlarged")

    experiment("gradients", "Sec. D.6: clipped, noisy radial gradients", "capture_psnr", *model)

    summary = "Table 4 and Fig. 4 on nano, training the LoRAs first"
    add = experiment("encodings", summary, ordinary, "--scenes", "--data")
    add("--runs", type=Path, default="runs/encodings", help="where the LoRAs are kept (default: %(default)s)")
    add("--steps", type=console.positive(int), default=400, help="for each LoRA (default: %(default)s)")

    summary = "Table 2 and Fig. 4: samples with and without a text LoRA, beside the data. The default model is nano"
    add = experiment("range", summary, None, "--data", *model, "--width", "--steps")
    add("--count", type=console.positive(int), default=64, help="views of the data (default: %(default)s)")
    add("--prompts", type=Path, metavar="FILE", help="as for sample.py, all at one size (default: the views' captions)")
    return p


def score(args: argparse.Namespace, failures: console.Failures) -> None:
    from x2hdr_lib.evaluation import hdr_metrics, report
    from x2hdr_lib.pictures import hdr_io

    def pictures_in(item: Path) -> dict[Path, Path]:
        """Each file's name: its place within the folder, without a suffix."""
        if not item.is_dir():
            return {item: Path(item.stem)}
        found = {path: path.relative_to(item).with_suffix("") for path in sorted(item.rglob("*"))}
        visible = {path: name for path, name in found.items() if not any(part[0] == "." for part in name.parts)}
        return {path: name for path, name in visible.items() if path.suffix.lower() in hdr_io.SUFFIXES}

    paths = {path: name for item in args.images for path, name in pictures_in(item).items()}
    if not paths:
        raise ValueError("no .exr or .hdr picture was found")
    metrics = args.metrics or (["stops", "pu21_psnr", "q_psnr", "q_ssim"] if args.reference else ["stops"])
    references = {name: path for path, name in pictures_in(args.reference).items()} if args.reference else {}

    scores = {}
    for path, name in paths.items():
        reference = None
        if args.reference and args.reference.is_dir() and name not in references:
            failures.report(path, ValueError(f"{args.reference} has no picture named {name}"))
            continue
        if args.reference:
            with failures.attempt(reference_path := references.get(name, args.reference)):
                reference = hdr_io.read(reference_path)
        if reference is not None or not args.reference:
            with failures.attempt(path):
                scores[str(path)] = hdr_metrics.scores(metrics, hdr_io.read(path), reference)

    mean = {metric: sum(values[metric] for values in scores.values()) / len(scores) for metric in metrics if scores}
    if args.json:
        print(json.dumps({"mean": mean, "images": scores, "errors": failures.reasons}, indent=2))
    elif scores:
        scores[f"mean of {len(scores)} out of {len(paths)}"] = mean
        rows = [[name, *(f"{value:.3f}" for value in values.values())] for name, values in scores.items()]
        report.table(["picture", *metrics], rows)


def experiment(args: argparse.Namespace, failures: console.Failures) -> None:
    import torch  # here, so that --help answers at once

    from x2hdr_lib.evaluation import capture_experiments, latent_experiments
    from x2hdr_lib.models import devices
    from x2hdr_lib.pictures import hdr_io

    devices.set_tf32(torch.float32)
    experiments = {
        "vae": latent_experiments.round_trip,
        "range": latent_experiments.text_range,
        "encodings": latent_experiments.encodings,
        "captures": capture_experiments.captures,
        "gradients": capture_experiments.gradients,
    }
    hdr_io.write_png(args.figure, experiments[args.command](args, failures.attempt))
    print(f"{args.figure}  (the figure)")


def run(args: argparse.Namespace) -> int:
    failures = console.Failures()
    (score if args.command == "score" else experiment)(args, failures)
    return 1 if failures.reasons else 0


def main(argv: list[str] | None = None) -> int:
    return console.guard(run, parser().parse_args(argv), quiet=True)
