"""A patch model's score for a whole picture, calibrated for every size.

A mean over few patches varies more than a mean over many. So the held-out pictures are cropped to 1, 2, 4, 6, …
patches, and a new picture is compared with the largest crops that are no larger than it is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, one_hot

from pyro_eavae.batching import subsample
from pyro_eavae.outliers.p_values import FEWEST_HELD_OUT, Calibration

CROPS = 500  # of each size, shared among the held-out pictures
CROP_SIDES = 24  # how many, on a logarithmic scale
MUCH_LARGER = 1.5  # times the patches of the largest held-out picture
SAMPLED_PATCHES, BANDS = 1000, 20
# The covariance of a few pictures is drawn towards its diagonal, as if by this many more.
PRIOR_PICTURES, SMALLEST_VARIANCE = 3, 1e-4


class Tiling(NamedTuple):
    """Where a picture's square patches start: the top of each row of them, and the left of each column."""

    tops: Tensor
    lefts: Tensor
    side: int

    @classmethod
    def of(cls, size: Sequence[int], side: int, most_per_side: int | None = None) -> Self:
        """Patches that cover every pixel of (height, width): the last row and column overlap to reach the edges.

        With `most_per_side` they are an even sample of the patches that do not overlap.
        """
        if most_per_side:
            tops, lefts = (subsample(torch.arange(0, length - side + 1, side), most_per_side) for length in size)
        else:
            tops, lefts = (torch.arange(0, length, side).clamp(max=length - side) for length in size)
        return cls(tops, lefts, side)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tops), len(self.lefts)

    @property
    def area(self) -> int:
        """How many patches there are, without those that overlap."""
        return math.prod(int((starts % self.side == 0).sum()) for starts in (self.tops, self.lefts))

    def cut(self, picture: Tensor) -> Tensor:
        """(C, H, W) to (K, C, side, side), row by row."""
        everywhere = picture.unfold(1, self.side, 1).unfold(2, self.side, 1).permute(1, 2, 0, 3, 4)
        return everywhere[self.tops[:, None], self.lefts].flatten(0, 1)

    def cropped(self, most_per_side: int, generator: torch.Generator) -> "Tiling":
        """A block of neighbouring patches, at a random place."""
        blocks = [starts.unfold(0, min(most_per_side, len(starts)), 1) for starts in (self.tops, self.lefts)]
        tops, lefts = (each[torch.randint(len(each), (), generator=generator)] for each in blocks)
        return Tiling(tops, lefts, self.side)


class CropDensity(NamedTuple):
    """For each size of crop, a Normal for the mean of its patches' features. The last feature is a patch's nll."""

    areas: Tensor  # (sizes,), in patches, smallest first
    centres: Tensor  # (sizes, F)
    precisions: Tensor  # (sizes, F, F)
    patch_nlls: Tensor  # a sample of the held-out patches'
    most_per_side: Tensor | None = None  # set if the detector was calibrated on a sample of each picture's patches

    def score(self, features: Tensor, area: int) -> tuple[float, int]:
        """One picture's score from its patches' features (K, F), and the row of the calibration for its size."""
        row = int(torch.searchsorted(self.areas, area, right=True)) - 1
        return float(_score(features.mean(0), self.centres[row], self.precisions[row])), row


def fit_crops(grids: Sequence[Tensor], largest_area: int, groups: Tensor) -> tuple[CropDensity, Calibration]:
    """From the patch features (rows, columns, F) of each held-out picture, and the group that it belongs to."""
    if len(groups.unique()) < FEWEST_HELD_OUT and largest_area > 1:
        # So few pictures cannot show how pictures vary. Bands of rows from them stand in for pictures.
        grids = [band for grid in grids for band in grid.chunk(math.ceil(BANDS / len(grids)))]
        largest_area = min(largest_area, max(grid[..., 0].numel() for grid in grids))
        groups = torch.arange(len(grids))
    crops_each = math.ceil(CROPS / len(grids))
    positions = torch.rand(len(grids), crops_each, generator=torch.Generator().manual_seed(0))
    groups = groups.repeat_interleave(crops_each)
    sides = np.geomspace(1, math.isqrt(largest_area), CROP_SIDES).round().astype(int).tolist()
    areas = sorted({area for side in sides for area in (side * side, side * (side + 1)) if area < largest_area})
    means = [torch.cat([_crop_means(grid, area, at) for grid, at in zip(grids, positions)]) for area in areas]
    means.append(torch.stack([grid.mean((0, 1)) for grid in grids]).repeat_interleave(crops_each, 0))
    centres, precisions, scores = map(list, zip(*(_fit_size(each, groups) for each in means)))
    calibration = Calibration.fit([*scores, scores[-1]], groups)

    # The last row is for pictures larger than any that was held out. A score is convex in the mean of the patches, so
    # theirs passes the mean of the top 5% of the crops' at most 5% of the time, however their parts are correlated.
    descending = calibration.scores[-1].flip(0)
    calibration.scores[-1] = (descending.cumsum(0) / torch.arange(1, len(descending) + 1)).sort().values
    density = CropDensity(
        torch.tensor([*areas, largest_area, math.ceil(MUCH_LARGER * largest_area)]),
        torch.stack([*centres, centres[-1]]),
        torch.stack([*precisions, precisions[-1]]),
        subsample(torch.cat([grid[..., -1].flatten() for grid in grids]), SAMPLED_PATCHES),
    )
    return density, calibration


def _crop_means(grid: Tensor, area: int, positions: Tensor) -> Tensor:
    """The mean features of nearly square crops of at most `area` patches. Each position lies between 0 and 1."""
    rows, columns = grid.shape[:2]
    width = min(columns, max(math.isqrt(area), area // rows))
    height = min(rows, area // width)
    all_means = avg_pool2d(grid.permute(2, 0, 1), (height, width), stride=1).flatten(1).T
    return all_means[(positions * len(all_means)).long()]


def _fit_size(means: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Normal of all crops, and each crop's score under that of the other groups alone, as for a new picture."""
    _, members = groups.unique(return_inverse=True)
    is_outside = 1 - one_hot(members).T  # (groups, crops)
    weights = torch.cat([is_outside, torch.ones_like(members)[None]]).double()  # the last fit has every crop
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1)
    centres = weights @ means
    second_moments = (weights @ (means[:, :, None] * means[:, None]).flatten(1)).unflatten(1, 2 * [means.shape[1]])
    covariances = second_moments - centres[:, :, None] * centres[:, None]
    prior = torch.diag_embed(covariances.diagonal(dim1=1, dim2=2) + SMALLEST_VARIANCE)
    precisions = torch.linalg.inv(covariances + prior * PRIOR_PICTURES / len(is_outside))
    return centres[-1], precisions[-1], _score(means, centres[members], precisions[members])


def _score(mean: Tensor, centre: Tensor, precision: Tensor) -> Tensor:
    """The patches' mean nll, plus the nll of their mean: each patch of a blurred picture may look usual."""
    offset = mean - centre
    squared_distance = (offset[..., :, None] * precision * offset[..., None, :]).sum((-2, -1))
    return (mean[..., -1] + squared_distance / 2).float().double()
