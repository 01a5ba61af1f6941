"""`load_data`, and the way from a data name or a path to its loader.

Loaders are imported when they are called, so that training on tensors imports no file format.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_eavae.batching import LazyImages
from pyro_eavae.data.dataset import AUGMENTATION_NOISE, MEDMNIST, Data, MissingData, Source
from pyro_eavae.data.datasets import natural
from pyro_eavae.data.preparation import OutOfRange, Range
from pyro_eavae.data.splits import SPLITS, OtherData, ResumeState
from pyro_eavae.devices import torch_defaults
from pyro_eavae.errors import UsageError
from pyro_eavae.files import holds_run

SHUFFLED, NAMED = "shuffled-", "named:"
PATCH_SETS = {"photos": natural.photos, "vanhateren": natural.vanhateren, "paper-patches": natural.paper_patches}
TORCHVISION_SETS = {"mnist": "MNIST", "fashionmnist": "FashionMNIST"}
NAMES = (*PATCH_SETS, *TORCHVISION_SETS, *MEDMNIST, *AUGMENTATION_NOISE)
NEW_RUN = ResumeState()


@torch_defaults()
def load_data(
    name: Any = "photos",
    root: str | Path | None = None,
    *,
    size: int | None = None,
    patches: bool = False,
    patch_count: int = 100_000,
    colour: bool | None = None,
    intensity_range: Range | None = None,
    out_of_range: OutOfRange = "refuse",
    group_by: Any = None,
    covariates: Any = (),
    labels: Any = None,
    ignore: str | Sequence[str] = (),
    substitute: str | Path | None = None,
) -> Data:
    """Load a data set by its name, your own folder or file by its path, or a table that you hold.

    Your own data is split 70/10/20, unless it has folders or arrays called `train`, `val` or `test`.

    Parameters
    ----------
    name : str, Path, DataFrame, array or sparse matrix, default "photos"
        A data name such as "photos" or "mnist", a folder of pictures, or one file. Or a table of vectors (N, D), in
        memory or as a `.csv`, `.tsv`, `.txt`, `.npy` or `.npz`. "shuffled-" in front gives the set with its pixels
        shuffled between images. If a folder is called as a data set is, write "./photos" for it, and "named:photos"
        for the set.
    root : str or Path, optional
        The folder of the named sets. By default, the variable `EAVAE_DATA`, or else `data/`.
    size : int, optional
        The side of the images or patches. By default, 12 for patches, and the images' own within 32 to 64.
    patches : bool, default False
        Cut your pictures into whitened patches, in place of resizing them.
    patch_count : int, default 100000
        How many patches train and validate. A tenth as many test.
    colour : bool, optional
        Whether to train in colour or in grey. By default, as the pictures are.
    intensity_range : (float, float), optional
        Black and white in the files' own units. By default, the range of their format.
    out_of_range : {"refuse", "clip", "keep"}, default "refuse"
        What becomes of values past black or white.
    group_by : str or array, optional
        What stays in one split. For a table, a column, or "row" for no grouping; by default, blocks of consecutive
        rows. For pictures, "file", "folder", "patient", "picture" (no grouping), or a regular expression on the
        relative path; by default, the frames of a file, a DICOM patient, and each of more than 10 subfolders.
    covariates : str, list of str, DataFrame or array, optional
        The columns of a table that the model is conditioned on. Text and categorical columns are classes.
    labels : str or array, optional
        A table's column of classes, which only reports use. Beside a table in memory, this, `covariates` and
        `group_by` may be the values themselves, with a row for each of its rows.
    ignore : str or list of str, optional
        The columns, arrays, folders or files to leave out. Columns of text are left out anyway.
    substitute : str or Path, optional
        A file to read in place of a named set's own.

    Returns
    -------
    Data
        The three splits, ready for `build` and `fit`.

    Raises
    ------
    EavaeError
        If the data is missing or cannot be used, or if an option does not suit it.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> ea.load_data("photos", size=6, patch_count=1000)
    Data(photos, shape=(1, 6, 6), train=800, val=200, test=100)
    """
    options: dict[str, Any] = {"size": size, "patches": patches, "colour": colour, "intensity_range": intensity_range}
    covariates, ignore = _as_names(covariates), _as_names(ignore)
    group_by, labels = (str(each) if isinstance(each, int) else each for each in (group_by, labels))
    if isinstance(name, str | Path):
        options |= {"patch_count": patch_count, "out_of_range": out_of_range, "substitute": substitute}
        columns = {"group_by": group_by, "covariates": covariates, "labels": labels, "ignore": ignore}
        return load_source(describe_source(name, root, **options, **columns))
    from pyro_eavae.data.vectors import Table, split_table

    if any(options.values()) or substitute:
        raise UsageError("A table is taken as vectors (N, D), so options for pictures do not apply.")
    return split_table(Table(name, {"covariates": covariates, "labels": labels, "groups": group_by}), ignore, NEW_RUN)


def data_root(root: str | Path | None = None, otherwise: str = "data") -> str:
    return os.path.abspath(root or os.environ.get("EAVAE_DATA") or otherwise)


def describe_source(name: str | Path, root: str | Path | None = None, **options: Any) -> Source:
    """The source for what a user typed. A `Path` is never a data name."""
    prefix, base = _split_prefix(name) if isinstance(name, str) else ("", os.path.abspath(name))
    is_the_sets_own = base in ("vanhateren", *TORCHVISION_SETS) and data_root(root) == os.getcwd()
    if base in NAMES and os.path.isdir(base) and not (is_the_sets_own or holds_run(Path(base))):
        raise UsageError(
            f"{base} is a data name, and also a folder here. Write ./{base} for the folder, or {NAMED}{base} for the "
            "named set."
        )
    named = base.removeprefix(NAMED).lower()
    if base in NAMES or (named in NAMES and not os.path.exists(base)):
        base = named
    elif os.path.exists(base):
        base = os.path.abspath(base)
    else:
        raise UsageError(f"{base!r} is neither a path nor a data name. The names are: {', '.join(NAMES)}.")
    if substitute := options.get("substitute"):
        options["substitute"] = os.path.abspath(substitute)
    return Source.checked(name=prefix + base, root=data_root(root), **options)


@torch_defaults()
def load_source(source: Source, resume: ResumeState = NEW_RUN) -> Data:
    prefix, name = _split_prefix(source.name)
    if source.substitute and name not in (*MEDMNIST, "cchestmnist", "vanhateren", "paper-patches"):
        raise UsageError(f"--substitute stands in for a MedMNIST set's file, and {name} reads none.")
    data = (_load_named if name in NAMES else _load_path)(source.model_copy(update={"name": name}), resume)
    return replace(_shuffled(data) if prefix else data, source=source)


def reload_source(source: Source, root: str | Path | None, resume: ResumeState) -> Data:
    """A run's data, from the first location that holds its pictures."""
    *others, last = _locations(source, root)
    for candidate in others:
        with suppress(OtherData):
            return load_source(candidate, resume)
    return load_source(last, resume)


