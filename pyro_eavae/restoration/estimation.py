"""Estimate how a channel's noise grows with brightness, from the flattest blocks of the noisy picture.

The line is fitted with allowance for clipping, as by Foi, Trimeche, Katkovnik and Egiazarian (2008).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import convolve1d, maximum_filter, minimum_filter, uniform_filter
from scipy.optimize import nnls
from scipy.stats import norm

from pyro_eavae.models.guides.wiener import cosine_basis
from pyro_eavae.restoration.noise import Noise
from pyro_eavae.restoration.tiling import sample_windows

BLOCK, RIM, MOST_BLOCKS = 8, 2, 16_000
SMOOTH_SHARE = 36 / 64  # of a block's dimensions: the frequencies on one side of the diagonal
CONSTANT_SIDE = 7  # of a constant square that is taken for padding or saturation
FEWEST_SEEN = 12  # pixels in a block
FLAT_ENOUGH = 1.15  # smooth power over rough power; four blocks of pure noise in five stay below it
LEAST_FLAT_SHARE, FEWEST_FLAT = 0.04, 16
# Between the strokes of a drawing, noise shows in the quietest 3×3 pixels of each square. Nine times in ten, those
# have less than QUIETEST_SHARE of its variance.
SQUARE, MOST_SQUARES, QUIETEST_SHARE = 16, 1000, 0.34
MOST_OVER_GAPS = 2  # blocks with more than this many times the variance in the gaps hold strokes, and not only noise
WHITE_SHARE = 0.2  # if so many blocks look like noise alone, there is no need to look in the gaps
PLACE, CLEARLY_MORE = 25, 2  # the side of a place whose noise is checked, and a ratio of variances
GEOMETRIC_MEAN = 0.3  # of ε² + 0.001

MOST_BINS, BLOCKS_PER_BIN = 24, 150
MOST_CLIPPED = 0.6  # the share of clipped pixels past which a bin tells too little
FEWEST_CLIPPED, LEAST_CLIPPED_SHARE = 4, 1e-4
# A bin's relative error: what no number of blocks removes, one block's share, and what texture adds.
BIN_ERROR, BLOCK_ERROR, TEXTURE_ERROR = 0.03, 0.5, 0.5
REWEIGHTINGS = 8
SAMPLED_VALUES = 100_003
COST_OF_A_SLOPE = 6.0  # how much better a line must fit than a constant, in units of `Line.misfit`
COST_OF_A_LOST_BIN = 1.0  # a little more than a bin that fits adds to it
LEAST_SD_SHARE = 1e-4  # of the picture's usual range, for floats without any noise
ROUNDING_VARIANCE = 1 / 12
FAINTEST_BIN = 0.1  # of the least variance
LEAST_ZEROS = 0.01  # their share among counts of few photons
DARK_SHARE = 0.25  # the share of the pixels that count as dark
FEWEST_LIT = 100  # so many dark pixels must hold a photon, or their variance is too uncertain
# A picture is not of counts if over MOST_TOO_QUIET of its bright blocks have under TOO_QUIET of the Poisson variance.
TOO_QUIET, MOST_TOO_QUIET = 0.25, 0.01
EXACT_STEP, ROUNDED_STEP = 1.15, 1.75  # the factors by which one photon may differ from the first step above zero


class Blocks(NamedTuple):
    """`pixels` and `seen` are (N, BLOCK²). The powers (N,) are per dimension, so white noise makes them equal.

    Under such noise they are also independent: choosing blocks by one does not bias the other.
    `around` is the mean of a block's rim, which is the `RIM` pixels on each side of it. They share none of its noise.
    """

    pixels: np.ndarray
    seen: np.ndarray
    around: np.ndarray
    mean: np.ndarray
    smooth_power: np.ndarray
    rough_power: np.ndarray

    def take(self, rows: np.ndarray) -> "Blocks":
        return Blocks(*(field[rows] for field in self))

    def by_brightness(self, count: int, of_rim: bool = False) -> list["Blocks"]:
        order = np.argsort(self.around if of_rim else self.mean, kind="stable")
        return [self.take(rows) for rows in np.array_split(order, count)]

    def flattest(self) -> "Blocks":
        """Those that look like noise alone, or else the few that come nearest."""
        order = np.argsort(self.smooth_power, kind="stable")
        noise_so_far = np.cumsum(self.rough_power[order]) / np.arange(1, len(order) + 1)
        flat = np.count_nonzero(self.smooth_power[order] <= FLAT_ENOUGH * noise_so_far)
        return self.take(order[: max(flat, FEWEST_FLAT, int(LEAST_FLAT_SHARE * len(order)))])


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


def estimate_noise(pixels: np.ndarray, seen: np.ndarray, is_correlated: bool = False) -> tuple[Noise, bool]:
    """The noise of a channel's frames (F, H, W), and whether they had any block to measure it in.

    Correlated noise hardly shows at the finest frequencies, so it is measured on every second pixel. The result is
    then right up to a factor, which the spectrum supplies.
    """
    values = pixels[seen]
    if not values.size or values.min() == values.max():
        return Noise.blank(float(values[0]) if values.size else 0.0), True
    least, most, level = float(values.min()), float(values.max()), float(values.mean(dtype=np.float64))
    floor = ROUNDING_VARIANCE if values.dtype.kind in "biu" else (LEAST_SD_SHARE * usual_range(values)) ** 2
    noise = Noise(floor, 0.0, level, least, most, _is_clipped_at(values, least), _is_clipped_at(values, most))
    blocks = _cut_blocks(pixels, seen & varies(pixels), 2) if is_correlated else _cut_blocks(pixels, seen, 1)
    if blocks is None:
        return noise, False
    step, in_gaps = float(values[values > least].min()) - least, _variance_in_gaps(pixels, seen, blocks)
    may_be_counts = np.mean(values == least) > LEAST_ZEROS and (in_gaps > 0 or least + step < most)
    # In a picture of only two values, such as 0 and 255, single photons cannot be told from real dots.
    if least + step == most and step != 1:
        return replace(noise, is_absent=True), True
    is_textured = in_gaps < np.inf and not is_correlated
    if (may_be_counts or is_textured) and _are_counts(pixels, seen, blocks, least, step):
        return replace(_as_counts(noise, step), is_counted=True), True
    if may_be_counts and (photon := _photon(blocks, least, step)):
        return _as_counts(noise, photon), True
    # Clipped noise lifts a block's mean and variance together, as photons do. Sorting by the rims avoids that, but
    # fails amid texture, or where so much is clipped that only the blocks which noise has lifted can be measured.
    flat = blocks.flattest()
    is_partly_clipped = 0 < np.mean(flat.pixels[flat.seen] == noise.limits[0]) < MOST_CLIPPED
    bins = _binned(blocks, noise, is_correlated, by_rim=is_partly_clipped and in_gaps == np.inf)
    if not is_correlated and np.median(bins.variance) > MOST_OVER_GAPS * in_gaps:
        return replace(noise, variance=max(in_gaps, floor), is_from_gaps=True, is_absent=in_gaps <= floor), True
    # A pile of zeros may be clipped noise, or counts of no photon. Only the first has lost variance.
    unclipped = [_unclipped(bins), _unclipped(bins._replace(below=np.zeros_like(bins.below)))]
    lines = [_constant(unclipped[0]), *map(_sloped, unclipped)]
    # Texture in the shadows is easily taken for correlated noise that falls with brightness, so that may only grow.
    lines = [line for line in lines if line.intercept > 0 and (line.slope >= 0 or not is_correlated)]
    line = min(lines, key=lambda line: line.misfit)
    if line.intercept + max(line.slope * (end - level) for end in (least, most)) < floor:
        return replace(noise, is_absent=True), True
    return replace(noise, variance=line.intercept, slope=line.slope), True


def variance_beyond(noise: Noise, pixels: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Where a channel (H, W) has white noise well beyond its `noise`, as part of a montage may, the extra variance.

    White noise is as strong in the finest detail as in that twice as coarse. Texture is stronger in the coarser.
    """
    assumed, powers = noise.variance_at(mean) + noise.slope**2, []
    for step in (1, 2):
        kernel = np.repeat([1, -2, 1], step) / np.sqrt(6 * step)
        power = convolve1d(convolve1d(pixels, kernel, 0), kernel, 1) ** 2 / assumed
        powers.append(np.exp(uniform_filter(np.log(power + 1e-3), PLACE)) / GEOMETRIC_MEAN)  # edges hardly move it
    fine, coarser = powers
    return assumed * (fine - 1) * ((fine > CLEARLY_MORE) & (coarser < CLEARLY_MORE * fine))


