"""How runs of format 1 shared out a user's pictures: by their place in a list of names. They keep that split."""

from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from pyro_eavae.data.arrays import archive_shapes, picture_keys
from pyro_eavae.data.contents import Part, folders_to
from pyro_eavae.data.dataset import shuffled_rows
from pyro_eavae.data.finding import find_files, start_of, suffix_of
from pyro_eavae.data.ledger import SPLITS, STRIPS
from pyro_eavae.errors import EavaeError

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom", ".npy"}


def parts(top: str) -> list[Part]:
    found = []
    for file in find_files([top]):
        folders = folders_to(file, top)
        found += [Part(file, folders, key=key, label="".join(folders[:1])) for key in _keys(file)]
    return found


def splits(groups: Sequence[Hashable]) -> list[str]:
    distinct, numbers = np.unique(np.array(groups), return_inverse=True)
    test, val = max(1, round(0.2 * len(distinct))), max(1, round(0.1 * len(distinct)))
    by_rank = np.repeat(SPLITS, [max(0, len(distinct) - val - test), val, test])
    return by_rank[shuffled_rows(len(distinct)).numpy()][numbers].tolist()


def strips(scenes: int) -> list[str]:
    return [STRIPS[scene % len(STRIPS)] for scene in range(scenes)]


def _keys(file: str) -> Sequence[str | None]:
    """None for a whole file, and nothing for one that was not read."""
    try:
        if suffix_of(file) == ".npz":
            return [key for key in picture_keys(archive_shapes(Path(file))) if "label" not in key]
        return (
            [None]
            if suffix_of(file) in SUFFIXES or (Path(file).is_file() and start_of(file)[128:132] == b"DICM")
            else []
        )
    except (EavaeError, OSError):
        return []
