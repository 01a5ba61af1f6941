"""log p(x) and its stated error, where the importance weights are known to be log-normal."""

import pyro.distributions as dist
import pytest
import torch
from infer.programs import COVARIANCE, MARGINAL, SD, WEIGHT, FactorModel, Labelled, X, exact, with_spare_units

import pyro_eavae as ea
from pyro_eavae.infer.ais import IMPORTANCE_DRAWS, anneal, held_out
from pyro_eavae.infer.guide_check import needs_refining
from pyro_eavae.infer.log_density import LogDensity
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations

TRUTH, COPIES = MARGINAL.log_prob(X), Observations(X[:1].expand(1000, -1))


def off_by(sds, model=FactorModel):
    """Its log weights have this sd."""
    program = model(lambda mean: exact(mean + sds * torch.linalg.cholesky(COVARIANCE)[:, 0]))
    program.guide_is_accurate = True
    return program


def rms(values):
    return values.square().mean().sqrt().item()


@pytest.mark.parametrize("chains", [1, 3, 20])
def test_log_p_is_exact_for_any_number_of_chains(chains):
    found = ea.evidence(off_by(0), X, temperatures=3, chains=chains)
    assert found.log_likelihood == pytest.approx(TRUTH, abs=1e-3)
    assert found.error.isnan().all() if chains == 1 else found.error.max() < 1e-3


def test_temperatures_chains_and_the_seed_each_reach_the_estimate():
    program, settings = off_by(0.3), {"temperatures": 2, "chains": 3, "seed": 4}
    first = ea.evidence(program, X, **settings).log_likelihood
    assert ea.log_likelihood(program, X, **settings).equal(first)
    for name in settings:
        assert (ea.log_likelihood(program, X, **settings | {name: 5}) - first).abs().max() > 0.01


def test_only_the_rows_on_which_the_guide_fails_start_from_a_fit():
    def z_guide(mean):
        return exact(mean + SD * torch.where(mean[..., :1] > 0, 3, 0.1))

    program = FactorModel(z_guide)
    program.guide_is_accurate = True
    found, is_fitted = ea.evidence(program, X, temperatures=1), (X @ WEIGHT @ COVARIANCE)[:, 0] > 0
    assert 0 < is_fitted.sum() < len(X)
    assert (found.error < 1e-3).equal(is_fitted)
    assert found.log_likelihood == pytest.approx(TRUTH, abs=0.25)


@pytest.mark.parametrize("nothing", [{"x": X[:0]}, {"temperatures": 0}, {"chains": 0}], ids=lambda each: [*each][0])
def test_log_p_of_nothing_is_refused(nothing):
    with pytest.raises(ea.EavaeError, match="at least one"):
        ea.evidence(FactorModel(), **{"x": X} | nothing)


@pytest.mark.parametrize(("sds", "chains"), [(0.3, 5), (0.8, 40)])
def test_the_stated_error_is_the_true_one(sds, chains):
    found = anneal(LogDensity(VectorisedProgram(off_by(sds), COPIES)), 1, chains)
    of_a_mean = (torch.tensor(sds**2).expm1() / chains).sqrt().item()
    assert rms(found.error) == pytest.approx(of_a_mean, rel=0.06)
    assert rms(found.log_likelihood - TRUTH[0]) == pytest.approx(of_a_mean, rel=0.1)


def test_where_one_weight_outweighs_the_rest_the_stated_error_is_that_of_one():
    guide = LogDensity(VectorisedProgram(off_by(3), COPIES))
    of_one = rms(guide.log_weights(guide.draw(20)) - TRUTH[0])
    assert rms(anneal(guide, 1, 40).error) == pytest.approx(of_one, rel=0.05)


def test_a_short_annealing_gives_p_without_bias():
    program = FactorModel(lambda mean: dist.Normal(mean + 0.5, 0.8).to_event(1))
    guide = LogDensity(VectorisedProgram(program, Observations(X[:3])))
    found = anneal(guide, 4, 6000)
    assert found.log_likelihood == pytest.approx(TRUTH[:3], abs=0.06)


def test_held_out_weighs_draws_from_a_good_guide_and_anneals_for_any_other():
    batch, unchecked = COPIES[:100], off_by(0.2)
    log_p, error, elbo = held_out(off_by(0.2), batch, temperatures=1)
    assert rms(error) == pytest.approx(0.2 / IMPORTANCE_DRAWS**0.5, rel=0.1)
    assert rms(log_p - TRUTH[0]) == pytest.approx(rms(error), rel=0.3)
    assert (log_p - elbo).mean() == pytest.approx(0.2**2 / 2, rel=0.1)
    assert not held_out(off_by(0.2), batch, temperatures=1, seed=1)[0].equal(log_p)

    unchecked.guide_is_accurate = False
    for program in (unchecked, off_by(3)):
        log_p, error, _ = held_out(program, Observations(X), temperatures=1)
        assert log_p == pytest.approx(TRUTH, abs=1e-3)
        assert error.max() < 1e-3


def test_held_out_anneals_where_many_small_errors_make_the_weights_uneven():
    program = off_by(0, with_spare_units(torch.full((50,), 0.4), 1.0))
    assert not needs_refining(program, Observations(X)).any()
    assert held_out(program, Observations(X), temperatures=1)[0] == pytest.approx(TRUTH, abs=0.01)


def test_held_out_leaves_a_second_observed_site_out():
    log_p, _, elbo = held_out(off_by(0, Labelled), Observations(X, covariates=torch.ones(7, 1)), temperatures=1)
    assert log_p == pytest.approx(TRUTH, abs=1e-3)
    assert elbo == pytest.approx(TRUTH, abs=1e-3)
