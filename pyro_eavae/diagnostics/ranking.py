"""Rank models by held-out log p(x), allowing for the luck of the test set and of the training seeds.

Each pair of models gets a paired t-interval over groups of related observations, and Welch's (1947) over seeds, with
Bonferroni's correction for the number of pairs. The two are added in quadrature, as by Zou and Donner (2008). One
interval with pooled degrees of freedom would be too narrow where a few seeds happen to agree.
"""

import math
from collections.abc import Mapping

import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import subsample, subsample_rows
from pyro_eavae.diagnostics.null_space import null_space, null_space_log_density
from pyro_eavae.diagnostics.variants import Variants, runs_of
from pyro_eavae.infer.ais import held_out
from pyro_eavae.infer.log_density import CannotApply
from pyro_eavae.observations import Observations
from pyro_eavae.results import degrees_of_freedom, labelled, standard_error
from pyro_eavae.runs.run import Run

Estimates = list[list[float]] | str  # each observation's log p(x), its error and its ELBO; or why there are none

FALSE_ORDER_RATE = 0.05  # the chance of ordering any pair, if all the models are equally good
ASSUMED_SEED_SD = 0.01  # nats per dimension, for a model that was trained only once
NOISE_SAMPLE = 16  # observations from which a model's noise is read
BEST, WORSE, UNCLEAR = "best", "worse", "no clear difference"


def estimate_evidence(run: Run, count: int, temperatures: int, seed: int) -> Estimates:
    """log p(x) of the `count` test observations that `held_out_batch` gives, or why it cannot be estimated."""
    if not run.settings.is_finished:
        return f"it stopped or diverged after step {run.metrics['step'].iloc[-1]:,} of {run.settings.plan.steps:,}."
    try:
        estimate = held_out(run.vae, held_out_batch(run, count), temperatures, seed)
    except CannotApply as reason:
        return str(reason)
    if not estimate[0].isfinite().all():
        return "its log p(x) is not finite for every test observation."
    return estimate.tolist()


def held_out_batch(run: Run, count: int) -> Observations:
    """At most `count` evenly spaced observations of the run's test split."""
    data = run.load_data()
    return data.observations("test", subsample_rows(len(data.test), count))


def held_out_groups(run: Run, count: int) -> Tensor:
    """The group of each observation of `held_out_batch`."""
    return subsample(run.load_data().groups_of("test"), count)


def rank_runs(variants: Variants, estimates: Mapping[str, Estimates]) -> xr.Dataset:
    """Rank runs by held-out log p(x). They must share their data and units, and all have `estimates`.

    In the data's null space a model gains log p(x) merely by having less noise, so that gain is left out.
    """
    first, *_ = runs_of(variants).values()
    data, measure = first.load_data(), first.vae.queries.measure
    dimensions, basis = math.prod(data.shape), null_space(data) if measure == "density" else torch.empty(0)
    quantity = "log pseudo-likelihood" if measure == "pseudo-likelihood" else "log p(x)"
    whole, in_subspace, biases = {}, {}, {}
    for name, runs in variants.items():
        gains = [null_space_log_density(run.vae, held_out_batch(run, NOISE_SAMPLE), basis) for run in runs.values()]
        gain, further_gain = torch.tensor(gains).T
        values, errors, _ = torch.tensor([estimates[label] for label in runs]).unbind(1)
        whole[name], in_subspace[name] = float(values.mean()), values - gain[:, None]
        # Annealing errs low by half its variance, and its error² is that variance plus the square of that bias.
        annealing_bias = (1 + errors.square()).sqrt() - 1
        biases[name] = float(annealing_bias.mean() - further_gain.mean())
    groups = held_out_groups(first, values.shape[1])
    result = rank(in_subspace, quantity, dimensions, biases, groups)
    if len(basis):
        result["in_subspace"] = labelled(result["log_likelihood"], f"{quantity} in the data's subspace", "run")
        result["log_likelihood"] = labelled([whole[name] for name in result["run"].values], f"{quantity}, nats", "run")
    counts = {"observations": len(groups), "groups": len(groups.unique()), "null_size": len(basis)}
    return result.assign_attrs(counts, quantity=quantity, dimensions=dimensions)


