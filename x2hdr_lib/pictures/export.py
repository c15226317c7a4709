"""One result as the files that people use: scene light for editors, and a rendering for screens."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import imagecodecs
import tifffile
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

import pu21
from x2hdr_lib.pictures import camera, files, hdr_io, mark, photo, render, rgb
from x2hdr_lib.pictures.result import Result

FORMATS = {
    ".exr": "scene light, linear Rec.709",
    ".hdr": "scene light as Radiance RGBE",
    ".tif": "scene light as a float TIFF, for photo editors",
    ".dng": "scene light as a float DNG, for RAW developers",
    ".jpg": "JPEG with a gain map, to view and share",
    ".avif": "10-bit PQ AVIF, for HDR screens",
    ".png": "only a preview, at EV -4, 0 and +4",
}
ALIASES = {".jpeg": ".jpg", ".tiff": ".tif"}


def format_of(suffix: str) -> str:
    """The key of FORMATS that a suffix stands for."""
    key = ALIASES.get(suffix.lower(), suffix.lower())
    if key not in FORMATS:
        raise ValueError(f"cannot write {suffix!r}: use {', '.join(FORMATS)}")
    return key


@dataclass
class Previews:
    """Small pictures of one size. Text has no `before`, and only a fused result has `invented`."""

    after: Tensor  # (3, h, w) linear Rec.709 at the result's scale
    before: Tensor | None  # the input as an ordinary developer gives it, at that scale too
    invented: Tensor | None  # (1, h, w): the stops that the result has above what was measured


class Export:
    def __init__(self, result: Result, exposure: float = 0.0, keep_location: bool = False) -> None:
        if not abs(exposure) <= 20:
            raise ValueError("the exposure must be from -20 to 20 stops")
        self.result = result
        self.linear = result.linear.detach().float().cpu()
        self.exposure = exposure
        self.keep_location = keep_location

    @cached_property
    def gain(self) -> float:
        """What the rendering multiplies scene light by."""
        return 2**self.exposure * (1 if self.result.fused else render.auto_exposure(self.linear))

    def encode(self, suffix: str) -> bytes:
        kind, text, buffer = format_of(suffix), mark.text(self.result.header), io.BytesIO()
        pixels = self.linear.permute(1, 2, 0)
        if kind == ".exr":
            return hdr_io.encode_exr(self.linear, {**self.result.header, "comments": text})
        if kind == ".hdr":
            data = imagecodecs.rgbe_encode(pixels.clamp(min=0).contiguous().numpy())
            return bytes(data).replace(b"\n", f"\n# {text}\n".encode(), 1)
        if kind == ".jpg":
            data = hdr_io.ultra_hdr(self.linear * self.gain)
            return data[:2] + b"\xff\xfe" + (len(text) + 2).to_bytes(2) + text.encode() + data[2:]
        if kind == ".avif":
            codes = (pu21.pq_encode(pixels * self.gain * 203) * 1023).round().contiguous().numpy().astype("u2")
            data = imagecodecs.avif_encode(codes, 90, speed=9, bitspersample=10, primaries=1, transfer=16)
            return bytes(data) + (len(text) + 8).to_bytes(4) + b"free" + text.encode()
        if kind == ".png":
            chunks = PngImagePlugin.PngInfo()
            chunks.add_text("Comment", text)
            strip = hdr_io.ev_strip(rgb.at_most(self.linear, 1024) * self.gain)
            Image.fromarray(rgb.to_bytes(strip)).save(buffer, "PNG", compress_level=1, pnginfo=chunks)
        else:
            tifffile.imwrite(buffer, pixels.numpy(), photometric="rgb", description=text, metadata=None)
        return buffer.getvalue()

    def summary(self) -> str:
        """What happened to the picture, in a few words."""
        capture = self.result.capture
        share = float(capture.clipped.amax(0).float().mean()) if capture else 0
        return f"{share:.1%} clipped, peak {math.log2(max(float(self.linear.max()), 1e-9)):+.1f} stops"

    def previews(self, longest: int = 1024) -> Previews:
        after, capture = rgb.at_most(self.linear, longest), self.result.capture
        if capture is None:
            return Previews(after, None, None)
        before = rgb.resize(capture.plain(), after.shape[1:])
        if not self.result.fused:
            return Previews(after, before * render.auto_exposure(before) / render.auto_exposure(after), None)
        stops = torch.log2(rgb.luminance(after).clamp(min=0.02) / rgb.luminance(before).clamp(min=0.02))
        return Previews(after, before, stops.clamp(min=0))


def save(
    path: str | Path,
    linear: Tensor,
    header: Mapping[str, str] | None = None,
    *,
    source: str | Path | None = None,
    exposure: float = 0.0,
    auto_exposure: bool = False,
    keep_location: bool = False,
) -> None:
    """Write one file, whose suffix chooses the format. `source` is the RAW file or photo that `linear` was made from."""
    kind, capture = format_of(Path(path).suffix), None
    if source is not None:
        capture = (photo.read if Path(source).suffix.lower() in photo.SUFFIXES else camera.read)(Path(source))
    fused = not auto_exposure and (capture is None or capture.size == linear.shape[1:])
    result = Result(linear, dict(header or {}), capture, fused)
    files.write(Path(path), Export(result, exposure, keep_location).encode(kind))
