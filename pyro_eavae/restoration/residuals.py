"""Reasons to distrust a restored picture. The first is a residual, what was removed, that does not look like noise."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter, minimum_filter, uniform_filter

from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.restoration.noise import FEWEST_PHOTONS, Noise
from pyro_eavae.restoration.pictures import MASK_RULE, NoisyStack
from pyro_eavae.restoration.planes import FrameNoise, NoisyFrame

WINDOW = 512  # the side of the part that is checked
FEWEST_PIXELS, FEWEST_LINES, SHORTEST_LINE = 512, 48, 20
CLEAR_OF_CLIPPING = 2  # sds
CORRELATION_LENGTH = 4  # pixels that are this far apart count as independent, whatever the spectrum
NEARBY_FREQUENCIES, NEAR_A_HARMONIC, JPEG_BLOCK = 15, 1.5, 8  # the first two in steps of the periodogram
NORMAL_MEDIAN = 0.6745  # of |ε|
NOTABLE_SHARE = 0.005
UNFAMILIAR_CONTRAST = 10
SAMPLED_ROWS = 64


class Residual(NamedTuple):
    """A channel (H, W), and what was removed from it and the posterior `variance`, both in units of the noise."""

    noisy: np.ndarray
    removed: np.ndarray
    variance: np.ndarray
    usable: np.ndarray


def size(residual: Residual) -> float:
    """The power that was removed plus the variance that is left. Together they should make up the noise's."""
    return np.mean(residual.removed**2 + residual.variance, where=residual.usable)


def stripes(residual: Residual) -> float:
    """How far a typical row or column stands out from its two neighbours, over what chance would give.

    It looks at the noisy pixels, since the model keeps strong stripes as if they were detail.
    """
    typical = []
    for noisy, usable in ((residual.noisy, residual.usable), (residual.noisy.T, residual.usable.T)):
        noisy, usable = noisy[:, ::CORRELATION_LENGTH], usable[:, ::CORRELATION_LENGTH]
        kept = usable[2:] & usable[1:-1] & usable[:-2]
        signs, counts = (np.sign(np.diff(noisy, 2, axis=0)) * kept).sum(1), kept.sum(1)
        is_long = counts >= SHORTEST_LINE
        if is_long.sum() >= FEWEST_LINES:
            typical.append(np.median(np.abs(signs[is_long]) / np.sqrt(counts[is_long])) / NORMAL_MEDIAN)
    return max(typical, default=np.nan)


def wave(residual: Residual) -> float:
    """The highest peak of the periodogram above its surroundings, over the highest that chance would give."""
    power = np.abs(np.fft.fft2(residual.removed * residual.usable)) ** 2
    peaks = power / uniform_filter(power, NEARBY_FREQUENCIES, mode="wrap")
    # A sensor's mosaic and JPEG's blocks leave faint patterns that repeat every 8 pixels. They are no fault.
    down, across = (np.abs((JPEG_BLOCK * np.fft.fftfreq(n) + 0.5) % 1 - 0.5) * n / JPEG_BLOCK for n in power.shape)
    return peaks[np.hypot(down[:, None], across) > NEAR_A_HARMONIC].max() / np.log(power.size)


class Check(NamedTuple):
    """Noise alone gives a `measure` from `least` to `most`. The last field says what any other value means."""

    measure: Callable[[Residual], float]
    least: float
    most: float
    meaning: str


CHECKS = {
    "size": Check(size, 0.6, 2, "what was removed is not of the size that the model assumed"),
    "stripes": Check(stripes, 0, 2, "there are stripes along the rows or columns"),
    "wave": Check(wave, 0, 2.5, "what was removed holds a regular wave or stripes"),
}