def rank(
    log_likelihoods: Mapping[str, Tensor],
    quantity: str = "log p(x)",
    dimensions: int = 0,
    biases: Mapping[str, float] | None = None,
    groups: Tensor | None = None,
) -> xr.Dataset:
    """From each model's values for the same observations: (N,), or (seeds, N). By default none are related.

    A model is worse than another only if the interval of their difference leaves out zero. Its rank is one more than
    the number of models that it is worse than. `biases` that the models' values may have widen the intervals.
    """
    values = {name: torch.atleast_2d(each).double() for name, each in log_likelihoods.items()}
    names = sorted(values, key=lambda name: -float(values[name].mean().nan_to_num(-math.inf)))
    groups = torch.arange(values[names[0]].shape[1]) if groups is None else groups
    means, by_seed = torch.stack([values[name].mean(0) for name in names], 1), [values[name].mean(1) for name in names]
    seeds = torch.tensor([len(each) for each in by_seed])
    seed_sds = torch.tensor([float(each.std()) if len(each) > 1 else math.nan for each in by_seed], dtype=means.dtype)
    bias = means.new_tensor([biases[name] if biases else 0.0 for name in names])

    # Observations differ far more than models do, so each pair's difference is taken for each observation.
    paired = means[:, :, None] - means[:, None]
    gaps, test_errors = paired.mean(0), standard_error(paired, groups)
    seed_errors, seed_degrees = _welch(seeds, seed_sds, ASSUMED_SEED_SD * dimensions)
    tail = FALSE_ORDER_RATE / max(1, math.comb(len(names), 2)) / 2
    of_test = test_errors * scipy.stats.t.isf(tail, degrees_of_freedom(groups))
    of_seeds = seed_errors * torch.from_numpy(scipy.stats.t.isf(tail, seed_degrees))
    margins = (of_test.hypot(of_seeds) + (bias[:, None] - bias).abs()).fill_diagonal_(0)
    errors = test_errors.hypot(seed_errors).fill_diagonal_(0)
    is_worse = gaps < -margins
    verdicts = [WORSE if worse else UNCLEAR for worse in is_worse[:, 0]]
    if UNCLEAR not in verdicts[1:]:
        verdicts[0] = BEST
    padded = torch.nn.utils.rnn.pad_sequence(by_seed, batch_first=True, padding_value=math.nan)
    return xr.Dataset(
        {
            "rank": labelled(1 + is_worse.sum(1), "rank", "run"),
            "verdict": labelled(verdicts, "verdict", "run"),
            "log_likelihood": labelled(means.mean(0), f"{quantity}, nats", "run"),
            "error": labelled(standard_error(means, groups), "its standard error over the test set", "run"),
            "seeds": labelled(seeds, "seeds", "run"),
            "gap": labelled(gaps[:, 0], "paired difference from the highest", "run"),
            "gap_error": labelled(errors[:, 0], "its standard error", "run"),
            "seed_sd": labelled(seed_sds, "sd between seeds", "run"),
            "margin": labelled(margins[:, 0], "smallest difference that would count", "run"),
            "seed_gaps": labelled(padded - by_seed[0].mean(), f"{quantity} − the highest (nats)", "run", "seed"),
        },
        {"run": names},
    )


def _welch(seeds: Tensor, sds: Tensor, least_assumed_sd: float) -> tuple[Tensor, Tensor]:
    """For each pair of models: the standard error of their difference over seeds, and its degrees of freedom.

    A model with one seed has no sd of its own. It is given the largest sd of any model, or `least_assumed_sd` if that
    is larger. That value is treated as exact, so it has infinite degrees of freedom.
    """
    variances = sds.nan_to_num(max(least_assumed_sd, float(sds.nan_to_num().max()))).square() / seeds
    spreads = (variances.square() / (seeds - 1)).where(seeds > 1, 0)
    of_pairs = variances[:, None] + variances
    return of_pairs.sqrt(), (of_pairs.square() / (spreads[:, None] + spreads)).nan_to_num(math.inf, math.inf)
