"""PNG, JPEG, BMP, WebP, GIF and PBM files, and Pillow's images."""

import re
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence
from PIL.PngImagePlugin import PngInfo, putchunk

from pyro_eavae.data.formats.frames import PIXEL_LIMIT, Frame, Layout, Metadata, Revision, Stack
from pyro_eavae.data.formats.metadata import is_plain, plain_exif
from pyro_eavae.errors import EavaeError

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM")  # and no other: EPS, for one, runs a program
SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
    "GIF": {"disposal": 2},  # each frame is whole, so the last must not show through it
}
SHALLOW_GREY = {"1": 255, "L;2": 85, "L;4": 17}  # what Pillow multiplies a PNG's values by, but not its transparent one
GIF_COLOURS = 256
PNG_SIGNATURE_BYTES = 8
# Beside text and EXIF, only these chunks are carried. They say where the pixels are, and what their values mean.
GEOMETRY_CHUNKS = {b"oFFs", b"sCAL", b"pCAL"}
PICTURE_CHUNKS = {*GEOMETRY_CHUNKS, b"pHYs", b"sTER", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP"}
OF_THE_OLD_FILE = re.compile("xmp|raw profile|signature|thumb", re.IGNORECASE)  # as the names of texts


def read(file: Path, _channels: int | None) -> Iterator[Stack]:
    with _open(file) as image:
        is_deep_colour = image.format == "PNG" and _raw_mode(image) in ("LA;16B", "RGB;16B", "RGBA;16B")

        def frame(number: int) -> Frame:
            if is_deep_colour and number:
                raise EavaeError("Of an animated PNG in 16-bit colour, only the first frame can be read.")
            image.seek(number)
            return _deep_png_frame(file, image) if is_deep_colour else image_frame(image)

        yield Stack(image_layout(image, _frame_count(image)), frame)


def image_layout(image: Image.Image, count: int = 1) -> Layout:
    return Layout.interleaved(count, 1 if Image.getmodebase(image.mode) == "L" else 3, image.height, image.width)


def image_frame(image: Image.Image) -> Frame:
    """The picture as it is seen: upright, and through its palette."""
    factor = SHALLOW_GREY.get(_raw_mode(image))
    if factor and image.info.get("transparency", factor) < factor:
        image.info["transparency"] *= factor
    image.load()
    orientation, transparent = _orientation(image), image.info.get("transparency")
    if image.mode[0] in "IF":  # `convert` would clip deep and float grey to 8 bits
        frame = Frame.of(np.asarray(image)[None])
        alpha = None if transparent is None else (frame.pixels != transparent).astype("f4")
        return replace(frame, alpha=alpha).upright(orientation)
    if image.mode not in ("1", "L", "LA", "RGB", "RGBA") or transparent is not None:
        is_grey = Image.getmodebase(image.mode) == "L"
        image = image.convert(("L" if is_grey else "RGB") + ("A" if image.has_transparency_data else ""))
    return _frame_of(np.asarray(image)).upright(orientation)


def write(path: Path, revision: Revision) -> None:
    frames, kept = revision.stacks[0].frames(), metadata(revision.original)
    with _open(revision.original) as original:
        name, options = "JPEG" if original.format == "MPO" else original.format, _timing(original)
    if name == "PNG":
        content = _with_png_chunks(_encoded(frames, name, options), revision.original.read_bytes(), kept)
    else:
        comment = kept.texts.get("comment", "").encode("latin-1")
        described = {"dpi": kept.dpi, "icc_profile": kept.icc_profile, "exif": kept.exif, "comment": comment}
        content = _encoded(frames, name, options | {key: value for key, value in described.items() if value})
    path.write_bytes(content)


def metadata(file: Path) -> Metadata:
    with _open(file) as image:
        exif, info = plain_exif(image.getexif()), dict(image.info)
        texts = image.text if image.format == "PNG" else {"comment": info.get("comment", b"").decode("latin-1")}
        chunks = _png_chunks(file.read_bytes()) if image.format == "PNG" else ()
        geometry = {name.decode(): data.decode("latin-1") for name, data in chunks if name in GEOMETRY_CHUNKS}
        geometry |= _timing(image) | ({"gamma": info["gamma"]} if "gamma" in info else {})
        profile = None if image.mode == "CMYK" else info.get("icc_profile")
    texts = {key: text for key, text in texts.items() if text and is_plain(text) and not OF_THE_OLD_FILE.search(key)}
    return Metadata(geometry, info.get("dpi"), texts, profile, exif)


def _open(file: Path) -> Any:
    try:
        return Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError:
        raise EavaeError(f"It is past the limit of {PIXEL_LIMIT // 10**6} megapixels.") from None


def _frame_count(image: Image.Image) -> int:
    """A camera's JPEG may carry previews as further frames."""
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def _raw_mode(image: Any) -> str:
    """Pillow's name for how a PNG's pixels are stored. It is known only until they are loaded."""
    return image.tile[0].args if image.format == "PNG" and image.tile else ""


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _frame_of(samples: np.ndarray) -> Frame:
    frame = Frame.of(np.atleast_3d(samples).transpose(2, 0, 1))
    return frame.split_alpha(-1) if len(frame.pixels) in (2, 4) else frame


def _deep_png_frame(file: Path, image: Image.Image) -> Frame:
    """Pillow keeps only the high byte of 16-bit colour."""
    import imagecodecs

    return _frame_of(imagecodecs.png_decode(file.read_bytes())).upright(_orientation(image))


def _timing(image: Any) -> dict[str, Any]:
    """Of an animation, as Pillow's options for saving one."""
    if _frame_count(image) == 1:
        return {}
    timing = {key: image.info[key] for key in ("loop", "default_image") if key in image.info}
    durations = [frame.copy().info.get("duration", 0) for frame in ImageSequence.Iterator(image)]
    return timing | {"duration": durations[1:] if timing.get("default_image") else durations}


def _image(samples: np.ndarray) -> Image.Image:
    return Image.fromarray(samples[0] if len(samples) == 1 else samples.transpose(1, 2, 0))


def _gif_image(frame: Frame) -> Image.Image:
    """Pillow's own palette for a picture with alpha is coarse, even where all its colours would fit."""
    image = _image(frame.pixels)
    if frame.alpha is not None:
        image = image.convert("RGB").quantize(GIF_COLOURS - 1)
        palette = image.getpalette() or []
        image.putpalette([*palette, 0, 0, 0])
        image.info["transparency"] = len(palette) // 3
        image.paste(image.info["transparency"], mask=Image.fromarray(frame.alpha[0] == 0))
    return image


def _encoded(frames: list[Frame], name: str, options: dict[str, Any]) -> bytes:
    if any(frame.alpha is not None for frame in frames):  # in a GIF, only some frames may have it
        opaque = np.ones((1, *frames[0].pixels.shape[1:]))
        frames = [replace(frame, alpha=opaque) if frame.alpha is None else frame for frame in frames]
    samples = [frame.samples() for frame in frames]
    if samples[0].itemsize == 2:  # Pillow writes neither colour nor animations in 16 bits
        import imagecodecs

        if len(samples) > 1:
            raise EavaeError("An animated PNG of 16 bits cannot be written. Give --float, for a TIFF.")
        return bytes(imagecodecs.png_encode(samples[0].transpose(1, 2, 0).copy()))
    first, *rest = map(_gif_image, frames) if name == "GIF" else map(_image, samples)
    options, content = options | SAVE_OPTIONS.get(name, {}), BytesIO()
    first.save(content, name, save_all=bool(rest), append_images=rest, **options)
    return content.getvalue()


def _with_png_chunks(content: bytes, original: bytes, kept: Metadata) -> bytes:
    """Pillow would write few of these chunks, and imagecodecs none."""
    texts, stream, (header, *rest) = PngInfo(), BytesIO(), _png_chunks(content)
    for key, text in kept.texts.items():
        texts.add_text(key, text)
    exif = [(b"eXIf", kept.exif.tobytes().removeprefix(b"Exif\0\0"))] if kept.exif else []
    copied = [chunk for chunk in _png_chunks(original) if chunk[0] in PICTURE_CHUNKS]
    for name, data in (header, *copied, *exif, *(chunk[:2] for chunk in texts.chunks), *rest):
        putchunk(stream, name, data)
    return content[:PNG_SIGNATURE_BYTES] + stream.getvalue()


def _png_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The type and data of each. A chunk is its length, type, data and checksum, of which three have four bytes."""
    start, name = PNG_SIGNATURE_BYTES, b""
    while start < len(content) and name != b"IEND":
        end, name = start + 12 + int.from_bytes(content[start : start + 4]), content[start + 4 : start + 8]
        yield name, content[start + 8 : end - 4]
        start = end
