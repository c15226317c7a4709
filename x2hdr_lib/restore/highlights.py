"""The `pixel` model's guess at what clipped: the paper's flow matching, on PU21 pixels, with no VAE and no LoRA.

Three things let under two million parameters do this. Sensor white is pinned at 100 cd/m2, so the network knows the
exposure. It may only brighten, and only what clipped. And it predicts the clean picture, so its first step, from
pure noise, is the average of all plausible highlights; further steps commit to one of them.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import diffusion
import pu21
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore.filters import fill
from x2hdr_lib.restore.pixel_model import Config, UNet

encode = partial(pu21.to_model, white=pu21.WHITE_NITS)
decode = partial(pu21.from_model, white=pu21.WHITE_NITS)
CONFIG = Config(in_channels=15, widths=(32, 64, 96, 128, 128), context=20, out_channels=9, smooth=True)
PIXELS = 1024 * 512  # the default working size
WIDER_LOOKS = (320 * 320, 144 * 144)  # in pixels
STOP = 0.125  # what one doubling adds to `encode`, near white


def summarise(measured: Tensor, clipped: Tensor) -> Tensor:
    """The whole frame in 19 numbers: a histogram of green in half stops, and the share of each channel that clipped.

    It tells an overcast sky that only just clipped, with much else right below white, from a window in a dark room.
    """
    stops = measured[1][clipped[1] < 0.5].clamp(2**-8, 1).log2()
    shares = torch.histc(stops.cpu(), bins=16, min=-8, max=0).to(measured) / measured[1].numel()
    return 3 * torch.cat([shares, clipped.mean((1, 2))]).sqrt()


def propagate(measured: Tensor, clipped: Tensor) -> Tensor:
    """(B, 6, H, W): the stops that each channel lacks, judged from either of the other two.

    This is what RAW developers do: the ratio of two channels is carried in from the bright pixels where both were
    measured. It is exact in a white cloud and wrong in a flame, so the network decides how far to believe it.
    """
    stops = (measured.clamp(min=0) + 0.02).log2()
    ratios = stops - stops.roll(1, 1)  # red over blue, green over red, blue over green
    both = (1 - 4 * clipped.maximum(clipped.roll(1, 1))).clamp(min=0)
    weight = 0.5 * both * measured.amax(1, keepdim=True).clamp(0.01, 1) ** 4
    surplus = ratios - fill(ratios.flatten(0, 1), weight.flatten(0, 1)).view_as(ratios)
    return torch.cat([-surplus, surplus.roll(-1, 1)], dim=1).clamp(0, 6)


class Flow(UNet):
    def velocity(self, measured: Tensor, clipped: Tensor, summary: Tensor) -> diffusion.Denoiser:
        """Bind the condition: (B, 3, H, W) linear values, their clipped shares, and (B, 19) summaries."""
        condition = encode(measured)
        mask = clipped.sqrt()  # a pixel that only partly clipped can still hide much light
        propagated = propagate(measured, clipped) * mask.repeat(1, 2, 1, 1)

        def predict_x0(z: Tensor, t: Tensor) -> Tensor:
            # z - (1 - t) condition = (1 - t) (x0 - condition) + t noise: what clipped, under noise.
            # It is faded out towards t = 1, where it is noise alone.
            signal = diffusion.per_picture(1 - t)
            hint = signal * (z - signal * condition)
            pictures = torch.cat([4 * condition, 2 * mask, 2 * hint, propagated], dim=1)  # each of about unit size
            outputs = self(pictures[:, : self.config.in_channels], torch.cat([summary, 1 - t[:, None]], dim=1))
            stops = F.softplus(2 * outputs[:, :3])  # never negative
            if self.config.out_channels > 3:  # networks of version 0.1 know nothing of `propagate`
                belief = 1.1 * torch.sigmoid(2 * outputs[:, 3:] - 1)
                stops = stops + (belief * propagated).unflatten(1, (2, 3)).sum(1)
            return condition + mask * stops * STOP

        return diffusion.velocity_from_clean(predict_x0)

    def sample(self, small: Capture, task: str, options: Options) -> Tensor:
        """A capture with its highlights put back, in PU21."""
        device = self.conv_in.weight.device
        measured = small.linear.to(device) / small.white
        clipped = small.clipped.to(device)
        noise = torch.randn(1, *measured.shape, generator=options.generator(task)).to(device)
        velocity = self.velocity(measured[None], clipped[None], summarise(measured, clipped)[None])
        return diffusion.SOLVERS[options.solver](velocity, noise, diffusion.flow_times(options.steps or 1))[0].cpu()

    def reconstruct(self, small: Capture, task: str, options: Options) -> Tensor:
        """A capture at the working size, with its highlights put back: linear, (3, H, W).

        Deep inside a blown sky, all that the network sees is white. So it also looks at the whole frame at smaller
        sizes. Where all three channels clipped, the broad shapes of each look are averaged with those so far.
        """
        code = self.sample(small, task, options)
        for pixels in WIDER_LOOKS:
            if code[0].numel() > 2 * pixels:
                smaller = small.shrunk(rgb.fit(small.size, pixels))
                seen = encode(rgb.resize(decode(code), smaller.size))
                correction = fill(self.sample(smaller, task, options) - seen, 0.5 * smaller.clipped.amin(0)[None] ** 2)
                code = code + small.clipped.amin(0) / 2 * rgb.resize(correction, small.size, antialias=False)
        return decode(code) * small.white
