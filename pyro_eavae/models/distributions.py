"""What torch's distributions do not offer: their arguments, their tensors, a centre and a quantile for every one."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import scipy.special
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Gamma, Independent, Transform, biject_to, constraints

from pyro_eavae.devices import seeded

ATTRIBUTE_OF_ARGUMENT = {"base_distribution": "base_dist"}
DRAWS_FOR_A_MEDIAN = 101

# torch gives a mixture a support of its own kind, with no map to unconstrained space. Pyro's NUTS needs one, as we do.
biject_to.register(constraints.MixtureSameFamilyConstraint, lambda support: biject_to(support.base_constraint))


def arguments_of(distribution: Distribution) -> dict[str, Any]:
    """What its constructor was given, by name. None stands for an argument that it does not keep."""
    names = [name for name in inspect.signature(type(distribution)).parameters if name != "validate_args"]
    if "logits" in names and "probs" in names:  # only one may be given
        names.remove("probs")
    return {name: getattr(distribution, ATTRIBUTE_OF_ARGUMENT.get(name, name), None) for name in names}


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
        if (mean := distribution.mean).isfinite().all() or not hasattr(single, "loc"):
            return mean
        return single.loc.expand_as(mean)
    except NotImplementedError:
        pass
    with seeded(0):
        return distribution.sample((DRAWS_FOR_A_MEDIAN,)).median(0).values


def quantile(distribution: Distribution, level: Tensor) -> Tensor:
    """The inverse CDF of each element, in the precision of `level`."""
    single = elementwise(distribution)
    if not isinstance(single, Gamma):
        return single.icdf(level)
    # torch has none for a Gamma. SciPy gives the value, and its slope is one over the density.
    shape = single.concentration.detach().to(level)
    found = scipy.special.gammaincinv(shape.cpu().numpy(), level.detach().cpu().numpy())
    standard = torch.as_tensor(found).to(level).clamp(min=1e-30)
    density = Gamma(shape, torch.ones_like(shape), validate_args=False).log_prob(standard).exp()
    return (standard + (level - level.detach()) / density.clamp(min=1e-30)) / single.rate


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor that a distribution holds, however deep."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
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
