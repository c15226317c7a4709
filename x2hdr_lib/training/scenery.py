"""Endless HDR frames for the pixel models, out of a hundred panoramas, some ordinary photos, and drawn lamps.

Panoramas have true highlights, but mostly of daylight, and seen from afar. Photos add skin, cloth and fine texture:
overexposed further, they are their own truth. Lamps, flames and coloured light are drawn, since neither has enough.
Every frame is made on the spot, so none is seen twice. The ranges are a matter of taste.
"""

import colorsys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from x2hdr_lib.pictures import files, photo, rgb
from x2hdr_lib.restore.filters import blur
from x2hdr_lib.training import hdr_data
from x2hdr_lib.training.simulate import gaussian, log_uniform


class Scenery:
    def __init__(self, scenes: hdr_data.Pool, photos: str | None) -> None:
        self.scenes = scenes
        self.photos = hdr_data.Split[Tensor]()
        for i, path in enumerate(files.find(Path(photos), photo.SUFFIXES) if photos else []):
            self.photos.add(i, [rgb.shrunk(photo.read(path).rec709().clamp(min=0), 2**20)])
        if photos and not self.photos.all():
            raise ValueError(f"{photos} holds no photo")

    def view(self, size: int, scale: float, photo_share: float, rng: np.random.Generator, held_out: bool) -> Tensor:
        """A square of a scene or a photo, with `scale` of its pixels to one, and its mean near 1."""
        if self.photos.all() and rng.random() < photo_share:
            view = random_crop(self.photos.pick(rng, held_out), size, scale, rng)
            view = view * (1 + rng.uniform(0, 3) * view**4)  # roughly undoes its camera's shoulder
        else:
            view = random_crop(self.scenes.pick(rng, held_out), size, scale, rng)
        return view / (view.clamp(max=30 * view[1, ::4, ::4].median() + 1e-6).mean() + 1e-9)

    def frame(self, size: int, rng: np.random.Generator, held_out: bool) -> Tensor:
        """A whole picture as the light reaches the sensor, at no particular exposure."""
        frame = self.view(size, log_uniform(rng, 120, 560) / size, 0.22, rng, held_out)
        if rng.random() < 0.3:  # patches of sun or of a spotlight
            patches = (log_uniform(rng, 1.5, 12) * (clouds(size, rng, 0.4) - rng.uniform(0, 1.2))).sigmoid()
            light = log_uniform(rng, 1, 40) * light_colour(rng, 0.4)
            frame = frame * (1 + patches * (light if rng.random() < 0.7 else log_uniform(rng, 3, 150) * led(rng)))
        if rng.random() < 0.08:  # a window on another scene
            outside = self.view(size, log_uniform(rng, 110, 400) / size, 0.3, rng, held_out)
            frame = torch.lerp(frame, outside * log_uniform(rng, 4, 50) * light_colour(rng, 0.2), panes(size, rng))
        if rng.random() < 0.25:  # mixed light: the lamps have one colour and the shadows another
            bright = (1.5 * (rgb.luminance(frame) + 1e-6).log() + rng.normal(-1, 1)).sigmoid()
            frame = frame * torch.lerp(light_colour(rng, 0.4), light_colour(rng, 0.7), bright)
        elif rng.random() < 0.35:
            frame = frame * light_colour(rng, 0.9)
        for _ in range(rng.choice(4, p=[0.62, 0.22, 0.1, 0.06])):
            # Half of the lamps have the colour of the light that the scene is in.
            ambient = (frame.clamp(max=3).mean((1, 2), keepdim=True) + 0.1) ** 0.7
            colour = light_colour(rng, 1) if rng.random() < 0.5 else ambient
            lamps = flames(size, rng) if rng.random() < 0.2 else shapes(size, rng) * colour / colour.mean()
            lamps = lamps * log_uniform(rng, 6, 400)
            spill = glare(lamps, rng.uniform(0.7, 1.5))  # what they light up near them
            frame = frame * (1 + spill * log_uniform(rng, 0.05, 3)) + lamps + spill * log_uniform(rng, 0.003, 0.2)

        grey = rgb.luminance(frame) + 1e-6
        frame = frame * grey ** rng.normal(0.04, 0.13)
        if rng.random() < 0.6:  # the lens scatters some of the light
            frame = torch.lerp(frame, glare(frame.clamp(max=3000), rng.uniform(0.4, 1)), log_uniform(rng, 0.005, 0.15))
        return resaturated(frame * random_tint(rng, 0.06), rng)


def resaturated(picture: Tensor, rng: np.random.Generator) -> Tensor:
    """Strong colours may be pushed to the edge of the gamut, where a channel is 0 and the least error shows."""
    saturation = 0 if rng.random() < 0.02 else log_uniform(rng, 0.8, 1.45)
    return torch.lerp(picture.mean(0), picture, saturation).clamp(min=0)


