"""Make HDR pictures from RAW files, from ordinary photos, or from text.

An HDR picture holds light as it was, with lamps and skies far brighter than white. Each result is an EXR to edit, an
Ultra HDR JPEG to share, and a preview of three exposures. The method itself is in x2hdr.py.

    python sample.py --raw x2hdr_assets/example.dng
    python sample.py --ldr x2hdr_assets/example.jpg
    python sample.py --prompt "a street at night" --model nano
    python sample.py --prompt "a candle in a dark hall"    # FLUX.1-dev: needs a GPU and hub access
"""

import argparse
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from x2hdr_lib.cli import console


def parser() -> argparse.ArgumentParser:
    p = console.parser(__doc__)
    many_files: dict[str, Any] = {"nargs": "+", "action": "extend", "type": Path, "metavar": "FILE"}
    add = p.add_mutually_exclusive_group().add_argument
    add("--raw", **many_files, help="camera RAW files, linear .exr or .hdr, or folders")
    add("--ldr", **many_files, help="ordinary JPEG, PNG or TIFF photos, or folders")
    add = p.add_mutually_exclusive_group().add_argument
    add("--prompt", metavar="TEXT", help="what to draw; with --raw or --ldr, a guide for flux or nano")
    add("--prompts", type=Path, metavar="FILE", help="one prompt a line, each may end in --w --h --d (seed) --g --s")
    p.add_argument("--out", type=Path, default="out", help="a folder, or one .exr .hdr .jpg or .png (default: out)")

    add = p.add_argument_group("the model").add_argument
    models = ["flux", "sd15", "nano", "pixel", "none"]
    add("--model", choices=models, help="(default: the LoRA's; else pixel, or flux for text)")
    add("--weights", metavar="FOLDER_OR_HUB_ID", help="another checkpoint, a flux1-dev.safetensors, or a pixel run")
    add("--lora", metavar="FILE", help="another LoRA, or none")
    add("--vae", metavar="FILE", help="a VAE from train.py --task vae")
    add("--device", help="cuda, mps or cpu (default: the best there is)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="of large networks (default: bfloat16 if fast)")

    add = p.add_argument_group("the picture").add_argument
    add("--width", type=int, help="of the model's own picture; a fused result always has the input's size")
    add("--height", type=int, help="likewise")
    add("--steps", type=int, help="(default: 30, or 1 for the shipped pixel models)")
    add("--guidance", type=float, help="how strongly to follow the prompt (default: flux 3.5, sd15 7.5, nano 2)")
    add("--seed", type=int, help="(default: 2026 for text, else 42)")
    add("--solver", choices=["euler", "multistep"], default="euler", help="multistep needs fewer steps; not for sd15")
    add("--no-fuse", dest="fuse", action="store_false", help="give the model's own small picture, as the paper does")
    add("--strength", type=float, default=1, help="0 to 2: scales the light that is added, in stops (default: 1)")
    add("--denoise", type=float, default=1, help="0 to 1: how much of a RAW's noise to remove (default: 1)")
    add("--no-denoise", dest="denoise", action="store_const", const=0, help="the same as --denoise 0")
    return p


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm  # here, since torch takes a second to import and --help should not wait

    import x2hdr
    from x2hdr_lib.cli import jobs
    from x2hdr_lib.models import prompts
    from x2hdr_lib.models.picture_options import Options
    from x2hdr_lib.pictures import hdr_io

    # 1. Check all that is quick to check. A bad input is reported, and the others go on.
    task = "raw" if args.raw else "ldr" if args.ldr else "text"
    options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    lines = prompts.read(args.prompts) if args.prompts else [(args.prompt or "", {})]
    requests = [(prompt, replace(options, **its_own)) for prompt, its_own in lines]
    failures, given = console.Failures(), args.raw or args.ldr or []
    sources = jobs.usable_inputs(given, task, failures.report) if given else [None]
    if not sources:
        return 1
    outputs = jobs.Outputs(args.out, len(sources) * len(requests), [*given, *filter(None, sources)])

    # 2. Choose the model. Its networks load when they are first needed.
    choices = {name: getattr(args, name) for name in ("model", "weights", "lora", "vae", "device", "dtype")}
    model = x2hdr.load(task, **choices)
    model.upcoming = [prompt for prompt, _ in requests]
    print(model, flush=True)

    # 3. Make and write one picture for every input and prompt.
    bar = tqdm(total=len(sources) * len(requests), unit="picture", leave=False, disable=None)
    for source in sources:
        try:
            capture = jobs.READERS[task](source) if source else None
        except Exception as error:
            failures.report(source, error)
            continue
        for number, (prompt, options) in enumerate(requests, 1):
            try:
                result = model.run(capture, prompt, options)
            except (MemoryError, RuntimeError) as error:  # too large a picture; a model that cannot load ends the run
                failures.report(source or prompt, error)
                continue
            name = source.stem if source else f"text_{number:03}"
            try:
                for path in outputs.write(name, result.linear, result.header):
                    bar.write(f"{path}  ({hdr_io.WRITABLE[path.suffix.lower()]})")
            except Exception as error:
                failures.report(source or name, error)
            del result
            bar.update()
    bar.close()
    return 1 if failures.reasons else 0


def main(argv: list[str] | None = None) -> int:
    p = parser()
    args = p.parse_args(argv)
    if not (args.raw or args.ldr or args.prompts or args.prompt is not None):
        p.error("give --raw, --ldr, --prompt or --prompts")
    return console.guard(run, args)


if __name__ == "__main__":
    sys.exit(main())
