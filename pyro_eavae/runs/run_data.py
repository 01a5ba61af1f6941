"""The data of a run: read again, checked to be its own, or suited to a model that was trained before.

A run goes on only with its own observations, in their own splits. A trained model that goes on to other data keeps its
whitening, and nothing that it has seen is held out.
"""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import scipy.sparse
import torch

from pyro_eavae.data.dataset import Data, Source, without_leaks
from pyro_eavae.data.splits import SPLITS, ResumeState, holds_out_trained_rows
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import KEPT_DATA
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.runs import migrate
from pyro_eavae.runs.folder import RunFolder, Tensors, joined, part_of
from pyro_eavae.runs.manifest import DataRecord, Provenance, differences
from pyro_eavae.schema import SparseRows

WHITENING_TOLERANCE = 1e-3
BY_SPLIT, SPARSE_PARTS = ("labels", "covariates", "groups", "scenes"), ("data", "indices", "indptr")


def settle_data(vae: EAVAE, data: Data, saved: Provenance | None = None) -> Data:
    """The data that training will use. With a `saved` run to go on with, that is the run's own."""
    if saved:
        return same_data(saved, data)
    data = data.matching(vae.architecture.data_schema)
    if vae.provenance is None or data.shape != vae.architecture.shape:
        return without_leaks(data)
    state = inherited_state(vae.provenance)
    data = without_leaks(_with_preparation_of(vae.provenance, data, state), state.known())
    if data.split_record is None or state.split_record is None:
        return data
    if data.source:
        split_record = replace(data.split_record, earlier=state.known())
        if not state.split_record.has_same_pictures(split_record) and any(split_record.leaks()):
            warn("The model was trained on some of the data's held-out pictures. The data is split again without them.")
            data = _load_again(data, data.source, state)
        else:
            data = replace(data, split_record=split_record)
    if len(data.shape) == 1 and data.split_record and holds_out_trained_rows(state.split_record, data.split_record):
        raise UsageError(
            "More held-out rows equal the model's training rows than chance explains. Go on with the new rows alone, "
            "or give Data your own splits, with the earlier training rows in train."
        )
    return data


def same_data(run: Provenance, data: Data) -> Data:
    """The run's own data, or an error. Files may have moved or been renamed, and any that were added are left out."""
    record, source = run.settings.data, data.source
    if source and record.source:
        source = source.model_copy(update={"range_from_bits": record.source.range_from_bits})
    state = reloading(run, source)._replace(shape=data.shape)
    if source and record.source and (source != data.source or run.has_other_pictures(data.split_record)):
        data = _load_again(data, source, state)
    data = data.matching(run.settings.architecture.data_schema)
    data = without_leaks(data, run.split_record.earlier if run.split_record else None)

    found = DataRecord.of(data)
    saved, asked = record.defining_settings(), found.defining_settings()
    if record.pictures and found.pictures:  # the split record knows them under any name, in a file or in memory
        saved = {key: value for key, value in saved.items() if key in asked and key != "data name"}
        asked = {key: asked[key] for key in saved}
    listed = differences(saved, asked)
    if not listed and (run.has_other_pictures(data.split_record) or data.shape != run.settings.architecture.shape):
        listed = "it was trained on other observations than these"
    if not listed and (role := _changed_role(record, found)):
        listed = f"it was trained with other {role}"
    if listed:
        name = f"The run in {run.path}" if run.path else "The run"
        raise UsageError(f"{name} has other data: {listed}. Give its own, or start another run.")
    return _with_preparation_of(run, data, state)


def reload_data(run: Provenance, root: str | Path | None = None) -> Data:
    """A run's data, from its folder if it was kept there, and else from its source."""
    record, kept = run.settings.data, {}
    if record.has_file and run.path:
        folder = RunFolder(run.path)
        now = folder.read_provenance()
        if run.has_other_pictures(now.split_record) or now.settings.data != record:
            raise EavaeError(f"{run.path} now holds a run of other data than this run's. Load it again.")
        kept = folder.read_tensors(KEPT_DATA)
    if record.is_kept:
        return _from_tensors(run, kept)
    if record.source is None:
        raise EavaeError(
            f"{run.path} does not hold its data. Give it with load(path, data=...), or train with keep_data=True."
        )
    from pyro_eavae.data.sources import reload_source, relocated  # late: a run on tensors needs no file format

    data = reload_source(record.source, root, reloading(run, relocated(record.source, root)))
    if kept:
        data = replace(data, covariates=part_of(kept, "covariates"))
    found = DataRecord.of(data)
    if role := _changed_role(record, found):
        raise EavaeError(
            f"The {role} in {record.source.name} have changed since training, are missing, or are in another order. "
            "Put them back, or give the run's data with load(path, data=...)."
        )
    if run.split_record is None and found.sizes != record.sizes:
        warn(
            f"The data has changed since training: its splits were {record.sizes}, now {found.sizes}. "
            "Some of its test images may have been trained on."
        )
    return data


