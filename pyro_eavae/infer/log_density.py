"""Each observation's posterior, as a density over the guide's noise: what refinement fits, and HMC samples."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from pyro_eavae.distributions.helpers import moments_of
from pyro_eavae.errors import UsageError
from pyro_eavae.infer import reparam
from pyro_eavae.infer.protocol import Node, Nodes
from pyro_eavae.infer.traces import Draws, Particles, VectorisedProgram, scaled_and_masked


class CannotApply(UsageError):
    """The model has no density that gradients can follow."""


class Gaussian(NamedTuple):
    """noise = mean + factor · a standard Normal, with `mean` (N, size) and `factor` (N, size, size)."""

    mean: Tensor
    factor: Tensor

    def noise(self, white: Tensor) -> Tensor:
        return self.mean + torch.einsum("nij,knj->kni", self.factor, white)

    def whitened(self, gradient: Tensor) -> Tensor:
        """Turn a gradient with respect to the noise into one with respect to the standard Normal."""
        return torch.einsum("nij,kni->knj", self.factor, gradient)

    def log_volume(self) -> Tensor:
        """By QR. After `torch.set_num_threads`, MKL gets `slogdet` of a batch wrong from about 150 rows on."""
        triangles, _ = torch.geqrf(self.factor)
        return triangles.diagonal(dim1=1, dim2=2).abs().log().sum(1)


@dataclass
class LogDensity:
    """log p(data, position), with global sites at their guides' medians. Positions are (particles, N, size).

    A position is the guide's noise. Given a `gaussian` that was fitted to that noise, it is the standard Normal behind
    the Gaussian, in which samplers move fastest. Either way, standard Normal positions approximate the posterior.

    With `exact` they give the guide's own draws, even where the program has a map from noise that suits a fit better.
    With `of_x_alone` the likelihood of any other observed site is left out, so that the integral is p(x).
    """

    program: VectorisedProgram
    exact: bool = False
    of_x_alone: bool = False
    gaussian: Gaussian | None = None

    def __post_init__(self) -> None:
        program = self.program = reparam.with_globals_fixed(self.program)
        if discrete := [name for name, site in program.latents.items() if site.is_discrete]:
            raise CannotApply(f"This method follows gradients, and cannot apply to the discrete site {discrete[0]!r}.")
        self.sites = program.unobserved if self.exact else program.latents
        self.x, self.size = program.x, reparam.noise_size(self.sites)
        self.data_sites = ["x"] if self.of_x_alone else [name for name, site in program.sites.items() if site.is_data]
        self.handler = partial(reparam.Reparameterisation, exact=True) if self.exact else program.reparameterisation()
        self.log_volume = self.gaussian.log_volume() if self.gaussian else 0.0

    def only(self, rows: Tensor) -> Self:
        """For some of its observations, by their numbers in rising order. It must have no `gaussian`."""
        return self if len(rows) == len(self.x) else replace(self, program=self.program.on(self.program.batch[rows]))

    def draw(self, count: int) -> Tensor:
        """Positions from the approximation."""
        return self.program.normal(count, self.size)

    @torch.no_grad()
    def latents(self, position: Tensor) -> Draws:
        """The values of the model's local latents, with any discrete ones that the program has fixed."""
        noise = self._noise(position)
        names = [*self.program.latents, *(name for name in self.program.fixed if self.program.sites[name].is_local)]

        def work(particles: Particles) -> Draws:
            handler = self.handler(particles, reparam.split_noise(noise[particles.rows], self.sites))
            values = particles.fixed_values() | {name: node["value"] for name, node in particles.guide(handler).items()}
            return {name: particles.read(name, values[name]) for name in names}

        return self.program.collect(len(noise), work, runs_model=False)

    @torch.no_grad()
    def log_weights(self, position: Tensor) -> Tensor:
        """The log density less that of the approximation, (particles, N). Their mean over its draws is the ELBO."""
        noise = self._noise(position)
        value = self.program.collect(len(noise), lambda particles: self._log_joint(particles, noise[particles.rows]))
        return value + self.log_volume - reparam.standard_log_density(position).sum(-1)

    @torch.enable_grad()
    def with_gradient(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The log density (particles, N), and its gradient by the position."""
        noise = self._noise(position)

        def work(particles: Particles) -> tuple[Tensor, Tensor]:
            rows = noise[particles.rows].detach().requires_grad_()
            value = self._log_joint(particles, rows)
            return value.detach(), torch.autograd.grad(value.sum(), rows)[0]

        value, gradient = self.program.collect(len(noise), work)
        return (value + self.log_volume, self.gaussian.whitened(gradient)) if self.gaussian else (value, gradient)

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

    def _noise(self, position: Tensor) -> Tensor:
        return self.gaussian.noise(position) if self.gaussian else position

    def _run(self, particles: Particles, noise: Tensor) -> tuple[Tensor, Nodes]:
        """The log density of the noise under the model's prior, and the nodes of the observed sites that count."""
        handler = self.handler(particles, reparam.split_noise(noise, self.sites))
        guide, mapped = particles.guide(handler), handler.log_densities
        model = particles.model(particles.replaying(guide))
        prior = {name: node for name, node in model.items() if not self.program.sites[name].is_data}
        log_prior = particles.log_density(prior) + reparam.standard_log_density(noise).sum(-1)
        for name in self.sites:
            log_guide = mapped[name] if name in mapped else guide[name]["fn"].log_prob(guide[name]["value"])
            # A latent that the model masks has no density at all, and so keeps the guide's.
            log_guide = scale_and_mask(log_guide, mask=(guide | model)[name]["mask"])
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
