"""Vectors (N, D) as a data set: from a DataFrame, an array or a sparse matrix, or from a file that holds one."""

import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from torch import Tensor

from pyro_eavae.batching import Images
from pyro_eavae.data import splits
from pyro_eavae.data.archives import annotations, roles_for
from pyro_eavae.data.columns import CSV_NAME, modelled_columns, read_csv, row_names
from pyro_eavae.data.dataset import Data, Source, group_numbers, take_rows
from pyro_eavae.data.formats.arrays import archive_shapes, read_archive
from pyro_eavae.data.formats.io import ARRAY_SUFFIXES, reading, suffix_of
from pyro_eavae.data.splits import SPLITS, OtherData, ResumeState, SplitRecord, split_in, without_split
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.schema import Schema, as_classes, as_frame, is_table, listed

log = logging.getLogger(__name__)

FEWEST_PICTURE_ARRAYS = 10  # an archive with so many 2-D arrays holds pictures
SPARSE_KEYS = {"data", "format", "shape"}  # of what `scipy.sparse.save_npz` writes
NO_GROUPING = ("row", "picture")
Say = Callable[[str], None]


class Table(NamedTuple):
    """Vectors as the user holds them, and what is known of each row. `stated` is the split that the user gave it."""

    values: Any
    covariates: Any = None
    labels: Any = None
    groups: Any = None
    row_names: pd.Index | None = None
    stated: Any = "train"


def holds_vectors(file: Path) -> bool:
    """Whether a file that is given alone has only tables (N, D), and no stack of pictures."""
    if suffix_of(file) not in ARRAY_SUFFIXES or not file.is_file():
        return bool(CSV_NAME.fullmatch(file.name))
    shapes = archive_shapes(file) if suffix_of(file) == ".npz" else {"": _mapped(file).shape}
    dimensions = [len(shape) for shape in shapes.values()]
    has_few_tables = max(dimensions, default=0) == 2 and dimensions.count(2) < FEWEST_PICTURE_ARRAYS
    return has_few_tables or shapes.keys() > SPARSE_KEYS


def read_tables(file: str, source: Source | None, width: int | None = None) -> dict[str, Table]:
    """A file's vectors, by their names in its archive. A trained model takes only the arrays of its `width`."""
    if CSV_NAME.fullmatch(file):
        return {"": Table(read_csv(file))}
    if suffix_of(file) == ".npy":
        return {"": Table(_mapped(Path(file)))}
    if suffix_of(file) != ".npz":
        raise EavaeError("The run was trained on vectors, which are read from .csv, .tsv, .npy and .npz files.")
    shapes, roles = archive_shapes(Path(file)), roles_for(source)
    if shapes.keys() > SPARSE_KEYS:
        with reading():
            return {"": Table(scipy.sparse.load_npz(file))}
    tables = [key for key, shape in shapes.items() if len(shape) == 2]
    keys = [key for key in tables if len(tables) == 1 or without_split(key) not in roles]
    if not (keys := [key for key in keys if width in (None, shapes[key][1])]):
        raise EavaeError(f"{file} holds no array of vectors (N, {width or 'D'}), among {listed(shapes)}.")
    arrays = read_archive(Path(file), keys)
    return {key: Table(arrays[key], **known) for key, known in zip(keys, annotations(file, keys, roles, width is None))}


def from_file(source: Source, resume: ResumeState) -> Data:
    if source.size or source.colour is not None or source.intensity_range:
        raise UsageError(
            f"{source.name} holds a table, which is taken as vectors (N, D), so options for pictures do not apply. "
            "To train on an array as one picture, give --patches."
        )
    say = log.debug if resume.is_reload else log.warning
    tables = read_tables(source.name, source, resume.shape[0] if resume.shape and resume.is_reload else None)
    if "" in tables:
        table = choose_columns(tables[""].values, source.covariates, source.labels, source.group_by, source.ignore, say)
    else:
        table = _from_archive(tables, source, resume.is_reload, say)
    return split_table(table, resume, source)


def choose_columns(values: Any, covariates: Any, labels: Any, group_by: Any, ignore: Any, say: Say) -> Table:
    """`covariates`, `labels` and `group_by` each name columns of the table, or else have a row for each of its rows."""
    shape = values.shape if hasattr(values, "shape") else as_frame(values).shape
    if not is_table(values) and len(shape) != 2:
        raise UsageError(f"A table is (N, D), and this is {tuple(shape)}. Give images to Data, or as a path.")
    if isinstance(group_by, str) and group_by in NO_GROUPING and group_by not in getattr(values, "columns", ()):
        group_by = np.arange(shape[0])
    given = {"covariates": covariates, "labels": labels, "groups": group_by}
    names = {role: [each] if isinstance(each, str) else list(each) for role, each in given.items() if _is_name(each)}
    known = {role: _beside(values, shape[0], each, role) for role, each in given.items() if not _is_name(each)}
    named = [*(name for each in names.values() for name in each), *ignore]
    if not (named or is_table(values)):
        return Table(values, **known)
    frame = as_frame(values)
    # A column that is also given by its values, as `table["age"]`, is not modelled either.
    named += [name for each in known.values() if is_table(each) for name in each if name in frame and name != "0"]
    modelled = modelled_columns(frame, named, say)
    return Table(
        modelled, **known, **{role: frame[each] for role, each in names.items() if each}, row_names=row_names(frame)
    )


