"""The reproduction's page: the verdicts, our own measurements, and then each study's figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyro_eavae.data.sources import NAMED
from pyro_eavae.files import without_paths
from pyro_eavae.report.page import Report
from pyro_eavae.report.section import Table
from pyro_eavae.reproduction.rules import Verdict
from pyro_eavae.reproduction.studies import ORIGINALS

BESIDE = "conditional_encoder"
COLUMNS = ("experiment", "claim", "study", "model", "place", "paper", "ours", "verdict", "rule", "control", BESIDE)
EXTRAS_COLUMNS = ("claim", "study", "ours", "verdict", "control", BESIDE)


def make_page(reports: dict[str, list[Report]], skipped: list[str], facts: dict[str, Any]) -> Report:
    """`facts` has the rows of `claims` and `extras`, and the `preset`, `steps`, `seeds` and `substitutes`."""
    tables, sections = [_table("The paper's claims", COLUMNS, facts["claims"])], []
    if extras := [row for row in facts["extras"] if row["ours"]]:
        tables.append(_table("Our own measurements, not counted among the claims", EXTRAS_COLUMNS, extras))
    for study, (first, *_) in reports.items():
        for index, section in enumerate(first.sections):
            notes = [*([*first.summary, *first.about] if index == 0 else []), *section.notes]
            name, title = f"{study}-{section.name}", f"{study}: {section.title}"
            sections.append(replace(section, name=name, title=title, notes=notes))
        skipped = [*skipped, *(line for line in first.skipped if "needs a scale latent" not in line)]
    skipped, facts = without_paths([list(dict.fromkeys(skipped)), facts])
    return Report("The Explaining-Away VAE paper, redone", _summary(facts), sections, skipped, facts, tables)


def _summary(facts: dict[str, Any]) -> list[str]:
    counts, seeds = Counter(row["verdict"] for row in facts["claims"]), facts["seeds"]
    outcomes = ", ".join(f"{verdict} ({counts[verdict]})" for verdict in Verdict if counts[verdict])
    shortened = f", cut to {facts['steps']} steps" if facts["steps"] else ""
    medians = f"Figures in the tables are medians over seeds {', '.join(map(str, seeds))}. " if seeds[1:] else ""
    stand_ins = {name: Path(path.removeprefix(NAMED)).name for name, path in facts["substitutes"].items()}
    return [
        f"Verdicts on {counts.total()} claims: {outcomes}.",
        f"Preset {facts['preset']}{shortened}. {medians}The plots show seed {seeds[0]}. Verdicts come from plain "
        "mean-field encoders, as in the paper: the conditional encoder has divisive normalisation built in. A claim "
        "is not tested if it also holds for the control, which is the same pair of models after one step of training.",
        *(f"{stand_in} stands in for {ORIGINALS[name]}." for name, stand_in in stand_ins.items()),
    ]


def _table(caption: str, columns: Sequence[str], rows: Sequence[dict[str, Any]]) -> Table:
    header = [key.replace("_", " ") for key in columns]
    return Table(caption, header, [[row[key] for key in columns] for row in rows])
