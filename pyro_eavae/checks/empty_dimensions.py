"""Directions in which no image varies, such as those that whitening drops.

There a model gains log p(x) without limit by shrinking its noise, and has learned nothing about the images.
"""

import math
from typing import NamedTuple

import torch

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.images import spread
from pyro_eavae.data.preparation import DROPPED_GAIN
from pyro_eavae.models.distributions import centre_of
from pyro_eavae.models.vae import EAVAE

MOST_PIXELS = 2048  # above this, only a whitening says which directions are empty
IMAGES_PER_PIXEL = 4
EMPTY_SD = 1e-5  # of the largest


class Unearned(NamedTuple):
    """Nats per image. `nats` is what Normal noise gains, and noise with a sharper peak can gain up to `doubt` more."""

    nats: float
    doubt: float


def count_empty(data: Data) -> int:
    """0 also where there are too few images, or too many pixels, to tell."""
    pixels, whitening = math.prod(data.shape), data.preparation.whitening
    if whitening is not None:
        return pixels - int(torch.linalg.matrix_rank(whitening, rtol=DROPPED_GAIN, hermitian=True))
    if pixels > MOST_PIXELS or len(data.train) < IMAGES_PER_PIXEL * pixels:
        return 0
    sample = spread(data.train, IMAGES_PER_PIXEL * pixels).flatten(1).double().nan_to_num()
    return pixels - int(torch.linalg.matrix_rank(sample.T.cov(), rtol=EMPTY_SD**2, hermitian=True))


@torch.no_grad()
def unearned(vae: EAVAE, empty: int) -> Unearned:
    """The log density of the model's noise at zero, in so many empty directions."""
    if not empty:
        return Unearned(0.0, 0.0)
    normal_peak = -math.log(2 * math.pi * vae.noise_level**2) / 2
    pixels = vae.pixels(next(vae.parameters()).new_zeros(1, *vae.architecture.shape))
    own_peak = float(pixels.log_prob(centre_of(pixels)).mean())
    return Unearned(empty * normal_peak, empty * (own_peak - normal_peak))
