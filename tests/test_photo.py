"""Photo files: their depth, colour space, alpha and orientation, and the HDR that some of them hold."""

import contextlib
import io
import struct
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from test_dng import mutated
from torch.testing import assert_close

import pu21
from x2hdr_lib.pictures import photo, rgb

GREEN = (0, 128, 0)
ADOBE_GREEN = torch.tensor([-0.3984, 1, -0.0429]) * (128 / 255) ** 2.2
P3_GREEN = torch.tensor([-0.2249, 1.0421, -0.0786])
RAMP = np.tile(np.linspace(0, 1, 256)[None, :, None], (16, 1, 3))


def read(data, **options):
    Path("photo").write_bytes(data)
    return photo.read(Path("photo"), **options)


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def png(colour, **chunks):
    info = PngImagePlugin.PngInfo()
    for name, content in chunks.items():
        info.add(name.encode(), content)
    return saved(Image.new("RGB", (4, 4), colour), "PNG", pnginfo=info)


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_are_all_kept(encode, channels):
    levels = np.random.default_rng(0).integers(0, 60000, (8, 9, channels), np.uint16)
    expected = rgb.from_srgb(rgb.from_array(levels)).expand(3, 8, 9)
    assert_close(read(encode(levels.squeeze())).linear, expected, rtol=2e-6, atol=0)


def test_tables_give_what_the_formulas_give():
    codes = np.random.default_rng(0).integers(0, 256, (600, 500, 3), np.uint8)
    capture, expected = read(saved(Image.fromarray(codes), "BMP")), photo.from_srgb(rgb.from_array(codes))
    assert_close(capture.linear, expected.linear)
    assert_close(capture.clipped, expected.clipped, atol=0.005, rtol=0)
    assert not capture.is_hdr


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("LA", "PNG"), ("CMYK", "TIFF")]
)
def test_colour_modes(mode, kind):
    capture = read(saved(Image.new("RGB", (8, 8), (102, 102, 102)).convert(mode), kind))
    assert_close(capture.linear, torch.full((3, 8, 8), 0.1329), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(kind, orientation):
    image, exif = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8)), Image.Exif()
    exif[274] = orientation
    data = saved(image, kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert_close(read(data).linear, rgb.from_srgb(rgb.from_array(expected)))


def test_damaged_exif_does_not_cost_the_picture():
    assert read(saved(Image.new("RGB", (8, 4)), "PNG", exif=b"Exif\0\0not a TIFF")).size == (4, 8)


def test_an_icc_profile_sets_primaries_and_curve():
    primaries = [0.64, 0.33, 1, 0.21, 0.71, 1, 0.15, 0.06, 1]
    adobe = imagecodecs.cms_profile("rgb", primaries=primaries, whitepoint=[0.3127, 0.329, 1], gamma=2.2)
    capture = read(saved(Image.new("RGB", (8, 8), GREEN), "PNG", icc_profile=adobe))
    assert_close(capture.plain()[:, 0, 0], ADOBE_GREEN, atol=1e-3, rtol=0)


@pytest.mark.parametrize("index", ["R03", "R98"])
def test_a_camera_marks_adobe_rgb_in_its_exif(index):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 65535, ExifTags.IFD.Interop: {1: index}}
    capture = read(saved(Image.new("RGB", (8, 8), GREEN), "JPEG", exif=exif, quality=100))
    expected = ADOBE_GREEN if index == "R03" else torch.tensor([0, 0.2159, 0])
    assert_close(capture.plain()[:, 0, 0], expected, atol=2e-3, rtol=0)


ADOBE_CHRM = struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ({"gAMA": (100000).to_bytes(4)}, [0, 128 / 255, 0]),
        ({"gAMA": (45455).to_bytes(4)}, [0, 0.2159, 0]),
        ({"gAMA": (45455).to_bytes(4), "cHRM": ADOBE_CHRM}, ADOBE_GREEN),
        ({"sRGB": b"\0", "cHRM": ADOBE_CHRM}, [0, 0.2159, 0]),
        ({"cICP": bytes([1, 8, 0, 1])}, [0, 128 / 255, 0]),
        ({"cICP": bytes([1, 8, 0, 0])}, [0, 112 / 219, 0]),
        ({"cICP": bytes([12, 13, 0, 1]), "cHRM": ADOBE_CHRM}, 0.2159 * P3_GREEN),
    ],
)
def test_a_pngs_colour_chunks(chunks, expected):
    assert_close(read(png(GREEN, **chunks)).plain()[:, 0, 0], torch.as_tensor(expected), atol=1e-3, rtol=0)


def test_an_unknown_or_impossible_colour_space_is_refused_by_name():
    with pytest.raises(ValueError, match="colour space is impossible"):
        read(png(GREEN, cHRM=ADOBE_CHRM[:16] + struct.pack(">4I", 64000, 33001, 15000, 6000)))
    with pytest.raises(ValueError, match="curve 9"):
        read(png(GREEN, cICP=bytes([1, 9, 0, 1])))


