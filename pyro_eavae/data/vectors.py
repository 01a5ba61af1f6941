"""Vectors (N, D) as a data set: from a DataFrame, an array or a sparse matrix, or from a file that holds one."""

import logging
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from torch import Tensor

from pyro_eavae.batching import Images
from pyro_eavae.data import archives, splits
from pyro_eavae.data.columns import CSV_NAME, modelled_columns, read_csv
from pyro_eavae.data.dataset import Data, Source, annotation_fields, class_columns, take_rows
from pyro_eavae.data.formats.arrays import ROLES, archive_shapes, read_archive
from pyro_eavae.data.formats.io import reading, suffix_of
from pyro_eavae.data.splits import SPLITS, OtherData, ResumeState, SplitRecord, split_in, without_split
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.schema import Schema, as_classes, as_frame, column_names, is_table, listed, require_same_index

log = logging.getLogger(__name__)

FEWEST_PICTURE_ARRAYS = 10  # an archive with so many 2-D arrays holds pictures
SPARSE_KEYS = {"data", "format", "shape"}  # of what `scipy.sparse.save_npz` writes
NO_GROUPING = ("row", "picture")


class Table(NamedTuple):
    """Vectors as the user holds them, and the split that the user `stated` for each.

    `known` may have their "covariates", "labels" and "groups": either the names of columns, or a row for each vector.
    """

    values: Any
    known: dict[str, Any]
    stated: Any = "train"


def holds_vectors(file: Path) -> bool:
    """Whether a file that is given alone has only tables (N, D), and no stack of pictures."""
    if suffix_of(file) != ".npz":
        return _mapped(file).ndim == 2 if suffix_of(file) == ".npy" else bool(CSV_NAME.fullmatch(file.name))
    shapes = archive_shapes(file)
    dimensions = [len(shape) for shape in shapes.values()]
    has_few_tables = max(dimensions, default=0) == 2 and dimensions.count(2) < FEWEST_PICTURE_ARRAYS
    return has_few_tables or shapes.keys() > SPARSE_KEYS


def read_tables(
    file: str, ignore: Collection[str], width: int | None = None, classes: Collection[str | None] = ()
) -> dict[str, Table]:
    """A file's vectors, by their names in its archive. A trained model takes only the arrays of its `width`."""
    if CSV_NAME.fullmatch(file):
        return {"": Table(read_csv(file, classes), {})}
    if suffix_of(file) == ".npy":
        return {"": Table(_mapped(file), {})}
    if suffix_of(file) != ".npz":
        raise EavaeError("The run was trained on vectors, which are read from .csv, .tsv, .txt, .npy and .npz files.")
    shapes = archive_shapes(Path(file))
    if shapes.keys() > SPARSE_KEYS:
        with reading():
            return {"": Table(scipy.sparse.load_npz(file), {})}
    keys = [key for key, shape in shapes.items() if len(shape) == 2 and key not in ignore]
    keys = [key for key in keys if len(keys) == 1 or without_split(key) not in ROLES]
    if not (keys := [key for key in keys if width in (None, shapes[key][1])]):
        raise EavaeError(f"{file} holds no array of vectors (N, {width or 'D'}), among {listed(shapes)}.")
    arrays, annotations = read_archive(Path(file), keys), archives.annotations(file, keys, ignore, width is None)
    return {key: Table(arrays[key], known) for key, known in zip(keys, annotations)}


def from_file(source: Source, resume: ResumeState) -> Data:
    if source.size or source.colour is not None or source.intensity_range:
        raise UsageError(
            f"{source.name} holds a table, which is taken as vectors (N, D), so options for pictures do not apply. "
            "To train on an array as one picture, give --patches."
        )
    classes = {source.labels, source.group_by} - set(source.covariates) | (resume.schema or Schema()).class_covariates
    width = resume.shape[0] if resume.shape and resume.is_reload else None
    tables = read_tables(source.name, source.ignore, width, classes)
    table, ignore = (tables[""], source.ignore) if "" in tables else (_from_archive(tables, source, resume), ())
    named = {"covariates": source.covariates, "labels": source.labels, "groups": source.group_by}
    table.known.update({role: name for role, name in named.items() if name})
    return split_table(table, ignore, resume, source)


