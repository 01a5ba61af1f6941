"""Refinement: for each image, the best full-covariance Normal over the guide's noise.

The guide is the standard Normal there, or nearly so once straightened, and refinement starts from it.
Each round reads the posterior's slope and curvature from gradients at fixed points, and takes a Newton step.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from pyro_eavae.devices import keep_freed_memory, seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.posterior import Posterior, even_levels
from pyro_eavae.models.program import Draws
from pyro_eavae.models.target import Target
from pyro_eavae.models.transport import standard_log_density
from pyro_eavae.progress import progress_bar

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE

MOST_LATENTS = 2048
MOST_ROUNDS = 60
FEWEST_POINTS = 32
SETTLED = 0.3  # nats: what one more round is expected to gain
WIDEST_CHANGE = 3.0  # the factor by which a round may widen the Normal
SECOND_LOOK = 4.0  # the factor by which the second climb starts wider
NEAR = 0.5  # sds, as a root mean square
MOMENT_DRAWS = 1024

Batch = TypeVar("Batch", "Gaussian", "Survey")


class Gaussian(NamedTuple):
    """noise = mean + factor · a standard Normal, with `mean` (N, size) and `factor` (N, size, size)."""

    mean: Tensor
    factor: Tensor

    @classmethod
    def standard(cls, target: Target) -> "Gaussian":
        identity = torch.eye(target.size).to(target.x)
        return cls(target.x.new_zeros(len(target.x), target.size), identity.repeat(len(target.x), 1, 1))

    def noise(self, white: Tensor) -> Tensor:
        return self.mean + torch.einsum("nij,knj->kni", self.factor, white)

    def whitened(self, gradient: Tensor) -> Tensor:
        """A gradient by the noise, as one by the standard Normal behind it."""
        return torch.einsum("nij,kni->knj", self.factor, gradient)

    def holds(self, noise: Tensor) -> Tensor:
        """Whether a point of each image, (N, size), is nearer the mean than most draws are."""
        white = torch.linalg.solve_ex(self.factor, noise - self.mean).result
        return white.square().mean(1) < NEAR**2

    def log_volume(self) -> Tensor:
        return torch.linalg.slogdet(self.factor).logabsdet


class Survey(NamedTuple):
    """Under a Normal: the ELBO (N,), and the log density's mean slope and curvature, in that Normal's own sds."""

    elbo: Tensor
    slope: Tensor
    curvature: Tensor


class RefinedPosterior(Posterior):
    """What `posterior(x, refine=True)` returns. Besides its moments, it can be drawn from."""

    __slots__ = ("_fits",)
    _fits: list[tuple[Target, Gaussian]]

    def sample(self, count: int = 1) -> Draws:
        """Joint draws of every latent of each image, by site: `z` is (count, N, units), and `s` is (count, N)."""
        parts = [
            target.latents(gaussian.noise(torch.randn(count, *gaussian.mean.shape).to(gaussian.mean)))
            for target, gaussian in self._fits
        ]
        return {name: torch.cat([part[name] for part in parts], 1).to(self.z_mean.device) for name in parts[0]}


def refine(vae: "EAVAE", x: Tensor, mask: Tensor | None = None) -> RefinedPosterior:
    """One image at a time: its points fill a batch by themselves, and so not even rounding depends on the others."""
    if not len(x):
        raise UsageError("There are no images to refine.")
    keep_freed_memory()
    first = Target(vae, x[:1], None if mask is None else mask[:1], "Refinement")
    rows = progress_bar(range(len(x)), "refining", unit=" images", delay=5, leave=False, disable=None)
    targets = (first.on(x[row : row + 1], None if mask is None else mask[row : row + 1]) for row in rows)
    fits = [(target, fit_gaussian(target)) for target in targets]
    q = RefinedPosterior(**vars(Posterior.join(_moments(*fit).to(x.device) for fit in fits)))
    object.__setattr__(q, "_fits", fits)
    return q


@torch.no_grad()
def fit_gaussian(target: Target) -> Gaussian:
    """A network's posterior can have lesser peaks. So the climb is made again from a wider Normal, which blurs them."""
    if target.size > MOST_LATENTS:
        raise UsageError(
            f"A full covariance is limited to {MOST_LATENTS:,} latents, and this model has {target.size:,}."
        )
    first, first_elbo = _climb(target, Gaussian.standard(target))
    second, second_elbo = _climb(target, Gaussian(first.mean.clone(), SECOND_LOOK * first.factor), known=first)
    is_higher = second_elbo > first_elbo + SETTLED
    _put(first, is_higher, _rows(second, is_higher))
    return first


