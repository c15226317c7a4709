"""Score the default commands on real pictures, beside the best that a photographer already has.

`raw` takes a folder of HDR photographs (.exr), saves each as a camera would, and has darktable and RawTherapee develop
the same file. `photos` takes a folder of cameras' NAME.jpg, each with its true light in NAME.exr.

    python -m benchmarks.real_pictures raw my_hdr_photographs/
    python -m benchmarks.real_pictures photos my_pairs/
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch
from torch import Tensor

import x2hdr
from x2hdr_lib.evaluation import hdr_metrics, report
from x2hdr_lib.pictures import files, hdr_io, photo, rgb
from x2hdr_lib.training import simulate

SENSOR = simulate.Sensor(model=0, balance=(1 / 0.45, 1, 1 / 0.62), shot=1e-5, read=2e-5**2)
HIGHLIGHT_REPAIR = "[HLRecovery]\nEnabled=true\nMethod=Color\n"  # RawTherapee's colour propagation
KEEP_ALL_LIGHT = (
    "[Exposure]\nCompensation=-3\nClampOOG=false\n[RAW Bayer]\nBorder=0\n"
    "[Color Management]\nOutputProfile=RTv4_sRGB\nInputProfile=(camera)\n"
)


def rawtherapee(dng: Path) -> Tensor:
    out, profile = dng.with_name("rawtherapee.tif"), dng.with_suffix(".pp3")
    profile.write_text(HIGHLIGHT_REPAIR + KEEP_ALL_LIGHT)
    command = ["rawtherapee-cli", "-o", str(out), "-p", str(profile), "-t", "-b32", "-Y", "-c", str(dng)]
    subprocess.run(command, check=True, capture_output=True)
    return rgb.from_srgb(rgb.from_array(tifffile.imread(out)))


def darktable(dng: Path) -> Tensor:
    """With no tone curve, and its default highlight repair, "inpaint opposed"."""
    out, folder = dng.with_name("darktable.tif"), str(dng.parent)
    command = ["darktable-cli", str(dng), str(out), "--icc-type", "LIN_REC709", "--core", "--disable-opencl"]
    command += ["--configdir", folder, "--cachedir", folder, "--library", ":memory:"]
    for setting in ("darkroom/workflow=none", "darkroom/chromatic-adaptation=legacy", "imageio/format/tiff/bpp=32"):
        command += ["--conf", f"plugins/{setting}"]
    subprocess.run(command, check=True, capture_output=True)
    return rgb.from_array(tifffile.imread(out))


def raw_scores(model: x2hdr.Model, path: Path) -> dict[str, float]:
    """8% of green clips. Exposure is matched on the mid-tones, and 8 pixels of the border are left out."""
    scene = hdr_io.read(path).clamp(min=0)
    truth = scene[:, : scene.shape[1] // 2 * 2, : scene.shape[2] // 2 * 2] * simulate.exposure(scene, 0.08)
    with tempfile.TemporaryDirectory() as folder:
        dng = Path(folder, "scene.dng")
        dng.write_bytes(simulate.raw_file(truth, SENSOR, np.random.default_rng(0)))
        results = {"darktable": darktable(dng), "RawTherapee": rawtherapee(dng), "ours": x2hdr.raw_to_hdr(model, dng)}
    return {name: hdr_metrics.capture_psnr(x[:, 8:-8, 8:-8], truth[:, 8:-8, 8:-8]) for name, x in results.items()}


def photo_scores(model: x2hdr.Model, path: Path) -> dict[str, float]:
    """With no matching of exposure. The rivals are fixed curves of the linear value p and its channels' mean m."""
    truth = hdr_io.read(path)
    p = photo.read(path.with_suffix(".jpg")).rec709()
    m = p.mean(0)
    results = {
        "input": p,
        "p (1 + 1.2 p^8)": p * (1 + 1.2 * p**8),
        "p (1 + 1.2 m^8)": p * (1 + 1.2 * m**8),
        "p (1 + 2 m^10)": p * (1 + 2 * m**10),
        "ours": x2hdr.ldr_to_hdr(model, path.with_suffix(".jpg")),
    }
    return {name: hdr_metrics.pu21_psnr(100 * x, 100 * truth) for name, x in results.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["raw", "photos"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", help="a pixel run, in place of the shipped weights")
    args = parser.parse_args()

    task, score = {"raw": ("raw", raw_scores), "photos": ("ldr", photo_scores)}[args.kind]
    model = x2hdr.load(task, weights=args.weights)
    scores = {path.stem: score(model, path) for path in files.find(args.folder, {".exr"})}
    methods = list(next(iter(scores.values())))
    scores["mean"] = {method: float(np.mean([row[method] for row in scores.values()])) for method in methods}
    report.table(["dB", *methods], [[name, *(f"{x:.2f}" for x in row.values())] for name, row in scores.items()])


if __name__ == "__main__":
    main()
