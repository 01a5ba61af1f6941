"""Which files in a folder are pictures. One that might be is listed, so that it gets an error if it cannot be read."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pyro_eavae.data.arrays import archive_shapes
from pyro_eavae.errors import EavaeError, UsageError, warn

FORMAT_NAMES = "PNG, JPEG, TIFF, BMP, WebP, GIF, PGM, PPM, DICOM, .npy or .npz"
DICOM_SUFFIXES = {".dcm", ".dicom"}
READABLE = {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".tif", ".tiff", ".bmp", ".webp", ".gif"}
READABLE |= {".pgm", ".ppm", ".pbm", ".pnm", ".npy", ".npz", *DICOM_SUFFIXES}
# Any other file is passed over if it is text, but for these, which only start as text.
NOT_READ = {".fits", ".fit", ".fts", ".nrrd", ".nhdr", ".mha", ".mhd", ".pam", ".pfm", ".hdr", ".eps", ".xpm", ".vtk"}
NOT_READ |= {".heic", ".heif", ".avif", ".jp2", ".nii", ".zip"}
CLUTTER = {".db", ".sqlite", ".ini", ".lnk", ".exe", ".dll", ".so", ".pyc", ".parquet", ".safetensors", ".ckpt", ".pth"}
CLUTTER |= {".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ppt", ".pptx", ".odt", ".ods", ".txt", ".csv", ".tsv", ".xml"}
CLUTTER_NAMES = {"__MACOSX", "@eaDir", "DICOMDIR"}
ENCODING_ARRAYS = {"path", "z_mean", "z_std"}
START_BYTES = 512


def find_files(paths: Iterable[str | Path], without: str | Path | None = None) -> list[str]:
    """Named files, and the image files under named folders, in a fixed order. `without` is a subfolder to skip."""
    files: list[str] = []
    for path in map(str, paths):
        if not os.path.lexists(path):
            raise UsageError(f"{path} does not exist.")
        skipped = {os.path.realpath(without)} - {os.path.realpath(path)} if without else set()
        found = list(_walk(path, skipped)) if os.path.isdir(path) else [path]
        if not found:
            raise EavaeError(f"{path} holds no image files. They can be {FORMAT_NAMES}.")
        files += found
    return list(dict.fromkeys(files))


def suffix_of(file: str | Path) -> str:
    return os.path.splitext(file)[1].lower()


def start_of(file: str | Path) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(START_BYTES)


def is_dicom(start: bytes) -> bool:
    """Scanners often write no extension, and old ones no preamble: then an early tag of group 2 or 8 comes first."""
    return (
        start[128:132] == b"DICM" or re.match(rb"[\x02\x08]\0[\0-\x20]\0|\0\x08\0[\0-\x20][A-Z]{2}", start) is not None
    )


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
    if suffix in (".npz", ".nc"):
        return not _holds_encodings(path)
    if suffix in READABLE or suffix in NOT_READ:
        return True
    if suffix in CLUTTER:
        return False
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return True
    return re.search(rb"[\0-\x08]", start_of(path)) is not None


def _holds_encodings(path: str) -> bool:
    """`encode` may have been told to write beside its inputs."""
    import h5py  # slow to import

    if not os.path.isfile(path):
        return False
    try:
        if suffix_of(path) == ".npz":
            return archive_shapes(Path(path)).keys() >= ENCODING_ARRAYS
        with h5py.File(path, "r") as content:
            return set(content) >= ENCODING_ARRAYS
    except (EavaeError, OSError):
        return False
