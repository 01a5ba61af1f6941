"""The multivariate Student's t with a diagonal scale: Normal noise whose level is drawn once for each vector."""

import math
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints


class DiagonalStudentT(dist.TorchDistribution):
    """x = loc + √level · scale · ε, for a standard Normal ε, and 1 / level ~ Gamma(degrees / 2, degrees / 2).

    With a `mask`, which is True where a value was seen, `log_prob` is that of the seen values alone.
    """

    arg_constraints = {"loc": constraints.real_vector}
    support = constraints.real_vector

    def __init__(self, degrees: Tensor, loc: Tensor, scale: Tensor, mask: Tensor | None = None) -> None:
        self.degrees, self.loc, self.scale = degrees, loc, scale
        self.seen = torch.ones_like(scale, dtype=torch.bool) if mask is None else mask
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> Self:
        return type(self)(self.degrees, self.loc.expand(*batch_shape, -1), self.scale, self.seen)

    def marginal(self, mask: Tensor) -> Self:
        return type(self)(self.degrees, self.loc, self.scale, mask & self.seen)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return (self.scale.square() * self.degrees / (self.degrees - 2)).expand_as(self.loc)

    def log_prob(self, value: Tensor) -> Tensor:
        degrees, count = self.degrees.double(), self.seen.sum(-1)  # in a wide table, the terms below nearly cancel
        power = (degrees + count) / 2
        constant = power.lgamma() - (degrees / 2).lgamma() - count * (math.pi * degrees).log() / 2
        log_density = constant - power * (self._squared_distance(value, self.seen) / degrees).log1p()
        return log_density.to(self.loc.dtype) - (self.seen * self.scale.log()).sum(-1)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        loc = self.loc.expand(self._extended_shape(sample_shape))
        return self.fill(loc, torch.zeros_like(self.scale, dtype=torch.bool))

    @torch.no_grad()
    def fill(self, value: Tensor, mask: Tensor) -> Tensor:
        """One draw of the hidden values, at a level that is drawn given the seen ones."""
        shape, rate = (self.degrees + mask.sum(-1)) / 2, (self.degrees + self._squared_distance(value, mask)) / 2
        sd = dist.Gamma(shape, rate, validate_args=False).sample().rsqrt()[..., None] * self.scale
        return value.where(mask, self.loc + sd * torch.randn_like(sd))

    def _squared_distance(self, value: Tensor, seen: Tensor) -> Tensor:
        return ((value - self.loc).where(seen, 0) / self.scale).square().sum(-1)
