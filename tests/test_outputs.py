"""The rendering, the gain-map JPEG and the formats for editors. libultrahdr and Chromium are the oracles."""

import base64
import io
import itertools
import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import rawpy
import tifffile
import torch
from PIL import Image, ImageCms, ImageOps
from torch.testing import assert_close

from x2hdr_lib.pictures import camera, dng_writer, hdr_io, jpeg, mark, photo, render, rgb, source, ultra_hdr, writers
from x2hdr_lib.pictures.export import FORMATS, Export, save
from x2hdr_lib.pictures.result import Result

P3 = rgb.to_rec709((0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.3127, 0.329))


def patches(*colours):
    """Side by side, 16 pixels each."""
    values = torch.stack([torch.tensor(colour).float().expand(3) for colour in colours], dim=1)
    return values.repeat_interleave(16, 1)[:, None].repeat(1, 16, 1)


def centres(picture):
    return picture[:, 8, 8::16]


def shown(data, headroom=None):
    """Linear, as libultrahdr gives it to a screen with this many times white."""
    return rgb.from_array(imagecodecs.ultrahdr_decode(data, boost=headroom)[..., :3])


def base(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=["JPEG"]))).astype(int)


def plain(linear, **settings):
    return Export(Result(linear, {}, fused=True), **settings)


def unchanged(path, read=photo.read, **settings):
    capture = read(Path(path))
    return Export(Result(capture.rec709(), {}, capture, fused=True), **settings)


def lifted(path, **settings):
    """A stand-in for a model: white becomes 4, and mid-tones stay."""
    capture = photo.read(Path(path))
    linear = rgb.transform(capture.matrix, capture.linear * (1 + 3 * capture.linear.mean(0) ** 8))
    return Export(Result(linear, {}, capture, fused=True), **settings)


def save_photo(name, mode="RGB", **options):
    """Smooth, in colour, and white in one corner only."""
    y, x = np.mgrid[:48, :64]
    pixels = np.stack([3 * x + 3 * y, 2.5 * x + 4 * y, 40 + 4 * x + y], axis=2).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).convert(mode).save(name, **options)
    return Path(name)


def save_raw(linear, **tags):
    values = (linear.permute(1, 2, 0).numpy() * 65535).round().astype(np.uint16)
    Path("a.dng").write_bytes(dng_writer.encode(values, np.linalg.inv(rgb.to_xyz(rgb.REC709)), (1, 1, 1), tags))
    return Path("a.dng")


