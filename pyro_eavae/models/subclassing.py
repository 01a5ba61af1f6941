"""What lets a subclass's methods be plain Pyro: they need not see to their weights, device, mask or covariates."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

from pyro_eavae.devices import new_tensors_on
from pyro_eavae.distributions.helpers import masked
from pyro_eavae.errors import UsageError
from pyro_eavae.models.params import LocalParams, empty_store, refuse_loaded_store, register_weights
from pyro_eavae.models.prior_parts import with_components_summed
from pyro_eavae.observations import Observations

Method = Callable[..., Any]


def wrapped(method: Method, name: str, is_users: bool) -> Method:
    """A method of the program, in which `pyro.param` makes weights of the module, and new tensors are on its device."""
    call = WRAPPERS[name](method) if is_users and name in WRAPPERS else method

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_users:
            kwargs.pop("labels", None)  # they are for a subclass that asks for them
        if name in ("model", "guide"):
            refuse_loaded_store()
            register_weights(self)
        with LocalParams(self), new_tensors_on(self.device), empty_store() if is_users else nullcontext():
            return call(self, *args, **kwargs)

    wrapper.is_wrapped = True  # type: ignore[attr-defined]
    return wrapper


@effectful(type="enclosing_batch")
def enclosing_batch() -> Observations | None:
    """The batch that a subclass's method was called with, while that call lasts."""
    return None


class Enclosing(Messenger):
    """Holds a batch for one call. It masks the site `x`, and lets the plate `images` be opened more than once."""

    def __init__(self, batch: Observations) -> None:
        super().__init__()
        self.batch, self.has_plate = batch, False

    def _pyro_enclosing_batch(self, message: dict[str, Any]) -> None:
        message.update(value=self.batch, stop=True)

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if message["name"] == "images":  # a trace takes each name once
            message["stop"], self.has_plate = self.has_plate, True
        elif message["name"] == "x" and message["value"] is not None and (mask := self.batch.mask) is not None:
            if message["value"].numel() != mask.numel():
                raise UsageError("A mask cannot apply to this model: its site 'x' does not hold the batch's values.")
            message["fn"] = masked(message["fn"], mask.reshape(message["value"].shape))


def _of_a_batch(method: Method) -> Method:
    def call(self: Any, x: Tensor, *args: Any, mask: Any = None, covariates: Any = None, **kwargs: Any) -> Any:
        batch, labels = self._batch(x, mask, covariates), kwargs.pop("labels", None)
        with Enclosing(batch):
            return method(self, batch.values, *args, **kwargs, **_taken(method, args, **batch.keywords, labels=labels))

    return call


def _of_latents(method: Method) -> Method:
    def call(self: Any, z: Tensor, s: Tensor | None, covariates: Tensor | None = None, **kwargs: Any) -> Any:
        covariates = self._covariates(covariates)
        with Enclosing(Observations(z, None, covariates)):
            return method(self, z, s, **kwargs, **_taken(method, (s,), covariates=covariates))

    return call


def _of_a_prior(method: Method) -> Method:
    """Our `model` asks for the priors outside its plate, so a mixture's component cannot be a site there."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        prior = functools.partial(method, self, *args, **kwargs)
        return prior() if self.queries.overrides("model") else with_components_summed(prior)

    return call


def _taken(method: Method, args: tuple[Any, ...], **keywords: Tensor | None) -> dict[str, Tensor]:
    """Of the keywords that have a value, those that a method takes after `self`, one tensor and `args`."""
    parameters = list(inspect.signature(method).parameters.values())
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    free = {each.name for at, each in enumerate(parameters) if at >= 2 + len(args) or each.kind is each.KEYWORD_ONLY}
    return {name: value for name, value in keywords.items() if value is not None and (takes_any or name in free)}


WRAPPERS = {"model": _of_a_batch, "guide": _of_a_batch, "encode": _of_a_batch, "x_given": _of_latents}
WRAPPERS |= {"s_prior": _of_a_prior, "z_prior": _of_a_prior}
