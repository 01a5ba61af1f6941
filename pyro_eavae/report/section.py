"""One question of a report: each run's labelled result, and the sentences, figures and tables that show it."""

import base64
import io
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_eavae.errors import UsageError
from pyro_eavae.report.panels import Panel, Series, coloured, label_of
from pyro_eavae.report.style import ReportFigure, styled
from pyro_eavae.results import LEAST_P_VALUE

LARGEST_JSON_ARRAY = 500
USUAL_LEGEND, LEGEND_ROW = 3, 0.05  # entries, and each further one's share of a figure's height
QUESTIONS = tomllib.loads(Path(__file__).with_name("questions.toml").read_text("utf-8"))
# Each format, and the metadata that keep its files free of a date.
FIGURE_FORMATS = {"svg": {"Date": None, "Creator": "pyro-eavae"}, "pdf": {"CreationDate": None}, "png": {}}
PAGES = jinja2.Environment(loader=jinja2.PackageLoader("pyro_eavae.report", ""), autoescape=True)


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

    Every single number of a result is tabled, and so is every variable that has one for each of some names, such as
    for each domain. `comparison` is of an EA-VAE with its twin. The `verdicts` go to the top of the page.
    """

    name: str
    title: str
    results: dict[str, xr.Dataset] = field(default_factory=dict)
    panels: Sequence[Panel] = ()
    reading: str = ""
    notes: Sequence[str] = ()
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
                figure.set_figheight(figure.get_figheight() * (panel.height(runs[0].result[panel.name]) + long_legend))
        return figures

    def plot(self, name: str, axes: Axes) -> None:
        """Draw the one of `figures` that has this name on your own matplotlib axes."""
        with styled():
            if name not in (plots := self._plots()):
                raise UsageError(f"The section {self.name} has no figure {name!r}. It has {list(plots)}.")
            panel, runs = plots[name]
            panel.plot(axes, runs)

    @property
    def table(self) -> pd.DataFrame:
        """The numbers of the page's tables: a row for each run, or for each run and each row of its own table."""
        frames = []
        for run, result in self.results.items():
            numbers = _tabled(result) if "run" in result.dims else _tabled(result).expand_dims(run=[run])
            frames.append(numbers.to_dataframe(list(dict.fromkeys(["run", *numbers.dims]))))
        return pd.concat(frames) if frames else pd.DataFrame()

    def readings(self) -> list[str]:
        """One sentence per run. A clause is left out if the run lacks one of its numbers."""
        sentences = []
        for run, result in self.results.items():
            numbers = {name: _in_words(number) for name, number in _numbers(result).items() if number.notnull()}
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
            columns = list(map(_numbers, results.values()))
            labels = {name: label_of(number) for column in columns for name, number in column.items()}
            rows = [[label, *(_in_words(column.get(name)) for column in columns)] for name, label in labels.items()]
            if rows:
                yield Table("", ["", *results], rows)
        for run, result in self.results.items():
            if lists := [values for values in _tabled(result).values() if values.ndim]:
                lists.insert(0, result[lists[0].dims[0]])
                yield Table(run, list(map(label_of, lists)), list(zip(*(values.values.tolist() for values in lists))))

    def as_json(self) -> dict[str, Any]:
        results = self.results | ({"comparison": self.comparison} if self.comparison else {})
        return {run: dict(_short_arrays(result)) for run, result in results.items()}

    def _plots(self) -> dict[str, tuple[Panel, list[Series]]]:
        """By the figure's name. A panel with room for only one run has a figure for each, numbered from 1."""
        plots: dict[str, tuple[Panel, list[Series]]] = {}
        for panel in self.panels:
            for number, series in enumerate(coloured(self.results), 1):
                if panel.name in series.result:
                    name = f"{panel.name}-{number}" if panel.is_per_run and len(self.results) > 1 else panel.name
                    plots.setdefault(name, (panel, []))[1].append(series)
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


def template() -> jinja2.Template:
    return PAGES.get_template("page.html", globals={"show": show})


def _numbers(result: xr.Dataset) -> dict[str, xr.DataArray]:
    return {str(name): values for name, values in result.items() if values.ndim == 0}


def _in_words(number: xr.DataArray | None) -> str:
    if number is not None and "p-value" in label_of(number) and number <= LEAST_P_VALUE:
        return f"below {LEAST_P_VALUE:g}"
    return show(number if number is None else number.item())


def _tabled(result: xr.Dataset) -> xr.Dataset:
    along_names = [(dim,) for dim in result.dims if result[dim].dtype.kind in "UO"]
    return result[[name for name, values in result.items() if values.dims in [(), *along_names]]]


def _short_arrays(result: xr.Dataset) -> Iterator[tuple[Any, Any]]:
    """As plain lists, with None for what is not finite."""
    for name, array in result.variables.items():
        if array.ndim < 3 and array.size <= LARGEST_JSON_ARRAY:
            is_finite = array.dtype.kind != "f" or np.isfinite(array.values)
            yield name, np.where(is_finite, array.values, np.array(None)).tolist()
