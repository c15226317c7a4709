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
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore.pixel_model import UNet

encode = partial(pu21.to_model, white=pu21.WHITE_NITS)
decode = partial(pu21.from_model, white=pu21.WHITE_NITS)
PIXELS = 1024 * 512  # the default working size
STOP = 0.125  # what one doubling adds to `encode`, near white


def summarise(measured: Tensor, clipped: Tensor) -> Tensor:
    """The whole frame in 19 numbers: a histogram of green in half stops, and the share of each channel that clipped.

    It tells an overcast sky that only just clipped, with much else right below white, from a window in a dark room.
    """
    stops = measured[1][clipped[1] < 0.5].clamp(2**-8, 1).log2()
    shares = torch.histc(stops.cpu(), bins=16, min=-8, max=0).to(measured) / measured[1].numel()
    return 3 * torch.cat([shares, clipped.mean((1, 2))]).sqrt()


def cautious(guess: Tensor, measured: Tensor) -> Tensor:
    """Brighten less than guessed, above all where the guess is slight: 0.4 stops become 0.2, and 4 become 3.6.

    This is for photos. Their channels clip together, so none is left to tell a pale sky from a bright one.
    """
    stops = (guess / measured.clamp(min=1e-4)).log2().clamp(min=0)
    return measured * (stops**2 / (stops + 0.4)).exp2()


class Flow(UNet):
    def velocity(self, measured: Tensor, clipped: Tensor, summary: Tensor) -> diffusion.Denoiser:
        """Bind the condition: (B, 3, H, W) linear values, their clipped shares, and (B, 19) summaries."""
        condition = encode(measured)
        mask = clipped.sqrt()  # a pixel that only partly clipped can still hide much light

        def predict_x0(z: Tensor, t: Tensor) -> Tensor:
            # z - (1 - t) condition = (1 - t) (x0 - condition) + t noise: what clipped, under noise.
            # It is faded out towards t = 1, where it is noise alone.
            signal = diffusion.per_picture(1 - t)
            hint = signal * (z - signal * condition)
            pictures = torch.cat([4 * condition, 2 * mask, 2 * hint], dim=1)  # each brought to about unit size
            stops = F.softplus(2 * self(pictures, torch.cat([summary, 1 - t[:, None]], dim=1)))  # never negative
            return condition + mask * stops * STOP

        return diffusion.velocity_from_clean(predict_x0)

    def reconstruct(self, small: Capture, task: str, options: Options) -> Tensor:
        """A capture at the working size, with its highlights put back: linear, (3, H, W), white at 1."""
        device = self.conv_in.weight.device
        measured, clipped = small.linear.to(device) / small.white, small.clipped.to(device)
        noise = torch.randn(1, *measured.shape, generator=options.generator(task)).to(device)
        velocity = self.velocity(measured[None], clipped[None], summarise(measured, clipped)[None])
        code = diffusion.SOLVERS[options.solver](velocity, noise, diffusion.flow_times(options.steps or 1))[0]

        # The further all three channels lie above their clip, the more colour is a guess. So it fades towards white,
        # by 85% at two stops.
        stops_beyond = (code - encode(measured)).amin(0) / STOP
        linear = decode(torch.lerp(code, code.mean(0), 0.85 * (stops_beyond / 2).clamp(0, 1)))
        return (cautious(linear, measured) if task == "ldr" else linear).cpu()
