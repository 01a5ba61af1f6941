"""Distributions of counts that are accurate at any count.

The terms of a count's log probability nearly cancel, and in float32 it is off by nats at a million. So these work in
float64, and round only their result.
"""

from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints


class Counts(dist.TorchDistribution):
    """A count with the mean `expected`, divided by `per_unit`, the count that a value of 1 stands for.

    It is Poisson or, with a `dispersion` α, negative binomial: a count of mean μ then has the variance μ + α μ².
    Between whole counts, the factorial is the gamma function.
    """

    arg_constraints = {"expected": constraints.positive}
    support = constraints.nonnegative

    def __init__(self, expected: Tensor, per_unit: Tensor, dispersion: Tensor | None = None) -> None:
        self.expected, self.per_unit, self.dispersion = expected, per_unit, dispersion
        super().__init__(expected.shape, validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> Self:
        return type(self)(self.expected.expand(batch_shape), self.per_unit, self.dispersion)

    @property
    def mean(self) -> Tensor:
        return self.expected

    @property
    def variance(self) -> Tensor:
        excess = 0 if self.dispersion is None else self.dispersion * self.expected.square()
        return self.expected / self.per_unit + excess

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        rate = (self.expected * self.per_unit).expand(self._extended_shape(sample_shape))
        if self.dispersion is not None:
            shape = (1 / self.dispersion).expand_as(rate)
            rate = rate * dist.Gamma(shape, shape).sample()
        return torch.poisson(rate) / self.per_unit

    def log_prob(self, value: Tensor) -> Tensor:
        count, rate = value.double() * self.per_unit, self.expected.double() * self.per_unit
        shared = count.xlogy(rate) - (count + 1).lgamma()
        if self.dispersion is None:
            return (shared - rate).to(self.expected.dtype)
        shape = 1 / self.dispersion.double()
        of_the_count = (count + shape).lgamma() - shape.lgamma() - count * shape.log()
        return (shared + of_the_count - (count + shape) * (rate / shape).log1p()).to(self.expected.dtype)
