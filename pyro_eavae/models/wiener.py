"""The encoder for orthogonal filters: a network reads s, and given s the posterior of z is known.

It is exact for a Normal latent prior, with or without missing pixels, and for a Laplace prior without them.
Any other prior is taken as the Normal of its variance. Within this file, the noise's sd is the unit.
"""

from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from pyro_eavae.errors import UsageError
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.cosines import OrthogonalDecoder
from pyro_eavae.models.encoders import Encoder, Encoding, Generative, positive
from pyro_eavae.models.families import SCALE_FAMILIES, TILTED
from pyro_eavae.models.prior_facts import prior_variance
from pyro_eavae.models.tilted import TiltedLaplace

FILLING_ROUNDS = 2
LARGEST_VARIANCE = 1e10  # of a unit, if the holes' precision is to stay invertible


class WienerEncoder(Encoder):
    fills_holes = True

    def __init__(self, settings: Architecture, generative: Generative) -> None:
        super().__init__(settings, generative)
        if not isinstance(generative.decoder, OrthogonalDecoder):
            raise UsageError("The wiener encoder needs the orthogonal decoder. Use --network orthogonal.")
        self.z_variance = nn.Buffer(prior_variance(generative.latent_prior.typical())[0].clone(), persistent=False)
        self.reader = PowerReader(settings.units, settings.hidden[0], settings.scales) if settings.scale_count else None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Encoding:
        scale, prior, decoder, likelihood = self.generative
        assert isinstance(decoder, OrthogonalDecoder)
        pixels, sigma = likelihood.linearised(x)
        basis, amplitude = decoder.basis(), decoder.log_amplitude.exp() / sigma
        with torch.autocast(x.device.type, enabled=False):
            response = pixels.flatten(1) / sigma @ basis
        holes = None if mask is None or mask.all() else Holes(basis, mask.flatten(1))

        def variance_given(s: Tensor | None) -> Tensor:
            """Of each filter's clean response."""
            return (scale.gains(s) * amplitude).square() * self.z_variance

        def z_guide(s: Tensor | None) -> Distribution:
            gain = scale.gains(s) * amplitude
            if holes is None and self.settings.latent_guide == TILTED:
                return TiltedLaplace(prior().loc, prior().scale, gain * response, gain.square()).to_event(1)
            variance = 1 / (1 / self.z_variance + gain.square())
            if holes is None:
                return dist.Normal(variance * gain * response, variance.sqrt()).to_event(1)
            filled, doubt = holes.fill(response, variance_given(s))
            return NormalWithFactors(variance * gain * filled, variance, (variance * gain)[..., None, :] * doubt)

        if self.reader is None:
            return Encoding(None, z_guide)
        if holes is None:
            location, spread = self.reader(response.square())
            return Encoding(self.scale_guide(location, spread, None), z_guide)
        # The scales say how to fill the holes, and the filled image says what the scales are.
        location = response.new_zeros(len(x), scale.count)
        for _ in range(FILLING_ROUNDS):
            filled, doubt = holes.fill(response, variance_given(self._typical_scales(location)))
            location, spread = self.reader(filled.square() + doubt.square().sum(-2))
        return Encoding(self.scale_guide(location, spread, mask), z_guide)

    def _typical_scales(self, location: Tensor) -> Tensor:
        guide = SCALE_FAMILIES[str(self.settings.scale_guide)].make(location, torch.full_like(location, 0.1))
        return guide.mean.squeeze(-1)


class PowerReader(nn.Module):
    """From each filter's squared response to a location and a spread per scale.

    The direct path keeps it right on contrasts beyond those that it was trained on.
    """

    def __init__(self, units: int, width: int, scales: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(units))
        self.direct = nn.Linear(units, scales, bias=False)
        self.layers = nn.Sequential(
            nn.Linear(units, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2 * scales)
        )

    def forward(self, power: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(power.device.type, enabled=False):
            cues = power.log1p() - self.centre
            shift, raw_spread = self.layers(cues).chunk(2, -1)
            return self.direct(cues) + shift, positive(raw_spread)


class Holes:
    """The missing pixels of a batch. The work grows with their number in the worst image, not with its size."""

    def __init__(self, basis: Tensor, seen: Tensor) -> None:
        is_missing, pixels = (~seen).to(torch.uint8).topk(int((~seen).sum(1).max()))
        self.filters = basis.double()[pixels] * is_missing[..., None]  # (N, holes, units)
        self.padding = torch.diag_embed(1 - is_missing.double())

    def fill(self, response: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The responses that the whole noisy image would have given, if the clean ones have this variance.

        They are Normal. This gives their mean, and a factor F (..., N, holes, units) of their covariance FᵀF.
        """
        precision = 1 / (1 + variance.double().clamp(max=LARGEST_VARIANCE)[..., None, :])
        root = torch.linalg.cholesky((self.filters * precision) @ self.filters.mT + self.padding)
        factor = torch.linalg.solve_triangular(root, self.filters, upper=False)
        correction = (precision * response[:, None]) @ factor.mT @ factor
        return (response - correction[..., 0, :]).to(response), factor.to(response)


class NormalWithFactors(dist.TorchDistribution):
    """Its covariance is diag(`diagonal`) + FᵀF. Unlike torch's low-rank Normal, it factorises only for `log_prob`."""

    arg_constraints = {"loc": constraints.real_vector}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, diagonal: Tensor, factors: Tensor) -> None:
        self.loc, self.diagonal, self.factors = loc, diagonal, factors
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "NormalWithFactors":
        return NormalWithFactors(self.loc.expand(*batch_shape, -1), self.diagonal, self.factors)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return (self.diagonal + self.factors.square().sum(-2)).expand_as(self.loc)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        own, shared = self.loc.new_empty(shape), self.loc.new_empty(*shape[:-1], 1, self.factors.shape[-2])
        return self.loc + self.diagonal.sqrt() * own.normal_() + (shared.normal_() @ self.factors)[..., 0, :]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._factorised.log_prob(value.double()).to(value)

    @cached_property
    def _factorised(self) -> Distribution:
        return dist.LowRankMultivariateNormal(self.loc.double(), self.factors.double().mT, self.diagonal.double())
