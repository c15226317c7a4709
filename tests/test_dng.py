"""What the DNG specification asks of a reader: shading, crop, levels, floating point and two illuminants."""

import contextlib
import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from test_camera import BALANCE, counts, dng, grey_with_patch, patched
from torch.testing import assert_close

from x2hdr_lib.pictures import camera, dng_writer, rgb
from x2hdr_lib.pictures.dng_writer import BLOB, LONG, RATIO, SHORT, SIGNED_RATIO
from x2hdr_lib.training.simulate import BLACK, CAMERAS, RGGB, WHITE

HEIGHT, WIDTH = 96, 144
Y, X = np.meshgrid((np.arange(HEIGHT) + 0.5) / HEIGHT, (np.arange(WIDTH) + 0.5) / WIDTH, indexing="ij")
COLOURS = np.tile(RGGB, (HEIGHT // 2, WIDTH // 2))
GREY = np.full((HEIGHT, WIDTH), 0.18)
LEVELS = {"BlackLevel": (SHORT, BLACK), "WhiteLevel": (SHORT, WHITE)}


def is_flat(linear, level=0.18, tolerance=0.003):
    return float((linear[:, 2:-2, 2:-2] - level).abs().max()) < tolerance


def opcodes(*items):
    return BLOB, len(items).to_bytes(4) + b"".join(struct.pack(">4I", n, 0, 0, len(body)) + body for n, body in items)


def falloff(y, x, colour):
    return 1 + (1 + colour / 2) * ((x - 0.4) ** 2 + 0.5 * (y - 0.6) ** 2)


def gain_map(top, left, step, colours):
    y, x = np.meshgrid(np.linspace(0, 1, 17), np.linspace(0, 1, 25), indexing="ij")
    area = struct.pack(">8I", top, left, HEIGHT, WIDTH, 0, len(colours), step, step)
    grid = struct.pack(">2I4dI", 17, 25, 1 / 16, 1 / 24, 0, 0, len(colours))
    return 9, area + grid + np.dstack([falloff(y, x, c) for c in colours]).astype(">f4").tobytes()


RADIUS2 = ((Y - 0.6) ** 2 * HEIGHT**2 + (X - 0.4) ** 2 * WIDTH**2) / (0.6**2 * (HEIGHT**2 + WIDTH**2))
SHADINGS = {
    "list 2": (falloff(Y, X, COLOURS), 2, [gain_map(y, x, 2, [RGGB[y][x]]) for y, x in np.ndindex(2, 2)]),
    "list 3": (falloff(Y, X, COLOURS), 3, [gain_map(0, 0, 1, [0, 1, 2])]),
    "radial": (1 + RADIUS2 + RADIUS2**2 / 2, 3, [(3, struct.pack(">7d", 1, 0.5, 0, 0, 0, 0.4, 0.6))]),
}


@pytest.mark.parametrize("kind", SHADINGS)
@pytest.mark.parametrize("orientation", [1, 6])
def test_shading_is_undone_and_the_clip_level_follows(kind, orientation):
    gain, number, items = SHADINGS[kind]
    tags = {f"OpcodeList{number}": opcodes(*items), "Orientation": (SHORT, orientation)}
    tags |= {"DefaultCropOrigin": (SHORT, (9, 4)), "DefaultCropSize": (SHORT, (130, 90))}
    assert is_flat(camera.develop(dng(counts(GREY / gain), tags)).plain())

    sky = camera.develop(dng(counts(1.2 / gain), tags))  # green clips in the middle, and is measured in the corners
    measured, lost = sky.clipped[1] == 0, sky.clipped[1] == 1
    assert measured.any() and lost.any()
    assert float(sky.plain()[1][measured].median()) == pytest.approx(1.2, abs=0.01)
    assert_close(sky.linear[1][lost], sky.limit[1][lost], rtol=0.02, atol=0)
    assert sky.shrunk((8, 12)).limit.shape == sky.window(slice(8), slice(12)).limit.shape == (3, 8, 12)


def test_the_default_crop_is_counted_from_the_active_area():
    values = np.zeros((HEIGHT + 6, WIDTH + 10))
    light = np.zeros((HEIGHT, WIDTH))
    light[8:88, 12:132] = 0.18
    values[3:-3, 5:-5] = counts(light)
    tags = {"ActiveArea": (LONG, (3, 5, HEIGHT + 3, WIDTH + 5))}
    tags |= {"DefaultCropOrigin": (RATIO, (12, 8)), "DefaultCropSize": (RATIO, (120, 80))}
    assert_close(camera.develop(dng(values, tags)).plain(), torch.full((3, 80, 120), 0.18), atol=1e-3, rtol=0)


def test_black_may_vary_by_row_by_column_and_in_a_pattern():
    rng, light = np.random.default_rng(0), np.full((1100, 48), 0.02)  # more rows than tifffile reads ratios for
    by_row, by_column, cell = rng.integers(-60, 60, 1100), rng.integers(-60, 60, 48), rng.integers(-60, 60, (4, 4))
    values = counts(light) + by_row[:, None] + by_column + np.tile(cell, (275, 12))
    tags = {"BlackLevelDeltaV": (SIGNED_RATIO, by_row), "BlackLevelDeltaH": (SIGNED_RATIO, by_column)}
    tags |= {"BlackLevelRepeatDim": (SHORT, (4, 4)), "BlackLevel": (SHORT, BLACK + cell)}
    assert is_flat(camera.develop(dng(values, tags)).plain(), 0.02, 5e-4)


def test_each_channel_may_have_its_own_white():
    whites = np.array([60000, 30000, 20000])
    values = np.minimum(grey_with_patch(8)[..., None] / BALANCE, 1) * whites
    capture = camera.develop(dng(values.round(), {"BlackLevel": None, "WhiteLevel": (SHORT, whites)}))
    assert (capture.clipped[:, 12:36, 12:48] == 1).all() and capture.clipped.sum(dtype=torch.float32) == 3 * 24 * 36
    assert is_flat(capture.plain()[:, 40:])


def test_deflate_and_a_linearisation_table_give_the_same_picture():
    values = counts(grey_with_patch(8)).astype(np.uint16)
    table, codes = np.unique(values, return_inverse=True)
    tags = LEVELS | {"LinearizationTable": (SHORT, table)}
    for layout in ({}, {"compression": "zlib", "predictor": True, "tile": (32, 32)}):
        data = dng_writer.encode(codes.astype(np.uint16), CAMERAS[0], BALANCE, tags, **layout)
        camera.open_header(data).close()
        assert torch.equal(camera.develop(data).linear, camera.develop(dng(values)).linear)


def test_a_lossy_dngs_curve_acts_after_its_black_level():
    def curve(plane):
        return 8, struct.pack(">9I3d", 0, 0, 32, 32, plane, 1, 1, 1, 2, 0, 0.1 * plane, 0.5)

    tags = {"BlackLevel": (SHORT, 51), "OpcodeList2": opcodes(*map(curve, range(3)))}
    buffer = io.BytesIO(dng_writer.encode(np.zeros((32, 32, 3), np.uint8), CAMERAS[0], (1, 1, 1), tags))
    strip = imagecodecs.jpeg_encode(np.full((32, 32, 3), 153, np.uint8), 100)
    page = tifffile.TiffFile(buffer).pages[0]
    data = patched(buffer.getvalue()[: page.dataoffsets[0]] + strip, "StripByteCounts", len(strip))
    capture = camera.develop(patched(data, "Compression", 34892))
    assert capture.linear[:, 9, 9].tolist() == pytest.approx([0.125, 0.175, 0.225], abs=1e-4)


@pytest.mark.parametrize("kind", [np.float16, np.float32])
@pytest.mark.parametrize("white", [1, 4096])
def test_floats_keep_a_sun_and_a_shadow(kind, white):
    light = np.full((HEIGHT, WIDTH, 3), 0.02)
    light[10:20, 10:20] = 1000
    layout = {"compression": "zlib", "predictor": 3} if kind is np.float16 else {}
    data = dng_writer.encode(
        (light / BALANCE).astype(kind), CAMERAS[0], BALANCE, {"WhiteLevel": (LONG, white)}, **layout
    )
    camera.open_header(data).close()
    capture = camera.develop(data)
    assert_close(capture.plain(), rgb.from_array(light) / white, rtol=3e-3, atol=0)
    assert not capture.clipped.any()


def test_a_float_mosaic_is_refused_by_name():
    with pytest.raises(ValueError, match="floating-point mosaic"):
        camera.develop(dng_writer.encode(GREY.astype(np.float32), CAMERAS[0], BALANCE, {}))


TUNGSTEN = np.array([[0.7546, -0.1435, -0.0929], [-0.3846, 1.1488, 0.2692], [-0.0332, 0.1209, 0.6370]])
WHITES = {2856: (0.44757, 0.40745), 4000: (0.3805, 0.3768), 7500: (0.29902, 0.31485)}


@pytest.mark.parametrize("kelvin", WHITES)
@pytest.mark.parametrize("tag", ["AsShotNeutral", "AsShotWhiteXY"])
def test_two_illuminants_are_blended(kelvin, tag):
    share = np.clip((1 / kelvin - 1 / 6500) / (1 / 2850 - 1 / 6500), 0, 1)
    analogue = np.array([1.2, 1, 0.9])
    matrix = np.diag(analogue) @ (share * TUNGSTEN + (1 - share) * CAMERAS[1])
    x, y = WHITES[kelvin]
    white, to_xyz = np.array([x, y, 1 - x - y]) / y, rgb.to_xyz(rgb.REC709)
    adapt = np.linalg.inv(rgb.BRADFORD) @ np.diag(rgb.BRADFORD @ white / (rgb.BRADFORD @ to_xyz.sum(1))) @ rgb.BRADFORD
    neutral, patches = matrix @ white, np.array([[[0.18, 0.18, 0.18], [0.4, 0.1, 0.05], [0.05, 0.1, 0.4]]])
    values = patches @ (matrix @ adapt @ to_xyz).T / neutral.max()
    tags = {"ColorMatrix2": (SIGNED_RATIO, CAMERAS[1]), "AnalogBalance": (RATIO, analogue), "AsShotNeutral": None}
    tags |= {"CalibrationIlluminant1": (SHORT, 17), "CalibrationIlluminant2": (SHORT, 21)}
    tags[tag] = RATIO, neutral if tag == "AsShotNeutral" else (x, y)
    capture = camera.develop(dng_writer.encode(values.astype(np.float32), TUNGSTEN, BALANCE, tags))
    assert_close(capture.plain(), rgb.from_array(patches), atol=1e-3, rtol=0)


def test_real_files_are_cropped_and_flat(data):
    assert camera.measure(data / "raw/blackmagic_pocket.dng").size == (1080, 1920)
    assert camera.measure(data / "real/faults/crop.dng").size == (240, 360)
    assert is_flat(camera.develop(data / "real/faults/shading.dng").shrunk((16, 24)).plain(), 0.3, 0.006)
    assert camera.develop(data / "real/faults/hot.dng").linear.max() < 0.04


def mutated(data, rng, stop=None):
    """With a few bytes changed, all before `stop`."""
    changed = bytearray(data)
    for position in rng.integers(stop or len(data), size=rng.integers(1, 4)):
        changed[position] = rng.choice([0, 255, 127, rng.integers(256)])
    return bytes(changed)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_opcodes_and_tags_give_a_picture_or_a_value_error():
    rng, values = np.random.default_rng(0), np.full((24, 32, 3), 4000, np.uint16)
    curve = 8, struct.pack(">9I2d", 0, 0, 24, 32, 0, 3, 1, 1, 1, 0, 1)
    good = opcodes(*SHADINGS["radial"][2], curve, gain_map(0, 0, 1, [0]))[1]
    for i in range(400):
        tags = LEVELS | {"OpcodeList2": (BLOB, mutated(good, rng, 250) if i % 2 else good)}
        data = dng_writer.encode(
            values[..., 0] if i % 4 == 1 else values, CAMERAS[0], BALANCE, tags, compression="zlib"
        )
        with contextlib.suppress(ValueError):
            assert camera.develop(data if i % 2 else mutated(data, rng, 450)).plain().isfinite().all()
