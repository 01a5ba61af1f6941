"""Read a user's image files, so that one bad file spoils nothing else."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from pyro_eavae.data.arrays import npy_stacks, npz_stacks
from pyro_eavae.data.everyday import NETPBM_STARTS, netpbm_stacks, pillow_stacks
from pyro_eavae.data.finding import DICOM_SUFFIXES, FORMAT_NAMES, READABLE, find_files, is_dicom, start_of, suffix_of
from pyro_eavae.data.frames import PIXEL_LIMIT, Frame, Stack
from pyro_eavae.data.intensity import BY_THE_FILE, Scaling, to_unit_range
from pyro_eavae.data.tiff import TIFF_STARTS, tiff_stacks
from pyro_eavae.errors import EavaeError

__all__ = ["Picture", "explained", "find_files", "pictures_of", "read_file", "read_stacks"]

PHOTO_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8")
RAW_PHOTOS = {".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".sr2", ".srw"}  # as TIFF, they give only a preview


class Picture(NamedTuple):
    """One frame: its pixels (C, H, W) from 0 to 1 and the frame as it was stored, or why there are none."""

    name: str
    pixels: Tensor | None
    error: EavaeError | None = None
    frame: Frame | None = None


def read_file(
    file: str, scaling: Scaling = BY_THE_FILE, channels: int | None = None, keys: Collection[str] | None = None
) -> Iterator[Picture]:
    """Every picture of a file. It never raises: what cannot be read is a picture with an error."""
    return pictures_of(file, read_stacks(file, channels, keys), scaling)


def read_stacks(file: str | Path, channels: int | None = None, keys: Collection[str] | None = None) -> Iterator[Stack]:
    """A file's frames in its own units. Use each stack before asking for the next.

    `channels` is the count to expect of a bare array, and `keys` picks among the arrays of an `.npz`.
    """
    with explained():
        is_empty = True
        for stack in _reader(file, keys)(Path(file), channels):
            is_empty = is_empty and not len(stack)
            yield replace(stack, frame=explained()(stack.frame))
        if is_empty:
            raise EavaeError("It holds no pictures.")


def pictures_of(name: str, stacks: Iterable[Stack], scaling: Scaling) -> Iterator[Picture]:
    """Frames are named `name[key][number]`. A lone one has no number, and those of unnamed stacks count on."""
    counted = 0
    try:
        for stack in stacks:
            counted = 0 if stack.key else counted
            stem = f"{name}[{stack.key}]" if stack.key else name
            is_numbered = set(stack.layout.axes) - set("CSYX") or not (stack.is_alone or stack.key)
            for number in range(len(stack)):
                yield _picture(f"{stem}[{counted + number}]" if is_numbered else stem, stack, number, scaling)
            counted += len(stack)
    except EavaeError as error:
        yield Picture(name, None, error)


@contextmanager
def explained() -> Iterator[None]:
    """Put a library's failure into our words."""
    try:
        yield
    except EavaeError:
        raise
    except Image.DecompressionBombError:
        raise EavaeError(f"It is past the limit of {PIXEL_LIMIT // 10**6} megapixels.") from None
    except MemoryError:
        raise EavaeError("It does not fit in memory.") from None
    except PermissionError:
        raise EavaeError("It cannot be read: permission is denied.") from None
    except Exception as error:  # decoders fail on damaged files in too many ways to list
        raise EavaeError("It cannot be read: it is damaged or cut off, or is not what its name says.") from error


def _picture(name: str, stack: Stack, number: int, scaling: Scaling) -> Picture:
    frame = None
    try:
        with explained():
            frame = stack.frame(number)
            pixels = to_unit_range(frame, scaling)
    except EavaeError as error:
        return Picture(name, None, error, frame)
    is_grey = len(pixels) == 3 and pixels[0].equal(pixels[1]) and pixels[0].equal(pixels[2])
    return Picture(name, pixels[:1] if is_grey else pixels, None, frame)


def _reader(file: str | Path, keys: Collection[str] | None) -> Callable[[Path, int | None], Iterator[Stack]]:
    """By content first: files are often misnamed."""
    if not os.path.isfile(file):
        raise EavaeError("It is a broken link, or no regular file.")
    start, suffix = start_of(file), suffix_of(file)
    if start.startswith(b"\x93NUMPY") or suffix == ".npy":
        return npy_stacks
    if suffix == ".npz":
        return partial(npz_stacks, keys=keys)
    if start.startswith(PHOTO_STARTS):
        return pillow_stacks
    if start.startswith(TIFF_STARTS) and not is_dicom(start):  # a DICOM's preamble may make it a TIFF as well
        if suffix in RAW_PHOTOS:
            raise EavaeError("It is a camera's raw file, which cannot be read. Export it as TIFF.")
        return tiff_stacks
    if is_dicom(start) or suffix in DICOM_SUFFIXES:
        from pyro_eavae.data.dicom import dicom_stacks  # slow to import, and most folders hold no DICOM

        return dicom_stacks
    if suffix not in READABLE:
        raise EavaeError(f"It is not in a format that can be read: {FORMAT_NAMES}.")
    return netpbm_stacks if start.startswith(NETPBM_STARTS) else pillow_stacks
