"""A run folder as a place on disk: who may write there, and how one run replaces another.

A run that is to replace another trains in a hidden folder inside it, the successor. When it has finished, one rename
makes it the run that loads, and its files are then copied up. So a kill at any moment leaves one whole run.

Nothing here imports torch, so `svi` can record its command in the first moments of its life.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from pyro_eavae import files
from pyro_eavae.errors import EavaeError, warn
from pyro_eavae.files import CHECKPOINT, MANIFEST, METRICS, PARTIAL, RUN_FILES, WEIGHTS, WriteError, write_atomically

SUCCESSOR, FINISHED_SUCCESSOR = ".next-run", ".new-run"
COMMAND, SPARE_METRICS = ".command.json", "metrics-latest.csv"


class Command(NamedTuple):
    """What `svi` was asked for, and where. It serves to start whichever of the model and its twin has no weights."""

    options: dict[str, Any]
    twin: bool = False
    working_folder: str = "."


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    @property
    def has_weights(self) -> bool:
        return self.has(CHECKPOINT) or self.has(WEIGHTS)

    @property
    def is_begun(self) -> bool:
        return self.has(MANIFEST) or self.has(COMMAND)

    @property
    def successor(self) -> Self:
        return type(self)(self.path / SUCCESSOR)

    @property
    def twin(self) -> Self:
        named = self.path.resolve() if self.path.name in ("", "..") else self.path
        return type(self)(named.with_name(f"{named.name}-twin"))

    def in_use(self) -> Self:
        """The run to load. It is another folder only if a kill came while a successor was being copied up."""
        finished = type(self)(self.path / FINISHED_SUCCESSOR)
        return finished if finished.has(MANIFEST) else self

    def in_training(self) -> Self:
        """The run to resume."""
        return self.successor if self.successor.is_begun else self.in_use()

    def is_vacant(self) -> bool:
        return not self.path.exists() or (self.path.is_dir() and not any(self.path.glob("[!.]*")))

    def require_free(self, overwrite: bool = False) -> None:
        """Refuse a folder in which a new run may not start."""
        if overwrite:
            return
        if self.has(MANIFEST):
            raise EavaeError(f"{self.path} already holds a run. Use --resume, --overwrite, or another --out.")
        if not self.is_vacant():
            raise EavaeError(
                f"{self.path} exists, and is not an empty folder. Give another --out, or --overwrite to put the run "
                "beside its files."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out, and clear up after one that was killed."""
        with files.locked(self.path):
            for leftover in self.path.glob(f".*{PARTIAL}"):
                if leftover.name[1:].startswith((*RUN_FILES, COMMAND)):
                    leftover.unlink()
            self._copy_up()
            yield

    def promote_successor(self) -> None:
        """Let the successor, which has finished, take this run's place."""
        with self.locked():
            self.successor.path.rename(self.path / FINISHED_SUCCESSOR)
            self._copy_up()

    def _copy_up(self) -> None:
        """Copy a promoted successor's files here. Until its own manifest is gone, it is the run that loads."""
        if (new := self.in_use()) is not self:
            files.remove_run_report(self.path)
            for name in (COMMAND, *RUN_FILES):  # the manifest comes last
                if name == METRICS:
                    self.write_metrics((new.path / new.metrics_name).read_bytes())
                elif new.has(name):
                    write_atomically(self.path / name, (new.path / name).read_bytes())
                else:
                    (self.path / name).unlink(missing_ok=True)
        RunDirectory(self.path / FINISHED_SUCCESSOR).delete()

    def delete(self) -> None:
        """Remove a successor. What marks it as a run goes first, so that a kill cannot leave half a run."""
        for name in (MANIFEST, COMMAND):
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)

    @property
    def metrics_name(self) -> str:
        return SPARE_METRICS if self.has(SPARE_METRICS) else METRICS

    def write_metrics(self, table: bytes | str) -> None:
        """Windows will not replace a file that a spreadsheet has open. The table then goes into a spare file."""
        try:
            write_atomically(self.path / METRICS, table)
        except WriteError as error:
            if not isinstance(error.__context__, PermissionError):
                raise
            if not self.has(SPARE_METRICS):
                warn(f"{self.path / METRICS} is open in another program. While it is, see {SPARE_METRICS}.")
            write_atomically(self.path / SPARE_METRICS, table)
        else:
            (self.path / SPARE_METRICS).unlink(missing_ok=True)

    def write_command(self, command: Command) -> None:
        write_atomically(self.path / COMMAND, json.dumps(command._asdict(), indent=2) + "\n")

    def read_command(self) -> Command:
        try:
            return Command(**json.loads(self.read(COMMAND)))
        except (ValueError, TypeError) as error:
            raise self.damaged(COMMAND, error) from None

    def read(self, name: str) -> bytes:
        if not self.has(name):
            raise self.damaged(name, "the file is missing")
        return (self.path / name).read_bytes()

    def damaged(self, name: str, reason: object) -> EavaeError:
        return EavaeError(
            f"{self.path / name} is damaged or cut off ({reason}). Restore it from a copy, or train again with "
            "--overwrite."
        )


@contextmanager
def claimed(folders: Sequence[RunDirectory], resume: bool, overwrite: bool) -> Iterator[bool]:
    """Lock the first of the folders, which are a run's and any twin's, and say whether a new run starts in them.

    A new run's successors that fail before their first validation have nothing to resume, and are removed.
    """
    is_new = not (resume and folders[0].in_training().is_begun)
    starting = folders if is_new else []
    for folder in starting:
        folder.require_free(overwrite)  # before the lock leaves its file there
    with folders[0].locked():
        for folder in starting:
            with folder.locked():
                folder.require_free(overwrite)  # another process may have come first
                folder.successor.delete()
        try:
            yield is_new
        except EavaeError:
            if not any(folder.successor.has(METRICS) for folder in starting):
                for folder in starting:
                    folder.successor.delete()
            raise
