"""A data set, and the settings that make it again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from pandas.api.types import is_numeric_dtype
from pydantic import Field
from torch import Tensor
from torch.utils.data import Dataset

from pyro_eavae.batching import Images, LazyImages, Subset, batches
from pyro_eavae.data.columns import modelled_columns
from pyro_eavae.data.preparation import UNIT_RANGE, OutOfRange, Preparation, Range, Scaling, Shape, unit_range_or_none
from pyro_eavae.data.splits import SPLITS, SplitRecord, find_copies
from pyro_eavae.data.torch_datasets import DatasetImages
from pyro_eavae.devices import torch_defaults
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.observations import Observations
from pyro_eavae.schema import (
    Covariate,
    Schema,
    SparseRows,
    as_classes,
    as_frame,
    as_tensor,
    covariate_frame,
    is_table,
    require_same_index,
)
from pyro_eavae.settings import Settings

Scene = Callable[[], Tensor]  # a picture (C, H, W) that is read on demand, since thousands do not fit in memory
Inputs = str | Path | ArrayLike | Iterable[Any] | Dataset | LazyImages  # what `score` and `encode` take

MEDMNIST = (
    *("pathmnist", "chestmnist", "dermamnist", "octmnist", "pneumoniamnist", "retinamnist"),
    *("breastmnist", "bloodmnist", "tissuemnist", "organamnist", "organcmnist", "organsmnist"),
)
AUGMENTATION_NOISE = {"cmnist": 0.25, "cfashionmnist": 0.25, "cchestmnist": 0.1}
# From what a user may give as `like` to the data set whose training defaults it gets.
LIKES = {
    **{name: name for name in ("own", "patches", "vectors", "mnist", *AUGMENTATION_NOISE)},
    **dict.fromkeys(("photos", "vanhateren", "paper-patches"), "patches"),
    "fashionmnist": "mnist",
    **dict.fromkeys(MEDMNIST, "chestmnist"),
}


class MissingData(EavaeError):
    """The data set is not on this machine."""


class Source(Settings):
    """Which data, and how it is cut. `name` is a data name or an absolute path. `load_data` describes the rest.

    `intensity_range` passes over files of unsigned integers with fewer than `range_from_bits` bits.
    """

    name: str
    root: str = "data"
    substitute: str | None = None
    size: int | None = Field(default=None, ge=4, le=256)
    patches: bool = False
    patch_count: int = Field(default=100_000, ge=100, le=2_000_000)
    colour: bool | None = None
    intensity_range: Range | None = None
    out_of_range: OutOfRange = "refuse"
    range_from_bits: int = 0
    group_by: str | None = None
    covariates: tuple[str, ...] = ()
    labels: str | None = None
    ignore: tuple[str, ...] = ()

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.intensity_range, self.out_of_range, self.range_from_bits)


@dataclass(frozen=True)
class Data:
    """Images or vectors in three splits, ready for `build` and `fit`.

    No observation is in two splits: a held-out copy of one that training or validation sees is left out. Blank
    images, and vectors that could repeat by chance, do not count as copies.

    Parameters
    ----------
    train, val, test : Tensor, array, DataFrame, sparse matrix or torch.utils.data.Dataset
        Images (N, C, H, W), usually from 0 to 1, or vectors (N, D) in any units, counts included. Each then indexes
        as a float32 tensor, with NaN for what is missing. A Dataset or a sparse matrix is read a batch at a time.
    preparation : Preparation, optional
        How a raw picture becomes such an image. By default it follows from `pixel_range`.
    like : str, default "own"
        A named data set whose training defaults to take, such as "mnist" or "patches".
    labels : dict of Tensor or array, optional
        A class (N,) for each observation of each split, as text, or as a number with -1 for none.
    covariates : dict of Tensor, array or DataFrame, optional
        What is known about each observation, for "train", "val" and "test". The model is conditioned on them. In an
        array (N,) or (N, K), integers and text are classes. In a DataFrame, text and categorical columns are.
    pixel_range : (float, float), optional
        The values of black and white, so that a run can take raw pictures later. Only (0, 1) is recognised.
    groups : dict of Tensor, optional
        A number for each observation, or for each of `pictures`, which related ones share. By default none are related.
    test_is_normal : bool, default False
        Whether `test` is drawn as `train` is. Only then may it calibrate the outlier detector.
    pictures : dict of list, optional
        Set by `load_data`: functions that read pictures at their own resolution. For whole images that were shrunk
        there is one for each row. For patches there is one for each held-out scene or strip.
    source : Source, optional
        Set by `load_data`: the settings that load this data again.
    split_record : SplitRecord, optional
        Set by `load_data` and `fit`: which picture went to which split.
    scenes : dict of Tensor, optional
        Set by `load_data` for patches: the group of each patch's scene.
    class_names : tuple of str, optional
        The name of each class number in `labels`.
    index : dict of pandas.Index, optional
        The names of each split's rows. By default, a DataFrame's own.
    schema : Schema, optional
        The names of the columns and covariates. By default, those of `train`.

    Raises
    ------
    EavaeError
        If the shapes do not agree, if images run from 0 to 255, or if a held-out split is made of copies.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> import torch
    >>> x, classes = torch.randn(100, 8), torch.arange(100) % 3
    >>> covariates = {"train": classes[:70], "val": classes[70:80], "test": classes[80:]}
    >>> ea.Data(x[:70], x[70:80], x[80:], covariates=covariates)
    Data(tensors, shape=(8,), train=70, val=10, test=20)
    """

    train: Images
    val: Images
    test: Images
    preparation: Preparation = field(default_factory=Preparation)
    like: str = "own"
    labels: dict[str, Tensor] = field(default_factory=dict)
    _: KW_ONLY
    covariates: dict[str, Tensor] = field(default_factory=dict)
    pixel_range: Range | None = None
    groups: dict[str, Tensor] = field(default_factory=dict)
    test_is_normal: bool = False
    pictures: Mapping[str, Sequence[Scene]] = field(default_factory=dict)
    source: Source | None = None
    split_record: SplitRecord | None = None
    scenes: dict[str, Tensor] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    index: dict[str, pd.Index] = field(default_factory=dict)
    schema: Schema = field(default_factory=Schema)

    @torch_defaults()
    def __post_init__(self) -> None:
        if any(self.train is held_out for held_out in (self.val, self.test)) and isinstance(self.train, Dataset):
            raise UsageError("The same Dataset is given for training and as a held-out split. Give each its own.")
        fields = vars(self)  # the class is frozen, so its arguments are converted through this
        if not self.index and all(is_table(fields[split]) for split in SPLITS):
            fields["index"] = {split: as_frame(fields[split]).index for split in SPLITS}
        fields["schema"] = _schema_for(self)
        for split in SPLITS:
            require_same_index(fields[split], **_annotations_of(self, split))
            fields[split] = _as_observations(fields[split], split, self.schema)
            shape = tuple(fields[split].shape)
            if len(shape) not in (2, 4) or not all(shape) or shape[1:] != self.shape:
                raise UsageError(
                    f"Each split needs images (N, C, H, W) or vectors (N, D) of one shape, and {split} is {shape}."
                )
        if any(as_frame(each).dtypes.iloc[0].kind not in "biuf" for each in self.labels.values()):
            fields["labels"], fields["class_names"] = class_numbers(self.labels)
        for name in ("labels", "groups"):
            fields[name] = {split: as_tensor(each, name).cpu() for split, each in fields[name].items()}
            has_other_length = any(len(each) != len(fields[split]) for split, each in fields[name].items())
            # The labels and groups of patches are those of the pictures that they were cut from, and so are fewer.
            if has_other_length and not (self.source or self.pictures or self.scenes):
                raise UsageError(f"The {name} need one entry for each observation of their split.")
        fields["covariates"] = _checked_covariates(self)
        fields["preparation"] = _preparation_for(self)
        fields["like"] = _defaults_for(self)
        # Datasets may be slow to read, so they wait for `fit`, which asks for their record.
        if self.source is None and all(isinstance(fields[split], Tensor) for split in SPLITS):
            _leave_out_copies(self, self.split_record.earlier if self.split_record else {})

    @property
    def shape(self) -> Shape:
        """The shape of one observation, (C, H, W) or (D,)."""
        return tuple(self.train.shape[1:])

    @property
    def columns(self) -> list[str]:
        """The names of the modelled columns of vectors. Those of a bare array are "0", "1" and so on."""
        return list(self.schema.columns or map(str, range(self.shape[0]))) if len(self.shape) == 1 else []

    @cached_property
    def has_missing(self) -> bool:
        """Whether any value is NaN. A Dataset is not searched."""
        held = [getattr(self, split) for split in SPLITS]
        held = [torch.from_numpy(x.matrix.data) if isinstance(x, SparseRows) else x for x in held]
        return any(isinstance(x, Tensor) and x.numel() and x.max().isnan() for x in held)

    @cached_property
    def value_counts(self) -> Tensor:
        """How many training observations have a value at each position."""
        missing = sum(batch.isnan().sum(0) for batch in batches(self.train)) if self.has_missing else 0
        return torch.full(self.shape, len(self.train), device="cpu") - missing

    def matching(self, schema: Schema) -> "Data":
        """The same data, with its columns and covariates as a model of that schema takes them."""
        changes: dict[str, Any] = {}
        if self.schema.covariates and schema.covariates not in ((), self.schema.covariates):
            changes["covariates"] = {split: self.schema.decoded(each) for split, each in self.covariates.items()}
        is_reordered = self.schema.columns and schema.columns not in ((), self.schema.columns)
        if is_reordered or (self.schema.offsets != schema.offsets and (self.schema.columns or self.schema.offsets)):
            for split in SPLITS:
                values = self.schema.in_units_of(None, getattr(self, split)[:]).double().numpy()
                changes[split] = pd.DataFrame(values, columns=self.columns) if is_reordered else values
                changes[split] = schema.values_of(changes[split], "The data")
            # The rows' fingerprints have changed, and only data without a source gets a new record of them.
            return replace(replace(self, **changes, schema=schema, source=None), source=self.source)
        return self if schema == self.schema else replace(self, **changes, schema=schema)

    def groups_of(self, split: str) -> Tensor:
        """A number for each row of a split, which related rows share. A patch has that of its scene."""
        groups = self.scenes or self.groups
        return groups[split] if split in groups else torch.arange(len(getattr(self, split)), device="cpu")

    @torch_defaults()
    def observations(
        self, split: str, rows: slice | Tensor | list[int] = slice(None), with_labels: bool = False
    ) -> Observations:
        """Some rows of a split, with their covariates.

        Parameters
        ----------
        split : {"train", "val", "test"}
            The split to read.
        rows : slice, Tensor or list of int, optional
            Which rows. By default, all.
        with_labels : bool, default False
            Whether to give their labels too.

        Returns
        -------
        Observations
            With `values`, a `mask` if the data has NaN anywhere, and `covariates` if it has some.
        """
        covariates = self.covariates[split][rows] if self.covariates else None
        values = getattr(self, split)[rows]
        labels = self.labels[split][rows] if with_labels else None
        return Observations(values, ~values.isnan() if self.has_missing else None, covariates, labels)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{split}={len(getattr(self, split))}" for split in SPLITS)
        return f"Data({self.source.name if self.source else 'tensors'}, shape={self.shape}, {sizes})"


def without_leaks(data: Data, earlier: Mapping[int, str] | None = None) -> Data:
    """A user's tensors or Datasets with their split record, and with nothing held out that training has seen.

    `earlier` is what the model's earlier runs know. Data from a source is left to its loader.
    """
    earlier = dict(earlier or {})
    if data.source or (data.split_record and data.split_record.earlier == earlier):
        return data
    data = copy(data)
    _leave_out_copies(data, earlier)
    return data


def annotation_fields(known: Mapping[str, Any], by_split: Mapping[str, Any], trained: Schema | None) -> dict[str, Any]:
    """The fields of `Data` for what is known of each row. Covariates are coded as a `trained` model takes them."""
    fields: dict[str, Any] = {}
    for role, each in known.items():
        fields[role] = {split: each.take(rows, axis=0) for split, rows in by_split.items()}
    if "labels" in known:
        fields["labels"], fields["class_names"] = class_numbers(fields["labels"])
    if trained and "covariates" in known:
        coded = {split: trained.covariates_of(each) for split, each in fields["covariates"].items()}
        fields |= {"covariates": coded, "schema": trained}
    return fields


def class_columns(known: Mapping[str, Any]) -> list[np.ndarray]:
    """Each row's class, in its labels and in each covariate that has classes."""
    columns = [each for _, each in covariate_frame(known.get("covariates")).items() if not is_numeric_dtype(each)]
    return [as_classes(each)[0] for each in (*columns, known.get("labels")) if each is not None]


