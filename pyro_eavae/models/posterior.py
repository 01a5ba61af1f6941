"""The guide's marginal moments, by fixed quadrature over s."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_eavae.data.images import join_batches
from pyro_eavae.models.families import quantile


@dataclass(frozen=True)
class Posterior:
    """One row per image: `z_mean` and `z_std` are (N, units), `s_mean` and `s_std` are (N,).

    A plain VAE is the case s = 1, so its `s_mean` is 1 and its `s_std` is 0.
    """

    z_mean: Tensor
    z_std: Tensor
    s_mean: Tensor
    s_std: Tensor

    @property
    def width(self) -> Tensor:
        """The paper's uncertainty: the mean sd of z, (N,)."""
        return self.z_std.mean(-1)

    @classmethod
    def join(cls, parts: Iterable["Posterior"]) -> "Posterior":
        return cls(*join_batches(vars(part).values() for part in parts))


def quadrature(guide: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes (K, N) and weights (K,) for expectations over s: Gauss-Laguerre in each tail's log probability."""
    depths, weights = (torch.tensor(array, device=like.device) for array in np.polynomial.laguerre.laggauss(10))
    tail = torch.exp(-depths) / 2
    nodes = quantile(guide, torch.cat([tail, 1 - tail])[:, None])
    return nodes.to(like.dtype), torch.cat([weights, weights]).to(like.dtype) / 2


def mixture_moments(weights: Tensor, means: Tensor, sds: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and sd of a mixture whose components lie along the first dimension."""
    weights = weights.reshape(-1, *[1] * (means.dim() - 1))
    mean = (weights * means).sum(0)
    return mean, (weights * ((means - mean).square() + sds.square())).sum(0).sqrt()
