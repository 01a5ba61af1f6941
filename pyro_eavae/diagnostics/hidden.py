"""The check that hides values: a region of each held-out observation is predicted from the rest, and then revealed.

The audit asks whether a posterior is true to the model. This asks whether the model is true to the data.
"""

import math

import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import CPU
from pyro_eavae.devices import seeded
from pyro_eavae.infer.posterior import impute
from pyro_eavae.infer.protocol import Program
from pyro_eavae.observations import Observations
from pyro_eavae.results import labelled, standard_error

LEVEL = 0.9
HIDDEN_SHARE = 0.25  # of each side of a picture, or of a vector's length
DRAWS = 39  # with the truth they make 40, so that two ranks at each end lie outside a 90% interval
ACCEPTED = (0.85, 0.96)  # a verdict of too narrow or too wide needs a coverage that is surely beyond these
LEAST_TO_HOLD = 0.7  # and one of holding needs a coverage that is surely above this
CONFIDENCE = 0.95
SHOWN_EXAMPLES, SHOWN_DRAWS = 8, 3
HOLDS, TOO_NARROW, TOO_WIDE, CANNOT_TELL = "hold", "too narrow", "too wide", "cannot tell"
QUANTITIES = ("single values", "the region's mean")


def hidden_check(
    vae: Program, batch: Observations, seed: int = 0, refine: bool | None = None, groups: Tensor | None = None
) -> xr.Dataset:
    """The share of hidden values, and of hidden regions' means, that lie inside their 90% predictive intervals.

    Observations with the same number in `groups`, such as a patient's, count as one in the error of those shares.
    """
    batch = batch.to(CPU)
    x, known = batch.values, torch.ones_like(batch.values, dtype=torch.bool) if batch.mask is None else batch.mask
    with seeded(seed):
        region = _regions(x.shape)
        seen, judged = known & ~region, known & region
        draws = impute(vae, Observations(x, seen, batch.covariates), DRAWS, refine)
        weights = judged / _spread(x, known)
        errors = (draws - x).where(judged, 0)
        of_values = (_is_inside(errors) * judged).flatten(1).sum(1) / judged.flatten(1).sum(1)
        of_means = _is_inside((errors * weights).flatten(2).sum(2)).float()
    rows = judged.flatten(1).any(1) & errors.isfinite().all(0).flatten(1).all(1)
    groups = torch.arange(len(x), device=CPU) if groups is None else groups
    coverage, low, high = zip(*(_coverage(shares[rows], groups[rows]) for shares in (of_values, of_means)))
    squares = errors.mean(0).square() - errors.var(0) / DRAWS  # less the error of having so few draws
    rms_error = (squares[rows].sum() / judged[rows].sum()).clamp(min=0).sqrt()

    blank = torch.nan if x.dim() == 2 else x.where(known, torch.inf).min()
    shown = torch.cat([torch.stack([x, x.where(seen, blank)]), draws[:SHOWN_DRAWS]])[:, :SHOWN_EXAMPLES]
    versions = ["truth", "hole", *(f"draw {number + 1}" for number in range(SHOWN_DRAWS))]
    sizes = torch.stack([errors.std(0), errors.mean(0).abs()])[:, :SHOWN_EXAMPLES]
    return xr.Dataset(
        {
            "verdict": labelled(list(map(verdict, low, high)), "the 90% intervals", "quantity"),
            "coverage": labelled(coverage, "share inside the 90% interval", "quantity"),
            "low": labelled(low, "at least", "quantity"),
            "high": labelled(high, "at most", "quantity"),
            "rms_error": labelled(rms_error, "rms error of the predicted values"),
            "observations": labelled(int(rows.sum()), "observations"),
            "pictures": labelled(shown, "examples", "version", "example"),
            "sizes": labelled(sizes, "the same examples", "size", "example"),
        },
        {"quantity": list(QUANTITIES), "version": versions, "size": ["sd of the draws", "error of their mean"]},
    )


def verdict(low: float, high: float) -> str:
    """From the confidence interval of a coverage."""
    if high < ACCEPTED[0]:
        return TOO_NARROW
    if low > ACCEPTED[1]:
        return TOO_WIDE
    return HOLDS if low > LEAST_TO_HOLD else CANNOT_TELL


def _regions(shape: torch.Size) -> Tensor:
    """A box at a random place in each picture, through all its channels; or a run of each vector's values."""
    region = torch.ones(shape, dtype=torch.bool, device=CPU)
    for dim in (-1,) if len(shape) == 2 else (-2, -1):
        length = max(1, round(HIDDEN_SHARE * shape[dim]))
        start = torch.randint(shape[dim] - length + 1, (shape[0],) + (1,) * (len(shape) - 1), device=CPU)
        places = torch.arange(shape[dim], device=CPU).reshape(-1, *[1] * (-1 - dim))
        region &= (start <= places) & (places < start + length)
    return region


def _spread(x: Tensor, known: Tensor) -> Tensor | float:
    """Columns have unlike units, so each enters a region's mean in those of its own mean absolute deviation."""
    if x.dim() > 2:
        return 1.0
    x = x.where(known, torch.nan)
    spread = (x - x.nanmean(0)).abs().nanmean(0)
    return spread.where(spread > 0, torch.inf)


def _is_inside(errors: Tensor) -> Tensor:
    """By the truth's rank among the draws. Ties are broken at random, so that counts are judged fairly too."""
    below, ties = (errors < 0).sum(0), (errors == 0).sum(0)
    rank = (below + torch.rand(below.shape, device=CPU) * (ties + 1)) / (len(errors) + 1)
    return (rank - 0.5).abs() < LEVEL / 2


def _coverage(shares: Tensor, groups: Tensor) -> tuple[float, float, float]:
    """The mean share, and Wilson's interval for it at the number of independent trials that its variance implies."""
    if (count := len(groups.unique())) < 2:
        return float(shares.mean()), 0.0, 1.0
    mean, variance = float(shares.mean()), float(standard_error(shares.double(), groups)) ** 2
    trials = mean * (1 - mean) / variance if variance else count
    squared = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) ** 2 / trials
    margin = math.sqrt(squared * mean * (1 - mean) + squared**2 / 4)
    return mean, (mean + squared / 2 - margin) / (1 + squared), (mean + squared / 2 + margin) / (1 + squared)
