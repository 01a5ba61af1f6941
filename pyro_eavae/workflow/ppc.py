"""`ppc`: predictive checks of some runs side by side, and their ranking."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from pydantic import Field
from torch import Tensor

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.analysis.inference_data import save_netcdf, to_arviz
from pyro_eavae.checks.advice import with_advice
from pyro_eavae.checks.empty_dimensions import count_empty, unearned
from pyro_eavae.checks.evidence import Evidence, evidence
from pyro_eavae.checks.predictive import predictive_check
from pyro_eavae.checks.ranking import rank
from pyro_eavae.checks.statistics import OwnStatistics, by_name
from pyro_eavae.data.images import spread
from pyro_eavae.devices import keep_freed_memory, seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.target import CannotApply
from pyro_eavae.report.page import Report, check_report_folder, file_name
from pyro_eavae.report.ppc import League, ppc_report
from pyro_eavae.runs.comparison import are_comparable
from pyro_eavae.runs.run import Run
from pyro_eavae.runs.variants import Variant, find_variants
from pyro_eavae.settings import Settings

log = logging.getLogger(__name__)

MOST_IMAGES, FEWEST_IMAGES, PIXELS_CHECKED = 200, 16, 2**18
TEMPERATURES = 20
MOST_SAVED_IMAGES, PIXELS_SAVED, SAVED_DRAWS = 16, 2**15, 100


class PpcSettings(Settings):
    images: int | None = Field(default=None, ge=2, le=10_000)
    replicates: int = Field(default=200, ge=2, le=10_000)
    temperatures: int | None = Field(default=None, ge=1, le=100_000)
    seed: int = Field(default=0, ge=0)


def ppc(
    runs: Run | Sequence[Run], out: str | Path | None = None, *, statistics: OwnStatistics = None, **options: Any
) -> Report:
    """Prior and posterior predictive checks on test images, and a ranking by log p(x).

    `statistics` adds your own, as {name: function}. Each takes a set of images, a tensor (N, C, H, W), and returns one
    number, or one for each image. The options are `images`, `replicates`, `temperatures` and `seed`.
    `out` also gets one NetCDF file per run.
    """
    settings, own = PpcSettings.checked(**options), by_name(statistics)
    variants = find_variants([runs] if isinstance(runs, Run) else runs)
    subjects = {label: run for variant in variants for label, run in variant.runs.items()}
    if not subjects:
        raise UsageError("Give at least one run.")
    files = _netcdf_names(list(subjects))
    check_report_folder(out, files.values())
    keep_freed_memory()
    checks: dict[str, dict[str, xr.Dataset]] = {"prior": {}, "posterior": {}}
    estimates, empties, unranked = {}, {}, []
    for label, run in subjects.items():
        log.info("%s: predictive checks and log p(x).", label)
        vae, x = run.vae, _test_images(run, settings)
        empties[label] = count_empty(run.load_data()) if vae.pixels.measure == "density" else 0
        for name, results in checks.items():
            with seeded(settings.seed):
                result = predictive_check(vae, x, settings.replicates, name == "posterior", own)
            result = with_advice(result, vae, name == "posterior", empties[label])
            results[label] = result.assign(noise_level=labelled(vae.noise_level, "noise level σ"))
        try:
            estimates[label] = evidence(vae, x, settings.temperatures or TEMPERATURES, seed=settings.seed)
        except CannotApply as reason:
            unranked.append(f"{label} is not ranked: {reason}")
        if out is not None:
            few = spread(x, max(1, min(MOST_SAVED_IMAGES, PIXELS_SAVED // x[0].numel())))
            save_netcdf(to_arviz(vae, few, SAVED_DRAWS, settings.seed), Path(out, files[label]))
    estimated = [variant for variant in variants if variant.runs.keys() <= estimates.keys()]
    leagues = [_ranked(rivals, estimates, empties) for rivals in _comparable_sets(estimated)]
    report = ppc_report(subjects, checks, leagues, settings.model_dump())
    report.summary += unranked
    if out is not None:
        report.save(out)
    return report


def _test_images(run: Run, settings: PpcSettings) -> Tensor:
    test = run.load_data().test
    return spread(test, settings.images or min(MOST_IMAGES, max(FEWEST_IMAGES, PIXELS_CHECKED // test[0].numel())))


def _netcdf_names(labels: Sequence[str]) -> dict[str, str]:
    """Labels that differ only in their punctuation, or past a name's length, are numbered."""
    names = [file_name(label) for label in labels]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    return {label: f"{name}.nc" for label, name in zip(labels, names)}


def _comparable_sets(variants: Sequence[Variant]) -> list[list[Variant]]:
    """Runs are ranked only against those with the same test images and the same kind of likelihood."""
    sets: list[list[Variant]] = []
    for variant in variants:
        rivals = next((rivals for rivals in sets if are_comparable(variant.first, rivals[0].first)), None)
        if rivals is None:
            sets.append([variant])
        else:
            rivals.append(variant)
    return sets


def _ranked(variants: Sequence[Variant], estimates: dict[str, Evidence], empties: dict[str, int]) -> League:
    """By the part of log p(x) that lies in the directions which the images fill."""
    first = variants[0].first
    pixels, measure = first.load_data().test[0].numel(), first.vae.pixels.measure
    empty = empties[next(iter(variants[0].runs))]
    quantity = "log pseudo-likelihood" if measure == "pseudo-likelihood" else "log p(x)"
    whole, earned, doubts = {}, {}, {}
    for variant in variants:
        nats, doubt = torch.tensor([unearned(run.vae, empty) for run in variant.runs.values()]).T
        values, errors = (torch.stack(each) for each in zip(*(estimates[label] for label in variant.runs)))
        whole[variant.label], earned[variant.label] = values, values - nats[:, None]
        doubts[variant.label] = float(_shortfall(errors).mean() - doubt.mean())
    result = rank(earned, quantity, pixels, doubts)
    if empty:
        whole_means = [float(whole[label].mean()) for label in result["run"].values]
        result = result.assign(
            earned=labelled(result["log_likelihood"], f"of which in the {pixels - empty} filled dimensions", "run"),
            log_likelihood=labelled(whole_means, f"{quantity}, nats per image", "run"),
        )
    return League(result, quantity, pixels, empty)


def _shortfall(error: Tensor) -> Tensor:
    """How far annealing errs low. That is half its variance, and its error² is the variance plus that squared."""
    return (1 + error.square()).sqrt() - 1
