"""What a user's folder or archive holds: which pictures are for which split, their classes, and which are masks.

A name alone never drops or swaps data. A folder is a split only if its whole name says so, or if another differs from
it in nothing but the split. It is a folder of masks only if its files pair with pictures.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path

import numpy as np

from pyro_eavae.data.archives import Annotations, annotations
from pyro_eavae.data.formats.arrays import ROLES, archive_shapes, is_stack, keys_to_read, picture_keys
from pyro_eavae.data.formats.io import ARRAY_SUFFIXES, read_stacks, suffix_of
from pyro_eavae.data.pictures import Picture, find_files, pictures_of
from pyro_eavae.data.preparation import Scaling
from pyro_eavae.data.splits import SPLIT_WORDS, SPLITS, split_in, without_split, words
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.schema import listed

log = logging.getLogger(__name__)

PICTURE_WORDS = {"image", "images", "img", "imgs"}
FILLER_WORDS = PICTURE_WORDS | {"x", "data", "set", "tr", "ts"}
MASK_WORDS = {"mask", "masks", "label", "labels", "gt", "truth", "groundtruth", "annotation", "annotations", "trimaps"}
MASK_WORDS |= {"seg", "segs", "segmentation", "segmentations"}
MOST_MASK_VALUES, RARE_SHARE = 32, 0.01


@dataclass(frozen=True, eq=False)
class Part:
    """A file, or the array `key` of an `.npz`. `folders` lead to it from the top.

    `split` is the one that the user gave it. An archive may have `annotations` of each of its rows.
    """

    file: str
    name: str
    folders: tuple[str, ...]
    key: str | None = None
    annotations: Annotations = field(default_factory=dict)
    split: str = "train"

    @property
    def stem(self) -> str:
        return Path(self.file).stem

    @property
    def telling_names(self) -> tuple[str, ...]:
        """Those that may say what it holds: its folders', and an array file's own."""
        return (*self.folders, self.stem) if suffix_of(self.file) in ARRAY_SUFFIXES else self.folders

    def is_called(self, pattern: str) -> bool:
        return any(fnmatch(name, pattern) for name in (*self.folders, Path(self.file).name, self.key or ""))

    def read(self, scaling: Scaling, channels: int | None = None) -> Iterator[Picture]:
        return pictures_of(self.name, read_stacks(self.file, channels, self.key), scaling)


def all_parts(top: str) -> list[Part]:
    """Everything under `top` that may hold pictures."""
    return [part for file in find_files([top]) for part in parts_of(file, Path(file).relative_to(top).parts[:-1])]


def parts_of(file: str, folders: tuple[str, ...] = ()) -> list[Part]:
    keys = []
    if suffix_of(file) == ".npz" and os.path.isfile(file):
        with suppress(EavaeError, OSError):  # reading it will say what is wrong
            keys = keys_to_read(Path(file))
    if not keys:
        return [Part(file, file, folders)]
    annotated = zip(keys, annotations(file, keys))
    return [Part(file, f"{file}[{key}]" if len(keys) > 1 else file, folders, key, known) for key, known in annotated]


def training_parts(top: str, ignore: Sequence[str], is_reload: bool) -> list[Part]:
    """The parts that are to be trained on or held out, with their splits and classes. It logs how each was used.

    On a reload the run's record decides. Nothing is then said or refused, and all other parts follow, with no split.
    """
    found = all_parts(top)
    parts = [part for part in found if not any(map(part.is_called, ignore))]
    masks = _masks(parts)
    placed = _with_stated_splits([part for part in parts if part not in masks])
    without_links = {(os.path.realpath(part.file), part.key, part.split): part for part in placed}.values()
    in_use = [part for split in SPLITS for part in without_links if part.split == split]
    if is_reload:
        taken = {part.name for part in in_use}
        return _below_their_splits(in_use) + [replace(part, split="") for part in found if part.name not in taken]
    if absent := [name for name in ignore if not any(part.is_called(name) for part in found)]:
        raise UsageError(f"--ignore names folders, files or arrays, and none is called {listed(absent)}.")
    if strays := [part for part in placed if not part.split]:
        if any(_grey_levels(part) for part in strays):
            raise EavaeError(
                f"The data has splits of its own, and these lie in none: {_listed(strays)}. Move them into a split, "
                "or give them to --ignore."
            )
        warn(f"Left out, as they lie in no split and cannot be read: {_listed(strays)}.")
    if left_out := [part for part in parts if part in masks] + _passed_over_in_archives(in_use):
        log.info(f"Left out as the masks or labels of other pictures: {_listed(left_out)}.")
    if len(splits := dict.fromkeys(part.split for part in in_use)) > 1:
        for split in splits:
            log.info(f"Taken as the {split} split: {_listed([part for part in in_use if part.split == split])}.")
    return _without_defects_in_validation(_below_their_splits(in_use))


def _with_stated_splits(parts: list[Part]) -> list[Part]:
    """The parts with the splits that their names give. Beside a stated training split, the unnamed get none.

    Folders that all parts lie in do not count. Without a held-out split, a folder called `train` is a class of
    vehicles. Without a training split, one called `valid` is a class too, and the unnamed are for training.
    """
    shared, named = len(os.path.commonprefix([part.folders for part in parts])), _names_of_splits(parts)

    def split_of(part: Part, ignored: str = "") -> str:
        stated = (named[name] for name in part.telling_names[shared:] if name in named and name.lower() != ignored)
        return split_in(part.key or "") or next(stated, "")

    splits = list(map(split_of, parts))
    if "train" not in splits or {"val", "test"}.isdisjoint(splits):
        splits = [split_of(part, ignored="valid") or "train" for part in parts]
    return [replace(part, split=split) for part, split in zip(parts, splits)] if "train" in splits else parts


def _names_of_splits(parts: list[Part]) -> dict[str, str]:
    """`Training` and `test_images` name splits, as does `chest-test` beside `chest-train`. `stress test` does not."""
    by_rest: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in {name for part in parts for name in part.telling_names}:
        said = [word for word in words(name) if word not in FILLER_WORDS]
        rest = tuple(word for word in said if word not in SPLIT_WORDS)
        if len(rest) == len(said) - 1:
            by_rest[rest][name] = split_in(name)
    stated = [alike for rest, alike in by_rest.items() if not rest or len(set(alike.values())) > 1]
    return {name: split for alike in stated for name, split in alike.items()}


def _masks(parts: list[Part]) -> set[Part]:
    """The `.npy` files that are called as an archive's labels are, and the files that pair with pictures as masks.

    The path of a mask has more words for masks than its picture's has, for both may lie in `lung_segmentation/`.
    """
    masks = {part for part in parts if suffix_of(part.file) == ".npy" and without_split(part.stem) in ROLES}
    by_words: dict[tuple[str, ...], list[Part]] = defaultdict(list)
    for part in parts:
        by_words[tuple(word for word in words(" ".join([*part.folders, part.stem])) if word in MASK_WORDS)].append(part)
    for said, files in by_words.items():
        if any(Counter(fewer) < Counter(said) and _are_masks_of(files, others) for fewer, others in by_words.items()):
            masks.update(files)
    return masks if len(masks) < len(parts) else set()


def _passed_over_in_archives(parts: list[Part]) -> list[Part]:
    """The archives' masks. Stacks of one length in one split may be pictures and their masks too, and are refused."""
    passed_over = []
    for file, arrays in groupby((part for part in parts if part.key), lambda part: part.file):
        shapes, used = archive_shapes(Path(file)), list(arrays)
        stacks = [(part.split, shapes[part.key][0]) for part in used if part.key and is_stack(shapes[part.key])]
        if len(set(stacks)) < len(stacks):
            raise EavaeError(
                f"It is unclear which arrays of {file} are the pictures: {listed(part.key for part in used)}. Join "
                "those that are into one, and give the others to --ignore."
            )
        annotations(file, [str(part.key) for part in used], is_to_split=True)  # it checks the groups
        unused = set(picture_keys(Path(file))) - set(keys_to_read(Path(file)))
        passed_over += [replace(used[0], key=key) for key in sorted(unused)]
    return passed_over


