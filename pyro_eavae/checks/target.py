"""The model's own log density as a sampler needs it: for many chains and images at once."""

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_eavae.models.draws import Draws, guide_draws
from pyro_eavae.models.vae import EAVAE


class Target:
    """A position is (chains, N, P): z, followed by log s if the model has a scale. Densities are (chains, N)."""

    def __init__(self, vae: EAVAE, x: Tensor) -> None:
        self.vae, self.x, self.scaled = vae, x.to(vae.device), vae.scale_prior is not None
        with torch.no_grad():
            self.encoding = vae.encode(self.x)

    def latents(self, position: Tensor) -> Draws:
        return {"z": position[..., :-1], "s": position[..., -1].exp()} if self.scaled else {"z": position}

    def from_guide(self, chains: int) -> Tensor:
        draws = guide_draws(self.vae, self.x, chains)
        return torch.cat([draws["z"], draws["s"].log()[..., None]], -1) if self.scaled else draws["z"]

    def log_joint(self, position: Tensor) -> Tensor:
        """log p(x, z, log s), read off a trace of `model`."""
        with pyro.validation_enabled(False):  # a trajectory may diverge; it is then rejected
            trace = poutine.trace(poutine.condition(self.vae.model, self.latents(position))).get_trace(self.x)
            sites = (trace.nodes[name] for name in ("s", "z", "x") if name in trace.nodes)
            return sum((site["fn"].log_prob(site["value"]) for site in sites), self._jacobian(position))

    def log_guide(self, position: Tensor) -> Tensor:
        latents = self.latents(position)
        with pyro.validation_enabled(False):
            density = self.vae.z_guide(self.encoding, latents.get("s")).log_prob(latents["z"])
            if self.scaled:
                density = density + self.vae.s_guide(self.encoding).log_prob(latents["s"])
        return density + self._jacobian(position)

    def _jacobian(self, position: Tensor) -> Tensor:
        return position[..., -1] if self.scaled else position.new_zeros(())
