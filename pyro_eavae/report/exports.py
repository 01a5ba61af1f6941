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

from pyro_eavae.analysis.inference_data import save_netcdf
from pyro_eavae.atomic import replacing
from pyro_eavae.data.files import find_files
from pyro_eavae.data.intensity import Range
from pyro_eavae.errors import UsageError
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.inputs import Prepared
from pyro_eavae.scoring.score import encode, score_chunks

STRANGEST = 24
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", " ")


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
    run: Run, paths: Sequence[str], out: Path, rate: float, intensity_range: Range | None, outliers: Sequence[str] = ()
) -> Tally:
    """Stream one CSV row per image. Files under `outliers` are scored once, and marked as known."""
    known = find_files(outliers)
    real = set(map(os.path.realpath, known))
    ordinary = [file for file in find_files(paths) if not known or os.path.realpath(file) not in real]
    _refuse_input(out, [*known, *ordinary])
    tally = Tally()
    with replacing(out) as scratch, _open_csv(scratch) as file:
        for files, is_known in ((ordinary, False), (known, True)):
            for table, inputs in score_chunks(run, files, rate, intensity_range) if files else ():
                tally.add(table, inputs, is_known)
                _append_csv(table.assign(known_outlier=is_known) if known else table, file)
    return tally


def write_encodings(run: Run, paths: Sequence[str], out: Path, intensity_range: Range | None) -> xr.Dataset:
    suffix, files = out.suffix.lower(), find_files(paths)
    if suffix not in (".npz", ".csv", ".nc"):
        raise UsageError(f"--out must end in .npz, .csv or .nc, and it is {out.name}.")
    _refuse_input(out, files)
    codes = encode(run, files, intensity_range)
    if suffix == ".nc":
        names = [path.encode(errors="backslashreplace").decode() for path in codes["path"].values]
        save_netcdf(codes.assign_coords(path=names), out)
        return codes
    with replacing(out) as scratch:
        if suffix == ".npz":
            with scratch.open("wb") as archive:
                np.savez(
                    archive, allow_pickle=False, **{str(name): array.values for name, array in codes.variables.items()}
                )
        else:
            wide = [pd.DataFrame(codes[name].values).add_prefix(f"{name}_") for name in ("z_mean", "z_std")]
            narrow = pd.DataFrame({name: codes[name].values for name in ("path", "error", "s_mean", "s_std")})
            with _open_csv(scratch) as file:
                _append_csv(pd.concat([narrow, *wide], axis=1), file)
    return codes


def _open_csv(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _append_csv(table: pd.DataFrame, file: TextIO) -> None:
    """A path that a spreadsheet would run as a formula gets `./` in front, which names the same file."""
    paths = [f"./{path}" if path.startswith(FORMULA_STARTS) else path for path in table["path"]]
    table.assign(path=pd.Series(paths, dtype=object)).to_csv(
        file, header=not file.tell(), index=False, lineterminator="\r\n"
    )


def _refuse_input(out: Path, files: list[str]) -> None:
    if out.exists() and any(os.path.exists(file) and out.samefile(file) for file in files):
        raise UsageError(f"{out} is one of the inputs. Give another --out.")
