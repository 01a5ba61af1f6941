"""Does what was removed look like the noise that the model assumed? No clean picture is needed to tell.

Each measure takes one channel, in units of its assumed noise. It gives NaN where too few pixels are usable.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.fft import dctn
from scipy.ndimage import correlate, maximum_filter, minimum_filter

from pyro_eavae.restoration.noise import Noise

WINDOW = 512  # the side of the part that is checked
FEWEST_PIXELS, FEWEST_BLOCKS, FEWEST_LINES, SHORTEST_LINE = 512, 32, 48, 40
CLEAR_OF_CLIPPING = 2  # sds
FEWEST_PHOTONS = 2  # below this no transform makes the noise's sd 1
BLOCK = 8  # as in JPEG
FREQUENCY = np.add.outer(np.arange(BLOCK), np.arange(BLOCK))
IS_MIDDLE, IS_FINE = (FREQUENCY >= 4) & (FREQUENCY < 8), FREQUENCY >= 8
FLATTEST_SHARE = 0.1
AROUND = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]])
NORMAL_MEDIAN = 0.6745  # of |ε|
SPIKE = 6  # sds


class Residue(NamedTuple):
    """The noisy readings and what was removed from them, each (H, W). `expected` is the variance of the latter."""

    noisy: np.ndarray
    removed: np.ndarray
    expected: np.ndarray
    usable: np.ndarray

    def transposed(self) -> "Residue":
        return Residue(*(field.T for field in self))


def residue_of(pixels: np.ndarray, seen: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: Noise) -> Residue:
    """From a channel and its stabilised posterior. Constant, clipped and nearly dark places are not usable."""
    window = _liveliest_window(pixels, seen)
    seen, mean, variance = seen[window], mean[window], variance[window]
    noisy = np.where(seen, noise.stabilise(np.where(seen, pixels[window], noise.level)), mean)
    clean = noise.unstabilise(mean)
    sd, (low, high) = np.sqrt(noise.variance_at(clean)), noise.limits
    is_clear = (clean - CLEAR_OF_CLIPPING * sd > low) & (clean + CLEAR_OF_CLIPPING * sd < high)
    is_bright = sd**2 >= FEWEST_PHOTONS * noise.slope**2
    varies = maximum_filter(noisy, 3) > minimum_filter(noisy, 3)
    return Residue(noisy, noisy - mean, 1 - variance.clip(max=0.9), seen & is_clear & is_bright & varies)


def size(residue: Residue) -> float:
    """The power that was removed, over what the model expects."""
    return np.square(residue.removed[residue.usable]).sum() / residue.expected[residue.usable].sum()


def coarseness(residue: Residue) -> float:
    """In the flattest places, the power at middle frequencies over that at fine ones.

    Blocks are chosen by their neighbours, since choosing them by their own power would whiten any noise.
    """
    power, usable = _block_cosines(residue.noisy) ** 2, _blocks(residue.usable).all((2, 3))
    middle, fine = power[..., IS_MIDDLE].mean(-1), power[..., IS_FINE].mean(-1)
    detail = np.where(usable, power[..., (FREQUENCY > 0) & ~IS_FINE].mean(-1), 0)
    neighbours = correlate(usable.astype(float), AROUND, mode="constant")
    usable &= neighbours > 0
    if usable.sum() < FEWEST_BLOCKS:
        return np.nan
    nearby = correlate(detail, AROUND, mode="constant")[usable] / neighbours[usable]
    flattest = np.argsort(nearby)[: max(FEWEST_BLOCKS, int(FLATTEST_SHARE * len(nearby)))]
    return np.median(middle[usable][flattest] / (fine[usable][flattest] + 1e-6))


def stripes(residue: Residue) -> float:
    """How far a typical row or column stands out from its two neighbours, over what chance would give.

    It looks at the noisy readings, since the model keeps strong stripes as if they were detail.
    """
    typical = []
    for noisy, _, _, usable in (residue, residue.transposed()):
        counts = (kept := usable[2:] & usable[1:-1] & usable[:-2]).sum(1)
        signs = (np.sign(np.diff(noisy, 2, axis=0)) * kept).sum(1)[counts >= SHORTEST_LINE]
        if len(signs) >= FEWEST_LINES:
            typical.append(np.median(np.abs(signs) / np.sqrt(counts[counts >= SHORTEST_LINE])) / NORMAL_MEDIAN)
    return max(typical, default=np.nan)


def wave(residue: Residue) -> float:
    """The strongest single wave in what was removed, over the strongest that chance would give."""
    power = np.abs(np.fft.rfft2(residue.removed * residue.usable)) ** 2
    down, across = np.fft.fftfreq(residue.removed.shape[0]), np.fft.rfftfreq(residue.removed.shape[1])
    power = power[np.hypot(down[:, None], across) > 1 / (4 * BLOCK)]
    return power.max() / power.mean() / np.log(power.size)


def compression(residue: Residue) -> float:
    """How much larger the small, fine cosines are off JPEG's grid than on it, where it rounds them to 0."""
    sizes = []
    for shift in (BLOCK // 2, 0):
        noisy, usable = residue.noisy[shift:, shift:], _blocks(residue.usable[shift:, shift:]).all((2, 3))
        if usable.sum() < FEWEST_BLOCKS:
            return np.nan
        sizes.append(np.quantile(np.abs(_block_cosines(noisy)[usable][:, IS_FINE]), 0.25) + 1e-3)
    return sizes[0] / sizes[1]


def spikes(residue: Residue) -> float:
    """Per thousand, the pixels that lie far beyond all their neighbours, which agree among themselves."""
    noisy = residue.noisy
    highest, lowest = maximum_filter(noisy, footprint=AROUND), minimum_filter(noisy, footprint=AROUND)
    return 1000 * np.mean(np.maximum(noisy - highest, lowest - noisy) > np.maximum(SPIKE, 2 * (highest - lowest)))


class Check(NamedTuple):
    """White noise gives a `measure` from `least` to `most`. The last field says what any other value means."""

    measure: Callable[[Residue], float]
    least: float
    most: float
    meaning: str


CHECKS = {
    "size": Check(size, 0.55, 1.2, "what was removed is not of the size that the model assumed"),
    "coarseness": Check(
        coarseness,
        0.7,
        1.4,
        "the noise is correlated between neighbours, as after smoothing, enlarging or an earlier cleaning "
        "(fine texture that fills the whole picture looks the same)",
    ),
    "stripes": Check(stripes, 0, 2.2, "there are stripes along the rows or columns"),
    "wave": Check(wave, 0, 3, "what was removed holds a regular wave or stripes"),
    "compression": Check(compression, 0, 1.3, "the picture was already compressed, as by JPEG"),
    "spikes": Check(spikes, 0, 1, "there are lone spikes, such as hot pixels, which are kept unless they are masked"),
}


def measure(residue: Residue) -> dict[str, float]:
    if residue.usable.sum() < FEWEST_PIXELS:
        return dict.fromkeys(CHECKS, np.nan)
    return {name: float(check.measure(residue)) for name, check in CHECKS.items()}


def summarise(frames: Sequence[Sequence[dict[str, float]]]) -> dict[str, float]:
    """From the measures of each frame's channels: the typical frame, and the channel that is furthest from 1."""
    summary = {}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of medians of NaN alone
        for name, check in CHECKS.items():
            values = np.nanmedian([[channel[name] for channel in frame] for frame in frames], 0)
            distance = np.abs(values - 1) if check.least else values
            summary[name] = float(values[np.nan_to_num(distance, nan=-1).argmax()])
    return summary


def doubts_from(measures: dict[str, float]) -> list[str]:
    return [
        check.meaning for name, check in CHECKS.items() if measures[name] < check.least or measures[name] > check.most
    ]


def _liveliest_window(pixels: np.ndarray, seen: np.ndarray) -> tuple[slice, ...]:
    """Of the windows on a grid, that with the most pixels that were seen, and differ from the next."""

    def lively(window: tuple[slice, ...]) -> int:
        return int(np.sum(seen[window][1:] & (pixels[window][1:] != pixels[window][:-1])))

    tops, lefts = (range(0, length, WINDOW) for length in pixels.shape)
    return max(((slice(top, top + WINDOW), slice(left, left + WINDOW)) for top in tops for left in lefts), key=lively)


def _blocks(plane: np.ndarray) -> np.ndarray:
    """(rows, columns, BLOCK, BLOCK)."""
    rows, columns = (length // BLOCK for length in plane.shape)
    return plane[: rows * BLOCK, : columns * BLOCK].reshape(rows, BLOCK, columns, BLOCK).swapaxes(1, 2)


def _block_cosines(plane: np.ndarray) -> np.ndarray:
    return dctn(_blocks(plane), norm="ortho", axes=(2, 3))
