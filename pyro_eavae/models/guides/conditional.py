"""The conditional encoder, for linear decoders: z is inferred given the sampled s.

Let x = s · (W z + b) + noise of sd σ. If the filters w_j (the columns of W) are orthogonal then, given s, the
likelihood of each unit is Normal in z_j, with the natural parameters

    natural_j = s · w_j · (x − s · b) / σ²        precision_j = s² · |w_j|² / σ²

and the unit's posterior is its prior times that likelihood. This encoder computes both from the decoder's own filters.
A small network corrects them, since real filters are not quite orthogonal, and another infers s.
"""

import math
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.distributions.helpers import noise_sd
from pyro_eavae.distributions.tilted_laplace import TiltedLaplace
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.guides.encoder import Encoder, Encoding, Generative, dense_layers, zero_linear
from pyro_eavae.models.guides.families import LATENT_FAMILIES, TILTED, location_and_spread, positive, scale_guide
from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.prior_parts import GaussianApproximation
from pyro_eavae.observations import Observations

CORRECTION_GAIN = 0.1  # only sets how fast the correction learns
LARGEST_LOG_VARIANCE_CHANGE = 20.0
LEAST_ENERGY = 1e-20

HIDDEN = 64
SUMMARIES = 5
INPUT_GAIN = 4  # only sets how fast the network learns
LOW_FLOOR, HIGH_FLOOR = 0.5, 6  # powers below these count as noise
UNUSED = 0.1  # of the mean precision: a unit with less hardly counts
LARGEST_DIFFERENCE = 3


class Responses(NamedTuple):
    """What the filters make of a batch at s = 1. `response` and `precision` are each unit's natural parameters."""

    inputs: list[Tensor]  # of the network
    response: Tensor
    from_bias: Tensor  # the parts of the response that the bias and the prior's centre explain
    from_centres: Tensor
    precision: Tensor
    shift_size: Tensor  # of the network's correction to the response
    for_scale: tuple[Tensor, Tensor]  # the response and the precision that the head for s is shown


