"""The pictures that a latent model trains on (Sec. D.1).

For text, an example is a view of an HDR scene. For RAW and LDR it is a pair: that view, and a camera's capture
of it. The capture is a real one if the data have it, and is simulated if not.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from x2hdr_lib.pictures import brackets, camera, hdr_io, photo, rgb, tonal_range
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.training import hdr_data, simulate
from x2hdr_lib.training.hdr_data import Scene
from x2hdr_lib.training.train_settings import Settings

MIN_STOPS = 5  # a view with less range teaches nothing of HDR


def catalogue(settings: Settings) -> list[Scene]:
    return hdr_data.catalogue(Path(settings.data), Path(settings.captions) if settings.captions else None)


def examples(scene: Scene, settings: Settings, rng: np.random.Generator) -> Iterator[tuple[Tensor, Capture | None]]:
    """Each crop in linear light, and for raw and ldr a capture of it. Pretraining gets ordinary sRGB photos."""
    if (scene.source and settings.task in ("raw", "ldr")) or (scene.path.is_dir() and settings.task == "raw"):
        yield from real_pairs(scene, settings, rng)
        return
    for view in views(scene.read(), settings, rng):
        if settings.task == "pretrain":
            yield simulate.render_ldr(view, rng, night=any("night" in caption for caption in scene.captions)), None
        else:
            yield view, None if settings.task == "text" else simulated_capture(view, settings.task, rng)


def views(linear: Tensor, settings: Settings, rng: np.random.Generator) -> Iterator[Tensor]:
    """A scene's random views, without those of too little range. Pretraining takes them all."""
    count = crop_count(linear, settings)
    if hdr_data.is_panorama(linear):
        linear = rgb.shrunk(linear, hdr_data.pixels_for_views(settings.size))
    for _ in range(count):
        view = hdr_data.random_view(linear, settings.size, rng)
        if settings.task == "pretrain" or tonal_range.dynamic_range(view) >= MIN_STOPS:
            yield view


def crop_count(linear: Tensor, settings: Settings) -> int:
    if max(linear.shape[1:]) <= settings.size and not hdr_data.is_panorama(linear):  # it is a crop already
        return 1
    megapixels = min(32, linear[0].numel() / 1e6)
    return max(4, math.ceil(settings.crops * megapixels))


def simulated_capture(view: Tensor, task: str, rng: np.random.Generator) -> Capture:
    """A photo or a RAW of a view, with 0.5% to 40% of it clipped. Some RAWs are then darkened, to be noisy."""
    exposed = view * simulate.exposure(view, simulate.log_uniform(rng, 0.005, 0.4))
    if task == "ldr":
        styled = simulate.tone_curve(exposed, simulate.random_look(rng))
        return photo.from_srgb(simulate.random_photo(styled, rng))
    if rng.random() < 0.3:
        exposed = exposed * 2 ** -rng.uniform(0, 4)
    capture = camera.develop(simulate.raw_file(exposed, simulate.random_sensor(rng), rng))
    # The target has this white balance, so the condition must not be taken to another.
    return replace(capture, daylight=torch.ones(3, 1, 1))


def real_pairs(scene: Scene, settings: Settings, rng: np.random.Generator) -> Iterator[tuple[Tensor, Capture]]:
    """Crops of the same place in the target and in a real capture of it, at the sensor's own scale."""
    if scene.source:
        read = photo.read if settings.task == "ldr" else camera.read
        target, frames = scene.read(), [read(scene.source)]
    else:
        target, frames = brackets.merge(scene.path)
        matrix, gains = frames[0].matrix, frames[0].daylight
        if gains is not None:  # the condition will have the daylight balance, so the target must too
            target = rgb.transform(matrix @ gains.flatten().diag() @ matrix.inverse(), target)
    for frame in frames:
        if frame.linear.shape != target.shape:
            raise ValueError(f"its size differs from that of {scene.source}")
        for _ in range(crop_count(target, settings)):
            rows, columns = hdr_data.random_square(frame.size, min(settings.size, *frame.size), rng)
            yield rgb.resize(target[:, rows, columns], (settings.size, settings.size)), frame.window(rows, columns)


def export(settings: Settings, folder: Path) -> int:
    """Each crop as an EXR and a tone-mapped PNG. With a NAME.txt for each, the folder is a captioned training set."""
    count = 0
    for i, scene in enumerate(catalogue(settings)):
        linear = None
        with hdr_data.skip_if_bad(scene):
            linear = scene.read()
        for view in [] if linear is None else views(linear, settings, np.random.default_rng((settings.seed, i))):
            count += 1
            hdr_io.write(folder / f"{count:06}.exr", view)
            hdr_io.write_png(folder / f"{count:06}.png", drago(view))
    return count


def drago(linear: Tensor, bias: float = 0.85) -> Tensor:
    """Drago et al.'s tone mapping, for a captioner: a logarithm whose base grows from 2 to 10 with brightness."""
    light = rgb.luminance(linear) + 1e-9
    relative = light / light.log().mean().exp()
    base = 2 + 8 * (relative / relative.max()) ** math.log(bias, 0.5)
    shown = relative.log1p() / base.log() / (1 + relative.max()).log10()
    return rgb.to_srgb(linear / light * shown)
