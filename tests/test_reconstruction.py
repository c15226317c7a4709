"""Fusion, and what the shipped pixel models must do."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_dng
from PIL import Image, ImageDraw, ImageFont
from torch.testing import assert_close

import x2hdr
from x2hdr_assets import ASSETS
from x2hdr_lib.evaluation import hdr_metrics
from x2hdr_lib.models.picture_options import Options
from x2hdr_lib.pictures import camera, hdr_io, photo, rgb
from x2hdr_lib.pictures.capture import Capture
from x2hdr_lib.restore import curves, demosaic, denoise, filters, fuse
from x2hdr_lib.training import hdr_data, simulate
from x2hdr_lib.training.simulate import Sensor

CEILING = torch.tensor([2.0, 1.0, 1.5]).view(3, 1, 1)


@pytest.fixture(scope="module")
def raw_model():
    return x2hdr.load("raw", dtype="float32")


@pytest.fixture(scope="module")
def photo_model():
    return x2hdr.load("ldr", dtype="float32")


def clip(truth):
    return Capture(truth.minimum(CEILING), (truth >= CEILING).half(), CEILING)


def fused(capture, guess):
    return fuse.fuse(capture, fuse.match(guess, capture.shrunk(guess.shape[1:])))


def lamp(colour=(1, 1, 1), peak=16):
    radius = hdr_data.lattice(256, 256).norm(dim=-1)
    return 0.05 + torch.tensor(colour).view(3, 1, 1) * peak / (1 + (radius / 12) ** 3)


def save_jpeg(linear, quality=95):
    Path("a.jpg").write_bytes(simulate.jpeg_file(linear, quality))
    return Path("a.jpg")


def gain_steps(result, path):
    """The 99th percentile, in stops, between neighbours whose codes are from 235 to 252 and within 3."""
    before = photo.read(path).rec709()
    code = 255 * rgb.to_srgb(before[1])
    near_white = (code > 234.5) & (code < 252.5)
    alike = near_white[:, 1:] & near_white[:, :-1] & (code.diff().abs() < 3.5)
    assert alike.sum() > 100
    return rgb.quantile((result[1] / before[1]).log2().diff().abs()[alike], 0.99)


# Fusion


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
    guess, maps = rgb.resize(scene, (40, 80)), torch.rand(9, 10, 20)
    picture = photo.from_srgb(rgb.to_srgb(scene))
    whole = fused(clip(scene), guess), curves.expand(picture, maps, 1)
    monkeypatch.setattr(fuse, "BAND", 7 * 512)
    monkeypatch.setattr(curves, "BAND", 17 * 512)
    assert_close((fused(clip(scene), guess), curves.expand(picture, maps, 1)), whole, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("task", ["raw", "ldr"])
def test_strength_scales_the_stops_that_are_added(task):
    model, path = x2hdr.load(task), save_dng("a.dng", lamp()) if task == "raw" else save_jpeg(lamp())
    make = x2hdr.raw_to_hdr if task == "raw" else x2hdr.ldr_to_hdr
    none, usual, double = (make(model, path, strength=s) for s in (0, 1, 2))
    core = (slice(None), slice(126, 130), slice(126, 130))
    assert_close(none[core][1], torch.ones(4, 4), rtol=0.1, atol=0)
    assert usual[core].min() > 3
    assert_close((double / usual)[core], (usual / none)[core], rtol=0.01, atol=0)
    assert_close(none[:, :32], double[:, :32])


# Noise


@pytest.mark.parametrize("seed", range(4))
def test_interpolation_keeps_the_samples_and_any_ramp(seed):
    slopes = torch.rand(2, 3, generator=torch.Generator().manual_seed(seed))
    picture = (hdr_data.lattice(16, 16) @ slopes).permute(2, 0, 1)[None]
    result = torch.pixel_shuffle(demosaic.interpolate(demosaic.sampled(picture)), 2)
    assert_close(result[..., 2:-2, 2:-2], picture[..., 2:-2, 2:-2])
    signed = torch.randn(100, generator=torch.Generator().manual_seed(seed))
    assert_close(demosaic.expand(demosaic.compress(signed, slopes[0, 0]), slopes[0, 0]), signed)


def test_blur_keeps_a_flat_picture_and_removes_a_checkerboard():
    board = (torch.arange(9)[:, None] + torch.arange(9)) % 2 * 2.0
    assert_close(filters.blur(board[None])[:, 1:-1, 1:-1], torch.ones(1, 7, 7))
    assert_close(filters.blur(torch.ones(1, 1, 5), step=2), torch.ones(1, 1, 5))


@pytest.mark.parametrize("seed", range(2))
def test_tiles_do_not_show(scene, raw_model, monkeypatch, seed):
    height, width = torch.randint(130, 256, (2,), generator=torch.Generator().manual_seed(seed)).tolist()
    raw = camera.measure(save_dng("a.dng", scene[:, :height, :width] / 8, Sensor(shot=4e-4, read=1e-6)))

    def both():
        return [raw_model.clean(source, Options()).linear for source in (raw, raw.develop())]

    wholes = both()
    monkeypatch.setattr(denoise, "TILE", 64)
    monkeypatch.setattr(demosaic, "TILE", 32)
    for tiled, whole in zip(both(), wholes, strict=True):
        assert (tiled - whole).abs().max() < 0.02 * (whole - raw.develop().linear).abs().max()


@pytest.mark.parametrize("top, left", [(0, 1), (1, 0), (1, 1)])
def test_red_may_be_any_corner_of_the_cell(scene, raw_model, top, left):
    raw = camera.measure(save_dng("a.dng", scene[:, 64:128, :96] / 2))
    pattern = np.roll(raw.pattern, (top, left), (0, 1))
    moved = replace(raw, mosaic=raw.mosaic[top:, left:], clipped=raw.clipped[:, top:, left:], pattern=pattern)
    ours, whole = (raw_model.clean(source, Options()).linear for source in (moved, raw))
    assert (ours - whole[:, top:, left:]).abs().mean() < 0.02 * whole.mean()


def test_a_flat_picture_of_an_odd_size_stays_flat(raw_model):
    result = x2hdr.raw_to_hdr(raw_model, save_dng("a.dng", torch.full((3, 257, 383), 0.18), Sensor(shot=1e-4)))
    assert result.shape == (3, 257, 383) and float(result.mean()) == pytest.approx(0.18, rel=0.01)
    assert result[:, 4:-4, 4:-4].std() < 0.002


@pytest.mark.parametrize("mosaic", [True, False])
def test_noise_goes_by_the_share_that_is_asked_for(scene, raw_model, mosaic):
    truth = rgb.resize(scene[:, 64:192, :256], (256, 512)).clamp(max=6) / 8
    raw = camera.measure(save_dng("a.dng", truth, Sensor(shot=4e-4, read=6e-7)))
    results = [raw_model.run(raw if mosaic else raw.develop(), "", Options(denoise=d)).linear for d in (0, 0.5, 1)]
    noisy, half, clean = (hdr_metrics.capture_psnr(x, truth) for x in results)
    assert noisy + 2 < half < clean - 2
    measured = raw.clipped.amax(0) == 0
    assert_close(results[0][:, measured], raw.develop().rec709()[:, measured])


def test_a_clean_picture_is_truer_than_libraws_demosaicking(scene, raw_model):
    truth = scene.clamp(max=0.9)
    raw = camera.measure(save_dng("a.dng", truth, Sensor(shot=2e-6, read=1e-9)))
    ours, libraw = (
        hdr_metrics.capture_psnr(x.plain(), truth) for x in (raw_model.clean(raw, Options()), raw.develop())
    )
    assert ours > libraw + 2


def test_faint_stars_keep_their_light_and_hot_pixels_go(raw_model):
    stars = torch.zeros(1, 192, 192)
    stars[:, 8::16, 8::16] = 0.5
    truth = (0.01 + filters.blur(filters.blur(stars)) / 4).expand(3, -1, -1)  # they peak at 8 times the noise
    result = x2hdr.raw_to_hdr(raw_model, save_dng("a.dng", truth, Sensor(shot=4e-4, read=1e-6)))
    near = truth > 0.0101
    assert (result[near] - 0.01).sum() > 0.85 * (truth[near] - 0.01).sum()

    counts = np.full((96, 96), simulate.BLACK + 300) + np.random.default_rng(0).normal(0, 8, (96, 96))
    counts[30::17, 30::19] = simulate.WHITE
    Path("hot.dng").write_bytes(simulate.dng(counts, simulate.CAMERAS[0], (1, 1, 1)))
    assert x2hdr.raw_to_hdr(raw_model, "hot.dng").max() < 0.03


def test_foliage_keeps_its_colours(raw_model):
    truth = hdr_io.read(ASSETS / "starter/forest.exr")[:, 96:224, :256].clamp(min=1e-4)
    truth = rgb.resize(truth * 0.05 / truth.median(), (256, 512)).clamp(max=0.9)
    result = x2hdr.raw_to_hdr(raw_model, save_dng("a.dng", truth, Sensor(shot=1e-4, read=1e-7)))
    ours, true = (((x[0] + 0.01) / (x[1] + 0.01)).log() for x in (result, truth))
    assert (ours - filters.blur(filters.blur(ours), 4)).std() > 0.6 * (true - filters.blur(filters.blur(true), 4)).std()


# Highlights


@pytest.mark.parametrize("task", ["raw", "ldr"])
def test_a_clipped_lamp_beats_every_constant_gain(task):
    truth = lamp() * (1 + 0.1 * torch.sin(hdr_data.lattice(256, 256)[..., 0] / 2))
    shouldered = truth / (1 + truth**3) ** (1 / 3)
    source = camera.measure(save_dng("a.dng", truth)) if task == "raw" else photo.read(save_jpeg(shouldered))
    result, lit = x2hdr.load(task).run(source, "", Options()).linear, truth >= 1
    flat = max(
        hdr_metrics.pu21_psnr(torch.full_like(truth[lit], 100 * gain), 100 * truth[lit]) for gain in range(1, 16)
    )
    assert hdr_metrics.pu21_psnr(100 * result[lit], 100 * truth[lit]) > flat


@pytest.mark.parametrize("colour", [(1, 0.03, 0.02), (0.03, 0.06, 1), (1, 0.45, 0.1)])
def test_a_coloured_light_keeps_its_hue_and_rises_to_its_centre(raw_model, colour):
    truth = lamp(colour, peak=12)
    result = x2hdr.raw_to_hdr(raw_model, save_dng("a.dng", truth))
    assert torch.cosine_similarity(result, truth, dim=0)[118:138, 118:138].min() > 0.98
    profile = rgb.luminance(result)[0, 128, 80:128:4]
    assert profile.min() > 0 and (profile.diff() > -0.05 * profile[1:]).all()


def test_clouds_that_clip_in_green_stay_white(raw_model):
    clouds = 0.7 + 1.6 * filters.blur(rgb.resize(torch.rand(1, 5, 12), (96, 256)), 4)
    truth = torch.cat([clouds.expand(3, -1, -1), 0.1 + 0.1 * torch.rand(3, 64, 256)], dim=1)
    red, green, _ = x2hdr.raw_to_hdr(raw_model, save_dng("a.dng", truth))[:, truth[1] > 1].mean(1)
    assert float(red / green) == pytest.approx(1, abs=0.03)


def test_a_photos_shadows_and_mid_tones_stay_as_they_are(scene, photo_model):
    path = save_jpeg(scene)
    before, after = photo.read(path).linear, x2hdr.ldr_to_hdr(photo_model, path)
    low = before.amax(0) < curves.KNEE
    assert torch.equal(after[:, low], before[:, low]) and (after >= before).all() and after.max() > 4


def test_highlights_that_a_camera_only_compressed_are_expanded(scene, photo_model):
    light = scene.clamp(max=1.9)
    path = save_jpeg(light / (1 + light**3) ** (1 / 3))
    before, after = photo.read(path), x2hdr.ldr_to_hdr(photo_model, path)
    assert hdr_metrics.pu21_psnr(100 * after, 100 * light) > hdr_metrics.pu21_psnr(100 * before.linear, 100 * light) + 1


@pytest.mark.parametrize("model", ["pixel", "nano"])
def test_the_edge_of_a_blown_sky_has_no_specks(model):
    sky = torch.linspace(1.5, 0.6, 192)[:, None] + 0.3 * (rgb.resize(torch.rand(1, 6, 16), (192, 512)) - 0.5)
    truth = torch.cat([sky + 0.012 * torch.randn(3, 192, 512), 0.1 + 0.1 * torch.rand(3, 128, 512)], dim=1)
    path = save_jpeg(truth, quality=75)
    result = x2hdr.ldr_to_hdr(x2hdr.load("ldr", model), path, steps=4)
    assert gain_steps(result, path) < 0.5 and result[:, :40].mean() < 2.5 * truth[:, :40].mean()


def test_a_yellow_lamps_white_core_is_yellow(photo_model):
    red, green, blue = x2hdr.ldr_to_hdr(photo_model, save_jpeg(lamp((1, 0.6, 0.15), peak=30)))[:, 128, 128]
    assert red > green > 1.2 * blue


@pytest.mark.parametrize("kind", ["page", "backdrop", "caption"])
def test_white_that_is_no_light_stays_even_and_neutral(scene, photo_model, kind):
    image = Image.fromarray(rgb.to_bytes(rgb.to_srgb(rgb.resize(scene[:, 128:, :200], (400, 600)).clamp(max=0.6))))
    if kind == "caption":
        ImageDraw.Draw(image).text((60, 330), "Evening at the depot", "white", ImageFont.load_default(36))
    else:
        cut_out = Image.new("L", image.size)
        if kind == "page":
            ImageDraw.Draw(cut_out).text(
                (40, 30), "Light is measured in stops.\n" * 12, 255, ImageFont.load_default(22)
            )
        else:
            ImageDraw.Draw(cut_out).ellipse((180, 80, 430, 350), 255)
        image = Image.composite(image, Image.new("RGB", image.size, "white"), cut_out)
    image.save("a.png")
    white = x2hdr.ldr_to_hdr(photo_model, "a.png")[:, photo.read(Path("a.png")).linear.amin(0) > 0.999]
    assert white.max() < (1.6 if kind == "caption" else 1.3)
    assert kind == "caption" or (white.amax(0) / white.amin(0)).max() < 1.02


def test_a_panorama_has_no_seam(photo_model):
    scene = hdr_io.read(ASSETS / "starter/dawn.exr").clamp(min=0)
    scene = scene.roll(30 - int(scene[1].amax(0).argmax()), 2)  # the sun is just inside the left edge
    hdr_io.write_png(Path("a.png"), rgb.to_srgb(scene * simulate.exposure(scene, 0.15)))
    result = x2hdr.ldr_to_hdr(photo_model, "a.png")
    blown = (photo.read(Path("a.png")).linear[..., [0, 1, -2, -1]] > 0.999).all(2).all(0)
    assert blown.sum() > 10 and (result[1, blown, 0] / result[1, blown, -1]).log2().abs().max() < 0.1


@pytest.mark.parametrize("size", [(1, 1), (2, 4), (3, 500), (500, 3)])
def test_a_photo_may_have_any_shape(photo_model, size):
    hdr_io.write_png(Path("a.png"), (1.5 * torch.rand(3, *size)).clamp(max=1))
    result = x2hdr.ldr_to_hdr(photo_model, "a.png")
    assert result.shape == (3, *size) and result.isfinite().all()


@pytest.mark.parametrize(
    "name", ["overcast_ridge.jpg", "blown_sky_house.png", "snow.png", "street_lamp.jpg", "white_petals.jpg"]
)
def test_real_photos_have_no_specks(data, photo_model, name):
    path = data / "real/files" / name
    assert gain_steps(x2hdr.ldr_to_hdr(photo_model, path), path) < 0.5
