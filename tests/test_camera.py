"""RAW development, noise estimation and bracket merging, on DNGs that the tests write."""

import io
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from conftest import save_dng
from torch.testing import assert_close

import x2hdr
from x2hdr_lib.evaluation import hdr_metrics
from x2hdr_lib.pictures import brackets, camera, rgb
from x2hdr_lib.training import simulate
from x2hdr_lib.training.simulate import BLACK, CAMERAS, WHITE, Sensor

BALANCE = (2.0, 1.0, 1.5)


def counts(light, limit=1.0, pattern=simulate.RGGB):
    """Raw values of a grey (H, W) picture, on a sensor that stops at `limit` of its declared white."""
    colours = np.tile(pattern, np.array(light.shape) // len(pattern))
    return np.round(BLACK + np.minimum(light / np.array(BALANCE)[colours], limit) * (WHITE - BLACK))


def dng(values, tags=None):
    return simulate.dng(values, CAMERAS[0], BALANCE, tags)


def patched(data, name, value):
    """With another value in a tag that tifffile sets itself."""
    buffer = io.BytesIO(data)
    tifffile.TiffFile(buffer).pages[0].tags[name].overwrite(value)
    return buffer.getvalue()


def grey_with_patch(level):
    light = np.full((96, 144), 0.18)
    light[12:36, 12:48] = level
    return light


@pytest.mark.parametrize("patch", [0.7, 0.9])
def test_grey_does_not_depend_on_the_brightest_patch(patch):
    capture = camera.develop(dng(counts(grey_with_patch(patch))))
    assert_close(capture.plain()[:, 70, 100], torch.full((3,), 0.18), atol=1e-3, rtol=0)
    assert not capture.clipped.any()


@pytest.mark.parametrize("limit", [1.0, 0.96, 0.93])
def test_a_lamp_stays_white_when_the_sensor_stops_short(limit):
    Path("lamp.dng").write_bytes(dng(counts(grey_with_patch(8), limit)))
    capture = camera.develop(Path("lamp.dng"))
    assert (capture.clipped[:, 16:32, 16:44] == 1).all() and not capture.clipped[:, 40:].any()
    assert_close(capture.ceiling.flatten(), torch.tensor(BALANCE) * limit, atol=2e-3, rtol=0)
    for name in ("none", "pixel"):
        result = x2hdr.raw_to_hdr(x2hdr.load("raw", name), "lamp.dng")
        assert result[:, 24, 30].min() > 0.7 * result[:, 24, 30].max()
        assert_close(result[:, 70, 100], torch.full((3,), 0.18), atol=2e-3, rtol=0)


def test_a_far_lower_limit_is_found_when_values_lead_up_to_it():
    ramp = np.tile(np.linspace(0, 1.2, 600), (64, 1))
    assert float(camera.develop(dng(counts(ramp, 0.8))).ceiling[1]) == pytest.approx(0.8, abs=0.003)


def test_colour_comes_back_under_tungsten():
    patch = torch.tensor([0.3, 0.2, 0.08]).view(3, 1, 1).expand(3, 64, 64)
    capture = camera.develop(save_dng("a.dng", patch, Sensor(1, (1.3, 1.0, 2.8))))
    assert_close(capture.plain().mean((1, 2)), patch[:, 0, 0], atol=2e-3, rtol=0)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_picture_and_mask_are_upright(orientation):
    from PIL import Image, ImageOps

    light = grey_with_patch(8)
    capture = camera.develop(dng(counts(light), {"Orientation": (3, [orientation])}))
    expected = Image.fromarray(light > 1)
    expected.getexif()[274] = orientation
    lamp = torch.from_numpy(np.array(ImageOps.exif_transpose(expected)))
    for found in (capture.linear[1] > 0.9, capture.clipped[1] == 1):
        assert found.shape == lamp.shape and (found != lamp).float().mean() < 0.01


XTRANS = [
    [1, 1, 0, 1, 1, 2],
    [1, 1, 2, 1, 1, 0],
    [2, 0, 1, 0, 2, 1],
    [1, 1, 2, 1, 1, 0],
    [1, 1, 0, 1, 1, 2],
    [0, 2, 1, 2, 0, 1],
]


@pytest.mark.parametrize("kind", ["xtrans", "linear", "monochrome", "no white balance"])
def test_other_sensors(kind):
    light = np.kron(grey_with_patch(8), np.ones((6, 6)))
    values, tags = {
        "xtrans": (
            counts(light, pattern=XTRANS),
            {"CFARepeatPatternDim": (3, [6, 6]), "CFAPattern": (1, np.ravel(XTRANS))},
        ),
        "linear": (
            np.dstack([counts(light, pattern=[[c]]) for c in range(3)]),
            {},
        ),
        "monochrome": (
            counts(light, pattern=[[1]]),
            {"CFAPattern": None, "CFARepeatPatternDim": None, "ColorMatrix1": None, "AsShotNeutral": None},
        ),
        "no white balance": (counts(light), {"AsShotNeutral": None}),
    }[kind]
    data = dng(values, tags)
    capture = camera.develop(patched(data, "PhotometricInterpretation", 34892) if kind == "monochrome" else data)
    assert capture.linear.shape == (3, 576, 864)
    assert (capture.clipped[:, 100:200, 100:250] == 1).all() and not capture.clipped[:, 250:].any()
    grey = torch.full((3,), 0.18)
    if kind == "no white balance":  # daylight, LibRaw's default, is all that there is to go by
        grey = rgb.from_array(camera.open_header(dng(values, tags)).postprocess(**camera.LINEAR))[:, 400, 600]
    assert_close(capture.plain()[:, 400, 600], grey, atol=3e-3, rtol=0)


def test_jpeg_xl_and_cut_off_files_name_the_cause():
    with pytest.raises(ValueError, match="JPEG XL"):
        camera.develop(patched(dng(counts(grey_with_patch(1))), "Compression", 52546))
    with pytest.raises(ValueError, match="damaged"):
        camera.develop(dng(counts(grey_with_patch(1)))[:5000])


@pytest.mark.parametrize("shot", [1e-4, 1e-3])
def test_noise_is_estimated_from_the_picture(scene, shot):
    sensor = Sensor(shot=shot, read=(3 * shot) ** 2)
    found = camera.develop(save_dng("a.dng", rgb.resize(scene, (768, 1536)) / 4, sensor)).noise
    assert found[0] * 0.05 + found[1] == pytest.approx(shot * 0.05 + sensor.read, rel=0.25)


def test_a_hand_held_bracket_merges_back_to_its_scene(scene):
    big = rgb.resize(scene, (512, 1024)).clamp(max=14)
    for i, (gain, top, left) in enumerate([(1 / 16, 8, 8), (0.43, 11, 3), (3.7, 5, 14)]):
        save_dng(f"bracket/{i}.dng", big[:, top : top + 480, left : left + 1000] * gain, Sensor(shot=2e-4, read=4e-7))
    merged, frames = brackets.merge(Path("bracket").resolve())
    truth = big[:, 11:485, 14:1003]
    assert merged.shape == truth.shape
    assert brackets.exposure_ratio(*frames[:2]) == pytest.approx(0.43 * 16, rel=0.01)
    assert hdr_metrics.capture_psnr(merged, truth) > 40
    assert hdr_metrics.capture_psnr(merged, truth) > 8 + max(hdr_metrics.capture_psnr(f.plain(), truth) for f in frames)
