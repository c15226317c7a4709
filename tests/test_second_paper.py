"""Dalal et al.'s losses against closed forms, and their training's data and options."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pu21
from x2hdr_lib.pictures import hdr_io, rgb
from x2hdr_lib.restore import ldr_diffusion, pixel_files
from x2hdr_lib.training import second_paper, train_settings


def settings(data, **more):
    given = {"model": "pixel", "task": "ldr", "objective": "ddpm", "losses": "multiscale", "size": 32, "device": "cpu"}
    return train_settings.choose(given | {"data": str(data)} | more)


def loss(weights, hdr, t=0.5, error=0.0, lpips=None):
    """Eq. 8 for a network whose noise is wrong by a constant. The photo is `hdr`, cut at white."""
    network = ldr_diffusion.DDPM(ldr_diffusion.Config.for_size(32)).double()
    torch.nn.init.zeros_(network.decoder[-2].weight)
    torch.nn.init.zeros_(network.decoder[-2].bias)
    noise = torch.randn_like(hdr)
    network.predict_noise = lambda *_: noise + error
    return network.loss(hdr, rgb.to_srgb(hdr), noise, torch.tensor([t]).double(), torch.ones(1), weights, lpips)


@pytest.mark.parametrize("size", [64, 256])
def test_the_multiscale_loss_has_the_scale_of_the_plain_one_and_the_papers_proportions(size):
    noise = torch.randn(8, 3, size, size)
    assert float(ldr_diffusion.multiscale_loss(noise, 0 * noise)) == pytest.approx(1, rel=0.02)

    def as_printed(error):
        return sum(F.adaptive_avg_pool2d(error, size // f).square().mean() / (size // f) for f in (1, 2, 4, 8))

    ours = ldr_diffusion.multiscale_loss(noise + 2, 0 * noise) / ldr_diffusion.multiscale_loss(noise, 0 * noise)
    assert_close(ours, as_printed(noise + 2) / as_printed(noise))


def test_the_exposure_loss_is_zero_for_a_picture_equal_to_its_photo_and_rewards_a_brighter_one():
    grey = torch.full((1, 3, 32, 32), 0.18).double()
    assert float(loss({"exposure": 1}, grey)) == pytest.approx(0, abs=1e-6)
    difference = float(pu21.encode(torch.tensor(400.0)) - pu21.encode(torch.tensor(100.0)))
    assert float(loss({"exposure": 1}, 0 * grey + 4)) == pytest.approx(-0.8 * difference, rel=1e-4)  # alpha_bar is 0.8


@pytest.mark.parametrize("t", [0.1, 0.5, 0.9, 0.99])
def test_the_losses_together_prefer_the_true_exposure_to_a_tenth_of_a_stop_off(t):
    hdr = torch.rand(1, 3, 32, 32).double() * 1.5
    weights = {name: ldr_diffusion.WEIGHTS[name] for name in ("multiscale", "exposure")}
    error = 0.0125 * 2 / np.tan(np.pi * t / 2)  # a stop near white is 0.125, and this is sqrt(SNR) at size 32
    assert loss(weights, hdr, t) < min(loss(weights, hdr, t, error), loss(weights, hdr, t, -error))


def test_each_weight_scales_its_own_loss():
    white = torch.ones(1, 3, 32, 32).double()
    weights = second_paper.loss_weights("multiscale,reconstruction,lpips", "multiscale=2,reconstruction=3,lpips=5")
    total = loss(weights, white, error=0.5, lpips=lambda a, b: torch.tensor([7.0]))
    assert total.item() == pytest.approx(2 * 8 * 0.5**2 + 3 * 1 + 5 * 7)


@pytest.mark.parametrize("changes", ["lpips=1", "exposure", "exposure=x", "exposure=-1", "exposure=nan", "zeta=1"])
def test_a_wrong_weight_is_refused_by_name(changes):
    with pytest.raises(ValueError, match=f"not {changes}"):
        second_paper.loss_weights("exposure", changes)


def test_a_real_pair_gives_its_own_photo_and_a_target_at_that_exposure(scene):
    hdr_io.write(Path("a.exr"), 37 * scene)
    hdr_io.write_png(Path("a.png"), rgb.to_srgb(scene * torch.tensor([1, 1, 0]).view(3, 1, 1)))  # with no blue
    Path("pairs.jsonl").write_text(json.dumps({"source": "a.png", "target": "a.exr"}))
    example = second_paper.SecondPaper(settings("pairs.jsonl")).example(np.random.default_rng(0), held_out=False)
    assert example["ldr"][2].max() == 0 < example["hdr"][2].min()
    assert (rgb.from_srgb(example["ldr"][1]) / example["hdr"][1]).median() == pytest.approx(1, abs=0.02)

    hdr_io.write_png(Path("a.png"), rgb.to_srgb(scene[:, :, :100]))
    with pytest.raises(ValueError, match=r"a\.png.*differ in shape"):
        second_paper.SecondPaper(settings("pairs.jsonl"))


def test_a_stored_run_and_stored_weights_keep_the_network_that_they_began_with(scenes):
    first = ldr_diffusion.Config(32, widths=(32, 64, 96, 128, 128), latent=8, clip_marker=0)
    assert second_paper.configuration(replace(settings(scenes), version=1)) == first
    pixel_files.write(Path("old/ldr.safetensors"), ldr_diffusion.DDPM(first), "ldr", "ddpm")
    assert second_paper.SecondPaper(settings(scenes, weights="old")).network.config == first
    assert second_paper.configuration(settings(scenes)).widths == (32, 64, 96)
