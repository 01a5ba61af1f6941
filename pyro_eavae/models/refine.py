"""Refinement: for each image, the best full-covariance Normal over the guide's noise.

The guide itself is the standard Normal there, so refinement starts from it, keeps its shape, and cannot do worse.
Each round reads the posterior's slope and curvature from gradients at fixed points, and takes a Newton step.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pyro_eavae.chunks import chunk_size
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.posterior import Posterior, even_levels
from pyro_eavae.models.program import Draws
from pyro_eavae.models.target import Target
from pyro_eavae.models.transport import noise_at, standard_log_density

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE

MOST_LATENTS = 2048
MOST_ROUNDS = 40
FEWEST_POINTS = 32
SETTLED = 0.3  # nats: what one more round is expected to gain
WIDEST_CHANGE = 3.0  # the factor by which a round may widen the Normal
MOMENT_DRAWS = 1024
MOST_IMAGES_AT_ONCE = 16


class Gaussian(NamedTuple):
    """noise = mean + factor · a standard Normal, with `mean` (N, size) and `factor` (N, size, size)."""

    mean: Tensor
    factor: Tensor

    @classmethod
    def standard(cls, target: Target) -> "Gaussian":
        identity = torch.eye(target.size).to(target.x)
        return cls(target.x.new_zeros(len(target.x), target.size), identity.expand(len(target.x), -1, -1))

    def noise(self, white: Tensor) -> Tensor:
        return self.mean + torch.einsum("nij,knj->kni", self.factor, white)

    def whitened(self, gradient: Tensor) -> Tensor:
        """A gradient by the noise, as one by the standard Normal behind it."""
        return torch.einsum("nij,kni->knj", self.factor, gradient)

    def log_volume(self) -> Tensor:
        return torch.linalg.slogdet(self.factor).logabsdet


class RefinedPosterior(Posterior):
    """What `posterior(x, refine=True)` returns. Besides its moments, it can be drawn from."""

    __slots__ = ("_fits",)
    _fits: list[tuple[Target, Gaussian, int]]

    def sample(self, count: int = 1) -> Draws:
        """Joint draws of every latent of each image, by site: `z` is (count, N, units), and `s` is (count, N)."""
        parts = []
        for target, gaussian, images in self._fits:
            draws = target.latents(gaussian.noise(torch.randn(count, *gaussian.mean.shape).to(gaussian.mean)))
            parts.append({name: values[:, :images].to(self.z_mean.device) for name, values in draws.items()})
        return {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}


def refine(vae: "EAVAE", x: Tensor, mask: Tensor | None = None) -> RefinedPosterior:
    if not len(x):
        raise UsageError("There are no images to refine.")
    fits = [(target, fit_gaussian(target), images) for target, images in _equal_chunks(vae, x, mask)]
    q = RefinedPosterior(**vars(Posterior.join(_moments(*fit).to(x.device) for fit in fits)))
    object.__setattr__(q, "_fits", fits)
    return q


@torch.no_grad()
def fit_gaussian(target: Target) -> Gaussian:
    """A step that does not raise an image's ELBO is taken back, and tried again at a third of the length."""
    if target.size > MOST_LATENTS:
        raise UsageError(
            f"A full covariance is limited to {MOST_LATENTS:,} latents, and this model has {target.size:,}."
        )
    best = Gaussian.standard(target)
    elbo, slope, curvature = _survey(target, best)
    pace = torch.ones_like(elbo)
    for _ in range(MOST_ROUNDS):
        proposal, expected_gain = _newton_step(best, slope, curvature, pace)
        is_moving = expected_gain > SETTLED
        if not is_moving.any():
            break
        found = _survey(target, proposal)
        is_better = is_moving & (found[0] > elbo)
        mean, factor, elbo, slope, curvature = (
            torch.where(is_better.reshape(-1, *[1] * (new.dim() - 1)), new, old)
            for new, old in zip((*proposal, *found), (*best, elbo, slope, curvature))
        )
        best = Gaussian(mean, factor)
        pace = torch.where(is_better, (2 * pace).clamp(max=1), pace.where(~is_moving, pace / 3))
    return best


