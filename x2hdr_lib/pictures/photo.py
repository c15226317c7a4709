"""Read an ordinary photo as a measurement of light: upright, linear, and with a mask of what reached white.

A photo's values are bent by a curve: sRGB's, or the one in the ICC profile that the file carries. Undoing it gives
linear values up to 1. They stay in the photo's own primaries, since those are the channels that clipped. Some phones
store a second picture in the JPEG, a gain map, that says how much brighter each pixel really was. Then that is used.
"""

import io
import re
import warnings
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import torch
from PIL import Image, ImageCms, UnidentifiedImageError
from torch import Tensor

from x2hdr_lib.pictures import files, rgb
from x2hdr_lib.pictures.capture import FLIPS, Capture, upright

SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp"}
BITS, COLOUR_SPACE, ORIENTATION, CHANNELS, PLANAR, NUMBER_FORMAT = 258, 262, 274, 277, 284, 339  # TIFF and EXIF tags
Image.MAX_IMAGE_PIXELS = None  # files.check_size sets the limit


def clip_mask(srgb: Tensor) -> Tensor:
    """JPEG leaves clipped white a few levels short of 255, so the mask rises from 247 to 253."""
    return ((srgb * 255 - 247) / 6).clamp_(0, 1)


def from_srgb(srgb: Tensor) -> Capture:
    return Capture(rgb.from_srgb(srgb), clip_mask(srgb).half())


def open_header(path: Path) -> Image.Image:
    try:
        image = Image.open(path, formats=("JPEG", "PNG", "TIFF", "WEBP", "BMP"))
    except UnidentifiedImageError:
        raise ValueError("not a JPEG, PNG or TIFF that can be read") from None
    files.check_size(image.height, image.width)
    return image


def read(path: Path) -> Capture:
    with warnings.catch_warnings(action="ignore"), open_header(path) as image:  # Pillow warns of harmless bad EXIF
        try:
            return replace(decode(image, files.read_picture(path)), path=path)
        except (RuntimeError, SyntaxError, EOFError, ImageCms.PyCMSError) as error:
            raise ValueError(f"damaged or cut off ({error})") from error


def decode(image: Image.Image, data: bytes) -> Capture:
    tag = re.search(rb"\0\0\0\x04cICP(..)", data.partition(b"IDAT")[0], re.S) if image.format == "PNG" else None
    if tag and tag[1][1] in (16, 18):  # the codes of those two curves
        raise ValueError("this PNG is already HDR, in PQ or HLG, which is not supported")
    encoded = rgb.from_array(pixels(image, data))
    flip = FLIPS.get(image.getexif().get(ORIENTATION, 1), 0)  # after the pixels: Pillow turns a TIFF itself as it loads
    encoded, alpha = (encoded[:-1], encoded[-1:]) if len(encoded) in (2, 4) else (encoded, None)
    profile, gamma = image.info.get("icc_profile"), image.info.get("gamma")
    if gamma and not profile and "srgb" not in image.info and abs(gamma - 1 / 2.2) > 0.01:  # a PNG's own curve
        encoded = rgb.to_srgb(encoded ** (1 / gamma))
    linear, matrix = linearise(encoded, profile)
    clipped = clip_mask(encoded).half().expand(3, -1, -1)
    if alpha is not None:  # what cannot be seen gives no light
        linear, clipped = linear * alpha, clipped * (alpha == 1)
    if hdr := apply_gain_map(data, linear, matrix):
        (linear, matrix), clipped = hdr, torch.zeros_like(clipped)
    ceiling = linear.max().clamp(min=1).expand(3, 1, 1)
    return Capture(upright(linear, flip), upright(clipped, flip), ceiling, matrix, is_hdr=bool(hdr))


def pixels(image: Image.Image, data: bytes) -> np.ndarray:
    """(H, W, C): grey or RGB, with or without alpha. Pillow would drop the low byte of 16-bit colour."""
    if image.format == "PNG" and data[24] == 16:  # its bit depth
        return np.atleast_3d(imagecodecs.png_decode(data))
    tags = image.getexif() if image.format == "TIFF" else {}
    if (bits := np.max(tags.get(BITS, 8))) > 8:
        if bits != 16 or np.max(tags.get(NUMBER_FORMAT, 1)) != 1 or tags.get(COLOUR_SPACE) not in (1, 2):
            raise ValueError("a TIFF must hold grey or RGB as 8- or 16-bit integers: save floats as EXR and use --raw")
        values = np.atleast_3d(imagecodecs.tiff_decode(data))
        return values.transpose(1, 2, 0) if tags.get(PLANAR) == 2 and tags.get(CHANNELS, 1) > 1 else values
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        return np.asarray(ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB"))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return np.atleast_3d(np.asarray(image.convert(mode + "A" if image.has_transparency_data else mode)))


def linearise(encoded: Tensor, profile: bytes | None) -> tuple[Tensor, Tensor]:
    """Linear (3, H, W) in the photo's own primaries, and the matrix from those to Rec.709."""
    space = {1: b"GRAY", 3: b"RGB "}[len(encoded)]
    if not profile or profile[16:20] != space:
        return rgb.from_srgb(encoded).expand(3, -1, -1), torch.eye(3)
    x, y = np.reshape(rgb.REC709, (4, 2)).T
    primaries = np.stack([x, y, np.ones(4)], axis=1).ravel().tolist()
    target = imagecodecs.cms_profile("rgb", primaries=primaries[:9], whitepoint=primaries[9:], gamma=1.0)

    def to_rec709(picture: Tensor) -> Tensor:
        values = picture.permute(1, 2, 0).squeeze(2).contiguous().numpy()
        kind = "rgb" if len(picture) == 3 else "gray"
        converted = imagecodecs.cms_transform(values, profile, target, colorspace=kind, outcolorspace="rgb", intent=1)
        return rgb.from_array(converted)

    matrix = to_rec709(torch.eye(3)[:, None])[:, 0] if len(encoded) == 3 else torch.eye(3)
    return rgb.transform(matrix.inverse(), to_rec709(encoded)), matrix


def apply_gain_map(data: bytes, linear: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor] | None:
    """The HDR that a phone stored beside the photo, in Ultra HDR's form or in Apple's, and its matrix to Rec.709."""

    def jpeg_around(position: int) -> Image.Image:
        return Image.open(io.BytesIO(data[data.rfind(b"\xff\xd8\xff", 0, position) :]))

    if not data.startswith(b"\xff\xd8"):
        return None
    if imagecodecs.ultrahdr_check(data):
        if (position := data.rfind(b"urn:iso:std:iso:ts:21496")) > 0:  # the gain map may bring its own primaries
            profile = jpeg_around(position).info.get("icc_profile")
            matrix = linearise(torch.ones(3, 1, 1), profile)[1] if profile else matrix
        return rgb.from_array(imagecodecs.ultrahdr_decode(data)[..., :3]), matrix
    headroom = re.search(rb"HDRGainMap:HDRGainMapHeadroom\W+([\d.]+)", data)
    if headroom and data.rfind(b"\xff\xd8\xff", 0, headroom.start()) > 0:
        gain = rgb.from_srgb(rgb.from_array(np.asarray(jpeg_around(headroom.start()).convert("L"))[..., None]))
        return linear * (1 + (float(headroom[1]) - 1) * rgb.resize(gain, linear.shape[1:])), matrix
    return None
