"""Make HDR pictures from RAW files, from ordinary photos, or from text.

python sample.py --raw x2hdr_assets/example.dng
python sample.py --ldr photo.jpg holiday_folder/
python sample.py --prompt "a street at night" --model nano
python sample.py --prompt "a candle in a dark hall"            # FLUX.1-dev: needs a GPU and hub access
"""

import argparse
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path

import cli


def parser() -> argparse.ArgumentParser:
    p = cli.parser(__doc__)
    add, source, text = (
        p.add_argument,
        p.add_mutually_exclusive_group().add_argument,
        p.add_mutually_exclusive_group().add_argument,
    )
    source(
        "--raw",
        nargs="+",
        action="extend",
        type=Path,
        metavar="FILE",
        help="camera RAW, linear .exr or .hdr, or folders",
    )
    source("--ldr", nargs="+", action="extend", type=Path, metavar="FILE", help="JPEG, PNG or TIFF photos, or folders")
    text("--prompt", metavar="TEXT", help="what to draw; with --raw or --ldr, a guide for flux or nano")
    text("--prompts", type=Path, metavar="FILE", help="one prompt a line, each may end in --w --h --d (seed) --g --s")
    add(
        "--out",
        type=Path,
        default=Path("out"),
        metavar="FOLDER_OR_FILE",
        help="a folder, or one .exr .hdr .jpg .png (default: out)",
    )
    add(
        "--model",
        choices=["flux", "sd15", "nano", "pixel", "none"],
        help="(default: the LoRA's; else pixel, or flux for text)",
    )
    add(
        "--weights",
        metavar="FOLDER_OR_HUB_ID",
        help="another checkpoint, a flux1-dev.safetensors, or a pixel run of train.py",
    )
    add("--lora", metavar="FILE", help="another LoRA, or none")
    add("--vae", metavar="FILE", help="a VAE from train.py --task vae")
    add("--width", type=int, help="of the model's own picture; a fused result always has the input's size")
    add("--height", type=int)
    add("--steps", type=int, help="(default: 30, or 1 for the shipped pixel models)")
    add("--guidance", type=float, help="(default: flux 3.5, sd15 7.5, nano 2)")
    add("--seed", type=int, help="(default: 2026 for text, else 42)")
    add(
        "--solver",
        choices=["euler", "multistep"],
        default="euler",
        help="multistep: second order, for flow models",
    )
    add("--no-fuse", dest="fuse", action="store_false", help="give the model's own small picture, as the paper does")
    add("--no-denoise", dest="denoise", action="store_false", help="leave a RAW's noise alone")
    add("--device", help="cuda, mps or cpu (default: the best there is)")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the denoiser (default: bfloat16 where it is fast)",
    )
    return p


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm  # here, so that --help answers at once

    import hdr_io
    import jobs
    import prompts
    import x2hdr

    failures = []

    def report(name: object, error: Exception) -> None:
        failures.append(name)
        tqdm.write(f"error: {name}: {cli.explain(error)}", file=sys.stderr)

    # The arguments and the inputs are checked first. No weights load until an input has been read whole.
    task = "raw" if args.raw else "ldr" if args.ldr else "text"
    options = x2hdr.Options(**{field.name: getattr(args, field.name) for field in fields(x2hdr.Options)})
    lines = prompts.read(args.prompts) if args.prompts else [(args.prompt or "", {})]
    requests = [(prompt, replace(options, **own)) for prompt, own in lines]
    given = args.raw or args.ldr or []
    sources = jobs.usable_inputs(given, task, report) if given else [None]
    if not sources:
        return 1
    outputs = jobs.Outputs(args.out, len(sources) * len(requests), [*given, *filter(None, sources)])

    model = x2hdr.load(
        task, args.model, weights=args.weights, lora=args.lora, vae=args.vae, device=args.device, dtype=args.dtype
    )
    if not model.backbone and any(prompt.strip() for prompt, _ in requests):
        raise ValueError(f"model {model.name} reads no prompt: leave it out, or add --model flux")
    model.upcoming = [prompt for prompt, _ in requests]
    print(model, flush=True)

    work = [(source, *request) for source in sources for request in requests]
    for number, (source, prompt, options) in enumerate(tqdm(work, unit="picture", disable=None, leave=False), 1):
        try:
            capture = jobs.READERS[task](source) if source else None
        except Exception as error:
            report(source, error)
            continue
        try:
            if capture:
                linear = x2hdr.reconstruct(model, capture, prompt, options)
            else:
                linear = x2hdr.text_to_hdr(model, prompt, **asdict(options))
        except (MemoryError, RuntimeError) as error:  # too large a picture; a model that cannot load ends the run
            report(source or prompt, error)
            continue
        finally:
            del capture

        header = {"model": model.name, "prompt": model.full_prompt(prompt).strip(), "seed": str(options.seed_for(task))}
        header |= {"lora": model.lora.name} if model.lora else {}
        name = source.stem if source else f"text_{number:03}"
        try:
            for path in outputs.write(name, linear, header):
                tqdm.write(f"{path}  ({hdr_io.WRITABLE[path.suffix.lower()]})")
        except Exception as error:
            report(source or name, error)
        del linear
    return 1 if failures else 0


def main(argv: list[str] | None = None) -> int:
    p = parser()
    args = p.parse_args(argv)
    if not (args.raw or args.ldr or args.prompts or args.prompt is not None):
        p.error("give --raw, --ldr, --prompt or --prompts")
    return cli.guard(run, args)


if __name__ == "__main__":
    sys.exit(main())