def _survey(target: Target, gaussian: Gaussian) -> tuple[Tensor, Tensor, Tensor]:
    """The ELBO, and the mean slope and curvature of the log density under the Normal, in its own sds.

    By Stein's lemma, the curvature is the covariance of the gradient with the position.
    """
    white = _points(target.size).to(target.x)[:, None].expand(-1, len(target.x), -1)
    value, gradient = target.with_gradient(gaussian.noise(white))
    gradient = gaussian.whitened(gradient)
    elbo = (value - standard_log_density(white).sum(-1)).mean(0) + gaussian.log_volume()
    curvature = -torch.einsum("kni,knj->nij", gradient, white) / len(white)
    is_finite = elbo.isfinite() & curvature.isfinite().all(2).all(1)
    identity = torch.eye(target.size).to(curvature)
    return (
        elbo.where(is_finite, -torch.inf),
        gradient.mean(0).where(is_finite[:, None], 0),
        ((curvature + curvature.mT) / 2).where(is_finite[:, None, None], identity),
    )


def _newton_step(start: Gaussian, slope: Tensor, curvature: Tensor, pace: Tensor) -> tuple[Gaussian, Tensor]:
    """The Normal that `pace` of a step leads to, and the ELBO that it would gain if the posterior were Normal."""
    strengths, axes = torch.linalg.eigh(curvature)
    strengths = strengths.abs().clamp(min=WIDEST_CHANGE**-2)
    along = torch.einsum("nij,ni->nj", axes, slope)
    pace = pace[:, None]
    # A short step holds back most along the flattest axes, where the curvature is least to be trusted.
    move = pace * along / (pace * strengths + 1 - pace)
    variances = 1 / (pace * strengths + 1 - pace)
    gain = move * (along - strengths * move / 2) + (strengths * (1 - variances) + variances.log()) / 2
    mean = start.mean + torch.einsum("nij,nj->ni", start.factor @ axes, move)
    return Gaussian(mean, start.factor @ (axes * variances.sqrt()[:, None]) @ axes.mT), gain.sum(1)


@lru_cache(maxsize=4)
def _points(size: int) -> Tensor:
    """Mirrored points with exactly the mean and covariance of a standard Normal."""
    pairs = max(size, FEWEST_POINTS // 2)
    with seeded(0):
        half = torch.linalg.qr(torch.randn(pairs, size, dtype=torch.float64))[0] * pairs**0.5
    return torch.cat([half, -half])


def _equal_chunks(vae: "EAVAE", x: Tensor, mask: Tensor | None) -> Iterator[tuple[Target, int]]:
    """The last is filled up with copies: matrix products round differently at different batch sizes."""
    target = Target(vae, x[:1], None if mask is None else mask[:1], "Refinement")
    values_each = len(_points(target.size)) * max(target.size, math.prod(x.shape[1:]))
    size = chunk_size(values_each, most=MOST_IMAGES_AT_ONCE)
    for start in range(0, len(x), size):
        rows = torch.arange(start, start + size).clamp(max=len(x) - 1)
        yield target.on(x[rows], None if mask is None else mask[rows]), min(size, len(x) - start)


def _moments(target: Target, gaussian: Gaussian, images: int) -> Posterior:
    draws = target.latents(gaussian.noise(_moment_points(target)))
    moments = {name: (values.mean(0)[:images], values.std(0, correction=0)[:images]) for name, values in draws.items()}
    return Posterior.of(moments["z"], moments.get("s"))


def _moment_points(target: Target) -> Tensor:
    """Evenly spread, and then corrected to have no correlations by chance."""
    white = noise_at(even_levels(max(MOMENT_DRAWS, 4 * target.size), target.size), target.x[:1])[:, 0]
    variances, axes = torch.linalg.eigh(white.T @ white / len(white))
    return (white @ (axes * variances.rsqrt()) @ axes.T)[:, None].expand(-1, len(target.x), -1)
