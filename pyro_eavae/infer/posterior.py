"""The posterior of a batch: the guide's or the refined one, as moments, joint draws and predictions of x."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pyro_eavae.devices import seeded, torch_defaults
from pyro_eavae.distributions.helpers import moments_of
from pyro_eavae.infer import reparam
from pyro_eavae.infer.fullrank import continuous_parts, fit_gaussian, mixture_weights
from pyro_eavae.infer.guide_check import needs_refining
from pyro_eavae.infer.log_density import Gaussian, LogDensity
from pyro_eavae.infer.predictive import deterministic_draws, global_draws, guide_draws, mean_of_x
from pyro_eavae.infer.protocol import Moments, Program, evaluating
from pyro_eavae.infer.traces import ACTIVATIONS, Draws, Particles, Result, VectorisedProgram, gather
from pyro_eavae.observations import Observations

MOMENT_DRAWS = 1024
MIXING_DRAWS = 128  # enough where each site has closed-form moments, given the earlier sites
QUADRATURE_NODES = 20  # about as many as a guide's closed form holds in memory for each latent
CHUNKS_TO_REFINE = 4  # its passes are small, so more observations must share Python's cost of each
MOST_KEPT_VALUES = 2**26  # of covariances. Further ones are fitted again when they are drawn from

Work = Callable[[VectorisedProgram], Result]


def posterior(program: Program, batch: Observations, refine: bool | None = None) -> "Inference":
    """By default, the guide answers for the observations on which it was shown to be right. The rest are refined."""
    if refine is not False:  # the guide answers for any values, as the experiments on corrupted data need
        program.queries.check_values(batch)
    with torch_defaults(), torch.inference_mode(False):  # the guide's test takes gradients
        is_tested = refine is None and len(batch) > 0
        is_refined = needs_refining(program, batch) if is_tested else torch.full((len(batch),), bool(refine))
        return Inference(program, batch, is_refined)


def reconstruct(program: Program, batch: Observations, refine: bool | None = None) -> Tensor:
    return posterior(program, batch, refine).reconstruction()


@torch.no_grad()
def impute(program: Program, batch: Observations, count: int, refine: bool | None = None) -> Tensor:
    """Draws (count, N, ...) of the unseen values from their posterior predictive. Seen values stay as they are."""
    latents = posterior(program, batch, refine).sample(count)
    if batch.mask is None or not len(batch):
        return batch.values.expand(count, *batch.values.shape).clone()

    def fill(chunk: VectorisedProgram) -> Tensor:
        sites = chunk.latents.items()
        given = {name: latents[name][:, chunk.rows] if site.is_local else latents[name] for name, site in sites}

        return chunk.collect(count, partial(_draw_of_x, given), is_random=True).reshape(count, *chunk.x.shape)

    first = VectorisedProgram(program, batch[:1])
    draws = gather(first.chunks(fill, batch, ACTIVATIONS * first.size, is_random=True), batch, axis=1)
    return batch.values.where(batch.mask.to(draws.device), draws.to(batch.values))


@torch.no_grad()
def completed(source: Program, batch: Observations) -> Tensor:
    """The batch, with its missing values filled by one draw from the predictive distribution under the guide.

    Each observation's draw is seeded by its seen values, so it does not depend on the rest of the batch.
    """
    program = VectorisedProgram(source, batch)
    seen = program.batch.keywords["mask"]
    x, size = program.x.clone(), reparam.noise_size(program.unobserved)
    seeds = [zlib.crc32(row.tobytes()) for row in x.where(seen, 0).cpu().numpy()]
    noise = torch.from_numpy(np.stack([np.random.default_rng(seed).normal(size=size) for seed in seeds])).to(x)
    with seeded(0), program.one_pass() as particles:
        latents = particles.values(reparam.guide_at(particles, noise[None]))
    for row in (~seen).flatten(1).any(1).nonzero()[:, 0].tolist():
        given = {name: draw[:, [row]] if program.sites[name].is_local else draw for name, draw in latents.items()}
        if all(draw.isfinite().all() for draw in given.values()):  # or sampling would fail for the whole batch
            with seeded(seeds[row]), program.on(program.batch[[row]]).one_pass() as particles:
                x[row] = x[row].where(seen[row], _draw_of_x(given, particles).reshape(x[row].shape))
    return x


def _draw_of_x(latents: Draws, particles: Particles) -> Tensor:
    node = particles.model(particles.given(latents))["x"]
    if hasattr(node["fn"], "fill"):  # its values are correlated, so the seen ones say more than the latents do
        return particles.read("x", node["fn"].fill(node["value"], particles.program.batch.mask))
    return particles.read("x", node["fn"].sample())


class Inference:
    """A batch's posterior, worked out when it is asked for. Its answers are on the batch's device.

    To refine an observation, a Gaussian is fitted at each configuration of the discrete sites, and they are weighted
    by their ELBOs.
    """

    def __init__(self, program: Program, batch: Observations, is_refined: Tensor) -> None:
        self.program, self.count = program, len(batch)
        if not len(batch):  # one blank row gives the answer its shape
            batch, is_refined = program.queries.blank_observations(1).to(batch.values.device), is_refined.new_zeros(1)
        self.batch, self.guided, self.refined = batch, (~is_refined).nonzero()[:, 0], is_refined.nonzero()[:, 0]
        self.kept: list[Gaussian] = []  # by configuration, the fits of the first `kept_count` refined rows
        self.kept_count = 0

    def moments(self) -> Moments:
        """Of every continuous or deterministic site that belongs to an observation."""

        def refined(chunk: VectorisedProgram) -> Moments:
            components, weights = self._components(chunk)
            parts = [_component_moments(component) for component in components]
            by_site = {name: map(torch.stack, zip(*(part[name] for part in parts))) for name in parts[0]}
            return {name: mixture_moments(weights, *moments) for name, moments in by_site.items()}

        return self._of_each(guide_moments, refined)

    def reconstruction(self) -> Tensor:
        """The mean of x at the posterior means of the latents."""

        def refined(chunk: VectorisedProgram) -> Tensor:
            components, weights = self._components(chunk)
            means = [mean_of_x(one.program, means_of(_component_moments(one))) for one in components]
            return torch.einsum("cn,cn...->n...", weights, torch.stack(means))

        return self._of_each(lambda chunk: mean_of_x(chunk, means_of(guide_moments(chunk)), from_guide=True), refined)

    @torch_defaults()
    def sample(self, count: int) -> Draws:
        """Joint draws of the latent and the deterministic sites: (count, N, ...), or (count, ...) for a global one."""
        first = VectorisedProgram(self.program, self.batch[:1])
        sites, shared = first.latents | first.deterministic, global_draws(first, count)

        def local_sites(chunk: VectorisedProgram, latents: Draws) -> Draws:
            draws = latents | deterministic_draws(chunk, latents)
            shared.update({name: draws[name] for name, site in chunk.deterministic.items() if not site.is_local})
            return {name: draws[name] for name, site in sites.items() if site.is_local}

        def guided(chunk: VectorisedProgram) -> Draws:
            return local_sites(chunk, guide_draws(chunk, count, shared))

        def refined(chunk: VectorisedProgram) -> Draws:
            return local_sites(chunk, shared | _mixture_draws(*self._components(chunk), count))

        draws = self._of_each(guided, refined, are_draws=True)
        return {name: draws[name] if name in draws else shared[name].to(self.batch.values.device) for name in sites}

    @torch_defaults()
    @torch.inference_mode(False)  # refinement takes gradients
    @torch.no_grad()
    def _of_each(self, guided: Work[Result], refined: Work[Result], are_draws: bool = False) -> Result:
        """One function's results for the rows that the guide answers, and the other's for those that are refined."""
        first = VectorisedProgram(self.program, self.batch[:1])
        size = sum(site.size for site in (first.latents | first.deterministic).values())
        nodes = QUADRATURE_NODES if self.program.queries.has_builtin_sites else MIXING_DRAWS
        to_refine = max(MOMENT_DRAWS * size, reparam.noise_size(first.latents) * first.size) // CHUNKS_TO_REFINE
        chunks = chain(
            first.chunks(guided, self.batch, max(first.size, nodes * size), self.guided, is_random=are_draws),
            first.chunks(refined, self.batch, to_refine, self.refined, is_random=are_draws),
        )
        axis = 1 if are_draws else 0
        return tree_map(lambda whole: whole.narrow(axis, 0, self.count), gather(chunks, self.batch, axis))

    def _components(self, chunk: VectorisedProgram) -> tuple[list[LogDensity], Tensor]:
        """The fitted densities, and their weights (components, N)."""
        densities, start = continuous_parts(chunk), int(torch.searchsorted(self.refined, chunk.rows[0]))
        places = slice(start, start + len(chunk.x))
        if places.stop <= self.kept_count:
            fits = tree_map(lambda kept: kept[places], self.kept)
        else:
            fits = [fit_gaussian(density) for density in densities]
            room = min(len(self.refined), MOST_KEPT_VALUES // (len(fits) * densities[0].size ** 2))
            if places.stop <= room:
                self.kept = self.kept or tree_map(lambda part: part.new_empty((room, *part.shape[1:])), fits)
                tree_map(lambda kept, part: kept[places].copy_(part), self.kept, fits)
                self.kept_count = places.stop
        components = [replace(density, gaussian=fit) for density, fit in zip(densities, fits)]
        return components, mixture_weights(components)


def guide_moments(program: VectorisedProgram) -> Moments:
    """In closed form where the program has one, and otherwise from traces."""
    with evaluating(program.source), program.encoding_cache:
        moments = program.source.queries.guide_moments(program.batch)
    missing = [name for name in _summarised_sites(program) if name not in moments]
    return moments | _traced_moments(program, missing) if missing else moments


def mixture_moments(weights: Tensor, means: Tensor, sds: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and sd of a mixture whose components lie along the first dimension."""
    weights = weights.reshape(*weights.shape, *[1] * (means.dim() - weights.dim()))
    mean = (weights * means).sum(0)
    return mean, (weights * ((means - mean).square() + sds.square())).sum(0).sqrt()


