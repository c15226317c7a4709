"""A JPEG file is a row of segments, so its metadata can be replaced without touching its compressed picture.

Each segment is the byte FF, a byte that says its kind, a length and content. Metadata lives in the APP kinds, where a
name at the start of the content tells what it is. More JPEGs may follow the end of the first, as a gain map does.
"""

import re

START, END = b"\xff\xd8", b"\xff\xd9"
APP0, APP1, APP2, APP14, APP15, COMMENT = 0xE0, 0xE1, 0xE2, 0xEE, 0xEF, 0xFE
SCAN = 0xDA  # its compressed data follow it, outside its length
MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # the other pairs have no length, or occur in compressed data
XMP = b"http://ns.adobe.com/xap/1.0/\0"
ICC = b"ICC_PROFILE\0"


def segment(kind: int, content: bytes) -> bytes:
    if len(content) > 65533:
        raise ValueError("a JPEG cannot hold so much metadata")
    return bytes([0xFF, kind]) + (len(content) + 2).to_bytes(2) + content


def walk(data: bytes, position: int) -> tuple[list[bytes], int | None]:
    """The segments of the picture that starts here, without stray bytes, and where it ends, unless it is cut off."""
    found, marker = [], MARKER.search(data, position)
    while marker and marker[0] != END:
        start = marker.start()
        stop = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        marker = MARKER.search(data, stop)
        if data[start + 1] == SCAN:
            stop = marker.start() if marker else len(data)
        found.append(data[start:stop])
    return found, marker.end() if marker else None


def segments(data: bytes) -> list[bytes]:
    """Those of the first picture."""
    return walk(data, 0)[0]


def pictures(data: bytes) -> list[bytes]:
    """Each whole JPEG in a file."""
    found, start = [], 0
    while start >= 0 and (end := walk(data, start)[1]):
        found.append(data[start:end])
        start = data.find(START + b"\xff", end)
    return found


def holds(part: bytes, kind: int, name: bytes) -> bool:
    return part[1] == kind and part.startswith(name, 4)


def stripped(data: bytes) -> tuple[bytes, bytes]:
    """The first picture with no metadata but what says how to read its colours, cut where new segments may go."""
    parts = segments(data)
    jfif = [part for part in parts if holds(part, APP0, b"JFIF\0")][:1]  # must come first
    colours = [part for part in parts if holds(part, APP2, ICC) or holds(part, APP14, b"Adobe")]
    picture = [part for part in parts if not APP0 <= part[1] <= APP15 and part[1] != COMMENT]
    return b"".join([START, *jfif]), b"".join([*colours, *picture, END])
