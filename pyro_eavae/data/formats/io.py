"""Read and write a file by its format. A format's libraries are imported when its first file is met."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

from pyro_eavae.data.formats import arrays
from pyro_eavae.data.formats.frames import Frame, Kind, Metadata, Revision, Stack
from pyro_eavae.errors import EavaeError

FORMAT_NAMES = "PNG, JPEG, TIFF, BMP, WebP, GIF, PGM, PPM, DICOM, .npy or .npz"
ARRAY_SUFFIXES, TIFF_SUFFIXES, DICOM_SUFFIXES = {".npy", ".npz"}, {".tif", ".tiff"}, {".dcm", ".dicom"}
READABLE = {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".webp", ".gif"}
READABLE |= {".pgm", ".ppm", ".pbm", ".pnm", *ARRAY_SUFFIXES, *TIFF_SUFFIXES, *DICOM_SUFFIXES}
RAW_PHOTOS = {".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".sr2", ".srw"}  # as TIFF, they give only a preview

# How the files of each module's formats start. DICOM is tried before TIFF, because its preamble may be a TIFF's
# header. Old scanners write no preamble, and then an early tag of group 2 or 8 comes first.
SIGNATURES = {
    "arrays": rb"\x93NUMPY",
    "pillow": rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP",
    "dicom": rb".{128}DICM|[\x02\x08]\0[\0-\x20]\0|\0\x08\0[\0-\x20][A-Z]{2}",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "netpbm": rb"P[2356][\s#]",
}
START_BYTES = 512


def read_stacks(file: str | Path, channels: int | None = None, key: str | None = None) -> Iterator[Stack]:
    """A file's frames in its units. Use each stack before asking for the next.

    `channels` is the count to expect of a bare array, and `key` picks one of the arrays of an `.npz`.
    """
    with reading():
        file = Path(file)
        for stack in _format_of(file).read(file, channels) if key is None else arrays.read(file, channels, key):
            yield replace(stack, frame=reading()(stack.frame))


def write_restored(path: Path, original: str | Path, values: Sequence[np.ndarray], kind: Kind, recipe: str) -> None:
    """Write new pixels with what describes those of `original`.

    `values` has an array (F, C, H, W) for each stack of `read_stacks(original)`, upright and in the units that were
    read. For the `kind` "same" they are rounded to the file's type. Floats, and sds, go into a TIFF if the format
    cannot hold them. `recipe` is any text that is the same for all files of one job, and differs between jobs.
    """
    stacks = [_revised(stack, new, kind) for stack, new in zip(read_stacks(original), values, strict=True)]
    revision, module = Revision(Path(original), stacks, kind, recipe + kind), _format_of(original)
    try:
        if kind == "same" or suffix_of(original) in ARRAY_SUFFIXES or module is _module("tiff"):
            module.write(path, revision)
        else:
            metadata = module.metadata(revision.original) if hasattr(module, "metadata") else Metadata()
            _module("tiff").write_floats(path, revision, metadata)
    except (EavaeError, OSError):
        raise
    except Exception as error:  # encoders refuse odd files in too many ways to list
        raise EavaeError(f"It cannot be written in its format ({error}). Save it as TIFF first.") from error


def output_names(names: Sequence[Path]) -> list[dict[Kind, Path]]:
    """For `cell.png`, itself, `cell.tif` and `cell.sd.tif`. If another file has a claim to one, `.png` stays in."""

    def outputs(name: Path, stem: str) -> dict[Kind, Path]:
        suffix = suffix_of(name)
        floats = name if suffix in ARRAY_SUFFIXES | TIFF_SUFFIXES else name.with_name(f"{stem}.tif")
        sds = name.with_name(f"{stem}.sd{name.suffix if suffix in ARRAY_SUFFIXES else '.tif'}")
        return {"same": name, "float": floats, "sd": sds}

    short = [outputs(name, name.stem if suffix_of(name) in READABLE else name.name) for name in names]
    claims = Counter(str(path).lower() for each in short for path in set(each.values()))
    is_free = [all(claims[str(path).lower()] == 1 for path in each.values()) for each in short]
    return [each if free else outputs(name, name.name) for name, each, free in zip(names, short, is_free)]


@contextmanager
def reading() -> Iterator[None]:
    """Put a library's failure to read into our words."""
    try:
        yield
    except EavaeError:
        raise
    except MemoryError:
        raise EavaeError("It does not fit in memory.") from None
    except PermissionError:
        raise EavaeError("It cannot be read: permission is denied.") from None
    except Exception as error:  # decoders fail on damaged files in too many ways to list
        raise EavaeError("It cannot be read: it is damaged or cut off, or is not what its name says.") from error


def suffix_of(file: str | Path) -> str:
    return os.path.splitext(file)[1].lower()


def start_of(file: str | Path) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(START_BYTES)


def _format_of(file: str | Path) -> ModuleType:
    """By content first: files are often misnamed."""
    if not os.path.isfile(file):
        raise EavaeError("It is a broken link, or no regular file.")
    start, suffix = start_of(file), suffix_of(file)
    if suffix in RAW_PHOTOS:
        raise EavaeError("It is a camera's raw file, which cannot be read. Export it as TIFF.")
    if suffix in ARRAY_SUFFIXES:
        return arrays
    for name, signature in SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return _module(name)
    if suffix not in READABLE:
        raise EavaeError(f"It is not in a format that can be read: {FORMAT_NAMES}.")
    return _module("dicom" if suffix in DICOM_SUFFIXES else "pillow")


def _module(name: str) -> ModuleType:
    return import_module(f"{__package__}.{name}")


def _revised(stack: Stack, values: np.ndarray, kind: Kind) -> Stack:
    frames = [_with_pixels(frame, new, kind).as_stored() for frame, new in zip(stack.frames(), values, strict=True)]
    return replace(stack, frame=frames.__getitem__)


def _with_pixels(frame: Frame, values: np.ndarray, kind: Kind) -> Frame:
    dtype = frame.pixels.dtype
    if kind == "sd":  # a mark for missing data may need more than 32 bits
        dtype = np.dtype("f4") if frame.missing is None else np.result_type(dtype, "f4")
        return replace(frame, pixels=values.astype(dtype), is_inverted=False, alpha=None)
    if kind == "float":
        dtype = np.result_type(dtype, "f4")
    elif dtype.kind != "f":
        values = np.nan_to_num(values).round().clip(np.iinfo(dtype).min, frame.white or np.iinfo(dtype).max)
    return replace(frame, pixels=values.astype(dtype))
