"""Counts of which many make a value of 1, against SciPy."""

import numpy as np
import pytest
import scipy.stats
import torch

from pyro_eavae.distributions.counts import Counts

EXPECTED, PER_UNIT = torch.tensor([0.05, 0.4, 1.5]), 20.0
RATES = PER_UNIT * EXPECTED.double().numpy()
REFERENCES = {None: scipy.stats.poisson(RATES), 0.3: scipy.stats.nbinom(1 / 0.3, 1 / (1 + 0.3 * RATES))}


def counts(dispersion):
    return Counts(EXPECTED, torch.tensor(PER_UNIT), dispersion and torch.tensor(dispersion))


@pytest.mark.parametrize("dispersion", REFERENCES)
def test_moments_and_probabilities_are_those_of_the_count_in_its_unit(dispersion):
    found, reference, whole = counts(dispersion).expand((2, 3)), REFERENCES[dispersion], np.array([0, 11, 25])
    assert found.mean[1].numpy() == pytest.approx(reference.mean() / PER_UNIT)
    assert found.variance[1].numpy() == pytest.approx(reference.var() / PER_UNIT**2)
    log_prob = found.log_prob(torch.tensor(whole / PER_UNIT).float())
    assert log_prob.dtype == torch.float32
    assert log_prob[1].numpy() == pytest.approx(reference.logpmf(whole), rel=1e-5)


@pytest.mark.parametrize("dispersion", REFERENCES)
def test_draws_are_whole_counts_in_their_unit(dispersion):
    draws, reference = PER_UNIT * counts(dispersion).sample((20_000,)), REFERENCES[dispersion]
    assert (draws - draws.round()).abs().max() < 1e-4
    assert draws.mean(0).numpy() == pytest.approx(reference.mean(), rel=0.03)
    assert draws.var(0).numpy() == pytest.approx(reference.var(), rel=0.06)


def test_between_whole_counts_the_factorial_is_the_gamma_function():
    found = counts(None).log_prob(torch.tensor(2.5 / PER_UNIT))
    assert found.numpy() == pytest.approx(scipy.stats.gamma(3.5).logpdf(RATES), rel=1e-5)
