"""A Laplace prior times a Normal message: the prior where the message is faint, and nearly Normal where it is strong.

On each side of the prior's peak the density is the tail of a Normal, so everything about it has a closed form.
In units of the message's sd, a side has the density exp(−cut · y − y² / 2) for y ≥ 0: a standard Normal beyond `cut`.
"""

import math
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Laplace, constraints, register_kl
from torch.nn.functional import logsigmoid

FAR = 5.0  # beyond this cut, erfc loses the tail to rounding, and a continued fraction has converged
FRACTION_DEPTH = 6
LEAST_PRECISION = 1e-6


class TiltedLaplace(dist.TorchDistribution):
    """q(z) ∝ Laplace(z; loc, scale) · exp(drive · (z − loc) − precision · (z − loc)² / 2)."""

    arg_constraints = {"drive": constraints.real, "precision": constraints.positive}
    support = constraints.real
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, drive: Tensor, precision: Tensor) -> None:
        self.loc, self.scale = loc, scale
        self.drive, self.precision = torch.broadcast_tensors(drive, precision + LEAST_PRECISION)
        self.unit = self.precision.rsqrt()
        self.cuts = ((1 / scale + self.drive) * self.unit, (1 / scale - self.drive) * self.unit)  # below, above
        super().__init__(self.cuts[0].shape, validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "TiltedLaplace":
        if batch_shape == self.batch_shape:
            return self
        return TiltedLaplace(self.loc, self.scale, self.drive.expand(batch_shape), self.precision - LEAST_PRECISION)

    @cached_property
    def sides(self) -> tuple["Side", "Side"]:
        return Side(self.cuts[0]), Side(self.cuts[1])

    @cached_property
    def log_odds(self) -> Tensor:
        """Of lying above `loc`."""
        below, above = self.sides
        return above.log_area - below.log_area

    @cached_property
    def shares(self) -> tuple[Tensor, Tensor]:
        return torch.sigmoid(-self.log_odds), torch.sigmoid(self.log_odds)

    @cached_property
    def log_area(self) -> Tensor:
        below, above = self.sides
        return torch.logaddexp(below.log_area, above.log_area)

    @property
    def mean(self) -> Tensor:
        (below, above), (share_below, share_above) = self.sides, self.shares
        return self.loc + self.unit * (share_above * above.mean - share_below * below.mean)

    @property
    def variance(self) -> Tensor:
        (below, above), (share_below, share_above) = self.sides, self.shares
        within = share_below * below.variance + share_above * above.variance
        between = share_below * share_above * (below.mean + above.mean).square()
        return (within + between) / self.precision

    def log_prob(self, value: Tensor) -> Tensor:
        (below, above), is_above = self.sides, value > self.loc
        y = (value - self.loc).abs() / self.unit
        within_side = torch.where(is_above, above.log_density(y), below.log_density(y))
        return within_side + logsigmoid(self.log_odds.where(is_above, -self.log_odds)) - self.unit.log()

    def icdf(self, level: Tensor) -> Tensor:
        (below, above), (share_below, share_above) = self.sides, self.shares
        is_above = level > share_below
        beyond = torch.where(is_above, 1 - level, level) / torch.where(is_above, share_above, share_below)
        cut, mean = above.cut.where(is_above, below.cut), above.mean.where(is_above, below.mean)
        distance = self.unit * _distance_with_share_beyond(beyond, cut.to(beyond), mean.to(beyond))
        return self.loc + distance.where(is_above, -distance)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        level = torch.rand(self._extended_shape(sample_shape), dtype=self.unit.dtype, device=self.unit.device)
        return self.icdf(level.clamp(min=torch.finfo(level.dtype).eps / 2))


class Side:
    """exp(−cut · y − y² / 2) on y ≥ 0: the logarithm of its area, and its mean and variance once normalised."""

    def __init__(self, cut: Tensor) -> None:
        self.cut = cut
        self.log_area, self.mean, self.variance = _SideMoments.apply(cut)

    def log_density(self, y: Tensor) -> Tensor:
        near_cut = self.cut.clamp(max=0)
        # For a negative cut, the square is completed first: both terms of the plain form would be huge.
        completed = -(y + near_cut).square() / 2 - torch.special.log_ndtr(-near_cut) - math.log(2 * math.pi) / 2
        return completed.where(self.cut < 0, -y * (self.cut + y / 2) - self.log_area)


class _SideMoments(torch.autograd.Function):
    """Each of these is minus the slope of the one before it, which spares differentiating the approximations."""

    @staticmethod
    def forward(context: Any, cut: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        is_far, near, far = cut > FAR, cut.clamp(max=FAR), cut.clamp(min=FAR)
        near_log_area = (torch.erfc(near * 0.5**0.5) * math.sqrt(math.pi / 2)).log() + near.square() / 2
        near_height = torch.exp(-near_log_area)  # of the density at y = 0
        near_mean = near_height - near

        fraction = FRACTION_DEPTH / (far + 1)
        for numerator in range(FRACTION_DEPTH - 1, 1, -1):
            fraction = numerator / (far + fraction)
        far_mean = 1 / (far + fraction)

        log_area = torch.where(is_far, -(far + far_mean).log(), near_log_area)
        mean = torch.where(is_far, far_mean, near_mean)
        variance = torch.where(is_far, far_mean * (fraction - far_mean), 1 - near_height * near_mean)
        context.save_for_backward(mean, variance)
        context.mark_non_differentiable(variance)
        return log_area, mean, variance

    @staticmethod
    def backward(context: Any, by_log_area: Tensor, by_mean: Tensor, _by_variance: Tensor) -> Tensor:
        mean, variance = context.saved_tensors
        return -(by_log_area * mean + by_mean * variance)


def _distance_with_share_beyond(share: Tensor, cut: Tensor, mean: Tensor) -> Tensor:
    """The y that leaves `share` of a side's mass further out."""
    share = share.clamp(max=1 - torch.finfo(share.dtype).eps)
    near = cut.clamp(max=FAR)
    near_distance = -torch.special.ndtri(share * torch.erfc(near * 0.5**0.5) / 2) - near
    # Far out the hazard is all but a straight line, so −log(share) is a quadratic in y.
    depth, hazard, slope = -share.log(), cut.clamp(min=FAR) + mean, 1 - mean.clamp(max=1 / FAR).square()
    far_distance = 2 * depth / (hazard + (hazard.square() + 2 * slope * depth).sqrt())
    return torch.where(cut > FAR, far_distance, near_distance)


@register_kl(TiltedLaplace, Laplace)
def _kl_to_a_laplace(q: TiltedLaplace, p: Laplace) -> Tensor:
    if not _is_a_view_of(p.loc, q.loc):  # comparing the values would make a GPU wait
        raise NotImplementedError("The closed form needs the prior's own peak.")
    entropy = q.log_area + q.unit.log() + 0.5
    mean_distance = torch.zeros((), device=entropy.device)
    for side, share in zip(q.sides, q.shares):
        entropy = entropy + share * side.mean * side.cut / 2
        mean_distance = mean_distance + share * side.mean * q.unit
    return mean_distance / p.scale + (2 * p.scale).log() - entropy


def _is_a_view_of(expanded: Tensor, original: Tensor) -> bool:
    first, second = torch.broadcast_tensors(expanded, original)
    strides = zip(first.shape, first.stride(), second.stride())
    return first.data_ptr() == second.data_ptr() and all(size == 1 or one == other for size, one, other in strides)
