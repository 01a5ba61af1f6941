"""PGM and PPM files. They declare their white, and Pillow would rescale their values to 8 or 16 bits."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pyro_eavae.data.formats.frames import Frame, Layout, Metadata, Revision, Stack

GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
HEADER = re.compile(rb"P([2356])" + 3 * (GAP + rb"(\d+)") + rb"\s")
HEADER_BYTES = 2**16
GREY, AS_TEXT = (2, 5), (2, 3)  # by the digit after the P


def read(file: Path, _channels: int | None) -> Iterator[Stack]:
    header = _header(file)
    digit, width, height, white = map(int, header.groups())
    layout = Layout.interleaved(1, 1 if digit in GREY else 3, height, width)
    dtype = np.dtype("u1" if white < 256 else "u2")

    def frame(_number: int) -> Frame:
        if digit in AS_TEXT:
            values = np.array(re.sub(rb"#.*", b"", file.read_bytes()[header.end() :]).split(), "u2")
        else:
            values = np.fromfile(file, dtype.newbyteorder(">"), math.prod(layout.shape), offset=header.end())
        return Frame(layout.channels_first(values.astype(dtype).reshape(layout.shape)), white)

    yield Stack(layout, frame)


def write(path: Path, revision: Revision) -> None:
    """Always in the binary form, under the original's header and comments."""
    header, (stack,) = _header(revision.original), revision.stacks
    values = stack.layout.stored(stack.values())
    magic = b"P5" if int(header[1]) in GREY else b"P6"
    path.write_bytes(magic + header[0][2:] + values.astype(values.dtype.newbyteorder(">")).tobytes())


def metadata(file: Path) -> Metadata:
    return Metadata(texts={"header": _header(file)[0].decode("latin-1")})


def _header(file: Path) -> re.Match[bytes]:
    with file.open("rb") as stream:
        if header := HEADER.match(stream.read(HEADER_BYTES)):
            return header
    raise ValueError("no Netpbm header")
