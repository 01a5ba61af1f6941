"""Every gradient that is written by hand, against finite differences."""

import numpy as np
import pyro.distributions as dist
import pytest
import scipy.special
import torch
from torch.autograd import gradcheck
from torch.distributions import kl_divergence

from pyro_eavae.distributions.helpers import gamma_quantile, quantile
from pyro_eavae.distributions.tilted_laplace import TiltedLaplace

LEVELS = torch.tensor([0.01, 0.3, 0.55, 0.9], dtype=torch.float64)[:, None]


def leaves(*values):
    return tuple(torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in values)


@pytest.mark.parametrize(
    "quantity",
    [
        lambda q: q.mean,
        lambda q: q.stddev,
        lambda q: q.icdf(LEVELS),
        lambda q: q.log_prob(torch.tensor(0.9)),
        lambda q: kl_divergence(q, dist.Laplace(q.loc, q.scale)),
    ],
    ids=["mean", "sd", "quantile", "density", "kl"],
)
def test_the_tilted_laplace(quantity):
    """From a likelihood that is nearly flat, where both sides are exponential, to a sharp one."""
    inputs = leaves(0.3, 0.7, [0.001, 0.02, -0.4, 0.0, 2.0, -60.0], [0.001, 0.03, 0.5, 1.0, 3.0, 50.0])
    assert gradcheck(lambda *values: quantity(TiltedLaplace(*values)), inputs, atol=1e-4)


def test_gamma_quantiles_are_scipys():
    shapes = torch.logspace(-1, 5.1, 40, dtype=torch.float64)
    levels = torch.tensor([1e-9, 3e-6, 0.01, 0.3, 0.5, 0.8, 0.999, 1 - 3e-6], dtype=torch.float64)[:, None]
    expected = np.maximum(scipy.special.gammaincinv(shapes.numpy(), levels.numpy()), 1e-30)
    np.testing.assert_allclose(gamma_quantile(shapes, levels), expected, rtol=1e-5)


def test_gamma_quantiles_have_gradients_by_shape_rate_and_level():
    inputs = leaves([0.5, 2.0, 30.0, 900.0], [1.0, 0.3, 20.0, 500.0], [0.2, 0.97, 0.5, 0.01])
    assert gradcheck(lambda shape, rate, level: quantile(dist.Gamma(shape, rate), level), inputs, atol=1e-4)
