"""RAW development, faulty pixels, noise estimation and bracket merging, on DNGs that the tests write."""

import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from conftest import save_dng
from torch.testing import assert_close

import x2hdr
from x2hdr_assets import ASSETS
from x2hdr_lib.evaluation import hdr_metrics
from x2hdr_lib.pictures import brackets, camera, files, hdr_io, rgb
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
        red, green, blue = result[:, 24, 30]
        assert 0.9 * red < green < 1.1 * red  # an unnoticed clip turns it magenta
        assert (0.99 if name == "none" else 0.6) * green < blue < 1.1 * green  # the model leans to a warm lamp
        assert_close(result[:, 70, 100], torch.full((3,), 0.18), atol=2e-3, rtol=0)


def test_a_far_lower_limit_is_found_when_values_lead_up_to_it():
    ramp = np.tile(np.linspace(0, 1.2, 600), (64, 1))
    assert float(camera.develop(dng(counts(ramp, 0.8))).ceiling[1]) == pytest.approx(0.8, abs=0.003)


def test_a_limit_that_varies_from_pixel_to_pixel_leaves_none_of_a_cloud_unmarked():
    light = np.tile(np.linspace(0, 2, 400), (200, 1))
    limits = np.random.default_rng(0).normal(0.93, 0.006, light.shape)
    capture = camera.develop(dng(counts(light, limits)))
    assert capture.clipped[1, :, 220:].float().mean() > 0.995 and not capture.clipped[:, :, :175].any()
    cloud = capture.plain()[:, :, 220:].mean((1, 2))
    assert float(cloud[0] / cloud[1]) == pytest.approx(1, abs=0.01)


def test_a_colour_that_goes_past_the_others_limit_is_not_cut_there():
    light = np.tile(np.linspace(0, 1.9, 600), (200, 1))
    raw = camera.measure(dng(counts(light, np.tile([[1, 0.8], [0.8, 0.8]], (100, 300)))))
    assert_close(raw.levels, torch.tensor([1, 0.8, 0.8]), atol=2e-3, rtol=0)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("crop", [(0, 0, 144, 96), (3, 4, 131, 87), (2, 5, 130, 86)])
def test_red_is_where_it_is_said_to_be(orientation, crop):
    tags = {"Orientation": (3, orientation), "DefaultCropOrigin": (3, crop[:2]), "DefaultCropSize": (3, crop[2:])}
    raw = camera.measure(dng(counts(np.full((96, 144), 0.3)), tags))
    y, x = raw.red
    assert (raw.mosaic[y::2, x::2] - 0.15).abs().max() < 1e-3
    assert (raw.mosaic[1 - y :: 2, 1 - x :: 2] - 0.2).abs().max() < 1e-3


def test_another_demosaicker_gets_signed_values_and_its_result_is_cut_at_the_ceiling(monkeypatch):
    values = counts(grey_with_patch(8))
    values[60:] = BLACK - 100
    raw = camera.measure(dng(values))
    assert float(raw.mosaic.min()) == pytest.approx(-100 / (WHITE - BLACK))
    monkeypatch.setattr("rawpy.imread", None)
    capture = raw.develop(lambda raw: 3 * raw.mosaic.repeat(3, 1, 1))
    assert capture.linear[:, 24, 30].tolist() == pytest.approx(BALANCE, abs=1e-4) and capture.linear.min() < 0
    assert (capture.clipped[:, 24, 30] == 1).all()


def test_the_mask_is_the_share_of_neighbours_wherever_a_lamp_lies():
    light = np.full((200, 120), 0.1)
    for top, left in ((0, 0), (93, 37), (189, 110)):
        light[top : top + 11, left : left + 10] = 8
    own = torch.from_numpy(np.tile(simulate.RGGB, (100, 60))) == torch.arange(3).view(3, 1, 1)
    hit = own & torch.from_numpy(light > 1)
    kernel = torch.outer(*[torch.tensor([1.0, 2, 1])] * 2)[None, None]
    near, total = (torch.conv2d(x[:, None].float(), kernel, padding=1)[:, 0] for x in (hit, own))
    capture = camera.develop(dng(counts(light)))
    assert_close(capture.clipped, torch.where(own, hit, near / total).half())
    assert_close(capture.shrunk((30, 20)).clipped, rgb.resize(capture.clipped.float(), (30, 20)))


def noisy(values):
    sigma = np.sqrt(0.5 * (values - BLACK) + 4)
    return (values + sigma * np.random.default_rng(0).standard_normal(values.shape)).round().clip(0, WHITE)


@pytest.mark.parametrize(("field", "fault"), [(0.02, WHITE), (0.02, 4000), (0.3, WHITE), (0.3, BLACK), (0.02, 0)])
def test_hot_and_dead_pixels_are_gone(field, fault):
    values = noisy(counts(np.full((200, 144), field)))
    values[[0, 40, 61, 96, 199], [9, 40, 70, 101, 33]] = fault
    capture = camera.develop(dng(values))
    assert (capture.linear / field - 1).abs().max() < 0.45 and not capture.clipped.any()


