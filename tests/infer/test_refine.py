"""Refinement, MCMC and log p(x), against closed forms."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from helpers import gaussian_truth, linear_model, scale_mixture_truth
from infer.programs import MARGINAL, SD, WEIGHT, FactorModel, X, exact, true_mean

import pyro_eavae as ea
from pyro_eavae.infer.ais import annealed_weights, held_out
from pyro_eavae.infer.fullrank import preconditioned
from pyro_eavae.infer.log_density import Gaussian, LogDensity
from pyro_eavae.infer.mcmc import sample_hmc, sample_nuts
from pyro_eavae.infer.predictive import replicate
from pyro_eavae.infer.reparam import Reparameterisation
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.models.posterior import posterior
from pyro_eavae.observations import Observations


def wide_linear_model(name, units, **options):
    """12×12 images, and correlated filters that an untrained mean-field guide knows nothing of."""
    x = torch.randn(30, 1, 12, 12)
    latents = units + (not name.startswith("vae"))
    options = {"network": "dense", "encoder": "mean-field", "hidden": (4,), "background": 0.0} | options
    vae = ea.build(name, ea.Data(*x.split(10)), latents=latents, sigma=0.3, **options)
    vae.decoder.load_state_dict({"weight": torch.randn(144, units) / 12, "bias": torch.zeros(144)})
    return vae


def test_a_linear_gaussian_posterior_is_found_exactly_with_its_correlations():
    vae, data = linear_model(orthogonal=False, encoder="mean-field")
    x = data.test[:4]
    mean, covariance, _ = gaussian_truth(vae, x)
    assert (vae.posterior(x, refine=False).z_mean - mean).abs().max() > 0.5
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

    def narrowed(*arguments):
        encoding = encode(*arguments)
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
    monkeypatch.setattr(type(vae.queries), "reparameterisation", lambda _: Reparameterisation)
    assert share_of_the_true_sd().max() < 0.7


def test_refining_does_not_leap_out_of_a_funnel(tiny):
    """Refinement starts from the guide, so it must not end with a lower ELBO."""
    vae = ea.build("gamma-laplace", tiny, latents=4, seed=0)
    run = ea.fit(vae, tiny, steps=2, detector=False, warm_start=False, device="cpu")
    guide = LogDensity(VectorisedProgram(run.vae, Observations(tiny.test[:100])))
    before, after = (each.log_weights(each.draw(256)).mean(0) for each in (guide, preconditioned(guide)))
    assert (after > before - 1).all()


def test_a_corrected_laplace_guide_leaves_log_p_as_it_is():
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
    assert own_run.vae.posterior(x).z_mean.equal(together.z_mean)
    for site in "zs":
        assert ((alone.mean[site] - together.mean[site][1:2]) / alone.std[site]).abs().max() < 0.01
        assert alone.std[site] == pytest.approx(together.std[site][1:2], rel=0.01)
    assert not together.z_mean.equal(own_run.vae.posterior(x, refine=False).z_mean)


def test_refining_is_right_where_gauss_newton_is_not():
    """The latents set the noise and not the mean, so the residuals say nothing of them."""

    class Volatile(FactorModel):
        def likelihood(self, z, x, covariates):
            return dist.Normal(0.0, (z @ self.weight.T / 2).exp())

    grid = torch.cartesian_prod(*[torch.linspace(-5, 5, 201)] * 2)
    log_joint = dist.Normal(0.0, (grid @ WEIGHT.T / 2).exp()).log_prob(X[:, None]).sum(-1) - grid.square().sum(1) / 2
    mean = log_joint.softmax(1) @ grid
    sd = (log_joint.softmax(1) @ grid.square() - mean.square()).sqrt()
    q = posterior(Volatile(), Observations(X))
    assert ((q.z_mean - mean) / sd).abs().max() < 0.15
    assert (q.z_std / sd - 1).abs().max() < 0.12


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kept", [0, 4, 7])
def test_fits_that_were_not_kept_are_made_again(monkeypatch, kept):
    monkeypatch.setattr("pyro_eavae.infer.posterior.MOST_KEPT_VALUES", kept * WEIGHT.shape[1] ** 2)
    q = posterior(FactorModel(lambda mean: exact(mean + 1)), Observations(X))
    assert ((q.sample(2000)["z"].mean(0) - q.z_mean) / SD).abs().max() < 0.1


def test_intervals_of_simulated_neurons_hold_what_hmc_finds():
    stimuli, gain = torch.randint(4, (900,)), torch.randn(900, 1).mul(0.5).exp()
    counts = torch.poisson(gain * (2 + 6 * torch.rand(4, 12))[stimuli])
    splits = {"train": slice(700), "val": slice(700, 800), "test": slice(800, 900)}
    covariates = {name: stimuli[rows] for name, rows in splits.items()}
    data = ea.Data(*(counts[rows] for rows in splits.values()), covariates=covariates)
    vae = ea.build("lognormal-normal", data, likelihood="poisson", latents=4)
    run = ea.fit(vae, data, steps=150, detector=False)
    batch = data.observations("test", slice(40))
    chains, _ = sample_hmc(preconditioned(LogDensity(VectorisedProgram(run.vae, batch))), chains=8, draws=40)
    for site, draws in run.vae.posterior(batch.values, covariates=batch.covariates).sample(1000).items():
        low, high = draws.quantile(torch.tensor([0.05, 0.95]), dim=0)
        assert 0.87 < ((low < chains[site]) & (chains[site] < high)).float().mean() < 0.93


def test_a_refined_posterior_ignores_what_is_masked_and_goes_to_arviz():
    vae, data = linear_model(orthogonal=False)
    x, seen = data.test[:2].clone(), torch.ones(3, 3, dtype=torch.bool)
    seen[0] = False
    x[..., 0, :] = torch.nan
    q = vae.posterior(x, refine=True, mask=seen)
    weight = vae.decoder.weight.detach()[3:]
    covariance = torch.linalg.inv(torch.eye(3) + weight.T @ weight / 0.5**2)
    assert q.z_mean == pytest.approx(x.flatten(1)[:, 3:] @ weight @ covariance / 0.5**2, abs=1e-3)
    groups = ea.to_arviz(vae, x.nan_to_num(9), draws=2000, mask=seen)
    assert np.array_equal(groups["observed_data"]["x"], x, equal_nan=True)
    marginal = dist.MultivariateNormal(torch.zeros(6), weight @ weight.T + 0.5**2 * torch.eye(6))
    assert ea.log_likelihood(vae, x, 2, mask=seen) == pytest.approx(marginal.log_prob(x.flatten(1)[:, 3:]), abs=0.01)
    z = groups["posterior"]["z"]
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
    truth = replicate(VectorisedProgram(vae, vae.queries.blank_observations(12)), 1)
    x = truth.data["x"][0]
    fitted, guide = preconditioned(LogDensity(VectorisedProgram(vae, Observations(x)))), vae.posterior(x, refine=False)
    noise = (truth.latents["z"][0] - guide.z_mean) / guide.z_std
    start = torch.linalg.solve(fitted.gaussian.factor, noise - fitted.gaussian.mean)[None]

    def gap(temperatures):
        betas = np.linspace(0, 1, temperatures + 1).tolist()
        below = annealed_weights(fitted, fitted.draw(4), betas).mean()
        above = -annealed_weights(fitted, start.expand(4, -1, -1), betas[::-1]).mean()
        return float(above - below)

    assert gap(1) > 2
    assert -0.2 < gap(100) < 0.5


def z_and_log_s(draws):
    return torch.cat([draws["z"], draws["s"].log()[..., None]], -1)


def test_hmc_nuts_and_log_p_agree_with_an_exact_scale_mixture():
    vae, data = linear_model("gamma-normal", orthogonal=False)
    x = data.test[:4] * torch.tensor([0.05, 0.5, 1, 3]).reshape(-1, 1, 1, 1)
    mean, sd, evidence = scale_mixture_truth(vae, x)
    chains, _ = sample_hmc(preconditioned(LogDensity(VectorisedProgram(vae, Observations(x)))), chains=64, draws=150)
    draws = {site: values.flatten(0, 1) for site, values in chains.items()}
    many = z_and_log_s(draws)
    assert ((many.mean(0) - mean) / sd).abs().max() < 0.1
    assert (many.std(0) / sd - 1).abs().max() < 0.1
    nuts = z_and_log_s(
        sample_nuts(
            VectorisedProgram(vae, Observations(x[2:3])),
            {site: 1.2 * values[:, 2:3] for site, values in draws.items()},
            300,
        )
    )
    assert ((nuts.mean(0) - many.mean(0)[2]) / sd[2]).abs().max() < 0.35
    assert (nuts.std(0) / many.std(0)[2] - 1).abs().max() < 0.3
    assert ea.log_likelihood(vae, x, 40, 128).double() == pytest.approx(evidence, abs=0.25)


@pytest.mark.parametrize("shift", [0.0, 0.1, 2.0])
def test_log_p_and_the_elbo_match_their_closed_forms_even_from_a_poor_guide(shift):
    program, truth = FactorModel(lambda mean: exact(mean + shift)), MARGINAL.log_prob(X)
    log_p, _, elbo = held_out(program, Observations(X))
    assert abs((log_p - truth).mean()) < 0.1
    kl = torch.distributions.kl_divergence(exact(torch.full((2,), shift)), exact(torch.zeros(2)))
    assert (truth - elbo).mean().item() == pytest.approx(kl.item(), rel=0.05, abs=0.1)
    guide = LogDensity(VectorisedProgram(program, Observations(X)), exact=True)
    plain = guide.log_weights(guide.draw(64)).logsumexp(0) - np.log(64)
    assert ((plain - truth).mean() < -1) == (shift == 2)


class WithAuxiliarySite(FactorModel):
    """As an AutoGuide does, its guide draws a site of its own, and sets z from that."""

    def guide(self, x, mask=None, covariates=None):
        with pyro.plate("data", len(x)):
            z = pyro.sample("drawn", self.z_guide(true_mean(x)), infer={"is_auxiliary": True})
            pyro.sample("z", dist.Delta(z, event_dim=1))


@pytest.mark.parametrize("kind", [FactorModel, WithAuxiliarySite])
@pytest.mark.parametrize("family", [dist.Normal, partial(dist.StudentT, 9.0)], ids=["mapped", "unmapped"])
def test_importance_weights_are_those_of_the_guides_own_draws(kind, family):
    program = kind(lambda mean: family(mean, 1.2 * SD).to_event(1))
    guide = LogDensity(VectorisedProgram(program, Observations(X)), exact=True)
    log_p = guide.log_weights(guide.draw(20_000)).logsumexp(0) - np.log(20_000)
    assert log_p == pytest.approx(MARGINAL.log_prob(X), abs=0.05)
    assert guide.latents(guide.draw(20_000))["z"].mean(0) == pytest.approx(true_mean(X), abs=0.03)


def test_log_p_does_not_depend_on_the_chunks_and_its_errors_are_independent(request):
    vae = wide_linear_model("gamma-laplace", 8)
    x = vae.sample(1, noise=True).expand(24, -1, -1, -1)
    together = ea.evidence(vae, x, temperatures=3)
    spread = together.log_likelihood.std().item()  # by which other random draws would move an estimate
    assert spread > 0.3 * together.error.mean()
    request.getfixturevalue("small_chunks")
    apart = ea.log_likelihood(vae, x[:3], temperatures=3)
    assert apart == pytest.approx(together.log_likelihood[:3], abs=spread / 10)


def test_each_rows_noise_is_standard_normal_and_uncorrelated_with_the_others():
    noise = VectorisedProgram(FactorModel(), Observations(X)).normal(10_000, 2).flatten(1)
    assert noise.T.cov() == pytest.approx(torch.eye(14), abs=0.05)
    assert scipy.stats.kstest(noise[:, 5], "norm").pvalue > 0.01


def test_the_volume_of_large_gaussians_is_right_on_two_threads():
    factor = torch.eye(162) + 0.03 * torch.randn(8, 162, 162)
    torch.set_num_threads(2)
    try:
        found = Gaussian(torch.zeros(8, 162), factor).log_volume()
    finally:
        torch.set_num_threads(1)
    assert found == pytest.approx(np.linalg.slogdet(factor.double().numpy())[1], abs=1e-3)
