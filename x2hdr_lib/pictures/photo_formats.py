"""Each photo format's codes at their full depth. Pillow opens them all, but keeps only 8 bits of a colour."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import imagecodecs
import numpy as np
from PIL import Image, ImageCms, UnidentifiedImageError

from x2hdr_lib.pictures import colour_space, files, gain_map

BITS, COLOUR_SPACE, CHANNELS, PLANAR, EXTRA_SAMPLES, NUMBER_FORMAT = 258, 262, 277, 284, 338, 339  # TIFF's tags


@dataclass
class Pixels:
    codes: np.ndarray  # (H, W, C): grey or RGB, with or without alpha
    white: int = 255  # the largest code
    cicp: tuple[int, int] | None = None  # the numbers of its primaries and its curve
    is_narrow: bool = False  # as in video: black is 16 and white 235, of 8 bits
    is_premultiplied: bool = False  # the colours have been multiplied by alpha


def pillow_heif() -> ModuleType:
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("HEIC needs one more package: pip install pillow-heif") from None
    return pillow_heif


@files.decoding()
def open_header(path: Path) -> Image.Image:
    with open(path, "rb") as file:
        start = file.read(64)
    brands = start[: int.from_bytes(start[:4])] if start[4:8] == b"ftyp" else b""
    try:
        if re.search(b"hei[cx]|hev[cx]", brands):
            image = pillow_heif().HeifImageFile(path)
        else:
            image = Image.open(path, formats=("JPEG", "PNG", "TIFF", "WEBP", "BMP", "AVIF"))
    except UnidentifiedImageError:
        raise ValueError("not a JPEG, PNG, TIFF, HEIC or AVIF that can be read") from None
    except Image.DecompressionBombError:
        ours = f"{files.MAX_PIXELS // 10**6} megapixels"
        raise ValueError(f"over Pillow's size limit: PIL.Image.MAX_IMAGE_PIXELS can raise that to {ours}") from None
    files.check_size(image.height, image.width)
    return image


def pixels(image: Image.Image, data: bytes) -> Pixels:
    readers = {"PNG": png, "TIFF": tiff, "HEIF": heic, "AVIF": avif}
    return readers[image.format](image, data) if image.format in readers else Pixels(eight_bits(image))


def eight_bits(image: Image.Image) -> np.ndarray:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        return np.asarray(ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB"))
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + ("A" if image.has_transparency_data else "")
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def png(image: Image.Image, data: bytes) -> Pixels:
    is_deep = data[24] == 16
    found = Pixels(np.atleast_3d(imagecodecs.png_decode(data)), 65535) if is_deep else Pixels(eight_bits(image))
    if chunk := re.search(rb"\0\0\0\x04cICP(....)", data[: data.find(b"IDAT")], re.S):
        primaries, curve, _, is_full_range = chunk[1]
        found.cicp = primaries, curve
        found.is_narrow = not is_full_range
    return found


def tiff(image: Image.Image, data: bytes) -> Pixels:
    tags = image.getexif()
    if (bits := np.max(tags.get(BITS, 8))) <= 8:
        return Pixels(eight_bits(image))
    if bits != 16 or np.max(tags.get(NUMBER_FORMAT, 1)) != 1 or tags.get(COLOUR_SPACE) not in (1, 2):
        raise ValueError("a TIFF must hold grey or RGB as 8- or 16-bit integers: save floats as EXR and use --raw")
    codes = np.atleast_3d(imagecodecs.tiff_decode(data))
    codes = codes.transpose(1, 2, 0) if tags.get(PLANAR) == 2 and tags.get(CHANNELS, 1) > 1 else codes
    extra = np.ravel(tags.get(EXTRA_SAMPLES, 2))[0]  # 0: anything, 1: premultiplied alpha, 2: alpha
    colours = 3 if tags[COLOUR_SPACE] == 2 else 1
    return Pixels(codes[..., : colours + (extra != 0)], 65535, is_premultiplied=extra == 1)


def heic(image: Image.Image, data: bytes) -> Pixels:
    file = pillow_heif().open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    nclx = file.info.get("nclx_profile")
    cicp = nclx and (nclx["color_primaries"], nclx["transfer_characteristics"])
    white = 2 ** file.info["bit_depth"] - 1
    return Pixels(np.atleast_3d(np.asarray(file)), white, unless_profile(image, cicp), False, file.premultiplied_alpha)


def heic_gain_map(image: Image.Image, data: bytes) -> gain_map.Gains | None:
    file = pillow_heif().open_heif(data)
    if not (numbers := file.info["aux"].get(gain_map.APPLE)):
        return None
    found = file.get_aux_image(numbers[0])
    files.check_size(*found.size)
    return gain_map.apples(np.atleast_3d(np.asarray(found.to_pillow())), data, image)


def avif(image: Image.Image, data: bytes) -> Pixels:
    meta = dict(boxes(dict(boxes(data)).get(b"meta", b"")[4:]))
    nclx = [body[4:8] for kind, body in main_properties(meta) if kind == b"colr" and body.startswith(b"nclx")]
    cicp = unless_profile(image, (int.from_bytes(nclx[0][:2]), int.from_bytes(nclx[0][2:])) if nclx else None)
    # The third byte of a stream's settings has one bit for "over 8 bits", and one for "12 bits".
    depths = [8 + 2 * (flags[0] >> 5 & 3).bit_count() for flags in re.findall(rb"av1C\x81.(.)", meta[b"iprp"], re.S)]
    if max(depths) == 8 or (codes := imagecodecs.avif_decode(data, index=0)).dtype == np.uint8:
        return Pixels(eight_bits(image), 255, cicp)
    return Pixels(np.atleast_3d(codes), 2 ** max(depths) - 1, cicp)


def unless_profile(image: Image.Image, cicp: tuple[int, int] | None) -> tuple[int, int] | None:
    """In HEIC and AVIF an ICC profile goes before CICP, though not for HDR."""
    is_hdr = cicp and cicp[1] in (colour_space.PQ, colour_space.HLG)
    return cicp if is_hdr or not image.info.get("icc_profile") else None


def boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """An AVIF is made of boxes: a length, a name of four letters, and content, which may be more boxes."""
    start = 0
    while (length := int.from_bytes(data[start : start + 4])) >= 8:
        yield data[start + 4 : start + 8], data[start + 8 : start + length]
        start += length


def main_properties(meta: dict[bytes, bytes]) -> list[tuple[bytes, bytes]]:
    """The boxes that describe the main picture, and not its alpha, its thumbnail or its gain map."""
    parts = dict(boxes(meta[b"iprp"]))
    properties, table = list(boxes(parts[b"ipco"])), io.BytesIO(parts[b"ipma"])
    version, flags, count = struct.unpack(">BxHI", table.read(8))
    width, mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
    for _ in range(count):
        item = int.from_bytes(table.read(4 if version else 2))
        numbers = [int.from_bytes(table.read(width)) & mask for _ in range(table.read(1)[0])]
        if item == int.from_bytes(meta[b"pitm"][4:]):
            return [properties[number - 1] for number in numbers if number]
    return []
