"""The posterior of a batch: the guide's or the refined one, as marginal moments and as joint draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_eavae.batching import VALUES_AT_ONCE, chunk_size, join_batches
from pyro_eavae.devices import keep_freed_memory, seeded
from pyro_eavae.distributions.helpers import moments_of
from pyro_eavae.errors import UsageError
from pyro_eavae.infer import reparam
from pyro_eavae.infer.elbo import fixed_elbo
from pyro_eavae.infer.fullrank import continuous_parts, fit_gaussian, mixture_weights
from pyro_eavae.infer.log_density import Gaussian, LogDensity, Whitened
from pyro_eavae.infer.predictive import deterministic_draws, global_draws, guide_draws, mean_of_x
from pyro_eavae.infer.protocol import Moments, Program, evaluating
from pyro_eavae.infer.traces import Draws, Particles, VectorisedProgram
from pyro_eavae.observations import Observations
from pyro_eavae.progress import progress_bar

MOMENT_DRAWS = 1024
MIXING_DRAWS = 128  # enough where each site has closed-form moments, given the earlier sites
MOST_OBSERVATIONS_AT_ONCE = 512
QUADRATURE_NODES = 20  # about as many as a guide's closed form holds in memory for each latent
CHUNKS_TO_REFINE = 4  # its passes are small, so more observations must share Python's cost of each
MOST_KEPT_VALUES = 32 * VALUES_AT_ONCE  # of covariances. Further ones are fitted again when they are drawn from


@dataclass(frozen=True)
class Posterior:
    """The posterior of each of N observations, as `EAVAE.posterior` returns it.

    Parameters
    ----------
    mean, std : dict of Tensor
        The marginal mean and sd, (N, ...), of every continuous or deterministic site that belongs to an observation.
    sampler : callable
        What `sample` calls.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> q = ea.build("gamma-laplace", data, latents=9).posterior(data.test[:4])
    >>> q.mean["z"].shape, q.s_std.shape, q.sample(100)["z"].shape
    (torch.Size([4, 8]), torch.Size([4]), torch.Size([100, 4, 8]))
    """

    mean: dict[str, Tensor]
    std: dict[str, Tensor]
    sampler: Callable[[int], Draws] = field(repr=False, compare=False)

    @property
    def z_mean(self) -> Tensor:
        """The mean of z, (N, units)."""
        return self.mean["z"].flatten(1)

    @property
    def z_std(self) -> Tensor:
        """The sd of z, (N, units)."""
        return self.std["z"].flatten(1)

    @property
    def s_mean(self) -> Tensor:
        """The mean of s, (N,), or (N, scales) if there are several. A plain VAE is the case s = 1."""
        return _by_scale(self.mean["s"]) if "s" in self.mean else self.z_mean.new_ones(len(self.z_mean))

    @property
    def s_std(self) -> Tensor:
        """The sd of s, (N,), or (N, scales) if there are several. It is 0 for a plain VAE."""
        return _by_scale(self.std["s"]) if "s" in self.std else self.z_mean.new_zeros(len(self.z_mean))

    @property
    def width(self) -> Tensor:
        """The mean sd of z, (N,), which is the paper's measure of uncertainty."""
        return self.z_std.mean(-1)

    @property
    def scale(self) -> Tensor:
        """One number for each observation, (N,). It is `s_mean`, or the geometric mean of several."""
        return self.s_mean if self.s_mean.dim() == 1 else self.s_mean.log().mean(-1).exp()

    def sample(self, count: int = 1) -> dict[str, Tensor]:
        """Draw all the model's latent and deterministic sites together.

        Parameters
        ----------
        count : int, default 1
            The number of draws.

        Returns
        -------
        dict of Tensor
            By site: (count, N, ...), or (count, ...) for a global site.

        Raises
        ------
        UsageError
            If `count` is below 1, or the data or the model's weights have changed since this posterior was made.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> q = ea.build("gamma-laplace", data, latents=9).posterior(data.test[:4])
        >>> q.sample(1000)["s"].quantile(0.95, dim=0).shape
        torch.Size([4])
        """
        if count < 1:
            raise UsageError(f"The number of draws must be at least 1, and it is {count}.")
        return self.sampler(count)


class Explanation(NamedTuple):
    """What the guide makes of a batch: its posterior, what its means decode to, and a rough ELBO (N,)."""

    posterior: Posterior
    reconstruction: Tensor
    elbo: Tensor


