"""A user's table: reading it from a CSV file, and telling which of its columns are modelled."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.schema import listed, select

CSV_NAME = re.compile(r".*\.[ct]sv(\.gz)?", re.IGNORECASE)
SEPARATORS = ",\t;"
INDEX_NAME = re.compile(r"Unnamed: 0|index|id", re.IGNORECASE)  # the first is pandas's name for a blank one
WRITTEN_NUMBER = r"\W*\d+([,.' ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?\W*"  # such as 1,5 or $1,200 or <0.1
HEADER_ADVICE = "The first line must name every column, with no title above it"


def read_csv(file: str) -> pd.DataFrame:
    """Its separator gives the first line the most names. A first column that counts the rows is its index."""
    try:
        separator = max(SEPARATORS, key=lambda each: pd.read_csv(file, sep=each, nrows=0, index_col=False).shape[1])
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            frame = pd.read_csv(file, sep=separator, index_col=False, skipinitialspace=True, low_memory=False)
    except UnicodeError:
        raise EavaeError(f"{file} is not UTF-8 text. Save it as UTF-8, or read it with pandas yourself.") from None
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise EavaeError(
            f"The rows of {file} do not match its header ({str(error).strip()}). {HEADER_ADVICE}, and numbers need a "
            "decimal point, not a comma."
        ) from None
    except (ValueError, OSError, EOFError) as error:
        raise EavaeError(f"{file} cannot be read as a table: {error}.") from None
    frame = frame.dropna(how="all", ignore_index=True).rename(columns=str.strip)
    for name in frame.columns[frame.dtypes.map(is_string_dtype).to_numpy(bool)]:
        frame[name] = frame[name].replace(r"\s+$", "", regex=True)
    _check_layout(frame, file)
    first = frame.iloc[:, 0]
    counts_rows = any(first.eq(frame.index + start).all() for start in (0, 1))
    return frame.set_axis(pd.Index(first, int)) if counts_rows else frame


def row_names(frame: pd.DataFrame) -> pd.Index:
    """The first column if it is named as an index or holds distinct texts, and else the table's own index."""
    if frame.empty or not frame.index.equals(pd.RangeIndex(len(frame))):
        return frame.index
    first = frame.iloc[:, 0]
    is_index = INDEX_NAME.fullmatch(str(first.name)) or (is_string_dtype(first) and first.is_unique)
    return pd.Index(first.convert_dtypes().tolist()) if is_index else frame.index


def modelled_columns(frame: pd.DataFrame, named: Sequence[str], say: Callable[[str], None]) -> pd.DataFrame:
    """The columns of numbers, but for an index and those that were `named` for another use."""
    select(frame, list(dict.fromkeys([*named, *frame.columns])))
    index = [name for name in frame.columns if INDEX_NAME.fullmatch(name) or name == frame.index.name]
    frame = frame.drop(columns=[*named, *index])
    unsure = [name for name, kind in frame.dtypes.items() if is_string_dtype(kind)]
    frame = frame.assign(**{name: _as_numbers(frame[name]) for name in unsure})
    is_modelled = np.array([kind.kind in "biuf" for kind in frame.dtypes], bool) & frame.notna().any().to_numpy()
    if not is_modelled.any():
        raise UsageError(
            f"The table has no column of numbers to model, among {listed(frame.columns)}. {HEADER_ADVICE}."
        )
    if left_out := [*sorted(set(index) - {"Unnamed: 0", *named}), *frame.columns[~is_modelled]]:
        say(f"Left out, as they hold text, an index or nothing: the columns {listed(left_out)}.")
    return frame.loc[:, is_modelled]


def _as_numbers(column: pd.Series) -> pd.Series:
    """Text stays text. Numbers that are written wrongly must not pass for it, and be left out."""
    with suppress(ValueError, TypeError):
        return pd.to_numeric(column)
    texts = column.dropna().astype(str)
    if texts.str.fullmatch(WRITTEN_NUMBER).mean() <= 0.5:
        return column
    wrong = texts[pd.to_numeric(texts, errors="coerce").isna()]
    raise UsageError(
        f"The column {column.name!r} holds numbers, but {wrong.iloc[0]!r} in row {wrong.index[0]} is not one. Write "
        "them with a decimal point, not a comma, and with no unit or thousands separator, and leave missing ones "
        f"empty. {HEADER_ADVICE}. To leave the column out, give it to --ignore."
    )


def _check_layout(frame: pd.DataFrame, file: str) -> None:
    """Refuse what pandas reads without complaint: no header, a title in its place, or a row of totals."""
    numbers, filled = frame.select_dtypes("number"), frame.columns[frame.notna().any()]
    lacks_header = filled[1:].str.startswith("Unnamed: ").any()
    if len(names := numbers.columns) and names.str.fullmatch(r"[-+]?\d[-+.\deE]*").all():
        is_in_order = (np.diff(pd.to_numeric(names, errors="coerce")) > 0).all()  # as years and wavelengths are
        lacks_header |= not (is_in_order or INDEX_NAME.fullmatch(frame.columns[0]))
    if lacks_header:
        raise EavaeError(f"{file} seems to have no header: it starts with {listed(frame.columns)}. {HEADER_ADVICE}.")
    last, others = numbers[-1:].to_numpy(float), numbers[:-1]
    is_total = np.isclose(last, others.sum().to_numpy(float), rtol=1e-3) & (last > others.max().to_numpy(float))
    if is_total.sum() > numbers.shape[1] / 2:
        raise EavaeError(f"The last row of {file} holds the totals of the others. Delete it.")
