"""Likelihoods: from the signal s · f(z) to the distribution of single pixels, or of a vector's single values."""

import math
from typing import Literal

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import softplus

from pyro_eavae.distributions.counts import Counts
from pyro_eavae.distributions.helpers import centre_of, noise_sd
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.models.config import Architecture

# What exp(log p(x)) is. Only values of one kind can be compared.
Measure = Literal["density", "probability", "pseudo-likelihood"]
LEAST_SIGMA = 1e-4
ROUNDING = 1e-6
SMALL_SIGNAL = 0.05

SOFTPLUS_OF_ONE = math.log(math.e - 1)  # the number whose softplus is 1
SOFTPLUS_SLOPE = 1 - 1 / math.e  # at that point
LEAST_RATE = 1e-6
COUNTS_IN_8_BITS, COUNTS_IN_16_BITS = 255, 65_535
WHOLE_WITHIN = 0.02
LEAST_DISPERSION, FIRST_DISPERSION_SHARE = 1e-10, 0.3
DISPERSION_GAIN = 5  # its logarithm has further to go than a weight
FIRST_POWER = 2
LEAST_EXCESS = 0.1  # of a Poisson's variance


class Likelihood(nn.Module):
    """A subclass needs only `forward`. The other methods find their answers by trying it, unless it knows better."""

    has_sigma = False
    measure: Measure | None = None  # by default, it follows from the support

    def __init__(self, settings: Architecture) -> None:
        super().__init__()
        self.settings, self.shape = settings, settings.shape

    def forward(self, signal: Tensor) -> Distribution:
        """The distribution of each single value, with the signal's shape as its batch shape."""
        raise NotImplementedError

    def link(self, output: Tensor) -> Tensor:
        """f(z), from the decoder's output. A likelihood that needs a positive signal makes it so here."""
        return output

    def init_from_data(self, x: Tensor) -> None:
        """Set buffers from a sample of the training data. `build` calls this once."""

    def check(self, x: Tensor) -> None:
        """Refuse values, in any shape, that this likelihood cannot have made."""

    def at(self, signal: float) -> Distribution:
        """The distribution of one observation whose signal is the same everywhere."""
        device = next(self.parameters(), next(self.buffers(), torch.zeros(()))).device
        return self(torch.full((1, *self.shape), signal, device=device))

    @property
    def background(self) -> Tensor | float:
        """The observation that s = 0 draws."""
        return centre_of(self.at(0.0)).detach()

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Approximate the likelihood as y = signal + Normal noise, and give y and the sd of that noise."""
        slope = self.slope()
        return (x - self.background) / slope, x.new_full((), noise_sd(self.at(0.0)) / abs(slope))

    def filled(self, x: Tensor, mask: Tensor) -> Tensor:
        """x with values in its holes that say nothing about z."""
        return x.where(mask, self.background)

    def slope(self) -> float:
        """How far the observation moves with a small signal."""
        rise = (centre_of(self.at(SMALL_SIGNAL)) - centre_of(self.at(-SMALL_SIGNAL))).detach().mean()
        return float(rise / (2 * SMALL_SIGNAL)) or 1.0

    def describe(self) -> str:
        return f"{type(self).__name__} likelihood"


class UserLikelihood(Likelihood):
    """A user's plain module, with the methods of a `Likelihood`."""

    def __init__(self, module: nn.Module, settings: Architecture) -> None:
        super().__init__(settings)
        self.module = module

    def forward(self, signal: Tensor) -> Distribution:
        return self.module(signal)


class AddedNoise(Likelihood):
    """Noise of sd σ around `mean(signal)`. A subclass gives the family in `forward`, and a `label` for reports.

    Vectors come in any units. So for them the signal is added to each dimension's median, and is measured in the power
    of ten that is nearest to the data's spread.
    """

    has_sigma = True
    label: str

    def __init__(self, settings: Architecture) -> None:
        super().__init__(settings)
        is_of_vectors = len(settings.shape) == 1
        log_sigma = torch.tensor(math.log(settings.sigma))
        self.log_sigma: Tensor = nn.Parameter(log_sigma) if settings.learn_sigma else nn.Buffer(log_sigma)
        self.offset = nn.Buffer(torch.zeros(settings.shape)) if is_of_vectors else settings.background or 0.0
        self.unit = nn.Buffer(torch.ones(())) if is_of_vectors else None

    @property
    def sigma(self) -> Tensor:
        # The floor stops a learned σ from chasing zero on noise-free data.
        return self.log_sigma.exp().clamp(min=LEAST_SIGMA if self.unit is None else LEAST_SIGMA * self.unit)

    @property
    def background(self) -> Tensor | float:
        return self.offset

    def mean(self, signal: Tensor) -> Tensor:
        return self.offset + (signal if self.unit is None else self.unit * signal)

    def init_from_data(self, x: Tensor) -> None:
        if isinstance(self.offset, Tensor) and self.unit is not None:
            stated = self.settings.background
            self.offset.copy_(x.median(0).values if stated is None else torch.tensor(stated))
            spread = float((x - self.offset).double().square().mean().sqrt()) or 1.0
            self.unit.fill_(10.0 ** round(math.log10(spread)))

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.unit is None:
            return x - self.offset, self.sigma
        return (x - self.offset) / self.unit, self.sigma / self.unit

    def describe(self) -> str:
        return f"{self.label} noise of σ {self.sigma.item():.3g}"