@pytest.mark.parametrize(("curve", "code", "nits"), [(16, 148, 203), (16, 255, 10000), (18, 191, 203), (18, 255, 1000)])
def test_pq_and_hlg_have_white_at_203_nits(curve, code, nits):
    capture = read(png((code,) * 3, cICP=bytes([9, curve, 0, 1])))
    assert_close(capture.plain(), torch.full((3, 4, 4), nits / 203), rtol=0.01, atol=0)
    assert capture.is_hdr and not capture.clipped.any()


def test_a_profile_can_say_pq():
    profile = imagecodecs.cms_profile("srgb") + b"cicp\0\0\0\0" + bytes([12, 16, 0, 1])
    capture = read(saved(Image.new("RGB", (8, 8), (0, 148, 0)), "PNG", icc_profile=profile))
    assert_close(capture.rec709()[:, 0, 0], P3_GREEN, rtol=0.01, atol=0)
    assert capture.is_hdr


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("meaning", "alpha"), [("unspecified", 0), ("unassalpha", 0.6), ("assocalpha", 0.6)])
def test_a_tiffs_fourth_channel(dtype, meaning, alpha):
    colour = np.array([0.8, 0.4, 0.2])
    stored = [*(colour * alpha if meaning == "assocalpha" else colour), alpha] * np.ones((8, 8, 1))
    tifffile.imwrite(
        "a.tif", (stored * np.iinfo(dtype).max).round().astype(dtype), photometric="rgb", extrasamples=[meaning]
    )
    expected = rgb.from_srgb(torch.tensor(colour).float()) * (alpha or 1)
    assert_close(photo.read(Path("a.tif")).linear[:, 0, 0], expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize(("kind", "bits"), [("AVIF", 10), ("AVIF", 12), ("HEIC", 10)])
@pytest.mark.parametrize("is_pq", [False, True])
def test_heic_and_avif_keep_their_depth_and_curve(kind, bits, is_pq):
    codes = (300 + 255 * RAMP).round().astype(np.uint16)  # steps too fine for 8 bits
    primaries, curve = (9, 16) if is_pq else (1, 13)
    if kind == "AVIF":
        data = imagecodecs.avif_encode(codes, 100, bitspersample=bits, primaries=primaries, transfer=curve)
    else:
        buffer = io.BytesIO()
        colour = {"color_primaries": primaries, "transfer_characteristics": curve, "matrix_coefficients": 0}
        heif = pytest.importorskip("pillow_heif").from_bytes("RGB;16", (256, 16), (codes << 6).tobytes())
        heif.save(buffer, quality=-1, chroma=444, **colour)
        data = buffer.getvalue()
    encoded = torch.from_numpy(codes.transpose(2, 0, 1) / (2**bits - 1)).float()
    capture = read(data)
    assert_close(capture.linear, pu21.pq_decode(encoded) / 203 if is_pq else rgb.from_srgb(encoded), rtol=1e-3, atol=0)
    assert capture.is_hdr == is_pq and (capture.matrix[0, 0] > 1.6) == is_pq


def test_without_pillow_heif_one_line_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match="pip install pillow-heif"):
        read(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


def xmp(prefix, address, attributes):
    rdf = 'xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"'
    return f'<rdf:RDF {rdf}><rdf:Description xmlns:{prefix}="{address}" {attributes}/></rdf:RDF>'.encode()


def with_segment(data, kind, content):
    return data[:2] + bytes([255, kind]) + (len(content) + 2).to_bytes(2) + content + data[2:]


def gain_map_jpeg(form, orientation=1):
    """A grey of 0.2159 whose map is 0 on the left and 128 on the right, and the light that it gives on the right."""
    codes, exif = np.zeros((16, 32), np.uint8), Image.Exif()
    codes[:, 16:], exif[274] = 128, orientation
    second, mark, share = saved(Image.fromarray(codes), "JPEG", quality=100), None, 128 / 255
    xmp_name, iso_name = b"http://ns.adobe.com/xap/1.0/\0", b"urn:iso:std:iso:ts:21496:-1\0"
    light = (0.2159 + 1 / 64) * 2 ** (3 * share**0.5) - 1 / 64
    if form == "adobe":
        hdrgm = "hdrgm", "http://ns.adobe.com/hdr-gain-map/1.0/"
        mark = 0xE1, xmp_name + xmp(*hdrgm, 'hdrgm:Version="1.0"')
        numbers = 'hdrgm:GainMapMax="3" hdrgm:Gamma="2" hdrgm:HDRCapacityMax="3"'
        second = with_segment(second, 0xE1, xmp_name + xmp(*hdrgm, numbers))
    elif form == "iso":
        mark = 0xE2, iso_name + bytes(4)
        second = with_segment(
            second, 0xE2, mark[1] + struct.pack(">B14I", 64, 0, 1, 3, 1, 0, 1, 3, 1, 2, 1, 1, 64, 1, 64)
        )
    else:
        headroom = 5 if form == "new apple" else 2 ** (2.303 - 0.303 * 0.5)
        light = 0.2159 * (1 + (headroom - 1) * ((share + 0.099) / 1.099) ** (1 / 0.45))
        notes = struct.pack(">H" + "HHII" * 2 + "5I", 2, 33, 10, 1, 44, 48, 10, 1, 52, 0, 3, 2, 1, 2)
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.MakerNote: b"Apple iOS\0\0\1MM" + notes}
        written = b"<HDRGainMap:HDRGainMapHeadroom>5.0<" if form == "new apple" else b""
        second = with_segment(second, 0xE1, xmp_name + b"urn:com:apple:photo:2020:aux:hdrgainmap" + written)
    grey = Image.new("RGB", (64, 32), (128, 128, 128))
    both = saved(grey, "MPO", exif=exif, save_all=True, append_images=[grey])  # for its list of two pictures
    first = both[: both.index(b"\xff\xd9") + 2]
    return with_segment(first, *mark) if mark else first, second, light


