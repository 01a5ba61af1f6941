"""Simulation-based calibration (Talts et al., 2018).

Latents and data are drawn from the model, and the latents are ranked among the guide's draws for that data.
"""

import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import chunk_size
from pyro_eavae.infer.fullrank import preconditioned
from pyro_eavae.infer.log_density import LogDensity
from pyro_eavae.infer.predictive import replicate
from pyro_eavae.infer.traces import Draws, VectorisedProgram
from pyro_eavae.observations import Observations
from pyro_eavae.results import labelled

RANK_BINS = 10
SIMULATIONS, REFINED_SIMULATIONS = 500, 100
RANKED_DRAWS = 10 * RANK_BINS - 1
FEWEST_USABLE = 5 * RANK_BINS
LARGEST_VALUE = 1e15  # whose square is still finite


def audited(draws: dict[str, Tensor], units: Tensor) -> dict[str, Tensor]:
    """Each site's draws as (draws, N, numbers), on the CPU. Of z, only the `units` that matter to x are kept."""
    flat = {name: values.cpu().reshape(*values.shape[:2], -1) for name, values in draws.items()}
    return flat | {"z": flat["z"][..., units]}


def rank_histogram(guide: Tensor, truth: Tensor) -> Tensor:
    """Where the true latents rank among the guide's draws, relative to uniform.

    Flat is right. A cup means too narrow, a hump too wide, and a slope biased.
    """
    ranks = (guide < truth).sum(0).flatten()
    return torch.bincount(ranks * RANK_BINS // (len(guide) + 1), minlength=RANK_BINS) * RANK_BINS / len(ranks)


def uniformity(histogram: Tensor, simulations: int) -> float:
    """The χ² p-value of a rank histogram. Each simulation counts once, however many of its units are pooled."""
    if histogram.isnan().any():
        return float("nan")
    counts = histogram.double().numpy()
    return float(scipy.stats.chisquare(counts / counts.sum() * simulations).pvalue)


def simulation_based_calibration(density: LogDensity, batch: Observations, units: Tensor, refine: bool) -> xr.Dataset:
    """The simulations take their covariates from `batch`.

    A very heavy prior draws data that overflow. They are left out, which is fair: the choice rests on x alone.
    """
    count = REFINED_SIMULATIONS if refine else SIMULATIONS
    counts, usable = torch.zeros(len(density.sites), RANK_BINS), 0
    values_each = density.program.size * (density.size if refine else RANKED_DRAWS)

    def draw(chunk: VectorisedProgram) -> Draws:
        claimed = preconditioned(LogDensity(chunk), always=True) if refine else LogDensity(chunk, exact=True)
        return audited(claimed.latents(claimed.draw(RANKED_DRAWS)), units)

    # A program reads a second observed site from its own inputs, so simulated values cannot be given back to it.
    for rows in torch.arange(count).split(chunk_size(density.program.size)) if density.data_sites == ["x"] else ():
        template = batch[rows % len(batch)]
        truth = replicate(density.program.on(template), 1)
        simulated = Observations(truth.data["x"][0], **template.keywords)
        true = audited({name: truth.latents[name] for name in density.sites}, units)
        wanted = (simulated.values.flatten(1).abs().amax(1) < LARGEST_VALUE).nonzero()[:, 0]
        for some, drawn in density.program.chunks(draw, simulated, values_each, wanted, int(torch.randint(2**31, ()))):
            counts += len(some) * torch.stack([rank_histogram(drawn[name], true[name][0, some]) for name in true])
            usable += len(some)
    ranks = counts / usable if usable >= FEWEST_USABLE else torch.full_like(counts, torch.nan)
    variables = {
        f"{name}_rank_p": labelled(uniformity(histogram, usable), f"{name}: p-value of uniform ranks")
        for name, histogram in zip(density.sites, ranks)
    }
    variables["ranks"] = labelled(ranks, "frequency / uniform", "latent", "rank")
    variables["simulations"] = labelled(usable, "observations drawn from the model")
    levels = labelled((torch.arange(RANK_BINS) + 0.5) / RANK_BINS, "rank of the truth among guide draws", "rank")
    return xr.Dataset(variables, {"latent": list(density.sites), "rank": levels})