def check_residuals(frames: Sequence[NoisyFrame], mean: np.ndarray, std: np.ndarray) -> dict[str, float]:
    """Each check's median over the frames, in the channel where that is worst. It is NaN if too little is usable."""
    rows = []
    for frame, its_mean, its_std in zip(frames, mean, std):
        for number, channel in enumerate(zip(frame.pixels, frame.seen, its_mean, its_std, frame.noise.channels)):
            residual = _residual_of(*channel)
            if residual.usable.sum() >= FEWEST_PIXELS:
                rows.append([number, *(check.measure(residual) for check in CHECKS.values())])
    by_channel = pd.DataFrame(rows, columns=["channel", *CHECKS], dtype=float).groupby("channel").median()
    worst = by_channel.max().to_dict()
    if by_channel["size"].min() < CHECKS["size"].least:
        worst["size"] = by_channel["size"].min()
    return worst


def warnings_about(picture: NoisyStack, mean: np.ndarray, checks: dict[str, float], vae: EAVAE | None) -> list[str]:
    found = [check.meaning for name, check in CHECKS.items() if checks[name] < check.least or checks[name] > check.most]
    found += next((noise.warnings for noise in picture.noises if noise.warnings), [])
    if picture.masked_share > 1 / 2:
        found.append(f"its mask hides {picture.masked_share:.0%} of it, and is probably inverted ({MASK_RULE})")
    if empty := np.count_nonzero(~np.all(picture.seen.any((2, 3)), axis=1)):
        found.append(f"{empty} of its frames have a channel in which no pixel was seen, whose sd is NaN")
    saturated = [
        noise.is_saturated(picture.pixels[frame, channel], mean[frame, channel]).mean()
        for frame, frame_noise in enumerate(picture.noises)
        for channel, noise in enumerate(frame_noise.channels)
    ]
    if (share := np.mean(saturated)) > NOTABLE_SHARE:
        found.append(f"{share:.1%} of it is saturated, and may be far brighter than the mean")
    if all(noise.is_absent for noise in picture.noises):
        found.append("no noise was found in it, so what was seen is unchanged (if it has noise, give --sigma)")
    if vae and not picture.seen.all() and _contrast(mean, picture.noises) > UNFAMILIAR_CONTRAST * _usual_contrast(vae):
        found.append("the model learned from far noisier pictures, so it fills holes badly (restore this one alone)")
    return found


def _residual_of(pixels: np.ndarray, seen: np.ndarray, mean: np.ndarray, std: np.ndarray, noise: Noise) -> Residual:
    """In the window that has the most to check. Constant, clipped and nearly dark places are not usable."""
    corners = [(top, left) for top in range(0, len(pixels), WINDOW) for left in range(0, pixels.shape[1], WINDOW)]
    windows = [np.s_[top : top + WINDOW, left : left + WINDOW] for top, left in corners]
    window = max(windows, key=lambda each: np.sum(seen[each][1:] & (pixels[each][1:] != pixels[each][:-1])))
    seen, mean, std = seen[window], np.nan_to_num(mean[window]).astype(np.float64), std[window]
    noisy, sd = np.where(seen, pixels[window], mean), np.sqrt(noise.variance_at(mean))
    is_clear = (mean - CLEAR_OF_CLIPPING * sd > noise.limits[0]) & (mean + CLEAR_OF_CLIPPING * sd < noise.limits[1])
    is_bright = (noise.photons_at(mean) >= FEWEST_PHOTONS) & (sd > 0) & (not noise.is_absent)
    usable = seen & is_clear & is_bright & (maximum_filter(noisy, 3) > minimum_filter(noisy, 3))
    sd = np.where(usable, sd, np.inf)
    return Residual(noisy, (noisy - mean) / sd, np.square(std / sd).clip(max=1), usable)


def _contrast(mean: np.ndarray, noises: Sequence[FrameNoise]) -> float:
    """The typical step between neighbours, in units of the noise."""
    steps = np.diff(mean[:, :, :: max(1, mean.shape[2] // SAMPLED_ROWS)].astype(np.float64))
    sds = np.array([[channel.sd for channel in noise.channels] for noise in noises])
    return float(np.sqrt(np.nanmean(np.square(steps / sds[..., None, None]))))


def _usual_contrast(vae: EAVAE) -> float:
    """The sd of the model's noisy pixels where every scale is 1."""
    return float(1 + vae.decoder.weight.detach().square().sum(1).mean()) ** 0.5  # type: ignore[operator]
