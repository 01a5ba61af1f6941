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
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.errors import EavaeError
from pyro_eavae.runs.manifest import FORMAT_VERSION, Manifest
from pyro_eavae.settings import explain
from pyro_eavae.training.loop import Checkpoint

MANIFEST, METRICS, LOCK = "run.json", "metrics.csv", ".lock"
WEIGHTS, PREPARATION, DETECTOR, CHECKPOINT = (
    f"{name}.safetensors" for name in ("weights", "preparation", "detector", "checkpoint")
)
REPORT_FILES = ("report.html", "results.json")
CHECKPOINT_PARTS = ("weights", "best", "optimiser")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def is_vacant(self) -> bool:
        return not self.path.exists() or (self.path.is_dir() and not any(self.path.glob("[!.]*")))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system frees the lock when its holder dies."""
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
            for leftover in self.path.glob(f".*{PARTIAL}"):
                leftover.unlink()
            yield

    def start(self, manifest: Manifest, preparation: Preparation) -> None:
        """Replace any earlier run. Files that no run writes stay."""
        if self.has(MANIFEST):
            shutil.rmtree(self.path / "figures", ignore_errors=True)
        # The manifest goes last, so that a kill leaves either the old run's settings or the new one's.
        for name in (*REPORT_FILES, CHECKPOINT, WEIGHTS, METRICS, DETECTOR, PREPARATION):
            (self.path / name).unlink(missing_ok=True)
        self.write_manifest(manifest)
        if preparation.whitening is not None:
            self.write_tensors(PREPARATION, {"whitening": preparation.whitening})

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
        with safetensors.safe_open(self.path / CHECKPOINT, "pt") as file:
            return Checkpoint(weights, best, optimiser, json.loads(file.metadata()["history"]))

    def read_preparation(self, manifest: Manifest) -> Preparation:
        record = manifest.data
        whitening = self.read_tensors(PREPARATION)["whitening"] if record.whitened else None
        return Preparation(record.kind, record.log, record.gain, whitening, record.levels, record.is_guessed)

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
