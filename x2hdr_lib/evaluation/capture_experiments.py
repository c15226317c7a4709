"""How well a model puts back what a camera lost, always beside the untouched input and the best cheap alternative.

A real photograph has no truth to compare with. So known HDR scenes are put through a simulated camera, and the files
that it saves are given to the model. The rival is LibRaw's own highlight repair, or for photos a constant gain.
"""

import math
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import rawpy
import torch
from torch import Tensor
from tqdm import tqdm

import pu21
import x2hdr
from x2hdr_lib.cli import jobs
from x2hdr_lib.evaluation import hdr_metrics, report
from x2hdr_lib.evaluation.hdr_metrics import capture_psnr
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import camera, hdr_io, photo, rgb
from x2hdr_lib.training import hdr_data, simulate
from x2hdr_lib.training.simulate import Sensor

Case = tuple[str, Path, Tensor]  # a name, the camera's file, and the true scene
CONSTANT_GAINS = (1.25, 1.5, 2, 3, 4, 6)


def simulated(kind: str, scenes: Path, folder: Path) -> Iterator[Case]:
    """Each scene at twice its size, exposed so that 8% of green clips, or as `kind` says, and saved by a camera."""
    for i, scene in enumerate(hdr_data.catalogue(scenes)):
        linear = rgb.shrunk(scene.read(), 2**21)
        linear = rgb.resize(linear, [2 * side for side in linear.shape[1:]])
        truth, sensor = linear * simulate.exposure(linear, 0.08), Sensor(i % len(simulate.CAMERAS))
        if kind == "noisy":
            truth, sensor = truth / 8, Sensor(sensor.model, shot=4e-4, read=8e-4**2)
        if kind == "clean":  # the brightest lamps are dimmed, or a sun would leave the rest black
            truth = 0.9 * (linear * simulate.exposure(linear, 0.002)).clamp(max=1)
            sensor = Sensor(sensor.model, shot=2e-6, read=1e-9)
        if kind == "photo":
            path, content = folder / "capture.jpg", simulate.jpeg_file(truth)
        else:
            path, content = folder / "capture.dng", simulate.raw_file(truth, sensor, np.random.default_rng(i))
        path.write_bytes(content)
        yield scene.path.stem, path, truth


def libraw(raw: rawpy.RawPy) -> dict[str, Tensor]:
    """Its highlight modes 0, 2 and 5 clip, blend and rebuild."""
    developed = {m: raw.postprocess(use_camera_wb=True, highlight_mode=m, **camera.LINEAR) for m in (0, 2, 5)}
    return {f"mode {m}": rgb.from_array(pixels) for m, pixels in developed.items()}


def rivals(path: Path, capture: camera.Capture) -> tuple[str, dict[str, Tensor]]:
    """The name of the cheap way to mend this file, and its result at each of its settings."""
    if path.suffix.lower() in camera.SUFFIXES:
        with camera.open_header(path) as raw:
            return "LibRaw", libraw(raw)
    plain, clipped = capture.plain(), capture.clipped > 0.5
    return "constant gain", {f"gain {gain}": plain * torch.where(clipped, gain, 1) for gain in CONSTANT_GAINS}


def compare(title: str, cases: Iterable[Case], args: Namespace, options: Options) -> Tensor:
    """Print one table, and return the first case's strips."""

    @cache
    def model_for(task: str) -> x2hdr.Model:
        return x2hdr.load(task, args.model, weights=args.weights, lora=args.lora, device=args.device)

    scores, rival_scores = defaultdict(list), defaultdict(list)
    improvements: dict[str, float] = {}
    figure: list[Tensor] = []
    for name, path, truth in tqdm(cases, title, leave=False, disable=None):
        task = "ldr" if path.suffix.lower() in photo.SUFFIXES else "raw"
        model, capture = model_for(task), jobs.READERS[task](path)
        result = rgb.resize(model.run(capture, "", options).linear, truth.shape[1:])

        way, attempts = rivals(path, capture)
        for setting, picture in attempts.items():
            rival_scores[setting].append(capture_psnr(picture, truth))
        rival, best = f"{way}, best for each", max(attempts, key=lambda setting: rival_scores[setting][-1])
        pictures = {"input": capture.plain(), rival: attempts[best], model.name: result}
        for method, picture in pictures.items():
            scores[method].append({metric: hdr_metrics.score(metric, picture, truth) for metric in args.metrics})
        baseline = rival if way == "LibRaw" else "input"
        improvements[name] = capture_psnr(result, truth) - capture_psnr(pictures[baseline], truth)

        if not figure:
            for method, picture in (pictures | {"truth": truth}).items():
                strip = hdr_io.ev_strip(hdr_metrics.match_exposure(picture, truth), 384)
                figure.append(report.labelled(strip, f"{title}: {method}"))
    if not improvements:
        raise ValueError("there is no picture to test on")

    report.summary(f"{title}, {len(improvements)} pictures", scores)
    worst = min(improvements, key=lambda name: improvements[name])
    steadiest = max(rival_scores, key=lambda setting: np.mean(rival_scores[setting]))
    print(f"capture_psnr gain over {baseline}: {report.spread(list(improvements.values()))} dB")
    print(f"the least gain is {improvements[worst]:+.2f} dB, on {worst}")
    print(f"the best single rival, {steadiest}, has {report.spread(rival_scores[steadiest])} dB\n")
    return report.stacked(figure)


def captures(args: Namespace) -> Tensor:
    """Table 3."""
    options = Options(width=args.width, steps=args.steps, fuse=args.fuse)
    if args.pairs:
        scenes = hdr_data.read_metadata(args.pairs)
        return compare("pairs", ((s.path.stem, s.source, s.read()) for s in scenes if s.source), args, options)
    with tempfile.TemporaryDirectory() as folder:
        figures = [compare(kind, simulated(kind, args.scenes, Path(folder)), args, options) for kind in args.captures]
    return report.stacked(figures)


def gradients(args: Namespace) -> Tensor:
    """Sec. D.6: from 4000 cd/m2 at the centre to 0.005 at the corners, through a sensor that clips at 100."""
    radius = hdr_data.lattice(512, 512).norm(dim=-1) / math.hypot(255.5, 255.5)
    light = pu21.PEAK_NITS * (pu21.MIN_NITS / pu21.PEAK_NITS) ** radius / pu21.WHITE_NITS
    with tempfile.TemporaryDirectory() as folder:
        figures, path = [], Path(folder, "gradient.dng")
        for name, tint in {"yellow": (1, 1, 0.05), "green": (0.05, 1, 0.05), "red": (1, 0.05, 0.05)}.items():
            truth = light * torch.tensor(tint).view(3, 1, 1)
            path.write_bytes(simulate.raw_file(truth, Sensor(shot=2e-4, read=1e-7), np.random.default_rng(0)))
            figures.append(compare(name, [(name, path, truth)], args, Options()))
    return torch.cat(figures, dim=2)
