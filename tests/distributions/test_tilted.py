"""The tilted Laplace against numerical integration, from no message to an overwhelming one."""

import pyro.distributions as dist
import pytest
import torch
from torch.distributions import kl_divergence

import pyro_eavae as ea
from pyro_eavae.distributions.tilted_laplace import TiltedLaplace

PRIOR = dist.Laplace(torch.tensor(0.3), torch.tensor(0.7))
# The message's own mean and precision.
MESSAGES = [(0, 0), (3, 1e-3), (-2, 0.05), (0.1, 0.08), (5, 0.2), (0.5, 1), (-4, 3), (0.01, 100), (-8, 1e4), (0, 1e6)]


def tilted(mean, precision):
    drive, precision = (torch.tensor(float(value), requires_grad=True) for value in (mean * precision, precision))
    return TiltedLaplace(PRIOR.loc, PRIOR.scale, drive, precision), (drive, precision)


def on_a_grid(mean, precision):
    """Points, the log density at each, their masses, and the two parameters that these follow."""
    reach = min(14, 9 / precision**0.5) if precision else 14
    centre = mean * precision / (1 + precision)
    offset = torch.linspace(centre - reach, centre + reach, 200_001, dtype=torch.float64)
    drive, precision = (torch.tensor(float(v)).double().requires_grad_() for v in (mean * precision, precision))
    log_mass = (-offset.abs() / 0.7 + drive * offset - precision * offset**2 / 2).log_softmax(0)
    return offset + 0.3, log_mass - (offset[1] - offset[0]).log(), log_mass.exp(), (drive, precision)


@pytest.mark.parametrize("message", MESSAGES, ids=str)
def test_moments_density_quantiles_and_kl(message):
    (q, _), (z, log_density, mass, _) = tilted(*message), on_a_grid(*message)
    mean = (mass * z).sum().item()
    sd = (mass * (z - mean) ** 2).sum().sqrt().item()
    assert q.mean.item() == pytest.approx(mean, abs=1e-3 * sd)
    assert q.stddev.item() == pytest.approx(sd, rel=2e-3)
    levels = torch.tensor([1e-4, 0.05, 0.3, 0.5, 0.8, 0.999])
    rows = torch.searchsorted(mass.detach().cumsum(0), levels.double())
    assert q.icdf(levels).detach() == pytest.approx(z[rows], abs=0.01 * sd)
    assert q.log_prob(z[rows].float()).detach() == pytest.approx(log_density[rows].detach(), abs=2e-3)
    kl = (mass * (log_density - PRIOR.log_prob(z))).sum().item()
    assert kl_divergence(q, PRIOR).item() == pytest.approx(kl, abs=2e-4, rel=1e-4)


@pytest.mark.parametrize("message", MESSAGES[1:-2], ids=str)
def test_gradients_of_draws_and_of_the_kl(message):
    (q, ours), (z, log_density, mass, exact) = tilted(*message), on_a_grid(*message)
    levels = (torch.arange(50_000) + 0.5) / 50_000
    pairs = [
        (q.icdf(levels).sin().mean(), (mass * z.sin()).sum()),
        (kl_divergence(q, PRIOR), (mass * (log_density - PRIOR.log_prob(z))).sum()),
    ]
    for found, expected in pairs:
        gradient = torch.stack(torch.autograd.grad(found, ours, retain_graph=True))
        right = torch.stack(torch.autograd.grad(expected, exact, retain_graph=True))
        assert (gradient - right).norm() < 0.02 * right.norm() + 2e-3


def test_it_is_the_default_and_gives_the_prior_where_the_scale_vanishes(tiny):
    vae = ea.build("gamma-laplace", tiny)
    guide = vae.z_guide(vae.encode(tiny.test[:3]), torch.full((3,), 1e-6))
    assert isinstance(guide.base_dist, TiltedLaplace)
    assert kl_divergence(guide, vae.z_prior()).abs().max() < 1e-3
