"""Develop a RAW file without throwing anything away. `simulate.raw_file` does the reverse, and is the easier read.

A RAW file holds one number a pixel, measured through a red, green or blue filter: the mosaic. To develop it is to
subtract the black level, multiply each colour so that grey is grey (white balance), interpolate the two missing colours
(demosaic), and convert the camera's primaries. The library LibRaw unpacks the makers' formats.

A pixel that gets too much light stops at a maximum: it clips. That is about the same raw value for all colours, but
white balance multiplies red and blue by about 2, so they clip a stop above green. Ordinary developers cut all three at
green's level to keep lamps white. We keep this headroom and note which values clipped, as evidence for the model.

`measure` does all that comes before demosaicking, and `Raw.develop` the rest.
"""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import rawpy
import torch
from torch import Tensor

from x2hdr_lib.pictures import dng, files, hdr_io, rgb, sensor
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.pictures.raw import CAMERA_RGB, LINEAR, Colour, Raw, analyse, rec709_to_camera

SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef"),
    *(".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
}
PHASE_ONE = (b"IIII", b"MMMM")  # at byte 8 of the files that LibRaw calibrates only as it develops them


def measure(source: Path | bytes) -> Raw | Capture:
    """A RAW file's mosaic, or the finished capture if there is no mosaic of red, green and blue. Safe in a thread.

    An EXR or Radiance file is taken as a RAW file that was developed to linear values.
    """
    if isinstance(source, bytes):
        return decode(source)
    if source.suffix.lower() in hdr_io.SUFFIXES:
        return replace(from_linear(hdr_io.read(source)), path=source)
    return replace(decode(files.read_picture(source)), path=source)


def develop(source: Path | bytes) -> Capture:
    """Any such file, with LibRaw's demosaicking."""
    return developed(measure(source))


def developed(measured: Raw | Capture) -> Capture:
    """With no network, and so with its noise."""
    return measured.develop() if isinstance(measured, Raw) else measured


def from_linear(linear: Tensor) -> Capture:
    """Such a file does not say what clipped. Clipping shows as a pile of equal values at a channel's maximum."""
    top = linear.amax((1, 2), keepdim=True)
    at_top = linear >= 0.999 * top
    pile, near = at_top.sum((1, 2), keepdim=True), (linear >= 0.99 * top).sum((1, 2), keepdim=True)
    is_pile = (pile >= 4) & (2 * pile > near)  # not a lone pixel, and not the top of a smooth slope
    is_flat = pile >= 0.95 * linear[0].numel()
    clips = is_pile & ~is_flat & (top >= 0.92)
    ceiling = torch.where(clips, top, top.max().clamp(min=1))
    return Capture(linear, (at_top & clips).half(), ceiling, noise=sensor.estimate_noise(linear[1, ::2, ::2]))


def open_header(source: Path | bytes) -> rawpy.RawPy:
    libraw = rawpy.RawPy()
    try:
        libraw.open_buffer(io.BytesIO(source if isinstance(source, bytes) else files.read_picture(source)))
    except rawpy.LibRawError as error:
        raise ValueError("not a RAW file that LibRaw knows, or damaged, or under 22 pixels a side") from error
    files.check_size(libraw.sizes.raw_height, libraw.sizes.raw_width)
    return libraw


def unpacked(data: bytes) -> rawpy.RawPy:
    libraw = open_header(data)
    try:
        libraw.unpack()
    except rawpy.LibRawFileUnsupportedError as error:
        raise ValueError("LibRaw lacks its compression: convert it to an ordinary DNG") from error
    except rawpy.LibRawError as error:
        raise ValueError("the RAW data are damaged or cut off") from error
    return libraw


@files.decoding()
def decode(data: bytes) -> Raw | Capture:
    if (file := dng.parse(data)) and file.is_ordinary:
        return file.measure(unpacked(data).raw_image if file.needs_libraw else file.pixels())
    with unpacked(data) as libraw:
        # Some decoders repeat the last row of a cut-off file. A real sensor's rows never repeat, unless all clipped.
        end = libraw.raw_image_visible[-4:]
        if not file and (end == end[0]).all() and end.min() < libraw.white_level / 2:
            raise ValueError("the RAW data are damaged or cut off")
        return measure_open(libraw, uncalibrated=data[8:12] in PHASE_ONE)


