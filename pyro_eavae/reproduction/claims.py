"""The claims of claims.toml, and how each takes its figures from the results of an EA-VAE and its twin."""

import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from pyro_eavae.experiments.domains import TEST_SET
from pyro_eavae.report.experiments import EXPERIMENTS
from pyro_eavae.report.section import show
from pyro_eavae.reproduction import rules
from pyro_eavae.reproduction.studies import STUDIES

FIGURE = re.compile(r"{(eavae|twin|pair)\.(\w+)}")


class Claim(NamedTuple):
    """The head of claims.toml describes the fields."""

    experiment: int
    study: str
    model: str
    text: str
    ours: str
    rule: Callable[..., rules.Verdict] | None = None
    domain: str = TEST_SET
    place: str = ""
    paper: str = "a plot, without figures"
    is_extra: bool = False

    def figures(self, eavae: xr.Dataset, twin: xr.Dataset) -> list[float]:
        """Empty if one of them was not measured, because a model collapsed or a domain is absent."""
        results, compare = {"eavae": eavae, "twin": twin}, EXPERIMENTS[self.experiment - 1].compare
        try:
            if compare and "{pair." in self.ours:
                results["pair"] = compare(eavae, twin)
            arrays = [results[whose][name] for whose, name in FIGURE.findall(self.ours)]
            return [float(array.sel(domain=self.domain) if array.ndim else array) for array in arrays]
        except KeyError:
            return []

    def in_words(self, figures: Sequence[float]) -> str:
        return FIGURE.sub("{}", self.ours).format(*map(show, figures))


def _claim(fields: dict[str, Any]) -> Claim:
    study = next(study for study in STUDIES if study.name == fields["study"])
    rule = getattr(rules, fields["rule"]) if "rule" in fields else None
    fields = {"model": study.models[0], **fields, "rule": rule, "text": fields["text"].format(**fields)}
    return Claim(**fields)


def _read_claims() -> list[Claim]:
    claims = []
    for entry in tomllib.loads(Path(__file__).with_name("claims.toml").read_text("utf-8"))["claim"]:
        cases = entry.pop("cases", [{}])
        claims += [_claim(entry | case) for case in cases]
    return claims


CLAIMS = _read_claims()
