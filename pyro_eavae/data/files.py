"""Find a user's image files and read them, so that one bad file spoils nothing else."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from pyro_eavae.data.formats import PIXEL_LIMIT, READERS, Frames, dicom_frames
from pyro_eavae.data.intensity import Range
from pyro_eavae.errors import EavaeError, UsageError, warn

# Formats that people keep pictures in but that are not read. They get an error, so they do not pass for clutter.
UNSUPPORTED = {".gif", ".heic", ".heif", ".avif", ".jp2", ".pgm", ".ppm", ".nii", ".zip"}
FORMAT_NAMES = "PNG, JPEG, TIFF, BMP, WebP, DICOM, .npy or .npz"


class Picture(NamedTuple):
    """One frame: its pixels (C, H, W) in [0, 1], or why there are none."""

    name: str
    pixels: Tensor | None
    error: EavaeError | None = None


def find_files(paths: Iterable[str | Path]) -> list[str]:
    """Named files, and the image files under named folders, in a fixed order."""
    files: list[str] = []
    for path in map(str, paths):
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist.")
        found = list(_walk(path, set())) if os.path.isdir(path) else [path]
        if not found:
            raise EavaeError(f"{path} holds no image files. They can be {FORMAT_NAMES}.")
        files += found
    return list(dict.fromkeys(files))


def read_file(file: str, stated: Range | None) -> Iterator[Picture]:
    def frames() -> Frames:
        if not os.path.isfile(file):
            raise EavaeError("It is a broken link, or no regular file.")
        if not (reader := _reader(file)):
            raise EavaeError(f"It is not in a format that can be read: {FORMAT_NAMES}.")
        opened = reader(Path(file), stated)
        if (first := next(opened, None)) is None:
            raise EavaeError("It holds no pictures.")
        yield first
        yield from opened

    return decode_frames(file, frames())


def decode_frames(name: str, frames: Frames) -> Iterator[Picture]:
    try:
        for suffix, decode in frames:
            yield _decode(name + suffix, decode)
    except Exception as error:  # decoders fail on damaged files in too many ways to list
        yield Picture(name, None, _reason(error))


def _decode(name: str, decode: Callable[[], Tensor]) -> Picture:
    try:
        pixels = decode()
    except Exception as error:
        return Picture(name, None, _reason(error))
    is_grey = len(pixels) == 3 and pixels[0].equal(pixels[1]) and pixels[0].equal(pixels[2])
    return Picture(name, pixels[:1] if is_grey else pixels)


def _reason(error: Exception) -> EavaeError:
    if isinstance(error, Image.UnidentifiedImageError):
        return EavaeError("It cannot be read: it is damaged, or its content is not what its name says.")
    if isinstance(error, Image.DecompressionBombError):
        return EavaeError(f"It is past the limit of {PIXEL_LIMIT // 10**6} megapixels.")
    return error if isinstance(error, EavaeError) else EavaeError(f"It cannot be read: {' '.join(str(error).split())}")


def _suffix(file: str) -> str:
    return os.path.splitext(file)[1].lower()


def _reader(file: str) -> Callable[[Path, Range | None], Frames] | None:
    if reader := READERS.get(_suffix(file)):
        return reader
    with open(file, "rb") as stream:  # scanners often write DICOM without an extension
        return dicom_frames if stream.read(132)[128:] == b"DICM" else None


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in visited:  # a link that loops
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        warn(f"The folder {folder} was left out: {error.strerror}.")
        return
    for name in names:
        if name.startswith(".") or name in ("__MACOSX", "DICOMDIR"):
            continue
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            yield from _walk(path, visited | {real})
        elif _suffix(name) in READERS or _suffix(name) in UNSUPPORTED or _is_dicom(path):
            yield path


def _is_dicom(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and _reader(path) is not None
