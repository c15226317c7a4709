"""Objectives and solvers, as functions of a denoiser. Nothing here knows a network.

Flow matching draws a straight line from a picture x0 (at t = 0) to Gaussian noise (at t = 1), and trains a
network to tell the line's direction from any point on it. To sample, start at noise and walk back.
DDPM, which SD-1.5 and the second paper use, draws an arc instead and has the network name the noise.

A denoiser is any function of (z, t): z has shape (B, C, H, W), t has shape (B,). Prompts and condition
pictures are bound into it by the caller. Times, schedules and the solver's state are always float32.

    python -c "import diffusion; print(diffusion.flow_times(8, mu=0.63))"
"""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise

import torch
from torch import Tensor

Denoiser = Callable[[Tensor, Tensor], Tensor]


def per_picture(values: Tensor) -> Tensor:
    """(B,) to (B, 1, 1, 1), to scale each picture of a batch by its own number."""
    return values.view(-1, 1, 1, 1)


def flow_loss(velocity: Denoiser, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """Eq. 3, and Eq. 5 when `velocity` also sees a condition picture. One loss for each picture: (B,)."""
    z = torch.lerp(x0, noise, per_picture(t))
    return (velocity(z, t) - (noise - x0)).square().mean((1, 2, 3))


def velocity_from_clean(predict_x0: Denoiser) -> Denoiser:
    """A network may predict the clean picture instead: the line from there to z gives the direction."""
    return lambda z, t: (z - predict_x0(z, t)) / per_picture(t)


def shift_time(t: Tensor, mu: float) -> Tensor:
    """Move times towards noise by `mu` in log-odds. Large pictures need more noise to lose their layout."""
    return math.exp(mu) / (math.exp(mu) + 1 / t - 1)


def flow_times(steps: int, mu: float = 0.0) -> list[float]:
    """The steps + 1 times from 1 (noise) to 0 (picture)."""
    return [*shift_time(torch.linspace(1, 1 / steps, steps), mu).tolist(), 0.0]


def euler(velocity: Denoiser, z: Tensor, times: Iterable[float]) -> Tensor:
    """Follow the flow from noise to a picture in straight steps."""
    for t, t_next in pairwise(times):
        z = z + (t_next - t) * velocity(z, z.new_full((len(z),), t))
    return z


def multistep(velocity: Denoiser, z: Tensor, times: Iterable[float]) -> Tensor:
    """Second order at Euler's cost (Adams-Bashforth): the previous velocity tells how the path is bending."""
    previous = None
    for t, t_next in pairwise(times):
        v = velocity(z, z.new_full((len(z),), t))
        bend = 0 if previous is None else (v - previous[0]) / (t - previous[1])
        z, previous = z + (t_next - t) * (v + bend * (t_next - t) / 2), (v, t)
    return z


SOLVERS = {"euler": euler, "multistep": multistep}


def add_noise(x0: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    """The second paper's Eq. 1. alpha_bar, one for each picture, is the share of the variance that is still picture."""
    return per_picture(alpha_bar).sqrt() * x0 + per_picture(1 - alpha_bar).sqrt() * noise


def remove_noise(z: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    return (z - per_picture(1 - alpha_bar).sqrt() * noise) / per_picture(alpha_bar).sqrt()


def noise_loss(predict_noise: Denoiser, x0: Tensor, noise: Tensor, t: Tensor, alpha_bar: Tensor) -> Tensor:
    """DDPM's objective. One loss for each picture: (B,)."""
    return (predict_noise(add_noise(x0, noise, alpha_bar), t) - noise).square().mean((1, 2, 3))


def scaled_linear_schedule(beta_start: float, beta_end: float, count: int) -> Tensor:
    """Stable Diffusion's alpha_bar at each of `count` timesteps."""
    return (1 - torch.linspace(beta_start**0.5, beta_end**0.5, count) ** 2).cumprod(0)


def shifted_cosine_schedule(t: Tensor, size: int) -> Tensor:
    """The second paper's Eq. 2, as alpha_bar: a picture of `size` pixels gets the noise that hides as much as at 64."""
    log_snr = -2 * torch.tan(math.pi * t.clamp(1e-4, 1 - 1e-4) / 2).log() + 2 * math.log(64 / size)
    return log_snr.sigmoid()


def guide(unconditional: Tensor, conditional: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance: the second paper's Eq. 3, with the brackets that its print lacks."""
    return unconditional + scale * (conditional - unconditional)


def ddim(
    predict_noise: Denoiser,
    z: Tensor,
    times: list[float],
    alpha_bars: list[float],
    generator: torch.Generator | None = None,
) -> Tensor:
    """At each time, guess the picture and noise it to the next level; `alpha_bars` has one more entry, for the end.

    DDIM reuses the predicted noise. With a generator, part of it is drawn afresh, which is DDPM's own sampler.
    """
    for t, (now, then) in zip(times, pairwise(alpha_bars), strict=True):
        noise = predict_noise(z, z.new_full((len(z),), t))
        x0 = remove_noise(z, noise, z.new_full((len(z),), now))
        fresh = (1 - then) / (1 - now) * (1 - now / then) if generator else 0  # the variance drawn afresh
        z = math.sqrt(then) * x0 + math.sqrt(max(0, 1 - then - fresh)) * noise
        if generator:
            z = z + math.sqrt(fresh) * torch.randn(z.shape, generator=generator).to(z)
    return z
