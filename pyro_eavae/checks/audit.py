"""The audit: is the guide the right size, measured against the model's true posterior?"""

from typing import NamedTuple

import torch
import xarray as xr
from pydantic import Field
from torch import Tensor

from pyro_eavae.analysis.arrays import equal_groups, group_means, labelled
from pyro_eavae.analysis.inference_data import convergence
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.checks.calibration import Agreement, agreement, audited
from pyro_eavae.checks.evidence import anneal, guide_weights, pareto_k, refined_weights
from pyro_eavae.checks.hmc import Chains, sample_hmc
from pyro_eavae.checks.nuts import sample_nuts
from pyro_eavae.checks.simulation import simulation_based_calibration
from pyro_eavae.checks.verdict import CORRUPTED, has_converged, judge
from pyro_eavae.checks.whitened import MOST_LATENTS_WORTH_FITTING, Whitened
from pyro_eavae.chunks import chunk_size
from pyro_eavae.data.corruptions import add_noise, blur
from pyro_eavae.data.images import contrast, spread, spread_rows
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.draws import guide_draws
from pyro_eavae.models.program import Draws
from pyro_eavae.models.refine import fit_gaussian
from pyro_eavae.models.target import Target
from pyro_eavae.progress import progress_bar
from pyro_eavae.settings import Settings

GROUPS, GUIDE_DRAWS, WATCHED_PER_SITE = 5, 1000, 11
MANY_IMAGES, FEW_IMAGES, MOST_LATENTS_FOR_MANY = 200, 20, 400
FADED_TO = 0.2
DRAWS_PER_TEMPERATURE = 10
# Draws are only kept, and not worked on all at once, so they may fill this many chunks.
CHUNKS_OF_DRAWS = 8
MOST_VALUES_OF_ONE_IMAGE = 2**26


class AuditSettings(Settings):
    """`images` defaults to 200 for a small linear decoder, and to 20 where each gradient costs far more."""

    refine: bool = False
    images: int | None = Field(default=None, ge=GROUPS, le=10_000)
    draws: int = Field(default=300, ge=4, le=20_000)
    chains: int = Field(default=4, ge=2, le=64)
    nuts_images: int = Field(default=2, ge=0, le=GROUPS)
    seed: int = Field(default=0, ge=0)


class Examined(NamedTuple):
    """A batch's `figures`, each (N,), and its agreement by site. `kept` has the chains of the images for NUTS."""

    figures: dict[str, Tensor]
    agreements: dict[str, Agreement]
    kept: Draws


