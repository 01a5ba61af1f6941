"""The claims of claims.toml, and the way from each seed's results, and from a control's, to a claim's verdict."""

import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import getdoc
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pyro_eavae.experiments.domains import TEST_SET
from pyro_eavae.report.experiments import EXPERIMENTS, NAMES
from pyro_eavae.report.page import Report
from pyro_eavae.report.section import show
from pyro_eavae.reproduction import rules
from pyro_eavae.reproduction.rules import Verdict
from pyro_eavae.reproduction.studies import STUDIES, twin

FIGURE = re.compile(r"{(eavae|twin|pair)\.(\w+)}")
IN_FAVOUR = {Verdict.HOLDS, Verdict.SMALL}

Figures = list[float]  # empty where a model collapsed
Control = Callable[[str, str, int], xr.Dataset]  # from a study, a model's label and an experiment


class Claim(NamedTuple):
    """The head of claims.toml describes the fields."""

    experiment: int
    study: str
    model: str
    text: str
    ours: str
    rule: Callable[..., Verdict] | None = None
    domain: str = TEST_SET
    place: str = ""
    paper: str = "a plot, without figures"
    is_extra: bool = False

    def figures(self, eavae: xr.Dataset, twin: xr.Dataset) -> Figures:
        """Empty if one of them was not measured, because a model collapsed or a domain is absent."""
        results, compare = {"eavae": eavae, "twin": twin}, EXPERIMENTS[NAMES[self.experiment]].compare
        try:
            if compare and "{pair." in self.ours:
                results["pair"] = xr.Dataset(compare(eavae, twin))
            arrays = [results[whose][name] for whose, name in FIGURE.findall(self.ours)]
            return [float(array.sel(domain=self.domain) if array.ndim else array) for array in arrays]
        except KeyError:
            return []

    def in_words(self, by_seed: Sequence[Figures]) -> str | None:
        """The medians over seeds."""
        if not all(by_seed):
            return "a model collapsed"
        return FIGURE.sub("{}", self.ours).format(*map(show, np.median(by_seed, 0))) if by_seed else None


def _read_claims() -> Iterator[Claim]:
    first_models = {study.name: study.models[0] for study in STUDIES}
    for entry in tomllib.loads(Path(__file__).with_name("claims.toml").read_text("utf-8"))["claim"]:
        for fields in (entry | case for case in entry.pop("cases", [{}])):
            claim = Claim(**{"model": first_models[fields["study"]]} | fields)
            rule = getattr(rules, fields["rule"]) if "rule" in fields else None
            yield claim._replace(text=claim.text.format(**fields), rule=rule)


CLAIMS = list(_read_claims())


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
        "ours": claim.in_words(by_seed),
        "verdict": verdict and verdict.value,
        "rule": claim.rule and getdoc(claim.rule),
        "control": None if untrained is None else claim.in_words([untrained]),
        "conditional_encoder": claim.in_words(_by_seed(claim, reports.get(f"{claim.study}-conditional", []), labels)),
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
    name, by_seed = NAMES[claim.experiment], []
    for report in reports:
        if name in report.facts["experiments"]:
            results = next((section.results for section in report.sections if section.name == name), {})
            figures = claim.figures(*(results.get(label, xr.Dataset()) for label in labels))
            if figures or set(labels) & set(report.facts["collapsed"]):
                by_seed.append(figures)
    return by_seed
