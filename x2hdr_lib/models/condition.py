"""A capture as the paper's RAW and LDR LoRAs must be given it: prepared as their training pictures were."""

from dataclasses import replace

from torch import Tensor

from pu21 import to_model
from x2hdr_lib.pictures import rgb
from x2hdr_lib.pictures.capture import Capture


def condition_picture(capture: Capture, task: str, size: tuple[int, int], encoding: str = "pu21") -> Tensor:
    """Sec. 5: a capture at the working size, in [-1, 1], prepared as the authors' LoRAs saw theirs in training."""
    if task == "ldr":  # a photo goes in as the 8-bit sRGB that it is, with no PU21
        srgb = rgb.resize(rgb.to_srgb(capture.rec709()), size, mode="bicubic")
        return (255 * srgb).round().clamp(0, 255) / 127.5 - 1
    small = replace(capture, linear=rgb.resize(capture.linear, size, antialias=False))  # unsmoothed: noise survives
    if capture.daylight is None:  # an EXR, which has no white balance to undo
        return to_model(small.rec709(), encoding)
    return to_model(small.plain(capture.daylight).clamp(0, 1), encoding)  # at a fixed white balance, and cut at white
