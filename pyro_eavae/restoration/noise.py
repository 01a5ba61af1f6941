"""How a channel's noise grows with brightness, and the change of units that makes it the same everywhere.

The change is the generalised Anscombe transform (Murtagh, Starck and Bijaoui, 1995). The way back is its exact
unbiased inverse (Mäkitalo and Foi, 2013), which here allows for clipping too.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln, softmax

ANSCOMBE = 3 / 8  # in squared photons: it keeps the variance near 1 down to a few of them
FEWEST_PHOTONS = 2  # below this no transform makes the noise Gaussian
MOST_PHOTONS = 1e6  # so many that their count is Normal
# The mean reading of each of TABLE_LEVELS clean values is a sum over counts near that value.
NODES_PER_SD, SDS_COVERED = 8, 6
TABLE_LEVELS = 2048
SDS_PAST_CLIPPING = 3  # further out, every pixel is clipped, and all levels look the same
NEAR_SATURATION = 0.3  # sds


@dataclass(frozen=True)
class Noise:
    """One channel's noise, in the picture's units: its variance is `variance + slope · (value − level)`.

    The picture's values run from `least` to `most`. Either end may be where the sensor or the file clipped them.
    In a drawing or a page of text, noise shows only in the gaps between the strokes, if it shows at all. Where it
    `is_absent`, the variance is that of rounding. It `is_counted` if the pixels passed a test for independent Poisson
    counts, so that their noise cannot be correlated.
    """

    variance: float
    slope: float
    level: float
    least: float
    most: float
    clips_below: bool = False
    clips_above: bool = False
    is_from_gaps: bool = False
    is_absent: bool = False
    is_counted: bool = False

    @classmethod
    def blank(cls, value: float) -> "Noise":
        """Of a channel that has one value. Its variance is arbitrary."""
        return cls(1.0, 0.0, value, value, value, is_absent=True)

    @property
    def sd(self) -> float:
        """At the picture's typical level."""
        return self.variance**0.5

    @property
    def is_blank(self) -> bool:
        return self.least == self.most

    @property
    def limits(self) -> tuple[float, float]:
        return self.least if self.clips_below else -np.inf, self.most if self.clips_above else np.inf

    def variance_at(self, values: np.ndarray) -> np.ndarray:
        return np.maximum(self.variance + self.slope * (values - self.level), 0)

    def photons_at(self, values: np.ndarray) -> np.ndarray:
        """The mean of the Poisson count whose noise is as skewed as this. It is infinite for Gaussian noise."""
        return self.variance_at(values) / self.slope**2 if self.slope > 0 else np.full(values.shape, np.inf)

    def is_saturated(self, pixels: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Where the sensor was full, and not just pushed there by noise. `mean` is the restored picture."""
        nearly_full = self.most - NEAR_SATURATION * np.sqrt(self.variance_at(np.array(self.most)))
        return (pixels == self.limits[1]) & (mean >= nearly_full) & (not self.is_absent)

    def times(self, factor: float) -> "Noise":
        """With its variance multiplied by `factor`, at every brightness."""
        return replace(self, variance=factor * self.variance, slope=factor * self.slope)

    def stabilise(self, values: np.ndarray) -> np.ndarray:
        """To units in which the noise's sd is 1: Anscombe's transform, in a form that also holds for no slope."""
        values = np.asarray(values, np.float64)
        margin = ANSCOMBE * self.slope**2
        mean_sd = (np.sqrt(self.variance_at(values) + margin) + np.sqrt(self.variance + margin)) / 2
        return (values - self.level) / mean_sd

    def unstabilise(self, means: np.ndarray) -> np.ndarray:
        """The clean values whose readings have these means. The inverse of `stabilise` is biased where it is dark."""
        values, expected = self._expected_readings
        return np.interp(means, expected, values)

    @cached_property
    def _expected_readings(self) -> tuple[np.ndarray, np.ndarray]:
        values = self._table_levels()[:, None]
        # Noise whose variance is a line in the value is, to a good approximation, a count of photons of this size.
        photon = np.copysign(max(abs(self.slope), self.sd / MOST_PHOTONS**0.5), self.slope)
        rate = np.maximum(self.variance_at(values) / photon**2, 1e-9)
        nodes = np.arange(-NODES_PER_SD * SDS_COVERED, NODES_PER_SD * SDS_COVERED + 1)
        counts = rate.round() + nodes * np.ceil(np.sqrt(rate) / NODES_PER_SD)
        log_chances = np.where(counts < 0, -np.inf, counts * np.log(rate) - gammaln(np.abs(counts) + 1))
        readings = self.stabilise(np.clip(values + photon * (counts - rate), *self.limits))
        return values[:, 0], np.maximum.accumulate((softmax(log_chances, 1) * readings).sum(1))

    def _table_levels(self) -> np.ndarray:
        """Dense near both ends, where clipping and low counts bend the curve."""
        ends = np.array([self.least, self.most])
        low, high = ends + np.array([-1, 1]) * SDS_PAST_CLIPPING * np.sqrt(self.variance_at(ends) + self.slope**2)
        return low + (high - low) * (1 - np.cos(np.linspace(0, np.pi, TABLE_LEVELS))) / 2
