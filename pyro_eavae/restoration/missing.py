"""Where a picture says nothing: hot and dead pixels, a first guess at holes, and an sd that grows with their depth."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import distance_transform_cdt, uniform_filter
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

ROWS_SAMPLED = 256
SPIKE = 5.5  # sds of the noise, which alone reaches that about once in a million pixels
RANGE_OF_NOISE = 3  # in sds, over a pixel's 24 neighbours without the highest and the lowest
# Each sd that detail adds to that range raises the threshold by this much: for a likely fault, and for a sure one.
LIKELY_MARGIN, SURE_MARGIN = 0.4, 2.5
MOST_SPILL = 0.15  # the share of its height by which a spike may lift the pixels beside it; optics spill more
DISTANCE = np.hypot(*np.mgrid[-2:3, -2:3])  # from the middle of a window of 5×5


def hot_and_dead(channel: np.ndarray) -> np.ndarray:
    """The lone spikes (H, W) in a channel whose noise has an sd of 1.

    A real spot, however small, has passed through a lens and lifts the pixels beside it. A faulty pixel does not.
    Amid fine detail that is hard to see, so spikes there count only if most of the channel's are sure faults.
    """
    excess = channel - uniform_filter(channel, 3)
    candidates = np.nonzero(np.abs(excess) > SPIKE * 2 / 3)
    windows = sliding_window_view(np.pad(channel, 2, "reflect"), DISTANCE.shape)[candidates]
    windows = windows * np.sign(excess[candidates])[:, None, None]  # a dead pixel becomes a hot one
    windows -= np.median(windows[:, DISTANCE == 1], 1)[:, None, None]
    height, around = windows[:, 2, 2], np.sort(windows[:, DISTANCE > 0], 1)
    detail = (around[:, -2] - around[:, 1] - RANGE_OF_NOISE).clip(0)
    spill = -np.median(windows[:, DISTANCE > 1], 1)
    high_neighbours = np.sum(windows[:, (DISTANCE > 0) & (DISTANCE < 2)] > height[:, None] / 2, 1)
    is_lone = (spill < MOST_SPILL * height) & (high_neighbours <= 1)  # two faults may meet by chance
    likely, sure = (is_lone & (height > SPIKE + margin * detail) for margin in (LIKELY_MARGIN, SURE_MARGIN))
    faulty = np.zeros(channel.shape, bool)
    faulty[candidates] = likely if 2 * sure.sum() > likely.sum() else sure
    return faulty


def fill_smoothly(plane: Tensor, seen: Tensor) -> Tensor:
    """Give each missing pixel of (H, W) the value of the same plane at half the resolution, itself filled so."""
    if seen.all() or not seen.any():
        return plane.where(seen, 0)
    total, share = (avg_pool2d(each[None], 2, ceil_mode=True)[0] for each in (plane.where(seen, 0), seen.float()))
    coarse = fill_smoothly(total / share, share > 0)
    enlarged = interpolate(coarse[None, None], scale_factor=2, mode="bilinear")[0, 0]
    return plane.where(seen, enlarged[: plane.shape[0], : plane.shape[1]])


def widen_with_depth(std: np.ndarray, mean: np.ndarray, unknown: np.ndarray, from_depth: int) -> None:
    """A pixel that lies d deep in the `unknown` gets at least the sd by which the picture changes over d pixels."""
    if not unknown.any() or unknown.all():
        return
    depth = distance_transform_cdt(unknown)
    deep = depth >= from_depth
    lags = [2**power for power in range(int(depth.max()).bit_length() + 1)]
    changes = np.maximum.accumulate([_semivariance(mean, ~unknown, lag) for lag in lags]) ** 0.5
    std[deep] = np.maximum(std[deep], np.interp(depth[deep], lags, changes))


def _semivariance(plane: np.ndarray, known: np.ndarray, lag: int) -> float:
    squares = []
    for values, is_known in ((plane, known), (plane.T, known.T)):
        step = max(1, len(values) // ROWS_SAMPLED)
        values, is_known = values[::step].astype(np.float64), is_known[::step]
        squares.append((values[:, lag:] - values[:, :-lag])[is_known[:, lag:] & is_known[:, :-lag]] ** 2)
    both = np.concatenate(squares)
    return float(both.mean() / 2) if both.size else 0.0
