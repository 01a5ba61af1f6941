"""The audit: is the guide the right size, measured against the model's true posterior?"""

from typing import NamedTuple

import torch
import xarray as xr
from pydantic import Field
from torch import Tensor
from tqdm.auto import tqdm

from pyro_eavae.analysis.arrays import equal_groups, group_means, labelled
from pyro_eavae.analysis.inference_data import convergence
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.checks.calibration import RANK_BINS, Agreement, agreement, rank_histogram, uniformity
from pyro_eavae.checks.evidence import importance_weights, log_likelihood, pareto_k
from pyro_eavae.checks.hmc import sample_hmc, sample_nuts
from pyro_eavae.checks.target import Target
from pyro_eavae.checks.verdict import CORRUPTED, has_converged, judge
from pyro_eavae.data.corruptions import add_noise, blur
from pyro_eavae.data.images import batches, contrast, spread, spread_rows
from pyro_eavae.devices import seeded
from pyro_eavae.models.draws import guide_draws, replicate
from pyro_eavae.settings import Settings

GROUPS, GUIDE_DRAWS, WATCHED_UNITS, SIMULATIONS = 5, 1000, 12, 500


class AuditSettings(Settings):
    """`images` defaults to 200 for a small linear decoder, and to 20 where each gradient costs far more."""

    images: int | None = Field(default=None, ge=GROUPS, le=10_000)
    draws: int = Field(default=600, ge=4, le=20_000)
    chains: int = Field(default=4, ge=2, le=64)
    nuts_images: int = Field(default=2, ge=0, le=GROUPS)
    seed: int = Field(default=0, ge=0)


class Examined(NamedTuple):
    """Per image. The columns of `agreement` are the audited units of z, and then s."""

    agreement: Agreement
    r_hat: Tensor
    ess: Tensor
    true_mean: Tensor
    true_sd: Tensor
    log_likelihood: Tensor
    elbo: Tensor
    pareto_k: Tensor


