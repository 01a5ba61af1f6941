"""Each image's true posterior, as a density over the guide's noise: what refinement fits, and what HMC samples."""

import copy
from typing import TYPE_CHECKING, Self

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from pyro_eavae.errors import UsageError
from pyro_eavae.models.program import Draws, Pass, Program
from pyro_eavae.models.straightened import Bends, Straightened
from pyro_eavae.models.transport import Transport, noise_size, split_noise, standard_log_density

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE

POINT_SD = 0.1


class CannotApply(UsageError):
    """The model has no density that gradients can follow."""


class Target:
    """Noise is (draws, N, size), and densities are (draws, N). Global sites are held at their guides' medians.

    `purpose` names the caller in the message for a model that has no such density.
    """

    def __init__(self, vae: "EAVAE", x: Tensor, mask: Tensor | None = None, purpose: str = "This") -> None:
        self.program = with_globals_held(Program(vae, x, mask))
        self.sites = self.program.latents
        if discrete := [name for name, site in self.sites.items() if site.is_discrete]:
            raise CannotApply(f"{purpose} follows gradients, so it cannot apply to the discrete site {discrete[0]!r}.")
        self.size, self.bends = noise_size(self.sites), Bends.of(vae)

    def on(self, x: Tensor, mask: Tensor | None = None) -> Self:
        other = copy.copy(self)
        other.program = self.program.on(x, mask)
        return other

    def only(self, rows: Tensor) -> Self:
        """For some of its images, by their numbers in rising order."""
        if len(rows) == len(self.x):
            return self
        return self.on(self.x[rows], None if self.program.mask is None else self.program.mask[rows])

    @property
    def x(self) -> Tensor:
        return self.program.x

    @torch.no_grad()
    def latents(self, noise: Tensor) -> Draws:
        def work(each: Pass) -> Draws:
            values = each.values(each.guide(self._transport(each, noise)))
            return {name: values[name] for name in self.sites}

        return self.program.collect(len(noise), work)

    @torch.no_grad()
    def log_joint(self, noise: Tensor) -> Tensor:
        """log p(x, noise). Its integral over the noise is p(x)."""
        return self.program.collect(len(noise), lambda each: {"value": self._log_joint(each, noise)})["value"]

    @torch.enable_grad()
    def with_gradient(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        noise = noise.detach().requires_grad_()

        def work(each: Pass) -> Draws:
            value = self._log_joint(each, noise)
            return {"value": value.detach(), "gradient": torch.autograd.grad(value.sum(), noise)[0][each.rows]}

        found = self.program.collect(len(noise), work)
        return found["value"], found["gradient"]

    def _transport(self, each: Pass, noise: Tensor) -> Transport:
        by_site = split_noise(noise, self.sites)
        return Straightened(each, by_site, POINT_SD, self.bends) if self.bends else Transport(each, by_site, POINT_SD)

    def _log_joint(self, each: Pass, noise: Tensor) -> Tensor:
        transport = self._transport(each, noise)
        guide = each.guide(transport)
        model = each.model(each.replaying(guide))
        total = each.log_density(model) + standard_log_density(noise[each.rows]).sum(-1)
        for name in self.sites:
            # A latent that the model masks has no density at all, and so keeps the guide's.
            total = total - each.per_image(
                name, scale_and_mask(transport.log_densities[name], mask=model[name]["mask"])
            )
        return total


@torch.no_grad()
def with_globals_held(program: Program) -> Program:
    names = [name for name, site in program.latents.items() if not site.is_local]
    if not names:
        return program
    medians = program.collect(1, lambda each: each.values(each.guide(Transport(each, {}))))
    return program.holding({name: medians[name] for name in names})
