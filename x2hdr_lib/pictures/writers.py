"""The pixels of each output format, through its library. `export.py` decides what goes into them."""

import io
import math
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np
import tifffile
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

import pu21
from x2hdr_lib.pictures import dng_writer, jpeg, render, rgb
from x2hdr_lib.pictures.ultra_hdr import OFFSET, GainMap

Renditions = Callable[[slice], tuple[np.ndarray, np.ndarray]]  # from rows to their linear SDR and HDR, (3, rows, W)
TO_REC2020 = np.linalg.solve(rgb.to_xyz(rgb.REC2020), rgb.to_xyz(rgb.REC709)).astype(np.float32)
TURN = Image.Transpose
TO_STORED = {  # from upright to how a JPEG with this EXIF orientation holds its pixels
    2: TURN.FLIP_LEFT_RIGHT,
    3: TURN.ROTATE_180,
    4: TURN.FLIP_TOP_BOTTOM,
    5: TURN.TRANSPOSE,
    6: TURN.ROTATE_90,
    7: TURN.TRANSVERSE,
    8: TURN.ROTATE_270,
}


def transform(matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
    """As rgb.transform, but a matrix library would start threads, which for a few rows cost more than they save."""
    return np.einsum("ij,jhw->ihw", matrix, x)


def fill(pixels: np.ndarray, planes: np.ndarray) -> None:
    """(3, rows, W) into (rows, W, 3). NumPy is far quicker at this one plane at a time."""
    for channel, plane in enumerate(planes):
        pixels[..., channel] = plane


def interleaved(size: tuple[int, int], dtype: type, planes: Callable[[slice], np.ndarray]) -> np.ndarray:
    pixels: np.ndarray = np.empty((*size, 3), dtype)
    for rows in render.bands(*size):
        fill(pixels[rows], planes(rows))
    return pixels


def code_table(curve: Callable[[Tensor], Tensor], bits: int = 8) -> render.Table:
    """From linear values to whole codes, by a curve that gives 0 to 1."""
    dtype = np.uint8 if bits == 8 else np.uint16
    return render.Table(lambda x: (curve(torch.from_numpy(x)).clamp(0, 1) * (2**bits - 1)).round().numpy(), dtype)


def icc_profile(matrix: Tensor, linear: bool) -> bytes:
    """For the RGB that `matrix` takes to Rec.709, with sRGB's curve or none."""
    xyz = rgb.to_xyz(rgb.REC709) @ matrix.double().numpy()
    primaries = [v for colour in xyz.T for v in (*colour[:2] / colour.sum(), 1)]
    curve = {"gamma": 1.0} if linear else {"transferfunction": rgb.from_srgb(torch.linspace(0, 1, 1024)).numpy()}
    profile = imagecodecs.cms_profile("rgb", primaries=primaries, whitepoint=[*rgb.REC709[6:], 1], **curve)
    return profile[:24] + bytes([7, 208, 0, 1, 0, 1]) + bytes(6) + profile[36:]  # a fixed date, so that files repeat


def compress(pixels: np.ndarray, quality: int, matrix: Tensor | None = None) -> bytes:
    """A JPEG in sRGB, or with a profile for the primaries that `matrix` takes to Rec.709."""
    if max(pixels.shape) > 65500:
        raise ValueError("a JPEG's sides end at 65500 pixels: choose another format")
    data = bytes(imagecodecs.jpeg_encode(pixels, quality, subsampling="444"))
    if matrix is None:
        return data
    start, rest = jpeg.stripped(data)
    return start + jpeg.segment(jpeg.APP2, jpeg.ICC + b"\1\1" + icc_profile(matrix, linear=False)) + rest


def gains(sdr: np.ndarray, hdr: np.ndarray) -> np.ndarray:
    gain = hdr + OFFSET
    gain /= sdr + OFFSET
    return gain


def gain_range(renditions: Renditions, height: int, peak: float) -> tuple[float, float]:
    """The stops of codes 0 and 255, from the peak and a sample of rows. A gain of 1 falls on a whole code."""
    rows = range(0, height, max(1, height // 128))
    found = np.array([(g.min(), g.max()) for g in (gains(*renditions(slice(r, r + 1))) for r in rows)])
    low = math.log2(min(1.0, float(found.min())))
    high = math.log2(max(2.0, peak, float(found.max())))
    step = (high - low) / 254
    low = math.floor(low / step) * step
    return low, low + 255 * step


def gain_map(
    renditions: Renditions, size: tuple[int, int], peak: float, base: np.ndarray | None, orientation: int = 1
) -> GainMap:
    """At full size and in colour, so that lamps keep their edges and hues. The SDR goes into `base`, if given."""
    low, high = gain_range(renditions, size[0], peak)
    to_code = code_table(lambda gain: (gain.log2() - low) / (high - low))
    to_srgb = code_table(rgb.to_srgb)
    codes = np.empty((*size, 3), np.uint8)
    brightest = 1.01  # a capacity must be above 0
    for rows in render.bands(*size):
        sdr, hdr = renditions(rows)
        fill(codes[rows], to_code(gains(sdr, hdr)))
        brightest = max(brightest, float(hdr.max()))
        if base is not None:
            fill(base[rows], to_srgb(sdr))
    if orientation in TO_STORED:
        codes = np.asarray(Image.fromarray(codes).transpose(TO_STORED[orientation]))
    return GainMap(compress(codes, 95), np.array([0, math.log2(brightest)]), np.array([[low, high, 1, OFFSET, OFFSET]]))


def avif(hdr: Callable[[slice], np.ndarray], size: tuple[int, int], matrix: Tensor, comment: str) -> bytes:
    """10-bit PQ in Rec.2020. `matrix` takes what `hdr` gives to Rec.709."""
    to_pq = code_table(lambda x: pu21.pq_encode(x * render.WHITE_NITS), bits=10)
    to_rec2020 = TO_REC2020 @ matrix.numpy()
    codes = interleaved(size, np.uint16, lambda rows: to_pq(transform(to_rec2020, hdr(rows))))
    colours: dict[str, Any] = {"primaries": 9, "transfer": 16, "matrix": 9}  # Rec.2020 and PQ, in ITU-T H.273
    full = imagecodecs.AVIF.PIXEL_FORMAT.YUV444
    data = imagecodecs.avif_encode(codes, 90, speed=9, bitspersample=10, pixelformat=full, numthreads=1, **colours)
    return b"".join([data, (len(comment) + 8).to_bytes(4), b"free", comment.encode()])  # a box that readers skip


def tiff(linear: np.ndarray, tags: dng_writer.Tags, comment: str) -> bytes:
    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer,
        interleaved(linear.shape[1:], np.float32, lambda rows: linear[:, rows]),
        photometric="rgb",
        planarconfig="contig",
        iccprofile=icc_profile(torch.eye(3), linear=True),
        extratags=[(*dng_writer.tiff_tag(name, *entry), True) for name, entry in tags.items() if entry],
        description=comment,
        software="X2HDR",
        metadata=None,
    )
    return buffer.getvalue()


def dng(linear: np.ndarray, peak: float, gain: float, tags: dng_writer.Tags, comment: str) -> bytes:
    """Developers cut off what is below 0 or above the white level. So it is Rec.2020, with a level above the peak."""
    stops = min(math.ceil(math.log2(max(1.05 * peak, 1))), 31)
    pixels = interleaved(linear.shape[1:], np.float32, lambda rows: transform(TO_REC2020, linear[:, rows]))
    own = {
        "Make": (dng_writer.TEXT, "X2HDR"),  # with the camera's name, developers would apply its colour profile
        "Model": (dng_writer.TEXT, "Linear Rec.2020"),
        "NewSubfileType": (dng_writer.LONG, 0),  # the picture itself, and no preview
        "DNGBackwardVersion": (dng_writer.BYTE, [1, 4, 0, 0]),  # the first with floats
        "WhiteLevel": (dng_writer.LONG, [2**stops] * 3),
        "BaselineExposure": (dng_writer.SIGNED_RATIO, stops + math.log2(gain)),
        "ExposureBiasValue": (dng_writer.SIGNED_RATIO, -stops),  # darktable makes up for this, and not for the last
    }
    from_xyz = np.linalg.inv(rgb.to_xyz(rgb.REC2020))
    return dng_writer.encode(pixels, from_xyz, (1, 1, 1), {**tags, **own}, description=comment)


def png(srgb: Tensor, comment: str = "") -> bytes:
    buffer = io.BytesIO()
    chunks = PngImagePlugin.PngInfo()
    if comment:
        chunks.add_text("Comment", comment)
    Image.fromarray(rgb.to_bytes(srgb)).save(buffer, "PNG", compress_level=1, pnginfo=chunks)
    return buffer.getvalue()
