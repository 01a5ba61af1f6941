"""Everything that fixes a model apart from its weights and a user's own code."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pyro_eavae.models.priors import PriorSpec
from pyro_eavae.settings import Settings

Width = Annotated[int, Field(ge=1, le=16_384)]
OWN = "own"  # in place of a name: the part is a user's module
MOST_SCALES = 64


class Architecture(Settings):
    """`latents` is the paper's D: it counts the scales, so that an EA-VAE and its plain twin have the same size.

    `network`, `encoder` and `likelihood` are names in the tables of `parts.py`.
    """

    model: str
    preset: Literal["quick", "long", "paper", "full"] = "quick"
    twin_of: str | None = None
    shape: tuple[Width, Width, Width]
    latents: Width
    scales: int = Field(default=1, ge=1, le=MOST_SCALES)
    network: str
    own_decoder: bool = False
    encoder: str
    hidden: tuple[Width, ...] = Field(min_length=1, max_length=8)
    scale_branch: bool = False
    tempers_scale: bool = False
    reads_contrast: bool = False
    likelihood: str
    sigma: float = Field(default=0.1, ge=1e-4, le=1e4)
    learn_sigma: bool = False
    background: float = 0.0
    scale_prior: PriorSpec | None = None
    latent_prior: PriorSpec
    learn_prior: Literal["s", "z", "both"] | None = None
    scale_guide: str | None = None
    latent_guide: str

    @property
    def scale_count(self) -> int:
        return self.scales if self.scale_prior else 0

    @property
    def units(self) -> int:
        """The size of z."""
        return self.latents - self.scale_count

    def learns(self, site: str) -> bool:
        return self.learn_prior in (site, "both")

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.units < 1:
            raise ValueError(f"latents counts the scale, so this EA-VAE needs at least {self.scales + 1}.")
        if not self.scale_count and (self.scales > 1 or self.learn_prior == "s"):
            raise ValueError(f"{self.model} has no scale. Start from an EA-VAE, such as lognormal-normal.")
        return self
