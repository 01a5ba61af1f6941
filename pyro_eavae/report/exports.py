"""Scores and encodings as files."""

import heapq
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import xarray as xr

from pyro_eavae.outliers.assessment import Assessment

TOP_OUTLIERS = 24
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", " ")
# What goes before text that a spreadsheet would run as a formula. With `./`, a path still names the same file.
TEXT_COLUMNS = {"path": "./", "picture": "./", "index": "'"}


@dataclass
class ScoreSummary:
    """What is kept while rows stream to the file. `scores` are keyed by whether they are of known outliers."""

    flagged: int = 0
    errors: list[str] = field(default_factory=list)
    scores: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    top: list[tuple[str, Assessment]] = field(default_factory=list)

    def add(self, table: pd.DataFrame, scored: list[tuple[str, Assessment]], is_known: bool) -> None:
        self.flagged += int(table["flagged"].sum())
        self.errors += [f"{path}: {error}" for path, error in zip(table["path"], table["error"]) if error]
        self.scores[is_known] += [found.score for _, found in scored]
        # Scores compare only within one size of picture, so they only break ties.
        self.top = heapq.nsmallest(TOP_OUTLIERS, self.top + scored, key=lambda pair: (pair[1].p_value, -pair[1].score))


def open_csv(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def append_csv(table: pd.DataFrame, file: TextIO) -> None:
    table = table.copy()
    for column in table.columns.intersection(list(TEXT_COLUMNS)):
        is_formula = [isinstance(text, str) and text.startswith(FORMULA_STARTS) for text in table[column]]
        texts = [TEXT_COLUMNS[column] + text if escapes else text for text, escapes in zip(table[column], is_formula)]
        table[column] = pd.Series(texts, dtype=object)
    table.to_csv(file, header=not file.tell(), index=False, lineterminator="\r\n")


def _save_npz(codes: xr.Dataset, path: Path) -> None:
    arrays = {
        str(name): each.values.astype(str if each.dtype == object else each.dtype)
        for name, each in codes.variables.items()
    }
    with path.open("wb") as archive:
        np.savez(archive, allow_pickle=False, **arrays)


def _save_csv(codes: xr.Dataset, path: Path) -> None:
    first = [
        name for name in ("index", "path", "picture", "row", "column", "error", "s_mean", "s_std") if name in codes
    ]
    parts = []
    for name in dict.fromkeys([*first, *codes.data_vars]):
        values = codes[name].values
        parts.append(pd.DataFrame({name: values}) if values.ndim == 1 else pd.DataFrame(values).add_prefix(f"{name}_"))
    with open_csv(path) as file:
        append_csv(pd.concat(parts, axis=1), file)


def _save_netcdf(codes: xr.Dataset, path: Path) -> None:
    # NetCDF's text is UTF-8, and a file's name need not be.
    names = {
        column: ("path", [name.encode(errors="backslashreplace").decode() for name in codes[column].values])
        for column in TEXT_COLUMNS
        if column in codes
    }
    # The file is made in memory, because HDF5 crashes the process when a disk fills up under it.
    path.write_bytes(codes.assign(names).to_netcdf(engine="h5netcdf"))


ENCODING_WRITERS = {".npz": _save_npz, ".csv": _save_csv, ".nc": _save_netcdf}
