"""Many draws at once from the guide and from the model. By site: s (draws, N), z (draws, N, units), and so on."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_eavae.models.distributions import centre_of
from pyro_eavae.models.program import Draws, Pass, Program


class Replicates(NamedTuple):
    """Latents, and for each draw of them: a new image, its mean, and the observed image's log likelihood."""

    latents: Draws
    images: Tensor
    means: Tensor
    log_likelihood: Tensor


@torch.no_grad()
def guide_draws(program: Program, count: int) -> Draws:
    draws = program.collect(count, lambda each: each.values(each.guide()))
    return {name: values.cpu() for name, values in draws.items() if name in program.latents}


@torch.no_grad()
def replicate(program: Program, count: int, latents: Draws | None = None) -> Replicates:
    """New images from the given latents, or from the prior's."""

    def work(each: Pass) -> Draws:
        nodes = each.model(each.given(latents or {}))
        pixels, observed = nodes["x"]["fn"], {name: node for name, node in nodes.items() if node["is_observed"]}
        made = {"/images": each.read("x", pixels.sample()), "/means": each.read("x", centre_of(pixels))}
        return each.values(nodes) | made | {"/log likelihood": each.log_density(observed)}

    draws = {name: values.cpu() for name, values in program.collect(count, work).items()}
    images, means = (draws.pop(name).reshape(count, *program.x.shape) for name in ("/images", "/means"))
    return Replicates(draws, images, means, draws.pop("/log likelihood"))


def look_alikes(program: Program, replicates: Replicates) -> Tensor:
    """What to set beside real images. Under a pseudo-likelihood those are no draws from it, so they get the means."""
    return replicates.means if program.vae.pixels.measure == "pseudo-likelihood" else replicates.images
