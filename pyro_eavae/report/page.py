"""The one report builder: sections in; a self-contained page, its JSON and its figures out."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_eavae import __version__
from pyro_eavae.errors import UsageError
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
from pyro_eavae.report.section import FIGURE_FORMATS, Image, Section, Table, template


@dataclass(eq=False)
class Report:
    """What `analyze`, `compare`, `ppc`, `audit` and `reproduce` return. It shows itself in a notebook.

    `report["contrast"]` is a section. Its `figures` are matplotlib's, by name, and its `plot(name, axes)` draws one of
    them on your own axes. Its `table` is a DataFrame, and its `results[run.name]` an `xarray.Dataset`.

    Parameters
    ----------
    title : str
        The page's heading.
    summary : list of str
        The verdicts with which the page begins. Those of its sections follow them.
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
    about : list of str, optional
        Paragraphs that follow the verdicts, such as what each run is.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> print(ea.Report("A title", ["A verdict."], []))
    A title
    A verdict.
    """

    title: str
    summary: list[str]
    sections: list[Section]
    skipped: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    lead: Sequence[Table] = ()
    table: pd.DataFrame | None = None
    about: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.summary = [*self.summary, *(verdict for section in self.sections for verdict in section.verdicts)]

    def __getitem__(self, name: str) -> Section:
        by_name = {section.name: section for section in self.sections}
        if name not in by_name:
            raise KeyError(" ".join([f"There is no section {name!r}, only {list(by_name)}.", *self.skipped]))
        return by_name[name]

    def __repr__(self) -> str:
        return "\n".join([self.title, *self.summary, *self.about])

    def html(self) -> str:
        """The whole page, which needs no other file and no network."""
        return self._page([section.images for section in self.sections])

    def save(self, out: str | Path, overwrite: bool = False, figure_format: str = "svg") -> Path:
        """Write `report.html`, `results.json` and `figures/` into a folder.

        Parameters
        ----------
        out : str or Path
            The folder. It is made if need be.
        overwrite : bool, default False
            Whether to replace another report there.
        figure_format : {"svg", "pdf", "png"}, default "svg"
            Of the files in `figures/`.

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
        >>> ea.Report("A title", [], []).save("out", figure_format="pdf").name
        'report.html'
        """
        with report_folder(out, self._json(), overwrite, figure_format=figure_format) as outputs:
            self.write(out, outputs, figure_format=figure_format)
        return Path(out, PAGE_FILE)

    def save_with_run(self, folder: Path, figure_format: str = "svg") -> Path:
        """Save this as a run's own report, in place of any that the run had. No other report can replace it."""
        with locked(folder):
            remove_run_report(folder)
            self.write(folder, Outputs(RUN_REPORT), figure_format=figure_format)
        return folder / PAGE_FILE

    def write(
        self,
        folder: str | Path | None,
        outputs: Outputs,
        others: Iterable[tuple[str, bytes]] = (),
        figure_format: str = "svg",
    ) -> None:
        """Write into a locked folder, if any, with `others` by name. A file that fails does not stop the rest."""
        if folder is None:
            return
        images = [section.images for section in self.sections]
        figures = images if figure_format == "svg" else [section.files(figure_format) for section in self.sections]
        files: dict[str, str | bytes] = {
            PAGE_FILE: self._page(images),
            RESULTS_FILE: self._json(),
            **{f"{FIGURES_FOLDER}/{name}.{figure_format}": content for name, content, _ in chain(*figures)},
        }
        paths = [Path(folder, name) for name in files]
        outputs.check(*paths)
        for figure in Path(folder, FIGURES_FOLDER).glob("*"):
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

    def _page(self, images: list[list[Image]]) -> str:
        return template().render(report=self, images=images, version=__version__)

    def _json(self) -> str:
        content = {
            "title": self.title,
            "summary": [*self.summary, *self.about],
            **self.facts,
            "skipped": self.skipped,
            "results": {section.name: section.as_json() for section in self.sections},
        }
        return json.dumps(content, indent=1, allow_nan=False) + "\n"

    def _repr_html_(self) -> str:
        return template().module.body(self, [section.images for section in self.sections])  # type: ignore[attr-defined]


@contextmanager
def report_folder(
    out: str | Path | None, origin: Any, overwrite: bool, others: Iterable[str] = (), figure_format: str = "svg"
) -> Iterator[Outputs]:
    """Lock `out` for a report and for the `others` files beside it. It fails before the long work, not after it."""
    if figure_format not in FIGURE_FORMATS:
        raise UsageError(f"figure_format is one of {', '.join(FIGURE_FORMATS)}, and not {figure_format!r}.")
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
