"""Where light is scarce. No transform makes a count of one photon or none Gaussian, so two things are added.

Pixels are binned until they hold enough (Azzari and Foi, 2016), but only in the dim places, so that bright spots stay
sharp. And what was removed is blurred and added back, which is Tukey's twicing: smoothing square roots loses light.
"""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, zoom
from torch.nn.functional import avg_pool2d

from pyro_eavae.restoration.noise import Noise
from pyro_eavae.restoration.planes import NoisyFrame
from pyro_eavae.restoration.tiling import SIDE

# In photons for each pixel: below the first a remedy applies in full, and above the second not at all.
BINNING_RANGE, TWICING_RANGE = (0.2, 1.0), (1.0, 4.0)
LEAST_DIM_SHARE = 0.05  # of a frame, for a remedy to be worth its time
BLUR_WIDTHS = 1.5 * 2 ** np.arange(0, 4.5, 0.5)
WIDER = 1.15  # than the best blur of the counts, since the restored picture has their edges already

Estimate = tuple[np.ndarray, np.ndarray]  # a mean and an sd (C, H, W), in the frame's units


def needs_binning(frame: NoisyFrame, mean: np.ndarray) -> bool:
    is_large = min(mean.shape[1:]) >= 2 * SIDE
    return is_large and frame.noise.is_white and _binning_weight(frame, mean[:, ::SIDE]).mean() > LEAST_DIM_SHARE


def binned(frame: NoisyFrame) -> NoisyFrame:
    """The means of squares of 2×2 pixels."""
    total, share = (
        avg_pool2d(torch.from_numpy(values.astype(np.float64)), 2, ceil_mode=True).numpy()
        for values in (np.where(frame.seen, frame.pixels, 0), frame.seen)
    )
    noise = frame.noise._replace(channels=[channel.times(1 / 4) for channel in frame.noise.channels])
    return NoisyFrame(total / np.maximum(share, 1 / 4), share >= 1 / 2, noise)


def blended(frame: NoisyFrame, fine: Estimate, coarse: Estimate) -> Estimate:
    """A frame's estimate, with that of its `binned` frame in the dim places."""
    (mean, std), (_, height, width) = fine, frame.pixels.shape
    coarse_mean, coarse_std = (zoom(x, (1, 2, 2), mode="nearest", grid_mode=True)[:, :height, :width] for x in coarse)
    weight = _binning_weight(frame, coarse_mean)
    return mean + weight * (coarse_mean - mean), std + weight * (coarse_std.clip(0) - std)


def add_back_residual(pixels: np.ndarray, seen: np.ndarray, noise: Noise, mean: np.ndarray, std: np.ndarray) -> None:
    """Change a channel's `mean` (H, W) so that its dim places hold the light that was counted, and `std` to match."""
    if _dimness(noise, mean[::SIDE], TWICING_RANGE).mean() < LEAST_DIM_SHARE:
        return
    dimness = _dimness(noise, mean, TWICING_RANGE)
    weight, pixels = dimness * seen, np.where(seen, pixels, mean).astype(np.float64)
    width = WIDER * _best_width(pixels, weight)
    removed = gaussian_filter(weight * (pixels - mean), width) / (gaussian_filter(weight, width) + 1e-6)
    twiced = mean + dimness * removed
    mean[:] = twiced.clip(*noise.limits)
    if noise.clips_below:  # the light that clipping adds is taken from the rest
        mean[:] = noise.least + (mean - noise.least) * (twiced.mean() - noise.least) / (mean.mean() - noise.least)
    std[:] = np.sqrt(std**2 + dimness * noise.variance_at(mean) * _central_weight(width))


def _best_width(pixels: np.ndarray, weight: np.ndarray) -> float:
    """The Gaussian blur that best predicts each pixel from the others: leave-one-out cross-validation."""
    errors = []
    for width in BLUR_WIDTHS:
        total, share = (gaussian_filter(x, width) - _central_weight(width) * x for x in (weight * pixels, weight))
        errors.append(np.sum(weight * (total / share.clip(1e-6) - pixels) ** 2))
    return float(BLUR_WIDTHS[np.argmin(errors)])


def _central_weight(width: float) -> float:
    """The weight that a Gaussian blur gives to the pixel itself."""
    return 1 / (2 * np.pi * width**2)


def _binning_weight(frame: NoisyFrame, mean: np.ndarray) -> np.ndarray:
    return np.stack([_dimness(noise, channel, BINNING_RANGE) for noise, channel in zip(frame.noise.channels, mean)])


def _dimness(noise: Noise, mean: np.ndarray, photons: tuple[float, float]) -> np.ndarray:
    return np.interp(noise.photons_at(mean), photons, [1, 0]).astype(np.float32)
