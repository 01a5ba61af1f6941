"""Labelled arrays: the form in which every analysis answers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import Images, chunk_size, subsample

IMAGE, VECTOR = ("channel", "row", "column"), ("dimension",)
FEWEST_ROWS = 500
LEAST_P_VALUE = 1e-15  # a p-value is never 0, though it may be too small for floating point

# What an `xarray.Dataset` is made of. An entry that has a dimension's name is its coordinate.
Variables = dict[str, xr.Variable | list[str]]


def labelled(values: Any, label: str, *dims: str) -> xr.Variable:
    """Values with the `label` that an axis or a table shows for them.

    `dims` names their leading dimensions. Any further ones are those of a vector or of an image.
    """
    array = values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    of_observation = {0: (), len(VECTOR): VECTOR, len(IMAGE): IMAGE}[array.ndim - len(dims)]
    return xr.Variable((*dims, *of_observation), array, {"long_name": label})


def equal_groups(values: Tensor, count: int) -> tuple[Tensor, ...]:
    """Row numbers in `count` groups of equal size, from the lowest values to the highest."""
    return values.argsort(stable=True).tensor_split(max(1, min(count, len(values))))


def bin_means(values: Tensor, bins: tuple[Tensor, ...]) -> Tensor:
    return torch.stack([values[rows].mean(0) for rows in bins])


def curve_of_means(name: str, label: str, dim: str, samples: Iterable[Tensor]) -> Variables:
    """The mean of each sample, and as `<name>_error` its standard error."""
    means, errors = torch.tensor([[sample.mean(), standard_error(sample)] for sample in samples]).T
    return {name: labelled(means, label, dim), f"{name}_error": labelled(errors, "standard error", dim)}


def standard_error(values: Tensor, groups: Tensor | None = None) -> Tensor:
    """Of the mean over rows, by the jackknife. Related rows share a number in `groups`, and are left out together."""
    _, members, sizes = (torch.arange(len(values)) if groups is None else groups).unique(
        return_inverse=True, return_counts=True
    )
    deviations = values - values.mean(0)
    sums = deviations.new_zeros(len(sizes), *values.shape[1:]).index_add(0, members, deviations)
    shifts = sums.movedim(0, -1) / (len(values) - sizes)  # of the mean, when a group is left out
    return (shifts.square().mean(-1) * (len(sizes) - 1)).sqrt()


def degrees_of_freedom(groups: Tensor) -> float:
    """Of that error. Groups of unequal sizes count as fewer (Carter, Schnepel and Steigerwald, 2017)."""
    weights = groups.unique(return_counts=True)[1].double().square()
    return max(1.0, float(weights.sum().square() / weights.square().sum()) - 1)


def column_moments(x: Images) -> tuple[Tensor, Tensor]:
    """The mean and sd of each position, over the seen values of a sample of the rows. A constant has an sd of 1."""
    sample = subsample(x, max(FEWEST_ROWS, chunk_size(x.shape[1:].numel()))).double()
    mean = sample.nanmean(0).nan_to_num()
    sd = (sample - mean).square().nanmean(0).sqrt()
    return mean.float(), sd.where(sd > 0, 1).float()


def with_column_names(result: xr.Dataset, columns: Sequence[str]) -> xr.Dataset:
    return result.assign_coords({VECTOR[0]: list(columns)}) if VECTOR[0] in result.dims else result


def rank_correlation(a: Tensor, b: Tensor) -> float:
    """Spearman's, or NaN where there is nothing to rank."""
    if len(a) < 3 or a.min() == a.max() or b.min() == b.max():
        return float("nan")
    return float(scipy.stats.spearmanr(a, b).statistic)
