import math

import pyro.distributions as dist
import pytest
import torch
from helpers import TINY, gaussian_truth, linear_model, same_weights

import pyro_eavae as ea
from pyro_eavae.distributions.summaries import prior_variance
from pyro_eavae.models.guides.families import LATENT_FAMILIES, latent_family_for
from pyro_eavae.models.priors import PriorSpec, parse_prior

SAMPLED = "no closed form"
pytestmark = pytest.mark.filterwarnings(f"ignore:.*{SAMPLED}")


class Mine(dist.Weibull):
    pass


@pytest.mark.parametrize(
    ("argument", "prior"),
    [
        ("scale_prior", dist.Weibull(1.0, 1.5)),
        ("scale_prior", dist.HalfCauchy(1.0)),
        ("scale_prior", dist.HalfNormal(1.0)),
        ("scale_prior", dist.InverseGamma(3.0, 2.0)),
        ("scale_prior", dist.Exponential(0.7)),
        ("latent_prior", dist.StudentT(3.0)),
        ("latent_prior", dist.Gumbel(0.0, 1.0)),
        ("latent_prior", dist.Cauchy(0.0, 0.3)),
    ],
    ids=str,
)
def test_any_prior_trains_saves_and_loads(tiny, argument, prior):
    vae = ea.build("gamma-laplace", tiny, **{argument: prior})
    run = ea.fit(vae, tiny, steps=30, check_every=5, batch_size=64, warm_start=False, out="run", device="cpu")
    assert run.metrics["val_loss"].iloc[-1] < run.metrics["val_loss"].iloc[0]
    loaded, value = ea.load("run"), torch.tensor([0.3, 2.0])
    assert type(getattr(loaded.vae, argument)) is type(prior)
    assert getattr(loaded.vae, argument).log_prob(value).equal(prior.log_prob(value))
    assert same_weights(loaded.vae, vae)
    assert type(prior).__name__ in loaded.name


@pytest.mark.parametrize(
    "prior",
    [dist.Gumbel(0.0, 1.0), dist.StudentT(3.0), dist.Logistic(0.0, 1.0), dist.AsymmetricLaplace(0.0, 1.0, 2.0)],
    ids=str,
)
def test_a_wide_default_guide_has_a_finite_kl_to_its_prior(prior):
    guide = LATENT_FAMILIES[latent_family_for(prior)].make(torch.tensor(0.0).double(), torch.tensor(2.0).double())
    far_out = torch.tensor([-200.0, 200.0]).double()
    integrand = guide.log_prob(far_out).exp() * (guide.log_prob(far_out) - prior.log_prob(far_out))
    assert integrand.abs().max() < 1e-20


def test_a_sampled_kl_is_announced_once(tiny, recwarn):
    ea.fit(ea.build("gamma-laplace", tiny, scale_prior=dist.Weibull(1.0, 1.5)), tiny, steps=3, out="run")
    ea.load("run")
    assert sum(SAMPLED in str(warning.message) for warning in recwarn) == 1


def test_the_guide_family_can_be_overridden(tiny):
    vae = ea.build("gamma-laplace", tiny, scale_guide="lognormal", latent_guide="normal")
    encoding = vae.encode(tiny.test[:2])
    assert isinstance(vae.s_guide(encoding), dist.LogNormal)
    assert isinstance(vae.z_guide(encoding, torch.ones(2)).base_dist, dist.Normal)


@pytest.mark.parametrize(
    ("argument", "prior", "words"),
    [
        ("scale_prior", dist.Normal(0.0, 1.0), "Normal cannot be the scale prior.*positive"),
        ("scale_prior", dist.Beta(2.0, 2.0), "Beta cannot"),
        ("scale_prior", dist.Pareto(1.0, 2.0), "Pareto cannot"),
        ("scale_prior", dist.Poisson(1.0), "Poisson cannot"),
        ("scale_prior", dist.Gamma(torch.ones(3), 1.0), "scalar"),
        ("scale_prior", torch.distributions.Gamma(1.0, 1.0), "pyro.distributions"),
        ("latent_prior", dist.Gamma(1.0, 1.0), "Gamma cannot be the latent prior.*real"),
        ("latent_prior", dist.VonMises(0.0, 1.0), "VonMises cannot"),
    ],
)
def test_an_unfit_prior_is_refused_by_name(tiny, argument, prior, words):
    with pytest.raises(ValueError, match=words):
        ea.build("gamma-laplace", tiny, **{argument: prior})


def test_an_own_class_is_passed_again_at_load(tiny):
    ea.fit(ea.build("gamma-laplace", tiny, scale_prior=Mine(1.0, 2.0)), tiny, steps=3, out="run")
    with pytest.raises(ea.EavaeError, match="your own class, Mine"):
        ea.load("run")
    with pytest.raises(ea.EavaeError, match=r"not Mine\(1, 3\)"):
        ea.load("run", into=ea.build("gamma-laplace", tiny, scale_prior=Mine(1.0, 3.0)))
    same = ea.build("gamma-laplace", tiny, scale_prior=Mine(1.0, 2.0))
    assert isinstance(ea.load("run", into=same).vae.scale_prior, Mine)


def test_a_prior_without_variance_gets_a_report(cli):
    assert prior_variance(dist.Cauchy(0.0, 1.0)) == (pytest.approx((2 / 1.349) ** 2, rel=0.05), False)
    output = cli("svi", *TINY, "--steps", 30, "--latent-prior", "StudentT(df=1.5)", "--scale-prior", "HalfCauchy(1)")
    assert "prior has no variance" in output
    assert math.isfinite(float(output.split("noise variance is ")[1].split()[0]))


@pytest.mark.parametrize(
    "text", ["Weibull(1, 1.5)", " Weibull( scale=1 , concentration = 15e-1 ) ", "Weibull(1, concentration=1.5)"]
)
def test_priors_are_parsed(text):
    assert PriorSpec.of(parse_prior(text)) == PriorSpec(name="Weibull", parameters={"scale": 1, "concentration": 1.5})


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').mkdir('ran')",
        "Gamma(open('ran', 'w'), 1)",
        "Gamma(1)",
        "Gamma(-1, 1)",
        "Gamma(nan, 1)",
        "kl_divergence(1, 2)",
        "",
    ],
)
def test_other_text_is_refused_and_never_run(text, tmp_path):
    with pytest.raises(ea.EavaeError):
        parse_prior(text)
    assert not (tmp_path / "ran").exists()


def test_the_conditional_guide_allows_for_a_prior_off_zero():
    vae, data = linear_model(latent_prior=dist.Normal(2.0, 1.0))
    shifted = data.test - vae.decode(torch.full((3,), 2.0))
    assert vae.posterior(data.test, refine=False).z_mean.numpy() == pytest.approx(
        2 + gaussian_truth(vae, shifted)[0].numpy(), abs=1e-4
    )
