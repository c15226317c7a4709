"""What a pixel's three numbers mean, and the arithmetic on them that every other module shares.

A picture is a float32 tensor of shape (3, H, W), and a batch is (B, 3, H, W). `linear` values are proportional to
light. An ordinary photo holds `srgb` values instead: cut off at white, and bent by a curve that gives the shadows more
of its 256 levels. Which red, green and blue are meant is set by the primaries. They are those of ordinary screens,
Rec.709, unless a name or comment says otherwise, and a 3x3 matrix converts linear values from one set to another.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MIDDLE_GREY = 0.18  # the share of white that looks half as bright


def luminance(linear: Tensor) -> Tensor:
    """How bright the eye finds each pixel: (..., 3, H, W) to (..., 1, H, W)."""
    red, green, blue = linear.split(1, dim=-3)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def to_srgb(linear: Tensor) -> Tensor:
    linear = linear.clamp(0, 1)
    return torch.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def from_srgb(srgb: Tensor) -> Tensor:
    return torch.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def transform(matrix: Tensor, picture: Tensor) -> Tensor:
    """Multiply every pixel by a 3x3 matrix."""
    return (matrix.to(picture) @ picture.flatten(1)).view(picture.shape)


def resize(picture: Tensor, size: Sequence[int], antialias: bool = True, mode: str = "bilinear") -> Tensor:
    """To this (height, width). Bilinear never overshoots, which beside a sun would give a black or blinding ring."""
    return F.interpolate(picture[None], tuple(size), mode=mode, antialias=antialias)[0]


def fit(size: Sequence[int], pixels: int) -> tuple[int, int]:
    """The (height, width) with the aspect of `size` and about `pixels` pixels."""
    scale = math.sqrt(pixels / (size[0] * size[1]))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def shrunk(picture: Tensor, pixels: int) -> Tensor:
    """With at most about this many pixels."""
    return resize(picture, fit(picture.shape[1:], pixels)) if picture[0].numel() > pixels else picture


def at_most(picture: Tensor, longest: int) -> Tensor:
    """With no side longer than this."""
    scale = longest / max(picture.shape[1:])
    return resize(picture, [max(1, round(side * scale)) for side in picture.shape[1:]]) if scale < 1 else picture


def quantile(values: Tensor, share: float) -> float:
    return float(np.quantile(values.cpu().numpy(), share))  # torch.quantile stops at 16 million values


def from_array(pixels: np.ndarray) -> Tensor:
    """(H, W, C), as file libraries hold pictures, to (C, H, W). Integers are scaled to [0, 1]."""
    picture = torch.from_numpy(np.array(pixels.transpose(2, 0, 1), dtype=np.float32, order="C"))
    return picture.div_(np.iinfo(pixels.dtype).max) if pixels.dtype.kind == "u" else picture


def from_signed(picture: Tensor) -> Tensor:
    """A network's [-1, 1] to [0, 1]."""
    return (picture.clamp(-1, 1) + 1) / 2


def to_bytes(srgb: Tensor) -> np.ndarray:
    """(3, H, W) in [0, 1] to 8-bit (H, W, 3)."""
    return (srgb * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()


# Other primaries, which some files declare. A first reading can skip this.

REC709 = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06, 0.3127, 0.3290)  # x and y of red, green, blue and white
REC2020 = (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, 0.3127, 0.3290)
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


def to_xyz(chromaticities: Sequence[float]) -> np.ndarray:
    """The matrix from RGB with these primaries and white to CIE XYZ, the standard in which all colours are defined."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    xyz = np.stack([x, y, 1 - x - y])  # columns: red, green, blue, white
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3] / y[3])


def to_rec709(chromaticities: Sequence[float]) -> Tensor:
    """The matrix from RGB with these primaries to Rec.709. White stays white, by Bradford's adaptation."""
    source, target = to_xyz(chromaticities), to_xyz(REC709)
    if not np.allclose(source, np.eye(3), atol=1e-2):  # XYZ itself is absolute: it has no white to adapt from
        gain = (BRADFORD @ target.sum(1)) / (BRADFORD @ source.sum(1))
        source = np.linalg.inv(BRADFORD) @ np.diag(gain) @ BRADFORD @ source
    return torch.from_numpy(np.linalg.solve(target, source)).float()
