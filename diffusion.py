"""Objectives and solvers, as functions of a denoiser. Nothing here knows a network.

Flow matching draws a straight line from a picture x0 (at t = 0) to Gaussian noise (at t = 1). A network is shown a
point z on the line and learns the line's direction, the velocity. Many lines pass through one z, so it learns their
average, and following that average from pure noise bends gradually towards one picture. That is sampling.

A denoiser is any function of (z, t): z has shape (B, C, H, W), t has shape (B,). Prompts and condition pictures are
bound into it by the caller. Times, schedules and the solver's state are always float32. "Eq." is an equation of X2HDR
(Wu et al.), and "Dalal Eq." one of the second paper, by Dalal et al., which turns photos into HDR with a DDPM.

`FlowMatching` and `DDPM` gather each objective's functions under the same four methods. train.py calls
`training_times` and `loss`, and x2hdr.py calls `sampling_times` and `sample`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from tqdm import tqdm

Denoiser = Callable[[Tensor, Tensor], Tensor]


def per_picture(values: Tensor) -> Tensor:
    """(B,) to (B, 1, 1, 1), to scale each picture of a batch by its own number."""
    return values.view(-1, 1, 1, 1)


def steps_between(levels: list[float]) -> Iterable[tuple[float, float]]:
    """Each level with the next. A progress bar appears if they take long."""
    return tqdm(pairwise(levels), total=len(levels) - 1, unit="step", leave=False, disable=None, delay=0.5)


# Flow matching: FLUX, nano and the pixel model for RAW highlights


def flow_loss(velocity: Denoiser, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """Eq. 3: |v(z, t) - (noise - x0)|^2, for each picture: (B,).

    Eq. 5: the same for v(z, t, c_RAW), where c_RAW is the RAW's latent and gets no noise. A backbone's `velocity`
    binds it into the function, along with the prompt.
    """
    z = torch.lerp(x0, noise, per_picture(t))  # (1 - t) x0 + t noise
    return (velocity(z, t) - (noise - x0)).square().mean((1, 2, 3))


def euler(velocity: Denoiser, z: Tensor, times: list[float]) -> Tensor:
    """Follow the flow from noise to a picture in straight steps. Times fall, so each step goes against the velocity."""
    for t, t_next in steps_between(times):
        z = z + (t_next - t) * velocity(z, z.new_full((len(z),), t))
    return z


def multistep(velocity: Denoiser, z: Tensor, times: list[float]) -> Tensor:
    """Second order at Euler's cost (Adams-Bashforth): the previous velocity tells how the path is bending."""
    v_last, t_last = None, 0.0
    for t, t_next in steps_between(times):
        v = velocity(z, z.new_full((len(z),), t))
        bend = 0 if v_last is None else (v - v_last) / (t - t_last)
        z = z + (t_next - t) * (v + bend * (t_next - t) / 2)  # the velocity expected half-way through the step
        v_last, t_last = v, t
    return z


SOLVERS = {"euler": euler, "multistep": multistep}


def flow_times(steps: int, mu: float = 0.0) -> list[float]:
    """The steps + 1 times from 1 (noise) to 0 (picture). With mu = 0 they are evenly spaced."""
    return [*shift_time(torch.linspace(1, 1 / steps, steps), mu).tolist(), 0.0]


def shift_time(t: Tensor, mu: float) -> Tensor:
    """Add `mu` to log(t / (1 - t)), which moves times towards noise. A large picture needs more noise to hide it."""
    return math.exp(mu) / (math.exp(mu) + 1 / t - 1)  # sigmoid(logit(t) + mu)


def velocity_from_clean(predict_x0: Denoiser) -> Denoiser:
    """A network may predict the clean picture instead: the line from there to z gives the direction."""
    return lambda z, t: (z - predict_x0(z, t)) / per_picture(t)


def guide(unconditional: Tensor, conditional: Tensor, scale: float) -> Tensor:
    """Dalal Eq. 3: classifier-free guidance. Predict without the prompt and with it, and exaggerate the difference."""
    return unconditional + scale * (conditional - unconditional)


