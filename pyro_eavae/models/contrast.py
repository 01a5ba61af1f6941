"""Divisive normalisation for a mean-field encoder: its network reads an image's pattern, and this reads its contrast.

Under the model, fading an image by a factor f multiplies s by f, leaves the mean of z where it was, and multiplies the
precision of what the image says by f². A network would have to learn that over a thousandfold range. Here it is given.
"""

import math

import torch
from torch import Tensor, nn

from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.prior_parts import NormalStandIn, Prior

FLOOR = 0.01  # of the usual contrast: below it, the pattern fades out too
PATTERN_SIZE = 0.5  # the root mean square of what the network is shown
FREE_RANGE = 0.5  # beyond it, the network moves log s ever more slowly
FIRST_BLANK_SPREAD = 0.3


class ContrastReader(nn.Module):
    """`usual_location` is that of the guide of s that is like its prior."""

    def __init__(self, shape: tuple[int, ...], latent_prior: Prior, usual_location: Tensor) -> None:
        super().__init__()
        self.blank = nn.Buffer(torch.zeros(shape))
        self.usual_power = nn.Buffer(torch.ones(()))
        self.usual_location = nn.Buffer(usual_location)
        self.prior = NormalStandIn(latent_prior)
        self.log_blank_spread = nn.Parameter(torch.tensor(math.log(FIRST_BLANK_SPREAD)))  # of s, on a blank image

    def adapt(self, images: Tensor, likelihood: Likelihood) -> None:
        self.blank.copy_(torch.as_tensor(likelihood.background).expand(1, *self.blank.shape)[0])
        power = (images - self.blank).square().nan_to_num(0, 0, 0).mean()
        self.usual_power.fill_(float(power) or 1.0)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The pattern (N, C, H, W), and the image's power as a share of the usual one, (N, 1)."""
        signal = (x - self.blank) * self.usual_power.rsqrt()
        power = signal.square().mean((1, 2, 3), keepdim=True)
        return PATTERN_SIZE * signal * (power + FLOOR**2).rsqrt(), power.flatten(1)

    def for_z(self, mean: Tensor, sd: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
        """From the network's message at the usual contrast, to the prior times that message at this one."""
        from_image, from_prior = power / sd.square(), torch.exp(-self.prior.log_variance)
        precision = from_image + from_prior
        return (from_image * mean + from_prior * self.prior.centre) / precision, precision.rsqrt()

    def for_s(self, location: Tensor, spread: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
        # A new decoder may draw worse than nothing. Left free, s would run to 0, where no gradient reaches the decoder.
        from_pattern = FREE_RANGE * torch.asinh(location / FREE_RANGE)
        from_contrast = (power + FLOOR**2).log() / 2
        precision = power / spread.square() + torch.exp(-2 * self.log_blank_spread)
        return self.usual_location + from_pattern + from_contrast, precision.rsqrt()
