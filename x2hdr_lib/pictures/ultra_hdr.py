"""An HDR picture that every program can open: an ordinary JPEG, the base, followed by a second one, the gain map.

The map holds, for each pixel and channel, the stops from the base to the HDR picture. A screen applies all of them if
its headroom above white reaches the picture's capacity, none if it has no headroom, and a part in between:

    shown = (base + offset) * 2 ** (stops * min(1, headroom / capacity)) - offset

Readers differ in where they look for these numbers, so they are written twice: as ISO 21496-1 and as Adobe's XMP.
"""

import struct
from dataclasses import dataclass

import numpy as np

from x2hdr_lib.pictures import jpeg, xmp

OFFSET = 1 / 64  # keeps the gain steady where both pictures are nearly black
ISO = b"urn:iso:std:iso:ts:21496:-1\0"
THREE_CHANNELS, BASE_PRIMARIES = 0x80, 0x40  # ISO's flags
DENOMINATOR = 10**6  # ISO's numbers are ratios
# Adobe's names in ISO's order, with their defaults. Min and max are the stops of the map's codes 0 and 255.
CAPACITIES = {"hdrgm:HDRCapacityMin": "0", "hdrgm:HDRCapacityMax": "nan"}
PER_CHANNEL = {
    "hdrgm:GainMapMin": "0",
    "hdrgm:GainMapMax": "nan",
    "hdrgm:Gamma": "1",
    "hdrgm:OffsetSDR": str(OFFSET),
    "hdrgm:OffsetHDR": str(OFFSET),
}
DIRECTORY = (
    "<Container:Directory><rdf:Seq>"
    '<rdf:li rdf:parseType="Resource"><Container:Item Item:Semantic="Primary" Item:Mime="image/jpeg"/></rdf:li>'
    '<rdf:li rdf:parseType="Resource">'
    '<Container:Item Item:Semantic="GainMap" Item:Mime="image/jpeg" Item:Length="{}"/></rdf:li>'
    "</rdf:Seq></Container:Directory>"
)


@dataclass
class GainMap:
    data: bytes  # a JPEG
    capacities: np.ndarray  # the headrooms, in stops, at which it starts to apply and applies fully
    channels: np.ndarray  # (1 or 3, 5): the numbers of PER_CHANNEL
    in_base_primaries: bool = True  # and else in those of its own profile

    def marked(self) -> bytes:
        """Its JPEG, with its numbers in both forms."""
        numbers = np.round(np.append(self.capacities, self.channels) * DENOMINATOR)
        flags = THREE_CHANNELS * (len(self.channels) == 3) | BASE_PRIMARIES * self.in_base_primaries
        iso = ISO + bytes([0, 0, 0, 0, flags]) + b"".join(struct.pack(">iI", int(n), DENOMINATOR) for n in numbers)
        columns = zip(CAPACITIES | PER_CHANNEL, [*self.capacities[:, None], *self.channels.T], strict=True)
        adobe = {name: [f"{v:.6f}" for v in values] for name, values in columns}
        packet = xmp.packet({"hdrgm:Version": ["1.0"], **adobe, "hdrgm:BaseRenditionIsHDR": ["False"]})
        start, rest = jpeg.stripped(self.data)
        return start + jpeg.segment(jpeg.APP1, jpeg.XMP + packet) + jpeg.segment(jpeg.APP2, iso) + rest


def write(base: bytes, gain_map: GainMap, metadata: bytes, properties: dict[str, list[str]]) -> bytes:
    """Join the two. The base's metadata becomes the segments in `metadata`, and these XMP properties."""
    second = gain_map.marked()
    start, rest = jpeg.stripped(base)
    packet = xmp.packet({"hdrgm:Version": ["1.0"], **properties}, DIRECTORY.format(len(second)))
    start += metadata + jpeg.segment(jpeg.APP1, jpeg.XMP + packet) + jpeg.segment(jpeg.APP2, ISO + bytes(4))
    length = len(start) + len(index(0, 0, 0)) + len(rest)
    return b"".join([start, index(length, len(second), length - len(start) - 8), rest, second])


def index(first_length: int, second_length: int, distance: int) -> bytes:
    """The Multi-Picture Format segment: a TIFF directory that lists both pictures. `distance` counts from its "MM"."""
    tags = struct.pack(">HHI4s", 0xB000, 7, 4, b"0100")  # version
    tags += struct.pack(">HHII", 0xB001, 4, 1, 2)  # number of pictures
    tags += struct.pack(">HHII", 0xB002, 7, 32, 50)  # their list, at byte 50
    pictures = struct.pack(">8I", 0x030000, first_length, 0, 0, 0, second_length, distance, 0)
    return jpeg.segment(jpeg.APP2, b"MPF\0MM\0*" + struct.pack(">IH", 8, 3) + tags + bytes(4) + pictures)


def read(data: bytes) -> GainMap | None:
    """The gain map of a JPEG file in either form, or None if it has none that makes sense."""
    for picture in jpeg.pictures(data)[1:]:
        try:
            found = from_iso(picture) or from_adobe(picture)
        except (ValueError, struct.error, ZeroDivisionError):
            continue
        if found and found.capacities[0] < found.capacities[1] and (found.channels[:, 2] > 0).all():
            return found if (np.abs(np.append(found.capacities, found.channels)) < 64).all() else None
    return None


def from_iso(picture: bytes) -> GainMap | None:
    for part in jpeg.segments(picture):
        if jpeg.holds(part, jpeg.APP2, ISO):
            content = part[4 + len(ISO) :]
            (flags,) = struct.unpack_from("4xB", content)
            count = 2 + 5 * (3 if flags & THREE_CHANNELS else 1)
            if flags & 8:  # libultrahdr's short form, in which all share one denominator
                denominator, *numerators = struct.unpack_from(f">I{count}i", content, 5)
                numbers = np.array([n / denominator for n in numerators])
            else:
                numbers = np.array([n / d for n, d in struct.iter_unpack(">iI", content[5 : 5 + 8 * count])])
            channels = numbers[2:].reshape(count // 5, 5)
            return GainMap(picture, numbers[:2], channels, bool(flags & BASE_PRIMARIES))
    return None


def from_adobe(picture: bytes) -> GainMap | None:
    found = xmp.read(picture, [*CAPACITIES, *PER_CHANNEL, "hdrgm:BaseRenditionIsHDR"])
    if found.pop("hdrgm:BaseRenditionIsHDR", None) == ["True"] or not found:
        return None
    capacities = np.array([float(found.get(name, [default])[0]) for name, default in CAPACITIES.items()])
    columns = [np.array(found.get(name, [default]), float) for name, default in PER_CHANNEL.items()]
    channels = np.stack([np.broadcast_to(values, 3) for values in columns], axis=1)
    return GainMap(picture, capacities, channels[:1] if (channels == channels[0]).all() else channels)
