"""Each observation's posterior, as a density over the guide's noise: what refinement fits, and HMC samples."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from pyro_eavae.distributions.helpers import moments_of
from pyro_eavae.errors import UsageError
from pyro_eavae.infer import reparam
from pyro_eavae.infer.protocol import Node, Nodes
from pyro_eavae.infer.traces import Draws, Particles, VectorisedProgram, scaled_and_masked
from pyro_eavae.observations import Observations


class CannotApply(UsageError):
    """The model has no density that gradients can follow."""


class LogDensity:
    """log p(data, noise). Noise is (particles, N, size), and densities are (particles, N).

    Global sites are fixed at their guides' medians. `purpose` names the caller, if the program must be refused.
    """

    def __init__(self, program: VectorisedProgram, purpose: str = "This") -> None:
        self.program = reparam.with_globals_fixed(program)
        self.sites = self.program.latents
        if discrete := [name for name, site in self.sites.items() if site.is_discrete]:
            raise CannotApply(f"{purpose} follows gradients, so it cannot apply to the discrete site {discrete[0]!r}.")
        self.size = reparam.noise_size(self.sites)
        self.data_sites = [name for name, site in program.sites.items() if site.is_data]
        self.reparameterisation: Callable[..., Any] = program.source.queries.reparameterisation()

    def on(self, batch: Observations) -> Self:
        other = copy.copy(self)
        other.program = self.program.on(batch)
        return other

    def of_x_alone(self) -> Self:
        """Without the likelihood of any other observed site, so that its integral is p(x)."""
        other = copy.copy(self)
        other.data_sites = ["x"]
        return other

    def through_the_guide(self) -> Self:
        """Over the guide's own noise, where the program has a map that suits a fit better."""
        other = copy.copy(self)
        other.reparameterisation = partial(reparam.Reparameterisation, exact=True)
        return other

    def only(self, rows: Tensor) -> Self:
        """For some of its observations, by their numbers in rising order."""
        return self if len(rows) == len(self.x) else self.on(self.program.batch[rows])

    @property
    def x(self) -> Tensor:
        return self.program.x

    @torch.no_grad()
    def latents(self, noise: Tensor) -> Draws:
        def work(particles: Particles) -> Draws:
            values = particles.values(particles.guide(self._handler(particles, noise[particles.rows])))
            return {name: values[name] for name in self.sites}

        return self.program.collect(len(noise), work, runs_model=False)

    @torch.no_grad()
    def log_joint(self, noise: Tensor) -> Tensor:
        return self.program.collect(len(noise), lambda particles: self._log_joint(particles, noise[particles.rows]))

    @torch.enable_grad()
    def with_gradient(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        def work(particles: Particles) -> tuple[Tensor, Tensor]:
            rows = noise[particles.rows].detach().requires_grad_()
            value = self._log_joint(particles, rows)
            return value.detach(), torch.autograd.grad(value.sum(), rows)[0]

        return self.program.collect(len(noise), work)

    @torch.enable_grad()
    def with_linearisation(self, noise: Tensor) -> tuple[Tensor, ...]:
        """The log density, the gradient of its prior part alone, and the location and score of `_linearised`.

        This is what Gauss-Newton needs, and it costs no backward pass through the decoder.
        """

        def work(particles: Particles) -> tuple[Tensor, ...]:
            rows = noise[particles.rows].detach().requires_grad_()
            log_prior, data = self._run(particles, rows)
            gradient = torch.autograd.grad(log_prior.sum(), rows)[0]
            log_likelihood, location, score = _linearised(particles, data.pop("x"))
            value = log_prior + log_likelihood + particles.log_density(data)
            return value.detach(), gradient, location.detach().flatten(2), score.flatten(2)

        return self.program.collect(len(noise), work)

    def _log_joint(self, particles: Particles, noise: Tensor) -> Tensor:
        log_prior, data = self._run(particles, noise)
        return log_prior + particles.log_density(data)

    def _handler(self, particles: Particles, noise: Tensor) -> reparam.Reparameterisation:
        return self.reparameterisation(particles, reparam.split_noise(noise, self.sites))

    def _run(self, particles: Particles, noise: Tensor) -> tuple[Tensor, Nodes]:
        """The log density of the noise under the model's prior, and the nodes of the observed sites that count."""
        handler = self._handler(particles, noise)
        model = particles.model(particles.replaying(particles.guide(handler)))
        prior = {name: node for name, node in model.items() if not self.program.sites[name].is_data}
        log_prior = particles.log_density(prior) + reparam.standard_log_density(noise).sum(-1)
        for name in self.sites:
            # A latent that the model masks has no density at all, and so keeps the guide's.
            log_guide = scale_and_mask(handler.log_densities[name], mask=model[name]["mask"])
            log_prior = log_prior - particles.per_observation(name, log_guide)
        return log_prior, {name: model[name] for name in self.data_sites}


def _linearised(particles: Particles, x: Node) -> tuple[Tensor, Tensor, Tensor]:
    """The log likelihood of x, a location through which the latents act on it, and its gradient by that location."""
    if hasattr(x["fn"], "marginal"):  # a location family of whole observations, which allows for any mask itself
        value = x["value"].expand(x["fn"].shape()).detach().requires_grad_()
        log_prob = x["fn"].log_prob(value)
        score = -torch.autograd.grad(log_prob.sum(), value)[0]
        log_likelihood = particles.per_observation("x", scaled_and_masked(x, log_prob))
        return log_likelihood, particles.read("x", x["fn"].mean), particles.read("x", score)
    with torch.no_grad():  # single values are taken as Normal, in units of their sd
        mean, sd = moments_of(x["fn"]) or (x["value"], 1.0)
        residuals, mask = particles.read("x", (x["value"] - mean) / sd), particles.program.batch.mask
        residuals = residuals if mask is None else residuals.where(mask.reshape(residuals.shape[1:]), 0)
        return particles.log_density({"x": x}), -residuals, residuals


class Gaussian(NamedTuple):
    """noise = mean + factor · a standard Normal, with `mean` (N, size) and `factor` (N, size, size)."""

    mean: Tensor
    factor: Tensor

    def noise(self, white: Tensor) -> Tensor:
        return self.mean + torch.einsum("nij,knj->kni", self.factor, white)

    def whitened(self, gradient: Tensor) -> Tensor:
        """A gradient by the noise, as one by the standard Normal behind it."""
        return torch.einsum("nij,kni->knj", self.factor, gradient)

    def log_volume(self) -> Tensor:
        """By QR. After `torch.set_num_threads`, MKL gets `slogdet` of a batch wrong from about 150 rows on."""
        triangles, _ = torch.geqrf(self.factor)
        return triangles.diagonal(dim1=1, dim2=2).abs().log().sum(1)


class Whitened:
    """A log density in the coordinates in which a Gaussian fitted to it is standard. Samplers move fastest there.

    Positions are (chains, N, size). Without a Gaussian, they are the guide's noise.
    """

    def __init__(self, density: LogDensity, gaussian: Gaussian | None = None) -> None:
        self.density, self.gaussian = density, gaussian
        self.log_volume = 0.0 if gaussian is None else gaussian.log_volume()

    def draw(self, count: int) -> Tensor:
        """Positions from the fitted Gaussian."""
        return self.density.program.normal(count, self.density.size)

    def latents(self, position: Tensor) -> Draws:
        return self.density.latents(self._noise(position))

    def log_joint(self, position: Tensor) -> Tensor:
        return self.density.log_joint(self._noise(position)) + self.log_volume

    def with_gradient(self, position: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self.density.with_gradient(self._noise(position))
        return value + self.log_volume, gradient if self.gaussian is None else self.gaussian.whitened(gradient)

    def _noise(self, position: Tensor) -> Tensor:
        return position if self.gaussian is None else self.gaussian.noise(position)
