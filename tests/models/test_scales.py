"""Several scales: unit j is multiplied by the product of each scale to the power of its loading."""

import pyro.distributions as dist
import pytest
import torch
from models.untrained import assert_close, frozen_model_of, model_of
from torch import nn

import pyro_eavae as ea

X = torch.rand(40, 1, 3, 4, generator=torch.Generator().manual_seed(0))
LOADINGS = torch.tensor([[1.0, 0.2, -0.5], [0.3, 2, 0.7]])
S = torch.tensor([[0.5, 3], [2, 0.1], [4, 5], [1, 1]])
GAINS = S[:, :1] ** LOADINGS[0] * S[:, 1:] ** LOADINGS[1]
OVERALL = GAINS.prod(1) ** (1 / 3)


@pytest.fixture
def vae():
    vae = frozen_model_of(X, scales=2, latents=5, sigma=0.1)
    vae.scale.loadings.copy_(LOADINGS)
    return vae


def test_the_overall_scale_is_the_geometric_mean_of_the_gains(vae):
    assert_close(vae.scale.gains(S), GAINS)
    assert_close(vae.scale.overall(S), OVERALL)


def test_each_unit_has_its_gain_and_the_bias_has_the_overall_scale(vae):
    z = torch.randn(2, 4, 3)
    expected = 0.5 + (GAINS * z) @ vae.decoder.weight.T + OVERALL[:, None] * vae.decoder.bias
    assert_close(vae.x_given(z, S).mean.flatten(2), expected)
    assert_close(vae.decode(z, S).flatten(2), expected)
    assert_close(vae.decode(z), 0.5 + vae.decoder(z))


def test_one_scale_is_the_gain_of_every_unit_and_none_is_a_gain_of_one():
    one, s = model_of(X).scale, S[:, 0]
    assert one.gains(s).equal(s[:, None])
    assert one.overall(s).equal(s)
    assert model_of(X, "vae-normal").scale.gains(None) == 1


def test_new_scales_differ_and_together_vary_about_as_one_would():
    loadings = frozen_model_of(X, scales=4, latents=204).scale.loadings
    assert 0.9 < loadings.square().sum(0).mean() < 1.3
    assert loadings.mean() > 0.45
    assert torch.linalg.matrix_rank(loadings) == 4


def test_the_scales_are_one_event_with_the_prior_for_each(vae):
    assert_close(vae.s_prior().log_prob(S), dist.LogNormal(0.0, 1.0).log_prob(S).sum(1))


def test_a_posterior_sums_several_scales_up_by_their_geometric_mean(vae):
    q = vae.posterior(X[:3], refine=False)
    assert q.s_mean.shape == q.s_std.shape == (3, 2)
    made = ea.Posterior({"z": torch.zeros(4, 3), "s": S}, {}, q.sampler)
    assert_close(made.scale, S.prod(1).sqrt())


def test_several_scales_bring_a_linear_decoder():
    assert ea.build("lognormal-normal", ea.Data(*X.tensor_split(3)), scales=2).architecture.network == "dense"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"network": "conv"}, "need our linear decoder"),
        ({"decoder": nn.Sequential(nn.Linear(1, 12), nn.Unflatten(1, (1, 3, 4)))}, "need our linear decoder"),
        ({"likelihood": "poisson-gain"}, "cannot be gains"),
        ({"latents": 2}, "needs at least 3"),
        ({"model": "vae-normal"}, "has no scale"),
        ({"encoder": "mean-field", "reads_contrast": True}, "one scale"),
        ({"scale_prior": dist.Gamma(torch.ones(3), 1.0)}, r"\(2,\) for the scales"),
    ],
)
def test_what_several_scales_cannot_go_with_is_refused(options, words):
    with pytest.raises(ea.EavaeError, match=words):
        model_of(X, scales=2, **options)
