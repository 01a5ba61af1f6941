"""A Laplace prior times a Normal message: the prior where the message is faint, and nearly Normal where it is strong.

On each side of the prior's peak the density is the tail of a Normal, so everything about it has a closed form.
A side is measured in units of the message's sd.
"""

from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Laplace, constraints, register_kl
from torch.nn.functional import logsigmoid

from pyro_eavae.models.normal_tail import Tail, distance_leaving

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
    def sides(self) -> tuple[Tail, Tail]:
        return Tail.beyond(self.cuts[0]), Tail.beyond(self.cuts[1])

    @cached_property
    def log_odds(self) -> Tensor:
        """Of lying above `loc`."""
        below, above = self.sides
        return above.log_area - below.log_area

    @cached_property
    def lesser_odds(self) -> Tensor:
        """Of the less likely side. Unlike `abs`, this has a gradient where the sides are even."""
        return self.log_odds.where(self.log_odds < 0, -self.log_odds).exp()

    @cached_property
    def shares(self) -> tuple[Tensor, Tensor]:
        greater = 1 / (1 + self.lesser_odds)
        lesser, is_mostly_below = self.lesser_odds * greater, self.log_odds < 0
        return greater.where(is_mostly_below, lesser), lesser.where(is_mostly_below, greater)

    @cached_property
    def log_area(self) -> Tensor:
        below, above = self.sides
        return below.log_area.where(self.log_odds < 0, above.log_area) + (1 + self.lesser_odds).log()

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
        cut, mass = above.cut.where(is_above, below.cut), above.mass.where(is_above, below.mass)
        height = above.height.where(is_above, below.height)
        distance = self.unit * distance_leaving(beyond, cut.to(beyond), mass.to(beyond), height.to(beyond))
        return self.loc + distance.where(is_above, -distance)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        level = torch.rand(self._extended_shape(sample_shape), dtype=self.unit.dtype, device=self.unit.device)
        return self.icdf(level.clamp(min=torch.finfo(level.dtype).eps / 2))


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