def needs(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


# The gain map


def test_a_screen_with_enough_headroom_shows_the_true_values():
    picture = patches(0.18, 1, 2, 4, (2, 0.6, 0.2))
    data = plain(picture).encode(".jpg")
    for headroom in (4, 8, None):
        assert_close(centres(shown(data, headroom)), centres(picture), rtol=0.03, atol=0)


@pytest.mark.parametrize("headroom", [1, 2, 4])
def test_the_peak_lands_on_the_screens_peak_and_mid_tones_stay(headroom):
    grey, white, peak = centres(shown(plain(patches(0.18, 1, 16)).encode(".jpg"), headroom))[1].tolist()
    assert grey == pytest.approx(0.18, rel=0.02) and 0.7 < white < 1 and peak == pytest.approx(headroom, rel=0.03)


def test_a_ramp_of_odd_size_is_a_plain_jpeg_and_the_ramp():
    ramp = torch.logspace(-5, 4, 33, base=2).expand(3, 17, 33)
    data = plain(ramp).encode(".jpg")
    row = base(data)[8, :, 1]
    assert row[0] < 60 and row[-1] >= 254 and (np.diff(row) >= -1).all()
    assert_close(shown(data), ramp, rtol=0.06, atol=0)


@pytest.mark.parametrize("hidden", [ultra_hdr.ISO, jpeg.XMP])
def test_either_form_of_metadata_is_enough(hidden):
    data = plain(patches(0.18, 2, 8)).encode(".jpg")
    assert data.count(hidden) == 2
    alone = data.replace(hidden, b"x" * len(hidden))
    assert_close(shown(alone, 4), shown(data, 4), rtol=2e-3, atol=0)
    assert ultra_hdr.read(alone).capacities == pytest.approx([0, 3], abs=1e-5)


GREENS_IN_A_CANVAS = """async ([url, stops]) => {
    const image = Object.assign(new Image(), {src: url});
    await image.decode();
    const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d", {colorType: "float16"});
    if (!("globalHDRHeadroom" in canvas)) return null;
    canvas.globalHDRHeadroom = stops;
    canvas.drawImage(image, 0, 0);
    return [8, 24, 40].map(x => canvas.getImageData(x, 8, 1, 1, {pixelFormat: "rgba-float16"}).data[1]);
}"""


def test_chromium_follows_the_screens_headroom():
    api = pytest.importorskip("playwright.sync_api")
    Image.fromarray(rgb.to_bytes(rgb.to_srgb(patches(1, 0.18, 0.18)))).convert("L").rotate(180).save("a.jpg")
    tags = Image.Exif()
    tags[274] = 3
    Image.open("a.jpg").save("a.jpg", exif=tags, quality=100)
    data = lifted("a.jpg").encode(".jpg")
    flags = ["--enable-experimental-web-platform-features", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with api.sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=needs("chromium"), args=flags).new_page()
        for hidden, stops in itertools.product((ultra_hdr.ISO, jpeg.XMP), (0, 1, 2, 3)):
            url = "data:image/jpeg;base64," + base64.b64encode(data.replace(hidden, b"x" * len(hidden))).decode()
            greens = tab.evaluate(GREENS_IN_A_CANVAS, [url, stops]) or pytest.skip("this Chromium has no HDR canvas")
            assert rgb.from_srgb(torch.tensor(greens)).tolist() == pytest.approx(
                [min(2**stops, 4), 0.18, 0.18], rel=0.03
            )


def test_exiftool_finds_the_gain_map_by_both_directories():
    save("a.jpg", patches(0.18, 8))

    def ask(*words):
        return subprocess.run([needs("exiftool"), *words], capture_output=True, check=True).stdout

    Path("map.jpg").write_bytes(ask("-b", "-MPImage2", "a.jpg"))
    assert int(ask("-b", "-DirectoryItemLength", "a.jpg")) == Path("map.jpg").stat().st_size
    assert float(ask("-b", "-HDRCapacityMax", "map.jpg")) == 3
    assert all(b"[minor]" in line for line in ask("-validate", "-warning", "-a", "a.jpg").splitlines()[1:])


@pytest.mark.parametrize("size", [(1, 1), (3, 9000)])
def test_nothing_is_shrunk_or_enlarged(size):
    pictures = jpeg.pictures(plain(torch.full((3, *size), 2.0)).encode(".jpg"))
    assert [base(picture).shape[:2] for picture in pictures] == [size, size]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, -1, 1e30, math.nan, math.inf])
@pytest.mark.parametrize("fused", [True, False])
def test_one_odd_pixel_spoils_no_other(value, fused):
    picture = patches(0.18, 0.18)
    picture[:, 0, 0] = value
    data = Export(Result(picture, {}, fused=fused)).encode(".jpg")
    assert_close(centres(shown(data))[:, 1], torch.full((3,), 0.18), rtol=0.05, atol=0)


@pytest.mark.filterwarnings("error")
def test_black_is_written_in_every_format():
    black = Export(Result(torch.zeros(3, 8, 8), {}))
    assert all(black.encode(suffix) for suffix in FORMATS) and not base(black.encode(".jpg")).any()


