"""The sections of `ppc`: hidden values, and the prior and posterior checks, with their verdicts in words."""

from collections import Counter

import xarray as xr

from pyro_eavae.diagnostics import hidden
from pyro_eavae.diagnostics.ppc import CANNOT_TELL, MISSES, NEGLIGIBLE
from pyro_eavae.report.panels import Dots, Histograms, Pictures
from pyro_eavae.report.section import Section

# The first of these that either quantity has is the verdict on the run.
ERROR_BARS = {
    hidden.TOO_NARROW: "its error bars are TOO NARROW for this data",
    hidden.CANNOT_TELL: "there is too little held-out data to tell whether its error bars hold",
    hidden.TOO_WIDE: "its error bars are wider than this data needs",
    hidden.HOLDS: "its error bars hold on this data",
}
QUESTIONS = {
    "prior": "Does the model, left to itself, draw data like the real data?",
    "posterior": "Having seen a real observation, can the model draw one like it?",
}
REPLICATES = {
    "prior": "A replicate is a set drawn from the model's prior, of the same size as the real set.",
    "posterior": "A replicate is the real set, with each observation drawn again from its own posterior.",
}
VERDICTS = (
    "A statistic misses if 99% of the replicates lie on one side of the real value, unless it is one of ours and "
    f"within {NEGLIGIBLE:.0%} of that value. Where observations are related, a miss must also exceed the luck of which "
    "groups were held out. A table's columns are standardised first. Try one option at a time, since one cause often "
    "makes several misses."
)


def hidden_section(results: dict[str, xr.Dataset]) -> Section:
    coverage = Dots("coverage", interval=("low", "high"), marks={"right": hidden.LEVEL})
    return Section(
        "hidden",
        "Predicting hidden values",
        results,
        panels=[coverage, Pictures("pictures"), Pictures("sizes")],
        reading="the hidden values of {observations} observations are predicted with an rms error of {rms_error}.",
        notes=["Single values can be covered while their mean is not: the model then takes their errors as unrelated."],
        question="Do the model's error bars hold against data that it was not shown?",
        terms="A region of each test observation is hidden: a box a quarter as wide as the picture, or a quarter of a "
        "vector. The model draws it, given the rest. The truth should lie inside 90% of the draws' 90% intervals.",
        verdicts=[_hidden_in_words(label, result) for label, result in results.items()],
    )


def _hidden_in_words(label: str, result: xr.Dataset) -> str:
    words = next(words for verdict, words in ERROR_BARS.items() if verdict in result["verdict"].values)
    values, means = result["coverage"].values
    return f"{label}: {words}. Its 90% intervals hold {values:.0%} of hidden values, and {means:.0%} of regions' means."


def check_section(name: str) -> Section:
    """Of the "prior" or the "posterior" check, as yet without results."""
    return Section(
        name,
        f"{name.capitalize()} predictive check",
        panels=[Histograms("contrasts", marks={"noise level σ": "noise_level"}), Pictures("pictures")],
        reading="contrast has an sd of {replicated_spread} in replicates and {observed_spread} in the real data; "
        "its 5th percentile is {replicated_floor} against {observed_floor}, with σ = {noise_level}.",
        notes=[VERDICTS],
        question=QUESTIONS[name],
        terms=REPLICATES[name],
    )


def checks_in_words(label: str, *checks: Section) -> str:
    """How many statistics miss for this run, and the option that most of the misses ask for."""
    counts, misses = [], Counter[tuple[str, str]]()
    for check in checks:
        table = check.table.loc[label]
        missed, undecided = table[table["verdict"].isin(MISSES)], sum(table["verdict"] == CANNOT_TELL)
        aside = f" (and {undecided} cannot be told)" if undecided else ""
        counts.append(f"{len(missed)} of {len(table)} statistics in the {check.name} check{aside}")
        misses.update(zip(missed["cause"], missed["advice"]))
    sentence = f"{label} misses {' and '.join(counts)}."
    if not misses:
        return sentence
    cause, option = max(misses, key=lambda miss: (bool(miss[1]), misses[miss]))
    return f"{sentence} {cause} Try next: {option}." if option else f"{sentence} {cause}"
