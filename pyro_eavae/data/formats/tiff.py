"""Read TIFF files, with the axes that ImageJ, OME or tifffile gave them."""

import logging
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from pyro_eavae.data.formats.arrays import SHORTEST_SIDE, array_layout
from pyro_eavae.data.formats.frames import VALUE_LIMIT, Frame, Layout, Stack
from pyro_eavae.errors import EavaeError

# As slide scanners and Bio-Formats name a series.
PREVIEW = re.compile(r"(slide )?(thumbnail|label|macro|overview|preview)|(.*\W)?(thumbnail|label|macro|overview) image")
AS_STORED = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW}
JPEGS = {COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
ORIENTATION, NO_DATA = 274, 42113
HUGE_MARK, MARK_ROUNDING = 1e30, 1e-5  # the largest float, as a mark for no data, is often written with few digits

Series = Any  # tifffile's annotations allow None and frames wherever a page is meant
Page = Any
Index = tuple[int | slice, ...]

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # what it finds wrong, we report as an error


def read(file: Path, channels: int | None) -> Iterator[Stack]:
    with open_tiff(file) as tiff:
        pictures = pictures_of(tiff)
        for series in pictures:
            yield replace(_stack(file, series, channels), is_alone=len(pictures) == 1)
        if _is_cut_off(tiff):
            raise EavaeError("It is cut off or damaged, so some of its pictures cannot be read.")


def open_tiff(file: Path) -> Any:
    """Without `_multifile`, each file of an OME set would open the others, and give the pictures of them all.

    Of a ScanImage file that is no BigTIFF, tifffile would guess where the pages lie, and miss the last.
    """
    with file.open("rb") as stream:
        is_bigtiff = b"+" in stream.read(4)
    return tifffile.TiffFile(file, _multifile=False, is_scanimage=None if is_bigtiff else False)


def pictures_of(tiff: Any) -> list[Series]:
    every = [level for series in tiff.series for level in _full_size(series)]
    pictures = [series for series in every if not _is_preview(series)] or every[:1]
    if len(pictures) > 1 and pictures[0].kind == "generic":  # tifffile has sorted the pages by shape
        pages = sorted((page for series in pictures for page in series), key=lambda page: page.treeindex)
        return [tifffile.TiffPageSeries([page], kind="generic") for page in pages]
    return pictures


def _full_size(series: Series) -> list[Series]:
    """In a plain file tifffile takes any page of half the size for a pyramid's level, marked as one or not."""
    if series.kind != "generic":
        return [series]
    return [level for level in series.levels if not level.keyframe.is_subifd or level is series]


def _is_preview(series: Series) -> bool:
    is_named_so = series.kind != "shaped" and bool(PREVIEW.fullmatch(series.name.lower()))
    return series.keyframe.is_reduced or series.keyframe.is_mask or is_named_so


def _is_cut_off(tiff: Any) -> bool:
    """Whether the last page that was found points to another, or ImageJ counts more images than there are."""
    if not tiff.pages:
        return True
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    points_on = tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize)
    lacks_images = tiff.series[0].kind == "generic" and (tiff.imagej_metadata or {}).get("images", 1) > len(tiff.pages)
    return points_on or lacks_images


def _stack(file: Path, series: Series, channels: int | None) -> Stack:
    layout, pick = _layout(series, channels), _picker(file, series)
    return Stack(layout, lambda number: _frame(series.keyframe, layout.channels_first(pick(layout.index(number)))))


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


def _frame(page: Page, samples: np.ndarray) -> Frame:
    frame = Frame.of(samples)
    if samples.dtype.kind == "u" and isinstance(page.bitspersample, int) and page.bitspersample < 32:
        frame = replace(frame, white=2**page.bitspersample - 1)
    if len(samples) == page.samplesperpixel and (channel := alpha_channel(page)):
        frame = frame.split_alpha(channel, is_premultiplied=page.extrasamples[channel] == EXTRASAMPLE.ASSOCALPHA)
    if len(samples) == page.samplesperpixel and needs_conversion(page):
        frame = replace(Frame.of(_as_rgb(frame, page)), alpha=frame.alpha, is_premultiplied=frame.is_premultiplied)
    elif (mark := no_data(page)) is not None:
        rounding = MARK_ROUNDING if abs(mark) > HUGE_MARK else 0
        missing = np.isclose(frame.pixels, mark, rtol=rounding, atol=0, equal_nan=True)
        frame = replace(frame, missing=missing, is_read_otherwise=bool(mark and missing.any()))
    elif page.photometric == PHOTOMETRIC.PALETTE:
        shown = _palette(page.colormap)[:, samples.astype("u2")]
        frame = replace(frame, is_read_otherwise=bool((shown != samples).any()))
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags
    return replace(frame, is_inverted=is_inverted).upright(page.tags.valueof(ORIENTATION, 1))


