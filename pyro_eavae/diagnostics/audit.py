"""The audit: is the guide the right size, measured against the model's posterior as MCMC finds it?"""

from collections.abc import Callable

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from torch import Tensor

from pyro_eavae.batching import contrast, subsample, subsample_rows
from pyro_eavae.data.corruptions import add_noise, blur
from pyro_eavae.devices import seeded
from pyro_eavae.diagnostics.sbc import audited, simulation_based_calibration
from pyro_eavae.errors import UsageError
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.infer.ais import anneal
from pyro_eavae.infer.arviz import convergence
from pyro_eavae.infer.fullrank import MOST_LATENTS_TO_PRECONDITION, preconditioned
from pyro_eavae.infer.log_density import LogDensity
from pyro_eavae.infer.mcmc import leapfrog_steps, sample_hmc, sample_nuts
from pyro_eavae.infer.traces import Draws, VectorisedProgram, gather
from pyro_eavae.observations import Observations
from pyro_eavae.results import equal_groups, labelled
from pyro_eavae.settings import Settings

GROUPS, GUIDE_DRAWS, WATCHED_PER_SITE = 5, 1000, 11
MANY_IMAGES, FEW_IMAGES, MOST_LATENTS_FOR_MANY = 200, 20, 400
PILOT_IMAGES = 5  # on which the length of HMC's moves is tuned
FADED_TO = 0.2
DRAWS_PER_TEMPERATURE = 10
# Draws are only kept, and not worked on all at once, so they may fill this many chunks.
CHUNKS_OF_DRAWS = 8
MOST_VALUES_OF_ONE_IMAGE = 2**26

CORRUPTED = ("faded", "blurred", "noisy")
PASS, UNKNOWN = "pass", "unknown"
MOST_R_HAT, LEAST_ESS, LEAST_CONVERGED = 1.05, 100, 0.8
NUTS_SD_RATIO, MOST_NUTS_MEAN_ERROR = (0.75, 1.33), 0.5
LARGE_BIAS = 1  # in true sds


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


# Each figure's label, and how a group's observations are summarised.
Figures = dict[str, tuple[str, Callable[[Tensor], Tensor]]]
FIGURES: Figures = {
    "group_contrast": ("contrast", torch.mean),
    "converged": ("share of observations converged", torch.mean),
    "elbo_gap": ("log p(x) − ELBO", torch.mean),
    "log_likelihood_error": ("error of one observation's log p(x)", torch.mean),
}
OF_SITES: Figures = {
    "coverage_90": ("true mass in the guide's 90% interval", torch.mean),
    "coverage_50": ("true mass in the guide's 50% interval", torch.mean),
    "sd_ratio": ("median guide sd / true sd", lambda values: values.quantile(0.5)),
    "mean_error": ("rms error of the mean, in true sds", _rms),
}
# Where a site's figures must lie. Those of z are averages over many units, and those of s are noisier.
FOR_Z = {"coverage_90": (0.85, 0.95), "coverage_50": (0.45, 0.55), "sd_ratio": (0.9, 1.1)}
FOR_OTHER_SITES = {"coverage_90": (0.80, 0.97), "coverage_50": (0.40, 0.62), "sd_ratio": (0.8, 1.25)}


class AuditSettings(Settings):
    """`images` defaults to 200 for a small linear decoder, and to 20 where each gradient costs far more."""

    refine: bool = False
    images: int | None = Field(default=None, ge=GROUPS, le=10_000)
    draws: int = Field(default=300, ge=4, le=20_000)
    chains: int = Field(default=4, ge=2, le=64)
    nuts_images: int = Field(default=2, ge=0, le=GROUPS)
    seed: int = Field(default=0, ge=0)


