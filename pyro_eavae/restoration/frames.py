"""Restore one frame: to the noise's units, through the passes, and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.models.vae import EAVAE
from pyro_eavae.restoration.first_pass import Moments, deviation_of, posterior_of
from pyro_eavae.restoration.gaps import widen_with_depth
from pyro_eavae.restoration.noise import Noise
from pyro_eavae.restoration.planes import planes_of, row_chunks
from pyro_eavae.restoration.residue import measure, residue_of
from pyro_eavae.restoration.similar import PASSES, share_among_similar
from pyro_eavae.restoration.tiles import in_tiles

# The later passes take their pilot for the truth, so their own variance is too small. These two were chosen so that
# nine clean pixels in ten lay in the 90% interval, on the embedded photographs.
MODELS_SHARE, WIDENING = 0.1, 1.6
BEYOND_PATCHES = 4  # the depth in a hole from which patches see little
NEAR_SATURATION = 0.3  # sds


class NoisyFrame(NamedTuple):
    """`pixels` and `seen` are (C, H, W), and each channel has its noise."""

    pixels: np.ndarray
    seen: np.ndarray
    noises: Sequence[Noise]

    @property
    def is_blank(self) -> bool:
        return all(noise.is_blank for noise in self.noises) or not self.seen.any()


@dataclass(frozen=True)
class Restorer:
    vae: EAVAE
    second_pass: bool = True

    def restore(
        self, frame: NoisyFrame, mean: np.ndarray, std: np.ndarray, progress: Callable[[int], object]
    ) -> list[dict[str, float]]:
        """Fill `mean` and `std` (C, H, W), and return the checks of what was removed from each channel."""
        if frame.is_blank:
            readings, variances = torch.zeros(2, *mean.shape)
            progress(mean[0].size)
        else:
            readings, variances = in_tiles(planes_of(*frame), self._moments, progress)
        checks = []
        for pixels, seen, noise, reading, variance, its_mean, its_std in zip(
            *frame, readings.numpy(), variances.numpy(), mean, std
        ):
            checks.append(measure(residue_of(pixels, seen, reading, variance, noise)))
            if noise.is_blank or not seen.any():
                its_mean[:], its_std[:] = (noise.level, 0) if seen.any() else (np.nan, np.nan)
                continue
            _to_own_units(reading, variance, noise, its_mean, its_std)
            widen_with_depth(its_std, its_mean, ~seen, BEYOND_PATCHES)
            widen_with_depth(its_std, its_mean, saturated(pixels, its_mean, noise), 1)
        return checks

    def standard_draw(self, frame: NoisyFrame) -> np.ndarray:
        """A field (C, H, W) of mean 0 and sd 1, whose pixels go together as in the model's posterior."""
        if frame.is_blank:
            return np.zeros(frame.pixels.shape, np.float32)
        deviation, variance = in_tiles(planes_of(*frame), self._deviations, lambda _: None)
        return (deviation / variance.sqrt()).nan_to_num(0).numpy()

    def _moments(self, noisy: Tensor, seen: Tensor) -> Moments:
        mean, first_variance = _stacked([posterior_of(self.vae, *plane) for plane in zip(noisy, seen)])
        if not self.second_pass:
            return mean, first_variance
        for grouping in PASSES:
            mean, variance = share_among_similar(noisy.where(seen, mean), mean, grouping)
        variance = variance + MODELS_SHARE * first_variance.clamp(max=1)
        variance = WIDENING * variance / (1 + (WIDENING - 1) * variance)  # as if the prior's were that much larger
        return mean, variance.where(seen, variance.maximum(first_variance))

    def _deviations(self, noisy: Tensor, seen: Tensor) -> Moments:
        return _stacked([deviation_of(self.vae, *plane) for plane in zip(noisy, seen)])


def _stacked(planes: list[Moments]) -> Moments:
    first, second = zip(*planes)
    return torch.stack(first), torch.stack(second)


def _to_own_units(reading: np.ndarray, variance: np.ndarray, noise: Noise, mean: np.ndarray, std: np.ndarray) -> None:
    """A mean stops where the picture was clipped: what lies beyond is unknown."""
    for rows in row_chunks(reading.shape):
        centre, sd = reading[rows].astype(np.float64), np.sqrt(variance[rows])
        mean[rows] = noise.unstabilise(centre).clip(*noise.limits)
        std[rows] = (noise.unstabilise(centre + sd) - noise.unstabilise(centre - sd)) / 2


def saturated(pixels: np.ndarray, mean: np.ndarray, noise: Noise) -> np.ndarray:
    """Where the sensor was full, and not just pushed there by noise."""
    full = noise.limits[1]
    if not noise.clips_above:
        return np.zeros(pixels.shape, bool)
    return (pixels == full) & (mean >= full - NEAR_SATURATION * np.sqrt(noise.variance_at(np.array(full))))
