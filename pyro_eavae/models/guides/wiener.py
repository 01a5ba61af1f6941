"""A decoder with orthogonal filters, and its encoder: a network infers s, and given s the posterior of z is Wiener's.

That is exact for a Normal latent prior, with or without missing pixels, and for a Laplace prior without them.
Any other prior is taken as the Normal of its variance. Within this file, the noise's sd is the unit.
"""

import numpy as np
import pyro.distributions as dist
import scipy.fft
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from pyro_eavae.distributions.summaries import prior_variance
from pyro_eavae.distributions.tilted_laplace import TiltedLaplace
from pyro_eavae.errors import UsageError
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.decoders import LinearDecoder, Shape
from pyro_eavae.models.guides.encoder import Encoder, Encoding, Generative
from pyro_eavae.models.guides.families import SCALE_FAMILIES, TILTED, positive, scale_guide
from pyro_eavae.observations import Observations

ROTATION_RATE = 0.02  # multiplies the learning rate of the filters' rotation
FILLING_ROUNDS = 2
LARGEST_VARIANCE = 1e10  # of a unit, if the holes' precision is to stay invertible


def frequencies(side: int) -> Tensor:
    """The vertical and horizontal frequency (side², 2) of each cosine, from the constant one to the finest."""
    pairs = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    return pairs[pairs.sum(1).argsort(stable=True)]


def cosine_basis(side: int) -> Tensor:
    """The orthonormal DCT of a square patch, in float64: (pixels, cosines), in the order of `frequencies`."""
    waves = torch.from_numpy(scipy.fft.idct(np.eye(side), norm="ortho", axis=0))
    vertical, horizontal = frequencies(side).T
    return (waves[:, None, vertical] * waves[None, :, horizontal]).flatten(0, 1)


class OrthogonalDecoder(LinearDecoder):
    """One filter per pixel: a learned rotation of the cosines, each with its own amplitude. It has no bias."""

    def __init__(self, units: int, shape: Shape) -> None:
        channels, height, width = shape
        if channels != 1 or height != width or units != height * width:
            raise UsageError("The orthogonal decoder needs square grey images, and one unit for each pixel.")
        nn.Module.__init__(self)  # not nn.Linear's: the weight is computed
        self.shape = shape
        self.cosines = nn.Buffer(cosine_basis(width).float(), persistent=False)
        self.rotation = nn.Parameter(torch.zeros(units, units))  # see `basis`
        self.log_amplitude = nn.Parameter(torch.zeros(units))

    def basis(self) -> Tensor:
        """The filters at unit length, (pixels, units). Cayley's transform of a skew matrix is a rotation."""
        with torch.autocast(self.rotation.device.type, enabled=False):
            skew = ROTATION_RATE * (self.rotation - self.rotation.T)
            identity = torch.eye(len(skew)).to(skew)
            return self.cosines @ (2 * torch.linalg.inv_ex(identity + skew).inverse - identity)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.basis() * self.log_amplitude.exp()

    def forward(self, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):  # the noise can be smaller than a bf16 step of the signal
            return (z @ self.weight.T).unflatten(-1, self.shape)


class WienerEncoder(Encoder):
    handles_masks = True

    def __init__(self, settings: Architecture, generative: Generative) -> None:
        super().__init__(settings)
        if not isinstance(generative.decoder, OrthogonalDecoder):
            raise UsageError("The wiener encoder needs the orthogonal decoder. Use --network orthogonal.")
        self.z_variance = nn.Buffer(prior_variance(generative.latent_prior.at_medians())[0].clone(), persistent=False)
        self.s_head = ScaleHead(settings.units, settings.hidden[0], settings.scales) if settings.scale_count else None

    def forward(self, batch: Observations, generative: Generative, whitening: Tensor | None = None) -> Encoding:
        """For noise of covariance Σ, pass Σ^−½ as `whitening`. The model is then one of the whitened images."""
        x, mask = batch.values, batch.mask
        scale, prior, decoder, likelihood, _ = generative
        assert isinstance(decoder, OrthogonalDecoder)
        pixels, sigma = likelihood.linearised(x)
        basis, amplitude = decoder.basis(), decoder.log_amplitude.exp() / sigma
        with torch.autocast(x.device.type, enabled=False):
            basis = basis if whitening is None else whitening @ basis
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
            filled, factors = holes.fill(response, variance_given(s))
            return NormalWithFactors(variance * gain * filled, variance, (variance * gain)[..., None, :] * factors)

        if self.s_head is None or scale.prior is None:
            return Encoding(None, z_guide)
        if holes is None:
            location, spread = self.s_head(response.square())
            return Encoding(scale_guide(self.settings.scale_guide, location, spread, scale.prior, None), z_guide)
        # The scales say how to fill the holes, and the filled image says what the scales are.
        location = response.new_zeros(len(x), scale.count)
        for _ in range(FILLING_ROUNDS):
            filled, factors = holes.fill(response, variance_given(self._mean_scales(location)))
            location, spread = self.s_head(filled.square() + factors.square().sum(-2))
        return Encoding(scale_guide(self.settings.scale_guide, location, spread, scale.prior, mask), z_guide)

    def _mean_scales(self, location: Tensor) -> Tensor:
        guide = SCALE_FAMILIES[str(self.settings.scale_guide)].make(location, torch.full_like(location, 0.1))
        return guide.mean.squeeze(-1)


class ScaleHead(nn.Module):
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
            log_power = power.log1p() - self.centre
            shift, raw_spread = self.layers(log_power).chunk(2, -1)
            return self.direct(log_power) + shift, positive(raw_spread)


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
        separate, shared = self.loc.new_empty(shape), self.loc.new_empty(*shape[:-1], 1, self.factors.shape[-2])
        return self.loc + self.diagonal.sqrt() * separate.normal_() + (shared.normal_() @ self.factors)[..., 0, :]

    def log_prob(self, value: Tensor) -> Tensor:
        factorised = dist.LowRankMultivariateNormal(self.loc.double(), self.factors.double().mT, self.diagonal.double())
        return factorised.log_prob(value.double()).to(value)
