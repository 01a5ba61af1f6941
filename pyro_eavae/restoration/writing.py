"""Write restored pictures as they came: the same format, units, layout and depth. Their sd is written as floats."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from pyro_eavae.data.arrays import archive_shapes, picture_keys, read_archive
from pyro_eavae.data.everyday import NETPBM_STARTS, PILLOW_FORMATS
from pyro_eavae.data.files import PHOTO_STARTS
from pyro_eavae.data.finding import DICOM_SUFFIXES, READABLE, is_dicom, start_of
from pyro_eavae.data.names import is_annotation
from pyro_eavae.data.tiff import TIFF_STARTS
from pyro_eavae.restoration.pictures import Picture
from pyro_eavae.restoration.result import Restored
from pyro_eavae.restoration.sources import Source, is_path

ARRAY_SUFFIXES = (".npy", ".npz")
LEAST_LOSS: dict[str, dict] = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True, "exact": True}}


def sd_names(names: Sequence[Path]) -> list[Path]:
    """`cell.sd.tif` for `cell.png`, or `cell.png.sd.tif` where that name would not be its alone."""

    def marked(name: Path, stem: str) -> Path:
        return name.with_name(f"{stem}.sd{name.suffix if name.suffix.lower() in ARRAY_SUFFIXES else '.tif'}")

    short = [marked(name, name.stem if name.suffix.lower() in READABLE else name.name) for name in names]
    uses = Counter(str(name).lower() for name in (*short, *names))
    return [each if uses[str(each).lower()] == 1 else marked(name, name.name) for name, each in zip(names, short)]


def write_means(path: Path, source: Source, results: Sequence[Restored]) -> None:
    """`results` are the stacks of one source. Its content says what its format is, as it does for the reader."""
    pictures, means = [result.picture for result in results], [in_own_depth(result) for result in results]
    start = start_of(source.content) if is_path(source.content) else b""
    suffix = source.relative.suffix.lower()
    if suffix in ARRAY_SUFFIXES or start.startswith(b"\x93NUMPY"):
        _write_arrays(path, source, pictures, means, with_the_rest=True)
    elif start.startswith(TIFF_STARTS) and not is_dicom(start):
        _write_tiff(path, pictures, means, like=source.content)
    elif (is_dicom(start) or suffix in DICOM_SUFFIXES) and not start.startswith(PHOTO_STARTS):
        from pyro_eavae.restoration.dicom import write_dicom  # slow to import

        write_dicom(path, Path(source.content), means[0])
    elif start.startswith(NETPBM_STARTS):
        _write_netpbm(path, pictures[0], means[0])
    else:
        _write_photo(path, pictures[0], means[0], like=source.content)


def write_sds(path: Path, source: Source, results: Sequence[Restored]) -> None:
    pictures, sds = [result.picture for result in results], [result.std.astype(np.float32) for result in results]
    if source.relative.suffix.lower() in ARRAY_SUFFIXES:
        _write_arrays(path, source, pictures, sds, with_the_rest=False)
        return
    with tifffile.TiffWriter(path) as tiff:
        for picture, sd in zip(pictures, sds):
            _add_series(tiff, picture.layout.stored(sd), picture.layout.axes)


def in_own_depth(result: Restored) -> np.ndarray:
    dtype = result.picture.pixels.dtype
    if dtype.kind == "f":
        return result.mean.astype(dtype)
    white = result.picture.frames[0].white or np.iinfo(dtype).max
    return np.nan_to_num(result.mean).round().clip(np.iinfo(dtype).min, white).astype(dtype)


def _write_arrays(
    path: Path, source: Source, pictures: list[Picture], values: list[np.ndarray], with_the_rest: bool
) -> None:
    arrays = [picture.layout.stored(each) for picture, each in zip(pictures, values)]
    with path.open("wb") as stream:
        if source.relative.suffix.lower() != ".npz":
            np.save(stream, arrays[0])
            return
        shapes = archive_shapes(Path(source.content))
        only_key = min(picture_keys(shapes), key=is_annotation)  # the reader names arrays only if there are several
        named = {picture.key or only_key: array for picture, array in zip(pictures, arrays)}
        rest = read_archive(Path(source.content), shapes.keys() - named.keys()) if with_the_rest else {}
        np.savez(stream, allow_pickle=False, **rest, **named)


def _write_tiff(path: Path, pictures: list[Picture], values: list[np.ndarray], like: str) -> None:
    """It keeps the size of a pixel, and ImageJ's notes on a hyperstack."""
    with tifffile.TiffFile(like, _multifile=False) as original:
        page, notes = original.pages.first, original.imagej_metadata
        options: dict = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
    is_imagej = notes is not None and len(pictures) == 1 and set(pictures[0].layout.axes) <= set("TZCYXS")
    kept = {key: notes[key] for key in ("unit", "spacing", "finterval", "mode") if key in notes} if notes else {}
    with tifffile.TiffWriter(path, imagej=is_imagej and values[0].dtype.str[1:] in ("u1", "u2", "f4")) as tiff:
        for picture, each in zip(pictures, values):
            own = options | ({"photometric": "miniswhite"} if picture.frames[0].is_inverted else {})
            if picture.frames[0].opacity is None:
                _add_series(tiff, picture.layout.stored(each), picture.layout.axes, kept, **own)
            else:
                frames = _with_alpha(picture, each)
                extra = ["unspecified"] * (each.shape[1] - (3 if each.shape[1] == 3 else 1)) + ["unassalpha"]
                own |= {"extrasamples": extra} | ({"photometric": "rgb"} if each.shape[1] == 3 else {})
                array, axes = (frames, "QYXS") if len(frames) > 1 else (frames[0], "YXS")
                _add_series(tiff, array, axes, kept, **own)


