"""A standard Normal beyond a `cut`, as the density exp(−cut · y − y² / 2) of the distance y ≥ 0.

torch's own erfc and ndtri lose a far tail to rounding, and do not vectorise: they took half of a training step. The
two ratios of polynomials here were fitted to them, to one part in 10⁷, and the gradients are given in closed form.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROOT_TWO_PI = math.sqrt(2 * math.pi)
FAR = 5.0  # beyond this cut, the hazard is all but a straight line
NEGLIGIBLE = 12.0  # sds, at which a Normal's density is nothing beside 1, and not yet subnormal
LEAST_MASS = 1e-26


class Ratio(NamedTuple):
    """Of two polynomials, with their coefficients from the highest power down."""

    above: tuple[float, ...]
    below: tuple[float, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return _polynomial(self.above, x) / _polynomial(self.below, x)


# For a cut of 0 or more, the tail's mean is 1 / (cut + MEAN_CORRECTION(cut)).
MEAN_CORRECTION = Ratio(
    (0.0042224233, 0.046202875, 0.254190911, 0.791469816, 1.25331428),
    (0.00211121139, 0.0231015863, 0.133415239, 0.465525572, 0.973961259, 1.0),
)
LARGEST_CUT_OF_THE_RATIO = 1e6  # its fifth power must be finite
# The point with the mass exp(−t² / 2) ≤ ½ beyond it is t − QUANTILE_CORRECTION(t).
QUANTILE_CORRECTION = Ratio(
    (0.0579897294, 1.98440088, 8.15822113, 3.16509209), (0.00906635466, 0.518869888, 3.87487705, 5.11902034, 1.0)
)


class Tail(NamedTuple):
    """`mass` is its share of the whole Normal. `height`, `mean` and `variance` are those of y, once normalised."""

    cut: Tensor
    log_area: Tensor
    mass: Tensor
    height: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def beyond(cls, cut: Tensor) -> "Tail":
        return cls(cut, *_Moments.apply(cut))

    def log_density(self, y: Tensor) -> Tensor:
        # For a negative cut, the square is completed first: both terms of the plain form would be huge.
        completed = -(y + self.cut).square() / 2 - (ROOT_TWO_PI * self.mass).log()
        return completed.where(self.cut < 0, -y * (self.cut + y / 2) - self.log_area)


def distance_leaving(share: Tensor, cut: Tensor, mass: Tensor, height: Tensor) -> Tensor:
    """The y that leaves `share` of a tail further out."""
    return _Distance.apply(share, cut, mass.detach(), height)


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, cut: Tensor) -> tuple[Tensor, ...]:
        is_narrow, size = cut >= 0, cut.abs()
        correction = MEAN_CORRECTION(size.clamp(max=LARGEST_CUT_OF_THE_RATIO))
        narrow_mean = 1 / (size + correction)
        narrow_height = size + narrow_mean
        normal_density = torch.exp(-size.clamp(max=NEGLIGIBLE).square() / 2) / ROOT_TWO_PI
        narrow_mass = normal_density / narrow_height

        # A negative cut leaves the whole Normal but for the narrow tail on its other side.
        mass = narrow_mass.where(is_narrow, 1 - narrow_mass)
        height = narrow_height.where(is_narrow, normal_density / (1 - narrow_mass))
        mean = narrow_mean.where(is_narrow, height + size)
        variance = torch.where(is_narrow, mean * (correction - mean), 1 - height * mean)
        log_area = torch.where(is_narrow, 1 / narrow_height, ROOT_TWO_PI * mass).log() + cut.clamp(max=0).square() / 2
        context.save_for_backward(mass, height, mean, variance)
        context.mark_non_differentiable(height, variance)
        return log_area, mass, height, mean, variance

    @staticmethod
    def backward(context: Any, *by: Tensor) -> Tensor:
        by_log_area, by_mass, _, by_mean, _ = by
        mass, height, mean, variance = context.saved_tensors
        return -(by_log_area * mean + by_mass * mass * height + by_mean * variance)


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, share: Tensor, cut: Tensor, mass: Tensor, height: Tensor) -> Tensor:
        is_far, share = cut > FAR, share.clamp(max=1 - torch.finfo(share.dtype).eps)
        beyond = (share * mass).clamp(min=LEAST_MASS)
        depth = -share.where(is_far, torch.minimum(beyond, 1 - beyond)).log()

        rough = (2 * depth).sqrt()
        size = rough - QUANTILE_CORRECTION(rough)
        near_distance = size.where(beyond < 0.5, -size) - cut
        near_hazard = torch.exp(-size.square() / 2) / (ROOT_TWO_PI * beyond)

        # Where the hazard is a straight line, the depth is a quadratic in y.
        slope = 1 - 1 / height.clamp(min=FAR).square()
        far_hazard = (height.square() + 2 * slope * depth).sqrt()
        far_distance = 2 * depth / (height + far_hazard)

        hazard = far_hazard.where(is_far, near_hazard)
        rise = torch.where(is_far, slope * far_distance, hazard - height)
        context.save_for_backward(-1 / (share * hazard), -rise / hazard)
        return far_distance.where(is_far, near_distance)

    @staticmethod
    def backward(context: Any, by_distance: Tensor) -> tuple[Tensor, Tensor, None, None]:
        by_share, by_cut = context.saved_tensors
        return by_distance * by_share, by_distance * by_cut, None, None


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value
