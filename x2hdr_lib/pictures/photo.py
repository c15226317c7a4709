"""Read an ordinary photo as a measurement of light: upright, linear, and with a mask of what reached white.

A photo's values are bent by a curve: sRGB's, or another that the file names. Undoing it gives linear values up to 1.
They stay in the photo's own primaries, since those are the channels that clipped. A file with a gain map, or with the
PQ or HLG curve, holds light above white already. It is read as the HDR that it is, and nothing in it has clipped.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags
from torch import Tensor

from x2hdr_lib.pictures import colour_space, files, photo_formats, rgb
from x2hdr_lib.pictures.capture import FLIPS, Capture, turned
from x2hdr_lib.pictures.gain_map import in_jpeg
from x2hdr_lib.pictures.photo_formats import Pixels, heic_gain_map, open_header

SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp", ".avif", ".heic", ".heif", ".hif"}
BAND = 2**18  # pixels converted at a time


def clip_mask(srgb: Tensor) -> Tensor:
    """JPEG leaves clipped white a few levels short of 255, so the mask rises from 247 to 253."""
    return ((srgb * 255 - 247) / 6).clamp_(0, 1)


def from_srgb(srgb: Tensor) -> Capture:
    return Capture(rgb.from_srgb(srgb), clip_mask(srgb).half())


@files.decoding()
def read(path: Path, gain_map: bool = True) -> Capture:
    """Without its `gain_map`, a photo is the one that an ordinary screen shows."""
    with open_header(path) as image:
        data = files.read_picture(path)
        gains = (heic_gain_map if image.format == "HEIF" else in_jpeg)(image, data) if gain_map else None
        pixels = photo_formats.pixels(image, data)
        flip = 0
        with suppress(Exception):  # damaged EXIF is no reason to lose the picture
            # Asked after the pixels are read, since Pillow turns a TIFF as it loads.
            flip = FLIPS[image.getexif()[ExifTags.Base.Orientation]]
        space = colour_space.declared(image.info, pixels.cicp, is_grey=pixels.codes.shape[2] < 3)
    capture = replace(linearise(pixels, space, flip), path=path)
    if space.is_hdr:
        return as_hdr(capture)
    if gains is None:
        return capture
    if gains.matrix is not None:
        capture.linear = rgb.transform(gains.matrix.inverse() @ capture.matrix, capture.linear)
        capture.matrix = gains.matrix
    gains.apply(capture.linear, flip)
    return as_hdr(capture)


def as_hdr(capture: Capture) -> Capture:
    nothing = torch.zeros((), dtype=torch.float16).expand(capture.linear.shape)
    return replace(capture, clipped=nothing, ceiling=capture.linear.max().clamp(min=1).expand(3, 1, 1), is_hdr=True)


def linearise(pixels: Pixels, space: colour_space.Space, flip: int) -> Capture:
    planes = turned(pixels.codes.transpose(2, 0, 1), flip)
    alpha = planes[-1] if len(planes) in (2, 4) else None
    planes = np.broadcast_to(planes[: 3 if len(planes) > 2 else 1], (3, *planes.shape[1:]))

    def convert(encoded: Tensor) -> tuple[np.ndarray, np.ndarray]:
        if pixels.is_narrow:
            encoded = (encoded * (256 * pixels.white / (pixels.white + 1)) - 16) / 219
        light = space.linearise(encoded.clamp(0, 1))
        if not (light.abs().max() < 1e4 and space.matrix.abs().max() < 1e4):
            raise ValueError("damaged: its colour space is impossible")
        return light.numpy(), clip_mask(rgb.to_srgb(light)).round(decimals=2).half().numpy()

    # There are few codes, so each is converted once and then looked up.
    tables, masks = convert(torch.linspace(0, 1, pixels.white + 1).expand(3, 1, -1))
    first_clipped = np.argmax(masks.any((0, 1)))
    linear, clipped = np.empty(planes.shape, np.float32), np.zeros(planes.shape, np.float16)
    step = max(1, BAND // planes.shape[2])
    for rows in (slice(top, top + step) for top in range(0, planes.shape[1], step)):
        if space.mixes_channels or pixels.is_premultiplied:
            full = alpha[rows].clip(min=1) if pixels.is_premultiplied and alpha is not None else pixels.white
            encoded = np.divide(planes[:, rows], full, dtype=np.float32, order="C")
            linear[:, rows], clipped[:, rows] = convert(torch.from_numpy(encoded))
        else:
            for c, codes in enumerate(planes[:, rows].astype(np.intp, order="C")):
                tables[c, 0].take(codes, out=linear[c, rows], mode="clip")
                if codes.max() >= first_clipped:
                    masks[c, 0].take(codes, out=clipped[c, rows], mode="clip")
        if alpha is not None:  # what cannot be seen gives no light
            linear[:, rows] *= alpha[rows] / np.float32(pixels.white)
            clipped[:, rows][:, alpha[rows] < pixels.white] = 0
    return Capture(torch.from_numpy(linear), torch.from_numpy(clipped), matrix=space.matrix)
