"""Refinement and log p(x), against closed forms."""

import numpy as np
import pytest
import torch
from helpers import gaussian_truth, linear_model, scale_mixture_truth

import pyro_eavae as ea
from pyro_eavae.checks.evidence import annealed_weights
from pyro_eavae.checks.whitened import Whitened
from pyro_eavae.models.draws import replicate
from pyro_eavae.models.program import Program
from pyro_eavae.models.straightened import Bends
from pyro_eavae.models.target import Target


def wide_linear_model(name, units, **options):
    """12×12 images, and correlated filters that an untrained mean-field guide knows nothing of."""
    x = torch.randn(20, 1, 12, 12)
    latents = units + (not name.startswith("vae"))
    options = {"network": "dense", "encoder": "mean-field", "hidden": (4,), "background": 0.0} | options
    vae = ea.build(name, ea.Data(x, x[:10], x[10:]), latents=latents, sigma=0.3, **options)
    vae.decoder.load_state_dict({"weight": torch.randn(144, units) / 12, "bias": torch.zeros(144)})
    return vae


def test_a_linear_gaussian_posterior_is_found_exactly_with_its_correlations():
    vae, data = linear_model(orthogonal=False, encoder="mean-field")
    x = data.test[:4]
    mean, covariance, _ = gaussian_truth(vae, x)
    assert (vae.posterior(x).z_mean - mean).abs().max() > 0.5
    q = vae.posterior(x, refine=True)
    assert q.z_mean == pytest.approx(mean, abs=1e-3)
    assert q.z_std == pytest.approx(covariance.diagonal().sqrt().expand(4, -1), rel=1e-2)
    assert q.sample(20_000)["z"][:, 0].T.cov() == pytest.approx(covariance, abs=0.02)


def test_the_scale_is_refined_together_with_z():
    vae = wide_linear_model("lognormal-normal", 40)
    x = vae.decode(torch.randn(3, 40), torch.tensor([0.7, 2, 5])) + 0.3 * torch.randn(3, 1, 12, 12)
    mean, sd, _ = scale_mixture_truth(vae, x)
    draws = vae.posterior(x, refine=True).sample(4000)
    found = torch.cat([draws["z"], draws["s"].log()[..., None]], -1)
    assert ((found.mean(0) - mean) / sd).abs().max() < 0.8
    assert (found.std(0) / sd).median() == pytest.approx(1, abs=0.1)
    size_of_z = draws["z"][:, -1].norm(dim=-1)
    assert np.corrcoef(size_of_z, draws["s"][:, -1])[0, 1] < -0.8


def sure_of_itself(vae):
    """As a trained mean-field guide is on a clear image."""
    encode = vae.encoder.forward

    def narrowed(x, mask=None):
        encoding = encode(x, mask)
        z = encoding.z(None).base_dist
        return encoding._replace(z=lambda _: type(z)(z.loc, 0.1 * z.scale).to_event(1))

    vae.encoder.forward = narrowed
    return vae


def test_refining_follows_the_curved_ridge_of_a_clear_image(monkeypatch):
    vae = sure_of_itself(wide_linear_model("lognormal-normal", 40))
    x = vae.decode(torch.randn(2, 40), torch.tensor([8.0, 12])) + 0.3 * torch.randn(2, 1, 12, 12)
    true_sd = scale_mixture_truth(vae, x)[1][:, -1]

    def share_of_the_true_sd():
        return vae.posterior(x, refine=True).sample(4000)["s"].log().std(0) / true_sd

    assert share_of_the_true_sd() == pytest.approx([1, 1], abs=0.15)
    monkeypatch.setattr(Bends, "of", lambda _: None)
    assert share_of_the_true_sd().max() < 0.7


