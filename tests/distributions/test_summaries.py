"""Questions to a prior, against SciPy."""

import pyro.distributions as dist
import pytest
import scipy.stats
import torch

import pyro_eavae as ea
from pyro_eavae.distributions.summaries import (
    check_prior,
    fixed_draws,
    prior_centre,
    prior_quantiles,
    prior_variance,
    tail_power,
)


def test_a_prior_describes_one_number_or_each_of_them():
    check_prior(dist.Gamma(torch.ones(3), 1.0), "scale", 3)
    check_prior(dist.HalfNormal(1.0), "scale", 3)
    check_prior(dist.Normal(torch.zeros(1), 1.0), "latent", 1)
    check_prior(dist.MultivariateNormal(torch.zeros(4), torch.eye(4)), "latent", 4)
    for prior, role, count, words in [
        (dist.Gamma(torch.ones(1), 1.0), "scale", 1, "one number"),
        (dist.Gamma(torch.ones(2), 1.0), "scale", 3, r"\(3,\) for the scales"),
        (dist.Normal(torch.zeros(5), 1.0).to_event(1), "latent", 4, r"\(4,\) for the units"),
        (dist.Gamma(torch.ones(4), 1.0).to_event(1), "latent", 4, "all real numbers"),
    ]:
        with pytest.raises(ea.EavaeError, match=words):
            check_prior(prior, role, count)


def test_the_centre_is_the_location_and_failing_that_the_median():
    assert prior_centre(dist.Gumbel(torch.tensor([2.0, -1.0]), 3.0).to_event(1)).tolist() == [2, -1]
    assert prior_centre(dist.Exponential(0.25)).item() == pytest.approx(scipy.stats.expon(0, 4).median(), rel=0.02)


def test_the_variance_is_the_priors_own_and_failing_that_of_the_normal_with_its_quartiles():
    assert prior_variance(dist.Laplace(1.0, 3.0)) == (18, True)
    variance, is_exact = prior_variance(dist.StudentT(1.5, 4.0, 3.0))
    assert not is_exact
    quartiles = scipy.stats.norm(4, variance.sqrt()).interval(0.5)
    assert quartiles == pytest.approx(scipy.stats.t(1.5, 4, 3).interval(0.5), abs=0.05)


def test_quantiles_are_averaged_over_the_units():
    levels = [0.1, 0.5, 0.8]
    found = prior_quantiles(dist.Exponential(1 / torch.tensor([1.0, 5.0])), levels)
    assert found == pytest.approx(scipy.stats.expon(0, 3).ppf(levels), rel=0.03)


def test_the_tails_power_is_that_of_the_lighter_tail_wherever_the_prior_lies():
    assert tail_power(dist.Normal(50.0, 0.3)) == pytest.approx(2, abs=1e-3)
    assert tail_power(dist.Laplace(-7.0, 40.0)) == pytest.approx(1, abs=1e-3)
    assert tail_power(dist.Logistic(0.0, 0.01)) == pytest.approx(1, abs=0.05)
    assert tail_power(dist.StudentT(4.0)) < 0.5
    assert tail_power(dist.Gumbel(0.0, 1.0)) > 2


def test_fixed_draws_neither_follow_nor_move_the_random_state():
    state, first = torch.get_rng_state(), fixed_draws(dist.Normal(0.0, 1.0))
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(5)
    assert fixed_draws(dist.Normal(0.0, 1.0)).equal(first)