def _summarised_sites(program: VectorisedProgram) -> list[str]:
    latents = [name for name, site in program.latents.items() if site.is_local and not site.is_discrete]
    return latents + [name for name, site in program.deterministic.items() if site.is_local]


def _traced_moments(program: VectorisedProgram, names: list[str]) -> Moments:
    """Averages each site's moments given the earlier sites. Where those have no closed form, its draws are used."""
    sites, size = program.unobserved, reparam.noise_size(program.unobserved)
    closed = [name for name, site in sites.items() if name in names and site.guide and moments_of(site.guide)]
    if len(closed) == len(names):
        points = reparam.normal_points(MIXING_DRAWS, size)
    else:
        points = reparam.uncorrelated_points(MOMENT_DRAWS, size)
    noise = reparam.for_every_observation(points, program.x)

    def work(particles: Particles) -> Moments:
        nodes = reparam.guide_at(particles, noise)
        values = particles.values(nodes)
        if program.deterministic:
            particles.model(particles.replaying(nodes))
            values |= particles.deterministic_values()
        moments = {name: (values[name], torch.zeros_like(values[name])) for name in names}
        for name in closed:
            moments[name] = particles.read(name, nodes[name]["fn"].mean), particles.read(name, nodes[name]["fn"].stddev)
        return moments

    with seeded(0):
        by_draw = program.collect(len(noise), work, runs_model=bool(program.deterministic))
    weights = program.x.new_full((len(noise),), 1 / len(noise))
    return {name: mixture_moments(weights, mean.to(weights), sd.to(weights)) for name, (mean, sd) in by_draw.items()}


def _component_moments(density: LogDensity) -> Moments:
    points = reparam.uncorrelated_points(MOMENT_DRAWS, density.size)
    draws = density.latents(reparam.for_every_observation(points, density.x))
    draws |= deterministic_draws(density.program, draws)
    values = {name: draws[name].to(density.x) for name in _summarised_sites(density.program)}
    return {name: (of_site.mean(0), of_site.std(0, correction=0)) for name, of_site in values.items()}


def _mixture_draws(components: list[LogDensity], weights: Tensor, count: int) -> Draws:
    x, size = components[0].x, components[0].size
    white = torch.randn(count, len(x), size, dtype=x.dtype, device=x.device)
    parts = [one.latents(white) for one in components]
    chosen = (torch.rand(count, 1, len(x), device=x.device) > weights.cumsum(0)[:-1]).sum(1)
    draw, row = torch.arange(count, device=x.device)[:, None], torch.arange(len(x), device=x.device)
    return {name: torch.stack([part[name] for part in parts])[chosen, draw, row] for name in parts[0]}


def means_of(moments: Moments) -> Draws:
    return {name: mean for name, (mean, _) in moments.items()}
