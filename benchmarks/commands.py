"""The time and peak memory of the commands that users call, on one real RAW file and on simulated ones.

Each starts cold, in a process of its own. RawTherapee, with its highlight repair and its denoiser on, takes turns with
sample.py on the same file, and on ten copies of it.

    python -m benchmarks.commands my_raws/a.ARW
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from x2hdr_assets import ASSETS

WHOLE_JOB = "[HLRecovery]\nEnabled=true\nMethod=Color\n[Directional Pyramid Denoising]\nEnabled=true\nLuma=30\n"
MAKE_INPUTS = """
import sys
import pathlib
import numpy
from x2hdr_lib.pictures import hdr_io, rgb
from x2hdr_lib.training import simulate
folder, scene = pathlib.Path(sys.argv[1]), hdr_io.read(pathlib.Path(sys.argv[2])).clamp(min=0)
scene, rng = scene * simulate.exposure(scene, 0.05), numpy.random.default_rng(0)
(folder / "small").mkdir()
sizes = {"24mp": (4000, 6000), "60mp": (6336, 9504)} | {f"small/{i}": (256, 384) for i in range(200)}
for name, size in sizes.items():
    (folder / f"{name}.dng").write_bytes(simulate.raw_file(rgb.resize(scene, size), simulate.Sensor(shot=2e-4), rng))
(folder / "24mp.jpg").write_bytes(simulate.jpeg_file(rgb.resize(scene, (4000, 6000))))
"""


def measure(name: str, *arguments: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"| {name} | {time.perf_counter() - start:.1f} | {peak / 1e9:.2f} |", flush=True)


def beside_rawtherapee(raw: Path, folder: Path, dtypes: list[str]) -> None:
    (folder / "job.pp3").write_text(WHOLE_JOB)
    (folder / "ten").mkdir()
    for i in range(10):
        shutil.copy(raw, folder / "ten" / f"{i}{raw.suffix}")
    for name, source, turns in ((raw.name, raw, 3), ("ten copies", folder / "ten", 1)):
        for _ in range(turns):
            out = Path(tempfile.mkdtemp(dir=folder))
            rival = ("rawtherapee-cli", "-o", out, "-d", "-p", folder / "job.pp3", "-Y", "-a", "-c", source)
            measure(f"{name} to JPEG: RawTherapee", *rival)
            for dtype in dtypes:
                options = ("--dtype", dtype, "--formats", "jpg", "--out", out / dtype)
                measure(f"{name} to JPEG: ours, {dtype}", sys.executable, "sample.py", "--raw", source, *options)


def alone(raw: Path, folder: Path) -> None:
    # In a process of its own, since a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, "-c", MAKE_INPUTS, folder, ASSETS / "starter/lobby.exr"], check=True)
    sample = (sys.executable, "sample.py", "--out", folder / "out")
    measure("`--help`", *sample, "--help")
    measure("the example DNG", *sample, "--raw", ASSETS / "example.dng")
    measure("a prompt on nano", *sample, "--model", "nano", "--prompt", "a forest")
    measure(raw.name, *sample, "--raw", raw)
    measure("24 MP DNG", *sample, "--raw", folder / "24mp.dng")
    measure("60 MP DNG", *sample, "--raw", folder / "60mp.dng")
    measure("24 MP JPEG", *sample, "--ldr", folder / "24mp.jpg")
    measure("200 DNGs of 0.1 MP", *sample, "--raw", folder / "small")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("raw", type=Path)
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="add bfloat16 on a CPU that has it")
    args = parser.parse_args()
    print("| command | seconds | peak GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        beside_rawtherapee(args.raw, Path(folder), args.dtypes)
        alone(args.raw, Path(folder))


if __name__ == "__main__":
    main()
