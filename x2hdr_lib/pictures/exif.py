"""EXIF, in which cameras record how a picture was taken. It is laid out as a TIFF file, as most RAW files are too.

A directory is a count and then 12 bytes for each tag: its number, its type, how many values it has, and either the
values or where they lie. Some tags point to further directories. Only the tags named here are read and written, so
nothing private can travel unseen in a maker's notes or a thumbnail.
"""

import struct
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from PIL.ExifTags import GPS, IFD, Base, Interop

from x2hdr_lib.pictures.dng_writer import BLOB, BYTE, LONG, RATIO, SHORT, SIGNED_RATIO, TEXT

MAIN = 0
DIRECTORIES: dict[int, dict[int, str]] = {
    MAIN: {
        TEXT: "Make Model Artist Copyright ImageDescription DateTime Software",
        SHORT: "Orientation Rating ResolutionUnit",
        RATIO: "XResolution YResolution",
    },
    IFD.Exif: {
        TEXT: "DateTimeOriginal DateTimeDigitized OffsetTimeOriginal SubsecTimeOriginal LensMake LensModel "
        "BodySerialNumber LensSerialNumber",
        SHORT: "ISOSpeedRatings ExposureProgram MeteringMode Flash WhiteBalance FocalLengthIn35mmFilm ColorSpace "
        "ExifImageWidth ExifImageHeight",
        RATIO: "ExposureTime FNumber FocalLength LensSpecification",
        SIGNED_RATIO: "ExposureBiasValue",
    },
    IFD.GPSInfo: {
        TEXT: "GPSLatitudeRef GPSLongitudeRef",
        BYTE: "GPSVersionID GPSAltitudeRef",
        RATIO: "GPSLatitude GPSLongitude GPSAltitude",
    },
    IFD.Interop: {TEXT: "InteropIndex"},  # with ColorSpace, it can say that a JPEG with no profile is Adobe RGB
}
NUMBERS: dict[int, Any] = {MAIN: Base, IFD.Exif: Base, IFD.GPSInfo: GPS, IFD.Interop: Interop}
TAGS = {  # a name, to its directory, number and type
    name: (directory, int(NUMBERS[directory][name]), kind)
    for directory, kinds in DIRECTORIES.items()
    for kind, names in kinds.items()
    for name in names.split()
}
TAGS["BaselineExposure"] = (MAIN, Base.BaselineExposure, SIGNED_RATIO)  # a DNG's; read, and never written
CHILDREN: dict[int, list[int]] = {MAIN: [IFD.Exif, IFD.GPSInfo], IFD.Exif: [IFD.Interop]}
FORMATS = {BYTE: "B", TEXT: "B", BLOB: "B", SHORT: "H", LONG: "I", RATIO: "II", SIGNED_RATIO: "ii", 13: "I"}
REQUIRED: dict[int, dict[int, tuple[int, bytes]]] = {  # of every JPEG, by the standard
    MAIN: {
        **dict.fromkeys((Base.XResolution, Base.YResolution), (RATIO, struct.pack(">II", 72, 1))),
        Base.ResolutionUnit: (SHORT, b"\0\2"),
        Base.YCbCrPositioning: (SHORT, b"\0\1"),
    },
    IFD.Exif: {
        Base.ExifVersion: (BLOB, b"0232"),
        Base.FlashPixVersion: (BLOB, b"0100"),
        Base.ComponentsConfiguration: (BLOB, b"\1\2\3\0"),
    },
}
LONGEST_TEXT = 1000
Tags = dict[str, Any]  # a name, to a text or a tuple of numbers


def decode_text(data: bytes) -> str:
    """The standard says ASCII, but names and the copyright sign come as UTF-8 or Latin-1."""
    try:
        return data.decode().strip()
    except UnicodeDecodeError:
        return data.decode("latin-1").strip()


