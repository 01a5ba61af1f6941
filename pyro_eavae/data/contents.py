"""What a user's folder or archive holds: which pictures are for which split, their classes, and what is left out."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pyro_eavae.data import names
from pyro_eavae.data.arrays import Shape, archive_shapes, picture_keys, read_archive
from pyro_eavae.data.finding import find_files, suffix_of
from pyro_eavae.errors import EavaeError, warn

log = logging.getLogger(__name__)

MOST_NAMED = 8


@dataclass(frozen=True)
class Part:
    """A file, or one array of an `.npz`. `folders` lead to it from the top; an array's name says more than a photo's.

    `labels` has a class for each of its pictures, where an archive gives them.
    """

    file: str
    folders: tuple[str, ...]
    array: str = ""
    key: str | None = None
    split: str | None = None
    label: str = ""
    labels: tuple[str, ...] = ()

    @property
    def place(self) -> str:
        """Where it lies, for a message."""
        return "".join(f"{folder}/" for folder in self.folders[:3]) + self.array or "./"


def training_parts(top: str, is_quiet: bool = False) -> list[Part]:
    """All that is to be trained on or held out. It logs what was taken as what."""
    say: Callable[[str], None] = (lambda _: None) if is_quiet else log.info
    found = [part for file in find_files([top]) for part in _parts(file, top)]

    def keep(parts: list[Part], kept: list[Part], reason: str, is_doubtful: bool = False) -> list[Part]:
        if len(kept) < len(parts):
            staying = {(part.file, part.key) for part in kept}
            left_out = [part for part in parts if (part.file, part.key) not in staying]
            (warn if is_doubtful and not is_quiet else say)(f"Left out {reason}: {_listed(left_out)}.")
        return kept

    parts = keep(found, _without_annotations(found), "as masks or labels")
    if not parts:
        raise EavaeError(f"{top} holds only masks or labels, by their names: {_listed(found)}.")
    parts = keep(parts, _in_stated_splits(parts), "as they belong to no split", is_doubtful=True)
    parts = keep(parts, _without_defects(parts), "as defects, since training has only normal pictures")
    parts = _labelled(keep(parts, _each_file_once(parts), "as second paths to the same files"))
    for split, use in {"train": "training", "val": "validation", "test": "test"}.items():
        if stated := [part for part in parts if part.split == split]:
            say(f"Taken for {use}: {_listed(stated)}.")
    if not any(part.split for part in parts) and any(part.array for part in parts):
        say(f"Taken as images: {_listed(parts)}.")
    if len(classes := sorted({label for part in parts for label in part.labels or [part.label]})) > 1:
        say(f"Taken as {len(classes):,} classes: {_first_few([label or './' for label in classes])}.")
    return parts


def folders_to(file: str, top: str) -> tuple[str, ...]:
    return Path(os.path.relpath(file, top)).parts[:-1]


def _parts(file: str, top: str) -> list[Part]:
    whole = Part(file, folders_to(file, top))
    if suffix_of(file) not in (".npy", ".npz"):
        return [whole]
    whole = replace(whole, array="" if file == top else Path(file).stem)
    if suffix_of(file) == ".npz" and os.path.isfile(file):
        with suppress(EavaeError, OSError):  # reading it will say what is wrong
            shapes = archive_shapes(Path(file))
            return [
                replace(whole, array=f"{whole.array}[{key}]", key=key, labels=_archive_labels(file, key, shapes))
                for key in picture_keys(shapes)
            ] or [whole]
    return [whole]


def _archive_labels(file: str, key: str, shapes: dict[str, Shape]) -> tuple[str, ...]:
    """From an array of labels for the same split, with a class or a one-hot row for each picture."""
    for other, shape in shapes.items():
        is_table = 1 <= len(shape) <= 2 < len(shapes[key]) and shape[0] == shapes[key][0] > 0
        if is_table and names.is_annotation(other) and names.split_named(other) == names.split_named(key):
            with suppress(EavaeError):  # pickled labels are never opened
                table = read_archive(Path(file), [other])[other].reshape(shape[0], -1)
                if table.shape[1] > 1 and np.isin(table, (0, 1)).all() and (table.sum(1) == 1).all():
                    table = table.argmax(1)[:, None]
                if table.shape[1] == 1 and not (table.dtype.kind == "f" and (table % 1).any()):
                    return tuple(map(str, table[:, 0].tolist()))
    return ()


def _without_annotations(parts: list[Part]) -> list[Part]:
    stems = {Path(part.file).stem for part in parts}

    def is_annotation(part: Part) -> bool:
        is_named_array = part.key is not None and names.is_annotation(part.key)
        stem = Path(part.file).stem
        is_array_file = bool(part.array) and names.is_annotation_file(stem)
        is_beside_its_picture = names.masked_stem(stem) in stems
        return is_named_array or is_array_file or is_beside_its_picture or any(map(names.is_mask_folder, part.folders))

    return [part for part in parts if not is_annotation(part)]


def _in_stated_splits(parts: list[Part]) -> list[Part]:
    """A folder called `train` is a class of vehicles, unless there is a held-out split too."""
    named = [replace(part, split=_split_of(part, names.split_named)) for part in parts]
    splits = {part.split for part in named}
    if "train" in splits and splits & {"val", "test"}:
        return [part for part in named if part.split]
    held_out = {word: split for word, split in names.SPLIT_WORDS.items() if split != "train"}
    named = [replace(part, split=_split_of(part, lambda name: held_out.get(name.lower())) or "train") for part in parts]
    splits = {part.split for part in named}
    return named if "train" in splits and len(splits) > 1 else parts


def _split_of(part: Part, split_named: Callable[[str], str | None]) -> str | None:
    """The nearest name counts: `train_data/test/` is for test."""
    own = [part.key or "", Path(part.file).stem] if part.array else []
    return next(filter(None, map(split_named, [*own, *reversed(part.folders)])), None)


def _without_defects(parts: list[Part]) -> list[Part]:
    """In MVTec's layout, `test/` has a folder like training's only one, and beside it a folder for each defect."""

    def kind(part: Part) -> str:
        after = [number + 1 for number, folder in enumerate(part.folders) if names.split_named(folder)]
        return "".join(part.folders[after[-1] :][:1]).lower() if after else ""

    trained = {kind(part) for part in parts if part.split == "train"}
    held_out = {kind(part) for part in parts if part.split != "train"}
    normal = (trained | names.NORMAL_WORDS) & held_out
    if len(trained) != 1 or not (normal or trained <= names.NORMAL_WORDS):
        return parts
    return [part for part in parts if part.split == "train" or kind(part) in normal or not kind(part)]


def _each_file_once(parts: list[Part]) -> list[Part]:
    """A file under its own path comes before a link to it."""
    real = {part.file: os.path.realpath(part.file) for part in parts}
    chosen: dict[tuple[str, str | None, str | None], Part] = {}
    for part in sorted(
        parts, key=lambda part: Path(real[part.file]).parts[-len(part.folders) - 1 : -1] != part.folders
    ):
        chosen.setdefault((real[part.file], part.key, part.split), part)
    return [part for part in parts if chosen[real[part.file], part.key, part.split] is part]


def _labelled(parts: list[Part]) -> list[Part]:
    """The class is the first folder. Among stated splits, it is the first other one that tells pictures apart."""
    paths = [part.folders for part in parts]
    if any(part.split for part in parts):
        paths = [tuple(folder for folder in path if not names.split_named(folder)) for path in paths]
        shared = len(os.path.commonprefix(paths))
        paths = [path[shared:] for path in paths]
        if len({path[:1] for part, path in zip(parts, paths) if part.split == "train"}) < 2:
            return parts
    return [replace(part, label="".join(path[:1])) for part, path in zip(parts, paths)]


def _listed(parts: list[Part]) -> str:
    counts = Counter(part.place for part in parts)
    return _first_few([f"{place} ({count:,} files)" if count > 1 else place for place, count in counts.items()])


def _first_few(items: list[str]) -> str:
    rest = f" and {len(items) - MOST_NAMED:,} more" if len(items) > MOST_NAMED else ""
    return ", ".join(items[:MOST_NAMED]) + rest
