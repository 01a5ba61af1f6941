"""Labelled arrays: the form in which every analysis answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats
import torch
import xarray as xr
from torch import Tensor

IMAGE, VECTOR = ("channel", "row", "column"), ("dimension",)
LEAST_P_VALUE = 1e-15  # a p-value is never 0, though it may be too small for floating point


def labelled(values: Any, label: str, *dims: str) -> xr.Variable:
    """Values with the words that an axis or a table shows for them."""
    array = values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    return xr.Variable(dims, array, {"long_name": label})


def labelled_observations(values: Tensor, label: str, shape: Sequence[int], *dims: str) -> xr.Variable:
    """Images or vectors of this `shape`, along the leading `dims`."""
    return labelled(values, label, *dims, *(VECTOR if len(shape) == 1 else IMAGE))


def equal_groups(values: Tensor, count: int) -> tuple[Tensor, ...]:
    """Row numbers in `count` groups of equal size, from the lowest values to the highest."""
    return values.argsort(stable=True).tensor_split(max(1, min(count, len(values))))


def group_means(values: Tensor, groups: tuple[Tensor, ...]) -> Tensor:
    return torch.stack([values[rows].mean(0) for rows in groups])


def group_errors(values: Tensor, groups: tuple[Tensor, ...]) -> Tensor:
    return torch.stack([standard_error(values[rows]) for rows in groups])


def standard_error(values: Tensor) -> Tensor:
    return values.std(0) / len(values) ** 0.5 if len(values) > 1 else torch.full_like(values[0], torch.nan)


def rank_correlation(a: Tensor, b: Tensor) -> float:
    """Spearman's, or NaN where there is nothing to rank."""
    if len(a) < 3 or a.min() == a.max() or b.min() == b.max():
        return float("nan")
    return float(scipy.stats.spearmanr(a, b).statistic)
