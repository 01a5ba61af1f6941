"""Rank models by held-out log p(x)."""

import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import labelled, standard_error


def rank(log_likelihoods: dict[str, Tensor], quantity: str = "log p(x)") -> xr.Dataset:
    """From each model's values for the same images. The gaps' errors are paired, and so far smaller."""
    names = sorted(log_likelihoods, key=lambda name: -float(log_likelihoods[name].mean()))
    values = torch.stack([log_likelihoods[name] for name in names], 1)
    gaps = values - values[:, :1]
    return xr.Dataset(
        {
            "rank": labelled(range(1, len(names) + 1), "rank", "run"),
            "log_likelihood": labelled(values.mean(0), f"{quantity}, nats per image", "run"),
            "error": labelled(standard_error(values), "standard error", "run"),
            "gap": labelled(gaps.mean(0), "gap to the best", "run"),
            "gap_error": labelled(standard_error(gaps), "standard error of the gap", "run"),
        },
        {"run": names},
    )
