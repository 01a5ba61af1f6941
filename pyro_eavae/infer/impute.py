"""Imputation: draws of the values that were not seen, from their posterior predictive distribution."""

import torch
from torch import Tensor

from pyro_eavae.batching import in_chunks
from pyro_eavae.infer.posterior import posterior
from pyro_eavae.infer.protocol import Program
from pyro_eavae.infer.traces import Particles, VectorisedProgram
from pyro_eavae.observations import Observations


@torch.no_grad()
def impute(program: Program, batch: Observations, count: int, refine: bool | None = None) -> Tensor:
    """(count, N, ...), on the batch's device. Seen values stay as they are."""
    latents = posterior(program, batch, refine).sample(count)
    if batch.mask is None or not len(batch):
        return batch.values.expand(count, *batch.values.shape).clone()
    first = VectorisedProgram(program, batch[:1])

    def fill(rows: slice) -> Tensor:
        chunk = first.on(batch[rows])
        given = {
            name: latents[name][:, rows] if site.is_local else latents[name] for name, site in first.latents.items()
        }

        def work(particles: Particles) -> Tensor:
            node = particles.model(particles.given(given))["x"]
            if hasattr(node["fn"], "fill"):  # its values are correlated, so the seen ones say more than the latents do
                drawn = node["fn"].fill(node["value"], chunk.batch.mask)
            else:
                drawn = node["fn"].sample()
            return particles.read("x", drawn).to(batch.values)

        return chunk.collect(count, work).reshape(count, *chunk.x.shape)

    draws = torch.cat(list(in_chunks(fill, len(batch), 4 * first.size, first.x.device)), 1)
    return batch.values.where(batch.mask.to(draws.device), draws)
