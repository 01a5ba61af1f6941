"""Likelihoods: p(x | s · f(z))."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution


class NormalPixels(nn.Module):
    """Pixel noise of sd σ around `background + signal`."""

    def __init__(self, sigma: float, learn: bool = False, background: float = 0.0) -> None:
        super().__init__()
        self.background = background
        log_sigma = torch.tensor(math.log(sigma))
        self.log_sigma: Tensor = nn.Parameter(log_sigma) if learn else nn.Buffer(log_sigma)

    @property
    def sigma(self) -> Tensor:
        # The floor stops a learned σ from chasing zero on noise-free images.
        return self.log_sigma.exp().clamp(min=1e-4)

    def forward(self, signal: Tensor) -> Distribution:
        return dist.Normal(signal + self.background, self.sigma)

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The image as a noisy reading of the signal, and the sd of that noise."""
        return x - self.background, self.sigma


class BernoulliPixels(nn.Module):
    """The signal is a logit. Grey pixels are scored by cross-entropy, which is a pseudo-likelihood."""

    background = 0.5

    def forward(self, signal: Tensor) -> Distribution:
        return dist.Bernoulli(logits=signal, validate_args=False)

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The second-order expansion of the cross-entropy at logit 0."""
        return 4 * (x - self.background), x.new_full((), 2.0)


Likelihood = NormalPixels | BernoulliPixels
