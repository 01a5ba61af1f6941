"""PNG, JPEG, BMP, WebP, GIF and PBM files, and Pillow's images."""

import json
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence
from PIL.PngImagePlugin import PngStream

from pyro_eavae.data.formats.frames import PIXEL_LIMIT, Frame, Layout, Metadata, Revision, Stack, check_size
from pyro_eavae.errors import EavaeError

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM")  # and no other: EPS, for one, runs a program
SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
    "GIF": {"disposal": 2},  # each frame is whole, so the last must not show through it
}
SHALLOW_GREY = {"1": 255, "L;2": 85, "L;4": 17}  # what Pillow multiplies a PNG's values by, but not its transparent one
GIF_COLOURS = 256
PNG_SIGNATURE_BYTES, PNG_TYPE, JFIF_END = 8, slice(24, 26), 20
# These say how the old pixels were encoded. Everything else describes the picture, and is copied.
ENCODING_CHUNKS = {b"tRNS", b"hIST", b"acTL", b"fcTL", b"fdAT", b"iDOT"}
COLOUR_TYPE_CHUNKS = {b"bKGD", b"sBIT"}  # true only while the depth and colour type stay
ENCODING_SEGMENTS = (b"Adobe", b"MPF\0")
TIMING_INFO = {"duration", "loop", "default_image"}
ENCODING_INFO = {"transparency", "background", "blend", "disposal"}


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
    check_size(1, image.height, image.width)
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


def write(path: Path, revision: Revision) -> list[str]:
    frames = revision.stacks[0].frames()
    with _open(revision.original) as original:
        name = "JPEG" if original.format == "MPO" else original.format
        lost = ["its CMYK inks (it is now RGB)"] if original.mode == "CMYK" else []
        lost += ["the further images of an MPO file"] if original.format == "MPO" else []
        if name == "JPEG":
            content = _with_jpeg_segments(_encoded(frames, name, {}), original)
        elif name == "PNG":
            timing = {key: value for key, value in _info(original).items() if key in TIMING_INFO}
            content = _with_png_chunks(_encoded(frames, name, timing), revision.original.read_bytes())
        else:
            content = _encoded(frames, name, _info(original))
    path.write_bytes(content)
    if name == "GIF" and any(not _image(frame.pixels).getcolors(GIF_COLOURS) for frame in frames):
        lost.append(f"more than {GIF_COLOURS} colours in a frame")
    with _open(path) as written:
        return lost + (["repeated frames (they were joined)"] if _frame_count(written) < len(frames) else [])


def metadata(file: Path) -> Metadata:
    with _open(file) as image:
        exif, info = image.getexif(), _info(image)
        profile = None if image.mode == "CMYK" else info.get("icc_profile")
        for chunk in _png_chunks(file.read_bytes()) if image.format == "PNG" else ():
            name = chunk[4:8].decode("latin-1")
            if not hasattr(PngStream, f"chunk_{name}"):  # Pillow passes over offsets, scales and calibrations
                info[name] = chunk[8:-4]
    others = {key: value for key, value in info.items() if key not in ("exif", "icc_profile")}
    as_text = json.dumps(others, default=lambda value: value.decode("latin-1") if isinstance(value, bytes) else None)
    return Metadata(info.get("dpi"), profile, exif, json.loads(as_text))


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


def _info(image: Any) -> dict[str, Any]:
    """What Pillow knows of a file, with a duration for each frame of an animation."""
    image.load()
    info = {key: value for key, value in image.info.items() if key not in ENCODING_INFO}
    if _frame_count(image) > 1:
        durations = [frame.copy().info.get("duration", 0) for frame in ImageSequence.Iterator(image)]
        info["duration"] = durations[1:] if info.get("default_image") else durations
    return info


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


def _with_png_chunks(content: bytes, original: bytes) -> bytes:
    """Copy the ancillary chunks, whose type starts in lower case: gamma, colour profile, pixel size, EXIF, text."""
    header, *rest = _png_chunks(content)
    dropped = ENCODING_CHUNKS if content[PNG_TYPE] == original[PNG_TYPE] else ENCODING_CHUNKS | COLOUR_TYPE_CHUNKS
    kept = [chunk for chunk in _png_chunks(original) if chunk[4:5].islower() and chunk[4:8] not in dropped]
    return b"".join([content[:PNG_SIGNATURE_BYTES], header, *kept, *rest])


def _png_chunks(content: bytes) -> Iterator[bytes]:
    """A chunk is its length, type, data and checksum. All but the data have four bytes."""
    start = PNG_SIGNATURE_BYTES
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4])
        yield content[start:end]
        start = len(content) if content[start + 4 : start + 8] == b"IEND" else end


def _with_jpeg_segments(content: bytes, original: Any) -> bytes:
    """Put the original's segments in place of Pillow's JFIF header: pixel size, EXIF, colour profile, XMP, IPTC."""
    dropped = (*ENCODING_SEGMENTS, b"ICC_PROFILE") if original.mode == "CMYK" else ENCODING_SEGMENTS
    segments = []
    for name, data in original.applist:
        if not data.startswith(dropped):
            marker = 0xFFFE if name == "COM" else 0xFFE0 + int(name.removeprefix("APP"))
            segments.append(marker.to_bytes(2) + (len(data) + 2).to_bytes(2) + data)
    return b"".join([content[:2], *segments, content[JFIF_END:]])
