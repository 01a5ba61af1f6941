"""The page of `ppc`: verdicts, advice and the ranking, in words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xarray as xr

from pyro_eavae.analysis.inference_data import NOT_FOR_LOO
from pyro_eavae.checks.predictive import CANNOT_TELL, NEGLIGIBLE, TOO_HIGH, TOO_LOW
from pyro_eavae.checks.ranking import ASSUMED_SEED_SD, WORSE
from pyro_eavae.report.page import Report, Section, show
from pyro_eavae.report.panels import Histogram, Pictures
from pyro_eavae.report.subjects import describe, settings_of
from pyro_eavae.runs.run import Run

Checks = Mapping[str, dict[str, xr.Dataset]]  # by `prior` or `posterior`, and by run

PSEUDO = (
    "Cross-entropy on grey pixels is no density. With the Bernoulli likelihood the replicates are means, the "
    "residual is not checked, and log p(x) is a pseudo-likelihood."
)
CHECK_NOTES = {
    "prior": "Sets of images drawn from the model, against the real set. A miss here is the model's.",
    "posterior": "Each real image drawn again from its own posterior. A miss here can also be the guide's.",
}
VERDICTS = (
    "A statistic misses if 99% of the replicates lie on one side of the real value, unless it is one of ours and "
    f"within {NEGLIGIBLE:.0%} of that value. Try one option at a time, since one cause often makes several misses."
)
GAPS = (
    "Runs that differ only by seed count as one model. A gap's error joins that of the images, paired, with the spread "
    f"between seeds. A model with one seed is given a spread of {ASSUMED_SEED_SD:g} nats per pixel, or the widest "
    "that was measured. A gap counts only beyond a margin that allows for few seeds and for all the pairs compared."
)
RANKING_COLUMNS = (
    "rank",
    "verdict",
    "log_likelihood",
    "earned",
    "error",
    "seeds",
    "seed_sd",
    "gap",
    "gap_error",
    "margin",
)
NEED_RIVALS = ("rank", "verdict", "gap", "gap_error", "margin")


class League(NamedTuple):
    """The ranking of models that can be compared. Their images leave `empty` of their `pixels` dimensions unfilled."""

    result: xr.Dataset
    quantity: str
    pixels: int
    empty: int


def ppc_report(runs: dict[str, Run], checks: Checks, leagues: Sequence[League], settings: dict[str, Any]) -> Report:
    summary = [sentence for league in leagues for sentence in _ranking_in_words(league)]
    if len(leagues) > 1:
        summary.append("Runs on different data, preparation or likelihood are not ranked against each other.")
    summary += [_checks_in_words(label, [results[label] for results in checks.values()]) for label in runs]
    if any(run.vae.pixels.measure == "pseudo-likelihood" for run in runs.values()):
        summary.append(PSEUDO)
    summary += describe(runs)
    sections = [*(_check_section(name, results) for name, results in checks.items()), _ranking_section(leagues)]
    return Report("Predictive checks", summary, sections, facts={"settings": settings, "runs": settings_of(runs)})


def _check_section(name: str, results: dict[str, xr.Dataset]) -> Section:
    return Section(
        name,
        f"{name.capitalize()} predictive check",
        results,
        panels=[Histogram("contrasts", by="source", marks={"noise level σ": "noise_level"}), Pictures("pictures")],
        reading="contrast has an sd of {replicated_spread} in replicates and {observed_spread} in real images; "
        "its 5th percentile is {replicated_floor} against {observed_floor}, with σ = {noise_level}.",
        notes=[f"{CHECK_NOTES[name]} {VERDICTS}"],
        tabled=["statistic"],
    )


def _checks_in_words(label: str, results: Sequence[xr.Dataset]) -> str:
    """How many statistics miss, and the option that most of the misses ask for."""
    counts: list[str] = []
    misses: list[tuple[str, str]] = []
    for name, result in zip(CHECK_NOTES, results):
        verdicts = result["verdict"]
        missed = result.isel(statistic=verdicts.isin([TOO_HIGH, TOO_LOW]))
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


def _ranking_section(leagues: Sequence[League]) -> Section:
    section = Section("ranking", "Held-out log p(x)", notes=[GAPS, f"The NetCDF files: {NOT_FOR_LOO}"], tabled=["run"])
    for number, (result, *_) in enumerate(leagues, 1):
        left_out = NEED_RIVALS if result.sizes["run"] == 1 else ()
        columns = [name for name in RANKING_COLUMNS if name in result and name not in left_out]
        section.results["all runs" if len(leagues) == 1 else f"group {number}"] = result[columns]
    return section


def _ranking_in_words(league: League) -> Iterator[str]:
    result, filled = league.result, league.pixels - league.empty
    first, *others = result.to_dataframe().reset_index().to_dict("records")
    where = f" in the {filled} filled dimensions" if league.empty else ""
    value = f"{show(first.get('earned', first['log_likelihood']))} ± {show(first['error'])}"
    standing = "is highest, with" if others else "has"
    sentences = [f"Held-out {league.quantity}{where}, in nats per image: {first['run']} {standing} {value}."]
    for row in others:
        gap = f"{show(abs(row['gap']))} ± {show(row['gap_error'])}"
        if row["verdict"] == WORSE:
            sentences.append(f"{row['run']} is worse, by {gap}.")
        else:
            sentences.append(f"Cannot tell it from {row['run']}, which is {gap} lower.")
    if any(row["verdict"] != WORSE and min(row["seeds"], first["seeds"]) == 1 for row in others):
        sentences.append("The spread between seeds had to be assumed: to tell more, give three seeds of each model.")
    yield " ".join(sentences)
    if league.empty:
        yield (
            f"The images fill only {filled} of their {league.pixels} dimensions. In the other {league.empty}, a "
            "smaller σ raises log p(x) for nothing, and a learned σ falls to get that gain. It is left out above."
        )
