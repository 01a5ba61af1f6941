"""Guide families: how an encoder's location and spread become a distribution."""

from collections.abc import Callable

import pyro.distributions as dist
import scipy.special
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_eavae.models.priors import SoftplusLaplace

Family = Callable[[Tensor, Tensor], Distribution]

# An encoder extrapolates without limit on a strange image. These keep every moment of s finite in fp32.
LOG_LIMIT, SPREAD_LIMIT = 15.0, 3.0


def gamma(log_mean: Tensor, spread: Tensor) -> Distribution:
    """The spread is sd / mean. Far below a shape of 1 samples underflow, and above 10⁵ the KL is lost to rounding."""
    shape = (spread.clamp(max=1.5) + 0.003) ** -2
    return dist.Gamma(shape, shape * torch.exp(-log_mean.clamp(-LOG_LIMIT, LOG_LIMIT)))


def gamma_of_shape_two(log_scale: Tensor, _spread: Tensor) -> Distribution:
    return dist.Gamma(torch.full_like(log_scale, 2.0), torch.exp(-log_scale.clamp(-LOG_LIMIT, LOG_LIMIT)))


def lognormal(loc: Tensor, spread: Tensor) -> Distribution:
    return dist.LogNormal(loc.clamp(-LOG_LIMIT, LOG_LIMIT), spread.clamp(max=SPREAD_LIMIT))


def softlaplace(loc: Tensor, spread: Tensor) -> Distribution:
    return SoftplusLaplace(loc.clamp(min=-LOG_LIMIT), spread.clamp(max=SPREAD_LIMIT))


def laplace(mean: Tensor, sd: Tensor) -> Distribution:
    return dist.Laplace(mean, sd * 0.5**0.5)


SCALE_FAMILIES: dict[str, Family] = {
    "gamma": gamma,
    "gamma-fixed": gamma_of_shape_two,
    "lognormal": lognormal,
    "softlaplace": softlaplace,
}
LATENT_FAMILIES: dict[str, Family] = {"laplace": laplace, "normal": dist.Normal}


def scale_family_for(prior: Distribution) -> str:
    """The family with an analytic KL to the prior; failing that, the one that behaves like it near zero."""
    if isinstance(prior, SoftplusLaplace):
        return "softlaplace"
    return "gamma" if isinstance(prior, dist.Gamma | dist.Exponential | dist.HalfNormal | dist.Weibull) else "lognormal"


def latent_family_for(prior: Distribution) -> str:
    """A Gumbel's left tail is so light that a wide Laplace guide has an infinite KL to it."""
    return "normal" if isinstance(prior, dist.Normal | dist.Gumbel) else "laplace"


def quantile(guide: Distribution, level: Tensor) -> Tensor:
    """The inverse CDF of a guide distribution, in the precision of `level`."""
    if isinstance(guide, dist.Independent):
        guide = guide.base_dist
    if isinstance(guide, dist.Gamma):  # torch has none for it
        standard = scipy.special.gammaincinv(guide.concentration.detach().cpu().numpy(), level.cpu().numpy())
        return torch.as_tensor(standard).to(level) / guide.rate
    return guide.icdf(level)