def measure_open(libraw: rawpy.RawPy, uncalibrated: bool = False) -> Raw | Capture:
    """By what LibRaw knows of the file."""
    balance, daylight = white_balances(libraw)
    if (matrix := camera_matrix(libraw)) is None:
        return converted(libraw, balance)
    colour = Colour(balance, daylight, matrix)
    sizes = libraw.sizes
    is_grid = sizes.pixel_aspect == 1 and libraw.raw_image_visible.shape[:2] == (sizes.height, sizes.width)
    is_usual = libraw.raw_pattern is None or len(libraw.raw_pattern) in (2, 6)  # none, Bayer's or X-Trans
    if uncalibrated or not (is_grid and is_usual):  # LibRaw stretches oblong pixels and turns a diagonal mosaic
        pixels = rgb.from_array(libraw.postprocess(user_wb=[*balance, balance[1]], **CAMERA_RGB)).numpy()
        return analyse(pixels * (balance.max() / balance).astype(np.float32)[:, None, None], None, colour)
    return analyse(*sensor_samples(libraw), colour, sizes.flip)


def sensor_samples(libraw: rawpy.RawPy) -> tuple[np.ndarray, np.ndarray | None]:
    """The samples and pattern of sensor.py."""
    values, colours = libraw.raw_image_visible, libraw.num_colors
    black, white = np.array(libraw.black_level_per_channel), np.array([libraw.white_level])
    if libraw.raw_pattern is None or colours == 1:
        values = np.atleast_3d(values)[..., :colours]
        return sensor.normalise(values, black[None, None, :colours], white.repeat(colours)), None
    pattern = np.roll(libraw.raw_pattern, (-libraw.sizes.top_margin, -libraw.sizes.left_margin), (0, 1))
    samples = sensor.normalise(values[..., None], black[pattern][..., None], white)
    return samples, np.where(pattern == colours, 1, pattern)  # Bayer's second green is numbered 3


def white_balances(libraw: rawpy.RawPy) -> tuple[np.ndarray, np.ndarray]:
    """The gains as shot and for daylight, scaled so that the smallest, usually green's, is 1."""
    daylight = np.array(libraw.daylight_whitebalance[: libraw.num_colors])
    daylight = daylight / daylight.min() if daylight.min() > 0 else np.ones(libraw.num_colors)
    as_shot = np.array(libraw.camera_whitebalance[: libraw.num_colors])
    return as_shot / as_shot.min() if as_shot.min() > 0 else daylight, daylight


def camera_matrix(libraw: rawpy.RawPy) -> Tensor | None:
    """From balanced camera RGB to Rec.709: the file's own matrix, or the one in LibRaw's table."""
    if libraw.num_colors == 3 and libraw.color_matrix.any():
        return torch.from_numpy(libraw.color_matrix[:, :3].copy())
    if libraw.num_colors == 3 and libraw.rgb_xyz_matrix.any():
        return rec709_to_camera(libraw.rgb_xyz_matrix[:3]).inverse()
    return None


def converted(libraw: rawpy.RawPy, balance: np.ndarray) -> Capture:
    """Not an RGB sensor that we know: LibRaw converts its one, three or four colours, and rebuilds partial clipping."""
    samples, pattern = sensor_samples(libraw)
    white = float((sensor.clip_levels(samples, pattern) * balance).min())
    gains = [*balance, *[balance[1 % len(balance)]] * (4 - len(balance))]  # LibRaw wants four: R, G, B, G
    linear = rgb.from_array(libraw.postprocess(highlight_mode=5, user_wb=gains, **LINEAR)).expand(3, -1, -1)
    linear = linear * float(balance.max())
    clipped = (linear.amin(0) >= 0.995 * white).half().expand(3, -1, -1)
    return Capture(linear, clipped, torch.full((3, 1, 1), white), noise=sensor.green_noise(samples, pattern))
