"""What the files of a run folder hold. Every write is atomic, and no read runs code."""

import io
import json
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import safetensors.torch
from pydantic import ValidationError
from torch import Tensor

from pyro_eavae import files
from pyro_eavae.data.dataset import Data
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.splits import SPLITS, ResumeState, SplitRecord
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.files import CHECKPOINT, DETECTOR, KEPT_DATA, MANIFEST, METRICS, PREPARATION, SPLIT_RECORD, WEIGHTS
from pyro_eavae.runs import migrate
from pyro_eavae.runs.directory import RunDirectory
from pyro_eavae.runs.manifest import FORMAT_VERSION, Manifest
from pyro_eavae.settings import explain
from pyro_eavae.training.loop import Checkpoint

Tensors = dict[str, Tensor]
CHECKPOINT_PARTS = ("weights", "best", "optimiser")


class Provenance(NamedTuple):
    """A run without its weights: its settings, how its data was prepared and split, and where it lies.

    A trained model carries its run's, so that further training keeps the whitening and the held-out pictures.
    """

    settings: Manifest
    preparation: Preparation
    split_record: SplitRecord | None
    path: Path | None = None

    def __deepcopy__(self, memo: dict) -> "Provenance":
        return self  # it never changes, and a split record can be large

    def has_other_pictures(self, other: SplitRecord | None) -> bool:
        return bool(self.split_record and other and not self.split_record.has_same_pictures(other))

    @property
    def reloading(self) -> ResumeState:
        """What a loader needs to make this run's own data again."""
        shape, is_older = self.settings.architecture.shape, migrate.is_older(self.settings)
        return ResumeState(self.preparation, self.split_record, shape, True, migrate.split_record_of_format_1, is_older)


