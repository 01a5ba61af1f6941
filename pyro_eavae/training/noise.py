"""The part of a `structured` likelihood's noise that is measured, and not learned. Other likelihoods have none.

For pictures it is the spectrum. One that the ELBO learned would take over the coarse picture, and leave z a poor code.
So the networks first learn under white noise. The spectrum of their residual is then blended in, since a sudden change
would derail Adam. For tables it is a margin for overfitting, which is applied after training.
"""

import math

import torch
from torch import Tensor

from pyro_eavae.batching import chunk_size, in_chunks, subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import seeded
from pyro_eavae.infer.predictive import guide_draws, mean_of_x
from pyro_eavae.infer.traces import ACTIVATIONS, VectorisedProgram
from pyro_eavae.models.column_noise import ColumnNoise
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.structured_images import StructuredImages

WHITE_SHARE, BLEND_SHARE = 0.4, 0.2  # of the run
MOST_PICTURES, FEWEST_PICTURES = 512, 64
# Hidden values err more than fitted ones. Without this factor, 90% intervals held 0.83 to 0.89 of validation data.
MARGIN = 1.2


def start(vae: EAVAE) -> None:
    """Before the first step. Networks that are trained further keep their spectrum until the end."""
    if isinstance(vae.likelihood, ColumnNoise):
        vae.likelihood.margin.fill_(1)  # undo any margin from earlier training, since `finish` applies it again
    if isinstance(vae.likelihood, StructuredImages) and vae.parts.are_as_built:
        vae.likelihood.correlation.zero_()


def blend(vae: EAVAE, progress: float) -> None:
    """Before each step. `progress` is the share of the run that is done."""
    if isinstance(vae.likelihood, StructuredImages):
        vae.likelihood.correlation.clamp_(min=min(1, (progress - WHITE_SHARE) / BLEND_SHARE))


def measure_while_white(vae: EAVAE, data: Data) -> None:
    """Before each round of steps."""
    if isinstance(vae.likelihood, StructuredImages) and vae.likelihood.correlation == 0:
        vae.likelihood.measure_spectrum(_residuals(vae, data, "train"), _residuals(vae, data, "val"))


def finish(vae: EAVAE, data: Data) -> None:
    """With the best weights, however early the run has stopped."""
    if isinstance(vae.likelihood, ColumnNoise):
        vae.likelihood.allow_for_overfitting(data.value_counts)
    if isinstance(vae.likelihood, StructuredImages):
        vae.likelihood.measure_spectrum(_residuals(vae, data, "train"), _residuals(vae, data, "val"))
        vae.likelihood.spectrum.mul_(MARGIN)
        vae.likelihood.correlation.fill_(1)


@torch.no_grad()
def _residuals(vae: EAVAE, data: Data, split: str) -> Tensor:
    """At draws from the guide. At its means they would be too small, having been fitted."""
    values = math.prod(data.shape)
    rows = subsample_rows(len(getattr(data, split)), max(FEWEST_PICTURES, chunk_size(values, MOST_PICTURES)))

    def work(some: slice) -> Tensor:
        program = VectorisedProgram(vae, data.observations(split, rows[some]))
        draws = {name: draw[0] for name, draw in guide_draws(program, 1).items() if program.sites[name].is_local}
        return (program.x - mean_of_x(program, draws, from_guide=True)).nan_to_num(0, 0, 0)

    with seeded(0):
        return torch.cat(list(in_chunks(work, len(rows), ACTIVATIONS * values, vae.device)))
