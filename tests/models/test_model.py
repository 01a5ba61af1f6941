import copy
import gc
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.integrate
import scipy.stats
import torch
from helpers import LATENTS, SCALES, gaussian_truth, linear_model, random_data, same_weights
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO

import pyro_eavae as ea
from pyro_eavae.infer.elbo import fixed_elbo, loss_terms
from pyro_eavae.infer.predictive import guide_draws
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.models.decoders import Upsample
from pyro_eavae.models.validate import sampled_kl_sites


def laplace_kl(loc, scale, prior_scale):
    return (prior_scale / scale).log() - 1 + (loc.abs() + scale * torch.exp(-loc.abs() / scale)) / prior_scale


def normal_kl(loc, scale):
    return (scale**2 + loc**2 - 1) / 2 - scale.log()


def gamma_kl(shape, rate):
    """To Gamma(2, √2), whose log Γ(2) is 0."""
    return (shape - 2) * shape.digamma() - shape.lgamma() + 2 * (rate / 2**0.5).log() + shape * (2**0.5 - rate) / rate


@pytest.mark.parametrize("network", ["dense", "conv"])
@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
@pytest.mark.parametrize("latent", LATENTS)
@pytest.mark.parametrize("scale", SCALES)
def test_loss_is_the_papers_formula(scale, latent, likelihood, network):
    data = random_data((1, 8, 8))
    noise = {"sigma": 0.3} if likelihood == "normal" else {}
    vae = ea.build(
        f"{scale}-{latent}", data, network=network, likelihood=likelihood, latents=4, latent_guide=latent, **noise
    )
    x, beta_z, beta_s = data.train[:5], 0.7, 2.5
    torch.manual_seed(1)
    sites = poutine.trace(vae.guide).get_trace(x).nodes
    q_z, q_s = sites["z"]["fn"].base_dist, sites.get("s", {}).get("fn")
    signal = vae.decoder(sites["z"]["value"]) * (1 if q_s is None else sites["s"]["value"].reshape(-1, 1, 1, 1))
    if likelihood == "normal":
        error = (x - 0.5 - signal) ** 2 / (2 * 0.3**2) + math.log(0.3 * math.sqrt(2 * math.pi))
    else:
        error = -x * signal.sigmoid().log() - (1 - x) * (-signal).sigmoid().log()
    kl_z = laplace_kl(q_z.loc, q_z.scale, 0.5**0.5) if latent == "laplace" else normal_kl(q_z.loc, q_z.scale)
    kl_s = {
        "gamma": lambda: gamma_kl(q_s.concentration, q_s.rate),
        "lognormal": lambda: normal_kl(q_s.loc, q_s.scale),
        "softlaplace": lambda: laplace_kl(q_s.loc, q_s.scale, 1.0),
        "vae": lambda: torch.zeros(1),
    }[scale]()
    by_hand = (error.sum() + beta_z * kl_z.sum() + beta_s * kl_s.sum()).item()

    torch.manual_seed(1)
    assert TraceMeanField_ELBO().loss(vae.model, vae.guide, x, beta_z, beta_s) == pytest.approx(by_hand, rel=1e-5)
    torch.manual_seed(1)
    assert sum(term.sum() for term in loss_terms(vae, x, beta_z, beta_s).values()).item() == pytest.approx(
        by_hand, rel=1e-5
    )
    assert sampled_kl_sites(vae, vae.queries.observations(x)) == []


@pytest.mark.parametrize("encoder", ["conditional", "mean-field"])
def test_a_linear_gaussian_model_recovers_its_exact_posterior(encoder):
    vae, data = linear_model(encoder=encoder, hidden=(32,))
    vae.decoder.requires_grad_(False)
    ea.fit(vae, data, steps=1200, batch_size=256, learning_rate=1e-2, warm_start=False, device="cpu")
    mean, covariance, _ = gaussian_truth(vae, data.test)
    q = vae.posterior(data.test, refine=False)
    assert (q.z_mean - mean).square().mean().sqrt() < 0.05
    assert (q.z_std / covariance.diagonal().sqrt() - 1).abs().mean() < 0.05


