"""Prior and posterior predictive checks (Gelman, Meng and Stern, 1996): do replicates have the data's statistics?"""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import Any

import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import Images, chunk_size, contrast, subsample, subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import seeded
from pyro_eavae.diagnostics.hidden import hidden_check
from pyro_eavae.errors import UsageError
from pyro_eavae.experiments.noise import likelihood_of
from pyro_eavae.infer.posterior import posterior
from pyro_eavae.infer.predictive import comparable_x, replicate
from pyro_eavae.infer.protocol import Program
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations
from pyro_eavae.results import column_moments, degrees_of_freedom, labelled, with_column_names
from pyro_eavae.runs.run import Run

# From a set of observations (N, ...) to one number, or to one for each observation.
Statistic = Callable[[Tensor], Any]
UserStatistics = Mapping[str, Statistic] | Iterable[Statistic] | Statistic | None

MEAN, SPREAD, FLOOR = "mean contrast", "spread of contrast", "low contrast (5th percentile)"
KURTOSIS, CORRELATION, RESIDUAL = "pixel kurtosis", "correlation of squared filter responses", "residual size"
VECTOR_KURTOSIS, VECTOR_CORRELATION = "kurtosis", "correlation of squared deviations"
LEVEL, FANO, ZEROS = "spread of the mean value", "Fano factor", "share of zeros"
OF_VECTORS = (VECTOR_KURTOSIS, VECTOR_CORRELATION, LEVEL, FANO, ZEROS)
BUILT_IN = (MEAN, SPREAD, FLOOR, KURTOSIS, CORRELATION, RESIDUAL, *OF_VECTORS)

FITS, CLOSE, TOO_HIGH, TOO_LOW, CANNOT_TELL = "fits", "close", "too high", "too low", "cannot tell"
MISSES = (TOO_HIGH, TOO_LOW)
SHOWN_EXAMPLES, SHOWN_REPLICATES = 8, 3
FEWEST_HIDDEN, VALUES_HIDDEN, LATENTS_HIDDEN = 16, 2**18, 2**13
RARE_TAIL, MOST_FOLDS = 0.01, 20
BEYOND_FEW_REPLICATES = 0.0005  # a stricter tail, since it is that of a Normal fitted to them
ROUNDING, LEAST_SD = 1e-6, 1e-8
NEGLIGIBLE = 0.02  # of the observed value. Posterior replicates vary so little that any difference is significant


def check_run(run: Run, count: int, seed: int, *arguments: Any) -> xr.Dataset:
    """`predictive_check` of `count` of a run's test observations."""
    data = run.load_data()
    rows = subsample_rows(len(data.test), count)
    with seeded(seed):
        batch = data.observations("test", rows)
        result = predictive_check(run.vae, batch, *arguments, groups=_new_groups(data, rows), usual=data.train)
    return with_column_names(result, data.columns).assign_coords(image=rows.numpy())


