"""Develop a RAW file without throwing anything away. `simulate.raw_file` does the reverse, and is the easier read.

A RAW file holds one number a pixel, measured through a red, green or blue filter: the mosaic. To develop it is to
subtract the black level, multiply each colour so that grey is grey (white balance), interpolate the two missing colours
(demosaic), and convert the camera's primaries. The library LibRaw reads the formats and does the demosaicking.

A pixel that gets too much light stops at a maximum: it clips. That is about the same raw value for all colours, but
white balance multiplies red and blue by about 2, so they clip a stop above green. Ordinary developers cut all three at
green's level to keep lamps white. We keep this headroom and note which values clipped, as evidence for the model.
"""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import rawpy
import torch
from torch import Tensor

from x2hdr_lib.pictures import files, hdr_io, rgb
from x2hdr_lib.pictures.capture import Capture

SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef"),
    *(".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
}
# No tone curve, and no scaling by the frame's own brightest value.
LINEAR: dict[str, Any] = {"gamma": (1, 1), "no_auto_bright": True, "output_bps": 16, "adjust_maximum_thr": 0}


def read(path: Path) -> Capture:
    """A camera's RAW file, or an EXR or Radiance file that holds one developed to linear values."""
    capture = from_linear(hdr_io.read(path)) if path.suffix.lower() in hdr_io.SUFFIXES else develop(path)
    return replace(capture, path=path)


def from_linear(linear: Tensor) -> Capture:
    """Such a file does not say what clipped. Clipping shows as a pile of equal values at a channel's maximum."""
    top = linear.amax((1, 2), keepdim=True)
    at_top = linear >= 0.999 * top
    pile, near = at_top.sum((1, 2), keepdim=True), (linear >= 0.99 * top).sum((1, 2), keepdim=True)
    is_pile = (pile >= 4) & (2 * pile > near)  # not a lone pixel, and not the top of a smooth slope
    is_flat = pile >= 0.95 * linear[0].numel()
    clips = is_pile & ~is_flat & (top >= 0.92)
    ceiling = torch.where(clips, top, top.max().clamp(min=1))
    return Capture(linear, (at_top & clips).half(), ceiling, noise=estimate_noise(linear[1, ::2, ::2]))


def open_header(source: Path | bytes) -> rawpy.RawPy:
    raw = rawpy.RawPy()
    try:
        with files.muted():
            raw.open_buffer(io.BytesIO(source if isinstance(source, bytes) else files.read_picture(source)))
    except rawpy.LibRawError as error:
        raise ValueError("not a RAW file that LibRaw knows, or damaged, or under 22 pixels a side") from error
    files.check_size(raw.sizes.raw_height, raw.sizes.raw_width)
    return raw


def develop(source: Path | bytes) -> Capture:
    """Any file that LibRaw reads."""
    with open_header(source) as raw:
        try:
            with files.muted() as complaints:
                raw.unpack()
                complained = complaints.tell() > 0  # LibRaw carries on past corrupt data, and scrambles the picture
            may_be_synthetic = isinstance(source, bytes) or source.suffix.lower() == ".dng"
            if complained or (ends_early(raw) and not may_be_synthetic):
                raise rawpy.LibRawDataError
            return develop_open(raw)
        except rawpy.LibRawFileUnsupportedError as error:
            raise ValueError("LibRaw lacks its compression, such as JPEG XL: save it as an ordinary DNG") from error
        except rawpy.LibRawError as error:
            raise ValueError("the RAW data are damaged or cut off") from error


def ends_early(raw: rawpy.RawPy) -> bool:
    """Some decoders repeat the last row of a cut-off file. A real sensor's rows never repeat, unless all clipped."""
    end = raw.raw_image_visible[-4:]
    return bool((end == end[0]).all() and end.min() < raw.white_level / 2)


