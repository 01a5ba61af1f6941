"""A run folder: what its files hold, and who may write them. Every write is atomic, and no read runs code.

A run writes `run.json` and a first checkpoint, replaces the checkpoint at each validation, and ends by writing its
weights and then `run.json` again, marked as finished. Killed at any moment, it goes on from the last checkpoint.

A run that replaces another does all that in a hidden folder. One rename then makes it the run that loads, and its files
are copied up. So the old run stays whole until the new one is.
"""

import hashlib
import io
import json
import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
from pydantic import ValidationError
from torch import Tensor

from pyro_eavae import files
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.splits import SplitRecord
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import CHECKPOINT, DETECTOR, KEPT_DATA, MANIFEST, METRICS, PREPARATION, SPLIT_RECORD, WEIGHTS
from pyro_eavae.runs import migrate
from pyro_eavae.runs.manifest import FORMAT_VERSION, Manifest, Provenance
from pyro_eavae.settings import first_complaint
from pyro_eavae.training.loop import Checkpoint

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
IN_TRAINING, FINISHED = ".next-run", ".new-run"  # the two names of a replacement's hidden folder
SPARE_METRICS = "metrics-latest.csv"
CHECKPOINT_PARTS = ("weights", "best", "optimiser")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @property
    def replacement(self) -> "RunFolder":
        return RunFolder(self.path / IN_TRAINING)

    @property
    def twin(self) -> "RunFolder":
        named = self.path.resolve() if self.path.name in ("", "..") else self.path
        return RunFolder(named.with_name(f"{named.name}-twin"))

    def has(self, name: str) -> bool:
        return self._file(name).is_file()

    def is_finished(self) -> bool:
        return self.has(MANIFEST) and self.read_manifest().is_finished

    def is_resumable(self) -> bool:
        return self.has(MANIFEST) and (self.has(CHECKPOINT) or self.is_finished())

    def has_trained(self) -> bool:
        """Until its first validation, a run has nothing to lose."""
        if self.has(METRICS) or self.has(WEIGHTS):
            return True
        return self.has(CHECKPOINT) and b"val_loss" in self._bytes(CHECKPOINT)  # in its history

    def is_occupied(self) -> bool:
        """Whether starting another run here would destroy one that has been trained."""
        return self.has(MANIFEST) and self.has_trained()

    def holds(self, run_id: str | None) -> bool:
        return run_id is not None and self.is_resumable() and self.read_manifest().run_id == run_id

    # Who may write.

    @contextmanager
    def claimed(self, resume: bool, overwrite: bool) -> Iterator[tuple["RunFolder", Provenance | None]]:
        """Lock the folder. It gives the folder to train in, and the run to go on with, or None if a new one starts.

        When the block ends, a replacement that has finished takes the old run's place.
        """
        if resume and overwrite:
            raise UsageError("Give --resume or --overwrite, not both.")
        with files.locked(self.path):
            self._copy_up()  # if a kill came in the middle of that
            self._require_no_foreign_files()
            target = self.replacement if resume and self.replacement.is_resumable() else self
            saved = None
            if resume and target.is_resumable():
                saved = target.read_provenance()._replace(path=self.path.resolve())
                if target is not self:
                    log.info("Going on with the run that replaces this one. To give it up, delete %s.", target.path)
            elif self.is_occupied():
                if not overwrite:
                    raise EavaeError(f"{self.path} already holds a run. Use --resume, --overwrite, or another --out.")
                target = self.replacement
            elif any(self.path.glob("[!.]*")) and not (overwrite or self.has(MANIFEST)):
                raise EavaeError(f"{self.path} is not an empty folder. Give another --out, or --overwrite to share it.")
            try:
                yield target, saved
            except EavaeError:
                if not self.replacement.has_trained():  # or it would stand in the way of resuming the old run
                    _remove(self.replacement.path)
                raise
            if target is not self and target.is_finished():
                self.take_replacement()

    def take_replacement(self) -> None:
        """The old run's report and twin describe another model, unless the same weights are saved again."""
        with files.locked(self.path):
            if not (self.has(WEIGHTS) and self._bytes(WEIGHTS) == self.replacement._bytes(WEIGHTS)):
                files.remove_run_report(self.path)
            with suppress(EavaeError):  # the old run may be damaged
                if self.replacement.read_manifest().twin is None and self.twin.holds(self.read_manifest().twin):
                    aside = self.twin.path.rename(f"{self.twin.path}-earlier-{secrets.token_hex(2)}")
                    log.info("The twin of the run that was replaced is now %s.", aside)
            self.replacement.path.rename(self.path / FINISHED)
            self._copy_up()

    def _copy_up(self) -> None:
        """Until its own `run.json` is gone, a finished replacement is the run that loads."""
        new = RunFolder(self.path / FINISHED)
        for name in files.RUN_FILES if new.has(MANIFEST) else ():
            if name == METRICS:
                self._write_metrics(new._bytes(new._metrics_name))
            elif new.has(name):
                files.write_atomically(self.path / name, new._bytes(name))
            else:
                (self.path / name).unlink(missing_ok=True)
        _remove(new.path)
        for leftover in self.path.glob(f".*{files.PARTIAL}"):
            if leftover.name[1:].startswith(files.RUN_FILES):
                leftover.unlink()

    def _require_no_foreign_files(self) -> None:
        """Users too might name a file `metrics.csv`, `data.safetensors` or `run.json`."""
        for name in files.RUN_FILES:
            if not (self.has(name) and self._file(name).stat().st_size):
                continue
            is_ours = files.holds_run(self.path)
            if is_ours and name == KEPT_DATA:
                is_ours = self.read_manifest().data.has_file
            if not is_ours or (name == METRICS and not self._bytes(name).startswith(b"step,train_loss,")):
                raise UsageError(f"{self.path / name} exists, and no run wrote it. Move it, or give another --out.")

    # Writing.

    def start(self, run: Provenance, kept_data: Tensors) -> None:
        """Write all that training does not change. `run.json` comes first, and marks the others as a run's."""
        for name in files.RUN_FILES:  # of a run that had nothing to lose, or a replacement that was given up
            (self.path / name).unlink(missing_ok=True)
        unfinished = run.with_settings(checks=None).settings
        self.write(unfinished, {})
        whitening = {} if run.preparation.whitening is None else {"whitening": run.preparation.whitening}
        splits = run.split_record.as_tensors() if run.split_record else {}
        tensors = {PREPARATION: whitening, SPLIT_RECORD: splits, KEPT_DATA: kept_data}
        self.write(unfinished, {name: each for name, each in tensors.items() if each})

    def write_checkpoint(self, state: Checkpoint) -> None:
        """One file, so that its parts cannot disagree after a kill. It holds its own checksum."""
        tensors = joined(**{part: getattr(state, part) for part in CHECKPOINT_PARTS})
        history = json.dumps(state.history)
        metadata = {
            "history": history,
            "stopped": json.dumps(state.is_stopped),
            "checksum": self._checksum(tensors, history),
        }
        files.write_atomically(self.path / CHECKPOINT, _as_bytes(tensors, metadata))
        if state.history:
            self._write_metrics(pd.DataFrame(state.history).to_csv(index=False))

    def finish(self, run: Provenance, weights: Tensors, detector: Tensors, metrics: pd.DataFrame) -> None:
        self._write_metrics(metrics.to_csv(index=False))
        self.write(run.settings, {WEIGHTS: weights, DETECTOR: detector})
        (self.path / CHECKPOINT).unlink(missing_ok=True)

    def write(self, settings: Manifest, tensors: dict[str, Tensors]) -> None:
        """Write files of tensors, and then `run.json`, with their checksums added to those that it has."""
        checksums = self._read_json().get("checksums", {}) if self.has(MANIFEST) else {}
        for name, each in tensors.items():
            content = _as_bytes(each)
            files.write_atomically(self.path / name, content)
            checksums[name] = hashlib.sha256(content).hexdigest()
        text = json.dumps(settings.model_dump() | {"checksums": checksums}, indent=2)
        files.write_atomically(self.path / MANIFEST, text + "\n")

    def _write_metrics(self, table: bytes | str) -> None:
        """Windows will not replace a file that a spreadsheet has open. The table then goes into a spare file."""
        try:
            files.write_atomically(self.path / METRICS, table)
            (self.path / SPARE_METRICS).unlink(missing_ok=True)
        except files.WriteError as error:
            if not isinstance(error.__context__, PermissionError):
                raise
            if not self.has(SPARE_METRICS):
                warn(f"{self.path / METRICS} is open in another program. While it is, see {SPARE_METRICS}.")
            files.write_atomically(self.path / SPARE_METRICS, table)

    # Reading.

    def read_manifest(self) -> Manifest:
        content = self._read_json()
        content.pop("checksums", None)
        with self._reading(MANIFEST):
            return Manifest.model_validate(migrate.manifest(content, self.path, self.twin.path))

    def read_provenance(self) -> Provenance:
        manifest = self.read_manifest()
        record = manifest.data
        whitening = self.read_tensors(PREPARATION)["whitening"] if record.whitened else None
        preparation = Preparation(record.kind, record.log, record.gain, whitening, record.levels)
        split_record = None if record.pictures is None else SplitRecord.from_tensors(self.read_tensors(SPLIT_RECORD))
        return Provenance(manifest, preparation, split_record, self.path.resolve())

    def read_checkpoint(self) -> Checkpoint:
        """Where training stands. For a finished run, that is its weights and its metrics."""
        manifest = self.read_manifest()
        if manifest.is_finished:
            weights = migrate.weights(manifest, self.read_tensors(WEIGHTS))
            return Checkpoint(weights, weights, history=self._read_metrics(manifest.checks))
        tensors = self.read_tensors(CHECKPOINT)
        with self._reading(CHECKPOINT), safetensors.safe_open(self._file(CHECKPOINT), "numpy") as file:
            metadata = file.metadata()
            if manifest.run_id and metadata["checksum"] != self._checksum(tensors, metadata["history"]):
                raise ValueError("its checksum is wrong, or it is another run's")
        weights, best, optimiser = (migrate.weights(manifest, part_of(tensors, part)) for part in CHECKPOINT_PARTS)
        return Checkpoint(weights, best, optimiser, json.loads(metadata["history"]), metadata.get("stopped") == "true")

    def _read_metrics(self, rows: int | None) -> list[Any]:
        with self._reading(self._metrics_name):
            content = self._bytes(self._metrics_name)
            metrics = pd.read_csv(io.BytesIO(content))
            if len(metrics) != rows or not content.endswith(b"\n") or "val_loss" not in metrics:
                raise ValueError(f"it should have {rows} whole rows")
        return metrics.to_dict("records")

    def read_tensors(self, name: str) -> Tensors:
        with self._reading(name):
            content, checksum = self._bytes(name), self._read_json().get("checksums", {}).get(name)
            if checksum and checksum != hashlib.sha256(content).hexdigest():
                raise ValueError(f"its checksum is not that in {MANIFEST}, so it may also be another run's")
            return safetensors.torch.load(content)

    def _read_json(self) -> dict[str, Any]:
        if not self.has(MANIFEST):
            raise EavaeError(f"{self.path} is not a run folder: it has no {MANIFEST}. Make one with `svi --out`.")
        with self._reading(MANIFEST):
            content = json.loads(self._bytes(MANIFEST))
            if content["format_version"] > FORMAT_VERSION:
                raise EavaeError(
                    f"{self.path} has format version {content['format_version']}, and this pyro-eavae reads up to "
                    f"{FORMAT_VERSION}. Upgrade pyro-eavae."
                )
        return content

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, FileNotFoundError, safetensors.SafetensorError) as error:
            reason = first_complaint(error) if isinstance(error, ValidationError) else getattr(error, "strerror", error)
            raise EavaeError(
                f"{self.path / name} is damaged or cut off ({reason}). Restore it from a copy, or train again with "
                "--overwrite."
            ) from None

    def _bytes(self, name: str) -> bytes:
        return self._file(name).read_bytes()

    def _file(self, name: str) -> Path:
        return self.path / FINISHED / name if (self.path / FINISHED / MANIFEST).is_file() else self.path / name

    @property
    def _metrics_name(self) -> str:
        return SPARE_METRICS if self.has(SPARE_METRICS) else METRICS

    def _checksum(self, tensors: Tensors, history: str) -> str:
        arrays = {name: tensors[name].cpu().numpy() for name in sorted(tensors)}
        return files.digest([self.read_manifest().run_id, arrays, history])


def _remove(hidden_folder: Path) -> None:
    """What marks it as a run goes first, so that a kill cannot leave half a run."""
    (hidden_folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(hidden_folder, ignore_errors=True)


def _as_bytes(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    copies = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}  # no shared storage allowed
    return safetensors.torch.save(copies, metadata)


def joined(**parts: Tensors) -> Tensors:
    return {f"{part}:{name}": value for part, tensors in parts.items() for name, value in tensors.items()}


def part_of(tensors: Tensors, part: str) -> Tensors:
    return {name.partition(":")[2]: value for name, value in tensors.items() if name.startswith(f"{part}:")}
