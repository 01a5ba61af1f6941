"""The data's null space: directions in which no observation varies, such as those that whitening drops.

There a model gains log p(x) without limit by shrinking its noise, although it has learned nothing about the data.
"""

import math

import torch
from torch import Tensor
from torch.autograd.functional import vhp

from pyro_eavae.batching import batches, subsample
from pyro_eavae.data.dataset import Data
from pyro_eavae.data.preparation import DROPPED_GAIN
from pyro_eavae.distributions.helpers import centre_of
from pyro_eavae.experiments.noise import likelihood_of
from pyro_eavae.infer.protocol import Program
from pyro_eavae.observations import Observations
from pyro_eavae.results import column_moments

MOST_DIMENSIONS = 2048  # above this, only a whitening says what the null space is
ROWS_PER_DIMENSION = 4
NULL_SD = 1e-5  # of a column's


def null_space(data: Data) -> Tensor:
    """An orthonormal basis (size, dimensions). It is empty also where rows are too few, or too long, to tell."""
    size, whitening = math.prod(data.shape), data.preparation.whitening
    if whitening is not None:
        gains, directions = torch.linalg.eigh(whitening)
        return directions.T[gains.abs() <= DROPPED_GAIN * gains.abs().max()]
    if size > MOST_DIMENSIONS or len(data.train) < ROWS_PER_DIMENSION * size:
        return torch.empty(0, size)
    mean, sd = (moment.flatten().double() for moment in column_moments(data.train))
    basis = torch.eye(size, dtype=torch.float64)
    # A sample finds the candidates cheaply. All rows must then agree, since a sparse column may vary in only a few.
    for rows in (subsample(data.train, ROWS_PER_DIMENSION * size), data.train):
        total, products = basis.new_zeros(len(basis)), basis.new_zeros(len(basis), len(basis))
        for batch in batches(rows):
            projected = ((batch.flatten(1) - mean) / sd).nan_to_num() @ basis.T
            total, products = total + projected.sum(0), products + projected.T @ projected
        variances, directions = torch.linalg.eigh((products - total * total[:, None] / len(rows)) / len(rows))
        if not len(basis := directions.T[variances < NULL_SD**2] @ basis):
            break
    return torch.linalg.qr((basis / sd).T).Q.T.float()


@torch.no_grad()
def null_space_log_density(vae: Program, batch: Observations, basis: Tensor) -> tuple[float, float]:
    """In nats: what Normal noise of the model's size gains in this null space, and what a sharper peak can add."""
    if not len(basis):
        return 0.0, 0.0
    seen, usual = ~batch.values.isnan(), column_moments(batch.values)[0]  # a mask would leave some directions out
    likelihood, sd = likelihood_of(vae, Observations(batch.values.where(seen, usual), covariates=batch.covariates))
    centre = centre_of(likelihood)
    if likelihood.event_shape:  # its values are correlated, so their precision is the curvature of the density
        directions = (each.to(centre).reshape(centre.shape[1:]).expand_as(centre) for each in basis)
        curvatures = [vhp(lambda x: likelihood.log_prob(x).sum(), centre, each)[1].mean(0) for each in directions]
        precision, sharper = -torch.stack(curvatures).flatten(1).cpu().double() @ basis.double().T, 0.0
    else:
        precision = (basis / sd).double() @ (basis / sd).double().T
        normal_peak = -(2 * math.pi * sd**2).log().mean() / 2
        sharper = len(basis) * float(likelihood.log_prob(centre).mean().cpu() - normal_peak)
    return float((precision / (2 * math.pi)).logdet()) / 2, sharper