def audit_guide(evaluation: Evaluation, batch: Observations, settings: AuditSettings) -> xr.Dataset:
    """Every diagnostic for some of `batch`, by contrast group and for corrupted data, with a verdict for each group."""
    density = LogDensity(VectorisedProgram(evaluation.vae, batch[:1]))
    values_each = _values_each(density, settings)
    is_cheap = evaluation.filters is not None and density.size <= MOST_LATENTS_FOR_MANY
    count = min(settings.images or (MANY_IMAGES if is_cheap else FEW_IMAGES), len(batch))
    chosen, groups = _groups(evaluation, batch, count)
    units = evaluation.informative if len(evaluation.informative) else torch.arange(evaluation.vae.architecture.units)
    for_nuts = subsample_rows(count, settings.nuts_images + 2)[1:-1]
    kept: dict[int, Draws] = {}  # HMC's draws of the rows that NUTS samples again

    def examine(chunk: VectorisedProgram) -> dict[str, Tensor]:
        figures, draws = _examine(chunk, units, steps, settings)
        for place in torch.isin(chunk.rows, for_nuts).nonzero()[:, 0]:
            kept[int(chunk.rows[place])] = {site: values[:, place].clone() for site, values in draws.items()}
        return figures

    with seeded(settings.seed), torch.no_grad():
        pilot = LogDensity(density.program.on(chosen[subsample_rows(len(chosen), PILOT_IMAGES)]))
        steps = leapfrog_steps(preconditioned(pilot, always=settings.refine), settings.chains, settings.draws)
        found = gather(density.program.chunks(examine, chosen, values_each, seed=settings.seed + 1), chosen)
        nuts = _against_nuts(density.program, chosen, kept, units, settings) if kept else {}
        result = simulation_based_calibration(density, batch, units, settings.refine)
    found["group_contrast"] = _contrasts(chosen)
    result = result.assign(_by_group(found, list(density.sites), list(groups.values())) | nuts)
    result = result.assign_coords(group=list(groups)).assign_attrs(global_sites=", ".join(density.program.fixed))
    verdicts = [_judge_group(result.isel(group=index)) for index in range(len(groups))]
    return result.assign(verdict=labelled(verdicts, "verdict", "group"))


def overall(audit: xr.Dataset) -> str:
    """`pass`, `fail` or `unknown`, for the clean test data."""
    verdicts = set(audit["verdict"].drop_sel(group=list(CORRUPTED), errors="ignore").values)
    return "fail" if verdicts - {PASS, UNKNOWN} else UNKNOWN if UNKNOWN in verdicts else PASS


def _values_each(density: LogDensity, settings: AuditSettings) -> int:
    drawn = settings.chains * settings.draws * density.size
    if drawn > MOST_VALUES_OF_ONE_IMAGE:
        raise UsageError(
            f"chains × draws × latents is limited to {MOST_VALUES_OF_ONE_IMAGE:,}, and here it is {drawn:,}."
        )
    fitted = density.size if settings.refine else min(density.size, MOST_LATENTS_TO_PRECONDITION)
    kept = max(drawn, GUIDE_DRAWS * density.size, fitted * density.program.size) // CHUNKS_OF_DRAWS
    return max(kept, settings.chains * density.program.size)


def _contrasts(batch: Observations) -> Tensor:
    return contrast(batch.values.flatten(1), 1)


