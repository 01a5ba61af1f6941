"""Find a user's picture files, and read them with black at 0 and white at 1. One bad file spoils nothing else.

Contrast is the signal, so a picture is scaled by its format's range or by the user's, and never by its own values.
"""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.data.formats.frames import Frame, Stack
from pyro_eavae.data.formats.io import FORMAT_NAMES, READABLE, reading, start_of, suffix_of
from pyro_eavae.data.preparation import Scaling
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import is_our_output

log = logging.getLogger(__name__)

# Any other file is passed over if it is text, but for these, which only start as text.
NOT_READ = {".fits", ".fit", ".fts", ".nrrd", ".nhdr", ".mha", ".mhd", ".pam", ".pfm", ".hdr", ".eps", ".xpm", ".vtk"}
NOT_READ |= {".heic", ".heif", ".avif", ".jp2", ".nii", ".zip"}
CLUTTER = {".db", ".sqlite", ".ini", ".lnk", ".exe", ".dll", ".so", ".pyc", ".parquet", ".safetensors", ".ckpt", ".pth"}
CLUTTER |= {".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ppt", ".pptx", ".odt", ".ods", ".txt", ".csv", ".tsv", ".xml"}
CLUTTER_NAMES = {"__MACOSX", "@eaDir", "DICOMDIR"}
BINARY_BYTE = rb"[\0-\x08]"

WHITE_12, WHITE_16 = 2**12 - 1, 2**16 - 1
HIGHEST_FLOAT_WHITE = 2
NOISY_MEANS = (-0.5, 1.5)  # noise takes single floats anywhere, but not their mean
NOT_FINITE = "It has NaN or infinite values."


class AmbiguousRange(EavaeError):
    """The file does not say which value is white."""


class Picture(NamedTuple):
    """One frame: its pixels (C, H, W) from 0 to 1 and the frame as it was stored, or why there are none."""

    name: str
    pixels: Tensor | None
    error: EavaeError | None = None
    frame: Frame | None = None


def find_files(paths: Iterable[str | Path], without: str | Path | None = None) -> list[str]:
    """Named files, and the image files under named folders, in a fixed order. `without` is a subfolder to skip.

    Our own outputs, such as maps, are passed over, unless a named folder holds nothing else. Its sds then still are.
    """
    files: list[str] = []
    for path in map(str, paths):
        if not os.path.lexists(path):
            raise UsageError(f"{path} does not exist.")
        skipped = {os.path.realpath(without)} - {os.path.realpath(path)} if without else set()
        found = list(_walk(path, skipped)) if os.path.isdir(path) else [path]
        if not found:
            raise EavaeError(f"{path} holds no image files. They can be {FORMAT_NAMES}.")
        theirs = [file for file in found if not is_our_output(file)]
        if 0 < len(theirs) < len(found):
            log.info(f"Left out as outputs of pyro-eavae: {len(found) - len(theirs):,} of the files in {path}.")
        files += theirs or [file for file in found if file == path or not Path(file).stem.endswith(".sd")]
    return list(dict.fromkeys(files))


def path_below(root: Sequence[str], file: PurePath) -> Path:
    """A file's path without the parts of `root`. Files on two drives share none, and each drive becomes a folder."""
    drive = "".join(filter(str.isalnum, file.drive))
    return Path(*[drive, *file.parts[1:]][len(root) :])


def pictures_of(name: str, stacks: Iterable[Stack], scaling: Scaling) -> Iterator[Picture]:
    """Every frame, named `name[number]` unless it is alone. What cannot be read is a picture with an error."""
    counted = 0
    try:
        for stack in stacks:
            is_numbered = set(stack.layout.axes) - set("CSYX") or not stack.is_alone
            for number in range(len(stack)):
                yield _picture(f"{name}[{counted + number}]" if is_numbered else name, stack, number, scaling)
            counted += len(stack)
    except EavaeError as error:
        yield Picture(name, None, error)


