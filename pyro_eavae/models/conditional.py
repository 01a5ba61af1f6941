"""The conditional encoder for linear decoders: z is inferred given the sampled s.

Given s, an image sends each unit a Normal message, exp(drive · z − precision · z² / 2). If the unit's filter is
orthogonal to the others, its posterior is its prior times that message. This encoder computes the messages from the
decoder's own filters, and learns the departures. The manual's page on the model has the formulas.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.encoders import Encoder, Encoding, Generative, dense_layers
from pyro_eavae.models.families import LATENT_FAMILIES, TILTED
from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.prior_parts import NormalStandIn
from pyro_eavae.models.scale_readers import OneScaleReader, SeveralScalesReader
from pyro_eavae.models.tilted import TiltedLaplace

CORRECTION_PACE = 0.1  # only sets how fast the correction learns
LARGEST_BEND = 20.0  # of the prior's log variance


class Message(NamedTuple):
    """What an image says about each unit's distance from its prior's centre, each (..., N, units)."""

    drive: Tensor
    precision: Tensor


class ConditionalEncoder(Encoder):
    def __init__(self, settings: Architecture, generative: Generative) -> None:
        super().__init__(settings, generative)
        pixels, units = generative.decoder.weight.shape  # type: ignore[misc]
        self.layers = dense_layers((pixels + 1, *settings.hidden))
        self.correction = nn.Linear(settings.hidden[-1], 2 * units)
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.correction.bias)
        if settings.latent_guide != TILTED:
            # Any other prior is taken as a Normal that bends, by the weights of three cues for the mean and the sd.
            self.prior = NormalStandIn(generative.latent_prior)
            self.sparsity = nn.Parameter(torch.zeros(2, 3))
        self.s_head: nn.Module | None = None
        if settings.scale_count:
            self.s_head = OneScaleReader() if settings.scales == 1 else SeveralScalesReader(units, settings.scales)
        is_known = type(generative.likelihood).linearised is not Likelihood.linearised
        self.reading = None if is_known else LearnedReading(generative.likelihood)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Encoding:
        scale, prior, decoder, likelihood = self.generative
        pixels, sigma = (self.reading or likelihood).linearised(x)
        pixels, filters, bias = pixels.flatten(1), decoder.get_parameter("weight"), decoder.get_parameter("bias")
        laplace = prior() if self.settings.latent_guide == TILTED else None
        centre = self.prior.centre if laplace is None else laplace.loc

        # Each unit's message at s = 1, and how much of its drive the decoder's bias and the priors' centres explain.
        evidence = filters.square().sum(0) / sigma**2
        response = (pixels @ filters).to(x.dtype) / sigma**2
        from_bias = (bias[:, None] * filters).sum(0) / sigma**2
        from_centres = ((filters * centre).sum(1, keepdim=True) * filters).sum(0) / sigma**2

        size = (pixels.square().mean(-1, keepdim=True) + sigma**2).sqrt()
        features = self.layers(torch.cat([pixels / size, size.log()], -1))
        shift, raw_stretch = self.correction(features).to(x.dtype).chunk(2, -1)
        corrected = response + CORRECTION_PACE * shift * evidence * size
        stretch = raw_stretch.tanh().exp()
        share_seen = None if mask is None else _share_of_each_filter(filters, mask)

        def z_guide(s: Tensor | None) -> Distribution:
            gain = scale.gains(s)
            message = Message(
                gain * (corrected - scale.overall(s) * from_bias - gain * from_centres), gain**2 * evidence
            )
            if share_seen is not None:
                message = Message(message.drive * share_seen, message.precision * share_seen)
            if laplace is not None:
                tilted = TiltedLaplace(laplace.loc, laplace.scale, message.drive * stretch, message.precision * stretch)
                return tilted.to_event(1)
            mean, sd = self._shrink(*message)
            return LATENT_FAMILIES[self.settings.latent_guide].make(centre + mean, sd * stretch).to_event(1)  # type: ignore[attr-defined]

        if self.s_head is None:
            return Encoding(None, z_guide)
        location, spread = self.s_head(response, evidence)
        return Encoding(self.scale_guide(location, spread, mask), z_guide)

    def _shrink(self, drive: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """The Wiener mean and sd, under a prior that widens for a unit that stands out, as a sparse prior does."""
        variance = self.prior.log_variance.exp()
        # The Wiener posterior's variance and squared mean, as shares of the prior's variance.
        unexplained = 1 / (1 + variance * precision)
        power = (drive * unexplained).square() * variance
        # All three cues are 0 where the image says nothing, which leaves the prior.
        cues = ((power + unexplained).log(), power.log1p(), 1 - unexplained)

        def bent_precision(weights: Tensor) -> Tensor:
            bend = weights[0] * cues[0] + weights[1] * cues[1] + weights[2] * cues[2]
            return torch.exp(-bend.clamp(-LARGEST_BEND, LARGEST_BEND)) / variance

        for_mean, for_sd = self.sparsity
        return drive / (bent_precision(for_mean) + precision), (bent_precision(for_sd) + precision).rsqrt()


class LearnedReading(nn.Module):
    """Stands in for a likelihood that cannot say how it is linearised. It starts from a trial of that likelihood."""

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__()
        self.background = nn.Buffer(torch.as_tensor(likelihood.background).clone())
        self.slope = nn.Buffer(torch.tensor(likelihood.slope()))
        self.log_sigma = nn.Parameter((likelihood.noise_level / self.slope.abs()).log())

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (x - self.background) / self.slope, self.log_sigma.exp()


def _share_of_each_filter(filters: Tensor, mask: Tensor) -> Tensor:
    """How much of each filter's energy lies on pixels that were seen, (N, units)."""
    energy = filters.square()
    return mask.flatten(1).to(energy) @ energy / energy.sum(0).clamp(min=1e-20)
