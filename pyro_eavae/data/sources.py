"""The table of data names, and `load_data`."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

from pyro_eavae.data import labelled, natural
from pyro_eavae.data.augmented import DRAWS, ContrastAugmented, contrast_augmented
from pyro_eavae.data.corruptions import shuffle_pixels
from pyro_eavae.data.dataset import MEDMNIST, SPLITS, Data, Source
from pyro_eavae.data.download import MissingData
from pyro_eavae.data.finding import READABLE, suffix_of
from pyro_eavae.data.folders import own_images
from pyro_eavae.data.labelled import ConvertedImages
from pyro_eavae.data.ledger import OtherData, Past
from pyro_eavae.errors import UsageError, warn

Loader = Callable[[Source, Past], Data]

SHUFFLED = "shuffled-"
AUGMENTATION_NOISE = {"cmnist": 0.25, "cfashionmnist": 0.25, "cchestmnist": 0.1}
NO_PAST = Past()


def _augmented(name: str, source: Source, past: Past) -> Data:
    return contrast_augmented(SOURCES[name[1:]](source, past), name, AUGMENTATION_NOISE[name])


PATCH_SOURCES: dict[str, Loader] = {
    "photos": natural.photos,
    "vanhateren": natural.vanhateren,
    "paper-patches": natural.paper_patches,
}
SOURCES: dict[str, Loader] = {
    **PATCH_SOURCES,
    "mnist": lambda source, _: labelled.torchvision_set("MNIST", source),
    "fashionmnist": lambda source, _: labelled.torchvision_set("FashionMNIST", source),
    **{name: partial(labelled.medmnist_set, name) for name in MEDMNIST},
    **{name: partial(_augmented, name) for name in AUGMENTATION_NOISE},
}


def data_root(root: str | Path | None = None, otherwise: str = "data") -> str:
    return os.path.abspath(root or os.environ.get("EAVAE_DATA") or otherwise)


def load_data(name: str | Path = "photos", root: str | Path | None = None, **options: Any) -> Data:
    """Load a data set by name, or a user's folder or file by path. Put `shuffled-` first for its shuffled version.

    `root` holds the named sets; it defaults to `EAVAE_DATA`, then `data/`. The options are `size`, `patches`,
    `patch_count`, `colour`, `intensity_range`, `out_of_range`, `group_by` and `substitute` (a file to read in place
    of a named set's).
    """
    return load_source(describe_source(name, root, **options))


def describe_source(name: str | Path, root: str | Path | None = None, **options: Any) -> Source:
    prefix, base = _split_prefix(name) if isinstance(name, str) else ("", str(name))
    if base.lower() in SOURCES and not os.path.exists(base):
        base = base.lower()
    if isinstance(name, str) and base in SOURCES and os.path.isdir(base) and data_root(root) != os.getcwd():
        warn(f"{base} is a data name, and that set is used. For the folder of that name, write ./{base}")
    if base not in SOURCES or isinstance(name, Path):
        if not os.path.exists(base):
            raise UsageError(f"{base!r} is neither a path nor a data name. The names are: {', '.join(SOURCES)}.")
        base = os.path.abspath(base)
    if substitute := options.get("substitute"):
        options["substitute"] = os.path.abspath(substitute)
    return Source.checked(name=prefix + base, root=data_root(root), **options)


def load_source(source: Source, past: Past = NO_PAST) -> Data:
    prefix, name = _split_prefix(source.name)
    data = _loader(name, source)(source.model_copy(update={"name": name}), past)
    return replace(_shuffled(data) if prefix else data, source=source)


def reload_source(source: Source, root: str | Path | None, past: Past) -> Data:
    """A run's data, from the first place that holds its pictures."""
    *others, last = _whereabouts(source, root)
    for candidate in others:
        with suppress(OtherData):
            return load_source(candidate, past)
    return load_source(last, past)


def relocated(source: Source, root: str | Path | None) -> Source:
    """A saved source under today's root. A file or folder that has gone is looked for there."""
    return _whereabouts(source, root)[0]


def _whereabouts(source: Source, given_root: str | Path | None) -> list[Source]:
    """Where the data was, its name under the root, and the given root itself: those that exist, or else the first."""
    root = data_root(given_root, source.root)
    field = "substitute" if source.substitute else "name"
    prefix, path = _split_prefix(getattr(source, field))
    here = source.model_copy(update={"root": root})
    if not os.path.isabs(path):
        return [here]
    found = {place: root for place in (path, os.path.join(root, os.path.basename(path))) if os.path.exists(place)}
    was_a_file = suffix_of(path) in (*READABLE, ".pkl")
    if given_root and os.path.exists(root) and os.path.isfile(root) == was_a_file and root != source.root:
        found[root] = data_root(None, source.root)
    return [source.model_copy(update={field: prefix + place, "root": its}) for place, its in found.items()] or [here]


def is_a_path(source: Source) -> bool:
    return os.path.isabs(_split_prefix(source.name)[1])


def gives_patches(source: Source) -> bool:
    name = _split_prefix(source.name)[1]
    return source.patches or name in PATCH_SOURCES or bool(natural.scene_files(Path(name)))


def _split_prefix(name: str) -> tuple[str, str]:
    base = name.removeprefix(SHUFFLED)
    return (SHUFFLED, base) if base != name and (base in SOURCES or not os.path.exists(name)) else ("", name)


def _loader(name: str, source: Source) -> Loader:
    path = Path(name)
    if source.substitute and name not in (*MEDMNIST, "cchestmnist", "vanhateren", "paper-patches"):
        raise UsageError(f"--substitute stands in for a MedMNIST set's file, and {name} reads none.")
    if name in SOURCES:
        if source.group_by or (source.patches and name not in PATCH_SOURCES):
            raise UsageError(f"--patches and --group-by are for your own files, and {name} is a named set.")
        return SOURCES[name]
    if not path.exists():
        raise MissingData(
            f"The data is no longer at {path}. Give its new path, or the folder that holds it, as --data-root."
        )
    if path.suffix.lower() == ".pkl":
        return lambda source, past: natural.paper_patches(source.model_copy(update={"substitute": name}), past)
    if natural.scene_files(path):
        return lambda source, past: natural.vanhateren(source.model_copy(update={"substitute": name}), past)
    if _has_medmnist_layout(path) and not (source.patches or source.group_by):
        return partial(labelled.medmnist_layout, path)
    return own_images


def _has_medmnist_layout(path: Path) -> bool:
    if path.suffix.lower() != ".npz" or not is_zipfile(path):
        return False
    with ZipFile(path) as archive:
        return all(f"{split}_images.npy" in archive.namelist() for split in SPLITS)


def _shuffled(data: Data) -> Data:
    """A contrast-augmented set gives one draw of each image, since shuffling needs them all at once."""
    splits = [getattr(data, split) for split in SPLITS]
    if isinstance(data.train, ConvertedImages):
        raise UsageError("At this size the set does not fit in memory, as shuffling needs it to. Lower --size.")
    whole = (images[: len(images) // (DRAWS if isinstance(images, ContrastAugmented) else 1)] for images in splits)
    train, val, test = map(shuffle_pixels, whole)
    return replace(data, train=train, val=val, test=test, labels={}, test_scenes=None, test_grids=None)
