"""One result as the files that people use: scene light for editors, and a rendering for screens.

EXR, Radiance, TIFF and DNG hold the result's own values. The JPEG, the AVIF and the strip show it with a `Look`, which
depends on where it came from: a photo stays as it is, a RAW follows its camera's preview, and text finds an exposure.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures import camera, files, hdr_io, jpeg, mark, photo, render, rgb, source, ultra_hdr, writers
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.pictures.metadata import Metadata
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


def ordinary_photo(capture: Capture) -> Capture | None:
    """A photo as an ordinary screen shows it. One in PQ or HLG has no such form."""
    if capture.is_hdr and capture.path:
        capture = photo.read(capture.path, gain_map=False)
    return None if capture.is_hdr else capture


def plain_and_small(capture: Capture, longest: int) -> Tensor:
    """Cut at white before it is shrunk, or a small lamp would spread its light; in bands, to save memory."""
    step = max(1, max(capture.size) // longest)
    bands = (slice(top, top + 16 * step) for top in range(0, capture.size[0], 16 * step))
    plain = (capture.window(rows, slice(None)).plain() for rows in bands)
    return torch.cat([F.avg_pool2d(band, step, ceil_mode=True) for band in plain], dim=1)


class Export:
    def __init__(self, result: Result, exposure: float = 0.0, keep_location: bool = False) -> None:
        if not abs(exposure) <= 20:
            raise ValueError("the exposure must be from -20 to 20 stops")
        self.result = result
        self.exposure = exposure
        self.linear = hdr_io.finite(result.linear.detach().float().cpu())
        self.size = (self.linear.shape[1], self.linear.shape[2])
        self.source = source.read(result.capture)
        self.metadata = Metadata(self.source.tags, self.source.properties, keep_location)
        self.photo = result.capture if result.fused and self.source.kind == "photo" else None
        self.ordinary = ordinary_photo(self.photo) if self.photo and not exposure else None  # the JPEG's base
        shown = self.ordinary or self.photo
        self.matrix = shown.matrix if shown else torch.eye(3)  # a photo is rendered in its own primaries
        self.from_rec709 = self.matrix.inverse()
        self.is_srgb = torch.allclose(self.matrix, torch.eye(3), atol=2e-3)

    @cached_property
    def look(self) -> render.Look:
        peak = float(self.linear.max())
        if self.ordinary:
            return render.Look(peak=peak)
        linear = rgb.transform(self.from_rec709, render.sample(self.linear))
        if not self.result.fused:
            look = replace(render.CAMERA, gain=render.auto_exposure(linear), contrast=1.2)
        elif self.source.kind == "raw":
            look = render.default_look(linear, self.source.tags.get("BaselineExposure", [0])[0])
            if self.source.preview is not None:
                look = render.matched_look(linear, self.source.preview, look)
        elif self.photo and not self.photo.is_hdr:  # a small change of exposure must leave white about white
            look = render.Look(white=(1, min(2 ** abs(self.exposure), 6)))
        else:
            look = render.Look()
        return replace(look, gain=look.gain * 2**self.exposure).fitted(linear, peak)

    @property
    def gain(self) -> float:
        """What the rendering multiplies scene light by."""
        return self.look.gain

    def encode(self, suffix: str) -> bytes:
        """The same result and settings always give the same bytes."""
        comment = mark.text(self.result.header)
        match format_of(suffix):
            case ".exr":
                attributes = {**self.metadata.for_exr(), **self.result.header, "X2HDR": comment}
                return hdr_io.encode_exr(self.linear, attributes)
            case ".hdr":
                return hdr_io.encode_radiance(self.linear).replace(b"\n", f"\n# {comment}\n".encode(), 1)
            case ".tif":
                return writers.tiff(self.linear.numpy(), self.metadata.for_tiff(), comment)
            case ".dng":
                return writers.dng(self.linear.numpy(), self.look.peak, self.gain, self.metadata.for_tiff(), comment)
            case ".avif":
                return writers.avif(self.hdr, self.size, self.matrix, comment)
            case ".png":
                return writers.png(hdr_io.ev_strip(rgb.at_most(self.linear, 1024) * self.gain), comment)
            case _:
                return self.jpeg(comment)

    def hdr(self, rows: slice) -> np.ndarray:
        """The HDR rendition of these rows."""
        x = self.linear.numpy()[:, rows]
        return self.look.hdr(x if self.is_srgb else writers.transform(self.from_rec709.numpy(), x))

    def renditions(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        hdr = self.hdr(rows)
        return self.ordinary.linear.numpy()[:, rows].clip(0, 1) if self.ordinary else self.look.sdr(hdr), hdr

    def jpeg(self, comment: str) -> bytes:
        """A photo stays its own base, and a JPEG keeps its very bytes. All else is rendered."""
        peak = min(self.look.top, self.look.limit)
        base = self.source.jpeg if self.ordinary else None
        kept = self.source.tags if base else {}
        if base:
            turn = kept.get("Orientation", [1])[0]
            gain_map = self.own_gain_map(base) or writers.gain_map(self.renditions, self.size, peak, None, turn)
        else:
            pixels = np.empty((*self.size, 3), np.uint8)
            gain_map = writers.gain_map(self.renditions, self.size, peak, pixels)
            base = writers.compress(pixels, 97 if self.photo else 92, None if self.is_srgb else self.matrix)
        segments = self.metadata.for_jpeg(self.size, self.is_srgb, kept) + jpeg.segment(jpeg.COMMENT, comment.encode())
        return ultra_hdr.write(base, gain_map, segments, self.metadata.properties)

    def own_gain_map(self, data: bytes) -> ultra_hdr.GainMap | None:
        """The gain map that the photo came with, if the result is still what that map gives."""
        return ultra_hdr.read(data) if self.photo and self.photo.is_hdr and self.change() < 1e-3 else None

    def change(self) -> float:
        """The most that the result differs from the photo, in a sample of its pixels."""
        assert self.photo
        before = rgb.transform(self.photo.matrix, render.sample(self.photo.linear))
        return float((render.sample(self.linear) - before).abs().max())

    def summary(self) -> str:
        """What happened to the picture, in a few words."""
        capture = self.result.capture
        stops = math.log2(max(self.look.peak * (1 if self.result.fused else self.gain), 1e-9))
        peak = f"peak {stops:+.1f} stops"
        if capture is None:
            return peak
        if capture.is_hdr and self.result.fused:
            return f"already HDR, {peak}"
        clipped = sum(int((capture.clipped[:, rows].amax(0) >= 0.5).sum()) for rows in render.bands(*capture.size))
        share = clipped / math.prod(capture.size)
        if clipped:
            return f"{share:.1%} clipped, {peak}" if share >= 0.001 else f"under 0.1% clipped, {peak}"
        if self.photo and self.change() > 0.05:
            return f"nothing clipped, highlights expanded, {peak}"
        return "nothing clipped" if self.result.fused else f"nothing clipped, {peak}"

    def previews(self, longest: int = 1024) -> Previews:
        after = rgb.at_most(self.linear, longest)
        capture = self.result.capture
        if capture is None:
            return Previews(after, None, None)
        before = rgb.resize(plain_and_small(self.ordinary or capture, longest), after.shape[1:])
        if not self.result.fused:
            return Previews(after, before * render.auto_exposure(before) / render.auto_exposure(after), None)
        measured = rgb.transform(capture.matrix, rgb.resize(capture.linear, after.shape[1:]))
        stops = torch.log2(rgb.luminance(after).clamp(min=0.1) / rgb.luminance(measured).clamp(min=0.1))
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
    """Write one file, whose suffix chooses the format.

    With the `source` that `linear` was made from, the file is the one that sample.py writes. With none, 1.0 is a
    screen's white, or else `auto_exposure` chooses one, as a result from text or with fuse=False needs.
    """
    kind = format_of(Path(path).suffix)
    capture = None
    if source is not None:
        capture = (photo.read if Path(source).suffix.lower() in photo.SUFFIXES else camera.develop)(Path(source))
    fused = not auto_exposure and (capture is None or capture.size == linear.shape[1:])
    result = Result(linear, dict(header or {}), capture, fused)
    files.write(Path(path), Export(result, exposure, keep_location).encode(kind))
