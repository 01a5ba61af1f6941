"""Masks and covariates: checking a user's, and carrying them through a subclass's methods that do not mention them."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, Independent

from pyro_eavae.errors import UsageError
from pyro_eavae.models.config import Architecture
from pyro_eavae.observations import Observations

# The batch that a subclass's `model`, `guide` or `encode` was called with, for as long as that call lasts.
CURRENT_BATCH: ContextVar[Observations | None] = ContextVar("current_batch", default=None)


def as_tensor(values: Any) -> Tensor:
    """An array is copied, since torch takes neither negative strides nor read-only memory."""
    return values if isinstance(values, Tensor) else torch.as_tensor(np.array(values))


def as_mask(mask: Any, shape: torch.Size) -> Tensor:
    """A user's mask, with the batch's shape."""
    mask = as_tensor(mask)
    if mask.dtype != torch.bool:
        raise UsageError(f"The mask must be boolean, True where a value was seen. This one holds {mask.dtype}.")
    try:
        return mask.expand(shape)
    except RuntimeError:
        raise UsageError(f"A mask of shape {tuple(mask.shape)} does not broadcast to {tuple(shape)}.") from None


def as_covariates(covariates: Any, settings: Architecture, count: int) -> Tensor:
    """A user's covariates for `count` observations. Only their form is checked, so that a GPU need not wait."""
    expected = f"classes ({count},)" if settings.has_classes else f"numbers ({count}, {settings.covariates})"
    if not settings.covariates:
        raise UsageError("The model was built without covariates. Give them to Data, and build it again.")
    if covariates is None:
        raise UsageError(f"The model was built with covariates, and cannot answer without them. Pass {expected}.")
    values = as_tensor(covariates)
    if not settings.has_classes and values.dim() == 1:
        values = values[:, None]
    if settings.has_classes and values.shape == (count,) and not values.is_floating_point():
        return values.long()
    if not settings.has_classes and values.shape == (count, settings.covariates):
        return values if values.is_floating_point() else values.float()
    raise UsageError(f"The covariates must be {expected}, and these are {values.dtype} {tuple(values.shape)}.")


def check_covariate_values(covariates: Tensor, settings: Architecture) -> None:
    if not covariates.isfinite().all():
        raise UsageError("The covariates hold NaN or infinite values.")
    if settings.has_classes and (unknown := set(covariates.tolist()) - set(settings.classes)):
        raise UsageError(f"The model was not trained on the class {min(unknown)}. Give measurements as floats.")


def masked(distribution: Distribution, mask: Tensor) -> Distribution:
    """The distribution of observations, with no density for the values that were not seen."""
    if hasattr(distribution, "marginal"):  # a distribution of whole observations, whose values are correlated
        return distribution.marginal(mask)
    if isinstance(distribution, Independent):
        return dist.Independent(masked(distribution.base_dist, mask), distribution.reinterpreted_batch_ndims)
    if distribution.event_shape:
        raise UsageError(f"A mask needs a likelihood of single values, and this is a {type(distribution).__name__}.")
    return dist.MaskedDistribution(distribution, mask)


class MaskObserved(Messenger):
    """Applies a mask to the site `x` of a user's model."""

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.mask = mask

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if message["name"] == "x" and message["value"] is not None:
            if message["value"].numel() != self.mask.numel():
                raise UsageError("A mask cannot apply to this model: its site 'x' does not hold the batch's values.")
            message["fn"] = masked(message["fn"], self.mask.reshape(message["value"].shape))


def carrying_batch(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wrap a method of a subclass. It is given the mask and the covariates if it takes them.

    Whether or not it does, the mask applies to its site `x`, and both reach our own methods through `CURRENT_BATCH`.
    """

    @functools.wraps(method)
    def of_a_batch(self: Any, x: Tensor, *args: Any, mask: Any = None, covariates: Any = None, **kwargs: Any) -> Any:
        batch = self._batch(x, mask, covariates)
        with _current(batch), nullcontext() if batch.mask is None else MaskObserved(batch.mask):
            return method(self, batch.values, *args, **kwargs, **_accepted(method, args, batch.keywords))

    @functools.wraps(method)
    def of_latents(self: Any, z: Tensor, s: Tensor | None, covariates: Tensor | None = None, **own: Any) -> Any:
        if (covariates := self._covariates(covariates)) is None:
            return method(self, z, s, **own)
        with _current(Observations(z, None, covariates)):
            return method(self, z, s, **own, **_accepted(method, (s,), {"covariates": covariates}))

    if name == "x_given":
        return of_latents
    return of_a_batch if name in ("model", "guide", "encode") else method


@contextmanager
def _current(batch: Observations) -> Iterator[None]:
    token = CURRENT_BATCH.set(batch)
    try:
        yield
    finally:
        CURRENT_BATCH.reset(token)


def _accepted(method: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Tensor]) -> dict[str, Tensor]:
    """The keywords that a method takes, when it is called with `self`, one tensor and `args`."""
    parameters = list(inspect.signature(method).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return keywords
    free = {each.name for at, each in enumerate(parameters) if at >= 2 + len(args) or each.kind is each.KEYWORD_ONLY}
    return {name: value for name, value in keywords.items() if name in free}