class NormalNoise(AddedNoise):
    label = "Normal"

    def forward(self, signal: Tensor) -> Distribution:
        return dist.Normal(self.mean(signal), self.sigma)


class LaplaceNoise(AddedNoise):
    label = "Laplace"

    def forward(self, signal: Tensor) -> Distribution:
        return dist.Laplace(self.mean(signal), self.sigma * 0.5**0.5)


class StudentNoise(AddedNoise):
    label = "Student-t"
    degrees = 4.0

    def forward(self, signal: Tensor) -> Distribution:
        scale = self.sigma * math.sqrt((self.degrees - 2) / self.degrees)
        return dist.StudentT(torch.full_like(scale, self.degrees), self.mean(signal), scale)


class BernoulliPixels(Likelihood):
    """The signal is a logit. Grey pixels are scored by cross-entropy."""

    measure: Measure = "pseudo-likelihood"
    background = 0.5

    def forward(self, signal: Tensor) -> Distribution:
        return dist.Bernoulli(logits=signal, validate_args=False)

    def check(self, x: Tensor) -> None:
        low, high = float(x.min()), float(x.max())
        if low < -ROUNDING or high > 1 + ROUNDING:
            raise UsageError(
                f"The Bernoulli likelihood needs values from 0 to 1, and these run from {low:.3g} to {high:.3g}. "
                "Use --likelihood normal."
            )

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The second-order expansion of the cross-entropy at logit 0."""
        return 4 * (x - self.background), x.new_full((), 2.0)

    def describe(self) -> str:
        return "Bernoulli pixels"


class PoissonCounts(Likelihood):
    """Counts about a baseline, `level`, that is the training data's mean. s acts in one of two ways.

    As a gain, the rate is s · level · softplus(f(z)), and each dimension has a level of its own.
    As a contrast, the rate is level · softplus(s · f(z)), with one level for all pixels.
    """

    label = "Poisson"
    dispersion: Tensor | None = None

    def __init__(self, settings: Architecture) -> None:
        super().__init__(settings)
        self.level = nn.Buffer(torch.ones(settings.shape if settings.has_gain else ()))
        self.per_unit, self.is_whole = nn.Buffer(torch.ones(())), nn.Buffer(torch.tensor(True))

    def link(self, output: Tensor) -> Tensor:
        return softplus(output + SOFTPLUS_OF_ONE) if self.settings.has_gain else output

    def forward(self, signal: Tensor) -> Distribution:
        factor = signal if self.settings.has_gain else softplus(signal + SOFTPLUS_OF_ONE)
        return Counts(self.level * (factor + LEAST_RATE), self.per_unit, self.dispersion)

    def init_from_data(self, x: Tensor) -> None:
        """One count is the step between the data's values: 1 for whole numbers, and 1/255 for 8-bit files."""
        self.check(x)
        steps = x.unique().diff()
        by_finest_step = round(1 / float(steps.min())) if len(steps) else 1
        candidates = (1, COUNTS_IN_8_BITS, by_finest_step, COUNTS_IN_16_BITS)
        fitting = [each for each in candidates if 1 <= each <= COUNTS_IN_16_BITS and _is_whole(x.double() * each)]
        self.per_unit.fill_(fitting[0] if fitting else COUNTS_IN_8_BITS if x.max() <= 1 else 1)
        self.is_whole.fill_(bool(fitting))
        if self.settings.has_gain:  # the added count leaves room for a dimension that the sample never shows
            self.level.copy_((x.sum(0) + 1 / self.per_unit) / len(x))
        else:
            self.level.fill_(x.mean().clamp(min=LEAST_RATE))
        if not fitting:
            warn(
                f"The pixels are no whole counts, as happens when pictures are resized. A value of 1 is taken as "
                f"{float(self.per_unit):g} photons, and log p(x) is a pseudo-likelihood."
            )

    def check(self, x: Tensor) -> None:
        if (low := float(x.min())) < 0:
            raise UsageError(f"The {self.label} likelihood needs counts, and these values go down to {low:.3g}.")
        blank = 2 * LEAST_RATE * float(self.level.max())  # up to here, a value is the mean that s = 0 draws
        if len(self.shape) == 1 and not _is_whole(x[x > blank]):
            raise UsageError(f"The {self.label} likelihood needs unscaled counts, and these vectors hold fractions.")

    @property
    def measure(self) -> Measure:  # type: ignore[override]
        return "probability" if self.is_whole else "pseudo-likelihood"

    @property
    def background(self) -> Tensor | float:
        return 0.0 if self.settings.has_gain else self.level

    def relative_total(self, x: Tensor) -> Tensor:
        """Each observation's total count over the usual one, (N, 1). It is an estimate of the gain."""
        one_count = 1 / self.per_unit
        return (x.flatten(1).sum(1, keepdim=True) + one_count) / (self.level.sum() + one_count)

    def filled(self, x: Tensor, mask: Tensor) -> Tensor:
        """The baseline, times the gain that the seen counts suggest."""
        if not self.settings.has_gain:
            return super().filled(x, mask)
        gain = self.relative_total(x.where(mask, 0)) / self.relative_total(self.level * mask)
        return x.where(mask, (gain * self.level.flatten()).reshape(x.shape))

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A gain is divided out first, so that what remains is the decoder's output."""
        slope = self.level * SOFTPLUS_SLOPE
        return (self._without_gain(x) - self.level) / slope, ((self.level / self.per_unit).sqrt() / slope).mean()

    def _without_gain(self, x: Tensor) -> Tensor:
        has_gain = self.settings.has_gain and self.settings.scale_count
        return (x.flatten(1) / self.relative_total(x)).reshape(x.shape) if has_gain else x

    def describe(self) -> str:
        role = "with s as a gain" if self.settings.has_gain else "about their mean"
        unit = "" if self.per_unit == 1 else f", {float(self.per_unit):g} to a pixel value of 1"
        return f"{self.label} counts {role}{unit}"


