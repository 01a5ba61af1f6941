"""What is asked of any distribution: its arguments, its centre, its spread, and its density under a mask."""

import math

import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from pyro.distributions import transforms

import pyro_eavae as ea
from pyro_eavae.distributions.helpers import (
    arguments_of,
    centre_of,
    deep_copy,
    map_tensors,
    masked,
    noise_sd,
    quantile,
    requires_grad,
    tensors_of,
)
from pyro_eavae.distributions.student_t import DiagonalStudentT

LOC, SCALE = torch.tensor([1.0, -2.0, 0.5]), torch.tensor([0.2, 0.5, 2.3])


def mixture(loc=LOC):
    return dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.2, 0.3, 0.5])), dist.Normal(loc, SCALE))


def without_moments(scale):
    return dist.TransformedDistribution(dist.Normal(LOC, scale), transforms.ExpTransform())


@pytest.mark.parametrize(
    "original", [dist.Gamma(2.0, SCALE), dist.Bernoulli(0.3), mixture(), dist.Normal(LOC, SCALE).to_event(1)], ids=repr
)
def test_a_distribution_can_be_made_again_from_its_arguments(original):
    value = original.sample((4,))
    torch.testing.assert_close(type(original)(**arguments_of(original)).log_prob(value), original.log_prob(value))


def test_the_tensors_of_a_mixture_are_those_of_its_parts():
    assert tensors_of(mixture()).keys() == {"logits", "loc", "scale"}
    assert requires_grad(mixture(LOC.clone().requires_grad_()))
    assert not requires_grad(mixture())


def test_mapping_reaches_a_flows_transforms_and_leaves_the_original():
    flow = dist.TransformedDistribution(dist.Normal(0.0, SCALE), [transforms.AffineTransform(LOC, SCALE)])
    doubled = map_tensors(flow, lambda tensor: 2 * tensor)
    for each, factor in ((doubled, 2), (flow, 1)):
        torch.testing.assert_close(each.log_prob(LOC), dist.Normal(factor * LOC, (factor * SCALE) ** 2).log_prob(LOC))


def test_a_copy_keeps_its_weights_trainable_and_drops_a_cached_graph():
    layer = torch.nn.Linear(3, 2)
    layer.cached = layer(LOC)
    copied = deep_copy(layer)
    assert copied.weight.requires_grad
    assert copied.weight.data_ptr() != layer.weight.data_ptr()
    assert copied.cached.equal(layer.cached)
    assert not copied.cached.requires_grad


def test_a_mask_drops_single_values_and_is_refused_by_a_joint_density():
    seen, x = torch.tensor([[True, False, True], [False, False, True]]), torch.randn(2, 3)
    found = masked(dist.Normal(LOC.expand(2, 3), SCALE).to_event(1), seen).log_prob(x)
    assert found.numpy() == pytest.approx((scipy.stats.norm(LOC, SCALE).logpdf(x) * seen.numpy()).sum(1))
    with pytest.raises(ea.EavaeError, match="single values, and this is a MultivariateNormal"):
        masked(dist.MultivariateNormal(LOC, SCALE.diag()), seen)


def test_two_masks_on_correlated_values_leave_what_both_show():
    noise = DiagonalStudentT(torch.tensor(5.0), LOC, SCALE)
    twice = masked(masked(noise, torch.tensor([False, True, True])), torch.tensor([True, False, True]))
    assert twice.log_prob(torch.full((3,), 4.0)).item() == pytest.approx(scipy.stats.t(5, 0.5, 2.3).logpdf(4))
    assert twice.variance.numpy() == pytest.approx(scipy.stats.t(5, LOC, SCALE).var())


def test_the_centre_is_the_mean_and_failing_that_the_median():
    torch.testing.assert_close(centre_of(dist.LogNormal(LOC, 1.0)), LOC.exp() * math.exp(0.5))
    assert centre_of(dist.Cauchy(LOC, SCALE).to_event(1)).equal(LOC)
    skewed = without_moments(3.0)
    assert centre_of(skewed).log() == pytest.approx(LOC, abs=1)  # the logarithm of the mean is 4.5 higher
    assert centre_of(skewed).equal(centre_of(skewed))


def test_the_noise_is_the_mean_sd_and_failing_that_the_mean_scale():
    assert noise_sd(dist.Laplace(LOC, SCALE)) == pytest.approx(2**0.5)
    assert noise_sd(dist.StudentT(1.5, LOC, 3 * SCALE).to_event(1)) == pytest.approx(3)
    assert noise_sd(without_moments(3.0)) == 1


def test_quantiles_allow_for_the_rate_and_for_wrappers():
    levels = torch.tensor([[0.02], [0.7]])
    found = quantile(dist.Gamma(3.5, SCALE).to_event(1), levels)
    assert found.dtype == torch.float32
    assert found.numpy() == pytest.approx(scipy.stats.gamma(3.5, scale=1 / SCALE).ppf(levels), rel=1e-5)
    found = quantile(dist.Laplace(LOC, SCALE).mask(True).to_event(1), levels)
    assert found.numpy() == pytest.approx(scipy.stats.laplace(LOC, SCALE).ppf(levels), rel=1e-5)
    assert quantile(dist.Gamma(0.5, 2.0), torch.tensor([0.0, 1.0])).log().isfinite().all()
