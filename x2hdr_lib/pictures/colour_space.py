"""What a photo's codes mean: the curve that leads back to linear light, and which red, green and blue they are.

A file says so with an ICC profile, with CICP (two numbers from ITU-T H.273), with a PNG's gAMA and cHRM chunks, or in
its EXIF. One that says nothing is sRGB.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import imagecodecs
import numpy as np
import torch
from torch import Tensor

import pu21
from x2hdr_lib.pictures import exif, rgb
from x2hdr_lib.pictures.render import WHITE_NITS

D65 = rgb.REC709[6:]
ADOBE_RGB = (0.64, 0.33, 0.21, 0.71, 0.15, 0.06, *D65)
P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
PRIMARIES = {  # by their CICP number; 2 is "unspecified"
    **dict.fromkeys((1, 2), rgb.REC709),
    5: (0.64, 0.33, 0.29, 0.60, 0.15, 0.06, *D65),
    **dict.fromkeys((6, 7), (0.63, 0.34, 0.31, 0.595, 0.155, 0.07, *D65)),
    9: rgb.REC2020,
    11: (*P3, 0.314, 0.351),
    12: (*P3, *D65),
}
PQ, HLG = 16, 18  # the CICP numbers of HDR television's two curves
POWERS = {4: 2.2, 5: 2.8, 8: 1.0}
LIKE_SRGB = (1, 2, 6, 13, 14, 15)  # viewers show a still picture with a video camera's curve as sRGB


@dataclass
class Space:
    linearise: Callable[[Tensor], Tensor] = rgb.from_srgb  # (3, H, W) in [0, 1] to linear light, with white at 1
    matrix: Tensor = field(default_factory=lambda: torch.eye(3))  # from these primaries to Rec.709
    mixes_channels: bool = False  # if not, a table for each channel can stand in for `linearise`
    is_hdr: bool = False


def declared(info: Mapping[Any, Any], cicp: tuple[int, int] | None, is_grey: bool) -> Space:
    """From Pillow's `info`, and the (primaries, curve) of CICP, which go before all else."""
    profile = info.get("icc_profile") or b""
    if cicp:
        return from_cicp(*cicp)
    if profile[16:20] == (b"GRAY" if is_grey else b"RGB "):
        return from_profile(profile)
    if "srgb" in info:
        return Space()
    tags = exif.read(info.get("exif", b"").removeprefix(b"Exif\0\0"))
    if tags.get("ColorSpace") == (65535,) and tags.get("InteropIndex") == "R03":  # how cameras mark Adobe RGB
        return Space(power(563 / 256), rgb.to_rec709(ADOBE_RGB))
    white_first, gamma = info.get("chromaticity"), info.get("gamma")
    matrix = rgb.to_rec709(np.roll(white_first, -2).tolist()) if white_first and all(white_first[:2]) else torch.eye(3)
    # Old programs mark sRGB by its primaries and a gamma of 2.2.
    is_srgb = not gamma or (abs(gamma - 1 / 2.2) < 0.01 and torch.allclose(matrix, torch.eye(3), atol=0.01))
    return Space(rgb.from_srgb if is_srgb else power(1 / info["gamma"]), matrix)


def power(exponent: float) -> Callable[[Tensor], Tensor]:
    return lambda encoded: encoded**exponent


def from_cicp(primaries: int, curve: int) -> Space:
    if primaries not in PRIMARIES or curve not in (PQ, HLG, *POWERS, *LIKE_SRGB):
        raise ValueError(f"its colour space, CICP primaries {primaries} with curve {curve}, is not supported")
    matrix = rgb.to_rec709(PRIMARIES[primaries])
    if curve == PQ:
        return Space(lambda encoded: pu21.pq_decode(encoded) / WHITE_NITS, matrix, is_hdr=True)
    if curve == HLG:
        return Space(lambda encoded: from_hlg(encoded, matrix), matrix, mixes_channels=True, is_hdr=True)
    return Space(power(POWERS[curve]) if curve in POWERS else rgb.from_srgb, matrix)


def from_hlg(encoded: Tensor, matrix: Tensor) -> Tensor:
    """As the reference screen of 1000 cd/m2 shows it (ITU-R BT.2100), which puts a code of 0.75 at white."""
    scene = torch.where(encoded <= 0.5, encoded**2 / 3, (((encoded - 0.55991073) / 0.17883277).exp() + 0.28466892) / 12)
    return scene * rgb.luminance(rgb.transform(matrix, scene)).clamp(min=0) ** 0.2 * (1000 / WHITE_NITS)


def from_profile(profile: bytes) -> Space:
    if (cicp := re.search(rb"cicp\0{4}(..)", profile, re.S)) and cicp[1][1] in (PQ, HLG):
        return from_cicp(*cicp[1])  # the profile's own curves give only a version for ordinary screens
    x, y = np.reshape(rgb.REC709, (4, 2)).T
    primaries = np.stack([x, y, np.ones(4)], axis=1).ravel().tolist()
    target = imagecodecs.cms_profile("rgb", primaries=primaries[:9], whitepoint=primaries[9:], gamma=1.0)
    kind = "gray" if profile[16:20] == b"GRAY" else "rgb"

    def to_rec709(encoded: Tensor) -> Tensor:
        values = (encoded[0] if kind == "gray" else encoded.permute(1, 2, 0)).contiguous().numpy()
        converted = imagecodecs.cms_transform(values, profile, target, colorspace=kind, outcolorspace="rgb", intent=1)
        return rgb.from_array(converted)

    matrix = torch.eye(3) if kind == "gray" else to_rec709(torch.eye(3)[:, None])[:, 0]
    inverse = matrix.inverse()
    has_table = b"A2B0" in profile  # a table of all colours, in place of three curves and a matrix
    return Space(lambda encoded: rgb.transform(inverse, to_rec709(encoded)), matrix, mixes_channels=has_table)
