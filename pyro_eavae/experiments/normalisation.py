"""Does inference normalise linear responses, as the cortex does? Experiments 10 to 12 of Catoni et al. (2024).

The bow ties and the model of divisive normalisation are those of Schwartz and Simoncelli (2001).
"""

import numpy as np
import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import subsample, subsample_rows
from pyro_eavae.devices import seeded
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.results import Variables, bin_means, curve_of_means, equal_groups, labelled, rank_correlation

PAIRS, BINS = 100, 21
FITS, MOST_TARGETS, STEPS, BATCH = 5, 128, 1000, 256


def bow_ties(evaluation: Evaluation) -> Variables:
    """How much one unit's spread grows with another's activity, for linear responses and for posterior means."""
    responses, mean = evaluation.responses, evaluation.q.z_mean[:, evaluation.informative]
    generator = np.random.default_rng(0)
    pairs = [generator.choice(responses.shape[1], 2, replace=False).tolist() for _ in range(PAIRS)]
    linear, posterior = (
        torch.stack([conditional_sds(*values[:, pair].T) for pair in pairs]) for values in (responses, mean)
    )
    gaps = posterior[:, 1] - posterior[:, 0]
    shown = pairs[int((linear[:, 1] - linear[:, 0]).argmax())]
    histograms = [_conditional_histogram(*values[:, shown].T) for values in (responses, mean)]
    centres = np.linspace(-3, 3, BINS)
    return {
        "histograms": labelled(histograms, "frequency / the column's highest", "quantity", "second", "first"),
        "gaps": labelled(gaps, "sd of μ: outer minus central quartiles", "pair"),
        "gap": labelled(gaps.mean(), "bow-tie gap of the posterior mean"),
        "linear_gap": labelled((linear[:, 1] - linear[:, 0]).mean(), "the same gap for linear responses"),
        "quantity": ["linear response L", "posterior mean μ"],
        "first": labelled(centres, "first unit (sds)", "first"),
        "second": labelled(centres, "second unit (sds)", "second"),
    }


def conditional_sds(given: Tensor, other: Tensor) -> Tensor:
    """The sd of `other`, relative to its overall sd, where `given` is in its central and in its outer quartiles."""
    first, second, third, fourth = other[given.argsort()].tensor_split(4)
    return torch.stack([torch.cat([second, third]).std(), torch.cat([first, fourth]).std()]) / other.std()


def _conditional_histogram(given: Tensor, other: Tensor) -> np.ndarray:
    edges = np.linspace(-3.15, 3.15, BINS + 1)
    counts = np.histogram2d((other / other.std()).numpy(), (given / given.std()).numpy(), (edges, edges))[0]
    return counts / counts.max(0).clip(min=1)


def divisive_normalisation(evaluation: Evaluation) -> Variables:
    """Five fits of μ_i = L_i / √(Σ_{j≠i} w_ji L_j² + σ₀²), for at most 128 units i and every informative j."""
    targets = subsample_rows(len(evaluation.informative), MOST_TARGETS)
    responses, mean = evaluation.responses, evaluation.q.z_mean[:, evaluation.informative[targets]]
    with seeded(0):
        weights, floor = fit_normalisation(responses, mean, targets)
    error = (normalise(responses, targets, weights, floor) - mean).square().mean()
    others = weights[:, torch.arange(responses.shape[1])[:, None] != targets]
    return {
        "weights": labelled(subsample(others.T, 20_000).T, "normalisation weight w", "fit", "weight"),
        "median_weight": labelled(others.median(), "median weight"),
        "explained": labelled(1 - error / mean.var(), "share of μ's variance that the fit explains"),
    }


def compare_weights(eavae: xr.Dataset, twin: xr.Dataset) -> Variables:
    distances = scipy.stats.ks_2samp(eavae["weights"], twin["weights"], axis=1, method="asymp").statistic
    return {"distance": labelled(distances.mean(), "Kolmogorov-Smirnov distance between the weights")}


def normalise(responses: Tensor, targets: Tensor, weights: Tensor, floor: Tensor) -> Tensor:
    return responses[..., targets] * (responses.square() @ weights + floor).rsqrt()


@torch.enable_grad()
def fit_normalisation(responses: Tensor, mean: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The weights (fit, j, i), zero where j is i, and σ₀² (fit, 1, 1). Each fit has its own start and batches."""
    others = torch.arange(responses.shape[1])[:, None] != targets
    log_weights = (0.1 * torch.randn(FITS, *others.shape) - 7).requires_grad_()
    log_floor = torch.zeros(FITS, 1, 1, requires_grad=True)
    # A short memory: the first gradients are huge, and Adam would go on dividing by them.
    optimiser = torch.optim.Adam([log_weights, log_floor], 5e-2, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for rows in torch.randint(len(mean), (STEPS, FITS, BATCH)):
        optimiser.zero_grad()
        fitted = normalise(responses[rows], targets, log_weights.exp() * others, log_floor.exp())
        (fitted - mean[rows]).square().mean(1).sum().backward()
        optimiser.step()
        schedule.step()
    return log_weights.detach().exp() * others, log_floor.detach().exp()


def normalisation_index(evaluation: Evaluation) -> Variables:
    """Per image, the slope of μ on L over the informative units. Smaller means more suppression."""
    mean = evaluation.q.z_mean[:, evaluation.informative]
    index, clear = slopes(evaluation.responses, mean), evaluation.contrast > evaluation.noise_level
    result = Variables(noise_level=labelled(evaluation.noise_level, "noise level σ"))
    # A flat patch, such as burnt-out sky, has only rounding error for L, and any slope at all.
    defined = index.isfinite() & (evaluation.contrast > 1e-3 * evaluation.noise_level)
    for name, label, values in [("signal", "‖μ‖", mean.norm(dim=1)), ("contrast", "contrast", evaluation.contrast)]:
        bins = equal_groups(values[defined], 20)
        result[name] = labelled(bin_means(values[defined], bins), label, name)
        result |= curve_of_means(f"by_{name}", "normalisation index", name, [index[defined][rows] for rows in bins])
        tenths = bin_means(index[clear], equal_groups(values[clear], 10))
        result[f"at_low_{name}"] = labelled(tenths[0], f"index above the noise level, bottom tenth by {label}")
        result[f"at_high_{name}"] = labelled(tenths[-1], f"index above the noise level, top tenth by {label}")
        result[f"{name}_correlation"] = labelled(
            rank_correlation(index[clear], values[clear]), f"rank correlation with {label}, above the noise level"
        )
    return result


def slopes(x: Tensor, y: Tensor) -> Tensor:
    """The least-squares slope of each row of y on that row of x."""
    x = x - x.mean(1, keepdim=True)
    return (x * y).sum(1) / x.square().sum(1)
