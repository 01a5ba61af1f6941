"""Which picture goes to which split. Pictures are known by their content, so names and order do not matter."""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.batching import Images, batches
from pyro_eavae.data.preparation import Preparation, Shape
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.schema import Schema

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
STRIPS = tuple(f"strips {layout}" for layout in range(5))  # the ways in which one scene gives a strip to each split
BY_EXPOSURE = (*STRIPS, *SPLITS)  # from the most seen by training to the least. A run stores positions in this list
SHARES = {"train": 0.7, "val": 0.1, "test": 0.2}
ENOUGH_TO_CALIBRATE = 20  # held-out groups, for a false-alarm rate of 0.05
RUNS = 20  # into which a single stack is cut. With more, more held-out frames would have a neighbour in training
USUAL_COPIES = 0.01  # most real sets have a few
FEWEST_LEFT = 10  # of a held-out split that loses most of its rows as copies
CHANCE_SDS = 4
MOST_SAMPLED = 32


class OtherData(EavaeError):
    """These are not the pictures that a run was trained on."""


@dataclass(frozen=True, repr=False)
class SplitRecord:
    """The pictures of a data set in the order of their use, and the split of each.

    `earlier` has the pictures of the runs that this one continues.
    """

    fingerprints: list[int]
    splits: list[str]
    earlier: dict[int, str] = field(default_factory=dict)

    def known(self) -> dict[int, str]:
        """For each picture, the split in which training saw most of it, in this run or an earlier one."""
        known = dict(self.earlier)
        for picture, split in zip(self.fingerprints, self.splits):
            known[picture] = min(split, known.get(picture, split), key=BY_EXPOSURE.index)
        return known

    def leaks(self) -> list[bool]:
        """For each picture, whether any of it is held out although training or validation has seen it."""
        known = self.known()

        def is_leak(picture: int, split: str) -> bool:
            if split in STRIPS:
                return self.earlier.get(picture, split) not in (split, "test")
            return split not in ("train", known[picture])

        return list(map(is_leak, self.fingerprints, self.splits))

    def has_same_pictures(self, other: "SplitRecord") -> bool:
        return (self.fingerprints, self.splits) == (other.fingerprints, other.splits)

    def select(self, rows: Sequence[int]) -> "SplitRecord":
        return SplitRecord([self.fingerprints[row] for row in rows], [self.splits[row] for row in rows], self.earlier)

    def rows_of(self, split: str) -> list[int]:
        return [row for row, each in enumerate(self.splits) if each == split]

    def as_tensors(self) -> dict[str, Tensor]:
        def numbers(splits: Iterable[str]) -> Tensor:
            return torch.tensor([BY_EXPOSURE.index(split) for split in splits], dtype=torch.uint8)

        return {
            "fingerprints": torch.tensor(self.fingerprints, dtype=torch.int64),
            "places": numbers(self.splits),
            "earlier_fingerprints": torch.tensor(list(self.earlier), dtype=torch.int64),
            "earlier_places": numbers(self.earlier.values()),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "SplitRecord":
        def splits(key: str) -> list[str]:
            return [BY_EXPOSURE[number] for number in tensors[key].tolist()]

        earlier = dict(zip(tensors["earlier_fingerprints"].tolist(), splits("earlier_places")))
        return cls(tensors["fingerprints"].tolist(), splits("places"), earlier)


class ResumeState(NamedTuple):
    """What a run passes on to data that is loaded for it.

    To load the run's own data again, `is_reload`. Otherwise the data is for a run that continues it, and may be new.
    For a run that saved no record of a folder's splits, `rebuild_record(source, shape)` gives one.
    A run that `is_older` was trained by a release that read a few kinds of file otherwise.
    """

    preparation: Preparation | None = None
    split_record: SplitRecord | None = None
    shape: Shape | None = None
    is_reload: bool = False
    rebuild_record: Callable[..., SplitRecord] | None = None
    is_older: bool = False
    schema: Schema | None = None

    def known(self) -> dict[int, str]:
        return self.split_record.known() if self.split_record else {}


def fingerprint(pixels: np.ndarray) -> int:
    """64 bits that are the same for a picture (C, H, W) in any lossless form: 8-bit, 16-bit or float, grey or RGB."""
    if len(pixels) == 3 and (pixels == pixels[0]).all():
        pixels = pixels[:1]
    values = pixels / np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else pixels
    return _digest(np.array(pixels.shape, "<i8"), np.ascontiguousarray(values, "<f4"))


def into_runs(
    groups: Sequence[Hashable], labels: Sequence[Hashable], units: Sequence[Hashable], has_test: bool
) -> list[Hashable]:
    """Cut groups into runs of consecutive rows, keeping the rows of each unit together.

    The k-th run of a group has the k-th part of each of its classes, so that a sorted array loses no class to a split.
    If the user `has_test` data, only validation calibrates the detector, and it needs more runs to get several.
    """
    total = 2 * RUNS if has_test else RUNS
    group_sizes, class_sizes = Counter(groups), Counter(zip(groups, labels))
    # Each class starts at an offset of its own, so that classes of a few rows do not all fall into the same runs.
    ranks = {key: number / len(class_sizes) for number, key in enumerate(class_sizes)}
    run_of: dict[Hashable, Hashable] = {}
    for group, label, unit in zip(groups, labels, units):
        run_count = math.ceil(total * group_sizes[group] / len(groups))
        run_of.setdefault(unit, (group, ranks[group, label] * run_count // class_sizes[group, label]))
        ranks[group, label] += 1
    return [run_of[unit] for unit in units]


def assign_splits(
    fingerprints: Sequence[int], groups: Sequence[Hashable], stated: Sequence[str], known: Mapping[int, str]
) -> list[str]:
    """Each picture's split. A held-out split that the user has not `stated` is drawn from "train", in whole groups.

    The order of drawing follows from the groups' content. A group that an earlier run has seen keeps its split.
    """
    to_draw = [split for split in ("test", "val") if split not in stated]
    pool = _by_content(fingerprints, groups, [row for row, split in enumerate(stated) if split == "train"])
    if len(pool) <= len(to_draw):
        raise EavaeError(
            f"There are only {len(pool)} different observations, or groups of them, to train on and to hold out. "
            "Give more, or a finer --group-by."
        )
    assigned = {}
    for key, rows in pool.items():
        if before := [known[fingerprints[row]] for row in rows if fingerprints[row] in known]:
            split = min(before, key=BY_EXPOSURE.index)
            keeps_strips = split in STRIPS and before == [split] * len(rows)
            assigned[key] = split if split in to_draw or keeps_strips else "train"
    free = sorted(pool.keys() - assigned.keys())
    for split, count in _held_out_counts(len(pool), to_draw).items():
        missing = max(0, count - list(assigned.values()).count(split))
        assigned |= dict.fromkeys(free[:missing], split)
        free = free[missing:]
    drawn = {row: assigned.get(key, "train") for key, rows in pool.items() for row in rows}
    return [drawn.get(row, split) for row, split in enumerate(stated)]


def assign_strips(fingerprints: Sequence[int], groups: Sequence[Hashable], known: Mapping[int, str]) -> list[str]:
    """The layouts of strips in turn. Groups and copies share one, and a scene of an earlier run keeps its own."""
    of_group = {group: STRIPS[turn % len(STRIPS)] for turn, group in enumerate(dict.fromkeys(groups))}
    layouts = {picture: split for picture, split in known.items() if split != "test"}
    return [layouts.setdefault(picture, of_group[group]) for picture, group in zip(fingerprints, groups)]


def rows_without_leaks(record: SplitRecord) -> list[int]:
    """The rows that are left when nothing is held out that training, or for a test picture validation, has seen."""
    rows = [row for row, is_leak in enumerate(record.leaks()) if not is_leak]
    if not fills_every_split(record.select(rows).splits):
        raise EavaeError("A held-out split has only copies of pictures that training sees. Give it others.")
    announce_leaks(len(record.splits) - len(rows), len(record.splits))
    return rows


def find_copies(values: Mapping[str, Images], earlier: dict[int, str]) -> tuple[dict[str, np.ndarray], SplitRecord]:
    """For a user's own splits: the rows to keep of each that has copies of seen ones, and the record of all kept."""
    kept, record, dropped = {}, SplitRecord([], [], earlier), 0
    for split, x in values.items():
        if not x[:MOST_SAMPLED].nan_to_num().equal(x[:MOST_SAMPLED].nan_to_num()):
            continue  # a Dataset that augments at random has no fingerprints
        described = [_described(batch.numpy()) for batch in batches(x, 64)]
        fingerprints, is_blank = map(np.concatenate, zip(*described))
        is_seen = np.array(SplitRecord(fingerprints.tolist(), [split] * len(x), record.known()).leaks())
        is_copy = is_seen & ~is_blank
        if is_copy.any() and not _repeat_by_chance(x, is_seen, record):
            if (~is_copy & ~is_blank).sum() < min(FEWEST_LEFT, is_copy.sum()):
                raise UsageError(
                    f"{is_copy.sum():,} of the {len(x):,} observations in {split} are copies of ones that the model "
                    "is trained or validated on. Give each split observations of its own."
                )
            kept[split], fingerprints = np.flatnonzero(~is_copy), fingerprints[~is_copy]
            dropped += is_copy.sum()
        record.fingerprints.extend(fingerprints.tolist())
        record.splits.extend([split] * len(fingerprints))
    announce_leaks(dropped, len(record.splits))
    return kept, record


def announce_leaks(count: int, total: int) -> None:
    if count:
        say = warn if count > USUAL_COPIES * total else log.info
        say(f"{count:,} held-out observations are copies of ones that training or validation sees, and were left out.")


def find_recorded(
    record: SplitRecord, fingerprints: Sequence[int], name: str, passed_over: Collection[int] = ()
) -> tuple[list[int], SplitRecord]:
    """The rows that hold a run's pictures, in its order, and the record of those. It says what has changed.

    Pictures that training would have `passed_over`, such as masks, do not count as new.
    """
    rows_of = defaultdict(list)
    for row, picture in enumerate(fingerprints):
        rows_of[picture].append(row)
    found = record.select([row for row, picture in enumerate(record.fingerprints) if picture in rows_of])
    gone, new = len(record.splits) - len(found.splits), len(rows_of.keys() - record.known().keys() - set(passed_over))
    if not fills_every_split(found.splits):
        raise OtherData(
            f"{name} holds other pictures than the run was trained on: {gone:,} of its {len(record.splits):,} are "
            "missing or changed. Give the folder that now holds them as --data-root."
        )
    if gone:
        warn(
            f"The data in {name} has changed since training: {gone:,} pictures are gone or changed, and {new:,} are "
            "new. The new ones are left out, and the rest keep their splits."
        )
    elif new:
        log.info(f"{name} holds {new:,} pictures that the run did not use. They are left out.")
    copies = (rows_of[picture] for picture in found.fingerprints)
    return [rows.pop(0) if len(rows) > 1 else rows[0] for rows in copies], found


def fills_every_split(splits: Iterable[str]) -> bool:
    taken = set(splits)
    return taken >= set(SPLITS) or not taken.isdisjoint(STRIPS)


def _described(batch: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Each row's fingerprint, and whether it is blank."""
    return list(map(fingerprint, batch)), np.ptp(batch.reshape(len(batch), -1), axis=1) == 0


def _repeat_by_chance(x: Images, is_seen: np.ndarray, seen: SplitRecord) -> bool:
    """Whether held-out vectors of counts repeat those that were `seen` no more often than those repeat each other.

    That share estimates the chance that a new draw is a repeat (Good, 1953).
    """
    if len(x.shape) > 2 or (x[:MOST_SAMPLED] % 1).any():
        return False
    counts = np.array(list(Counter(seen.fingerprints).values()))
    chance = (counts[counts > 1].sum() + 1) / (counts.sum() + 2)
    variance = chance * (1 - chance) * (1 / len(x) + 2 / (counts.sum() + 1))  # repeats among the seen come in pairs
    return bool(is_seen.mean() <= chance + CHANCE_SDS * math.sqrt(variance))


def _held_out_counts(total: int, to_draw: list[str]) -> dict[str, int]:
    """Validation grows until enough groups are drawn to calibrate the detector, if that takes at most a third."""
    whole = sum(SHARES[split] for split in ("train", *reversed(to_draw)))
    counts = {split: max(1, round(total * SHARES[split] / whole)) for split in to_draw}
    if "val" in counts and total >= 3 * ENOUGH_TO_CALIBRATE:
        counts["val"] = max(counts["val"], ENOUGH_TO_CALIBRATE - counts.get("test", 0))
    return counts


def _by_content(fingerprints: Sequence[int], groups: Sequence[Hashable], rows: list[int]) -> dict[int, list[int]]:
    """The rows of each group, under a key that two groups share if they hold the same pictures."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    merged: dict[int, list[int]] = defaultdict(list)
    for row in rows:
        members[groups[row]].append(row)
    for group in members.values():
        merged[_digest(np.array(sorted({fingerprints[row] for row in group}), "<i8"))] += group
    return merged


def _digest(*arrays: np.ndarray) -> int:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)
