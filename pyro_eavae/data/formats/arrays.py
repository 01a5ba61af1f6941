"""NumPy files and arrays as stacks of pictures."""

import shutil
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from pyro_eavae.batching import map_temporary
from pyro_eavae.data.formats.frames import Frame, Layout, Revision, Stack
from pyro_eavae.data.splits import without_split
from pyro_eavae.errors import EavaeError

ARCHIVE_LIMIT, PUBLISHED_LIMIT = 4 * 2**30, 32 * 2**30
SHORTEST_SIDE = 5  # so a shorter axis holds channels
MOST_BANDS = 16
# The whole names, less any split, of the arrays of an archive that describe its data.
ROLES = {"covariates": "covariates", "covariate": "covariates", "groups": "groups"}
ROLES |= dict.fromkeys(("labels", "label", "y", "targets", "target", "classes"), "labels")
ROLES |= dict.fromkeys(("masks", "mask", "gt", "seg", "segmentation", "segmentations", "annotations"), "unused")

Shape = tuple[int, ...]


def array_layout(shape: Shape, channels: int | None = None) -> Layout:
    """What the dimensions of a bare array mean. `channels` is a model's count, which settles doubtful cases."""
    if len(shape) in (2, 3, 4):
        guess = _three_axes if len(shape) == 3 else _four_axes
        layout = Layout(shape, "YX" if len(shape) == 2 else guess(shape, channels))
        if min(layout.frame_shape[1:]) >= SHORTEST_SIDE:
            return layout
    raise EavaeError(f"An array of shape {shape} is no picture of at least 5×5 pixels, nor a stack of them.")


def _three_axes(shape: Shape, channels: int | None) -> str:
    first, middle, last = shape
    has_bands = last <= MOST_BANDS and 4 * last <= min(first, middle) and channels is None
    if last < SHORTEST_SIDE or has_bands or last == channels != first:
        return "YXC"
    return "CYX" if first in (1, channels) else "QYX"


def _four_axes(shape: Shape, channels: int | None) -> str:
    _, first, middle, last = shape
    if last < SHORTEST_SIDE or last == channels != first:
        return "QYXC"
    if first < SHORTEST_SIDE or first == channels != last:
        return "QCYX"
    if first == last:
        raise EavaeError(f"In an array of shape {shape} it is unclear which axis holds the channels.")
    if middle in (first, last):  # pictures are square more often than not
        return "QYXC" if middle == first else "QCYX"
    return "QYXC" if last < first else "QCYX"


def array_stack(array: np.ndarray, channels: int | None, axes: str = "") -> Stack:
    layout = Layout(array.shape, axes) if axes else array_layout(array.shape, channels)
    return Stack(layout, lambda number: Frame.of(layout.channels_first(array[layout.index(number)])))


def read(file: Path, channels: int | None, key: str | None = None) -> Iterator[Stack]:
    """An `.npy`'s array. Of an `.npz`, the array `key`, or else all that hold pictures."""
    if file.suffix.lower() != ".npz":
        yield array_stack(np.load(file, mmap_mode="r"), channels)
        return
    if not (keys := keys_to_read(file) if key is None else [key]):
        raise EavaeError("It holds no pictures.")
    for each in keys:
        stack = array_stack(read_archive(file, [each])[each], channels)
        yield stack if len(keys) == 1 else replace(stack, key=each, is_alone=False)


def write(path: Path, revision: Revision) -> None:
    """An `.npz` keeps those of its other arrays that are no pictures, such as labels, unless it is of sds."""
    arrays = [stack.layout.stored(stack.values()) for stack in revision.stacks]
    if revision.original.suffix.lower() != ".npz":
        with path.open("wb") as stream:
            np.save(stream, arrays[0])
        return
    named = {f"{key}.npy": array for key, array in zip(keys_to_read(revision.original), arrays)}
    pictures = {f"{key}.npy" for key in picture_keys(revision.original)}
    with ZipFile(revision.original) as original, ZipFile(path, "w") as archive:
        for entry in original.infolist():
            if entry.filename in named:
                with archive.open(copy(entry), "w", force_zip64=True) as member:
                    np.save(member, named[entry.filename])
            elif revision.kind != "sd" and entry.filename not in pictures:
                archive.writestr(copy(entry), original.read(entry))


def keys_to_read(file: Path) -> list[str]:
    """The arrays that hold pictures, without any that are called masks or labels beside others."""
    keys = picture_keys(file)
    return [key for key in keys if without_split(key) not in ROLES] or keys


def picture_keys(file: Path) -> list[str]:
    """The arrays that are shaped as pictures. A table with a row for each picture of a stack describes that stack."""
    shapes = archive_shapes(file)
    counts = {shape[0] for shape in shapes.values() if is_stack(shape)}
    return [key for key, shape in shapes.items() if len(shape) > 2 or (len(shape) == 2 and shape[0] not in counts)]


def is_stack(shape: Shape) -> bool:
    return (len(shape) > 3 or (len(shape) == 3 and shape[2] >= SHORTEST_SIDE)) and shape[0] > 1


def archive_shapes(file: Path) -> dict[str, Shape]:
    """The shapes of an `.npz`'s arrays, without unpacking them."""
    with _opened(file, ARCHIVE_LIMIT) as archive:
        names = [name for name in archive.zip.namelist() if name.endswith(".npy")]
        return {name.removesuffix(".npy"): _header(archive.zip.open(name))[0] for name in names}


def read_archive(file: Path, keys: Collection[str] | None = None) -> dict[str, np.ndarray]:
    """The arrays of an `.npz`, or those of `keys` that it has. Pickled entries are refused."""
    with _opened(file, ARCHIVE_LIMIT) as archive:
        return {key: archive[key] for key in archive if keys is None or key in keys}


def map_archive(file: Path) -> dict[str, np.ndarray]:
    """The arrays of a published `.npz`, unpacked into temporary files and mapped from there."""
    arrays = {}
    with _opened(file, PUBLISHED_LIMIT) as archive:
        for key in archive:
            with archive.zip.open(f"{key}.npy") as member:
                shape, is_fortran, dtype = _header(member)
                shutil.copyfileobj(member, unpacked := TemporaryFile())  # noqa: SIM115, the array closes it
            arrays[key] = map_temporary(unpacked).view(dtype).reshape(shape, order="F" if is_fortran else "C")
    return arrays


def _header(member: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    """NumPy writes every array of plain numbers in version 1 of its format."""
    np.lib.format.read_magic(member)
    return np.lib.format.read_array_header_1_0(member)


@contextmanager
def _opened(file: Path, limit: int) -> Iterator[Any]:
    try:
        with np.load(file, mmap_mode="r") as archive:
            if (size := sum(entry.file_size for entry in archive.zip.infolist())) > limit:
                raise EavaeError(
                    f"{file} unpacks to {size / 2**30:.1f} GiB, past the limit of {limit >> 30} GiB. Use .npy files."
                )
            yield archive
    except (BadZipFile, zlib.error, EOFError, ValueError, TypeError, MemoryError) as error:
        raise EavaeError(f"{file} is cut off or damaged, or is no archive of plain arrays.") from error
