"""The `structured` likelihood of tables: where its noise starts, its bounds, and its margin for overfitting."""

import numpy as np
import pytest
import scipy.stats
import torch
from models.untrained import assert_close, frozen_model_of, model_of

X = torch.randn(101, 6, generator=torch.Generator().manual_seed(0)).exp() * torch.logspace(-2, 3, 6)


def test_a_column_is_measured_from_its_median_in_its_robust_sd():
    x = X.clone()
    x[:, 0] = torch.cat([torch.full((60,), 5.0), 5 + torch.linspace(1, 3, 41)])
    x = torch.cat([x, x.median(0).values[None] + 1e6, x.median(0).values[None] - 1e6])
    likelihood, signal = frozen_model_of(x).likelihood, torch.randn(3, 6)
    median = np.median(x, 0)
    units = [scipy.stats.median_abs_deviation(column, scale="normal") for column in x.T[1:].numpy()]
    assert_close(likelihood.unit[1:], units, rtol=0.03)
    assert_close(likelihood.unit[0], 2.05 / scipy.stats.norm.ppf(0.75), rtol=1e-3)  # whose 60 ties do not count
    assert_close(likelihood(signal).mean, median + (likelihood.unit * signal).numpy(), atol=1e-3)
    found, sd = likelihood.linearised(likelihood(signal).mean)
    assert_close(found, signal)
    assert_close(sd * likelihood.unit, likelihood(signal).scale)


def test_the_noise_of_a_column_never_vanishes():
    x = X.clone()
    x[:, 0], x[:, 1], x[:, 2], x[:, 3] = 0, -700, 40 * (torch.arange(101) < 2), 40 * (torch.arange(101) < 40)
    likelihood = frozen_model_of(x).likelihood
    likelihood.log_sigma.fill_(-200)
    least = likelihood.sigma
    assert_close(least[:2], [0.01, 7])
    assert likelihood.unit[:2].tolist() == [1, 700]
    assert_close(least[2], x[:, 2].std(), rtol=0.1)
    assert least[3] < x[:, 3].std() * 0.6
    assert_close(least[4:] / likelihood.unit[4:], 1e-4, rtol=0.01, atol=0)


def test_the_noise_and_its_floor_add_as_variances():
    x = X.clone()
    x[:, 0] = 500
    likelihood = frozen_model_of(x).likelihood
    likelihood.log_sigma[0] = np.log(12 / 500)
    assert_close(likelihood.sigma[0], 13)


@pytest.mark.parametrize(("columns", "fewest"), [(6, 4), (60, 20)])
def test_the_degrees_of_freedom_are_at_least_a_third_of_the_columns(columns, fewest):
    likelihood = frozen_model_of(torch.randn(30, columns)).likelihood
    likelihood.log_extra_degrees.fill_(-50)
    assert_close(likelihood(torch.zeros(columns)).degrees, fewest)
    likelihood.log_extra_degrees.fill_(10)
    assert likelihood.degrees > 1000 * fewest


@pytest.mark.parametrize(("covariates", "weights"), [(None, 3), (X[:, :2], 5), (torch.arange(101) % 4, 7)])
def test_each_variance_grows_by_akaikes_factor_and_only_once(covariates, weights):
    likelihood = frozen_model_of(X, covariates=covariates).likelihood
    before, counts = likelihood.sigma, torch.tensor([9, 12, 25, 60, 101, 10_000])
    for _ in range(2):
        likelihood.allow_for_overfitting(counts)
        assert_close((likelihood.sigma / before).square(), (counts + weights) / (counts - weights))


def test_a_column_with_no_more_values_than_weights_gets_the_widest_finite_margin():
    likelihood = frozen_model_of(X).likelihood
    before = likelihood.sigma
    likelihood.allow_for_overfitting(torch.tensor([1, 2, 3, 4, 5, 6]))
    growth = likelihood.sigma / before
    assert growth.isfinite().all()
    assert (growth[:4] > growth[5]).all()


@pytest.mark.parametrize(("units", "is_learned"), [(5, True), (6, False)])
def test_sigma_is_learned_and_widened_only_with_fewer_units_than_columns(units, is_learned):
    likelihood = model_of(X, latents=units + 1).likelihood
    before = likelihood.sigma
    likelihood.allow_for_overfitting(torch.full((6,), 20))
    assert before.requires_grad == is_learned
    assert likelihood.sigma.equal(before) != is_learned
