"""How well a model puts back what a camera lost, always beside the untouched input and the best cheap alternative.

python evaluate.py captures --scenes my_test_hdrs/
"""

import math
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rawpy
import torch
from torch import Tensor
from tqdm import tqdm

import camera
import hdr_data
import hdr_io
import hdr_metrics
import jobs
import photo
import report
import rgb
import simulate
import x2hdr
from simulate import Sensor

Case = tuple[str, Path, Tensor]  # a name, the camera's file, and the true scene
GAINS = (1.25, 1.5, 2, 3, 4, 6)


def simulated(kind: str, scenes: Path, folder: Path) -> Iterator[Case]:
    """Each scene at twice its size, exposed so that 8% of green clips, or as `kind` says, and saved by a camera."""
    for i, scene in enumerate(hdr_data.catalogue(scenes)):
        linear = hdr_data.shrunk(scene.read(), 2**21)
        linear = rgb.resize(linear, [2 * side for side in linear.shape[1:]])
        truth, sensor = linear * simulate.exposure(linear, 0.08), Sensor(i % len(simulate.CAMERAS))
        if kind == "noisy":
            truth, sensor = truth / 8, Sensor(sensor.model, shot=4e-4, read=8e-4**2)
        if kind == "clean":  # the brightest lamps are dimmed, or a sun would leave the rest black
            truth = 0.9 * (linear * simulate.exposure(linear, 0.002)).clamp(max=1)
            sensor = Sensor(sensor.model, shot=2e-6, read=1e-9)
        path = folder / ("capture.jpg" if kind == "photo" else "capture.dng")
        path.write_bytes(
            simulate.jpeg_file(truth) if kind == "photo" else simulate.raw_file(truth, sensor, np.random.default_rng(i))
        )
        yield scene.path.stem, path, truth


def libraw(raw: rawpy.RawPy) -> dict[str, Tensor]:
    """Its highlight modes clip, blend and rebuild."""
    return {
        f"mode {m}": rgb.from_array(raw.postprocess(use_camera_wb=True, highlight_mode=m, **camera.LINEAR))
        for m in (0, 2, 5)
    }


def rivals(path: Path, capture: camera.Capture) -> dict[str, Tensor]:
    if path.suffix.lower() in camera.SUFFIXES:
        with camera.open_header(path) as raw:
            return libraw(raw)
    return {f"gain {gain}": capture.plain() * torch.where(capture.clipped > 0.5, gain, 1) for gain in GAINS}


def compare(title: str, cases: Iterator[Case], args: Namespace, options: x2hdr.Options) -> Tensor:
    """Print one table, and return the first case's strips."""
    scores: dict[str, list[dict[str, float]]] = defaultdict(list)
    rival_scores, gains, figure, model = defaultdict(list), {}, list[Tensor](), None
    for name, path, truth in tqdm(cases, title, leave=False, disable=None):
        task = "ldr" if path.suffix.lower() in photo.SUFFIXES else "raw"
        model = model or x2hdr.load(task, args.model, weights=args.weights, lora=args.lora, device=args.device)
        capture = jobs.READERS[task](path)
        others = rivals(path, capture)
        psnr = {key: hdr_metrics.capture_psnr(picture, truth) for key, picture in others.items()}
        rival = "LibRaw, best mode for each" if "mode 0" in psnr else "constant gain, best for each"
        pictures = {"input": capture.plain(), rival: others[max(psnr, key=psnr.__getitem__)]}
        pictures[model.name] = rgb.resize(x2hdr.reconstruct(model, capture, "", options), truth.shape[1:])
        for method, picture in pictures.items():
            scores[method].append({metric: hdr_metrics.score(metric, picture, truth) for metric in args.metrics})
        for key, value in psnr.items():
            rival_scores[key].append(value)
        baseline = rival if "mode 0" in psnr else "input"
        gains[name] = hdr_metrics.capture_psnr(pictures[model.name], truth) - hdr_metrics.capture_psnr(
            pictures[baseline], truth
        )
        if not figure:
            strips = {
                k: hdr_io.ev_strip(hdr_metrics.match_exposure(x, truth), 384)
                for k, x in (pictures | {"truth": truth}).items()
            }
            figure = [report.labelled(strip, f"{title}: {method}") for method, strip in strips.items()]
    if not gains:
        raise ValueError("there is no picture to test on")

    report.summary(f"{title}, {len(gains)} pictures", scores)
    worst, steady = min(gains, key=gains.__getitem__), max(rival_scores, key=lambda key: sum(rival_scores[key]))
    print(f"capture_psnr gain over {baseline}: {report.spread(list(gains.values()))} dB")
    print(f"the least gain is {gains[worst]:+.2f} dB, on {worst}")
    print(f"the best single rival, {steady}, has {report.spread(rival_scores[steady])} dB\n")
    return report.stacked(figure)


def captures(args: Namespace) -> Tensor:
    """Table 3."""
    options = x2hdr.Options(width=args.width, steps=args.steps, fuse=args.fuse)
    if args.pairs:
        scenes = hdr_data.read_metadata(args.pairs)
        return compare("pairs", ((s.path.stem, s.source, s.read()) for s in scenes if s.source), args, options)
    with tempfile.TemporaryDirectory() as folder:
        return report.stacked(
            [compare(kind, simulated(kind, args.scenes, Path(folder)), args, options) for kind in args.captures]
        )


def gradients(args: Namespace) -> Tensor:
    """D.6: from 4000 cd/m2 at the centre to 0.005 at the corners, through a sensor that clips at 100."""
    radius = hdr_data.lattice(512, 512).norm(dim=-1) / math.hypot(255.5, 255.5)
    light = 4000 * (0.005 / 4000) ** radius / 100
    with tempfile.TemporaryDirectory() as folder:
        figures, path = [], Path(folder, "gradient.dng")
        for name, tint in {"yellow": (1, 1, 0.05), "green": (0.05, 1, 0.05), "red": (1, 0.05, 0.05)}.items():
            truth = light * torch.tensor(tint).view(3, 1, 1)
            path.write_bytes(simulate.raw_file(truth, Sensor(shot=2e-4, read=1e-7), np.random.default_rng(0)))
            figures.append(compare(name, iter([(name, path, truth)]), args, x2hdr.Options()))
    return torch.cat(figures, dim=2)
