"""Apply the second picture that a phone stores in a photo, the gain map: how much brighter each pixel really was.

Its numbers come in Apple's form, or in the two standard ones that ultra_hdr.py reads. All come to

    hdr = (photo + base_offset) * 2 ** stops - hdr_offset
"""

import io
import re
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from x2hdr_lib.pictures import colour_space, exif, files, jpeg, rgb, ultra_hdr
from x2hdr_lib.pictures.capture import turned

APPLE = "urn:com:apple:photo:2020:aux:hdrgainmap"
APPLE_NOTES = b"Apple iOS\0"  # how its maker's notes begin
CODES = np.linspace(0, 1, 256)
MAX_STOPS = 32


@dataclass
class Gains:
    codes: np.ndarray  # (H, W, 1 or 3) uint8, at any size
    stops: np.ndarray  # (1 or 3, 256): what each code stands for
    offsets: np.ndarray = field(default_factory=lambda: np.zeros((1, 2)))  # (1 or 3, 2): the base's and the HDR's
    matrix: Tensor | None = None  # to Rec.709 from the primaries that it acts in, if they are not the photo's

    def apply(self, linear: Tensor, flip: int) -> None:
        """In place, to a photo that has been turned by `flip`."""
        if not (np.abs(self.stops).max() < MAX_STOPS and np.abs(self.offsets).max() <= 1):
            raise ValueError("damaged: its gain map's numbers are impossible")
        codes = turned(self.codes.transpose(2, 0, 1), flip)
        for c, plane in enumerate(linear):
            if c < max(len(codes), len(self.stops)):  # a grey map is enlarged only once
                gain = torch.from_numpy(self.stops[c % len(self.stops)].astype(np.float32)[codes[c % len(codes)]])
                gain = (gain if gain.shape == plane.shape else rgb.resize(gain[None], plane.shape)[0]).exp2_()
            base_offset, hdr_offset = self.offsets[c % len(self.offsets)].tolist()
            plane.add_(base_offset).mul_(gain).sub_(hdr_offset).clamp_(min=0)


def in_jpeg(image: Image.Image, data: bytes) -> Gains | None:
    """The map is one of the JPEGs that follow the photo in its file."""
    header = b"".join(content for _, content in getattr(image, "applist", ()))
    is_marked = ultra_hdr.ISO in header or b"hdrgm:Version" in header
    if not (is_marked or APPLE_NOTES in header):
        return None
    others = jpeg.pictures(data)[1:]
    for picture in others:
        if APPLE.encode() in picture and (gains := apples(decode(picture)[0], picture, image)):
            return gains
    if found := ultra_hdr.read(data):
        codes, profile = decode(found.data)
        low, high, gamma, *offsets = found.channels.T[:, :, None]
        matrix = colour_space.from_profile(profile).matrix if profile and not found.in_base_primaries else None
        return Gains(codes, low + (high - low) * CODES ** (1 / gamma), np.hstack(offsets), matrix)
    # MPF lists the pictures in a file. An editor that drops the gain map drops this list too, but may leave the marks.
    listed = getattr(image, "n_frames", 2 if is_marked and "mp" in image.info else 1)
    if len(others) + 1 < listed or (is_marked and any(b"GainMapMax" in p or ultra_hdr.ISO in p for p in others)):
        raise ValueError("its gain map is damaged or cut off")
    return None


def decode(picture: bytes) -> tuple[np.ndarray, bytes | None]:
    """A map's codes and its ICC profile."""
    with Image.open(io.BytesIO(picture), formats=["JPEG"]) as image:
        files.check_size(image.height, image.width)
        codes = np.asarray(image.convert("L" if image.mode == "L" else "RGB"))
        return np.atleast_3d(codes), image.info.get("icc_profile")


def apples(codes: np.ndarray, data: bytes, photo: Image.Image) -> Gains | None:
    """Apple's map runs from a gain of 1 to the headroom, under Rec.709's curve. None if no headroom is recorded."""
    if written := re.search(rb"HDRGainMapHeadroom\W+(\d+\.?\d*)", data):
        headroom = float(written[1])
    else:  # before iOS 18: two of the maker's notes, by the formula in "Applying Apple HDR effect to your photos"
        notes = photo.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.MakerNote, b"")
        tags = dict(exif.entries(notes, 14)) if notes.startswith(APPLE_NOTES) else {}
        if 33 not in tags:
            return None
        gain = tags.get(48, [0])[0]
        if tags[33][0] < 1:
            headroom = 2 ** (1.8 - 20 * gain if gain <= 0.01 else 1.601 - 0.101 * gain)
        else:
            headroom = 2 ** (3 - 70 * gain if gain <= 0.01 else 2.303 - 0.303 * gain)
    share = np.where(CODES < 0.081, CODES / 4.5, ((CODES + 0.099) / 1.099) ** (1 / 0.45))
    return Gains(codes, np.log2(1 + max(0, headroom - 1) * share)[None])
