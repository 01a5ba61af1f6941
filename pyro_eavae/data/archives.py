"""What an `.npz` says of each row of its data: covariates, labels and groups. Only a whole name gives a role."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_eavae.data.dataset import Source
from pyro_eavae.data.formats.arrays import ROLES, archive_shapes, read_archive
from pyro_eavae.data.splits import split_in, without_split
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.schema import as_frame


def roles_for(source: Source | None) -> dict[str, str]:
    """From an array's name, less any split, to its role. A role that the user gave an array is no other array's."""
    if source is None:
        return ROLES
    given = {source.labels: "labels", source.group_by: "groups"} | dict.fromkeys(source.covariates, "covariates")
    named = {without_split(name): role for name, role in given.items() if name}
    usual = {name: "unused" if role in named.values() else role for name, role in ROLES.items()}
    return usual | named | {without_split(name): "ignored" for name in source.ignore}


def annotations(
    file: str, keys: list[str], roles: Mapping[str, str] = ROLES, is_to_split: bool = False
) -> list[dict[str, Any]]:
    """The covariates, labels and groups of each array of data: those named for its split, or any if it is alone."""
    shapes = archive_shapes(Path(file))
    role_of = {each: role for each in shapes if each not in keys and (role := roles.get(without_split(each)))}
    found: list[dict[str, Any]] = [{} for _ in keys]
    for (key, known), role in product(zip(keys, found), ("covariates", "groups", "labels")):
        named = [each for each in role_of if role_of[each] == role]
        fitting = [each for each in named if len(keys) == 1 or split_in(each) == split_in(key)]
        fitting = [each for each in fitting if len(shapes[each]) in (1, 2) and shapes[each][0] == shapes[key][0] > 0]
        if role == "labels":  # only reports use them, so they may be anything
            if len(fitting) == 1 and (classes := _classes(file, fitting[0])) is not None:
                known[role] = classes
        elif len(fitting) != len(set(map(without_split, named))) and (is_to_split or role == "covariates"):
            raise UsageError(
                f"{file} has {role}, but not one array of them with a row for each row of {key}. Name them as the "
                f"data is named: {role} beside x, and train_{role} beside train."
            )
        elif fitting:
            arrays = read_archive(Path(file), fitting)
            known[role] = _joined(arrays) if len(fitting) > 1 else arrays[fitting[0]]
    return found


def _classes(file: str, key: str) -> np.ndarray | None:
    """From an array with a class or a one-hot row for each observation."""
    with suppress(EavaeError):  # pickled labels are never opened
        table = read_archive(Path(file), [key])[key]
        table = table.reshape(len(table), -1)
        if table.shape[1] > 1 and np.isin(table, (0, 1)).all() and (table.sum(1) == 1).all():
            return table.argmax(1)
        if table.shape[1] == 1 and not (table.dtype.kind == "f" and (table % 1).any()):
            return table[:, 0]
    return None


def _joined(arrays: dict[str, np.ndarray]) -> pd.DataFrame:
    """Integers are classes, as they are in one array."""
    frames = [as_frame(array).add_prefix(f"{without_split(key)} ") for key, array in sorted(arrays.items())]
    frame = pd.concat(frames, axis=1)
    return frame.astype(dict.fromkeys(frame.select_dtypes("integer"), "category"))