@pytest.mark.parametrize(
    "elbo", [TraceMeanField_ELBO(), Trace_ELBO(num_particles=2, vectorize_particles=True, max_plate_nesting=1)]
)
@pytest.mark.parametrize("network", ["dense", "conv"])
def test_stock_svi_trains_every_weight(tiny, network, elbo):
    vae, x = ea.build("gamma-laplace", tiny, network=network), tiny.train[:50]
    before = copy.deepcopy(vae)
    svi = SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": 3e-3}), elbo)
    losses = [svi.step(x) for _ in range(40)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    assert not any(old.equal(new) for old, new in zip(before.parameters(), vae.parameters()))


def test_models_in_one_process_do_not_disturb_each_other(tiny):
    first, second = ea.build("gamma-laplace", tiny), ea.build("gamma-laplace", tiny)
    untrained = ea.build("gamma-laplace", tiny)
    for vae in (first, second, copy.deepcopy(untrained)):
        assert same_weights(vae, untrained)
        torch.manual_seed(0)
        SVI(vae.model, vae.guide, pyro.optim.Adam({}), TraceMeanField_ELBO()).step(tiny.train[:9])
        assert not same_weights(vae, untrained)
        assert same_weights(vae, first)


def test_a_dropped_model_leaves_the_parameter_store(tiny):
    vae = ea.build("gamma-laplace", tiny)
    name = pyro.get_param_store().param_name(vae.decoder.weight).partition("$$$")[0]
    assert any(key.startswith(name) for key in dict(pyro.get_param_store().items()))
    del vae
    gc.collect()
    ea.build("vae-normal", tiny)
    assert not any(key.startswith(name) for key in dict(pyro.get_param_store().items()))


@pytest.mark.parametrize(("name", "sites"), [("gamma-laplace", ["s", "z", "x"]), ("vae-normal", ["z", "x"])])
def test_sites_and_plate(tiny, name, sites):
    vae, x = ea.build(name, tiny), tiny.test[:5]
    trace = poutine.util.prune_subsample_sites(poutine.trace(vae.model).get_trace(x))
    samples = [site for site in trace.nodes.values() if site["type"] == "sample"]
    assert [site["name"] for site in samples] == sites
    assert all([frame.name for frame in site["cond_indep_stack"]] == ["images"] for site in samples)
    assert all(site["fn"].batch_shape == (5,) and site["scale"] == 1 for site in samples)
    assert "images" in pyro.render_model(vae.model, model_args=(x,)).source


@pytest.mark.parametrize("name", ["gamma-laplace", "lognormal-normal", "softlaplace-laplace", "vae-laplace"])
def test_posterior_gives_the_guides_marginal_moments(tiny, name):
    vae, x = ea.build(name, tiny), tiny.test[:5]
    q, draws = vae.posterior(x, refine=False), guide_draws(VectorisedProgram(vae, vae.queries.observations(x)), 40_000)
    for site, values in draws.items():
        mean, sd = getattr(q, f"{site}_mean"), getattr(q, f"{site}_std")
        assert ((values.mean(0) - mean) / sd).abs().max() < 0.03
        assert (values.std(0) / sd - 1).abs().max() < 0.04
    assert q.width.equal(vae.posterior(x, refine=False).z_std.mean(1))


def test_softplus_moments_match_numerical_integration(tiny):
    vae, x = ea.build("softplus-laplace-laplace", tiny), tiny.test[:1]
    guide, q = vae.s_guide(vae.encode(x)), vae.posterior(x, refine=False)
    base = scipy.stats.laplace(guide.loc.item(), guide.scale.item())
    mean, square = (scipy.integrate.quad(lambda u, k=k: np.logaddexp(0, base.ppf(u)) ** k, 0, 1)[0] for k in (1, 2))
    assert (q.s_mean.item(), q.s_std.item()) == pytest.approx((mean, math.sqrt(square - mean**2)), rel=2e-3)


def test_the_fixed_elbo_approaches_the_exact_one():
    vae, data = linear_model()  # whose untrained conditional guide is nearly exact
    x = data.test[:7]
    assert fixed_elbo(VectorisedProgram(vae, vae.queries.observations(x)), 400).double() == pytest.approx(
        gaussian_truth(vae, x)[2], abs=0.05
    )


@pytest.mark.parametrize("model", ["gamma-laplace", "softlaplace-normal"])
def test_the_fixed_elbo_approaches_pyros(tiny, model):
    vae, x = ea.build(model, tiny), tiny.test[:1]
    sampled = -TraceMeanField_ELBO().loss(vae.model, vae.guide, x.expand(40_000, -1, -1, -1)) / 40_000
    assert fixed_elbo(VectorisedProgram(vae, vae.queries.observations(x)), 4000).item() == pytest.approx(
        sampled, rel=0.005
    )


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_upsampling_is_a_transposed_convolution(channels):
    layer, x = Upsample(5, channels), torch.randn(2, 5, 3, 7)
    torch.testing.assert_close(layer(x), torch.conv_transpose2d(x, layer.weight, layer.bias, stride=2, padding=1))


def test_priors_follow_the_models_precision(tiny):
    vae = ea.build("softlaplace-laplace", tiny).double()
    assert vae.scale_prior.sample().dtype == vae.latent_prior.sample().dtype == torch.float64
    assert ea.build("softlaplace-laplace", tiny).scale_prior.sample().dtype == torch.float32


def test_wrong_names_and_shapes_are_explained(tiny):
    with pytest.raises(ea.EavaeError, match="gamma-laplace, gamma-normal.*vae-normal"):
        ea.build("gama-laplace", tiny)
    with pytest.raises(ea.EavaeError, match=r"takes images \(N, 1, 6, 6\)"):
        ea.build("gamma-laplace", tiny).posterior(torch.zeros(3, 1, 7, 7), refine=False)


@pytest.mark.parametrize("count", [0, -1])
@pytest.mark.parametrize("mask", [None, torch.arange(6) < 4])
def test_impute_needs_at_least_one_draw(tiny, mask, count):
    with pytest.raises(ea.EavaeError, match=f"at least 1, and it is {count}") as raised:
        ea.build("gamma-laplace", tiny).impute(tiny.test[:2], mask, count, refine=False)
    assert isinstance(raised.value, ValueError)


def test_an_epoch_counts_a_global_site_once(tiny):
    vae = ea.build("gamma-laplace", tiny, latents=3)

    def weight_in(batch):
        with poutine.trace() as tracer, vae.once_per_data_set(batch):
            pyro.sample("shared", dist.Normal(0.0, 1.0))
        return tracer.trace.nodes["shared"]["scale"]

    assert sum(map(weight_in, tiny.train.split(96))) == pytest.approx(1)


@pytest.mark.parametrize("s", [0.2, 3.0])
def test_a_new_conditional_guide_is_exact_for_orthogonal_filters(s):
    vae, data = linear_model("gamma-normal")
    x = data.test[:5]
    guide, (mean, covariance, _) = vae.z_guide(vae.encode(x), torch.full((5,), s)), gaussian_truth(vae, x, s)
    torch.testing.assert_close(guide.mean.double(), mean, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(guide.variance[0].double(), covariance.diag(), rtol=1e-3, atol=1e-4)
