"""A model and the test set that it is questioned on, with what several experiments share.

The paper's experiments are about what the guide has learned, so they ask the guide and never a refined posterior.
"""

import math
from dataclasses import replace
from functools import cached_property

import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import contrast, subsample, subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.distributions.summaries import prior_variance
from pyro_eavae.experiments.noise import likelihood_of
from pyro_eavae.models.decoders import LinearDecoder
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.likelihoods import AddedNoise
from pyro_eavae.models.posterior import Posterior
from pyro_eavae.observations import Observations
from pyro_eavae.results import Variables, column_moments, with_column_names

MOST_IMAGES, MOST_VALUES = 10_000, 2**25
ABLATED_IMAGES, MOST_ABLATIONS = 256, 2**16  # for each unit, and for all
BLANKS = 32  # a blank observation is shown with this many of the test set's covariates
PAPER_THRESHOLD = 0.028  # at 40×40 and D = 1800
SHARE_OF_UPPER_QUARTILE = 0.05  # the threshold at any other size


class Evaluation:
    """A model with `batch`, an even sample of up to `most` test observations.

    `xrays` is a file that stands in for ChestMNIST.
    """

    def __init__(self, vae: EAVAE, data: Data, xrays: str | None = None, most: int = MOST_IMAGES) -> None:
        self.vae, self.data, self.xrays = vae, data, xrays
        values_each = max(math.prod(data.shape), vae.architecture.latents)
        rows = subsample_rows(len(data.test), min(most, MOST_VALUES // values_each))
        self.batch = data.observations("test", rows)
        self.groups = data.groups_of("test")[rows]
        self.labels = data.labels["test"][rows] if data.labels else None
        self.is_vectors = len(data.shape) == 1
        # The observation that s = 0 draws, as a batch of one. In `x`, it stands in for any value that is missing.
        self.blank = torch.as_tensor(vae.queries.background).detach().cpu().expand(1, *data.shape).clone()
        self.x = self.batch.values.where(~self.batch.values.isnan(), self.blank)
        # A table's columns have unlike units, so distances are in their sds.
        is_table = self.is_vectors and vae.queries.measure == "density"
        self.unit = column_moments(data.train)[1] if is_table else torch.ones(())
        self.noise_level = vae.queries.noise_level
        if is_table or vae.architecture.likelihood == "structured":
            self.noise_level = float((likelihood_of(vae, self.some(BLANKS))[1] / self.unit).mean())

    def guide(self, x: Tensor | Observations) -> Posterior:
        batch = x if isinstance(x, Observations) else Observations(x)
        return self.vae.posterior(batch.values, refine=False, **batch.keywords)

    def reconstruct(self, x: Tensor | Observations) -> Tensor:
        batch = x if isinstance(x, Observations) else Observations(x)
        return self.vae.reconstruct(batch.values, refine=False, **batch.keywords)

    def dataset(self, variables: Variables) -> xr.Dataset:
        return with_column_names(xr.Dataset(variables), self.data.columns)

    def some(self, count: int) -> Observations:
        return self.batch[subsample_rows(len(self.batch), count)]

    @property
    def classes(self) -> list[Tensor]:
        """For each class, a mask of its members."""
        return [] if self.labels is None else [self.labels == label for label in self.labels.unique()]

    @cached_property
    def q(self) -> Posterior:
        return self.guide(self.batch)

    @cached_property
    def contrast(self) -> Tensor:
        """An image's pixel sd. A vector's dimensions need not be alike, so it has its distance from the blank."""
        if not self.is_vectors:
            return contrast(self.x)
        return ((self.batch.values - self.blank) / self.unit).square().nanmean(1).nan_to_num().sqrt()

    @property
    def contrast_label(self) -> str:
        return "contrast (distance from a blank)" if self.is_vectors else "contrast (pixel sd)"

    @cached_property
    def unit_variances(self) -> Tensor:
        """Of each unit's prior, (units,)."""
        return prior_variance(self.vae.queries.prior_of("z"))[0].cpu().expand(self.vae.architecture.units)

    @property
    def prior_sd(self) -> float:
        """The width of the prior."""
        return float(self.unit_variances.sqrt().mean())

    def faded(self, batch: Observations, share: float) -> Observations:
        """With only this share of their distance from the blank. Covariates stay as they are."""
        return replace(batch, values=torch.lerp(self.blank, batch.values, float(share)))

    def faded_variance(self, share: float, count: int) -> float:
        """The mean posterior variance of z, over the prior's, for so many observations that are faded to this share."""
        return float(self.variance_share(self.guide(self.faded(self.some(count), share))).mean())

    @cached_property
    def blank_variance(self) -> float:
        """The posterior variance of z for a blank observation, over the prior's. Explaining away makes it 1."""
        return self.faded_variance(0, BLANKS)

    def variance_share(self, q: Posterior) -> Tensor:
        """Each posterior's variance over the prior's, (N,): of the informative units, or of all if none is."""
        units = self.informative if len(self.informative) else slice(None)
        return (q.z_std.square() / self.unit_variances)[:, units].mean(1)

    @property
    def filters(self) -> Tensor | None:
        """A linear decoder's columns, (units, dimensions)."""
        decoder = self.vae.decoder
        return decoder.weight.detach().T.cpu() if isinstance(decoder, LinearDecoder) else None

    @property
    def is_linear(self) -> bool:
        """Whether the mean observation is s times a sum of filters."""
        adds_noise = isinstance(self.vae.likelihood, AddedNoise)
        return self.filters is not None and adds_noise and self.vae.queries.has_builtin_sites

    @cached_property
    def unit_effects(self) -> Tensor:
        """How much reconstructions change when a unit is replaced by its mean: squared, and summed over dimensions."""
        z, s = self.q.z_mean, self.q.s_mean
        if self.filters is not None and self.is_linear and not self.is_vectors:
            gains = torch.as_tensor(self.vae.scale.gains(s.to(self.vae.device))).detach().cpu()
            return (gains * (z - z.mean(0))).square().mean(0) * self.filters.square().sum(1)
        units, count = torch.arange(z.shape[1]), min(ABLATED_IMAGES, MOST_ABLATIONS // z.shape[1])
        usual, z, s, known = z.mean(0), subsample(z, count), subsample(s, count), self.some(count).covariates
        whole = self.vae.decode(z, s, covariates=known)
        ablated = (self.vae.decode(z.where(units != unit, usual), s, covariates=known) for unit in units)
        return torch.stack([((each - whole) / self.unit).square().flatten(1).sum(1).mean() for each in ablated])

    @property
    def threshold(self) -> float:
        if (self.vae.architecture.shape, self.vae.architecture.latents) == ((1, 40, 40), 1800):
            return PAPER_THRESHOLD
        # Without the floor, the busiest units of a collapsed model would still count as informative.
        floor = 0.01 * (self.noise_level or 0.5) ** 2
        return max(SHARE_OF_UPPER_QUARTILE * float(self.unit_effects.quantile(0.75)), floor)

    @cached_property
    def informative(self) -> Tensor:
        """The numbers of the units that matter to reconstructions."""
        return (self.unit_effects > self.threshold).nonzero()[:, 0]

    def has_linear_responses(self) -> bool:
        return self.is_linear if self.is_vectors else self.filters is not None and self.data.like == "patches"

    @cached_property
    def responses(self) -> Tensor:
        """The linear responses L of the informative units: each observation dotted with their decoder columns."""
        assert self.filters is not None
        return ((self.x - self.blank) if self.is_vectors else self.x).flatten(1) @ self.filters[self.informative].T
