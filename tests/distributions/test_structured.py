"""The structured distribution of pictures, against the same mixture written with dense covariances."""

import math

import pytest
import torch
from torch.distributions import MultivariateNormal

from pyro_eavae.distributions import spectrum as spectra
from pyro_eavae.distributions.spectrum import PICTURE, Basis, principal_axes
from pyro_eavae.distributions.structured import StructuredNormal


def smooth_pictures(count, shape, dtype):
    return torch.randn(count, *shape, dtype=dtype).cumsum(-1).cumsum(-2) / 20


def structured(shape, count=3, dtype=torch.float64):
    pictures = smooth_pictures(500, shape, dtype)
    basis = Basis(*(principal_axes(pictures, dim) for dim in PICTURE))
    return StructuredNormal(smooth_pictures(count, shape, dtype), basis, basis.coefficients(pictures).square().mean(0))


def covariance(distribution, white=0.0):
    vectors = torch.kron(distribution.basis[0], torch.kron(*(each.contiguous() for each in distribution.basis[1:])))
    return vectors * (distribution.spectrum.flatten() + white) @ vectors.T


def dense_log_prob(distribution, x, seen):
    """Sums over every level, for one picture at a time."""
    found = []
    for residual, kept in zip((x - distribution.loc).flatten(1), seen.flatten(1)):
        scaled = residual[kept] / distribution.gains.sqrt()[:, None]
        blocks = [covariance(distribution, white)[kept][:, kept] for white in distribution.whites]
        terms = torch.stack([MultivariateNormal(0 * block[0], block).log_prob(scaled) for block in blocks])
        found.append((terms - kept.sum() * distribution.gains.log() / 2 + distribution.log_prior).logsumexp((0, 1)))
    return torch.stack(found)


@pytest.mark.parametrize("shape", [(1, 5, 7), (3, 4, 5), (1, 1, 6)])
def test_the_density_is_that_of_the_dense_mixture_with_any_mask(shape):
    distribution = structured(shape)
    x = distribution.sample() + torch.tensor([0, 0.1, 3]).reshape(3, 1, 1, 1) * torch.randn(3, *shape)
    everything, seen = torch.ones_like(x, dtype=torch.bool), torch.rand(x.shape) < 0.6
    seen[..., 0, 0] = True
    assert float(distribution.log_prior.logsumexp((0, 1))) == pytest.approx(0, abs=1e-9)
    torch.testing.assert_close(distribution.log_prob(x), dense_log_prob(distribution, x, everything))
    for mask in (seen, everything):
        found = distribution.marginal(mask).log_prob(x.where(mask, torch.nan))
        torch.testing.assert_close(found, dense_log_prob(distribution, x, mask), atol=0.2, rtol=0)  # only some b count
    assert distribution.marginal(~everything).log_prob(x).abs().max() < 0.02


@pytest.mark.parametrize("share_seen", [0.3, 0.7])
def test_white_noise_is_found_between_scattered_holes(share_seen):
    """A picture of this size sums one b alone. A fill that is made for too small a b would hide the noise."""
    distribution = structured((1, 18, 18))
    x = distribution.sample() + torch.tensor([0, 0.1, 1]).reshape(3, 1, 1, 1) * torch.randn(3, 1, 18, 18)
    seen = torch.rand(x.shape) < share_seen
    found = distribution.marginal(seen).log_prob(x)
    torch.testing.assert_close(found, dense_log_prob(distribution, x, seen), atol=3, rtol=0)
    assert distribution.marginal(seen[1:2]).log_prob(x)[1] == pytest.approx(found[1].item(), abs=0.01)


def test_the_gradient_under_a_mask_is_the_dense_one():
    distribution = structured((1, 6, 6))
    x, seen = distribution.sample(), torch.rand(3, 1, 6, 6) < 0.6
    loc = distribution.loc.requires_grad_()
    found, right = (
        torch.autograd.grad(density.sum(), loc)[0]
        for density in (distribution.marginal(seen).log_prob(x), dense_log_prob(distribution, x, seen))
    )
    assert (found - right).norm() < 0.01 * right.norm()
    assert not found[~seen].any()


def test_the_determinant_of_many_hidden_values_is_nearly_the_dense_one():
    distribution, hidden = structured((1, 40, 40)), torch.rand(1, 40, 40) < 0.8
    assert hidden.sum() > 2 * spectra.BLOCK
    block = covariance(distribution).inverse()[hidden.flatten()][:, hidden.flatten()]
    found = spectra.log_det_of_hidden(hidden, distribution.basis, 1 / distribution.spectrum)
    assert found == pytest.approx(float(block.logdet()), rel=1e-3)


def test_a_loud_picture_is_filled_as_loudly():
    quiet = structured((1, 12, 12), count=1)
    x, seen = quiet.sample(), torch.rand(1, 1, 12, 12) < 0.7
    sds = [quiet.expand((400, 1)).fill(quiet.loc + gain * (x - quiet.loc), seen).std(0).mean() for gain in (3, 30)]
    assert sds[1] / sds[0] == pytest.approx(10, rel=0.2)


def test_draws_have_the_stated_variance_and_correlations():
    distribution = structured((2, 3, 4), count=1)
    draws = distribution.sample((40_000,)).flatten(1)
    torch.testing.assert_close(draws.var(0), distribution.variance.flatten(), rtol=0.06, atol=0)
    weights = distribution.log_prior.exp() * distribution.gains
    right = sum(weight * covariance(distribution, white) for weight, white in zip(weights.sum(1), distribution.whites))
    assert (draws.T.cov() - right).norm() < 0.05 * right.norm()


@pytest.mark.parametrize(("side", "count"), [(9, 100), (24, 100)])
def test_filled_values_cannot_be_told_from_the_true_ones(side, count):
    """For a right conditional, the truth's rank among the draws is uniform. Independent draws are the control."""
    distribution = structured((1, side, side), count, torch.float32)
    x, seen = distribution.sample(), torch.ones(count, 1, side, side, dtype=torch.bool)
    seen[..., 1 : 1 + side // 3, 2 : 2 + side // 3] = False
    draws = distribution.expand((19, count)).fill(x, seen)
    assert draws[:, seen].equal(x[seen].expand(19, -1))

    def coverage(draws):
        means, truth = (draws * ~seen).sum(PICTURE), (x * ~seen).sum(PICTURE)
        return float(((means.amin(0) < truth) & (truth < means.amax(0))).float().mean())

    assert coverage(draws) == pytest.approx(0.9, abs=3 * math.sqrt(0.09 / count))
    assert coverage(draws.mean(0) + draws.std(0) * torch.randn_like(draws)) < 0.9 - 3 * math.sqrt(0.09 / count)


def test_a_masked_density_does_not_depend_on_what_was_asked_before():
    def density(basis):
        noise = StructuredNormal(torch.zeros(1, 3, 4), basis, torch.logspace(-3, 1, 12).view(1, 3, 4))
        return noise.marginal(torch.arange(12).view(1, 3, 4) % 3 > 0).log_prob(torch.zeros(1, 3, 4))

    first, second = (Basis(*(torch.linalg.qr(torch.randn(size, size)).Q for size in (1, 3, 4))) for _ in range(2))
    assert abs(density(first) - density(second)) > 0.01
