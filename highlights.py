"""The small model's guess at what clipped: conditional flow matching (Eq. 5) on PU21 pixels.

Three things let a million parameters do this. Sensor white is pinned at 100 cd/m2, so the network knows the
exposure. It may only brighten, and only what clipped. And it predicts the clean picture, so its first step, from
pure noise, is the average of all plausible highlights; further steps commit to one of them.

    python sample.py --raw x2hdr_assets/example.dng --steps 4
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import diffusion
import pu21
from pixel_model import UNet

PIXELS = 1024 * 512  # the default working size


def encode(linear: Tensor) -> Tensor:
    """Linear, with white at 1, to PU21 in [-1, 1]. White lands near 0, and a stop there is 0.125."""
    return 2 * pu21.encode(linear * pu21.WHITE_NITS) - 1


def decode(code: Tensor) -> Tensor:
    return pu21.decode((code + 1) / 2) / pu21.WHITE_NITS


def summarise(measured: Tensor, clipped: Tensor) -> Tensor:
    """The whole frame in 19 numbers: a histogram of green in half stops, and the share of each channel that clipped.

    It tells an overcast sky that only just clipped, with much else right below white, from a window in a dark room.
    """
    stops = measured[1][clipped[1] < 0.5].clamp(2**-8, 1).log2()
    shares = torch.histc(stops.cpu(), bins=16, min=-8, max=0).to(measured) / measured[1].numel()
    return 3 * torch.cat([shares, clipped.mean((1, 2))]).sqrt()


def cautious(guess: Tensor, measured: Tensor) -> Tensor:
    """Shrink gains, small ones the most. A photo has no headroom to tell a pale sky from a bright one."""
    stops = (guess / measured.clamp(min=1e-4)).log2().clamp(min=0)
    return measured * (stops**2 / (stops + 0.4)).exp2()


class Flow(UNet):
    steps = 1

    def velocity(self, measured: Tensor, clipped: Tensor, summary: Tensor) -> diffusion.Denoiser:
        """Bind the condition: (B, 3, H, W) linear values, their clipped shares, and (B, 19) summaries."""
        condition, mask = encode(measured), clipped.sqrt()

        def predict_x0(z: Tensor, t: Tensor) -> Tensor:
            signal = diffusion.per_picture(1 - t)
            hint = signal * (z - signal * condition)  # what z adds to the condition: nothing at t = 1
            # The factors bring each input to about unit size. Softplus makes the output a gain, of 1/8 for each stop.
            out = self(
                torch.cat([4 * condition, 2 * mask, 2 * hint], dim=1), torch.cat([summary, 1 - t[:, None]], dim=1)
            )
            return condition + mask * F.softplus(2 * out) / 8

        return diffusion.velocity_from_clean(predict_x0)

    def reconstruct(
        self, measured: Tensor, clipped: Tensor, steps: int, seed: int, guidance: float | None, solver: str
    ) -> Tensor:
        """One linear (3, H, W) picture at the working size, with its highlights put back."""
        noise = torch.randn(1, *measured.shape, generator=torch.Generator().manual_seed(seed)).to(measured)
        velocity = self.velocity(measured[None], clipped[None], summarise(measured, clipped)[None])
        code = diffusion.SOLVERS[solver](velocity, noise, diffusion.flow_times(steps))[0]
        # The further all three channels lie above their clip, the more colour is a guess. So it fades towards white.
        stops_beyond = 8 * (code - encode(measured)).amin(0)
        return decode(torch.lerp(code, code.mean(0), 0.85 * (stops_beyond / 2).clamp(0, 1)))
