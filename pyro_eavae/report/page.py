"""The one report builder: sections of labelled results in; a self-contained page, its JSON and its figures out."""

import base64
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
import xarray as xr

from pyro_eavae import __version__
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.outputs import check_output, write_output
from pyro_eavae.report import kinds
from pyro_eavae.report.panels import STYLE, Panel, label_of
from pyro_eavae.report.questions import QUESTIONS

LARGEST_JSON_ARRAY = 500
LEAST_P_VALUE = 1e-15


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


@dataclass(eq=False)
class Section:
    """One question. `results` holds each run's answer, and `reading` is a sentence to fill from its numbers.

    Every single number of a result is tabled, and so is every variable along a dimension in `tabled`.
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

    def __post_init__(self) -> None:
        if not self.question:
            self.question, self.terms = QUESTIONS.get(self.name, ("", ""))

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

    @cached_property
    def images(self) -> list[Image]:
        images = []
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            for panel in self.panels:
                for number, figure in enumerate(panel.figures(self.results), 1):
                    content = io.BytesIO()
                    figure.savefig(content, format="svg", dpi=150, metadata={"Date": None, "Creator": "pyro-eavae"})
                    images.append(Image(file_name(f"{self.name}-{panel.name}-{number}"), content.getvalue()))
        return images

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

    def _repr_html_(self) -> str:
        return _template().module.section(self)  # type: ignore[attr-defined]


@dataclass(eq=False)
class Report:
    """What `analyze`, `ppc`, `audit` and `reproduce` return. It shows itself in a notebook.

    `report["contrast"]` is a section, and `report["contrast"].results[run]` an `xarray.Dataset`.
    """

    title: str
    summary: list[str]
    sections: list[Section]
    skipped: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    lead: Table | None = None

    def __getitem__(self, name: str) -> Section:
        return {section.name: section for section in self.sections}[name]

    def __repr__(self) -> str:
        return "\n".join([self.title, *self.summary])

    def html(self) -> str:
        return _template().render(report=self, version=__version__)

    def save(self, out: str | Path) -> Path:
        """Write `report.html`, `results.json` and `figures/*.svg` into the folder, and return the page's path.

        An earlier report there is replaced, unless it is a run's own. Any other file of those names is an error.
        """
        return self._save(Path(out), is_run_report=False)

    def save_with_run(self, folder: Path) -> Path:
        """Save this as the run's own report, which only another such report may replace."""
        return self._save(folder, is_run_report=True)

    def _save(self, folder: Path, is_run_report: bool) -> Path:
        content = {
            "title": self.title,
            "summary": self.summary,
            **self.facts,
            "is_run_report": is_run_report,
            "skipped": self.skipped,
            "results": {section.name: section.as_json() for section in self.sections},
        }
        results, page = json.dumps(content, indent=1, allow_nan=False) + "\n", self.html()
        images = (image for section in self.sections for image in section.images)
        figures = {folder / kinds.FIGURES_FOLDER / f"{image.name}.svg": image.content for image in images}
        check_report_folder(folder, is_run_report=is_run_report)
        for path in figures:
            check_output(path, kinds.FIGURE)
        for path, figure in figures.items():
            write_output(path, kinds.FIGURE, figure)
        write_output(folder / kinds.RESULTS_FILE, kinds.RESULTS, results)
        write_output(folder / kinds.PAGE_FILE, kinds.REPORT_PAGE, page)
        return folder / kinds.PAGE_FILE

    def _repr_html_(self) -> str:
        return _template().module.body(self)  # type: ignore[attr-defined]


def check_report_folder(out: str | Path | None, netcdf: Iterable[str] = (), *, is_run_report: bool = False) -> None:
    """Fail before the long work, not after it. `netcdf` names the `.nc` files that will be saved beside the report."""
    if out is None:
        return
    folder = Path(out)
    if kinds.holds_run_report(folder) and not is_run_report:
        raise UsageError(f"{folder} holds a run, whose own report this would replace. Give another --out.")
    check_output(folder / kinds.PAGE_FILE, kinds.REPORT_PAGE)
    check_output(folder / kinds.RESULTS_FILE, kinds.RESULTS)
    for name in netcdf:
        check_output(folder / name, kinds.DRAWS)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EavaeError(f"Cannot write a report into {out}: {error.strerror}. Give another --out.") from None


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:100]


def show(value: Any) -> str:
    """A table cell or a number in a sentence."""
    if value is None or value != value:
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}" if abs(value) >= 10 else f"{value:.3g}"
    return str(value)


def _numbers(result: xr.Dataset) -> dict[str, Any]:
    return {str(name): _number(values) for name, values in result.data_vars.items() if values.ndim == 0}


def _number(value: xr.DataArray) -> Any:
    """A p-value is never 0, though it may be too small for floating point."""
    is_vanishing = "p-value" in label_of(value) and value.item() < LEAST_P_VALUE
    return f"below {LEAST_P_VALUE:g}" if is_vanishing else value.item()


def _plain(array: xr.Variable) -> Any:
    values = array.values
    return (np.where(np.isfinite(values), values, None) if values.dtype.kind == "f" else values).tolist()  # type: ignore[call-overload]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__ or "", ""), autoescape=True)
    environment.filters["show"] = show
    return environment.get_template("page.html")
