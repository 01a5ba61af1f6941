"""Small blocks of a noisy picture. The flattest of them show its noise alone."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from pyro_eavae.models.cosines import cosine_basis

SIDE = 8
MOST_BLOCKS = 16_000
SMOOTH_SHARE = 36 / 64  # of a block's dimensions: the frequencies on one side of the diagonal
FEWEST_SEEN = 12  # pixels in a block
FLAT_ENOUGH = 1.15  # smooth power over rough power; four blocks of pure noise in five stay below it
LEAST_FLAT_SHARE, FEWEST_FLAT = 0.04, 16


class Blocks(NamedTuple):
    """`pixels` and `seen` are (N, SIDE²). The powers (N,) are per dimension, so white noise makes them equal.

    Under such noise they are also independent: choosing blocks by one does not bias the other.
    """

    pixels: np.ndarray
    seen: np.ndarray
    mean: np.ndarray
    smooth_power: np.ndarray
    rough_power: np.ndarray

    def take(self, rows: np.ndarray) -> "Blocks":
        return Blocks(*(field[rows] for field in self))

    def flattest(self) -> "Blocks":
        """Those that look like noise alone, or else the few that come nearest."""
        order = np.argsort(self.smooth_power, kind="stable")
        noise_so_far = np.cumsum(self.rough_power[order]) / np.arange(1, len(order) + 1)
        flat = np.count_nonzero(self.smooth_power[order] <= FLAT_ENOUGH * noise_so_far)
        return self.take(order[: max(flat, FEWEST_FLAT, int(LEAST_FLAT_SHARE * len(order)))])


def cut_blocks(channel: np.ndarray, seen: np.ndarray) -> Blocks:
    """The most complete blocks of frames (F, H, W). Constant ones are padding or saturation, and are left out."""
    stride = max(SIDE // 4, math.ceil(math.sqrt(channel.size / MOST_BLOCKS)))
    pixels, is_seen = (
        sliding_window_view(array, (SIDE, SIDE), (1, 2))[:, ::stride, ::stride].reshape(-1, SIDE**2)
        for array in (channel, seen)
    )
    pixels = np.where(is_seen, pixels, 0).astype(np.float64)
    varies = pixels.max(1, where=is_seen, initial=-np.inf) > pixels.min(1, where=is_seen, initial=np.inf)
    counts = is_seen.sum(1)
    usable = varies & (counts >= FEWEST_SEEN)
    if not usable.any():
        return Blocks(pixels[:0], is_seen[:0], *np.zeros((3, 0)))
    fewest = int(np.quantile(counts[usable], 0.75))
    kept = usable & (counts >= fewest)
    return _measure(pixels[kept], is_seen[kept], int(SMOOTH_SHARE * fewest))


def _measure(pixels: np.ndarray, seen: np.ndarray, smooth_dimensions: int) -> Blocks:
    mean = pixels.sum(1) / seen.sum(1)
    centred = torch.from_numpy((pixels - mean[:, None]) * seen)
    smooth = cosine_basis(SIDE)[:, :smooth_dimensions]
    if seen.all():
        fitted, rank = centred @ smooth @ smooth.T, np.array(smooth_dimensions)
    else:
        smooth = smooth * torch.from_numpy(seen)[:, :, None]
        solved = torch.linalg.lstsq(smooth, centred[:, :, None], rcond=1e-9)
        fitted, rank = (smooth @ solved.solution)[:, :, 0], solved.rank.numpy()
    smooth_power = fitted.square().sum(1).numpy() / (rank - 1)
    rough_power = (centred - fitted).square().sum(1).numpy() / (seen.sum(1) - rank)
    return Blocks(pixels, seen, mean, smooth_power, rough_power)
