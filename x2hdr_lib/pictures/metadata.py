"""Which of an input's metadata goes into a result, and under what names each format holds it."""

import re
from typing import Any

from tifffile import TIFF

from x2hdr_lib.pictures import exif, jpeg, mark, xmp
from x2hdr_lib.pictures.dng_writer import BYTE

PRIVATE_PROPERTIES = [
    *("photoshop:City", "photoshop:State", "photoshop:Country", "Iptc4xmpCore:Location", "Iptc4xmpCore:CountryCode"),
    *("aux:SerialNumber", "aux:LensSerialNumber"),
]
PROPERTIES = [*xmp.LISTS, "xmp:Rating", "xmp:Label", "xmp:CreateDate", "aux:Lens", *PRIVATE_PROPERTIES]
# True only while the input's own pixels are kept
OF_THE_PIXELS = ["Orientation", "ColorSpace", "InteropIndex", "XResolution", "YResolution", "ResolutionUnit"]
SHARED = {"Artist": "dc:creator", "Copyright": "dc:rights", "LensModel": "aux:Lens"}  # what both EXIF and XMP can hold
EXR_NAMES = {
    "Copyright": "owner",
    "ImageDescription": "comments",
    "DateTimeOriginal": "capDate",
    "Make": "cameraMake",
    "Model": "cameraModel",
    "BodySerialNumber": "cameraSerialNumber",
    "LensMake": "lensMake",
    "LensModel": "lensModel",
    "LensSerialNumber": "lensSerialNumber",
    "FocalLength": "nominalFocalLength",
    "ExposureTime": "expTime",
    "FNumber": "aperture",
    "ISOSpeedRatings": "isoSpeed",
    "Artist": "artist",  # OpenEXR has no standard name for this, the rating or the keywords
}
XMP_BYTES = 60_000  # leaves room in a JPEG's segment for the gain map's entry


class Metadata:
    def __init__(self, tags: exif.Tags, properties: dict[str, list[str]], keep_location: bool) -> None:
        def travels(name: str) -> bool:
            private = name.startswith("GPS") or name.endswith("SerialNumber") or name in PRIVATE_PROPERTIES
            return name not in [*OF_THE_PIXELS, "BaselineExposure", "ExifImageWidth", "ExifImageHeight"] and (
                keep_location or not private
            )

        self.tags = {name: value for name, value in tags.items() if travels(name)} | {"Software": "X2HDR"}
        self.properties = {name: values for name, values in properties.items() if travels(name)}
        if self.tags.get("ImageDescription", "").startswith(mark.PREFIX):  # the input was itself a result
            del self.tags["ImageDescription"]
        for tag, name in SHARED.items():  # editors change only the XMP, so it is the newer
            if name in self.properties:
                self.tags[tag] = "; ".join(self.properties[name][: 1 if name == "dc:rights" else None])
        if "Rating" in self.tags:
            self.properties.setdefault("xmp:Rating", [str(int(self.tags.pop("Rating")[0]))])
        while len(xmp.packet(self.properties)) > XMP_BYTES:
            del self.properties[max(self.properties, key=lambda name: len(str(self.properties[name])))]

    def for_jpeg(self, size: tuple[int, int], is_srgb: bool, kept: exif.Tags) -> bytes:
        """The EXIF segment. `kept` is the tags of a JPEG whose picture is kept."""
        tags: exif.Tags = {"ColorSpace": (1 if is_srgb else 0xFFFF,), **self.tags}
        tags |= {name: kept[name] for name in OF_THE_PIXELS if name in kept}
        height, width = size[::-1] if tags.get("Orientation", [1])[0] > 4 else size
        tags |= {"ExifImageHeight": (height,), "ExifImageWidth": (width,)}
        return jpeg.segment(jpeg.APP1, b"Exif\0\0" + exif.write(tags))

    def for_exr(self) -> dict[str, Any]:
        """OpenEXR's standard attributes."""
        tags = self.tags
        named = {EXR_NAMES[name]: value for name, value in tags.items() if name in EXR_NAMES}
        attributes: dict[str, Any] = {name: v if isinstance(v, str) else float(v[0]) for name, v in named.items()}
        if zone := re.fullmatch(r"([+-])(\d\d):(\d\d)", tags.get("OffsetTimeOriginal", "")):
            attributes["utcOffset"] = -float(f"{zone[1]}{3600 * int(zone[2]) + 60 * int(zone[3])}")  # local time to UTC
        for name in ("Latitude", "Longitude", "Altitude"):
            if parts := tags.get(f"GPS{name}"):  # degrees, minutes and seconds, or metres
                sign = -1 if tags.get(f"GPS{name}Ref") in ("S", "W", (1,)) else 1
                attributes[name.lower()] = sign * sum(part / 60**i for i, part in enumerate(parts))
        if "xmp:Rating" in self.properties:
            attributes["rating"] = self.properties["xmp:Rating"][0]
        if "dc:subject" in self.properties:
            attributes["keywords"] = self.properties["dc:subject"]
        return attributes

    def for_tiff(self) -> dict[str, tuple[int, Any]]:
        """Tags by tifffile's names. It writes one directory, which has no place for a location."""
        kept = {name: exif.TAGS[name] for name in self.tags.keys() - {"Software", "ImageDescription"}}
        tags = {
            TIFF.TAGS[number]: (kind, self.tags[name])
            for name, (_, number, kind) in kept.items()
            if not name.startswith("GPS")
        }
        return tags | {"XMP": (BYTE, xmp.packet(self.properties))}
