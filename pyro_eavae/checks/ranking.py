"""Rank models by held-out log p(x), allowing for the luck of the test images and of the training seeds."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import labelled, standard_error

FALSE_ORDER_RATE = 0.05  # the chance of ordering any pair, if all the models are equally good
ASSUMED_SEED_SD = 0.01  # nats per pixel, for a model that was trained only once
BEST, WORSE, CANNOT_TELL = "best", "worse", "cannot tell"


class Variance(NamedTuple):
    """One part of a gap's variance, and the degrees of freedom of its estimate."""

    value: float
    degrees: float


class Gap(NamedTuple):
    """`margin` is the half width of its interval."""

    mean: float
    error: float
    margin: float


def rank(
    log_likelihoods: dict[str, Tensor],
    quantity: str = "log p(x)",
    pixels: int = 0,
    doubts: Mapping[str, float] | None = None,
) -> xr.Dataset:
    """From each model's values for the same images of so many `pixels`: (N,), or (seeds, N).

    A model is worse than another only if the interval of their gap leaves out zero. Its rank is one more than the
    number of models that it is worse than. `doubts` are errors that a model's values may have, and widen the margins.
    """
    values = {name: torch.atleast_2d(each).double() for name, each in log_likelihoods.items()}
    names = sorted(values, key=lambda name: -float(values[name].mean().nan_to_num(-math.inf)))
    models = [values[name] for name in names]
    seed_sds = [float(model.mean(1).std()) if len(model) > 1 else math.nan for model in models]
    unknown_sd = max([ASSUMED_SEED_SD * pixels, *(sd for sd in seed_sds if math.isfinite(sd))])
    rate = FALSE_ORDER_RATE / max(1, math.comb(len(models), 2))
    doubts = doubts or dict.fromkeys(names, 0.0)
    gaps = [[_gap(values[a], values[b], unknown_sd, rate, abs(doubts[a] - doubts[b])) for b in names] for a in names]
    ranks = [1 + sum(gap.mean < -gap.margin for gap in row) for row in gaps]
    to_best = [row[0] for row in gaps]
    verdicts = [WORSE if gap.mean < -gap.margin else CANNOT_TELL for gap in to_best]
    if CANNOT_TELL not in verdicts[1:]:
        verdicts[0] = BEST
    means = torch.stack([model.mean(0) for model in models], 1)
    return xr.Dataset(
        {
            "rank": labelled(ranks, "rank", "run"),
            "verdict": labelled(verdicts, "verdict", "run"),
            "log_likelihood": labelled(means.mean(0), f"{quantity}, nats per image", "run"),
            "error": labelled(standard_error(means), "its standard error over images", "run"),
            "seeds": labelled([len(model) for model in models], "seeds", "run"),
            "seed_sd": labelled(seed_sds, "sd between seeds", "run"),
            "gap": labelled([gap.mean for gap in to_best], "gap to the highest", "run"),
            "gap_error": labelled([gap.error for gap in to_best], "standard error of the gap", "run"),
            "margin": labelled([gap.margin for gap in to_best], "smallest gap that would count", "run"),
        },
        {"run": names},
    )


def _gap(model: Tensor, rival: Tensor, unknown_sd: float, rate: float, doubt: float) -> Gap:
    """Images differ far more than models do, so the gaps are taken image by image."""
    if model is rival:
        return Gap(0.0, 0.0, 0.0)
    paired = model.mean(0) - rival.mean(0)
    parts = [Variance(float(standard_error(paired)) ** 2, len(paired) - 1)]
    for each in (model, rival):
        seeds = len(each)
        is_known = seeds > 1
        parts.append(
            Variance(float(each.mean(1).var()) / seeds, seeds - 1) if is_known else Variance(unknown_sd**2, math.inf)
        )
    error = math.sqrt(sum(part.value for part in parts))
    return Gap(float(paired.mean()), error, doubt + error * float(scipy.stats.t.isf(rate / 2, _degrees(parts))))


def _degrees(parts: Sequence[Variance]) -> float:
    """The Welch-Satterthwaite degrees of freedom of a sum of variances."""
    doubt = sum(part.value**2 / max(1, part.degrees) for part in parts)
    return sum(part.value for part in parts) ** 2 / doubt if doubt else math.inf
