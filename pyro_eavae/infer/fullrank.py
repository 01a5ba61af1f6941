"""Refinement: for each observation, the full-covariance Gaussian over the guide's noise with the highest ELBO.

It starts from the standard Normal, which is the guide, and has two stages. Damped Gauss-Newton steps come close, and
need no backward pass through the decoder. Stochastic natural-gradient steps on the exact ELBO then finish, whatever the
likelihood (Opper and Archambeau, 2009; Khan and Rue, 2023). Fixed points take the place of random draws in both.
"""

import itertools
import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from pyro_eavae.devices import seeded
from pyro_eavae.distributions.helpers import elementwise
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.infer import reparam
from pyro_eavae.infer.log_density import Gaussian, LogDensity
from pyro_eavae.infer.traces import VectorisedProgram

MOST_LATENTS = 2048
MOST_LATENTS_TO_PRECONDITION = 512  # beyond this, a full covariance costs a sampler more than it saves
MOST_CONFIGURATIONS = 64  # of the discrete sites of one observation
FEWEST_POINTS, ELBO_POINTS = 16, 64
MOST_WIDENING = 3.0  # the factor by which one step may widen the Gaussian
SMALL_GAIN, SMALL_GAIN_OF_A_LATENT = 2.0, 1 / 16  # nats: a step that gains less may be noise

MOST_ITERATIONS = 12  # of Gauss-Newton
ROUGH_TOLERANCE = 20.0  # nats: Gauss-Newton stops when a step is expected to gain less

MOST_EPOCHS = 12  # passes over the points, in the second stage
STEPS = 3  # in an epoch. Each is a pass through the program, which a GPU cannot overlap with the next
LEARNING_RATE = 0.6  # a higher rate amplifies rounding errors
# The longest moves of the mean, in sds of the current Gaussian: by a gradient step, and by the Newton step that ends an
# epoch. Neither is checked against the ELBO, and a longer one can overshoot where the posterior is a narrow funnel.
LONGEST_STEP, LONGEST_CORRECTION = 2.0, 8.0
SMOOTHING = 2.5  # the factor by which one epoch spreads its points
MEAN_TOLERANCE, LOG_SD_TOLERANCE = 1.0, 0.4  # epochs stop when no mean, in sds, and no sd needs a larger correction

USE_THE_GUIDE = "Pass refine=False (--no-refine) for the guide's own answer."


class Derivatives(NamedTuple):
    """Under a Gaussian: the ELBO (N,), and the log density's mean gradient and negative Hessian, in its own sds."""

    elbo: Tensor
    gradient: Tensor
    precision: Tensor


Rows = TypeVar("Rows", Gaussian, Derivatives)


def continuous_parts(program: VectorisedProgram) -> list[LogDensity]:
    """The posterior's density at each configuration of the discrete sites. Without any, that is one density."""
    programs = [reparam.with_globals_fixed(program)]
    for name, site in programs[0].latents.items():
        if not site.is_discrete:
            continue
        single = elementwise(site.example)
        options = single.enumerate_support(expand=False) if single.has_enumerate_support else None
        elements = site.size // math.prod(single.event_shape)
        if options is None or len(options) ** elements * len(programs) > MOST_CONFIGURATIONS:
            raise UsageError(
                f"Refinement lists every value of the discrete sites, up to {MOST_CONFIGURATIONS} combinations, and "
                f"{name!r} makes more. {USE_THE_GUIDE}"
            )
        values = [torch.stack(value) for value in itertools.product(options, repeat=elements)]
        programs = [each.fixing({name: value}) for each in programs for value in values]
    return [LogDensity(each) for each in programs]


def preconditioned(density: LogDensity, always: bool = False) -> LogDensity:
    """The density in the coordinates of its fitted Gaussian, if that is worth its cost to a sampler, or `always`."""
    is_fitted = always or density.size <= MOST_LATENTS_TO_PRECONDITION
    return replace(density, gaussian=fit_gaussian(density)) if is_fitted else density


@torch.no_grad()
def fit_gaussian(density: LogDensity) -> Gaussian:
    """Each observation takes its own steps, and stops by itself, so the others reach it only through rounding."""
    if density.size > MOST_LATENTS:
        raise UsageError(f"Refinement takes up to {MOST_LATENTS:,} latents, not {density.size:,}. {USE_THE_GUIDE}")
    identity = torch.eye(density.size, dtype=density.x.dtype, device=density.x.device).repeat(len(density.x), 1, 1)
    guide = Gaussian(density.x.new_zeros(len(density.x), density.size), identity)
    points = _simplex_points(density.size).to(density.x, non_blocking=True)
    return _natural_gradient_ascent(density, points, _gauss_newton(density, points, guide))


