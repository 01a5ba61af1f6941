"""Prior and posterior predictive checks (Gelman, Meng and Stern, 1996): do replicates have the data's statistics?"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import chunk_size, contrast, subsample
from pyro_eavae.diagnostics.null_space import noise_of
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.posterior import posterior
from pyro_eavae.infer.predictive import comparable_x, replicate
from pyro_eavae.infer.protocol import Program
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations
from pyro_eavae.results import labelled, labelled_observations

# From a set of observations (N, ...) to one number, or to one for each observation.
Statistic = Callable[[Tensor], Any]
OwnStatistics = Mapping[str, Statistic] | Iterable[Statistic] | Statistic | None

MEAN, SPREAD, FLOOR = "mean contrast", "spread of contrast", "low contrast (5th percentile)"
KURTOSIS, CORRELATION, RESIDUAL = "pixel kurtosis", "correlation of squared filter responses", "residual size"
VECTOR_KURTOSIS, VECTOR_CORRELATION = "kurtosis", "correlation of squared deviations"
LEVEL, FANO, ZEROS = "spread of the mean value", "Fano factor", "share of zeros"
OF_VECTORS = (VECTOR_KURTOSIS, VECTOR_CORRELATION, LEVEL, FANO, ZEROS)
BUILT_IN = (MEAN, SPREAD, FLOOR, KURTOSIS, CORRELATION, RESIDUAL, *OF_VECTORS)

FITS, CLOSE, TOO_HIGH, TOO_LOW, CANNOT_TELL = "fits", "close", "too high", "too low", "cannot tell"
MISSES = (TOO_HIGH, TOO_LOW)
SHOWN_EXAMPLES, SHOWN_REPLICATES = 8, 3
RARE_TAIL = 0.01
BEYOND_FEW_REPLICATES = 0.0005  # a stricter tail, since it is that of a Normal fitted to them
ROUNDING, LEAST_SD = 1e-6, 1e-8
NEGLIGIBLE = 0.02  # of the observed value. Posterior replicates vary so little that any difference is significant


def predictive_check(
    vae: Program,
    batch: Observations,
    replicates: int,
    from_posterior: bool,
    own: Mapping[str, Statistic] | None = None,
    refine: bool | None = None,
) -> xr.Dataset:
    """Each statistic of the observations beside that of their replicates, with a verdict."""
    is_count = vae.measure == "probability"
    has_residual = from_posterior and vae.measure != "pseudo-likelihood"  # replicated means have none
    x, dims = batch.values, batch.values.dim() - 1
    of_real = set_statistics(x[None], is_count) | own_statistics(own or {}, x[None])
    program = VectorisedProgram(vae, batch)
    latents = posterior(vae, batch, refine).sample(replicates) if from_posterior else {}
    observed_parts, replicated_parts = [], []
    for rows in torch.arange(replicates).split(chunk_size(x.numel())):
        drawn = replicate(program, len(rows), {name: values[rows] for name, values in latents.items()})
        sets, means = comparable_x(program, drawn), drawn.means["x"]
        statistics = set_statistics(sets, is_count)
        if has_residual:
            of_real[RESIDUAL], statistics[RESIDUAL] = residual_size(x - means), residual_size(sets - means)
        statistics |= own_statistics(own or {}, sets)
        observed_parts.append(torch.stack([of_real[name].double().expand(len(sets)) for name in statistics], 1))
        replicated_parts.append(torch.stack([values.double() for values in statistics.values()], 1))
    observed, replicated = torch.cat(observed_parts), torch.cat(replicated_parts)
    # A user's statistic may have no natural zero, against which a difference is small.
    tolerances = [NEGLIGIBLE if name in BUILT_IN else 0.0 for name in statistics]
    verdicts = list(map(verdict, observed.T, replicated.T, tolerances))
    low, high = replicated.quantile(replicated.new_tensor([0.05, 0.95]), dim=0)
    shown = torch.cat([x[None], sets[:SHOWN_REPLICATES]])[:, subsample(contrast(x, dims).argsort(), SHOWN_EXAMPLES)]
    versions = ["observed", *(f"replicate {number}" for number in range(1, len(shown)))]
    spread_column, floor_column = (list(statistics).index(name) for name in (SPREAD, FLOOR))
    contrasts = contrast(torch.stack([x, sets[0]]), dims)
    return xr.Dataset(
        {
            "verdict": labelled(verdicts, "verdict on the replicates", "statistic"),
            "observed": labelled(observed.mean(0), "observed", "statistic"),
            "replicated": labelled(replicated.mean(0), "replicated", "statistic"),
            "low": labelled(low, "5%", "statistic"),
            "high": labelled(high, "95%", "statistic"),
            "tail": labelled((replicated >= observed).double().mean(0), "share of replicates ≥ observed", "statistic"),
            "contrasts": labelled(contrasts, "contrast (sd of an observation's values)", "source", "image"),
            "pictures": labelled_observations(shown, "examples", x.shape[1:], "version", "example"),
            "observed_spread": labelled(observed[:, spread_column].mean(), "observed sd of contrast"),
            "replicated_spread": labelled(replicated[:, spread_column].mean(), "replicated sd of contrast"),
            "observed_floor": labelled(observed[:, floor_column].mean(), "observed 5th percentile of contrast"),
            "replicated_floor": labelled(replicated[:, floor_column].mean(), "replicated 5th percentile of contrast"),
            "noise_level": labelled(noise_of(vae, batch).sd, "noise level σ"),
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


def set_statistics(sets: Tensor, is_count: bool = False) -> dict[str, Tensor]:
    """Statistics of K sets of images (K, N, C, H, W) or of vectors (K, N, D), each (K,)."""
    flat = sets.flatten(2)
    contrasts = contrast(flat, 1)
    statistics = {MEAN: contrasts.mean(1), SPREAD: contrasts.std(1), FLOOR: contrasts.quantile(0.05, dim=1)}
    if sets.dim() == 3:
        standard = (flat - flat.mean(1, keepdim=True)) / flat.std(1, keepdim=True).clamp(min=LEAST_SD)
        statistics[VECTOR_KURTOSIS] = standard.pow(4).mean((1, 2))
        statistics[VECTOR_CORRELATION] = _correlation_of_squares(standard, standard.roll(flat.shape[2] // 2, 2))
        statistics[LEVEL] = flat.mean(2).std(1)
    else:
        standard = (flat - flat.mean(2, keepdim=True)) / contrasts[..., None].clamp(min=LEAST_SD)
        # Two fixed filters, the same for every model: the differences across and down, half an image apart.
        across, down = sets.diff(dim=-1)[..., 1:, :], sets.diff(dim=-2)[..., 1:].roll(sets.shape[-1] // 2, -1)
        statistics[KURTOSIS] = standard.pow(4).mean((1, 2))
        statistics[CORRELATION] = _correlation_of_squares(across, down)
    if is_count:
        statistics[FANO] = flat.var(1).sum(1) / flat.mean(1).sum(1)
        statistics[ZEROS] = (flat == 0).float().mean((1, 2))
    return statistics


def residual_size(residuals: Tensor) -> Tensor:
    """The root mean square of each of K sets."""
    return residuals.flatten(1).square().mean(1).sqrt()


def _correlation_of_squares(first: Tensor, second: Tensor) -> Tensor:
    first, second = first.flatten(1).square(), second.flatten(1).square()
    return torch.cosine_similarity(first - first.mean(1, keepdim=True), second - second.mean(1, keepdim=True), 1)


def by_name(own: OwnStatistics) -> dict[str, Statistic]:
    """Functions that come without names are known by those of their definitions."""
    if isinstance(own, Mapping):
        pairs = [(str(name), function) for name, function in own.items()]
    else:
        functions = [] if own is None else own if isinstance(own, Iterable) else [own]
        pairs = [(getattr(function, "__name__", type(function).__name__), function) for function in functions]
    if not all(callable(function) for _, function in pairs):
        raise UsageError("statistics takes functions of a set of observations, such as {'brightest': torch.max}.")
    names = [*BUILT_IN, *(name for name, _ in pairs)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two statistics are named {repeated[0]!r}. Pass a dict that gives each its own name.")
    return dict(pairs)


def own_statistics(own: Mapping[str, Statistic], sets: Tensor) -> dict[str, Tensor]:
    """Each function's value for each of the sets (K, N, ...)."""
    return {name: torch.stack([_value(name, function, x) for x in sets]) for name, function in own.items()}


def _value(name: str, function: Statistic, x: Tensor) -> Tensor:
    answer = function(x.clone())  # it may work in place
    try:
        values = torch.as_tensor(answer).detach().double().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The statistic {name!r} must return numbers, and it returned {answer!r:.60}.") from None
    if values.squeeze().shape not in ((), (len(x),)):
        raise UsageError(
            f"The statistic {name!r} must return one number, or one for each of the {len(x)} rows. "
            f"It returned the shape {tuple(values.shape)}."
        )
    return values.mean()
