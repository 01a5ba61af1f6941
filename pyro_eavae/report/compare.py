"""The page of `compare`, and the ranking that it shares with that of `ppc`."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd
import xarray as xr

from pyro_eavae.diagnostics.ranking import ASSUMED_SEED_SD, FALSE_ORDER_RATE, UNCLEAR, WORSE, Evidence, rank_runs
from pyro_eavae.diagnostics.variants import Variant, runs_of
from pyro_eavae.report.page import Report, Section, show
from pyro_eavae.report.panels import Seeds
from pyro_eavae.report.subjects import data_name, describe, settings_of
from pyro_eavae.results import labelled

METHOD = (
    "Each difference is taken observation by observation, and its error joins that of the test set with the spread "
    "between seeds. A variant is called worse only if its interval leaves out zero. If all were equally good, the "
    f"chance of calling any worse would be at most {FALSE_ORDER_RATE:.0%}. A variant with one seed is given a spread "
    f"of {ASSUMED_SEED_SD:g} nats per dimension, or the widest that was measured."
)
NEED_RIVALS = ["rank", "verdict", "gap", "gap_error", "margin", "seed_gaps"]


def comparison_report(variants: Sequence[Variant], evidence: Mapping[str, Evidence], table: pd.DataFrame) -> Report:
    runs = runs_of(variants)
    ranking, summary = ranking_section(variants, evidence)
    figures = table.drop(columns=["name", "seed", "path"])
    columns = {name: labelled(figures[name], name.replace("_", " "), "run") for name in figures.columns}
    each_run = Section("runs", "Each run", {"all runs": xr.Dataset(columns, {"run": list(runs)})}, tabled=["run"])
    each_run.notes = describe({next(iter(variant.runs)): variant.first for variant in variants})
    title = f"A comparison of {len(runs)} run{'s' * (len(runs) > 1)} on {data_name(variants[0].first)}"
    return Report(title, summary, [ranking, each_run], facts={"runs": settings_of(runs)}, table=table)


def ranking_section(variants: Sequence[Variant], evidence: Mapping[str, Evidence]) -> tuple[Section, list[str]]:
    """The section, and its paragraphs for the page's summary."""
    section = Section("ranking", "Held-out log p(x)", panels=[Seeds("seed_gaps")], notes=[METHOD], tabled=["run"])
    rankings, summary = rank_runs(variants, evidence), list[str]()
    for number, ranking in enumerate(rankings, 1):
        label = "all runs" if len(rankings) == 1 else f"group {number}"
        section.results[label] = ranking if ranking.sizes["run"] > 1 else ranking.drop_vars(NEED_RIVALS)
        summary += _paragraphs(ranking)
    if len(rankings) > 1:
        summary.append("Runs on different data, preparation or likelihood are not ranked against each other.")
    summary += [f"{label} is not ranked: {reason}" for label, reason in evidence.items() if isinstance(reason, str)]
    return section, summary


def _paragraphs(ranking: xr.Dataset) -> Iterator[str]:
    first, *others = ranking.drop_dims("seed").to_dataframe().reset_index().to_dict("records")
    where = " in the data's subspace" if ranking.null_size else ""
    value = f"{show(first.get('in_subspace', first['log_likelihood']))} (standard error {show(first['error'])})"
    standing = "has" if not others else "is highest, with" if first["verdict"] == UNCLEAR else "is best, with"
    sentences = [f"Held-out {ranking.quantity}{where}, in nats per observation:", f"{first['run']} {standing} {value}."]
    for row in others:
        finding = "is worse, by" if row["verdict"] == WORSE else f"shows {UNCLEAR}. It is lower by"
        margin = f"Differences above {show(row['margin'])} count"
        spread = f", and the sd between its seeds is {show(row['seed_sd'])}" if row["seeds"] > 1 else ""
        sentences.append(f"{row['run']} {finding} {show(abs(row['gap']))}. {margin}{spread}.")
    if any(min(row["seeds"], first["seeds"]) == 1 for row in others):
        sentences.append("The spread between seeds had to be assumed: to measure it, give three seeds of each.")
    yield "\n".join(sentences)
    if ranking.null_size:
        yield (
            f"The data varies in only {ranking.dimensions - ranking.null_size} of its {ranking.dimensions} "
            f"dimensions, its subspace. In the other {ranking.null_size}, less noise would raise log p(x) "
            "without a better fit, so the ranking leaves them out."
        )
