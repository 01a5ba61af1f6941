"""The data's null space: directions in which no observation varies, such as those that whitening drops.

There a model gains log p(x) without limit by shrinking its noise, although it has learned nothing about the data.
"""

import math
from typing import NamedTuple

import torch

from pyro_eavae.batching import subsample
from pyro_eavae.data.dataset import Data
from pyro_eavae.data.preparation import DROPPED_GAIN
from pyro_eavae.distributions.helpers import centre_of, elementwise, noise_sd
from pyro_eavae.infer.predictive import likelihood_at
from pyro_eavae.infer.protocol import Program
from pyro_eavae.infer.traces import Draws, Particles, VectorisedProgram
from pyro_eavae.observations import Observations

MOST_DIMENSIONS = 2048  # above this, only a whitening says what the null space is
ROWS_PER_DIMENSION = 4
NULL_SD = 1e-5  # of the largest


class Noise(NamedTuple):
    """The likelihood's mean sd, and its mean log density at its centre."""

    sd: float
    log_peak: float


@torch.no_grad()
def noise_of(vae: Program, batch: Observations) -> Noise:
    """Read from the site `x` at the guide's medians, so it holds wherever a program sets or learns its noise."""
    if vae.measure == "pseudo-likelihood":
        return Noise(0.0, 0.0)

    def work(particles: Particles) -> Draws:
        single = elementwise(likelihood_at(particles, {}, from_guide=True))
        centre = centre_of(single)
        return {"sd": centre.new_tensor(noise_sd(single)), "log peak": single.log_prob(centre).sum() / centre.numel()}

    found = VectorisedProgram(vae, batch).collect(1, work)
    return Noise(float(found["sd"]), float(found["log peak"]))


def null_space_size(data: Data) -> int:
    """0 also where there are too few observations, or too many dimensions, to tell."""
    size, whitening = math.prod(data.shape), data.preparation.whitening
    if whitening is not None:
        return size - int(torch.linalg.matrix_rank(whitening, rtol=DROPPED_GAIN, hermitian=True))
    if size > MOST_DIMENSIONS or len(data.train) < ROWS_PER_DIMENSION * size:
        return 0
    sample = subsample(data.train, ROWS_PER_DIMENSION * size).flatten(1).double().nan_to_num()
    return size - int(torch.linalg.matrix_rank(torch.atleast_2d(sample.T.cov()), rtol=NULL_SD**2, hermitian=True))


def null_space_log_density(vae: Program, batch: Observations, size: int) -> tuple[float, float]:
    """In nats: what Normal noise gains in a null space of this size, and how much more a sharper peak can gain."""
    if not size:
        return 0.0, 0.0
    noise = noise_of(vae, batch)
    normal_peak = -math.log(2 * math.pi * noise.sd**2) / 2
    return size * normal_peak, size * (noise.log_peak - normal_peak)
