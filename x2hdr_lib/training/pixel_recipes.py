"""What the small pixel models learn from: HDR scenes, and what a simulated camera makes of them.

Every example is made on the spot, so none is seen twice. With so few scenes that is what keeps a network from learning
them by heart: each is zoomed, turned, recoloured, exposed and captured anew. The ranges are a matter of taste.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import diffusion
from x2hdr_lib.models import checkpoint
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import camera, hdr_io, photo, rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore import denoise, highlights, pixel_files, pixel_model
from x2hdr_lib.training import hdr_data, simulate
from x2hdr_lib.training.recipe import Batch, Recipe
from x2hdr_lib.training.simulate import gaussian, log_uniform
from x2hdr_lib.training.train_settings import Settings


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
        self.scenes = hdr_data.Pool(Path(settings.data), 2048 * 1024)
        if settings.weights:
            start = Path(settings.weights)
            file = start / f"{settings.task}.safetensors" if start.is_dir() else start
            checkpoint.fill(network, pixel_files.read(file).state_dict(), [])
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


class Highlights(PixelRecipe):
    """The model of highlights.py. `--refine` is a second stage, with harder examples and a stricter loss."""

    def __init__(self, settings: Settings, network: Any = None) -> None:
        super().__init__(settings, network or highlights.Flow(pixel_model.HIGHLIGHTS))

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        frame, crop = clipped_crop(self.scenes.pick(rng, held_out), self.settings.size, rng)
        if self.settings.refine and rng.random() < 0.1:
            crop = crop * log_uniform(rng, 0.02, 1) + glow(crop.shape[1], rng)

        if self.settings.task == "raw":
            sensor = simulate.random_sensor(rng)
            frame, crop = sensor.sees(frame), sensor.sees(crop)
            ceiling = sensor.gains if rng.random() < 0.9 else torch.ones(3, 1, 1)  # some files have no headroom
            softness = log_uniform(rng, 0.001, 0.04) if self.settings.refine else 1e-6
            whole, part = clip(frame, ceiling, softness), clip(crop, ceiling, softness)
        else:  # the camera's look stays in the target: only what it clipped is to be put back
            look = simulate.random_look(rng)
            frame, crop = simulate.tone_curve(frame, look), simulate.tone_curve(crop, look)
            whole, part = photo.from_srgb(rgb.to_srgb(frame)), photo.from_srgb(simulate.random_photo(crop, rng))

        # Clipped first and then halved, as a user's picture is shrunk to the working size.
        truth, measured, clipped = (F.avg_pool2d(x.float(), 2) for x in (crop, part.linear, part.clipped))
        t = 1.0 if rng.random() < 0.85 else rng.uniform(0.1, 1)  # mostly the first step: the default takes no other
        return {
            "truth": truth,
            "measured": measured,
            "clipped": clipped,
            "summary": highlights.summarise(whole.linear, whole.clipped.float()),
            "noise": gaussian(rng, truth.shape),
            "t": torch.tensor(t),
        }

    def forward(self, batch: Batch) -> Tensor:
        velocity = self.network.velocity(batch["measured"], batch["clipped"], batch["summary"])
        x0, noise, t = highlights.encode(batch["truth"]), batch["noise"], batch["t"]
        if not self.settings.refine:
            return log_mean(diffusion.flow_loss(velocity, x0, noise, t), floor=2e-4)

        def with_tints_doubled(z: Tensor, t: Tensor) -> Tensor:  # as the camera's colour matrix will double them
            v = velocity(z, t)
            error = v - (noise - x0)
            return v + error - error.mean(1, keepdim=True)  # what the error has beyond grey is its tint

        return log_mean(diffusion.flow_loss(with_tints_doubled, x0, noise, t), floor=3e-5)

    def compare(self, example: Batch) -> list[Tensor]:
        capture = Capture(example["measured"], example["clipped"])
        result = self.network.reconstruct(capture, self.settings.task, Options(seed=0))
        return [example["measured"], result, example["truth"]]


def clipped_crop(scene: Tensor, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A thumbnail of a random frame, exposed so that some of it clips, and a double-size crop near a clipped spot.

    The network trains on the crop. The thumbnail gives it the summary of the whole frame that it will have in use.
    """
    # The frame: a rectangle of the scene, which stands for the user's whole picture.
    extent = torch.tensor([scene.shape[2], scene.shape[1]])  # (x, y), as all points here are
    zoom = torch.tensor([rng.uniform(0.25, 1.3), rng.uniform(0.5, 1.3)]).clamp(max=1)
    slack = extent * (1 - zoom)
    if hdr_data.is_panorama(scene):
        slack[0] = extent[0]
    points = hdr_data.lattice(64, 64) / 64 * extent * zoom + random_offset(rng, 0.5) * slack
    frame = hdr_data.look_up(scene, points)
    clipped_share = log_uniform(rng, 0.002, 0.4) if rng.random() < 0.5 else rng.uniform(0.02, 0.16)
    gain = simulate.exposure(frame, clipped_share)

    # The crop: `scale` scene pixels to one working pixel, kept between the scene's top and bottom.
    scale = log_uniform(rng, 0.7, 2.8) * (scene[0].numel() / highlights.PIXELS) ** 0.5
    spots = points[frame[1] * gain >= 0.99] if frame[1].max() * gain >= 0.99 else points.flatten(0, 1)
    centre = spots[rng.integers(len(spots))] + random_offset(rng, 0.3) * size * scale
    room = max(0.0, (scene.shape[1] - size * scale) / 2)
    centre[1] = centre[1].clamp(-room, room)
    crop = hdr_data.look_up(scene, hdr_data.lattice(2 * size, 2 * size) @ hdr_data.random_warp(rng, scale / 2) + centre)

    # Both get another contrast, saturation and colour cast.
    contrast, saturation, cast = rng.normal(0, 0.1), log_uniform(rng, 0.75, 1.4), random_tint(rng, 0.15)

    def restyle(linear: Tensor) -> Tensor:
        grey = rgb.luminance(linear * gain) + 1e-6
        return torch.lerp(grey, linear * gain, saturation).clamp(min=0) * grey**contrast * (cast / cast[1])

    return restyle(frame), restyle(crop)


