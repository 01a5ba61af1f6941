"""`ppc`: predictive checks of some runs side by side, and their ranking."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import xarray as xr
from pydantic import Field

from pyro_eavae.api.compare import CompareSettings
from pyro_eavae.batching import subsample, subsample_rows
from pyro_eavae.diagnostics.advice import with_advice
from pyro_eavae.diagnostics.null_space import null_space
from pyro_eavae.diagnostics.ppc import UserStatistics, by_name, check_hidden, check_run, user_statistics
from pyro_eavae.diagnostics.ranking import Estimates, estimate_evidence, held_out_batch
from pyro_eavae.diagnostics.variants import find_variants, runs_of, why_incomparable
from pyro_eavae.infer.arviz import NOT_FOR_LOO, arviz_groups
from pyro_eavae.report.compare import ranking_section
from pyro_eavae.report.page import Report, report_folder
from pyro_eavae.report.ppc import check_section, checks_in_words, hidden_section
from pyro_eavae.report.section import file_name
from pyro_eavae.report.subjects import describe, settings_of
from pyro_eavae.runs.run import Run

log = logging.getLogger(__name__)

MOST_IMAGES, FEWEST_IMAGES, VALUES_CHECKED = 200, 16, 2**18
MOST_SAVED_IMAGES, VALUES_SAVED, SAVED_DRAWS = 16, 2**15, 100


class PpcSettings(CompareSettings):
    replicates: int = Field(default=200, ge=2, le=10_000)
    refine: bool | None = None


def ppc(
    runs: Run | Sequence[Run],
    out: str | Path | None = None,
    *,
    statistics: UserStatistics = None,
    images: int | None = None,
    replicates: int = 200,
    temperatures: int = 20,
    refine: bool | None = None,
    seed: int = 0,
    overwrite: bool = False,
    figure_format: str = "svg",
) -> Report:
    """Check a model against its test data: do its error bars hold hidden values, and do its draws look real?

    The observations are those of each run's test split. The runs that have the first one's data and units are also
    ranked by held-out log p(x).

    Parameters
    ----------
    runs : Run or sequence of Run
        Finished runs.
    out : str or Path, optional
        A folder for the report, and for one NetCDF file of ArviZ's groups for each run.
    statistics : dict of callable, optional
        Your own statistics, by name. Each takes a set (N, ...), and returns one number, or one for each observation.
        A value that is missing is NaN, in the replicates too.
    images : int, optional
        How many test observations to check. The default is 200, or fewer of large ones.
    replicates : int, default 200
        How many times they are drawn again.
    temperatures : int, default 20
        Annealing steps for log p(x), where the guide alone does not give it reliably.
    refine : bool, optional
        As for `EAVAE.posterior`. By default, it refines wherever the guide was not shown to be right.
    seed : int, default 0
        Fixes the random numbers.
    overwrite : bool, default False
        Whether a different report in `out` may be replaced.
    figure_format : {"svg", "pdf", "png"}, default "svg"
        Of the files in `figures/`.

    Returns
    -------
    Report
        With the sections "hidden", "prior", "posterior" and "ranking".

    Raises
    ------
    UsageError
        If there is no run, an option is out of range, or a statistic returns another shape.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> run = ea.fit(ea.build("gamma-laplace", data, latents=9), data, steps=20, detector=False)
    >>> report = ea.ppc(run, images=8, replicates=20, temperatures=2)
    >>> report["prior"].results[run.name]["verdict"].dims
    ('statistic',)
    """
    variants, of_user = find_variants(runs), by_name(statistics)
    subjects = runs_of(variants)
    first_label, first = next(iter(subjects.items()))
    if images is None:
        largest = max(math.prod(run.load_data().shape) for run in subjects.values())
        images = min(MOST_IMAGES, max(FEWEST_IMAGES, VALUES_CHECKED // largest))
    settings = PpcSettings.checked(
        images=images, replicates=replicates, temperatures=temperatures, refine=refine, seed=seed
    )
    count, refine, names = settings.images, settings.refine, _netcdf_names(list(subjects))
    of_test = user_statistics(of_user, held_out_batch(first, count).values[None])  # to tell them apart
    origin = ["ppc", [run.vae for run in subjects.values()], settings, of_test]
    with report_folder(out, origin, overwrite, names.values(), figure_format=figure_format) as outputs:
        prior, posterior = check_section("prior"), check_section("posterior")
        estimates: dict[str, Estimates] = {}
        for label, run in subjects.items():
            log.info("%s: predictive checks and log p(x).", label)
            null_size = len(null_space(run.load_data())) if run.vae.queries.measure == "density" else 0
            for check, is_posterior in ((prior, False), (posterior, True)):
                result = check_run(run, count, settings.seed, settings.replicates, is_posterior, of_user, refine)
                check.results[label] = with_advice(result, run.vae, is_posterior, null_size)
            if reason := why_incomparable(first, run):
                estimates[label] = f"it and {first_label} cannot be compared, as {reason}."
            else:
                estimates[label] = estimate_evidence(run, count, settings.temperatures, settings.seed)
        prior.verdicts = [checks_in_words(label, prior, posterior) for label in subjects]
        hidden, skipped = check_hidden(subjects, count, settings.seed, refine)
        ranking = ranking_section(variants, estimates, f"The NetCDF files: {NOT_FOR_LOO}")
        sections = [hidden_section(hidden), prior, posterior, ranking]
        facts = {"settings": settings.model_dump(), "runs": settings_of(subjects)}
        report = Report("Predictive checks", [], sections, skipped, facts, about=describe(subjects))
        files = ((names[label], _netcdf(run, settings)) for label, run in subjects.items())
        report.write(out, outputs, files, figure_format)
    return report


def _netcdf(run: Run, settings: PpcSettings) -> bytes:
    """ArviZ's groups for a few of the checked observations, under their indices in the test split."""
    data = run.load_data()
    count = max(1, min(MOST_SAVED_IMAGES, VALUES_SAVED // math.prod(data.shape)))
    rows = subsample(subsample_rows(len(data.test), settings.images), count)
    groups = arviz_groups(run.vae, data.observations("test", rows), SAVED_DRAWS, settings.seed, settings.refine, rows)
    return bytes(xr.DataTree.from_dict(groups).to_netcdf(engine="h5netcdf"))


def _netcdf_names(labels: Sequence[str]) -> dict[str, str]:
    """Labels that differ only in their punctuation, or past a name's length, are numbered."""
    names = [file_name(label) for label in labels]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    return {label: f"{name}.nc" for label, name in zip(labels, names)}
