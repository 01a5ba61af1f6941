"""The page of `ppc`: verdicts and advice, in words."""

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from pyro_eavae.diagnostics.ppc import CANNOT_TELL, MISSES, NEGLIGIBLE
from pyro_eavae.diagnostics.ranking import Estimates
from pyro_eavae.diagnostics.variants import Variant, runs_of
from pyro_eavae.infer.arviz import NOT_FOR_LOO
from pyro_eavae.report.compare import ranking_section
from pyro_eavae.report.hidden import hidden_section
from pyro_eavae.report.page import Report
from pyro_eavae.report.panels import Histogram, Pictures
from pyro_eavae.report.section import Section
from pyro_eavae.report.subjects import describe, settings_of

Checks = Mapping[str, dict[str, xr.Dataset]]  # by `prior` or `posterior`, and by run

PSEUDO = (
    "Cross-entropy on grey pixels is no density. With the Bernoulli likelihood the replicates are means, the "
    "residual is not checked, and log p(x) is a pseudo-likelihood."
)
CHECK_NOTES = {
    "prior": "Sets drawn from the model's prior, against the real set.",
    "posterior": "Each real observation, drawn again from its own posterior.",
}
VERDICTS = (
    "A statistic misses if 99% of the replicates lie on one side of the real value, unless it is one of ours and "
    f"within {NEGLIGIBLE:.0%} of that value. Where observations are related, a miss must also exceed the luck of which "
    "groups were held out. A table's columns are standardised first. Try one option at a time, since one cause often "
    "makes several misses."
)
QUESTIONS = {
    "prior": "Does the model, left to itself, draw data like the real data?",
    "posterior": "Having seen a real observation, can the model draw one like it?",
}
REPLICATE = "A replicate is a set drawn from the model, of the same size as the real set."


def ppc_report(
    variants: Sequence[Variant],
    hidden: dict[str, xr.Dataset],
    checks: Checks,
    estimates: Mapping[str, Estimates],
    settings: dict[str, Any],
) -> Report:
    runs = runs_of(variants)
    ranking = ranking_section(variants, estimates)
    ranking.notes = [*ranking.notes, f"The NetCDF files: {NOT_FOR_LOO}"]
    is_pseudo = any(run.vae.queries.measure == "pseudo-likelihood" for run in runs.values())
    prior, posterior = (_check_section(name, results) for name, results in checks.items())
    prior.verdicts = [_checks_in_words(label, [results[label] for results in checks.values()]) for label in runs]
    sections = [hidden_section(hidden), prior, posterior, ranking]
    facts = {"settings": settings, "runs": settings_of(runs)}
    return Report("Predictive checks", [], sections, facts=facts, about=[*describe(runs), *[PSEUDO] * is_pseudo])


def _check_section(name: str, results: dict[str, xr.Dataset]) -> Section:
    return Section(
        name,
        f"{name.capitalize()} predictive check",
        results,
        panels=[Histogram("contrasts", by="source", marks={"noise level σ": "noise_level"}), Pictures("pictures")],
        reading="contrast has an sd of {replicated_spread} in replicates and {observed_spread} in the real data; "
        "its 5th percentile is {replicated_floor} against {observed_floor}, with σ = {noise_level}.",
        notes=[f"{CHECK_NOTES[name]} {VERDICTS}"],
        tabled=["statistic"],
        question=QUESTIONS[name],
        terms=REPLICATE,
    )


def _checks_in_words(label: str, results: Sequence[xr.Dataset]) -> str:
    """How many statistics miss, and the option that most of the misses ask for."""
    counts: list[str] = []
    misses: list[tuple[str, str]] = []
    for name, result in zip(CHECK_NOTES, results):
        verdicts = result["verdict"]
        missed = result.isel(statistic=verdicts.isin(MISSES))
        undecided = int((verdicts == CANNOT_TELL).sum())
        counts.append(
            f"{missed.sizes['statistic']} of {len(verdicts)} statistics in the {name} check"
            + (f" (and {undecided} cannot be told)" if undecided else "")
        )
        misses += zip(missed["cause"].values.tolist(), missed["advice"].values.tolist())
    sentence = f"{label} misses {' and '.join(counts)}."
    if not misses:
        return sentence
    cause, option = max(misses, key=lambda miss: (bool(miss[1]), misses.count(miss)))
    return f"{sentence} {cause} Try next: {option}." if option else f"{sentence} {cause}"
