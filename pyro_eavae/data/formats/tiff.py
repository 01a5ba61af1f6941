"""TIFF files, with the axes that ImageJ, OME or tifffile gave them. They are written back with their own tags."""

import json
import logging
import math
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffWriter

from pyro_eavae.data.formats.arrays import SHORTEST_SIDE, array_layout
from pyro_eavae.data.formats.frames import VALUE_LIMIT, Frame, Kind, Layout, Metadata, Revision, Stack
from pyro_eavae.errors import EavaeError

PREVIEWS = {"thumbnail", "label", "macro", "overview"}  # as slide scanners name them
AS_STORED = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW}
JPEGS = {COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
# tifffile's kinds of series whose tags can be copied. Other makers' tags point to blocks elsewhere in the file.
COPIED_KINDS = {"generic", "uniform", "shaped", "imagej", "ome", "mmstack", "scanimage"}
DESCRIPTION, ORIENTATION, COLOUR_MAP, ICC_PROFILE, GDAL_METADATA, NO_DATA = 270, 274, 320, 34675, 42112, 42113
FIRST_PRIVATE_TAG = 32768
HUGE_MARK, MARK_ROUNDING = 1e30, 1e-5  # the largest float, as a mark for no data, is often written with few digits
# The tags that tifffile writes itself, the resolution among them, and those of the old JPEG and YCbCr encoding.
ENCODING_TAGS = tifffile.TIFF.TAG_FILTERED | {282, 283, 296, 347, *range(512, 533)}
VALUE_RANGE_TAGS = {280, 281, 340, 341}
FIRST_PAGE_TAGS = {DESCRIPTION, 50838, 50839}  # the last two hold ImageJ's labels and lookup tables
# Floats cannot index a palette, and a large sd is never dark.
NOT_FOR_KIND = {"own": (), "float": (PHOTOMETRIC.PALETTE,), "sd": (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE)}
EXIF_DIRECTORIES = {"ExifTag": ExifTags.IFD.Exif, "GPSTag": ExifTags.IFD.GPSInfo}

Series = Any  # tifffile's own annotations allow None and frames wherever a page is meant
Page = Any
Index = tuple[int | slice, ...]
Tag = tuple[Any, ...]  # code, type, count, value, and whether it is for the first page only

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # what it finds wrong, we report as an error


def read(file: Path, channels: int | None) -> Iterator[Stack]:
    with _open(file) as tiff:
        pictures = _pictures(tiff)
        for series in pictures:
            yield replace(_stack(file, series, channels), is_alone=len(pictures) == 1)
        if _is_cut_off(tiff):
            raise EavaeError("It is cut off or damaged, so some of its pictures cannot be read.")


def _open(file: Path) -> Any:
    """Without `_multifile`, each file of an OME set would open the others, and give the pictures of them all.

    Of a ScanImage file that is no BigTIFF, tifffile would guess where the pages lie, and miss the last.
    """
    with file.open("rb") as stream:
        is_bigtiff = b"+" in stream.read(4)
    return tifffile.TiffFile(file, _multifile=False, is_scanimage=None if is_bigtiff else False)


def _pictures(tiff: Any) -> list[Series]:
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
    is_named_so = series.kind != "shaped" and series.name.lower() in PREVIEWS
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
    """Counted from the end, or 0 if there is none. Extra samples are further channels, unless one is called alpha."""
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


class Block(NamedTuple):
    """The new `values` of one or more pages, which take the tags of `page`. With `axes`, they describe themselves."""

    page: Page
    values: np.ndarray
    axes: str = ""


def write(path: Path, revision: Revision) -> list[str]:
    """Each page keeps its place and its tags, so whatever describes the file as a whole still holds."""
    kind = revision.kind
    with _open(revision.original) as old, _create(path, byteorder=old.byteorder, bigtiff=old.is_bigtiff) as new:
        pictures = _pictures(old)
        blocks = [block for series, stack in zip(pictures, revision.stacks) for block in _blocks(series, stack, kind)]
        for series in old.series:  # masks stay, and so do OME's previews, because it finds pages by their number
            if series not in pictures and (series.keyframe.is_mask or old.is_ome and _is_preview(series)):
                blocks += [Block(page.aspage(), page.asarray()) for page in series]
        if old.is_ome and kind != "own":  # its description is given one type for all
            dtype = np.result_type(*{block.values.dtype for block in blocks})
            blocks = [block._replace(values=block.values.astype(dtype, copy=False)) for block in blocks]
        exif = Image.Exif()
        if _has_exif(old) and not old.is_bigtiff:
            old.filehandle.seek(0)
            exif.load_from_fp(old.filehandle)
        pointers, lost = _write_exif(new, exif)
        for page, values, axes in sorted(blocks, key=lambda block: block.page.treeindex):
            tags = [*_tags(page, values.dtype, kind), *(pointers if page.index == 0 else [])]
            tags = [tag for tag in tags if not (axes and tag[0] == DESCRIPTION)]
            new.write(**_encoding(page, values, kind), **_descriptions(page, axes), extratags=tags)
        return lost + sorted({loss for series in old.series for loss in _losses(series, kind)})


def write_floats(path: Path, revision: Revision, metadata: Metadata) -> list[str]:
    """The floats of a picture whose own format cannot hold them."""
    frames = revision.stacks[0].frames()
    has_alpha = revision.kind == "float" and all(frame.alpha is not None for frame in frames)
    values = np.stack([frame.samples() if has_alpha else frame.pixels for frame in frames], dtype="f4")
    layout, exif = Layout.interleaved(*values.shape), metadata.exif or Image.Exif()
    # Pillow has read each text as Latin-1, so this gives back the bytes that were in the file.
    texts = {code: text.encode("latin-1") for code, text in exif.items() if isinstance(text, str)}
    description = texts.pop(DESCRIPTION, None)  # as an extra tag, it would give way to tifffile's own description
    tags: list[Tag] = [(code, "s", 0, text, True) for code, text in texts.items()]
    tags += [(ORIENTATION, "H", 1, exif[ORIENTATION], False)] if ORIENTATION in exif else []
    grey = "miniswhite" if frames[0].is_inverted else "minisblack"
    with _create(path) as tiff:
        pointers, lost = _write_exif(tiff, exif)
        tiff.write(
            layout.stored(values),
            photometric="rgb" if len(frames[0].pixels) == 3 else grey,
            planarconfig="contig" if "S" in layout.axes else None,
            extrasamples=["unassalpha"] if has_alpha else None,
            resolution=metadata.dpi,
            iccprofile=metadata.icc_profile,
            description=description,
            extratags=tags + pointers,
            metadata={"axes": layout.axes, "original": metadata.notes},
            software=False,
        )
    return lost + (list(metadata.lost) if revision.kind == "float" else [])  # an sd's picture still has them


def _create(path: Path, **options: Any) -> TiffWriter:
    """If the name has `.ome.` in it, tifffile would write a description of its own over the one that is carried."""
    return TiffWriter(path, ome=False, **options)


def _blocks(series: Series, stack: Stack, kind: Kind) -> list[Block]:
    page, is_converted = series.keyframe, _needs_conversion(series.keyframe)
    frames = np.stack([_samples(frame, page, kind) for frame in stack.frames()])
    layout = Layout.interleaved(*frames.shape) if is_converted else stack.layout
    values = layout.stored(frames)
    if series.kind not in COPIED_KINDS or (is_converted and series.kind == "shaped"):
        return [Block(page, values, layout.axes)]
    pages = values.reshape(-1, *(values.shape[-3:] if is_converted else page.shape))
    if series.kind in ("imagej", "shaped"):  # these are read as one unbroken block
        return [Block(page, pages)]
    return [Block(old.aspage(), new) for old, new in zip(series, pages, strict=True)]


def _losses(series: Series, kind: Kind) -> Iterator[str]:
    page, tiff = series.keyframe, series.parent
    if series.levels[-1].keyframe.is_reduced or (series.is_pyramidal and series.kind != "generic"):
        yield "its thumbnails and reduced copies"
    if _needs_conversion(page) and not page.is_mask:
        yield f"its colour space, {page.photometric.name} (it is now RGB)"
    if series.kind not in COPIED_KINDS:
        yield f"its {series.kind.upper()} metadata"
    if tiff.is_micromanager or tiff.is_scanimage:  # it lies outside the pages, whose tags stay
        yield f"{'Micro-Manager' if tiff.is_micromanager else 'ScanImage'}'s file header"
    if _has_exif(tiff) and tiff.is_bigtiff:  # Pillow cannot read it there
        yield "its EXIF"
    if kind != "own" and (tiff.imagej_metadata or {}).get("cf"):
        yield "ImageJ's curved value calibration (the floats are uncalibrated)"


def _samples(frame: Frame, page: Page, kind: Kind) -> np.ndarray:
    pixels, notes = frame.pixels, page.parent.imagej_metadata or {}
    if kind != "own" and notes.get("cf") == 0:  # ImageJ applies no calibration to floats, so it is applied here
        pixels = pixels * abs(notes["c1"]) if kind == "sd" else pixels * notes["c1"] + notes["c0"]
    if frame.missing is not None and (mark := _no_data(page)) is not None:
        if pixels.dtype.kind in "iu":  # a pixel with data must not be rounded onto the mark
            pixels = np.where(pixels == mark, mark + (1 if mark <= 0 else -1), pixels)
        pixels = np.where(frame.missing, mark, pixels).astype(frame.pixels.dtype)
    return replace(frame, pixels=pixels).samples(_alpha_channel(page))


def _encoding(page: Page, values: np.ndarray, kind: Kind) -> dict[str, Any]:
    """The old page's way of storing pixels, as far as it suits the new ones. Any compression becomes Deflate."""
    photometric = page.tags.valueof("PhotometricInterpretation", PHOTOMETRIC.MINISBLACK)
    is_converted = _needs_conversion(page) and not page.is_mask
    if is_converted or photometric == PHOTOMETRIC.YCBCR:
        photometric = PHOTOMETRIC.RGB
    elif photometric in NOT_FOR_KIND[kind]:
        photometric = PHOTOMETRIC.MINISBLACK
    options = {
        "data": values,
        "photometric": photometric,
        "planarconfig": "contig" if is_converted else page.planarconfig if page.samplesperpixel > 1 else None,
        "extrasamples": page.extrasamples or None,
        "colormap": page.colormap if photometric == PHOTOMETRIC.PALETTE else None,
        "compression": None if page.compression == COMPRESSION.NONE else "zlib",
        "resolution": page.resolution if "XResolution" in page.tags else None,
        "resolutionunit": page.resolutionunit if "XResolution" in page.tags else None,
        "truncate": '"truncated": true' in (page.shaped_description or ""),
        "software": False,
    }
    if values.dtype.kind == "u" and not is_converted and (bits := page.bitspersample) in range(2, 8 * values.itemsize):
        # Depths such as 12 bits are packed here, because tifffile garbles them in a big-endian file.
        *_, height, width, samples = page.shaped
        planes = values.reshape(-1, height, width * samples)
        options["data"] = (bytes(imagecodecs.packints_encode(plane, bits, runlen=width * samples)) for plane in planes)
        options |= {"shape": values.shape, "dtype": values.dtype, "rowsperstrip": height}
        options |= {"bitspersample": bits, "compression": None}
    return options


def _descriptions(page: Page, axes: str) -> dict[str, Any]:
    """The options that describe a block which has `axes`. Any other block keeps its old description tags.

    tifffile writes the new shape and axes as a JSON description, and then refuses the old ones as extra tags. So the
    user's entries in the old JSON, and their free text, are passed on here.
    """
    shaped = page.shaped_description
    if not (axes and shaped):
        return {"metadata": {"axes": axes} if axes else None}
    entries = json.loads(shaped) if shaped.startswith("{") else {}  # old files have only "shape=(...)"
    entries.pop("shape", None)
    text = None if page.description == shaped else page.description.encode()
    return {"metadata": entries | {"axes": axes}, "description": text}


def _tags(page: Page, dtype: np.dtype, kind: Kind) -> Iterator[Tag]:
    """The old page's tags, byte for byte, but for those that the new pixels make untrue."""
    dropped = ENCODING_TAGS if kind == "own" else ENCODING_TAGS | VALUE_RANGE_TAGS
    if page.photometric == PHOTOMETRIC.PALETTE and (kind == "own" or _needs_conversion(page)):
        dropped |= {COLOUR_MAP}
    if _needs_conversion(page):
        dropped |= {NO_DATA} if page.photometric == PHOTOMETRIC.PALETTE else {NO_DATA, ICC_PROFILE}
    has_pointers = page.parent.series[0].kind not in COPIED_KINDS
    for tag in page.tags.values():
        if tag.code not in dropped and not (has_pointers and tag.code >= FIRST_PRIVATE_TAG):
            code, tag_type, count, content, _ = tag.astuple()
            if code in (DESCRIPTION, GDAL_METADATA) and kind != "own":
                content = _for_floats(content, dtype, kind)
            yield code, tag_type, count, content, code in FIRST_PAGE_TAGS


def _for_floats(text: bytes, dtype: np.dtype, kind: Kind) -> bytes:
    """Amend what ImageJ, OME or GDAL wrote about the values."""
    if text.startswith(b"ImageJ="):
        if re.search(rb"\ncf=[1-9]", text):
            text = re.sub(rb"\n(cf|c\d|vunit)=[^\n\0]*", b"", text)
        if kind == "sd" or b"\ncf=" in text:
            text = re.sub(rb"\n(min|max)=[^\n\0]*", b"", text)
        return re.sub(rb"\nc([01])=[^\n\0]*", rb"\nc\1=\1.0", text)  # c0 + c1 · value, which has been applied
    ome_type = b"double" if dtype.itemsize == 8 else b"float"
    text = re.sub(rb"""(Pixels\s[^>]*?\b(?:Pixel)?Type=["'])\w+""", rb"\1" + ome_type, text)
    text = re.sub(rb"""\sSignificantBits=["']\d+["']""", b"", text)
    if kind == "sd":  # OME's pages lie in the sd files, and an sd has neither an offset nor the picture's statistics
        text = re.sub(rb"""(UUID\s+FileName=["'][^"']*)\.\w+(["'])""", rb"\1.sd.tif\2", text)
        text = re.sub(rb"""<Item [^>]*(role="offset"|name="STATISTICS_)[^<]*</Item>""", b"", text)
    return text


def _has_exif(tiff: Any) -> bool:
    return any(name in tiff.pages.first.tags for name in EXIF_DIRECTORIES)


def _write_exif(tiff: TiffWriter, exif: Image.Exif) -> tuple[list[Tag], list[str]]:
    """tifffile writes no EXIF directories, so Pillow does. Return the tags that point to them, and what was lost."""
    pointers: list[Tag] = []
    for name, code in EXIF_DIRECTORIES.items():
        if entries := exif.get_ifd(code):
            directory = ImageFileDirectory_v2(prefix=b"II" if tiff.tiff.byteorder == "<" else b"MM", group=code)
            try:
                directory.update({key: value for key, value in entries.items() if key != ExifTags.IFD.Interop})
                tiff.filehandle.write(directory.tobytes(offset := tiff.filehandle.tell()))
            except (TypeError, ValueError, struct.error):  # a camera has given a tag a type that it should not have
                return pointers, ["some of its EXIF"]
            pointers.append((name, "I", 1, offset, True))
    return pointers, []