def audit_guide(probe: Probe, settings: AuditSettings) -> xr.Dataset:
    """Every diagnostic, by contrast group and for corrupted images, with a verdict for each group."""
    target = Target(probe.vae, probe.x[:1], purpose="The audit's HMC")
    size = _images_at_once(target, settings)
    is_cheap = probe.filters is not None and target.size <= MOST_LATENTS_FOR_MANY
    count = min(settings.images or (MANY_IMAGES if is_cheap else FEW_IMAGES), len(probe.x))
    x, groups = _images(probe, count)
    units = probe.informative if len(probe.informative) else torch.arange(probe.vae.architecture.units)
    for_nuts = torch.isin(torch.arange(len(x)), spread_rows(count, settings.nuts_images + 2)[1:-1])
    with seeded(settings.seed), torch.no_grad():
        chunks = torch.arange(len(x)).tensor_split(-(-len(x) // size))
        progress = progress_bar(chunks, "sampling", unit=" batches", delay=2, leave=False, disable=None)
        found = _join([_examine(target.on(x[rows]), units, for_nuts[rows], settings) for rows in progress])
        nuts = _against_nuts(target.on(x[for_nuts]), found.kept, units, settings) if for_nuts.any() else {}
        simulated = simulation_based_calibration(target, units, settings.refine)
    rows = tuple(groups.values())
    result = xr.Dataset(_figures_by_group(found.figures, x, rows), {"group": list(groups)})
    for site, of_site in found.agreements.items():
        result = result.assign(_agreement_by_group(site, of_site, rows))
    result = result.merge(simulated).assign(nuts)
    result.attrs["global_sites"] = ", ".join(target.program.held)
    return result.assign(verdict=labelled(judge(result), "verdict", "group"))


def _images_at_once(target: Target, settings: AuditSettings) -> int:
    drawn = settings.chains * settings.draws * target.size
    if drawn > MOST_VALUES_OF_ONE_IMAGE:
        raise UsageError(
            f"chains × draws × latents is limited to {MOST_VALUES_OF_ONE_IMAGE:,}, and here it is {drawn:,}."
        )
    fitted = target.size if settings.refine else min(target.size, MOST_LATENTS_WORTH_FITTING)
    kept = max(drawn, GUIDE_DRAWS * target.size, fitted**2) // CHUNKS_OF_DRAWS
    return chunk_size(max(kept, settings.chains * target.x[0].numel()))


def _images(probe: Probe, count: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Test images at even quantiles of contrast, then corrupted ones; and the rows of each group."""
    x = probe.x[probe.contrast.argsort()[((torch.arange(count) + 0.5) * len(probe.x) / count).long()]]
    groups = {f"contrast {n}": rows for n, rows in enumerate(equal_groups(torch.arange(count), GROUPS), 1)}
    clear = spread(x[count // 2 :], max(2, count // 10))
    corrupted = {
        "faded": probe.blank + FADED_TO * (clear - probe.blank),
        "blurred": blur(clear, max(1, x.shape[-1] / 16)),
        "noisy": add_noise(clear, float(clear.std())),
    }
    for number, name in enumerate(CORRUPTED):
        groups[name] = count + number * len(clear) + torch.arange(len(clear))
    return torch.cat([x, *(corrupted[name] for name in CORRUPTED)]), groups


def _examine(target: Target, units: Tensor, for_nuts: Tensor, settings: AuditSettings) -> Examined:
    if settings.refine:
        posterior = Whitened(target, fit_gaussian(target))
        claimed, weights = posterior.latents(posterior.draw(GUIDE_DRAWS)), refined_weights(posterior, GUIDE_DRAWS)
    else:
        posterior = Whitened.fitted(target)
        claimed, weights = guide_draws(target.program, GUIDE_DRAWS), guide_weights(target.program, GUIDE_DRAWS)
    chains = sample_hmc(posterior, settings.chains, settings.draws)
    pooled = {name: values.flatten(0, 1) for name, values in chains.latents.items()}
    true, claimed = audited(pooled, units), audited(claimed, units)
    r_hat, ess = _convergence(true, chains)
    evidence = anneal(posterior, max(2, settings.draws // DRAWS_PER_TEMPERATURE), 2 * settings.chains)
    figures = {
        "r_hat": r_hat,
        "ess": ess,
        "log_likelihood": evidence.log_likelihood.cpu(),
        "error": evidence.error.cpu(),
        "elbo": weights.mean(0).cpu(),
        "pareto_k": pareto_k(weights),
    }
    agreements = {name: agreement(claimed[name], true[name]) for name in true}
    return Examined(figures, agreements, {name: values[:, for_nuts] for name, values in pooled.items()})


def _convergence(true: Draws, chains: Chains) -> tuple[Tensor, Tensor]:
    """Each image's worst R-hat and least ESS, over the log density and a few numbers of each site."""
    watched = [values[..., spread_rows(values.shape[-1], WATCHED_PER_SITE)] for values in true.values()]
    by_chain = torch.cat(watched, -1).unflatten(0, chains.log_density.shape[:2])
    r_hat, ess = convergence(torch.cat([by_chain, chains.log_density[..., None]], -1))
    return r_hat.amax(1), ess.amin(1)


def _join(parts: list[Examined]) -> Examined:
    first = parts[0]
    return Examined(
        {name: torch.cat([part.figures[name] for part in parts]) for name in first.figures},
        {
            site: Agreement(*map(torch.cat, zip(*(part.agreements[site] for part in parts))))
            for site in first.agreements
        },
        {site: torch.cat([part.kept[site] for part in parts], 1) for site in first.kept},
    )


def _figures_by_group(figures: dict[str, Tensor], x: Tensor, groups: tuple[Tensor, ...]) -> dict[str, xr.Variable]:
    averaged = {
        "converged": ("share of images converged", has_converged(figures["r_hat"], figures["ess"]).float()),
        "log_likelihood": ("log p(x)", figures["log_likelihood"]),
        "log_likelihood_error": ("error of one image's log p(x)", figures["error"]),
        "elbo_gap": ("log p(x) − ELBO", figures["log_likelihood"] - figures["elbo"]),
        "group_contrast": ("contrast", contrast(x)),
    }
    return {
        **{name: labelled(group_means(values, groups), label, "group") for name, (label, values) in averaged.items()},
        "pareto_k": labelled([figures["pareto_k"][rows].median() for rows in groups], "median Pareto k̂", "group"),
        "r_hat": labelled(figures["r_hat"], "worst R-hat of an image", "image"),
        "ess": labelled(figures["ess"], "least effective sample size of an image", "image"),
        "image_log_likelihood": labelled(figures["log_likelihood"], "log p(x)", "image"),
    }


def _agreement_by_group(site: str, found: Agreement, groups: tuple[Tensor, ...]) -> dict[str, xr.Variable]:
    figures = {
        "coverage_90": ("true mass in the guide's 90% interval", [found.coverage_90[rows].mean() for rows in groups]),
        "coverage_50": ("true mass in the guide's 50% interval", [found.coverage_50[rows].mean() for rows in groups]),
        "sd_ratio": ("median guide sd / true sd", [found.sd_ratio[rows].quantile(0.5) for rows in groups]),
        "mean_error": (
            "rms error of the mean, in true sds",
            [found.mean_error[rows].square().mean().sqrt() for rows in groups],
        ),
    }
    return {
        f"{site}_{name}": labelled(values, f"{site}: {label}", "group") for name, (label, values) in figures.items()
    }


def _against_nuts(target: Target, ours: Draws, units: Tensor, settings: AuditSettings) -> dict[str, xr.Variable]:
    """For the site on which the two samplers differ most."""
    theirs = audited(sample_nuts(target.program, ours, max(4, settings.draws // 2)), units)
    found = [agreement(values, theirs[name]) for name, values in audited(ours, units).items()]
    ratios = torch.stack([each.sd_ratio.quantile(0.5) for each in found])
    errors = torch.stack([each.mean_error.square().mean().sqrt() for each in found])
    return {
        "nuts_sd_ratio": labelled(ratios[ratios.log().abs().argmax()], "median HMC sd / NUTS sd"),
        "nuts_mean_error": labelled(errors.max(), "rms gap between HMC's and NUTS's means, in sds"),
    }
