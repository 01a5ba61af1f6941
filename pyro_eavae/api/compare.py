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
from pyro_eavae.diagnostics.ppc import MISSES, check_run
from pyro_eavae.diagnostics.ranking import Estimates, estimate_evidence, held_out_batch, held_out_groups
from pyro_eavae.diagnostics.variants import find_variants, label_seeds, runs_of, why_incomparable
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.files import FAILURES, WriteError, digest, holds_run, write_atomically
from pyro_eavae.infer.guide_check import check_guide
from pyro_eavae.report.compare import comparison_report
from pyro_eavae.report.page import Report, report_folder
from pyro_eavae.report.subjects import guide_check_of
from pyro_eavae.results import standard_error
from pyro_eavae.runs.run import Run, load, load_shared_data
from pyro_eavae.settings import Settings

log = logging.getLogger(__name__)

Runs = Run | str | Path | Sequence[Run | str | Path]
MOST_IMAGES, FEWEST_IMAGES, VALUES_COMPARED = 500, 32, 2**17
MOST_REFINED_IMAGES = 100  # where a guide is not accurate, each observation costs a hundred times as much
CHECKED_SHARE, REPLICATES = 0.2, 100  # of the predictive checks
MEASUREMENTS = ".comparison.json"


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
    device: str = "auto",
    root: str | Path | None = None,
    overwrite: bool = False,
    figure_format: str = "svg",
) -> Report:
    """Rank variants of a model by held-out log p(x), allowing for the luck of the test set and of the seeds.

    Related observations, such as one patient's, count as one. A run that failed or stopped is named, and not ranked.
    A saved run keeps its measurements in its folder, so comparing it again costs little.

    Parameters
    ----------
    runs : dict, or list of Run or of folders
        A dictionary, such as `sweep` returns, gives each variant's name and its runs. In a list, runs are seeds of one
        variant if they differ in nothing else, and hold no code of yours. A sweep's folder stands for all its runs.
    out : str or Path, optional
        A folder for the page. By default no page is written.
    images : int, optional
        How many test observations to use. The default is 500, or fewer if they are large or a guide needs refining.
    temperatures : int, default 20
        Annealing steps for log p(x), where the guide alone does not give it reliably.
    seed : int, default 0
        Of the estimates' random numbers.
    device : str, default "auto"
        Where runs that are given as folders are measured. A `Run` stays where it is.
    root : str or Path, optional
        Where the runs' data now lies, as for `Run.load_data`.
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
    failures: dict[str, str] = dict(getattr(runs, "failures", {}))
    given = runs if isinstance(runs, Mapping) else {"": runs}
    opened = {str(name): _opened(each, device, failures) for name, each in given.items()}
    every = [run for each in opened.values() for run in each]
    if failures and not every:
        raise EavaeError(next(iter(failures.values())))
    load_shared_data(every, root)
    for run in every:
        if reason := why_incomparable(first := every[0], run):
            raise UsageError(f"{first.path or first.name} and {run.path or run.name} cannot be compared: {reason}.")
    if isinstance(runs, Mapping):
        variants = {name: label_seeds(name, each) for name, each in opened.items() if each}
    else:
        variants = find_variants(opened[""])
    by_label = runs_of(variants)
    count = _usual_count(every) if images is None else images
    settings = CompareSettings.checked(images=count, temperatures=temperatures, seed=seed)
    # A sweep's page follows its sweep, so there it may be replaced when variants or seeds are added.
    is_sweep = out and all(run.path and run.path.resolve().parent == Path(out).resolve() for run in every)
    models = None if is_sweep else {label: run.vae for label, run in by_label.items()}
    origin = ["compare", images, temperatures, seed, models]
    with report_folder(out, origin, overwrite, figure_format=figure_format) as outputs:
        rows, estimates = [], {}
        for name, seeds in variants.items():
            for label, run in seeds.items():
                estimates[label], numbers = _measured(label, run, settings)
                path = str(run.path) if run.path else None
                rows.append({"name": name, "seed": run.settings.plan.seed, **numbers, "path": path})
        report = comparison_report(variants, failures | estimates, pd.DataFrame(rows))
        report.write(out, outputs, figure_format=figure_format)
    return report


def _opened(given: Runs, device: str, failures: dict[str, str]) -> list[Run]:
    """A sweep's run that failed, or that cannot be opened, goes into `failures` with the reason."""
    if isinstance(given, Run):
        return [given]
    if not isinstance(given, str | Path):
        return [run for item in given for run in _opened(item, device, failures)]
    folder, runs = Path(given), []
    if holds_run(folder) or not (inside := sorted(filter(holds_run, folder.glob("[!.]*")))):
        return [load(folder, device)]
    if (folder / FAILURES).is_file():
        failures |= json.loads((folder / FAILURES).read_bytes())
    for path in (path for path in inside if path.name not in failures):
        try:
            runs.append(load(path, device))
        except EavaeError as error:
            failures[path.name] = str(error)
    return runs


def _usual_count(runs: Sequence[Run]) -> int:
    are_accurate = all(run.vae.queries.guide_is_accurate for run in runs)
    by_size = max(FEWEST_IMAGES, VALUES_COMPARED // math.prod(runs[0].load_data().shape))
    return min(by_size, MOST_IMAGES if are_accurate else MOST_REFINED_IMAGES)


def _measured(label: str, run: Run, settings: CompareSettings) -> tuple[Estimates, dict[str, float]]:
    """What `_measure` gives, from the run's folder if it was measured before."""
    batch, groups = held_out_batch(run, settings.images), held_out_groups(run, settings.images)
    known = [run.settings.is_finished, run.vae.architecture, batch.values, batch.keywords, groups]
    key = digest([__version__, settings, run.vae.queries.fingerprint(), *known])
    if run.path:
        with suppress(OSError, ValueError, KeyError, TypeError):
            estimates, row = json.loads((run.path / MEASUREMENTS).read_bytes())[key]
            return estimates, row
    log.info("%s: log p(x), predictive checks and coverage.", label)
    measured = _measure(run, settings)
    if run.path:
        with suppress(WriteError):  # a folder that is read-only is measured each time
            write_atomically(run.path / MEASUREMENTS, json.dumps({key: measured}))
    return measured


def _measure(run: Run, settings: CompareSettings) -> tuple[Estimates, dict[str, float]]:
    """The run's estimates, and its row of the table."""
    estimates = estimate_evidence(run, settings.images, settings.temperatures, settings.seed)
    if isinstance(estimates, str):
        return estimates, {"log_likelihood": math.nan}
    log_likelihood, _, elbo = torch.tensor(estimates)
    row = {
        "log_likelihood": float(log_likelihood.mean()),
        "log_likelihood_error": float(standard_error(log_likelihood, held_out_groups(run, settings.images))),
        "elbo_gap": float((log_likelihood - elbo).mean()),
    }
    few = min(len(elbo), max(FEWEST_IMAGES, round(CHECKED_SHARE * len(elbo))))
    for name in ("prior", "posterior"):
        verdicts = check_run(run, few, settings.seed, REPLICATES, name == "posterior")["verdict"]
        row[f"{name}_misses"] = int(verdicts.isin(MISSES).sum())
    check = guide_check_of(run) or check_guide(run.vae, held_out_batch(run, few))
    return estimates, row | {f"{site}_coverage": share for site, share in check.coverage.items()}