class ConditionalEncoder(Encoder):
    summaries = 1  # what the network is shown besides the values and the covariates

    def __init__(self, settings: Architecture, generative: Generative) -> None:
        super().__init__(settings)
        values, units = math.prod(settings.shape), settings.units
        scales, width = settings.scale_count, settings.hidden[-1]
        self.layers = dense_layers((values + self.summaries + settings.covariates, *settings.hidden))
        self.correction = zero_linear(width, 2 * units)
        if settings.latent_guide != TILTED:
            self.prior = GaussianApproximation(generative.latent_prior)
            self.sparsity = nn.Parameter(torch.zeros(2, 3))  # see `_gaussian_shrinkage`
        self.s_head: nn.Module | None = None
        if scales:
            self.s_head = OneScaleHead() if scales == 1 else SeveralScalesHead(units, scales)
        # The head sees only the filters' responses. A mean that s multiplies, such as a class's, tells s too.
        has_a_mean = settings.covariates or len(settings.shape) == 1
        self.s_correction = zero_linear(width, 2 * scales) if scales and has_a_mean else None
        knows_its_linearisation = type(generative.likelihood).linearised is not Likelihood.linearised
        self.linearisation = None if knows_its_linearisation else LearnedLinearisation(generative.likelihood)

    def respond(self, batch: Observations, generative: Generative, centre: Tensor) -> Responses:
        _, _, decoder, likelihood, regression = generative
        x, sigma = (self.linearisation or likelihood).linearised(batch.values)
        assert isinstance(decoder, nn.Linear)
        x, filters = x.flatten(1), decoder.weight
        precision = filters.square().sum(0) / sigma**2
        response = (x @ filters).to(x.dtype) / sigma**2
        from_bias = (decoder.bias[:, None] * filters).sum(0) / sigma**2
        from_centres = ((filters * centre).sum(1, keepdim=True) * filters).sum(0) / sigma**2
        if regression is not None and regression.effect is not None:
            from_bias = from_bias + (regression.effect(regression(batch.covariates)) @ filters).to(x.dtype) / sigma**2
        rms = (x.square().mean(-1, keepdim=True) + sigma**2).sqrt()
        inputs = [x / rms, rms.log()]
        return Responses(inputs, response, from_bias, from_centres, precision, precision * rms, (response, precision))

    def forward(self, batch: Observations, generative: Generative) -> Encoding:
        scale, prior, decoder, _, regression = generative
        laplace = prior() if self.settings.latent_guide == TILTED else None
        centre = self.prior.centre if laplace is None else laplace.loc
        found = self.respond(batch, generative, centre)
        dtype = found.response.dtype
        features = self.layers(torch.cat(found.inputs + ([regression(batch.covariates)] if regression else []), -1))
        shift, raw_factor = self.correction(features).to(dtype).chunk(2, -1)
        corrected, factor = found.response + CORRECTION_GAIN * shift * found.shift_size, raw_factor.tanh().exp()
        imputed = None if self.handles_masks else batch.mask  # the guide must not count imputed values as seen
        share_seen = None if imputed is None else _share_of_each_filter(decoder.get_parameter("weight"), imputed)

        def z_guide(s: Tensor | None) -> Distribution:
            gain = scale.gains(s)
            bias_gain = 1.0 if s is None else scale.overall(s)[..., None]
            natural = gain * (corrected - bias_gain * found.from_bias - gain * found.from_centres)
            precision = gain**2 * found.precision
            if share_seen is not None:
                natural, precision = natural * share_seen, precision * share_seen
            if laplace is not None:
                return TiltedLaplace(laplace.loc, laplace.scale, natural * factor, precision * factor).to_event(1)
            mean, sd = self._gaussian_shrinkage(natural, precision)
            return dist.Independent(LATENT_FAMILIES[self.settings.latent_guide].make(centre + mean, sd * factor), 1)

        if self.s_head is None or scale.prior is None:
            return Encoding(None, z_guide)
        location, spread = self.s_head(*found.for_scale)
        if self.s_correction is not None:
            s_shift, log_factor = self.s_correction(features).to(dtype).chunk(2, -1)
            location, spread = location + s_shift, spread * log_factor.asinh().exp()
        return Encoding(scale_guide(self.settings.scale_guide, location, spread, scale.prior, imputed), z_guide)

    def _gaussian_shrinkage(self, natural: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and sd of each unit, for a prior that is not a Laplace.

        Under a Normal prior of variance v they are natural / (1 / v + precision) and (1 / v + precision)^(−1/2).
        A sparse prior shrinks strong responses less than weak ones. To mimic that, log v is shifted by a learned sum
        of three features of that first answer. All three are 0 where x says nothing, which leaves the prior.
        """
        variance = self.prior.log_variance.exp()
        relative_variance = 1 / (1 + variance * precision)
        relative_square_mean = (natural * relative_variance).square() * variance
        features = (
            (relative_square_mean + relative_variance).log(),
            relative_square_mean.log1p(),
            1 - relative_variance,
        )

        def prior_precision(weights: Tensor) -> Tensor:
            change = weights[0] * features[0] + weights[1] * features[1] + weights[2] * features[2]
            return torch.exp(-change.clamp(-LARGEST_LOG_VARIANCE_CHANGE, LARGEST_LOG_VARIANCE_CHANGE)) / variance

        for_mean, for_sd = self.sparsity
        return natural / (prior_precision(for_mean) + precision), (prior_precision(for_sd) + precision).rsqrt()


class LearnedLinearisation(nn.Module):
    """For a likelihood that has no `linearised` of its own. It starts from finite differences, and learns its σ."""

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__()
        self.background = nn.Buffer(torch.as_tensor(likelihood.background).clone())
        self.slope = nn.Buffer(torch.tensor(likelihood.slope()))
        self.log_sigma = nn.Parameter((noise_sd(likelihood.at(0.0)) / self.slope.abs()).log())

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (x - self.background) / self.slope, self.log_sigma.exp()


def _share_of_each_filter(filters: Tensor, mask: Tensor) -> Tensor:
    """How much of each filter's energy lies on values that were seen, (N, units)."""
    energy = filters.square()
    return mask.flatten(1).to(energy) @ energy / energy.sum(0).clamp(min=LEAST_ENERGY)


class OneScaleHead(nn.Sequential):
    """Infers a location and a spread of log s from how large the filters' responses are, and how sparse.

    It takes each unit's `response` (N, units) and its `precision` at s = 1. Their ratio response² / precision is the
    unit's power: how far its response stands out from the noise.
    """

    def __init__(self) -> None:
        super().__init__(*_network(SUMMARIES, 2))

    def forward(self, response: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        precision = precision + 1e-6
        power = response.square() / precision
        amplitude, floored_amplitude = (power + LOW_FLOOR).sqrt(), (power + HIGH_FLOOR).sqrt()

        # A clear image tells s by the mean amplitude of the units in use, in units of z.
        in_use = precision / (precision + UNUSED * precision.mean())
        in_units_of_z = in_use * precision.rsqrt() / in_use.sum()
        level = _log_total(in_units_of_z * amplitude)
        level_over_noise = level - in_units_of_z.sum().log()

        # A faint one tells it by the moments of the amplitude, with the strongest filters counting most.
        by_precision = precision / precision.sum()
        first_moment = _log_total(by_precision * floored_amplitude)
        second_moment = _log_total(by_precision * power)
        third_moment = _log_total(by_precision * power * floored_amplitude)

        # These averages differ little from the level, and their differences carry the sparseness.
        differences = (
            _log_total(in_units_of_z * floored_amplitude) - level,
            first_moment - level_over_noise,
            second_moment / 2 - level_over_noise,
            third_moment / 3 - level_over_noise,
        )
        bounded = [difference.clamp(-LARGEST_DIFFERENCE, LARGEST_DIFFERENCE) for difference in differences]
        with torch.autocast(response.device.type, enabled=False):  # the posterior of s can be narrower than a bf16 step
            shift, raw_spread = super().forward(INPUT_GAIN * torch.cat([level, *bounded], -1)).chunk(2, -1)
        return level + shift / INPUT_GAIN, positive(raw_spread - 1)


class SeveralScalesHead(nn.Sequential):
    """Infers the scales from the power of every unit."""

    def __init__(self, units: int, scales: int) -> None:
        super().__init__(*_network(units, 2 * scales))

    def forward(self, response: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        power = response.square() / (precision + 1e-6)
        with torch.autocast(response.device.type, enabled=False):
            return location_and_spread(super().forward(power.log1p()))


def _network(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, outputs)]


def _log_total(terms: Tensor) -> Tensor:
    return (terms.sum(-1, keepdim=True) + 0.01).log()
