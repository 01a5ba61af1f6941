"""One question of a report: each run's labelled result, and the sentences, figures and tables that show it."""

import base64
import io
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_eavae.errors import UsageError
from pyro_eavae.report.panels import Panel, Series, label_of
from pyro_eavae.report.style import ReportFigure, colours, styled
from pyro_eavae.results import LEAST_P_VALUE

LARGEST_JSON_ARRAY = 500
USUAL_LEGEND, LEGEND_ROW = 3, 0.05  # entries, and each further one's share of a figure's height
QUESTIONS = tomllib.loads(Path(__file__).with_name("questions.toml").read_text("utf-8"))
# Each format, and the metadata that keep its files free of a date.
FIGURE_FORMATS = {"svg": {"Date": None, "Creator": "pyro-eavae"}, "pdf": {"CreationDate": None}, "png": {}}


class Table(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Image(NamedTuple):
    name: str
    content: bytes
    kind: str = "svg+xml"

    @property
    def address(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass(eq=False, repr=False)
class Section:
    """One question. `results` holds each run's answer, and `reading` is a sentence to fill from its numbers.

    Every single number of a result is tabled, and so is every variable along a dimension in `tabled`. The `verdicts`
    go to the top of the page.
    """

    name: str
    title: str
    results: dict[str, xr.Dataset] = field(default_factory=dict)
    panels: Sequence[Panel] = ()
    reading: str = ""
    notes: Sequence[str] = ()
    tabled: Sequence[str] = ()
    comparison: xr.Dataset | None = None
    question: str = ""
    terms: str = ""
    verdicts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.question and self.name in QUESTIONS:
            self.question, self.terms = QUESTIONS[self.name]["question"], QUESTIONS[self.name]["terms"]

    @property
    def figures(self) -> dict[str, Figure]:
        """Matplotlib figures by name. They are drawn anew on each access, with the `rcParams` of that moment."""
        figures: dict[str, Figure] = {}
        with styled():
            for name, (panel, runs) in self._plots().items():
                figure = figures[name] = ReportFigure(layout="constrained")
                panel.plot(axes := figure.add_subplot(), runs)
                long_legend = max(0, len(axes.get_legend_handles_labels()[1]) - USUAL_LEGEND) * LEGEND_ROW
                figure.set_figheight(figure.get_figheight() * (panel.height(runs[0].result) + long_legend))
        return figures

    def plot(self, name: str, axes: Axes) -> None:
        """Draw the one of `figures` that has this name on your own matplotlib axes."""
        if name not in (plots := self._plots()):
            raise UsageError(f"The section {self.name} has no figure {name!r}. It has {list(plots)}.")
        panel, runs = plots[name]
        with styled():
            panel.plot(axes, runs)

    @property
    def table(self) -> pd.DataFrame:
        """The numbers of the page's tables: a row for each run, or for each run and each row of its own table."""
        frames = {}
        for run, result in self.results.items():
            dims = {(), *((dim,) for dim in self.tabled)}
            numbers = result[[name for name, values in result.data_vars.items() if values.dims in dims]]
            frames[run] = numbers.to_dataframe() if numbers.dims else pd.DataFrame([_numbers(numbers, raw=True)])
        table = pd.concat(frames, names=["run"]) if frames else pd.DataFrame()
        if table.index.nlevels == 1:
            return table
        return table.droplevel(0 if "run" in self.tabled else [] if self.tabled else 1)

    def readings(self) -> list[str]:
        """One sentence per run. A clause is left out if the run lacks one of its numbers."""
        sentences = []
        for run, result in self.results.items():
            numbers = {name: show(value) for name, value in _numbers(result).items() if value == value}
            clauses = self.reading.removesuffix(".").split("; ")
            known = [clause for clause in clauses if clause and numbers.keys() >= set(re.findall(r"{(\w+)}", clause))]
            if known:
                sentences.append(f"{run}: {'; '.join(known).format_map(numbers)}.")
        return sentences

    @property
    def images(self) -> list[Image]:
        """The figures as the page holds them."""
        return self.files("svg")

    def files(self, figure_format: str) -> list[Image]:
        files = []
        for name, figure in self.figures.items():
            content = io.BytesIO()
            figure.savefig(content, format=figure_format, metadata=FIGURE_FORMATS[figure_format])
            files.append(Image(file_name(f"{self.name}-{name}"), content.getvalue()))
        return files

    def tables(self) -> Iterator[Table]:
        for results in (self.results, {"EA-VAE against its twin": self.comparison} if self.comparison else {}):
            labels = {name: label_of(result[name]) for result in results.values() for name in _numbers(result)}
            rows = [
                [label, *(_numbers(result).get(name) for result in results.values())] for name, label in labels.items()
            ]
            if rows:
                yield Table("", ["", *results], rows)
        for dim in self.tabled:
            for run, result in self.results.items():
                columns = [values for values in result.data_vars.values() if values.dims == (dim,)]
                rows = list(map(list, zip(*(values.values.tolist() for values in (result[dim], *columns)))))
                yield Table(run, [dim, *map(label_of, columns)], rows)

    def as_json(self) -> dict[str, Any]:
        results = self.results | ({"comparison": self.comparison} if self.comparison else {})
        return {
            run: {
                name: _plain(array)
                for name, array in result.variables.items()
                if array.ndim < 3 and array.size <= LARGEST_JSON_ARRAY
            }
            for run, result in results.items()
        }

    def _plots(self) -> dict[str, tuple[Panel, list[Series]]]:
        """By the figure's name. A panel with room for only one run has a figure for each, numbered from 1."""
        every = [Series(run, result, colour) for (run, result), colour in zip(self.results.items(), colours())]
        plots: dict[str, tuple[Panel, list[Series]]] = {}
        for panel in self.panels:
            runs = [each for each in every if panel.name in each.result]
            if panel.is_per_run and len(every) > 1:
                numbers = {run: number for number, run in enumerate(self.results, 1)}
                plots |= {f"{panel.name}-{numbers[each.run]}": (panel, [each]) for each in runs}
            elif runs:
                plots[panel.name] = panel, runs
        return plots

    def __repr__(self) -> str:
        return "\n".join([self.title, *self.readings()])

    def _repr_html_(self) -> str:
        return template().module.section(self, self.images)  # type: ignore[attr-defined]


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:100]


def show(value: Any) -> str:
    """A table cell or a number in a sentence."""
    if value is None or value != value:
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}" if abs(value) >= 10 else f"{value:.3g}"
    return str(value)


@cache
def template() -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__ or "", ""), autoescape=True)
    environment.filters["show"] = show
    return environment.get_template("page.html")


def _numbers(result: xr.Dataset, raw: bool = False) -> dict[str, Any]:
    """Its single numbers. Unless `raw`, a p-value that is too small for floating point is given in words."""
    numbers = {str(name): values.item() for name, values in result.data_vars.items() if values.ndim == 0}
    vanishing = [name for name in numbers if "p-value" in label_of(result[name]) and numbers[name] <= LEAST_P_VALUE]
    return numbers if raw else numbers | dict.fromkeys(vanishing, f"below {LEAST_P_VALUE:g}")


def _plain(array: xr.Variable) -> Any:
    values = array.values
    return (np.where(np.isfinite(values), values, None) if values.dtype.kind == "f" else values).tolist()  # type: ignore[call-overload]
