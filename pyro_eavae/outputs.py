"""One rule for all that is written: it never replaces an input, a file of a run, or a file that others wrote.

A file may be replaced only by an output of its own kind. Most kinds are known by their content. Pictures in a user's
own format have no room for a mark, so their folder keeps a list of their checksums.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pyro_eavae.atomic import replacing
from pyro_eavae.errors import UsageError

MANIFEST, METRICS = "run.json", "metrics.csv"
WEIGHTS, PREPARATION, DETECTOR, CHECKPOINT, SPLIT_RECORD = (
    f"{name}.safetensors" for name in ("weights", "preparation", "detector", "checkpoint", "splits")
)
KEPT_DATA = "data.safetensors"
RUN_FILES = (KEPT_DATA, CHECKPOINT, WEIGHTS, METRICS, DETECTOR, PREPARATION, SPLIT_RECORD, MANIFEST)
CHECKSUMS = ".eavae-outputs"
END_BYTES = 4096


class Kind(NamedTuple):
    """A kind of output: its name in a sentence, and whether a file that exists is one."""

    name: str
    recognises: Callable[[Path], bool]


def check_output(path: Path, kind: Kind, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse a path that is not free for this kind of output. Call it before the long work."""
    if os.path.lexists(path):
        _refuse_input(path, _identities(inputs))
    if path.name.lower() in RUN_FILES and holds_run(path.parent):
        raise UsageError(f"{path} is a file of a run. Give the output another name.")
    if not is_replaceable(path, kind):
        raise UsageError(
            f"{path} exists, and is not {kind.name} as pyro-eavae wrote it. It was left as it is: move it, or send "
            "the output elsewhere."
        )


@contextmanager
def writing(path: Path, kind: Kind, inputs: Iterable[str | Path] = ()) -> Iterator[Path]:
    """Give a scratch path to write to, which takes the place of `path` once it is whole."""
    check_output(path, kind, inputs)
    with replacing(path) as scratch:
        yield scratch
        check_output(path, kind)  # the work may have taken hours


def write_output(path: Path, kind: Kind, content: bytes | str) -> None:
    with writing(path, kind) as scratch:
        scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def is_replaceable(path: Path, kind: Kind) -> bool:
    """An empty file, as `mktemp` leaves it, has nothing to lose."""
    if not os.path.lexists(path):
        return True
    try:
        return path.is_file() and (path.stat().st_size == 0 or kind.recognises(path))
    except Exception:  # a foreign file can fail its reader in any way
        return False


class OutputFolder:
    """A folder of outputs in any format, such as one picture for each input. Names are relative to the folder."""

    def __init__(self, path: str | Path, kind: str, inputs: Iterable[str | Path] = ()) -> None:
        """`kind` names one output in a sentence, such as "a restored picture"."""
        self.path, self._inputs = Path(path), _identities(inputs)
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file, and the output needs a folder.")
        listing = self.path / CHECKSUMS
        self._written = set(listing.read_text("utf-8", "replace").splitlines()) if listing.is_file() else set()
        self._kind = Kind(kind, lambda file: self._entry(file) in self._written)

    def check(self, names: Iterable[str | Path]) -> None:
        """Refuse at once if any of these may not be written."""
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise UsageError(f"{name} would lie outside {self.path}.")
            _refuse_input(self.path / name, self._inputs)
            check_output(self.path / name, self._kind)

    @contextmanager
    def writing(self, name: str | Path) -> Iterator[Path]:
        """Give a scratch path to write to. Its suffix is not the name's, so tell the writer its format."""
        self.check([name])
        with replacing(self.path / name) as scratch:
            yield scratch
            entry = self._entry(scratch)
            if entry not in self._written:  # listed first: a kill must not leave an output that counts as foreign
                with (self.path / CHECKSUMS).open("a", encoding="utf-8") as listing:
                    listing.write(entry + "\n")
                self._written.add(entry)

    def write(self, name: str | Path, content: bytes) -> None:
        with self.writing(name) as scratch:
            scratch.write_bytes(content)

    def _entry(self, file: Path) -> str:
        with file.open("rb") as stream:
            return f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {self._kind.name}"


def holds_run(folder: Path) -> bool:
    """Whether the folder's `run.json` is ours, even if it is cut off. Other tools use that name too."""
    manifest = folder / MANIFEST
    if not manifest.is_file():
        return False
    start = start_of(manifest)
    return (b'"format_version"' in start and b'"architecture"' in start) or (not start and (folder / WEIGHTS).is_file())


def start_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(END_BYTES)


def end_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - END_BYTES))
        return stream.read()


def _identities(files: Iterable[str | Path]) -> set[tuple[int, int]]:
    """What stays the same under every name and link of a file."""
    statuses = (os.stat(file) for file in files if os.path.exists(file))
    return {(status.st_dev, status.st_ino) for status in statuses}


def _refuse_input(path: Path, inputs: set[tuple[int, int]]) -> None:
    if _identities([path]) & inputs:
        raise UsageError(f"{path} is one of the inputs. Send the output elsewhere.")
