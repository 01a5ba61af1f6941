"""A patch model's score for whole pictures, calibrated for every size.

A mean over few patches varies more than a mean over many. So each held-out picture is cropped to 1, 2, 3, … patches,
and a new picture is judged against the largest crops that have no more patches than it has.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pyro_eavae.data.images import spread
from pyro_eavae.data.preparation import MOST_TILES

SAMPLED_PATCHES = 1000
SIZE_STEP = 1.1  # between one size of crop and the next, in patches
# The covariance of a few pictures is drawn towards its diagonal, as if by this many more.
PRIOR_PICTURES, SMALLEST_VARIANCE = 3, 1e-4


class Crops(NamedTuple):
    """One row for each size of crop, smallest first.

    `patches` is how many such a crop has at most, `centres` and `precisions` describe the means of the crops' patch
    features, and `calibration` holds the crops' sorted scores. `patch_surprises` is a sample of single patches'.
    `are_thinned` says whether a held-out picture may have had gaps between its patches.
    """

    patches: Tensor
    centres: Tensor
    precisions: Tensor
    calibration: Tensor
    patch_surprises: Tensor
    are_thinned: Tensor

    @classmethod
    def fit(cls, pictures: Sequence[Tensor]) -> Self:
        """From each held-out picture's grid (rows, columns, F) of patch features. The last feature is the surprise."""
        places = torch.rand(len(pictures), 2, generator=torch.Generator().manual_seed(0)).tolist()
        sizes = []
        for count in _patch_counts(max(grid[..., 0].numel() for grid in pictures)):
            sizes.append(_fit_size([_crop(grid, count, *place) for grid, place in zip(pictures, places)]))
        patches, centres, precisions, calibration = map(torch.stack, zip(*sizes))
        surprises = spread(torch.cat([grid[..., -1].flatten() for grid in pictures]), SAMPLED_PATCHES)
        are_thinned = torch.tensor(any(MOST_TILES in grid.shape[:2] for grid in pictures))
        return cls(patches, centres, precisions, calibration, surprises, are_thinned)

    def size_for(self, patches: int) -> int:
        return int(torch.searchsorted(self.patches, patches, right=True)) - 1

    def score(self, features: Tensor) -> Tensor:
        """Of one picture, from its patches' features (K, F)."""
        size, mean = self.size_for(len(features)), features.mean(0)
        offset = mean - self.centres[size]
        return _score(mean, offset @ self.precisions[size] @ offset)


def _patch_counts(most: int) -> list[int]:
    """The sizes to calibrate: steps up to the largest picture, and every square."""
    steps = {round(SIZE_STEP**power) for power in range(math.ceil(math.log(most, SIZE_STEP)))}
    return sorted({most, *steps, *(side**2 for side in range(1, math.isqrt(most) + 1))})


def _crop(grid: Tensor, count: int, down: float, across: float) -> Tensor:
    """So many patches (count, F), or all, as near to a square as the grid allows. Its place is given in fractions."""
    rows, columns = grid.shape[:2]
    width = min(columns, max(math.ceil(count**0.5), math.ceil(count / rows)))
    height = min(rows, math.ceil(count / width))
    top, left = int(down * (rows - height + 1)), int(across * (columns - width + 1))
    return grid[top : top + height, left : left + width].flatten(0, 1)[:count]


def _fit_size(crops: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each crop is scored against the others alone, as a new picture will be."""
    means, patches = torch.stack([crop.mean(0) for crop in crops]), max(map(len, crops))
    count, others = len(means), max(1, len(means) - 1)
    offsets = means - means.mean(0)
    prior = PRIOR_PICTURES * torch.diag(offsets.square().mean(0) + SMALLEST_VARIANCE)
    inverse_scatter = torch.linalg.inv(offsets.T @ offsets + prior)
    # The Sherman-Morrison formula takes a crop out of the mean and the scatter.
    leverage = (offsets @ inverse_scatter * offsets).sum(1) * count / others
    left_out = count * leverage / (1 - leverage)
    scores = _score(means, left_out)
    return torch.tensor(patches), means.mean(0), count * inverse_scatter, scores.sort().values


def _score(mean: Tensor, squared_distance: Tensor) -> Tensor:
    """The patches' mean surprise, plus how odd their mean is: each patch of a blurred picture may look usual."""
    return (mean[..., -1] + squared_distance / 2).float().double()