def _gauss_newton(density: LogDensity, points: Tensor, best: Gaussian) -> Gaussian:
    """A step that does not raise the ELBO is taken back, and tried again at a third of the size."""
    at_best = _gauss_newton_derivatives(density, points, best)
    step_size = torch.ones_like(at_best.elbo)
    active = torch.arange(len(step_size), device=step_size.device)
    for iteration in range(MOST_ITERATIONS):
        proposal, gain, is_widest = _newton_step(_rows(best, active), _rows(at_best, active), step_size[active])
        # Widening gains few nats, so a guide that is far too narrow must not stop for that reason.
        goes_on = (gain > (ROUGH_TOLERANCE if iteration else _small_gain(density))) | is_widest
        if iteration:  # the last step needs no trial, unless it is the first: a good guide is better left alone
            _put(best, active, proposal, where=~goes_on)
        if not len(going_on := goes_on.nonzero()[:, 0]):  # the one place where the host waits
            break
        active, proposal = active[going_on], _rows(proposal, going_on)
        found = _gauss_newton_derivatives(density.only(active), points, proposal)
        is_better = found.elbo > at_best.elbo[active]
        _put(best, active, proposal, where=is_better)
        _put(at_best, active, found, where=is_better)
        step_size[active] = torch.where(is_better, (2 * step_size[active]).clamp(max=1), step_size[active] / 3)
    return best


def _natural_gradient_ascent(density: LogDensity, points: Tensor, gaussian: Gaussian) -> Gaussian:
    """The mean moves several times in each epoch, and the covariance once, at its end."""
    active = torch.arange(len(density.x), device=density.x.device)
    slack = min(1, math.sqrt(density.size / FEWEST_POINTS))  # the largest of fewer corrections has less noise
    for epoch in range(1, MOST_EPOCHS + 1):
        unsettled, start = density.only(active), _rows(gaussian, active)
        if epoch == 2:  # a posterior that needs more than one is rough, and wider points smooth its lesser peaks away
            start, _ = _epoch(unsettled, start, SMOOTHING * points[::2])
        visited, derivatives = _epoch(unsettled, start, points)
        # Later epochs are averaged with the earlier ones, since a rough decoder makes each one's estimates noisy.
        step_size = torch.full_like(derivatives.elbo, min(1, 2 / epoch))
        corrected, gain, _ = _newton_step(visited, derivatives, step_size, LONGEST_CORRECTION)
        # No answer is better than a wrong one.
        gaussian.mean[active] = corrected.mean.masked_fill(derivatives.elbo.isinf()[:, None], torch.nan)
        gaussian.factor[active] = corrected.factor
        sd, earlier_sd = corrected.factor.norm(dim=2), visited.factor.norm(dim=2)
        moves, widenings = (corrected.mean - visited.mean) / sd, (sd / earlier_sd).log()
        is_moving = ((moves.abs() > slack * MEAN_TOLERANCE) | (widenings.abs() > slack * LOG_SD_TOLERANCE)).any(1)
        active = active[is_moving | (gain > _small_gain(density))]  # the gain also sees the correlations change
        if not len(active):
            return gaussian
    warn(f"Refinement did not converge for {len(active)} of {len(density.x)} observations, so it is only rough there.")
    return gaussian


def _small_gain(density: LogDensity) -> float:
    return max(SMALL_GAIN, SMALL_GAIN_OF_A_LATENT * density.size)


def _epoch(density: LogDensity, start: Gaussian, points: Tensor) -> tuple[Gaussian, Derivatives]:
    """Move the mean along its natural gradient. Returns the Gaussian at its average position, and derivatives there.

    Each step uses antithetic pairs of points. A pair's mean gradient moves the Gaussian, and the difference between
    its gradients, which hardly depends on where the Gaussian is, gives the Hessian.
    """
    shift = torch.zeros_like(start.mean)  # of the mean, in sds
    shifts, pairs, values, gradients = [], [], [], []
    for some in points.tensor_split(STEPS):
        pairs.append(reparam.for_every_observation(torch.cat([some, -some]), density.x))
        shifts.append(shift.expand_as(pairs[-1]))
        value, gradient = density.with_gradient(start.noise(pairs[-1] + shift))
        values.append(value)
        gradients.append(start.whitened(gradient))
        move = LEARNING_RATE * gradients[-1].mean(0).nan_to_num(0, 0, 0)
        shift = shift + _shortened(move, LONGEST_STEP)
    visited = Gaussian(start.noise(torch.cat(shifts).mean(0, keepdim=True))[0], start.factor)
    return visited, _averaged(start, torch.cat(pairs), torch.cat(values), torch.cat(gradients))


