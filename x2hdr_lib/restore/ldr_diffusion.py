"""The second paper (Dalal et al.): a photo to HDR by a conditional DDPM on pixels.

An encoder turns the photo into a latent, and the U-Net predicts the noise in an HDR picture given that latent. Four
losses train it. The paper leaves open the constants below, the layer sizes and the HDR normalisation: those here are
ours. Its first three equations are in diffusion.py.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffusion
from layers import sinusoids
from x2hdr_lib.models.perceptual import Perceptual
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore import highlights, pixel_model

ZETA = 0.01  # the weight of the exposure loss
DROP_RATE = 0.1  # how often training hides the photo, so that guidance has something to compare with
GUIDANCE, STEPS = 1.0, 30
LOSSES = ("multiscale", "reconstruction", "lpips", "exposure")


def multiscale_loss(predicted: Tensor, noise: Tensor) -> Tensor:
    """Dalal Eq. 4: the loss at four sizes, each weighed by 1 / size, so that fine detail does not drown the layout."""
    losses = [downsampled_loss(predicted, noise, factor) / (noise.shape[-1] // factor) for factor in (1, 2, 4, 8)]
    return torch.stack(losses).sum()


def downsampled_loss(predicted: Tensor, noise: Tensor, factor: int) -> Tensor:
    """Dalal Eq. 5: the squared error of the noise after shrinking by `factor`, as a mean over channels too."""
    return F.avg_pool2d(predicted - noise, factor).square().mean()


def reconstruction_loss(decoded: Tensor, ldr: Tensor) -> Tensor:
    """Dalal Eq. 6: the latent must hold enough to give the photo back."""
    return F.mse_loss(decoded, ldr)


def perceptual_loss(judge: Perceptual, predicted_noisy: Tensor, noisy: Tensor) -> Tensor:
    """Dalal Sec. 3.3: LPIPS between the noisy picture and the one that the predicted noise would have made."""
    return judge.lpips(predicted_noisy, noisy).mean()


def exposure_loss(hdr: Tensor, ldr: Tensor) -> Tensor:
    """Dalal Eq. 7: -zeta |level(hdr) - level(ldr)|, where level(x) = sum(x) / sum(max(x, 1)).

    On values in [0, 1] a level is just the mean, so this rewards any change of brightness, right or wrong.
    """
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
    """Dalal Fig. 1: an autoencoder for the photo, and a U-Net that is given its latent."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.encoder = nn.Sequential(nn.PixelUnshuffle(2), *convolutions(12, config.latent))
        self.decoder = nn.Sequential(*convolutions(config.latent, 12), nn.PixelShuffle(2))
        self.unet = pixel_model.UNet(pixel_model.Config(3 + config.latent, config.widths, context=32))

    def predict_noise(self, z: Tensor, t: Tensor, latent: Tensor) -> Tensor:
        """noise = sqrt(alpha_bar) v + sqrt(1 - alpha_bar) z, where the U-Net gives v and `latent` is the photo's.

        When z is nearly all noise, the U-Net would otherwise have to copy it, and its least error would swamp x0.
        """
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
        """Dalal Eq. 8: the sum of the four losses, or of those named in `losses`.

        `x0` is PU21 in [-1, 1], `ldr` is sRGB in [0, 1], and `keep` is 0 for each picture whose photo is hidden.
        """
        alpha_bar = diffusion.shifted_cosine_schedule(t, self.config.size)
        z, latent = diffusion.add_noise(x0, noise, alpha_bar), self.encoder(2 * ldr - 1)
        predicted = self.predict_noise(z, t, latent * diffusion.per_picture(keep))

        total = multiscale_loss(predicted, noise) if "multiscale" in losses else F.mse_loss(predicted, noise)
        if "reconstruction" in losses:
            total = total + reconstruction_loss(self.decoder(latent).float(), ldr)
        if "lpips" in losses and judge:
            total = total + perceptual_loss(judge, diffusion.add_noise(x0, predicted, alpha_bar), z)
        if "exposure" in losses:
            hdr = diffusion.remove_noise(z, predicted, alpha_bar)
            total = total + exposure_loss(rgb.from_signed(hdr), ldr)
        return total

    def reconstruct(self, small: Capture, task: str, options: Options) -> Tensor:
        """Dalal Sec. 2.2: a photo at the working size to linear HDR, by DDPM's own sampler."""
        (height, width), device = small.size, self.unet.conv_in.weight.device
        ldr = rgb.to_srgb(small.linear.to(device) / small.white)[None]
        ldr = F.pad(ldr, (0, width % 2, 0, height % 2), mode="replicate")  # the encoder halves its sides
        latent = self.encoder(2 * ldr - 1)
        scale = GUIDANCE if options.guidance is None else options.guidance

        def guided(z: Tensor, t: Tensor) -> Tensor:
            conditional = self.predict_noise(z, t, latent)
            if scale == 1:
                return conditional
            return diffusion.guide(self.predict_noise(z, t, torch.zeros_like(latent)), conditional, scale)

        generator, times = options.generator(task), torch.linspace(1, 0, (options.steps or STEPS) + 1)
        alpha_bars = diffusion.shifted_cosine_schedule(times, self.config.size).tolist()
        noise = torch.randn(ldr.shape, generator=generator).to(device)
        code = diffusion.ddim(guided, noise, times[:-1].tolist(), alpha_bars, generator)
        return highlights.decode(code[0, :, :height, :width]).cpu()
