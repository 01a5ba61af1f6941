"""What the guide's posterior and the residual say about each observation."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from pyro_eavae.batching import chunk_size, contrast, in_chunks, join_batches
from pyro_eavae.infer.posterior import completed
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.posterior import summarise_guide
from pyro_eavae.observations import Observations

BATCH = 64  # on a CPU
REGION_STRIDES = 8  # along an image's shorter side. A region is two strides wide
TINY = 1e-9  # keeps the logarithm of a zero finite
TAME_SHARE = 0.99  # of a column's residuals. The others may be wild, and count as no larger
SMALLEST_UNIT = 1e-6  # of a column's level, which is about what float32 can tell apart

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


def measure(vae: EAVAE, batch: Observations, units: Tensor | None = None, wants_elbo: Tensor | None = None) -> Features:
    """For any number of observations, in any `column_units`. `wants_elbo` (N,) says which need the slow ELBO."""
    wanted = torch.zeros(len(batch), dtype=torch.bool) if wants_elbo is None else wants_elbo

    def work(rows: Tensor) -> Features:
        return _measure(vae, batch[rows].to(vae.device), units, bool(wanted[rows].any()))

    *columns, elbo = (column.double() for column in in_full_batches(work, batch.values, vae.device))
    return Features._make([*columns, elbo.masked_fill(~wanted, torch.nan)])


def column_units(vae: EAVAE, batch: Observations) -> Tensor:
    """The usual level of each column of some vectors, and the usual size of its residual, (2, D)."""
    errors = (batch.values - vae.reconstruct(batch.values, refine=False, **batch.keywords)).abs()
    sizes = errors.minimum(errors.nanquantile(TAME_SHARE, 0)).square().nanmean(0).sqrt()
    levels = batch.values.nanmedian(0).values.nan_to_num(0)
    return torch.stack([levels, sizes.nan_to_num(1) + SMALLEST_UNIT * levels.abs() + TINY])


def in_full_batches(
    work: Callable[[Tensor], Iterable[Tensor]], x: Tensor, device: torch.device, size: int = BATCH
) -> list[Tensor]:
    """Call a function of row numbers on all rows of `x`, as many at a time as suit the device, and join its results.

    Matrix products round differently at different batch sizes. So a CPU's batches are padded to one `size`, and there a
    score does not depend on what is scored beside it, even in its last digit.
    """
    size = chunk_size(x[0].numel(), size)

    def on_chunk(some: slice) -> list[Tensor]:
        count = some.stop - some.start
        rows = some.start + torch.arange(size if device.type == "cpu" else count).clamp(max=count - 1)
        return [result.cpu()[:count] for result in work(rows)]

    return join_batches(in_chunks(on_chunk, len(x), x[0].numel(), device, size))


def as_images(x: Tensor) -> Tensor:
    """Vectors (N, D) count as grey images of one row."""
    return x[:, None, None] if x.dim() == 2 else x


@torch.no_grad()
def _measure(vae: EAVAE, batch: Observations, units: Tensor | None, with_elbo: bool) -> Features:
    q, reconstruction, elbo = summarise_guide(vae, batch, elbo=with_elbo)
    x = batch.values
    if batch.mask is not None:  # to be ranked among whole observations, one with holes is completed
        x = completed(vae, batch)
        q, reconstruction, _ = summarise_guide(vae, Observations(x, None, batch.covariates))
    level, unit = (0.0, 1.0) if units is None else units.to(x.device)
    residual = as_images((x - reconstruction) / unit)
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
        "contrast": contrast(as_images((x - level) / unit)),
    }
    statistics = torch.stack([columns[name] for name in STATISTICS], 1)
    return Features(statistics, q.z_mean, region_errors, elbo)
