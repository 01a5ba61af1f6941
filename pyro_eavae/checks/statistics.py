"""The statistics that a predictive check compares: ours, and a user's own."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from pyro_eavae.data.images import contrast
from pyro_eavae.errors import UsageError

# From a set of images (N, C, H, W) to one number, or to one for each image.
Statistic = Callable[[Tensor], Any]
OwnStatistics = Mapping[str, Statistic] | Iterable[Statistic] | Statistic | None

MEAN, SPREAD, FLOOR = "mean contrast", "spread of contrast", "low contrast (5th percentile)"
KURTOSIS, CORRELATION, RESIDUAL = "pixel kurtosis", "correlation of squared filter responses", "residual size"
BUILT_IN = (MEAN, SPREAD, FLOOR, KURTOSIS, CORRELATION, RESIDUAL)


def set_statistics(x: Tensor) -> dict[str, Tensor]:
    """Statistics of whole sets of images (..., N, C, H, W)."""
    contrasts = contrast(x)
    standard = (x - x.mean((-3, -2, -1), keepdim=True)) / contrasts[..., None, None, None].clamp(min=1e-8)
    # Two fixed filters, the same for every model: the differences across and down, half an image apart.
    across, down = x.diff(dim=-1)[..., 1:, :], x.diff(dim=-2)[..., 1:].roll(x.shape[-1] // 2, -1)
    first, second = (response.square().flatten(-4) for response in (across, down))
    first, second = first - first.mean(-1, keepdim=True), second - second.mean(-1, keepdim=True)
    return {
        MEAN: contrasts.mean(-1),
        SPREAD: contrasts.std(-1),
        FLOOR: contrasts.quantile(0.05, dim=-1),
        KURTOSIS: standard.pow(4).mean((-4, -3, -2, -1)),
        CORRELATION: torch.cosine_similarity(first, second, -1),
    }


def residual_size(residual: Tensor) -> Tensor:
    return residual.square().mean((-4, -3, -2, -1)).sqrt()


def by_name(own: OwnStatistics) -> dict[str, Statistic]:
    """Functions that come without names are known by those of their definitions."""
    if isinstance(own, Mapping):
        pairs = [(str(name), function) for name, function in own.items()]
    else:
        functions = [] if own is None else own if isinstance(own, Iterable) else [own]
        pairs = [(getattr(function, "__name__", type(function).__name__), function) for function in functions]
    if not all(callable(function) for _, function in pairs):
        raise UsageError("statistics takes functions of images (N, C, H, W), such as {'brightest': torch.max}.")
    names = [*BUILT_IN, *(name for name, _ in pairs)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two statistics are named {repeated[0]!r}. Pass a dict that gives each its own name.")
    return dict(pairs)


def own_statistics(own: Mapping[str, Statistic], sets: Tensor) -> dict[str, Tensor]:
    """Each function's value for each of the sets (K, N, C, H, W)."""
    return {name: torch.stack([_value(name, function, x) for x in sets]) for name, function in own.items()}


def _value(name: str, function: Statistic, x: Tensor) -> Tensor:
    answer = function(x.clone())  # it may work in place
    try:
        values = torch.as_tensor(answer).detach().double().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The statistic {name!r} must return numbers, and it returned {answer!r:.60}.") from None
    if values.squeeze().shape not in ((), (len(x),)):
        raise UsageError(
            f"The statistic {name!r} must return one number, or one for each of the {len(x)} images. "
            f"It returned the shape {tuple(values.shape)}."
        )
    return values.mean()
