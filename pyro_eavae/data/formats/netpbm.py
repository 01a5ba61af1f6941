"""PGM and PPM files. They declare their white, and Pillow would rescale their values to 8 or 16 bits."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pyro_eavae.data.formats.frames import Frame, Layout, Revision, Stack

NUMBER = rb"(?:\s|#[^\r\n]*[\r\n])+(\d+)"  # after any spaces and comments
HEADER = re.compile(rb"^P([2356])" + 3 * NUMBER + rb"\s")
GREY, AS_TEXT = (b"2", b"5"), (b"2", b"3")  # by the digit after the P


def read(file: Path, _channels: int | None) -> Iterator[Stack]:
    _, digit, width, height, white, body = HEADER.split(file.read_bytes(), maxsplit=1)
    layout = Layout.interleaved(1, 1 if digit in GREY else 3, int(height), int(width))
    dtype = np.min_scalar_type(int(white))
    if digit in AS_TEXT:
        values = np.array(re.sub(rb"#.*", b"", body).split(), "u2")
    else:
        values = np.frombuffer(body, dtype.newbyteorder(">"), math.prod(layout.shape))
    yield Stack(layout, lambda _: Frame(layout.channels_first(values.astype(dtype).reshape(layout.shape)), int(white)))


def write(path: Path, revision: Revision) -> None:
    """Always in the binary form, and without comments."""
    frame = revision.stacks[0].frame(0)
    channels, height, width = frame.pixels.shape
    header = f"P{5 if channels == 1 else 6}\n{width} {height}\n{frame.white}\n"
    path.write_bytes(header.encode() + frame.pixels.transpose(1, 2, 0).astype(f">u{frame.pixels.itemsize}").tobytes())