def needs_refining(program: Program, batch: Observations, refine: bool | None = None) -> bool:
    """By default, the guide answers only if it was measured as accurate. It was measured on whole observations."""
    if refine is not None:
        return refine
    return not program.guide_is_accurate or (batch.mask is not None and not batch.mask.all())


def posterior(program: Program, batch: Observations, refine: bool | None = None) -> Posterior:
    return _inference(program, batch, refine).posterior()


@torch.inference_mode(False)  # refinement takes gradients
@torch.no_grad()
def reconstruct(program: Program, batch: Observations, refine: bool | None = None) -> Tensor:
    """The mean of x at the posterior means of the latents."""
    inference = _inference(program, batch, refine)
    parts = [inference.reconstruction(start, chunk).to(batch.values.device) for start, chunk in inference.chunks()]
    return torch.cat(parts)[: len(batch)]


@torch.no_grad()
def explain(program: Program, batch: Observations, elbo: bool = False) -> Explanation:
    """For one batch, which is encoded once. Nothing depends on chance, or on the other observations."""
    chunk, device = VectorisedProgram(program, batch), batch.values.device
    moments = guide_moments(chunk)
    means, sds = ({name: pair[which].to(device) for name, pair in moments.items()} for which in (0, 1))
    q = Posterior(means, sds, GuideInference(program, batch).sample)
    elbos = fixed_elbo(chunk) if elbo else torch.full_like(q.width, torch.nan)
    return Explanation(q, mean_of_x(chunk, means, from_guide=True).to(device), elbos.to(device))


class GuideInference:
    """The guide's own answer for a batch, worked out a chunk at a time."""

    def __init__(self, program: Program, batch: Observations) -> None:
        self.program, self.batch, self.checksums = program, batch, _checksums(program, batch)

    @torch.inference_mode(False)  # refinement takes gradients
    @torch.no_grad()
    def posterior(self) -> Posterior:
        rows = []
        for start, chunk in self.chunks():
            moments = self.moments(start, chunk)
            rows.append([moment.to(self.batch.values.device) for pair in moments.values() for moment in pair])
        columns = [column[: len(self.batch)] for column in join_batches(rows)]
        return Posterior(dict(zip(moments, columns[::2])), dict(zip(moments, columns[1::2])), self.sample)

    @torch.inference_mode(False)
    def sample(self, count: int) -> Draws:
        if _checksums(self.program, self.batch) != self.checksums:
            raise UsageError("The data or the weights have changed since this posterior was made. Make it again.")
        parts: list[Draws] = []
        for start, chunk in self.chunks():
            if not start:
                shared = global_draws(chunk, count)
            latents = self.draws(start, chunk, count, shared)
            parts.append(latents | deterministic_draws(chunk, latents))
        draws = {}
        for name, site in (chunk.latents | chunk.deterministic).items():
            joined = torch.cat([part[name] for part in parts], 1)[:, : len(self.batch)] if site.is_local else None
            draws[name] = (parts[0][name] if joined is None else joined).to(self.batch.values.device)
        return draws

    def chunks(self) -> Iterator[tuple[int, VectorisedProgram]]:
        """Each with the number of its first row. An empty batch gets one blank row, to give its answer a shape."""
        batch = self.batch if len(self.batch) else self.program.blank_observations(1)
        first = VectorisedProgram(self.program, batch[:1])
        latent_size = sum(site.size for site in (first.latents | first.deterministic).values())
        size = chunk_size(self.values_each(first, latent_size), MOST_OBSERVATIONS_AT_ONCE)
        with progress_bar(None, "posterior", len(batch), unit=" rows", delay=3, leave=False) as progress:
            for rows in torch.arange(len(batch)).split(size):
                yield int(rows[0]), first.on(batch[rows])
                progress.update(len(rows))

    def values_each(self, program: VectorisedProgram, latent_size: int) -> int:
        """How many numbers one observation needs in memory."""
        return max(program.size, latent_size * (QUADRATURE_NODES if self.program.is_standard else MIXING_DRAWS))

    def moments(self, _start: int, chunk: VectorisedProgram) -> Moments:
        return guide_moments(chunk)

    def draws(self, _start: int, chunk: VectorisedProgram, count: int, shared: Draws) -> Draws:
        return guide_draws(chunk, count, shared)

    def reconstruction(self, _start: int, chunk: VectorisedProgram) -> Tensor:
        return mean_of_x(chunk, _means(guide_moments(chunk)), from_guide=True)


