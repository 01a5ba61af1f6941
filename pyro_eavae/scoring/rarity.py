"""One scale for unlike kinds of surprise: how seldom an in-domain image reaches each."""

import numpy as np
import torch
from torch import Tensor

KNOTS = 32
FEWEST_IN_TAIL = 3
GROWTH = 2.0  # beyond the last knot, rarity grows as this times the logarithm of the excess


def fit_rarity(surprises: Tensor) -> Tensor:
    """From in-domain surprises (N,): knots (2, KNOTS), as surprises and minus the log of the share above each."""
    shares = np.geomspace(1, min(0.25, FEWEST_IN_TAIL / len(surprises)), KNOTS)
    return torch.tensor(np.stack([np.quantile(surprises.double().numpy(), 1 - shares), -np.log(shares)]))


def rarity(surprises: Tensor, knots: Tensor) -> Tensor:
    """Minus the log of the share of in-domain images that are more surprising. It goes on rising past the last."""
    levels, rarities = knots.numpy()
    values = surprises.double().numpy()
    median = np.interp(np.log(2), rarities, levels)
    excess = np.maximum(values - levels[-1], 0) / max(levels[-1] - median, 1e-3)
    return torch.tensor(np.interp(values, levels, rarities) + GROWTH * np.log1p(excess))
