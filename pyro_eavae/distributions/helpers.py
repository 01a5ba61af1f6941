"""What torch's distributions do not offer: their arguments, their tensors, a centre and a quantile for every one."""

import copy
import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Gamma, Independent, Transform, biject_to, constraints

from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError

ATTRIBUTE_OF_ARGUMENT = {"base_distribution": "base_dist"}
DRAWS_FOR_A_MEDIAN = 101
NEWTON_ITERATIONS = 4
LEAST_TAIL, LEAST_VALUE = 1e-14, 1e-30
RELATIVE_STEP = 1e-4  # of a finite difference

# torch gives a mixture a support of its own kind, with no map to unconstrained space. Pyro's NUTS needs one, as we do.
biject_to.register(constraints.MixtureSameFamilyConstraint, lambda support: biject_to(support.base_constraint))


def arguments_of(distribution: Distribution) -> dict[str, Any]:
    """What its constructor was given, by name. None stands for an argument that it does not keep."""
    names = [name for name in inspect.signature(type(distribution)).parameters if name != "validate_args"]
    if "logits" in names and "probs" in names:  # only one may be given
        names.remove("probs")
    return {name: getattr(distribution, ATTRIBUTE_OF_ARGUMENT.get(name, name), None) for name in names}


def tensors_of(distribution: Distribution) -> dict[str, Tensor]:
    """The tensors among its arguments, and among those of any distribution inside it, such as a mixture's."""
    arguments = arguments_of(distribution)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    for inner in (value for value in arguments.values() if isinstance(value, Distribution)):
        tensors |= tensors_of(inner)
    return tensors


def masked(distribution: Distribution, mask: Tensor | None) -> Distribution:
    """The distribution of observations, with no density for the values that were not seen."""
    if mask is None:
        return distribution
    if hasattr(distribution, "marginal"):  # a distribution of whole observations, whose values are correlated
        return distribution.marginal(mask)
    if isinstance(distribution, Independent):
        return dist.Independent(masked(distribution.base_dist, mask), distribution.reinterpreted_batch_ndims)
    if distribution.event_shape:
        raise UsageError(f"A mask needs a likelihood of single values, and this is a {type(distribution).__name__}.")
    return dist.MaskedDistribution(distribution, mask)


def elementwise(distribution: Distribution) -> Distribution:
    """Without the wrappers of `to_event` and `mask`."""
    while isinstance(distribution, Independent | dist.MaskedDistribution):
        distribution = distribution.base_dist
    return distribution


def moments_of(distribution: Distribution) -> tuple[Tensor, Tensor] | None:
    """The mean and sd, or None where they have no closed form."""
    try:
        return distribution.mean, distribution.stddev
    except NotImplementedError:
        return None


def centre_of(distribution: Distribution) -> Tensor:
    """The mean or, where there is none, the median."""
    single = elementwise(distribution)
    try:
        mean = distribution.mean
        return mean.where(mean.isfinite(), single.loc) if hasattr(single, "loc") else mean
    except NotImplementedError:
        pass
    with seeded(0):
        return distribution.sample((DRAWS_FOR_A_MEDIAN,)).median(0).values


def quantile(distribution: Distribution, level: Tensor) -> Tensor:
    """The inverse CDF of each element, in the precision of `level`."""
    single = elementwise(distribution)
    if isinstance(single, Gamma):
        return gamma_quantile(single.concentration.double(), level.double()).to(level.dtype) / single.rate
    return single.icdf(level)


def gamma_quantile(shape: Tensor, level: Tensor) -> Tensor:
    """The inverse CDF of Gamma(shape, 1), which torch lacks, with its gradients by both arguments."""
    a, p = shape.detach(), level.detach().clamp(LEAST_TAIL, 1 - LEAST_TAIL)
    target, log_gamma = torch.special.ndtri(p), a.lgamma()
    # The start is the approximation of Wilson and Hilferty (1931) or, near zero, the first term of the CDF's series.
    cube_root = (1 - 1 / (9 * a) + target / (3 * a.sqrt())).clamp(min=LEAST_VALUE)
    log_x = torch.maximum(a.log() + 3 * cube_root.log(), (p.log() + (a + 1).lgamma()) / a)
    for _ in range(NEWTON_ITERATIONS):  # on the probit of the CDF, which is nearly linear in log x
        probit = torch.special.ndtri(torch.special.gammainc(a, log_x.exp()).clamp(LEAST_VALUE, 1 - LEAST_TAIL / 10))
        log_slope = a * log_x - log_x.exp() - log_gamma + (probit.square() + math.log(2 * math.pi)) / 2
        log_x = log_x + ((target - probit) / log_slope.exp()).clamp(-1, 1)
    x = log_x.exp().clamp(min=LEAST_VALUE)

    # Implicit differentiation of CDF(x, shape) = level. `change` is zero, and only carries the gradients.
    change = level - level.detach()
    if shape.requires_grad:
        step = RELATIVE_STEP * torch.minimum(a, a.sqrt())
        by_shape = (torch.special.gammainc(a + step, x) - torch.special.gammainc(a - step, x)) / (2 * step)
        change = change - by_shape * (shape - a)
    density = ((a - 1) * x.log() - x - log_gamma).exp()
    return x + change / density.clamp(min=LEAST_VALUE)


def sd_of(distribution: Distribution) -> Tensor:
    """The sd of each element or, where they have none, their scale."""
    moments = moments_of(distribution)
    if moments is not None and moments[1].isfinite().all():
        return moments[1]
    return getattr(elementwise(distribution), "scale", torch.ones(()))


def noise_sd(distribution: Distribution) -> float:
    return float(sd_of(distribution).detach().mean())


def requires_grad(value: Any) -> bool:
    """Whether any tensor that a distribution holds, however deep, requires a gradient."""
    found: list[bool] = []
    map_tensors(value, lambda tensor: found.append(tensor.requires_grad))
    return any(found)


def deep_copy(value: Any) -> Any:
    """`copy.deepcopy`, which fails on a tensor with a graph. A flow caches one, as `spectral_norm` does."""
    copies: dict[int, Any] = {}
    map_tensors(value, lambda tensor: tensor.is_leaf or copies.setdefault(id(tensor), tensor.detach()))
    return copy.deepcopy(value, copies)


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy of a distribution with `function` applied to its tensors: distributions have no `.to`."""
    copies: dict[int, Any] = {}  # a transform and its inverse refer to each other

    def mapped(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if type(value) in (list, tuple):
            return type(value)(map(mapped, value))
        if isinstance(value, dict):
            return type(value)({name: mapped(item) for name, item in value.items()})
        if not isinstance(value, Distribution | Transform | nn.Module):
            return None if isinstance(value, weakref.ref) else value  # older torch caches the inverse weakly
        if id(value) not in copies:
            copies[id(value)] = object.__new__(type(value))
            vars(copies[id(value)]).update({name: mapped(item) for name, item in vars(value).items()})
        return copies[id(value)]

    return mapped(value)
