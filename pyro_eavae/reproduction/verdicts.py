"""From each seed's figures, and from a control's, to a claim's verdict."""

from collections.abc import Callable, Mapping, Sequence
from inspect import getdoc
from typing import Any

import numpy as np
import xarray as xr

from pyro_eavae.report.experiments import EXPERIMENTS
from pyro_eavae.report.page import Report
from pyro_eavae.reproduction.claims import Claim
from pyro_eavae.reproduction.rules import Verdict
from pyro_eavae.reproduction.studies import twin

Figures = list[float]  # empty where a model collapsed
Control = Callable[[str, str, int], xr.Dataset]  # from a study, a model's label and an experiment
IN_FAVOUR = {Verdict.HOLDS, Verdict.SMALL}


def judge(claim: Claim, reports: Mapping[str, list[Report]], preset: str, control: Control) -> dict[str, Any]:
    """A row of the table. The verdict is the paper's kind of encoder's; the conditional one only stands beside it."""
    labels = claim.model, twin(claim.model, preset)[0]
    by_seed = _by_seed(claim, reports.get(claim.study, []), labels)
    verdict, untrained = over_seeds(claim, by_seed), None
    if verdict in IN_FAVOUR:
        untrained = claim.figures(*(control(claim.study, label, claim.experiment) for label in labels))
        if _ruling(claim, untrained) in IN_FAVOUR:
            verdict = Verdict.UNTESTED
    return {
        "experiment": claim.experiment,
        "study": claim.study,
        "model": claim.model,
        "claim": claim.text,
        "place": None if claim.is_extra else claim.place,
        "paper": None if claim.is_extra else claim.paper,
        "ours": _in_words(claim, by_seed),
        "verdict": verdict and verdict.value,
        "rule": claim.rule and getdoc(claim.rule),
        "control": None if untrained is None else _in_words(claim, [untrained]),
        "conditional_encoder": _in_words(claim, _by_seed(claim, reports.get(f"{claim.study}-conditional", []), labels)),
        "by_seed": [[value if np.isfinite(value) else None for value in seed] for seed in by_seed],
    }


def over_seeds(claim: Claim, by_seed: Sequence[Figures]) -> Verdict | None:
    """The verdict on the medians, unless the seeds disagree on more than the effect's size."""
    if not by_seed:
        return Verdict.NOT_RUN
    if claim.rule is None:
        return None
    each = {_ruling(claim, figures) for figures in by_seed}
    if len(each) == 1:
        return each.pop()
    return _ruling(claim, np.median(by_seed, 0).tolist()) if each == IN_FAVOUR else Verdict.UNCLEAR


def _ruling(claim: Claim, figures: Figures) -> Verdict:
    """A collapsed model counts against a claim. A figure that is undefined says nothing either way."""
    assert claim.rule
    if not figures:
        return Verdict.FAILS
    return Verdict.UNCLEAR if np.isnan(figures).any() else claim.rule(*figures)


def _by_seed(claim: Claim, reports: list[Report], labels: Sequence[str]) -> list[Figures]:
    """A seed is left out if the experiment was not chosen, a domain is absent, or there was nothing to measure."""
    name, by_seed = EXPERIMENTS[claim.experiment - 1].name, []
    for report in reports:
        if name in report.facts["experiments"]:
            results = next((section.results for section in report.sections if section.name == name), {})
            figures = claim.figures(*(results.get(label, xr.Dataset()) for label in labels))
            if figures or set(labels) & set(report.facts["collapsed"]):
                by_seed.append(figures)
    return by_seed


def _in_words(claim: Claim, by_seed: list[Figures]) -> str | None:
    if not all(by_seed):
        return "a model collapsed"
    return claim.in_words(np.median(by_seed, 0).tolist()) if by_seed else None