def split_table(table: Table, resume: ResumeState, source: Source | None = None) -> Data:
    """Leave out empty rows and copies, and split the rest by their place in the table, or by their groups."""
    name, record = source.name if source else "The table", resume.split_record if resume.is_reload else None
    schema = resume.schema or Schema.of(table.values)
    x = schema.values_of(table.values, name)
    x = x.detach().cpu().float() if isinstance(x, Tensor) else x
    index = pd.RangeIndex(len(x)) if table.row_names is None else table.row_names
    if isinstance(x, Tensor) and len(infinite := x.isinf().nonzero()):
        row, column = infinite[0].tolist()
        where = f"row {index[row]}, column {schema.columns[column] if schema.columns else column}"
        raise UsageError(f"{name} has an infinite value, or one past 3e38, in {where}. Make it NaN if it is missing.")
    fingerprints, earlier = splits.fingerprints_of(x), record.earlier if record else resume.known()
    used, seen = _rows_to_use(x, fingerprints, earlier, is_quiet=resume.is_reload)

    stated = np.broadcast_to(table.stated, len(x))[used]
    covariates = None if table.covariates is None else table.covariates.take(used, axis=0)
    if covariates is not None and not resume.schema:
        trained = covariates.take(np.flatnonzero(stated == "train"), axis=0)
        schema = schema.model_copy(update={"covariates": Schema.of(None, trained).covariates})
    labels, class_names = (None, ()) if table.labels is None else as_classes(_one_column(table.labels))
    given_groups = None if table.groups is None else as_classes(_one_column(table.groups))[0][used]
    assigned, groups = splits.assign_rows(stated, given_groups, seen)
    classes = schema.class_columns(covariates) + ([] if labels is None else [labels[used]])
    assigned = splits.with_every_class(assigned, stated, given_groups, classes)

    by_split = {split: used[assigned == split] for split in SPLITS}
    if record:
        by_split = _recorded_rows(record, fingerprints, by_split, name)
    else:
        _announce(by_split, schema, given_groups is not None, name)
    group_of = dict(zip(used.tolist(), zip(assigned.tolist(), groups.tolist())))
    train, val, test = (take_rows(x, rows) for rows in by_split.values())
    return Data(
        train,
        val,
        test,
        labels={} if labels is None else {split: labels[rows] for split, rows in by_split.items()},
        covariates={} if covariates is None else _coded(table.covariates, by_split, schema),
        groups=group_numbers([group_of.get(row, row) for row in range(len(x))], by_split),
        test_is_normal="test" not in stated,
        source=source,
        split_record=_record(fingerprints, by_split, earlier),
        class_names=class_names,
        index={split: index[rows] for split, rows in by_split.items()},
        schema=schema,
    )


def _is_name(given: Any) -> bool:
    return isinstance(given, str | tuple)


def _beside(values: Any, count: int, given: Any, role: str) -> Any:
    """What the user gave beside a table, which must have the table's rows."""
    if given is None:
        return None
    given = as_frame(given) if is_table(given) else np.asanyarray(given)
    has_other_index = is_table(given) and isinstance(values, pd.DataFrame) and not given.index.equals(values.index)
    if given.shape[:1] != (count,) or has_other_index:
        raise UsageError(f"The {role} need a column's name, or a row for each of the {count:,}, with the same index.")
    return given


def _rows_to_use(
    x: Images, fingerprints: np.ndarray, earlier: dict[int, str], is_quiet: bool
) -> tuple[np.ndarray, list[str]]:
    """The rows that are neither empty nor copies, and the split, if any, in which an earlier run has seen each."""
    is_empty = x.isnan().all(1).numpy() if isinstance(x, Tensor) else np.zeros(len(x), bool)
    is_repeat = pd.Index(fingerprints).duplicated()
    is_telling = splits.are_telling(x, fingerprints, is_repeat | np.isin(fingerprints, list(earlier)))
    is_copy = ~is_empty & ((is_repeat & is_telling) | splits.in_repeated_stretches(fingerprints))
    if not is_quiet:
        splits.announce_copies(is_copy.sum(), len(x), "rows are copies of earlier rows")
        if is_empty.any():
            log.warning(f"{is_empty.sum():,} rows hold no value, and were left out.")
    used = np.flatnonzero(~is_empty & ~is_copy)
    return used, [earlier.get(int(fingerprints[row]), "") if is_telling[row] else "" for row in used]


