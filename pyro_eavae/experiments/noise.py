"""The noise that a program gives its observations."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_eavae.devices import seeded
from pyro_eavae.distributions.helpers import elementwise, sd_of
from pyro_eavae.infer.predictive import likelihood_at
from pyro_eavae.infer.protocol import Program
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.observations import Observations


@torch.no_grad()
def likelihood_of(vae: Program, batch: Observations) -> tuple[Distribution, Tensor]:
    """The site `x` at the guide's medians, and the mean sd of each of its values or, if they have none, their scale.

    They are read from a trace, so they hold wherever a program sets or learns its noise.
    """
    with seeded(0), VectorisedProgram(vae, batch).one_pass() as particles:
        likelihood = elementwise(likelihood_at(particles, {}, from_guide=True))
        sd = sd_of(likelihood)
        if hasattr(likelihood, "mean_given"):  # a picture's flat level is part of its background, and is no noise
            draws = likelihood.sample()
            sd = (draws - likelihood.mean_given(draws)).square().mean().sqrt()
    return likelihood, sd.expand(likelihood.shape()).reshape(len(batch), -1).mean(0).cpu()  # type: ignore[attr-defined]
