"""What cameras and editors make of light: a tone curve with a shoulder, sharpening, a JPEG, and white that is no light.

A real camera compresses long before it clips. Code 230 stands for about 0.8 of white, 245 for 1.1, and 252 for
anything up to 3. Pages, captions and cut-outs are white too, and must stay as they are, so they are drawn here as well.
"""

import io
import string
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from x2hdr_lib.pictures import rgb
from x2hdr_lib.restore.filters import blur
from x2hdr_lib.training import hdr_data, scenery, simulate
from x2hdr_lib.training.simulate import gaussian, log_uniform

PAGE = 0.15  # a picture with more than this share drawn is a page or a cut-out, and holds no light at all
font = cache(ImageFont.load_default)


def photograph(frame: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """A photo's linear values; its truth, which is the photo up to its mid-tones and then the light; what was drawn."""
    plain = rng.random() < 0.15  # sRGB's curve and nothing else, as a renderer or a RAW developer may give
    white = 1 if plain else log_uniform(rng, 1.15, 3.6)  # the light that reaches code 255
    sample = frame[:, ::4, ::4]
    sample = torch.lerp(sample, sample.amax(0), rng.uniform(0.4, 1))  # a photographer minds every channel
    metered = 0.2 / (float(sample[1].clamp(max=20 * sample[1].median()).sqrt().mean()) ** 2 + 1e-9)
    if rng.random() < 0.5:  # so that some share clips, though nobody exposes for the face of a lamp
        light = frame * max(white * simulate.exposure(sample, log_uniform(rng, 0.004, 0.3)), metered / 4)
    else:
        light = frame * metered * 2 ** rng.normal(-0.3, 1.3)

    srgb = rgb.to_srgb(light if plain else tone_map(light, white, rng))
    if rng.random() < 0.6:
        srgb = srgb + rng.uniform(0, 1.2) * rgb.luminance(srgb - blur(srgb))  # sharpening
    srgb = srgb + gaussian(rng, (1, *srgb.shape[1:])) * log_uniform(rng, 0.001, 0.02) * (1 - srgb).clamp(0, 0.3) * 3
    top = 1 if rng.random() < 0.8 else 1 - log_uniform(rng, 0.004, 0.08)  # some cameras' white stops short of 255
    srgb = srgb.clamp(0, 1) * top
    photo = rgb.from_srgb(srgb)
    truth = torch.lerp(photo, light, ((photo.amax(0) - 0.3) / 0.3).clamp(0, 1))

    opacity = torch.zeros_like(photo[:1])
    if rng.random() < 0.16:
        ink, opacity = artwork(srgb, rng)
        srgb = torch.lerp(srgb, ink, opacity)
        truth = rgb.from_srgb(srgb) if opacity.mean() > PAGE else torch.lerp(truth, rgb.from_srgb(srgb), opacity.ceil())
    return rgb.from_srgb(saved(srgb, rng)), truth, opacity


def tone_map(light: Tensor, white: float, rng: np.random.Generator) -> Tensor:
    """An S-curve that keeps the mid-tones and reaches 1 at `white`, with one maker's way with bright colours."""
    contrast = rng.uniform(1, 1.35)
    sharpness = log_uniform(rng, 1.8, 6)  # of the shoulder

    def bend(x: Tensor) -> Tensor:
        return (1 + (0.25 * (x / 0.25) ** contrast) ** -sharpness) ** (-1 / sharpness)

    def curve(x: Tensor) -> Tensor:
        return bend(x.clamp(1e-4, white)) / bend(torch.tensor(white))

    if rng.random() < 0.5:  # the sensor clips first, in its own colours, so that a bright enough colour turns white
        matrix = simulate.random_sensor(rng).matrix
        light = rgb.transform(matrix, rgb.transform(matrix.inverse(), light).clamp(max=white * rng.uniform(1, 1.5)))
    toned = curve(light)
    if rng.random() < 0.3:  # one gain for all channels keeps the hue, until the colour is faded to white
        brightest = light.amax(0, keepdim=True).clamp(min=1e-4)
        same_hue = light.clamp(min=0) / brightest * toned.amax(0)
        toned = torch.lerp(same_hue, toned, (brightest / white).clamp(max=1) ** 2)
    fading = rng.uniform(0, 0.7) * rgb.luminance(toned) ** 6 * (rng.random() < 0.4)
    return torch.lerp(toned, toned.amax(0, keepdim=True), fading)


def saved(srgb: Tensor, rng: np.random.Generator) -> Tensor:
    """Through 8 bits, and mostly through a JPEG."""
    pixels = rgb.to_bytes(srgb)
    if rng.random() < 0.75:
        file = io.BytesIO()
        quality = int(101 - log_uniform(rng, 2, 41))
        Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=int(rng.integers(3)))
        pixels = np.asarray(Image.open(file))
    return rgb.from_array(pixels)