def relocated(source: Source, root: str | Path | None) -> Source:
    """A saved source under today's root. A file or folder that has gone is looked for there."""
    return _locations(source, root)[0]


def is_a_path(source: Source) -> bool:
    return os.path.isabs(_split_prefix(source.name)[1])


def gives_patches(source: Source) -> bool:
    name = _split_prefix(source.name)[1]
    return source.patches or name in PATCH_SETS or bool(natural.scene_files(Path(name)))


def _as_names(given: Any) -> Any:
    """One name, or a list of them, as a tuple. A table or an array stays as it is."""
    if given is None or isinstance(given, str | int):
        return () if given in (None, "") else (str(given),)
    return tuple(map(str, given)) if isinstance(given, list | tuple | set | pd.Index) else given


def _split_prefix(name: str) -> tuple[str, str]:
    base = name.removeprefix(SHUFFLED)
    return (SHUFFLED, base) if base != name and (base in NAMES or not os.path.exists(name)) else ("", name)


def _locations(source: Source, given_root: str | Path | None) -> list[Source]:
    """Where the data was, its name under the root, and the given root itself: those that exist, or else the first."""
    root = data_root(given_root, source.root)
    field = "substitute" if source.substitute else "name"
    prefix, path = _split_prefix(getattr(source, field))
    here = source.model_copy(update={"root": root})
    if not os.path.isabs(path):
        return [here]
    from pyro_eavae.data.formats.io import READABLE, suffix_of

    roots = {each: root for each in (path, os.path.join(root, os.path.basename(path))) if os.path.exists(each)}
    was_a_file = suffix_of(path) in (*READABLE, ".pkl", ".csv", ".tsv", ".txt", ".gz")
    if given_root and os.path.exists(root) and os.path.isfile(root) == was_a_file and root != source.root:
        roots[root] = data_root(None, source.root)
    return [source.model_copy(update={field: prefix + each, "root": its}) for each, its in roots.items()] or [here]


