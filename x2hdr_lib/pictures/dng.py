"""Read a DNG as its specification says. LibRaw unpacks most DNGs' pixels, but passes over much of what they mean.

A DNG is a TIFF. Its tags give the black level of every pixel, the part of the sensor that is the picture, the lens's
shading, and the camera's colour under two kinds of light. Phones and drones rely on all of them.
"""

import io
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile
import torch
from torch import Tensor

from x2hdr_lib.pictures import dng_opcodes, files, rgb, sensor
from x2hdr_lib.pictures.capture import FLIPS, Capture
from x2hdr_lib.pictures.raw import Colour, Raw, analyse, rec709_to_camera

VERSION_TAG = (b"\x12\xc6\1\0\4\0\0\0", b"\xc6\x12\0\1\0\0\0\4")  # the entry that marks a DNG, in either byte order
MOSAIC, LINEAR_RAW = 32803, 34892  # photometric interpretations
UNCOMPRESSED, LOSSLESS_JPEG, DEFLATE, LOSSY_JPEG, JPEG_XL = 1, 7, 8, 34892, 52546
KELVIN = {  # of EXIF's light sources
    **{1: 5500, 2: 4150, 3: 2850, 4: 5500, 9: 5500, 10: 6500, 11: 7500, 12: 6400, 13: 5050, 14: 4150},
    **{15: 3525, 16: 2925, 17: 2850, 18: 4870, 19: 6770, 20: 5500, 21: 6500, 22: 7500, 23: 5000, 24: 3200},
}
D65 = np.array(rgb.REC709[6:])


def parse(data: bytes) -> "Dng | None":
    """None for a file of another kind."""
    return Dng(data) if data.startswith((b"II*\0", b"MM\0*")) and VERSION_TAG[data[:1] == b"M"] in data else None


