"""NumPy files and arrays as stacks of pictures."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from pyro_eavae.errors import EavaeError

ARCHIVE_LIMIT = 4 * 2**30


def read_archive(file: Path) -> dict[str, np.ndarray]:
    """The arrays of an `.npz`. Its unpacked size is checked first, and pickled entries are refused."""
    try:
        with zipfile.ZipFile(file) as archive:
            if (size := sum(entry.file_size for entry in archive.infolist())) > ARCHIVE_LIMIT:
                raise EavaeError(f"{file} unpacks to {size / 2**30:.1f} GiB, past the limit of 4 GiB. Use .npy files.")
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return {name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name)) for name in names}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise EavaeError(f"{file} is cut off or damaged ({error}). Fetch or save it again.") from None
    except (ValueError, MemoryError) as error:
        raise EavaeError(f"{file} does not hold plain arrays: {error}") from None


def is_stack(array: np.ndarray) -> bool:
    """Three dimensions are a stack of grey pictures, unless the last is a channel count or the first is 1."""
    return array.ndim == 4 or (array.ndim == 3 and array.shape[-1] > 4 and len(array) > 1)


def channels_last(stack: np.ndarray) -> np.ndarray:
    """(N, H, W), (N, H, W, C) or (N, C, H, W) as (N, H, W, C). No side is as short as 4 pixels."""
    if stack.ndim == 3:
        stack = stack[..., None]
    if stack.ndim == 4 and stack.shape[1] <= 4 < stack.shape[3]:
        stack = np.moveaxis(stack, 1, 3)
    if stack.ndim != 4 or not 1 <= stack.shape[3] <= 4 or min(stack.shape[1:3]) <= 4:
        raise EavaeError(f"An array of shape {stack.shape[1:]} is no grey or colour picture of at least 5×5 pixels.")
    return stack
