"""Mean-field encoders, whose z ignores s: the paper's networks, or a user's, with linear heads for s and z."""

import math
from itertools import pairwise

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pyro_eavae.distributions.summaries import fixed_draws
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.decoders import Shape, activation, coarsest_grid, takes_covariates
from pyro_eavae.models.guides.encoder import Encoder, Encoding, Generative, dense_layers, zero_linear
from pyro_eavae.models.guides.families import LATENT_FAMILIES, SCALE_FAMILIES, location_and_spread, scale_guide
from pyro_eavae.models.likelihoods import Likelihood, PoissonCounts
from pyro_eavae.models.prior_parts import GaussianApproximation
from pyro_eavae.models.structured_images import StructuredImages, without_level
from pyro_eavae.observations import Observations

BRANCH_UNITS, COVARIATE_UNITS = 20, 64

FLOOR = 0.01  # of the usual contrast: below it, the pattern fades out too
PATTERN_SIZE = 0.5  # the root mean square of what the network is shown
FREE_RANGE = 0.5  # beyond it, the network moves log s ever more slowly
FIRST_BLANK_SPREAD = 0.3


class MeanFieldEncoder(Encoder):
    """`sizes` are those of the layers' outputs. The head for s is on the last layer, or on a branch off the first."""

    def __init__(self, settings: Architecture, generative: Generative, layers: nn.Sequential, sizes: list[int]) -> None:
        super().__init__(settings)
        scales = settings.scale_count
        self.layers = layers
        self.z_head = nn.Linear(sizes[-1], 2 * settings.units)
        self.branch = dense_layers((sizes[0], BRANCH_UNITS)) if scales and settings.scale_branch else None
        self.s_head = nn.Linear(BRANCH_UNITS if self.branch else sizes[-1], 2 * scales) if scales else None
        self.contrast = DivisiveNormalisation(settings, generative) if settings.reads_contrast else None
        self.with_covariates = None
        if settings.covariates:  # corrects both heads, from the features and the covariates together
            joint = dense_layers((sizes[-1] + settings.covariates, COVARIATE_UNITS))
            self.with_covariates = nn.Sequential(joint, zero_linear(COVARIATE_UNITS, 2 * settings.latents))

    def first_layer(self, shown: Tensor, batch: Observations) -> Tensor:
        """The first layer's output. `shown` is the batch's values, normalised."""
        return self.layers[0](shown.flatten(1))

    def forward(self, batch: Observations, generative: Generative) -> Encoding:
        x = shown = batch.values
        settings = self.settings
        if self.contrast:
            shown, power = self.contrast(x, generative.likelihood)
        elif x.dim() == 2 or settings.has_gain:  # such values come in any units
            shown, _ = generative.likelihood.linearised(x)
        early = late = self.first_layer(shown, batch)
        for layer in list(self.layers)[1:]:
            late = layer(late)
        late = late.flatten(1)

        z_change = s_change = 0
        if self.with_covariates is not None and generative.regression is not None:
            changes = self.with_covariates(torch.cat([late.to(x.dtype), generative.regression(batch.covariates)], -1))
            z_change, s_change = changes.tensor_split([2 * settings.units], -1)

        mean, sd = location_and_spread(self.z_head(late).to(x.dtype) + z_change)
        if self.contrast:
            mean, sd = self.contrast.for_z(mean, sd, power)
        family = LATENT_FAMILIES[settings.latent_guide]
        z_guide = dist.Independent(family.guide(mean, sd, generative.latent_prior, batch.mask), 1)
        if self.s_head is None or generative.scale.prior is None:
            return Encoding(None, lambda _: z_guide)

        features = late if self.branch is None else self.branch(early.flatten(1))
        location, spread = location_and_spread(self.s_head(features).to(x.dtype) + s_change)
        if self.contrast:
            location, spread = self.contrast.for_s(location, spread, power)
        elif settings.tempers_scale and settings.scale_guide != "softlaplace":
            # The network's output grows in proportion to contrast. So must s, and this is its logarithm.
            location = location.asinh()
        s_guide = scale_guide(settings.scale_guide, location, spread, generative.scale.prior, batch.mask)
        return Encoding(s_guide, lambda _: z_guide)


class DenseEncoder(MeanFieldEncoder):
    def __init__(self, settings: Architecture, generative: Generative) -> None:
        layers = dense_layers((math.prod(settings.shape), *settings.hidden))
        super().__init__(settings, generative, layers, list(settings.hidden))


