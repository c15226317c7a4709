"""What travels from an input to its result, and the parsers of EXIF, XMP and JPEG segments."""

import io
import struct
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import OpenEXR
import pytest
import tifffile
import torch
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational
from test_outputs import base, patches, plain, save_photo, save_raw, unchanged

from x2hdr_lib.pictures import camera, exif, jpeg, photo, source, ultra_hdr, xmp
from x2hdr_lib.pictures.dng_writer import TEXT
from x2hdr_lib.pictures.export import Export
from x2hdr_lib.pictures.metadata import PROPERTIES, Metadata
from x2hdr_lib.pictures.result import Result

DATE, COPYRIGHT = "2021:03:04 05:06:07", "© Zoë"
PACKET = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:xap="http://ns.adobe.com/xap/1.0/" xap:Rating="4" xmlns:dc="http://purl.org/dc/elements/1.1/"
 xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/" photoshop:City="SECRET city">
<dc:subject><rdf:Bag><rdf:li>sea</rdf:li><rdf:li>&lt;b&gt; &amp; sky</rdf:li></rdf:Bag></dc:subject>
</rdf:Description></rdf:RDF></x:xmpmeta>"""


def camera_exif():
    tags = Image.Exif()
    tags.update({Base.Make: "Acme", Base.Model: "One", Base.Artist: "Ann", Base.Copyright: COPYRIGHT.encode()})
    tags[IFD.Exif] = {
        Base.DateTimeOriginal: DATE,
        Base.OffsetTimeOriginal: "+02:00",
        Base.ExposureTime: IFDRational(1, 250),
        Base.ExposureBiasValue: IFDRational(-2, 3),
        Base.FNumber: IFDRational(28, 10),
        Base.ISOSpeedRatings: 400,
        Base.LensModel: "50 mm",
        Base.BodySerialNumber: "SECRET serial",
        Base.MakerNote: b"SECRET note",
    }
    tags[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "S", GPS.GPSLatitude: (33.0, 30.0, 0.0)}
    return tags.tobytes()


def exr_header(export):
    return OpenEXR.File(io.BytesIO(export.encode(".exr"))).header()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_a_photos_metadata_travels_without_its_location(name):
    export = unchanged(save_photo(name, exif=camera_exif()))
    tags = Image.open(io.BytesIO(export.encode(".jpg"))).getexif()
    shot = tags.get_ifd(IFD.Exif)
    assert [tags[Base.Make], tags[Base.Model], tags[Base.Artist]] == ["Acme", "One", "Ann"]
    assert [shot[Base.DateTimeOriginal], shot[Base.LensModel], shot[Base.ISOSpeedRatings]] == [DATE, "50 mm", 400]
    assert [float(shot[tag]) for tag in (Base.ExposureTime, Base.ExposureBiasValue)] == [1 / 250, -2 / 3]
    assert IFD.GPSInfo not in tags
    header = exr_header(export)
    expected = {"capDate": DATE, "utcOffset": -7200, "cameraModel": "One", "lensModel": "50 mm", "isoSpeed": 400}
    assert expected.items() <= header.items() and "latitude" not in header
    assert not any(b"SECRET" in export.encode(suffix) for suffix in (".jpg", ".exr", ".tif", ".dng"))


def test_copyright_rating_and_keywords_stay_text():
    export = unchanged(save_photo("a.jpg", exif=camera_exif(), xmp=PACKET))
    data = export.encode(".jpg")
    root = ElementTree.fromstring(Image.open(io.BytesIO(data)).info["xmp"])
    assert [item.text for item in root.find(".//{*}subject/{*}Bag")] == ["sea", "<b> & sky"]
    assert b'xmp:Rating="4"' in data and COPYRIGHT.encode() in data and b"SECRET" not in data
    assert {"owner": COPYRIGHT, "rating": "4", "keywords": ["sea", "<b> & sky"]}.items() <= exr_header(export).items()
    assert tifffile.TiffFile(io.BytesIO(export.encode(".tif"))).pages[0].tags["Copyright"].value == COPYRIGHT


def test_location_and_serial_numbers_go_when_asked():
    export = unchanged(save_photo("a.jpg", exif=camera_exif(), xmp=PACKET), keep_location=True)
    data = export.encode(".jpg")
    assert Image.open(io.BytesIO(data)).getexif().get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (33, 30, 0)
    assert b"SECRET city" in data and b"SECRET serial" in data
    assert {"latitude": -33.5, "cameraSerialNumber": "SECRET serial"}.items() <= exr_header(export).items()


def test_old_segments_and_trailers_are_dropped_but_iptc_keywords_travel():
    iptc = b"\x1c\x02\x19\0\x03sea\x1c\x02\x5a\0\x06SECRET"  # a keyword and a city
    photoshop = b"Photoshop 3.0\0" + b"8BIM\x04\x04\0\0" + len(iptc).to_bytes(4) + iptc + b"\0"
    second = Image.new("RGB", (8, 8))
    original = save_photo("a.jpg", format="MPO", save_all=True, append_images=[second], comment="SECRET").read_bytes()
    Path("a.jpg").write_bytes(original[:2] + jpeg.segment(0xED, photoshop) + original[2:] + b"SECRET video")
    data = unchanged("a.jpg").encode(".jpg")
    assert b"SECRET" not in data and data.count(b"MPF\0") == 1 and b"<rdf:li>sea<" in data
    assert [base(picture).shape for picture in jpeg.pictures(data)] == [(48, 64, 3)] * 2


def test_a_jpeg_that_is_adobe_rgb_by_its_exif_stays_so():
    tags = exif.write({"ColorSpace": (0xFFFF,), "InteropIndex": "R03"})
    data = unchanged(save_photo("a.jpg", exif=b"Exif\0\0" + tags)).encode(".jpg")
    found = Image.open(io.BytesIO(data)).getexif()
    assert found.get_ifd(IFD.Exif)[Base.ColorSpace] == 0xFFFF and found.get_ifd(IFD.Interop)[1] == "R03"


@pytest.mark.parametrize("sidecar", ["a.xmp", "a.dng.xmp"])
def test_a_raws_tags_and_its_sidecar_travel(sidecar):
    Path(sidecar).write_bytes(PACKET)
    path = save_raw(torch.full((3, 32, 32), 0.2), Copyright=(TEXT, COPYRIGHT), DateTimeOriginal=(TEXT, DATE))
    header = exr_header(unchanged(path, camera.develop))
    assert {"owner": COPYRIGHT, "capDate": DATE, "rating": "4"}.items() <= header.items()


def test_a_cr3s_boxes_are_read():
    boxes = b"\0\0\0\x18ftypcrx " + bytes(16) + b"CMT1" + camera_exif()[6:]
    boxes += b"CMT2II*\0" + struct.pack("<IHHHII", 8, 1, Base.FocalLengthIn35mmFilm, 3, 1, 85) + bytes(4)
    Path("a.cr3").write_bytes(boxes)
    tags = source.from_raw(Path("a.cr3"), boxes).tags
    assert tags["Artist"] == "Ann" and tags["FocalLengthIn35mmFilm"] == (85,)


@pytest.mark.parametrize(
    ("name", "model", "date"),
    [
        ("raw/canon_eos_6d_linear.dng", "Canon EOS 6D", "2019:06:06 07:29:51"),
        ("raw/canon_powershot_g1.crw", "PowerShot G1", "2007:11:25"),
        ("real/files/iphone_plain.heic", "iPhone 8 Plus", "2018:07:31 14:52:07"),
    ],
)
def test_real_files_keep_camera_and_date(data, name, model, date):
    if name.endswith("heic"):
        pytest.importorskip("pillow_heif")
    tiny = photo.from_srgb(torch.ones(3, 8, 8))
    tiny.path = data / name
    header = exr_header(Export(Result(tiny.linear, {}, tiny)))
    assert header["cameraModel"] == model and header["capDate"].startswith(date) and header["expTime"] > 0


def test_oversized_metadata_is_left_out():
    properties = {"dc:subject": ["keyword"] * 9000, "dc:creator": ["é" * 20000], "xmp:Rating": ["3"]}
    metadata = Metadata({}, properties, keep_location=False)
    assert metadata.properties.keys() == {"dc:creator", "xmp:Rating"}
    assert len(metadata.for_jpeg((8, 8), True, {})) < 3000


def damaged(data, count, reach=None):
    rng = np.random.default_rng(0)
    for _ in range(count):
        copy = bytearray(data)
        for position in rng.integers(min(reach or len(data), len(data)), size=rng.integers(1, 6)):
            copy[position] = rng.choice([0, 1, 2, 5, 10, 255, rng.integers(256)])
        yield bytes(copy[: rng.integers(len(copy))] if rng.random() < 0.1 else copy)


def test_damaged_exif_and_xmp_give_metadata_that_can_be_written():
    for tags, packet in zip(damaged(camera_exif()[6:], 1500), damaged(PACKET, 1500), strict=True):
        metadata = Metadata(exif.read(tags), xmp.read(packet, PROPERTIES), keep_location=True)
        assert exif.read(metadata.for_jpeg((8, 8), True, {})[10:]).keys() >= metadata.tags.keys()
        assert ElementTree.fromstring(metadata.for_tiff()["XMP"][1]) is not None
        assert all(isinstance(value, str | float | list) for value in metadata.for_exr().values())


def test_a_damaged_gain_map_is_sound_or_absent():
    first, second = jpeg.pictures(plain(patches(0.2, 4)).encode(".jpg"))
    for form in (second, second.replace(ultra_hdr.ISO, b"x" * len(ultra_hdr.ISO))):
        found = [ultra_hdr.read(first + data) for data in damaged(form, 500, reach=800)]
        assert 5 < found.count(None) < 495
        assert all(ultra_hdr.read(ultra_hdr.write(first, gain_map, b"", {})) for gain_map in found if gain_map)


@pytest.mark.filterwarnings("ignore")
def test_a_jpeg_that_can_be_read_can_be_written():
    written = 0
    sound = save_photo("a.jpg", exif=camera_exif(), xmp=PACKET).read_bytes()
    for data in damaged(sound, 60, reach=sound.index(b"\xff\xdb")):
        Path("a.jpg").write_bytes(data)
        capture = None
        with suppress(ValueError, OSError):
            capture = photo.read(Path("a.jpg"))
        if capture:
            export = Export(Result(capture.linear, {}, capture, fused=True), keep_location=True)
            assert base(export.encode(".jpg")).shape[:2] == capture.size
            assert export.encode(".exr") and export.encode(".tif")
            written += 1
    assert written > 30
