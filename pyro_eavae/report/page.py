"""The one report builder: sections of labelled results in; a self-contained page, its JSON and its figures out."""

import base64
import io
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
import pandas as pd
import xarray as xr

from pyro_eavae import __version__
from pyro_eavae.files import (
    FIGURES_FOLDER,
    PAGE_FILE,
    RESULTS_FILE,
    RUN_REPORT,
    Outputs,
    WriteError,
    has_unrecorded_report,
    is_our_output,
    locked,
    remove_run_report,
)
from pyro_eavae.report.panels import STYLE, Panel, label_of
from pyro_eavae.results import LEAST_P_VALUE

LARGEST_JSON_ARRAY = 500
QUESTIONS = tomllib.loads(Path(__file__).with_name("questions.toml").read_text("utf-8"))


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
        if not self.question and self.name in QUESTIONS:
            self.question, self.terms = QUESTIONS[self.name]["question"], QUESTIONS[self.name]["terms"]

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
    """What `analyze`, `compare`, `ppc`, `audit` and `reproduce` return. It shows itself in a notebook.

    `report["contrast"]` is a section, and `report["contrast"].results[run.name]` an `xarray.Dataset`.

    Parameters
    ----------
    title : str
        The page's heading.
    summary : list of str
        The findings, a paragraph each. `print(report)` shows them.
    sections : list of Section
        One for each question, with its results and figures.
    skipped : list of str, optional
        What was not run, and why.
    facts : dict, optional
        Plain values for programs to read, such as an audit's `verdict`.
    lead : list of Table, optional
        Tables that the page shows before its sections.
    table : pandas.DataFrame, optional
        From `compare`: one row for each run.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> report = ea.Report("A title", ["A finding."], [])
    >>> print(report)
    A title
    A finding.
    """

    title: str
    summary: list[str]
    sections: list[Section]
    skipped: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    lead: Sequence[Table] = ()
    table: pd.DataFrame | None = None

    def __getitem__(self, name: str) -> Section:
        return {section.name: section for section in self.sections}[name]

    def __repr__(self) -> str:
        return "\n".join([self.title, *self.summary])

    def html(self) -> str:
        """The whole page, which needs no other file and no network.

        Returns
        -------
        str
            The page's HTML.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> "<h1>A title</h1>" in ea.Report("A title", [], []).html()
        True
        """
        return _template().render(report=self, version=__version__)

    def save(self, out: str | Path, overwrite: bool = False) -> Path:
        """Write `report.html`, `results.json` and `figures/*.svg` into a folder.

        Parameters
        ----------
        out : str or Path
            The folder. It is made if need be.
        overwrite : bool, default False
            Whether to replace another report there.

        Returns
        -------
        Path
            The page's path.

        Raises
        ------
        UsageError
            If the folder holds another report, or files of those names that pyro-eavae did not write.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> ea.Report("A title", [], []).save("out").name
        'report.html'
        """
        with report_folder(out, self.html(), overwrite) as outputs:
            self.write(out, outputs)
        return Path(out, PAGE_FILE)

    def save_with_run(self, folder: Path) -> Path:
        """Save this as a run's own report, in place of any that the run had. No other report can replace it.

        Parameters
        ----------
        folder : Path
            The run's folder.

        Returns
        -------
        Path
            The page's path.

        Examples
        --------
        >>> from pathlib import Path
        >>> import pyro_eavae as ea
        >>> ea.Report("A title", [], []).save_with_run(Path("run")).is_file()
        True
        """
        with locked(folder):
            remove_run_report(folder)
            self.write(folder, Outputs(RUN_REPORT))
        return folder / PAGE_FILE

    def write(self, folder: str | Path | None, outputs: Outputs, others: Iterable[tuple[str, bytes]] = ()) -> None:
        """Write the report among a command's other outputs. A file that cannot be written does not stop the rest.

        Parameters
        ----------
        folder : str, Path or None
            A folder that the caller has locked. With None, nothing is written.
        outputs : Outputs
            The command's outputs, which say what may be replaced.
        others : iterable of (str, bytes), optional
            The names and contents of further files. Each is written before the next is asked for.

        Raises
        ------
        EavaeError
            If a file may not be replaced, or cannot be written.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> from pyro_eavae.report.page import report_folder
        >>> with report_folder("out", ["a command", "its options"], overwrite=False) as outputs:
        ...     ea.Report("A title", [], []).write("out", outputs)
        """
        if folder is None:
            return
        content = {
            "title": self.title,
            "summary": self.summary,
            **self.facts,
            "skipped": self.skipped,
            "results": {section.name: section.as_json() for section in self.sections},
        }
        images = [image for section in self.sections for image in section.images]
        files: dict[str, str | bytes] = {
            PAGE_FILE: self.html(),
            RESULTS_FILE: json.dumps(content, indent=1, allow_nan=False) + "\n",
            **{f"{FIGURES_FOLDER}/{image.name}.svg": image.content for image in images},
        }
        paths = [Path(folder, name) for name in files]
        outputs.check(*paths)
        for figure in Path(folder, FIGURES_FOLDER).glob("*.svg"):
            if figure not in paths and is_our_output(figure):  # it belongs to the report that this one replaces
                figure.unlink()
        failures = []
        for name, text in chain(files.items(), others):
            try:
                outputs.write(Path(folder, name), text)
            except WriteError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _repr_html_(self) -> str:
        return _template().module.body(self)  # type: ignore[attr-defined]


@contextmanager
def report_folder(
    out: str | Path | None, origin: Any, overwrite: bool, others: Iterable[str] = ()
) -> Iterator[Outputs]:
    """Lock `out` for a report and for the `others` files beside it. It fails before the long work, not after it."""
    outputs = Outputs(origin, overwrite=overwrite)
    if out is None:
        yield outputs
        return
    with locked(Path(out)):
        outputs.check(*(Path(out, name) for name in (PAGE_FILE, RESULTS_FILE, *others)))
        yield outputs


def check_run_report(folder: Path) -> None:
    """Refuse, before training, a folder in which the run's report would replace something else."""
    if not has_unrecorded_report(folder):
        Outputs(RUN_REPORT).check(folder / PAGE_FILE, folder / RESULTS_FILE)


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
    is_vanishing = "p-value" in label_of(value) and value.item() <= LEAST_P_VALUE
    return f"below {LEAST_P_VALUE:g}" if is_vanishing else value.item()


def _plain(array: xr.Variable) -> Any:
    values = array.values
    return (np.where(np.isfinite(values), values, None) if values.dtype.kind == "f" else values).tolist()  # type: ignore[call-overload]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__ or "", ""), autoescape=True)
    environment.filters["show"] = show
    return environment.get_template("page.html")