def split_table(table: Table, ignore: Collection[str], resume: ResumeState, source: Source | None = None) -> Data:
    """Leave out empty rows and copies, and split the rest by their place in the table, or by their groups."""
    name = source.name if source else "The table"
    recorded = resume.split_record if resume.is_reload else None
    if resume.schema and resume.schema.columns and is_table(table.values):  # the model's columns are settled
        ignore = [name for name in column_names(table.values) if name not in resume.schema.columns]
    values, known = _choose_columns(table, ignore)
    schema = resume.schema or Schema.of(values)
    x = schema.values_of(values, name)
    x = x.detach().cpu().float() if isinstance(x, Tensor) else x
    if isinstance(x, Tensor) and len(infinite := x.isinf().nonzero()):
        row, column = infinite[0].tolist()
        where = f"row {known['index'][row]}, column {schema.columns[column] if schema.columns else column}"
        raise UsageError(f"{name} has an infinite value, or one past 3e38, in {where}. Make it NaN if it is missing.")
    fingerprints = splits.fingerprints_of(x)
    used = _rows_to_use(x, fingerprints, is_quiet=resume.is_reload)
    stated = np.broadcast_to(table.stated, len(x))[used]
    groups = as_classes(known["groups"])[0][used] if "groups" in known else None

    def draw(parent: SplitRecord) -> tuple[np.ndarray, SplitRecord, np.ndarray]:
        """The rows in the order of their use, their record, and the group or block of each that is `used`."""
        seen = _seen_before(take_rows(x, used), fingerprints[used], parent)
        assigned, blocks = splits.assign_rows(stated, groups, seen)
        assigned = splits.with_every_class(assigned, stated, groups, [each[used] for each in class_columns(known)])
        order = np.argsort(pd.Index(SPLITS).get_indexer(assigned), kind="stable")
        record = SplitRecord(fingerprints[used[order]].tolist(), assigned[order].tolist(), parent.known())
        return used[order], record, blocks

    if recorded:
        rows, record, blocks = draw(SplitRecord([], [], recorded.earlier))
        if not record.has_same_pictures(recorded):  # a parent's order of rows had a say, and this record reflects it
            rows, _, _ = draw(recorded)
        rows, record = _recorded_rows(recorded, fingerprints, rows, name), recorded
    else:
        rows, record, blocks = draw(resume.split_record or SplitRecord([], []))
        _announce(record, groups is not None, name)

    known["groups"] = splits.numbered(pd.Series(blocks, used).reindex(range(len(x)), fill_value=-1))
    by_split = {split: rows[record.rows_of(split)] for split in SPLITS}
    train, val, test = (take_rows(x, chosen) for chosen in by_split.values())
    fields: dict[str, Any] = annotation_fields(known, by_split, resume.schema) | {"schema": schema}
    data = Data(train, val, test, **fields, test_is_normal="test" not in stated, source=source, split_record=record)
    if data.schema.covariates and not recorded:
        kinds = (f"{each.name} ({'classes' if each.classes else 'a number'})" for each in data.schema.covariates)
        log.info(f"Covariates: {listed(kinds)}.")
    return data


def _choose_columns(table: Table, ignore: Collection[str]) -> tuple[Any, dict[str, Any]]:
    """The columns to model, and the values of what is known of each row, with its name as "index"."""
    values = as_frame(table.values) if is_table(table.values) or isinstance(table.values, list) else table.values
    if len(shape := np.shape(values)) != 2:
        raise UsageError(f"A table is (N, D), and this is {tuple(shape)}. Give images to Data, or as a path.")
    require_same_index(table.values, **table.known)
    known: dict[str, Any] = {"index": pd.RangeIndex(shape[0])}
    names: dict[str, list[str]] = {}
    for role, given in table.known.items():
        if role == "groups" and str(given) in NO_GROUPING and given not in getattr(values, "columns", ()):
            known[role] = np.arange(shape[0])
        elif isinstance(given, str | tuple):
            names[role] = [given] if isinstance(given, str) else list(given)
        elif given is not None:
            known[role] = _beside(values, given, role)
    named = [*(name for each in names.values() for name in each), *ignore]
    if not (named or is_table(table.values)):
        return table.values, known
    if scipy.sparse.issparse(values):
        raise UsageError("A sparse matrix has no columns to name. Slice it, and give covariates and labels beside it.")
    frame = as_frame(values)
    modelled, index = modelled_columns(frame, named, table.known.values()), frame.index
    if index.has_duplicates:  # `table.loc` would bring rows of other splits, so each name gets its row's number
        index = pd.MultiIndex.from_arrays([index.to_flat_index(), range(len(index))])
    return modelled, known | {role: frame[each] for role, each in names.items() if each} | {"index": index}


