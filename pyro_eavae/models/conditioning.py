"""Masks and covariates: checking their form, and applying a mask to a distribution."""

from typing import Any

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution, Independent

from pyro_eavae.errors import UsageError
from pyro_eavae.models.config import Architecture


def as_covariates(covariates: Any, settings: Architecture, count: int) -> Tensor:
    """A user's covariates for `count` observations. Only their form is checked, so that a GPU need not wait."""
    expected = f"classes ({count},)" if settings.has_classes else f"numbers ({count}, {settings.covariates})"
    if not settings.covariates:
        raise UsageError("The model was built without covariates. Give them to Data, and build it again.")
    if covariates is None:
        raise UsageError(f"The model was built with covariates, and cannot answer without them. Pass {expected}.")
    values = covariates
    if not (isinstance(values, Tensor) and values.is_floating_point() != settings.has_classes):
        values = settings.data_schema.covariates_of(covariates)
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