def _shortened(moves: Tensor, longest: float) -> Tensor:
    return moves * (longest / moves.norm(dim=1, keepdim=True)).clamp(max=1)


def _rows(batch: Rows, rows: Tensor) -> Rows:
    return type(batch)(*(values[rows] for values in batch))


def _put(batch: Rows, rows: Tensor, new: Rows, where: Tensor) -> None:
    for values, new_values in zip(batch, new):
        values[rows] = new_values.where(where.reshape(-1, *[1] * (values.dim() - 1)), values[rows])


def _gauss_newton_derivatives(density: LogDensity, points: Tensor, gaussian: Gaussian) -> Derivatives:
    """As if the location of x were linear in the noise. Its Jacobian comes from a regression."""
    white = reparam.for_every_observation(points, density.x)
    value, prior_gradient, location, score = density.with_linearisation(gaussian.noise(white))
    location = location - location.mean(0)  # or rounding in the large common part would swamp the Jacobian
    inner_products = score.transpose(0, 1) @ location.permute(1, 2, 0)
    # Each point's score times the Jacobian, which is the covariance of the location with the points.
    gradient = gaussian.whitened(prior_gradient) + torch.einsum("nkj,jni->kni", inner_products, white) / len(white)
    return _averaged(gaussian, white, value, gradient)


def _averaged(gaussian: Gaussian, white: Tensor, value: Tensor, gradient: Tensor) -> Derivatives:
    """By Stein's lemma, the mean Hessian is the covariance of the gradient with the position."""
    elbo = (value - reparam.standard_log_density(white).sum(-1)).mean(0) + gaussian.log_volume()
    precision = -torch.einsum("kni,knj->nij", gradient, white) / len(white)
    is_finite = elbo.isfinite() & precision.isfinite().all(2).all(1)
    identity = torch.eye(white.shape[-1], dtype=white.dtype, device=white.device)
    return Derivatives(
        elbo.where(is_finite, -torch.inf),
        gradient.mean(0).where(is_finite[:, None], 0),
        ((precision + precision.mT) / 2).where(is_finite[:, None, None], identity),
    )


def _newton_step(
    start: Gaussian, derivatives: Derivatives, step_size: Tensor, longest: float = math.inf
) -> tuple[Gaussian, Tensor, Tensor]:
    """The Gaussian after a Newton step, and the ELBO that the step would gain if the posterior were Gaussian.

    The third result says, for each observation, whether the step reached the limit `MOST_WIDENING`.
    """
    precisions, axes = torch.linalg.eigh(derivatives.precision)
    is_widest = (precisions.abs().amin(1) < MOST_WIDENING**-2) & (step_size == 1)
    precisions = precisions.abs().clamp(min=MOST_WIDENING**-2)
    gradient = torch.einsum("nij,ni->nj", axes, derivatives.gradient)
    step_size = step_size[:, None]
    # A short step holds back most along the flattest axes, where the Hessian is least to be trusted.
    variances = 1 / (step_size * precisions + 1 - step_size)
    move = _shortened(step_size * variances * gradient, longest)
    gain = move * (gradient - precisions * move / 2) + (precisions * (1 - variances) + variances.log()) / 2
    turned = start.factor @ axes
    mean = start.mean + torch.einsum("nij,nj->ni", turned, move)
    return Gaussian(mean, (turned * variances.sqrt()[:, None]) @ axes.mT), gain.sum(1), is_widest


@lru_cache(maxsize=4)
def _simplex_points(size: int) -> Tensor:
    """As few points as can have exactly the mean and covariance of a standard Normal."""
    count = max(size + 1, FEWEST_POINTS)
    with seeded(0):
        draws = torch.randn(count, size, dtype=torch.float64, device="cpu")
    return torch.linalg.qr(draws - draws.mean(0)).Q * count**0.5


def mixture_weights(components: list[LogDensity]) -> Tensor:
    """The posterior probability of each configuration of the discrete sites, from its ELBO, (components, N)."""
    density = components[0]
    if len(components) == 1:
        return density.x.new_ones(1, len(density.x))
    white = reparam.for_every_observation(reparam.uncorrelated_points(ELBO_POINTS, density.size), density.x)
    elbos = torch.stack([component.log_weights(white).mean(0) for component in components])
    return elbos.nan_to_num(-torch.inf).softmax(0)