def kept_tensors(run: Provenance, data: Data) -> Tensors:
    """What the run's folder is to hold of its data. That is nothing, unless the user has asked."""
    if not run.settings.data.is_kept:
        return joined(covariates=data.covariates) if run.settings.data.keeps_covariates else {}
    names = json.dumps([data.class_names, {split: each.tolist() for split, each in data.index.items()}], default=str)
    tensors = joined(**{part: getattr(data, part) for part in BY_SPLIT})
    for split in SPLITS:
        if isinstance(x := getattr(data, split), SparseRows):
            tensors |= {f"{split}:{part}": torch.from_numpy(getattr(x.matrix, part)) for part in SPARSE_PARTS}
        else:
            tensors[split] = x[:]
    return tensors | {"names": torch.frombuffer(bytearray(names, "ascii"), dtype=torch.uint8)}


def _from_tensors(run: Provenance, kept: Tensors) -> Data:
    record, settings = run.settings.data, run.settings.architecture
    for split, size in zip(SPLITS, record.sizes):
        if split not in kept:
            parts = tuple(kept[f"{split}:{part}"].numpy() for part in SPARSE_PARTS)
            kept[split] = SparseRows(scipy.sparse.csr_array(parts, (size, *settings.shape)))  # type: ignore[assignment]
    class_names, index = json.loads(kept["names"].numpy().tobytes()) if "names" in kept else ((), {})
    fields: dict[str, Any] = {name: kept[name] if name in SPLITS else part_of(kept, name) for name in SPLITS + BY_SPLIT}
    fields |= {"like": record.like, "source": record.source, "schema": settings.data_schema}
    for split, names in index.items():  # JSON has made lists of a MultiIndex's tuples
        index[split] = pd.Index([tuple(name) if isinstance(name, list) else name for name in names])
    fields |= {"class_names": tuple(class_names), "index": index}
    return Data(**fields, preparation=run.preparation, split_record=run.split_record)


def inherited_state(run: Provenance, root: str | Path | None = None) -> ResumeState:
    """What data must respect to train this run's model further. A run with no split record reads its files for one."""
    split_record, source = run.split_record, run.settings.data.source
    if split_record is None and source is not None and Path(source.name.removeprefix("shuffled-")).is_absolute():
        try:
            split_record = reload_data(run, root).split_record
        except EavaeError as error:
            warn(f"Pictures that the model was trained on may now be held out, as they cannot be read: {error}")
    return ResumeState(run.preparation, split_record, schema=run.settings.architecture.data_schema)


def reloading(run: Provenance, source: Source | None) -> ResumeState:
    """What a loader needs to make this run's own data again from `source`."""
    settings, check = run.settings.architecture, migrate.picture_check(run.settings)
    split_record = migrate.split_record(run, source) if source else run.split_record
    return ResumeState(run.preparation, split_record, settings.shape, True, check, settings.data_schema)


def _changed_role(record: DataRecord, found: DataRecord) -> str:
    """Whichever of "covariates", "labels" and "groups" are no longer the run's. It is empty if all still are."""
    if record.covariates not in (None, found.covariates):
        return "covariates"
    if found.source and found.kind != "vectors":  # the names of picture files give the other two, and may change
        return ""
    if record.labels and found.labels not in (None, record.labels):
        return "labels"
    are_blocks = found.source and not found.source.group_by  # they move as the file gains rows
    return "" if are_blocks or record.groups in (None, found.groups) else "groups"


def _with_preparation_of(run: Provenance, data: Data, state: ResumeState) -> Data:
    """A trained model's filters mean something only under the whitening that they were learned with."""
    before, now = run.preparation, data.preparation
    if before.kind != "patches":
        inherits_levels = before.kind == now.kind == "unscaled" and now.levels is None
        return replace(data, preparation=before) if inherits_levels else data
    if now.whitening is None:
        if before.whitening is not None and now.kind == "images":
            raise UsageError("The model was trained on whitened patches, and these are raw images. See Run.prepare.")
        return replace(data, preparation=before)  # tensors that are model inputs already
    error = math.inf if before.whitening is None else (before.whitening - now.whitening).norm() / now.whitening.norm()
    if (before.log, before.gain) == (now.log, now.gain) and error <= WHITENING_TOLERANCE:
        return data
    if data.source is None:
        raise UsageError("The data was whitened otherwise than the model's. Prepare it with the model's run.")
    warn("The data has a whitening of its own. It is prepared again with the one that the model was trained with.")
    return _load_again(data, data.source, state)


def _load_again(data: Data, source: Source, state: ResumeState) -> Data:
    from pyro_eavae.data.sources import load_source  # late: a run on tensors needs no file format

    again = load_source(source, state)
    if data.covariates and not again.covariates:
        raise UsageError("The data must be loaded again for this run, and would lose its covariates. Use its own data.")
    return again
