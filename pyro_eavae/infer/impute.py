"""Imputation: draws of the values that were not seen, from their posterior predictive distribution."""

import torch
from torch import Tensor

from pyro_eavae.infer.posterior import posterior
from pyro_eavae.infer.protocol import Program
from pyro_eavae.infer.traces import ACTIVATIONS, Particles, VectorisedProgram, gather
from pyro_eavae.observations import Observations


@torch.no_grad()
def impute(program: Program, batch: Observations, count: int, refine: bool | None = None) -> Tensor:
    """(count, N, ...), on the batch's device. Seen values stay as they are."""
    latents = posterior(program, batch, refine).sample(count)
    if batch.mask is None or not len(batch):
        return batch.values.expand(count, *batch.values.shape).clone()

    def fill(chunk: VectorisedProgram) -> Tensor:
        sites = chunk.latents.items()
        given = {name: latents[name][:, chunk.rows] if site.is_local else latents[name] for name, site in sites}

        def work(particles: Particles) -> Tensor:
            node = particles.model(particles.given(given))["x"]
            if hasattr(node["fn"], "fill"):  # its values are correlated, so the seen ones say more than the latents do
                return particles.read("x", node["fn"].fill(node["value"], chunk.batch.mask))
            return particles.read("x", node["fn"].sample())

        return chunk.collect(count, work, is_random=True).reshape(count, *chunk.x.shape)

    first = VectorisedProgram(program, batch[:1])
    draws = gather(first.chunks(fill, batch, ACTIVATIONS * first.size, is_random=True), batch, axis=1)
    return batch.values.where(batch.mask.to(draws.device), draws.to(batch.values))
