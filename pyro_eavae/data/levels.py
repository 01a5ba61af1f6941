"""What a user's own tensors take for black and white."""

import math

import numpy as np

from pyro_eavae.chunks import chunk_size
from pyro_eavae.data.images import Images, spread
from pyro_eavae.data.intensity import Range
from pyro_eavae.data.preparation import Preparation

UNIT = (0.0, 1.0)
OTHER_CONVENTIONS = ((-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0))
STRAY_SHARE = 0.001  # of the pixels, at each end: a few must not decide
SLACK, LEAST_SPAN = 0.02, 0.6  # as shares of a convention's range
NOISE_MARGIN = 0.25
MOST_SAMPLED = 256


def preparation_for(images: Images, stated: Range | None) -> Preparation:
    levels = stated or _guess(images)
    return Preparation() if levels == UNIT else Preparation("own", levels=levels, is_guessed=stated is None)


def _guess(images: Images) -> Range | None:
    """The convention that the pixels follow, or None if they follow none, as standardised ones do not."""
    pixels = spread(images, chunk_size(math.prod(images.shape[1:]), MOST_SAMPLED)).numpy()
    if not (pixels := pixels[np.isfinite(pixels)]).size:
        return UNIT
    least, most = np.quantile(pixels, [STRAY_SHARE, 1 - STRAY_SHARE])
    if least >= -SLACK and most <= 1 + NOISE_MARGIN:
        return UNIT
    for black, white in OTHER_CONVENTIONS:
        span = white - black
        if black - SLACK * span <= least and most <= white + SLACK * span and most - least >= LEAST_SPAN * span:
            return black, white
    return UNIT if least >= -NOISE_MARGIN and LEAST_SPAN <= most <= 1 + NOISE_MARGIN else None
