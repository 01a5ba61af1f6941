"""What inference needs of a model, and the mode in which it runs one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyro_eavae.devices import ONE_PROGRAM_AT_A_TIME, in_float32
from pyro_eavae.observations import Observations

Node = dict[str, Any]  # a site in a trace
Nodes = dict[str, Node]
Moments = dict[str, tuple[Tensor, Tensor]]  # by site, a mean and an sd, each (N, ...)


class Program(Protocol):
    """A Pyro `model` and `guide`, as methods of an `nn.Module` that holds their weights. The observed site is `x`."""

    @property
    def queries(self) -> "Queries": ...

    def model(self, x: Tensor, *args: Any, **known: Any) -> Any:
        """Takes `mask=` and `covariates=`, and applies them itself."""

    def guide(self, x: Tensor, *args: Any, **known: Any) -> Any:
        """Takes the same arguments as `model`."""

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def modules(self) -> Iterator[nn.Module]: ...


class Queries(Protocol):
    """What traces of a program do not tell."""

    dimension_names: dict[str, tuple[str, ...]]  # of some sites' own dimensions, for ArviZ

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of a vector's values, if they have any."""

    @property
    def has_builtin_sites(self) -> bool:
        """Whether the program is known to broadcast over particles, and to keep its sites. Otherwise it is tried."""

    @property
    def measure(self) -> str:
        """What exp(log p(x)) is: a `density`, a `probability` or a `pseudo-likelihood`."""

    @property
    def guide_is_accurate(self) -> bool:
        """Whether `check_guide` has passed the guide as it now is, on held-out observations."""

    def observations(self, x: Any, mask: Any = None, covariates: Any = None) -> Observations:
        """A user's arrays as a batch, or a `UsageError` that says what the model takes."""

    def blank_observations(self, count: int) -> Observations:
        """A valid batch whose values say nothing, for running the model forwards and for reading its sites."""

    def check_values(self, batch: Observations) -> None:
        """Raise a `UsageError` if the likelihood cannot have made these values."""

    def guide_moments(self, batch: Observations) -> Moments:
        """The guide's marginal moments, of those sites for which it has them in closed form."""

    def reparameterisation(self) -> Callable[..., Messenger]:
        """`Reparameterisation`, or a subclass under whose map this program's posteriors are closer to Normal."""


@contextmanager
def evaluating(module: Program | nn.Module) -> Iterator[None]:
    """Without dropout or batch statistics, in full fp32, and with every module's mode put back afterwards.

    Pyro's validation is off: a strange input or a diverged trajectory must give NaN in its own row, not stop the rest.
    """
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with ONE_PROGRAM_AT_A_TIME, pyro.validation_enabled(False), in_float32(), ExitStack() as afterwards:
        afterwards.callback(setattr, convolutions, "fp32_precision", convolutions.fp32_precision)
        convolutions.fp32_precision = "ieee"
        for part in [part for part in module.modules() if part.training]:
            afterwards.callback(setattr, part, "training", True)
            part.training = False
        yield
