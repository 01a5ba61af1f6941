"""The tilted Laplace as Pyro uses it: expanded, drawn from, and set against other priors."""

import pyro.distributions as dist
import pytest
import torch
from torch.distributions import kl_divergence

from pyro_eavae.distributions.tilted_laplace import TiltedLaplace

LOC = torch.tensor([0.3, -1.0, 2.0])
GUIDE = TiltedLaplace(LOC, torch.tensor(0.7), torch.tensor([0.0, 2.5, -40.0]), torch.tensor([0.0, 1.5, 30.0]))


def test_an_expanded_guide_is_the_same_and_draws_independently():
    expanded = GUIDE.expand((20_000, 3))
    assert expanded.precision[0] == pytest.approx(GUIDE.precision, rel=1e-4)
    draws = (expanded.rsample() - GUIDE.mean) / GUIDE.stddev
    assert draws.mean(0).abs().max() < 0.03
    assert draws.T.cov() == pytest.approx(torch.eye(3), abs=0.05)


def test_the_kl_allows_for_another_scale_and_has_no_closed_form_for_another_peak():
    z, prior = GUIDE.icdf((torch.arange(20_000)[:, None] + 0.5) / 20_000), dist.Laplace(LOC, 2.5)
    assert kl_divergence(GUIDE, prior) == pytest.approx((GUIDE.log_prob(z) - prior.log_prob(z)).mean(0), abs=2e-3)
    for peak in (LOC + 1, LOC[0]):
        with pytest.raises(NotImplementedError):
            kl_divergence(GUIDE, dist.Laplace(peak, 0.7))


def test_a_random_number_of_zero_gives_a_draw_within_reach(monkeypatch):
    monkeypatch.setattr(torch, "rand", torch.zeros)
    assert ((GUIDE.rsample() - GUIDE.mean) / GUIDE.stddev).abs().max() < 15
