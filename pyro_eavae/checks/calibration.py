"""Diagnostics that compare a guide's draws with the truth. Draws lie along the first dimension."""

from typing import NamedTuple

import numpy as np
import scipy.stats
import torch
from torch import Tensor

RANK_BINS = 10


class Agreement(NamedTuple):
    """Per image and latent. `mean_error` is in true sds; a coverage is the true mass inside the guide's interval."""

    sd_ratio: Tensor
    mean_error: Tensor
    coverage_50: Tensor
    coverage_90: Tensor


def audited(draws: dict[str, Tensor], units: Tensor) -> dict[str, Tensor]:
    """Each site's draws as (draws, N, numbers), on the CPU. Of z, only the `units` that matter to images are kept."""
    flat = {name: values.cpu().reshape(*values.shape[:2], -1) for name, values in draws.items()}
    return flat | {"z": flat["z"][..., units]}


def agreement(guide: Tensor, reference: Tensor) -> Agreement:
    low_90, low_50, high_50, high_90 = torch.from_numpy(np.quantile(guide.numpy(), [0.05, 0.25, 0.75, 0.95], axis=0))
    return Agreement(
        guide.std(0) / reference.std(0),
        (guide.mean(0) - reference.mean(0)) / reference.std(0),
        ((low_50 <= reference) & (reference <= high_50)).float().mean(0),
        ((low_90 <= reference) & (reference <= high_90)).float().mean(0),
    )


def rank_histogram(guide: Tensor, truth: Tensor) -> Tensor:
    """Simulation-based calibration: where the true latents rank among the guide's draws, relative to uniform.

    Flat is right. A cup means too narrow, a hump too wide, and a slope biased.
    """
    ranks = (guide < truth).sum(0).flatten()
    return torch.bincount(ranks * RANK_BINS // (len(guide) + 1), minlength=RANK_BINS) * RANK_BINS / len(ranks)


def uniformity(histogram: Tensor, simulations: int) -> float:
    """The χ² p-value of a rank histogram. Each simulation counts once, however many of its units are pooled."""
    if histogram.isnan().any():
        return float("nan")
    counts = histogram.double().numpy()
    return float(scipy.stats.chisquare(counts / counts.sum() * simulations).pvalue)
