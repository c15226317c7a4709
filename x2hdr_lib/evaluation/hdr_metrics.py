"""How much range a picture has, and how close it is to a reference.

Errors in linear values would count only the highlights. PU21 PSNR counts them as the eye does, but needs absolute
levels; 6 dB more is half the error. The Q* metrics need no levels: they cut the reference into a stack of ordinary
photos, find the exposure of the test picture that best matches each, and apply an ordinary metric to each pair.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

import pu21
from x2hdr_lib.models.perceptual import Perceptual
from x2hdr_lib.pictures import rgb
from x2hdr_lib.pictures.tonal_range import dynamic_range, gaussian_blur


def psnr(a: Tensor, b: Tensor) -> float:
    return -10 * math.log10(max(float(F.mse_loss(a, b)), 1e-20))


def pu21_psnr(nits: Tensor, reference_nits: Tensor) -> float:
    """PSNR of the values of Eq. 1, with the top of their range as the peak. Both pictures are in cd/m2."""
    return psnr(pu21.encode(nits), pu21.encode(reference_nits))


def gfxdisp_pu21(nits: Tensor) -> Tensor:
    """Mantiuk and Azimi's own default curve ("banding_glare"), which is not Eq. 1. 100 cd/m2 gives 256."""
    y = nits.double().clamp(pu21.MIN_NITS, pu21.MAX_NITS) ** 0.9062562627
    return 596.3148142 * (((0.353487901 + 0.3734658629 * y) / (1 + 8.277049286e-5 * y)) ** 0.09150303166 - 0.9099517204)


def gfxdisp_psnr(nits: Tensor, reference_nits: Tensor) -> float:
    """The PU21-PSNR that papers report, as in github.com/gfxdisp/pu21: that curve on RGB, with 256 as the peak."""
    return psnr(gfxdisp_pu21(nits) / 256, gfxdisp_pu21(reference_nits) / 256)


def match_exposure(linear: Tensor, reference: Tensor) -> Tensor:
    """Scale a picture to agree with the reference over the middle half of the reference's tones."""
    tones = rgb.luminance(reference)
    middle = (tones >= rgb.quantile(tones, 0.25)) & (tones <= rgb.quantile(tones, 0.75))
    return linear * (tones[middle].mean() / rgb.luminance(linear)[middle].mean().clamp(min=1e-30))


def capture_psnr(linear: Tensor, scene: Tensor) -> float:
    """PU21 PSNR of a reconstruction against the exposed scene, with the camera's white at 100 cd/m2."""
    return pu21_psnr(match_exposure(linear, scene) * pu21.WHITE_NITS, scene * pu21.WHITE_NITS)


# The Q* metrics of Cao et al. (2024). The constants are those of the X2HDR authors' code.


def display(linear: Tensor, k: float | Tensor, floor: float = 1e-12) -> Tensor:
    """What an ordinary screen of 7 stops shows when 2^k is white."""
    return ((linear / (2**k + 1e-8) - 1 / 128) / (1 - 1 / 128)).clamp(floor, 1) ** (1 / 2.2)


