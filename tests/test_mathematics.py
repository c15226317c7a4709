"""Encodings, schedules and solvers against closed forms and diffusers."""

import math

import pytest
import torch
from torch.testing import assert_close

import diffusion
import lora
import pu21
from x2hdr_lib.pictures import rgb
from x2hdr_lib.training import muon


@pytest.mark.parametrize("name", pu21.ENCODINGS)
def test_encodings_rise_and_invert(name):
    nits = (0.005 * (4000 / 0.005) ** torch.rand(5000, dtype=torch.float64)).sort().values
    code = pu21.ENCODINGS[name].encode(nits)
    assert code.min() >= 0 and code.max() <= 1 and (code.diff() > 0).all()
    assert_close(pu21.ENCODINGS[name].decode(code), nits)


def test_known_code_values():
    assert_close(pu21.encode(torch.tensor([0.005, 100, 10000])), torch.tensor([0, 0.5009, 0.9992]), atol=1e-4, rtol=0)
    assert_close(
        pu21.pq_encode(torch.tensor([100.0, 1000, 10000])), torch.tensor([0.5081, 0.7518, 1]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", pu21.ENCODINGS)
def test_negative_and_huge_values_encode_finitely(name):
    values = torch.tensor([-0.01, 0.5, 2, 0, 1e30])
    assert pu21.ENCODINGS[name].encode(values).isfinite().all() and pu21.ENCODINGS[name].decode(values).isfinite().all()


def test_peak_scaling_survives_black_and_a_hot_pixel():
    picture = torch.rand(3, 8, 8)
    assert_close(pu21.scale_to_peak(picture), picture / picture.max() * 4000)
    assert not pu21.scale_to_peak(0 * picture).any()
    hot = torch.ones(3, 8, 8)
    hot[:, 0, 0] = 1e30
    assert pu21.scale_to_peak(hot).median() > 50


def test_srgb_inverts_and_primaries_convert():
    values = torch.rand(1000)
    assert_close(rgb.from_srgb(rgb.to_srgb(values)), values)
    rec2020 = rgb.to_rec709((0.708, 0.292, 0.170, 0.797, 0.131, 0.046, 0.3127, 0.3290))
    assert_close(rec2020[0], torch.tensor([1.6605, -0.5876, -0.0728]), atol=1e-4, rtol=0)  # ITU-R BT.2407


def test_the_true_velocity_has_no_loss_and_leads_to_the_picture():
    x0, noise, t = torch.randn(4, 3, 5, 5), torch.randn(4, 3, 5, 5), torch.rand(4)
    velocity = diffusion.velocity_from_clean(lambda z, t: x0)
    assert diffusion.flow_loss(velocity, x0, noise, t).max() < 1e-9
    for solver in diffusion.SOLVERS.values():
        assert_close(solver(velocity, noise, diffusion.flow_times(5, 0.7)), x0)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("multistep", 2)])
def test_solver_order_on_a_gaussian(solver, order):
    """For pictures of standard deviation 2, the flow takes noise z to exactly 2 z."""

    def velocity(z, t):
        return z * (t - 4 * (1 - t)) / (t**2 + 4 * (1 - t) ** 2)

    z = torch.ones(1, 1, 1, 1, dtype=torch.float64)
    coarse, fine = (abs(float(diffusion.SOLVERS[solver](velocity, z, diffusion.flow_times(n))) - 2) for n in (100, 200))
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.25)


def toy_denoiser(z, t):
    return torch.sin(z) * 0.5 + z * 0.3


def test_euler_matches_diffusers():
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler, z = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True), torch.randn(1, 2, 4, 4)
    scheduler.set_timesteps(sigmas=torch.linspace(1, 1 / 7, 7).tolist(), mu=0.8)
    ours = diffusion.euler(toy_denoiser, z, diffusion.flow_times(7, 0.8))
    for t in scheduler.timesteps:
        z = scheduler.step(toy_denoiser(z, t), t, z).prev_sample
    assert_close(ours, z)


