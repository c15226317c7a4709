"""LPIPS (Zhang et al., 2018) and DISTS (Ding et al., 2020): how different two pictures look, in VGG-16's features.

LPIPS compares the features place by place. DISTS compares their means and their co-variation, so it forgives a texture
that was drawn anew. The channel weights are their authors'; VGG-16 is downloaded (550 MB) at the first use.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from x2hdr_assets import ASSETS
from x2hdr_lib.models import checkpoint

VGG = "timm/vgg16.tv_in1k"
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # the convolutions' numbers in the checkpoint
WIDTHS = [64, 128, 256, 512, 512]


def l2_pool(x: Tensor) -> Tensor:
    """DISTS halves the size with a root mean square, which aliases less than a maximum."""
    taps = x.new_tensor([0.25, 0.5, 0.25])
    kernel = torch.outer(taps, taps).expand(x.shape[1], 1, 3, 3)
    return (F.conv2d(x**2, kernel, stride=2, padding=1, groups=x.shape[1]) + 1e-12).sqrt()


class Perceptual:
    def __init__(self, device: torch.device | str = "cpu") -> None:
        vgg = checkpoint.Source(VGG).tensors("", "model")
        self.vgg = {name: w.to(device) for name, w in vgg.items() if name.startswith("features.")}
        weights, _ = checkpoint.read(ASSETS / "channel_weights.safetensors")
        self.weights = {name: w.to(device) for name, w in weights.items()}

    def features(self, srgb: Tensor, pool: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """(B, 3, H, W) in [0, 1] to the output of each of the five stages."""
        mean, std = srgb.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
        x = ((srgb - mean) / std).contiguous(memory_format=torch.channels_last)
        stages: list[Tensor] = []
        for stage in STAGES:
            x = pool(x) if stages else x
            for n in stage:
                x = F.relu(F.conv2d(x, self.vgg[f"features.{n}.weight"], self.vgg[f"features.{n}.bias"], padding=1))
            stages.append(x.float())
        return stages

    def lpips(self, a: Tensor, b: Tensor, mask: Tensor | None = None) -> Tensor:
        """Pictures in [-1, 1], and optionally a (B, 1, H, W) mask of the pixels that count, to (B,) distances."""
        both = [self.features((x + 1) / 2, lambda x: F.max_pool2d(x, 2)) for x in (a, b)]
        total = a.new_zeros(len(a))
        for fa, fb, weight in zip(*both, self.weights["lpips"].split(WIDTHS), strict=True):
            unit_a, unit_b = (f * (f.square().sum(1, keepdim=True) + 1e-20).rsqrt() for f in (fa, fb))
            distance = ((unit_a - unit_b).square() * weight[:, None, None]).sum(1, keepdim=True)
            counted = torch.ones_like(distance) if mask is None else F.interpolate(mask, distance.shape[2:])
            total = total + (distance * counted).sum((1, 2, 3)) / counted.sum((1, 2, 3)).clamp(min=1)
        return total

    def dists(self, a: Tensor, b: Tensor) -> Tensor:
        """Pictures in [0, 1] to (B,) distances."""
        means, structures = [], []
        for fa, fb in zip([a, *self.features(a, l2_pool)], [b, *self.features(b, l2_pool)], strict=True):
            (var_a, mean_a), (var_b, mean_b) = (torch.var_mean(f, (2, 3), correction=0) for f in (fa, fb))
            covariance = (fa * fb).mean((2, 3)) - mean_a * mean_b
            means.append((2 * mean_a * mean_b + 1e-6) / (mean_a**2 + mean_b**2 + 1e-6))
            structures.append((2 * covariance + 1e-6) / (var_a + var_b + 1e-6))
        weights = torch.cat([self.weights["dists_alpha"], self.weights["dists_beta"]])
        return 1 - torch.cat(means + structures, dim=1) @ weights / weights.sum()
