"""Encodings that squeeze HDR light into the [0, 1] that an image model expects.

Light is measured in cd/m2, or "nits": paper indoors has about 100, and a good HDR screen reaches 4000. Divide by that
peak, and a wall of 20 sits at half a percent: nearly all of the range goes to the lamps. The eye sees ratios, counted
in stops (doublings), and PU21 and PQ spend the range as it does. So an encoded HDR picture has about the histogram of
an ordinary photo, and a model trained on ordinary photos can handle it. That is the paper's whole idea.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MIN_NITS, MAX_NITS = 0.005, 10_000.0  # the range of PU21
PEAK_NITS = 4000.0  # where the paper puts each picture's brightest value
WHITE_NITS = 100.0  # where the pixel models put sensor white, which leaves 6.6 stops above it
A, B = 0.001908, 0.0078  # the paper's a and b, fitted to what people can tell apart


def encode(nits: Tensor) -> Tensor:
    """Eq. 1: cd/m2 to PU21 in [0, 1], a parabola in the stops above the darkest level."""
    stops = torch.log2(nits.clamp(MIN_NITS, MAX_NITS) / MIN_NITS)  # log2(L) - L_min
    return A * stops**2 + B * stops


def decode(pu: Tensor) -> Tensor:
    """Eq. 2: PU21 to cd/m2, by the parabola's positive root."""
    stops = (torch.sqrt(B**2 + 4 * A * pu.clamp(0, 1)) - B) / (2 * A)
    return (MIN_NITS * torch.exp2(stops)).clamp(MIN_NITS, MAX_NITS)


def scale_to_peak(linear: Tensor, peak: float = PEAK_NITS) -> Tensor:
    """Sec. 3.1: a file's values have no unit, so the brightest is declared to be `peak`. Black stays black.

    The paper says the largest luminance. Its code, and so its LoRAs, use the largest channel value.
    """
    linear = linear.clamp(min=0)
    brightest = linear.amax(0).flatten()
    first, second = brightest.topk(min(2, len(brightest))).values[[0, -1]]
    top = torch.minimum(first, 64 * second) if second > 0 else first  # ours: one faulty pixel must not blacken the rest
    return (linear / top.clamp(min=1e-30)).clamp(max=1) * peak


# The two encodings that the paper compares with PU21 (Sec. C, in its supplement)

M1, M2, C1, C2, C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128  # SMPTE ST 2084


def pq_encode(nits: Tensor) -> Tensor:
    """cd/m2 to PQ in [0, 1], the curve of HDR television."""
    y = (nits / MAX_NITS).clamp(0, 1) ** M1
    return ((C1 + C2 * y) / (1 + C3 * y)) ** M2


def pq_decode(pq: Tensor) -> Tensor:
    e = pq.clamp(0, 1) ** (1 / M2)
    return MAX_NITS * ((e - C1).clamp(min=0) / (C2 - C3 * e)) ** (1 / M1)


def linear_encode(nits: Tensor) -> Tensor:
    """The paper's counter-example: no curve, only a division by the peak."""
    return (nits / PEAK_NITS).clamp(0, 1)


def linear_decode(code: Tensor) -> Tensor:
    return code.clamp(0, 1) * PEAK_NITS


class Encoding(NamedTuple):
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


ENCODINGS = {
    "pu21": Encoding(encode, decode),
    "pq": Encoding(pq_encode, pq_decode),
    "linear": Encoding(linear_encode, linear_decode),
}


def to_model(linear: Tensor, encoding: str = "pu21", white: float | None = None) -> Tensor:
    """Sec. 3.1: the peak at 4000 cd/m2 (or else 1.0 at `white`), then PU21, then a network's range of [-1, 1]."""
    nits = linear * white if white else scale_to_peak(linear)
    return 2 * ENCODINGS[encoding].encode(nits) - 1


def from_model(picture: Tensor, encoding: str = "pu21", white: float = 1.0) -> Tensor:
    """From [-1, 1] to cd/m2, or to multiples of `white`. Scaling to the peak is not undone."""
    return ENCODINGS[encoding].decode((picture + 1) / 2) / white


def authors_scale(linear: Tensor, task: str) -> Tensor:
    """A generated picture has no exposure of its own. These are the ones that the authors' scripts give it."""
    if task == "raw":
        return scale_to_peak(linear, 32)
    nits = scale_to_peak(linear)
    luminance = 0.2126 * nits[0] + 0.7152 * nits[1] + 0.0722 * nits[2]
    return nits * 16 / max(16, float(luminance.quantile(0.995)))  # dimmed until 99.5% of it is under 16
