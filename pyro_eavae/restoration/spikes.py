"""Lone bright or dark pixels: faults of the sensor, or real spots such as stars and single molecules.

A real spot, however small, has passed through a lens and lifts the pixels beside it. A faulty pixel does not.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter, uniform_filter
from scipy.special import expit, logit

from pyro_eavae.restoration.photons import Estimate
from pyro_eavae.restoration.planes import NoisyFrame

SPIKE = 5.5  # sds of the noise, which alone reaches that about once in a million pixels
RANGE_OF_NOISE = 3  # in sds, over a pixel's 24 neighbours without the highest and the lowest
# Each sd that detail adds to that range raises the threshold by this much: for a likely spike, and for a sure one.
LIKELY_MARGIN, SURE_MARGIN = 0.4, 2.5
SPILL = 0.135  # the share of its height by which a spot of sd half a pixel lifts the four pixels beside it
LIFT_ERROR = 0.61  # the standard error of that lift, in sds of the surroundings
CLEAR_LIFT = 3  # standard errors
EM_STEPS = 20
SPOT_SD, WHITE_SPOTS = 0.7, 0.403  # the sd of the filter that finds spots, in pixels, and what it leaves of white noise
CLEAR_SPOT, BEYOND_NOISE, Z_90 = 3.8, 4, 1.645  # sds
DISTANCE = np.hypot(*np.mgrid[-2:3, -2:3])  # from the middle of a window of 5×5


def find_spikes(channel: np.ndarray) -> np.ndarray:
    """Two masks of a channel (H, W) whose noise has sd 1: spikes that may be faults, and those that are likely real."""
    excess = channel - uniform_filter(channel, 3)
    rows, columns = np.nonzero(np.abs(excess) > SPIKE * 2 / 3)
    windows = sliding_window_view(np.pad(channel, 2, "reflect"), DISTANCE.shape)[rows, columns]
    windows = windows * np.sign(excess[rows, columns])[:, None, None]  # a dead pixel becomes a hot one
    windows -= np.median(windows[:, DISTANCE == 1], 1)[:, None, None]
    height, around = windows[:, 2, 2], np.sort(windows[:, DISTANCE > 0], 1)
    detail = (around[:, -2] - around[:, 1] - RANGE_OF_NOISE).clip(0)
    is_lone = np.sum(windows[:, (DISTANCE > 0) & (DISTANCE < 2)] > height[:, None] / 2, 1) <= 1  # two faults may meet
    likely, sure = (is_lone & (height > SPIKE + margin * detail) for margin in (LIKELY_MARGIN, SURE_MARGIN))
    # Fine detail has spikes too. There they count only if most of the channel's spikes are sure ones.
    spikes = likely if 2 * sure.sum() > likely.sum() else sure
    error = LIFT_ERROR * windows[spikes][:, DISTANCE >= 2].std(1).clip(1)
    lift = -np.median(windows[spikes][:, DISTANCE > 1], 1) / error
    is_real = _chance_of_real(lift, SPILL * height[spikes] / error) > 1 / 2
    found = np.zeros((2, *channel.shape), bool)
    found[:, rows[spikes], columns[spikes]] = (lift < CLEAR_LIFT) | ~is_real, is_real
    return found


def _chance_of_real(lift: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """A lift is Normal(0, 1) for a fault, and Normal(`expected`, 1) for a spot. EM fits the share of spots."""
    expected = expected.clip(max=2 * CLEAR_LIFT)  # a bright spot may be sharper, and still show a clear lift
    chance = np.full_like(lift, 1 / 2)
    for _ in range(EM_STEPS):
        chance = expit(logit((chance.sum() + 1) / (len(chance) + 2)) + expected * (lift - expected / 2))
    return chance


def respect_readings(frame: NoisyFrame, suspect: np.ndarray, real: np.ndarray, estimate: Estimate) -> None:
    """Change a frame's `estimate`, its mean and sd (C, H, W), so that a `real` spot has its reading.

    So has a spot in what was removed that white noise cannot explain. A reading that was `suspect`, or that lies too
    far from the mean to be noise, may be right or wrong, so the 90% interval holds both it and the model's estimate.
    """
    mean, std = estimate
    pixels = np.where(frame.seen | suspect, frame.pixels, mean)
    brighter = zip(frame.noise.channels, np.maximum(pixels, mean))  # counts have a long upper tail
    sd = np.sqrt([noise.variance_at(values) + noise.slope**2 for noise, values in brighter])
    removed = (pixels - mean) / sd
    if frame.noise.is_white:  # clipped, so that one pixel makes no spot
        spots = gaussian_filter(removed.clip(-CLEAR_SPOT, CLEAR_SPOT) * ~suspect, (0, SPOT_SD, SPOT_SD)) / WHITE_SPOTS
        real = real | ((np.abs(spots) > CLEAR_SPOT) & (np.abs(removed) > 1) & ~suspect)
    is_open = suspect | (~real & (np.abs(removed) > BEYOND_NOISE))
    mean[real], std[real] = pixels[real], sd[real]
    std[is_open] = np.maximum(std, sd * (np.abs(removed) / Z_90 + 1))[is_open]