def artwork(srgb: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """The colour and opacity of something drawn over a photo: a caption, a page or slide, or a white backdrop."""
    size = srgb.shape[1]
    kind = rng.choice(["caption", "page", "backdrop"], p=[0.6, 0.15, 0.25])
    paper = (255 if rng.random() < 0.7 else int(rng.integers(242, 255)),) * 3
    dark_slide = kind == "page" and rng.random() < 0.15
    colour = tuple(rng.integers(0, 200 if rng.random() < 0.3 else 40, 3).tolist())
    image = Image.new("RGBA", (size, size), (*(colour if dark_slide else paper), 0 if kind == "caption" else 255))
    pen = ImageDraw.Draw(image)

    if kind == "page":
        for _ in range(rng.integers(4)):  # figures and boxes
            corner = rng.uniform(0, 0.8 * size, 2)
            fill = (*rng.integers(0, 256, 3).tolist(), 255 * int(rng.random() < 0.5))
            pen.rectangle([*corner, *(corner + rng.uniform(0.03, 0.4, 2) * size)], fill)
    if kind != "backdrop":
        height = max(3, int(size * log_uniform(rng, *((0.015, 0.05) if kind == "page" else (0.035, 0.15)))))
        lines = rng.integers(1, 4) if kind == "caption" else rng.integers(2, 2 + size // (2 * height))
        shape = (min(int(lines), 14), min(36, int(1.5 * size / height)))
        letters = rng.choice(list(string.ascii_letters + " " * 10), shape)
        text = "\n".join("".join(line[: rng.integers(len(line) // 2, len(line)) + 1]) for line in letters)
        place = (size * rng.uniform(0.02, 0.3), size * rng.uniform(0.03, 0.9 if kind == "caption" else 0.3))
        ink = paper if kind == "caption" or dark_slide else colour
        outline = int(kind == "caption" and rng.random() < 0.4)
        pen.text(
            place,
            text,
            ink,
            font(height),
            spacing=int(height * rng.uniform(0.2, 1.5)),
            stroke_width=outline,
            stroke_fill="black",
        )
    layer = rgb.from_array(np.asarray(image))
    if kind != "backdrop":
        return layer[:3], layer[3:]

    points = hdr_data.lattice(size, size) / size - torch.tensor([rng.normal(0, 0.08), rng.normal(0.05, 0.1)])
    distance = (points / torch.tensor(rng.uniform(0.15, 0.45, 2)).float()).norm(p=float(rng.choice([2, 2, 8])), dim=-1)
    outside = distance - 1 + rng.uniform(0, 0.5) * scenery.clouds(size, rng, rng.uniform(0.3, 0.7))
    shadow = rng.uniform(0, 0.4) * (-6 * outside.clamp(min=0)).exp() * (5 * points[..., 1]).clamp(0, 1)
    return layer[:3] * (1 - shadow * (rng.random() < 0.5)), (outside * size / 5).clamp(0, 1)
