"""The section in which values are hidden and predicted."""

import xarray as xr

from pyro_eavae.diagnostics.hidden import CANNOT_TELL, HOLDS, LEVEL, TOO_NARROW, TOO_WIDE
from pyro_eavae.report.panels import Dots, Pictures
from pyro_eavae.report.section import Section

# The first of these that either quantity has is the verdict on the run.
IN_WORDS = {
    TOO_NARROW: "its error bars are TOO NARROW for this data",
    CANNOT_TELL: "there is too little held-out data to tell whether its error bars hold",
    TOO_WIDE: "its error bars are wider than this data needs",
    HOLDS: "its error bars hold on this data",
}


def hidden_section(results: dict[str, xr.Dataset]) -> Section:
    return Section(
        "hidden",
        "Predicting hidden values",
        results,
        panels=[
            Dots("coverage", interval=("low", "high"), levels={"right": LEVEL}),
            Pictures("pictures"),
            Pictures("sizes"),
        ],
        reading="the hidden values of {observations} observations are predicted with an rms error of {rms_error}.",
        notes=["Single values can be covered while their mean is not: the model then takes their errors as unrelated."],
        tabled=["quantity"],
        question="Do the model's error bars hold against data that it was not shown?",
        terms="A region of each test observation is hidden: a box a quarter as wide as the picture, or a quarter of a "
        "vector. The model draws it, given the rest. The truth should lie inside 90% of the draws' 90% intervals.",
        verdicts=[_in_words(label, result) for label, result in results.items()],
    )


def _in_words(label: str, result: xr.Dataset) -> str:
    words = next(words for verdict, words in IN_WORDS.items() if verdict in result["verdict"].values)
    values, means = result["coverage"].values
    return f"{label}: {words}. Its 90% intervals hold {values:.0%} of hidden values, and {means:.0%} of regions' means."
