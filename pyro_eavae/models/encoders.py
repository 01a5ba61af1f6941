"""What every encoder returns, and the mean-field ones: the paper's networks, or a user's, with heads for s and z."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import pad, softplus

from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.contrast import ContrastReader
from pyro_eavae.models.decoders import coarsest_grid
from pyro_eavae.models.families import LATENT_FAMILIES, SCALE_FAMILIES, Family
from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.prior_facts import fixed_draws
from pyro_eavae.models.prior_parts import Prior
from pyro_eavae.models.scales import Scale

BRANCH_UNITS = 20


class Encoding(NamedTuple):
    """q(s | x), which a plain VAE lacks, and q(z | s, x) for any s (..., N)."""

    s: Distribution | None
    z: Callable[[Tensor | None], Distribution]


class Generative(NamedTuple):
    """The model's own parts, for an encoder to read. Being a tuple, it does not register their weights twice."""

    scale: Scale
    latent_prior: Prior
    decoder: nn.Module
    likelihood: Likelihood


class Encoder(nn.Module):
    """From images (N, C, H, W) to an `Encoding`. A mask of the same shape marks the pixels that were seen.

    Unless `fills_holes` is set, the pixels that were not seen arrive filled in from a reconstruction.
    """

    fills_holes = False

    def __init__(self, settings: Architecture, generative: Generative) -> None:
        super().__init__()
        self.settings, self.generative = settings, generative

    def adapt(self, images: Tensor) -> None:
        """Set buffers from a sample of the training images, once, in `build`."""

    def scale_guide(self, location: Tensor, spread: Tensor, mask: Tensor | None) -> Distribution:
        """From one location and spread per scale, (N, scales)."""
        prior, name = self.generative.scale.prior, self.settings.scale_guide
        assert prior is not None and name is not None
        share = share_seen(mask)
        if self.settings.scales > 1:
            return widened(SCALE_FAMILIES[name], location, spread, prior, share).to_event(1)  # type: ignore[attr-defined]
        share = None if share is None else share[:, 0]
        return widened(SCALE_FAMILIES[name], location[:, 0], spread[:, 0], prior, share)


class MeanFieldEncoder(Encoder):
    """A network whose z ignores s. The scale is read from the last layer, or by a branch off the first."""

    sees_the_pattern = True  # where a `ContrastReader` gives one

    def __init__(self, settings: Architecture, generative: Generative, layers: nn.Sequential, sizes: list[int]) -> None:
        super().__init__(settings, generative)
        scales = settings.scale_count
        self.layers = layers
        self.z_head = nn.Linear(sizes[-1], 2 * settings.units)
        self.branch = dense_layers((sizes[0], BRANCH_UNITS)) if scales and settings.scale_branch else None
        self.s_head = nn.Linear(BRANCH_UNITS if self.branch else sizes[-1], 2 * scales) if scales else None
        self.contrast = self._contrast_reader() if settings.reads_contrast else None

    def adapt(self, images: Tensor) -> None:
        if self.contrast:
            self.contrast.adapt(images, self.generative.likelihood)

    def arrange(self, x: Tensor) -> Tensor:
        return x

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Encoding:
        pattern, power = self.contrast(x) if self.contrast else (x, x.new_ones(()))
        first, *rest = self.layers
        early = late = first(self.arrange(pattern if self.sees_the_pattern else x))
        for layer in rest:
            late = layer(late)

        mean, sd = location_and_spread(self.z_head(late.flatten(1)).to(x.dtype))
        if self.contrast:
            mean, sd = self.contrast.for_z(mean, sd, power)
        family = LATENT_FAMILIES[self.settings.latent_guide]
        z_guide = widened(family, mean, sd, self.generative.latent_prior, share_seen(mask)).to_event(1)  # type: ignore[attr-defined]
        if self.s_head is None:
            return Encoding(None, lambda _: z_guide)

        features = late.flatten(1) if self.branch is None else self.branch(early.flatten(1))
        location, spread = location_and_spread(self.s_head(features).to(x.dtype))
        if self.contrast:
            location, spread = self.contrast.for_s(location, spread, power)
        elif self.settings.tempers_scale and self.settings.scale_guide != "softlaplace":
            # The network's output grows in proportion to contrast. So must s, and this is its logarithm.
            location = location.asinh()
        return Encoding(self.scale_guide(location, spread, mask), lambda _: z_guide)

    def _contrast_reader(self) -> ContrastReader:
        assert self.generative.scale.prior is not None
        draws = fixed_draws(self.generative.scale.prior.typical())
        location, _ = SCALE_FAMILIES[str(self.settings.scale_guide)].match(draws)
        return ContrastReader(self.settings.shape, self.generative.latent_prior, location.nan_to_num(0, 0, 0))


class DenseEncoder(MeanFieldEncoder):
    def __init__(self, settings: Architecture, generative: Generative) -> None:
        layers = dense_layers((math.prod(settings.shape), *settings.hidden))
        super().__init__(settings, generative, layers, list(settings.hidden))

    def arrange(self, x: Tensor) -> Tensor:
        return x.flatten(1)


class ConvEncoder(MeanFieldEncoder):
    def __init__(self, settings: Architecture, generative: Generative) -> None:
        shape, channels = settings.shape, settings.hidden
        height, width = (side * 2 ** len(channels) for side in coarsest_grid(shape, len(channels)))
        layers = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.ReLU(inplace=True))
            for inputs, outputs in pairwise((shape[0], *channels))
        ]
        sizes = [count * height * width // 4**level for level, count in enumerate(channels, 1)]
        super().__init__(settings, generative, nn.Sequential(*layers), sizes)
        self.padding = (0, width - shape[2], 0, height - shape[1])

    def arrange(self, x: Tensor) -> Tensor:
        # Only activations are channels-last. Pyro's parameter store would copy such weights, and train the copy.
        return pad(x, self.padding).to(memory_format=torch.channels_last)


class OwnEncoder(MeanFieldEncoder):
    """A user's module from images to `size` features."""

    sees_the_pattern = False  # it was written for the images as they are

    def __init__(self, settings: Architecture, generative: Generative, features: nn.Module, size: int) -> None:
        super().__init__(settings, generative, nn.Sequential(features), [size])


def positive(raw: Tensor) -> Tensor:
    """Softplus with a floor. An unbounded exp here ends in NaN."""
    return softplus(raw) + 1e-4


def dense_layers(sizes: tuple[int, ...]) -> nn.Sequential:
    return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.Softplus()) for pair in pairwise(sizes)))


def location_and_spread(outputs: Tensor) -> tuple[Tensor, Tensor]:
    location, raw_spread = outputs.chunk(2, dim=-1)
    return location, positive(raw_spread)


def share_seen(mask: Tensor | None) -> Tensor | None:
    """(N, 1)."""
    return None if mask is None else mask.flatten(1).float().mean(1, keepdim=True)


def widened(family: Family, location: Tensor, spread: Tensor, prior: Prior, share: Tensor | None) -> Distribution:
    if share is None:
        return family.make(location, spread)
    return family.towards_prior(location, spread, prior.typical(), share)