def _are_masks_of(masks: list[Part], pictures: list[Part]) -> bool:
    """Whether most of the files have a picture of the same number or name.

    Two classes may number their files alike. So the pictures' folder must be named for images, or a mask must lie
    beside its picture and extend its name, or else the masks alone must have few grey levels.
    """

    def identity(part: Part) -> tuple[str, ...]:
        said = [word for word in words(part.stem) if word not in MASK_WORDS | FILLER_WORDS]
        return tuple([str(int(word)) for word in said if word.isdecimal()] or said)

    by_identity = {identity(part): part for part in pictures}
    pairs = [(mask, by_identity[identity(mask)]) for mask in masks if identity(mask) in by_identity]
    if len(pairs) <= len(masks) / 2:
        return False
    mask, picture = pairs[len(pairs) // 2]
    own_names = [set(words(name)) - set(SPLIT_WORDS) for name in picture.folders if name not in mask.folders]
    is_named_so = any(said & PICTURE_WORDS and said <= FILLER_WORDS for said in own_names)
    is_named_so |= any(each.folders == mask.folders and mask.stem.startswith(each.stem) for each in pictures)
    return is_named_so or 0 < _grey_levels(mask) <= MOST_MASK_VALUES < _grey_levels(picture)


def _grey_levels(part: Part) -> int:
    """How many values its first picture has, but for the rare ones that JPEG adds. It is 0 if that cannot be read."""
    if not (frame := next(part.read(Scaling())).frame):
        return 0
    counts = np.sort(np.unique(frame.pixels, return_counts=True)[1])
    return int((counts.cumsum() > RARE_SHARE * frame.pixels.size).sum())


def _below_their_splits(parts: list[Part]) -> list[Part]:
    """Keep only the folders that tell pictures apart, without the one that names a split. The first is the class."""
    paths = [list(part.folders) for part in parts]
    named = _names_of_splits(parts) if any(part.split != "train" for part in parts) else {}
    for path in paths:
        if names := [name for name in path if name in named]:
            for _ in range(path[:-1].count(names[0]) or 1):  # an archive may unpack as train/train/
                path.remove(names[0])
    shared = len(os.path.commonprefix(paths))
    return [replace(part, folders=tuple(path[shared:])) for part, path in zip(parts, paths)]


def _without_defects_in_validation(parts: list[Part]) -> list[Part]:
    """If training has only `good/`, the folders beside `val/good/` are not normal, and must calibrate no detector."""
    trained, validated = ({part.folders[:1] for part in parts if part.split == split} for split in ("train", "val"))
    if len(trained) > 1 or not trained < validated or () in trained:
        return parts
    defects = [part for part in parts if part.split == "val" and part.folders[:1] not in trained]
    warn(f"Left out of validation, as training has no such class: {_listed(defects)}. They may go into the test split.")
    return [part for part in parts if part.split != "val" or part.folders[:1] in trained]


def _listed(parts: list[Part]) -> str:
    names = ["/".join(part.telling_names[:3]) or Path(part.file).name for part in parts]
    counts = Counter(f"{name}[{part.key}]" if part.key else name for name, part in zip(names, parts))
    return listed(f"{name} ({count:,} files)" if count > 1 else name for name, count in counts.items())
