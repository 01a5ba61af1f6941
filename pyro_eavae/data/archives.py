"""What an `.npz` says of each row of its data: covariates, labels and groups. Only a whole name gives a role."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from pyro_eavae.data.formats.arrays import ROLES, archive_shapes, read_archive
from pyro_eavae.data.splits import split_in, without_split
from pyro_eavae.errors import EavaeError, UsageError

Annotations = dict[str, np.ndarray]  # by their role, with a row for each observation


def annotations(
    file: str, keys: list[str], ignore: Collection[str] = (), is_to_split: bool = False
) -> list[Annotations]:
    """The covariates, groups and labels of each data array in `keys`.

    Of several data arrays, each takes those that are named for its split. A lone one takes them under any split's name.
    Only reports use labels, and only a new split uses groups. If they do not fit the data, it goes without them.
    """
    shapes, found = archive_shapes(Path(file)), [Annotations() for _ in keys]
    for role in ("covariates", "groups", "labels"):
        named = [each for each in shapes.keys() - {*keys, *ignore} if ROLES.get(without_split(each)) == role]
        for key, known in zip(keys, found):
            matching = [each for each in named if len(keys) == 1 or split_in(each) == split_in(key)]
            shape = shapes[matching[0]] if len(matching) == 1 else ()
            fits = len(shape) in (1, 2) and shape[0] == shapes[key][0] > 0
            if fits and role == "labels":
                known |= _labels(file, matching[0])
            elif fits:
                known[role] = read_archive(Path(file), matching)[matching[0]]
            elif named and (role == "covariates" or (role == "groups" and is_to_split)):
                raise UsageError(
                    f"{file} has {role}, but not one array of them with a row for each row of {key}. Name them as the "
                    f"data is named: {role} beside x, and train_{role} beside train."
                )
    return found


def joined(parts: Sequence[Annotations]) -> Annotations:
    """The rows of all parts, for the roles that they all have."""
    if len({part["covariates"].shape[1:] if "covariates" in part else None for part in parts}) > 1:
        raise EavaeError("Some observations have covariates, and others have none, or another number of them.")
    shared = [role for role in parts[0] if all(role in part for part in parts)]
    return {role: np.concatenate([part[role] for part in parts]) for role in shared}


def _labels(file: str, key: str) -> Annotations:
    """From an array with a class or a one-hot row for each observation. Any other array gives none."""
    with suppress(EavaeError):  # pickled labels are never opened
        table = read_archive(Path(file), [key])[key]
        table = table.reshape(len(table), -1)
        if table.shape[1] > 1 and np.isin(table, (0, 1)).all() and (table.sum(1) == 1).all():
            return {"labels": table.argmax(1)}
        if table.shape[1] == 1 and not (table.dtype.kind == "f" and (table % 1).any()):
            return {"labels": table[:, 0]}
    return {}