def shuffled_rows(count: int) -> Tensor:
    """One fixed order. Data never depends on a training seed, so that twins see the same split."""
    return torch.from_numpy(np.random.default_rng(0).permutation(count))


def class_numbers(labels: Mapping[str, Any]) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """Each split's labels as numbers from 0, and their names."""
    numbers, names = as_classes(pd.concat(map(as_frame, labels.values())))
    return dict(zip(labels, torch.from_numpy(numbers).split(list(map(len, labels.values()))))), names


def take_rows(x: Images, rows: np.ndarray) -> Images:
    """Some rows, which stay sparse or lazy if they are."""
    if isinstance(x, SparseRows):
        return SparseRows(x.matrix[rows])
    return x[rows] if isinstance(x, Tensor) else Subset(x, rows)


def _schema_for(data: Data) -> Schema:
    """The given schema, with what it does not say taken from the training split."""
    if not isinstance(data.covariates, Mapping | None) or (data.covariates and set(data.covariates) != set(SPLITS)):
        raise UsageError('covariates must be a dict with "train", "val" and "test".')
    schema = data.schema
    if not (schema.columns or schema.offsets):
        values = data.train
        if isinstance(values, pd.DataFrame):
            values = modelled_columns(as_frame(values), [], _annotations_of(data, "train").values())
        schema = Schema.of(values)
    known = data.covariates and (data.schema.covariates or Covariate.all_of(data.covariates["train"]))
    return schema.model_copy(update={"covariates": known or ()})