def random_offset(rng: np.random.Generator, limit: float) -> Tensor:
    return torch.tensor(rng.uniform(-limit, limit, 2)).float()


def random_tint(rng: np.random.Generator, stops: float) -> Tensor:
    """A gain for each channel, about this far from 1."""
    return (stops * gaussian(rng, (3, 1, 1))).exp2()


def glow(size: int, rng: np.random.Generator) -> Tensor:
    """A lamp and its halo, far larger than any in a panorama, as a long lens shows one."""
    centre = random_offset(rng, 0.3) * size
    radius = ((hdr_data.lattice(size, size) - centre) @ hdr_data.random_warp(rng, 1)).norm(dim=-1) / size
    peak = random_tint(rng, 0.2) * log_uniform(rng, 1.5, 60)
    width, steepness = log_uniform(rng, 0.03, 0.2), rng.uniform(2.5, 6)
    return peak / (1 + (radius / width) ** steepness)


def clip(linear: Tensor, ceiling: Tensor, softness: float) -> Capture:
    """On average over many pixels, noise makes clipping set in gradually, within about `softness` of the ceiling."""
    over = ((linear / ceiling - 1) / softness).clamp(-15, 15)
    measured = linear.minimum(ceiling) - ceiling * softness * F.softplus(-over.abs())  # a minimum with a rounded corner
    return Capture(measured.clamp(min=0), over.sigmoid() * (over > -6), ceiling)  # exactly 0 when well below


class Noise(PixelRecipe):
    """The network of denoise.py. Each crop goes through a real DNG and LibRaw, since demosaicked noise is blotchy."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, pixel_model.UNet(pixel_model.NOISE))

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        scene, size = self.scenes.pick(rng, held_out), self.settings.size
        centre = torch.tensor([rng.uniform(-0.5, 0.5) * scene.shape[2], rng.uniform(-0.3, 0.3) * scene.shape[1]])
        warp = hdr_data.random_warp(rng, log_uniform(rng, 0.3, 1.3))  # from a soft lens to a very sharp one
        points = hdr_data.lattice(size, size) @ warp + centre
        crop = hdr_data.look_up(scene, points, rng.choice(["bilinear", "bicubic"]))
        crop = crop.transpose(1, 2) if rng.random() < 0.3 else crop
        crop = crop * random_tint(rng, 0.3) * log_uniform(rng, 0.0004, 0.4) / (crop.median() + 1e-9)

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


RECIPES: dict[str, type[Recipe]] = {"raw": Highlights, "ldr": Highlights, "noise": Noise}
