"""The `structured` likelihood of whole pictures, and how its spectrum is measured."""

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.distributions.spectrum import PICTURE, Basis, principal_axes
from pyro_eavae.distributions.structured import StructuredNormal
from pyro_eavae.models.config import FIRST_SIGMA, Architecture
from pyro_eavae.models.likelihoods import Likelihood

LEAST_SHARE = 1e-4  # of the mean variance, for any coefficient
LEAST_VARIANCE = 1e-8
FLAT_SD = 0.1


class StructuredImages(Likelihood):
    def __init__(self, settings: Architecture) -> None:
        super().__init__(settings)
        self.channels, self.rows, self.columns = (nn.Buffer(torch.eye(size)) for size in self.shape)
        self.spectrum = nn.Buffer(torch.full(self.shape, FIRST_SIGMA**2))
        self.level = nn.Buffer(torch.zeros(self.shape[0], 1, 1))

    def forward(self, signal: Tensor) -> Distribution:
        basis = Basis(self.channels, self.rows, self.columns)
        return StructuredNormal(self.level + without_level(signal), basis, self.spectrum)

    @property
    def background(self) -> Tensor:
        return self.level

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return without_level(x), self.spectrum.flatten(1)[:, 1:].mean().sqrt()

    def init_from_data(self, x: Tensor) -> None:
        self.level.copy_(x.mean((0, 2, 3))[:, None, None])
        self.measure_residuals(without_level(x))
        self.spectrum.flatten(1)[:, 1:] = FIRST_SIGMA**2

    def measure_residuals(self, residuals: Tensor) -> None:
        residuals = without_level(residuals)
        basis = Basis(*(principal_axes(residuals, dim) for dim in PICTURE))
        power = basis.coefficients(residuals).square().mean(0)
        power = power.clamp(min=LEAST_SHARE * power.mean() + LEAST_VARIANCE)
        power[:, 0, 0] = FLAT_SD**2 * power.numel()
        for buffer, value in zip((self.channels, self.rows, self.columns, self.spectrum), (*basis, power)):
            buffer.copy_(value)


def without_level(pictures: Tensor) -> Tensor:
    return pictures - pictures.mean((-2, -1), keepdim=True)
