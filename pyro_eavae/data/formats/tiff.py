"""TIFF files, with the axes that ImageJ, OME or tifffile gave them. They also hold the floats of other formats.

An sd file has geometry and calibration alone, and each of its channels is a grey page, which any viewer opens.
"""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from PIL.ExifTags import IFD
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, PHOTOMETRIC, TiffWriter

from pyro_eavae.data.formats import ome
from pyro_eavae.data.formats.arrays import SHORTEST_SIDE, array_layout
from pyro_eavae.data.formats.frames import VALUE_LIMIT, Frame, Kind, Layout, Metadata, Revision, Stack
from pyro_eavae.data.formats.metadata import OF_THE_OLD_FILE, is_plain, plain_exif
from pyro_eavae.errors import EavaeError

# As slide scanners and Bio-Formats name a series.
PREVIEW = re.compile(r"(slide )?(thumbnail|label|macro|overview|preview)|(.*\W)?(thumbnail|label|macro|overview) image")
AS_STORED = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW}
JPEGS = {COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
HUGE_MARK, MARK_ROUNDING = 1e30, 1e-5  # the largest float, as a mark for no data, is often written with few digits

DESCRIPTION, ORIENTATION, COLOUR_MAP, ICC_PROFILE, GDAL_METADATA, NO_DATA = 270, 274, 320, 34675, 42112, 42113
# Beside plain text, only these tags are carried. The first are position, GeoTIFF's coordinates and GDAL's scale.
GEOMETRY_TAGS = {ORIENTATION, 286, 287, 33550, 33922, 34264, 34735, 34736, 34737, 50844, GDAL_METADATA, NO_DATA}
PICTURE_TAGS = {254, 297, 301, 318, 319, 33421, 33422, COLOUR_MAP, ICC_PROFILE}  # a page's role, and its colours
GEOMETRY_NOTES = re.compile(r"spacing|.?unit|finterval|fps|.origin|cf|c\d|PhysicalSize.*|TimeIncrement.*|pixel_?size")
PAGED_KINDS = {"generic", "uniform", "ome", "mmstack", "scanimage"}  # tifffile's series whose pages describe themselves
# Floats cannot index a palette, and a large sd is never dark.
NOT_FOR_KIND = {"float": PHOTOMETRIC.PALETTE, "sd": PHOTOMETRIC.MINISWHITE}
IMAGEJ_PICTURES = ("ROI", "Overlays", "Plot")

Series = Any  # tifffile's annotations allow None and frames wherever a page is meant
Page = Any
Tag = tuple[Any, ...]  # code, type, count, value, and whether it is for the first page only

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # what it finds wrong, we report as an error


class Block(NamedTuple):
    """New pages that take the tags of the original `page`.

    If there are `notes`, tifffile writes the description from them. Otherwise that of `page` is copied.
    """

    page: Page
    values: np.ndarray
    notes: dict[str, Any] | None = None
    is_planar: bool = False


def read(file: Path, channels: int | None) -> Iterator[Stack]:
    with _open_tiff(file) as tiff:
        pictures = _pictures_of(tiff)
        for series in pictures:
            layout = _layout(series, channels)
            yield Stack(layout, partial(_frame, series, layout), is_alone=len(pictures) == 1)
        if _is_cut_off(tiff):
            raise EavaeError("It is cut off or damaged, so some of its pictures cannot be read.")


def _open_tiff(file: Path) -> Any:
    """Without `_multifile`, each file of an OME set would open the others, and give the pictures of them all.

    Of a ScanImage file that is no BigTIFF, tifffile would guess where the pages lie, and miss the last.
    """
    with file.open("rb") as stream:
        is_bigtiff = b"+" in stream.read(4)
    return tifffile.TiffFile(file, _multifile=False, is_scanimage=None if is_bigtiff else False)


def _pictures_of(tiff: Any) -> list[Series]:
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


def _picked(series: Series, index: tuple[int | slice, ...]) -> np.ndarray:
    """Index the series as an array, and read no more of it than that."""
    page, tiff = series.keyframe, series.parent
    if series.dataoffset is not None:  # it is uncompressed and in one piece, and may have no page but the first
        dtype = series.dtype.newbyteorder(tiff.byteorder)
        return tiff.filehandle.memmap_array(dtype, series.shape, series.dataoffset)[index].astype(series.dtype)
    if page.size > VALUE_LIMIT and min(page.imagelength, page.imagewidth) < SHORTEST_SIDE:
        raise EavaeError(f"Its pages are past the limit of {VALUE_LIMIT // 10**6} million values.")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise EavaeError("Its compression cannot be read. Save it uncompressed, or with LZW or Deflate.")
    leading = next(axes for axes in range(series.ndim + 1) if math.prod(series.shape[:axes]) == len(series))
    chosen = np.asarray(np.arange(len(series)).reshape(series.shape[:leading])[index[:leading]])
    pages = [series[int(number)] for number in chosen.flat]
    if any(page is None for page in pages):
        raise EavaeError("The file lists this picture, but does not hold it.")
    values = np.stack([page.asarray(maxworkers=1) for page in pages])
    return values.reshape(*chosen.shape, *series.shape[leading:])[(..., *index[leading:])]


def _frame(series: Series, layout: Layout, number: int) -> Frame:
    page, samples = series.keyframe, layout.channels_first(_picked(series, layout.index(number)))
    frame = Frame.of(samples)
    if samples.dtype.kind == "u" and isinstance(page.bitspersample, int) and page.bitspersample < 32:
        frame = replace(frame, white=2**page.bitspersample - 1)
    if len(samples) == page.samplesperpixel and (channel := _alpha_channel(page)):
        frame = frame.split_alpha(channel, is_premultiplied=page.extrasamples[channel] == EXTRASAMPLE.ASSOCALPHA)
    if len(samples) == page.samplesperpixel and _needs_conversion(page):
        frame = replace(Frame.of(_as_rgb(frame, page)), alpha=frame.alpha, is_premultiplied=frame.is_premultiplied)
    elif (mark := _no_data(page)) is not None:
        rounding = MARK_ROUNDING if abs(mark) > HUGE_MARK else 0
        missing = np.isclose(frame.pixels, mark, rtol=rounding, atol=0, equal_nan=True)
        frame = replace(frame, missing=missing, is_read_otherwise=bool(mark and missing.any()))
    elif page.photometric == PHOTOMETRIC.PALETTE:
        shown = _palette(page.colormap)[:, samples.astype("u2")]
        frame = replace(frame, is_read_otherwise=bool((shown != samples).any()))
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags
    return replace(frame, is_inverted=is_inverted).upright(page.tags.valueof(ORIENTATION, 1))


def _alpha_channel(page: Page) -> int:
    """Counted from the end, or 0 if there is none. Extra samples are further channels, unless one is called alpha.

    tifffile calls the last of any four channels alpha, unasked. So from tifffile, that says nothing.
    """
    is_rgba = page.samplesperpixel == 4 and page.extrasamples == (EXTRASAMPLE.UNASSALPHA,)
    if is_rgba and page.software.startswith("tifffile"):
        return 0
    meanings = enumerate(page.extrasamples, -len(page.extrasamples))
    return next((channel for channel, meaning in meanings if meaning and channel > -page.samplesperpixel), 0)


def _no_data(page: Page) -> float | None:
    """GDAL's mark for a pixel without data."""
    return float(text.replace(",", ".")) if (text := page.tags.valueof(NO_DATA)) else None


def _needs_conversion(page: Page) -> bool:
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


def write(path: Path, revision: Revision) -> None:
    kind, is_sd = revision.kind, revision.kind == "sd"
    with _open_tiff(revision.original) as old:
        pictures = _pictures_of(old)
        blocks = [block for each, stack in zip(pictures, revision.stacks) for block in _blocks(each, stack, revision)]
        masks = [page for each in old.series if each.keyframe.is_mask and not each.keyframe.is_reduced for page in each]
        blocks += [] if is_sd else [Block(page.aspage(), page.asarray()) for page in masks]
        blocks.sort(key=lambda block: block.page.treeindex)
        exif, dtype = Image.Exif(), np.result_type(*{block.values.dtype for block in blocks})
        if not is_sd and not old.is_bigtiff and any(code in old.pages.first.tags for code in (IFD.Exif, IFD.GPSInfo)):
            old.filehandle.seek(0)
            exif.load_from_fp(old.filehandle)
        flavour = {"imagej": pictures[0].kind == "imagej", "ome": is_sd and pictures[0].kind == "ome"}
        with TiffWriter(path, byteorder="<", bigtiff=old.is_bigtiff, **flavour) as new:
            pointers = _write_exif(new, plain_exif(exif))
            for block in blocks:
                options, tags = _encoding(block, kind, dtype), [*_tags(block, kind), *pointers]
                if old.is_ome and block is blocks[0] and not block.notes:  # OME finds its pages by their number
                    float_type = None if kind == "same" else "double" if dtype.itemsize == 8 else "float"
                    pages = [each.page.index for each in blocks]
                    options["description"] = ome.revised(old.ome_metadata, pages, float_type, revision.recipe)
                new.write(**options, metadata=block.notes, extratags=tags, software=False)
                pointers = []


def write_floats(path: Path, revision: Revision, metadata: Metadata) -> None:
    """The floats, or the sds, of a picture whose format cannot hold them."""
    (stack,), is_sd = revision.stacks, revision.kind == "sd"
    frames, metadata = stack.frames(), Metadata(metadata.geometry, metadata.dpi) if is_sd else metadata
    has_alpha = all(frame.alpha is not None for frame in frames)
    values = np.stack([frame.samples() if has_alpha else frame.pixels for frame in frames], dtype="f4")
    layout = stack.layout.planar(values.shape[1]) if is_sd else Layout.interleaved(*values.shape)
    exif, grey = metadata.exif or Image.Exif(), "miniswhite" if frames[0].is_inverted else "minisblack"
    tags: list[Tag] = [(code, "s", 0, text, True) for code, text in exif.items() if isinstance(text, bytes)]
    with TiffWriter(path, byteorder="<", ome=False) as tiff:
        tags += [(ORIENTATION, "H", 1, frames[0].orientation, False), *_write_exif(tiff, exif)]
        tiff.write(
            layout.stored(values),
            photometric="rgb" if len(frames[0].pixels) == 3 and not is_sd else grey,
            planarconfig="contig" if "S" in layout.axes else None,
            extrasamples=["unassalpha"] if has_alpha else None,
            resolution=metadata.dpi,
            iccprofile=metadata.icc_profile,
            description=exif.get(DESCRIPTION),
            extratags=[tag for tag in tags if tag[0] != DESCRIPTION],
            metadata={"axes": layout.axes, "original": metadata.geometry | metadata.texts},
            software=False,
        )


def _blocks(series: Series, stack: Stack, revision: Revision) -> list[Block]:
    page, kind, layout = series.keyframe, revision.kind, stack.layout
    frames = np.stack([_samples(frame, series, kind) for frame in stack.frames()])
    # ImageJ has no colour floats, but channels.
    is_planar = kind == "sd" or (series.kind == "imagej" and kind == "float")
    if is_planar or _needs_conversion(page):
        layout = layout.planar(frames.shape[1]) if is_planar else Layout.interleaved(*frames.shape)
    elif series.kind in PAGED_KINDS:
        pages = layout.stored(frames).reshape(-1, *page.shape)
        return [Block(old.aspage(), new) for old, new in zip(series, pages, strict=True)]
    axes = series.axes if layout is stack.layout and kind != "sd" else layout.axes
    axes = axes.replace("I", "Z") if series.kind == "imagej" else axes  # as ImageJ takes a plain stack
    return [Block(page, layout.stored(frames), _notes(series, revision) | {"axes": axes}, is_planar)]


def _notes(series: Series, revision: Revision) -> dict[str, Any]:
    """What ImageJ, OME or the user's program said of a series, as far as it holds for the new values."""
    tiff, notes = series.parent, {}
    if series.kind == "imagej":
        notes = {key: value for key, value in tiff.imagej_metadata.items() if key not in IMAGEJ_PICTURES}
        if revision.kind != "same" and "cf" in notes:  # `_samples` has applied a linear calibration. A curved one goes.
            linear = {"cf": 0, "c0": 0.0, "c1": 1.0, "vunit": notes.get("vunit", "")} if notes["cf"] == 0 else {}
            notes = {key: notes[key] for key in notes if not re.fullmatch(r"cf|c\d|vunit|min|max", key)} | linear
    elif series.kind == "shaped":
        notes = tiff.shaped_metadata[tiff.series.index(series)]
    elif tiff.is_ome:
        notes = ome.pixel_attributes(tiff.ome_metadata, tiff.series.index(series) if series.kind == "ome" else 0)
    if revision.kind != "sd":
        return {
            key: value for key, value in notes.items() if key not in ("shape", "truncated") and is_plain(str(value))
        }
    name = {"UUID": ome.renewed_uuid(tiff.ome_metadata, revision.recipe)} if tiff.is_ome else {}
    return {key: value for key, value in notes.items() if GEOMETRY_NOTES.fullmatch(key)} | name


def _samples(frame: Frame, series: Series, kind: Kind) -> np.ndarray:
    pixels, notes = frame.pixels, series.parent.imagej_metadata if series.kind == "imagej" else {}
    if kind != "same" and notes.get("cf") == 0:  # ImageJ applies no calibration to floats, so it is applied here
        pixels = pixels * abs(notes["c1"]) if kind == "sd" else pixels * notes["c1"] + notes["c0"]
    if frame.missing is not None and (mark := _no_data(series.keyframe)) is not None:
        if pixels.dtype.kind in "iu":  # a pixel with data must not be rounded onto the mark
            pixels = np.where(pixels == mark, mark + (1 if mark <= 0 else -1), pixels)
        pixels = np.where(frame.missing, mark, pixels).astype(frame.pixels.dtype)
    return replace(frame, pixels=pixels).samples(_alpha_channel(series.keyframe))


def _encoding(block: Block, kind: Kind, widest: np.dtype) -> dict[str, Any]:
    """The old page's way of storing pixels, as far as it suits the new ones. Any compression becomes Deflate."""
    page, values, notes, is_planar = block
    photometric = page.tags.valueof("PhotometricInterpretation", PHOTOMETRIC.MINISBLACK)
    is_converted = _needs_conversion(page) and not page.is_mask
    if is_converted or photometric == PHOTOMETRIC.YCBCR:
        photometric = PHOTOMETRIC.RGB
    if photometric == NOT_FOR_KIND.get(kind) or (is_planar and photometric != PHOTOMETRIC.MINISWHITE):
        photometric = PHOTOMETRIC.MINISBLACK
    options = {
        "data": values.astype(widest) if page.parent.is_ome and kind == "float" else values,  # OME gets one type
        "photometric": photometric,
        "colormap": page.colormap if photometric == PHOTOMETRIC.PALETTE else None,
        "compression": None if page.compression == COMPRESSION.NONE else "zlib",
    }
    if "XResolution" in page.tags:
        options |= {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
    if not is_planar and (is_converted or page.samplesperpixel > 1):
        options |= {"planarconfig": "contig" if is_converted else page.planarconfig, "extrasamples": page.extrasamples}
    has_text = page.description != page.shaped_description and page.parent.series[0].kind in {*PAGED_KINDS, "shaped"}
    if notes and kind != "sd" and has_text and not page.is_ome and is_plain(page.description):
        options["description"] = page.description.encode()
    if values.dtype.kind == "u" and not is_converted and (bits := page.bitspersample) in range(2, 8 * values.itemsize):
        options |= {"bitspersample": bits, "compression": None}  # tifffile packs 12 bits only without compression
    return options


def _tags(block: Block, kind: Kind) -> Iterator[Tag]:
    """Those of the old page's tags that are carried. Texts go byte for byte, whatever their encoding."""
    page, is_palette = block.page, block.page.photometric == PHOTOMETRIC.PALETTE
    untrue = {*OF_THE_OLD_FILE, *([DESCRIPTION] if block.notes or page.is_ome else [])}
    untrue |= {COLOUR_MAP} if is_palette and (kind == "same" or _needs_conversion(page)) else set()
    untrue |= {NO_DATA, *([] if is_palette else [ICC_PROFILE])} if _needs_conversion(page) else set()
    for tag in page.tags.values():
        is_of_picture = tag.code in PICTURE_TAGS or tag.dtype == DATATYPE.ASCII
        if (tag.code in GEOMETRY_TAGS or (is_of_picture and kind != "sd")) and tag.code not in untrue:
            code, dtype, count, content, _ = tag.astuple()
            if code == GDAL_METADATA:  # its statistics are of the old pixels, and an sd has a scale but no offset
                unwanted = rb'(?![^>]*role="(scale|unittype)")' if kind == "sd" else rb'[^>]*name="STATISTICS_'
                content = re.sub(rb"<Item " + unwanted + rb"[^<]*</Item>", b"", content)
            if dtype != DATATYPE.ASCII or is_plain(content.decode("latin-1")):
                yield code, dtype, count, content if dtype == DATATYPE.ASCII else tag.value, False


def _write_exif(tiff: TiffWriter, exif: Image.Exif) -> list[Tag]:
    """tifffile writes no EXIF directories, so Pillow does. It returns the tags that point to them."""
    pointers: list[Tag] = []
    for name, code in (("ExifTag", IFD.Exif), ("GPSTag", IFD.GPSInfo)):
        if code in exif:
            directory = ImageFileDirectory_v2(prefix=b"II", group=code)
            directory.update(exif[code])
            tiff.filehandle.write(directory.tobytes(offset := tiff.filehandle.tell()))
            pointers.append((name, "I", 1, offset, True))
    return pointers
