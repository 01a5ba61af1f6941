"""p-values, against simulations in which the true false-alarm rate is known."""

import numpy as np
import pytest
import torch

from pyro_eavae.outliers.density import Mixture
from pyro_eavae.outliers.p_values import Calibration, effective_sample_size, fit_tail, tail_nll


def false_alarm_rate(groups, size, shared, draw, knows_groups=True, trials=400):
    """Averaged over calibration sets. `shared` is the share of a score's variance that its whole group has."""
    rng = np.random.default_rng(0)

    def scores(count, each):
        return draw(shared**0.5 * rng.normal(size=(count, 1)) + (1 - shared) ** 0.5 * rng.normal(size=(count, each)))

    members = torch.arange(groups).repeat_interleave(size) if knows_groups else torch.arange(groups * size)
    flags = []
    for _ in range(trials):
        calibration = Calibration.fit([torch.tensor(scores(groups, size).ravel())], members)
        flags += [calibration.p_value(score, 0) <= 0.05 for score in scores(25, 1).ravel()]
    return np.mean(flags)


def test_independent_scores_get_the_conformal_p_value():
    calibration = Calibration.fit([torch.arange(39.0).double()], torch.arange(39))
    assert [calibration.p_value(score, 0) for score in (-1, 37.5, 38, 38.5, 1e9)] == [1, 0.05, 0.05, 0.025, 0.025]


@pytest.mark.parametrize("draw", [np.asarray, np.exp], ids=["normal", "lognormal"])
@pytest.mark.parametrize("count", [5, 10, 18])
def test_the_rate_holds_with_too_few_scores_for_ranks(count, draw):
    assert 0.01 < false_alarm_rate(count, 1, 0, draw) < 0.065


@pytest.mark.parametrize(("groups", "shared"), [(6, 0.5), (12, 0.99), (12, 0.5), (45, 0.99), (45, 0)])
def test_the_rate_holds_for_related_pictures(groups, shared):
    assert 0.02 < false_alarm_rate(groups, 8, shared, np.asarray) < 0.065


@pytest.mark.parametrize("draw", [np.asarray, np.exp], ids=["normal", "lognormal"])
def test_six_groups_of_near_copies_are_worth_six_pictures(draw):
    assert false_alarm_rate(6, 8, 0.99, draw) == pytest.approx(false_alarm_rate(6, 1, 0, draw), abs=0.01)


def test_related_pictures_taken_as_independent_would_be_flagged_too_often():
    assert false_alarm_rate(6, 8, 0.99, np.asarray, knows_groups=False) > 0.12


def test_the_effective_sample_size_runs_from_the_groups_to_the_pictures():
    groups = torch.arange(100).repeat_interleave(10)
    assert effective_sample_size(torch.randn(100).double()[groups], groups) == 100
    assert effective_sample_size(torch.randn(1000).double(), groups) > 750


def test_tail_nll_is_minus_the_log_of_the_share_above_and_keeps_rising():
    knots = fit_tail(torch.empty(20_000).exponential_())
    assert tail_nll(torch.tensor([0.5, 2, 4]), knots) == pytest.approx([0.5, 2, 4], rel=0.05)
    assert tail_nll(torch.tensor([20.0, 200, 2000]), knots).diff().min() > 0


def test_a_mixture_of_one_component_is_a_normal():
    points = torch.randn(90, 2, dtype=torch.float64) @ torch.tensor([[1.0, 2], [0, 3]]).double()
    exact = -torch.distributions.MultivariateNormal(points.mean(0), points.T.cov(correction=0)).log_prob(points)
    found = Mixture.fit(points, [1], larger_fits=2).nll(points)
    assert found - found[0] == pytest.approx(exact - exact[0], abs=0.03)