@pytest.mark.parametrize("width", [0.45, 0.8])
def test_stars_stay(width):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:96, :144]
    light = np.full((96, 144), 0.01)
    for top, left in np.ndindex(7, 11):
        light += 10 ** rng.uniform(-2, 0) * np.exp(-((y - 13 * top - 8) ** 2 + (x - 13 * left - 7) ** 2) / 2 / width**2)
    values = noisy(counts(light))
    assert_close(camera.measure(dng(values)).mosaic, torch.from_numpy((values - BLACK) / (WHITE - BLACK)).float())


def test_reading_in_threads_leaves_the_streams_alone(capfd):
    data, streams = dng(counts(grey_with_patch(1))), (sys.stdout, sys.stderr)
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(camera.measure, data) for _ in range(30)]
        lines = 0
        while not jobs[-1].done() or not lines:
            lines += os.write(2, b"\n")
        assert all(job.result().red == (0, 0) for job in jobs)
    assert (sys.stdout, sys.stderr) == streams and capfd.readouterr().err == "\n" * lines


@pytest.mark.parametrize("name", ["kodak_dc50.kdc", "blackmagic_pocket.dng", "canon_eos_6d_linear.dng"])
def test_a_real_file_is_refused_with_its_last_hundredth_gone(data, name):
    content = (data / "raw" / name).read_bytes()
    assert min(camera.measure(content).size) >= 512
    with pytest.raises(ValueError, match="cut off"):
        camera.measure(content[: len(content) * 99 // 100])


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


@pytest.mark.parametrize("scale", [1, 2])
def test_libraws_own_tables_give_the_same_picture_and_stretch_oblong_pixels(scale):
    data = dng(counts(grey_with_patch(8)), {"DefaultScale": (5, (scale, 1)), "Orientation": (3, 8)})
    capture = camera.developed(camera.measure_open(camera.open_header(data)))
    assert capture.size == camera.develop(data).size == (144 * scale, 96)
    assert_close(capture.plain()[:, 20, 70], torch.full((3,), 0.18), atol=1e-3, rtol=0)
    assert (capture.clipped[:, 114 * scale, 24] == 1).all() and not capture.clipped[:, :90].any()


def test_a_lock_is_refused_while_held_and_dies_with_its_process():
    holder = "import filelock; held = filelock.FileLock('run/.lock').acquire(); print(flush=True); input()"
    with files.lock(Path("run/.lock")), pytest.raises(BlockingIOError), files.lock(Path("run/.lock")):
        pass
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(BlockingIOError, match="run is in use"), files.lock(Path("run/.lock")):
            pass
        other.kill()
    with files.lock(Path("run/.lock")):
        pass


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


def bracket(*scenes):
    gains = (1 / 16, 1 / 4, 1)
    return [
        save_dng(f"bracket/{i}.dng", scene * gains[i], Sensor(shot=1e-4, read=1e-7)) for i, scene in enumerate(scenes)
    ]


def test_a_bracket_has_the_middle_exposure_and_clips_only_with_its_darkest_frame(scene):
    scene = scene.clamp(max=8)
    scene[:, 100:120, 100:120] = 100
    paths = bracket(scene, scene, scene)
    capture = brackets.measure(paths[::-1])
    assert capture.path == paths[1] and capture.white == pytest.approx(4, rel=0.02)
    assert (capture.clipped[:, 102:118, 102:118] == 1).all() and (capture.clipped[1] > 0).sum() <= 22 * 22
    noiseless = 4 * camera.develop(save_dng("a.dng", scene / 16, Sensor(shot=1e-8, read=1e-12))).plain()
    darkest = 4 * camera.develop(paths[0]).plain()
    assert hdr_metrics.capture_psnr(capture.plain(), noiseless) > 3 + hdr_metrics.capture_psnr(darkest, noiseless)
    assert float(capture.plain()[:, 150:].mean() / scene[:, 150:].mean()) == pytest.approx(1 / 4, rel=0.02)


def test_what_moved_in_a_bracket_leaves_no_ghost(scene):
    visited = scene.clone()
    visited[:, 180:220, 200:240] *= 0.3
    merged = brackets.measure(bracket(scene, visited)).plain()
    assert float(4 * merged[:, 185:215, 205:235].mean() / scene[:, 185:215, 205:235].mean()) == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize("other", ["hall", "park", "mirrored", "smaller"])
def test_two_scenes_are_refused_by_name(scene, other):
    if other in ("hall", "park"):
        second = rgb.resize(hdr_io.read(ASSETS / f"starter/{other}.exr"), scene.shape[1:])
    else:
        second = scene.flip(2) if other == "mirrored" else scene[:, 8:]
    paths = bracket(scene, scene, second * scene.mean() / second.mean())
    for merge in (lambda: brackets.measure(paths), lambda: brackets.merge(Path("bracket").resolve())):
        with pytest.raises(ValueError, match="2.dng are not one scene"):
            merge()