def usual_range(values: np.ndarray) -> float:
    """Without hot pixels, or an extreme value that stands for missing data."""
    least, most = float(values.min()), float(values.max())
    sample = values[:: max(1, values.size // SAMPLED_VALUES)].astype(np.float64)
    between = sample[(sample > least) & (sample < most)]
    return (float(np.ptp(np.quantile(between, [0.001, 0.999]))) if between.size else 0.0) or most - least


def varies(frames: np.ndarray) -> np.ndarray:
    """False in the constant places of (F, H, W), such as outside a scanner's field, which would pass for quiet."""
    square = (1, CONSTANT_SIDE, CONSTANT_SIDE)
    is_uneven = maximum_filter(frames, square) > minimum_filter(frames, square)
    return minimum_filter(is_uneven, square)


def _variance_in_gaps(pixels: np.ndarray, seen: np.ndarray, blocks: Blocks) -> float:
    """Noise is everywhere, so the gaps between strokes bound it. Clipped noise and few photons leave gaps too."""
    if np.mean(blocks.smooth_power < FLAT_ENOUGH * blocks.rough_power) > WHITE_SHARE or min(pixels.shape[1:]) < SQUARE:
        return np.inf
    squares, seen = (sample_windows(each, SQUARE, MOST_SQUARES).reshape(-1, SQUARE, SQUARE) for each in (pixels, seen))
    windows = sliding_window_view(np.where(seen, squares.astype(np.float64), np.nan), (3, 3), (1, 2))
    variances = (windows - windows[..., :1, :1]).var((3, 4), ddof=1).reshape(len(windows), -1)
    quietest = np.nanmin(variances[(variances > 0).any(1)], 1)
    return float(np.quantile(quietest, 0.9)) / QUIETEST_SHARE if quietest.size else np.inf


def _cut_blocks(channel: np.ndarray, seen: np.ndarray, spacing: int) -> Blocks | None:
    """The most complete blocks, of pixels `spacing` apart. Constant ones are left out."""
    # Each window is a block with its rim. Padding gives a rim, of unseen pixels, to the blocks at the picture's edge.
    side, margin = (BLOCK + 2 * RIM) * spacing, RIM * spacing
    is_block = np.pad(np.ones((BLOCK, BLOCK), bool), RIM).ravel()
    padded = (np.pad(each, [(0, 0), (margin, margin), (margin, margin)]) for each in (np.where(seen, channel, 0), seen))
    views = (sample_windows(each, side, MOST_BLOCKS, BLOCK // 4)[..., ::spacing, ::spacing] for each in padded)
    pixels, seen = (view.reshape(-1, is_block.size) for view in views)
    around = pixels[:, ~is_block].sum(1, np.float64) / seen[:, ~is_block].sum(1).clip(1)
    pixels, seen = pixels[:, is_block].astype(np.float64), seen[:, is_block]
    is_uneven = pixels.max(1, where=seen, initial=-np.inf) > pixels.min(1, where=seen, initial=np.inf)
    counts = seen.sum(1)
    usable = is_uneven & (counts >= FEWEST_SEEN)
    if not usable.any():
        return None
    fewest = int(np.quantile(counts[usable], 0.75))
    kept = usable & (counts >= fewest)
    return _with_powers(pixels[kept], seen[kept], around[kept], int(SMOOTH_SHARE * fewest))


def _with_powers(pixels: np.ndarray, seen: np.ndarray, around: np.ndarray, smooth_dimensions: int) -> Blocks:
    """Split each block into the least-squares fit of the smoothest cosines, and the rough rest."""
    mean = pixels.sum(1) / seen.sum(1)
    centred = torch.from_numpy((pixels - mean[:, None]) * seen)
    smooth = cosine_basis(BLOCK)[:, :smooth_dimensions]
    if seen.all():
        fitted, rank = centred @ smooth @ smooth.T, np.array(smooth_dimensions)
    else:
        smooth = smooth * torch.from_numpy(seen)[:, :, None]
        solved = torch.linalg.lstsq(smooth, centred[:, :, None], rcond=1e-9)
        fitted, rank = (smooth @ solved.solution)[:, :, 0], solved.rank.numpy()
    smooth_power = fitted.square().sum(1).numpy() / (rank - 1)
    rough_power = (centred - fitted).square().sum(1).numpy() / (seen.sum(1) - rank)
    return Blocks(pixels, seen, around, mean, smooth_power, rough_power)


def _is_clipped_at(values: np.ndarray, end: float) -> bool:
    """Noise thins out towards its extremes, unless something cut it off there."""
    others = values[values != end]
    count = values.size - others.size
    if count < max(FEWEST_CLIPPED, LEAST_CLIPPED_SHARE * values.size) or not others.size:
        return False
    neighbour = others.min() if end < others[0] else others.max()
    return bool(count > np.count_nonzero(others == neighbour))


def _as_counts(noise: Noise, photon: float) -> Noise:
    """Poisson noise, where the picture's least value means no light and each photon adds `photon` to it."""
    return replace(noise, variance=photon * (noise.level - noise.least), slope=photon, clips_below=True)


def _are_counts(pixels: np.ndarray, seen: np.ndarray, blocks: Blocks, zero: float, step: float) -> bool:
    """Whether the pixels are independent Poisson counts, where `zero` is no photon and each photon adds `step`.

    The variance of such counts equals their mean. Two tests of that work even where spots leave no block flat:

    1. Detail can only add variance, so hardly any bright block may have far less variance than its mean.
    2. In dark places there is little detail, so there the two must agree. A pixel counts as dark if its eight
       neighbours are, because choosing it by its own value would bias its variance.
    """
    bright = blocks.by_brightness(min(2, len(blocks.mean)))[-1]
    if np.mean(bright.rough_power < TOO_QUIET * step * (bright.mean - zero)) > MOST_TOO_QUIET:
        return False
    windows, seen = (sample_windows(each, 3, SAMPLED_VALUES).reshape(-1, 9) for each in (pixels, seen))
    steps = (windows[seen.all(1)] - zero) / step
    centres, around = steps[:, 4], np.delete(steps, 4, 1).sum(1)
    dark = centres[around <= np.quantile(around, DARK_SHARE)] if len(around) else centres
    return bool(np.count_nonzero(dark) >= FEWEST_LIT and 1 / EXACT_STEP < dark.var() / dark.mean() < EXACT_STEP)


def _photon(blocks: Blocks, zero: float, step: float) -> float:
    """The value of one photon, or 0 if these are no counts.

    For counts it is the variance over the mean, in darker and in brighter blocks alike. It is also the first `step`
    above zero, unless the file has rounded that.
    """
    halves = blocks.by_brightness(min(2, len(blocks.mean)))
    ratios = np.array([np.median(half.rough_power / (step * (half.mean - zero))) for half in halves])
    mismatch = np.maximum(ratios, 1 / ratios).max()
    if mismatch < EXACT_STEP:
        return step
    return step * float(ratios[-1]) if mismatch < ROUNDED_STEP else 0.0


def _binned(blocks: Blocks, noise: Noise, is_correlated: bool, by_rim: bool) -> Bins:
    """Levels are counted from the noise's. A bin's error grows with the texture that its flattest blocks show."""
    groups = blocks.by_brightness(int(np.clip(len(blocks.mean) // BLOCKS_PER_BIN, 1, MOST_BINS)), by_rim)
    flats = [group.flattest() for group in groups]
    level, smooth, rough = np.transpose([[f.mean.mean(), f.smooth_power.mean(), f.rough_power.mean()] for f in flats])
    below, above = ([np.mean(flat.pixels[flat.seen] == limit) for flat in flats] for limit in noise.limits)
    smoothness = smooth / np.maximum(rough, noise.variance)
    texture = np.maximum(0, smoothness / (np.quantile(smoothness, 0.25) if is_correlated else 1) - 1)
    counts = np.array([len(flat.mean) for flat in flats])
    error = np.sqrt(BIN_ERROR**2 + BLOCK_ERROR**2 / counts + (TEXTURE_ERROR * texture) ** 2)
    variance = np.maximum(rough, FAINTEST_BIN * noise.variance)
    return Bins(level - noise.level, variance, error, np.array(below), np.array(above))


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
        misfits = 1 + (scaled_design @ coefficients - target) ** 2
        weights = misfits**-0.5
    lost = np.count_nonzero(bins.below + bins.above > MOST_CLIPPED)
    return float(np.log(misfits).sum() + COST_OF_A_LOST_BIN * lost), coefficients * unit
