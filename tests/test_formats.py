"""EXR and Radiance files."""

import struct
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import OpenEXR
import pytest
import torch
from PIL import Image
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


@pytest.mark.parametrize("name", ["a.exr", "a.hdr"])
@pytest.mark.parametrize("kept", [0.02, 0.6])
def test_a_cut_off_file_is_refused(name, kept):
    hdr_io.write(Path(name), torch.rand(3, 64, 64))
    Path(name).write_bytes(Path(name).read_bytes()[: int(kept * Path(name).stat().st_size)])
    with pytest.raises(ValueError):
        hdr_io.read(Path(name))


def test_an_oversized_header_is_refused_before_its_pixels():
    Path("a.hdr").write_bytes(b"#?RADIANCE\n\n-Y 90000 +X 90000\n")
    window = struct.pack("<4i", 0, 0, 5, 3)
    EXR.write_bytes(save_exr({"Y": RAMP}).read_bytes().replace(window, struct.pack("<4i", 0, 0, 99_999_999, 3)))
    Image.new("1", (20000, 20000)).save("a.png")
    for read, name in ((hdr_io.read, "a.hdr"), (hdr_io.read, "a.exr"), (photo.read, "a.png")):
        with pytest.raises(ValueError, match="250 megapixels"):
            read(Path(name))


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(failure, monkeypatch):
    EXR.write_bytes(b"earlier")
    monkeypatch.setattr("os.fsync", Mock(side_effect=failure))
    with pytest.raises(type(failure)):
        hdr_io.write(EXR, torch.ones(3, 4, 4))
    assert [(p.name, p.read_bytes()) for p in Path().iterdir()] == [("a.exr", b"earlier")]


@pytest.mark.parametrize("name", ["a.exr", "a.hdr"])
def test_a_damaged_file_reads_or_is_a_value_error(name):
    hdr_io.write(Path(name), torch.rand(3, 8, 12))
    sound, rng, refused = Path(name).read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        data = bytearray(sound)
        data[rng.integers(min(400, len(data)))] = rng.integers(256)
        Path(name).write_bytes(data)
        try:
            assert hdr_io.read(Path(name)).isfinite().all()
        except ValueError:
            refused += 1
    assert refused > 5


def test_an_exr_with_an_unknown_window_type_is_refused(data):
    with pytest.raises(ValueError, match="damaged"):
        hdr_io.read(data / "real/faults/damaged.exr")


def test_writing_leaves_openexrs_threads_alone():
    before = OpenEXR.global_thread_count()
    OpenEXR.set_global_thread_count(7)
    hdr_io.write(EXR, torch.ones(3, 4, 4))
    after = OpenEXR.global_thread_count()
    OpenEXR.set_global_thread_count(before)
    assert after == 7
