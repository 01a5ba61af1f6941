"""Each stage of refinement by itself, and the density that it fits, on posteriors in closed form."""

from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from infer.programs import COVARIANCE, MARGINAL, SD, SIGMA, WEIGHT, FactorModel, Labelled, Shifted, X, exact, true_mean

import pyro_eavae as ea
from pyro_eavae.distributions.student_t import DiagonalStudentT
from pyro_eavae.infer import fullrank
from pyro_eavae.infer.fullrank import fit_gaussian, preconditioned
from pyro_eavae.infer.log_density import Gaussian, LogDensity
from pyro_eavae.infer.posterior import posterior
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations

BATCH = Observations(X)


def program(batch=BATCH, sd=1.0, model=FactorModel):
    """Its guide is centred on 0, so z is the noise times `sd`."""
    return VectorisedProgram(model(lambda mean: dist.Normal(torch.zeros_like(mean), sd).to_event(1)), batch)


def assert_is_the_posterior(fit, mean, covariance, sd=1.0, tolerance=0.01):
    assert ((sd * fit.mean - mean) / SD).abs().max() < tolerance
    assert (sd**2 * fit.factor @ fit.factor.mT - covariance).abs().max() < tolerance * covariance.max()


def test_the_density_behind_a_gaussian_has_its_volume_and_its_gradient():
    gaussian = Gaussian(torch.randn(7, 2), torch.randn(7, 2, 2))
    density, white = LogDensity(program(), gaussian=gaussian), torch.randn(3, 7, 2, requires_grad=True)
    z = gaussian.mean + (gaussian.factor @ white[..., None])[..., 0]
    value = MARGINAL.log_prob(X) + exact(true_mean(X)).log_prob(z) + gaussian.factor.det().abs().log()
    close = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(density.with_gradient(white), (value, *torch.autograd.grad(value.sum(), white)), **close)
    torch.testing.assert_close(density.log_weights(white), value - dist.Normal(0, 1).log_prob(white).sum(-1), **close)
    torch.testing.assert_close(density.latents(white)["z"], z)


def test_the_linearised_density_is_the_density_with_every_observed_site():
    density = LogDensity(program(Observations(X, covariates=X[:, :1]), model=Labelled))
    noise = torch.randn(3, 7, 2)
    torch.testing.assert_close(density.with_linearisation(noise)[0], density.with_gradient(noise)[0])


class Joint(FactorModel):
    """Its noise is a distribution of whole rows, and all but Normal."""

    def model(self, x):
        with pyro.plate("data", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("x", DiagonalStudentT(torch.tensor(1e6), z @ WEIGHT.T, torch.full((5,), SIGMA)), obs=x)


@pytest.mark.parametrize(("model", "seen"), [(FactorModel, 5), (FactorModel, 3), (Joint, 5)])
def test_gauss_newton_alone_solves_a_linear_model_and_is_announced_as_rough(monkeypatch, model, seen):
    monkeypatch.setattr(fullrank, "MOST_EPOCHS", 0)
    batch = BATCH if seen == 5 else Observations(X, (torch.arange(5) < seen).expand(7, 5))
    with pytest.warns(ea.EavaeWarning, match="did not converge for 7 of 7"):
        fit = fit_gaussian(LogDensity(program(batch, 2.0, model)))
    covariance = (torch.eye(2) + WEIGHT[:seen].T @ WEIGHT[:seen] / SIGMA**2).inverse()
    assert_is_the_posterior(fit, X[:, :seen] @ WEIGHT[:seen] @ covariance / SIGMA**2, covariance, 2.0)


@pytest.mark.parametrize(("sd", "stage"), [(0.001, "MOST_EPOCHS"), (0.2, "MOST_ITERATIONS")])
def test_either_stage_widens_a_guide_that_is_too_narrow(monkeypatch, sd, stage):
    monkeypatch.setattr(fullrank, stage, 0)
    x = X * (torch.arange(7) > 0)[:, None]  # the guide of the first row has the right mean
    with pytest.warns(ea.EavaeWarning) if stage == "MOST_EPOCHS" else nullcontext():
        fit = fit_gaussian(LogDensity(program(Observations(x), sd)))
    assert_is_the_posterior(fit, true_mean(x), COVARIANCE, sd, tolerance=0.1)


def test_gauss_newton_takes_back_a_step_that_overshoots_and_tries_a_shorter_one(monkeypatch):
    class Curved(FactorModel):
        def likelihood(self, z, x, covariates):
            return dist.Normal(z[..., [0, 0, 0, 1, 1]].exp(), SIGMA)

    monkeypatch.setattr(fullrank, "MOST_EPOCHS", 0)
    z = torch.tensor([[2.5, 2.0], [2.2, 2.6]])
    with pytest.warns(ea.EavaeWarning):
        fit = fit_gaussian(LogDensity(program(Observations(z[:, [0, 0, 0, 1, 1]].exp()), 0.1, Curved)))
    assert 0.1 * fit.mean == pytest.approx(z, abs=0.15)


def test_a_row_without_a_density_gets_no_answer_and_spoils_no_other():
    x = X.clone()
    x[2] = 1e30
    fit, others = fit_gaussian(LogDensity(program(Observations(x)))), torch.arange(7) != 2
    assert fit.mean[2].isnan().all()
    assert_is_the_posterior(Gaussian(fit.mean[others], fit.factor[others]), true_mean(X)[others], COVARIANCE)


def test_a_sampler_gets_a_fit_of_many_latents_only_if_it_insists(monkeypatch):
    density = LogDensity(program())
    monkeypatch.setattr(fullrank, "MOST_LATENTS_TO_PRECONDITION", 2)
    assert preconditioned(density).gaussian is not None
    monkeypatch.setattr(fullrank, "MOST_LATENTS_TO_PRECONDITION", 1)
    assert preconditioned(density).gaussian is None
    assert preconditioned(density, always=True).gaussian is not None


class TwiceShifted(Shifted):
    def likelihood(self, z, x, covariates):
        steps = pyro.sample("steps", dist.Categorical(torch.tensor([0.5, 0.3, 0.2])), infer={"enumerate": "parallel"})
        return dist.Normal(super().likelihood(z, x, covariates).mean - 0.4 * steps[..., None], SIGMA)


def test_two_discrete_sites_give_the_mixture_of_all_their_combinations(monkeypatch):
    is_shifted, steps = torch.cartesian_prod(torch.arange(2.0), torch.arange(3.0)).T
    prior = torch.outer(torch.tensor([0.7, 0.3]), torch.tensor([0.5, 0.3, 0.2])).reshape(6, 1)
    shifted = X - (is_shifted - 0.4 * steps)[:, None, None]
    weights, means = (MARGINAL.log_prob(shifted) + prior.log()).softmax(0), true_mean(shifted)
    mean = (weights[..., None] * means).sum(0)
    sd = ((weights[..., None] * means.square()).sum(0) - mean.square() + SD**2).sqrt()
    q = posterior(TwiceShifted(), BATCH)
    torch.testing.assert_close(q.moments()["z"], (mean, sd), atol=2e-3, rtol=0)
    draws = q.sample(3000)
    assert draws["steps"].float().mean(0) == pytest.approx(steps @ weights, abs=0.05)
    assert draws["z"].std(0) == pytest.approx(sd, rel=0.06)
    monkeypatch.setattr(fullrank, "MOST_CONFIGURATIONS", 5)
    with pytest.raises(ea.EavaeError, match="up to 5 combinations"):
        posterior(TwiceShifted(), BATCH).moments()
