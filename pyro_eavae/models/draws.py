"""Many draws at once from the guide and from the model, through Pyro's `Predictive`."""

import torch
from pyro import poutine
from pyro.infer import Predictive
from torch import Tensor

from pyro_eavae.models.vae import EAVAE

Draws = dict[str, Tensor]  # by site: s (draws, N), z (draws, N, units), x (draws, N, C, H, W)


def guide_draws(vae: EAVAE, x: Tensor, count: int) -> Draws:
    return _predict(Predictive(vae.guide, num_samples=count, parallel=True), x)


def replicate(vae: EAVAE, x: Tensor, count: int, latents: Draws | None = None) -> Draws:
    """Latents, from the prior unless they are given, and new images made from them.

    With the Bernoulli likelihood the images are means, since grey pixels are no draws from it.
    """
    given = {name: value.to(vae.device) for name, value in (latents or {}).items()}
    # Without `uncondition`, the "replicated" image would be the observed one.
    draws = _predict(Predictive(poutine.uncondition(vae.model), given, num_samples=count, parallel=True), x)
    draws |= latents or {}
    if vae.architecture.likelihood == "bernoulli":
        draws["x"] = vae.decode(draws["z"], draws.get("s"))
    return draws


@torch.no_grad()
def _predict(predictive: Predictive, x: Tensor) -> Draws:
    return {name: value.to(x.device) for name, value in predictive(x).items()}
