"""A true posterior, in the coordinates in which a Normal fitted to it is standard. Samplers move fastest there."""

import math
from typing import Self

import torch
from torch import Tensor

from pyro_eavae.models.program import Draws
from pyro_eavae.models.refine import Gaussian, fit_gaussian
from pyro_eavae.models.target import Target

MOST_LATENTS_WORTH_FITTING = 512  # beyond this, a full covariance costs more than it saves


class Whitened:
    """Positions are (chains, N, size), and densities are (chains, N). Without a Normal, the guide's noise serves."""

    def __init__(self, target: Target, gaussian: Gaussian | None = None) -> None:
        self.target, self.gaussian = target, gaussian
        self.log_volume = 0.0 if gaussian is None else gaussian.log_volume()

    @classmethod
    def fitted(cls, target: Target) -> Self:
        return cls(target, fit_gaussian(target) if target.size <= MOST_LATENTS_WORTH_FITTING else None)

    def draw(self, count: int) -> Tensor:
        """Positions from the fitted Normal."""
        return torch.randn(count, len(self.target.x), self.target.size).to(self.target.x)

    def latents(self, position: Tensor) -> Draws:
        return self.target.latents(self._noise(position))

    def log_joint(self, position: Tensor) -> Tensor:
        """log p(x, position). Its integral over the position is p(x)."""
        return self.target.log_joint(self._noise(position)) + self.log_volume

    def with_gradient(self, position: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self.target.with_gradient(self._noise(position))
        return value + self.log_volume, gradient if self.gaussian is None else self.gaussian.whitened(gradient)

    def _noise(self, position: Tensor) -> Tensor:
        return position if self.gaussian is None else self.gaussian.noise(position)


def log_standard_normal(position: Tensor) -> Tensor:
    return -(position.square().sum(-1) + position.shape[-1] * math.log(2 * math.pi)) / 2