def check_hidden(
    runs: Mapping[str, Run], count: int, seed: int = 0, refine: bool | None = None
) -> tuple[dict[str, xr.Dataset], list[str]]:
    """`hidden_check` of at most `count` test observations, and fewer if they are costly; and why any run has none."""
    results, skipped = {}, []
    for label, run in runs.items():
        data, latents = run.load_data(), run.vae.architecture.latents
        affordable = max(FEWEST_HIDDEN, min(VALUES_HIDDEN // math.prod(data.shape), LATENTS_HIDDEN // latents))
        rows = subsample_rows(len(data.test), min(count, affordable))
        try:
            result = hidden_check(run.vae, data.observations("test", rows), seed, refine, _new_groups(data, rows))
            results[label] = with_column_names(result, data.columns)
        except UsageError as reason:  # the model is beyond refinement
            skipped.append(f"No values were hidden from {label}. {reason}")
    return results, skipped


def _new_groups(data: Data, rows: Tensor) -> Tensor | None:
    """Of these test rows. Scenes that gave strips to every split are all that the model should fit, and no sample."""
    groups = data.groups_of("test")[rows]
    return None if data.scenes and torch.isin(groups, data.groups_of("val")).any() else groups


def predictive_check(
    vae: Program,
    batch: Observations,
    replicates: int,
    from_posterior: bool,
    of_user: Mapping[str, Statistic] | None = None,
    refine: bool | None = None,
    *,
    groups: Tensor | None = None,
    usual: Images | None = None,
) -> xr.Dataset:
    """Each statistic of the observations beside that of their replicates, with a verdict.

    Replicates lack the values that the observations lack. Our statistics put the mean of the `usual` rows there, and
    take each column of a table in its sds.
    """
    x, dims, seen = batch.values, batch.values.dim() - 1, ~batch.values.isnan()
    kind = vae.queries.measure
    is_table = dims == 1 and kind == "density" and usual is not None
    mean, sd = column_moments(x if usual is None else usual)
    origin, unit = (mean, sd) if is_table else (0.0, 1.0)

    def standard(sets: Tensor) -> Tensor:
        return (sets.where(seen, mean) - origin) / unit

    def measure(sets: Tensor, means: Tensor, rows: Tensor | slice = slice(None)) -> dict[str, Tensor]:
        found = set_statistics(standard(sets)[:, rows], kind == "probability")
        if from_posterior and kind != "pseudo-likelihood":  # replicated means have no residual
            found[RESIDUAL] = residual_size((standard(sets) - standard(means))[:, rows])
        found |= user_statistics(of_user or {}, sets.where(seen, torch.nan)[:, rows])
        return {name: values.double().expand(len(means)) for name, values in found.items()}

    def measure_both(sets: Tensor, means: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """(observed or replicated, sets, statistics)."""
        return torch.stack([torch.stack([*measure(each, means, rows).values()], 1) for each in (x[None], sets)])

    program, parts = VectorisedProgram(vae, batch), []
    likelihood, noise = likelihood_of(vae, batch)
    latents = posterior(vae, batch, refine).sample(replicates) if from_posterior else {}
    # The longest part comes last, since its sets are kept.
    for rows in reversed(torch.arange(replicates).split(chunk_size(x.numel(), device=program.x.device))):
        drawn = replicate(program, len(rows), {name: values[rows] for name, values in latents.items()})
        sets, means = comparable_x(program, drawn), drawn.means["x"]
        if dims > 1 and hasattr(likelihood, "mean_given"):  # any flat level is background, so take the real one
            sets, means = (each + (x - each).nanmean((-2, -1), keepdim=True) for each in (sets, means))
        parts.append(measure_both(sets, means))
    observed, replicated = torch.cat(parts, 1)
    sets, means = sets[:SHOWN_REPLICATES], means[:SHOWN_REPLICATES]
    statistics = list(measure(x[None], means))
    # A user's statistic may have no natural zero, against which a difference is small.
    tolerances = [NEGLIGIBLE if name in BUILT_IN else 0.0 for name in statistics]
    margins = _margins(lambda rows: measure_both(sets, means, rows).mean(1).diff(dim=0)[0], groups)
    verdicts = list(map(verdict, observed.T, replicated.T, tolerances, margins))
    low, high = replicated.quantile(replicated.new_tensor([0.05, 0.95]), dim=0)
    contrasts = contrast(standard(torch.stack([x, sets[0]])), dims)
    shown = torch.cat([x[None], sets])[:, subsample(contrasts[0].argsort(), SHOWN_EXAMPLES)]
    versions = ["observed", *(f"replicate {number}" for number in range(1, len(shown)))]
    spread_column, floor_column = (statistics.index(name) for name in (SPREAD, FLOOR))
    noise = noise * (kind != "pseudo-likelihood")
    return xr.Dataset(
        {
            "verdict": labelled(verdicts, "verdict on the replicates", "statistic"),
            "observed": labelled(observed.mean(0), "observed", "statistic"),
            "replicated": labelled(replicated.mean(0), "replicated", "statistic"),
            "low": labelled(low, "5%", "statistic"),
            "high": labelled(high, "95%", "statistic"),
            "tail": labelled((replicated >= observed).double().mean(0), "share of replicates ≥ observed", "statistic"),
            "contrasts": labelled(contrasts, "contrast (sd of an observation's values)", "source", "image"),
            "pictures": labelled(shown, "examples", "version", "example"),
            "observed_spread": labelled(observed[:, spread_column].mean(), "observed sd of contrast"),
            "replicated_spread": labelled(replicated[:, spread_column].mean(), "replicated sd of contrast"),
            "observed_floor": labelled(observed[:, floor_column].mean(), "observed 5th percentile of contrast"),
            "replicated_floor": labelled(replicated[:, floor_column].mean(), "replicated 5th percentile of contrast"),
            "noise_level": labelled((noise / unit).mean(), "noise level σ"),
        },
        {"statistic": statistics, "source": ["observed", "replicated"], "version": versions},
        {"noise_sd": float(noise.mean())},
    )


def _margins(excess_of: Callable[[Tensor], Tensor], groups: Tensor | None) -> Iterable[float]:
    """How large an excess of each statistic could be the luck of which groups are in the test set, by the jackknife.

    Replicates are sets of unrelated observations, so they vary less than sets of a few patients' pictures do.
    """
    if groups is None or len(groups.unique()) == len(groups):
        return repeat(0.0)
    folds = groups.unique(return_inverse=True)[1] % MOST_FOLDS
    if not folds.any() or len(folds) - folds.bincount().max() < 2:
        return repeat(math.inf)
    excesses = torch.stack([excess_of(folds != fold) for fold in folds.unique()])
    errors = (excesses.var(0, correction=0) * (len(excesses) - 1)).sqrt()
    return (scipy.stats.t.isf(RARE_TAIL / 2, degrees_of_freedom(folds)) * errors).tolist()


def verdict(observed: Tensor, replicated: Tensor, tolerance: float = 0.0, margin: float = 0.0) -> str:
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
    if excess.median().abs() < margin:
        return CANNOT_TELL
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


def by_name(given: UserStatistics) -> dict[str, Statistic]:
    """Functions that come without names are known by those of their definitions."""
    if isinstance(given, Mapping):
        pairs = [(str(name), function) for name, function in given.items()]
    else:
        functions = [] if given is None else given if isinstance(given, Iterable) else [given]
        pairs = [(getattr(function, "__name__", type(function).__name__), function) for function in functions]
    if not all(callable(function) for _, function in pairs):
        raise UsageError("statistics takes functions of a set of observations, such as {'brightest': torch.max}.")
    names = [*BUILT_IN, *(name for name, _ in pairs)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two statistics are named {repeated[0]!r}. Pass a dict that gives each its own name.")
    return dict(pairs)


def user_statistics(given: Mapping[str, Statistic], sets: Tensor) -> dict[str, Tensor]:
    """Each function's value for each of the sets (K, N, ...)."""
    return {name: torch.stack([_value(name, function, x) for x in sets]) for name, function in given.items()}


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
