"""The time and peak memory of the commands that users call, on one real RAW file and on simulated ones.

Each starts cold, in a process of its own.

    python -m benchmarks.commands my_raws/a.ARW
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from x2hdr_assets import ASSETS

PLAIN = """
import sys, numpy, OpenEXR, rawpy
pixels = rawpy.imread(sys.argv[1]).postprocess(gamma=(1, 1), no_auto_bright=True, output_bps=16, use_camera_wb=True)
linear = pixels.astype(numpy.float32) / 65535
OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION}, {"RGB": linear.astype(numpy.float16)}).write(sys.argv[2])
"""
MAKE_INPUTS = """
import sys
import pathlib
import numpy
from x2hdr_lib.pictures import hdr_io
from x2hdr_lib.pictures import rgb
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
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"| {name} | {time.perf_counter() - start:.1f} | {peak / 1e9:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("raw", type=Path)
    raw = parser.parse_args().raw
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-c", MAKE_INPUTS, folder, ASSETS / "starter/lobby.exr"], check=True)
        sample = ("sample.py", "--out", folder / "out")
        print("| command | seconds | peak GB |\n|---|---|---|")
        measure("`--help`", "sample.py", "--help")
        measure("the example DNG", *sample, "--raw", ASSETS / "example.dng")
        measure("a prompt on nano", *sample, "--model", "nano", "--prompt", "a forest")
        for turn in range(3):
            measure(f"{raw.name}: LibRaw alone, to a ZIP EXR", "-c", PLAIN, raw, folder / "plain.exr")
            measure(f"{raw.name} to an EXR", "sample.py", "--raw", raw, "--out", folder / f"{turn}.exr")
        measure(f"{raw.name} to all three files", *sample, "--raw", raw)
        measure("24 MP DNG", *sample, "--raw", folder / "24mp.dng")
        measure("60 MP DNG", *sample, "--raw", folder / "60mp.dng")
        measure("24 MP JPEG", *sample, "--ldr", folder / "24mp.jpg")
        measure("200 DNGs of 0.1 MP", *sample, "--raw", folder / "small")


if __name__ == "__main__":
    main()
