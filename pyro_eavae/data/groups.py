"""Which of a user's pictures are related, and the splits that keep them together."""

import logging
import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from pyro_eavae.data import splits
from pyro_eavae.data.archives import Annotations, joined
from pyro_eavae.data.contents import Part
from pyro_eavae.data.dataset import Source, class_columns
from pyro_eavae.data.formats.io import READABLE, suffix_of
from pyro_eavae.data.splits import SPLITS, SplitRecord
from pyro_eavae.errors import EavaeError, UsageError, warn

log = logging.getLogger(__name__)

MOST_CLASSES = 10  # more subfolders than this are taken for subjects, such as patients
SUBJECT = re.compile(r"(p|pt|patient|sub|subject|participant|person|case|donor|animal|mouse)[ _-]?\d+", re.IGNORECASE)
FEWEST_GROUPS, FEWEST_IMAGES = 10, 10
BLOCKS = 20  # into which a single stack is cut. With more, more held-out frames would have a neighbour in training
FEWEST_SCENES_TO_HOLD_OUT = 30  # for patches. With fewer, each scene gives a strip to each split
PATTERNS = {"folder": r"^(.*?)[^/]*$", "file": r"^(.*?)(?:\[[^/]*\])?$", "picture": r".*"}


class Entry(NamedTuple):
    """The picture that was read as number `row`, with its own row of its part's annotations.

    `split` is the one that the user gave it.
    """

    row: int
    name: str
    fingerprint: int
    part: Part
    split: str
    patient: str
    annotations: Annotations


Selection = tuple[list[Entry], SplitRecord, list[Hashable]]  # the pictures in use, their splits and their groups


def split_anew(entries: list[Entry], source: Source, known: dict[int, str]) -> Selection:
    """Keep the user's own splits, and draw the others in whole groups. `known` is what earlier runs have seen."""
    if len(entries) < FEWEST_IMAGES and not source.patches:
        raise EavaeError(
            f"{source.name} has {len(entries)} readable images, and training needs at least {FEWEST_IMAGES}. "
            "For a few large pictures, use --patches. Vectors go in one .npy or .npz file, which is given alone."
        )
    entries = _without_stated_relatives(_without_stated_copies(entries, known), source)
    has_stated_splits = any(entry.split != "train" for entry in entries)
    if not has_stated_splits:
        entries.sort(key=lambda entry: entry.fingerprint)
    fingerprints, stated = [entry.fingerprint for entry in entries], [entry.split for entry in entries]

    pool = {entry.fingerprint for entry in entries if entry.split == "train"}
    fewest = len(SPLITS) if has_stated_splits else FEWEST_SCENES_TO_HOLD_OUT
    gives_strips = source.patches and not source.group_by and len(pool) < fewest
    groups, rule = find_groups(entries, source, may_cut=not gives_strips)
    if gives_strips:
        strips = splits.assign_strips(fingerprints, groups, known)
        assigned = [layout if split == "train" else split for split, layout in zip(stated, strips)]
    else:
        assigned = splits.assign_splits(fingerprints, groups, stated, known)
        classes = [] if source.patches else class_columns(joined([entry.annotations for entry in entries]))
        assigned = splits.with_every_class(assigned, stated, splits.numbered(groups), classes).tolist()

    kept, record = splits.without_held_out_copies(SplitRecord(fingerprints, assigned, known))
    sizes = "{train:,} pictures train, {val:,} validate and {test:,} test".format_map(Counter(record.splits))
    log.info(f"{'Each picture gives a strip to each split' if gives_strips else sizes}, {rule} (see --group-by).")
    return [entries[row] for row in kept], record, [groups[row] for row in kept]


def find_again(entries: list[Entry], source: Source, record: SplitRecord) -> Selection:
    """The pictures of a run, in the splits of its record."""
    rows, record = splits.find_recorded(record, [entry.fingerprint for entry in entries], source.name)
    found = [entries[row] for row in rows]
    try:
        return found, record, find_groups(found, source)[0]
    except UsageError:  # files may have been renamed since, so that --group-by no longer matches
        return found, record, list(rows)


def find_groups(entries: Sequence[Entry], source: Source, may_cut: bool = True) -> tuple[list[Hashable], str]:
    """Each picture's group, and the rule in words. Too few groups are cut into blocks, if it `may_cut`."""
    if source.group_by:
        return [stated_group(entry, source) for entry in entries], f"grouped by {source.group_by}"
    if all("groups" in entry.annotations for entry in entries):
        return [str(entry.annotations["groups"]) for entry in entries], "grouped by the array groups"
    depth = _depth_of_subjects(entries)
    units = [_unit(entry, depth) for entry in entries]
    related, first_units = DisjointSet(units), dict[Hashable, Hashable]()
    for entry, unit in zip(entries, units):
        # A subject is a DICOM patient, or else the name of a folder, in whichever class or split it lies.
        if subject := entry.patient or entry.part.folders[:depth][depth - 1 :]:
            related.merge(unit, first_units.setdefault(subject, unit))
    groups = [related[unit] for unit in units]
    if may_cut and not _are_enough(groups, entries):
        units = units if _are_enough(units, entries) else list(range(len(entries)))
        rule = "in blocks of consecutive frames, as there are too few files or subjects to hold whole ones out"
        return _blocks(entries, groups, units), rule
    if any(entry.patient for entry in entries):
        return groups, "grouped by patient"
    if not depth and len({entry.part.folders for entry in entries}) > 1:
        return groups, "grouped by file, with subfolders taken for classes and not for subjects"
    return groups, "grouped by subfolder" if depth else "grouped by file"


