"""A posterior's marginal moments, and the closed-form shortcut to those of our own guide."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import scipy.stats
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_eavae.data.images import join_batches
from pyro_eavae.models.distributions import moments_of, quantile
from pyro_eavae.models.encoders import Encoding

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE

NODES = 20
NODES_FOR_SEVERAL_SCALES = 64


@dataclass(frozen=True)
class Posterior:
    """One row per image: `z_mean` and `z_std` are (N, units), `s_mean` and `s_std` are (N,).

    A plain VAE is the case s = 1, so its `s_mean` is 1 and its `s_std` is 0. With several scales they are (N, scales).
    """

    z_mean: Tensor
    z_std: Tensor
    s_mean: Tensor
    s_std: Tensor

    @property
    def width(self) -> Tensor:
        """The paper's uncertainty: the mean sd of z, (N,)."""
        return self.z_std.mean(-1)

    @property
    def scale(self) -> Tensor:
        """One number per image, (N,): `s_mean`, or the geometric mean of several."""
        return self.s_mean if self.s_mean.dim() == 1 else self.s_mean.log().mean(-1).exp()

    @classmethod
    def of(cls, z: tuple[Tensor, Tensor], s: tuple[Tensor, Tensor] | None) -> "Posterior":
        """From each site's mean and sd, whatever dimensions of size 1 a user's plates have left in them."""
        z_mean, z_std = (moment.flatten(1) for moment in z)
        if s is None:
            return Posterior(z_mean, z_std, z_mean.new_ones(len(z_mean)), z_mean.new_zeros(len(z_mean)))
        return Posterior(z_mean, z_std, *(moment[..., None].flatten(1).squeeze(1) for moment in s))

    @classmethod
    def join(cls, parts: Iterable["Posterior"]) -> "Posterior":
        return Posterior(*join_batches(vars(part).values() for part in parts))

    def to(self, device: torch.device) -> "Posterior":
        return Posterior(*(moment.to(device) for moment in vars(self).values()))


def closed_form_moments(vae: "EAVAE", encoding: Encoding) -> Posterior:
    """Integrates s out by a fixed quadrature. It applies only to a guide that is q(s | x) q(z | s, x)."""
    s_guide = encoding.s
    if s_guide is None:
        z_guide = encoding.z(None)
        return Posterior.of((z_guide.mean, z_guide.stddev), None)
    nodes, weights = _quadrature(s_guide, next(vae.parameters()))
    s_moments = moments_of(s_guide) or mixture_moments(weights, nodes, torch.zeros_like(nodes))
    z_guide = encoding.z(nodes)
    z_moments = z_guide.mean, z_guide.stddev
    depends_on_s = len(z_guide.batch_shape) > 1
    return Posterior.of(mixture_moments(weights, *z_moments) if depends_on_s else z_moments, s_moments)


def mixture_moments(weights: Tensor, means: Tensor, sds: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and sd of a mixture whose components lie along the first dimension."""
    weights = weights.reshape(-1, *[1] * (means.dim() - 1))
    mean = (weights * means).sum(0)
    return mean, (weights * ((means - mean).square() + sds.square())).sum(0).sqrt()


@cache
def even_levels(count: int, size: int) -> np.ndarray:
    """`count` points in the unit cube of `size` dimensions: evenly spaced along each, and in mirrored pairs."""
    half = scipy.stats.qmc.LatinHypercube(size, scramble=False, rng=0).random(count // 2) / 2
    half = np.where(np.random.default_rng(0).random(half.shape) < 0.5, half, 1 - half)
    return np.concatenate([half, 1 - half])


def _quadrature(guide: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes (K, N) and weights (K,) for expectations over s: Gauss-Laguerre in each tail's log probability."""
    if guide.event_shape:
        levels = even_levels(NODES_FOR_SEVERAL_SCALES, guide.event_shape[0])
        weights = np.full(len(levels), 1 / len(levels))
    else:
        depths, half_weights = np.polynomial.laguerre.laggauss(NODES // 2)
        tail = np.exp(-depths) / 2
        levels, weights = np.concatenate([tail, 1 - tail]), np.tile(half_weights, 2) / 2
    nodes = quantile(guide, torch.tensor(levels, device=like.device)[:, None])
    return nodes.to(like.dtype), torch.tensor(weights).to(like)
