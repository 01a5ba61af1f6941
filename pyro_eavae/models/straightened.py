"""A map from noise to s and z, in which the true posterior is nearer to a Normal than in the guide's own.

Any map is valid for refinement and for HMC. This shortcut knows our own program, so a user's does not take it.
"""

from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Laplace

from pyro_eavae.models.architecture import OWN
from pyro_eavae.models.decoders import LinearDecoder
from pyro_eavae.models.distributions import elementwise
from pyro_eavae.models.prior_facts import prior_variance
from pyro_eavae.models.program import Draws, Pass
from pyro_eavae.models.transport import Transport, standard_log_density

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE


class Bends(NamedTuple):
    """What there is to straighten: a Laplace guide's peak, and the curve s · z = constant that a guide ignores."""

    prior_variance: Tensor
    has_ridge: bool

    @classmethod
    def of(cls, vae: "EAVAE") -> Self | None:
        if vae.overrides("model", "guide", *vae.pieces):
            return None
        ignores_s = vae.architecture.encoder in ("mean-field", OWN) and vae.scale.count == 1
        has_ridge = ignores_s and isinstance(vae.decoder, LinearDecoder)
        if not has_ridge and vae.architecture.latent_guide != "laplace":
            return None
        return cls(prior_variance(vae.latent.typical())[0].to(vae.device), has_ridge)


class Straightened(Transport):
    """A unit is changed as far as its guide is narrower than its prior, so one that knows nothing stays as it is."""

    def __init__(self, each: Pass, noise: Draws, point_sd: float, bends: Bends) -> None:
        super().__init__(each, noise, point_sd)
        self.bends = bends
        self.log_rise = each.program.x.new_zeros(())  # of s, over its guide's median

    def carry(self, name: str, guide: Distribution, noise: Tensor) -> tuple[Tensor, Tensor]:
        value, log_density = super().carry(name, guide, noise)
        if name == "s" and self.bends.has_ridge:
            median, _ = super().carry(name, guide, torch.zeros_like(noise))
            self.log_rise = (value / median).log()[..., None]
        if name != "z":
            return value, log_density
        single = elementwise(guide)
        known = 1 - (single.variance / self.bends.prior_variance).clamp(max=1)
        if isinstance(single, Laplace):  # the posterior of a well-known unit has no sharp peak
            slope = (standard_log_density(noise) - log_density).exp()
            value = value.lerp(single.loc + single.stddev * noise, known)
            log_density = standard_log_density(noise) - slope.lerp(single.stddev, known).log()
        fall = known * self.log_rise  # and it falls as s rises
        return value * torch.exp(-fall), log_density + fall
