"""What the guide's posterior and the residual say about each observation."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from pyro_eavae.batching import contrast, join_batches
from pyro_eavae.infer.posterior import explain
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.observations import Observations

BATCH = 64
REGION_STRIDES = 8  # along an image's shorter side. A region is two strides wide
TINY = 1e-9  # keeps the logarithm of a zero finite

# Each statistic's column in the table of scores, and its name in a sentence.
STATISTICS = {
    "width": "posterior width",
    "scale": "scale",
    "signal": "length of the posterior mean",
    "reconstruction_error": "reconstruction error",
    "residual_detail": "fine detail in the residual",
    "worst_region": "error in the worst region",
    "contrast": "contrast",
}


class Features(NamedTuple):
    """One row for each observation."""

    statistics: Tensor  # (N, len(STATISTICS)), none of them negative
    z_mean: Tensor  # (N, units)
    region_errors: Tensor  # (N, rows, columns): the mean squared residual in each region
    elbo: Tensor  # (N,), and NaN where it was not asked for

    @property
    def log_statistics(self) -> Tensor:
        return (self.statistics + TINY).log()

    def select(self, rows: list[int]) -> "Features":
        return Features(*(column[rows] for column in self))


def measure(vae: EAVAE, observations: Observations, wants_elbo: Tensor | None = None) -> Features:
    """The features of any number of observations. `wants_elbo` (N,) says which also need an ELBO, which is slow."""
    wanted = torch.zeros(len(observations), dtype=torch.bool) if wants_elbo is None else wants_elbo
    columns = in_full_batches(lambda rows: _measure(vae, observations[rows], wanted[rows]), len(observations))
    return Features(*(column.double().cpu() for column in columns))


def in_full_batches(function: Callable[[Tensor], Iterable[Tensor]], count: int) -> list[Tensor]:
    """Call a function of row numbers on all `count` rows, always `BATCH` at a time, and join its results.

    Matrix products round differently at different batch sizes, and a score must not depend on what is scored beside it.
    """

    def on_batch(rows: Tensor) -> list[Tensor]:
        padded = rows[torch.arange(BATCH).clamp(max=len(rows) - 1)]
        return [result[: len(rows)] for result in function(padded)]

    return join_batches(map(on_batch, torch.arange(count).split(BATCH)))


def as_images(x: Tensor) -> Tensor:
    """Vectors (N, D) count as grey images of one row."""
    return x[:, None, None] if x.dim() == 2 else x


@torch.no_grad()
def _measure(vae: EAVAE, batch: Observations, wants_elbo: Tensor) -> Features:
    q, reconstruction, elbo = explain(vae, batch, elbo=bool(wants_elbo.any()))
    residual = as_images(batch.values - reconstruction)
    squared_error = residual.square().mean(1)
    sides = squared_error.shape[1:]
    stride = max(1, min(sides) // REGION_STRIDES)
    region_errors = avg_pool2d(squared_error, [min(2 * stride, side) for side in sides], stride)
    # Along a side of one pixel there are no neighbours, and the mean of nothing is NaN.
    roughness = torch.stack([residual.diff(dim=axis).square().mean((1, 2, 3)) for axis in (2, 3)]).nansum(0)
    columns = {
        "width": q.width,
        "scale": q.scale,
        "signal": q.z_mean.norm(dim=1),
        "reconstruction_error": squared_error.mean((1, 2)),
        "residual_detail": roughness,
        "worst_region": region_errors.amax((1, 2)),
        "contrast": contrast(as_images(batch.values)),
    }
    statistics = torch.stack([columns[name] for name in STATISTICS], 1)
    return Features(statistics, q.z_mean, region_errors, elbo.masked_fill(~wants_elbo, torch.nan))
