"""Write a DNG, the open format for what a sensor measured. It is a TIFF, with tags that say what its values mean."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tifffile

BYTE, TEXT, SHORT, LONG, RATIO, BLOB, SIGNED_RATIO = 1, 2, 3, 4, 5, 7, 10  # TIFF's types
RGGB = ((0, 1), (1, 2))  # Bayer's mosaic: the colour that each pixel of a 2x2 cell measures
Tags = Mapping[str, tuple[int, Any] | None]  # a tag's name, to its type and values, or to None to leave it out


def encode(values: np.ndarray, xyz_to_camera: np.ndarray, balance: Sequence[float], tags: Tags, **layout: Any) -> bytes:
    """An RGGB mosaic (H, W) or camera RGB (H, W, 3), as uint16 or as floats with white at 1.

    `balance` is the gains that make grey grey. `layout` is for tifffile: compression, predictor, tile.
    """
    entries: dict[str, Any] = {
        "DNGVersion": (BYTE, [1, 4, 0, 0]),
        "UniqueCameraModel": (TEXT, "X2HDR"),
        "ColorMatrix1": (SIGNED_RATIO, xyz_to_camera),
        "CalibrationIlluminant1": (SHORT, 21),  # D65
        "AsShotNeutral": (RATIO, 1 / np.array(balance)),  # the raw colour of white
    }
    if values.ndim == 2:
        entries |= {"CFARepeatPatternDim": (SHORT, [2, 2]), "CFAPattern": (BYTE, RGGB)}
    extra: Any = [tiff_tag(name, *entry) for name, entry in {**entries, **tags}.items() if entry]
    layout |= {"photometric": "cfa"} if values.ndim == 2 else {"photometric": "linear_raw", "planarconfig": "contig"}
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, extratags=extra, metadata=None, software="X2HDR", **layout)
    return buffer.getvalue()


def tiff_tag(name: str, kind: int, values: Any) -> tuple[int, int, int, Any]:
    """The (number, type, count, values) that tifffile takes."""
    number = tifffile.TIFF.TAGS[name]
    if isinstance(values, str | bytes):
        data = values.encode() if isinstance(values, str) else values
        return number, kind, len(data), data
    numbers = np.ravel(values).tolist()
    if kind not in (RATIO, SIGNED_RATIO):
        return number, kind, len(numbers), numbers
    denominator = min(10**6, int(2**31 / (max(map(abs, numbers)) + 1)))  # both halves of a ratio have 32 bits
    return number, kind, len(numbers), [half for v in numbers for half in (round(v * denominator), denominator)]
