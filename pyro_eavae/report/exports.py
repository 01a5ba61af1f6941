"""Scores and encodings as files."""

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

FIRST_COLUMNS = ("index", "path", "picture", "row", "column", "error", "s_mean", "s_std")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", " ")
# What goes before text that a spreadsheet would run as a formula. With `./`, a path still names the same file.
TEXT_COLUMNS = {"path": "./", "picture": "./", "index": "'"}


def save_csv(table: pd.DataFrame, path: Path) -> None:
    table = table.reset_index(drop=True)
    for column in table.columns.intersection(list(TEXT_COLUMNS)):
        texts = [TEXT_COLUMNS[column] + each if _is_formula(each) else each for each in table[column]]
        table[column] = pd.Series(texts, dtype=object)
    table.to_csv(path, index=False, lineterminator="\r\n", errors="backslashreplace")


def _is_formula(value: object) -> bool:
    return isinstance(value, str) and value.startswith(FORMULA_STARTS)


def _save_npz(codes: xr.Dataset, path: Path) -> None:
    texts = {name: codes[name].astype(str) for name in codes.variables if codes[name].dtype == object}
    with path.open("wb") as archive:
        np.savez(archive, allow_pickle=False, **codes.assign(texts).variables)  # type: ignore[arg-type]


def _save_table(codes: xr.Dataset, path: Path) -> None:
    """A variable with several values for each input has a numbered column for each."""
    parts = []
    for name in dict.fromkeys(name for name in [*FIRST_COLUMNS, *codes] if name in codes):
        values = codes[name].values
        parts.append(pd.DataFrame({name: values}) if values.ndim == 1 else pd.DataFrame(values).add_prefix(f"{name}_"))
    save_csv(pd.concat(parts, axis=1), path)


def _save_netcdf(codes: xr.Dataset, path: Path) -> None:
    # NetCDF's text is UTF-8, and a file's name need not be.
    for column in codes.variables.keys() & TEXT_COLUMNS:
        codes[column] = "path", [name.encode(errors="backslashreplace").decode() for name in codes[column].values]
    # The file is made in memory, because HDF5 crashes the process when a disk fills up under it.
    path.write_bytes(codes.to_netcdf(engine="h5netcdf"))


ENCODING_WRITERS = {".npz": _save_npz, ".csv": _save_table, ".nc": _save_netcdf}
