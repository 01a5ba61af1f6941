"""From scores to tail probabilities among normal inputs.

The p-values are split conformal (Vovk, Gammerman and Shafer, 2005; for outliers, Bates et al., 2023). Related
pictures count by their effective sample size (Kish, 1965).
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

DEFAULT_RATE = 0.05
FEWEST_HELD_OUT = 5  # independent scores. Fewer say too little about the tail
TAIL_SHARE = 0.1  # the scores whose clustering decides the effective sample size
KNOTS, FEWEST_PAST_LAST_KNOT = 32, 3
TAIL_INDEX = 2.0  # past the last knot, a tail probability falls as this power of the distance


class Calibration(NamedTuple):
    """The scores of held-out normal pictures, with a row for each way in which a picture can be scored."""

    scores: Tensor  # (rows, N), sorted
    effective_sizes: Tensor  # (rows,): how many independent scores each row is worth

    @classmethod
    def fit(cls, rows: Sequence[Tensor], groups: Tensor) -> Self:
        """From rows of scores (N,), and the group (N,) of related pictures that each score came from."""
        sizes = [effective_sample_size(scores, groups) for scores in rows]
        return cls(torch.stack(list(rows)).sort().values, torch.tensor(sizes, dtype=torch.float64))

    @property
    def lowest_rate(self) -> float:
        if (size := float(self.effective_sizes.min())) < FEWEST_HELD_OUT:
            return 1 / (1 + size)
        return min(1 / (1 + self.scores.shape[1]), DEFAULT_RATE)

    def p_value(self, score: float, row: int) -> float:
        """The share of held-out pictures that score at least as high, counting this one."""
        held_out, size = self.scores[row].numpy(), float(self.effective_sizes[row])
        count, median, largest = len(held_out), held_out[(len(held_out) - 1) // 2], held_out[-1]
        at_least_as_high = count - np.searchsorted(held_out, score)
        p_value = (1 + size * at_least_as_high / count) / (1 + size)
        if score > largest:
            # Ranks cannot go below 1 / (1 + size). From here on we assume a tail as heavy as a Cauchy's.
            p_value *= (largest - median) / (score - median)
        return max(float(p_value), self.lowest_rate)


def effective_sample_size(scores: Tensor, groups: Tensor) -> float:
    """N if high scores fall into groups at random, down to the number of groups if a group's scores are all alike."""
    _, members = groups.unique(return_inverse=True)
    count, group_count = len(scores), int(members.max()) + 1
    if group_count in (1, count):
        return group_count
    is_high = (scores >= scores.quantile(1 - max(TAIL_SHARE, 1 / group_count))).double()
    centred = is_high - is_high.mean()
    clustered_variance = members.bincount(centred).square().sum() * group_count / (group_count - 1)
    design_effect = (clustered_variance / centred.square().sum()).nan_to_num(1.0)
    return float((count / design_effect).clamp(group_count, count))


def fit_tail(values: Tensor) -> Tensor:
    """Knots (2, KNOTS) for `tail_nll`: quantiles of the values (N,), and minus the log of the share above each."""
    shares = np.geomspace(1, min(0.25, FEWEST_PAST_LAST_KNOT / len(values)), KNOTS)
    return torch.tensor(np.stack([np.quantile(values.double().numpy(), 1 - shares), -np.log(shares)]))


def tail_nll(values: Tensor, knots: Tensor) -> Tensor:
    """Minus the log of each value's tail probability. It puts scores of unlike kinds on one scale."""
    quantiles, nlls = knots.numpy()
    points = values.double().numpy()
    median = np.interp(np.log(2), nlls, quantiles)
    excess = np.maximum(points - quantiles[-1], 0) / max(quantiles[-1] - median, 1e-3)
    return torch.tensor(np.interp(points, quantiles, nlls) + TAIL_INDEX * np.log1p(excess))
