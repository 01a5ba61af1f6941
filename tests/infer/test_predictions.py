"""New and missing values of x, and their groups for ArviZ, against a linear model's closed forms."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from helpers import random_data
from infer.programs import COVARIANCE, MARGINAL, SIGMA, WEIGHT, FactorModel, Labelled, X, exact, true_mean

import pyro_eavae as ea
from pyro_eavae.infer.arviz import arviz_groups
from pyro_eavae.infer.posterior import completed, impute
from pyro_eavae.infer.predictive import guide_draws, mean_of_x, replicate, sample
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations

SEEN = (torch.arange(5) < 3).expand(7, 5)


def assert_drawn_from(draws, mean, covariance):
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), (draws - mean)[..., None], upper=False)
    assert white.mean(0).abs().max() < 0.1
    assert white.flatten(0, -3)[..., 0].T.cov() == pytest.approx(torch.eye(len(covariance)), abs=0.1)


def test_new_observations_have_noise_only_if_it_is_asked_for():
    assert_drawn_from(sample(FactorModel(), 3000, noise=True), 0, MARGINAL.covariance_matrix)
    assert torch.linalg.matrix_rank(sample(FactorModel(), 20), rtol=1e-4) == 2
    with pytest.raises(ea.EavaeError, match="at least 1, and it is 0"):
        sample(FactorModel(), 0)


def test_replicates_scatter_around_the_mean_at_their_own_latents():
    program = VectorisedProgram(FactorModel(), Observations(X))
    for given, mean, covariance in ((None, 0, torch.eye(2)), (guide_draws(program, 2000), true_mean(X), COVARIANCE)):
        found = replicate(program, 2000, given)
        assert_drawn_from(found.latents["z"], mean, covariance)
        torch.testing.assert_close(found.means["x"], found.latents["z"] @ WEIGHT.T)
        assert_drawn_from(found.data["x"], found.means["x"], SIGMA**2 * torch.eye(5))
        torch.testing.assert_close(found.log_likelihoods["x"], dist.Normal(found.means["x"], SIGMA).log_prob(X).sum(-1))


def test_a_latent_that_is_not_given_takes_its_median_in_the_guide_or_in_the_prior():
    program = VectorisedProgram(FactorModel(), Observations(X))
    torch.testing.assert_close(mean_of_x(program, {}, from_guide=True).detach(), true_mean(X) @ WEIGHT.T)
    assert not mean_of_x(program, {}).any()


def test_only_what_is_fitted_to_a_picture_has_its_flat_level():
    data = random_data((2, 4, 4))
    vae = ea.build("vae-normal", data, likelihood="structured", network="dense", latents=2).requires_grad_(False)
    x = data.test[:3] + torch.tensor([5.0, -3.0])[:, None, None]
    program, levels, usual = VectorisedProgram(vae, Observations(x)), x.mean((2, 3)), data.train.mean((0, 2, 3))
    fitted, new = replicate(program, 4, guide_draws(program, 4)), replicate(program, 4)
    for pictures in (fitted.data["x"], fitted.means["x"], mean_of_x(program, {})[None]):
        assert (pictures.mean((3, 4)) - levels).abs().max() < 1e-4
    for pictures in (new.means["x"], mean_of_x(program, {}, is_seen=False)[None]):
        assert (pictures.mean((3, 4)) - usual).abs().max() < 0.05
    assert (new.data["x"].mean((3, 4)) - usual).abs().max() < 1

    seen = torch.arange(4) > 0
    assert (vae.impute(x, seen, 4, refine=False)[..., 0].mean((0, 3)) - levels).abs().max() < 2


def test_imputed_values_follow_the_conditional_normal_of_their_own_row(monkeypatch):
    monkeypatch.setattr("pyro_eavae.batching.VALUES_AT_ONCE", 2**16)
    monkeypatch.setattr("pyro_eavae.infer.traces.MOST_ROWS_ON_A_CPU", 4)
    whole = MARGINAL.covariance_matrix
    slopes = whole[3:, :3] @ whole[:3, :3].inverse()
    draws = impute(FactorModel(), Observations(X, SEEN), 2000)
    assert draws[..., :3].equal(X[:, :3].expand(2000, -1, -1))
    assert_drawn_from(draws[..., 3:], X[:, :3] @ slopes.T, whole[3:, 3:] - slopes @ whole[:3, 3:])
    assert impute(FactorModel(), Observations(X), 2, refine=False).equal(X.expand(2, -1, -1))


def test_a_completed_row_is_one_draw_that_its_seen_values_alone_decide():
    program, x = FactorModel(lambda mean: dist.Normal(torch.ones_like(mean), 0.7).to_event(1)), torch.randn(200, 5)
    seen = SEEN[:1].expand(200, 5)
    found = completed(program, Observations(x, seen))
    assert found[seen].equal(x[seen])
    assert found[:, 3:].mean(0) == pytest.approx(WEIGHT[3:].sum(1), abs=0.2)
    assert found[:, 3:].var(0) == pytest.approx(0.7**2 * WEIGHT[3:].square().sum(1) + SIGMA**2, rel=0.25)
    torch.testing.assert_close(completed(program, Observations(x.where(seen, 9), seen)[5:8]), found[5:8])


@pytest.mark.parametrize(("refine", "shift"), [(False, 1), (True, 0)])
def test_arvizs_groups_hold_the_posterior_that_was_asked_for_and_the_prior(refine, shift):
    groups = arviz_groups(FactorModel(lambda mean: exact(mean + 1)), Observations(X), 1000, 0, refine)

    def draws(group, site):
        return torch.tensor(groups[group][site].values).flatten(0, 1)

    assert_drawn_from(draws("posterior", "z"), true_mean(X) + shift, COVARIANCE)
    assert_drawn_from(draws("prior", "z"), 0, torch.eye(2))
    for group in ("posterior", "prior"):
        assert_drawn_from(draws(f"{group}_predictive", "x"), draws(group, "z") @ WEIGHT.T, SIGMA**2 * torch.eye(5))


def test_arvizs_groups_follow_the_seed_and_keep_the_rows_the_columns_and_the_covariates():
    program, batch, rows = Labelled(), Observations(X, covariates=X[:, :1]), 10 + 3 * torch.arange(7)
    program.columns = tuple("abcde")
    first, again, other = (arviz_groups(program, batch, 2, seed, False, rows) for seed in (1, 1, 2))
    assert first["posterior"].equals(again["posterior"])
    assert not first["posterior"].equals(other["posterior"])
    assert np.array_equal(first["constant_data"]["covariates"], X[:, :1])
    assert first["observed_data"]["x"].loc[16, "d"] == X[2, 3].item()
    for draws in (0, 2**29 // 70 + 1):
        with pytest.raises(ea.EavaeError, match="none, or over 2 GiB"):
            arviz_groups(program, batch, draws, 0, False)
