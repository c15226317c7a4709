"""Merge a bracket, the same scene shot at several shutter speeds, into one HDR picture (Sec. D.1).

Shutter speeds in files are nominal and hands shake, so each frame's shift and exposure are measured against the next
darker one. Each frame then counts, wherever it did not clip, in inverse proportion to its noise's variance. Where
something moved, the darker frames are kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_lib.pictures import camera, files
from x2hdr_lib.pictures.capture import Capture


def names(a: Capture, b: Capture) -> str:
    return " and ".join(frame.path.name if frame.path else "a frame" for frame in (a, b))


def usable(frame: Capture) -> Tensor:
    """(1, H, W): 1 well below clipping, and fading to 0 before any channel reaches it."""
    headroom = (1 - frame.linear / frame.limit).amin(0, keepdim=True)
    return (10 * headroom - 0.2).clamp(0, 1) * (frame.clipped.amax(0, keepdim=True) == 0)


def exposure_ratio(dark: Capture, bright: Capture) -> float:
    """A ratio of sums, which noise does not bias, over the brightest pixels that both frames measured."""
    both = (usable(dark) * usable(bright) == 1)[0]
    near_clipping = F.max_pool2d((~both)[None].float(), 5, 1, 2)[0] > 0  # there, noise would choose the pixels
    both &= ~near_clipping
    if both.sum() < 16:
        raise ValueError(f"{names(dark, bright)} have too few well-exposed pixels in common to be merged")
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


def cut(frames: list[Capture], steps: list[tuple[int, int]]) -> list[Capture]:
    """To the part of the scene that all frames share, given the shift from each to the next."""
    shifts = torch.tensor([(0, 0), *steps]).cumsum(0)
    corners = shifts.amax(0) - shifts
    height, width = (torch.tensor(frames[0].size) - corners.amax(0)).tolist()
    windows = [(slice(top, top + height), slice(left, left + width)) for top, left in corners.tolist()]
    return [frame.window(*window) for frame, window in zip(frames, windows, strict=True)]


def is_one_scene(dark: Capture, bright: Capture, shift: tuple[int, int]) -> bool:
    """Whether, at one exposure and in blocks, half of the picture agrees to well within its own contrast."""
    (height, width), (down, right) = dark.size, shift
    if abs(down) > height / 8 or abs(right) > width / 8:
        return False
    dark, bright = cut([dark, bright], [shift])
    ratio, white = exposure_ratio(dark, bright), float(bright.ceiling[1])
    side = max(1, min(dark.size) // 32)
    a, b = (F.avg_pool2d(x.clamp(max=white), side) for x in (dark.linear[1:2] * ratio, bright.linear[1:2]))
    # A frame's darkest values are noise, which demosaicking has cut off at 0 and so made brighter.
    floor = 2 * ratio * float(noise_variance(dark, a.median().clamp(min=0) / ratio, 1)) ** 0.5
    telling = (torch.minimum(a, b) < 0.9 * white) & (torch.maximum(a, b) > floor)
    a, b = (x[telling].clamp(min=0) + floor for x in (a, b))
    contrast = (b / b.median()).log().abs().median()
    difference = ((a - b).abs() - floor / side) / torch.maximum(a, b)  # less the noise that is left in a block
    return not difference.median() > (contrast / 2).clamp(0.03, 0.13)  # NaN if no block tells


def rebalanced(frame: Capture, like: Capture) -> Capture:
    """Automatic white balance can change from frame to frame."""
    gains = like.balance / frame.balance
    frame = replace(frame, matrix=like.matrix, balance=like.balance, daylight=like.daylight)
    return replace(frame, linear=frame.linear * gains, ceiling=frame.ceiling * gains)


def read_frames(paths: Sequence[Path]) -> list[Capture]:
    """From the darkest to the brightest, aligned, and with the middle one's white balance."""
    if len(paths) < 2:
        raise ValueError("a bracket needs two or more RAW files")
    frames: list[Capture] = []
    for path in paths:
        try:
            frames.append(camera.develop(path))
        except ValueError as error:
            raise ValueError(f"{path.name}: {error}") from error
        if frames[-1].size != frames[0].size:
            raise ValueError(f"{names(frames[0], frames[-1])} are not one scene: their sizes differ")
    frames.sort(key=lambda frame: float(frame.linear[1].mean()))
    for i in range(len(frames)):
        frames[i] = rebalanced(frames[i], frames[len(frames) // 2])
    shifts = [find_shift(dark, bright) for dark, bright in pairwise(frames)]
    for (dark, bright), shift in zip(pairwise(frames), shifts, strict=True):
        if not is_one_scene(dark, bright, shift):
            raise ValueError(f"{names(dark, bright)} are not one scene, or too much moved between them")
    return cut(frames, shifts)


def combine(frames: list[Capture]) -> tuple[Tensor, list[float]]:
    """The scene in the camera's RGB at the darkest frame's exposure, and each frame's exposure against that."""
    # A running mean, from the darkest frame up, with `variance` as the uncertainty of the mean so far.
    merged, exposures = frames[0].linear.clone(), [1.0]
    variance = noise_variance(frames[0], merged[1:2].clamp(min=0), 1)
    for dark, bright in pairwise(frames):
        exposures.append(exposures[-1] * exposure_ratio(dark, bright))
        change = (bright.linear / exposures[-1]).sub_(merged)
        # Both noises are judged at the estimate so far, since weights taken from noisy values favour the low ones.
        level = merged[1:2].clamp(min=0)
        precision = usable(bright) / noise_variance(bright, level, exposures[-1])
        precision *= stillness(change[1:2], level, variance)
        variance = 1 / (1 / variance + precision)
        merged.addcmul_(change, precision * variance)
    return merged, exposures


def stillness(change: Tensor, level: Tensor, variance: Tensor) -> Tensor:
    """1 where noise and a fifth of the value explain the change between frames, fading to 0 at twice that."""
    change, allowed = (F.avg_pool2d(x, 5, 1, 2) for x in (change, 2 * variance.sqrt() + level / 5))
    return (2 - change.abs() / allowed).clamp(0, 1) ** 2


def noise_variance(frame: Capture, level: Tensor, exposure: float) -> Tensor:
    """The variance of a frame's estimate of the scene, once it is divided by its exposure."""
    shot, read = frame.noise or (1e-4, 1e-7)
    return (shot * level * exposure + read) / exposure**2


def measure(paths: Sequence[Path]) -> Capture:
    """One capture, with 1.0 at the middle frame's white. It has clipped only where the darkest frame did."""
    frames = read_frames(paths)
    merged, exposures = combine(frames)
    middle = len(frames) // 2
    linear, ceiling = merged.mul_(exposures[middle]), frames[0].ceiling * exposures[middle]
    return replace(frames[0], linear=linear, ceiling=ceiling, noise=None, path=frames[middle].path)


@lru_cache(maxsize=1)
def merge(folder: Path) -> tuple[Tensor, list[Capture]]:
    """For training: the scene in linear Rec.709 at the darkest frame's exposure, and the frames, aligned with it."""
    frames = read_frames(files.find(folder, camera.SUFFIXES))
    return replace(frames[0], linear=combine(frames)[0]).plain(), frames
