"""The guide as a map from standard Normal noise to latents.

With fixed noise, this makes draws that depend on neither chance nor the batch. And seen from the noise, a posterior
is close to a standard Normal whatever the guide's shape and dependences, which suits both refinement and HMC.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, Normal, biject_to
from torch.distributions.constraints import Constraint

from pyro_eavae.models.distributions import elementwise, moments_of, quantile
from pyro_eavae.models.program import Draws, Pass
from pyro_eavae.models.sites import Node, Site

# Further out, a quantile is lost to rounding, so the map goes on as a straight line.
LAST_QUANTILE = 4.5


class Transport(Messenger):
    """Makes each site's value from its noise, and keeps the log density that the value then has.

    A site without noise of its own takes its median. One whose guide is a point gets the sd `point_sd`.
    """

    def __init__(self, each: Pass, noise: Draws, point_sd: float = 0.0) -> None:
        super().__init__()
        self.each, self.noise, self.point_sd = each, noise, point_sd
        self.log_densities: Draws = {}

    def _pyro_sample(self, message: Node) -> None:
        name, guide = message["name"], message["fn"]
        site = self.each.program.sites.get(name)
        if site is None or message["value"] is not None:
            return
        if name in self.noise:
            noise = self.each.write(name, self.noise[name][self.each.rows])
        else:
            noise = self.each.program.x.new_zeros((*guide.batch_shape, *site.free_event))
        if site.is_discrete:
            message["value"] = _pick(guide, noise)
            self.log_densities[name] = guide.log_prob(message["value"])
        else:
            message["value"], log_density = self.carry(name, guide, noise)
            self.log_densities[name] = sum_rightmost(log_density, log_density.dim() - len(guide.batch_shape))

    def carry(self, name: str, guide: Distribution, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A continuous site's value, and its log density by element or by event."""
        single = elementwise(guide)
        if isinstance(single, Normal):
            return single.loc + single.scale * noise, standard_log_density(noise) - single.scale.log()
        try:
            return _by_quantile(single, noise)
        except NotImplementedError:
            return _by_moments(guide, noise, self.point_sd)


def noise_size(sites: Mapping[str, Site]) -> int:
    """How many numbers of noise the sites take, for one image."""
    return sum(math.prod((*site.plates, *site.free_event)) for site in sites.values())


def split_noise(noise: Tensor, sites: Mapping[str, Site]) -> Draws:
    """From (draws, N, noise size) to each site's share. A global site takes the first image's."""
    shapes = {name: (*site.plates, *site.free_event) for name, site in sites.items()}
    parts = noise.split([math.prod(shape) for shape in shapes.values()], -1)
    shaped = {name: part.reshape((*part.shape[:2], *shape)) for (name, shape), part in zip(shapes.items(), parts)}
    return {name: part if sites[name].is_local else part[:, 0] for name, part in shaped.items()}


def noise_at(levels: np.ndarray, images: Tensor) -> Tensor:
    """From quantile levels (draws, size) to the same noise for every image, (draws, N, size)."""
    noise = torch.special.ndtri(torch.tensor(levels)).to(images)
    return noise[:, None].expand(-1, len(images), -1)


def standard_log_density(noise: Tensor) -> Tensor:
    return -(noise.square() + math.log(2 * math.pi)) / 2


def _by_quantile(single: Distribution, noise: Tensor) -> tuple[Tensor, Tensor]:
    if single.event_shape:
        raise NotImplementedError
    inner = noise.clamp(-LAST_QUANTILE, LAST_QUANTILE)
    value = quantile(single, torch.special.ndtr(inner.double())).to(noise.dtype)
    log_density = single.log_prob(value)
    if inner.equal(noise):
        return value, log_density
    constrain = biject_to(single.support)
    free = constrain.inv(value)
    log_slope = standard_log_density(inner) - log_density - constrain.log_abs_det_jacobian(free, value)
    free = free + (noise - inner) * log_slope.exp()
    value = constrain(free)
    return value, standard_log_density(noise) - log_slope - constrain.log_abs_det_jacobian(free, value)


def _by_moments(guide: Distribution, noise: Tensor, point_sd: float) -> tuple[Tensor, Tensor]:
    """For a guide without an inverse CDF: a Normal in unconstrained space, with about its mean and sd."""
    support: Constraint = guide.support  # type: ignore[assignment]
    constrain, moments = biject_to(support), moments_of(guide)
    centre, sd = torch.zeros_like(noise), torch.ones_like(noise)
    if moments is not None:
        centre = constrain.inv(moments[0]).nan_to_num(0, 0, 0)
        if centre.shape == moments[1].shape:
            slope = (constrain(centre + 0.01) - constrain(centre - 0.01)).abs() / 0.02
            sd = (moments[1] / slope).nan_to_num(1, 1, 1).where(moments[1] > 0, point_sd)
    free = centre + sd * noise
    value = constrain(free)
    log_density = sum_rightmost(standard_log_density(noise) - sd.log(), constrain.domain.event_dim)
    return value, log_density - constrain.log_abs_det_jacobian(free, value)


def _pick(guide: Distribution, noise: Tensor) -> Tensor:
    """A discrete value, by the inverse CDF where its support can be listed."""
    single = elementwise(guide)
    if not single.has_enumerate_support or single.event_shape:
        return guide.sample()
    options = single.enumerate_support()
    below = single.log_prob(options).exp().cumsum(0)[:-1] < torch.special.ndtr(noise)
    return options.gather(0, below.sum(0, keepdim=True))[0]
