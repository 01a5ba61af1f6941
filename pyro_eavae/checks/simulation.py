"""Simulation-based calibration: draw latents and an image from the model, and rank them among the guide's draws."""

import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.checks.calibration import RANK_BINS, audited, rank_histogram, uniformity
from pyro_eavae.checks.whitened import Whitened
from pyro_eavae.chunks import chunk_size
from pyro_eavae.data.images import batches
from pyro_eavae.models.draws import guide_draws, replicate
from pyro_eavae.models.refine import fit_gaussian
from pyro_eavae.models.target import Target

SIMULATIONS, REFINED_SIMULATIONS = 500, 100
DRAWS = 10 * RANK_BINS - 1
FEWEST_USABLE = 5 * RANK_BINS
LARGEST_PIXEL = 1e15  # whose square is still finite


def simulation_based_calibration(target: Target, units: Tensor, refine: bool) -> xr.Dataset:
    """A very heavy prior draws images that overflow. They are left out, which is fair: the choice rests on x alone."""
    count = REFINED_SIMULATIONS if refine else SIMULATIONS
    size = chunk_size(max(target.x[0].numel(), target.size * (target.size if refine else DRAWS)), most=50)
    counts = torch.zeros(len(target.sites), RANK_BINS)
    usable = 0
    for blanks in batches(target.x[:1].expand(count, -1, -1, -1), size):
        truth = replicate(target.program.on(blanks), 1)
        is_usable = truth.images[0].flatten(1).abs().amax(1) < LARGEST_PIXEL
        if not is_usable.any():
            continue
        drawn = audited(_draws(target.on(truth.images[0, is_usable]), refine), units)
        true = audited({name: truth.latents[name][:, is_usable] for name in target.sites}, units)
        counts += torch.stack([rank_histogram(drawn[name], true[name][0]) for name in target.sites]) * is_usable.sum()
        usable += int(is_usable.sum())
    ranks = counts / usable if usable >= FEWEST_USABLE else torch.full_like(counts, torch.nan)
    p_values = {
        f"{name}_rank_p": labelled(uniformity(histogram, usable), f"{name}: p-value of uniform ranks")
        for name, histogram in zip(target.sites, ranks)
    }
    levels = labelled((torch.arange(RANK_BINS) + 0.5) / RANK_BINS, "rank of the truth among guide draws", "rank")
    return xr.Dataset(
        {
            "ranks": labelled(ranks, "frequency / uniform", "latent", "rank"),
            "simulations": labelled(usable, "images drawn from the model"),
            **p_values,
        },
        {"latent": list(target.sites), "rank": levels},
    )


def _draws(target: Target, refine: bool) -> dict[str, Tensor]:
    if not refine:
        return guide_draws(target.program, DRAWS)
    refined = Whitened(target, fit_gaussian(target))
    return refined.latents(refined.draw(DRAWS))
