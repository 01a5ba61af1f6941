"""The page of `compare`, and the ranking that it shares with that of `ppc`."""

from collections.abc import Iterator, Mapping

import pandas as pd
import xarray as xr

from pyro_eavae.diagnostics.ranking import ASSUMED_SEED_SD, FALSE_ORDER_RATE, UNCLEAR, WORSE, Estimates, rank_runs
from pyro_eavae.diagnostics.variants import Variants, runs_of
from pyro_eavae.files import without_paths
from pyro_eavae.report.page import Report
from pyro_eavae.report.panels import Seeds
from pyro_eavae.report.section import Section, show
from pyro_eavae.report.subjects import data_name, describe, settings_of
from pyro_eavae.results import labelled

METHOD = (
    "Each difference is taken observation by observation, and its error joins the spread between the test set's "
    "groups of related observations with that between seeds. A variant is called worse only if its interval leaves out "
    f"zero. If all were equally good, the chance of calling any worse would be at most {FALSE_ORDER_RATE:.0%}. A "
    f"variant with one seed is given a spread of {ASSUMED_SEED_SD:g} nats per dimension, or the widest measured."
)
NEED_RIVALS = ["rank", "verdict", "gap", "gap_error", "margin", "seed_gaps"]


def comparison_report(variants: Variants, estimates: Mapping[str, Estimates], table: pd.DataFrame) -> Report:
    runs, numbers = runs_of(variants), table.drop(columns=["name", "seed", "path"])
    columns = {name: labelled(numbers[name], name.replace("_", " "), "run") for name in numbers.columns}
    each_run = Section("runs", "Each run", {"all runs": xr.Dataset(columns, {"run": list(runs)})})
    first_seeds = dict(next(iter(seeds.items())) for seeds in variants.values())
    each_run.notes = describe(first_seeds)
    title = f"A comparison of {len(runs)} run{'s' * (len(runs) > 1)} on {data_name(next(iter(runs.values())))}"
    sections = [ranking_section(variants, estimates), each_run]
    return Report(title, [], sections, facts={"runs": settings_of(runs)}, table=table)


def ranking_section(variants: Variants, estimates: Mapping[str, Estimates], *notes: str) -> Section:
    """A run that has a reason in the place of its estimates is named, and not ranked."""
    reasons = {label: why for label, why in estimates.items() if isinstance(why, str)}
    ranked = {name: {label: runs[label] for label in runs if label not in reasons} for name, runs in variants.items()}
    results, verdicts = {}, []
    if any(ranked.values()):
        ranking = rank_runs({name: runs for name, runs in ranked.items() if runs}, estimates)
        results["all runs"] = ranking if ranking.sizes["run"] > 1 else ranking.drop_vars(NEED_RIVALS)
        verdicts = ["\n".join(_standings(ranking)), " ".join(_basis(ranking))]
    verdicts += [f"{label} is not ranked: {without_paths(why)}" for label, why in reasons.items()]
    panels, verdicts = [Seeds("seed_gaps")], list(filter(None, verdicts))
    return Section("ranking", "Held-out log p(x)", results, panels, notes=[METHOD, *notes], verdicts=verdicts)


def _standings(ranking: xr.Dataset) -> Iterator[str]:
    first, *others = ranking.drop_dims("seed").to_dataframe().reset_index().to_dict("records")
    where = " in the data's subspace" if ranking.null_size else ""
    value = f"{show(first.get('in_subspace', first['log_likelihood']))} (standard error {show(first['error'])})"
    standing = "has" if not others else "is highest, with" if first["verdict"] == UNCLEAR else "is best, with"
    yield f"Held-out {ranking.quantity}{where}, in nats per observation:"
    yield f"{first['run']} {standing} {value}."
    for row in others:
        finding = "is worse, by" if row["verdict"] == WORSE else f"shows {UNCLEAR}. It is lower by"
        margin = f"Differences above {show(row['margin'])} count" if ranking.groups > 1 else "No difference counts"
        spread = f", and the sd between its seeds is {show(row['seed_sd'])}" if row["seeds"] > 1 else ""
        yield f"{row['run']} {finding} {show(abs(row['gap']))}. {margin}{spread}."


def _basis(ranking: xr.Dataset) -> Iterator[str]:
    """What the standings rest on."""
    if ranking.groups == 1:
        yield "The test set is a single group, such as one scene, so it cannot tell how other groups would differ."
    elif ranking.groups < ranking.observations:
        yield f"The {ranking.observations} test observations come from {ranking.groups} groups, which set the errors."
    if ranking.sizes["run"] > 1 and (ranking["seeds"] == 1).any():
        yield "The spread between seeds had to be assumed: to measure it, give three seeds of each."
    if ranking.null_size:
        yield (
            f"The data varies in only {ranking.dimensions - ranking.null_size} of its {ranking.dimensions} "
            f"dimensions, its subspace. In the other {ranking.null_size}, less noise would raise log p(x) "
            "without a better fit, so the ranking leaves them out."
        )
