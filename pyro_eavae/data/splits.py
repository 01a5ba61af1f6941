"""Which observation goes to which split. A run knows its observations by their content, whatever their names."""

import hashlib
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
import torch
from torch import Tensor

from pyro_eavae.batching import Images, batches, subsample
from pyro_eavae.data.preparation import Preparation, Shape
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.schema import Schema

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
STRIPS = tuple(f"strips {layout}" for layout in range(5))  # the ways in which one scene gives a strip to each split
BY_EXPOSURE = (*STRIPS, *SPLITS)  # from the most seen by training to the least. A run stores positions in this list
SHARES = {"train": 0.7, "val": 0.1, "test": 0.2}
ENOUGH_TO_CALIBRATE = 20  # held-out groups, for a false-alarm rate of 0.05
USUAL_COPIES = 0.01  # most real sets have a few
FEWEST_LEFT = 10  # of a held-out split that loses most of its rows as copies
MOST_SAMPLED = 32
# A table's rows are cut into 100 blocks. This layout runs through them twice, with five blocks at each place.
BLOCKS, LAYOUT = 100, ("train", "train", "test", "train", "train", "train", "val", "test", "train", "train")
COMPARED_ROWS, COMPARED_COLUMNS, CHANCE = 500, 64, 0.01  # to judge whether a row could repeat by chance
STRETCH, FEWEST_DISTINCT = 32, 8  # so many rows in one order do not, however little each holds

# Held-out rows have leaked if they equal training rows over this many times as often as by chance, at this p-value.
TIMES_CHANCE, LEAK_P_VALUE = 2, 1e-3
SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation"), "val")
RUN_TOGETHER = re.compile(r"(x|y)?(train|test|val)(x|y|set|data|images|labels|masks)?")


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
    `check_picture` may refuse a picture that the run cannot take.
    """

    preparation: Preparation | None = None
    split_record: SplitRecord | None = None
    shape: Shape | None = None
    is_reload: bool = False
    check_picture: Callable[[Any], None] | None = None
    schema: Schema | None = None

    def known(self) -> dict[int, str]:
        return self.split_record.known() if self.split_record else {}


def fingerprint(pixels: np.ndarray) -> int:
    """64 bits that are the same for a picture (C, H, W) in any lossless form: 8-bit, 16-bit or float, grey or RGB."""
    if len(pixels) == 3 and (pixels == pixels[0]).all():
        pixels = pixels[:1]
    values = pixels / np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else pixels
    return _digest(np.array(pixels.shape, "<i8"), np.ascontiguousarray(values, "<f4"))


def fingerprints_of(x: Images) -> np.ndarray:
    return np.array([fingerprint(row) for batch in batches(x, 64) for row in batch.numpy()], "i8")


def numbered(groups: Iterable[Hashable]) -> np.ndarray:
    """A number for each row's group, in the order in which the groups first come."""
    return pd.factorize(pd.Series(groups))[0]


def words(name: str) -> list[str]:
    """`x_train`, `xTrain` and `xtrain` all give x and train."""
    found: list[str] = []
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]", name):
        joined = RUN_TOGETHER.fullmatch(word.lower())
        found += filter(None, joined.groups()) if joined else [word.lower()]
    return found


def split_in(name: str) -> str:
    """The split that a word of the name stands for. Among the arrays of one archive, that is enough."""
    return next((SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS), "")


def without_split(name: str) -> str:
    return "_".join(word for word in words(name) if word not in SPLIT_WORDS)


