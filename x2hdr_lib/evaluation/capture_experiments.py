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
from x2hdr_lib.evaluation import hdr_metrics, report
from x2hdr_lib.evaluation.hdr_metrics import capture_psnr
from x2hdr_lib.evaluation.report import Attempt
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import camera, hdr_io, photo, rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.training import hdr_data, simulate
from x2hdr_lib.training.simulate import Sensor

Case = tuple[Path, Path, Tensor]  # the name to report, the camera's file, and the true scene
CONSTANT_GAINS = (1.25, 1.5, 2, 3, 4, 6)


def simulated(kind: str, linear: Tensor, seed: int, folder: Path) -> tuple[Path, Tensor]:
    """A scene at twice its size, with 8% of green clipped or as `kind` says: a camera's file, and the truth."""
    linear = rgb.shrunk(linear, 2**21)
    linear = rgb.resize(linear, [2 * side for side in linear.shape[1:]])
    truth = linear * simulate.exposure(linear, 0.08)
    sensor = Sensor(seed % len(simulate.CAMERAS))
    if kind == "noisy":
        truth = truth / 8
        sensor = Sensor(sensor.model, shot=4e-4, read=8e-4**2)
    if kind == "clean":  # the brightest lamps are dimmed, or a sun would leave the rest black
        truth = 0.9 * (linear * simulate.exposure(linear, 0.002)).clamp(max=1)
        sensor = Sensor(sensor.model, shot=2e-6, read=1e-9)
    path = folder / ("capture.jpg" if kind == "photo" else "capture.dng")
    rng = np.random.default_rng(seed)
    path.write_bytes(simulate.jpeg_file(truth) if kind == "photo" else simulate.raw_file(truth, sensor, rng))
    return path, truth


def libraw(raw: rawpy.RawPy) -> dict[str, Tensor]:
    """Its highlight modes 0, 2 and 5 clip, blend and rebuild."""
    developed = {m: raw.postprocess(use_camera_wb=True, highlight_mode=m, **camera.LINEAR) for m in (0, 2, 5)}
    return {f"mode {m}": rgb.from_array(pixels) for m, pixels in developed.items()}


def rivals(path: Path, capture: Capture) -> tuple[str, dict[str, Tensor]]:
    """The name of the cheap way to mend this file, and its result at each of its settings."""
    if path.suffix.lower() in camera.SUFFIXES:
        with camera.open_header(path) as raw:
            return "LibRaw", libraw(raw)
    plain = capture.plain()
    clipped = capture.clipped > 0.5
    return "constant gain", {f"gain {gain}": plain * torch.where(clipped, gain, 1) for gain in CONSTANT_GAINS}


def reconstruct(model: x2hdr.Model, path: Path, options: Options) -> tuple[Capture, Tensor]:
    """The file with no network, and the model's result at its size and white balance."""
    read, to_hdr = (photo.read, x2hdr.ldr_to_hdr) if model.task == "ldr" else (camera.develop, x2hdr.raw_to_hdr)
    capture = read(path)
    result = to_hdr(model, path, **vars(options))
    if isinstance(model, x2hdr.LatentModel) and not options.fuse:  # its own picture has the daylight balance
        result = rgb.transform(capture.matrix, capture.from_daylight(result))
    return capture, rgb.resize(result, capture.size)


def compare(title: str, cases: Iterable[Case], args: Namespace, options: Options, attempt: Attempt) -> Tensor:
    """Print one table, and return the first case's strips."""

    @cache
    def model_for(task: str) -> x2hdr.Model:
        return x2hdr.load(task, args.model, weights=args.weights, lora=args.lora, vae=args.vae, device=args.device)

    scores = defaultdict(list)
    rival_scores = defaultdict(list)
    improvements: dict[Path, float] = {}
    figure: list[Tensor] = []
    for name, path, truth in tqdm(cases, title, leave=False, disable=None):
        model = model_for("ldr" if path.suffix.lower() in photo.SUFFIXES else "raw")
        with attempt(name):
            capture, result = reconstruct(model, path, options)
            if result.shape != truth.shape:
                raise ValueError("its size differs from that of its target")
            way, settings = rivals(path, capture)
            tried = {setting: capture_psnr(picture, truth) for setting, picture in settings.items()}
            rival = f"{way}, best for each"
            pictures = {
                "input": capture.plain(),
                rival: settings[max(tried, key=tried.__getitem__)],
                model.name: result,
            }
            rows = {method: hdr_metrics.scores(args.metrics, picture, truth) for method, picture in pictures.items()}

            for method, row in rows.items():
                scores[method].append(row)
            for setting, score in tried.items():
                rival_scores[setting].append(score)
            baseline = rival if way == "LibRaw" else "input"
            improvements[name] = capture_psnr(result, truth) - capture_psnr(pictures[baseline], truth)
            for method, picture in (pictures | {"truth": truth}).items() if not figure else []:
                strip = hdr_io.ev_strip(hdr_metrics.match_exposure(picture, truth), 384)
                figure.append(report.labelled(strip, f"{title}: {method}"))
    if not improvements:
        raise ValueError("there is no picture to test on")

    report.summary(f"{title}, {len(improvements)} pictures", scores)
    worst = min(improvements, key=lambda name: improvements[name])
    steadiest = max(rival_scores, key=lambda setting: np.mean(rival_scores[setting]))
    print(f"capture_psnr gain over {baseline}: {report.spread(list(improvements.values()))} dB")
    print(f"the least gain is {improvements[worst]:+.2f} dB, on {worst.stem}")
    print(f"the best single rival, {steadiest}, has {report.spread(rival_scores[steadiest])} dB\n")
    return report.stacked(figure)


def captures(args: Namespace, attempt: Attempt) -> Tensor:
    """Table 3, and with a tuned VAE Table 5."""
    scenes = hdr_data.read_metadata(args.pairs) if args.pairs else hdr_data.catalogue(args.scenes)

    def cases(kind: str, folder: Path) -> Iterator[Case]:
        for seed, scene in enumerate(scenes):
            made: list[Case] = []
            with attempt(scene.path):
                if not args.pairs:
                    made.append((scene.path, *simulated(kind, scene.read(), seed, folder)))
                elif scene.source:
                    made.append((scene.source, scene.source, scene.read()))
            yield from made

    options = Options(width=args.width, steps=args.steps, fuse=args.fuse)
    with tempfile.TemporaryDirectory() as folder:
        kinds = ["pairs"] if args.pairs else args.captures
        return report.stacked([compare(kind, cases(kind, Path(folder)), args, options, attempt) for kind in kinds])


def gradients(args: Namespace, attempt: Attempt) -> Tensor:
    """Sec. D.6: from 4000 cd/m2 at the centre to 0.005 at the corners, through a sensor that clips at 100."""
    radius = hdr_data.lattice(512, 512).norm(dim=-1) / math.hypot(255.5, 255.5)
    light = pu21.PEAK_NITS * (pu21.MIN_NITS / pu21.PEAK_NITS) ** radius / pu21.WHITE_NITS
    with tempfile.TemporaryDirectory() as folder:
        figures = []
        for name, tint in {"yellow": (1, 1, 0.05), "green": (0.05, 1, 0.05), "red": (1, 0.05, 0.05)}.items():
            truth = light * torch.tensor(tint).view(3, 1, 1)
            path = Path(folder, f"{name}.dng")
            path.write_bytes(simulate.raw_file(truth, Sensor(shot=2e-4, read=1e-7), np.random.default_rng(0)))
            figures.append(compare(name, [(path, path, truth)], args, Options(), attempt))
    return torch.cat(figures, dim=2)