class NegativeBinomialCounts(PoissonCounts):
    """Counts with the rate s · level · link(f(z)), and a dispersion for each dimension.

    The link is a learned power of a softplus, and becomes exp as the power grows.
    Unless covariates may change it, the rates' total is left to s alone, as in scVI (Lopez et al., 2018).
    """

    label = "negative binomial"

    def __init__(self, settings: Architecture) -> None:
        super().__init__(settings)
        self.first_dispersion = nn.Buffer(torch.ones(settings.shape))
        self.dispersion_change = nn.Parameter(torch.zeros(settings.shape))
        self.log_power = nn.Parameter(torch.tensor(math.log(FIRST_POWER)))
        self.usual_log_count = nn.Buffer(torch.zeros(settings.shape))

    @property
    def dispersion(self) -> Tensor:  # type: ignore[override]
        return self.first_dispersion * (DISPERSION_GAIN * self.dispersion_change).exp() + LEAST_DISPERSION

    def link(self, output: Tensor) -> Tensor:
        power = self.log_power.exp()
        factor = (super().link(output / (SOFTPLUS_SLOPE * power)) + LEAST_RATE) ** power
        if self.settings.covariates or not self.settings.scale_count:
            return factor
        return factor * self.level.sum() / (factor * self.level).sum(tuple(range(-len(self.shape), 0)), keepdim=True)

    def init_from_data(self, x: Tensor) -> None:
        """Start at a share of the dispersion about the gains alone, since z will explain the rest."""
        super().init_from_data(x)
        self.usual_log_count.add_(self.linearised(x)[0].mean(0))
        rates = (self.relative_total(x) * self.level.flatten() * self.per_unit).double()
        excess = (x.flatten(1) * self.per_unit - rates).square().sum(0) - rates.sum(0)
        excess = excess.clamp(min=LEAST_EXCESS * rates.sum(0))
        self.first_dispersion.copy_((FIRST_DISPERSION_SHARE * excess / rates.square().sum(0)).reshape(self.shape))

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        sd = (1 / (self.level * self.per_unit) + self.dispersion).sqrt().mean()
        return (self._without_gain(x).clamp(min=0) * self.per_unit).log1p() - self.usual_log_count, sd


def _is_whole(counts: Tensor) -> bool:
    """Values that are all tiny are near the whole number 0, and are still no counts."""
    is_near = (counts - counts.round()).abs() < WHOLE_WITHIN
    return bool((is_near & ((counts.round() != 0) | (counts.abs() < ROUNDING))).all())
