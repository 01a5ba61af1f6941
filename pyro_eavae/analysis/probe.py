"""A model and the test images that it is questioned on, with what several analyses share."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.images import contrast, spread, spread_rows
from pyro_eavae.models.decoders import LinearDecoder
from pyro_eavae.models.likelihoods import AddedNoise
from pyro_eavae.models.posterior import Posterior
from pyro_eavae.models.prior_facts import prior_variance
from pyro_eavae.models.vae import EAVAE

MOST_IMAGES, MOST_VALUES = 10_000, 2**25
ABLATED_IMAGES, MOST_ABLATIONS = 256, 2**16  # for each unit, and for all
PAPER_THRESHOLD = 0.028  # at 40×40 and D = 1800


class Probe:
    """`x` is an even sample of the test set, so memory does not grow with it. `foreign` loads other domains."""

    def __init__(self, vae: EAVAE, data: Data, foreign: Callable[[], dict[str, Tensor]] = dict) -> None:
        self.vae, self.data, self.foreign, self.noise_level = vae, data, foreign, vae.noise_level
        values_each = max(data.test[0].numel(), vae.architecture.latents)
        rows = spread_rows(len(data.test), min(MOST_IMAGES, MOST_VALUES // values_each))
        self.x = data.test[rows]
        self.labels = data.labels["test"][rows] if data.labels else None

    @cached_property
    def q(self) -> Posterior:
        return self.vae.posterior(self.x)

    @cached_property
    def contrast(self) -> Tensor:
        return contrast(self.x)

    @cached_property
    def unit_variances(self) -> Tensor:
        """Of each unit's prior, (units,)."""
        return prior_variance(self.vae.latent.typical())[0].cpu().expand(self.vae.architecture.units)

    @property
    def prior_sd(self) -> float:
        """The width of the prior."""
        return float(self.unit_variances.sqrt().mean())

    @property
    def blank(self) -> Tensor:
        """The image that s = 0 draws, (1, C, H, W)."""
        return torch.as_tensor(self.vae.pixels.background).cpu().expand_as(self.x[:1]).clone()

    def faded(self, x: Tensor, share: float) -> Tensor:
        """The images, with only this share of their distance from the blank one."""
        blank = self.blank
        return blank + share * (x - blank)

    @property
    def blank_variance(self) -> float:
        """The posterior variance of z on a blank image, as a share of the prior's. Explaining away makes it 1."""
        return float(self.variance_share(self.vae.posterior(self.blank))[0])

    def variance_share(self, q: Posterior) -> Tensor:
        """Each image's posterior variance over the prior's, (N,): of the informative units, or of all if none is."""
        units = self.informative if len(self.informative) else slice(None)
        return (q.z_std.square() / self.unit_variances)[:, units].mean(1)

    @property
    def filters(self) -> Tensor | None:
        """A linear decoder's columns, (units, pixels)."""
        decoder = self.vae.decoder
        return decoder.weight.detach().T.cpu() if isinstance(decoder, LinearDecoder) else None

    @cached_property
    def unit_effects(self) -> Tensor:
        """How much reconstructions change when a unit is replaced by its mean: squared, and summed over pixels."""
        z, s = self.q.z_mean, self.q.s_mean
        is_linear = isinstance(self.vae.likelihood, AddedNoise) and not self.vae.overrides("model", "x_given")
        if self.filters is not None and is_linear:
            gains = self.vae.scale.gains(s.to(self.vae.device)).detach().cpu()  # type: ignore[union-attr]
            return (gains * (z - z.mean(0))).square().mean(0) * self.filters.square().sum(1)
        units, count = torch.arange(z.shape[1]), min(ABLATED_IMAGES, MOST_ABLATIONS // z.shape[1])
        usual, z, s = z.mean(0), spread(z, count), spread(s, count)
        whole = self.vae.decode(z, s)
        ablated = (self.vae.decode(z.where(units != unit, usual), s) for unit in units)
        return torch.stack([(images - whole).square().sum((1, 2, 3)).mean() for images in ablated])

    @property
    def threshold(self) -> float:
        if (self.vae.architecture.shape, self.vae.architecture.latents) == ((1, 40, 40), 1800):
            return PAPER_THRESHOLD
        # Without the floor, the busiest units of a collapsed model would still count as informative.
        floor = 0.01 * (self.noise_level or 0.5) ** 2
        return max(0.05 * float(self.unit_effects.quantile(0.75)), floor)

    @cached_property
    def informative(self) -> Tensor:
        """The numbers of the units that matter to reconstructions."""
        return (self.unit_effects > self.threshold).nonzero()[:, 0]

    @cached_property
    def responses(self) -> Tensor:
        """The linear responses L of the informative units: each image dotted with their decoder columns."""
        assert self.filters is not None
        return self.x.flatten(1) @ self.filters[self.informative].T
