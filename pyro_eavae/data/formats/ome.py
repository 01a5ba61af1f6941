"""The XML that describes an OME-TIFF file (the OME data model, 2016-06)."""

import re
import uuid
from typing import Any
from xml.dom.minidom import parseString

from pyro_eavae.data.formats.metadata import is_plain


def pixel_attributes(xml: str, image: int) -> dict[str, str]:
    return dict(_every("Pixels", parseString(xml))[image].attributes.items())


def renewed_uuid(old: str, recipe: str) -> str:
    """The files of a set name each other by UUID, so a new one follows from the old."""
    return uuid.uuid5(uuid.NAMESPACE_URL, old + recipe).urn


def revised(xml: str, pages: list[int], float_type: str | None, recipe: str) -> bytes:
    """For a file that has only these of the old `pages`, no binary data in its XML, and perhaps floats for pixels."""
    root: Any = parseString(xml).documentElement
    notes = _every("ROI", root) + [note for each in _every("StructuredAnnotations", root) for note in each.childNodes]
    dropped = [note for note in notes if "BinData" in note.toxml() or not is_plain(note.toxml())]
    for data in _every("TiffData", root):
        if all(name.firstChild.data == root.getAttribute("UUID") for name in _every("UUID", data)):  # in this file
            if (page := int(data.getAttribute("IFD") or 0)) in pages:
                data.setAttribute("IFD", str(pages.index(page)))
            else:
                dropped.append(data.parentNode.parentNode)
    names = {node.getAttribute("ID") for node in dropped} - {""}
    for node in _every("*", root):
        if node.getAttribute("ID") in names or (node.localName in ("BinData", "Thumbnail") and node.firstChild):
            node.parentNode.removeChild(node)  # a reference has its target's ID, and goes too
    text = re.sub(r"urn:uuid:[\w-]+", lambda old: renewed_uuid(old[0], recipe), root.toxml())
    text = text.replace('BigEndian="true"', 'BigEndian="false"')
    if float_type:
        text = re.sub(r'(Pixels\s[^>]*?\b(?:Pixel)?Type=")\w+', rf"\1{float_type}", text)
        text = re.sub(r'\sSignificantBits="\d+"', "", text)
    return f'<?xml version="1.0" encoding="UTF-8"?>{text}'.encode()


def _every(name: str, within: Any) -> list[Any]:
    return within.getElementsByTagNameNS("*", name)
