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

from x2hdr_lib.pictures import brackets, camera, photo, rgb, tonal_range
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.training import hdr_data, simulate
from x2hdr_lib.training.hdr_data import Scene
from x2hdr_lib.training.train_settings import Settings

MIN_STOPS = 5  # a view with less range teaches nothing of HDR
Example = tuple[Tensor, Capture | None]


def catalogue(settings: Settings) -> list[Scene]:
    return hdr_data.catalogue(Path(settings.data), Path(settings.captions) if settings.captions else None)


def nothing_in(settings: Settings) -> ValueError:
    return ValueError(f"{settings.data} holds no readable .exr or .hdr picture with {MIN_STOPS} stops or more")


def generator(settings: Settings, i: int, size: int) -> np.random.Generator:
    """For the crops of scene number `i`."""
    return np.random.default_rng((settings.seed, i) if size == settings.size else (settings.seed, i, size))


def has_real_capture(scene: Scene, task: str) -> bool:
    return (scene.source is not None and task in ("raw", "ldr")) or (scene.path.is_dir() and task == "raw")


def examples(scene: Scene, i: int, linear: Tensor, settings: Settings, size: int) -> Iterator[Example]:
    """Each crop in linear light, and for raw and ldr a capture of it. Pretraining gets ordinary sRGB photos."""
    rng = generator(settings, i, size)
    if has_real_capture(scene, settings.task):
        yield from real_pairs(scene, linear, settings, size, rng)
        return
    for view in views(linear, settings, size, rng):
        if settings.task == "pretrain":
            yield simulate.render_ldr(view, rng, night=any("night" in caption for caption in scene.captions)), None
        else:
            yield view, None if settings.task == "text" else simulated_capture(view, settings.task, rng)


def views(linear: Tensor, settings: Settings, size: int, rng: np.random.Generator) -> Iterator[Tensor]:
    """A scene's random views, without those of too little range. Pretraining takes them all."""
    count = crop_count(linear, settings, size)
    if hdr_data.is_panorama(linear):
        linear = rgb.shrunk(linear, hdr_data.pixels_for_views(size))
    for _ in range(count):
        view = hdr_data.random_view(linear, size, rng)
        if settings.task == "pretrain" or tonal_range.dynamic_range(view) >= MIN_STOPS:
            yield view


def crop_count(linear: Tensor, settings: Settings, size: int) -> int:
    """Each size gets about the same area. A scene is enlarged only to the smallest size."""
    height, width = linear.shape[1:]
    largest = max([settings.size, *(each for each in settings.sizes if each <= hdr_data.largest_view(linear))])
    if max(height, width) <= largest and not hdr_data.is_panorama(linear):  # it is a crop already
        return int(size == largest)
    count = max(4, math.ceil(settings.crops * min(32, height * width / 1e6)))
    return math.ceil(count * settings.size**2 / size**2) if size <= largest else 0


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


def real_pairs(
    scene: Scene, target: Tensor, settings: Settings, size: int, rng: np.random.Generator
) -> Iterator[Example]:
    """Crops of the same place in the target and in a real capture of it, at the sensor's own scale."""
    if scene.source:
        read = photo.read if settings.task == "ldr" else camera.develop
        frames = [read(scene.source)]
    else:
        target, frames = brackets.merge(scene.path)
        matrix, gains = frames[0].matrix, frames[0].daylight
        if gains is not None:  # the condition will have the daylight balance, so the target must too
            target = rgb.transform(matrix @ gains.flatten().diag() @ matrix.inverse(), target)
    for frame in frames:
        if frame.linear.shape != target.shape:
            raise ValueError(f"its size differs from that of {scene.source}")
        for _ in range(crop_count(target, settings, size)):
            rows, columns = hdr_data.random_square(frame.size, min(size, *frame.size), rng)
            yield rgb.resize(target[:, rows, columns], (size, size)), frame.window(rows, columns)
