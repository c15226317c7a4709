"""HDR files: EXR and Radiance in; those and an exposure strip out. `export.py` has the other formats.

EXR and Radiance (.hdr) store floating-point pixels, so they can hold light above white. Whatever the file holds,
`read` gives finite linear Rec.709 of shape (3, H, W), or a ValueError that names the cause. An ordinary screen cannot
show HDR, so the strip shows one picture at three exposures.
"""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import OpenEXR
import torch
from torch import Tensor

from x2hdr_lib.pictures import files, rgb, writers

SUFFIXES = {".exr", ".hdr"}
EXR_MAGIC, RADIANCE_MAGIC = b"v/1\x01", b"#?"  # how their files begin
HALF_MAX = 65504.0


def use_all_cores() -> None:
    """OpenEXR's thread count belongs to the whole process, so only a command's main may call this."""
    OpenEXR.set_global_thread_count(torch.get_num_threads())


def read(path: Path) -> Tensor:
    content = files.read_picture(path)
    if not content.startswith((EXR_MAGIC, RADIANCE_MAGIC)):
        raise ValueError("not an EXR or Radiance file")
    with files.decoding():
        linear, primaries = read_radiance(content) if content.startswith(RADIANCE_MAGIC) else read_exr(content)
        linear = finite(linear)
        if primaries[-1] and not np.allclose(primaries, rgb.REC709, atol=1e-3):  # some writers put zeros for "unknown"
            linear = rgb.transform(rgb.to_rec709(primaries), linear).nan_to_num()
    return linear


def finite(linear: Tensor) -> Tensor:
    """NaN becomes 0. Inf was too bright to store, so it becomes the brightest value that was stored."""
    if linear.sum().isfinite():
        return linear
    return linear.nan_to_num(nan=0, posinf=float(linear.nan_to_num(nan=0, posinf=0, neginf=0).max()), neginf=0)


def read_exr(content: bytes) -> tuple[Tensor, tuple[float, ...]]:
    """The first part that holds colour, at its largest level, as its display window shows it."""
    headers = [part.header for part in OpenEXR.File(io.BytesIO(content), header_only=True).parts]
    for header in headers:
        for low, high in (header["dataWindow"], header["displayWindow"]):
            files.check_size(int(high[1]) - int(low[1]) + 1, int(high[0]) - int(low[0]) + 1)
    found = [(i, names) for i, h in enumerate(headers) if (names := colour_channels([c.name for c in h["channels"]]))]
    if not found:
        raise ValueError(f"no RGB or Y channels, only {', '.join(c.name for c in headers[0]['channels'])}")
    index, names = found[0]
    header = headers[index]
    if header.get("type") in (OpenEXR.deepscanline, OpenEXR.deeptile):
        raise ValueError("deep EXR is not supported: flatten it first")
    if any(channel.name.endswith(("RY", "BY")) for channel in header["channels"]):
        raise ValueError("luminance-chroma EXR is not supported: save it as RGB")

    parts = OpenEXR.File(io.BytesIO(content), separate_channels=True).parts
    if len(parts) != len(headers):
        raise ValueError("damaged or cut off")
    data = torch.from_numpy(np.array([parts[index].channels[name].pixels for name in names], np.float32))
    (data_low, data_high), (low, high) = header["dataWindow"], header["displayWindow"]
    start, stop = np.maximum(data_low, low), np.minimum(data_high, high) + 1  # (x, y) of the overlap
    if (stop <= start).any():
        raise ValueError("its pixels all lie outside its display window")
    (left, top), (right, bottom) = (data_low - low).tolist(), (high - data_high).tolist()
    linear = torch.nn.functional.pad(data, (left, right, top, bottom))  # negative padding crops
    return square_pixels(linear, header.get("pixelAspectRatio", 1)), header.get("chromaticities", rgb.REC709)


def colour_channels(names: list[str]) -> list[str] | None:
    """R, G and B of the default layer, or else of a named one; failing those, one grey channel three times."""
    by_upper = {name.upper(): name for name in names}
    layers = {name[: name.rfind(".") + 1] for name in by_upper}
    for layer in sorted(layers, key=lambda name: (name != "", not re.search("COMBINED|BEAUTY|RGB", name), name)):
        if all(layer + c in by_upper for c in "RGB"):
            return [by_upper[layer + c] for c in "RGB"]
        if layer + "Y" in by_upper and layer + "X" not in by_upper:  # beside X, it is a coordinate
            return [by_upper[layer + "Y"]] * 3
    return names * 3 if names in (["R"], ["G"], ["B"]) else None