def _from_archive(tables: dict[str, Table], source: Source, is_reload: bool, say: Say) -> Table:
    """One array of vectors, or one for each split. A run's own record tells its rows, wherever they lie."""
    keys, roles = archive_shapes(Path(source.name)), roles_for(source)
    named = {*source.covariates, source.labels, source.group_by, *source.ignore} - {None, *NO_GROUPING}
    if absent := [name for name in named if without_split(str(name)) not in map(without_split, keys)]:
        raise UsageError(f"{source.name} has no array {listed(absent)}. It has {listed(keys)}.")
    stated = {key: (len(tables) > 1 and split_in(key)) or "train" for key in tables}
    forms = {(table.values.shape[1], np.shape(table.covariates)[1:]) for table in tables.values()}
    if not is_reload and (len(set(stated.values())) < len(tables) or len(forms) > 1):
        raise EavaeError(
            f"It is unclear which arrays of {source.name} are the vectors: {listed(tables)}. Save one, or one each as "
            "train, val and test. Give the others to --covariate or to --ignore."
        )
    if unused := [key for key in keys if key not in tables and roles.get(without_split(key), "unused") == "unused"]:
        say(f"Left out, as they are not the vectors, covariates, labels or groups: the arrays {listed(unused)}.")
    order = sorted(tables, key=lambda key: SPLITS.index(stated[key]))
    values, covariates, labels, groups = map(_stacked, zip(*(tables[key][:4] for key in order)))
    groups = np.arange(len(values)) if source.group_by in NO_GROUPING else groups
    sizes = [len(tables[key].values) for key in order]
    return Table(values, covariates, labels, groups, stated=np.repeat([stated[key] for key in order], sizes))


def _stacked(parts: tuple[Any, ...]) -> Any:
    if any(part is None for part in parts):
        return None
    return pd.concat(parts) if is_table(parts[0]) else np.concatenate(parts)


def _one_column(values: Any) -> pd.Series:
    if (frame := as_frame(values)).shape[1] != 1:
        raise UsageError(f"Labels and groups are one column each, and these are {frame.shape}.")
    return frame.iloc[:, 0]


def _coded(covariates: Any, by_split: dict[str, np.ndarray], schema: Schema) -> dict[str, Tensor]:
    return {split: schema.covariates_of(covariates.take(rows, axis=0)) for split, rows in by_split.items()}


def _record(fingerprints: np.ndarray, by_split: dict[str, np.ndarray], earlier: dict[int, str]) -> SplitRecord:
    assigned = [split for split, rows in by_split.items() for _ in rows]
    return SplitRecord(fingerprints[np.concatenate(list(by_split.values()))].tolist(), assigned, earlier)


def _recorded_rows(
    record: SplitRecord, fingerprints: np.ndarray, drawn: dict[str, np.ndarray], name: str
) -> dict[str, np.ndarray]:
    """Equal rows may differ in their covariates, so they are offered in the order in which they were `drawn`."""
    if Counter(record.fingerprints) - Counter(fingerprints.tolist()):
        raise OtherData(f"{name} holds other vectors than the run was trained on. Give theirs as --data-root.")
    order = pd.unique(np.concatenate([*drawn.values(), np.arange(len(fingerprints))]))
    rows = order[splits.find_recorded(record, fingerprints[order].tolist(), name)[0]]
    return {split: rows[record.rows_of(split)] for split in SPLITS}


def _announce(by_split: dict[str, np.ndarray], schema: Schema, has_groups: bool, name: str) -> None:
    sizes = "{:,} rows train, {:,} validate and {:,} test".format(*map(len, by_split.values()))
    if not all(map(len, by_split.values())):
        raise EavaeError(
            f"{name} leaves a split empty: {sizes}. Training needs 10 rows that are not copies, and it takes rows or "
            "groups of every class, so a covariate or a label cannot differ for each."
        )
    log.info(f"{sizes}, {'in whole groups' if has_groups else 'in blocks of consecutive rows (see --group-by)'}.")
    kinds = [f"{c.name} ({f'{len(c.classes)} classes' if c.classes else 'a number'})" for c in schema.covariates]
    if kinds:
        log.info(f"Covariates: {listed(kinds)}.")


def _mapped(file: Path) -> np.ndarray:
    with reading():
        return np.load(file, mmap_mode="r")
