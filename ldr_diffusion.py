"""The second paper (Dalal et al.): a photo to HDR by a conditional DDPM on pixels.

An encoder turns the photo into a latent, and the U-Net names the noise in an HDR picture given that latent. Four losses
train it (Eq. 8). The paper leaves ZETA, GUIDANCE, DROP_RATE, the layer sizes and the HDR normalisation open: those here
are ours. Its Eq. 1 to 3 are in diffusion.py.

    python train.py --model pixel --task ldr --objective ddpm --losses multiscale,reconstruction
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffusion
import highlights
import pixel_model
import rgb
from layers import sinusoids
from perceptual import Perceptual

ZETA, GUIDANCE, DROP_RATE = 0.01, 1.0, 0.1
LOSSES = ("multiscale", "reconstruction", "lpips", "exposure")


def multiscale_loss(predicted: Tensor, noise: Tensor) -> Tensor:
    """Eq. 4 and 5: the error at full size, a half, a quarter and an eighth, each weighed by 1 / its size."""
    errors = [F.avg_pool2d(predicted - noise, factor) for factor in (1, 2, 4, 8)]
    return torch.stack([error.square().mean() / error.shape[-1] for error in errors]).sum()


def reconstruction_loss(decoded: Tensor, ldr: Tensor) -> Tensor:
    """Eq. 6: the latent must hold enough to give the photo back."""
    return F.mse_loss(decoded, ldr)


def perceptual_loss(judge: Perceptual, predicted_noisy: Tensor, noisy: Tensor) -> Tensor:
    """Section 3.3: LPIPS between the noisy picture and the one that the predicted noise would have made."""
    return judge.lpips(predicted_noisy, noisy).mean()


def exposure_loss(hdr: Tensor, ldr: Tensor) -> Tensor:
    """Eq. 7 as printed. In [0, 1] each ratio is a mean, so it rewards any change of brightness, right or wrong."""
    hdr_level, ldr_level = (x.sum((1, 2, 3)) / x.clamp(min=1).sum((1, 2, 3)) for x in (hdr, ldr))
    return -ZETA * (hdr_level - ldr_level).abs().mean()


@dataclass(frozen=True)
class Config:
    size: int  # the side of the training pictures, which sets the schedule's shift
    widths: tuple[int, ...] = pixel_model.HIGHLIGHTS.widths
    latent: int = 8


def convolutions(in_width: int, out_width: int) -> list[nn.Module]:
    return [nn.Conv2d(in_width, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, out_width, 3, padding=1)]


class DDPM(nn.Module):
    steps = 30

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.encoder = nn.Sequential(nn.PixelUnshuffle(2), *convolutions(12, config.latent))
        self.decoder = nn.Sequential(*convolutions(config.latent, 12), nn.PixelShuffle(2))
        self.unet = pixel_model.UNet(pixel_model.Config(3 + config.latent, config.widths, context=32))

    def predict_noise(self, z: Tensor, t: Tensor, latent: Tensor) -> Tensor:
        """Nearly pure noise is passed round the network (v-prediction), or its least error would swamp the picture."""
        v = self.unet(torch.cat([z, F.interpolate(latent.float(), scale_factor=2)], dim=1), sinusoids(1000 * t, 32))
        alpha_bar = diffusion.per_picture(diffusion.shifted_cosine_schedule(t, self.config.size))
        return alpha_bar.sqrt() * v + (1 - alpha_bar).sqrt() * z

    def loss(
        self,
        x0: Tensor,
        ldr: Tensor,
        noise: Tensor,
        t: Tensor,
        keep: Tensor,
        losses: Collection[str],
        judge: Perceptual | None,
    ) -> Tensor:
        """Eq. 8. `x0` is PU21 in [-1, 1], `ldr` is sRGB in [0, 1], and `keep` is 0 where the condition is dropped."""
        alpha_bar = diffusion.shifted_cosine_schedule(t, self.config.size)
        z, latent = diffusion.add_noise(x0, noise, alpha_bar), self.encoder(2 * ldr - 1)
        predicted = self.predict_noise(z, t, latent * diffusion.per_picture(keep))

        total = multiscale_loss(predicted, noise) if "multiscale" in losses else F.mse_loss(predicted, noise)
        if "reconstruction" in losses:
            total = total + reconstruction_loss(self.decoder(latent).float(), ldr)
        if judge:
            total = total + perceptual_loss(judge, diffusion.add_noise(x0, predicted, alpha_bar), z)
        if "exposure" in losses:
            hdr = diffusion.remove_noise(z, predicted, alpha_bar)
            total = total + exposure_loss(((hdr + 1) / 2).clamp(0, 1), ldr)
        return total

    def reconstruct(
        self, measured: Tensor, clipped: Tensor, steps: int, seed: int, guidance: float | None, solver: str
    ) -> Tensor:
        """One linear (3, H, W) photo to HDR, by DDPM's ancestral sampling."""
        height, width = measured.shape[1:]
        ldr = F.pad(rgb.to_srgb(measured)[None], (0, width % 2, 0, height % 2), mode="replicate")
        latent, scale = self.encoder(2 * ldr - 1), GUIDANCE if guidance is None else guidance

        def guided(z: Tensor, t: Tensor) -> Tensor:
            conditional = self.predict_noise(z, t, latent)
            return (
                conditional if scale == 1 else diffusion.guide(self.predict_noise(z, t, 0 * latent), conditional, scale)
            )

        generator, times = torch.Generator().manual_seed(seed), torch.linspace(1, 0, steps + 1)
        alpha_bars = diffusion.shifted_cosine_schedule(times, self.config.size).tolist()
        noise = torch.randn(ldr.shape, generator=generator).to(ldr)
        return highlights.decode(
            diffusion.ddim(guided, noise, times[:-1].tolist(), alpha_bars, generator)[0, :, :height, :width]
        )
