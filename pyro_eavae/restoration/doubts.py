"""Reasons to distrust a restored picture, besides the checks of what was removed."""

import numpy as np

from pyro_eavae.models.vae import EAVAE
from pyro_eavae.restoration.frames import saturated
from pyro_eavae.restoration.noise import Noise
from pyro_eavae.restoration.pictures import Picture

WRONG_SIGMA = 1.3  # the factor between a stated sd and the measured one
NOTABLE_SHARE, MOSTLY_MISSING, MOSTLY_CONSTANT = 0.005, 0.6, 0.9
UNFAMILIAR_CONTRAST = 10
SAMPLED_ROWS = 64

Noises = list[list[Noise]]


def doubts_about(picture: Picture, noises: Noises, mean: np.ndarray, vae: EAVAE, is_checked: bool) -> list[str]:
    doubts = [_wrong_sigma(noises), _saturation(picture, noises, mean), *_missing(picture)]
    if not is_checked and np.mean(picture.pixels[..., 1:] == picture.pixels[..., :-1]) > MOSTLY_CONSTANT:
        doubts.append("it is constant almost everywhere, so its edges may have been taken for noise")
    if not picture.seen.all() and _contrast(mean, noises) > UNFAMILIAR_CONTRAST * _usual_contrast(vae):
        doubts.append("the model learned from far noisier pictures, so it fills holes badly (restore this one alone)")
    return [doubt for doubt in doubts if doubt]


def _wrong_sigma(noises: Noises) -> str | None:
    stated = [(noise.sd, noise.measured_sd) for frame in noises for noise in frame if noise.measured_sd]
    if not stated:
        return None
    sigma, measured = np.median(stated, 0)
    if 1 / WRONG_SIGMA < sigma / measured < WRONG_SIGMA:
        return None
    return f"the stated sigma is {sigma:.3g}, but its noise measures {measured:.3g} in its own units"


def _saturation(picture: Picture, noises: Noises, mean: np.ndarray) -> str | None:
    channels = (channel for frame in zip(picture.pixels, mean, noises) for channel in zip(*frame))
    share = np.mean([saturated(*channel).mean() for channel in channels])
    return f"{share:.1%} of it is saturated, and may be far brighter than the mean" if share > NOTABLE_SHARE else None


def _missing(picture: Picture) -> list[str]:
    doubts = []
    if (missing := 1 - picture.seen.mean()) > MOSTLY_MISSING:
        doubts.append(f"{missing:.0%} of its pixels are missing (a mask is True, or white, where a pixel was seen)")
    if empty := np.count_nonzero(~np.all(picture.seen.any((2, 3)), axis=1)):
        doubts.append(f"{empty} of its frames have a channel in which no pixel was seen, whose sd is NaN")
    return doubts


def _contrast(mean: np.ndarray, noises: Noises) -> float:
    """The typical step between neighbours, in units of the noise."""
    steps = np.diff(mean[:, :, :: max(1, mean.shape[2] // SAMPLED_ROWS)].astype(np.float64))
    sds = np.array([[noise.sd for noise in frame] for frame in noises])
    return float(np.sqrt(np.nanmean(np.square(steps / sds[..., None, None]))))


def _usual_contrast(vae: EAVAE) -> float:
    """The sd of the model's noisy pixels where every scale is 1."""
    return float(1 + vae.decoder.weight.detach().square().sum(1).mean()) ** 0.5  # type: ignore[operator]