def _beside(values: Any, given: Any, role: str) -> Any:
    """What the user gave beside a table, which must have the table's rows."""
    given, count = as_frame(given) if is_table(given) else np.asanyarray(given), np.shape(values)[0]
    if given.shape[:1] != (count,):
        raise UsageError(f"The {role} need a column's name, or a row for each of the {count:,}.")
    return given


def _rows_to_use(x: Images, fingerprints: np.ndarray, is_quiet: bool) -> np.ndarray:
    """The rows that are neither empty nor copies."""
    is_empty = x.isnan().all(1).numpy() if isinstance(x, Tensor) else np.zeros(len(x), bool)
    is_copy = splits.are_copies(x, fingerprints, pd.Index(fingerprints).duplicated() & ~is_empty)
    if not is_quiet:
        splits.announce_copies(is_copy.sum(), len(x), "rows are copies of earlier rows")
        if is_empty.any():
            log.warning(f"{is_empty.sum():,} rows hold no value, and were left out.")
    return np.flatnonzero(~is_empty & ~is_copy)


def _seen_before(x: Images, fingerprints: np.ndarray, parent: SplitRecord) -> list[str]:
    """For each row, the split in which the `parent` run, or one before it, saw a copy. It is "" if none did."""
    seen = np.full(len(x), "", "U5")
    for split in reversed(SPLITS):
        in_order = parent.select(parent.rows_of(split)).fingerprints
        earlier = [row for row, its in parent.earlier.items() if its == split]
        seen[splits.are_copies(x, fingerprints, np.isin(fingerprints, in_order + earlier), in_order)] = split
    return seen.tolist()


def _from_archive(tables: dict[str, Table], source: Source, resume: ResumeState) -> Table:
    """One array of vectors, or one for each split. A run's own record tells its rows, wherever they lie."""
    stated = {key: (len(tables) > 1 and split_in(key)) or "train" for key in tables}
    is_unclear = len(set(stated.values())) < len(tables) or len({each.values.shape[1] for each in tables.values()}) > 1
    if source.covariates or source.labels or source.group_by not in (None, *NO_GROUPING):
        raise UsageError(f"{source.name} has no columns to name. Call its arrays covariates, labels or groups.")
    if is_unclear and not resume.is_reload:
        raise EavaeError(
            f"It is unclear which arrays of {source.name} are the vectors: {listed(tables)}. Save one, or one each as "
            "train, val and test. Call the others covariates, or give them to --ignore."
        )
    others = archive_shapes(Path(source.name)).keys() - {*tables, *source.ignore}
    unused = sorted(key for key in others if ROLES.get(without_split(key), "unused") == "unused")
    if unused and not resume.is_reload:
        log.warning(
            f"Left out, as they are not the vectors, covariates, labels or groups: the arrays {listed(unused)}."
        )
    keys = sorted(tables, key=lambda key: SPLITS.index(stated[key]))
    values, known, _ = zip(*map(tables.__getitem__, keys))
    each_rows_split = np.repeat([stated[key] for key in keys], list(map(len, values)))
    return Table(np.concatenate(values), archives.joined(known), each_rows_split)


def _recorded_rows(record: SplitRecord, fingerprints: np.ndarray, drawn: np.ndarray, name: str) -> np.ndarray:
    """Equal rows may differ in their covariates, so they are offered in the order in which they were `drawn`."""
    if Counter(record.fingerprints) - Counter(fingerprints.tolist()):
        raise OtherData(f"{name} holds other vectors than the run was trained on. Give theirs as --data-root.")
    order = pd.unique(np.append(drawn, np.arange(len(fingerprints))))
    return order[splits.find_recorded(record, fingerprints[order].tolist(), name)[0]]


def _announce(record: SplitRecord, has_groups: bool, name: str) -> None:
    sizes = "{train:,} rows train, {val:,} validate and {test:,} test".format_map(Counter(record.splits))
    if not splits.fills_every_split(record.splits):
        raise EavaeError(
            f"{name} leaves a split empty: {sizes}. Training needs 10 rows that are not copies, and it takes rows or "
            "groups of every class, so a covariate or a label cannot differ for each."
        )
    log.info(f"{sizes}, {'in whole groups' if has_groups else 'in blocks of consecutive rows (see --group-by)'}.")


def _mapped(file: str | Path) -> np.ndarray:
    with reading():
        return np.load(file, mmap_mode="r")
