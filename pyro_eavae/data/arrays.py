"""NumPy files and arrays as stacks of pictures."""

import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from pyro_eavae.data.frames import Frame, Layout, Stack, stack_or_refusal
from pyro_eavae.data.names import is_annotation
from pyro_eavae.errors import EavaeError

ARCHIVE_LIMIT, PUBLISHED_LIMIT = 4 * 2**30, 32 * 2**30
SHORTEST_SIDE = 5  # so a shorter axis holds channels
MOST_BANDS = 16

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


def array_stack(array: np.ndarray, layout: Layout) -> Stack:
    return Stack(layout, lambda number: Frame.of(layout.channels_first(array[layout.index(number)])))


def npy_stacks(file: Path, channels: int | None) -> Iterator[Stack]:
    try:
        array = np.lib.format.open_memmap(file, mode="r")
    except ValueError:
        raise EavaeError("It cannot be read: it is cut off, or holds no plain array of numbers.") from None
    yield array_stack(array, array_layout(array.shape, channels))


def npz_stacks(file: Path, channels: int | None, keys: Collection[str] | None = None) -> Iterator[Stack]:
    """The arrays that hold pictures, or those of `keys`. Labels and masks count only if there is nothing else."""
    every = picture_keys(archive_shapes(file))
    pictures = [key for key in every if not is_annotation(key)] or every
    for key in pictures if keys is None else keys:
        is_alone = len(pictures) == 1
        yield stack_or_refusal(partial(_archived_stack, file, key, channels), "" if is_alone else key, is_alone)


def _archived_stack(file: Path, key: str, channels: int | None) -> Stack:
    array = read_archive(file, [key])[key]
    return array_stack(array, array_layout(array.shape, channels))


def picture_keys(shapes: dict[str, Shape]) -> list[str]:
    """A table with a row for each picture of a stack describes that stack, and is no picture itself."""
    stacks = [shape for shape in shapes.values() if len(shape) > 3 or (len(shape) == 3 and shape[2] >= SHORTEST_SIDE)]
    lengths = {shape[0] for shape in stacks if shape[0] > 1}
    return [key for key, shape in shapes.items() if len(shape) > 2 or (len(shape) == 2 and shape[0] not in lengths)]


def archive_shapes(file: Path) -> dict[str, Shape]:
    """The shapes of an `.npz`'s arrays, without unpacking them."""
    shapes = {}
    with _opened(file) as archive:
        for key in _keys(archive):
            with archive.open(f"{key}.npy") as entry:
                is_short = np.lib.format.read_magic(entry) == (1, 0)
                read_header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
                shapes[key] = read_header(entry)[0]
    return shapes


def read_archive(file: Path, keys: Collection[str] | None = None) -> dict[str, np.ndarray]:
    """The arrays of an `.npz`, or those of `keys` that it has. Pickled entries are refused."""
    with _opened(file) as archive:
        chosen = [key for key in _keys(archive) if keys is None or key in keys]
        return {key: np.lib.format.read_array(archive.open(f"{key}.npy")) for key in chosen}


def map_archive(file: Path) -> dict[str, np.ndarray]:
    """The arrays of a published `.npz`, unpacked into temporary files and mapped from there."""
    with (
        _opened(file, limit=PUBLISHED_LIMIT) as archive,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        return {key: np.load(archive.extract(f"{key}.npy", folder), mmap_mode="r") for key in _keys(archive)}


def _keys(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


@contextmanager
def _opened(file: Path, limit: int | None = None) -> Iterator[zipfile.ZipFile]:
    limit = limit or ARCHIVE_LIMIT
    try:
        with zipfile.ZipFile(file) as archive:
            if (size := sum(entry.file_size for entry in archive.infolist())) > limit:
                raise EavaeError(
                    f"{file} unpacks to {size / 2**30:.1f} GiB, past the limit of {limit >> 30} GiB. Use .npy files."
                )
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise EavaeError(f"{file} is cut off or damaged. Fetch or save it again.") from None
    except (ValueError, MemoryError):
        raise EavaeError(f"{file} does not hold plain arrays: it has pickled objects, or is damaged.") from None
