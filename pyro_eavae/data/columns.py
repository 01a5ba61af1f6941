"""A user's table: reading it from a CSV file, and telling which of its columns are modelled."""

import logging
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.schema import column_names, listed, select

log = logging.getLogger(__name__)

CSV_NAME = re.compile(r".*\.(csv|tsv|txt)(\.gz)?", re.IGNORECASE)
SEPARATORS = ",\t;|"
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")  # not "None", which may be a class
INDEX_NAME = re.compile(r"Unnamed: 0[.\d]*|index|id", re.IGNORECASE)  # the first is pandas's name for a blank one
WRITTEN_NUMBER = r"\W*\d+([,.' ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?\W*"  # such as 1,5 or $1,200 or <0.1
HEADER_ADVICE = "The first line must name every column, between commas, semicolons or tabs, with no title above it"


def read_csv(file: str, as_text: Collection[str | None] = ()) -> pd.DataFrame:
    """A CSV file as a table, read with the separator that splits its first line into the most names.

    The columns in `as_text` hold classes. They are not read as numbers, so that 1.1 and 1.10 stay different.
    """
    try:
        headers = {each: pd.read_csv(file, sep=each, nrows=0, index_col=False).columns for each in SEPARATORS}
        separator = max(headers, key=lambda each: len(headers[each]))
        texts = {name.lstrip(): str for name in headers[separator] if name.strip() in as_text or _is_index(name)}
        options = {"index_col": False, "skipinitialspace": True, "low_memory": False, "keep_default_na": False}
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            frame = pd.read_csv(file, sep=separator, dtype=texts, na_values=MISSING, **options)
    except UnicodeError:
        raise EavaeError(f"{file} is not UTF-8 text. Save it as UTF-8, or read it with pandas yourself.") from None
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise EavaeError(
            f"The rows of {file} do not match its header ({str(error).strip()}). {HEADER_ADVICE}, and that of "
            "any row names too. Numbers need a decimal point, not a comma."
        ) from None
    except (ValueError, OSError, EOFError) as error:
        raise EavaeError(f"{file} cannot be read as a table: {error}.") from None
    frame = frame.dropna(how="all", ignore_index=True).rename(columns=str.strip)
    for name in frame.columns[frame.dtypes.map(is_string_dtype).to_numpy(bool)]:
        frame[name] = frame[name].replace([r"\s+$", r"^(\d+)\.0$"], ["", r"\1"], regex=True)
    _check_layout(frame, file)
    return frame.set_axis(_row_names(frame.iloc[:, 0]))


def _row_names(first: pd.Series) -> pd.Index:
    """A file's first column, if it counts the rows, is named as an index or holds distinct texts."""
    if any(first.eq(first.index + start).all() for start in (0, 1)):
        return pd.Index(first, int)
    if first.astype(str).str.fullmatch(r"0|[1-9]\d{0,17}").all() and _is_index(str(first.name)):
        return pd.Index(first.to_numpy(int))
    is_index = _is_index(str(first.name)) or (is_string_dtype(first) and first.is_unique)
    return pd.Index(first.tolist()) if is_index else first.index


def _is_index(name: str) -> bool:
    return bool(INDEX_NAME.fullmatch(name.strip()))


def modelled_columns(frame: pd.DataFrame, named: Sequence[str], beside: Iterable[Any]) -> pd.DataFrame:
    """The columns of numbers, but for an index and those that have another use.

    Those are `named`, or were given `beside` the table by their values, as `table["age"]`.
    """
    named = [*named, *(name for name in column_names(*beside) if name in frame)]
    select(frame, list(dict.fromkeys([*named, *frame.columns])))
    index = [name for name in frame.columns if _is_index(name) or name == frame.index.name]
    frame = frame.drop(columns=[*named, *index])
    unsure = [name for name, kind in frame.dtypes.items() if is_string_dtype(kind)]
    frame = frame.assign(**{name: _as_numbers(frame[name]) for name in unsure})
    is_modelled = np.array([kind.kind in "biuf" for kind in frame.dtypes], bool) & frame.notna().any().to_numpy()
    if not is_modelled.any():
        raise UsageError(
            f"The table has no column of numbers to model, among {listed(frame.columns)}. {HEADER_ADVICE}."
        )
    if left_out := [*sorted(set(index) - {"Unnamed: 0", *named}), *frame.columns[~is_modelled]]:
        log.warning(f"Left out, as they hold text, an index or nothing: the columns {listed(left_out)}.")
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
    lacks_header = any(name.startswith("Unnamed: ") and not _is_index(name) for name in filled[1:])
    if len(names := numbers.columns) and names.str.fullmatch(r"[-+]?\d[-+.\deE]*").all():
        lacks_header |= not (_is_index(frame.columns[0]) or _are_names(pd.to_numeric(names, errors="coerce"), numbers))
    if lacks_header:
        raise EavaeError(
            f"{file} seems to have no header, or a column without a name: it starts with {listed(frame.columns)}. "
            f"{HEADER_ADVICE}."
        )
    last, others = numbers[-1:].to_numpy(float), numbers[:-1]
    is_total = np.isclose(last, others.sum().to_numpy(float), rtol=1e-3) & (last > others.max().to_numpy(float))
    if is_total.sum() > numbers.shape[1] / 2:
        raise EavaeError(f"The last row of {file} holds the totals of the others. Delete it.")


def _are_names(header: pd.Index, columns: pd.DataFrame) -> bool:
    """Whether a first line of numbers is a header, such as years or wavelengths, and not a row of data.

    It must rise or fall throughout. It must also have equal steps, or lie mostly outside the values below it.
    """
    steps = np.diff(header)
    is_like_a_row = np.mean((columns.min().to_numpy() <= header) & (header <= columns.max().to_numpy())) > 1 / 2
    is_even = len(steps) > 1 and np.allclose(steps, steps[0], rtol=0.01)
    return abs(np.sign(steps).sum()) == len(steps) and (is_even or not is_like_a_row)
