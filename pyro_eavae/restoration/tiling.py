"""Cut planes into overlapping patches or tiles, and blend patches into planes again."""

import math
from collections.abc import Iterator
from itertools import pairwise, product

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn.functional import avg_pool2d

SIDE = 10  # of the model's patches
RIM = 2  # a patch's level is the mean over it and this many pixels around it
KAISER_BETA = 2.0
TILE, MARGIN = 512, 24  # a tile's longest side, and how much of its neighbours it sees so that it leaves no seam

Index = tuple[slice, slice, slice]


class Patches:
    """Squares of a plane that is `width` wide. `numbers` (...) count the places where a square fits, along the rows."""

    def __init__(self, numbers: Tensor, width: int, side: int = SIDE) -> None:
        corners, steps = numbers + numbers // (width - side + 1) * (side - 1), torch.arange(side, device=numbers.device)
        self.numbers, self.pixels = numbers, corners[..., None] + (steps[:, None] * width + steps).flatten()

    def of(self, plane: Tensor) -> Tensor:
        """(..., side²)."""
        return plane.take(self.pixels)

    def add_to(self, plane: Tensor, values: Tensor) -> None:
        plane.view(-1).scatter_add_(0, self.pixels.flatten(), values.flatten())


def patch_means(plane: Tensor, rim: int = RIM) -> Tensor:
    """By each patch's number. The rim leaves the patch's exact mean to the model, which needs it to fill holes."""
    size = SIDE + 2 * rim
    across = avg_pool2d(plane[None], (1, size), 1, (0, rim), count_include_pad=False)
    return avg_pool2d(across, (size, 1), 1, (rim, 0), count_include_pad=False).flatten()


def tiles(height: int, width: int) -> Iterator[tuple[Index, Index, Index]]:
    """Large pictures are restored piece by piece, which bounds the memory.

    A tile is three indices into planes (P, H, W): its pixels, those with margins, and the first within the second.
    """
    edges = [np.linspace(0, length, math.ceil(length / TILE) + 1).round().astype(int) for length in (height, width)]
    for (top, bottom), (left, right) in product(*map(pairwise, edges)):
        above, before = min(top, MARGIN), min(left, MARGIN)
        with_margins = np.s_[:, top - above : bottom + MARGIN, left - before : right + MARGIN]
        within_margins = np.s_[:, above : above + bottom - top, before : before + right - left]
        yield np.s_[:, top:bottom, left:right], with_margins, within_margins


def sample_windows(frames: np.ndarray, side: int, most: int, least_stride: int = 1) -> np.ndarray:
    """About `most` squares of frames (F, H, W), evenly spaced, as a view (F, rows, columns, side, side)."""
    stride = max(least_stride, math.ceil(math.sqrt(frames.size / most)))
    return sliding_window_view(frames, (side, side), (1, 2))[:, ::stride, ::stride]


def spaced(count: int, stride: int) -> list[int]:
    """Every `stride`-th of `count` positions, and the last."""
    return sorted({*range(0, count, stride), count - 1})


def taper(side: int) -> Tensor:
    """Weights (side, side) that trust a patch's middle more than its rim."""
    window = torch.kaiser_window(side, periodic=False, beta=KAISER_BETA)
    return torch.outer(window, window)
