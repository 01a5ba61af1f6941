"""Likelihoods: from the signal s · f(z) to a distribution of single pixels. Each answers for itself."""

import math
from typing import Literal, Self

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.errors import UsageError, warn
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.distributions import centre_of, moments_of

# What exp(log p(x)) is. Only values of one kind can be compared.
Measure = Literal["density", "probability", "pseudo-likelihood"]
LEAST_SIGMA = 1e-4
ROUNDING = 1e-6
WIDEST_USUAL_PIXELS = 20  # their root mean square


class Likelihood(nn.Module):
    """Only `forward` is needed. The other answers are found by trying it, unless a subclass knows them."""

    has_sigma = False
    shape: tuple[int, ...]  # of one image; set by `build`

    @classmethod
    def from_settings(cls, _settings: Architecture) -> Self:
        return cls()

    def forward(self, signal: Tensor) -> Distribution:
        raise NotImplementedError

    def adapt(self, images: Tensor) -> None:
        """Set buffers from a sample of the training images, once, in `build`."""

    def check(self, images: Tensor) -> None:
        """Refuse training images that this likelihood cannot have made."""

    def seen(self, x: Tensor) -> Tensor | None:
        """Which pixels count, where the image itself says so. None means all."""
        return None

    @property
    def measure(self) -> Measure:
        return "probability" if self._at(0.0).support.is_discrete else "density"  # type: ignore[union-attr]

    @property
    def background(self) -> Tensor | float:
        """The image that s = 0 draws."""
        return centre_of(self._at(0.0)).detach()

    @property
    def noise_level(self) -> float:
        """The sd of the noise on the background."""
        pixels = self._at(0.0)
        moments = moments_of(pixels)
        if moments is not None and moments[1].isfinite().all():
            return float(moments[1].detach().mean())
        return float(getattr(pixels, "scale", torch.ones(())).detach().mean())

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Images (N, C, H, W) as a noisy reading of a small signal, and the sd of that noise."""
        slope = self.slope()
        return (x - self.background) / slope, x.new_full((), self.noise_level / slope)

    def slope(self) -> float:
        """How far pixels move with a small signal."""
        rise = (centre_of(self._at(0.05)) - centre_of(self._at(-0.05))).detach().mean()
        return float(rise / 0.1) or 1.0

    def describe(self) -> str:
        return f"{type(self).__name__} likelihood"

    def _at(self, signal: float) -> Distribution:
        like = next(self.parameters(), next(self.buffers(), torch.zeros(())))
        return self(torch.full((1, *self.shape), signal, device=like.device))


class OwnLikelihood(Likelihood):
    """Answers for a user's plain module."""

    def __init__(self, module: nn.Module, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.module, self.shape = module, shape

    def forward(self, signal: Tensor) -> Distribution:
        return self.module(signal)

    def describe(self) -> str:
        return f"your likelihood {type(self.module).__name__}"


class AddedNoise(Likelihood):
    """Noise of sd σ around `background + signal`."""

    has_sigma = True
    measure: Measure = "density"
    background = 0.0
    label: str

    def __init__(self, sigma: float, learn: bool = False, background: float = 0.0) -> None:
        super().__init__()
        self.background = background
        log_sigma = torch.tensor(math.log(sigma))
        self.log_sigma: Tensor = nn.Parameter(log_sigma) if learn else nn.Buffer(log_sigma)

    @classmethod
    def from_settings(cls, settings: Architecture) -> Self:
        return cls(settings.sigma, settings.learn_sigma, settings.background)

    @property
    def sigma(self) -> Tensor:
        # The floor stops a learned σ from chasing zero on noise-free images.
        return self.log_sigma.exp().clamp(min=LEAST_SIGMA)

    @property
    def noise_level(self) -> float:
        return float(self.sigma.detach())

    def adapt(self, images: Tensor) -> None:
        size = float(images.double().square().nanmean().sqrt())
        if size > WIDEST_USUAL_PIXELS * max(1, self.noise_level):
            warn(
                f"The pixels run up to {float(images.abs().max()):.3g}, and the networks and σ start "
                "out for values near 1. Scale the images to the range 0 to 1, or training will go badly."
            )

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x - self.background, self.sigma

    def describe(self) -> str:
        return f"{self.label} noise of σ {self.noise_level:.3g}"


class NormalPixels(AddedNoise):
    label = "Normal"

    def forward(self, signal: Tensor) -> Distribution:
        return dist.Normal(signal + self.background, self.sigma)


class LaplacePixels(AddedNoise):
    label = "Laplace"

    def forward(self, signal: Tensor) -> Distribution:
        return dist.Laplace(signal + self.background, self.sigma * 0.5**0.5)


class StudentPixels(AddedNoise):
    label = "Student-t"
    degrees = 4.0

    def forward(self, signal: Tensor) -> Distribution:
        scale = self.sigma * math.sqrt((self.degrees - 2) / self.degrees)
        return dist.StudentT(torch.full_like(scale, self.degrees), signal + self.background, scale)


class BernoulliPixels(Likelihood):
    """The signal is a logit. Grey pixels are scored by cross-entropy."""

    measure: Measure = "pseudo-likelihood"
    background = 0.5
    noise_level = 0.0

    def forward(self, signal: Tensor) -> Distribution:
        return dist.Bernoulli(logits=signal, validate_args=False)

    def check(self, images: Tensor) -> None:
        low, high = float(images.min()), float(images.max())
        if low < -ROUNDING or high > 1 + ROUNDING:
            raise UsageError(
                f"The Bernoulli likelihood needs pixels from 0 to 1, and these run from {low:.3g} to {high:.3g}. "
                "Use --likelihood normal."
            )

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The second-order expansion of the cross-entropy at logit 0."""
        return 4 * (x - self.background), x.new_full((), 2.0)

    def describe(self) -> str:
        return "Bernoulli pixels"
