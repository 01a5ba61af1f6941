"""`compare`: which of several models is better, by how much, and how surely."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd
import torch
from pydantic import Field

from pyro_eavae import __version__
from pyro_eavae.batching import subsample_rows
from pyro_eavae.devices import seeded
from pyro_eavae.diagnostics.ppc import MISSES, predictive_check
from pyro_eavae.diagnostics.ranking import Evidence, estimate_evidence, held_out_batch
from pyro_eavae.diagnostics.variants import Variant, find_variants, named_variant, runs_of, why_incomparable
from pyro_eavae.errors import UsageError
from pyro_eavae.files import WriteError, digest, holds_run, write_atomically
from pyro_eavae.infer.guide_check import check_guide
from pyro_eavae.observations import Observations
from pyro_eavae.report.compare import comparison_report
from pyro_eavae.report.page import Report, report_folder
from pyro_eavae.results import standard_error
from pyro_eavae.runs.run import Run, load, load_shared_data
from pyro_eavae.settings import Settings

log = logging.getLogger(__name__)

Runs = Run | str | Path | Sequence[Run | str | Path]
MOST_IMAGES, FEWEST_IMAGES, VALUES_COMPARED = 500, 32, 2**17
MOST_REFINED_IMAGES = 100  # where a guide is not accurate, each observation costs a hundred times as much
CHECKED_SHARE, REPLICATES = 0.2, 100  # of the predictive checks
SAVED_FIGURES = ".comparison.json"


class CompareSettings(Settings):
    images: int = Field(ge=2, le=10_000)
    temperatures: int = Field(default=20, ge=1, le=100_000)
    seed: int = Field(default=0, ge=0)


def compare(
    runs: Runs | Mapping[str, Runs],
    out: str | Path | None = None,
    *,
    images: int | None = None,
    temperatures: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    figure_format: str = "svg",
) -> Report:
    """Rank variants of a model by held-out log p(x), allowing for the luck of the test set and of the seeds.

    A saved run keeps its figures in its folder, so comparing it again costs little.

    Parameters
    ----------
    runs : dict, or list of Run or of folders
        A dictionary, such as `sweep` returns, gives each variant's name and its runs. In a list, runs are seeds of one
        variant if they differ in nothing else. A sweep's folder stands for all the runs in it.
    out : str or Path, optional
        A folder for the page. By default no page is written.
    images : int, optional
        How many test observations to use. The default is 500, or fewer if they are large or a guide needs refining.
    temperatures : int, default 20
        Annealing steps for log p(x), where the guide alone does not give it reliably.
    seed : int, default 0
        Of the estimates' random numbers.
    overwrite : bool, default False
        Whether to replace another report in `out`.
    figure_format : {"svg", "pdf", "png"}, default "svg"
        Of the files in `figures/`.

    Returns
    -------
    Report
        `print(report)` gives the finding. `report.table` is a DataFrame with one row for each run: `name`, `seed`,
        `log_likelihood`, `log_likelihood_error`, `elbo_gap`, `prior_misses`, `posterior_misses`, `z_coverage`,
        `s_coverage` and `path`. `report["ranking"].results["all runs"]` has one entry for each variant.

    Raises
    ------
    UsageError
        If the runs differ in their data or in the units of their likelihoods.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> runs = ea.sweep(data, {"gamma": dict(model="gamma-laplace")}, seeds=2, jobs=1, steps=20, out="runs")
    >>> ea.compare(runs, images=8).table[["name", "seed"]].values.tolist()
    [['gamma', 0], ['gamma', 1]]
    """
    variants = _comparable_variants(runs)
    by_label = runs_of(variants)
    count = _usual_count(list(by_label.values())) if images is None else images
    settings = CompareSettings.checked(images=count, temperatures=temperatures, seed=seed)
    # A sweep's page follows its sweep, so there it may be replaced when variants or seeds are added.
    is_sweep = out and all(run.path and run.path.resolve().parent == Path(out).resolve() for run in by_label.values())
    models = None if is_sweep else {label: run.vae for label, run in by_label.items()}
    origin = ["compare", images, temperatures, seed, models]
    with report_folder(out, origin, overwrite, figure_format=figure_format) as outputs:
        rows, evidence = [], {}
        for variant in variants:
            for label, run in variant.runs.items():
                evidence[label], figures = _figures(label, run, settings)
                path = str(run.path) if run.path else None
                rows.append({"name": variant.label, "seed": run.settings.plan.seed, **figures, "path": path})
        report = comparison_report(variants, evidence, pd.DataFrame(rows))
        report.write(out, outputs, figure_format=figure_format)
    return report


def run_folders(folder: Path) -> list[Path]:
    """The runs in a sweep's folder, or else the folder itself."""
    inside = [] if holds_run(folder) else sorted(filter(holds_run, folder.glob("[!.]*")))
    return inside or [folder]


