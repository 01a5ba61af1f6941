"""How covariates are read, standardised and decoded."""

import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from models.untrained import assert_close, data_of, frozen_model_of, model_of
from torch import nn

import pyro_eavae as ea
from pyro_eavae.models.parts import usual_scale

RANDOM = torch.Generator().manual_seed(0)
X, IMAGES = torch.randn(60, 5, generator=RANDOM), torch.rand(60, 2, 5, 7, generator=RANDOM)
NUMBERS = torch.rand(60, 2, generator=RANDOM).square() * torch.tensor([0.5, 30]) + torch.tensor([5, -200])
STANDARD = (NUMBERS - NUMBERS.mean(0)) / NUMBERS.std(0, correction=0)
CLASSES = torch.tensor([2, 1, 4])[torch.arange(60) % 3]
KINDS = [(NUMBERS, STANDARD), (CLASSES, torch.eye(5)[CLASSES])]


@pytest.mark.parametrize(("covariates", "regressors"), KINDS)
def test_the_scale_multiplies_the_effect_of_one_hot_classes_or_standardised_numbers(covariates, regressors):
    vae = frozen_model_of(X, covariates=covariates, sigma=0.3, background=0.7)
    effects = vae.regression.effect.weight.normal_()
    z, s = torch.randn(2, 4, 2), torch.rand(2, 4) + 1
    expected = 0.7 + s[..., None] * (vae.decoder(z) + regressors[:4] @ effects.T)
    assert_close(vae.x_given(z, s, covariates[:4]).mean, expected, atol=1e-4)
    assert_close(vae.decode(z, s, covariates=covariates[:4]), expected, atol=1e-4)


@pytest.mark.parametrize(("covariates", "regressors"), KINDS)
@pytest.mark.parametrize("model", ["vae-normal", "lognormal-normal"])
def test_the_effect_starts_at_least_squares_for_the_usual_scale(model, covariates, regressors):
    x = 100 * (X + regressors @ torch.randn(regressors.shape[1], 5))
    options = {} if model == "vae-normal" else {"scale_prior": dist.LogNormal(math.log(4), 1e-4)}
    vae = frozen_model_of(x, model, covariates, sigma=30.0, background=20.0, **options)
    vae.decoder.bias.zero_()
    fitted = regressors @ torch.linalg.pinv(regressors) @ (x - 20)
    found = vae.decode(torch.zeros(60, vae.architecture.units), torch.full((60,), 4.0), covariates=covariates)
    assert_close(found, 20 + fitted, atol=0.1)


def test_a_gain_is_no_part_of_the_usual_scale():
    counts, prior = torch.poisson(torch.full((40, 5), 20.0)), dist.LogNormal(2.0, 0.1)
    vae = model_of(counts, likelihood="poisson", scale_prior=prior)
    assert usual_scale(vae.scale, vae.architecture) == 1
    vae = model_of(counts, scale_prior=prior)
    assert_close(usual_scale(vae.scale, vae.architecture, 0.9), prior.icdf(torch.tensor(0.9)), rtol=0.01)


def test_a_wild_covariate_does_not_count_in_the_mean_and_a_constant_one_is_zero():
    numbers = torch.stack([NUMBERS[:, 0], torch.full((60,), 3.0)], 1)
    numbers[7, 0] = -9999
    vae = frozen_model_of(X, covariates=numbers)
    usual = vae.queries.blank_observations(2).covariates
    assert_close(usual, [numbers[numbers[:, 0] > 0, 0].mean(), 3])
    assert_close(vae.regression(usual), 0)
    assert_close(vae.regression(usual + 2)[:, 1], 2)


def test_a_blank_observation_has_a_class_that_training_saw():
    vae = model_of(X, covariates=CLASSES)
    assert vae.architecture.classes == [1, 2, 4]
    assert vae.queries.blank_observations(2).covariates.tolist() == [1, 1]


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_class_that_is_only_held_out_is_refused(split):
    data = data_of(X, CLASSES)
    data.covariates[split] = data.covariates[split].index_fill(0, torch.tensor(1), 3)
    with pytest.raises(ea.EavaeError, match="class 3 is held out"):
        ea.build("lognormal-normal", data)


@pytest.mark.parametrize(("covariates", "regressors"), KINDS)
def test_a_convolutional_decoder_takes_the_regressors_beside_z(covariates, regressors):
    vae = frozen_model_of(IMAGES, covariates=covariates, network="conv", hidden=(3, 4), sigma=0.1)
    z = torch.randn(2, 4, 2)
    expected = torch.stack([vae.decoder(each, regressors[:4]) for each in z])
    assert vae.regression.effect is None
    assert_close(vae.x_given(z, None, covariates[:4]).mean, 0.5 + expected)
    assert_close(vae.x_given(z[0, :1], None, covariates[:4]).mean[0], 0.5 + expected[0, 0])


class Remembers(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, inputs, covariates):
        self.seen = covariates
        return self.linear(inputs)


@pytest.mark.parametrize("covariates", [NUMBERS, CLASSES])
def test_a_users_networks_get_the_covariates_as_they_were_given(covariates):
    decoder, encoder = Remembers(2, 5), Remembers(5, 3)
    vae = frozen_model_of(X, covariates=covariates, decoder=decoder, encoder=encoder, sigma=0.3, background=0.0)
    z = torch.randn(2, 4, 2)
    assert_close(vae.x_given(z, None, covariates[:4]).mean, decoder.linear(z))
    assert decoder.seen.equal(torch.cat([covariates[:4]] * 2))
    vae.encode(X[:4], covariates=covariates[4:8])
    assert encoder.seen.equal(covariates[4:8])


def test_one_number_may_be_given_without_its_dimension_and_as_an_integer():
    vae = model_of(X, covariates=NUMBERS[:, :1])
    for given in (torch.tensor([4.0, 7]), [4, 7], np.array([[4], [7]])):
        covariates = vae.queries.observations(X[:2], covariates=given).covariates
        assert (covariates.dtype, covariates.tolist()) == (torch.float32, [[4], [7]])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (NUMBERS[:2, :1], r"numbers \(2, 2\)"),
        (NUMBERS[:3], r"numbers \(2, 2\)"),
        (torch.tensor([[1, 2], [3, torch.nan]]), "NaN"),
        (torch.tensor([[1, 2], [3, torch.inf]]), "infinite"),
    ],
)
def test_numbers_of_another_shape_or_that_are_not_finite_are_refused(given, words):
    with pytest.raises(ea.EavaeError, match=words):
        model_of(X, covariates=NUMBERS).posterior(X[:2], covariates=given, refine=False)


def test_each_draw_has_its_own_covariates():
    vae = frozen_model_of(X + 100 * CLASSES[:, None], "vae-normal", CLASSES, sigma=0.3, background=0.0)
    vae.decoder.weight.zero_()
    assert_close(vae.sample(3, covariates=[4, 1, 2]), vae.decode(torch.zeros(3, 3), covariates=[4, 1, 2]))
