"""A user's own files as a data set: whole images, or patches of large ones."""

import logging
import re
import tempfile
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.data import first_format
from pyro_eavae.data.contents import Part, training_parts
from pyro_eavae.data.dataset import Data, Source, class_numbers, shuffled_rows
from pyro_eavae.data.files import Picture, read_file
from pyro_eavae.data.images import MappedImages, spread_rows
from pyro_eavae.data.intensity import AmbiguousRange
from pyro_eavae.data.labelled import default_size
from pyro_eavae.data.ledger import (
    SPLITS,
    Ledger,
    Past,
    deal,
    deal_strips,
    fills_every_split,
    fingerprint,
    follow,
    say_of_copies,
    without_leaks,
)
from pyro_eavae.data.patches import patch_data, patch_size
from pyro_eavae.data.preparation import Preparation, conform, for_channels
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.progress import progress_bar

log = logging.getLogger(__name__)

IN_MEMORY_LIMIT = 2**30
SURVEYED = 200
FEWEST_IMAGES = 10
FEWEST_SCENES_TO_HOLD_OUT = 100
MOST_LISTED_SKIPS = 20


class Entry(NamedTuple):
    """A picture that was read. `split` is the one that the user gave it, if any."""

    name: str
    fingerprint: int
    split: str | None
    label: str


def own_images(source: Source, past: Past) -> Data:
    """Pictures are decoded once into a temporary file, from which a large set then streams."""
    parts = first_format.parts(source.name) if source.rules == 1 else training_parts(source.name, past.is_reload)
    channels, side = _survey(parts, source)
    size = patch_size(source) if source.patches else source.size or default_size(side)
    channels, size, _ = past.shape or (channels, size, size)
    entries, shapes = [], []
    with tempfile.TemporaryFile() as cache:
        for entry, pixels in _pictures(parts, source, channels, smallest=size if source.patches else 1):
            pixels = pixels if source.patches else conform(pixels[None], (channels, size, size))
            cache.write(pixels.contiguous().numpy().data)
            entries.append(entry)
            shapes.append(pixels.shape)
        cache.flush()
        store = np.memmap(cache, "f4", mode="r")
    rows, ledger = _arrange(entries, source, past)
    if not source.patches:
        return _whole_images(store.reshape(-1, channels, size, size), entries, rows, ledger, source)
    pieces = np.split(store, np.cumsum([shape.numel() for shape in shapes])[:-1])
    scenes = [partial(torch.tensor, pieces[row].reshape(shapes[row])) for row in rows]
    return patch_data(scenes, source, past.preparation or Preparation("patches"), ledger)


def _whole_images(store: np.ndarray, entries: list[Entry], rows: list[int], ledger: Ledger, source: Source) -> Data:
    by_split = [np.array(rows)[np.array(ledger.places) == split] for split in SPLITS]
    mapped = [MappedImages(store, own) for own in by_split]
    train, val, test = mapped if store.nbytes > IN_MEMORY_LIMIT else (images[:] for images in mapped)
    labels = class_numbers([np.array([entries[row].label for row in own]) for own in by_split])
    return Data(train, val, test, labels=labels, source=source, ledger=ledger)


def _arrange(entries: list[Entry], source: Source, past: Past) -> tuple[list[int], Ledger]:
    """Which entries are used, in which order, and where each goes."""
    fingerprints = [entry.fingerprint for entry in entries]
    if past.is_reload and past.ledger:
        return follow(past.ledger, fingerprints, source.name)
    if len(entries) < FEWEST_IMAGES and not source.patches:
        raise EavaeError(
            f"{source.name} has {len(entries)} readable images, and training needs at least {FEWEST_IMAGES}. "
            "For a few large pictures, use --patches."
        )
    if source.rules == 1 and not past.ledger:
        return _as_in_format_1(entries, source)
    stated = [entry.split for entry in entries]
    order = list(range(len(entries))) if any(stated) else sorted(range(len(entries)), key=fingerprints.__getitem__)
    ordered = [entries[row] for row in order]
    ledger = Ledger([entry.fingerprint for entry in ordered], _places(ordered, source, past.known()), past.known())
    if not fills_every_split(ledger.places):
        raise EavaeError(f"The run has trained on too much of {source.name} to hold any out. Add new pictures.")
    kept = without_leaks(ledger)
    _report(ledger.select(kept))
    return [order[row] for row in kept], ledger.select(kept)


