"""PNG, JPEG, BMP, WebP, GIF and Netpbm files, and Pillow's images."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageOps

from pyro_eavae.data.frames import Frame, Layout, Stack, check_size
from pyro_eavae.errors import EavaeError

PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM")  # and no other: EPS, for one, runs a program
PNG_DEPTH_BYTE = 24
NETPBM_STARTS = (b"P2", b"P3", b"P5", b"P6")
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
NETPBM_HEADER = re.compile(rb"P([2356])" + 3 * (_GAP + rb"(\d+)") + rb"\s")


def pillow_stacks(file: Path, _channels: int | None) -> Iterator[Stack]:
    with file.open("rb") as stream:
        start = stream.read(PNG_DEPTH_BYTE + 1)
        with Image.open(stream, formats=PILLOW_FORMATS) as image:
            is_deep_colour = image.format == "PNG" and start[PNG_DEPTH_BYTE] == 16 and image.mode != "I;16"

            def frame(number: int) -> Frame:
                if is_deep_colour and number:
                    raise EavaeError("Of an animated PNG in 16-bit colour, only the first frame can be read.")
                image.seek(number)
                return _deep_png_frame(file, image) if is_deep_colour else image_frame(image)

            # A camera's JPEG may carry previews as further frames.
            count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            yield Stack(image_layout(image, count), frame)


def image_layout(image: Image.Image, count: int = 1) -> Layout:
    shape, axes = (image.height, image.width), "YX"
    layout = Layout(shape, axes) if Image.getmodebase(image.mode) == "L" else Layout((*shape, 3), axes + "S")
    return layout if count == 1 else Layout((count, *layout.shape), "Q" + layout.axes)


def image_frame(image: Image.Image) -> Frame:
    """The picture as it is seen: upright, and through its palette."""
    check_size(1, image.height, image.width)
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # `convert` would clip deep and float grey to 8 bits
        frame = Frame.of(np.asarray(image)[None])
        clear = image.info.get("transparency")
        return frame if clear is None else replace(frame, opacity=(frame.pixels != clear).astype("f4"))
    if image.mode not in ("1", "L", "LA", "RGB", "RGBA") or "transparency" in image.info:
        is_grey = Image.getmodebase(image.mode) == "L"
        image = image.convert(("L" if is_grey else "RGB") + ("A" if image.has_transparency_data else ""))
    frame = Frame.of(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))
    return frame.with_alpha(-1) if image.mode.endswith("A") else frame


def netpbm_stacks(file: Path, _channels: int | None) -> Iterator[Stack]:
    """PGM and PPM declare their white. Pillow would round their values to 8 or 16 bits."""
    with file.open("rb") as stream:
        if not (header := NETPBM_HEADER.match(stream.read(2**16))):
            raise ValueError("no Netpbm header")
    kind, width, height, white = map(int, header.groups())
    layout = Layout((height, width), "YX") if kind in (2, 5) else Layout((height, width, 3), "YXS")

    def frame(_number: int) -> Frame:
        count, dtype = int(np.prod(layout.shape)), np.dtype("u1" if white < 256 else ">u2")
        values = (
            np.fromfile(file, dtype, count, offset=header.end()) if kind > 3 else _written_values(file, header.end())
        )
        return Frame(layout.channels_first(values.astype(dtype.newbyteorder("=")).reshape(layout.shape)), white)

    yield Stack(layout, frame)


def _written_values(file: Path, start: int) -> np.ndarray:
    return np.array(re.sub(rb"#.*", b"", file.read_bytes()[start:]).split(), "u2")


def _deep_png_frame(file: Path, image: Image.Image) -> Frame:
    """Pillow keeps only the high byte of 16-bit colour."""
    frame = Frame.of(imagecodecs.png_decode(file.read_bytes()).transpose(2, 0, 1))
    has_alpha = len(frame.pixels) in (2, 4)
    return (frame.with_alpha(-1) if has_alpha else frame).upright(_orientation(image))


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(Image.ExifTags.Base.Orientation, 1)