def develop_open(raw: rawpy.RawPy) -> Capture:
    colours = raw.num_colors  # 3, but for rare sensors of 1 or 4
    green = 1 % colours

    # The white balance as shot, scaled so that the smallest gain, usually green's, is 1.
    daylight = np.array(raw.daylight_whitebalance[:colours])
    daylight = daylight / daylight.min() if daylight.min() > 0 else np.ones(colours)
    as_shot = np.array(raw.camera_whitebalance[:colours])
    gains = as_shot / as_shot.min() if as_shot.min() > 0 else daylight
    options = {**LINEAR, "user_wb": [*gains, *[gains[green]] * (4 - colours)]}  # LibRaw wants four: R, G, B, G

    # Clipping and noise are judged on the mosaic, before interpolation smears them.
    samples, sites = sensor_samples(raw)
    ceiling = clip_levels(samples, sites)
    hit = (samples >= 0.995 * ceiling[:, None, None].astype(np.float32)) & sites
    clipped = upright(spread(hit, sites), raw.sizes.flip)
    period = 2 if raw.raw_pattern is None else len(raw.raw_pattern)  # of the mosaic's pattern
    row, column = np.argwhere(sites[green, :period, :period])[0]
    noise = estimate_noise(torch.from_numpy(samples[green % len(samples), row::period, column::period]))
    del samples, sites, hit

    matrix = camera_matrix(raw)
    if matrix is None:  # not an RGB sensor that we know: LibRaw converts it, and rebuilds what only partly clipped
        linear = rgb.from_array(raw.postprocess(highlight_mode=5, **options)).expand(3, -1, -1) * float(gains.max())
        white = float((ceiling * gains).min())
        lost = clipped.amin(0) if clipped.shape[1:] == linear.shape[1:] else (linear.amin(0) >= white).half()
        return Capture(linear, lost.expand(3, -1, -1), torch.full((3, 1, 1), white), noise=noise)

    # "Ignore" balances before demosaicking, but scales the largest gain to 1 so that nothing more clips.
    pixels = raw.postprocess(output_color=rawpy.ColorSpace.raw, highlight_mode=rawpy.HighlightMode.Ignore, **options)
    top, balance, daylight_balance = (torch.tensor(v).float().view(3, 1, 1) for v in (ceiling * gains, gains, daylight))
    linear = rgb.from_array(pixels).mul_(float(gains.max())).clamp_(max=top)
    if clipped.shape != linear.shape:  # LibRaw has stretched oblong pixels or turned a diagonal mosaic
        clipped = (linear >= 0.99 * top).half()
    return Capture(linear, clipped, top, matrix, balance, daylight_balance / balance, noise)


def sensor_samples(raw: rawpy.RawPy) -> tuple[np.ndarray, np.ndarray]:
    """Raw values with black at 0 and the declared white at 1, as (1 or C, H, W), and a mask of each colour."""
    values, black = raw.raw_image_visible, np.array(raw.black_level_per_channel, np.float32)
    if values.ndim == 3:  # already demosaicked: every pixel has every colour
        values, black = values.transpose(2, 0, 1)[: raw.num_colors], black[: raw.num_colors, None, None]
        sites = np.ones(values.shape, bool)
    else:
        index = raw.raw_colors_visible if raw.num_colors > 1 else np.zeros(values.shape, np.uint8)
        values, black = values[None], black[index] if np.ptp(black) else black[0]
        sites = index == np.arange(raw.num_colors, dtype=np.uint8)[:, None, None]
        if raw.num_colors == 3:
            sites[1] |= index == 3  # Bayer's second green
    samples = values - black
    samples /= raw.white_level - black
    return samples, sites


