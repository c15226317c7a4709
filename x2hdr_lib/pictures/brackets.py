"""Merge a bracket, the same scene shot at several shutter speeds, into one HDR picture to train on (Sec. D.1).

Shutter speeds in files are nominal and hands shake, so each frame's shift and exposure are measured against the next
darker one. Each frame then counts, wherever it did not clip, in inverse proportion to its noise's variance.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures import camera, files, rgb
from x2hdr_lib.pictures.capture import Capture


def usable(frame: Capture) -> Tensor:
    """(1, H, W): 1 well below clipping, and fading to 0 before any channel reaches it."""
    headroom = (1 - frame.linear / frame.ceiling).amin(0, keepdim=True)
    return (10 * headroom - 0.2).clamp(0, 1) * (frame.clipped.amax(0, keepdim=True) == 0)


def exposure_ratio(dark: Capture, bright: Capture) -> float:
    """A ratio of sums, which noise does not bias, over the brightest pixels that both frames measured."""
    both = (usable(dark) * usable(bright) == 1)[0]
    near_clipping = F.max_pool2d((~both)[None].float(), 5, 1, 2)[0] > 0  # there, noise would choose the pixels
    both &= ~near_clipping
    if both.sum() < 16:
        raise ValueError("two frames of the bracket have too few well-exposed pixels in common")
    a, b = dark.linear[1][both], bright.linear[1][both]
    chosen = F.avg_pool2d(bright.linear[1:2], 5, 1, 2)[0][both] >= b.median()
    return float(b[chosen].sum() / a[chosen].sum())


def find_shift(dark: Capture, bright: Capture) -> tuple[int, int]:
    """The whole pixels, down and right, that move `bright` onto `dark`: the peak of their phase correlation."""
    ratio = exposure_ratio(dark, bright)
    height, width = dark.linear.shape[1:]
    window = torch.outer(torch.hann_window(height), torch.hann_window(width))
    a, b = (x.clamp(0, 1).sqrt() for x in (dark.linear[1] * ratio, bright.linear[1]))
    cross = torch.fft.rfft2((a - a.mean()) * window) * torch.fft.rfft2((b - b.mean()) * window).conj()
    y, x = divmod(int(torch.fft.irfft2(cross / (cross.abs().sqrt() + 1e-12), (height, width)).argmax()), width)
    return (y + height // 2) % height - height // 2, (x + width // 2) % width - width // 2


def align(frames: list[Capture]) -> list[Capture]:
    """Cut all frames to the part of the scene that they share."""
    shifts = torch.tensor([(0, 0), *(find_shift(a, b) for a, b in pairwise(frames))]).cumsum(0)
    corners = shifts.amax(0) - shifts
    height, width = (torch.tensor(frames[0].size) - corners.amax(0)).tolist()
    windows = [(slice(top, top + height), slice(left, left + width)) for top, left in corners.tolist()]
    return [frame.window(*window) for frame, window in zip(frames, windows, strict=True)]


def rebalanced(frame: Capture, like: Capture) -> Capture:
    """Automatic white balance can change from frame to frame."""
    gains = like.balance / frame.balance
    linear, ceiling = frame.linear * gains, frame.ceiling * gains
    return replace(like, linear=linear, ceiling=ceiling, clipped=frame.clipped, noise=frame.noise)


@lru_cache(maxsize=1)
def merge(folder: Path) -> tuple[Tensor, list[Capture]]:
    """The scene in linear Rec.709 at the darkest frame's exposure, and the frames, aligned with it."""
    frames = sorted(map(camera.develop, files.find(folder, camera.SUFFIXES)), key=lambda f: float(f.linear[1].mean()))
    if len(frames) < 2 or len({frame.linear.shape for frame in frames}) > 1:
        raise ValueError("a bracket needs two or more RAW files of one size")
    frames = align([rebalanced(frame, frames[len(frames) // 2]) for frame in frames])

    # A running mean, from the darkest frame up, with `variance` as the uncertainty of the mean so far.
    merged, variance, exposure = frames[0].linear.clamp(max=frames[0].white), None, 1.0
    for dark, bright in pairwise(frames):
        # Both noises are judged at the estimate so far, since weights taken from noisy values favour the low ones.
        level = merged[1:2].clamp(min=0)
        variance = noise_variance(dark, level, exposure) if variance is None else variance
        exposure *= exposure_ratio(dark, bright)
        precision = usable(bright) / noise_variance(bright, level, exposure)
        variance = 1 / (1 / variance + precision)
        merged = torch.lerp(merged, bright.linear / exposure, precision * variance)
    return rgb.transform(frames[0].matrix, merged), frames


def noise_variance(frame: Capture, level: Tensor, exposure: float) -> Tensor:
    """The variance of a frame's estimate of the scene, once it is divided by its exposure."""
    shot, read = frame.noise or (1e-4, 1e-7)
    return (shot * level * exposure + read) / exposure**2