def _places(entries: list[Entry], source: Source, known: dict[int, str]) -> list[str]:
    fingerprints, stated = [entry.fingerprint for entry in entries], [entry.split for entry in entries]
    groups: list[Hashable] = [*(_groups(entries, source) if source.group_by else fingerprints)]
    pool = {entry.fingerprint for entry in entries if entry.split in (None, "train")}
    fewest = len(SPLITS) if any(stated) else FEWEST_SCENES_TO_HOLD_OUT
    if source.patches and not source.group_by and len(pool) < fewest:
        strips = deal_strips(fingerprints, known)
        return [split if split in SPLITS[1:] else place for split, place in zip(stated, strips)]
    if source.group_by and len(set(zip(groups, stated))) > len(set(groups)):
        warn("Some groups of --group-by lie in more than one of the data's own splits, which were kept as they are.")
    return deal(fingerprints, groups, stated, known)


def _as_in_format_1(entries: list[Entry], source: Source) -> tuple[list[int], Ledger]:
    gives_strips = source.patches and not source.group_by and len(entries) < FEWEST_SCENES_TO_HOLD_OUT
    groups = _groups(entries, source) if source.group_by else [entry.name for entry in entries]
    places = first_format.strips(len(entries)) if gives_strips else first_format.splits(groups)
    rows = list(range(len(entries))) if source.patches else shuffled_rows(len(entries)).tolist()
    return rows, Ledger([entry.fingerprint for entry in entries], places).select(rows)


def _report(ledger: Ledger) -> None:
    if copies := len(ledger.fingerprints) - len(set(ledger.fingerprints)):
        total = len(ledger.places)
        say_of_copies(
            f"{copies:,} of {total:,} images are copies of others. Copies are kept in one split.", copies / total
        )
    if set(counts := Counter(ledger.places)) == set(SPLITS):
        log.info("{train:,} pictures train, {val:,} validate and {test:,} are held out.".format(**counts))


def _read(part: Part, source: Source) -> Iterator[Picture]:
    return read_file(part.file, source.scaling, keys=None if part.key is None else [part.key])


def _survey(parts: list[Part], source: Source) -> tuple[int, float]:
    """The channel count and the typical longer side, from a sample of the files."""
    firsts = (next(_read(parts[row], source)) for row in spread_rows(len(parts), SURVEYED))
    shapes = [picture.pixels.shape for picture in firsts if picture.pixels is not None] or [torch.Size((1, 32, 32))]
    side = float(np.median([max(shape[1:]) for shape in shapes]))
    if source.colour is not None:
        return 3 if source.colour else 1, side
    everyday = 3 if any(shape[0] == 3 for shape in shapes) else 1  # grey and colour pictures can share a model
    return Counter(everyday if shape[0] in (1, 3) else shape[0] for shape in shapes).most_common(1)[0][0], side


def _pictures(parts: list[Part], source: Source, channels: int, smallest: int) -> Iterator[tuple[Entry, Tensor]]:
    skipped, count = [], 0
    for part in progress_bar(parts, "reading", unit=" files", delay=2, leave=False):
        for number, picture in enumerate(_read(part, source)):
            try:
                pixels = _usable(picture, channels, smallest)
            except AmbiguousRange as error:  # skipping would silently drop the darkest images
                raise EavaeError(f"{picture.name}: {error}") from None
            except EavaeError as error:
                skipped.append(f"{picture.name}: {error}")
                continue
            assert picture.frame
            count += 1
            label = part.labels[number] if number < len(part.labels) else part.label
            yield Entry(picture.name, fingerprint(picture.frame.pixels), part.split, label), pixels
    if not count:
        raise EavaeError(f"No image in {source.name} can be used. {''.join(skipped[:1])}")
    if skipped:
        rest = [f"and {len(skipped) - MOST_LISTED_SKIPS:,} more."] if len(skipped) > MOST_LISTED_SKIPS else []
        warn(
            "\n  ".join(
                [f"Skipped {len(skipped)} of {len(skipped) + count} images:", *skipped[:MOST_LISTED_SKIPS], *rest]
            )
        )


def _usable(picture: Picture, channels: int, smallest: int) -> Tensor:
    if picture.pixels is None:
        raise picture.error or EavaeError()
    if min(picture.pixels.shape[1:]) < smallest:
        raise EavaeError("It is smaller than one patch.")
    return for_channels(picture.pixels, channels)


def _groups(entries: list[Entry], source: Source) -> list[str]:
    """What must stay on one side of the split: each picture's file, its folder, or a part of its path."""
    assert source.group_by
    named = {"folder": r"^(.*?)[^/]*$", "file": r"^(.*?)(?:\[[^/]*\])?$"}
    try:
        pattern = re.compile(named.get(source.group_by, source.group_by))
    except re.error as error:
        raise UsageError(f"--group-by takes file, folder or a regular expression: {error}.") from None
    groups = []
    for entry in entries:
        relative = Path(entry.name.removeprefix(source.name)).as_posix().lstrip("/")
        if not (match := pattern.search(relative)):
            raise UsageError(f"--group-by {source.group_by!r} does not match {relative}.")
        groups.append(match[1 if pattern.groups else 0] or "")
    return groups