@pytest.mark.parametrize("side", [32, 64, 128])
def test_the_time_shift_matches_diffusers(side):
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift

    times = diffusion.FlowMatching().sampling_times(torch.empty(1, 16, side, side), 5)
    assert times == pytest.approx(diffusion.flow_times(5, calculate_shift(side**2 // 4)))


def test_training_times_have_the_authors_distributions():
    u, x0 = (torch.arange(4000) + 0.5) / 4000, torch.empty(1, 16, 128, 128)
    logits = diffusion.FlowMatching().training_times(u, x0).logit()
    assert (float(logits.mean()), float(logits.std())) == pytest.approx((1.15, 1), abs=0.01)
    conditional = diffusion.FlowMatching().training_times(u, x0, conditional=True)
    assert_close(conditional, torch.arange(1, 1001).repeat_interleave(4) / 1000)
    assert_close(diffusion.DDPM(torch.ones(1000)).training_times(u, x0), torch.arange(1000).repeat_interleave(4))


def test_the_true_noise_has_no_ddpm_loss():
    alpha_bar = diffusion.scaled_linear_schedule(0.00085, 0.012, 1000)
    x0, noise = torch.randn(2, 4, 3, 5, 5)

    def true_noise(z, t):
        share = alpha_bar[t].view(-1, 1, 1, 1)
        return (z - share.sqrt() * x0) / (1 - share).sqrt()

    assert diffusion.DDPM(alpha_bar).loss(true_noise, x0, noise, torch.tensor([5, 300, 600, 999])).max() < 1e-9


@pytest.mark.parametrize("name", ["layer", "out"])
def test_a_fresh_lora_changes_nothing_and_then_adds_alpha_over_r_times_b_a(name):
    layer, x = torch.nn.Linear(6, 6), torch.randn(3, 6)
    model = torch.nn.ModuleDict({"block": torch.nn.ModuleDict({name: layer})})
    A, B = lora.trainable(model, lora.fresh(model, rank=4, conditional=True, alpha=2))
    assert torch.equal(model.block[name](x), layer(x))
    B.data.normal_()
    read = layer(x) if name == "out" else x  # the authors' conditional LoRA has this one branch on its layer's output
    assert_close(model.block[name](x), layer(x) + 2 / 4 * read @ A.T @ B.T)


def test_ancestral_sampling_matches_diffusers():
    from diffusers import DDPMScheduler

    scheduler, z = DDPMScheduler(num_train_timesteps=20, beta_end=0.3, clip_sample=False), torch.randn(1, 2, 4, 4)
    alpha_bars = [*scheduler.alphas_cumprod.flip(0).tolist(), 1.0]
    ours = diffusion.ddim(toy_denoiser, z, list(range(20)), alpha_bars, torch.Generator().manual_seed(1))
    generator = torch.Generator().manual_seed(1)
    for t in scheduler.timesteps:
        z = scheduler.step(toy_denoiser(z, t), t, z, generator=generator).prev_sample
    assert_close(ours, z, atol=1e-4, rtol=1e-4)
    x0, noise, t = torch.randn(2, 1, 2, 2), torch.randn(2, 1, 2, 2), torch.tensor([3, 17])
    assert_close(diffusion.add_noise(x0, noise, scheduler.alphas_cumprod[t]), scheduler.add_noise(x0, noise, t))


def test_the_shifted_schedule_is_the_cosine_with_less_signal():
    t = torch.linspace(0.05, 0.95, 19)
    cosine, shifted = diffusion.shifted_cosine_schedule(t, 64), diffusion.shifted_cosine_schedule(t, 256)
    assert_close(cosine, torch.cos(math.pi * t / 2) ** 2)
    assert_close(shifted / (1 - shifted) * 16, cosine / (1 - cosine), rtol=1e-4, atol=0)


def test_guidance_of_one_is_the_conditional():
    assert diffusion.guide(torch.tensor(2.0), torch.tensor(5.0), 1) == 5
    assert diffusion.guide(torch.tensor(2.0), torch.tensor(5.0), 3) == 11


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_muon_evens_out_singular_values(shape):
    values = torch.linalg.svdvals(muon.orthogonalise(torch.randn(shape) * torch.logspace(0, 1, shape[1])))
    assert values.min() > 0.6 and values.max() < 1.25
