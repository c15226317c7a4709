"""EXR, Radiance, Ultra HDR and photo files."""

import io
import struct
from pathlib import Path
from unittest.mock import Mock

import imagecodecs
import numpy as np
import OpenEXR
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin
from torch.testing import assert_close

from x2hdr_lib.pictures import hdr_io, photo, rgb

EXR = Path("a.exr")
RAMP = np.linspace(0.1, 2, 24, dtype=np.float32).reshape(4, 6)


def save_exr(channels, **header):
    OpenEXR.File(header, {name: np.ascontiguousarray(value) for name, value in channels.items()}).write(str(EXR))
    return EXR


@pytest.mark.parametrize(("name", "rtol"), [("a.exr", 1e-3), ("a.hdr", 2e-2)])
@pytest.mark.parametrize("scale", [1, 1e5, 1e-7])
def test_a_permuted_picture_reads_back_at_any_level(name, rtol, scale):
    picture = (1 + torch.rand(9, 5, 3)).permute(2, 1, 0) * scale
    hdr_io.write(Path(name), picture)
    assert_close(hdr_io.read(Path(name)), picture, rtol=rtol, atol=0)


def test_the_header_keeps_text_and_primaries():
    prompt = 'café 夜 -- "lit"\n../x'
    hdr_io.write(EXR, torch.ones(3, 2, 2), {"prompt": prompt})
    assert hdr_io.attribute(EXR, "prompt") == prompt
    assert hdr_io.attribute(EXR, "chromaticities") == pytest.approx(rgb.REC709)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_value_spoils_nothing_else(bad):
    plane = np.ones((4, 6), np.float32)
    plane[0, 0] = bad
    picture = hdr_io.read(save_exr(dict.fromkeys("RGB", plane)))
    assert picture.min() >= 0 and picture.max() == 1 and (picture[:, 1:] == 1).all()


@pytest.mark.parametrize("names", [["Y"], [*"RGBA"], [*"rgb"], ["view.R", "view.G", "view.B", "Z"]])
def test_channel_names(names):
    picture = hdr_io.read(save_exr({name: 0 * RAMP if name in "AZ" else RAMP for name in names}))
    assert_close(picture, torch.from_numpy(RAMP).expand(3, 4, 6))


def test_depth_alone_is_refused():
    with pytest.raises(ValueError, match="only Z"):
        hdr_io.read(save_exr({"Z": RAMP}))


def test_the_colour_part_of_a_multi_part_file_is_found():
    OpenEXR.File([OpenEXR.Part({}, {"Z": 0 * RAMP}, "depth"), OpenEXR.Part({}, {"Y": RAMP}, "beauty")]).write(str(EXR))
    assert_close(hdr_io.read(EXR)[0], torch.from_numpy(RAMP))


def test_other_primaries_are_converted_and_white_stays_white():
    aces = (0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.077, 0.32168, 0.33767)
    assert_close(hdr_io.read(save_exr(dict.fromkeys("RGB", RAMP), chromaticities=aces))[2], torch.from_numpy(RAMP))
    red = hdr_io.read(save_exr({"R": RAMP * 0 + 1, "G": RAMP * 0, "B": RAMP * 0}, chromaticities=aces))
    assert_close(red[:, 0, 0], torch.tensor([2.5217, -0.2765, -0.0154]), atol=2e-3, rtol=0)


def test_radiance_exposure_is_undone():
    hdr_io.write(Path("a.hdr"), torch.ones(3, 4, 9))
    Path("a.hdr").write_bytes(Path("a.hdr").read_bytes().replace(b"FORMAT", b"EXPOSURE=2\nEXPOSURE=4\nFORMAT"))
    assert_close(hdr_io.read(Path("a.hdr")), torch.full((3, 4, 9), 1 / 8), rtol=0.01, atol=0)


@pytest.mark.parametrize("name", ["a.exr", "a.hdr", "a.jpg", "a.png"])
@pytest.mark.parametrize("kept", [0.02, 0.6])
def test_a_cut_off_file_is_refused(name, kept):
    hdr_io.write(Path(name), torch.rand(3, 64, 64))
    Path(name).write_bytes(Path(name).read_bytes()[: int(kept * Path(name).stat().st_size)])
    with pytest.raises((ValueError, OSError)):
        (hdr_io.read if name[2:] in ("exr", "hdr") else photo.read)(Path(name))


