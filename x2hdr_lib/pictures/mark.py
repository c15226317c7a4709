"""The mark by which a result is known as ours, so that it is neither read as an input nor made twice.

It is the word x2hdr and the result's header as JSON, in whatever place each format has for a comment.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

PREFIX = "x2hdr result "
LONGEST_VALUE = 4000  # characters; escaped, a prompt of this length still fits in one JPEG segment
REACH = 2**17  # the mark lies within this many bytes of the start of a file, or of the end of an AVIF


def text(header: Mapping[str, str]) -> str:
    """One line of ASCII."""
    return PREFIX + json.dumps({key: str(value)[:LONGEST_VALUE] for key, value in header.items()})


def read(path: Path) -> dict[str, str] | None:
    """The header of one of our results, or None for any other file. No pixels are read."""
    try:
        with open(path, "rb") as file:
            data = file.read(REACH)
            if data[4:12] == b"ftypavif":
                file.seek(max(0, path.stat().st_size - REACH))
                data = file.read()
        found = re.search(PREFIX.encode() + rb"(\{[ -~]*)", data)
        return json.JSONDecoder().raw_decode(found[1].decode())[0] if found else None
    except (OSError, ValueError, RecursionError):
        return None