FORMS = ["adobe", "iso", "old apple", "new apple"]


@pytest.mark.parametrize("form", FORMS)
def test_a_gain_map_is_applied_and_turns_with_its_photo(form):
    first, second, light = gain_map_jpeg(form, orientation=6)
    capture = read(first + second)
    assert capture.is_hdr and not capture.clipped.any()
    assert_close(capture.plain()[:, :24], torch.full((3, 24, 32), 0.2159), rtol=0.005, atol=0)
    assert_close(capture.plain()[:, 40:], torch.full((3, 24, 32), light), rtol=0.005, atol=0)
    base = read(first + second, gain_map=False)
    assert not base.is_hdr and float(base.linear.max()) == pytest.approx(0.2159, rel=0.005)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kept", [0, 0.1, 0.99])
def test_a_gain_map_that_is_cut_off_is_an_error(form, kept):
    first, second, _ = gain_map_jpeg(form)
    with pytest.raises(ValueError, match="gain map is damaged or cut off"):
        read(first + second[: int(kept * len(second))])


def test_a_photo_whose_editor_dropped_the_map_and_kept_its_mark_is_ordinary():
    image = Image.open(io.BytesIO(gain_map_jpeg("adobe")[0]))
    assert not read(saved(image, "JPEG", xmp=image.info["xmp"])).is_hdr


def test_libultrahdrs_own_files_read_as_it_reads_them():
    light = np.dstack([RAMP * (4, 2, 1) + 0.05, np.ones((16, 256))]).astype(np.float16)
    data = imagecodecs.ultrahdr_encode(light, level=100, gamut=0)
    assert_close(read(data).plain(), rgb.from_array(light[..., :3]), rtol=0.06, atol=0.02)


@pytest.mark.parametrize(
    ("name", "size", "peak"),
    [
        ("real/files/apple_gainmap_old.jpg", (512, 384), 4.40),
        ("formats/ldr/apple_gainmap_new.jpg", (512, 384), 2.72),
        ("real/files/iphone_gainmap.heic", (3024, 4032), 1.35),
        ("real/files/iphone_plain.heic", (4032, 3024), 0.55),
        ("real/files/pq.avif", (300, 400), 3.53),
        ("real/files/ten_bit.avif", (800, 1204), 1.0),
    ],
)
def test_real_files(data, name, size, peak):
    if name.endswith("heic"):
        pytest.importorskip("pillow_heif")
    capture = photo.read(data / name)
    assert (capture.size, capture.is_hdr) == (size, peak > 1)
    assert float(capture.linear.max()) == pytest.approx(peak, abs=0.01)


def test_a_tiff_whose_decoder_raises_an_index_error(data):
    with pytest.raises(ValueError, match="damaged"):
        photo.read(data / "real/faults/damaged.tiff")


def test_reading_changes_nothing_in_pillow():
    Path("a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    program = """
import contextlib, pathlib
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
from x2hdr_lib.pictures import photo
with contextlib.suppress(ValueError):
    photo.read(pathlib.Path(input()))
assert Image.MAX_IMAGE_PIXELS == limit and "HEIF" not in Image.OPEN
"""
    path = str(Path("a.heic").resolve())
    subprocess.run([sys.executable, "-c", program], input=path, text=True, cwd=Path(pu21.__file__).parent, check=True)


def damaged_files(rng):
    for form in FORMS:
        first, second, _ = gain_map_jpeg(form)
        for _ in range(50):
            yield first + mutated(second, rng, second.index(b"JFIF"))
            yield mutated(first, rng, first.index(b"\xff\xdb")) + second
    for name, content in {"cICP": bytes([9, 16, 0, 1]), "gAMA": (45455).to_bytes(4), "cHRM": ADOBE_CHRM}.items():
        for _ in range(60):
            yield png(GREEN, **{name: mutated(content, rng)[: rng.choice([3, 32, 32])]})
    avif = imagecodecs.avif_encode(np.zeros((8, 8, 3), np.uint16), bitspersample=10, primaries=9, transfer=16)
    for data in (avif, imagecodecs.tiff_encode(np.zeros((4, 4, 3), np.uint16))):
        for _ in range(100):
            yield mutated(data, rng)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_a_picture_or_a_value_error():
    for data in damaged_files(np.random.default_rng(0)):
        with contextlib.suppress(ValueError):
            assert read(data).plain().isfinite().all()