def _climb(target: Target, best: Gaussian, known: Gaussian | None = None) -> tuple[Gaussian, Tensor]:
    """A peak and its ELBO. A step that does not raise it is taken back, and tried again at a third of the length.

    An image stops early if it is only heading for a peak that is `known`.
    """
    at_best = _survey(target, best)
    pace = torch.ones_like(at_best.elbo)
    moving = torch.arange(len(pace), device=pace.device)
    for _ in range(MOST_ROUNDS):
        proposal, gain = _newton_step(_rows(best, moving), _rows(at_best, moving), pace[moving])
        is_last = ~(gain > SETTLED)  # so small a step needs no trial
        _put(best, moving[is_last], _rows(proposal, is_last))
        if known is not None:
            is_last |= _rows(known, moving).holds(proposal.mean)
        moving, proposal = moving[~is_last], _rows(proposal, ~is_last)
        if not len(moving):
            break
        found = _survey(target.only(moving), proposal)
        is_better = found.elbo > at_best.elbo[moving]
        _put(best, moving[is_better], _rows(proposal, is_better))
        _put(at_best, moving[is_better], _rows(found, is_better))
        pace[moving] = torch.where(is_better, (2 * pace[moving]).clamp(max=1), pace[moving] / 3)
    return best, at_best.elbo


def _rows(batch: Batch, rows: Tensor) -> Batch:
    return type(batch)(*(values[rows] for values in batch))


def _put(batch: Batch, rows: Tensor, new: Batch) -> None:
    for values, new_values in zip(batch, new):
        values[rows] = new_values


def _survey(target: Target, gaussian: Gaussian) -> Survey:
    """By Stein's lemma, the mean curvature is the covariance of the gradient with the position."""
    white = _points(target.size).to(target.x)[:, None].expand(-1, len(target.x), -1)
    value, gradient = target.with_gradient(gaussian.noise(white))
    gradient = gaussian.whitened(gradient)
    elbo = (value - standard_log_density(white).sum(-1)).mean(0) + gaussian.log_volume()
    curvature = -torch.einsum("kni,knj->nij", gradient, white) / len(white)
    is_finite = elbo.isfinite() & curvature.isfinite().all(2).all(1)
    identity = torch.eye(target.size).to(curvature)
    return Survey(
        elbo.where(is_finite, -torch.inf),
        gradient.mean(0).where(is_finite[:, None], 0),
        ((curvature + curvature.mT) / 2).where(is_finite[:, None, None], identity),
    )


def _newton_step(start: Gaussian, survey: Survey, pace: Tensor) -> tuple[Gaussian, Tensor]:
    """The Normal that `pace` of a step leads to, and the ELBO that it would gain if the posterior were Normal."""
    strengths, axes = torch.linalg.eigh(survey.curvature)
    strengths = strengths.abs().clamp(min=WIDEST_CHANGE**-2)
    along = torch.einsum("nij,ni->nj", axes, survey.slope)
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


def _moments(target: Target, gaussian: Gaussian) -> Posterior:
    draws = target.latents(gaussian.noise(_moment_points(target.size).to(target.x)[:, None]))
    moments = {name: (values.mean(0), values.std(0, correction=0)) for name, values in draws.items()}
    return Posterior.of(moments["z"], moments.get("s"))


@lru_cache(maxsize=4)
def _moment_points(size: int) -> Tensor:
    """Evenly spread, and then corrected to have no correlations by chance."""
    white = torch.special.ndtri(torch.tensor(even_levels(max(MOMENT_DRAWS, 4 * size), size)))
    variances, axes = torch.linalg.eigh(white.T @ white / len(white))
    return white @ (axes * variances.rsqrt()) @ axes.T