class ConvEncoder(MeanFieldEncoder):
    def __init__(self, settings: Architecture, generative: Generative) -> None:
        shape: Shape = settings.shape
        channels = settings.hidden
        height, width = (side * 2 ** len(channels) for side in coarsest_grid(shape, len(channels)))
        layers = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), activation(settings.is_smooth))
            for inputs, outputs in pairwise((shape[0], *channels))
        ]
        sizes = [count * height * width // 4**level for level, count in enumerate(channels, 1)]
        super().__init__(settings, generative, nn.Sequential(*layers), sizes)
        self.padding = (0, width - shape[-1], 0, height - shape[-2])

    def first_layer(self, shown: Tensor, batch: Observations) -> Tensor:
        # Only activations are channels-last. Pyro's parameter store would copy such weights, and train the copy.
        return self.layers[0](pad(shown, self.padding).to(memory_format=torch.channels_last))


class UserEncoder(MeanFieldEncoder):
    """A user's module from observations to `size` features. It is shown them as they are."""

    def __init__(self, settings: Architecture, generative: Generative, features: nn.Module, size: int) -> None:
        super().__init__(settings, generative, nn.Sequential(features), [size])
        self.passes_covariates = bool(settings.covariates) and takes_covariates(features)

    def first_layer(self, shown: Tensor, batch: Observations) -> Tensor:
        return self.layers[0](batch.values, *([batch.covariates] if self.passes_covariates else []))


class DivisiveNormalisation(nn.Module):
    """Shows the network an observation's pattern, and applies its strength to the network's answer.

    Under the model, fading an image by a factor a multiplies s by a, leaves the mean of z where it was, and multiplies
    the likelihood's precision by a². A network would have to learn that over a thousandfold range. For counts whose
    rate s multiplies, the same holds with the total count as a, but the precision grows as a.
    """

    def __init__(self, settings: Architecture, generative: Generative) -> None:
        super().__init__()
        assert generative.scale.prior is not None
        self.has_gain = settings.has_gain
        # At the usual contrast, the guide of s starts where its prior is. A usual total count is a gain of 1.
        usual_scales = torch.ones(2) if self.has_gain else fixed_draws(generative.scale.prior.at_medians())
        location, _ = SCALE_FAMILIES[str(settings.scale_guide)].match(usual_scales)
        self.blank = nn.Buffer(torch.zeros(settings.shape))
        self.usual_power = nn.Buffer(torch.ones(()))
        self.usual_location = nn.Buffer(location.nan_to_num(0, 0, 0))
        self.prior = GaussianApproximation(generative.latent_prior)
        self.log_blank_spread = nn.Parameter(torch.tensor(math.log(FIRST_BLANK_SPREAD)))  # of s, on a blank image

    def init_from_data(self, x: Tensor, likelihood: Likelihood) -> None:
        self.blank.copy_(torch.as_tensor(likelihood.background).expand(1, *self.blank.shape)[0])
        self.usual_power.fill_(float(self._departure(x, likelihood).square().mean()) or 1.0)

    def _departure(self, x: Tensor, likelihood: Likelihood) -> Tensor:
        """From the blank. Under the structured likelihood, any flat picture is one."""
        return without_level(x) if isinstance(likelihood, StructuredImages) else x - self.blank

    def forward(self, x: Tensor, likelihood: Likelihood) -> tuple[Tensor, Tensor]:
        """The pattern, with x's shape, and the power (N, 1): the likelihood's precision relative to the usual one."""
        if self.has_gain and isinstance(likelihood, PoissonCounts):
            return likelihood.linearised(x)[0], likelihood.relative_total(x)
        signal = self._departure(x, likelihood) * self.usual_power.rsqrt()
        power = signal.square().mean(tuple(range(1, x.dim())), keepdim=True)
        return PATTERN_SIZE * signal * (power + FLOOR**2).rsqrt(), power.flatten(1)

    def for_z(self, mean: Tensor, sd: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
        """The network gives z's likelihood at the usual power. This is the prior times the likelihood at `power`."""
        from_data, from_prior = power / sd.square(), torch.exp(-self.prior.log_variance)
        precision = from_data + from_prior
        return (from_data * mean + from_prior * self.prior.centre) / precision, precision.rsqrt()

    def for_s(self, location: Tensor, spread: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
        """The location of log s and its spread, from the network's at the usual power."""
        # A new decoder may draw worse than nothing. Left free, s would run to 0, where no gradient reaches the decoder.
        from_pattern = FREE_RANGE * torch.asinh(location / FREE_RANGE)
        from_power = power.log() if self.has_gain else (power + FLOOR**2).log() / 2
        precision = power / spread.square() + torch.exp(-2 * self.log_blank_spread)
        return self.usual_location + from_pattern + from_power, precision.rsqrt()