def _add_series(
    tiff: tifffile.TiffWriter, array: np.ndarray, axes: str, notes: dict | None = None, **options: Any
) -> None:
    usual: dict = {"photometric": "minisblack", "metadata": {"axes": axes, **(notes or {})}}
    if axes.endswith(("YXS", "SYX")):
        usual["planarconfig"] = "contig" if axes.endswith("S") else "separate"
        if array.shape[axes.index("S")] == 3:
            usual["photometric"] = "rgb"
    tiff.write(array, **usual | options)


def _write_netpbm(path: Path, picture: Picture, values: np.ndarray) -> None:
    _, channels, height, width = values.shape
    header = f"P{5 if channels == 1 else 6}\n{width} {height}\n{picture.frames[0].white}\n"
    path.write_bytes(header.encode() + picture.layout.stored(values).astype(values.dtype.newbyteorder(">")).tobytes())


def _write_photo(path: Path, picture: Picture, values: np.ndarray, like: str) -> None:
    frames = _with_alpha(picture, values)
    if frames.dtype.itemsize == 2 and frames.shape[-1] > 1:  # Pillow has no 16-bit colour
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(frames[0])))
        return
    with Image.open(like, formats=PILLOW_FORMATS) as original:
        kind = "JPEG" if original.format == "MPO" else str(original.format)
        kept = ["dpi", "duration", "loop", *(["icc_profile"] if original.mode != "CMYK" else [])]
        options = {key: original.info[key] for key in kept if key in original.info} | LEAST_LOSS.get(kind, {})
    first, *rest = (Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame) for frame in frames)
    first.save(path, kind, save_all=bool(rest), append_images=rest, **options)


def _with_alpha(picture: Picture, values: np.ndarray) -> np.ndarray:
    """(F, H, W, C), with the opacity that the frames had, if any, as the last channel."""
    if picture.frames[0].opacity is not None:
        opacity = np.stack([np.ones_like(values[0, :1]) if f.opacity is None else f.opacity for f in picture.frames])
        alpha = opacity if values.dtype.kind == "f" else (opacity * np.iinfo(values.dtype).max).round()
        values = np.concatenate([values, alpha.astype(values.dtype)], 1)
    return values.transpose(0, 2, 3, 1)
