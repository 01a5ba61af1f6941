"""Write a TIFF: a restored one with what described its original, or floats whose original format cannot hold them.

An sd file has geometry and calibration alone, and each of its channels is a grey page, which any viewer opens.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import COMPRESSION, DATATYPE, PHOTOMETRIC, TiffWriter

from pyro_eavae.data.formats import ome
from pyro_eavae.data.formats.frames import Frame, Kind, Layout, Metadata, Revision, Stack
from pyro_eavae.data.formats.metadata import OF_THE_OLD_FILE, is_plain, plain_exif
from pyro_eavae.data.formats.tiff import (
    NO_DATA,
    ORIENTATION,
    Page,
    Series,
    alpha_channel,
    needs_conversion,
    no_data,
    open_tiff,
    pictures_of,
)

DESCRIPTION, COLOUR_MAP, ICC_PROFILE, GDAL_METADATA = 270, 320, 34675, 42112
# Beside plain text, only these tags are carried. The first are position, GeoTIFF's coordinates and GDAL's scale.
GEOMETRY_TAGS = {ORIENTATION, 286, 287, 33550, 33922, 34264, 34735, 34736, 34737, 50844, GDAL_METADATA, NO_DATA}
PICTURE_TAGS = {254, 297, 301, 318, 319, 33421, 33422, COLOUR_MAP, ICC_PROFILE}  # a page's role, and its colours
GEOMETRY_NOTES = re.compile(r"spacing|.?unit|finterval|fps|.origin|cf|c\d|PhysicalSize.*|TimeIncrement.*|pixel_?size")
PAGED_KINDS = {"generic", "uniform", "ome", "mmstack", "scanimage"}  # tifffile's series whose pages describe themselves
# Floats cannot index a palette, and a large sd is never dark.
NOT_FOR_KIND = {"float": PHOTOMETRIC.PALETTE, "sd": PHOTOMETRIC.MINISWHITE}
IMAGEJ_PICTURES = ("ROI", "Overlays", "Plot")

Tag = tuple[Any, ...]  # code, type, count, value, and whether it is for the first page only


class Block(NamedTuple):
    """New pages that take the tags of `page`. With `notes`, tifffile describes them, and else `page`'s text does."""

    page: Page
    values: np.ndarray
    notes: dict[str, Any] | None = None
    is_planar: bool = False


def write(path: Path, revision: Revision) -> None:
    kind, is_sd = revision.kind, revision.kind == "sd"
    with open_tiff(revision.original) as old:
        pictures = pictures_of(old)
        blocks = [block for each, stack in zip(pictures, revision.stacks) for block in _blocks(each, stack, revision)]
        masks = [page for each in old.series if each.keyframe.is_mask and not each.keyframe.is_reduced for page in each]
        blocks += [] if is_sd else [Block(page.aspage(), page.asarray()) for page in masks]
        blocks.sort(key=lambda block: block.page.treeindex)
        exif, dtype = Image.Exif(), np.result_type(*{block.values.dtype for block in blocks})
        if not is_sd and not old.is_bigtiff and any(code in old.pages.first.tags for code in (IFD.Exif, IFD.GPSInfo)):
            old.filehandle.seek(0)
            exif.load_from_fp(old.filehandle)
        flavour = {"imagej": pictures[0].kind == "imagej", "ome": is_sd and pictures[0].kind == "ome"}
        with TiffWriter(path, byteorder=old.byteorder, bigtiff=old.is_bigtiff, **flavour) as new:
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
    with TiffWriter(path, ome=False) as tiff:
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
    if is_planar or needs_conversion(page):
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
    if frame.missing is not None and (mark := no_data(series.keyframe)) is not None:
        if pixels.dtype.kind in "iu":  # a pixel with data must not be rounded onto the mark
            pixels = np.where(pixels == mark, mark + (1 if mark <= 0 else -1), pixels)
        pixels = np.where(frame.missing, mark, pixels).astype(frame.pixels.dtype)
    return replace(frame, pixels=pixels).samples(alpha_channel(series.keyframe))


def _encoding(block: Block, kind: Kind, widest: np.dtype) -> dict[str, Any]:
    """The old page's way of storing pixels, as far as it suits the new ones. Any compression becomes Deflate."""
    page, values, notes, is_planar = block
    photometric = page.tags.valueof("PhotometricInterpretation", PHOTOMETRIC.MINISBLACK)
    is_converted = needs_conversion(page) and not page.is_mask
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
        # Depths such as 12 bits are packed here, because tifffile garbles them in a big-endian file.
        *_, height, width, samples = page.shaped
        planes = values.reshape(-1, height, width * samples)
        options["data"] = (bytes(imagecodecs.packints_encode(plane, bits, runlen=width * samples)) for plane in planes)
        options |= {"shape": values.shape, "dtype": values.dtype, "rowsperstrip": height}
        options |= {"bitspersample": bits, "compression": None}
    return options


def _tags(block: Block, kind: Kind) -> Iterator[Tag]:
    """Those of the old page's tags that are carried, byte for byte."""
    page, is_palette = block.page, block.page.photometric == PHOTOMETRIC.PALETTE
    untrue = {*OF_THE_OLD_FILE, *([DESCRIPTION] if block.notes or page.is_ome else [])}
    untrue |= {COLOUR_MAP} if is_palette and (kind == "same" or needs_conversion(page)) else set()
    untrue |= {NO_DATA, *([] if is_palette else [ICC_PROFILE])} if needs_conversion(page) else set()
    for tag in page.tags.values():
        is_of_picture = tag.code in PICTURE_TAGS or tag.dtype == DATATYPE.ASCII
        if (tag.code in GEOMETRY_TAGS or (is_of_picture and kind != "sd")) and tag.code not in untrue:
            code, dtype, count, content, _ = tag.astuple()
            if code == GDAL_METADATA:  # its statistics are of the old pixels, and an sd has a scale but no offset
                unwanted = rb'(?![^>]*role="(scale|unittype)")' if kind == "sd" else rb'[^>]*name="STATISTICS_'
                content = re.sub(rb"<Item " + unwanted + rb"[^<]*</Item>", b"", content)
            if dtype != DATATYPE.ASCII or is_plain(content.decode("latin-1")):
                yield code, dtype, count, content, False


def _write_exif(tiff: TiffWriter, exif: Image.Exif) -> list[Tag]:
    """tifffile writes no EXIF directories, so Pillow does. It returns the tags that point to them."""
    pointers: list[Tag] = []
    for name, code in (("ExifTag", IFD.Exif), ("GPSTag", IFD.GPSInfo)):
        if code in exif:
            directory = ImageFileDirectory_v2(prefix=b"II" if tiff.tiff.byteorder == "<" else b"MM", group=code)
            directory.update(exif[code])
            tiff.filehandle.write(directory.tobytes(offset := tiff.filehandle.tell()))
            pointers.append((name, "I", 1, offset, True))
    return pointers
