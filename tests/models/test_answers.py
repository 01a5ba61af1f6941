"""What `posterior`, `decode`, `sample` and `impute` answer, for weights that are known."""

import pytest
import torch
from models.untrained import assert_close, frozen_model_of

import pyro_eavae as ea
from pyro_eavae.models.posterior import summarise_guide

X = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
OPTIONS = {"sigma": 0.3, "background": 0.7}


@pytest.mark.parametrize("changed", ["x", "covariates"])
def test_a_posterior_never_draws_for_other_data_than_it_was_made_for(changed):
    vae = frozen_model_of(X, covariates=X[:, :2].clone())
    given = {"x": X[:3].clone(), "mask": X[:3] < 1, "covariates": X[3:6, :2].clone()}
    q = vae.posterior(**given, refine=False)
    q.sample()
    given[changed].copy_(given[changed].flip(0))
    with pytest.raises(ea.EavaeError, match="have changed"):
        q.sample()


def test_a_posterior_keeps_the_mask_that_it_was_made_with():
    seen = X[:3] < 1
    q, draws = frozen_model_of(X).posterior(X[:3], mask=seen, refine=False), []
    for _ in range(2):
        torch.manual_seed(1)
        draws.append(q.sample(2))
        seen.logical_not_()
    torch.testing.assert_close(*draws)


def test_a_posterior_draws_once_by_default_and_never_less():
    q = frozen_model_of(X).posterior(X[:3], refine=False)
    assert q.sample()["z"].shape == (1, 3, 2)
    assert q.scale.equal(q.s_mean)
    with pytest.raises(ea.EavaeError, match="at least 1"):
        q.sample(0)


def test_a_plain_vae_is_the_case_that_s_is_exactly_one():
    q = frozen_model_of(X, "vae-normal").posterior(X[:2], refine=False)
    assert (q.s_mean.tolist(), q.s_std.tolist(), q.scale.tolist()) == ([1, 1], [0, 0], [1, 1])


def test_decode_broadcasts_z_and_s_and_takes_s_as_one_by_default():
    vae, z, s = frozen_model_of(X, **OPTIONS), torch.randn(4, 2), torch.tensor([[0.5], [2], [3]])
    assert_close(vae.decode(z), 0.7 + vae.decoder(z))
    assert_close(vae.decode(z, s), 0.7 + s[..., None] * vae.decoder(z))
    assert (vae.decode(z, s).shape, vae.decode(z[0]).shape, vae.decode(z[:0]).shape) == ((3, 4, 5), (5,), (0, 5))


def test_decode_has_gradients_if_either_of_its_inputs_asks_unless_they_are_switched_off():
    vae = frozen_model_of(X)
    for of_z in (False, True):
        z, s = torch.randn(4, 2, requires_grad=of_z), torch.ones(4, requires_grad=not of_z)
        assert vae.decode(z, s).requires_grad
        with torch.no_grad():
            assert not vae.decode(z, s).requires_grad


def test_sample_adds_the_noise_only_when_it_is_asked_to():
    vae = frozen_model_of(X, **OPTIONS)
    for weight in vae.decoder.parameters():
        weight.zero_()
    assert_close(vae.sample(3), 0.7)
    assert_close((vae.sample(1000, noise=True) - 0.7).std(), 0.3, rtol=0.05)


def test_impute_and_reconstruct_follow_the_mask_and_the_covariates():
    classes = torch.arange(40) % 2
    x = X + 50 * classes[:, None]
    vae, seen = frozen_model_of(x, "vae-normal", classes, sigma=0.3, background=0.0), torch.arange(5) < 3
    vae.decoder.weight.zero_(), vae.decoder.bias.zero_()
    known = {"mask": seen, "covariates": classes[1:3], "refine": False}
    draws = vae.impute(x[:2], count=7, **known)
    assert draws[..., :3].equal(x[:2, :3].expand(7, 2, 3))
    for filled in (draws.mean(0), vae.reconstruct(x[:2], **known)):
        assert_close(filled[:, 3:], [[50], [0]], atol=1)


def test_a_summary_of_the_guide_has_an_elbo_only_on_request():
    vae = frozen_model_of(X)
    q, reconstruction, elbo = summarise_guide(vae, vae.queries.observations(X[:3]))
    assert_close(reconstruction, vae.decode(q.z_mean, q.s_mean))
    assert elbo.isnan().all()
    assert_close(q.sample(2000)["z"].mean(0), q.z_mean, atol=0.1)
