"""What the small pixel models learn from: HDR scenes, and what a simulated camera makes of them.

python train.py --model pixel --task raw --data my_hdrs/
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import camera
import checkpoint
import denoise
import diffusion
import hdr_data
import hdr_io
import highlights
import ldr_diffusion
import loader
import photo
import pixel_model
import rgb
import simulate
from perceptual import Perceptual
from simulate import log_uniform
from trainer import Batch, Recipe, Settings, gaussian


def make(settings: Settings) -> Recipe:
    if settings.objective == "ddpm":
        return SecondPaper(settings)
    if settings.task == "noise":
        return Noise(settings, pixel_model.UNet(pixel_model.NOISE))
    return Highlights(settings, highlights.Flow(pixel_model.HIGHLIGHTS))


def clipped_crop(scene: Tensor, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A coarse view of a random frame, exposed so that some of it clips, and a double-size crop near a clipped spot."""
    extent = torch.tensor([scene.shape[2], scene.shape[1]])
    zoom = torch.tensor([rng.uniform(0.25, 1.3), rng.uniform(0.5, 1.3)]).clamp(max=1)
    slack = extent * (1 - zoom)
    if hdr_data.is_panorama(scene):
        slack[0] = extent[0]
    points = hdr_data.lattice(64, 64) / 64 * extent * zoom + torch.tensor(rng.uniform(-0.5, 0.5, 2)).float() * slack
    frame = hdr_data.look_up(scene, points)
    gain = simulate.exposure(frame, log_uniform(rng, 0.002, 0.4) if rng.random() < 0.5 else rng.uniform(0.02, 0.16))

    scale = (
        log_uniform(rng, 0.7, 2.8) * (scene[0].numel() / highlights.PIXELS) ** 0.5
    )  # scene pixels to one of the crop
    spots = points[frame[1] * gain >= 0.99] if frame[1].max() * gain >= 0.99 else points.flatten(0, 1)
    centre = spots[rng.integers(len(spots))] + torch.tensor(rng.uniform(-0.3, 0.3, 2)).float() * size * scale
    room = max(0.0, (scene.shape[1] - size * scale) / 2)
    centre[1] = centre[1].clamp(-room, room)
    crop = hdr_data.look_up(scene, hdr_data.lattice(2 * size, 2 * size) @ hdr_data.random_warp(rng, scale / 2) + centre)

    # Scenes are few, so each is shown with another contrast, saturation and colour cast every time.
    contrast, saturation, cast = (
        rng.normal(0, 0.1),
        log_uniform(rng, 0.75, 1.4),
        (0.15 * gaussian(rng, (3, 1, 1))).exp2(),
    )

    def restyle(linear: Tensor) -> Tensor:
        grey = rgb.luminance(linear * gain) + 1e-6
        return torch.lerp(grey, linear * gain, saturation).clamp(min=0) * grey**contrast * (cast / cast[1])

    return restyle(frame), restyle(crop)


def glow(size: int, rng: np.random.Generator) -> Tensor:
    """A lamp and its halo, far larger than any in a panorama, as a long lens shows one."""
    centre = torch.tensor(rng.uniform(-0.3, 0.3, 2)).float() * size
    radius = ((hdr_data.lattice(size, size) - centre) @ hdr_data.random_warp(rng, 1)).norm(dim=-1) / size
    tint = (0.2 * gaussian(rng, (3, 1, 1))).exp2()
    return tint * log_uniform(rng, 1.5, 60) / (1 + (radius / log_uniform(rng, 0.03, 0.2)) ** rng.uniform(2.5, 6))


def clip(linear: Tensor, ceiling: Tensor, blur: float) -> camera.Capture:
    """On average over many pixels, noise makes clipping set in gradually, within about `blur` of the ceiling."""
    over = ((linear / ceiling - 1) / blur).clamp(-15, 15)
    measured = linear.minimum(ceiling) - ceiling * blur * F.softplus(-over.abs())
    return camera.Capture(measured.clamp(min=0), over.sigmoid() * (over > -6))


def in_decibels(losses: Tensor, floor: float) -> Tensor:
    """A mean of logarithms, as a mean of PSNRs is, so that one sun does not outvote a hundred pale skies."""
    return (losses + floor).log().mean()


class PixelRecipe(Recipe):
    from_scratch = True
    validation_size = 256

    def __init__(self, settings: Settings, network: Any) -> None:
        super().__init__(settings)
        if settings.size % 8:
            raise ValueError("--size must be a multiple of 8 for this model")
        self.scenes = hdr_data.Pool(Path(settings.data), 2048 * 1024)
        if settings.weights:
            start = Path(settings.weights)
            checkpoint.fill(
                network,
                loader.load_pixel(start / f"{settings.task}.safetensors" if start.is_dir() else start).state_dict(),
                [],
            )
        self.network = network.to(settings.device, memory_format=torch.channels_last).requires_grad_()

    def save(self, folder: Path) -> None:
        header = {"model": "pixel", "task": self.settings.task, "objective": self.settings.objective}
        header["config"] = json.dumps(asdict(self.network.config))
        checkpoint.write(
            folder / f"{self.settings.task}.safetensors", checkpoint.export(self.network, [], torch.float16), header
        )

    def compare(self, example: Batch) -> list[Tensor]:
        """The input, the network's result and the truth, as linear pictures."""
        raise NotImplementedError

    def preview(self) -> Tensor:
        examples = [self.example(np.random.default_rng(i), True) for i in range(3)]
        results = [
            self.compare({name: x.to(self.settings.device) for name, x in example.items()}) for example in examples
        ]
        return torch.cat([hdr_io.ev_strip(torch.cat(pictures, dim=1).cpu()) for pictures in results], dim=2)


