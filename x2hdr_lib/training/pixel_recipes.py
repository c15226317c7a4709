"""What the small pixel models learn from: HDR scenes, and what a simulated camera makes of them.

Every example is made on the spot, so none is seen twice. With so few scenes that is what keeps a network from learning
them by heart: each is zoomed, turned, recoloured, exposed and captured anew. The ranges are a matter of taste.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import diffusion
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import camera, hdr_io, photo, rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore import curves, demosaic, denoise, highlights, pixel_files, pixel_model
from x2hdr_lib.restore.filters import blur
from x2hdr_lib.training import hdr_data, jpeg_camera, scenery, simulate
from x2hdr_lib.training.recipe import Batch, Recipe
from x2hdr_lib.training.simulate import gaussian, log_uniform
from x2hdr_lib.training.train_settings import Settings

FIRST_HIGHLIGHTS = replace(highlights.CONFIG, in_channels=9, out_channels=3, smooth=False)  # to resume runs of 0.1


def log_mean(losses: Tensor, floor: float) -> Tensor:
    """A mean of logarithms, as a mean of PSNRs is, so that one sun does not outvote a hundred pale skies.

    So these recipes' losses are negative, and lower is still better.
    """
    return (losses + floor).log().mean()


class PixelRecipe(Recipe):
    from_scratch = True
    validation_size = 256

    def __init__(self, settings: Settings, network: Any) -> None:
        super().__init__(settings)
        self.check_size(8)
        self.scenes = hdr_data.Pool(Path(settings.data), 2048 * 1024, settings.version > 1)
        self.scenery = scenery.Scenery(self.scenes, settings.photos)
        if settings.weights:
            start = Path(settings.weights)
            file = start / f"{settings.task}.safetensors" if start.is_dir() else start
            earlier = pixel_files.read(file)
            if type(earlier) is not type(network) or earlier.state_dict().keys() != network.state_dict().keys():
                raise ValueError(f"{file} holds another kind of network: give the --task and --objective that made it")
            for ours, theirs in zip(network.parameters(), earlier.parameters(), strict=True):
                ours.data.zero_()[tuple(map(slice, theirs.shape))] = theirs  # channels that it lacks start at 0
        self.network = network.to(settings.device, memory_format=torch.channels_last).requires_grad_()

    def save(self, folder: Path) -> None:
        task = self.settings.task
        pixel_files.write(folder / f"{task}.safetensors", self.network, task, self.settings.objective)

    def compare(self, example: Batch) -> list[Tensor]:
        """The input, the network's result and the truth, as linear pictures on the CPU."""
        raise NotImplementedError

    def preview(self) -> Tensor:
        columns = [self.compare(self.example(np.random.default_rng(i), held_out=True)) for i in range(3)]
        return torch.cat([hdr_io.ev_strip(torch.cat(column, dim=1)) for column in columns], dim=2)


