"""The named priors, and how a prior is written down."""

import math
import re
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from pyro_eavae.distributions.helpers import arguments_of, requires_grad
from pyro_eavae.errors import UsageError
from pyro_eavae.settings import Settings


class SoftplusLaplace(dist.TransformedDistribution):
    """The softplus of a Laplace variable, log(1 + exp(u)). Pyro's `SoftLaplace` is another distribution.

    Parameters
    ----------
    loc : float or Tensor
        The location of the Laplace variable u.
    scale : float or Tensor
        Its scale, which is positive and broadcasts with `loc`.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> bool(ea.SoftplusLaplace(0.0, 1.0).sample((100,)).min() > 0)
    True
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.positive

    def __init__(self, loc: float | Tensor, scale: float | Tensor) -> None:
        base = dist.Laplace(loc, scale)
        self.loc, self.scale = base.loc, base.scale
        # The cache spares log_prob the inverse of softplus, which underflows.
        super().__init__(base, torch.distributions.SoftplusTransform(cache_size=1))

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "SoftplusLaplace":
        """The same distribution with a larger batch shape, as a plate needs.

        Parameters
        ----------
        batch_shape : torch.Size
            The shape to broadcast `loc` and `scale` to.
        _instance : None
            Part of torch's interface, and not used.

        Returns
        -------
        SoftplusLaplace

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> ea.SoftplusLaplace(0.0, 1.0).expand([3]).batch_shape
        torch.Size([3])
        """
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


class PriorSpec(Settings):
    """A prior as a class name and numbers. `own` marks one that those do not define, so `load` must be given it."""

    name: str
    parameters: dict[str, float] = {}
    own: bool = False

    @classmethod
    def of(cls, prior: Distribution | nn.Module) -> "PriorSpec":
        name = type(prior).__name__
        if isinstance(prior, nn.Module) or requires_grad(prior):
            return cls(name=name, own=True)  # its numbers move, and are among the weights
        arguments = arguments_of(prior)
        numbers = {key: _as_written(value) for key, value in arguments.items() if _is_one_number(value)}
        is_complete = _known_class(name) is type(prior) and numbers.keys() == arguments.keys()
        return cls(name=name, parameters=numbers, own=not is_complete)

    def create(self) -> Distribution:
        return _create(self.name, [], self.parameters)

    def __str__(self) -> str:
        numbers = ", ".join(f"{value:.3g}" for value in self.parameters.values())
        return f"{self.name}({numbers})" if numbers else self.name


def is_named(spec: PriorSpec) -> bool:
    """Whether it is the prior of some model's name."""
    priors = (*SCALE_PRIORS.values(), *LATENT_PRIORS.values())
    return any(prior is not None and PriorSpec.of(prior) == spec for prior in priors)


def _is_one_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _as_written(number: float | Tensor) -> float:
    """Through a string, so that a float32 0.1 is written as 0.1."""
    return float(str(torch.as_tensor(number).float().cpu().numpy().reshape(())))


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
