"""Scores and encodings as files."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import xarray as xr

from pyro_eavae.data.finding import find_files
from pyro_eavae.data.intensity import OutOfRange, Range
from pyro_eavae.errors import UsageError
from pyro_eavae.outputs import Kind, check_output, writing
from pyro_eavae.report import kinds
from pyro_eavae.report.maps import MapFolder
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.encode import encode
from pyro_eavae.scoring.inputs import Prepared
from pyro_eavae.scoring.score import COLUMNS, score_chunks

STRANGEST = 24
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", " ")
PATH_COLUMNS = ("path", "picture")
SCORES = Kind("a table of scores", lambda file: kinds.csv_header(file) in (COLUMNS, [*COLUMNS, "known_outlier"]))


@dataclass
class Tally:
    """What is kept while rows stream to the file: counts, scores by whether they are known outliers, the strangest."""

    flagged: int = 0
    errors: int = 0
    first_error: str = ""
    scores: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    strangest: list[tuple[float, float, Prepared]] = field(default_factory=list)

    def add(self, table: pd.DataFrame, inputs: list[Prepared], known: bool) -> None:
        scored, failed = table[table["error"] == ""], table[table["error"] != ""]
        self.flagged += int(scored["flagged"].sum())
        self.errors += len(failed)
        self.first_error = self.first_error or "".join(f"{row.path}: {row.error}" for row in failed[:1].itertuples())
        self.scores[known] += scored["outlier_score"].tolist()
        rows = zip(scored["outlier_score"], scored["p_value"], (inputs[index] for index in scored.index))
        self.strangest = heapq.nlargest(STRANGEST, [*self.strangest, *rows], key=lambda row: row[0])

    @property
    def scored(self) -> int:
        return sum(map(len, self.scores.values()))


def write_scores(
    run: Run,
    paths: Sequence[str],
    out: Path,
    rate: float,
    intensity_range: Range | None,
    out_of_range: OutOfRange | None,
    outliers: Sequence[str] = (),
    maps: Path | None = None,
) -> Tally:
    """Stream one CSV row per image, and its map into `maps`. Files under `outliers` are scored once, as known."""
    known = find_files(outliers, without=maps)
    real = set(map(os.path.realpath, known))
    ordinary = [file for file in find_files(paths, without=maps) if not known or os.path.realpath(file) not in real]
    map_folder = MapFolder(maps, [*known, *ordinary]) if maps else None
    tally = Tally()
    with writing(out, SCORES, [*known, *ordinary]) as scratch, _open_csv(scratch) as file:
        for files, is_known in ((ordinary, False), (known, True)):
            for table, inputs in score_chunks(run, files, rate, intensity_range, out_of_range) if files else ():
                tally.add(table, inputs, is_known)
                _append_csv(table.assign(known_outlier=is_known) if known else table, file)
                if map_folder:
                    map_folder.add(run, [item for item, error in zip(inputs, table["error"]) if not error])
    return tally


def write_encodings(
    run: Run,
    paths: Sequence[str],
    out: Path,
    intensity_range: Range | None,
    out_of_range: OutOfRange | None,
    refine: bool,
) -> xr.Dataset:
    files = find_files(paths)
    save = {".npz": _save_npz, ".csv": _save_csv, ".nc": _save_netcdf}.get(out.suffix.lower())
    if save is None:
        raise UsageError(f"--out must end in .npz, .csv or .nc, and it is {out.name}.")
    check_output(out, kinds.ENCODINGS, files)
    codes = encode(run, files, intensity_range, out_of_range, refine=refine)
    with writing(out, kinds.ENCODINGS) as scratch:
        save(codes, scratch)
    return codes


def _save_npz(codes: xr.Dataset, path: Path) -> None:
    arrays = {str(name): array.values for name, array in codes.variables.items()}
    with path.open("wb") as archive:
        np.savez(archive, allow_pickle=False, **arrays)


def _save_csv(codes: xr.Dataset, path: Path) -> None:
    first = [name for name in ("path", "picture", "row", "column", "error") if name in codes.variables]
    parts = [pd.DataFrame({name: codes[name].values for name in first})]
    for name in ("s_mean", "s_std", "z_mean", "z_std"):
        values = codes[name].values
        parts.append(pd.DataFrame({name: values}) if values.ndim == 1 else pd.DataFrame(values).add_prefix(f"{name}_"))
    with _open_csv(path) as file:
        _append_csv(pd.concat(parts, axis=1), file)


def _save_netcdf(codes: xr.Dataset, path: Path) -> None:
    """NetCDF's text is UTF-8, and a file's name need not be."""
    names = {
        column: ("path", [name.encode(errors="backslashreplace").decode() for name in codes[column].values])
        for column in PATH_COLUMNS
        if column in codes.variables
    }
    codes.assign(names).to_netcdf(path, engine="h5netcdf")


def _open_csv(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _append_csv(table: pd.DataFrame, file: TextIO) -> None:
    """A path that a spreadsheet would run as a formula gets `./` in front, which names the same file."""
    paths = {
        column: pd.Series(
            [f"./{path}" if path.startswith(FORMULA_STARTS) else path for path in table[column]], dtype=object
        )
        for column in PATH_COLUMNS
        if column in table
    }
    table.assign(**paths).to_csv(file, header=not file.tell(), index=False, lineterminator="\r\n")