class Photos(PixelRecipe):
    """The model of curves.py. It sees each photo at half its size, and is judged at the full size."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, curves.Curves(curves.CONFIG))

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        linear, truth, drawn = jpeg_camera.photograph(self.scenery.frame(2 * self.settings.size, rng, held_out), rng)
        return {"photo": linear, "truth": truth, "drawn": drawn}

    def stops(self, linear: Tensor) -> tuple[Tensor, Tensor]:
        """The gain if this is a photograph, and the logit that it is not."""
        sample = linear[..., ::2, ::2]
        white = curves.white_level(sample)
        height = curves.height(linear, white)
        maps, page = self.network.maps(F.avg_pool2d(curves.planes(linear, height), 2), curves.summarise(sample, white))
        return curves.stops(height, F.interpolate(maps, linear.shape[2:], mode="bilinear")), page

    def forward(self, batch: Batch) -> Tensor:
        linear = batch["photo"]
        stops, page = self.stops(linear)
        is_page = (batch["drawn"].mean((1, 2, 3)) > jpeg_camera.PAGE).float()
        stops = stops * diffusion.per_picture(1 - is_page)

        error = highlights.encode(linear * stops.exp2()) - highlights.encode(batch["truth"])
        losses = with_tints(error, 1.4).square().mean((1, 2, 3))
        fidelity = log_mean(losses, floor=1.5e-4 if self.settings.refine else 3e-4)
        # A caption has too few pixels to count in that mean.
        lettering = batch["drawn"] * (linear.amin(1, keepdim=True) > 0.8)
        glow = ((stops * lettering).mean((1, 2, 3)) / (lettering.mean((1, 2, 3)) + 1e-3)).mean()
        verdict = F.binary_cross_entropy_with_logits(page, is_page.clamp(0.04, 0.96))  # certainty would blow it up
        return fidelity + 4 * roughness(stops, linear) + glow / 3 + verdict / 4

    def compare(self, example: Batch) -> list[Tensor]:
        picture = photo.from_srgb(rgb.to_srgb(example["photo"]))
        return [example["photo"], self.network.reconstruct(picture, "ldr", Options()), example["truth"]]


def roughness(stops: Tensor, linear: Tensor) -> Tensor:
    """Bright neighbours that look alike must get like gains, since a step shows as a speck."""
    total = stops.new_zeros(())
    for axis in (-2, -1):
        value = linear.narrow(axis, 1, linear.shape[axis] - 1)
        alike = (linear.diff(dim=axis).abs() < 0.03) & (value > 0.8) & (value < 0.98)
        total = total + ((stops.diff(dim=axis).abs() - 0.25).clamp(min=0) * alike).sum() / (alike.sum() + 1)
    return total


def with_tints(error: Tensor, weight: float) -> Tensor:
    """What an error has beyond grey is its tint, which the eye minds more."""
    return torch.lerp(error.mean(1, keepdim=True), error, weight)


def as_shown(linear: Tensor, truth: Tensor, matrix: Tensor, noise: Tensor | float = 0.0) -> Tensor:
    """The error of camera RGB once it is Rec.709 in PU21. A weak channel there is a small difference of large ones."""
    floor = 0.005 * truth.amax(1, keepdim=True) + noise
    with torch.autocast(truth.device.type, enabled=False):
        ours, true = ((matrix @ x.flatten(2)).view_as(x).clamp(min=0) + floor for x in (linear, truth))
    return highlights.encode(ours) - highlights.encode(true)


class Highlights(PixelRecipe):
    """The model of highlights.py. `--refine` makes small errors count for more."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, highlights.Flow(highlights.CONFIG if settings.version > 1 else FIRST_HIGHLIGHTS))

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        size = self.settings.size
        frame = self.scenery.frame(size * int(rng.choice([1, 1, 1, 2])), rng, held_out)
        if self.settings.task == "raw":
            capture, truth = overexposed(frame, rng)
        else:
            linear, truth, _ = jpeg_camera.photograph(frame, rng)
            capture = photo.from_srgb(rgb.to_srgb(linear))
        small = capture.shrunk((size, size))  # clipped first and then shrunk, as a user's picture is
        t = 1.0 if rng.random() < 0.9 else rng.uniform(0.1, 1)  # mostly the first step: the default takes no other
        return {
            "truth": rgb.resize(truth, (size, size)),
            "measured": small.linear,
            "clipped": small.clipped,
            "matrix": capture.matrix,
            "summary": highlights.summarise(small.linear, small.clipped),
            "noise": gaussian(rng, small.linear.shape),
            "t": torch.tensor(t),
        }

    def forward(self, batch: Batch) -> Tensor:
        velocity = self.network.velocity(batch["measured"], batch["clipped"], batch["summary"])
        x0, noise, t = highlights.encode(batch["truth"]), batch["noise"], batch["t"]
        z = torch.lerp(x0, noise, diffusion.per_picture(t))
        v = velocity(z, t)
        guess = highlights.decode(z - diffusion.per_picture(t) * v)
        shown = with_tints(as_shown(guess, batch["truth"], batch["matrix"]), 1.2).square().mean((1, 2, 3)) / t**2
        losses = 0.3 * diffusion.flow_loss(lambda z, t: v, x0, noise, t) + 0.7 * shown
        return log_mean(losses, floor=6e-5 if self.settings.refine else 2e-4)

    def compare(self, example: Batch) -> list[Tensor]:
        capture = Capture(example["measured"], example["clipped"])
        result = self.network.reconstruct(capture, self.settings.task, Options(seed=0))
        return [example["measured"], result, example["truth"]]


