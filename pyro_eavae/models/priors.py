"""Priors: the named ones, what any other must satisfy, and how one is written down."""

import inspect
import math
import re
import weakref
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.settings import Settings


class SoftplusLaplace(dist.TransformedDistribution):
    """The softplus of a Laplace variable. Pyro's `SoftLaplace` is another distribution."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.positive

    def __init__(self, loc: float | Tensor, scale: float | Tensor) -> None:
        base = dist.Laplace(loc, scale)
        self.loc, self.scale = base.loc, base.scale
        # The cache spares log_prob the inverse of softplus, which underflows.
        super().__init__(base, torch.distributions.SoftplusTransform(cache_size=1))

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "SoftplusLaplace":
        return SoftplusLaplace(self.loc.expand(batch_shape), self.scale.expand(batch_shape))


SCALE_PRIORS: dict[str, Distribution | None] = {
    "gamma": dist.Gamma(2.0, math.sqrt(2)),
    "lognormal": dist.LogNormal(0.0, 1.0),
    "softlaplace": SoftplusLaplace(0.0, 1.0),
    "vae": None,
}
LATENT_PRIORS: dict[str, Distribution] = {
    "laplace": dist.Laplace(0.0, math.sqrt(0.5)),
    "normal": dist.Normal(0.0, 1.0),
}


def split_name(model: str) -> tuple[str, str]:
    """The scale and the latent in a name such as `gamma-laplace`."""
    scale, _, latent = model.lower().replace("softplus-laplace-", "softlaplace-").rpartition("-")
    if scale not in SCALE_PRIORS or latent not in LATENT_PRIORS:
        names = ", ".join(f"{scale}-{latent}" for scale in SCALE_PRIORS for latent in LATENT_PRIORS)
        raise UsageError(f"Unknown model {model!r}. The models are: {names}.")
    return scale, latent


def check_prior(prior: Any, site: str) -> None:
    """Refuse, by name, a distribution that cannot be the prior of `s` or of one unit of `z`."""
    subject = f"{type(prior).__name__} cannot be the {'scale' if site == 's' else 'latent'} prior"
    if not isinstance(prior, dist.TorchDistribution | dist.torch_distribution.TorchDistributionMixin):
        raise UsageError(f"{subject}: pass an instance of a class from pyro.distributions.")
    if prior.batch_shape or prior.event_shape:
        raise UsageError(f"{subject}: it must describe one number, so give it scalar parameters.")
    support = prior.support
    is_positive = (
        isinstance(support, constraints.greater_than | constraints.greater_than_eq) and not support.lower_bound
    )
    if not (is_positive if site == "s" else isinstance(support, type(constraints.real))):
        needed = "all positive numbers" if site == "s" else "all real numbers"
        raise UsageError(f"{subject}: its support is {support}, and it must be {needed}.")
    if not prior.has_rsample:
        raise UsageError(f"{subject}: it is not reparameterisable (it has no rsample).")


class PriorSpec(Settings):
    """A prior as a class name and numbers. `own` marks a class that the user must pass again at load."""

    name: str
    parameters: dict[str, float] = {}
    own: bool = False

    @classmethod
    def of(cls, prior: Distribution) -> "PriorSpec":
        names = [name for name in inspect.signature(type(prior)).parameters if name != "validate_args"]
        values = {name: getattr(prior, name, None) for name in names}
        numbers = {
            # Through a string, so that a float32 0.1 is written as 0.1.
            name: float(str(torch.as_tensor(value).detach().float().cpu().numpy().reshape(())))
            for name, value in values.items()
            if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
        }
        name = type(prior).__name__
        return cls(
            name=name, parameters=numbers, own=_known_class(name) is not type(prior) or numbers.keys() != set(names)
        )

    def create(self) -> Distribution:
        return _create(self.name, [], self.parameters)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{value:.3g}' for value in self.parameters.values())})"


def parse_prior(text: str) -> Distribution:
    """Read `Weibull(1, 1.5)` or `StudentT(df=3)`. Nothing is evaluated."""
    unreadable = UsageError(f"Cannot read the prior {text!r}. Write a class and numbers, such as 'Weibull(1, 1.5)'.")
    if not (call := re.fullmatch(r"\s*(\w+)\s*(?:\((.*)\))?\s*", text)):
        raise unreadable
    arguments = [argument.rpartition("=") for argument in (call[2] or "").split(",") if argument.strip()]
    try:
        numbers = [(name.strip(), float(value)) for name, _, value in arguments]
    except ValueError:
        raise unreadable from None
    if not all(abs(value) < 1e30 for _, value in numbers):
        raise UsageError(f"The prior {text!r} needs finite parameters.")
    return _create(call[1], [value for name, value in numbers if not name], {k: v for k, v in numbers if k})


def _known_class(name: str) -> type[Distribution] | None:
    found = SoftplusLaplace if name == "SoftplusLaplace" else getattr(dist, name, None)
    return found if isinstance(found, type) and issubclass(found, Distribution) else None


def _create(name: str, positional: list[float], named: dict[str, float]) -> Distribution:
    if not (family := _known_class(name)):
        raise UsageError(f"pyro.distributions has no {name!r}. Try Gamma, Weibull, HalfCauchy, Laplace or StudentT.")
    try:
        return family(*positional, **named)  # type: ignore[arg-type]
    except (TypeError, ValueError, AttributeError, AssertionError) as error:
        raise UsageError(f"Cannot make the prior {name}: {' '.join(str(error).split())}") from None


def prior_variance(prior: Distribution) -> tuple[float, bool]:
    """The prior's variance and True; where it has none, that of the Normal with its quartiles, and False."""
    try:
        if math.isfinite(variance := float(prior.variance)):
            return variance, True
    except NotImplementedError:
        pass
    low, high = prior_quantiles(prior, [0.25, 0.75])
    return ((high - low) / 1.349) ** 2, False


def prior_quantiles(prior: Distribution, levels: list[float]) -> list[float]:
    """From a fixed sample, since many distributions have no inverse CDF."""
    with seeded(0):
        draws = prior.sample((100_000,)).double().cpu()
    return draws.quantile(torch.tensor(levels).double()).tolist()


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a distribution with `function` applied to its tensors: distributions have no `.to`."""
    copies: dict[int, Any] = {}  # a transform and its inverse refer to each other

    def mapped(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if isinstance(value, list):
            return list(map(mapped, value))
        if not isinstance(value, Distribution | Transform):
            return None if isinstance(value, weakref.ref) else value  # older torch caches the inverse weakly
        if id(value) not in copies:
            copies[id(value)] = object.__new__(type(value))
            vars(copies[id(value)]).update({name: mapped(item) for name, item in vars(value).items()})
        return copies[id(value)]

    return mapped(value)
