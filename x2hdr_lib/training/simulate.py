"""Cameras run forwards: from an HDR scene to the RAW file or JPEG that a camera would have saved.

Training needs pairs of a capture and the true scene, and simulation makes as many as we like. The results are
real files, in memory, so they go through the very code that reads a user's files. `raw_file` is all that a sensor
does to light, in eight lines; a DNG is the open format for what it measured.
"""

import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from x2hdr_lib.pictures import dng_writer, raw, rgb
from x2hdr_lib.pictures.dng_writer import RGGB, SHORT, TEXT, Tags

CAMERAS = np.array([  # XYZ to camera RGB, as published in DNG files
    [[0.6640, -0.1847, -0.0503], [-0.5238, 1.3010, 0.2474], [-0.0993, 0.1673, 0.6527]],  # Sony A7R III
    [[0.7034, -0.0804, -0.1014], [-0.4420, 1.2564, 0.2058], [-0.0851, 0.1994, 0.5758]],  # Canon EOS 6D
    [[0.8813, -0.3210, -0.1036], [-0.4703, 1.2868, 0.2021], [-0.1054, 0.1940, 0.6129]],  # Nikon D500
])  # fmt: skip
BLACK, WHITE = 512, 16383  # the raw values of no light and of too much, in 14 bits


@dataclass(frozen=True)
class Sensor:
    model: int = 0  # a row of CAMERAS
    balance: tuple[float, float, float] = (2.2, 1.0, 1.6)  # the gains that make grey grey
    shot: float = 2e-5  # the value of one electron, with sensor white at 1
    read: float = 1e-8  # the variance that the electronics add

    def sees(self, linear: Tensor) -> Tensor:
        """Rec.709 to this camera's balanced RGB."""
        return rgb.transform(raw.rec709_to_camera(CAMERAS[self.model]), linear).clamp(min=0)

    @property
    def matrix(self) -> Tensor:
        """This camera's balanced RGB to Rec.709."""
        return raw.rec709_to_camera(CAMERAS[self.model]).inverse()

    @property
    def gains(self) -> Tensor:
        return torch.tensor(self.balance).view(3, 1, 1)


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def gaussian(rng: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def random_sensor(rng: np.random.Generator) -> Sensor:
    """Light from tungsten to shade, and noise from a large sensor at its base ISO to a phone at night."""
    warmth, headroom = rng.normal(0, 0.3), rng.normal(0.8, 0.25)  # in stops: blue against red, and both against green
    balance = (max(1, 2 ** (headroom - warmth + 0.15)), 1.0, max(1, 2 ** (headroom + warmth - 0.15)))
    shot, model = log_uniform(rng, 5e-6, 4e-3), int(rng.integers(len(CAMERAS)))
    read_electrons = log_uniform(rng, 0.7, 12)
    return Sensor(model, balance, shot, (shot * read_electrons) ** 2 + 1e-9)


def exposure(linear: Tensor, clipped_share: float) -> float:
    """The gain that makes this share of the green channel clip."""
    return 1 / max(rgb.quantile(linear[1], 1 - clipped_share), 1e-12)


def raw_file(linear: Tensor, sensor: Sensor, rng: np.random.Generator) -> bytes:
    """Undo colour and white balance, keep one colour a pixel, add noise, clip, quantise, and save as a DNG."""
    light = (sensor.sees(linear) / sensor.gains).clamp(max=2).numpy()
    mosaic = np.empty(light.shape[1:], np.float32)
    for y, x in np.ndindex(2, 2):
        mosaic[y::2, x::2] = light[RGGB[y][x], y::2, x::2]
    noisy = rng.poisson(mosaic / sensor.shot) * sensor.shot + rng.normal(0, sensor.read**0.5, mosaic.shape)
    counts = np.clip(np.round(BLACK + noisy * (WHITE - BLACK)), 0, WHITE)
    return dng(counts, CAMERAS[sensor.model], sensor.balance)


def dng(counts: np.ndarray, matrix: np.ndarray, balance: tuple[float, ...], tags: Tags | None = None) -> bytes:
    """A DNG of this sensor's raw values."""
    sensor = {"Make": (TEXT, "X2HDR"), "Model": (TEXT, "Simulated sensor")}
    levels = {"BlackLevel": (SHORT, BLACK), "WhiteLevel": (SHORT, WHITE)}
    return dng_writer.encode(counts.astype(np.uint16), matrix, balance, {**sensor, **levels, **(tags or {})})


def tone_curve(linear: Tensor, strength: float) -> Tensor:
    """A camera's look: more contrast, and a roll-off below white."""
    srgb = rgb.to_srgb(linear)
    curved = torch.lerp(srgb, srgb**2 * (3 - 2 * srgb), strength)
    return rgb.from_srgb(curved) * linear.clamp(min=1)  # to_srgb cut light above white to 1, and this gives it back


def jpeg_file(linear: Tensor, quality: int = 95) -> bytes:
    """Clip at white, apply the sRGB curve, quantise to 8 bits and compress."""
    buffer = io.BytesIO()
    Image.fromarray(rgb.to_bytes(rgb.to_srgb(linear))).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def random_look(rng: np.random.Generator) -> float:
    """A strength for `tone_curve`. Half of all photos are plain sRGB."""
    return max(0.0, rng.uniform(-0.7, 0.7))


def random_photo(linear: Tensor, rng: np.random.Generator) -> Tensor:
    """The sRGB values that come back from a JPEG of this light, with some noise and some quality."""
    noisy = linear + gaussian(rng, linear.shape) * (linear * log_uniform(rng, 1e-6, 3e-4)).sqrt()
    jpeg = jpeg_file(noisy, quality=int(rng.integers(80, 101)))
    return rgb.from_array(np.asarray(Image.open(io.BytesIO(jpeg))))


def render_ldr(linear: Tensor, rng: np.random.Generator, night: bool = False) -> Tensor:
    """An ordinary sRGB photo of a scene: automatic exposure, give or take, and a soft roll-off towards white."""
    wanted = (0.03 if night else 0.17) * 2 ** rng.normal(0, 0.25)  # the geometric mean that the exposure aims at
    mean = (rgb.luminance(linear) + 1e-3 * linear.median() + 1e-12).log().mean().exp()
    exposed = linear * wanted / mean
    return rgb.to_srgb(exposed / (1 + exposed**2).sqrt())
