"""Estimate a channel's noise from the noisy picture alone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.stats import norm

from pyro_eavae.restoration.blocks import Blocks
from pyro_eavae.restoration.noise import Noise

MOST_BINS, BLOCKS_PER_BIN = 24, 150
MOST_CLIPPED = 0.6  # the share of clipped pixels past which a bin tells too little
FEWEST_CLIPPED, LEAST_CLIPPED_SHARE = 4, 1e-4
# A bin's relative error: what no number of blocks removes, one block's share, and what texture adds.
BIN_ERROR, BLOCK_ERROR, TEXTURE_ERROR = 0.03, 0.5, 0.5
REWEIGHTINGS = 8
SAMPLED_VALUES = 100_003
COST_OF_A_SLOPE = 6.0  # how much better a line must fit than a constant, in units of `Line.misfit`
LEAST_SD_SHARE = 1e-4  # of the picture's usual range, for floats without any noise
COST_OF_A_LOST_BIN = 1.0  # a little more than a bin that fits adds to it
ROUNDING_VARIANCE = 1 / 12
FAINTEST_BIN = 0.1  # of the floor


class Bins(NamedTuple):
    """The flattest blocks at each brightness. `below` and `above` are the shares of their pixels that are clipped."""

    level: np.ndarray
    variance: np.ndarray
    error: np.ndarray
    below: np.ndarray
    above: np.ndarray


class Line(NamedTuple):
    misfit: float
    slope: float
    intercept: float


def estimate_noise(values: np.ndarray, blocks: Blocks) -> Noise:
    """From a channel's seen `values` and its blocks: a variance that is constant, or a line in the brightness."""
    least, most = float(values.min()), float(values.max())
    floor = ROUNDING_VARIANCE if values.dtype.kind in "biu" else (LEAST_SD_SHARE * usual_range(values)) ** 2
    level = float(values.mean(dtype=np.float64))
    noise = Noise(floor, 0.0, level, least, most, _piles_up(values, least), _piles_up(values, most))
    if not len(blocks.mean):
        return noise
    bins = _by_brightness(blocks, noise)
    bins = bins._replace(level=bins.level - level, variance=np.maximum(bins.variance, FAINTEST_BIN * floor))
    # A pile of zeros may be clipped noise, or counts of no photon. Only the first has lost variance.
    readings = [_unclipped(bins), _unclipped(bins._replace(below=np.zeros_like(bins.below)))]
    lines = [_constant(readings[0]), *map(_sloped, readings)]
    line = min((line for line in lines if line.intercept > 0), key=lambda line: line.misfit)
    # Counts are whole numbers without any rounding, so their variance may lie below the floor.
    if line.intercept + max(line.slope * (end - level) for end in (least, most)) < floor:
        return noise
    return replace(noise, variance=line.intercept, slope=line.slope)


def usual_range(values: np.ndarray) -> float:
    """Without hot pixels, or an extreme value that stands for missing data."""
    least, most = float(values.min()), float(values.max())
    sample = values[:: max(1, values.size // SAMPLED_VALUES)].astype(np.float64)
    between = sample[(sample > least) & (sample < most)]
    return (float(np.ptp(np.quantile(between, [0.001, 0.999]))) if between.size else 0.0) or most - least


def _piles_up(values: np.ndarray, end: float) -> bool:
    """Noise thins out towards its extremes, unless something cut it off there."""
    others = values[values != end]
    count = values.size - others.size
    if count < max(FEWEST_CLIPPED, LEAST_CLIPPED_SHARE * values.size) or not others.size:
        return False
    neighbour = others.min() if end < others[0] else others.max()
    return bool(count > np.count_nonzero(others == neighbour))


def _by_brightness(blocks: Blocks, noise: Noise) -> Bins:
    count = int(np.clip(len(blocks.mean) // BLOCKS_PER_BIN, 1, MOST_BINS))
    rows = []
    for members in np.array_split(np.argsort(blocks.mean, kind="stable"), count):
        flat = blocks.take(members).flattest()
        variance = flat.rough_power.mean()
        texture = max(0.0, flat.smooth_power.mean() / max(variance, noise.variance) - 1)
        error = np.sqrt(BIN_ERROR**2 + BLOCK_ERROR**2 / len(flat.mean) + (TEXTURE_ERROR * texture) ** 2)
        clipped = [np.mean(flat.pixels[flat.seen] == limit) for limit in noise.limits]
        rows.append([flat.mean.mean(), variance, error, *clipped])
    return Bins(*np.transpose(rows))


def _unclipped(bins: Bins) -> Bins:
    """Each bin's level and variance before clipping, from the moments of a clipped standard Normal."""
    below = np.clip(bins.below, 1e-12, MOST_CLIPPED)
    above = np.clip(bins.above, 1e-12, np.minimum(MOST_CLIPPED, 0.9 - below))
    low, high = norm.ppf(below), norm.isf(above)
    mean = low * below + high * above + norm.pdf(low) - norm.pdf(high)
    inside = 1 - below - above + low * norm.pdf(low) - high * norm.pdf(high)
    variance = bins.variance / (low**2 * below + high**2 * above + inside - mean**2)
    is_lost = bins.below + bins.above > MOST_CLIPPED
    error = bins.error if is_lost.all() else np.where(is_lost, np.inf, bins.error)
    return bins._replace(level=bins.level - mean * np.sqrt(variance), variance=variance, error=error)


def _constant(bins: Bins) -> Line:
    misfit, (variance,) = _robust_fit(np.ones((len(bins.level), 1)), bins)
    return Line(misfit, 0.0, float(variance))


def _sloped(bins: Bins) -> Line:
    """Fitted as the variances at the darkest and the brightest bin, neither of which may be negative."""
    darkest, span = bins.level.min(), np.ptp(bins.level)
    if span <= np.sqrt(bins.variance.min()):  # the bins differ by their noise alone
        return Line(np.inf, 0.0, 0.0)
    brightness = (bins.level - darkest) / span
    misfit, (at_dark, at_bright) = _robust_fit(np.stack([1 - brightness, brightness], 1), bins)
    slope = (at_bright - at_dark) / span
    return Line(misfit + COST_OF_A_SLOPE, float(slope), float(at_dark - slope * darkest))


def _robust_fit(design: np.ndarray, bins: Bins) -> tuple[float, np.ndarray]:
    """Non-negative least squares of the relative errors, reweighted as for Cauchy noise."""
    unit = np.median(bins.variance)
    scaled_design, target = design * (unit / (bins.variance * bins.error))[:, None], 1 / bins.error
    weights = np.ones(len(target))
    for _ in range(REWEIGHTINGS):
        coefficients = nnls(scaled_design * weights[:, None], target * weights)[0]
        surprise = 1 + (scaled_design @ coefficients - target) ** 2
        weights = surprise**-0.5
    lost = np.count_nonzero(bins.below + bins.above > MOST_CLIPPED)
    return float(np.log(surprise).sum() + COST_OF_A_LOST_BIN * lost), coefficients * unit
