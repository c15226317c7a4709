"""Write a run's crops as a data set of their own, so that each can have its own captions (Sec. D.1).

NAME.exr is a crop, NAME.png shows it to a captioner, and sources/ holds real captures. metadata.jsonl joins them, and
names the scene that each was cut from, which keeps a scene's crops on one side of the validation split.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

import pu21
from x2hdr_lib.models import checkpoint
from x2hdr_lib.models.condition import condition_picture
from x2hdr_lib.pictures import files, hdr_io, rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.training import crops, fingerprint, hdr_data, run_folder
from x2hdr_lib.training.train_settings import Settings


def export(settings: Settings, folder: Path) -> int:
    """Return the number of crops. The same call again goes on with a stopped export, and leaves a finished one."""
    scenes = run_folder.announce_data(settings)
    record, listing = folder / ".export", folder / "metadata.jsonl"
    if not record.exists():
        run_folder.refuse_used(folder, "choose another folder")
    data = fingerprint.of_data(scenes, folder / ".hashes.json")
    made_from = checkpoint.digest([data, settings.task, settings.sizes, settings.crops, settings.seed])
    if record.exists() and record.read_text() != made_from:
        raise ValueError(f"{folder} holds crops of other data or settings: choose another folder")
    files.write(record, made_from.encode())
    if listing.exists():
        return len(listing.read_bytes().splitlines())

    rows: list[str] = []
    for i, scene in enumerate(scenes):
        for view, capture in readable_crops(scene, i, settings):
            name = f"{len(rows) + 1:06}"
            row = {"target": f"{name}.exr", "scene": scene.origin or str(scene.path)}
            hdr_io.write(folder / row["target"], view)
            hdr_io.write_png(folder / f"{name}.png", drago(view))
            if capture:
                row["source"] = f"sources/{name}" + (".png" if settings.task == "ldr" else ".exr")
                write_capture(folder / row["source"], capture, settings.task, view.shape[1])
            rows.append(json.dumps(row) + "\n")
    if not rows:
        record.unlink()
        raise crops.nothing_in(settings)
    files.write(listing, "".join(rows).encode())
    return len(rows)


def readable_crops(scene: hdr_data.Scene, i: int, settings: Settings) -> Iterator[tuple[Tensor, Capture | None]]:
    """A bad scene is skipped. An error in writing a crop is the caller's, and stops the export."""
    with hdr_data.skip_if_bad(scene):
        linear = scene.read()
        for size in settings.sizes:
            rng = crops.generator(settings, i, size)
            if crops.has_real_capture(scene, settings.task):
                yield from crops.real_pairs(scene, linear, settings, size, rng)
            else:
                yield from ((view, None) for view in crops.views(linear, settings, size, rng))


def write_capture(path: Path, capture: Capture, task: str, size: int) -> None:
    """As the model will be given it, so that reading it back gives the same condition."""
    picture = condition_picture(capture, task, (size, size))
    if task == "ldr":
        hdr_io.write_png(path, rgb.from_signed(picture))
    else:
        hdr_io.write(path, pu21.from_model(picture) / pu21.PEAK_NITS)


def drago(linear: Tensor, bias: float = 0.85) -> Tensor:
    """Drago et al.'s tone mapping, for a captioner: a logarithm whose base grows from 2 to 10 with brightness."""
    light = rgb.luminance(linear) + 1e-9
    relative = light / light.log().mean().exp()
    base = 2 + 8 * (relative / relative.max()) ** math.log(bias, 0.5)
    shown = relative.log1p() / base.log() / (1 + relative.max()).log10()
    return rgb.to_srgb(linear / light * shown)
