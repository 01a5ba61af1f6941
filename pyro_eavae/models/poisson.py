"""The Poisson likelihood, for pixels that count photons."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.nn.functional import softplus

from pyro_eavae.errors import UsageError, warn
from pyro_eavae.models.likelihoods import Likelihood, Measure

SOFTPLUS_OF_ONE = math.log(math.e - 1)
SOFTPLUS_SLOPE = 1 - 1 / math.e  # at that point
LEAST_RATE = 1e-6
MOST_COUNTS_IN_WHITE = 65_535
COUNTS_IN_8_BITS = 255


class Counts(dist.TorchDistribution):
    """A Poisson count divided by `per_unit`. Between whole counts, the factorial is the gamma function."""

    arg_constraints = {"expected": constraints.positive}
    support = constraints.nonnegative

    def __init__(self, expected: Tensor, per_unit: Tensor) -> None:
        self.expected, self.per_unit = expected, per_unit
        super().__init__(expected.shape, validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "Counts":
        return Counts(self.expected.expand(batch_shape), self.per_unit)

    @property
    def mean(self) -> Tensor:
        return self.expected

    @property
    def variance(self) -> Tensor:
        return self.expected / self.per_unit

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._counts().sample(sample_shape) / self.per_unit

    def log_prob(self, value: Tensor) -> Tensor:
        return self._counts().log_prob(value * self.per_unit)

    def _counts(self) -> Distribution:
        return dist.Poisson(self.expected * self.per_unit, validate_args=False)


class PoissonPixels(Likelihood):
    """The expected pixel is the training images' mean times a softplus of the signal, so s = 0 draws that mean."""

    def __init__(self) -> None:
        super().__init__()
        self.level, self.per_unit = nn.Buffer(torch.ones(())), nn.Buffer(torch.ones(()))
        self.is_whole = nn.Buffer(torch.tensor(True))

    def forward(self, signal: Tensor) -> Distribution:
        return Counts(self.level * (softplus(signal + SOFTPLUS_OF_ONE) + LEAST_RATE), self.per_unit)

    def adapt(self, images: Tensor) -> None:
        """One count is the step between the images' values: 1 for whole numbers, and 1/255 for 8-bit files."""
        self.check(images)
        self.level.fill_(images.mean().clamp(min=LEAST_RATE))
        steps = images.unique().diff()
        by_finest_step = round(1 / float(steps.min())) if len(steps) else 1
        for per_unit in (1, COUNTS_IN_8_BITS, by_finest_step, MOST_COUNTS_IN_WHITE):
            counts = images.double() * per_unit
            if 1 <= per_unit <= MOST_COUNTS_IN_WHITE and (counts - counts.round()).abs().max() < 0.02:
                self.per_unit.fill_(per_unit)
                return
        self.per_unit.fill_(COUNTS_IN_8_BITS if images.max() <= 1 else 1)
        self.is_whole.fill_(False)
        warn(
            f"The pixels are no whole counts, as happens when pictures are resized. A value of 1 is taken as "
            f"{float(self.per_unit):g} photons, and log p(x) is a pseudo-likelihood."
        )

    def check(self, images: Tensor) -> None:
        if (low := float(images.min())) < 0:
            raise UsageError(f"The Poisson likelihood needs counts, and these pixels go down to {low:.3g}.")

    @property
    def measure(self) -> Measure:
        return "probability" if self.is_whole else "pseudo-likelihood"

    @property
    def background(self) -> Tensor:
        return self.level

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        slope = self.level * SOFTPLUS_SLOPE
        return (x - self.level) / slope, (self.level / self.per_unit).sqrt() / slope

    def describe(self) -> str:
        return f"Poisson counts, {float(self.per_unit):g} to a pixel value of 1"
