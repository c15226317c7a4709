"""XMP is metadata as a packet of XML. Each property has a prefixed name, and holds one text or a list of them."""

import re
from collections.abc import Collection, Mapping, Sequence
from xml.etree import ElementTree
from xml.sax.saxutils import escape, quoteattr

NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "aux": "http://ns.adobe.com/exif/1.0/aux/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "hdrgm": "http://ns.adobe.com/hdr-gain-map/1.0/",
    "Container": "http://ns.google.com/photos/1.0/container/",
    "Item": "http://ns.google.com/photos/1.0/container/item/",
}
LISTS = {
    "dc:creator": "Seq",  # ordered
    **dict.fromkeys(("dc:subject", "lr:hierarchicalSubject"), "Bag"),  # unordered
    **dict.fromkeys(("dc:title", "dc:description", "dc:rights"), "Alt"),  # one for each language, the default first
}


def read(data: bytes, names: Collection[str]) -> dict[str, list[str]]:
    """These properties, from the packets in any bytes. Only the RDF element is parsed, so no entity can be defined."""
    found: dict[str, list[str]] = {}
    for piece in data.split(b"</rdf:RDF>")[:-1]:
        try:
            root = ElementTree.fromstring(piece[piece.rfind(b"<rdf:RDF") :] + b"</rdf:RDF>")
        except ElementTree.ParseError:
            continue
        for description in root:
            for name in names:
                prefix, _, local = name.partition(":")
                tag = f"{{{NAMESPACES[prefix]}}}{local}"
                element = description.find(tag)
                texts = [description.get(tag, "")] if element is None else element.itertext()
                if values := [text.strip() for text in texts if text.strip()]:
                    found.setdefault(name, values)
    return found


def packet(properties: Mapping[str, Sequence[str]], elements: str = "") -> bytes:
    """`elements` is further XML, for a property that is more than text."""
    attributes = ""
    for name, values in properties.items():
        kind = LISTS.get(name, "Seq" if name.startswith("hdrgm") and len(values) > 1 else None)
        if kind is None:
            attributes += f" {name}={quoteattr(values[0])}"
            continue
        items = "".join(f"<rdf:li>{escape(value)}</rdf:li>" for value in values)
        if kind == "Alt":
            items = f'<rdf:li xml:lang="x-default">{escape(values[0])}</rdf:li>'
        elements += f"<{name}><rdf:{kind}>{items}</rdf:{kind}></{name}>"
    used = [prefix for prefix in NAMESPACES if prefix != "rdf" and f"{prefix}:" in attributes + elements]
    declared = "".join(f' xmlns:{prefix}="{NAMESPACES[prefix]}"' for prefix in used)
    text = (
        '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}">'
        f'<rdf:Description rdf:about=""{declared}{attributes}>{elements}</rdf:Description></rdf:RDF></x:xmpmeta>'
        '<?xpacket end="w"?>'
    )
    return re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "", text).encode()  # XML forbids these characters