class Dng:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.first: Any = tifffile.TiffFile(io.BytesIO(data)).pages.first  # often a preview; it has the colour tags
        pages = [self.first, *(self.first.pages or ())]
        self.page: Any = next((p for p in pages if not p.subfiletype and p.photometric in (MOSAIC, LINEAR_RAW)), None)
        if self.page is None:
            raise ValueError("damaged or cut off: this DNG holds no RAW picture")
        page = self.page
        files.check_size(page.imagelength, page.imagewidth)
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > len(data):
            raise ValueError("the RAW data are damaged or cut off")
        if page.compression not in (UNCOMPRESSED, LOSSLESS_JPEG, DEFLATE, LOSSY_JPEG):
            name = "JPEG XL" if page.compression == JPEG_XL else f"number {page.compression:d}"
            raise ValueError(f"its compression, {name}, is not supported: save it as an ordinary DNG")
        self.is_mosaic = page.photometric == MOSAIC
        self.is_float = page.sampleformat == tifffile.SAMPLEFORMAT.IEEEFP
        if self.is_mosaic and self.is_float:
            raise ValueError("a floating-point mosaic is not supported: save it as a linear, demosaicked DNG")
        self.needs_libraw = page.compression in (UNCOMPRESSED, LOSSLESS_JPEG) and not self.is_float

    def numbers(self, name: str, default: Any = ()) -> np.ndarray:
        """A tag's values, as floats. They come from its bytes, since tifffile drops half of a long list of ratios."""
        tag = self.page.tags.get(name) or self.first.tags.get(name)
        if tag is None:
            return np.ravel(default).astype(float)
        parts, kind = list(tifffile.TIFF.DATA_FORMATS[tag.dtype])  # such as "2I" for a ratio
        values = np.frombuffer(self.data, self.first.parent.byteorder + kind, tag.count * int(parts), tag.valueoffset)
        return values[::2] / np.where(values[1::2], values[1::2], 1) if parts == "2" else values.astype(float)

    def integers(self, name: str, default: Any = ()) -> list[int]:
        return [round(number) for number in self.numbers(name, default)]

    @property
    def is_ordinary(self) -> bool:
        """Grey, or RGB with a matrix, on a square grid. Any other DNG is left to LibRaw."""
        channels = self.page.samplesperpixel
        if self.integers("CFALayout", 1) != [1] or np.ptp(self.numbers("DefaultScale", 1)):
            return False
        if self.is_mosaic:
            is_rgb = channels == 1 and set(self.integers("CFAPattern")) == {0, 1, 2}
            return is_rgb and self.integers("CFARepeatPatternDim") in ([2, 2], [6, 6]) and self.has_matrix(1)
        return channels == 1 or (channels == 3 and self.has_matrix(1))

    def has_matrix(self, number: int) -> bool:
        matrix = self.numbers(f"ColorMatrix{number}")
        return matrix.size == 9 and bool(matrix.any())

    def pixels(self) -> np.ndarray:
        """The raw values, in the encodings that LibRaw lacks or gets wrong."""
        values = self.page.asarray(maxworkers=1)
        values = np.moveaxis(values, 0, -1) if self.page.axes.startswith("S") else values
        if self.is_float:
            return np.nan_to_num(values, posinf=values.max(initial=1, where=np.isfinite(values)), neginf=0)
        table = self.numbers("LinearizationTable").astype(np.float32)
        return table.take(values, mode="clip") if table.size else values

    def measure(self, values: np.ndarray) -> Raw | Capture:
        """From the whole sensor's linearised values."""
        top, left, bottom, right = self.integers("ActiveArea", (0, 0, *values.shape[:2]))
        samples = self.normalised(np.atleast_3d(values)[top:bottom, left:right, : self.page.samplesperpixel])
        del values
        size = samples.shape[1:]
        period = self.integers("CFARepeatPatternDim")
        pattern = np.reshape(self.integers("CFAPattern"), period) if self.is_mosaic else None
        before, after = (dng_opcodes.parse(self.page.tags.valueof(f"OpcodeList{n}", b"")) for n in (2, 3))
        dng_opcodes.map_polynomials(before, samples)

        left, top = self.integers("DefaultCropOrigin", (0, 0))
        width, height = self.integers("DefaultCropSize", size[::-1])
        samples = samples[:, top : top + height, left : left + width]
        if min(samples.shape[1:]) < (22 if self.is_mosaic else 1):
            raise ValueError("its picture is empty, or a mosaic of under 22 pixels a side")
        shading = dng_opcodes.shading(before, after, pattern, size, (top, left, *samples.shape[1:]))
        pattern = None if pattern is None else np.roll(pattern, (-top, -left), (0, 1))

        colour = Colour(np.ones(3), np.ones(3), torch.eye(3))
        if self.is_mosaic or len(samples) == 3:
            colour = self.colour()
        else:
            samples = samples.repeat(3, axis=0)
        flip = FLIPS.get(self.first.tags.valueof("Orientation"), 0)
        if not self.is_float or (peak := float(samples.max())) <= 1:
            return analyse(samples, pattern, colour, flip, shading)
        # Floats can go past the declared white, and then nothing clipped. They are read far below it, and scaled back.
        scale = 2 * peak * float(colour.balance.max())
        dim: Any = analyse(samples / scale, None, colour, flip, shading)
        linear = dim.linear.mul_(scale)
        return replace(dim, linear=linear, ceiling=linear.max().expand(3, 1, 1), noise=None)

    def normalised(self, values: np.ndarray) -> np.ndarray:
        """Black is a small repeating pattern, plus a value for each row and one for each column."""
        height, width, channels = values.shape
        cell = (*self.integers("BlackLevelRepeatDim", (1, 1)), channels)
        if max(cell) > 64:
            raise ValueError("damaged: its pattern of black levels is too large")
        black = np.resize(self.numbers("BlackLevel", 0), cell)
        white = self.numbers("WhiteLevel", 1 if self.is_float else 2**self.page.bitspersample - 1)
        white = white if len(white) == channels else np.full(channels, white.min())
        by_row, by_column = self.numbers("BlackLevelDeltaV", 0), self.numbers("BlackLevelDeltaH", 0)
        black = black + by_row.max() + by_column.max()  # the scale is set by the highest black
        samples = sensor.normalise(values, black, white)
        for deltas, shape in ((by_row, (height, 1)), (by_column, (1, width))):
            if np.ptp(deltas):
                samples -= np.resize(deltas - deltas.max(), shape) / (white - black.max((0, 1)))[:, None, None]
        return samples

    def xyz_to_camera(self, white: np.ndarray) -> np.ndarray:
        """Under a light of this (x, y). Two calibrations are blended by the inverse of its colour temperature."""
        first, second = (KELVIN.get(self.integers(f"CalibrationIlluminant{n}", 0)[0]) for n in (1, 2))
        share = 0.0
        if first and second and first != second and self.has_matrix(2):
            n = np.clip((white[0] - 0.3320) / max(white[1] - 0.1858, 1e-3), -1, 1.2)
            kelvin = np.polyval([-449, 3525, -6823.3, 5520.33], n)  # McCamy's formula
            share = float(np.clip((1 / kelvin - 1 / first) / (1 / second - 1 / first), 0, 1))

        def blend(name: str) -> np.ndarray:
            one, two = (self.numbers(f"{name}{n}", np.eye(3)).reshape(3, 3) for n in (1, 2))
            return one + share * (two - one)

        signature = (
            self.first.tags.valueof
        )  # a single camera's calibration holds only with the matrices it was made for
        fits = signature("CameraCalibrationSignature") == signature("ProfileCalibrationSignature")
        calibration = blend("CameraCalibration") if fits else np.eye(3)
        return np.diag(self.numbers("AnalogBalance", (1, 1, 1))) @ calibration @ blend("ColorMatrix")

    def colour(self) -> Colour:
        """The file gives the light as the camera's RGB or as (x, y). Daylight stands in if it gives neither."""

        def seen(white: np.ndarray) -> np.ndarray:
            return self.xyz_to_camera(white) @ np.append(white, 1 - white.sum())

        neutral = self.numbers("AsShotNeutral")
        if neutral.size != 3 or neutral.min() <= 0:
            neutral = seen(self.numbers("AsShotWhiteXY", D65))
        if not neutral.min() > 1e-3 * neutral.max() > 0:
            raise ValueError("damaged: its white balance is impossible")
        daylight = seen(D65) if seen(D65).min() > 0 else neutral
        return Colour(neutral.max() / neutral, daylight.max() / daylight, self.matrix(neutral))

    def matrix(self, neutral: np.ndarray) -> Tensor:
        """From balanced camera RGB to Rec.709."""
        if not self.has_matrix(2):  # as for the makers' own formats, which have one matrix too
            return rec709_to_camera(self.xyz_to_camera(D65)).inverse()
        white = D65
        for _ in range(10):  # the matrix depends on the light, and the light's (x, y) on the matrix
            to_xyz = np.linalg.inv(self.xyz_to_camera(white))
            white = (to_xyz @ neutral)[:2] / (to_xyz @ neutral).sum()
        return rgb.to_rec709([*(to_xyz / to_xyz.sum(0))[:2].T.ravel(), *white])
