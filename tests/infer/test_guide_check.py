"""The guide check, on guides whose true coverage is known."""

import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from infer.programs import COVARIANCE, SD, FactorModel, Shifted, X

import pyro_eavae as ea
from pyro_eavae.infer.fullrank import preconditioned
from pyro_eavae.infer.guide_check import check_guide, needs_refining
from pyro_eavae.infer.log_density import LogDensity
from pyro_eavae.infer.mcmc import sample_hmc
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations

FACTOR = torch.linalg.cholesky(COVARIANCE)


def check(z_guide):
    return check_guide(FactorModel(z_guide), Observations(X.repeat(8, 1)))


@pytest.mark.parametrize(
    ("shift", "factor", "passes"),
    [(0, 1, True), (0.2, 0.97, True), (0, 0.8, False), (0, 1.3, False), (0.8, 1, False), (5, 0.1, False)],
)
def test_the_estimate_is_the_true_coverage(shift, factor, passes):
    found = check(lambda mean: dist.MultivariateNormal(mean + shift * FACTOR.sum(1), scale_tril=factor * FACTOR))
    low, high = scipy.stats.norm.cdf(scipy.stats.norm.interval(0.9, shift, factor))
    assert found.coverage["z"] == pytest.approx(high - low, abs=0.005)
    assert found.passed == passes


def test_the_best_mean_field_guide_fails_for_its_missing_correlation():
    sd = torch.linalg.inv(COVARIANCE).diagonal().rsqrt()
    found = check(lambda mean: dist.Normal(mean, sd).to_event(1))
    assert not found.passed
    assert 0.6 < found.coverage["z"] < 2 * scipy.stats.norm.cdf(1.645 * sd / SD).mean() - 1 < 0.8  # it errs low


def test_a_guide_that_is_wrong_for_one_observation_in_seven_fails():
    assert not check(lambda mean: dist.MultivariateNormal(mean + 3 * (mean == mean[0]), COVARIANCE)).passed


def test_what_cannot_be_measured_has_not_passed_and_raises_nothing():
    assert "discrete" in check_guide(Shifted(), Observations(X)).reason
    unmapped, broken = check(lambda mean: dist.StudentT(50.0, mean, SD).to_event(1)), check(lambda _: 1 / 0)
    assert "no known map" in unmapped.reason
    assert "ZeroDivisionError" in broken.reason
    assert not any(
        found.passed for found in (unmapped, broken, check_guide(FactorModel(), Observations(X * torch.inf)))
    )


def test_the_default_patch_model_passes_whatever_the_seed_and_a_convolutional_one_fails(trained, own_run):
    batch, state = trained.load_data().observations("val"), torch.get_rng_state()
    first = check_guide(trained.vae, batch)
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(3)
    assert first.passed
    assert check_guide(trained.vae, batch) == first
    assert not check_guide(own_run.vae, own_run.load_data().observations("val")).passed


def test_few_patches_like_those_of_the_check_are_refined(trained):
    assert needs_refining(trained.vae, trained.load_data().observations("test", slice(500))).float().mean() < 0.05


def test_intervals_hold_on_vectors_unlike_those_on_which_the_guide_passed():
    x = torch.randn(3000, 1).mul(0.7).exp() * torch.randn(3000, 4) @ torch.randn(4, 20) + 0.5 * torch.randn(3000, 20)
    data = ea.Data(*x.split([2500, 400, 100]))
    vae = ea.fit(ea.build("lognormal-normal", data, latents=5), data, detector=False).vae
    assert vae.queries.guide_is_accurate
    moved = data.test + 2 * x.std(0) * (torch.arange(20) == 1)
    strange = torch.cat([moved, 10 * data.test])
    truth = sample_hmc(preconditioned(LogDensity(VectorisedProgram(vae, Observations(strange)))), 4, 40)[0]["s"]

    def coverage(refine):
        low, high = vae.posterior(strange, refine=refine).sample(1000)["s"].quantile(torch.tensor([0.05, 0.95]), dim=0)
        return ((low < truth) & (truth < high)).float().mean((0, 1)).reshape(2, -1).mean(1)

    assert coverage(None) == pytest.approx([0.885, 0.885], abs=0.065)
    assert coverage(False).min() < 0.7
