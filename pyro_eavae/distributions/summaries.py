"""Questions to any prior: does it suit its site, how wide is it, and how do its tails fall?"""

import math
from typing import Any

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


def check_scale_prior(prior: Distribution, scales: int) -> None:
    subject = _check_shape(prior, "scale", scales)
    support = _support_of_one(prior)
    is_bounded_below = isinstance(support, constraints.greater_than | constraints.greater_than_eq)
    if not is_bounded_below or torch.as_tensor(support.lower_bound).any():
        raise UsageError(f"{subject}: its support is {support}, and it must be all positive numbers.")


def check_latent_prior(prior: Distribution, units: int) -> None:
    subject = _check_shape(prior, "latent", units)
    if not isinstance(support := _support_of_one(prior), type(constraints.real)):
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


def tail_power(prior: Distribution) -> float:
    """The p in exp(−|z|^p), for its lighter tail: under 1 for a Student-t, 1 for a Laplace, 2 for a Normal."""
    ratios = [further / far for far, further in (_falls(prior, 1), _falls(prior, -1))]
    return max(math.log2(ratio) if 0 < ratio < math.inf else math.inf for ratio in ratios)


def fixed_draws(prior: Distribution) -> Tensor:
    """A sample that is the same each time, since many distributions have no inverse CDF."""
    with seeded(0):
        return prior.sample((chunk_size(prior.shape().numel(), most=DRAWS),))  # type: ignore[attr-defined]


def _quantiles(prior: Distribution, levels: list[float]) -> Tensor:
    draws = fixed_draws(prior)
    return draws.double().quantile(torch.tensor(levels).double().to(draws.device), dim=0).to(draws.dtype)


@torch.no_grad()
def _falls(prior: Distribution, direction: int) -> tuple[float, float]:
    """How far the log density falls from the centre to a point far out, and to one twice as far."""
    centre, step = prior_centre(prior), direction * FAR_OUT * prior_variance(prior)[0].sqrt()
    top, far, further = (float(prior.log_prob(centre + steps * step).mean()) for steps in range(3))
    return top - far, top - further


def _check_shape(prior: Distribution, role: str, count: int) -> str:
    subject = f"{type(prior).__name__} cannot be the {role} prior"
    shape = tuple(prior.batch_shape + prior.event_shape)
    if role == "scale" and count == 1 and shape:
        raise UsageError(f"{subject}: it must describe one number, so give it scalar parameters.")
    if shape not in ((), (count,)):
        counted = "units of z (latents counts the scale too)" if role == "latent" else "scales"
        raise UsageError(f"{subject}: its shape is {shape}, and must be (), or ({count},) for the {counted}.")
    return subject


def _support_of_one(prior: Distribution) -> Any:
    support = prior.support
    while hasattr(support, "base_constraint"):  # of independent elements, or of a mixture's components
        support = support.base_constraint  # type: ignore[union-attr]
    return support
