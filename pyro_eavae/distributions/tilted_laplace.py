"""The posterior of a number that has a Laplace prior and a Normal likelihood.

It is the prior where the likelihood is flat, and nearly Normal where the likelihood is sharp. On each side of the
prior's peak its density is the tail of a Normal, so its moments, quantiles and KL have closed forms.

A tail is written as the density exp(−cut · y − y² / 2) of the distance y ≥ 0 from the peak, in sds of the likelihood.
torch's own erfc and ndtri lose a far tail to rounding, and do not vectorise. So two ratios of polynomials stand in for
them, fitted to one part in 10⁷, and the gradients are given in closed form.
This file is most of a training step, and on a CPU `torch.where` is some thirty times as slow as the `_choose` below.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributions import Laplace, constraints, register_kl
from torch.nn.functional import logsigmoid

ROOT_TWO_PI = math.sqrt(2 * math.pi)
FAR = 5.0  # beyond this cut, the hazard is all but a straight line
NEARLY_EXPONENTIAL = 30.0  # beyond this cut, the exact third moment is lost to rounding
NEGLIGIBLE = 12.0  # sds, at which a Normal's density is nothing beside 1, and not yet subnormal
LEAST_MASS = 1e-26
LEAST_PRECISION = 1e-6


class RationalFunction(NamedTuple):
    """A ratio of two polynomials, with their coefficients from the highest power down."""

    numerator: tuple[float, ...]
    denominator: tuple[float, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return _polynomial(self.numerator, x) / _polynomial(self.denominator, x)


# For a cut of 0 or more, the tail's mean is 1 / (cut + MEAN_CORRECTION(cut)).
MEAN_CORRECTION = RationalFunction(
    (0.0042224233, 0.046202875, 0.254190911, 0.791469816, 1.25331428),
    (0.00211121139, 0.0231015863, 0.133415239, 0.465525572, 0.973961259, 1.0),
)
LARGEST_CUT_OF_THE_RATIO = 1e6  # its fifth power must be finite
# The point with the mass exp(−t² / 2) ≤ ½ beyond it is t − QUANTILE_CORRECTION(t).
QUANTILE_CORRECTION = RationalFunction(
    (0.0579897294, 1.98440088, 8.15822113, 3.16509209), (0.00906635466, 0.518869888, 3.87487705, 5.11902034, 1.0)
)


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = torch.addcmul(x.new_full((), coefficient), value, x)
    return value


def _is_positive(x: Tensor) -> Tensor:
    """1.0 where x > 0, and 0.0 elsewhere."""
    return x.detach().sign().clamp(min=0)


def _choose(condition: Tensor, if_one: Tensor, if_zero: Tensor) -> Tensor:
    """As `torch.where`, for a condition of ones and zeros. It is exact as long as both choices are finite."""
    return torch.lerp(if_zero.to(condition.dtype), if_one.to(condition.dtype), condition)


class Tail(NamedTuple):
    """A standard Normal beyond `cut`. `mass` is its share of the whole, and `mean` and `variance` are those of y."""

    cut: Tensor
    log_area: Tensor
    mass: Tensor
    cut_hazard: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def beyond(cls, cut: Tensor) -> "Tail":
        if torch.compiler.is_exporting():
            # Exporting drops a custom gradient anyway, and torch 2.9 cannot export `_Moments` for a varying batch size.
            return cls(cut, *_moments(cut))
        return cls(cut, *_Moments.apply(cut))

    def log_density(self, y: Tensor) -> Tensor:
        # For a negative cut, the square is completed first: both terms of the plain form would be huge.
        completed = -(y + self.cut).square() / 2 - (ROOT_TWO_PI * self.mass).log()
        return completed.where(self.cut < 0, -y * (self.cut + y / 2) - self.log_area)


def _moments(cut: Tensor) -> tuple[Tensor, ...]:
    """The fields of a `Tail` that follow from its cut."""
    # A cut of 0 or more leaves a narrow tail, with at most half of the mass.
    is_narrow, size = _is_positive(cut), cut.abs()
    correction = MEAN_CORRECTION(size.clamp(max=LARGEST_CUT_OF_THE_RATIO))
    narrow_mean = (size + correction).reciprocal()
    narrow_hazard = size + narrow_mean
    normal_density = torch.exp(-0.5 * size.clamp(max=NEGLIGIBLE).square()) / ROOT_TWO_PI
    narrow_mass = normal_density / narrow_hazard

    # A negative cut leaves the whole Normal but for the narrow tail on its other side.
    wide_mass = 1 - narrow_mass
    mass = _choose(is_narrow, narrow_mass, wide_mass)
    cut_hazard = _choose(is_narrow, narrow_hazard, normal_density / wide_mass)
    mean = _choose(is_narrow, narrow_mean, cut_hazard + size)
    variance = _choose(is_narrow, mean * (correction - mean), 1 - cut_hazard * mean)
    area = _choose(is_narrow, narrow_hazard.reciprocal(), ROOT_TWO_PI * mass)
    log_area = area.log() + 0.5 * cut.clamp(max=0).square()
    return log_area, mass, cut_hazard, mean, variance


class _Moments(torch.autograd.Function):
    """`_moments` with closed-form gradients: the derivative of each by the cut is a product of the others."""

    @staticmethod
    def forward(context: Any, cut: Tensor) -> tuple[Tensor, ...]:
        log_area, mass, cut_hazard, mean, variance = _moments(cut)
        context.save_for_backward(cut, mass, cut_hazard, mean, variance)
        context.set_materialize_grads(False)
        return log_area, mass, cut_hazard, mean, variance

    @staticmethod
    def backward(context: Any, *by_outputs: Tensor | None) -> Tensor | None:
        cut, mass, hazard, mean, variance = context.saved_tensors

        def third_moment() -> Tensor:
            return torch.where(cut > NEARLY_EXPONENTIAL, 2 * (variance / mean) ** 3, hazard * (mean**2 - variance))

        # How fast each output falls as the cut rises. Only those of the outputs in use are computed.
        falls = (lambda: mean, lambda: mass * hazard, lambda: -hazard * mean, lambda: variance, third_moment)
        terms = [by_output * fall() for by_output, fall in zip(by_outputs, falls) if by_output is not None]
        return -sum(terms[1:], terms[0]) if terms else None


class _Distance(torch.autograd.Function):
    """The y that leaves `share` of a tail further out. The cut's gradient covers the last two inputs too."""

    @staticmethod
    def forward(context: Any, share: Tensor, cut: Tensor, mass: Tensor, cut_hazard: Tensor) -> Tensor:
        is_far, share = _is_positive(cut - FAR), share.clamp(LEAST_MASS, 1 - torch.finfo(share.dtype).eps)
        beyond = (share * mass).clamp(min=LEAST_MASS)
        twice_depth = -2 * _choose(is_far, share, torch.minimum(beyond, 1 - beyond)).log()

        rough = twice_depth.sqrt()
        size = rough - QUANTILE_CORRECTION(rough)
        near_distance = size.copysign(0.5 - beyond) - cut
        near_hazard = torch.exp(-0.5 * size.square()) / (ROOT_TWO_PI * beyond)

        # Where the hazard is a straight line, the depth is a quadratic in y.
        far_variance = (cut_hazard.clamp(min=FAR).square() + 4).reciprocal()
        slope = 1 - far_variance
        far_hazard = (cut_hazard.square() + slope * twice_depth).sqrt()
        far_distance = twice_depth / (cut_hazard + far_hazard)

        hazard = _choose(is_far, far_hazard, near_hazard)
        far_rise = far_distance * (slope + far_distance * cut_hazard * far_variance.square())
        rise = _choose(is_far, far_rise, hazard - cut_hazard)
        context.save_for_backward(share, hazard, rise)
        return _choose(is_far, far_distance, near_distance)

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_distance: Tensor) -> tuple[Tensor, Tensor, None, None]:
        share, hazard, rise = context.saved_tensors
        by_log_share = -by_distance / hazard
        return by_log_share / share, by_log_share * rise, None, None


