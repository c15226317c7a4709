"""Redraw docs/figures from the project's own commands and the walk-through's snippets.

It takes a few minutes, and downloads the SD VAE.

    python docs/figures.py
"""

import re
import tempfile
from contextlib import chdir
from pathlib import Path

from PIL import Image

import sample
import train
from x2hdr_assets import ASSETS
from x2hdr_lib.cli import evaluate
from x2hdr_lib.evaluation import report
from x2hdr_lib.pictures import hdr_io

DOCS = Path(__file__).resolve().parent


def before_and_after() -> None:
    """The part of the example that has the lamps and the windows."""
    rows = []
    for model, label in {"none": "before: developed plainly", "pixel": "after: python sample.py --raw"}.items():
        sample.main(["--raw", str(ASSETS / "example.dng"), "--model", model, "--out", f"{model}.exr"])
        rows.append(report.labelled(hdr_io.ev_strip(hdr_io.read(Path(f"{model}.exr"))[:, 20:320, :540]), label))
    hdr_io.write_png(Path("out/before_after.png"), report.stacked(rows))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        before_and_after()
        exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "walkthrough.md").read_text("utf-8"), re.S)), {})
        evaluate.main(["vae", "--metrics", "pu21_psnr"])
        train.main(["--task", "text"])
        evaluate.main(["range", "--lora", "runs/nano-text/lora.safetensors"])
        for path in Path("out").glob("*.png"):
            Image.open(path).save(DOCS / "figures" / f"{path.stem}.jpg", quality=88, subsampling=0)


if __name__ == "__main__":
    main()