def alpha_channel(page: Page) -> int:
    """Counted from the end, or 0 if there is none. Extra samples are further channels, unless one is called alpha.

    tifffile calls the last of any four channels alpha, unasked. So from tifffile, that says nothing.
    """
    is_rgba = page.samplesperpixel == 4 and page.extrasamples == (EXTRASAMPLE.UNASSALPHA,)
    if is_rgba and page.software.startswith("tifffile"):
        return 0
    meanings = enumerate(page.extrasamples, -len(page.extrasamples))
    return next((channel for channel, meaning in meanings if meaning and channel > -page.samplesperpixel), 0)


def no_data(page: Page) -> float | None:
    """GDAL's mark for a pixel without data."""
    return float(text.replace(",", ".")) if (text := page.tags.valueof(NO_DATA)) else None


def needs_conversion(page: Page) -> bool:
    """A microscope's palette is only a lookup table for display, and the indices are the measurement."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        return not (page.parent.is_imagej or page.parent.is_ome)
    is_decoded_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression in JPEGS
    return page.photometric not in AS_STORED and not is_decoded_to_rgb


def _as_rgb(frame: Frame, page: Page) -> np.ndarray:
    """A palette, inks, luma and chroma, or CIELAB, as red, green and blue. Extra bands follow them."""
    colours, extra = np.split(frame.pixels, [page.samplesperpixel - len(page.extrasamples)])
    match page.photometric, len(colours), frame.white:
        case PHOTOMETRIC.PALETTE, 1, _:
            rgb = _palette(page.colormap)[:, colours[0].astype("u2")]
        case PHOTOMETRIC.SEPARATED, 4, 255 | 65535 as white:
            rgb = ((white - colours[:3]) * (1 - colours[3] / white)).round().astype(colours.dtype)
        case PHOTOMETRIC.YCBCR, 3, 255:
            rgb = np.moveaxis(np.array(Image.merge("YCbCr", [*map(Image.fromarray, colours)]).convert("RGB")), 2, 0)
        case PHOTOMETRIC.CIELAB | PHOTOMETRIC.ICCLAB, 3, 255 | 65535 as white:
            rgb = _lab_as_rgb(colours, white, is_signed=page.photometric == PHOTOMETRIC.CIELAB)
        case _:
            name = getattr(page.photometric, "name", "unknown")
            raise EavaeError(f"Its colour space, {name}, cannot be read. Save it as RGB.")
    return np.concatenate([rgb, extra]) if len(extra) else rgb


def _palette(colours: np.ndarray) -> np.ndarray:
    """A palette has 16 bits. Most hold 8-bit colours: in the high byte, in the low one, or in both."""
    high, low = colours >> 8, colours & 255
    if not high.any():
        return low.astype("u1")
    return high.astype("u1") if ((low == 0) | (low == high)).all() else colours


def _lab_as_rgb(stored: np.ndarray, white: int, is_signed: bool) -> np.ndarray:
    """L* runs from 0 to 100, and a* and b* from −128 to 128. The white point is D50, as in Photoshop and libtiff."""
    chroma = stored[1:].view(f"i{stored.itemsize}") if is_signed else stored[1:] - (white + 1) / 2
    lab = np.dstack([stored[0] * (100 / white), *(chroma * (256 / (white + 1)))])
    profiles = imagecodecs.cms_profile("lab4"), imagecodecs.cms_profile("srgb")
    rgb = imagecodecs.cms_transform(lab, *profiles, colorspace="lab", outcolorspace="rgb", outdtype="f4")
    return (rgb.clip(0, 1) * white).round().astype(stored.dtype).transpose(2, 0, 1)