class RunFolder(RunDirectory):
    def is_finished(self) -> bool:
        return self.has(MANIFEST) and self.read_manifest().is_finished

    def require_no_foreign_files(self) -> None:
        """Refuse a folder in which training would replace a file that no run wrote."""
        for name in files.RUN_FILES:
            if self.has(name) and (self.path / name).stat().st_size and not self._wrote(name):
                raise UsageError(
                    f"{self.path / name} exists, and no run wrote it. It was left as it is: move it, or give another "
                    "--out."
                )

    def start(self, run: Provenance, data: Data, state: Checkpoint) -> None:
        """The manifest comes first, and marks the files that follow as a run's."""
        self.write_manifest(run.settings)
        if run.preparation.whitening is not None:
            self.write_tensors(PREPARATION, {"whitening": run.preparation.whitening})
        if run.split_record is not None:
            self.write_tensors(SPLIT_RECORD, run.split_record.as_tensors())
        if run.settings.data.has_file:
            splits = {split: getattr(data, split)[:] for split in SPLITS} if run.settings.data.is_kept else {}
            self.write_tensors(KEPT_DATA, splits | _joined(labels=data.labels, covariates=data.covariates))
        self.write_checkpoint(state)

    def finish(self, run: Provenance, state: Checkpoint, detector: Tensors) -> None:
        """The manifest comes last, and marks the run as finished."""
        self.write_tensors(WEIGHTS, state.best)
        self.write_tensors(DETECTOR, detector)
        if run.split_record is not None and not self.has(SPLIT_RECORD):  # a run that an early release began
            self.write_tensors(SPLIT_RECORD, run.split_record.as_tensors())
        self.write_metrics(pd.DataFrame(state.history).to_csv(index=False))
        self.write_manifest(run.settings)
        (self.path / CHECKPOINT).unlink(missing_ok=True)

    def write_manifest(self, manifest: Manifest) -> None:
        files.write_atomically(self.path / MANIFEST, json.dumps(manifest.model_dump(), indent=2) + "\n")

    def read_manifest(self) -> Manifest:
        if not self.has(MANIFEST):
            raise EavaeError(f"{self.path} is not a run folder: it has no {MANIFEST}. Make one with `svi --out`.")
        try:
            content = json.loads(self.read(MANIFEST))
            if content["format_version"] > FORMAT_VERSION:
                raise EavaeError(
                    f"{self.path} has format version {content['format_version']}, and this pyro-eavae reads up to "
                    f"{FORMAT_VERSION}. Upgrade pyro-eavae."
                )
            return Manifest.model_validate(migrate.manifest(content))
        except ValidationError as error:
            raise self.damaged(MANIFEST, explain(error)) from None
        except (ValueError, KeyError, TypeError) as error:
            raise self.damaged(MANIFEST, error) from None

    def read_provenance(self) -> Provenance:
        manifest = self.read_manifest()
        record = manifest.data
        whitening = self.read_tensors(PREPARATION)["whitening"] if record.whitened else None
        preparation = Preparation(record.kind, record.log, record.gain, whitening, record.levels, record.is_guessed)
        try:
            split_record = None if record.pictures is None else _split_record(self.read(SPLIT_RECORD))
        except (KeyError, IndexError, safetensors.SafetensorError):
            raise self.damaged(SPLIT_RECORD, "it is no record of splits") from None
        return Provenance(manifest, preparation, split_record, self.path.resolve())

    def write_checkpoint(self, state: Checkpoint) -> None:
        """One file, so that its parts cannot disagree after a kill."""
        tensors = _joined(**{part: getattr(state, part) for part in CHECKPOINT_PARTS})
        self.write_tensors(CHECKPOINT, tensors, {"history": json.dumps(state.history)})
        if state.history:
            self.write_metrics(pd.DataFrame(state.history).to_csv(index=False))

    def read_checkpoint(self) -> Checkpoint:
        manifest, tensors = self.read_manifest(), self.read_tensors(CHECKPOINT)
        weights, best, optimiser = (migrate.weights(manifest, _part(tensors, part)) for part in CHECKPOINT_PARTS)
        with safetensors.safe_open(self.path / CHECKPOINT, "numpy") as file:
            return Checkpoint(weights, best, optimiser, json.loads(file.metadata()["history"]))

    def read_kept_data(self, run: Provenance, from_source: Data | None) -> Data:
        """The tensors that were saved with the run, or else its source's data with the covariates that were saved."""
        now = self.read_provenance()
        if run.has_other_pictures(now.split_record) or now.settings.data.covariates != run.settings.data.covariates:
            raise EavaeError(f"{self.path} now holds a run of other data than this run's. Load it again.")
        kept = self.read_tensors(KEPT_DATA)
        covariates = _part(kept, "covariates")
        if from_source is not None:
            return replace(from_source, covariates=covariates)
        if not kept.keys() >= set(SPLITS):
            raise self.damaged(KEPT_DATA, "it should hold train, val and test")
        train, val, test = (kept[split] for split in SPLITS)
        like, labels = run.settings.data.like, _part(kept, "labels")
        return Data(train, val, test, preparation=run.preparation, like=like, labels=labels, covariates=covariates)

    def read_metrics(self, rows: int | None) -> pd.DataFrame:
        content = self.read(self.metrics_name)
        try:
            metrics = pd.read_csv(io.BytesIO(content))
        except ValueError as error:
            raise self.damaged(self.metrics_name, error) from None
        if len(metrics) != rows or not content.endswith(b"\n") or "val_loss" not in metrics:
            raise self.damaged(self.metrics_name, f"it should have {rows} whole rows")
        return metrics

    def write_tensors(self, name: str, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
        copies = {key: value.cpu().contiguous().clone() for key, value in tensors.items()}  # no shared storage allowed
        files.write_atomically(self.path / name, safetensors.torch.save(copies, metadata))

    def read_tensors(self, name: str) -> Tensors:
        try:
            return safetensors.torch.load(self.read(name))
        except safetensors.SafetensorError as error:
            raise self.damaged(name, error) from None

    def _wrote(self, name: str) -> bool:
        """Whether the run in this folder wrote the file. Users too might name one `metrics` or `data`."""
        if not files.holds_run(self.path):
            return False
        if name == KEPT_DATA:
            return self.read_manifest().data.has_file
        return name != METRICS or self.read(name).startswith(b"step,train_loss,")


@lru_cache(maxsize=1)
def _split_record(content: bytes) -> SplitRecord:
    """Cached, so that the runs of a sweep share one record in memory."""
    return SplitRecord.from_tensors(safetensors.torch.load(content))


def _joined(**parts: Tensors) -> Tensors:
    return {f"{part}:{name}": value for part, tensors in parts.items() for name, value in tensors.items()}


def _part(tensors: Tensors, part: str) -> Tensors:
    return {name.partition(":")[2]: value for name, value in tensors.items() if name.startswith(f"{part}:")}
