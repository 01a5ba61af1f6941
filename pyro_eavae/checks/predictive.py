"""Prior and posterior predictive checks: do the model's images have the statistics of real ones?"""

import math
from collections.abc import Mapping

import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import IMAGE, labelled
from pyro_eavae.checks.statistics import (
    BUILT_IN,
    FLOOR,
    RESIDUAL,
    SPREAD,
    Statistic,
    own_statistics,
    residual_size,
    set_statistics,
)
from pyro_eavae.chunks import chunk_size
from pyro_eavae.data.images import contrast, spread
from pyro_eavae.models.draws import guide_draws, look_alikes, replicate
from pyro_eavae.models.program import Program
from pyro_eavae.models.vae import EAVAE

SHOWN = 8
RARE_TAIL = 0.01
BEYOND_FEW_REPLICATES = 0.0005  # a stricter tail, since it is that of a Normal fitted to them
ROUNDING = 1e-6
NEGLIGIBLE = 0.02  # of the observed value. Posterior replicates vary so little that any difference is significant
FITS, CLOSE, TOO_HIGH, TOO_LOW, CANNOT_TELL = "fits", "close", "too high", "too low", "cannot tell"


def predictive_check(
    vae: EAVAE, x: Tensor, replicates: int, from_posterior: bool, own: Mapping[str, Statistic] | None = None
) -> xr.Dataset:
    """Each statistic of the images (N, C, H, W) beside its replicates, with the chance of one at least as high."""
    has_residual = from_posterior and vae.pixels.measure != "pseudo-likelihood"  # replicated means have none
    observed_parts: list[Tensor] = []
    replicated_parts: list[Tensor] = []
    program = Program(vae, x)
    of_real = set_statistics(x[None]) | own_statistics(own or {}, x[None])
    for chunk in torch.arange(replicates).split(chunk_size(x.numel())):
        made = replicate(program, len(chunk), guide_draws(program, len(chunk)) if from_posterior else None)
        images = look_alikes(program, made)
        statistics = set_statistics(images)
        if has_residual:
            of_real[RESIDUAL], statistics[RESIDUAL] = residual_size(x - made.means), residual_size(images - made.means)
        statistics |= own_statistics(own or {}, images)
        observed_parts.append(torch.stack([of_real[name].double().expand(len(chunk)) for name in statistics], 1))
        replicated_parts.append(torch.stack([values.double() for values in statistics.values()], 1))
    observed, replicated = torch.cat(observed_parts), torch.cat(replicated_parts)
    # A user's statistic may have no natural zero, against which a difference is small.
    tolerances = [NEGLIGIBLE if name in BUILT_IN else 0.0 for name in statistics]
    verdicts = list(map(verdict, observed.T, replicated.T, tolerances))
    low, high = replicated.quantile(replicated.new_tensor([0.05, 0.95]), dim=0)
    shown = spread(contrast(x).argsort(), SHOWN)
    versions = ["observed", *(f"replicate {number + 1}" for number in range(len(images[:3])))]
    spread_column, floor_column = (list(statistics).index(name) for name in (SPREAD, FLOOR))
    return xr.Dataset(
        {
            "verdict": labelled(verdicts, "verdict on the replicates", "statistic"),
            "observed": labelled(observed.mean(0), "observed", "statistic"),
            "replicated": labelled(replicated.mean(0), "replicated", "statistic"),
            "low": labelled(low, "5%", "statistic"),
            "high": labelled(high, "95%", "statistic"),
            "tail": labelled((replicated >= observed).double().mean(0), "share of replicates ≥ observed", "statistic"),
            "contrasts": labelled(contrast(torch.stack([x, images[0]])), "contrast (pixel sd)", "source", "image"),
            "pictures": labelled(torch.cat([x[None], images[:3]])[:, shown], "images", "version", "example", *IMAGE),
            "observed_spread": labelled(observed[:, spread_column].mean(), "observed sd of contrast"),
            "replicated_spread": labelled(replicated[:, spread_column].mean(), "replicated sd of contrast"),
            "observed_floor": labelled(observed[:, floor_column].mean(), "observed 5th percentile of contrast"),
            "replicated_floor": labelled(replicated[:, floor_column].mean(), "replicated 5th percentile of contrast"),
        },
        {"statistic": list(statistics), "source": ["observed", "replicated"], "version": versions},
    )


def verdict(observed: Tensor, replicated: Tensor, tolerance: float = 0.0) -> str:
    """On one statistic, from its pairs of values (replicates,). It is the replicates that are too high or too low."""
    excess, count = replicated - observed, len(replicated)
    if not excess.isfinite().all():
        return CANNOT_TELL
    excess = excess.where(excess.abs() > ROUNDING * observed.abs(), 0)
    rarer_side = min(int((excess >= 0).sum()), int((excess <= 0).sum()))
    if rarer_side > RARE_TAIL * count:
        return FITS
    if excess.mean().abs() < tolerance * observed.mean().abs():
        return CLOSE
    if count < 1 / RARE_TAIL:  # all of so few can lie on one side by chance
        distance = float(excess.mean().abs() / excess.std()) / math.sqrt(1 + 1 / count)
        if scipy.stats.t.sf(distance, count - 1) > BEYOND_FEW_REPLICATES:
            return CANNOT_TELL
    return TOO_HIGH if excess.median() > 0 else TOO_LOW
