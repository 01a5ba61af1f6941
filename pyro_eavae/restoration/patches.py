"""Cut planes into overlapping patches or tiles, and blend patches into planes again."""

import math
from collections.abc import Iterator
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

SIDE = 10  # of the model's patches
RIM = 2  # a patch's level is the mean over it and this many pixels around it
KAISER_BETA = 2.0
TILE, MARGIN = 512, 24  # a tile's longest side, and how much of its neighbours it sees so that it leaves no seam

Index = tuple[slice, slice, slice]


class Patches:
    """Squares of a plane (H, W), whose top left pixels are `corners` (N,), counted along the rows."""

    def __init__(self, corners: Tensor, shape: tuple[int, ...]) -> None:
        self.corners, self.shape = corners, shape
        steps = torch.arange(SIDE)
        self.pixels = corners[:, None] + (steps[:, None] * shape[1] + steps).flatten()

    @classmethod
    def covering(cls, shape: tuple[int, ...], stride: int) -> "Patches":
        rows, columns = (spaced(length - SIDE + 1, stride) for length in shape)
        return cls((rows[:, None] * shape[1] + columns).flatten(), shape)

    def of(self, plane: Tensor) -> Tensor:
        """(N, SIDE²)."""
        return plane.take(self.pixels)

    def levels(self, plane: Tensor) -> Tensor:
        """(N, 1). The rim leaves the patch's own mean to the model, which needs it when pixels are missing."""
        size = SIDE + 2 * RIM
        across = avg_pool2d(plane[None], (1, size), 1, (0, RIM), count_include_pad=False)
        means = avg_pool2d(across, (size, 1), 1, (RIM, 0), count_include_pad=False)[0]
        return means[self.corners // self.shape[1], self.corners % self.shape[1], None]

    def add_up(self, values: Tensor) -> Tensor:
        """The plane in which each pixel is the sum of the patches' `values` that fall on it."""
        total = values.new_zeros(self.shape[0] * self.shape[1])
        return total.scatter_add_(0, self.pixels.flatten(), values.flatten()).view(self.shape)


def tiles(height: int, width: int) -> Iterator[tuple[Index, Index, Index]]:
    """Large pictures are restored piece by piece, which bounds the memory.

    A tile is three indices into planes (P, H, W): its own pixels, those with margins, and the first within the second.
    """
    edges = [np.linspace(0, length, math.ceil(length / TILE) + 1).round().astype(int) for length in (height, width)]
    for (top, bottom), (left, right) in product(*map(pairwise, edges)):
        above, before = min(top, MARGIN), min(left, MARGIN)
        with_margins = np.s_[:, top - above : bottom + MARGIN, left - before : right + MARGIN]
        within_margins = np.s_[:, above : above + bottom - top, before : before + right - left]
        yield np.s_[:, top:bottom, left:right], with_margins, within_margins


def spaced(count: int, stride: int) -> Tensor:
    """Every `stride`-th of `count` positions, and the last."""
    return torch.tensor(sorted({*range(0, count, stride), count - 1}))


def taper(side: int) -> Tensor:
    """Weights (side, side) that trust a patch's middle more than its rim."""
    window = torch.kaiser_window(side, periodic=False, beta=KAISER_BETA)
    return torch.outer(window, window)
