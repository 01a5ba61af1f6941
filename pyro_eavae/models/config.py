"""Everything that fixes a model apart from its weights and a user's own code."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor

from pyro_eavae.errors import UsageError
from pyro_eavae.models.priors import PriorSpec
from pyro_eavae.schema import Schema
from pyro_eavae.settings import Settings

Width = Annotated[int, Field(ge=1, le=16_384)]
USER_MODULE = "own"  # in place of a part's name
MOST_SCALES, MOST_COLUMNS = 64, 2**20
MOST_COVARIATES = 4096
FIRST_SIGMA = 0.1  # where a learned σ starts, for images


def is_gain(likelihood: str, shape: tuple[int, ...]) -> bool:
    """Whether s multiplies the rate of counts. Otherwise it multiplies the departure from the background."""
    return likelihood in ("poisson-gain", "negative-binomial") or (likelihood == "poisson" and len(shape) == 1)


class Architecture(Settings):
    """`latents` is the paper's D: it counts the scales, so that an EA-VAE and its plain twin have the same size.

    `network`, `encoder` and `likelihood` are names in the tables of `parts.py`. `shape` is that of one
    observation: (C, H, W) or (D,). `covariates` counts the classes if `has_classes`, and else the known numbers.
    """

    model: str
    preset: Literal["quick", "long", "paper", "full"] = "quick"
    twin_of: str | None = None
    shape: tuple[Width, Width, Width] | tuple[Annotated[int, Field(ge=1, le=MOST_COLUMNS)]]
    covariates: int = Field(default=0, ge=0, le=MOST_COVARIATES)
    has_classes: bool = False
    absent_classes: tuple[int, ...] = ()  # numbers below the highest class that the training data lacks
    data_schema: Schema = Schema()  # the names of a table's columns and covariates
    has_missing: bool = False  # the training data has holes, so the encoder learns on them
    latents: Width
    scales: int = Field(default=1, ge=1, le=MOST_SCALES)
    network: str
    own_decoder: bool = False
    encoder: str
    hidden: tuple[Width, ...] = Field(min_length=1, max_length=8)
    is_smooth: bool = False  # the convolutional networks have SiLUs, and not ReLUs
    scale_branch: bool = False
    tempers_scale: bool = False  # the location of log s is the asinh of the network's output
    reads_contrast: bool = False  # the encoder has divisive normalisation
    likelihood: str
    sigma: float = Field(default=FIRST_SIGMA, ge=1e-12, le=1e12)
    learn_sigma: bool = False
    background: float | None = None  # None is the median of each dimension of vectors
    scale_prior: PriorSpec | None = None
    latent_prior: PriorSpec
    learn_prior: Literal["s", "z", "both"] | None = None
    learns_named_scale: bool = False  # a table's rows differ far less in size than the named priors of s expect
    scale_guide: str | None = None
    latent_guide: str

    @property
    def scale_count(self) -> int:
        return self.scales if self.scale_prior else 0

    @property
    def units(self) -> int:
        """The size of z."""
        return self.latents - self.scale_count

    @property
    def weights_per_column(self) -> int:
        """In a linear decoder: its loadings, the covariates' effects and a bias."""
        return self.units + self.covariates + 1

    @property
    def classes(self) -> list[int]:
        """Those that the training data has."""
        return sorted(set(range(self.covariates)) - set(self.absent_classes)) if self.has_classes else []

    @property
    def has_gain(self) -> bool:
        return is_gain(self.likelihood, self.shape)

    @property
    def batch_in_words(self) -> str:
        return f"{'vectors' if len(self.shape) == 1 else 'images'} (N, {', '.join(map(str, self.shape))})"

    def as_covariates(self, given: Any, count: int) -> Tensor | None:
        """A user's covariates for `count` observations. Only their form is checked, so that a GPU need not wait."""
        if given is None and not self.covariates:
            return None
        expected = f"classes ({count},)" if self.has_classes else f"numbers ({count}, {self.covariates})"
        if not self.covariates:
            raise UsageError("The model was built without covariates. Give them to Data, and build it again.")
        if given is None:
            raise UsageError(f"The model was built with covariates, and cannot answer without them. Pass {expected}.")
        is_coded = isinstance(given, Tensor) and given.is_floating_point() != self.has_classes
        values = given if is_coded else self.data_schema.covariates_of(given)
        if not self.has_classes and values.dim() == 1:
            values = values[:, None]
        if self.has_classes and values.shape == (count,) and not values.is_floating_point():
            return values.long()
        if not self.has_classes and values.shape == (count, self.covariates):
            return values if values.is_floating_point() else values.float()
        raise UsageError(f"The covariates must be {expected}, and these are {values.dtype} {tuple(values.shape)}.")

    def check_covariate_values(self, covariates: Tensor) -> None:
        if not covariates.isfinite().all():
            raise UsageError("The covariates hold NaN or infinite values.")
        if self.has_classes and (unknown := set(covariates.tolist()) - set(self.classes)):
            raise UsageError(f"The model was not trained on the class {min(unknown)}. Give measurements as floats.")

    def learns(self, site: str) -> bool:
        return self.learn_prior in (site, "both") or (site == "s" and self.learns_named_scale)

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.units < 1:
            raise ValueError(f"latents counts the scale, so this EA-VAE needs at least {self.scales + 1}.")
        if not self.scale_count and (self.scales > 1 or self.learn_prior == "s"):
            raise ValueError(f"{self.model} has no scale. Start from an EA-VAE, such as lognormal-normal.")
        return self
