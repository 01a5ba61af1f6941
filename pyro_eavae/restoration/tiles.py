"""Work on a large picture piece by piece. Each tile sees a margin of its neighbours, so that none leaves a seam."""

import math
from collections.abc import Callable
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.restoration.planes import Planes

TILE = 512  # its longest side, without the margins
MARGIN = 24


def in_tiles(
    planes: Planes, work: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], progress: Callable[[int], object]
) -> tuple[Tensor, Tensor]:
    """`work` gives the mean and variance of a tile's planes. This gives those of the whole frame's channels."""
    shape = planes.values.shape[1:]
    mean, variance = (torch.empty(len(planes.mixing), *shape) for _ in range(2))
    for spans in product(*map(_spans, shape)):
        own, seen_around, within = ((slice(None), *slices) for slices in zip(*spans))
        moments = work(planes.values[seen_around].contiguous(), planes.seen[seen_around].contiguous())
        mean[own], variance[own] = planes.as_channels(*(moment[within] for moment in moments))
        progress(mean[own][0].numel())
    return mean, variance


def _spans(length: int) -> list[tuple[slice, slice, slice]]:
    """For each tile along one side: its place, its place with the margins, and the first within the second."""
    edges = np.linspace(0, length, math.ceil(length / TILE) + 1).round().astype(int).tolist()
    spans = []
    for start, stop in pairwise(edges):
        before = max(0, start - MARGIN)
        spans.append((slice(start, stop), slice(before, stop + MARGIN), slice(start - before, stop - before)))
    return spans
