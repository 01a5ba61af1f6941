"""The one conversion from what a user holds to what a model takes, and the names that a model keeps for it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from pandas.api.types import is_integer_dtype, is_numeric_dtype
from torch import Tensor
from torch.nn.functional import one_hot

from pyro_eavae.batching import Images, LazyImages
from pyro_eavae.errors import UsageError
from pyro_eavae.observations import Observations
from pyro_eavae.settings import Settings

NO_CLASS = "(none)"
MOST_CLASSES, MOST_NAMED, SAMPLED_ROWS = 4096, 8, 1000
FAR_FROM_ZERO = 1e5  # times a column's spread. float32 has seven digits, so that leaves it two


class SparseRows(LazyImages):
    """A SciPy sparse matrix (N, D), of which only a batch is ever dense."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape = scipy.sparse.csr_array(matrix, dtype="f4"), torch.Size(matrix.shape)

    def take(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.matrix[rows.cpu().numpy()].toarray())


class Covariate(Settings):
    """One of `classes`, or else a number, which the model counts from `offset`."""

    name: str
    classes: tuple[str, ...] = ()
    offset: float = 0.0

    @classmethod
    def all_of(cls, given: Any) -> tuple["Covariate", ...]:
        """A description of each covariate of training data. An unnamed array that needs no recoding gets none."""
        if _are_class_numbers(given) or _is_float32(given):
            return ()
        found = []
        for name, column in covariate_frame(given).items():
            if is_numeric_dtype(column):
                found.append(cls(name=name, offset=_offsets(column.to_frame())[0]))
            elif len(classes := _covariate_classes(column)[1]) > MOST_CLASSES:
                raise UsageError(f"The covariate {name!r} has over {MOST_CLASSES:,} classes. Give numbers as floats.")
            else:
                found.append(cls(name=name, classes=classes))
        return tuple(found) if is_table(given) or any(each.classes or each.offset for each in found) else ()

    def coded(self, column: pd.Series) -> Tensor:
        """Class numbers (N,), or numbers (N, 1)."""
        if not self.classes:
            if column.hasnans:
                raise UsageError(f"The covariate {self.name!r} must be finite. Row {column.isna().idxmax()} is NaN.")
            return as_tensor(column.to_frame(self.name), "covariates").double() - self.offset
        numbers, names = _covariate_classes(column)
        if unknown := set(names) - set(self.classes):
            raise UsageError(
                f"The model is not trained on the class {min(unknown)!r} of the covariate {self.name!r}, but on "
                f"{listed(self.classes)}. If it is a measurement, give it as floats."
            )
        return torch.from_numpy(pd.Index(self.classes).get_indexer(names)[numbers])

    def decoded(self, columns: np.ndarray) -> np.ndarray:
        return np.array(self.classes)[columns.argmax(1)] if self.classes else columns[:, 0] + self.offset


