"""From a location and a spread to a guide, and back."""

import math

import pyro.distributions as dist
import pytest
import scipy.stats
import torch

from pyro_eavae.models.guides.families import (
    LATENT_FAMILIES,
    SCALE_FAMILIES,
    latent_family_for,
    location_and_spread,
    scale_family_for,
    scale_guide,
)
from pyro_eavae.models.prior_parts import as_part
from pyro_eavae.models.priors import SoftplusLaplace

FAMILIES = SCALE_FAMILIES | LATENT_FAMILIES
LOCATION, SPREAD = torch.tensor(0.8), torch.tensor(0.4)
SEEN = torch.arange(8).reshape(2, 4) < torch.tensor([0, 2, 8])[:, None, None]


@pytest.mark.parametrize(
    ("name", "mean", "sd"),
    [
        ("normal", 0.8, 0.4),
        ("laplace", 0.8, 0.4),
        ("gamma", math.exp(0.8), 0.4 * math.exp(0.8)),
        ("gamma-fixed", 2 * math.exp(0.8), 2**0.5 * math.exp(0.8)),
        ("lognormal", scipy.stats.lognorm.mean(0.4, 0, math.exp(0.8)), scipy.stats.lognorm.std(0.4, 0, math.exp(0.8))),
    ],
)
def test_the_location_and_the_spread_set_the_moments(name, mean, sd):
    guide = FAMILIES[name].make(LOCATION, SPREAD)
    assert guide.mean.item() == pytest.approx(mean)
    assert guide.stddev.item() == pytest.approx(sd, rel=0.01)


@pytest.mark.parametrize("name", FAMILIES)
def test_matching_a_familys_own_draws_gives_back_its_location_and_spread(name):
    location, spread = FAMILIES[name].match(FAMILIES[name].make(LOCATION.expand(2), SPREAD).sample((20_000,)))
    assert location == pytest.approx([0.8, 0.8], abs=0.02)
    assert spread == pytest.approx([0.5**0.5 if name == "gamma-fixed" else 0.4] * 2, rel=0.04)


@pytest.mark.parametrize("name", ["lognormal", "softlaplace"])
def test_a_draw_that_underflows_does_not_spoil_the_match(name):
    assert torch.stack(FAMILIES[name].match(torch.tensor([0.0, 1.0, 2.0]))).isfinite().all()


@pytest.mark.parametrize("name", SCALE_FAMILIES)
def test_any_output_of_a_network_gives_a_scale_that_float32_can_hold(name):
    outputs = torch.cartesian_prod(*[torch.tensor([-1e4, 0, 1e4])] * 2)
    guide = SCALE_FAMILIES[name].make(*location_and_spread(outputs))
    draws = guide.sample((200,))
    assert draws.min() > 1e-30
    assert draws.square().isfinite().all()
    assert guide.log_prob(draws).isfinite().all()


def test_under_a_mask_the_guide_is_its_power_times_the_rest_of_the_priors():
    prior, grid = dist.Normal(-1.0, 2.5), torch.linspace(-20, 20, 4001)[:, None]
    share = torch.tensor([0, 0.25, 1])
    mass = (share * dist.Normal(LOCATION, SPREAD).log_prob(grid) + (1 - share) * prior.log_prob(grid)).softmax(0)
    mean = (mass * grid).sum(0)
    sd = (mass * (grid - mean) ** 2).sum(0).sqrt()
    for name in LATENT_FAMILIES:
        guide = LATENT_FAMILIES[name].guide(LOCATION.expand(3, 3), SPREAD.expand(3, 3), as_part(prior), SEEN)
        assert guide.mean == pytest.approx(mean[:, None].expand(3, 3), abs=0.03)
        assert guide.stddev == pytest.approx(sd[:, None].expand(3, 3), rel=0.01)


@pytest.mark.parametrize("scales", [1, 2])
def test_the_scale_of_a_hidden_observation_has_its_prior(scales):
    prior = dist.Gamma(3.0, 0.5)
    guide = scale_guide("gamma", LOCATION.expand(3, scales), SPREAD.expand(3, scales), as_part(prior), SEEN)
    assert (guide.batch_shape, guide.event_shape) == ((3,), () if scales == 1 else (scales,))
    assert guide.mean.reshape(3, -1)[[0, 2], -1] == pytest.approx([6, math.exp(0.8)], rel=0.01)
    assert guide.stddev.reshape(3, -1)[0, -1].item() == pytest.approx(prior.stddev.item(), rel=0.02)


def test_each_prior_gets_the_family_that_suits_it():
    like_a_gamma = dist.Gamma(2.0, 1.0), dist.Exponential(1.0), dist.HalfNormal(1.0), dist.Weibull(1.0, 2.0)
    assert {scale_family_for(prior) for prior in like_a_gamma} == {"gamma"}
    assert {scale_family_for(prior) for prior in (dist.LogNormal(0.0, 1.0), dist.HalfCauchy(1.0))} == {"lognormal"}
    assert scale_family_for(SoftplusLaplace(torch.tensor(0.0), torch.tensor(1.0))) == "softlaplace"
    assert latent_family_for(dist.Normal(1.0, 3.0)) == "normal"
    assert {latent_family_for(prior) for prior in (dist.Laplace(1.0, 3.0), dist.StudentT(4.0))} == {"laplace"}
