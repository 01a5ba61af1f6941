"""TIFF files, with the axes that ImageJ, OME or tifffile gave them."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from pyro_eavae.data.arrays import SHORTEST_SIDE, array_layout
from pyro_eavae.data.frames import VALUE_LIMIT, Frame, Layout, Stack, check_size, stack_or_refusal
from pyro_eavae.errors import EavaeError

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PREVIEWS = {"thumbnail", "label", "macro", "overview"}  # as slide scanners name them
AS_STORED = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW}
JPEGS = {COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
SIGNS_OF_LOST_PAGES = ("corrupted", "invalid page offset", "invalid offset to page")

Series = Any  # tifffile's own annotations allow None and frames wherever a page is meant
Index = tuple[int | slice, ...]


def tiff_stacks(file: Path, channels: int | None) -> Iterator[Stack]:
    # Without `_multifile`, each file of an OME set would open the others, and give the pictures of them all.
    with _complaints() as complaints, tifffile.TiffFile(file, _multifile=False) as tiff:
        every = [level for series in tiff.series for level in _full_size(series)]
        pictures = [series for series in every if not _is_preview(series)] or every[:1]
        if len(pictures) > 1 and pictures[0].kind == "generic":  # tifffile has sorted the pages by shape
            pages = sorted((page for series in pictures for page in series), key=lambda page: page.treeindex)
            pictures = [tifffile.TiffPageSeries([page], kind="generic") for page in pages]
        for series in pictures:
            yield stack_or_refusal(partial(_stack, file, series, channels), "", is_alone=len(pictures) == 1)
        if any(sign in complaint for complaint in complaints for sign in SIGNS_OF_LOST_PAGES):
            raise EavaeError("It is cut off or damaged, so some of its pictures cannot be read.")


@contextmanager
def _complaints() -> Iterator[list[str]]:
    """tifffile logs what it finds wrong, and goes on with what is left."""
    complaints: list[str] = []
    thread, log = threading.get_ident(), logging.getLogger("tifffile")

    def keep(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            complaints.append(record.getMessage())
        return record.thread != thread

    log.addFilter(keep)
    try:
        yield complaints
    finally:
        log.removeFilter(keep)


def _full_size(series: Series) -> list[Series]:
    """In a plain file tifffile takes any page of half the size for a pyramid's level, marked as one or not."""
    if series.kind != "generic":
        return [series]
    return [level for level in series.levels if not level.keyframe.is_subifd or level is series]


def _is_preview(series: Series) -> bool:
    is_named_so = series.kind != "shaped" and series.name.lower() in PREVIEWS
    return series.keyframe.is_reduced or series.keyframe.is_mask or is_named_so


def _stack(file: Path, series: Series, channels: int | None) -> Stack:
    layout = _layout(series, channels)
    check_size(*layout.frame_shape)
    return Stack(layout, partial(_frame, series.keyframe, layout, _picker(file, series)))


def _layout(series: Series, channels: int | None) -> Layout:
    """A bare array that tifffile saved has no named axes, and is read as it would be from an `.npy`."""
    shape, axes = tuple(series.shape), series.axes
    if axes == "QQYX" and shape[1] >= SHORTEST_SIDE and channels != shape[1] and shape[3] >= min(shape[1:3]):
        return Layout(shape, axes)  # volumes
    if axes in ("QYX", "QQYX") and series.kind == "shaped":
        return array_layout(shape, channels)
    if not {"Y", "X"} <= set(axes):
        raise EavaeError(f"Its array of shape {shape} is no picture.")
    return Layout(shape, axes)


def _picker(file: Path, series: Series) -> Callable[[Index], np.ndarray]:
    """A function that indexes the series as an array, and reads no more of it than it must."""
    page = series.keyframe
    if series.dataoffset is not None and series.dataoffset + series.nbytes <= file.stat().st_size:
        dtype = series.dtype.newbyteorder(series.parent.byteorder)
        mapped = np.memmap(file, dtype, "r", series.dataoffset, series.shape)
        return lambda index: mapped[index].astype(series.dtype)
    if series.is_truncated:
        raise EavaeError("It is cut off or damaged, so its pictures cannot be read.")
    if page.size > VALUE_LIMIT and min(page.imagelength, page.imagewidth) < SHORTEST_SIDE:
        raise EavaeError(f"Its pages are past the limit of {VALUE_LIMIT // 10**6} million values.")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise EavaeError("Its compression cannot be read. Save it uncompressed, or with LZW or Deflate.")
    leading = next(axes for axes in range(series.ndim + 1) if math.prod(series.shape[:axes]) == len(series))
    numbers = np.arange(len(series)).reshape(series.shape[:leading])

    def pick(index: Index) -> np.ndarray:
        chosen = np.asarray(numbers[index[:leading]])
        pages = [series[int(number)] for number in chosen.flat]
        if any(page is None for page in pages):
            raise EavaeError("The file lists this picture, but does not hold it.")
        values = np.stack([page.asarray(maxworkers=1) for page in pages])
        return values.reshape(*chosen.shape, *series.shape[leading:])[(..., *index[leading:])]

    return pick


def _frame(page: Any, layout: Layout, pick: Callable[[Index], np.ndarray], number: int) -> Frame:
    frame = Frame.of(layout.channels_first(pick(layout.index(number))))
    if frame.pixels.dtype.kind == "u" and isinstance(page.bitspersample, int) and page.bitspersample < 32:
        frame = replace(frame, white=2**page.bitspersample - 1)
    if len(frame.pixels) == page.samplesperpixel:
        frame = _as_seen(_without_alpha(frame, page), page)
    frame = replace(
        frame, is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags
    )
    return frame.upright(page.tags.valueof("Orientation", 1))


def _without_alpha(frame: Frame, page: Any) -> Frame:
    """Extra samples are further channels, unless the file calls one alpha."""
    first_extra = page.samplesperpixel - len(page.extrasamples)
    for channel, meaning in enumerate(page.extrasamples, first_extra):
        if meaning != EXTRASAMPLE.UNSPECIFIED and channel:
            return frame.with_alpha(channel, is_premultiplied=meaning == EXTRASAMPLE.ASSOCALPHA)
    return frame


def _as_seen(frame: Frame, page: Any) -> Frame:
    """Palettes, inks and luma-chroma, as red, green and blue."""
    if page.photometric in AS_STORED or (page.photometric == PHOTOMETRIC.YCBCR and page.compression in JPEGS):
        return frame
    if page.photometric == PHOTOMETRIC.PALETTE:
        colours = Frame.of(_palette(page.colormap)[:, frame.pixels[0].astype("u2")])
        return replace(colours, opacity=frame.opacity)
    mode = {(PHOTOMETRIC.SEPARATED, 4): "CMYK", (PHOTOMETRIC.YCBCR, 3): "YCbCr"}.get(
        (page.photometric, len(frame.pixels))
    )
    if mode is None or frame.white != 255:
        raise EavaeError(
            f"Its colour space, {getattr(page.photometric, 'name', 'unknown')}, cannot be read. Save it as RGB."
        )
    image = Image.merge(mode, [Image.fromarray(channel) for channel in frame.pixels])
    return replace(frame, pixels=np.asarray(image.convert("RGB")).transpose(2, 0, 1))


def _palette(colours: np.ndarray) -> np.ndarray:
    """A palette has 16 bits. Most hold 8-bit colours: in the high byte, in the low one, or in both."""
    high, low = colours >> 8, colours & 255
    if not high.any():
        return low.astype("u1")
    return high.astype("u1") if ((low == 0) | (low == high)).all() else colours