def assign_rows(stated: np.ndarray, groups: np.ndarray | None, seen: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The split and the group of each row of a table. Its values play no part, so neither do their units.

    A row keeps the split in which an earlier run has `seen` it, and a held-out split that the user has `stated`.
    """
    if groups is not None:
        if len(set(zip(groups, stated))) > len(set(groups)):
            raise UsageError("A group has rows in two of the data's own splits. Give each split groups of its own.")
        keys = [_digest(np.array([group], "<i8")) for group in groups]
        known = SplitRecord([key for key, split in zip(keys, seen) if split], list(filter(None, seen))).known()
        return np.array(assign_splits(keys, keys, stated.tolist(), known)), groups
    assigned, blocks = stated.astype("U5"), np.zeros(len(stated), int)
    for split in set(stated):
        rows = np.flatnonzero(stated == split)
        blocks[rows] = np.arange(len(rows)) * BLOCKS // len(rows) + BLOCKS * SPLITS.index(split)
        if split == "train":
            layout = np.array([("train" if each in stated else each) for each in LAYOUT])
            layout = np.tile(layout, 2) if len(rows) >= 2 * len(LAYOUT) else layout
            assigned[rows] = layout[blocks[rows] * len(layout) // BLOCKS]
    is_exposed = [before in SPLITS[: SPLITS.index(split)] for before, split in zip(seen, assigned)]
    return np.where(is_exposed, seen, assigned), blocks


def with_every_class(assigned: Any, stated: Any, groups: Any, classes: Iterable[np.ndarray]) -> np.ndarray:
    """Where we have held out all of a class, training gets the first half of its groups, or else of its rows."""
    assigned, is_ours = np.array(assigned, "U5"), np.asarray(stated) == "train"
    groups = np.arange(len(assigned)) if groups is None else np.asarray(groups)
    for column in classes:
        for each in np.setdiff1d(column[is_ours], column[assigned == "train"]):
            if "train" not in assigned[members := is_ours & (column == each)]:  # it may have come with another's group
                found = np.unique(groups[members])
                assigned[is_ours & np.isin(groups, found[: math.ceil(len(found) / 2)])] = "train"
    return assigned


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


def without_held_out_copies(record: SplitRecord) -> tuple[list[int], SplitRecord]:
    """The rows and the record that are left when nothing is held out that training or validation has seen."""
    rows = [row for row, is_leak in enumerate(record.leaks()) if not is_leak]
    if not fills_every_split((kept := record.select(rows)).splits):
        raise EavaeError(
            "A held-out split is empty once training has every class, or has only copies of pictures that the model "
            "sees. Add new pictures."
        )
    announce_copies(len(record.splits) - len(rows), len(record.splits))
    return rows, kept


def find_copies(
    values: Mapping[str, Images], earlier: dict[int, str], groups: Mapping[str, Tensor]
) -> tuple[dict[str, np.ndarray], SplitRecord]:
    """For a user's own splits: the rows to keep of each that has copies of seen ones, and the record of all kept.

    A row that an `earlier` run has seen takes its whole group with it.
    """
    kept, record, dropped = {}, SplitRecord([], [], earlier), 0
    for split, x in values.items():
        if not x[:MOST_SAMPLED].nan_to_num().equal(x[:MOST_SAMPLED].nan_to_num()):
            continue  # a Dataset that augments at random has no fingerprints
        fingerprints = fingerprints_of(x)
        is_seen = np.array(SplitRecord(fingerprints.tolist(), [split] * len(x), record.known()).leaks())
        is_copy = are_copies(x, fingerprints, is_seen, record.fingerprints, values["train"])
        if split in groups:
            is_copy |= np.isin(groups[split], groups[split][is_copy & np.isin(fingerprints, list(earlier))])
        if is_copy.any():
            if (~is_seen & ~is_copy).sum() < min(FEWEST_LEFT, is_copy.sum()):
                raise UsageError(
                    f"{is_copy.sum():,} of the {len(x):,} observations in {split} are copies of ones that the model "
                    "is trained or validated on. Give each split observations of its own."
                )
            kept[split], fingerprints = np.flatnonzero(~is_copy), fingerprints[~is_copy]
            dropped += is_copy.sum()
        record.fingerprints.extend(fingerprints.tolist())
        record.splits.extend([split] * len(fingerprints))
    what = "held-out observations are copies of ones that the model has seen, or in a group with such copies"
    announce_copies(dropped, len(record.splits), what if earlier and groups else "")
    return kept, record


def are_copies(
    x: Images, fingerprints: np.ndarray, is_repeat: np.ndarray, before: Sequence[int] = (), others: Images | None = None
) -> np.ndarray:
    """Which of the rows that repeat another cannot have done so by chance.

    Such a row holds too much information, among `others` or else among `x`. Or it lies in a stretch of rows that has
    come in the same order in `x`, or among the fingerprints `before` it.
    """
    if not is_repeat.any():
        return is_repeat
    is_in_stretch = _in_repeated_stretches(np.append(np.array(before, "i8"), fingerprints))[-len(x) :]
    return is_repeat & (is_in_stretch | _are_telling(x, fingerprints, is_repeat, others))


def _are_telling(x: Images, fingerprints: np.ndarray, asked: np.ndarray, others: Images | None) -> np.ndarray:
    """Which of the `asked` rows hold too much information to repeat by chance. Any picture does, but a blank one."""
    others = x if others is None else others
    distinct, first = np.unique(fingerprints[asked], return_index=True)
    rows = (row for numbers in np.array_split(np.flatnonzero(asked)[first], len(first) // 64 + 1) for row in x[numbers])
    if len(x.shape) > 2:
        return np.isin(fingerprints, distinct[[bool(row.min() < row.max()) for row in rows]])
    sample = subsample(others, COMPARED_ROWS)
    usual = np.fmin.reduce(sample.numpy()), sample.nanmedian(0).values.numpy(), np.fmax.reduce(sample.numpy())
    information = np.array([_information(row.numpy(), sample.numpy(), *usual) for row in rows])
    return np.isin(fingerprints, distinct[information > math.log(len(others) / CHANCE)])


def _in_repeated_stretches(fingerprints: np.ndarray) -> np.ndarray:
    """Which rows lie in a varied stretch of consecutive rows that has come before."""
    if len(fingerprints) <= STRETCH:
        return np.zeros(len(fingerprints), bool)
    stretches = np.lib.stride_tricks.sliding_window_view(fingerprints, STRETCH)
    checksums = stretches @ np.random.default_rng(0).integers(2**62, size=STRETCH)
    is_repeat = np.array(pd.Index(checksums).duplicated())
    is_repeat[is_repeat] = np.count_nonzero(np.diff(np.sort(stretches[is_repeat])), axis=1) + 1 >= FEWEST_DISTINCT
    return np.convolve(is_repeat, np.ones(STRETCH)) > 0


def holds_out_trained_rows(parent: SplitRecord, later: SplitRecord) -> bool:
    """Whether the `later` data holds out rows that the `parent` run was trained on, by a binomial test.

    Rows with few possible values, such as ratings, can be equal by chance, so no single match proves it. The share of
    the parent's own held-out rows that match its training rows shows how often that happens.
    """
    trained = Counter(parent.select(parent.rows_of("train")).fingerprints)

    def matches(record: SplitRecord) -> list[bool]:
        """Only with rows that were trained on once, since common rows match in any data."""
        return [trained[row] == 1 for row, split in zip(record.fingerprints, record.splits) if split != "train"]

    usual, found = matches(parent), matches(later)
    limit = min(1, TIMES_CHANCE * (sum(usual) + 1) / (len(usual) + 1))
    return scipy.stats.binom.sf(sum(found) - 1, len(found), limit) < LEAK_P_VALUE


def announce_copies(count: int, total: int, what: str = "") -> None:
    if count:
        what = what or "held-out observations are copies of ones that training or validation sees"
        (warn if count > USUAL_COPIES * total else log.warning)(f"{count:,} {what}, and were left out.")


def find_recorded(record: SplitRecord, fingerprints: Sequence[int], name: str) -> tuple[list[int], SplitRecord]:
    """The rows that hold a run's pictures, in its order, and the record of those. It says what has changed."""
    rows_of = defaultdict(list)
    for row, picture in enumerate(fingerprints):
        rows_of[picture].append(row)
    found = record.select([row for row, picture in enumerate(record.fingerprints) if picture in rows_of])
    gone, new = len(record.splits) - len(found.splits), len(rows_of.keys() - record.known().keys())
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


def _information(row: np.ndarray, sample: np.ndarray, least: np.ndarray, median: np.ndarray, most: np.ndarray) -> float:
    """The surprise, in nats, of the row's values where they differ from those of the most similar other row.

    A row that repeats by chance also has near repeats, however its columns depend on each other. One that is at the
    bottom, the middle or the top of every column, as silence is, holds nothing. Only order and equality count.
    """
    columns = np.flatnonzero((row < median) | (row > median))
    if not (len(columns) and (row > least).any() and (row < most).any()):
        return 0
    columns = columns[:: math.ceil(len(columns) / COMPARED_COLUMNS)]
    differs = sample[:, columns] != row[columns]
    differs = differs[differs.any(1)]
    surprises = np.log((len(differs) + 1) / ((~differs).sum(0) + 1))
    return float((differs @ surprises).min(initial=math.inf))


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