def exposure_stack(reference: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The reference every 8/3 stops, unless nearly white or black, each with weights for its well-exposed pixels."""
    if not (reference > 0).any():
        raise ValueError("the reference is black")
    reference = reference.clamp(min=reference[reference > 0].min())
    low, high = (float(x) for x in rgb.luminance(reference).log2().aminmax())
    stack = [display(reference, low + 8 / 3 * i, 1e-8) for i in range(1, 3 * math.ceil((high - low) / 8) + 1)]
    black = 0.000232  # what `display` makes of its floor
    stack = [x for x in stack if (x == 1).float().mean() < 0.875 and (x <= black).float().mean() <= 0.75]
    if not stack:
        raise ValueError("the reference has no usable exposure: it is flat")
    tones = rgb.luminance(torch.stack(stack))
    weights = torch.where((tones > 0.1) & (tones < 0.9), 1, 1e-5)
    weights = weights / weights.sum(0)
    weights = weights * (weights >= (1 - 1e-6) / len(stack))  # a pixel counts only where it has its fair share
    return [(shown, weight) for shown, weight in zip(stack, weights, strict=True) if weight.any()]


def ssim_map(a: Tensor, b: Tensor) -> Tensor:
    """Wang et al.'s SSIM at each pixel and channel, in an 11x11 Gaussian window."""
    blurred = gaussian_blur(torch.cat([a, b, a * a + b * b, a * b]), sigma=1.5, radius=5, padding="constant")
    mean_a, mean_b, squares, product = blurred.chunk(4)
    means = mean_a**2 + mean_b**2
    brightness = (2 * mean_a * mean_b + 0.01**2) / (means + 0.01**2)
    return brightness * (2 * (product - mean_a * mean_b) + 0.03**2) / (squares - means + 0.03**2)


def minimise(loss: Callable[[float], float], start: float) -> float:
    """The best whole stop within 8 of `start`, then ever finer grids round it. The loss can have several dips."""
    loss = cache(loss)
    best = min((start + i for i in range(-8, 9)), key=loss)
    for level in range(1, 8):
        best = min([best + i / 4**level for i in range(-3, 4)], key=loss)
    return best


FIT_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {  # unweighted, as in the authors' code
    "q_psnr": F.mse_loss,
    "q_ssim": lambda a, b: 1 - ssim_map(a, b).mean(),
    "q_lpips": F.l1_loss,
    "q_dists": F.l1_loss,
}


def best_exposure(metric: str, test: Tensor, shown: Tensor) -> float:
    """The k at which `test` looks most like one exposure of the reference. It starts where a mid-tone agrees."""
    share = float((shown < 0.5).float().mean().clamp(0.01, 0.99))
    start = math.log2(max(rgb.quantile(test, share), 1e-9) / 0.5**2.2)
    return minimise(lambda k: float(FIT_LOSSES[metric](display(test, k), shown)), start)


perceptual = cache(Perceptual)  # loads VGG-16 once


def compare(metric: str, test: Tensor, shown: Tensor, weight: Tensor) -> Tensor:
    """One ordinary metric on one exposure."""
    if metric == "q_psnr":
        error = ((test - shown).square() * weight).sum() / (3 * weight.sum())
        return 10 * (shown.max() ** 2 / error.clamp(min=1e-10)).log10()
    if metric == "q_ssim":
        return (ssim_map(test, shown) * weight).sum() / (3 * weight.sum())
    if min(test.shape[1:]) < 16:
        raise ValueError(f"{metric} needs 16 pixels a side")
    mask = (weight > 0).float()[None]
    if metric == "q_dists":
        return perceptual().dists(test * mask, shown * mask)
    # The authors hand LPIPS values in [0, 1] where it expects [-1, 1]. So do we, to get their numbers.
    return perceptual().lpips(test * mask, shown * mask, mask)


def q_star(metric: str, linear: Tensor, reference: Tensor) -> float:
    """Sec. 6.1: the mean of a metric over the reference's exposures, each against the best exposure of `linear`."""
    test = linear / linear.max().clamp(min=1e-30)
    values = []
    for shown, weight in exposure_stack(reference):
        matched = display(test, best_exposure(metric, test, shown))
        values.append(float(compare(metric, matched, shown, weight)))
    return sum(values) / len(values)


def jod(nits: Tensor, reference_nits: Tensor) -> float:
    """ColorVideoVDP, where 10 is no visible difference, on its 30-inch 4K display, widened to the range of PU21."""
    try:
        import pycvvdp
    except ImportError:
        raise ValueError('jod needs ColorVideoVDP: pip install ".[jod]"') from None
    contrast = pu21.MAX_NITS / pu21.MIN_NITS  # the display's own peak, 1500 cd/m2, would hide our top 1.4 stops
    light = pycvvdp.vvdp_display_photo_eotf(pu21.MAX_NITS, contrast, "BT.709-linear", E_ambient=10)
    metric = pycvvdp.cvvdp(display_name="standard_hdr_linear", display_photometry=light, quiet=True)
    return float(metric.predict(nits.clamp(min=0), reference_nits.clamp(min=0), dim_order="CHW")[0])


def score(metric: str, linear: Tensor, reference: Tensor | None = None) -> float:
    """Any metric by name. For those in cd/m2, the reference's peak is put at 4000 and mid-tones are matched."""
    if metric == "stops":
        return dynamic_range(linear)
    if reference is None or reference.shape != linear.shape:
        raise ValueError(f"{metric} needs a reference of the same size")
    if metric in FIT_LOSSES:
        return q_star(metric, linear, reference)
    if metric == "capture_psnr":
        return capture_psnr(linear, reference)
    nits = pu21.scale_to_peak(reference)
    return {"pu21_psnr": pu21_psnr, "gfxdisp_psnr": gfxdisp_psnr, "jod": jod}[metric](
        match_exposure(linear, nits), nits
    )


def scores(metrics: Iterable[str], linear: Tensor, reference: Tensor | None = None) -> dict[str, float]:
    values = {metric: score(metric, linear, reference) for metric in metrics}
    if not all(map(math.isfinite, values.values())):
        raise ValueError("a score is not finite")
    return values
