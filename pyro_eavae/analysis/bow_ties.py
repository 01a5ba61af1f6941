"""Experiment 10: does the posterior remove the bow-tie dependence between linear responses?"""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.analysis.probe import Probe

PAIRS, BINS = 100, 21


def bow_ties(probe: Probe) -> xr.Dataset:
    responses, mean = probe.responses, probe.q.z_mean[:, probe.informative]
    generator = np.random.default_rng(0)
    pairs = [generator.choice(responses.shape[1], 2, replace=False).tolist() for _ in range(PAIRS)]
    linear, posterior = (
        torch.stack([conditional_sds(*values[:, pair].T) for pair in pairs]) for values in (responses, mean)
    )
    gaps = posterior[:, 1] - posterior[:, 0]
    shown = pairs[int((linear[:, 1] - linear[:, 0]).argmax())]
    histograms = [_conditional_histogram(*values[:, shown].T) for values in (responses, mean)]
    centres = np.linspace(-3, 3, BINS)
    return xr.Dataset(
        {
            "histograms": labelled(histograms, "frequency / the column's highest", "quantity", "second", "first"),
            "gaps": labelled(gaps, "sd of μ: outer minus central quartiles", "pair"),
            "central": labelled(posterior[:, 0].mean(), "relative sd of μ, partner in its central quartiles"),
            "outer": labelled(posterior[:, 1].mean(), "relative sd of μ, partner in its outer quartiles"),
            "gap": labelled(gaps.mean(), "gap between the two"),
            "linear_gap": labelled((linear[:, 1] - linear[:, 0]).mean(), "the same gap for linear responses"),
        },
        {
            "quantity": ["linear response L", "posterior mean μ"],
            "first": labelled(centres, "first unit (sds)", "first"),
            "second": labelled(centres, "second unit (sds)", "second"),
        },
    )


def conditional_sds(given: Tensor, other: Tensor) -> Tensor:
    """The sd of `other`, relative to its overall sd, where `given` is in its central and in its outer quartiles."""
    first, second, third, fourth = other[given.argsort()].tensor_split(4)
    return torch.stack([torch.cat([second, third]).std(), torch.cat([first, fourth]).std()]) / other.std()


def _conditional_histogram(given: Tensor, other: Tensor) -> np.ndarray:
    edges = np.linspace(-3.15, 3.15, BINS + 1)
    counts = np.histogram2d((other / other.std()).numpy(), (given / given.std()).numpy(), (edges, edges))[0]
    return counts / counts.max(0).clip(min=1)
