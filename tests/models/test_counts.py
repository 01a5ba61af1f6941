"""The Poisson and negative binomial likelihoods, against the manual's equations."""

import math

import numpy as np
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from models.untrained import assert_close, frozen_model_of, model_of

import pyro_eavae as ea

RANDOM = np.random.default_rng(0)
RATES = torch.tensor([3.0, 8, 20, 50, 120])
COUNTS = torch.tensor(RANDOM.poisson(RATES.numpy() * RANDOM.lognormal(0, 0.3, (60, 1)))).float()
PHOTONS = torch.tensor(RANDOM.poisson(np.linspace(5, 60, 24), (60, 24))).reshape(60, 2, 3, 4) / 255
Z, S = torch.tensor([[0.3, -1], [2, 0.5], [-3, 1]]), torch.tensor([0.4, 1.5, 3])
K = math.log(math.e - 1)


def softplus(x):
    return x.exp().log1p()


def test_as_a_contrast_s_is_inside_the_softplus_and_all_pixels_share_a_baseline():
    vae, s = frozen_model_of(PHOTONS, likelihood="poisson"), S.reshape(3, 1, 1, 1)
    assert_close(vae.x_given(Z, S).mean, PHOTONS.mean() * softplus(s * vae.decoder(Z) + K))
    assert_close(vae.likelihood.background, PHOTONS.mean())
    assert_close(vae.queries.noise_level, (255 * PHOTONS.mean()).sqrt() / 255)


@pytest.mark.parametrize(("x", "name", "per_unit"), [(COUNTS, "poisson", 1), (PHOTONS, "poisson-gain", 255)])
def test_as_a_gain_s_is_outside_it_and_each_baseline_has_room_for_one_more_count(x, name, per_unit):
    vae, s = frozen_model_of(x, likelihood=name), S.reshape(3, *[1] * (x.dim() - 1))
    baseline = x.mean(0) + 1 / (per_unit * len(x))
    assert_close(vae.x_given(Z, S).mean, s * baseline * softplus(vae.decoder(Z) + K), atol=0)
    assert vae.likelihood.background == 0


def test_a_count_is_possible_where_training_saw_none_and_where_s_is_zero():
    x = COUNTS * torch.tensor([0, 1, 1, 1, 1])
    vae = frozen_model_of(x, likelihood="poisson")
    assert vae.x_given(Z, torch.tensor([0.0, 1, 2])).log_prob(COUNTS[:3]).isfinite().all()
    dark = frozen_model_of(torch.zeros(10, 1, 2, 2), likelihood="poisson")
    assert dark.x_given(Z, S).log_prob(torch.ones(3, 1, 2, 2)).isfinite().all()


@pytest.mark.parametrize(
    ("step", "per_unit", "values"),
    [(1, 1, 4), (3, 1, 4), (1 / 255, 255, 9), (5 / 255, 255, 9), (1 / 4095, 4095, 90), (7 / 65_535, 65_535, 9000)],
)
def test_one_count_is_the_step_between_the_values(step, per_unit, values):
    vae = model_of(step * torch.randint(values, (30, 1, 4, 4)), likelihood="poisson")
    assert (vae.likelihood.per_unit, vae.queries.measure) == (per_unit, "probability")


@pytest.mark.parametrize(("top", "per_unit"), [(1, 255), (9, 1)])
def test_pixels_that_are_no_counts_have_a_pseudo_likelihood(top, per_unit):
    with pytest.warns(ea.EavaeWarning, match=f"taken as {per_unit} photons"):
        vae = model_of(top * torch.rand(30, 1, 4, 4), likelihood="poisson")
    assert vae.queries.measure == "pseudo-likelihood"


@pytest.mark.parametrize(
    ("x", "words"), [(COUNTS / 1e5, "fractions"), (COUNTS + 0.1, "fractions"), (COUNTS - COUNTS.min() - 1, "to -1")]
)
def test_vectors_that_are_no_counts_are_refused(x, words):
    with pytest.raises(ea.EavaeError, match=words):
        model_of(x, likelihood="poisson")


@pytest.mark.parametrize(
    ("x", "model", "name"),
    [
        (PHOTONS, "lognormal-normal", "poisson"),
        (PHOTONS, "vae-normal", "poisson-gain"),
        (COUNTS, "vae-normal", "poisson"),
    ],
)
def test_linearising_gives_back_a_small_output_of_the_decoder_and_the_noise_on_it(x, model, name):
    likelihood, output = frozen_model_of(x, model, likelihood=name).likelihood, 0.02 * torch.randn(3, *x.shape[1:])
    assert_close(likelihood.linearised(likelihood(likelihood.link(output)).mean)[0], output, atol=2e-3)
    found, sd = likelihood.linearised(likelihood(likelihood.link(0 * output[0])).sample((3000,)))
    assert_close(sd, found.std(0).mean(), rtol=0.03)


@pytest.mark.parametrize(("x", "per_unit"), [(COUNTS, 1), (PHOTONS, 255)])
def test_the_gain_is_estimated_from_the_total_with_one_count_added(x, per_unit):
    likelihood = frozen_model_of(x, likelihood="poisson-gain").likelihood
    rows = torch.stack([gain * likelihood.level for gain in (0, 1, 4)])
    usual = per_unit * likelihood.level.sum()
    assert_close(likelihood.relative_total(rows)[:, 0], (torch.tensor([0, 1, 4]) * usual + 1) / (usual + 1))
    assert_close(likelihood.linearised(rows[1:])[0], 0, atol=0.01)


