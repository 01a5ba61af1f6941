"""Single moves of HMC, on a posterior that is Normal."""

import pyro.distributions as dist
import pytest
import torch
from infer.programs import COVARIANCE, MARGINAL, FactorModel, X, exact, true_mean

from pyro_eavae.infer import mcmc
from pyro_eavae.infer.log_density import LogDensity
from pyro_eavae.infer.mcmc import State, hmc_move, leapfrog_steps, sample_hmc, warm_up
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations


def density(sd=1.0, x=X[:2], model=FactorModel):
    """Its guide is centred on 0, so z is the position times `sd`."""
    program = model(lambda mean: dist.Normal(torch.zeros_like(mean), sd).to_event(1))
    return LogDensity(VectorisedProgram(program, Observations(x)))


def test_a_rejected_move_leaves_a_chain_with_the_density_and_gradient_of_where_it_was():
    posterior = density()
    start = State.at(posterior, posterior.draw(500))
    end, acceptance = hmc_move(posterior, start, torch.tensor([0.35, 0.45]), 3)
    has_moved = (end.position != start.position).all(-1).float()
    assert has_moved.mean(0) == pytest.approx(acceptance.mean(0), abs=0.05)
    assert 0.2 < has_moved.mean() < 0.8
    assert acceptance.max() == 1
    torch.testing.assert_close(end, State.at(posterior, end.position))


def test_a_trajectory_that_ends_in_nan_is_rejected():
    class Cliff(FactorModel):
        def likelihood(self, z, x, covariates):
            return dist.Normal(z.where(z.abs() < 10, torch.nan) @ self.weight.T, 0.5)

    posterior = density(model=Cliff)
    start = State.at(posterior, posterior.draw(20))
    end, acceptance = hmc_move(posterior, start, torch.tensor([1e4, 1e-2]), 2)
    assert not acceptance[:, 0].any()
    assert end.position[:, 0].equal(start.position[:, 0])
    assert acceptance[:, 1].min() > 0.9


@pytest.mark.parametrize("beta", [0.3, 1])
def test_moves_keep_the_tempered_posterior_and_short_steps_keep_its_energy(beta):
    posterior, precision = density(), beta * COVARIANCE.inverse() + (1 - beta) * torch.eye(2)
    mean = beta * true_mean(X[:2]) @ COVARIANCE.inverse() @ precision.inverse()
    state = start = State.at(posterior, dist.MultivariateNormal(mean, precision_matrix=precision).sample((4000,)))
    assert hmc_move(posterior, start, torch.full((2,), 0.02), 5, beta)[1].min() > 0.95
    for _ in range(4):
        state, _ = hmc_move(posterior, state, torch.tensor([0.3, 0.5]), 3, beta)
    white = (state.position - mean) @ torch.linalg.cholesky(precision)
    assert white.mean(0).abs().max() < 0.05
    assert white.flatten(1).T.cov() == pytest.approx(torch.eye(4), abs=0.07)
    assert (state.position - start.position).std() > 0.4


def test_each_observation_gets_the_step_size_that_suits_it():
    class Sharpened(FactorModel):
        def likelihood(self, z, x, covariates):
            return dist.Normal(z @ self.weight.T, torch.where(x[:, :1] == X[0, 0], 0.1, 2.0))

    posterior = density(model=Sharpened)
    state, step_size = warm_up(posterior, posterior.draw(200), 25, 3)
    assert step_size[1] > 5 * step_size[0]
    acceptance = hmc_move(posterior, state, step_size, 3)[1].mean(0)
    assert acceptance == pytest.approx([mcmc.TARGET_ACCEPTANCE] * 2, abs=0.12)


def test_a_posterior_that_is_narrower_than_its_guide_takes_more_steps():
    assert mcmc.FEWEST_LEAPFROG_STEPS == leapfrog_steps(density(0.05), 8, 6) < leapfrog_steps(density(1.0), 8, 6)


def test_each_draw_comes_with_its_own_density():
    draws, log_density = sample_hmc(density(), chains=3, draws=5, steps=2)
    assert draws["z"].shape == (3, 5, 2, 2)
    expected = MARGINAL.log_prob(X[:2]) + exact(true_mean(X[:2])).log_prob(draws["z"])
    assert log_density == pytest.approx(expected, abs=1e-3)


def test_chains_start_wider_than_the_approximation(monkeypatch):
    monkeypatch.setattr(mcmc, "hmc_move", lambda _, state, *rest: (state, torch.ones_like(state.log_joint)))
    assert sample_hmc(density(), chains=500, draws=1, steps=1)[0]["z"].std() > 1.5