def _groups(evaluation: Evaluation, batch: Observations, count: int) -> tuple[Observations, dict[str, Tensor]]:
    """Observations at even quantiles of contrast, then corrupted ones; and the rows of each group."""
    rows = _contrasts(batch).argsort()[((torch.arange(count) + 0.5) * len(batch) / count).long()]
    groups = {f"contrast {n}": members for n, members in enumerate(equal_groups(torch.arange(count), GROUPS), 1)}
    clear_rows = subsample(rows[count // 2 :], max(2, count // 10))
    clear, corrupted = batch.values[clear_rows], {}
    if evaluation.vae.queries.measure != "probability":  # corrupted counts would be no counts
        corrupted["faded"] = evaluation.blank + FADED_TO * (clear - evaluation.blank)
    if corrupted and clear.dim() > 2:
        corrupted["blurred"] = blur(clear, max(1, clear.shape[-1] / 16))
        corrupted["noisy"] = add_noise(clear, float(clear.std()))
    for number, name in enumerate(corrupted):
        groups[name] = count + number * len(clear) + torch.arange(len(clear))
    known = batch[torch.cat([rows, clear_rows.repeat(len(corrupted))])].keywords
    return Observations(torch.cat([batch.values[rows], *corrupted.values()]), **known), groups


def _examine(chunk: VectorisedProgram, units: Tensor, steps: int, settings: AuditSettings) -> tuple[Draws, Draws]:
    """The figures of each observation, (N, ...), and HMC's draws."""
    posterior = preconditioned(LogDensity(chunk), always=settings.refine)
    subject = posterior if settings.refine else LogDensity(chunk, exact=True)
    claimed = audited(subject.latents(subject.draw(GUIDE_DRAWS)), units)
    elbo = subject.log_weights(subject.draw(GUIDE_DRAWS)).mean(0)
    chains, log_density = sample_hmc(posterior, settings.chains, settings.draws, steps)
    pooled = {name: values.flatten(0, 1) for name, values in chains.items()}
    true = audited(pooled, units)
    # Convergence is judged on the log density, and on a few numbers of each site.
    watched = [values[..., subsample_rows(values.shape[-1], WATCHED_PER_SITE)] for values in true.values()]
    by_chain = torch.cat(watched, -1).unflatten(0, log_density.shape[:2])
    r_hat, ess = convergence(torch.cat([by_chain, log_density[..., None]], -1))
    log_p, error = anneal(posterior, max(2, settings.draws // DRAWS_PER_TEMPERATURE), 2 * settings.chains)
    found = {"r_hat": r_hat.amax(1), "ess": ess.amin(1), "elbo_gap": log_p - elbo, "log_likelihood_error": error}
    for site in true:
        found |= {f"{site}_{name}": values for name, values in agreement(claimed[site], true[site]).items()}
    return found, pooled


def _by_group(found: dict[str, Tensor], sites: list[str], groups: list[Tensor]) -> dict[str, xr.Variable]:
    found["converged"] = ((found["r_hat"] < MOST_R_HAT) & (found["ess"] > LEAST_ESS)).float()
    figures = FIGURES | {
        f"{site}_{name}": (f"{site}: {label}", summary) for site in sites for name, (label, summary) in OF_SITES.items()
    }
    return {
        name: labelled([float(summary(found[name][rows])) for rows in groups], label, "group")
        for name, (label, summary) in figures.items()
    } | {
        "r_hat": labelled(found["r_hat"], "worst R-hat of an observation", "image"),
        "ess": labelled(found["ess"], "least effective sample size of an observation", "image"),
    }


def _against_nuts(
    program: VectorisedProgram, batch: Observations, kept: dict[int, Draws], units: Tensor, settings: AuditSettings
) -> dict[str, xr.Variable]:
    """For the site on which the two samplers differ most."""
    ours = {site: torch.stack([row[site] for row in kept.values()], 1) for site in program.latents}
    theirs = audited(sample_nuts(program.on(batch[list(kept)]), ours, max(4, settings.draws // 2)), units)
    by_site = [agreement(values, theirs[name]) for name, values in audited(ours, units).items()]
    ratios = torch.stack([of_site["sd_ratio"].median() for of_site in by_site])
    errors = torch.stack([_rms(of_site["mean_error"]) for of_site in by_site])
    return {
        "nuts_sd_ratio": labelled(ratios[ratios.log().abs().argmax()], "median HMC sd / NUTS sd"),
        "nuts_mean_error": labelled(errors.max(), "rms gap between HMC's and NUTS's means, in sds"),
    }


def agrees_with_nuts(audit: xr.Dataset) -> bool:
    if "nuts_sd_ratio" not in audit:
        return True
    low, high = NUTS_SD_RATIO
    return bool(low < audit["nuts_sd_ratio"] < high and audit["nuts_mean_error"] < MOST_NUTS_MEAN_ERROR)


def _judge_group(group: xr.Dataset) -> str:
    if not (agrees_with_nuts(group) and group["converged"] >= LEAST_CONVERGED):
        return UNKNOWN
    faults = {site: _fault(group, site) for site in sorted(group["latent"].values)}
    return ", ".join(f"{site} {fault}" for site, fault in faults.items() if fault) or PASS


def _fault(group: xr.Dataset, site: str) -> str | None:
    bands = FOR_Z if site == "z" else FOR_OTHER_SITES
    is_within = {name: low <= group[f"{site}_{name}"] <= high for name, (low, high) in bands.items()}
    if all(is_within.values()):
        return None
    ratio, coverage = group[f"{site}_sd_ratio"], group[f"{site}_coverage_90"]
    if group[f"{site}_mean_error"] > LARGE_BIAS and coverage < bands["coverage_90"][0]:
        return "biased"
    if ratio < bands["sd_ratio"][0]:
        return "too narrow"
    if ratio > bands["sd_ratio"][1] or coverage > bands["coverage_90"][1]:
        return "too wide"
    return "of the wrong shape" if is_within["coverage_90"] else "biased"


def agreement(guide: Tensor, reference: Tensor) -> dict[str, Tensor]:
    """By observation and latent. `mean_error` is in true sds, and a coverage is the true mass in an interval."""
    low_90, low_50, high_50, high_90 = torch.from_numpy(np.quantile(guide.numpy(), [0.05, 0.25, 0.75, 0.95], axis=0))
    return {
        "sd_ratio": guide.std(0) / reference.std(0),
        "mean_error": (guide.mean(0) - reference.mean(0)) / reference.std(0),
        "coverage_50": ((low_50 <= reference) & (reference <= high_50)).float().mean(0),
        "coverage_90": ((low_90 <= reference) & (reference <= high_90)).float().mean(0),
    }
