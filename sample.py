"""Make HDR pictures from RAW files, from ordinary photos, or from text.

An HDR picture holds light as it was, with lamps and skies far brighter than white. Each result is an EXR to edit, a
JPEG with a gain map to share, and a preview of three exposures. Open out/index.html to see them on any screen.

The default for --raw and --ldr is a small one-step model, which is not the paper's method. --model flux is the paper's
method, and so is --model nano, at a size for a laptop. x2hdr.py shows that method.

    python sample.py --raw x2hdr_assets/example.dng
    python sample.py --ldr x2hdr_assets/example.jpg
    python sample.py --prompt "a street at night" --model nano
    python sample.py --prompt "a candle in a dark hall"    # FLUX.1-dev: needs a GPU and hub access
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from x2hdr_lib.cli import console, sample_options


def run(args: argparse.Namespace) -> int:
    import x2hdr  # here, since torch takes a second to import and --help should not wait
    from x2hdr_lib.cli.sample_batch import Batch, Job
    from x2hdr_lib.models import devices
    from x2hdr_lib.pictures import brackets, camera, photo

    # One job for each input and prompt. All that is quick to check is checked before a model opens.
    batch = Batch(args)
    if not batch.jobs:
        return 1
    model = x2hdr.load(batch.task, **sample_options.model_choices(args))
    model.upcoming = batch.prompts  # encoded together, in one load of the text encoders
    model.full_prompt("".join(batch.prompts))  # a model that reads no prompt refuses now, and not for each file
    devices.set_tf32(model.choice.dtype)
    print(model)

    def read(paths: list[Path]) -> Any:
        """What the camera measured: linear values, and where they clipped. Text has no source."""
        if args.raw:
            return brackets.measure(paths) if args.bracket else camera.measure(paths[0])
        return photo.read(paths[0]) if args.ldr else None

    def make(job: Job) -> None:
        result = model.run(job.take_source(), job.prompt, job.options)  # the paper's is x2hdr.LatentModel.run
        batch.write(job, result)  # the files are encoded in x2hdr_lib/pictures/export.py

    # Read, make and write each job that is not done yet. A bad file gets one line, and the others go on.
    return batch.run(read, make, model.choice)


def parser() -> argparse.ArgumentParser:
    return sample_options.parser(__doc__)


def main(argv: list[str] | None = None) -> int:
    return console.guard(run, sample_options.parse(parser(), argv), quiet=True)


if __name__ == "__main__":
    sys.exit(main())
