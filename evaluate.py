"""Score HDR pictures as the paper does, and re-run its experiments. Each experiment prints a table and draws a figure.

python evaluate.py score out/ --reference truth/ --json
python evaluate.py vae
python evaluate.py captures --scenes my_test_hdrs/
"""

import argparse
import json
import math
import sys
from pathlib import Path

import cli
from x2hdr_assets import ASSETS

METRICS = ("stops", "pu21_psnr", "capture_psnr", "q_psnr", "q_ssim", "q_lpips", "q_dists", "jod")
CAPTURES = ("overexposed", "noisy", "clean", "photo")


def some_of(choices: tuple[str, ...], default: str = "%(default)s") -> dict:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
        return text.split(",")

    return {"type": parse, "metavar": "LIST", "help": f"any of {','.join(choices)} (default: {default})"}


def parser() -> argparse.ArgumentParser:
    p = cli.parser(__doc__)
    commands = p.add_subparsers(dest="command", required=True)
    add = commands.add_parser("score", help="metrics of files or folders").add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE", help=".exr or .hdr files, or folders")
    add("--reference", type=Path, metavar="PATH", help="the true picture, or a folder of them with the same names")
    add("--metrics", **some_of(METRICS, "stops; with --reference, also pu21_psnr, q_psnr and q_ssim"))
    add("--json", action="store_true")

    def experiment(name: str, summary: str, metrics: str, model: str | None = None) -> argparse.ArgumentParser:
        e = commands.add_parser(name, help=summary, description=summary)
        e.add_argument("--figure", type=Path, default=Path(f"out/{name}.png"), help="(default: %(default)s)")
        e.add_argument("--metrics", default=metrics, **some_of(METRICS))
        if name != "gradients":
            e.add_argument(
                "--scenes",
                type=Path,
                default=ASSETS / "starter",
                help="HDR pictures to test on (default: the starter scenes)",
            )
        if model:
            e.add_argument("--model", default=model if name == "vae" else None, help=f"(default: {model})")
            for option in ("--weights", "--device", "--vae" if name == "vae" else "--lora"):
                e.add_argument(option, help="as for sample.py")
        return e

    add = experiment(
        "vae", "Table 1, Fig. 2 and D.4: the VAE's round trip", "pu21_psnr,q_psnr,q_ssim", "sd15"
    ).add_argument
    add("--size", type=cli.positive(int), default=256, help="the side of each view (default: %(default)s)")

    add = experiment(
        "captures", "Table 3: a model beside the untouched input and LibRaw", "capture_psnr", "pixel"
    ).add_argument
    add("--captures", default=",".join(CAPTURES), **some_of(CAPTURES))
    add(
        "--pairs",
        type=Path,
        metavar="FILE",
        help="real pairs in the authors' .jsonl form, in place of simulated captures",
    )
    for option in ("--width", "--steps"):
        add(option, type=int, help="as for sample.py")
    add("--no-fuse", dest="fuse", action="store_false", help="score the model's own picture, enlarged")

    experiment("gradients", "D.6: clipped, noisy radial gradients", "capture_psnr", "pixel")

    add = experiment(
        "encodings", "Table 4 and Fig. 4 on nano, training the LoRAs first", "pu21_psnr,q_psnr,q_ssim"
    ).add_argument
    add("--data", type=Path, default=ASSETS / "starter", help="HDR pictures to train on (default: the starter scenes)")
    add("--runs", type=Path, default=Path("runs/encodings"), help="where the LoRAs are kept (default: %(default)s)")
    add("--steps", type=cli.positive(int), default=400, help="for each LoRA (default: %(default)s)")

    add = commands.add_parser(
        "range", help="Fig. 4: nano's samples with and without a text LoRA, beside the data"
    ).add_argument
    add("--lora", help="(default: the shipped one)")
    add("--data", type=Path, default=ASSETS / "starter", help="(default: the starter scenes)")
    add("--figure", type=Path, default=Path("out/range.png"), help="(default: %(default)s)")
    return p


def score(args: argparse.Namespace) -> int:
    import files
    import hdr_io
    import hdr_metrics
    import report

    paths = [path for item in args.images for path in (files.find(item, hdr_io.SUFFIXES) if item.is_dir() else [item])]
    if not paths:
        raise ValueError("no .exr or .hdr picture was found")
    metrics = args.metrics or (["stops", "pu21_psnr", "q_psnr", "q_ssim"] if args.reference else ["stops"])
    by_name = (
        args.reference and args.reference.is_dir() and {p.stem: p for p in files.find(args.reference, hdr_io.SUFFIXES)}
    )

    scores, errors = {}, {}
    for path in paths:
        try:
            if isinstance(by_name, dict) and path.stem not in by_name:
                raise ValueError(f"{args.reference} has no picture named {path.stem}")
            reference = args.reference and hdr_io.read(by_name[path.stem] if by_name else args.reference)
            linear = hdr_io.read(path)
            values = {metric: hdr_metrics.score(metric, linear, reference) for metric in metrics}
            if not all(map(math.isfinite, values.values())):
                raise ValueError("a score is not finite")
            scores[str(path)] = values
        except Exception as error:
            errors[str(path)] = cli.explain(error)
            print(f"error: {path}: {errors[str(path)]}", file=sys.stderr)

    mean = {metric: sum(values[metric] for values in scores.values()) / len(scores) for metric in metrics if scores}
    if args.json:
        print(json.dumps({"mean": mean, "images": scores, "errors": errors}, indent=2))
    elif scores:
        rows = scores | {f"mean of {len(scores)} out of {len(paths)}": mean}
        report.table(
            ["picture", *metrics], [[name, *(f"{value:.3f}" for value in row.values())] for name, row in rows.items()]
        )
    return 1 if errors else 0


def run(args: argparse.Namespace) -> int:
    if args.command == "score":
        return score(args)
    import capture_experiments  # here, so that --help answers at once
    import hdr_io
    import latent_experiments

    experiments = {
        "vae": latent_experiments.round_trip,
        "range": latent_experiments.text_range,
        "encodings": latent_experiments.encodings,
        "captures": capture_experiments.captures,
        "gradients": capture_experiments.gradients,
    }
    hdr_io.write_png(args.figure, experiments[args.command](args))
    print(f"{args.figure}  (the figure)")
    return 0


def main(argv: list[str] | None = None) -> int:
    return cli.guard(run, parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
