"""The guide as a map from standard Normal noise to latents.

With fixed noise, the map gives draws that depend on neither chance nor the batch. And as a density over the noise, a
posterior is close to a standard Normal whatever the guide's shape, which suits both refinement and HMC (Hoffman et
al., 2019, "NeuTra-lizing bad geometry in Hamiltonian Monte Carlo using neural transport").
"""

import math
from functools import lru_cache

import numpy as np
import pyro.distributions as dist
import scipy.stats
import torch
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, TransformedDistribution, biject_to

from pyro_eavae.distributions.helpers import elementwise, moments_of, quantile
from pyro_eavae.infer.protocol import Node, Nodes
from pyro_eavae.infer.sites import Site, Sites
from pyro_eavae.infer.traces import Draws, Particles, VectorisedProgram

LAST_QUANTILE = 4.5  # sds. Further out a quantile is lost to rounding, so the map goes on as a straight line
POINT_MASS_SD = 0.1  # of the Normal that approximates a `Delta`
FINITE_DIFFERENCE = 0.01
FLOWS = (TransformedDistribution, dist.TransformedDistribution)  # not subclasses, such as LogNormal


class Reparameterisation(Messenger):
    """Makes each site's value from its noise, and keeps the log density that the value then has.

    `noise` holds this pass's particles, by site, and a site that has none takes its median.

    With `exact`, the values are draws from the guide. A site whose guide has no known map from noise, such as a
    mixture, is then drawn as usual, and has no log density here. Otherwise the map only serves as coordinates, and such
    a site is approximated by a Normal. So is a flow, since a poorly trained one would distort the posterior.
    """

    def __init__(self, particles: Particles, noise: Draws, exact: bool = False) -> None:
        super().__init__()
        self.particles, self.noise, self.exact = particles, noise, exact
        self.log_densities: Draws = {}

    def _pyro_sample(self, message: Node) -> None:
        name, guide = message["name"], message["fn"]
        site = self.particles.program.sites.get(name)
        if site is None or message["value"] is not None:
            return
        if name in self.noise:
            noise = self.particles.write(name, self.noise[name])
        else:
            noise = self.particles.program.x.new_zeros((*guide.batch_shape, *site.unconstrained_event))
        if site.is_discrete:
            message["value"] = _discrete_quantile(guide, noise)
            return
        try:
            if type(elementwise(guide)) in FLOWS and not self.exact:
                low, median, high = (self.transform(name, guide, torch.full_like(noise, at))[0] for at in (-1, 0, 1))
                value, log_density = _normal_approximation(guide, (median, (high - low).abs() / 2), site, noise)
            else:
                value, log_density = self.transform(name, guide, noise)
        except NotImplementedError:
            if self.exact or (isinstance(guide, dist.Delta) and name not in self.noise):
                return
            value, log_density = _normal_approximation(guide, moments_of(guide), site, noise)
        message["value"], self.log_densities[name] = value, _sum_to(log_density, guide)

    def transform(self, name: str, guide: Distribution, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A continuous site's value, and its log density by element or by event."""
        single = elementwise(guide)
        if isinstance(single, torch.distributions.Normal):
            return single.loc + single.scale * noise, standard_log_density(noise) - single.scale.log()
        if isinstance(single, torch.distributions.MultivariateNormal | torch.distributions.LowRankMultivariateNormal):
            value = single.loc + (single.scale_tril @ noise[..., None])[..., 0]
            return value, standard_log_density(noise) - single.scale_tril.diagonal(dim1=-2, dim2=-1).log()
        if isinstance(single, TransformedDistribution):
            return self._through_transforms(single, noise)
        return _by_quantile(single, noise)

    def _through_transforms(self, guide: TransformedDistribution, noise: Tensor) -> tuple[Tensor, Tensor]:
        base_shape = (*guide.base_dist.batch_shape, *guide.base_dist.event_shape)
        if math.prod(base_shape) != noise.numel():
            raise NotImplementedError
        value, log_density = self.transform("", guide.base_dist, noise.reshape(base_shape))
        log_density = _sum_to(log_density, guide)
        for transform in guide.transforms:
            earlier, value = value, transform(value)
            log_slope = transform.log_abs_det_jacobian(earlier, value)
            log_density = log_density - sum_rightmost(log_slope, len(guide.event_shape) - transform.codomain.event_dim)
        return value, log_density


def guide_at(particles: Particles, noise: Tensor) -> Nodes:
    """The guide's draws for this pass's rows of some noise (particles, N, size), which covers all unobserved sites."""
    by_site = split_noise(noise[particles.rows], particles.program.unobserved)
    return particles.guide(Reparameterisation(particles, by_site, exact=True))


@torch.no_grad()
def with_globals_fixed(program: VectorisedProgram) -> VectorisedProgram:
    """Global sites are fixed at their guides' medians, which is what the training set says about them."""
    names = [name for name, site in program.unobserved.items() if not site.is_local]
    if not names:
        return program
    with program.one_pass() as particles:
        medians = particles.values(particles.guide(Reparameterisation(particles, {})))
    return program.fixing({name: medians[name] for name in names})


def noise_size(sites: Sites) -> int:
    """How many numbers of noise the sites take, for one observation."""
    return sum(math.prod((*site.plates, *site.unconstrained_event)) for site in sites.values())


def split_noise(noise: Tensor, sites: Sites) -> Draws:
    """From (particles, N, noise size) to each site's share. A global site takes the first observation's."""
    shapes = {name: (*site.plates, *site.unconstrained_event) for name, site in sites.items()}
    parts = noise.split([math.prod(shape) for shape in shapes.values()], -1)
    shaped = {name: part.reshape((*part.shape[:2], *shape)) for (name, shape), part in zip(shapes.items(), parts)}
    return {name: part if sites[name].is_local else part[:, 0] for name, part in shaped.items()}


def for_every_observation(points: Tensor, x: Tensor) -> Tensor:
    """From (particles, size) to (particles, N, size), on the device of the observations `x`."""
    return points.to(x, non_blocking=True)[:, None].expand(-1, len(x), -1)


def standard_log_density(noise: Tensor) -> Tensor:
    return -(noise.square() + math.log(2 * math.pi)) / 2


@lru_cache(maxsize=8)
def even_levels(count: int, size: int) -> np.ndarray:
    """`count` points in the unit cube of `size` dimensions: evenly spaced along each, and in antithetic pairs."""
    half = scipy.stats.qmc.LatinHypercube(size, scramble=False, rng=0).random(count // 2) / 2
    half = np.where(np.random.default_rng(0).random(half.shape) < 0.5, half, 1 - half)
    return np.concatenate([half, 1 - half])


def normal_points(count: int, size: int) -> Tensor:
    """`even_levels`, as standard Normal noise (count, size)."""
    return torch.special.ndtri(torch.from_numpy(even_levels(count, size)))


@lru_cache(maxsize=4)
def uncorrelated_points(count: int, size: int) -> Tensor:
    """At least `count` of `normal_points`, corrected to have exactly the covariance of a standard Normal."""
    points = normal_points(max(count, 4 * size), size)
    variances, axes = torch.linalg.eigh(points.T @ points / len(points))
    return (points @ (axes * variances.rsqrt()) @ axes.T).float()


def _sum_to(log_density: Tensor, guide: Distribution) -> Tensor:
    """One term for each event of the guide."""
    return sum_rightmost(log_density, log_density.dim() - len(guide.batch_shape))


def _by_quantile(single: Distribution, noise: Tensor) -> tuple[Tensor, Tensor]:
    if single.event_shape:
        raise NotImplementedError
    inner = noise.clamp(-LAST_QUANTILE, LAST_QUANTILE)
    value = quantile(single, torch.special.ndtr(inner))
    log_density = single.log_prob(value)
    if noise.is_cpu and inner.equal(noise):  # a shortcut, for which a GPU would have to wait
        return value, log_density
    constrain = biject_to(single.support)
    free = constrain.inv(value)
    log_slope = standard_log_density(inner) - log_density - constrain.log_abs_det_jacobian(free, value)
    free = free + (noise - inner) * log_slope.exp()
    value = constrain(free)
    return value, standard_log_density(noise) - log_slope - constrain.log_abs_det_jacobian(free, value)


def _normal_approximation(
    guide: Distribution, moments: tuple[Tensor, Tensor] | None, site: Site, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """A Normal in unconstrained space, with about this mean and sd."""
    # A `Delta` claims the whole real line, so there the model's support counts.
    constrain = biject_to((site.example if isinstance(guide, dist.Delta) else guide).support)
    centre, sd = torch.zeros_like(noise), torch.ones_like(noise)
    if moments is not None:
        centre = constrain.inv(moments[0]).nan_to_num(0, 0, 0)
        if centre.shape == moments[1].shape:
            rise = constrain(centre + FINITE_DIFFERENCE) - constrain(centre - FINITE_DIFFERENCE)
            slope = rise.abs() / (2 * FINITE_DIFFERENCE)
            sd = (moments[1] / slope).nan_to_num(1, 1, 1).where(moments[1] > 0, POINT_MASS_SD)
    free = centre + sd * noise
    value = constrain(free)
    log_density = sum_rightmost(standard_log_density(noise) - sd.log(), constrain.domain.event_dim)
    return value, log_density - constrain.log_abs_det_jacobian(free, value)


def _discrete_quantile(guide: Distribution, noise: Tensor) -> Tensor:
    """By the inverse CDF where the support can be listed, and otherwise a draw."""
    single = elementwise(guide)
    if not single.has_enumerate_support or single.event_shape:
        return guide.sample()
    options = single.enumerate_support()
    below = single.log_prob(options).exp().cumsum(0)[:-1] < torch.special.ndtr(noise)
    return options.gather(0, below.sum(0, keepdim=True))[0]
