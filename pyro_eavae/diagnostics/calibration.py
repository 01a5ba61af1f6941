"""Compare a guide's draws with the truth: with a sampler's draws, and by simulation-based calibration.

The second draws latents and data from the model, and ranks the latents among the guide's draws (Talts et al., 2018).
"""

import numpy as np
import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import chunk_size
from pyro_eavae.infer.fullrank import fit_gaussian
from pyro_eavae.infer.log_density import LogDensity, Whitened
from pyro_eavae.infer.predictive import replicate
from pyro_eavae.infer.reparam import guide_at, noise_size
from pyro_eavae.infer.traces import Draws, VectorisedProgram
from pyro_eavae.observations import Observations
from pyro_eavae.results import labelled

RANK_BINS = 10
SIMULATIONS, REFINED_SIMULATIONS = 500, 100
DRAWS = 10 * RANK_BINS - 1
FEWEST_USABLE = 5 * RANK_BINS
LARGEST_VALUE = 1e15  # whose square is still finite


def audited(draws: dict[str, Tensor], units: Tensor) -> dict[str, Tensor]:
    """Each site's draws as (draws, N, numbers), on the CPU. Of z, only the `units` that matter to x are kept."""
    flat = {name: values.cpu().reshape(*values.shape[:2], -1) for name, values in draws.items()}
    return flat | {"z": flat["z"][..., units]}


def agreement(guide: Tensor, reference: Tensor) -> dict[str, Tensor]:
    """By observation and latent. `mean_error` is in true sds, and a coverage is the true mass in an interval."""
    low_90, low_50, high_50, high_90 = torch.from_numpy(np.quantile(guide.numpy(), [0.05, 0.25, 0.75, 0.95], axis=0))
    return {
        "sd_ratio": guide.std(0) / reference.std(0),
        "mean_error": (guide.mean(0) - reference.mean(0)) / reference.std(0),
        "coverage_50": ((low_50 <= reference) & (reference <= high_50)).float().mean(0),
        "coverage_90": ((low_90 <= reference) & (reference <= high_90)).float().mean(0),
    }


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
    values_each = density.program.size * (density.size if refine else DRAWS)

    def draw(chunk: VectorisedProgram) -> Draws:
        fit = Whitened(LogDensity(chunk), fit_gaussian(LogDensity(chunk))) if refine else None
        return audited(claimed_draws(chunk, fit, DRAWS), units)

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


def claimed_draws(program: VectorisedProgram, fit: Whitened | None, count: int) -> Draws:
    """From the refined posterior or, without one, from the guide."""
    if fit is not None:
        return fit.latents(fit.draw(count))
    noise = program.normal(count, noise_size(program.unobserved))
    draws = program.collect(count, lambda particles: particles.values(guide_at(particles, noise)), runs_model=False)
    return {name: draws[name] for name in program.latents}