class RefinedInference(GuideInference):
    """A Gaussian is fitted at each configuration of the discrete sites, and they are weighted by their ELBOs."""

    def __init__(self, program: Program, batch: Observations) -> None:
        super().__init__(program, batch)
        self.kept: dict[int, list[Gaussian]] = {}
        keep_freed_memory()

    def values_each(self, program: VectorisedProgram, latent_size: int) -> int:
        return max(MOMENT_DRAWS * latent_size, reparam.noise_size(program.latents) * program.size) // CHUNKS_TO_REFINE

    def components(self, start: int, chunk: VectorisedProgram) -> tuple[list[Whitened], Tensor]:
        """The fitted densities, and their weights (components, N)."""
        densities = continuous_parts(chunk)
        fits = self.kept.get(start) or [fit_gaussian(density) for density in densities]
        if start * len(fits) * densities[0].size ** 2 <= MOST_KEPT_VALUES:
            self.kept[start] = fits
        components = [Whitened(density, fit) for density, fit in zip(densities, fits)]
        return components, mixture_weights(components)

    def moments(self, start: int, chunk: VectorisedProgram) -> Moments:
        components, weights = self.components(start, chunk)
        parts = [_component_moments(component) for component in components]
        by_site = {name: map(torch.stack, zip(*(part[name] for part in parts))) for name in parts[0]}
        return {name: mixture_moments(weights, *moments) for name, moments in by_site.items()}

    def draws(self, start: int, chunk: VectorisedProgram, count: int, shared: Draws) -> Draws:
        components, weights = self.components(start, chunk)
        parts = [one.latents(one.draw(count)) | _discrete_values(one.density, count) for one in components]
        chosen = (torch.rand(count, 1, len(chunk.x)).to(weights) > weights.cumsum(0)[:-1]).sum(1)
        draw, row = torch.arange(count)[:, None], torch.arange(len(chunk.x))
        return shared | {name: torch.stack([part[name] for part in parts])[chosen, draw, row] for name in parts[0]}

    def reconstruction(self, start: int, chunk: VectorisedProgram) -> Tensor:
        components, weights = self.components(start, chunk)
        means = torch.stack([mean_of_x(one.density.program, _means(_component_moments(one))) for one in components])
        return torch.einsum("cn,cn...->n...", weights, means)


def _inference(program: Program, batch: Observations, refine: bool | None) -> GuideInference:
    if refine is not False:  # the guide answers for any values, as the experiments on corrupted data need
        program.check_values(batch)
    return (RefinedInference if needs_refining(program, batch, refine) else GuideInference)(program, batch)


def guide_moments(program: VectorisedProgram) -> Moments:
    """In closed form where the program has one, and otherwise from traces."""
    with evaluating(program.source), program.encoding_cache:
        moments = program.source.guide_moments(program.batch)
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
        its_noise = reparam.split_noise(noise[particles.rows], sites)
        nodes = particles.guide(reparam.Reparameterisation(particles, its_noise, exact=True))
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


def _component_moments(component: Whitened) -> Moments:
    density = component.density
    points = reparam.uncorrelated_points(MOMENT_DRAWS, density.size)
    draws = component.latents(reparam.for_every_observation(points, density.x))
    draws |= deterministic_draws(density.program, draws)
    values = {name: draws[name].to(density.x) for name in _summarised_sites(density.program)}
    return {name: (of_site.mean(0), of_site.std(0, correction=0)) for name, of_site in values.items()}


def _discrete_values(density: LogDensity, count: int) -> Draws:
    """The configuration at which a density was taken, as draws (count, N, ...)."""
    sites, fixed = density.program.sites, density.program.fixed
    shapes = {name: (*sites[name].plates, *sites[name].event) for name in fixed if sites[name].is_local}
    return {name: fixed[name].reshape(shape).expand(count, len(density.x), *shape) for name, shape in shapes.items()}


def _means(moments: Moments) -> Draws:
    return {name: mean for name, (mean, _) in moments.items()}


def _by_scale(moment: Tensor) -> Tensor:
    """Without any dimensions of size 1 that a user's plates have left."""
    return moment[..., None].flatten(1).squeeze(1)


def _checksums(program: Program, batch: Observations) -> list[float]:
    tensors = (batch.values, *batch.keywords.values(), *program.parameters())
    return [float(tensor.detach().nansum().nan_to_num()) for tensor in tensors]
