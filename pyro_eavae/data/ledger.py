"""Which picture went to which split. Pictures are known by their content, so names and order do not matter."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.data.preparation import Preparation
from pyro_eavae.errors import EavaeError, warn

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
STRIPS = tuple(f"strips {layout}" for layout in range(5))  # a scene that gives a strip to each split
PLACES = (*STRIPS, *SPLITS)  # from the most seen by training to the least
SHARES = {"train": 0.7, "val": 0.1, "test": 0.2}
USUAL_COPIES = 0.01  # most real sets have a few, if only blank ones


class OtherData(EavaeError):
    """These are not the pictures that a run was trained on."""


@dataclass(frozen=True)
class Ledger:
    """The pictures of a data set, in the order of their use. `earlier` has those of the runs before this one."""

    fingerprints: list[int]
    places: list[str]
    earlier: dict[int, str] = field(default_factory=dict)

    def known(self) -> dict[int, str]:
        """Each picture's most seen place, in this run or an earlier one."""
        known = dict(self.earlier)
        for picture, place in zip(self.fingerprints, self.places):
            known[picture] = min(place, known.get(picture, place), key=PLACES.index)
        return known

    def leaks(self) -> list[bool]:
        """For each picture, whether any of it is held out although training or validation has seen it."""
        known = self.known()
        return [
            self.earlier.get(picture, place) not in (place, "test")
            if place in STRIPS
            else place not in ("train", known[picture])
            for picture, place in zip(self.fingerprints, self.places)
        ]

    def has_same_pictures(self, other: "Ledger") -> bool:
        return (self.fingerprints, self.places) == (other.fingerprints, other.places)

    def select(self, rows: Sequence[int]) -> "Ledger":
        return Ledger([self.fingerprints[row] for row in rows], [self.places[row] for row in rows], self.earlier)

    def as_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for prefix, pictures, places in (
            ("", self.fingerprints, self.places),
            ("earlier_", list(self.earlier), list(self.earlier.values())),
        ):
            tensors[f"{prefix}fingerprints"] = torch.tensor(pictures, dtype=torch.int64)
            tensors[f"{prefix}places"] = torch.tensor([PLACES.index(place) for place in places], dtype=torch.uint8)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Ledger":
        places, earlier = ([PLACES[code] for code in tensors[key].tolist()] for key in ("places", "earlier_places"))
        return cls(
            tensors["fingerprints"].tolist(), places, dict(zip(tensors["earlier_fingerprints"].tolist(), earlier))
        )


class Past(NamedTuple):
    """What a run passes on to data that is loaded for it.

    To load the run's own data again, `is_reload`. Otherwise the data is for a run that continues it, and may be new.
    """

    preparation: Preparation | None = None
    ledger: Ledger | None = None
    shape: tuple[int, int, int] | None = None
    is_reload: bool = False

    def known(self) -> dict[int, str]:
        return self.ledger.known() if self.ledger else {}


def fingerprint(pixels: np.ndarray) -> int:
    """64 bits that are the same for a picture (C, H, W) in any lossless form: 8-bit, 16-bit or float, grey or RGB."""
    if len(pixels) == 3 and (pixels == pixels[0]).all():
        pixels = pixels[:1]
    values = pixels / np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else pixels
    return _digest(np.array(pixels.shape, "<i8"), np.ascontiguousarray(values, "<f4"))


def deal(
    fingerprints: Sequence[int], groups: Sequence[Hashable], stated: Sequence[str | None], known: Mapping[int, str]
) -> list[str]:
    """Each picture's place. The splits that the user has not `stated` are dealt, in whole groups, from the rest.

    The order of dealing follows from the groups' content. A group that an earlier run has seen keeps its place.
    """
    wanted = ["train", *(split for split in SPLITS[1:] if split not in stated)]
    pool = _by_content(fingerprints, groups, [row for row, split in enumerate(stated) if split in (None, "train")])
    if len(pool) < len(wanted):
        raise EavaeError(
            f"There are only {len(pool)} different pictures, or groups of them, to share among {', '.join(wanted)}. "
            "Give more pictures, or a finer --group-by."
        )
    dealt = {}
    for key, rows in pool.items():
        before = [known[fingerprints[row]] for row in rows if fingerprints[row] in known]
        if before:
            place = min(before, key=PLACES.index)
            keeps_strips = place in STRIPS and len(set(before)) == 1 and len(before) == len(rows)
            dealt[key] = place if place in wanted or keeps_strips else "train"
    undealt = sorted(pool.keys() - dealt.keys())
    for split in reversed(wanted[1:]):
        due = max(1, round(len(pool) * SHARES[split] / sum(SHARES[each] for each in wanted)))
        missing = max(0, due - list(dealt.values()).count(split))
        dealt |= dict.fromkeys(undealt[:missing], split)
        undealt = undealt[missing:]
    places = {row: dealt.get(key, "train") for key, rows in pool.items() for row in rows}
    return [places.get(row) or str(split) for row, split in enumerate(stated)]


def deal_strips(fingerprints: Sequence[int], known: Mapping[int, str]) -> list[str]:
    """The layouts of strips in turn. Copies share one, and a scene that an earlier run has seen keeps its place."""
    layouts = {picture: STRIPS[turn % len(STRIPS)] for turn, picture in enumerate(dict.fromkeys(fingerprints))}
    before = {picture: place for picture, place in known.items() if place != "test"}
    return [before.get(picture, layouts[picture]) for picture in fingerprints]


def without_leaks(ledger: Ledger) -> list[int]:
    """The rows that are left when no picture is held out that training, or for a test picture validation, has seen."""
    leaks = ledger.leaks()
    rows = [row for row, is_leak in enumerate(leaks) if not is_leak]
    if set(ledger.select(rows).places) != set(ledger.places):
        warn("A whole held-out split repeats pictures that were trained on. Held-out figures will be too good.")
        return list(range(len(leaks)))
    if count := sum(leaks):
        say_of_copies(
            f"{count:,} held-out images are copies of ones that training sees, and were left out.", count / len(leaks)
        )
    return rows


def say_of_copies(message: str, share: float) -> None:
    (warn if share > USUAL_COPIES else log.info)(message)


def follow(recorded: Ledger, fingerprints: Sequence[int], name: str) -> tuple[list[int], Ledger]:
    """The rows that hold a run's pictures, in its order, and the ledger of those. It says what has changed."""
    rows_of = defaultdict(list)
    for row, picture in enumerate(fingerprints):
        rows_of[picture].append(row)
    found = recorded.select([entry for entry, picture in enumerate(recorded.fingerprints) if picture in rows_of])
    gone, new = len(recorded.places) - len(found.places), len(rows_of.keys() - recorded.known().keys())
    if not fills_every_split(found.places):
        raise OtherData(
            f"{name} holds other pictures than the run was trained on: {gone:,} of its {len(recorded.places):,} are "
            "missing or changed. Give the folder that now holds them as --data-root."
        )
    if gone or new:
        warn(
            f"The data in {name} has changed since training: {gone:,} pictures are gone or changed, and {new:,} are "
            "new. The new ones are left out, and the rest keep their splits."
        )
    copies = (rows_of[picture] for picture in found.fingerprints)
    return [rows.pop(0) if len(rows) > 1 else rows[0] for rows in copies], found


def fills_every_split(places: Iterable[str]) -> bool:
    taken = set(places)
    return taken >= set(SPLITS) or not taken.isdisjoint(STRIPS)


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