def to_unit_range(frame: Frame, scaling: Scaling) -> Tensor:
    """A frame's pixels as float32, with black at 0 and white at 1. What is transparent or missing is black."""
    measured = frame.pixels if frame.missing is None else frame.pixels[~frame.missing]
    if not measured.size:
        return torch.zeros(frame.pixels.shape, dtype=torch.float32)
    least, most = float(measured.min()), float(measured.max())
    if not np.isfinite([least, most]).all():
        raise EavaeError(NOT_FINITE)
    values = f"Its values run from {least:g} to {most:g}"
    if scaling.stated and _is_meant_for(frame, scaling, least, most):
        low, high = scaling.stated
    else:
        low, high = 0, _white(frame, scaling, values, least, most, measured)
    if scaling.out_of_range == "refuse" and (least < low or most > high):
        raise EavaeError(
            f"{values}, outside the intensity range {low:g} to {high:g}. Widen --intensity-range, or give "
            "--out-of-range clip or keep."
        )
    unit = frame.pixels.astype("f8")
    unit = high - unit if frame.is_inverted else np.subtract(unit, low, out=unit)
    unit /= high - low
    if scaling.out_of_range == "clip":
        unit.clip(0, 1, out=unit)
    if frame.alpha is not None and not frame.is_premultiplied:
        unit *= frame.alpha.clip(0, 1)
    if frame.missing is not None:
        unit[frame.missing] = 0
    return torch.from_numpy(unit).float().contiguous()


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in visited:  # a link that loops
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        warn(f"The folder {folder} was left out: {error.strerror}.")
        return
    for name in names:
        if name.startswith(".") or name in CLUTTER_NAMES:
            continue
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            yield from _walk(path, visited | {real})
        elif _may_be_picture(path):
            yield path


def _may_be_picture(path: str) -> bool:
    suffix = suffix_of(path)
    if suffix in CLUTTER:
        return False
    if suffix in READABLE | NOT_READ or not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return True
    return re.search(BINARY_BYTE, start_of(path)) is not None


def _picture(name: str, stack: Stack, number: int, scaling: Scaling) -> Picture:
    frame = None
    try:
        with reading():
            frame = stack.frame(number)
            pixels = to_unit_range(frame, scaling)
    except EavaeError as error:
        return Picture(name, None, error, frame)
    is_grey = len(pixels) == 3 and pixels[0].equal(pixels[1]) and pixels[0].equal(pixels[2])
    return Picture(name, pixels[:1] if is_grey else pixels, None, frame)


def _is_meant_for(frame: Frame, scaling: Scaling, least: float, most: float) -> bool:
    """One range serves a mixed folder, so it passes over the files that it cannot describe."""
    assert scaling.stated
    (low, high), kind = scaling.stated, frame.pixels.dtype.kind
    if kind == "b":
        return False
    if kind == "f" and not frame.has_units:  # a range of whole counts is not meant for fractions of one count
        return not (least >= 0 and most <= 1 and high - low >= 255 and (frame.pixels % 1).any())
    if kind != "u" or frame.white is None or frame.white >= WHITE_16:
        return True
    if frame.white.bit_length() < scaling.from_bits:
        return False
    is_for_floats = high <= HIGHEST_FLOAT_WHITE < most
    return frame.has_units or (low >= 0 and high <= frame.white and not is_for_floats)


def _white(frame: Frame, scaling: Scaling, values: str, least: float, most: float, measured: np.ndarray) -> float:
    """White by the file alone."""
    ask = f"{values}, and it does not say which is white. Give --intensity-range LOW HIGH"
    if frame.pixels.dtype.kind == "f" and not frame.has_units:
        is_noisy = NOISY_MEANS[0] <= measured.mean(dtype="f8") <= NOISY_MEANS[1]
        if (least >= 0 and most <= 1) or (is_noisy and scaling.out_of_range != "refuse"):
            return 1
        raise AmbiguousRange(ask + (", or --out-of-range keep if noise took them past 0 and 1." if is_noisy else "."))
    if frame.white is None or least < 0 or most > frame.white:
        raise AmbiguousRange(ask + ".")
    if frame.white == WHITE_16 and 0 < most <= WHITE_12:
        raise AmbiguousRange(
            f"{values}: it could be 12 bits stored in 16, or a dark 16-bit image. Give --intensity-range 0 4095, "
            "or 0 65535."
        )
    return frame.white