def overexposed(frame: Tensor, rng: np.random.Generator) -> tuple[Capture, Tensor]:
    """A frame as a sensor clips it, and the truth, both in that camera's RGB."""
    sensor = simulate.random_sensor(rng)
    share = log_uniform(rng, 0.003, 0.55) if rng.random() < 0.55 else rng.uniform(0.03, 0.18)
    truth = sensor.sees(frame * simulate.exposure(frame[:, ::2, ::2], share))
    ceiling = sensor.gains if rng.random() < 0.93 else torch.ones(3, 1, 1)  # some files have no headroom

    # On average over many pixels, noise makes clipping set in gradually: a minimum with a rounded corner.
    softness = log_uniform(rng, 0.001, 0.04)
    over = ((truth / ceiling - 1) / softness).clamp(-15, 15)
    measured = truth.minimum(ceiling) - ceiling * softness * F.softplus(-over.abs())
    clipped = over.sigmoid() * (over > -6)
    if rng.random() < 0.5:  # demosaicking smears both
        measured = torch.lerp(measured, blur(measured), rng.uniform(0, 0.5) * blur(clipped))
        clipped = torch.lerp(clipped, blur(clipped), rng.uniform(0.3, 1))
    return Capture(measured.clamp(min=0), clipped, ceiling, sensor.matrix), truth


def fine_detail(source: scenery.Scenery, size: int, rng: np.random.Generator, held_out: bool) -> Tensor:
    """A crop at a sensor's own scale, from a soft lens to a very sharp one, at any exposure, and perhaps with stars."""
    crop = source.view(size, log_uniform(rng, 0.6, 2.2), 0.6, rng, held_out)
    crop = crop.transpose(1, 2) if rng.random() < 0.4 else crop
    crop = torch.lerp(crop, blur(crop), rng.uniform(-0.8, 1)).clamp(min=0.3 * crop)
    crop = crop * scenery.light_colour(rng, 0.9 if rng.random() < 0.35 else 0.2)
    if rng.random() < 0.1:
        crop = crop + scenery.shapes(size, rng) * scenery.light_colour(rng, 1) * log_uniform(rng, 2, 200)
    if rng.random() < 0.25:  # stars and glints, which a lens spreads over a few pixels
        where = torch.from_numpy(rng.random((1, size, size)) < log_uniform(rng, 3e-4, 0.01))
        stars = where * (gaussian(rng, (1, size, size)) + 0.2 * gaussian(rng, (3, size, size))).exp()
        stars = torch.lerp(blur(stars), blur(blur(stars)), rng.random())
        crop = crop ** rng.choice([0, 0, 0.3, 1]) + stars * log_uniform(rng, 0.5, 40)
    return scenery.resaturated(crop, rng) * log_uniform(rng, 0.002, 0.7)


