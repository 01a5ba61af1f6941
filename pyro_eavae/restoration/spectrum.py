"""The spectrum of a plane's noise: the variance of each cosine (DCT coefficient) of a patch.

The flattest patches show the noise alone. The difficulty is that fine texture, where it fills a whole picture, also
has more power at low frequencies than at high ones. Two things tell it from noise. Its power keeps rising towards the
lowest frequencies, and it varies from place to place more than that of Gaussian noise does.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import uniform_filter
from torch import Tensor

from pyro_eavae.models.guides.wiener import cosine_basis, frequencies
from pyro_eavae.restoration.tiling import SIDE, sample_windows

COSINES = cosine_basis(SIDE).float()
FREQUENCY = np.hypot(*frequencies(SIDE).numpy().T)
LOWEST, LOW, MIDDLE, HIGH, FINEST = (np.digitize(FREQUENCY, [0.5, 1.9, 3.3, 5.2, 9]) == band for band in range(1, 6))
WHITE = np.ones(SIDE**2)

LEAST_STRIDE, MOST_PATCHES, FEWEST_PATCHES = 3, 8000, 100
FLATTEST_SHARE, FEWEST_FLATTEST = 0.15, 60
SELECTION_BIAS = 0.92  # the flattest patches of pure noise have this share of its power
LEAST_POWER = 1e-3  # of the mean: whitening amplifies no cosine without bound
WHITE_TOLERANCE, SAMPLING_ERROR = 0.2, 1.5  # of a band's log power; the second is divided by √patches
STEEPEST_NOISE = 2.3  # the excess over the finest band, in the low band over that in the middle one
# The most power that noise has in the band LOWEST, as a multiple of that in LOW. Noise blurred by three pixels has 11.
COARSEST_NOISE = 12
KURTOSIS_PER_RISE = 0.12  # the excess kurtosis that marks texture, for each unit of log(middle / finest) beyond 1
STEEPENING = 1.25  # the most by which noise rises faster from one band to the next than it did before


class Spectrum(NamedTuple):
    """`power` (SIDE²,) and `kurtosis` are those of the cosines of the flattest patches, whose number is `patches`."""

    power: np.ndarray
    kurtosis: float
    patches: int

    @property
    def white_power(self) -> float:
        """The noise's variance, if it is white."""
        return float(self.power[FINEST].mean())

    def rise(self, band: np.ndarray) -> float:
        return float(self.power[band].mean()) / self.white_power

    @property
    def is_white(self) -> bool:
        """The two lowest bands may rise, since every picture shows through there."""
        limit = math.exp(WHITE_TOLERANCE + SAMPLING_ERROR / self.patches**0.5)
        return self.rise(HIGH) < limit and 1 / limit < self.rise(MIDDLE) < limit

    @property
    def looks_like_texture(self) -> bool:
        is_steep = self.rise(LOW) - 1 > STEEPEST_NOISE * abs(self.rise(MIDDLE) - 1)
        return is_steep and self.kurtosis - 3 > KURTOSIS_PER_RISE * (math.log(self.rise(MIDDLE)) - 1)

    @property
    def is_too_coarse_for_noise(self) -> bool:
        """A blurred picture can be as Gaussian as noise, but its power does not level off within a patch."""
        return self.rise(LOWEST) > COARSEST_NOISE * self.rise(LOW)

    def without_shading(self) -> np.ndarray:
        """The power, but for what shading adds to the lowest band even in the flattest patches.

        That band may rise over the next little more than the next does over the third. The mean of a patch cannot be
        told from the picture's, so its noise is extrapolated from the cosines beside it.
        """
        most = STEEPENING * self.rise(LOW) * max(1, self.rise(LOW) / self.rise(MIDDLE))
        power = np.where(LOWEST, min(1, most / self.rise(LOWEST)), 1) * self.power
        beside = power[FREQUENCY == 1].mean()
        power[0] = beside * np.clip(beside / power[LOWEST].mean(), 1, STEEPENING) ** 3
        return power


def measure_spectrum(planes: np.ndarray, usable: np.ndarray) -> Spectrum | None:
    """From frames (F, H, W) of one plane. None if too few patches are `usable` throughout."""
    patches, windows = (sample_windows(each, SIDE, MOST_PATCHES, LEAST_STRIDE) for each in (planes, usable))
    complete = np.all(windows, axis=(3, 4))
    if complete.sum() < FEWEST_PATCHES:
        return None
    centred = (patches - patches[..., :1, :1]).reshape(*complete.shape, -1)
    grid = np.square(centred @ COSINES.numpy()) * complete[..., None]
    powers = grid[complete]
    count = max(FEWEST_FLATTEST, int(FLATTEST_SHARE * len(powers)))
    nearby = uniform_filter(grid, (1, 3, 3, 1))[complete] / uniform_filter(1.0 * complete, (1, 3, 3))[complete, None]
    power = np.median(nearby, 0)
    for _ in range(2):
        # Detail shows most at low frequencies. Each cosine chooses its patches by the others, to avoid a bias.
        detail = nearby * (FREQUENCY > 0) / (FREQUENCY.clip(1) * _floored(power))
        flattest = np.argpartition(detail.sum(1, keepdims=True) - detail, count, axis=0)[:count]
        chosen = np.take_along_axis(powers, flattest, 0).astype(np.float64)
        power = _floored(chosen.mean(0) / SELECTION_BIAS)
    kurtosis = np.mean(np.square(chosen / (SELECTION_BIAS * power))[:, LOWEST | LOW | MIDDLE])
    return Spectrum(power, float(kurtosis), count)


def covariance_power(spectrum: np.ndarray, exponent: float) -> Tensor:
    """Σ to this power, where Σ (SIDE², SIDE²) is the covariance of the noise in a patch's pixels. Σ^−½ whitens it."""
    return COSINES * torch.from_numpy(spectrum**exponent).float() @ COSINES.T


def _floored(power: np.ndarray) -> np.ndarray:
    return np.maximum(power, LEAST_POWER * power[1:].mean() + 1e-12)
