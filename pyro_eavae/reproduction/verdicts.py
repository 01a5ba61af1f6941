"""Judge each claim on the median of its figures over the seeds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pyro_eavae.report.page import Report, show
from pyro_eavae.reproduction.claims import Claim
from pyro_eavae.reproduction.studies import twin
from pyro_eavae.workflow.experiments import EXPERIMENTS

HOLDS, FAILS, NOT_RUN = "holds", "does not hold", "not run"


def judge(claim: Claim, reports: Mapping[str, list[Report]], preset: str) -> dict[str, Any]:
    """A row of the table. The verdict is the paper's kind of encoder's; the conditional one only stands beside it."""
    figures = _figures(claim, reports.get(claim.study, []), preset)
    beside = _figures(claim, reports.get(f"{claim.study}-conditional", []), preset)
    return {
        "experiment": claim.experiment,
        "study": claim.study,
        "model": claim.model,
        "claim": claim.text,
        "paper": claim.paper,
        "ours": _in_words(claim, figures),
        "verdict": NOT_RUN if not figures else HOLDS if all(figures) and claim.holds(*np.median(figures, 0)) else FAILS,
        "rule": claim.rule,
        "conditional_encoder": _in_words(claim, beside),
        "by_seed": [[value if np.isfinite(value) else None for value in seed] for seed in figures],
    }


def _figures(claim: Claim, reports: list[Report], preset: str) -> list[list[float]]:
    """One list per seed. It is empty where a model collapsed, which counts against the claim."""
    name, labels = EXPERIMENTS[claim.experiment - 1].name, (claim.model, twin(claim.model, preset)[0])
    figures = []
    for report in reports:
        try:
            results = [report[name].results.get(label, xr.Dataset()) for label in labels]
            figures.append([float(value) for value in claim.measure(*results)])
        except KeyError:  # the experiment was not chosen, a domain is absent, or there was nothing to measure
            if name in report.facts["experiments"] and set(labels) & set(report.facts["collapsed"]):
                figures.append([])
    return figures


def _in_words(claim: Claim, figures: list[list[float]]) -> str | None:
    if not all(figures):
        return "a model collapsed"
    return claim.ours.format(*(show(float(value)) for value in np.median(figures, 0))) if figures else None
