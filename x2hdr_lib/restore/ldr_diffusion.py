"""The second paper (Dalal et al.): a photo to HDR by a conditional DDPM on pixels.

An encoder turns the photo into a latent, and the U-Net predicts the noise in an HDR picture given that latent. Four
losses train it. The paper leaves open the constants below, the layer sizes and the HDR normalisation: those here are
ours. Its first three equations are in diffusion.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import diffusion
import pu21
from flux_model import sinusoids
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore import pixel_model

WEIGHTS = {"multiscale": 1.0, "reconstruction": 1.0, "lpips": 1.0, "exposure": 0.01}  # the last is the paper's zeta
DROP_RATE = 0.1  # how often training hides the photo, so that guidance has something to compare with
GUIDANCE = 1.0
STEPS = 30
Distance = Callable[[Tensor, Tensor], Tensor]  # two batches of pictures to (B,)


def multiscale_loss(predicted: Tensor, noise: Tensor) -> Tensor:
    """Dalal Eq. 4: the loss at four sizes, each weighed by 1 / size, so that fine detail does not drown the layout.

    As printed it is 2 / size times the plain loss, and the other terms swamp it. We scale it to equal the plain loss
    on an error that is white noise, of which shrinking keeps 1 / factor^2.
    """
    factors = (1, 2, 4, 8)
    losses = [factor * downsampled_loss(predicted, noise, factor) for factor in factors]
    return torch.stack(losses).sum() / sum(1 / factor for factor in factors)


def downsampled_loss(predicted: Tensor, noise: Tensor, factor: int) -> Tensor:
    """Dalal Eq. 5: the squared error of the noise after shrinking by `factor`, as a mean over channels too."""
    return F.avg_pool2d(predicted - noise, factor).square().mean()


def reconstruction_loss(decoded: Tensor, ldr: Tensor) -> Tensor:
    """Dalal Eq. 6: the latent must hold enough to give the photo back."""
    return F.mse_loss(decoded, ldr)


def perceptual_loss(lpips: Distance, predicted_noisy: Tensor, noisy: Tensor) -> Tensor:
    """Dalal Sec. 3.3: LPIPS between the noisy picture and the one that the predicted noise would have made."""
    return lpips(predicted_noisy, noisy).mean()


def exposure_loss(hdr: Tensor, ldr: Tensor, alpha_bar: Tensor) -> Tensor:
    """Dalal Eq. 7: -|level(hdr) - level(ldr)|, where level(x) = sum(x) / sum(max(x, 1)), which in [0, 1] is the mean.

    It rewards any change of brightness, so both pictures must be in one encoding. We weigh it by alpha_bar: the loss on
    the noise hardly constrains the picture where alpha_bar is small, and this term would push it away unopposed.
    """
    hdr_level, ldr_level = (x.sum((1, 2, 3)) / x.clamp(min=1).sum((1, 2, 3)) for x in (hdr, ldr))
    return -(alpha_bar * (hdr_level - ldr_level).abs()).mean()


@dataclass(frozen=True)
class Config:
    size: int  # the side of the training pictures, which sets the schedule's shift
    widths: tuple[int, ...] = (32, 64, 96, 128, 128)
    latent: int = 8
    clip_marker: float = 0.0  # what the encoder's input gains where the photo reaches white

    @classmethod
    def for_size(cls, size: int) -> "Config":
        """With levels down to 4x4 cells. A deeper one would train on its padding, which a large picture lacks."""
        return cls(size, cls.widths[: size.bit_length() - 3], clip_marker=1.0)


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

    def encode(self, ldr: Tensor) -> Tensor:
        """sRGB in [0, 1] to (B, latent, H / 2, W / 2). The steep term tells what clipped from what is merely bright."""
        return self.encoder(2 * ldr - 1 + self.config.clip_marker * ldr**40)

    def predict_noise(self, z: Tensor, t: Tensor, latent: Tensor) -> Tensor:
        """noise = sqrt(alpha_bar) v + sqrt(1 - alpha_bar) z, where the U-Net gives v and `latent` is the photo's.

        When z is nearly all noise, the U-Net would otherwise have to copy it, and its least error would swamp x0.
        """
        v = self.unet(torch.cat([z, F.interpolate(latent.float(), scale_factor=2)], dim=1), sinusoids(1000 * t, 32))
        alpha_bar = diffusion.per_picture(diffusion.shifted_cosine_schedule(t, self.config.size))
        return alpha_bar.sqrt() * v + (1 - alpha_bar).sqrt() * z

    def loss(
        self,
        hdr: Tensor,
        ldr: Tensor,
        noise: Tensor,
        t: Tensor,
        keep: Tensor,
        weights: Mapping[str, float],
        lpips: Distance | None,
    ) -> Tensor:
        """Dalal Eq. 8: the weighted sum of the losses in `weights`. Without the multiscale one, DDPM's own stands in.

        `hdr` is linear with white at 1, `ldr` is sRGB in [0, 1], and `keep` is 0 where the photo is to be hidden.
        """
        x0 = pu21.to_model(hdr, white=pu21.WHITE_NITS)
        alpha_bar = diffusion.shifted_cosine_schedule(t, self.config.size)
        z = diffusion.add_noise(x0, noise, alpha_bar)
        latent = self.encode(ldr)
        predicted = self.predict_noise(z, t, latent * diffusion.per_picture(keep))

        if "multiscale" in weights:
            total = weights["multiscale"] * multiscale_loss(predicted, noise)
        else:
            total = F.mse_loss(predicted, noise)
        if "reconstruction" in weights:
            total = total + weights["reconstruction"] * reconstruction_loss(self.decoder(latent).float(), ldr)
        if lpips:
            total = total + weights["lpips"] * perceptual_loss(lpips, diffusion.add_noise(x0, predicted, alpha_bar), z)
        if "exposure" in weights:
            estimate = rgb.from_signed(diffusion.remove_noise(z, predicted, alpha_bar))  # PU21, in [0, 1]
            photo = pu21.encode(rgb.from_srgb(ldr) * pu21.WHITE_NITS)
            total = total + weights["exposure"] * exposure_loss(estimate, photo, alpha_bar)
        return total

    def reconstruct(self, small: Capture, task: str, options: Options) -> Tensor:
        """Dalal Sec. 2.2: a photo at the working size to linear HDR, by DDPM's own sampler."""
        height, width = small.size
        device = self.unet.conv_in.weight.device
        ldr = rgb.to_srgb(small.linear.to(device) / small.white)[None]
        ldr = F.pad(ldr, (0, width % 2, 0, height % 2), mode="replicate")  # the encoder halves its sides
        latent = self.encode(ldr)
        scale = GUIDANCE if options.guidance is None else options.guidance

        def guided(z: Tensor, t: Tensor) -> Tensor:
            conditional = self.predict_noise(z, t, latent)
            if scale == 1:
                return conditional
            return diffusion.guide(self.predict_noise(z, t, torch.zeros_like(latent)), conditional, scale)

        generator = options.generator(task)
        times = torch.linspace(1, 0, (options.steps or STEPS) + 1)
        alpha_bars = diffusion.shifted_cosine_schedule(times, self.config.size).tolist()
        noise = torch.randn(ldr.shape, generator=generator).to(device)
        code = diffusion.ddim(guided, noise, times[:-1].tolist(), alpha_bars, generator)
        return pu21.from_model(code[0, :, :height, :width], white=pu21.WHITE_NITS).cpu()
