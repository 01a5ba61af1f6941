"""Arrays out of a pickle, without running anything that the pickle names.

Every name that NumPy's pickles use resolves to an inert record, and any other name is refused.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from pyro_eavae.errors import EavaeError

NUMPY_NAMES = {"_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"}


class _Record:
    """Notes what a call was given, and does nothing with it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.split(".")[0] == "numpy" and name in NUMPY_NAMES) or (module, name) == ("_codecs", "encode"):
            return type("Record", (_Record,), {})
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only arrays are allowed")


def read_pickled_arrays(file: Path, keys: tuple[str, ...]) -> list[np.ndarray]:
    """The named numeric arrays of a pickled dict."""
    try:
        with file.open("rb") as stream:
            records = _InertUnpickler(stream, encoding="latin1").load()
        return [_array(records[key]) for key in keys]
    except KeyError as error:
        raise EavaeError(f"{file} has no array called {error}.") from None
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise EavaeError(f"{file} is cut off, or is not a pickled dict of arrays: {error}.") from None


def _array(record: _Record) -> np.ndarray:
    if record.state is None:  # protocol 5
        content, dtype, shape, order = record.arguments[:4]
    else:
        _, shape, dtype, is_fortran, content = record.state
        order = "F" if is_fortran else "C"
    if isinstance(content, _Record):  # protocol 2 spells bytes as encoded text
        content = content.arguments[0]
    if isinstance(content, str):
        content = content.encode("latin1")
    return np.frombuffer(content, np.dtype(dtype.state[1] + dtype.arguments[0])).reshape(shape, order=order)
