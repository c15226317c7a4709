"""What an input file says beside its pixels: when, how and by whom it was taken, and how the camera showed it."""

import io
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import rawpy
from PIL import Image, IptcImagePlugin
from PIL.ExifTags import IFD, Base
from PIL.ImageFile import ImageFile
from torch import Tensor

from x2hdr_lib.pictures import exif, files, hdr_io, metadata, photo, rgb, xmp
from x2hdr_lib.pictures.capture import Capture

IPTC = {5: "dc:title", 25: "dc:subject", 80: "dc:creator", 116: "dc:rights", 120: "dc:description"}  # XMP's forerunner
CR3_BOXES = {b"CMT1": exif.MAIN, b"CMT2": IFD.Exif, b"CMT4": IFD.GPSInfo}  # Canon keeps each directory in a box


@dataclass
class Source:
    kind: str = "linear"  # or raw, or photo
    tags: exif.Tags = field(default_factory=dict)
    properties: dict[str, list[str]] = field(default_factory=dict)  # XMP
    preview: Tensor | None = None  # a RAW's: small, sRGB
    jpeg: bytes | None = None  # a photo's whole file, if it is a grey or RGB JPEG


def read(capture: Capture | None) -> Source:
    if capture is None or capture.path is None or capture.path.suffix.lower() in hdr_io.SUFFIXES:
        return Source()
    data = files.read_picture(capture.path)
    source = from_photo(capture.path, capture.size, data) or from_raw(capture.path, data)
    source.properties |= xmp.read(data, metadata.PROPERTIES)
    for sidecar in sidecars(capture.path, source.kind):
        with suppress(OSError):
            source.properties |= xmp.read(files.read_picture(sidecar), metadata.PROPERTIES)
    return source


def sidecars(path: Path, kind: str) -> list[Path]:
    """Editors keep ratings and keywords here: Lightroom in NAME.xmp, for RAW only, darktable in NAME.SUFFIX.xmp."""
    stems = [path.stem, path.name] if kind == "raw" else [path.name]
    return [path.with_name(stem + suffix) for stem in stems for suffix in (".XMP", ".xmp")]


def from_photo(path: Path, size: tuple[int, int], data: bytes) -> Source | None:
    """None for a RAW. Most of those open as a TIFF too, but then show only a preview."""
    try:
        image = photo.open_header(path)
    except (OSError, ValueError):
        return None
    with image:
        if image.format == "TIFF" and (path.suffix.lower() not in photo.SUFFIXES or sorted(image.size) != sorted(size)):
            return None
        source = Source("photo")
        if data.startswith(b"\xff\xd8") and image.mode in ("L", "RGB") and sorted(image.size) == sorted(size):
            source.jpeg = data
        orientation = 1
        with suppress(Exception):  # what Pillow raises on damaged metadata is of many kinds
            if image.format != "PNG" or b"eXIf" in data:  # to find a PNG's EXIF, Pillow may decode all its pixels
                orientation = image.getexif().get(Base.Orientation, 1)  # as photo.read finds it
        source.tags["Orientation"] = (orientation if orientation in range(1, 9) else 1,)
        source.tags = exif.read(image.info.get("exif", data).removeprefix(b"Exif\0\0")) | source.tags
        with suppress(Exception):
            for (record, number), value in (IptcImagePlugin.getiptcinfo(cast(ImageFile, image)) or {}).items():
                values = value if isinstance(value, list) else [value]
                if record == 2 and number in IPTC and all(values):
                    source.properties[IPTC[number]] = [exif.decode_text(v) for v in values]
        source.properties |= xmp.read(image.info.get("xmp") or b"", metadata.PROPERTIES)  # a PNG may compress it
    return source


def from_raw(path: Path, data: bytes) -> Source:
    """What the file's own directories lack comes from LibRaw, and for a RAW that is no TIFF from its preview."""
    source = Source("raw", exif.read(data))
    for box, directory in CR3_BOXES.items():
        if data[4:12] == b"ftypcrx " and (start := data.find(box)) > 0:
            source.tags |= exif.read(data[start + 4 : start + 2**16], directory)
    with suppress(rawpy.LibRawError, OSError, ValueError, OverflowError, SyntaxError), rawpy.RawPy() as raw:
        raw.open_file(str(path))
        source.tags = from_libraw(raw) | source.tags
        thumbnail = raw.extract_thumb().data
        image = Image.open(io.BytesIO(thumbnail)) if isinstance(thumbnail, bytes) else Image.fromarray(thumbnail)
        if not data.startswith((b"II*\0", b"MM\0*")):
            found = exif.read(image.info.get("exif", b"")[6:])
            source.tags |= {name: value for name, value in found.items() if name not in source.tags and is_known(value)}
        image.thumbnail((256, 256), Image.Resampling.BOX)
        source.preview = without_bars(rgb.from_array(np.asarray(image.convert("RGB"))))
    return source


def from_libraw(raw: rawpy.RawPy) -> exif.Tags:
    shot = raw.other
    tags = {
        "DateTimeOriginal": f"{shot.timestamp:%Y:%m:%d %H:%M:%S}",
        "ISOSpeedRatings": (shot.iso_speed,),
        "LensModel": raw.lens.model,
    }
    return {name: value for name, value in tags.items() if is_known(value) and exif.fits(value, exif.TAGS[name][2])}


def is_known(value: Any) -> bool:
    """LibRaw gives zeros, and the start of 1970, for what it did not find."""
    return not value.startswith(("1970:01:01", "1969:12:31")) if isinstance(value, str) else any(value)


def without_bars(preview: Tensor) -> Tensor | None:
    """A preview of another shape than the sensor's has equal black bars on two sides. One all black tells nothing."""
    for axis in (1, 2):
        lit = (preview.amax((0, 3 - axis)) > 0.02).nonzero().flatten()
        if not len(lit):
            return None
        length = preview.shape[axis]
        bar = min(int(lit[0]), length - 1 - int(lit[-1]))
        if bar < length / 6:  # more is the night around a moon
            preview = preview.narrow(axis, bar, length - 2 * bar)
    return preview
