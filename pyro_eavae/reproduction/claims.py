"""What a claim is, and the ways to take its figures from the results of an EA-VAE and its twin."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import xarray as xr

from pyro_eavae.analysis.classifier import compare_entropy
from pyro_eavae.analysis.domains import OWN
from pyro_eavae.analysis.normalisation import compare_weights
from pyro_eavae.report.page import LEAST_P_VALUE
from pyro_eavae.reproduction.rules import Verdict
from pyro_eavae.reproduction.studies import IMAGE_MODELS

Measure = Callable[[xr.Dataset, xr.Dataset], Iterable[Any]]
ONLY_PLOTTED = "a plot, without figures"


class Claim(NamedTuple):
    """`measure` takes the figures, `ours` shows them, and `rule` judges them. `paper` is what `place` there says."""

    experiment: int
    study: str
    text: str
    measure: Measure
    ours: str
    rule: Callable[..., Verdict] | None = None
    place: str = ""
    paper: str = ONLY_PLOTTED
    model: str = IMAGE_MODELS[0]


def of_the_eavae(*names: str) -> Measure:
    return lambda scaled, _: [scaled[name] for name in names]


def of_the_twin(*names: str) -> Measure:
    return lambda _, plain: [plain[name] for name in names]


def of_both(*names: str, **where: str) -> Measure:
    return lambda scaled, plain: [result[name].sel(where) for result in (scaled, plain) for name in names]


def informative_shares(scaled: xr.Dataset, plain: xr.Dataset) -> Iterable[Any]:
    return [result["informative_units"] / result["units"] for result in (scaled, plain)]


def peaks_of_the_twin(scaled: xr.Dataset, plain: xr.Dataset) -> Iterable[Any]:
    return [plain["peaks"], plain["pairs"], scaled["peaks"]]


def foreign_and_own_scale(scaled: xr.Dataset, _plain: xr.Dataset) -> Iterable[Any]:
    return [scaled["scale"].drop_sel(domain=OWN).max(), scaled["scale"].sel(domain=OWN)]


def closest_sharpness(scaled: xr.Dataset, plain: xr.Dataset) -> Iterable[Any]:
    """On the foreign domain where the EA-VAE's reconstructions are sharpest against its twin's."""
    row = (scaled["sharpness"] / plain["sharpness"]).drop_sel(domain=OWN).fillna(1).idxmax()
    return [result["sharpness"].sel(domain=row) for result in (scaled, plain)]


def modes_of_the_eavae(scaled: xr.Dataset, _plain: xr.Dataset) -> Iterable[Any]:
    return [scaled["second_mode"].sel(domain=OWN), scaled["second_mode"].drop_sel(domain=OWN).max()]


def modes_of_the_twin(scaled: xr.Dataset, plain: xr.Dataset) -> Iterable[Any]:
    return modes_of_the_eavae(plain, scaled)


def entropies_and_their_test(scaled: xr.Dataset, plain: xr.Dataset) -> Iterable[Any]:
    test = compare_entropy(scaled, plain)
    return [scaled["mid_blend"], plain["mid_blend"], test["t"], test["p"].clip(min=LEAST_P_VALUE)]


def weights_and_their_distance(scaled: xr.Dataset, plain: xr.Dataset) -> Iterable[Any]:
    return [scaled["median_weight"], plain["median_weight"], compare_weights(scaled, plain)["distance"]]
