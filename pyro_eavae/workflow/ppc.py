"""`ppc`: predictive checks of some runs side by side, and their ranking."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import Tensor

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.analysis.inference_data import save_netcdf, to_arviz
from pyro_eavae.checks.evidence import log_likelihood
from pyro_eavae.checks.predictive import predictive_check
from pyro_eavae.checks.ranking import rank
from pyro_eavae.data.images import spread
from pyro_eavae.devices import keep_freed_memory, seeded
from pyro_eavae.report.page import Report, Section, check_report_folder, file_name, show
from pyro_eavae.report.panels import Histogram, Pictures
from pyro_eavae.report.subjects import describe, label_runs, settings_of
from pyro_eavae.runs.comparison import are_comparable
from pyro_eavae.runs.run import Run
from pyro_eavae.settings import Settings

log = logging.getLogger(__name__)

PSEUDO = (
    "Cross-entropy on grey pixels is no density. With the Bernoulli likelihood the replicates are means, the "
    "residual is not checked, and log p(x) is a pseudo-likelihood."
)


class PpcSettings(Settings):
    images: int | None = Field(default=None, ge=2, le=10_000)
    replicates: int = Field(default=200, ge=2, le=10_000)
    temperatures: int | None = Field(default=None, ge=1, le=100_000)
    seed: int = Field(default=0, ge=0)


def ppc(runs: Run | Sequence[Run], out: str | Path | None = None, **options: Any) -> Report:
    """Prior and posterior predictive checks on test images, and a ranking by log p(x).

    The options are `images`, `replicates`, `temperatures` and `seed`. `out` also gets one NetCDF file per run.
    """
    settings, subjects = PpcSettings.checked(**options), label_runs(runs)
    check_report_folder(out)
    keep_freed_memory()
    prior, posterior = (
        Section(
            name,
            f"{name.capitalize()} predictive check",
            panels=[Histogram("contrasts", by="source", marks={"noise level σ": "noise_level"}), Pictures("pictures")],
            reading="contrast has an sd of {replicated_spread} in replicates and {observed_spread} in real images; "
            "its 5th percentile is {replicated_floor} against {observed_floor}, with σ = {noise_level}.",
            notes=["A tail probability near 0 or 1 marks a statistic that the model cannot reproduce."],
            tabled=["statistic"],
        )
        for name in ("prior", "posterior")
    )
    evidence = {}
    for label, run in subjects.items():
        log.info("%s: predictive checks and log p(x).", label)
        vae, test = run.vae, run.load_data().test
        x = spread(test, settings.images or min(200, max(16, 2**18 // test[0].numel())))
        for section in (prior, posterior):
            with seeded(settings.seed):
                result = predictive_check(vae, x, settings.replicates, from_posterior=section is posterior)
            section.results[label] = result.assign(noise_level=labelled(vae.noise_level, "noise level σ"))
        temperatures = settings.temperatures or (20 if vae.architecture.latents <= 32 else 100)
        evidence[label] = log_likelihood(vae, x, temperatures, seed=settings.seed)
        if out is not None:
            few = spread(x, max(1, min(16, 2**15 // x[0].numel())))
            save_netcdf(to_arviz(vae, few, 100, settings.seed), Path(out, f"{file_name(label)}.nc"))
    ranking, summary = _ranking(subjects, evidence)
    if any(run.vae.pixels.measure == "pseudo-likelihood" for run in subjects.values()):
        summary.append(PSEUDO)
    summary += [describe(label, run) for label, run in subjects.items()]
    facts = {"settings": settings.model_dump(), "runs": settings_of(subjects)}
    report = Report("Predictive checks", summary, [prior, posterior, ranking], facts=facts)
    if out is not None:
        report.save(out)
    return report


def _ranking(runs: dict[str, Run], evidence: dict[str, Tensor]) -> tuple[Section, list[str]]:
    """Runs are ranked only against those with the same test images and the same kind of likelihood."""
    leagues: list[list[str]] = []
    for label, run in runs.items():
        for league in leagues:
            rival = runs[league[0]]
            if are_comparable(run, rival):
                league.append(label)
                break
        else:
            leagues.append([label])
    section, summary = Section("ranking", "Held-out log p(x)", tabled=["run"]), []
    for number, league in enumerate(leagues, 1):
        is_density = runs[league[0]].vae.pixels.measure != "pseudo-likelihood"
        quantity = "log p(x)" if is_density else "log pseudo-likelihood"
        result = rank({label: evidence[label] for label in league}, quantity)
        name = "all runs" if len(leagues) == 1 else f"group {number}"
        section.results[name] = result if len(league) > 1 else result.drop_vars(["rank", "gap", "gap_error"])
        entries = zip(*(result[key].values.tolist() for key in ("run", "log_likelihood", "error")))
        listed = ", ".join(f"{label} {show(value)} ± {show(error)}" for label, value, error in entries)
        summary.append(f"Held-out {quantity} in nats per image{', best first' * (len(league) > 1)}: {listed}.")
    if len(leagues) > 1:
        summary.append("Runs on different data, preparation or likelihood are not ranked against each other.")
    return section, summary