def clip_levels(samples: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Where each channel really clips. Many sensors stop short of the white level that their files declare.

    Clipping piles values up at the top of the histogram. A flat, bright patch does too, but the bins just below it are
    empty. So a pile counts if it is near the declared white, or if the histogram runs unbroken up to it.
    """
    levels, candidates = np.full(len(sites), np.nan), sites & (samples > 0.6)
    for c, values in enumerate(np.broadcast_to(samples, sites.shape)):
        bright = values[candidates[c]]
        counts, edges = np.histogram(bright.clip(max=1), bins=100, range=(0.6, 1))
        filled = np.flatnonzero(counts >= 8 + values.size * 7e-7)  # a few faulty pixels are no pile
        if filled.size and (top := filled[-1]) >= 12:
            pile, below = counts[top - 1 : top + 1].sum(), counts[top - 12 : top - 2]
            if pile > 6 * below.mean() and (edges[top] > 0.92 or below.min() > 0):
                levels[c] = min(1, np.median(bright[bright >= edges[top - 1]]))
    lowest = np.nan_to_num(levels, nan=1).min()
    return np.nan_to_num(levels, nan=lowest)  # a channel with no pile would clip where the others do


def spread(hit: np.ndarray, sites: np.ndarray) -> Tensor:
    """Demosaic the clip mask: at each pixel, the share of the nearby samples of each colour that clipped."""

    def blur(mask: np.ndarray) -> Tensor:
        m = np.pad(mask.view(np.uint8), 1)
        m = m[:-2] + 2 * m[1:-1] + m[2:]
        return torch.from_numpy(m[:, :-2] + 2 * m[:, 1:-1] + m[:, 2:]).half()

    return torch.stack([
        torch.where(torch.from_numpy(own), torch.from_numpy(full), blur(full) / blur(own).clamp(min=1))
        for full, own in zip(hit, sites, strict=True)
    ])  # fmt: skip


def upright(picture: Tensor, flip: int) -> Tensor:
    """Apply LibRaw's orientation code, whose three bits mirror, turn over and transpose."""
    if axes := [axis for axis, bit in ((2, 1), (1, 2)) if flip & bit]:
        picture = picture.flip(axes)
    return picture.transpose(1, 2).contiguous() if flip & 4 else picture


def camera_matrix(raw: rawpy.RawPy) -> Tensor | None:
    """From balanced camera RGB to Rec.709: the file's own matrix, or the one in LibRaw's table."""
    if raw.num_colors == 3 and raw.color_matrix.any():
        return torch.from_numpy(raw.color_matrix[:, :3].copy())
    if raw.num_colors == 3 and raw.rgb_xyz_matrix.any():
        return rec709_to_camera(raw.rgb_xyz_matrix[:3]).inverse()
    return None


def rec709_to_camera(xyz_to_camera: np.ndarray) -> Tensor:
    """Rows are scaled to sum to 1, since white balance has already made white equal in all channels."""
    matrix = xyz_to_camera @ rgb.to_xyz(rgb.REC709)
    return torch.from_numpy(matrix / matrix.sum(1, keepdims=True)).float()


def estimate_noise(plane: Tensor) -> tuple[float, float] | None:
    """The (shot, read) of variance = shot * value + read, from samples of one colour. None if they do not tell."""
    if min(plane.shape) < 32:
        return None
    blocks = plane.unfold(0, 10, 8).unfold(1, 10, 8).flatten(0, 1)  # (N, 10, 10)
    blocks = blocks[(blocks.amax((1, 2)) < 0.98 * plane.max()) & blocks.flatten(1).any(1)]  # not clipped, not all 0
    if len(blocks) < 8:
        return None
    # Second differences along both axes cancel slopes and straight edges, and multiply white noise's variance by 36.
    variance = blocks.diff(n=2, dim=1).diff(n=2, dim=2).square().mean((1, 2)) / 36
    mean = blocks.mean((1, 2)).clamp(min=0)

    # Texture adds variance too, so at each brightness only the flattest fifth of the blocks is believed.
    groups = mean.argsort().chunk(min(24, len(blocks) // 4))
    level = torch.stack([mean[g].median() for g in groups]).double()
    flattest = torch.stack([variance[g].quantile(0.2) for g in groups]).double()
    return fit_noise(level, flattest / 0.75)  # on pure noise, that quantile is 0.75 of the true variance


def fit_noise(level: Tensor, variance: Tensor) -> tuple[float, float] | None:
    """Try each ratio of read to shot, fit shot to it, and keep the best pair.

    What texture is left only adds variance, so the line is fitted from below: a point over it costs a quarter as much.
    """
    ratios = torch.logspace(-5, -1.5, 36, dtype=torch.float64)[:, None]
    log_shots = (variance + 1e-14).log() - (level + ratios).log()  # (ratios, levels): the shot that each point implies
    log_shot = log_shots.quantile(0.2, dim=1, keepdim=True)
    cost = torch.maximum(0.25 * (log_shots - log_shot), log_shot - log_shots).sum(1, keepdim=True)
    # shot is the value of one electron. No sensor reads to better than that, so read >= shot^2, or ratio >= shot.
    best = cost.masked_fill(log_shot.exp() > ratios, torch.inf).argmin()
    shot, ratio = float(log_shot[best].exp()), float(ratios[best])
    if not 1e-7 < shot <= ratio:  # too little or too much for any camera: a drawing or a test pattern
        return None
    return shot, max(shot * ratio, 1e-9)
