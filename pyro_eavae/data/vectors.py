"""Vectors (N, D) in a `.npy` or `.npz` file, with their covariates. They are taken as they are."""

import logging
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.data.contents import COVARIATE_WORDS, LABEL_WORDS, Part, archive_parts, says, with_stated_splits
from pyro_eavae.data.dataset import Data, Source, as_tensor, group_numbers
from pyro_eavae.data.formats.arrays import archive_shapes, read_archive
from pyro_eavae.data.formats.io import explained, suffix_of
from pyro_eavae.data.splits import SPLITS, OtherData, ResumeState, SplitRecord, assign_splits, fingerprint, into_runs
from pyro_eavae.errors import EavaeError, UsageError

log = logging.getLogger(__name__)

FEWEST_PICTURE_ARRAYS = 10  # an archive with so many 2-D arrays holds pictures


def holds_vectors(file: Path) -> bool:
    """Whether an array file that is given alone has only tables (N, D), and no stack of pictures."""
    if suffix_of(file) not in (".npy", ".npz") or not file.is_file():
        return False
    shapes = archive_shapes(file).values() if suffix_of(file) == ".npz" else [_mapped(file).shape]
    dimensions = [len(shape) for shape in shapes]
    return max(dimensions, default=0) == 2 and dimensions.count(2) < FEWEST_PICTURE_ARRAYS


def read_vectors(file: str) -> list[tuple[Part, Tensor]]:
    """Each array of vectors in a file, after the part that has its name and its covariates."""
    if suffix_of(file) == ".npy":
        return [(Part(file), as_tensor(np.array(_mapped(Path(file))), file).float())]
    if suffix_of(file) != ".npz":
        raise EavaeError("The run was trained on vectors, which are read from .npy and .npz files.")
    shapes = archive_shapes(Path(file))
    keys = [key for key, shape in shapes.items() if len(shape) == 2 and not says(key, COVARIATE_WORDS)]
    keys = [key for key in keys if not says(key, LABEL_WORDS)] or keys
    if not keys:
        raise EavaeError("It holds no array of vectors (N, D).")
    arrays = read_archive(Path(file), keys)
    return [(part, as_tensor(arrays[key], key).float()) for part, key in zip(archive_parts(file, keys), keys)]


def own_vectors(source: Source, resume: ResumeState) -> Data:
    """Held-out rows are drawn in runs, since neighbours may be alike. One file always gives the same splits."""
    parts, arrays = _checked(source)
    values, stated = torch.cat(arrays), [part.split for part, array in zip(parts, arrays) for _ in range(len(array))]
    tables = [part.covariates for part in parts if part.covariates is not None]
    groups: list[Hashable] = []
    for part, array in zip(parts, arrays):
        rows, alike = range(len(array)), [""] * len(array)
        runs = rows if source.group_by else into_runs(alike, part.labels or alike, rows, has_test="test" in stated)
        groups += [(part.split, run) for run in runs]
    splits = np.array(assign_splits(list(map(fingerprint, values.numpy())), groups, stated, {}))
    by_split = {split: np.flatnonzero(splits == split).tolist() for split in SPLITS}

    recorded = resume.split_record if resume.is_reload else None
    data = Data(
        values[by_split["train"]],
        values[by_split["val"]],
        values[by_split["test"]],
        covariates={split: torch.cat(tables)[rows] for split, rows in by_split.items()} if tables else {},
        groups=group_numbers(groups, by_split),
        test_is_normal="test" not in stated,
        split_record=SplitRecord([], [], recorded.earlier if recorded else resume.known()),
    )
    if recorded and data.split_record and not recorded.has_same_pictures(data.split_record):
        raise OtherData(f"{source.name} holds other vectors than the run was trained on. Give theirs as --data-root.")
    if not resume.is_reload:
        how = "row by row" if source.group_by else "in blocks of consecutive rows (see --group-by)"
        log.info(f"Taken as vectors of {values.shape[1]:,} values, and split {how}. For one picture, give --patches.")
    return replace(data, source=source)


def _checked(source: Source) -> tuple[list[Part], list[Tensor]]:
    """The file's arrays, at most one for each split."""
    if source.size or source.colour is not None or source.intensity_range or source.group_by not in (None, "picture"):
        raise UsageError(
            f"{source.name} holds a 2-D array, which is taken as vectors (N, D), so options for pictures do not "
            "apply. To train on it as one picture, give --patches."
        )
    parts, arrays = map(list, zip(*read_vectors(source.name)))
    parts = with_stated_splits(parts)
    widths = {(array.shape[1], getattr(part.covariates, "shape", ())[1:]) for part, array in zip(parts, arrays)}
    if len({part.split for part in parts} & set(SPLITS)) < len(parts) or len(widths) > 1:
        raise EavaeError(
            f"It is unclear which arrays of {source.name} are the vectors: {', '.join(str(p.key) for p in parts)}. "
            "Save one as x, or one each as train, val and test, with covariates or train_covariates and so on."
        )
    if not all(array.isfinite().all() for array in arrays):
        raise EavaeError(f"{source.name} has NaN or infinite values. Leave those rows out.")
    return parts, arrays


def _mapped(file: Path) -> np.ndarray:
    with explained():
        return np.load(file, mmap_mode="r")