def stated_group(entry: Entry, source: Source) -> str:
    assert source.group_by
    if source.group_by == "patient":
        if not entry.patient:
            raise UsageError(f"--group-by patient needs DICOM files that name one, and {entry.name} does not.")
        return entry.patient
    relative = Path(entry.name.removeprefix(source.name)).as_posix().lstrip("/")
    try:
        match = re.search(PATTERNS.get(source.group_by, source.group_by), relative)
    except re.error as error:
        raise UsageError(f"--group-by takes file, folder, patient, picture or a regular expression: {error}.") from None
    if not match:
        raise UsageError(f"--group-by {source.group_by!r} does not match {relative}.")
    return match[1 if match.groups() else 0] or ""


def _without_stated_copies(entries: list[Entry], known: dict[int, str]) -> list[Entry]:
    """All but the copies in the user's held-out splits. If `val` is mostly copies, its rest is trained on."""
    record = SplitRecord([entry.fingerprint for entry in entries], [entry.split for entry in entries], known)
    kept = [entry for entry, is_leak in zip(entries, record.leaks()) if not is_leak]
    splits.announce_copies(len(entries) - len(kept), len(entries))
    if sum(entry.split == "val" for entry in kept) < record.splits.count("val") / 2:
        return [entry._replace(split="train") if entry.split == "val" else entry for entry in kept]
    return kept


def _without_stated_relatives(entries: list[Entry], source: Source) -> list[Entry]:
    """A group that lies in two of the user's splits stays only in the one that training sees more of."""
    groups, rule = find_groups(entries, source, may_cut=False)
    home = {group: split for split in reversed(SPLITS) for group, entry in zip(groups, entries) if entry.split == split}
    if lost := [entry.name for entry, group in zip(entries, groups) if entry.split != home[group]]:
        fault = f"{len(lost):,} held-out pictures, such as {lost[0]}, have relatives in another split when {rule}"
        advice = "Give --group-by folder if they are other subjects of the same name, or file if they are classes."
        if set(home.values()) != {entry.split for entry in entries}:
            raise EavaeError(f"{fault}, and a split has no others. Give each split subjects of its own. {advice}")
        warn(f"{fault}. They were left out. {advice}")
    return [entry for entry, group in zip(entries, groups) if entry.split == home[group]]


def _depth_of_subjects(entries: Sequence[Entry]) -> int:
    """The first depth whose subfolders are many, or mostly have names like `patient3`. It is 0 if there is none.

    Those that the user's own splits share do not count among the many, since they are classes.
    """
    trained = {entry.part.folders for entry in entries if entry.split == "train"}
    held_out = {entry.part.folders for entry in entries if entry.split != "train"}
    for depth in range(1, max(map(len, trained), default=0) + 1):
        subfolders = {folders[:depth] for folders in trained if len(folders) >= depth}
        classes = {folders[:depth] for folders in held_out}
        if classes != subfolders and all(folders[-1].isdecimal() for folders in subfolders):
            classes = set()  # each split numbers its own subjects
        named = [folders for folders in subfolders if SUBJECT.fullmatch(folders[-1])]
        if len(subfolders - classes) > MOST_CLASSES or len(named) > len(subfolders) / 2:
            return depth
    return 0


def _unit(entry: Entry, depth: int) -> Hashable:
    """A subject's folder, or else a file with its copies in other formats, as `a.png` and `a.jpg`."""
    folders, file = entry.part.folders, entry.part.file
    if 0 < depth <= len(folders):
        return entry.split, folders[:depth]
    return entry.split, Path(file).with_suffix("") if suffix_of(file) in READABLE else file  # IM.001 is not IM.002


def _are_enough(groups: list[Hashable], entries: Sequence[Entry]) -> bool:
    """Whether the splits can be drawn from whole groups: there are enough, and none holds most of the pictures."""
    sizes = Counter(group for group, entry in zip(groups, entries) if entry.split == "train")
    return sizes.total() == len(sizes) or (len(sizes) >= FEWEST_GROUPS and max(sizes.values()) <= sizes.total() / 2)


def _blocks(entries: Sequence[Entry], groups: list[Hashable], units: list[Hashable]) -> list[Hashable]:
    """Cut groups into blocks of consecutive frames, with slice 9 before slice 10. The frames of a unit stay together.

    If the user has a test split, only validation calibrates the detector, and it needs more blocks to get several.
    """

    def by_number(row: int) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entries[row].name)

    keys = [(entry.split, group) for entry, group in zip(entries, groups)]
    split_sizes, sizes, ranks = Counter(entry.split for entry in entries), Counter(keys), Counter[Hashable]()
    total = 2 * BLOCKS if split_sizes["test"] else BLOCKS
    block_of: dict[Hashable, Hashable] = {}
    for row in sorted(range(len(entries)), key=by_number):
        key = keys[row]
        count = math.ceil(total * sizes[key] / split_sizes[entries[row].split])
        block_of.setdefault(units[row], (key, ranks[key] * count // sizes[key]))
        ranks[key] += 1
    return [block_of[unit] for unit in units]
