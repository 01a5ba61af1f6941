"""Everything that fixes a model apart from its weights."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pyro_eavae.models.families import LATENT_FAMILIES, SCALE_FAMILIES
from pyro_eavae.models.priors import PriorSpec
from pyro_eavae.settings import Settings

Width = Annotated[int, Field(ge=1, le=16_384)]


class Architecture(Settings):
    """`latents` is the paper's D: it counts s, so that an EA-VAE and its plain twin have the same size."""

    model: str
    preset: Literal["quick", "paper", "full"] = "quick"
    twin_of: str | None = None
    shape: tuple[Width, Width, Width]
    latents: Width
    network: Literal["dense", "conv"]
    encoder: Literal["conditional", "mean-field"]
    hidden: tuple[Width, ...] = Field(min_length=1, max_length=8)
    scale_branch: bool = False
    likelihood: Literal["normal", "bernoulli"]
    sigma: float = Field(default=0.1, ge=1e-4, le=1e4)
    learn_sigma: bool = False
    background: float = 0.0
    scale_prior: PriorSpec | None = None
    latent_prior: PriorSpec
    scale_guide: str | None = None
    latent_guide: str

    @property
    def units(self) -> int:
        """The size of z."""
        return self.latents - (self.scale_prior is not None)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.units < 1:
            raise ValueError("latents counts the scale, so an EA-VAE needs at least 2.")
        if self.encoder == "conditional" and self.network != "dense":
            raise ValueError("The conditional encoder needs a linear decoder. Use --network dense, or mean-field.")
        if self.learn_sigma and self.likelihood != "normal":
            raise ValueError("Only the normal likelihood has a σ to learn.")
        if self.scale_prior and self.scale_guide not in SCALE_FAMILIES:
            raise ValueError(f"Unknown scale guide {self.scale_guide!r}. Choose from {', '.join(SCALE_FAMILIES)}.")
        if self.latent_guide not in LATENT_FAMILIES:
            raise ValueError(f"Unknown latent guide {self.latent_guide!r}. Choose from {', '.join(LATENT_FAMILIES)}.")
        return self
