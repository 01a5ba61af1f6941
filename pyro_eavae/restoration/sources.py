"""What a user hands to `restore`: files, folders and arrays, and their masks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pyro_eavae.data.files import explained, find_files, read_stacks
from pyro_eavae.data.inputs import stack_of
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.restoration.pictures import Picture


@dataclass(frozen=True)
class Source:
    """One file or array. `relative` is the path of its output. It is read twice, so that only one need be in memory."""

    content: Any
    name: str
    relative: Path
    mask: Any = None

    @property
    def files(self) -> list[str]:
        return [str(each) for each in (self.content, self.mask) if is_path(each)]

    def read(self) -> list[Picture]:
        if is_path(self.content):
            pictures = [Picture.of(self.name, stack) for stack in read_stacks(self.content)]
        else:
            is_colour_first = getattr(self.content, "shape", ())[:-2] == (3,)  # as torch has it
            with explained():
                pictures = [Picture.of(self.name, stack_of(self.content, 3 if is_colour_first else None))]
        if np.ma.is_masked(self.content):
            pictures = [picture.without(~np.ma.getmaskarray(self.content)) for picture in pictures]
        if self.mask is None:
            return pictures
        return [picture.without(_read_mask(self.mask, picture)) for picture in pictures]


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def find_sources(pictures: Any, masks: Any, out: str | Path | None) -> list[Source]:
    """In the order given. A folder's files are in the order of their names."""
    items = [pictures] if _is_single(pictures) else list(pictures)
    if not items:
        raise UsageError("There are no pictures to restore.")
    mask_files = find_files([masks]) if is_path(masks) else []
    taken = set(map(os.path.realpath, mask_files))
    root = _common_folder([item for item in items if is_path(item)])
    found: list[tuple[Any, str, Path]] = []
    for number, item in enumerate(items):
        if not is_path(item):
            found.append((item, f"picture {number}", Path(f"picture-{number}.npy")))
            continue
        files = [file for file in find_files([item], without=out) if os.path.realpath(file) not in taken]
        found += [(file, file, Path(os.path.relpath(file, root))) for file in files]
    if not found:
        raise UsageError("Every picture is also a mask. Keep the masks in a folder of their own.")
    if is_path(masks) and os.path.isdir(masks):
        masks = _masks_by_name([relative for *_, relative in found], mask_files, masks)
    elif masks is None or _is_single(masks):
        masks = [masks] * len(found)
    if len(masks := list(masks)) != len(found):
        raise UsageError(f"There are {len(found)} pictures and {len(masks)} masks. Give None for one that has none.")
    return [Source(*each, mask) for each, mask in zip(found, masks)]


def _is_single(value: Any) -> bool:
    return is_path(value) or hasattr(value, "shape") or isinstance(value, Image.Image) or not np.iterable(value)


def _common_folder(paths: Sequence[str | Path]) -> str:
    folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in map(os.path.abspath, paths)]
    return os.path.commonpath(folders) if folders else ""


def _masks_by_name(pictures: list[Path], files: list[str], folder: str | Path) -> list[str | None]:
    """A mask has its picture's relative path, with any suffix."""
    relatives = {Path(os.path.relpath(file, folder)): file for file in files}
    stems = {relative.with_suffix(""): file for relative, file in relatives.items()}
    masks = [relatives.get(name) or stems.get(name) or stems.get(name.with_suffix("")) for name in pictures]
    if not any(masks):
        raise UsageError(f"No mask in {folder} is named as a picture is, such as {pictures[0]}.")
    if lacking := [name for name, mask in zip(pictures, masks) if mask is None]:
        warn(f"{len(lacking)} pictures have no mask in {folder}, and are taken as whole. The first is {lacking[0]}.")
    return masks


def _read_mask(mask: Any, picture: Picture) -> np.ndarray:
    """True where a pixel was seen."""
    try:
        values = _mask_file(mask, picture) if is_path(mask) else np.asarray(mask)
    except EavaeError as error:
        raise EavaeError(f"Its mask, {mask}, is of no use. {error}") from None
    seen = values != 0
    if values.dtype.kind not in "buif" or (values[seen] != values.max()).any():
        raise EavaeError(
            "Its mask must hold only two values: 0 where a pixel is missing, and one other where it is seen."
        )
    return seen


def _mask_file(file: str | Path, picture: Picture) -> np.ndarray:
    with explained():
        values = next(stack.values() for stack in read_stacks(file))
    if (values == values[:, :1]).all():
        return values[0, 0] if len(values) == 1 else values[:, 0]
    return picture.layout.stored(values) if values.shape == picture.pixels.shape else values