def _comparable_variants(given: Runs | Mapping[str, Runs]) -> list[Variant]:
    groups = {name: _opened(runs) for name, runs in (given.items() if isinstance(given, Mapping) else [("", given)])}
    runs = [run for group in groups.values() for run in group]
    load_shared_data(runs)
    for run in runs:
        if reason := why_incomparable(runs[0], run):
            raise UsageError(f"{runs[0].path or runs[0].name} and {run.path or run.name} cannot be compared: {reason}.")
    if isinstance(given, Mapping):
        return [named_variant(str(name), group) for name, group in groups.items()]
    return find_variants(runs)


def _opened(given: Runs) -> list[Run]:
    if isinstance(given, Run):
        return [given]
    if isinstance(given, str | Path):
        return [load(folder) for folder in run_folders(Path(given))]
    return [run for item in given for run in _opened(item)]


def _usual_count(runs: Sequence[Run]) -> int:
    are_accurate = all(run.vae.guide_is_accurate for run in runs)
    by_size = max(FEWEST_IMAGES, VALUES_COMPARED // math.prod(runs[0].load_data().shape))
    return min(by_size, MOST_IMAGES if are_accurate else MOST_REFINED_IMAGES)


def _figures(label: str, run: Run, settings: CompareSettings) -> tuple[Evidence, dict[str, float]]:
    """What `_measure` gives, from the run's folder if it was measured before."""
    batch = held_out_batch(run, settings.images)
    key = digest([__version__, settings, run.vae, run.vae.architecture, batch.values, batch.keywords])
    if run.path:
        with suppress(OSError, ValueError, KeyError, TypeError):
            evidence, row = json.loads((run.path / SAVED_FIGURES).read_bytes())[key]
            return evidence, row
    log.info("%s: log p(x), predictive checks and coverage.", label)
    figures = _measure(run, batch, settings)
    if run.path:
        with suppress(WriteError):  # a folder that is read-only is measured each time
            write_atomically(run.path / SAVED_FIGURES, json.dumps({key: figures}))
    return figures


def _measure(run: Run, batch: Observations, settings: CompareSettings) -> tuple[Evidence, dict[str, float]]:
    """The run's evidence, and its row of the table."""
    evidence = estimate_evidence(run, batch, settings.temperatures, settings.seed)
    if isinstance(evidence, str):
        return evidence, {"log_likelihood": math.nan}
    log_likelihood, _, elbo = torch.tensor(evidence)
    row = {
        "log_likelihood": float(log_likelihood.mean()),
        "log_likelihood_error": float(standard_error(log_likelihood)),
        "elbo_gap": float((log_likelihood - elbo).mean()),
    }
    few = batch[subsample_rows(len(batch), max(FEWEST_IMAGES, round(CHECKED_SHARE * len(batch))))]
    for name in ("prior", "posterior"):
        with seeded(settings.seed):
            verdicts = predictive_check(run.vae, few, REPLICATES, name == "posterior")["verdict"]
        row[f"{name}_misses"] = int(verdicts.isin(MISSES).sum())
    check = run.settings.guide_check or check_guide(run.vae, few)
    return evidence, row | {f"{site}_coverage": share for site, share in check.coverage.items()}