def audit_guide(probe: Probe, settings: AuditSettings) -> xr.Dataset:
    """Every diagnostic, by contrast group and for corrupted images, with a verdict for each group."""
    vae, scaled = probe.vae, probe.vae.scale_prior is not None
    count = settings.images or (200 if probe.filters is not None and vae.architecture.latents <= 400 else 20)
    x, groups = _images(probe, count)
    units = probe.informative if len(probe.informative) else torch.arange(vae.architecture.units)
    columns = torch.cat([units, torch.tensor([vae.architecture.units])]) if scaled else units
    chunk = max(1, min(2**25 // (settings.chains * settings.draws * vae.architecture.latents), 2**17 // x[0].numel()))
    with seeded(settings.seed):
        chunks = tqdm(x.tensor_split(-(-len(x) // chunk)), "sampling", unit=" batches", delay=2, leave=False)
        found = _join([_examine(Target(vae, batch), columns, settings) for batch in chunks])
        nuts = _against_nuts(
            probe, x, spread_rows(count, settings.nuts_images + 2)[1:-1] % len(x), columns, found, settings
        )
        simulated = _simulation_based_calibration(probe, units)
    rows = tuple(groups.values())
    by_group = {
        "converged": ("share of images converged", has_converged(found.r_hat, found.ess).float()),
        "log_likelihood": ("log p(x)", found.log_likelihood),
        "elbo_gap": ("log p(x) − ELBO", found.log_likelihood - found.elbo),
        "group_contrast": ("contrast", contrast(x)),
    }
    result = xr.Dataset(
        {name: labelled(group_means(values, rows), label, "group") for name, (label, values) in by_group.items()},
        {"group": list(groups)},
    )
    result["pareto_k"] = labelled([found.pareto_k[part].median() for part in rows], "median Pareto k̂", "group")
    for site, place in {"z": slice(len(units)), **({"s": slice(-1, None)} if scaled else {})}.items():
        result = result.assign(_by_group(site, Agreement(*(values[:, place] for values in found.agreement)), rows))
    result = (
        result.merge(simulated)
        .assign(nuts)
        .assign(
            r_hat=labelled(found.r_hat, "worst R-hat of an image", "image"),
            ess=labelled(found.ess, "least effective sample size of an image", "image"),
            image_log_likelihood=labelled(found.log_likelihood, "log p(x)", "image"),
        )
    )
    return result.assign(verdict=labelled(judge(result), "verdict", "group"))


def _images(probe: Probe, count: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Test images at even quantiles of contrast, then corrupted ones; and the rows of each group."""
    count = min(count, len(probe.x))
    x = probe.x[probe.contrast.argsort()[((torch.arange(count) + 0.5) * len(probe.x) / count).long()]]
    groups = {f"contrast {n}": rows for n, rows in enumerate(equal_groups(torch.arange(count), GROUPS), 1)}
    clear = spread(x[count // 2 :], max(2, count // 10))
    corrupted = [blur(clear, max(1, x.shape[-1] / 16)), add_noise(clear, float(clear.std()))]
    for number, name in enumerate(CORRUPTED):
        groups[name] = count + number * len(clear) + torch.arange(len(clear))
    return torch.cat([x, *corrupted]), groups


def _examine(target: Target, columns: Tensor, settings: AuditSettings) -> Examined:
    few_latents = target.vae.architecture.latents <= 32
    chains = sample_hmc(target, settings.chains, settings.draws, leaps=6 if few_latents else 16)
    positions = chains.positions.cpu()[..., columns]
    watched = positions[..., spread_rows(len(columns), WATCHED_UNITS)]  # the last column, s, is among them
    r_hat, ess = convergence(torch.cat([watched, chains.log_density.cpu()[..., None]], -1))
    reference, guide = positions.flatten(0, 1), target.from_guide(GUIDE_DRAWS).cpu()[..., columns]
    true_mean, true_sd = reference.mean(0), reference.std(0)
    if target.scaled:
        reference[..., -1].exp_()
        guide[..., -1].exp_()
    weights = importance_weights(target, GUIDE_DRAWS).cpu()
    temperatures = max(2, settings.draws // (20 if few_latents else 6))
    evidence = log_likelihood(target.vae, target.x, temperatures, seed=settings.seed).cpu()
    return Examined(
        agreement(guide, reference),
        r_hat.amax(1),
        ess.amin(1),
        true_mean,
        true_sd,
        evidence,
        weights.mean(0),
        pareto_k(weights),
    )


def _join(parts: list[Examined]) -> Examined:
    agreements, *others = zip(*parts)
    return Examined(Agreement(*map(torch.cat, zip(*agreements))), *map(torch.cat, others))


def _by_group(site: str, found: Agreement, groups: tuple[Tensor, ...]) -> dict[str, xr.Variable]:
    figures = {
        "coverage_90": ("true mass in the guide's 90% interval", [found.coverage_90[rows].mean() for rows in groups]),
        "coverage_50": ("true mass in the guide's 50% interval", [found.coverage_50[rows].mean() for rows in groups]),
        "sd_ratio": ("median guide sd / true sd", [found.sd_ratio[rows].median() for rows in groups]),
        "mean_error": (
            "rms error of the mean, in true sds",
            [found.mean_error[rows].square().mean().sqrt() for rows in groups],
        ),
    }
    return {
        f"{site}_{name}": labelled(values, f"{site}: {label}", "group") for name, (label, values) in figures.items()
    }


def _against_nuts(
    probe: Probe, x: Tensor, rows: Tensor, columns: Tensor, found: Examined, settings: AuditSettings
) -> dict[str, xr.Variable]:
    if not len(rows):
        return {}
    draws = sample_nuts(Target(probe.vae, x[rows]), max(4, settings.draws // 2)).cpu()[..., columns]
    error = (found.true_mean[rows] - draws.mean(0)) / draws.std(0)
    return {
        "nuts_sd_ratio": labelled((found.true_sd[rows] / draws.std(0)).median(), "median HMC sd / NUTS sd"),
        "nuts_mean_error": labelled(error.square().mean().sqrt(), "rms gap between HMC's and NUTS's means, in sds"),
    }


def _simulation_based_calibration(probe: Probe, units: Tensor) -> xr.Dataset:
    """Draw latents and an image from the model, and rank those latents among the guide's draws for that image."""
    vae, histograms = probe.vae, []
    blanks = probe.x[:1].expand(SIMULATIONS, -1, -1, -1)
    for blank in batches(blanks, 50):
        truth = {name: value[0] for name, value in replicate(vae, blank, 1).items()}
        x = torch.bernoulli(truth["x"]) if vae.architecture.likelihood == "bernoulli" else truth["x"]
        guide = guide_draws(vae, x, 10 * RANK_BINS - 1)
        guide["z"], truth["z"] = guide["z"][..., units], truth["z"][..., units]
        histograms.append(torch.stack([rank_histogram(guide[site], truth[site]) for site in guide]))
    ranks = torch.stack(histograms).mean(0)
    p_values = {
        f"{site}_rank_p": labelled(uniformity(histogram, SIMULATIONS), f"{site}: p-value of uniform ranks")
        for site, histogram in zip(guide, ranks)
    }
    return xr.Dataset(
        {"ranks": labelled(ranks, "frequency / uniform", "latent", "rank"), **p_values},
        {
            "latent": list(guide),
            "rank": labelled(
                (torch.arange(RANK_BINS) + 0.5) / RANK_BINS, "rank of the truth among guide draws", "rank"
            ),
        },
    )