def entries(data: bytes, start: int) -> Iterator[tuple[int, Any]]:
    """The number and value of each sound tag in the directory at `start`."""
    order = "<" if data.startswith(b"II") else ">"
    count = int.from_bytes(data[start : start + 2], "little" if order == "<" else "big")
    for at in range(start + 2, min(start + 2 + 12 * count, len(data) - 11), 12):
        number, kind, length, pointer = struct.unpack_from(order + "HHII", data, at)
        if kind not in FORMATS or not 0 < length <= (2**16 if kind == TEXT else 4):
            continue
        size = length * struct.calcsize(order + FORMATS[kind])
        content = data[at + 8 : at + 8 + size] if size <= 4 else data[pointer : pointer + size]
        if len(content) < size:
            continue
        if kind == TEXT:
            yield number, decode_text(content.partition(b"\0")[0])[:LONGEST_TEXT]
            continue
        values = struct.unpack(order + FORMATS[kind] * length, content)
        if kind in (RATIO, SIGNED_RATIO):
            values = tuple(a / b if b else 0.0 for a, b in zip(values[::2], values[1::2], strict=True))
        yield number, values


def fits(value: Any, kind: int) -> bool:
    if kind == TEXT or isinstance(value, str):
        return kind == TEXT and isinstance(value, str) and bool(value)
    low, high = {BYTE: (0, 2**8), SHORT: (0, 2**16), RATIO: (0, 2**16), SIGNED_RATIO: (-32, 32)}[kind]
    return all(low <= v < high for v in value)


def read(data: bytes, directory: int = MAIN, start: int | None = None) -> Tags:
    """Whatever can be read: a picture is worth having even if its metadata is damaged."""
    if data[:2] not in (b"II", b"MM"):
        return {}
    first = int.from_bytes(data[4:8], "little" if data.startswith(b"II") else "big")
    found = dict(entries(data, first if start is None else start))
    tags = {
        name: found[number]
        for name, (home, number, kind) in TAGS.items()
        if (home == directory or (home, directory) == (IFD.Exif, MAIN))  # a TIFF may hold them all in one
        and number in found
        and fits(found[number], kind)
    }
    for child in CHILDREN.get(directory, []):
        if isinstance(found.get(child), tuple):
            tags |= read(data, child, abs(int(found[child][0])))
    return tags


def pack(value: Any, kind: int) -> bytes:
    if kind == TEXT:
        return value.encode()[: 2 * LONGEST_TEXT].decode(errors="ignore").encode() + b"\0"
    if kind in (RATIO, SIGNED_RATIO):
        ratios = [Fraction(v).limit_denominator(2**16 - 1) for v in value]
        return b"".join(struct.pack(">" + FORMATS[kind], *ratio.as_integer_ratio()) for ratio in ratios)
    return struct.pack(">" + FORMATS[kind] * len(value), *map(int, value))


def write(tags: Mapping[str, Any]) -> bytes:
    data = bytearray(b"MM\0*" + bytes(4))

    def append(content: bytes) -> bytes:
        """Returns where it lies, which must be at an even byte."""
        position = len(data).to_bytes(4)
        data.extend(content + bytes(len(content) % 2))
        return position

    def add(directory: int) -> bytes | None:
        fields = {TAGS[n][1]: (TAGS[n][2], pack(v, TAGS[n][2])) for n, v in tags.items() if TAGS[n][0] == directory}
        fields |= {child: (LONG, position) for child in CHILDREN.get(directory, []) if (position := add(child))}
        fields = REQUIRED.get(directory, {}) | fields
        rows = [
            struct.pack(">HHI", number, kind, len(content) // struct.calcsize(">" + FORMATS[kind]))
            + (content.ljust(4, b"\0") if len(content) <= 4 else append(content))
            for number, (kind, content) in sorted(fields.items())
        ]
        return append(len(rows).to_bytes(2) + b"".join(rows) + bytes(4)) if rows else None

    data[4:8] = add(MAIN) or bytes(4)
    return bytes(data)
