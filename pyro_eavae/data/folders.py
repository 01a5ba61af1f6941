"""A user's own files as a data set: whole images, or patches of large ones."""

import os
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_eavae.data.dataset import SPLITS, Data, Source, shuffled_rows
from pyro_eavae.data.files import find_files, read_file
from pyro_eavae.data.images import MappedImages, spread_rows
from pyro_eavae.data.intensity import AmbiguousRange
from pyro_eavae.data.labelled import default_size
from pyro_eavae.data.patches import patch_data, patch_size
from pyro_eavae.data.preparation import Preparation, conform, with_channels
from pyro_eavae.errors import EavaeError, UsageError, warn

IN_MEMORY_LIMIT = 2**30
SURVEYED = 200
FEWEST_IMAGES = 10
FEWEST_SCENES_TO_HOLD_OUT = 100


def own_images(source: Source, fitted: Preparation | None) -> Data:
    """Pictures are decoded once into a temporary file, from which a large set then streams."""
    files = find_files([source.name])
    channels, side = _survey(files, source)
    size = patch_size(source) if source.patches else source.size or default_size(side)
    names, shapes = [], []
    with tempfile.TemporaryFile() as cache:
        for name, pixels in _pictures(files, source, smallest=size if source.patches else 1):
            pixels = (
                with_channels(pixels, channels) if source.patches else conform(pixels[None], (channels, size, size))
            )
            cache.write(pixels.contiguous().numpy().data)
            names.append(name)
            shapes.append(pixels.shape)
        cache.flush()
        store = np.memmap(cache, "f4", mode="r")
    groups = _groups(names, source)
    if not source.patches:
        return _whole_images(store.reshape(-1, channels, size, size), names, groups, source)
    pieces = np.split(store, np.cumsum([shape.numel() for shape in shapes])[:-1])
    scenes = [partial(torch.tensor, piece.reshape(shape)) for piece, shape in zip(pieces, shapes)]
    holds_out_scenes = source.group_by or len(scenes) >= FEWEST_SCENES_TO_HOLD_OUT
    splits = _splits(groups).tolist() if holds_out_scenes else None
    return patch_data(scenes, source, fitted or Preparation("patches"), splits)


def _whole_images(store: np.ndarray, names: list[str], groups: list[str], source: Source) -> Data:
    if len(names) < FEWEST_IMAGES:
        raise EavaeError(
            f"{source.name} has {len(names)} readable images, and training needs at least {FEWEST_IMAGES}. "
            "For a few large pictures, use --patches."
        )
    splits, order = _splits(groups), shuffled_rows(len(names)).numpy()
    rows = {split: order[splits[order] == split] for split in SPLITS}
    mapped = [MappedImages(store, rows[split]) for split in SPLITS]
    train, val, test = mapped if store.nbytes > IN_MEMORY_LIMIT else (images[:] for images in mapped)
    subfolders = [Path(os.path.relpath(name, source.name)).parts[:-1][:1] for name in names]
    classes, numbers = np.unique(["".join(subfolder) for subfolder in subfolders], return_inverse=True)
    labels = {split: torch.from_numpy(numbers[rows[split]]) for split in SPLITS} if len(classes) > 1 else {}
    return Data(train, val, test, labels=labels)


def _survey(files: list[str], source: Source) -> tuple[int, float]:
    """The channel count and the typical longer side, from a sample of the files."""
    firsts = (next(read_file(files[row], source.intensity_range)) for row in spread_rows(len(files), SURVEYED))
    shapes = [picture.pixels.shape for picture in firsts if picture.pixels is not None] or [torch.Size((1, 32, 32))]
    colour = any(shape[0] == 3 for shape in shapes) if source.colour is None else source.colour
    return 3 if colour else 1, float(np.median([max(shape[1:]) for shape in shapes]))


def _pictures(files: list[str], source: Source, smallest: int) -> Iterator[tuple[str, Tensor]]:
    skipped, count = [], 0
    for file in tqdm(files, "reading", unit=" files", delay=2, leave=False):
        for name, pixels, error in read_file(file, source.intensity_range):
            if isinstance(error, AmbiguousRange):  # skipping would silently drop the darkest images
                raise EavaeError(f"{name}: {error}")
            if pixels is None or min(pixels.shape[1:]) < smallest:
                skipped.append(f"{name}: {error or 'It is smaller than one patch.'}")
            else:
                count += 1
                yield name, pixels
    if not count:
        raise EavaeError(f"No image in {source.name} can be used. {skipped[0]}")
    if skipped:
        warn("\n  ".join([f"Skipped {len(skipped)} of {len(skipped) + count} images:", *skipped]))


def _groups(names: list[str], source: Source) -> list[str]:
    """What must stay on one side of the split: each picture, its file, its folder, or a part of its path."""
    if source.group_by is None:
        return names
    named = {"folder": r"^(.*?)[^/]*$", "file": r"^(.*?)(?:\[[^/]*\])?$"}
    try:
        pattern = re.compile(named.get(source.group_by, source.group_by))
    except re.error as error:
        raise UsageError(f"--group-by takes file, folder or a regular expression: {error}.") from None
    groups = []
    for name in names:
        relative = Path(name.removeprefix(source.name)).as_posix().lstrip("/")
        if not (match := pattern.search(relative)):
            raise UsageError(f"--group-by {source.group_by!r} does not match {relative}.")
        groups.append(match[1 if pattern.groups else 0] or "")
    return groups


def _splits(groups: list[str]) -> np.ndarray:
    """Each picture's split: 70% of the groups train, 10% validate, and 20% are held out to calibrate scores."""
    distinct, numbers = np.unique(groups, return_inverse=True)
    if len(distinct) < len(SPLITS):
        raise EavaeError(f"--group-by leaves {len(distinct)} groups, and the three splits need at least 3.")
    test, val = max(1, round(0.2 * len(distinct))), max(1, round(0.1 * len(distinct)))
    by_rank = np.repeat(SPLITS, [len(distinct) - val - test, val, test])
    return by_rank[shuffled_rows(len(distinct)).numpy()][numbers]