class Schema(Settings):
    """The names of a model's columns and covariates. Without names, they go by position.

    Timestamps and the like differ only in digits that float32 lacks, so the model counts each column from its entry
    in `offsets`. An array of float32 cannot hold those digits, and so is taken to be counted from there already.
    """

    columns: tuple[str, ...] = ()
    offsets: tuple[float, ...] = ()
    covariates: tuple[Covariate, ...] = ()

    @classmethod
    def of(cls, values: Any) -> Self:
        """The columns and offsets of training data."""
        columns = tuple(as_frame(values).columns) if is_table(values) else ()
        if getattr(values, "ndim", 0) != 2 or _is_float32(values) or scipy.sparse.issparse(values):
            return cls(columns=columns)
        values = values.to_dense() if isinstance(values, Tensor) else values
        offsets = _offsets(values[:: max(1, len(values) // SAMPLED_ROWS)])
        return cls(columns=columns, offsets=tuple(offsets) if offsets.any() else ())

    def observations(self, x: Any, mask: Any = None, covariates: Any = None) -> Observations:
        """A user's batch. What is NaN or masked was not seen. A DataFrame may hold its own covariates."""
        require_same_index(x, mask=mask, covariates=covariates)
        values = self.values_of(x)[:]
        seen = ~values.isnan()
        if mask is not None:
            mask = self._mask_for(x, mask)
            try:
                seen &= mask.to(seen.device)
            except RuntimeError:
                shapes = f"{tuple(mask.shape)} does not broadcast to {tuple(seen.shape)}"
                raise UsageError(f"A mask of shape {shapes}.") from None
        if covariates is None and is_table(x) and self.covariates:
            covariates = x
        known = None if covariates is None else self.covariates_of(covariates)
        return Observations(values, None if mask is None and seen.all() else seen, known)

    def values_of(self, x: Any, name: str = "The input") -> Images:
        """Floats, with the model's columns in its order. A tensor of floats keeps its type and its device."""
        if isinstance(x, LazyImages):
            return x
        if scipy.sparse.issparse(x):
            return SparseRows(x)
        values = as_tensor(self._columns_of(x) if is_table(x) else x, name)
        if values.dtype == torch.uint8 and values.ndim > 2:
            raise UsageError(f"{name} holds bytes. Scale the pixels to floats from 0 to 1, as `run.prepare` does.")
        if self._is_offset(x) and values.shape[-1:] == (len(self.offsets),):
            return (values.double() - torch.tensor(self.offsets, dtype=torch.float64, device=values.device)).float()
        return values if isinstance(x, Tensor) and values.is_floating_point() else values.float()

    def in_units_of(self, x: Any, values: Tensor) -> Tensor:
        """The model's `values` (..., D), with the offsets that `values_of` took from `x` added back."""
        return values.double() + values.new_tensor(self.offsets, dtype=torch.float64) if self._is_offset(x) else values

    def covariates_of(self, given: Any) -> Tensor:
        """Class numbers (N,) as int64, or else numbers (N, K) as float32, where each class has a column of 0 and 1."""
        is_coded = _is_float32(given) and np.shape(given)[1:] == (self.covariate_width,)
        if is_coded or not self.covariates or (self.has_classes and _are_class_numbers(given)):
            return _plain_covariates(given)
        frame, names = as_frame(given), [each.name for each in self.covariates]
        if not is_table(given) or names == [str(number) for number in range(frame.shape[1])]:
            if frame.shape[1] != len(names):
                raise UsageError(f"The model takes the covariates {listed(names)}, and these are {frame.shape}.")
            frame = frame.set_axis(names, axis=1)
        coded = [each.coded(select(frame, [each.name], "covariate")[each.name]) for each in self.covariates]
        if self.has_classes:
            return coded[0]
        pairs = zip(coded, self.covariates)
        columns = [one_hot(values, len(each.classes)) if each.classes else values for values, each in pairs]
        return _plain_covariates(torch.cat(columns, 1).float())

    def decoded(self, coded: Tensor) -> pd.DataFrame:
        """It undoes `covariates_of`."""
        wide = one_hot(coded, self.covariate_width) if self.has_classes else coded.double()
        parts = zip(self.covariates, wide.split([len(each.classes) or 1 for each in self.covariates], 1))
        return pd.DataFrame({each.name: each.decoded(columns.numpy()) for each, columns in parts})

    @property
    def has_classes(self) -> bool:
        """Whether the covariates are one class number. Classes called 1 and 2 are not, lest 1 be read as the second."""
        classes = self.covariates[0].classes if len(self.covariates) == 1 else ()
        return bool(classes) and all(name == str(at) or not name.isdecimal() for at, name in enumerate(classes))

    @property
    def class_covariates(self) -> set[str]:
        return {each.name for each in self.covariates if each.classes}

    @property
    def covariate_width(self) -> int:
        return sum(len(each.classes) or 1 for each in self.covariates)

    def _mask_for(self, x: Any, mask: Any) -> Tensor:
        """A mask without names goes with a table's columns in the table's order: all of them, or the modelled ones."""
        seen = as_tensor(self._columns_of(mask).to_numpy() if is_table(mask) else mask, "The mask")
        if seen.dtype != torch.bool:
            raise UsageError(f"The mask must be boolean, True where a value was seen. This one holds {seen.dtype}.")
        if self.columns and is_table(x) and not is_table(mask):
            names = as_frame(x).columns
            for order in (names, names[names.isin(self.columns)]):
                if seen.shape[-1:] == order.shape:
                    return seen[..., order.get_indexer_for(self.columns)]
        return seen

    def _columns_of(self, table: Any) -> pd.DataFrame:
        if isinstance(table, pd.Series) and len(self.columns) > 1:
            raise UsageError("A Series is one column. Give one row as a DataFrame, such as `table.iloc[[0]]`.")
        frame = as_frame(table)
        return select(frame, self.columns) if self.columns else frame

    def _is_offset(self, x: Any) -> bool:
        return bool(self.offsets) and not _is_float32(x) and not isinstance(x, LazyImages)


def as_tensor(values: Any, name: str = "The input") -> Tensor:
    """Numbers of any type, with NaN for those that are masked or missing."""
    if isinstance(values, Tensor) and not values.is_complex():
        return values.to_dense()
    if isinstance(values, pd.Series) and values.hasnans:
        values = values.astype(float)
    if isinstance(values, pd.DataFrame):
        if any(isinstance(kind, pd.SparseDtype) and pd.isna(kind.fill_value) for kind in set(values.dtypes)):
            raise UsageError(
                "The DataFrame is sparse, with NaN in its gaps. If they are zeros, give the SciPy matrix, from "
                "`table.sparse.to_coo()`. If they are missing values, give `table.sparse.to_dense()`."
            )
        for key in [key for key, kind in values.dtypes.items() if kind.kind not in "biuf"]:
            column = values[key]
            if len(wrong := column[column.notna() & pd.to_numeric(column.astype(object), errors="coerce").isna()]):
                raise UsageError(f"{name} must hold numbers, and its column {key!r} has {wrong.iloc[0]!r}.")
        values = values.to_numpy("f8", na_value=np.nan)
    try:
        array: Any = np.asanyarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError
        if np.ma.is_masked(array) or array.dtype.kind == "O" or array.dtype.char in "HILQg":  # types that torch lacks
            array = np.ma.filled(array.astype("f4" if _is_float32(array) else "f8"), np.nan)
        return torch.from_numpy(np.require(np.asarray(array), array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a tensor or an array of real numbers. This is {values!r:.60}.") from None


def is_table(values: Any) -> bool:
    """Whether its columns have names, as a DataFrame's and a structured array's do."""
    if isinstance(values, np.ndarray):
        return bool(values.dtype.names)
    return isinstance(values, Mapping | pd.Series) or (hasattr(values, "columns") and hasattr(values, "to_numpy"))


def as_frame(values: Any) -> pd.DataFrame:
    """A DataFrame whose columns' names are text. Those of a bare array are "0", "1" and so on."""
    if isinstance(values, Tensor):
        values = values.detach().cpu().numpy()
    elif hasattr(values, "columns") and not isinstance(values, pd.DataFrame):  # another library's table
        values = {name: np.asarray(values[name]) for name in values.columns}
    try:
        frame = pd.DataFrame(values)
    except (TypeError, ValueError):
        raise UsageError(f"This must be a table, or an array (N,) or (N, K): {values!r:.60}.") from None
    return frame.set_axis([str(name) for name in frame.columns], axis=1)


def covariate_frame(given: Any) -> pd.DataFrame:
    """A table in which every column that is not of numbers is of classes. The integers of a bare array are classes."""
    frame = as_frame(given).infer_objects()
    return frame if is_table(given) else frame.astype(dict.fromkeys(frame.select_dtypes("integer"), "category"))


def require_same_index(table: Any, **beside: Any) -> None:
    """Rows are paired by position, so two indices that differ would pair the wrong ones."""
    for role, given in beside.items():
        have_indices = all(isinstance(each, pd.DataFrame | pd.Series) for each in (table, given))
        if have_indices and not given.index.equals(table.index):
            raise UsageError(f"The table and its {role} need the same index. Put them in its order, with `.loc`.")


def column_names(*given: Any) -> list[str]:
    """The column names of those arguments that are DataFrames or named Series."""
    tables = [each for each in given if is_table(each) and not (isinstance(each, pd.Series) and each.name is None)]
    return [name for table in tables for name in as_frame(table).columns]


def select(frame: pd.DataFrame, names: Sequence[str], noun: str = "column") -> pd.DataFrame:
    if missing := [name for name in names if name not in frame.columns]:
        raise UsageError(f"The table lacks the {noun} {listed(missing)}. It has {listed(frame.columns)}.")
    if (chosen := frame[list(names)]).columns.has_duplicates:
        raise UsageError(f"Several columns are called {chosen.columns[chosen.columns.duplicated()][0]!r}.")
    return chosen


def as_classes(column: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's class number, and the classes' names in order. A row without a class has -1."""
    if (frame := as_frame(column)).shape[1] != 1:
        raise UsageError(f"Labels and groups are one column each, and these are {frame.shape}.")
    classes = pd.Categorical(frame.iloc[:, 0]).remove_unused_categories()
    if all(isinstance(each, str) and each.isdecimal() for each in classes.categories):  # so that 9 comes before 10
        classes = classes.reorder_categories(sorted(classes.categories, key=int))
    names = [str(int(each) if isinstance(each, float) and each.is_integer() else each) for each in classes.categories]
    return classes.codes.astype("i8"), tuple(names)


def listed(names: Any, separator: str = ", ") -> str:
    names = list(map(str, names))
    rest = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return separator.join(names[:MOST_NAMED]) + rest


def _covariate_classes(column: pd.Series) -> tuple[np.ndarray, tuple[str, ...]]:
    """Rows without a value form the last class."""
    numbers, names = as_classes(column)
    return numbers, (*names, NO_CLASS) if column.hasnans else names


def _plain_covariates(given: Any) -> Tensor:
    """Floats (N,) are one number for each observation."""
    covariates = as_tensor(given, "covariates")
    if covariates.ndim == 1 and not covariates.is_floating_point():
        if (covariates.long() < 0).any():
            raise UsageError("Covariates that are integers (N,) are classes, counted from 0. Give numbers as floats.")
        return covariates.long()
    if covariates.ndim not in (1, 2) or not covariates.numel():
        raise UsageError(f"Covariates must be classes (N,) or numbers (N, K). These are {tuple(covariates.shape)}.")
    if not (covariates := covariates.float().reshape(len(covariates), -1)).isfinite().all():
        raise UsageError("Covariates must be finite, and these hold NaN or infinite values. Leave those rows out.")
    return covariates


def _are_class_numbers(given: Any) -> bool:
    """Whether they are a bare array of integers (N,)."""
    return not is_table(given) and np.ndim(given) == 1 and is_integer_dtype(as_frame(given).dtypes.iloc[0])


def _offsets(table: Any) -> np.ndarray:
    """Each column's median if it lies far from zero, and else 0."""
    if not (values := as_tensor(table, "The data").double()).numel():
        return np.zeros(values.shape[1])
    medians = values.nanmedian(0).values
    distances = (values - medians).abs()
    spreads = distances.where(distances > 0, torch.nan).nanmedian(0).values
    return medians.where(medians.abs() > FAR_FROM_ZERO * spreads, 0).numpy(force=True)


def _is_float32(values: Any) -> bool:
    return not is_table(values) and str(getattr(values, "dtype", "")).endswith("float32")
