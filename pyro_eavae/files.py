"""How every file is written: atomically, by one command at a time, and never at the cost of another file.

Each folder that we write outputs into keeps a record of them, `.eavae-outputs`. It has a line of JSON for each: its
name, size and checksum, and a digest of its origin, which is the command and the inputs that made it. A file is ours
only while it matches that record, so one that the user has edited is theirs.
"""

import hashlib
import json
import logging
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pyro_eavae.errors import EavaeError, UsageError

log = logging.getLogger(__name__)

MANIFEST, METRICS = "run.json", "metrics.csv"
WEIGHTS, PREPARATION, DETECTOR, CHECKPOINT, SPLIT_RECORD = (
    f"{name}.safetensors" for name in ("weights", "preparation", "detector", "checkpoint", "splits")
)
KEPT_DATA = "data.safetensors"
RUN_FILES = (KEPT_DATA, CHECKPOINT, WEIGHTS, METRICS, DETECTOR, PREPARATION, SPLIT_RECORD, MANIFEST)
PAGE_FILE, RESULTS_FILE, FIGURES_FOLDER = "report.html", "results.json", "figures"
FAILURES = "failures.json"  # in a sweep's folder: why each run that is missing failed
CHECKSUMS, LOCK, PARTIAL, EARLIER_REPORT = ".eavae-outputs", ".lock", ".partial", "earlier-report"
# From a root at the start of a word, up to the last separator. A folder's name may have spaces inside it.
FOLDERS_OF_A_PATH = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?[/\\](?:[^/\\\s'"](?:[^/\\\n'"]*[^/\\\s'"])?[/\\])+""")

RUN_REPORT = "the report of the run in this folder"  # an origin that only training uses
SCRATCH_NAME_LENGTH = 40  # a name that only just fits the file system must leave room for its scratch file's
Record = dict[tuple[str, int], dict[str, str]]  # by a file's name and size: the origin of each checksum


class WriteError(EavaeError):
    """One file could not be written. Nothing of it is left, and a file that it was to replace is unchanged."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path to write to. `path` changes only once the scratch file is whole and on the disk."""
    scratch = path.with_name(f".{path.name[:SCRATCH_NAME_LENGTH]}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        # Windows denies access to a file that a spreadsheet or a viewer holds open.
        advice = " If another program has it open, close it there." if isinstance(error, PermissionError) else ""
        raise WriteError(f"Could not write {path}: {error.strerror or error}.{advice}") from None
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(_as_bytes(content))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other processes and threads from writing it. The lock dies with its holder.

    If the work is refused before it has written anything, the folders that were made are removed.
    """
    if not _is_free(folder / LOCK):  # ours is empty, and locking would empty another's
        raise _foreign(folder / LOCK)
    is_first = not os.path.exists(folder / LOCK)
    made = [path for path in (folder, *folder.parents) if not os.path.exists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / LOCK, timeout=0, is_singleton=True).acquire()
    except Timeout:
        raise EavaeError(f"Another process is writing in {folder}. Wait for it, or give another --out.") from None
    except OSError as error:
        raise EavaeError(f"Cannot write into the folder {folder}: {error.strerror}. Give another --out.") from None
    try:
        with lock:
            yield
    except EavaeError:
        with suppress(OSError):
            if is_first:
                (folder / LOCK).unlink(missing_ok=True)
            for path in made:
                path.rmdir()
        raise


class Outputs:
    """The files that one command writes.

    An input, a file of a run and a file that is not ours are never replaced. An output of ours is replaced by one of
    the same origin, and by any other only with `overwrite`.

    `origin` is all that decides the result, such as `["score", run.vae, rate]`. It may hold models, tensors, arrays,
    settings, lists and dictionaries. `inputs` are the files that are read, and they are part of the origin too.
    """

    def __init__(self, origin: Any, inputs: Iterable[str | Path] = (), overwrite: bool = False) -> None:
        statuses = {os.path.realpath(file): os.stat(file) for file in inputs if os.path.exists(file)}
        versions = sorted((file, status.st_size, status.st_mtime_ns) for file, status in statuses.items())
        self._origin = RUN_REPORT if origin is RUN_REPORT else digest([origin, versions])
        self._inputs = {(status.st_dev, status.st_ino) for status in statuses.values()}  # the same under every link
        self._overwrite = overwrite
        self._record_of = cache(_read_record)  # read once, and then kept up to date here

    def check(self, *paths: Path) -> None:
        """Refuse at once if any of these may not be written. Call it before the long work."""
        for path in paths:
            if os.path.exists(path) and (path.stat().st_dev, path.stat().st_ino) in self._inputs:
                raise UsageError(f"{path} is one of the inputs. Send the output elsewhere.")
            if path.name.lower() in RUN_FILES and holds_run(path.parent):
                raise UsageError(f"{path} is a file of a run. Give the output another name.")
            if _is_free(path):
                continue
            origin = _origin_of(path, self._record_of(path.parent))
            if origin is None:
                raise _foreign(path)
            if origin == RUN_REPORT != self._origin:
                raise UsageError(f"{path} is part of a run's own report. Send the output elsewhere.")
            if origin != self._origin and not self._overwrite:
                raise UsageError(
                    f"{path} holds the result of other inputs or options. Send the output elsewhere, or replace it "
                    "with --overwrite (overwrite=True in Python)."
                )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Give a scratch path to write to. Its suffix is not that of `path`, so tell the writer its format."""
        self.check(path)
        with replacing(path) as scratch:
            yield scratch
            self.check(path)  # the work may have taken hours
            # Recorded before it is moved into place, so that a kill cannot leave an output that counts as foreign.
            size, checksum = scratch.stat().st_size, _checksum(scratch)
            versions = self._record_of(path.parent).setdefault((path.name, size), {})
            if versions.get(checksum) != self._origin:
                line = json.dumps({"name": path.name, "size": size, "sha256": checksum, "origin": self._origin})
                with (path.parent / CHECKSUMS).open("a", encoding="ascii") as record:
                    record.write("\n" + line)  # a line that was cut off spoils no other
                versions[checksum] = self._origin

    def write(self, path: Path, content: bytes | str) -> None:
        with self.writing(path) as scratch:
            scratch.write_bytes(_as_bytes(content))


def is_our_output(path: str | Path) -> bool:
    """Whether a command wrote this file, and it is unchanged. Only a file that its folder's record names is read."""
    return origin_of(Path(path)) is not None


def origin_of(path: Path) -> str | None:
    """The origin that the record gives for this file, or None if the file is not ours."""
    if not os.path.isfile(record := path.parent / CHECKSUMS):
        return None
    return _origin_of(path, _cached_record(path.parent.absolute(), record.stat().st_size, record.stat().st_mtime_ns))


def digest(value: Any) -> str:
    """A checksum of plain values, settings, arrays, tensors and models, which is the same in every process."""
    return hashlib.sha256(json.dumps(value, default=_as_plain).encode()).hexdigest()


def holds_run(folder: Path) -> bool:
    """Whether the folder's `run.json` is ours, even if it is cut off. Other tools use that name too."""
    if not os.path.isfile(folder / MANIFEST):
        return False
    text = (folder / MANIFEST).read_bytes()
    return (b'"format_version"' in text and b'"architecture"' in text) or (not text and (folder / WEIGHTS).is_file())


def has_unrecorded_report(folder: Path) -> bool:
    """Whether a run has a report that its folder has no record of, as when that record was deleted."""
    has_report = all(os.path.isfile(folder / name) for name in (PAGE_FILE, RESULTS_FILE))
    return has_report and holds_run(folder) and PAGE_FILE not in dict(_read_record(folder).keys())


def remove_run_report(folder: Path) -> None:
    """Clear away the report of the run in this folder, which no longer describes it.

    A report without checksums cannot be told from the user's own files, so it is moved aside and not deleted.
    """
    page, results, figures = folder / PAGE_FILE, folder / RESULTS_FILE, folder / FIGURES_FOLDER
    if has_unrecorded_report(folder):
        aside = folder / f"{EARLIER_REPORT}-{secrets.token_hex(2)}"
        aside.mkdir()
        for path in filter(Path.exists, (figures, results, page)):
            path.rename(aside / path.name)
        log.info("The earlier report has no checksums, so it was moved to %s.", aside)
    for path in (page, results, *figures.glob("*")):
        if origin_of(path) == RUN_REPORT:
            path.unlink()


def _is_free(path: Path) -> bool:
    """An empty file, as `mktemp` leaves it, has nothing to lose."""
    return not os.path.lexists(path) or (path.is_file() and path.stat().st_size == 0)


def _foreign(path: Path) -> UsageError:
    return UsageError(
        f"{path} exists, and pyro-eavae has no record of writing it. It was left as it is: move it, or send the "
        "output elsewhere."
    )


def _origin_of(path: Path, record: Record) -> str | None:
    versions = record.get((path.name, path.stat().st_size)) if os.path.isfile(path) else None
    return versions.get(_checksum(path)) if versions else None


def _read_record(folder: Path) -> Record:
    record: Record = {}
    for line in (folder / CHECKSUMS).read_bytes().splitlines() if os.path.isfile(folder / CHECKSUMS) else []:
        with suppress(ValueError, TypeError, KeyError):  # a damaged line vouches for nothing
            entry = json.loads(line)
            record.setdefault((entry["name"], entry["size"]), {})[entry["sha256"]] = entry["origin"]
    return record


@lru_cache(maxsize=16)
def _cached_record(folder: Path, size: int, modified: int) -> Record:
    return _read_record(folder)


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _as_bytes(content: bytes | str) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def _as_plain(value: Any) -> Any:
    """Types are told by their methods, so that writing a file needs no import of torch."""
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "detach"):
        return value.detach().cpu().double().numpy()
    if hasattr(value, "tobytes"):
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    return getattr(value, "__qualname__", None) or repr(value)  # a function's repr has its address


def without_paths(value: Any) -> Any:
    """Text or plain data, with each absolute path cut down to its last name. Outputs are made to be shared."""
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if not isinstance(value, str):
        return value
    return Path(value).name if Path(value).is_absolute() else FOLDERS_OF_A_PATH.sub("", value)
