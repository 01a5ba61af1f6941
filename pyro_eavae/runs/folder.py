"""The files of a run folder. Every write is atomic, and no read runs code."""

import io
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import safetensors.torch
from filelock import FileLock, Timeout
from pydantic import ValidationError
from torch import Tensor

from pyro_eavae.atomic import PARTIAL, write_atomically
from pyro_eavae.data.dataset import NOISY_PATCHES, SPLITS, Data
from pyro_eavae.data.ledger import Ledger
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.outputs import (
    CHECKPOINT,
    DETECTOR,
    KEPT_DATA,
    MANIFEST,
    METRICS,
    PREPARATION,
    RUN_FILES,
    SPLIT_RECORD,
    WEIGHTS,
    Kind,
    holds_run,
    is_replaceable,
    start_of,
)
from pyro_eavae.runs.manifest import FORMAT_VERSION, Manifest
from pyro_eavae.settings import explain
from pyro_eavae.training.loop import Checkpoint

LOCK, SUCCESSOR = ".lock", ".next-run"
CHECKPOINT_PARTS = ("weights", "best", "optimiser")


class RunFolder:
    """A run that is to replace this one trains in a hidden folder inside it, the successor, until it is finished."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    @property
    def successor(self) -> "RunFolder":
        return RunFolder(self.path / SUCCESSOR)

    def in_training(self) -> "RunFolder":
        """Where training writes, and what it resumes."""
        return self.successor if self.successor.has(MANIFEST) else self

    def in_use(self) -> "RunFolder":
        """What to load. It is the successor only if a kill came while that was being moved up."""
        return self.successor if self.successor.is_finished() else self

    def is_finished(self) -> bool:
        return self.has(MANIFEST) and self.read_manifest().checks is not None

    def require_no_foreign_files(self) -> None:
        """Refuse a folder in which training would replace a file that no run wrote."""
        is_run = holds_run(self.path)
        for name in (*RUN_FILES, LOCK):
            if not is_replaceable(self.path / name, Kind("", lambda file: is_run and _is_a_runs(file))):
                raise UsageError(
                    f"{self.path / name} exists, and no run wrote it. It was left as it is: move it, or give another "
                    "--out."
                )

    def is_vacant(self) -> bool:
        return not self.path.exists() or (self.path.is_dir() and not any(self.path.glob("[!.]*")))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system frees the lock when its holder dies."""
        self.require_no_foreign_files()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK, timeout=0).acquire()
        except Timeout:
            raise EavaeError(
                f"Another process is training in {self.path}. Wait for it, or give another --out."
            ) from None
        except OSError as error:
            raise EavaeError(f"Cannot use {self.path} as a run folder: {error.strerror}.") from None
        with lock:
            for name in RUN_FILES:
                for leftover in self.path.glob(f".{name}.*{PARTIAL}"):
                    leftover.unlink()
            yield

    def start(self, manifest: Manifest, preparation: Preparation, ledger: Ledger | None) -> None:
        """The manifest comes first, and marks the files that follow as a run's."""
        self.write_manifest(manifest)
        if preparation.whitening is not None:
            self.write_tensors(PREPARATION, {"whitening": preparation.whitening})
        if ledger is not None:
            self.write_tensors(SPLIT_RECORD, ledger.as_tensors())

    def take_successor(self) -> None:
        """Copy a finished successor up, manifest last. Until its own manifest is gone, it is the one that loads."""
        for name in RUN_FILES:
            if self.successor.has(name):
                write_atomically(self.path / name, (self.successor.path / name).read_bytes())
            else:
                (self.path / name).unlink(missing_ok=True)
        self.drop_successor()

    def drop_successor(self) -> None:
        (self.successor.path / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.successor.path, ignore_errors=True)

    def finish(self, manifest: Manifest, state: Checkpoint, detector: dict[str, Tensor]) -> None:
        self.write_tensors(WEIGHTS, state.best)
        self.write_tensors(DETECTOR, detector)
        self._write_metrics(state)
        self.write_manifest(manifest)
        (self.path / CHECKPOINT).unlink(missing_ok=True)

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.path / MANIFEST, json.dumps(manifest.model_dump(), indent=2) + "\n")

    def read_manifest(self) -> Manifest:
        if not self.has(MANIFEST):
            raise EavaeError(f"{self.path} is not a run folder: it has no {MANIFEST}. Make one with `svi --out`.")
        try:
            content = json.loads((self.path / MANIFEST).read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise EavaeError(
                    f"{self.path} has format version {content['format_version']}, and this pyro-eavae reads up to "
                    f"{FORMAT_VERSION}. Upgrade pyro-eavae."
                )
            return Manifest.model_validate(content)
        except ValidationError as error:
            raise self.damaged(MANIFEST, explain(error)) from None
        except (ValueError, KeyError, TypeError) as error:
            raise self.damaged(MANIFEST, error) from None

    def write_checkpoint(self, state: Checkpoint) -> None:
        """One file, so that its parts cannot disagree after a kill."""
        tensors = {f"{part}:{name}": value for part in CHECKPOINT_PARTS for name, value in getattr(state, part).items()}
        self.write_tensors(CHECKPOINT, tensors, {"history": json.dumps(state.history)})
        if state.history:
            self._write_metrics(state)

    def read_checkpoint(self) -> Checkpoint:
        tensors = self.read_tensors(CHECKPOINT)
        weights, best, optimiser = (
            {name.partition(":")[2]: value for name, value in tensors.items() if name.startswith(f"{part}:")}
            for part in CHECKPOINT_PARTS
        )
        with (self.path / CHECKPOINT).open("rb") as file:  # `safe_open` takes only paths that are UTF-8
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return Checkpoint(weights, best, optimiser, json.loads(header["__metadata__"]["history"]))

    def read_ledger(self, manifest: Manifest) -> Ledger | None:
        if manifest.data.pictures is None:
            return None
        try:
            return Ledger.from_tensors(self.read_tensors(SPLIT_RECORD))
        except (KeyError, IndexError):
            raise self.damaged(SPLIT_RECORD, "it is no record of splits") from None

    def read_preparation(self, manifest: Manifest) -> Preparation:
        record = manifest.data
        whitening = self.read_tensors(PREPARATION)["whitening"] if record.whitened else None
        return Preparation(record.kind, record.log, record.gain, whitening, record.levels, record.is_guessed)

    def keep_data(self, data: Data) -> None:
        """For data that no source can make again, such as the patches of `restore`."""
        self.write_tensors(KEPT_DATA, {split: getattr(data, split)[:] for split in SPLITS})

    def read_kept_data(self, preparation: Preparation, like: str) -> Data:
        splits = self.read_tensors(KEPT_DATA)
        if splits.keys() != set(SPLITS):
            raise self.damaged(KEPT_DATA, "it should hold train, val and test")
        return Data(splits["train"], splits["val"], splits["test"], preparation, like)

    def read_metrics(self, rows: int) -> pd.DataFrame:
        content = self._read(METRICS)
        try:
            metrics = pd.read_csv(io.BytesIO(content))
        except ValueError as error:
            raise self.damaged(METRICS, error) from None
        if len(metrics) != rows or not content.endswith(b"\n") or "val_loss" not in metrics:
            raise self.damaged(METRICS, f"it should have {rows} whole rows")
        return metrics

    def write_tensors(self, name: str, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
        copies = {key: value.cpu().contiguous().clone() for key, value in tensors.items()}  # no shared storage allowed
        write_atomically(self.path / name, safetensors.torch.save(copies, metadata))

    def read_tensors(self, name: str) -> dict[str, Tensor]:
        try:
            return safetensors.torch.load(self._read(name))
        except safetensors.SafetensorError as error:
            raise self.damaged(name, error) from None

    def damaged(self, name: str, reason: object) -> EavaeError:
        return EavaeError(
            f"{self.path / name} is damaged or cut off ({reason}). Restore it from a copy, or train again with "
            "--overwrite."
        )

    def _read(self, name: str) -> bytes:
        if not self.has(name):
            raise self.damaged(name, "the file is missing")
        return (self.path / name).read_bytes()

    def _write_metrics(self, state: Checkpoint) -> None:
        write_atomically(self.path / METRICS, pd.DataFrame(state.history).to_csv(index=False))


def _is_a_runs(file: Path) -> bool:
    """In a run's folder. Our lock is empty, and users too might name a file `metrics` or `data`."""
    if file.name == KEPT_DATA:
        return f'"like": "{NOISY_PATCHES}"'.encode() in (file.parent / MANIFEST).read_bytes()
    if file.name == METRICS:
        return start_of(file).startswith(b"step,") and b",val_loss" in start_of(file)
    return file.name != LOCK