def test_a_straightened_laplace_guide_leaves_log_p_as_it_is():
    vae, data = linear_model("gamma-laplace", encoder="mean-field")
    x, count = data.test[:3], 400_000
    s, z = vae.scale_prior.sample((count, 1)), vae.latent_prior.sample((count, 1, 3))
    by_brute_force = vae.x_given(z, s).log_prob(x).detach().logsumexp(0) - np.log(count)
    assert ea.log_likelihood(sure_of_itself(vae), x, 30, 64) == pytest.approx(by_brute_force, abs=0.15)


def test_refining_depends_on_neither_chance_nor_the_batch(own_run):
    x = own_run.load_data().test[:3]
    together = own_run.vae.posterior(x, refine=True)
    torch.manual_seed(5)
    alone = own_run.vae.posterior(x[1:2].numpy().astype("f8"), refine=True)
    assert all(vars(together)[name][1:2].equal(moment) for name, moment in vars(alone).items())
    assert not together.z_mean.equal(own_run.vae.posterior(x).z_mean)


def test_a_refined_posterior_ignores_what_is_masked_and_goes_to_arviz():
    vae, data = linear_model(orthogonal=False)
    x, seen = data.test[:2].clone(), torch.ones(3, 3, dtype=torch.bool)
    seen[0] = False
    x[..., 0, :] = torch.nan
    q = vae.posterior(x, refine=True, mask=seen)
    weight = vae.decoder.weight.detach()[3:]
    covariance = torch.linalg.inv(torch.eye(3) + weight.T @ weight / 0.5**2)
    assert q.z_mean == pytest.approx(x.flatten(1)[:, 3:] @ weight @ covariance / 0.5**2, abs=1e-3)
    z = ea.to_arviz(vae, x, draws=2000, refine=True, mask=seen)["posterior"]["z"]
    assert z.std(("chain", "draw")).values[0] == pytest.approx(covariance.diagonal().sqrt(), rel=0.06)


@pytest.mark.parametrize("name", ["vae-normal", "lognormal-normal"])
def test_log_p_matches_the_closed_form_in_over_a_hundred_dimensions(name):
    vae = wide_linear_model(name, 120)
    x = vae.sample(3, noise=True)
    exact = scale_mixture_truth(vae, x)[2] if vae.scale.count else gaussian_truth(vae, x)[2]
    found = ea.evidence(vae, x.double().numpy())
    assert found.log_likelihood == pytest.approx(exact, abs=0.5 if vae.scale.count else 0.02)
    assert ((found.log_likelihood - exact).abs() < 4 * found.error + 0.02).all()


def test_the_stated_error_grows_when_annealing_is_cut_short():
    vae = wide_linear_model("gamma-laplace", 30)
    x = vae.sample(8, noise=True)
    hasty, careful = ea.evidence(vae, x, temperatures=1), ea.evidence(vae, x, temperatures=60)
    assert careful.error.mean() < 0.5 * hasty.error.mean()
    assert (hasty.log_likelihood - careful.log_likelihood).abs().mean() < 2 * hasty.error.mean()


@torch.no_grad()
def test_forward_and_reverse_annealing_close_in_on_images_drawn_from_the_model():
    """The latents that made an image are an exact draw from its posterior, so the reverse run bounds from above."""
    vae = wide_linear_model("vae-laplace", 100, latent_guide="normal")
    truth = replicate(Program(vae, torch.zeros(12, 1, 12, 12)), 1)
    x = truth.images[0]
    posterior, guide = Whitened.fitted(Target(vae, x)), vae.posterior(x)
    noise = (truth.latents["z"][0] - guide.z_mean) / guide.z_std
    start = torch.linalg.solve(posterior.gaussian.factor, noise - posterior.gaussian.mean)[None]

    def gap(temperatures):
        heats = np.linspace(0, 1, temperatures + 1).tolist()
        below = annealed_weights(posterior, posterior.draw(4), heats).mean()
        above = -annealed_weights(posterior, start.expand(4, -1, -1), heats[::-1]).mean()
        return float(above - below)

    assert gap(1) > 2
    assert -0.2 < gap(100) < 0.5
