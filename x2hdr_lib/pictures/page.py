"""index.html, which shows what was done to every result in a folder, on any screen and with no server.

A page opened from disk may neither fetch files nor read the pixels of images, but it may load scripts. So a small copy
of each result's HDR values is kept as a script, which the page loads when that result is chosen. Those scripts and the
results' records lie in a hidden folder beside the results. The markup is x2hdr_assets/page.html.
"""

import base64
import io
import json
import math
import os
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from x2hdr_assets import ASSETS
from x2hdr_lib.pictures import files, rgb
from x2hdr_lib.pictures.export import Export

RECORDS = ".x2hdr"
LONGEST = 1200  # the side of the page's copy of a picture


def record_path(stem: Path) -> Path:
    return stem.parent / RECORDS / f"{stem.name}.json"


def pixels_path(stem: Path) -> Path:
    return record_path(stem).with_suffix(".js")


def has_pixels(stem: Path) -> bool:
    return pixels_path(stem).is_file() and pixels_path(stem).read_bytes().endswith(b'";\n')


def read_record(stem: Path) -> dict[str, Any]:
    """A result's `key`, the digests of its `files` by ending, and its `card`. Empty if it is missing or damaged."""
    try:
        record = json.loads(record_path(stem).read_bytes())
        return {"key": record["key"], "files": dict(record["files"]), "card": dict(record["card"])}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def write_record(stem: Path, record: dict[str, Any], pixels: bytes) -> None:
    files.write(pixels_path(stem), pixels)
    files.write(record_path(stem), json.dumps(record).encode())


def describe(picture: Export, source: str) -> tuple[dict[str, Any], bytes]:
    """A result's card, which is what the page's list knows of it, and the script that holds its pixels."""
    previews, gain = picture.previews(LONGEST), picture.gain
    after = previews.after
    before = after.clamp(max=1 / gain) if previews.before is None else previews.before
    above_white = (rgb.luminance(after) * gain).clamp(min=1).log2()
    overlay = above_white if previews.invented is None else previews.invented

    thumbnail = io.BytesIO()
    Image.fromarray(rgb.to_bytes(rgb.to_srgb(rgb.at_most(after, 200) * gain))).save(thumbnail, "JPEG", quality=70)
    highlights = rgb.quantile(above_white[:, ::4, ::4], 0.995)
    card = {
        "source": source,
        "header": picture.result.header,
        "summary": picture.summary(),
        "size": picture.linear.shape[:0:-1],  # width, height
        "shown": after.shape[:0:-1],
        "gain": gain,
        "ev": -min(2, math.ceil(highlights)),  # the page opens dark enough to show what lies above white
        "fused": previews.invented is not None,
        "thumbnail": base64.b64encode(thumbnail.getvalue()).decode(),
    }
    planes = torch.cat([after, before, (overlay * 32).round() / 32])
    return card, b'document.currentScript.pixels = "%s";\n' % base64.b64encode(pack(planes))


def pack(planes: Tensor) -> bytes:
    """(7, H, W) as bfloat16, which keeps any value to 0.4%. Differences, with their two bytes apart, deflate well."""
    codes = planes.bfloat16().view(torch.int16).numpy()
    codes[3:6] -= codes[:3]  # before, less after
    steps = np.diff(codes.ravel(), prepend=np.int16(0)).astype("<i2")
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    return deflate.compress(steps.view(np.uint8).reshape(-1, 2).T.tobytes()) + deflate.flush()


def cards(root: Path) -> Iterator[dict[str, Any]]:
    """Every result under `root` that still has a file, whichever run made it."""

    def link(path: Path) -> str:
        return quote(os.fsencode(path.relative_to(root).as_posix()))

    for folder, subfolders, _ in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for stem in sorted(Path(folder, path.stem) for path in Path(folder, RECORDS).glob("*.json")):
            record = read_record(stem)
            paths = [Path(f"{stem}{ending}") for ending in record.get("files", ())]
            if links := {path.suffix[1:]: link(path) for path in paths if path.exists()}:
                name = stem.relative_to(root).as_posix()
                yield record["card"] | {"name": name, "links": links, "pixels": link(pixels_path(stem))}


def seal(markup: bytes) -> bytes:
    """A page's last line. It no longer fits once someone has edited the page."""
    return b"<!-- written by X2HDR %08x -->\n" % zlib.crc32(markup)


def is_page(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return content.endswith(seal(content[: -len(seal(b""))]))


def write(root: Path, first: Path) -> Path:
    """The page opens on the result `first`. An index.html that is not ours stays, and the page takes the next name."""
    listing = json.dumps({"first": first.relative_to(root).as_posix(), "results": list(cards(root))})
    listing = listing.replace("<", "\\u003c")  # so that no name or prompt can close the script that holds it
    markup = (ASSETS / "page.html").read_bytes().replace(b"{{listing}}", listing.encode())
    names = (root / ("index.html" if n == 1 else f"index_{n}.html") for n in count(1))
    path = next(name for name in names if not name.exists() or is_page(name))
    files.write(path, markup + seal(markup))
    return path
