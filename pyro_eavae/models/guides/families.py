"""Guide families: how an encoder's location and spread become a distribution, and which family suits a prior."""

from collections.abc import Callable
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import softplus

from pyro_eavae.distributions.summaries import fixed_draws, tail_power
from pyro_eavae.models.prior_parts import Prior
from pyro_eavae.models.priors import SoftplusLaplace

# An encoder extrapolates without limit on a strange image. These keep every moment of s finite in fp32.
LOG_LIMIT, SPREAD_LIMIT = 15.0, 3.0
TILTED = "tilted-laplace"  # made from natural parameters, and not from a location and a spread: see conditional.py
LEAST_SPREAD = 1e-4
LIGHTER_THAN_A_LAPLACE = 1.5


class Family(NamedTuple):
    """`make` takes a location and a spread. `match` finds the pair whose distribution is like some draws."""

    make: Callable[[Tensor, Tensor], Distribution]
    match: Callable[[Tensor], tuple[Tensor, Tensor]]

    def guide(self, location: Tensor, spread: Tensor, prior: Prior, mask: Tensor | None) -> Distribution:
        """The guide for outputs (N,) or (N, K), widened towards the prior where values are missing.

        If the share a of an observation was seen, it is guide^a · prior^(1 − a), worked out as if both were Normal.
        """
        if mask is None:
            return self.make(location, spread)
        share = mask.flatten(1).to(location).mean(1, keepdim=location.dim() > 1)
        prior_location, prior_spread = self.match(fixed_draws(prior.at_medians()))
        from_data, from_prior = share / spread.square(), (1 - share) / prior_spread.square()
        precision = from_data + from_prior
        return self.make((from_data * location + from_prior * prior_location) / precision, precision.rsqrt())


def positive(raw: Tensor) -> Tensor:
    """Softplus with a floor. An unbounded exp here ends in NaN."""
    return softplus(raw) + LEAST_SPREAD


def location_and_spread(outputs: Tensor) -> tuple[Tensor, Tensor]:
    location, raw_spread = outputs.chunk(2, dim=-1)
    return location, positive(raw_spread)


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


def _mean_and_sd(draws: Tensor) -> tuple[Tensor, Tensor]:
    return draws.mean(0), draws.std(0)


def _match_gamma(draws: Tensor) -> tuple[Tensor, Tensor]:
    return draws.mean(0).log(), draws.std(0) / draws.mean(0)


def _match_gamma_of_shape_two(draws: Tensor) -> tuple[Tensor, Tensor]:
    return _match_gamma(draws / 2)


def _match_lognormal(draws: Tensor) -> tuple[Tensor, Tensor]:
    return _mean_and_sd(draws.log().clamp(-LOG_LIMIT, LOG_LIMIT))


def _match_softlaplace(draws: Tensor) -> tuple[Tensor, Tensor]:
    mean, sd = _mean_and_sd(torch.distributions.SoftplusTransform().inv(draws).clamp(min=-LOG_LIMIT))
    return mean, sd * 0.5**0.5


SCALE_FAMILIES = {
    "gamma": Family(gamma, _match_gamma),
    "gamma-fixed": Family(gamma_of_shape_two, _match_gamma_of_shape_two),
    "lognormal": Family(lognormal, _match_lognormal),
    "softlaplace": Family(softlaplace, _match_softlaplace),
}
LATENT_FAMILIES = {"laplace": Family(laplace, _mean_and_sd), "normal": Family(dist.Normal, _mean_and_sd)}


def scale_guide(
    family: str | None, location: Tensor, spread: Tensor, prior: Prior, mask: Tensor | None
) -> Distribution:
    """q(s | x), from one location and one spread for each scale, (N, scales)."""
    if location.shape[-1] > 1:
        return dist.Independent(SCALE_FAMILIES[str(family)].guide(location, spread, prior, mask), 1)
    return SCALE_FAMILIES[str(family)].guide(location[:, 0], spread[:, 0], prior, mask)


def scale_family_for(prior: Distribution) -> str:
    """The family with an analytic KL to the prior; failing that, the one that behaves like it near zero."""
    if isinstance(prior, SoftplusLaplace):
        return "softlaplace"
    return "gamma" if isinstance(prior, dist.Gamma | dist.Exponential | dist.HalfNormal | dist.Weibull) else "lognormal"


def latent_family_for(prior: Distribution) -> str:
    """A guide's tails must be no heavier than it can afford: under a light enough prior, a Laplace's KL is infinite."""
    return "normal" if tail_power(prior) > LIGHTER_THAN_A_LAPLACE else "laplace"