class TiltedLaplace(dist.TorchDistribution):
    """q(z) ∝ Laplace(z; loc, scale) · exp(natural · (z − loc) − precision · (z − loc)² / 2).

    `natural` and `precision` are the natural parameters of the Normal likelihood: its mean over its variance, and one
    over its variance.
    """

    arg_constraints = {"natural": constraints.real, "precision": constraints.positive}
    support = constraints.real
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, natural: Tensor, precision: Tensor) -> None:
        self.loc, self.scale = loc, scale
        self.natural, self.precision = torch.broadcast_tensors(natural, precision + LEAST_PRECISION)
        self.likelihood_sd = sd = self.precision.rsqrt()
        self.cuts = ((1 / scale + self.natural) * sd, (1 / scale - self.natural) * sd)  # below, above
        super().__init__(self.cuts[0].shape, validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "TiltedLaplace":
        if batch_shape == self.batch_shape:
            return self
        return TiltedLaplace(self.loc, self.scale, self.natural.expand(batch_shape), self.precision - LEAST_PRECISION)

    @cached_property
    def sides(self) -> tuple[Tail, Tail]:
        return Tail.beyond(self.cuts[0]), Tail.beyond(self.cuts[1])

    @cached_property
    def log_odds(self) -> Tensor:
        """Of lying above `loc`."""
        below, above = self.sides
        return above.log_area - below.log_area

    @cached_property
    def shares(self) -> tuple[Tensor, Tensor]:
        """The probabilities of lying below `loc`, and above it."""
        return torch.sigmoid(-self.log_odds), torch.sigmoid(self.log_odds)

    @cached_property
    def log_area(self) -> Tensor:
        """Of both tails together. It is found from the greater, whose share is not lost to rounding."""
        (below, above), (share_below, share_above) = self.sides, self.shares
        is_mostly_above = _is_positive(self.log_odds)
        greater_share = _choose(is_mostly_above, share_above, share_below)
        return _choose(is_mostly_above, above.log_area, below.log_area) - greater_share.log()

    @property
    def mean(self) -> Tensor:
        (below, above), (share_below, share_above) = self.sides, self.shares
        return self.loc + self.likelihood_sd * (share_above * above.mean - share_below * below.mean)

    @property
    def variance(self) -> Tensor:
        (below, above), (share_below, share_above) = self.sides, self.shares
        within = share_below * below.variance + share_above * above.variance
        between = share_below * share_above * (below.mean + above.mean).square()
        return (within + between) / self.precision

    def log_prob(self, value: Tensor) -> Tensor:
        (below, above), is_above = self.sides, value > self.loc
        y = (value - self.loc).abs() / self.likelihood_sd
        within_side = torch.where(is_above, above.log_density(y), below.log_density(y))
        return within_side + logsigmoid(self.log_odds.where(is_above, -self.log_odds)) - self.likelihood_sd.log()

    def icdf(self, level: Tensor) -> Tensor:
        (below, above), (share_below, share_above) = self.sides, self.shares
        is_above = _is_positive(level - share_below)
        share_beyond = _choose(is_above, 1 - level, level) / _choose(is_above, share_above, share_below)
        cut = _choose(is_above, above.cut, below.cut)
        mass = _choose(is_above, above.mass.detach(), below.mass.detach())
        cut_hazard = _choose(is_above, above.cut_hazard.detach(), below.cut_hazard.detach())
        distance = self.likelihood_sd * _Distance.apply(share_beyond, cut, mass, cut_hazard)
        return self.loc + (2 * is_above - 1) * distance

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        level = torch.rand(self._extended_shape(sample_shape), dtype=self.precision.dtype, device=self.precision.device)
        return self.icdf(level.clamp(min=torch.finfo(level.dtype).eps / 2))


@register_kl(TiltedLaplace, Laplace)
def _kl_to_a_laplace(q: TiltedLaplace, p: Laplace) -> Tensor:
    if not _is_a_view_of(p.loc, q.loc):  # comparing the values would make a GPU wait
        raise NotImplementedError("The closed form needs the prior's own peak.")
    below, above = (share * side.mean for side, share in zip(q.sides, q.shares))
    entropy = q.log_area + q.likelihood_sd.log() + 0.5 * (1 + below * q.cuts[0] + above * q.cuts[1])
    mean_distance = (below + above) * q.likelihood_sd
    return mean_distance / p.scale + (2 * p.scale).log() - entropy


def _is_a_view_of(expanded: Tensor, original: Tensor) -> bool:
    first, second = torch.broadcast_tensors(expanded, original)
    strides = zip(first.shape, first.stride(), second.stride())
    return first.data_ptr() == second.data_ptr() and all(size == 1 or one == other for size, one, other in strides)