def _load_named(source: Source, resume: ResumeState) -> Data:
    name = source.name
    chooses = source.group_by or source.covariates or source.labels or source.ignore
    if chooses or (source.patches and name not in PATCH_SETS):
        raise UsageError(f"{name} is a named set. --patches, --group-by and names of columns are for your own files.")
    if name in PATCH_SETS:
        return PATCH_SETS[name](source, resume)
    from pyro_eavae.data.datasets import labelled

    if name in AUGMENTATION_NOISE:
        base = _load_named(source.model_copy(update={"name": name.removeprefix("c")}), resume)
        return labelled.contrast_augmented(base, name, AUGMENTATION_NOISE[name])
    if name in TORCHVISION_SETS:
        return labelled.torchvision_set(TORCHVISION_SETS[name], source)
    return labelled.medmnist_set(name, source, resume)


def _load_path(source: Source, resume: ResumeState) -> Data:
    from pyro_eavae.data import folders, vectors
    from pyro_eavae.data.datasets import labelled

    path, as_substitute = Path(source.name), source.model_copy(update={"substitute": source.name})
    if not path.exists():
        raise MissingData(
            f"The data is no longer at {path}. Give its new path, or the folder that holds it, as --data-root."
        )
    if path.suffix.lower() == ".pkl":
        return natural.paper_patches(as_substitute, resume)
    if natural.scene_files(path):
        return natural.vanhateren(as_substitute, resume)
    if not source.patches and path.is_file() and vectors.holds_vectors(path):
        return vectors.from_file(source, resume)
    if source.covariates or source.labels:
        raise UsageError(f"--covariate and --labels name the columns of a table, and {path} holds pictures.")
    if not (source.patches or source.group_by or source.ignore) and labelled.has_medmnist_layout(path):
        return labelled.medmnist_layout(path, source, resume)
    return folders.from_folder(source, resume)


def _shuffled(data: Data) -> Data:
    """A contrast-augmented set gives one draw of each image, since shuffling needs them all at once."""
    from pyro_eavae.data.corruptions import shuffle_pixels
    from pyro_eavae.data.datasets.labelled import DRAWS

    is_augmented = data.preparation.kind == "contrast"
    if len(data.shape) == 1 or (isinstance(data.train, LazyImages) and not is_augmented):
        raise UsageError("Shuffling is for images, and needs them all in memory. Lower --size.")
    splits = [getattr(data, split) for split in SPLITS]
    train, val, test = (shuffle_pixels(x[: len(x) // (DRAWS if is_augmented else 1)]) for x in splits)
    return replace(data, train=train, val=val, test=test, labels={}, covariates={}, groups={}, pictures={}, scenes={})
