"""Where a picture says nothing: a first guess at its holes, and an sd that grows with their depth."""

import numpy as np
from scipy.ndimage import distance_transform_cdt
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

ROWS_SAMPLED = 256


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