# Photos


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"mode": "L"}], ids=str)
def test_a_jpeg_keeps_its_compressed_picture(options):
    original = save_photo("a.jpg", quality=90, **options).read_bytes()
    export = lifted("a.jpg")
    data = export.encode(".jpg")
    assert original[original.index(b"\xff\xdb") :] in data  # from its tables to its end
    assert np.array_equal(base(data), base(original))
    Path("b.jpg").write_bytes(data)
    found = photo.read(Path("b.jpg")).linear if "mode" in options else shown(data)  # libultrahdr refuses a grey base
    assert_close(found, export.linear, rtol=0.06, atol=0.01)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_gain_map_turns_with_the_photo(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    original = save_photo("a.jpg", exif=exif, quality=95).read_bytes()
    data = lifted("a.jpg").encode(".jpg")
    assert np.array_equal(base(data), base(original))
    assert_close(shown(data), lifted(save_photo("stored.jpg", quality=95)).linear, rtol=0.06, atol=0.01)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGB"), ("a.webp", "RGB"), ("a.tif", "L"), ("a.jpg", "CMYK")])
def test_another_photos_base_looks_the_same(name, mode):
    expected = np.asarray(Image.open(save_photo(name, mode)).convert("RGB"))
    found = base(lifted(name).encode(".jpg"))
    assert np.abs(found - expected).mean() < 0.7 and found[-1, -1].min() >= 252


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_photo_keeps_its_gamut(name):
    Image.new("RGB", (16, 16), (0, 200, 0)).save(name, icc_profile=writers.icc_profile(P3, linear=False))
    data = unchanged(name).encode(".jpg")
    profile = Image.open(io.BytesIO(data)).info["icc_profile"]
    red = ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile.red_colorant[0]
    assert red == pytest.approx((0.5151, 0.2412, -0.001), abs=1e-3)  # Display P3's
    assert np.abs(base(data) - (0, 200, 0)).max() <= 1
    assert_close(shown(data), shown(data, 1), rtol=0.01, atol=1e-3)


def test_exposure_changes_a_photo_by_so_many_stops_and_leaves_scene_light():
    Image.fromarray(rgb.to_bytes(rgb.to_srgb(patches(0.1, 1)))).save("a.jpg", quality=100)
    for stops, white in ((1, 255), (0.05, 255), (-1, 255), (-3, 188)):
        export = lifted("a.jpg", exposure=stops)
        data = export.encode(".jpg")
        assert_close(centres(shown(data))[1], torch.tensor([0.1, 4]) * 2**stops, rtol=0.04, atol=0)
        assert base(data)[8, 24, 1] == pytest.approx(white, abs=2)
        assert export.encode(".exr") == lifted("a.jpg").encode(".exr")


def test_a_photos_own_gain_map_is_kept():
    rgba = np.concatenate([patches(0.2, 1, 6).permute(1, 2, 0), np.ones((16, 48, 1))], axis=2).astype(np.float16)
    original = bytes(imagecodecs.ultrahdr_encode(rgba))
    Path("a.jpg").write_bytes(original)
    data = unchanged("a.jpg").encode(".jpg")
    assert data.count(b"hdrgm:Version") == 2 and data.count(ultra_hdr.ISO) == 2
    for headroom in (1, 2, None):
        assert_close(shown(data, headroom), shown(original, headroom), rtol=1e-3, atol=0)

    save("half.jpg", photo.read(Path("a.jpg")).rec709() / 2, source="a.jpg")
    assert_close(centres(shown(Path("half.jpg").read_bytes())), centres(shown(original)) / 2, rtol=0.05, atol=0)


def test_apples_gain_map_becomes_a_standard_one(data):
    path = data / "real/files/apple_gainmap_old.jpg"
    written = unchanged(path).encode(".jpg")
    assert np.array_equal(base(written), base(path.read_bytes()))
    Path("a.jpg").write_bytes(written)
    error = (photo.read(Path("a.jpg")).linear + 0.02) / (photo.read(path).linear + 0.02)
    assert error.log2().abs().mean() < 0.01


# RAW files and text


def test_baseline_exposure_is_honoured():
    path = save_raw(torch.full((3, 32, 32), 0.045), BaselineExposure=(dng_writer.SIGNED_RATIO, 2))
    assert np.median(base(unchanged(path, camera.develop).encode(".jpg"))) == pytest.approx(118, abs=3)


@pytest.mark.parametrize(("gain", "contrast"), [(0.7, 1.2), (5, 1.5)])
def test_a_previews_exposure_and_contrast_are_found(scene, gain, contrast):
    scene = rgb.at_most(scene, 128) / 4
    truth = replace(render.CAMERA, gain=gain, contrast=contrast).fitted(scene, float(scene.max()))
    preview = rgb.to_srgb(torch.from_numpy(truth.sdr(truth.hdr(scene.numpy())))).transpose(1, 2)
    letterboxed = torch.nn.functional.pad(preview, (9, 9))
    found = render.matched_look(scene, source.without_bars(letterboxed), render.CAMERA)
    assert found.gain == pytest.approx(gain, rel=0.1) and found.contrast == pytest.approx(contrast, abs=0.11)


@pytest.mark.parametrize("name", ["canon_eos_6d_linear.dng", "kodak_dc50.kdc"])
def test_a_real_raw_has_the_tones_of_its_preview(data, name):
    export = unchanged(data / "raw" / name, camera.develop)
    written = export.encode(".jpg")
    ours = rgb.from_array(base(written).astype(np.uint8))
    for share in (0.25, 0.5, 0.9):
        found, expected = (rgb.quantile(rgb.luminance(x), share) for x in (ours, export.source.preview))
        assert found == pytest.approx(expected, abs=0.04)
    assert shown(written).max() > 1.5


def test_highlights_roll_off_in_the_base_and_rise_in_the_hdr():
    lights = patches(0.18, 0.5, 1, 2, 4).numpy()
    look = render.CAMERA.fitted(torch.from_numpy(lights), 4)
    hdr = centres(look.hdr(lights))[0]
    sdr = centres(look.sdr(look.hdr(lights)))[0]
    assert sdr[0] == hdr[0] == pytest.approx(0.18, rel=0.01)
    assert (np.diff(sdr) > 0.05).all() and sdr[-1] == 1 and (hdr[2:] > [1, 2, 4]).all()


def test_colours_outside_the_gamut_keep_their_hue_and_stay_apart():
    blues = patches(*[(low, 0.1 + 0.75 * low, 0.4) for low in (0.1, 0, -0.08, -0.16)])  # one hue, ever purer
    red, green, blue = centres(shown(plain(blues).encode(".jpg")))
    assert_close((green - red) / (blue - red), torch.full((4,), 0.25), atol=0.02, rtol=0)
    assert (red.diff() < -0.004).all()


def test_a_bright_pure_light_keeps_its_shape_in_the_base():
    row = base(plain(patches((0, 0, 2), (0, 0, 6), (0, 0, 20))).encode(".jpg"))[8, 8::16, 1]
    assert (np.diff(row) > 30).all()


def test_text_gets_a_sound_exposure_at_any_scale(scene):
    scene = rgb.at_most(scene, 96)
    exports = [Export(Result(scene * scale, {})) for scale in (1e-3, 400)]
    dim, bright = (base(export.encode(".jpg")) for export in exports)
    assert np.abs(dim - bright).mean() < 1 and 90 < np.median(dim) < 160
    strip = np.asarray(Image.open(io.BytesIO(exports[1].encode(".png"))))
    assert np.median(strip[:, 96:192]) == pytest.approx(np.median(dim), abs=10)


def test_the_summary_says_what_happened():
    Image.fromarray(rgb.to_bytes(patches(0.5, 0.5, 0.5, 1))).save("clipped.png")
    Image.fromarray(rgb.to_bytes(patches(0.5, 0.94))).save("bright.png")
    assert lifted("clipped.png").summary() == "25.0% clipped, peak +2.0 stops"
    assert lifted("bright.png").summary() == "nothing clipped, highlights expanded, peak +0.8 stops"
    assert unchanged("bright.png").summary() == "nothing clipped"


def test_previews_show_where_light_was_added():
    Image.fromarray(rgb.to_bytes(patches(0.5, 0.5, 0.5, 1))).save("a.png")
    previews = lifted("a.png").previews(16)
    assert previews.after.shape == previews.before.shape == (3, 4, 16)
    assert [previews.before[1, 2, -1], previews.after[1, 2, -1]] == pytest.approx([1, 4])
    assert previews.invented[0, 2, [0, -1]].tolist() == pytest.approx([0, 2], abs=1e-3)


# The other formats

SCENE = patches(0.02, 1, 40, (-0.05, 0.5, 0.1)).repeat(1, 2, 1)


def test_the_tiff_and_the_dng_hold_scene_light():
    save("a.tif", SCENE)
    save("a.dng", SCENE, exposure=1.5)
    assert torch.equal(rgb.from_array(tifffile.imread("a.tif")), SCENE)
    assert_close(camera.develop(Path("a.dng")).rec709() * 64, SCENE, atol=1e-3, rtol=1e-3)
    assert source.read(camera.develop(Path("a.dng"))).tags["BaselineExposure"] == (6 + 1.5,)  # the white level is 64
    with rawpy.imread("a.dng") as raw:
        assert raw.postprocess().shape == (32, 64, 3)


@pytest.mark.parametrize(("name", "white"), [("a.tif", 1), ("a.dng", 64)])
def test_darktable_opens_it_with_the_same_values(name, white):
    save(name, SCENE)
    command = [needs("darktable-cli"), name, "out.tif", "--icc-type", "LIN_REC709", "--core", "--disable-opencl"]
    command += ["--configdir", ".", "--cachedir", ".", "--library", ":memory:"]
    for setting in ("darkroom/workflow=none", "darkroom/chromatic-adaptation=legacy", "imageio/format/tiff/bpp=32"):
        command += ["--conf", f"plugins/{setting}"]
    subprocess.run(command, capture_output=True, check=True)
    assert_close(centres(rgb.from_array(tifffile.imread("out.tif"))) * white, centres(SCENE), rtol=0.01, atol=2e-3)


def test_the_avif_is_ten_bit_pq_in_rec2020():
    data = plain(patches(1, 1000 / 203, (1, 0, 0))).encode(".avif")
    codes = centres(torch.from_numpy(imagecodecs.avif_decode(data).astype(np.float32)).permute(2, 0, 1))
    expected = torch.tensor([[594.0, 594, 594], [769, 769, 769], [545, 335, 225]])
    assert_close(codes.T, expected, atol=3, rtol=0)
    assert b"nclx\0\x09\0\x10\0\x09" in data


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_repeats_and_carries_the_mark(suffix):
    header = {"prompt": 'café 夜 "}\n<b>' + "\U0001f319" * 3000, "seed": "7"}
    save("a" + suffix, SCENE, header)
    assert mark.read(Path("a" + suffix)) == header
    assert Export(Result(SCENE, header, fused=True)).encode(suffix) == Path("a" + suffix).read_bytes()


def test_a_result_made_from_a_result_has_its_own_mark():
    save("a.dng", SCENE, {"seed": "1"})
    save("b.jpg", SCENE, {"seed": "2"}, source="a.dng")
    assert mark.read(Path("b.jpg")) == {"seed": "2"}


def test_other_files_have_no_mark():
    hdr_io.write(Path("a.exr"), SCENE, {"prompt": "x2hdr"})
    assert [mark.read(path) for path in (Path("a.exr"), save_photo("a.jpg"), Path("missing"), Path())] == [None] * 4


def test_a_profile_holds_no_time_of_writing():
    assert ImageCms.ImageCmsProfile(io.BytesIO(writers.icc_profile(P3, linear=True))).profile.creation_date.year == 2000


def test_save_with_a_source_writes_what_the_command_does():
    export = lifted(save_photo("a.jpg"))
    save("b.JPEG", export.linear, source="a.jpg")
    assert Path("b.JPEG").read_bytes() == export.encode(".jpg")


@pytest.mark.parametrize(("name", "exposure", "message"), [("a.gif", 0, "use .exr"), ("a.jpg", math.nan, "stops")])
def test_bad_settings_are_refused(name, exposure, message):
    with pytest.raises(ValueError, match=message):
        save(name, SCENE, exposure=exposure)
    assert not Path(name).exists()
