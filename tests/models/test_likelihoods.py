"""White noise, Bernoulli pixels and a user's likelihood, against the manual's table."""

import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from models.untrained import assert_close, frozen_model_of, model_of
from torch import nn

import pyro_eavae as ea

RANDOM = torch.Generator().manual_seed(0)
IMAGES, NOISE = torch.rand(40, 2, 3, 4, generator=RANDOM), torch.randn(41, 5, generator=RANDOM)
SKEWED = NOISE.exp() + torch.arange(5)


@pytest.mark.parametrize("name", ["normal", "laplace", "student-t"])
def test_white_noise_lies_around_the_background_plus_the_signal(name):
    vae = frozen_model_of(IMAGES, likelihood=name, sigma=0.3, background=0.2)
    z, s = torch.randn(3, 2), torch.tensor([0.5, 2, 7])
    signal = s.reshape(3, 1, 1, 1) * vae.decoder(z)
    assert_close(vae.x_given(z, s).mean, 0.2 + signal)
    assert_close(vae.x_given(z, s).stddev, 0.3)
    found, sd = vae.likelihood.linearised(0.2 + signal)
    assert_close(found, signal)
    assert_close([sd, vae.queries.noise_level], 0.3)
    assert_close(vae.queries.background, 0.2)
    assert vae.queries.measure == "density"


@pytest.mark.parametrize(("spread", "unit"), [(25, 10), (40, 100), (0.04, 0.1), (0.002, 0.001)])
def test_vectors_are_measured_from_their_medians_in_the_nearest_power_of_ten(spread, unit):
    median = np.median(SKEWED, 0)
    x = SKEWED * spread / np.sqrt(np.mean((SKEWED.numpy() - median) ** 2))
    vae, signal = frozen_model_of(x, sigma=0.3 * spread), torch.randn(3, 5)
    drawn = vae.likelihood(signal)
    assert_close(drawn.mean, np.median(x, 0) + unit * signal.numpy(), atol=1e-5 * unit)
    assert_close(drawn.stddev / spread, 0.3)
    found, sd = vae.likelihood.linearised(drawn.mean)
    assert_close(found, signal)
    assert_close(sd, 0.3 * spread / unit)


@pytest.mark.parametrize("likelihood", ["normal", "structured"])
@pytest.mark.parametrize("background", [0.0, -3.0])
def test_a_stated_background_takes_the_place_of_the_medians(likelihood, background):
    vae = model_of(1000 + SKEWED, likelihood=likelihood, background=background)
    assert_close(vae.queries.background, background)
    assert likelihood == "structured" or vae.likelihood.unit == 1000


def test_vectors_that_never_vary_have_a_unit_of_one():
    x = torch.full((20, 5), 700.0)
    assert model_of(x, likelihood="normal").likelihood.unit == 1


def test_a_learned_sigma_has_a_floor_which_for_vectors_follows_their_unit():
    floors = []
    for x in (IMAGES, NOISE, 1000 * NOISE):
        likelihood = frozen_model_of(x, likelihood="normal").likelihood
        likelihood.log_sigma.fill_(-200)
        floors.append(likelihood.sigma.item())
    assert floors[0] > 0
    assert floors == pytest.approx([floors[0], floors[0], 1000 * floors[0]])


def test_bernoulli_pixels_are_linearised_by_a_newton_step_from_grey():
    vae, logits = model_of(IMAGES, likelihood="bernoulli"), torch.zeros_like(IMAGES, requires_grad=True)
    (slope,) = torch.autograd.grad(vae.likelihood(logits).log_prob(IMAGES).sum(), logits, create_graph=True)
    (curvature,) = torch.autograd.grad(-slope.sum(), logits)
    found, sd = vae.likelihood.linearised(IMAGES)
    assert_close(found, slope / curvature)
    assert_close(curvature.rsqrt(), sd)
    assert_close(vae.queries.background, 0.5)
    assert (vae.queries.noise_level, vae.queries.measure) == (0, "pseudo-likelihood")


@pytest.mark.parametrize("outside", [-0.01, 1.01])
def test_bernoulli_pixels_must_lie_from_black_to_white(outside):
    vae, x = model_of(IMAGES, likelihood="bernoulli"), IMAGES[:2].round()
    vae.likelihood.check(x * (1 + 3e-7) - 1e-7)
    x[1, 0, 0, 0] = outside
    with pytest.raises(ea.EavaeError, match=f"from 0 to 1.* {outside}"):
        vae.posterior(x)


class Affine(nn.Module):
    def __init__(self, slope, family=dist.Laplace):
        super().__init__()
        self.slope, self.family = slope, family

    def forward(self, signal):
        return self.family(0.3 + self.slope * signal, 0.2)


@pytest.mark.parametrize("slope", [3.0, -0.25])
def test_a_users_likelihood_is_replaced_by_normal_noise_of_the_same_mean_and_sd(slope):
    vae, signal = model_of(IMAGES, likelihood=Affine(slope)), torch.randn(3, 2, 3, 4)
    found, sd = vae.parts.likelihood.linearised(0.3 + slope * signal)
    assert_close(found, signal)
    assert_close(sd, 0.2 * math.sqrt(2) / abs(slope))
    assert_close(vae.queries.noise_level, 0.2 * math.sqrt(2))
    assert_close(vae.parts.likelihood.filled(signal, signal > 0), signal.masked_fill(signal <= 0, 0.3))


def test_a_likelihood_whose_mean_ignores_the_signal_is_linearised_with_a_slope_of_one():
    assert_close(model_of(IMAGES, likelihood=Affine(0.0)).parts.likelihood.linearised(IMAGES)[0], IMAGES - 0.3)


def test_the_measure_of_a_users_likelihood_follows_from_its_support():
    counts = torch.poisson(torch.full((40, 5), 20.0))
    poisson = Affine(1.0, lambda logs, _: dist.Poisson(logs.exp()))
    assert model_of(counts, likelihood=poisson).queries.measure == "probability"
    assert model_of(counts, likelihood=Affine(1.0)).queries.measure == "density"


def test_a_subclass_that_replaces_the_likelihood_has_its_own_measure_and_takes_other_values():
    class Noisy(ea.EAVAE):
        def x_given(self, z, s):
            return dist.Normal(super().x_given(z, s).mean, 0.2).to_event(3)

    vae = model_of(IMAGES, likelihood="bernoulli", model_class=Noisy)
    assert (vae.queries.measure, vae.queries.noise_level) == ("density", pytest.approx(0.2))
    vae.queries.check_values(vae.queries.observations(IMAGES + 1))