def square_pixels(linear: Tensor, aspect: float) -> Tensor:
    """Resample pixels that are `aspect` times as wide as high."""
    if abs(aspect - 1) < 0.01 or not aspect > 0:
        return linear
    size = (linear.shape[1], max(1, round(linear.shape[2] * aspect)))
    files.check_size(*size)
    return rgb.resize(linear, size)


def read_radiance(content: bytes) -> tuple[Tensor, tuple[float, ...]]:
    head, _, rest = content.partition(b"\n\n")
    resolution, _, body = rest.partition(b"\n")
    size = re.fullmatch(rb"\s*-Y\s+(\d+)\s+\+X\s+(\d+)\s*", resolution)
    if not size:
        raise ValueError("rotated or damaged Radiance file: only the standard order, -Y +X, is supported")
    if b"FORMAT=32-bit_rle_xyze" in head:
        raise ValueError("Radiance XYZE is not supported: save it as RGBE")
    height, width = int(size[1]), int(size[2])
    files.check_size(height, width)

    def values(name: bytes) -> list[list[float]]:
        return [[float(v) for v in line.split()] for line in re.findall(rb"^" + name + rb"=(.*)$", head, re.M)]

    plain_header = b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y %d +X %d\n" % (height, width)
    linear = rgb.from_array(imagecodecs.rgbe_decode(plain_header + body))
    for gain in values(b"EXPOSURE") + values(b"COLORCORR"):  # each line records a gain already applied
        linear /= torch.tensor(gain).view(-1, 1, 1)
    linear = square_pixels(linear, 1 / float(np.prod(values(b"PIXASPECT"))))  # Radiance gives height over width
    return linear, [rgb.REC709, *map(tuple, values(b"PRIMARIES"))][-1]


def attribute(path: Path, name: str) -> str | None:
    """One text attribute of an EXR's header, or None if there is no such file or attribute."""
    try:
        with open(path, "rb") as stream:
            return OpenEXR.File(stream, header_only=True).header().get(name)
    except (OSError, RuntimeError, ValueError):
        return None


def write(path: Path, linear: Tensor, header: Mapping[str, str] | None = None) -> None:
    """The suffix chooses the format. `header` goes into an EXR as text attributes."""
    linear = linear.detach().float().cpu()
    suffix = path.suffix.lower()
    if suffix == ".exr":
        files.write(path, encode_exr(linear, header or {}))
    elif suffix == ".hdr":
        files.write(path, encode_radiance(linear))
    elif suffix == ".png":
        write_png(path, ev_strip(linear))
    else:
        raise ValueError(f"cannot write {suffix!r}: use .exr, .hdr or .png, or x2hdr.save for the other formats")


def encode_exr(linear: Tensor, header: Mapping[str, Any]) -> bytes:
    """Half floats, which are finer than any sensor's noise, unless the values lie outside their range."""
    low, high = linear.aminmax()
    fits_half = 2**-6 <= max(-float(low), float(high)) <= HALF_MAX
    planes = (linear.half() if fits_half else linear).contiguous().numpy()
    attributes = {"compression": OpenEXR.PIZ_COMPRESSION, "chromaticities": rgb.REC709, **header}
    buffer = io.BytesIO()
    OpenEXR.File(attributes, dict(zip("RGB", planes, strict=True))).write(buffer)
    return buffer.getvalue()


def encode_radiance(linear: Tensor) -> bytes:
    return bytes(imagecodecs.rgbe_encode(linear.clamp(min=0).permute(1, 2, 0).contiguous().numpy()))


def ev_strip(linear: Tensor, longest: int = 1024) -> Tensor:
    """The picture at EV -4, 0 and +4, side by side, as sRGB. An exposure value (EV) of +1 doubles the light."""
    linear = rgb.at_most(linear, longest)
    return torch.cat([rgb.to_srgb(linear * 2.0**ev) for ev in (-4, 0, 4)], dim=2)


def write_png(path: Path, srgb: Tensor) -> None:
    files.write(path, writers.png(srgb))
