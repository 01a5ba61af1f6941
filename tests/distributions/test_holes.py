"""The hidden values of a picture with correlated noise, against dense conditional Normals."""

import pytest
import torch
from torch.distributions import MultivariateNormal

from pyro_eavae.distributions.spectrum import Basis, conditional_mean, log_det_of_hidden, principal_axes
from pyro_eavae.distributions.structured import StructuredNormal

SHAPE = (2, 2, 3)
SEEN = torch.tensor([1, 0, 1, 1, 1, 1, 1, 1, 0, 0, 1, 1]).bool().reshape(SHAPE)


def structured(spread=2.0):
    """Its basis is random, and the same at every call."""
    torch.manual_seed(0)
    basis = Basis(*(torch.linalg.qr(torch.randn(size, size).double()).Q.contiguous() for size in SHAPE))
    return StructuredNormal(torch.randn(SHAPE).double(), basis, (spread * torch.randn(SHAPE).double()).exp() / 4)


def covariance(noise, white=0.0):
    vectors = torch.kron(noise.basis.channels, torch.kron(noise.basis.rows, noise.basis.columns))
    return vectors * (noise.spectrum.flatten() + white) @ vectors.T


def conditional(whole, residual, seen):
    """The hidden values' mean and variance under covariances (..., D, D), and the seen ones' distribution."""
    seen, values = seen.flatten(), residual[seen]
    of_seen, between = whole[..., seen, :][..., seen], whole[..., ~seen, :][..., seen]
    slopes = between @ of_seen.inverse()
    left = whole[..., ~seen, :][..., ~seen] - slopes @ between.mT
    return slopes @ values, left.diagonal(dim1=-2, dim2=-1), MultivariateNormal(0 * values, of_seen).log_prob(values)


def at_every_level(noise, x, seen):
    whites = torch.stack([covariance(noise, white) for white in noise.whites])
    mean, variance, log_prob = conditional(whites[:, None] * noise.gains[:, None, None], x - noise.loc, seen)
    return mean.flatten(0, 1), variance.flatten(0, 1), (log_prob + noise.log_prior).flatten()


def test_the_quietest_and_likeliest_level_is_the_spectrum_itself():
    noise = structured()
    assert (noise.gains[0], noise.whites[0], noise.log_prior.argmax()) == (1, 0, 0)
    for factors, log_prior in (
        (noise.gains, noise.log_prior[0]),
        (1 + noise.whites / noise.spectrum.min(), noise.log_prior[:, 0]),
    ):
        powers = log_prior.diff() / factors.log().diff()
        assert powers == pytest.approx(powers[0].expand_as(powers))


def test_draws_have_their_share_of_white_noise():
    noise = StructuredNormal(structured().loc, structured().basis, torch.full(SHAPE, 0.3).double())
    assert noise.sample((20_000,)).var(0).mean().item() == pytest.approx(noise.variance.mean().item(), rel=0.02)


@pytest.mark.parametrize(("gain", "white", "seen"), [(12, 0, SEEN), (1, 20, SEEN), (1, 6, ~SEEN)])
def test_filled_values_have_the_mean_and_the_spread_of_the_mixture(gain, white, seen):
    noise = structured()
    if white > 10:  # so few values tell white noise from a gain only under a spectrum with a low, flat floor
        noise = StructuredNormal(noise.loc, noise.basis, torch.tensor([100, 0.01]).repeat(6).view(SHAPE).double())
    x = noise.loc + gain * (noise.sample() - noise.loc) + white * torch.randn(SHAPE)
    means, variances, log_joint = at_every_level(noise, x, seen)
    mean = log_joint.softmax(0) @ means
    sd = (log_joint.softmax(0) @ (variances + (means - mean).square())).sqrt()
    draws = (noise.expand((1000,)).fill(x, seen) - noise.loc)[:, ~seen]
    assert ((draws.mean(0) - mean) / sd).abs().max() < 0.12
    assert draws.std(0) == pytest.approx(sd, rel=0.1)


def test_two_masks_leave_what_both_show_whatever_was_asked_before():
    other = torch.arange(12).reshape(SHAPE) != 4
    for spread in (2.0, 0.5):
        noise = structured(spread)
        x = noise.sample()
        found = noise.marginal(SEEN).marginal(other).expand((2,)).log_prob(x)
        assert found == pytest.approx(at_every_level(noise, x, SEEN & other)[2].logsumexp(0).expand(2), abs=0.01)


def test_each_channel_has_its_own_flat_level_which_the_seen_values_tell():
    noise = structured()
    x = noise.sample() + torch.tensor([3.0, -1.0])[:, None, None]
    residual = x - noise.loc
    torch.testing.assert_close(noise.mean_given(x), noise.loc + residual.mean((1, 2), keepdim=True))
    residual[~SEEN] = conditional(covariance(noise), residual, SEEN)[0]
    found = noise.marginal(SEEN).mean_given(x.where(SEEN, torch.nan))
    torch.testing.assert_close(found, noise.loc + residual.mean((1, 2), keepdim=True), atol=0.01, rtol=0)


def test_each_picture_gets_the_conditional_mean_for_its_own_holes():
    noise, seen = structured(), torch.stack([SEEN, ~SEEN, torch.ones_like(SEEN)])
    start = torch.randn(3, *SHAPE).double()
    start[1] *= 100
    found = conditional_mean(start, ~seen, noise.basis, noise.spectrum, 1e-9)
    assert found[seen].equal(start[seen])
    for filled, picture, mask in zip(found, start, seen[:2]):
        torch.testing.assert_close(filled[~mask], conditional(covariance(noise), picture, mask)[0], atol=1e-4, rtol=0)


def test_the_determinant_is_exact_for_two_blocks(monkeypatch):
    monkeypatch.setattr("pyro_eavae.distributions.spectrum.BLOCK", 5)
    noise, hidden = structured(), SEEN.flatten()
    exact = covariance(noise).inverse()[hidden][:, hidden].logdet()
    assert log_det_of_hidden(SEEN, noise.basis, 1 / noise.spectrum) == pytest.approx(exact.item())


@pytest.mark.parametrize("dim", [-3, -2, -1])
def test_principal_axes_start_flat_and_go_on_from_the_strongest(dim):
    pictures = (torch.randn(200, 3, 4, 5).cumsum(dim) + 3).double()
    axes, size = principal_axes(pictures, dim), pictures.shape[dim]
    torch.testing.assert_close(axes.T @ axes, torch.eye(size).double())
    assert axes[:, 0] == pytest.approx([size**-0.5] * size)
    lines = pictures.movedim(dim, -1).reshape(-1, size)
    strengths = torch.linalg.svdvals(lines - lines.mean(1, keepdim=True))[:-1]
    torch.testing.assert_close((lines @ axes[:, 1:]).norm(dim=0), strengths)