def _annotations_of(data: Data, split: str) -> dict[str, Any]:
    """The labels, covariates and groups of a split. Those that were not given are None."""
    return {role: (getattr(data, role) or {}).get(split) for role in ("labels", "covariates", "groups")}


def _checked_covariates(data: Data) -> dict[str, Tensor]:
    given = data.covariates or {}
    covariates = {split: data.schema.covariates_of(each).detach().cpu() for split, each in given.items()}
    for split, each in covariates.items():
        if each.shape != (needed := (len(getattr(data, split)), *covariates["train"].shape[1:])):
            raise UsageError(f"The covariates of {split} are {tuple(each.shape)}, and should be {needed}.")
    return covariates


def _as_observations(values: Any, split: str, schema: Schema) -> Images:
    is_array = isinstance(values, LazyImages | list | tuple | str) or hasattr(values, "ndim") or is_table(values)
    if isinstance(values, Dataset) or (hasattr(values, "__getitem__") and not is_array):
        return DatasetImages(values)
    converted = schema.values_of(values, split)
    return converted.detach().cpu().float() if isinstance(converted, Tensor) else converted


def _defaults_for(data: Data) -> str:
    if data.like not in LIKES:
        raise UsageError(f"like names a data set: one of {', '.join(LIKES)}. This is {data.like!r}.")
    kind = data.preparation.kind
    if data.like != "own" and (data.like == "vectors") != (kind == "vectors"):
        raise UsageError(f"Observations of shape {data.shape} cannot take the defaults of {data.like}. Leave like out.")
    return kind if data.like == "own" and kind in ("patches", "vectors") else LIKES[data.like]


def _preparation_for(data: Data) -> Preparation:
    if len(data.shape) == 1:
        return Preparation("vectors")
    if data.pixel_range is None and (data.source or data.preparation.kind != "images"):
        return data.preparation
    stated = Source.checked(name="", intensity_range=data.pixel_range).intensity_range
    levels = stated or unit_range_or_none(data.train)
    return Preparation() if levels == UNIT_RANGE else Preparation("unscaled", levels=levels)


def _leave_out_copies(data: Data, earlier: dict[int, str]) -> None:
    """Take the held-out copies out of new `data`, with all that is known of them, and give it its split record."""
    fields = vars(data)
    values = {split: fields[split] for split in SPLITS}
    kept, fields["split_record"] = find_copies(values, earlier, data.scenes or data.groups)
    for split, rows in kept.items():
        fields[split] = take_rows(values[split], rows)
    for name in ("labels", "covariates", "groups", "index"):
        fields[name] = {split: each[kept.get(split, slice(None))] for split, each in fields[name].items()}
