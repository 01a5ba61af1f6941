"""Many draws at once, from the guide and from the model. A local site's are (draws, N, ...)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_map

from pyro_eavae.devices import seeded
from pyro_eavae.distributions.helpers import centre_of
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.protocol import Node, Program
from pyro_eavae.infer.reparam import Reparameterisation, with_globals_fixed
from pyro_eavae.infer.traces import Draws, Particles, VectorisedProgram
from pyro_eavae.observations import Observations


class Replicates(NamedTuple):
    """Draws of the latents and, by observed site: new data, their mean, the real data, and their log likelihood."""

    latents: Draws
    data: Draws
    means: Draws
    observed: Draws
    log_likelihoods: Draws


@torch.no_grad()
def guide_draws(program: VectorisedProgram, count: int, given: Draws | None = None) -> Draws:
    """Of the model's latents, on the CPU."""

    def work(particles: Particles) -> Draws:
        values = particles.values(particles.guide(particles.given(given) if given else None))
        return {name: values[name].cpu() for name in program.latents}

    return program.collect(count, work, runs_model=False, is_random=True)


def global_draws(program: VectorisedProgram, count: int) -> Draws:
    """The global sites, from their guides: that is what was learned of them from the training set."""
    names = [name for name, site in program.latents.items() if not site.is_local]
    draws = guide_draws(program.on(program.batch[:1]), count) if names else {}
    return {name: draws[name] for name in names}


@torch.no_grad()
def deterministic_draws(program: VectorisedProgram, latents: Draws) -> Draws:
    """The model's `pyro.deterministic` sites, at each draw of the latents."""

    def work(particles: Particles) -> Draws:
        particles.model(particles.given(latents))
        return particles.deterministic_values()

    return program.collect(len(next(iter(latents.values()))), work) if program.deterministic else {}


@torch.no_grad()
def replicate(program: VectorisedProgram, count: int, latents: Draws | None = None) -> Replicates:
    """New data from the given latents or, without any, from the prior of a new observation."""
    given = latents or global_draws(program, count)
    observed = [name for name, site in program.sites.items() if site.is_data and site.is_local]
    real: Draws = {}

    def work(particles: Particles) -> list[Draws]:
        nodes = particles.model(particles.given(given))
        real.update({name: particles.read(name, nodes[name]["value"])[0] for name in observed})
        drawn = particles.values(nodes) | particles.deterministic_values()
        data = {name: particles.read(name, _replica(nodes[name], bool(latents))) for name in observed}
        means = {name: particles.read(name, _fitted_mean(nodes[name], bool(latents))) for name in observed}
        log_likelihoods = {name: particles.log_density({name: nodes[name]}) for name in observed}
        return tree_map(Tensor.cpu, [drawn, data, means, log_likelihoods])

    drawn, data, means, log_likelihoods = program.collect(count, work, is_random=True)
    for of_site in (data, means):  # a user's model may flatten x
        of_site["x"] = of_site["x"].reshape(count, *program.x.shape)
    return Replicates(drawn, data, means, real, log_likelihoods)


def likelihood_at(particles: Particles, latents: Draws, from_guide: bool) -> Distribution:
    """The distribution of x at one value of some latents. The rest take their medians, in the guide or the prior."""
    return _x_at(particles, latents, from_guide)["fn"]


def _x_at(particles: Particles, latents: Draws, from_guide: bool) -> Node:
    program = particles.program
    sites = {name: site for name, site in program.latents.items() if name in latents}
    shaped = {name: latents[name].reshape(1, len(program.x), *site.plates, *site.event) for name, site in sites.items()}
    handler = particles.given(shaped)
    with Reparameterisation(particles, {}):
        if from_guide and len(sites) < len(program.latents):
            handler = particles.replaying(particles.guide(handler))
        return particles.model(handler)["x"]


def mean_of_x(program: VectorisedProgram, latents: Draws, from_guide: bool = False, is_seen: bool = True) -> Tensor:
    """The mean of `likelihood_at`, in the batch's shape. Unless it `is_seen`, the batch's values do not count."""
    with seeded(0), program.one_pass() as particles:
        mean = _fitted_mean(_x_at(particles, latents, from_guide), is_seen)
        return particles.read("x", mean).reshape(program.x.shape)


def _replica(node: Node, is_seen: bool) -> Tensor:
    """A new draw around `_fitted_mean`."""
    drawn = node["fn"].sample()
    if is_seen and hasattr(node["fn"], "mean_given"):
        return drawn + node["fn"].mean_given(node["value"]) - node["fn"].mean_given(drawn)
    return drawn


def _fitted_mean(node: Node, is_seen: bool) -> Tensor:
    """A distribution may integrate out part of its mean, such as a picture's flat level. A seen value tells that."""
    has_more = is_seen and hasattr(node["fn"], "mean_given")
    return node["fn"].mean_given(node["value"]) if has_more else centre_of(node["fn"])


@torch.no_grad()
def sample(program: Program, count: int, noise: bool = False, covariates: Any = None) -> Tensor:
    """New observations from the prior, with any global sites at the medians that were learned for them."""
    if count < 1:
        raise UsageError(f"The number of draws must be at least 1, and it is {count}.")
    blanks = with_globals_fixed(VectorisedProgram(program, blank_batch(program, count, covariates)))
    with blanks.one_pass() as particles:
        likelihood = particles.model()["x"]["fn"]
        x = particles.read("x", likelihood.sample() if noise else centre_of(likelihood))
    return x.reshape(blanks.x.shape).cpu()


def comparable_x(program: VectorisedProgram, replicates: Replicates) -> Tensor:
    """What to set beside the real x. Under a pseudo-likelihood that is no draw from the model, so it gets the means."""
    return (replicates.means if program.source.queries.measure == "pseudo-likelihood" else replicates.data)["x"]


def blank_batch(program: Program, count: int, covariates: Any) -> Observations:
    """With a user's covariates."""
    return program.queries.observations(program.queries.blank_observations(count).values, covariates=covariates)
