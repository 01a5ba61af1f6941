"""Experiment 11: is the posterior mean a divisively normalised linear response?"""

import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.images import spread, spread_rows
from pyro_eavae.devices import seeded

FITS, MOST_TARGETS, STEPS, BATCH = 5, 128, 1000, 256


def divisive_normalisation(probe: Probe) -> xr.Dataset:
    """Five fits of μ_i = L_i / √(Σ_{j≠i} w_ji L_j² + σ₀²), for at most 128 units i and every informative j."""
    targets = spread_rows(len(probe.informative), MOST_TARGETS)
    responses, mean = probe.responses, probe.q.z_mean[:, probe.informative[targets]]
    with seeded(0):
        weights, floor = fit_normalisation(responses, mean, targets)
    error = (normalise(responses, targets, weights, floor) - mean).square().mean()
    others = weights[:, torch.arange(responses.shape[1])[:, None] != targets]
    return xr.Dataset(
        {
            "weights": labelled(spread(others.T, 20_000).T, "normalisation weight w", "fit", "weight"),
            "median_weight": labelled(others.median(), "median weight"),
            "floor": labelled(floor.sqrt().mean(), "σ₀"),
            "explained": labelled(1 - error / mean.var(), "share of μ's variance that the fit explains"),
        }
    )


def compare_weights(scaled: xr.Dataset, twin: xr.Dataset) -> xr.Dataset:
    distances = scipy.stats.ks_2samp(scaled["weights"], twin["weights"], axis=1, method="asymp").statistic
    return xr.Dataset(
        {
            "distance": labelled(distances.mean(), "Kolmogorov-Smirnov distance between the weights"),
            "distance_sd": labelled(distances.std(ddof=1), "its sd over the five fits"),
        }
    )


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
