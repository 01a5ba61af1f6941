"""A map from noise to s and z under which the model's posterior is closer to Normal than under the guide's own map.

Any map is valid for refinement and for HMC. This one knows our program, so a user's program does not take it.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Distribution, Laplace

from pyro_eavae.distributions.helpers import elementwise
from pyro_eavae.distributions.summaries import prior_variance
from pyro_eavae.infer.reparam import Reparameterisation, standard_log_density
from pyro_eavae.infer.traces import Draws, Particles
from pyro_eavae.models.config import USER_MODULE, Architecture


def reparameterisation_for(settings: Architecture, z_prior: Distribution) -> Callable[..., Reparameterisation]:
    """`MeanFieldCorrection` where it has something to correct."""
    is_linear = settings.network == "dense" and not settings.own_decoder and not settings.has_gain
    ignores_s = settings.encoder in ("mean-field", USER_MODULE) and settings.scale_count == 1
    if not (is_linear and ignores_s) and settings.latent_guide != "laplace":
        return Reparameterisation
    return partial(MeanFieldCorrection, variance=prior_variance(z_prior)[0], divides_by_s=is_linear and ignores_s)


class MeanFieldCorrection(Reparameterisation):
    """Corrects two faults that a guide has for a unit of z which the data determine well.

    The likelihood is smooth, so such a unit's posterior lacks the sharp peak of a Laplace guide: it is mapped as a
    Normal instead. And under a linear decoder the data determine s · z, which a mean-field guide ignores: with
    `divides_by_s`, z falls as s rises. Each correction is weighted by the share of the prior's `variance` that the
    guide has removed, so a unit about which the data say nothing stays as it is.
    """

    def __init__(self, particles: Particles, noise: Draws, variance: Tensor, divides_by_s: bool) -> None:
        super().__init__(particles, noise)
        self.variance, self.divides_by_s = variance.to(particles.program.x), divides_by_s
        self.log_s_ratio = particles.program.x.new_zeros(())  # of s to its guide's median

    def transform(self, name: str, guide: Distribution, noise: Tensor) -> tuple[Tensor, Tensor]:
        value, log_density = super().transform(name, guide, noise)
        if name == "s" and self.divides_by_s:
            median, _ = super().transform(name, guide, torch.zeros_like(noise))
            self.log_s_ratio = (value / median).log()[..., None]
        if name != "z":
            return value, log_density
        single = elementwise(guide)
        weight = 1 - (single.variance / self.variance).clamp(max=1)
        if isinstance(single, Laplace):
            slope = (standard_log_density(noise) - log_density).exp()
            value = value.lerp(single.loc + single.stddev * noise, weight)
            log_density = standard_log_density(noise) - slope.lerp(single.stddev, weight).log()
        log_divisor = weight * self.log_s_ratio
        return value * torch.exp(-log_divisor), log_density + log_divisor