def test_holes_among_counts_are_filled_at_the_gain_of_the_seen_ones():
    likelihood = frozen_model_of(COUNTS, likelihood="poisson").likelihood
    rows = torch.tensor([[3], [0.5], [1]]) * likelihood.level
    seen = torch.tensor([[1, 0, 0, 1, 1], [0, 1, 1, 1, 0], [0, 0, 0, 0, 0]]).bool()
    assert_close(likelihood.filled(rows.where(seen, 999), seen), rows, rtol=0.02)


def test_holes_among_photons_are_filled_with_the_baseline():
    likelihood, seen = frozen_model_of(PHOTONS, likelihood="poisson").likelihood, PHOTONS > 0.1
    assert_close(likelihood.filled(PHOTONS, seen), PHOTONS.where(seen, PHOTONS.mean()))


@pytest.mark.parametrize("power", [1.0, 3.5])
def test_the_link_of_a_negative_binomial_is_a_power_of_a_softplus(power):
    likelihood, f = frozen_model_of(COUNTS, "vae-normal", likelihood="negative-binomial").likelihood, torch.randn(4, 5)
    likelihood.log_power.fill_(math.log(power))
    assert_close(likelihood.link(f), softplus(K + f / (power * torch.tensor(K).sigmoid())) ** power)
    likelihood.double().log_power.fill_(math.log(300))
    assert_close(likelihood.link(f.double()), f.exp(), rtol=0.02)


@pytest.mark.parametrize("x", [COUNTS, PHOTONS])
def test_s_alone_sets_the_expected_total_unless_there_are_covariates(x):
    vae = frozen_model_of(x, likelihood="negative-binomial")
    assert_close(vae.x_given(Z, S).mean.flatten(1).sum(1), S * vae.likelihood.level.sum())
    classes, f = torch.arange(60) % 2, torch.randn(3, *x.shape[1:])
    known = frozen_model_of(x, covariates=classes, likelihood="negative-binomial")
    plain = frozen_model_of(x, "vae-normal", likelihood="negative-binomial")
    assert_close(known.likelihood.link(f), plain.likelihood.link(f))
    assert (vae.likelihood.link(f) / plain.likelihood.link(f)).flatten(1).std(1).max() < 1e-5


def test_a_negative_binomial_has_the_dispersion_that_it_shows():
    vae = frozen_model_of(COUNTS, likelihood="negative-binomial")
    vae.likelihood.first_dispersion.fill_(0.2)
    vae.likelihood.dispersion_change.copy_(torch.linspace(-0.4, 0.4, 5))
    alpha, counts = vae.likelihood.dispersion, vae.x_given(Z, S)
    assert_close(alpha[2], 0.2)
    assert_close(alpha * alpha.flip(0), 0.04)
    assert (alpha.diff() > 0).all()
    expected = scipy.stats.nbinom(1 / alpha, 1 / (1 + alpha * counts.mean)).logpmf(COUNTS[:3]).sum(1)
    assert_close(counts.log_prob(COUNTS[:3]), expected)


@pytest.mark.parametrize("per_unit", [1, 255])
def test_the_first_dispersions_are_one_share_of_those_about_the_gains(per_unit):
    alpha = torch.tensor([0.05, 0.2, 0.2, 1e-9]).repeat_interleave(25)
    rates = torch.tensor([30.0, 3, 30, 30]).repeat_interleave(25) * (0.3 * torch.randn(250, 1)).exp()
    counts = torch.poisson(rates * dist.Gamma(1 / alpha.double(), 1 / alpha.double()).sample((250,)).float())
    x = counts if per_unit == 1 else counts.reshape(250, 1, 10, 10) / per_unit
    first = frozen_model_of(x, likelihood="negative-binomial").likelihood.dispersion.reshape(4, 25)
    shares = first[:3].mean(1) / alpha[:75:25]
    assert_close(shares, shares.mean(), rtol=0.1)
    assert 0.1 < shares.mean() < 0.9
    assert 1e-5 < first[3].min() < first[3].max() < first[0].min()


@pytest.mark.parametrize(("x", "per_unit"), [(COUNTS, 1), (PHOTONS, 255)])
def test_a_negative_binomial_is_linearised_as_centred_log_counts(x, per_unit):
    likelihood = frozen_model_of(x, "vae-normal", likelihood="negative-binomial").likelihood
    likelihood.first_dispersion.fill_(0.03)
    logs = (per_unit * x).log1p()
    found, sd = likelihood.linearised(x)
    assert_close(found, logs - logs.mean(0))
    usual = likelihood(torch.ones_like(x[0]))
    assert_close(sd, (usual.variance.sqrt() / usual.mean).mean())
    assert likelihood.linearised(x - 5)[0].isfinite().all()


def test_the_linearised_negative_binomial_of_an_eavae_does_not_show_the_gain():
    likelihood = frozen_model_of(COUNTS, likelihood="negative-binomial").likelihood
    assert_close(likelihood.linearised(5 * COUNTS)[0], likelihood.linearised(COUNTS)[0], atol=0.02)
