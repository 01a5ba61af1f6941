"""What may go from a file into its restored copy: text and a few numbers, but nothing that could hold a picture.

Thumbnails and layers would show what a mask hides, and a signature or an identifier is false of the new pixels.
"""

import re
from collections.abc import Sized
from contextlib import suppress
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

MOST_NUMBERS = 64
# Control characters, or two lines' worth of Base64 or hexadecimal digits.
BINARY = re.compile(r"[\x01-\x08\x0e-\x1a]|(?:[A-Za-z0-9+/]{60}[A-Za-z0-9+/]{0,20}?(?:\s|\\|&#\w+;)*){2}")
OF_THE_OLD_FILE = (Base.ImageUniqueID, Base.XMLPacket, Base.MakerNote)
OF_THE_PICTURE = (Base.Orientation, Base.XResolution, Base.YResolution, Base.ResolutionUnit)


def is_plain(value: Any) -> bool:
    """Whether it is text that encodes no binary data, or a few numbers."""
    if isinstance(value, str):
        return not BINARY.search(value)
    return not isinstance(value, Sized) or len(value) <= MOST_NUMBERS


def plain_exif(old: Image.Exif) -> Image.Exif:
    """The camera's settings, the position and the texts. The thumbnail's directory is not among them."""
    new = Image.Exif()
    new.update(_plain_entries({code: old[code] for code in old if code in OF_THE_PICTURE or type(old[code]) is str}))
    for group in (IFD.Exif, IFD.GPSInfo):
        if entries := _plain_entries(old.get_ifd(group), group):
            new[group] = entries
    return new


def _plain_entries(entries: dict[int, Any], group: int | None = None) -> dict[int, Any]:
    kept = {}
    for code, value in entries.items():
        text = value.decode("latin-1") if code == Base.UserComment and isinstance(value, bytes) else value
        if code not in (*OF_THE_OLD_FILE, IFD.Interop) and is_plain(text):
            with suppress(Exception):  # cameras give tags the wrong types, which Pillow refuses in many ways
                # Pillow has read each text as Latin-1, so this gives back the bytes that were in the file.
                trial = ImageFileDirectory_v2(group=group)
                trial[code] = value = value.encode("latin-1") if isinstance(value, str) else value
                trial.tobytes()
                kept[code] = value
    return kept