def test_an_oversized_header_is_refused_before_its_pixels():
    Path("a.hdr").write_bytes(b"#?RADIANCE\n\n-Y 90000 +X 90000\n")
    window = struct.pack("<4i", 0, 0, 5, 3)
    EXR.write_bytes(save_exr({"Y": RAMP}).read_bytes().replace(window, struct.pack("<4i", 0, 0, 99_999_999, 3)))
    Image.new("1", (20000, 20000)).save("a.png")
    for read, name in ((hdr_io.read, "a.hdr"), (hdr_io.read, "a.exr"), (photo.read, "a.png")):
        with pytest.raises(ValueError, match="250 megapixels"):
            read(Path(name))


def test_ultra_hdr_is_a_plain_jpeg_and_the_ramp():
    ramp = torch.logspace(-5, 4, 33, base=2).expand(3, 17, 33)
    hdr_io.write(Path("a.jpg"), ramp)
    sdr = np.asarray(Image.open("a.jpg"))[8, :, 1].astype(int)
    assert sdr[0] < 60 and sdr[-1] > 240 and (np.diff(sdr) >= 0).all()
    capture = photo.read(Path("a.jpg"))
    assert_close(capture.plain(), ramp, rtol=0.06, atol=0)
    assert not capture.clipped.any()


def test_ultra_hdr_keeps_colours():
    patch = torch.tensor([2.0, 0.6, 0.2]).view(3, 1, 1).expand(3, 32, 32)
    hdr_io.write(Path("a.jpg"), patch)
    assert_close(photo.read(Path("a.jpg")).plain(), patch, rtol=0.05, atol=0)


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_are_all_kept(encode, channels):
    levels = np.random.default_rng(0).integers(0, 60000, (8, 9, channels), np.uint16)
    Path("a").write_bytes(encode(levels.squeeze()))
    assert_close(photo.read(Path("a")).linear, rgb.from_srgb(rgb.from_array(levels)).expand(3, 8, 9), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("mode", "name"), [("L", "a.png"), ("P", "a.png"), ("RGBA", "a.png"), ("LA", "a.png"), ("CMYK", "a.tif")]
)
def test_colour_modes(mode, name):
    Image.new("RGB", (8, 8), (102, 102, 102)).convert(mode).save(name)
    assert_close(photo.read(Path(name)).linear, torch.full((3, 8, 8), 0.1329), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(name, orientation):
    image, exif = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8)), Image.Exif()
    exif[274] = orientation
    image.save(name, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(Path(name).read_bytes()))))
    assert_close(photo.read(Path(name)).linear, rgb.from_srgb(rgb.from_array(expected)))


def test_an_icc_profile_sets_primaries_and_curve():
    adobe = imagecodecs.cms_profile(
        "rgb", primaries=[0.64, 0.33, 1, 0.21, 0.71, 1, 0.15, 0.06, 1], whitepoint=[0.3127, 0.329, 1], gamma=2.2
    )
    Image.new("RGB", (8, 8), (0, 128, 0)).save("a.png", icc_profile=adobe)
    expected = torch.tensor([-0.3984, 1, -0.0429]) * (128 / 255) ** 2.2
    assert_close(photo.read(Path("a.png")).plain()[:, 0, 0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(failure, monkeypatch):
    EXR.write_bytes(b"earlier")
    monkeypatch.setattr("os.fsync", Mock(side_effect=failure))
    with pytest.raises(type(failure)):
        hdr_io.write(EXR, torch.ones(3, 4, 4))
    assert [(p.name, p.read_bytes()) for p in Path().iterdir()] == [("a.exr", b"earlier")]


def test_a_pngs_own_curve_is_honoured_or_refused():
    def save(kind, content):
        chunks = PngImagePlugin.PngInfo()
        chunks.add(kind, content)
        Image.new("L", (4, 4), 128).save("a.png", pnginfo=chunks)
        return Path("a.png")

    assert_close(photo.read(save(b"gAMA", struct.pack(">I", 100000))).linear, torch.full((3, 4, 4), 128 / 255))
    with pytest.raises(ValueError, match="already HDR"):
        photo.read(save(b"cICP", bytes([9, 16, 0, 1])))