class FlowMatching:
    """FLUX's objective. Its denoiser gives the velocity."""

    def mu(self, latent: Tensor) -> float:
        """How far times are shifted towards noise: from 0.5 at 256 image tokens to 1.15 at 4096."""
        tokens = latent.shape[2] * latent.shape[3] / 4
        return 0.5 + 0.65 * (tokens - 256) / (4096 - 256)

    def training_times(self, u: Tensor, x0: Tensor, conditional: bool = False) -> Tensor:
        """(B,) uniform random numbers to times, as the authors' trainers for text and for RAW draw them."""
        if conditional:
            return (1000 * u).ceil() / 1000  # any of 0.001, 0.002, ... 1
        gaussian = 2**0.5 * torch.erfinv(2 * u - 1)
        return shift_time(torch.sigmoid(gaussian), self.mu(x0))  # logit-normal: it favours the middle of the path

    def loss(self, denoiser: Denoiser, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        return flow_loss(denoiser, x0, noise, t)

    def sampling_times(self, noise: Tensor, steps: int) -> list[float]:
        return flow_times(steps, self.mu(noise))

    def sample(self, denoiser: Denoiser, noise: Tensor, steps: int, solver: str = "euler") -> Tensor:
        return SOLVERS[solver](denoiser, noise, self.sampling_times(noise, steps))


# DDPM, the older way: SD-1.5 and the second paper. It mixes picture and noise so that their variances sum to 1, and the
# network predicts the noise. alpha_bar is the picture's share: near 1 at t = 0, and near 0 at the last time.


def add_noise(x0: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    """Dalal Eq. 1: z = sqrt(alpha_bar) x0 + sqrt(1 - alpha_bar) noise, with one alpha_bar for each picture."""
    return per_picture(alpha_bar).sqrt() * x0 + per_picture(1 - alpha_bar).sqrt() * noise


def remove_noise(z: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    """`add_noise`, solved for x0."""
    return (z - per_picture(1 - alpha_bar).sqrt() * noise) / per_picture(alpha_bar).sqrt()


def scaled_linear_schedule(beta_start: float, beta_end: float, count: int) -> Tensor:
    """Stable Diffusion's alpha_bar at each of `count` timesteps. beta is the share that one timestep turns to noise."""
    betas = torch.linspace(beta_start**0.5, beta_end**0.5, count) ** 2
    return (1 - betas).cumprod(0)


def shifted_cosine_schedule(t: Tensor, size: int) -> Tensor:
    """Dalal Eq. 2: the log signal-to-noise ratio, as alpha_bar. A picture wider than 64 pixels gets more noise."""
    log_snr = -2 * torch.tan(math.pi * t.clamp(1e-4, 1 - 1e-4) / 2).log() + 2 * math.log(64 / size)
    return log_snr.sigmoid()  # since the ratio is alpha_bar / (1 - alpha_bar)


def ddim(
    predict_noise: Denoiser,
    z: Tensor,
    times: list[float],
    alpha_bars: list[float],
    generator: torch.Generator | None = None,
) -> Tensor:
    """At each time, guess the picture and noise it to the next level; `alpha_bars` has one more entry, for the end.

    DDIM reuses the predicted noise. With a generator, part of it is drawn afresh, which is DDPM's own sampler: the
    fresh variance is that of the next z given this z and x0.
    """
    for t, (alpha_bar, alpha_bar_next) in zip(times, steps_between(alpha_bars), strict=True):
        noise = predict_noise(z, z.new_full((len(z),), t))
        x0 = remove_noise(z, noise, z.new_full((len(z),), alpha_bar))
        fresh_variance = (1 - alpha_bar_next) / (1 - alpha_bar) * (1 - alpha_bar / alpha_bar_next) if generator else 0
        z = math.sqrt(alpha_bar_next) * x0 + math.sqrt(max(0, 1 - alpha_bar_next - fresh_variance)) * noise
        if generator:
            z = z + math.sqrt(fresh_variance) * torch.randn(z.shape, generator=generator).to(z)
    return z


@dataclass(frozen=True)
class DDPM:
    """SD-1.5's objective (Sec. D.5). Its denoiser gives the noise, and its times are whole timesteps, 0 to 999."""

    alpha_bar: Tensor  # at each timestep

    def training_times(self, u: Tensor, x0: Tensor, conditional: bool = False) -> Tensor:
        return (u * len(self.alpha_bar)).long()

    def loss(self, denoiser: Denoiser, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """|predicted noise - noise|^2, for each picture: (B,)."""
        z = add_noise(x0, noise, self.alpha_bar.to(x0)[t])
        return (denoiser(z, t) - noise).square().mean((1, 2, 3))

    def sampling_times(self, noise: Tensor, steps: int) -> list[float]:
        """958, 925, ... 1 for 30 steps, and then 0."""
        count = len(self.alpha_bar)
        return [*(min(count // steps * i + 1, count - 1) for i in reversed(range(steps))), 0]

    def sample(self, denoiser: Denoiser, noise: Tensor, steps: int, solver: str = "euler") -> Tensor:
        """The solver is always DDIM."""
        times = self.sampling_times(noise, steps)
        return ddim(denoiser, noise, times[:-1], [float(self.alpha_bar[int(t)]) for t in times])
