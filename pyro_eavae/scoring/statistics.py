"""What the posterior and the residual say about each image. None of it depends on the batch or on chance."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from pyro_eavae.data.images import Images, batches, contrast, join_batches
from pyro_eavae.models.answers import ElboPrecision, explain
from pyro_eavae.models.posterior import Posterior
from pyro_eavae.models.vae import EAVAE

BATCH = 64
REGIONS = 8  # strides along the shorter side. A region is two strides wide

STATISTICS = {
    "width": "posterior width",
    "scale": "scale",
    "signal": "length of the posterior mean",
    "reconstruction_error": "reconstruction error",
    "residual_detail": "fine detail in the residual",
    "worst_region": "error in the worst region",
    "contrast": "contrast",
}


class Measured(NamedTuple):
    """`statistics` is (N, len(STATISTICS)), all positive. `elbo` is (N,), or NaN where it was not asked for."""

    statistics: Tensor
    z_mean: Tensor
    elbo: Tensor


def full_batch(x: Tensor) -> Tensor:
    """Pad to `BATCH` images: matrix products round differently at different batch sizes."""
    return pad(x, (0, 0, 0, 0, 0, 0, 0, BATCH - len(x))).contiguous()


def steady_posterior(vae: EAVAE, images: Images) -> Posterior:
    """`vae.posterior`, with each image's result independent of the others to the last bit."""
    q = Posterior.join(vae.posterior(full_batch(x)) for x in batches(images, BATCH))
    return Posterior(*(moment[: len(images)] for moment in vars(q).values()))


def measure(vae: EAVAE, chunks: Iterable[Tensor], elbo: ElboPrecision | None = None) -> Measured:
    """One row for each image of each chunk (N, C, H, W)."""
    pieces = (x for chunk in chunks for x in chunk.split(BATCH))
    parts = ([column[: len(x)] for column in _measure(vae, full_batch(x), elbo)] for x in pieces)
    return Measured(*(column.double().cpu() for column in join_batches(parts)))


@torch.no_grad()
def _measure(vae: EAVAE, x: Tensor, elbo: ElboPrecision | None) -> Measured:
    q, reconstruction, elbos = explain(vae, x, elbo=elbo)
    residual = x - reconstruction
    energy = residual.square().mean(1, keepdim=True)
    region = max(1, min(x.shape[2:]) // REGIONS)
    columns = {
        "width": q.width,
        "scale": q.scale,
        "signal": q.z_mean.norm(dim=1),
        "reconstruction_error": energy.mean((1, 2, 3)),
        "residual_detail": sum(residual.diff(dim=axis).square().mean((1, 2, 3)) for axis in (2, 3)),
        "worst_region": avg_pool2d(energy, 2 * region, region).amax((1, 2, 3)),
        "contrast": contrast(x),
    }
    return Measured(torch.stack([torch.as_tensor(columns[name]) for name in STATISTICS], 1), q.z_mean, elbos)