class Mosaic(PixelRecipe):
    """The network of demosaic.py."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, demosaic.Demosaic(demosaic.Config()))

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        size = self.settings.size
        sensor = simulate.random_sensor(rng)
        quieter = log_uniform(rng, 0.03, 1) if rng.random() < 0.3 else 1
        shot, read = sensor.shot * quieter, sensor.read * quieter**2 + 1e-10
        light = sensor.sees(fine_detail(self.scenery, size, rng, held_out)) / sensor.gains

        cells = demosaic.sampled(light.clamp(max=2))
        cells = torch.from_numpy(rng.poisson(cells.numpy() / shot)).float() * shot
        rows = gaussian(rng, (2, size // 2, 1)).repeat_interleave(2, dim=0) * rng.uniform(0, 0.3)
        cells = cells + read**0.5 * (gaussian(rng, cells.shape) + rows)
        if rng.random() < 0.15:  # hot and dead pixels
            faulty = torch.from_numpy(rng.random(cells.shape) < 3e-4)
            cells = torch.where(faulty, (cells + 8 * read**0.5) * 4 * gaussian(rng, cells.shape).clamp(min=0), cells)

        # The noise level will be an estimate, which texture can push up, so the network learns not to trust it fully.
        green = light[1, ::2, ::2].clamp(max=1)
        texture = green.diff(n=2, dim=0).diff(n=2, dim=1).square().median() / 16 / (shot * green.median() + read)
        error = 2 ** rng.normal(0, 0.15) + float(texture) * log_uniform(rng, 0.003, 0.7)
        told = torch.tensor([shot * error, read * error * 2 ** rng.normal(0, 0.5)]).float().view(2, 1, 1, 1)
        toe = demosaic.toe_for(*told)
        return {
            "cells": demosaic.compress(cells.clamp(max=1) * sensor.gains[demosaic.COLOURS], toe),
            "shot": told[0],
            "toe": toe,
            "truth": demosaic.compress(light.clamp(max=1) * sensor.gains, toe),
            "matrix": sensor.matrix,
        }

    def forward(self, batch: Batch) -> Tensor:
        inner = (..., slice(4, -4), slice(4, -4))
        root, truth = self.network(batch["cells"], batch["shot"])[inner], batch["truth"][inner]
        level = F.interpolate(blur(batch["cells"].mean(1, keepdim=True)).abs(), scale_factor=2)[inner]
        plain = with_tints(root - truth, 1.5).square() / (level + 0.03)
        # A faint star might be noise, so the safest guess halves it. Its error counts for more where the sky is flat.
        excess = (truth - blur(blur(truth, 2), 4)).mean(1, keepdim=True) / batch["shot"].sqrt()
        star = (excess > 0.5) & (excess.abs().flatten(1).median(1).values < 0.15).view(-1, 1, 1, 1)
        plain = plain * (1 + 9 * star)
        ours, true = (demosaic.expand(x, batch["toe"]) for x in (root, truth))
        shown = as_shown(ours, true, batch["matrix"], noise=(batch["shot"] * batch["toe"]).sqrt()).square()
        return log_mean((plain + 1.5 * shown).mean((1, 2, 3)), floor=3e-5)

    def compare(self, example: Batch) -> list[Tensor]:
        cells, shot = (example[name][None].to(self.settings.device) for name in ("cells", "shot"))
        noisy = F.pixel_shuffle(demosaic.interpolate(cells), 2)
        roots = noisy[0].cpu(), self.network(cells, shot)[0].cpu(), example["truth"]
        return [rgb.MIDDLE_GREY * (x.clamp(min=0) / example["truth"].mean()) ** 2 for x in roots]


class Noise(PixelRecipe):
    """The network of denoise.py. Each crop goes through a real DNG and LibRaw, since demosaicked noise is blotchy."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, pixel_model.UNet(pixel_model.NOISE))

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        crop = fine_detail(self.scenery, self.settings.size, rng, held_out)
        sensor = simulate.random_sensor(rng)
        capture = camera.develop(simulate.raw_file(crop, sensor, rng))
        # The noise level will be an estimate, which texture can push up, so the network learns not to trust it fully.
        error = 2 ** (rng.normal(0, 0.2) + (rng.exponential(1.5) if rng.random() < 0.3 else 0))
        shot, read = torch.tensor([sensor.shot * error, sensor.read * error * 2 ** rng.normal(0, 0.7)])
        return {
            "noisy": denoise.stabilise(capture.linear / sensor.gains, shot, read),
            "truth": denoise.stabilise((sensor.sees(crop) / sensor.gains).clamp(max=1), shot, read),
        }

    def forward(self, batch: Batch) -> Tensor:
        errors = F.smooth_l1_loss(denoise.clean(self.network, batch["noisy"]), batch["truth"], reduction="none", beta=2)
        return log_mean(errors.mean((1, 2, 3)), floor=0.002)

    def compare(self, example: Batch) -> list[Tensor]:
        noisy, truth = example["noisy"], example["truth"]
        cleaned = denoise.clean(self.network, noisy[None].to(self.settings.device))[0].cpu()
        level = truth.mean((1, 2), keepdim=True).clamp(min=1e-6)
        return [rgb.MIDDLE_GREY * (x / level) ** 2 for x in (noisy, cleaned, truth)]  # roughly linear again


RECIPES: dict[str, Callable[[Settings], Recipe]] = {
    "raw": Highlights,
    "ldr": lambda settings: (Photos if settings.objective == "curves" else Highlights)(settings),
    "mosaic": Mosaic,
    "noise": Noise,
}
