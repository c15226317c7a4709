"""Fusion, and what the shipped pixel models must do."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import save_dng
from torch.testing import assert_close

import x2hdr
from x2hdr_lib.evaluation import hdr_metrics
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import camera, photo, rgb
from x2hdr_lib.restore import denoise, fuse
from x2hdr_lib.training import hdr_data, simulate
from x2hdr_lib.training.simulate import Sensor

CEILING = torch.tensor([2.0, 1.0, 1.5]).view(3, 1, 1)


@pytest.fixture(scope="module")
def raw_model():
    return x2hdr.load("raw", dtype="float32")


def clip(truth):
    return camera.Capture(truth.minimum(CEILING), (truth >= CEILING).half(), CEILING)


def fused(capture, guess):
    return fuse.fuse(capture, guess, capture.shrunk(guess.shape[1:]))


def test_fusion_keeps_what_was_measured_and_never_goes_below_the_clip(scene):
    capture = clip(scene)
    result, clipped = fused(capture, torch.rand(3, 20, 40)), capture.clipped > 0
    assert torch.equal(result[~clipped], scene[~clipped])
    assert (result >= capture.linear).all()


def test_fusion_undoes_a_models_exposure_and_colour_drift(scene):
    small = rgb.resize(scene, (128, 256))
    drifted = small * torch.tensor([300.0, 240, 200]).view(3, 1, 1) * torch.linspace(0.8, 1.2, 256)
    exact, matched, none = (
        hdr_metrics.capture_psnr(x, scene)
        for x in (*(fused(clip(scene), g) for g in (small, drifted)), clip(scene).linear)
    )
    assert matched > exact - 1 and matched > none + 6


def test_detail_comes_from_the_channels_that_did_not_clip():
    truth = (1.1 + 0.25 * torch.rand(1, 64, 64)).repeat(3, 1, 1)
    truth[:, :, :16] = 0.5
    result = fused(clip(truth), rgb.resize(truth, (8, 8)))
    assert (result - truth)[:, :, 32:].abs().max() < 0.03


@pytest.mark.parametrize("surround", [0.2, 9.0])
def test_a_white_lamp_that_the_model_missed_does_not_turn_magenta(surround):
    truth = (surround + 8 / (1 + (hdr_data.lattice(128, 128).norm(dim=-1) / 15) ** 3)).expand(3, -1, -1)
    result = fused(clip(truth), torch.ones(3, 16, 16))
    assert (result.amin(0) > 0.9 * result.amax(0)).all() and result[:, 64, 64].min() > 1.99


def test_a_guess_with_no_blue_does_not_blow_up_the_other_channels():
    truth = torch.full((3, 32, 32), 9.0)
    truth[:, :, :8] = 0.5
    guess = truth / 3
    guess[2, :, 16:] = 0
    assert fused(clip(truth), guess).max() < 9.1


def test_bands_do_not_show(scene, monkeypatch):
    guess = rgb.resize(scene, (40, 80))
    whole = fused(clip(scene), guess)
    monkeypatch.setattr(fuse, "BAND", 7 * 512)
    assert_close(fused(clip(scene), guess), whole)


@pytest.mark.parametrize("seed", range(3))
def test_tiles_do_not_show(scene, raw_model, monkeypatch, seed):
    height, width = torch.randint(130, 256, (2,), generator=torch.Generator().manual_seed(seed)).tolist()
    capture = camera.develop(save_dng("a.dng", scene[:, :height, :width] / 8, Sensor(shot=4e-4, read=1e-6)))
    whole = denoise.denoise(raw_model.noise_network, capture)
    monkeypatch.setattr(denoise, "TILE", 64)
    assert (denoise.denoise(raw_model.noise_network, capture) - whole).abs().max() < 0.02 * (
        whole - capture.linear
    ).abs().max()


def test_a_flat_picture_of_an_odd_size_stays_flat(raw_model):
    result = x2hdr.raw_to_hdr(raw_model, save_dng("a.dng", torch.full((3, 257, 383), 0.18), Sensor(shot=1e-4)))
    assert result.shape == (3, 257, 383) and float(result.mean()) == pytest.approx(0.18, rel=0.01)
    assert result[:, 4:-4, 4:-4].std() < 0.002


def test_noise_goes_unless_switched_off(scene, raw_model):
    truth = rgb.resize(scene, (512, 1024)).clamp(max=6) / 8
    path = save_dng("a.dng", truth, Sensor(shot=4e-4, read=6e-7))
    clean, noisy = (x2hdr.raw_to_hdr(raw_model, path, denoise=on) for on in (True, False))
    assert hdr_metrics.capture_psnr(clean, truth) > hdr_metrics.capture_psnr(noisy, truth) + 4
    assert_close(noisy, rgb.transform(camera.develop(path).matrix, camera.develop(path).linear))


def test_a_clean_picture_stays_sharp(scene, raw_model):
    capture = camera.develop(save_dng("a.dng", scene.clamp(max=0.9), Sensor(shot=2e-6, read=1e-9)))
    after = replace(capture, linear=denoise.denoise(raw_model.noise_network, capture))
    assert (
        hdr_metrics.capture_psnr(after.plain(), scene.clamp(max=0.9))
        > hdr_metrics.capture_psnr(capture.plain(), scene.clamp(max=0.9)) - 0.5
    )


@pytest.mark.parametrize("task", ["raw", "ldr"])
def test_a_clipped_lamp_beats_every_constant_gain(task):
    points = hdr_data.lattice(256, 256)
    glow = 0.05 + 16 / (1 + (points.norm(dim=-1) / 12) ** 3)
    truth = (glow * (1 + 0.1 * torch.sin(points[..., 0] / 2))).expand(3, -1, -1)
    if task == "raw":
        capture = camera.develop(save_dng("a.dng", truth))
    else:
        Path("a.jpg").write_bytes(simulate.jpeg_file(truth))
        capture = photo.read(Path("a.jpg"))
    result, lamp = x2hdr.load(task).run(capture, "", Options()).linear, truth >= 1
    flat = max(
        hdr_metrics.pu21_psnr(torch.full_like(truth[lamp], 100 * gain), 100 * truth[lamp]) for gain in range(1, 16)
    )
    assert hdr_metrics.pu21_psnr(100 * result[lamp], 100 * truth[lamp]) > flat


def test_a_photo_with_nothing_clipped_is_its_own_linear_values(scene):
    Path("a.jpg").write_bytes(simulate.jpeg_file(scene.clamp(max=0.6)))
    assert torch.equal(x2hdr.ldr_to_hdr(x2hdr.load("ldr"), "a.jpg"), photo.read(Path("a.jpg")).linear)


def test_a_barely_clipped_overcast_sky_is_not_blown_up():
    sky = torch.linspace(1.06, 0.75, 192)[:, None] + 0.06 * (rgb.resize(torch.rand(1, 6, 16), (192, 512)) - 0.5)
    truth = torch.cat([sky.expand(3, -1, -1), 0.1 + 0.1 * torch.rand(3, 128, 512)], dim=1)
    Path("a.jpg").write_bytes(simulate.jpeg_file(truth))
    assert x2hdr.ldr_to_hdr(x2hdr.load("ldr"), "a.jpg")[:, :40].mean() < 1.25 * truth[:, :40].mean()
