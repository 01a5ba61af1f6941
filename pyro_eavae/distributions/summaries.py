"""Questions to any prior: does it suit its site, how wide is it, and how do its tails fall?"""

import math
from typing import Any, Literal

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyro_eavae.batching import chunk_size
from pyro_eavae.devices import seeded
from pyro_eavae.distributions.helpers import elementwise, moments_of
from pyro_eavae.errors import UsageError

DRAWS = 100_000
QUARTILE_GAP_OF_A_NORMAL = 1.349
FAR_OUT = 20  # prior sds


def check_prior(prior: Distribution, role: Literal["scale", "latent"], count: int) -> None:
    """Refuse a prior whose shape or support does not suit `count` scales, or `count` units of z."""
    subject = f"{type(prior).__name__} cannot be the {role} prior"
    shape = tuple(prior.batch_shape + prior.event_shape)
    if role == "scale" and count == 1 and shape:
        raise UsageError(f"{subject}: it must describe one number, so give it scalar parameters.")
    if shape not in ((), (count,)):
        counted = "units of z (latents counts the scale too)" if role == "latent" else "scales"
        raise UsageError(f"{subject}: its shape is {shape}, and must be (), or ({count},) for the {counted}.")

    support: Any = prior.support
    while hasattr(support, "base_constraint"):  # of independent elements, or of a mixture's components
        support = support.base_constraint
    is_bounded_below = isinstance(support, constraints.greater_than | constraints.greater_than_eq)
    if role == "scale" and (not is_bounded_below or torch.as_tensor(support.lower_bound).any()):
        raise UsageError(f"{subject}: its support is {support}, and it must be all positive numbers.")
    if role == "latent" and not isinstance(support, type(constraints.real)):
        raise UsageError(f"{subject}: its support is {support}, and it must be all real numbers.")
    if isinstance(elementwise(prior), dist.VonMises):  # whose support claims to be the real line
        raise UsageError(f"{subject}: it describes angles, and has no density on the real line.")


def prior_centre(prior: Distribution) -> Tensor:
    """Its location or, lacking one, its median: one number, or one per unit."""
    location = getattr(elementwise(prior), "loc", None)
    return _quantiles(prior, [0.5])[0] if location is None else location.detach()


def prior_variance(prior: Distribution) -> tuple[Tensor, bool]:
    """Its variance and True; where it has none, that of the Normal with its quartiles, and False."""
    moments = moments_of(prior)
    if moments is not None and moments[1].isfinite().all():
        return prior.variance.detach(), True
    low, high = _quantiles(prior, [0.25, 0.75])
    return ((high - low) / QUARTILE_GAP_OF_A_NORMAL).square(), False


def prior_quantiles(prior: Distribution, levels: list[float]) -> list[float]:
    """Averaged over units, if each has its own."""
    return _quantiles(prior, levels).reshape(len(levels), -1).mean(1).tolist()


@torch.no_grad()
def tail_power(prior: Distribution) -> float:
    """The p in exp(−|z|^p), for its lighter tail: under 1 for a Student-t, 1 for a Laplace, 2 for a Normal."""
    centre, step = prior_centre(prior), FAR_OUT * prior_variance(prior)[0].sqrt()
    at = {steps: float(prior.log_prob(centre + steps * step).mean()) for steps in range(-2, 3)}
    # At twice the distance from the centre, the log density has fallen 2^p times as far.
    ratios = [(at[0] - at[2 * side]) / (at[0] - at[side]) for side in (1, -1)]
    return max(math.log2(ratio) if 0 < ratio < math.inf else math.inf for ratio in ratios)


def fixed_draws(prior: Distribution) -> Tensor:
    """A sample that is the same each time, since many distributions have no inverse CDF."""
    with seeded(0):
        return prior.sample((chunk_size(prior.shape().numel(), most=DRAWS),))  # type: ignore[attr-defined]


def _quantiles(prior: Distribution, levels: list[float]) -> Tensor:
    draws = fixed_draws(prior)
    return draws.double().quantile(torch.tensor(levels).double().to(draws.device), dim=0).to(draws.dtype)