class Highlights(PixelRecipe):
    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        frame, crop = clipped_crop(self.scenes.pick(rng, held_out), self.settings.size, rng)
        if self.settings.refine and rng.random() < 0.1:
            crop = crop * log_uniform(rng, 0.02, 1) + glow(crop.shape[1], rng)
        if self.settings.task == "raw":
            sensor = simulate.random_sensor(rng)
            frame, crop = sensor.sees(frame), sensor.sees(crop)
            ceiling = sensor.gains if rng.random() < 0.9 else torch.ones(3, 1, 1)
            blur = log_uniform(rng, 0.001, 0.04) if self.settings.refine else 1e-6
            whole, part = (clip(x, ceiling, blur) for x in (frame, crop))
        else:  # the camera's look stays in the target: only what it clipped is to be put back
            look = simulate.random_look(rng)
            frame, crop = simulate.tone_curve(frame, look), simulate.tone_curve(crop, look)
            whole, part = photo.from_srgb(rgb.to_srgb(frame)), photo.from_srgb(simulate.random_photo(crop, rng))
        truth, measured, clipped = (F.avg_pool2d(x.float(), 2) for x in (crop, part.linear, part.clipped))
        t = (
            1.0 if rng.random() < 0.85 else rng.uniform(0.1, 1)
        )  # mostly the first step, which is all that the default takes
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
        x0, noise, refine = highlights.encode(batch["truth"]), batch["noise"], self.settings.refine

        def with_tints_doubled(z: Tensor, t: Tensor) -> Tensor:  # as the camera's colour matrix will double them
            v = velocity(z, t)
            error = v - (noise - x0)
            return v + error - error.mean(1, keepdim=True)

        losses = diffusion.flow_loss(with_tints_doubled if refine else velocity, x0, noise, batch["t"])
        return in_decibels(losses, 3e-5 if refine else 2e-4)

    def compare(self, example: Batch) -> list[Tensor]:
        result = self.network.reconstruct(example["measured"], example["clipped"], self.network.steps, 0, None, "euler")
        return [example["measured"], result, example["truth"]]


class SecondPaper(Highlights):
    """The same photos, for the DDPM."""

    validation_size = 64

    def __init__(self, settings: Settings) -> None:
        named = {"all": ldr_diffusion.LOSSES, "none": ()}
        losses = set(named.get(settings.losses, settings.losses.split(",")))
        if settings.task != "ldr" or not losses <= set(ldr_diffusion.LOSSES):
            raise ValueError(f"--objective ddpm needs --task ldr, and --losses from {','.join(ldr_diffusion.LOSSES)}")
        super().__init__(settings, ldr_diffusion.DDPM(ldr_diffusion.Config(settings.size)))
        self.losses, self.judge = losses, Perceptual(settings.device) if "lpips" in losses else None

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        example = super().example(rng, held_out)
        return example | {
            "t": torch.tensor(rng.random()),
            "keep": torch.tensor(float(rng.random() >= ldr_diffusion.DROP_RATE)),
        }

    def forward(self, batch: Batch) -> Tensor:
        x0, ldr = highlights.encode(batch["truth"]), rgb.to_srgb(batch["measured"])
        return self.network.loss(x0, ldr, batch["noise"], batch["t"], batch["keep"], self.losses, self.judge)


class Noise(PixelRecipe):
    """Each crop goes through a real DNG and LibRaw, since demosaicked noise is blotchy and white noise is not."""

    def example(self, rng: np.random.Generator, held_out: bool) -> Batch:
        scene, size = self.scenes.pick(rng, held_out), self.settings.size
        centre = torch.tensor([rng.uniform(-0.5, 0.5) * scene.shape[2], rng.uniform(-0.3, 0.3) * scene.shape[1]])
        warp = hdr_data.random_warp(rng, log_uniform(rng, 0.3, 1.3))  # from a soft lens to a very sharp one
        crop = hdr_data.look_up(
            scene, hdr_data.lattice(size, size) @ warp + centre, rng.choice(["bilinear", "bicubic"])
        )
        crop = crop.transpose(1, 2) if rng.random() < 0.3 else crop
        crop = crop * (0.3 * gaussian(rng, (3, 1, 1))).exp2() * log_uniform(rng, 0.0004, 0.4) / (crop.median() + 1e-9)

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
        return in_decibels(errors.mean((1, 2, 3)), 0.002)

    def compare(self, example: Batch) -> list[Tensor]:
        pictures = [example["noisy"], denoise.clean(self.network, example["noisy"][None])[0], example["truth"]]
        return [0.18 * (x / example["truth"].mean((1, 2), keepdim=True).clamp(min=1e-6)) ** 2 for x in pictures]