def random_crop(picture: Tensor, size: int, scale: float, rng: np.random.Generator) -> Tensor:
    """Zoomed, tilted and mirrored. In a panorama it keeps near the horizon, as photographers do."""
    height, width = picture.shape[1:]
    scale = min(scale, 1.1 * min(height, width) / size)
    x, y = (max(0, side - size * scale) / 2 * rng.uniform(-1, 1) for side in (width, height))
    if hdr_data.is_panorama(picture):
        x = rng.uniform(-0.5, 0.5) * width
        y = 0.6 * y - 0.04 * height
    fine = size * round(max(1, scale * 0.8))  # sampled about as finely as the picture, and then shrunk
    points = (
        hdr_data.lattice(fine, fine) @ hdr_data.random_warp(rng, scale * size / fine) + torch.tensor([x, y]).float()
    )
    return F.avg_pool2d(hdr_data.look_up(picture, points), fine // size)


def random_tint(rng: np.random.Generator, stops: float) -> Tensor:
    """A gain for each channel, about this far from 1."""
    return (stops * gaussian(rng, (3, 1, 1))).exp2()


def light_colour(rng: np.random.Generator, purity: float) -> Tensor:
    """Mostly something that glows, from a candle to a blue sky. A pure colour may be an LED's."""
    if purity >= 0.7 and rng.random() < 0.28:
        return led(rng)
    warmth = purity * rng.normal(0.7, 0.85)
    colour = (torch.tensor([0.9, 0, -1.5]).view(3, 1, 1) * warmth).exp2() * random_tint(rng, 0.05)
    return colour / colour.mean()


def led(rng: np.random.Generator) -> Tensor:
    """A colour near the edge of the gamut, and seldom a purple."""
    hue = rng.choice([0, 0.07, 0.33, 0.53, 0.65, 0.8], p=[0.2, 0.2, 0.1, 0.15, 0.28, 0.07]) + rng.normal(0, 0.025)
    colour = torch.tensor(colorsys.hsv_to_rgb(hue % 1, 1 - log_uniform(rng, 0.001, 0.2), 1)).float().view(3, 1, 1)
    return colour / colour.mean()


def clouds(size: int, rng: np.random.Generator, roughness: float) -> Tensor:
    """(1, size, size) smooth noise of about unit size. Each finer octave is `roughness` times as strong."""
    field = gaussian(rng, (1, *rng.integers(3, 7, 2)))
    for octave in range(1, 5):
        field = rgb.resize(field, [min(size, 2 * side) for side in field.shape[1:]], antialias=False)
        field = field + roughness**octave * gaussian(rng, field.shape)
    return rgb.resize(field, (size, size), antialias=False)


def glare(light: Tensor, reach: float) -> Tensor:
    """A blur with a long tail: ever smaller copies, each `reach` times as strong as the last."""
    copies = [light]
    while copies[-1].shape[1] >= 8:
        copies.append(blur(F.avg_pool2d(copies[-1], 2)))
    total = copies.pop()
    weight = 1.0
    while len(copies) > 1:
        finer = copies.pop()
        total = finer + reach * rgb.resize(total, finer.shape[1:], antialias=False)
        weight = 1 + reach * weight
    return rgb.resize(total / weight, light.shape[1:], antialias=False)


def shapes(size: int, rng: np.random.Generator) -> Tensor:
    """(1, size, size): some lamps of one kind. Bulbs have a filament, and any may be out of focus."""
    image = Image.new("F", (size, size))
    pen = ImageDraw.Draw(image)
    kind = rng.choice(["disc", "bulb", "tube", "panel"], p=[0.45, 0.2, 0.2, 0.15])
    radius = size * log_uniform(rng, 0.004, 0.12)
    for _ in range(int(log_uniform(rng, 1, 1 + 0.25 * size / radius))):
        centre = rng.uniform(0, size, 2)
        half = radius * np.exp(rng.normal(0, 0.3) + rng.normal(0, 0.15, 2))
        level = float(np.exp(rng.normal(0, 0.5)))
        box = [*(centre - half), *(centre + half)]
        if kind == "tube":
            pen.line(
                (centre + 5 * half * rng.normal(0, 1, (rng.integers(2, 5), 2))).ravel().tolist(),
                level,
                1 + int(radius / 4),
            )
        elif kind == "panel":
            pen.rectangle(box, level)
        else:
            pen.ellipse(box, level * (0.1 if kind == "bulb" else 1))
        if kind == "bulb":
            pen.line((centre + half * rng.uniform(-0.4, 0.4, (5, 2))).ravel().tolist(), 3 * level, 1 + int(radius / 8))
    lamps = blur(torch.from_numpy(np.array(image))[None])
    if rng.random() < 0.6:
        lamps = torch.lerp(lamps, glare(lamps, rng.uniform(0.2, 0.8)), rng.uniform(0.3, 1))
    return lamps * (rng.uniform(0, 0.7) * clouds(size, rng, 0.7)).exp()


def flames(size: int, rng: np.random.Generator) -> Tensor:
    """The hotter a flame, the brighter it is, and the nearer to yellow."""
    extent = log_uniform(rng, 0.03, 0.3) * size * torch.tensor([rng.uniform(0.4, 1), 1])
    distance = ((hdr_data.lattice(size, size) - size * 0.25 * gaussian(rng, (2,))) / extent).norm(dim=-1)
    heat = F.softplus(1 - distance + rng.uniform(0.1, 0.6) * clouds(size, rng, 0.75), beta=8)
    yellow = rng.uniform(0.2, 0.6) * (heat + 0.1).sqrt().clamp(max=1.3)
    return heat**2 * torch.cat([torch.ones_like(heat), yellow, rng.uniform(0.1, 0.6) * yellow**2])


def panes(size: int, rng: np.random.Generator) -> Tensor:
    """(1, size, size): 1 in the glass of a window."""
    points = hdr_data.lattice(size, size) @ hdr_data.random_warp(rng, 1 / size) + 0.25 * gaussian(rng, (2,))
    half = torch.tensor(rng.uniform(0.08, 0.3, 2))
    glass = (points.abs() < half) & (points % float(rng.uniform(0.08, 0.4)) > 0.015)
    return blur(glass.all(-1).float()[None])
