"""The folder that `restore` writes: a mean and an sd for each input, the page, and the run."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyro_eavae.data.dataset import NOISY_PATCHES
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.outputs import OutputFolder, holds_run
from pyro_eavae.report.page import check_report_folder
from pyro_eavae.report.restoration import Entry, entry_of, restoration_report
from pyro_eavae.restoration.result import Restoration
from pyro_eavae.restoration.sources import Source
from pyro_eavae.restoration.writing import sd_names, write_means, write_sds
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.runs.run import Run

RUN_FOLDER = "run"
MOST_SHOWN = 16  # of the pictures with doubts, and again of those without


class RestoredFolder:
    def __init__(self, path: Path, sources: Sequence[Source], trains: bool) -> None:
        self.path, self.run_path = path, path / RUN_FOLDER
        self.entries: list[Entry] = []
        self._shown = Counter[bool]()
        names = list(dict.fromkeys(source.relative for source in sources))
        self._sd_names = dict(zip(names, sd_names(names)))
        self._files = OutputFolder(path, "a restored picture", [file for source in sources for file in source.files])
        self._files.check([*names, *self._sd_names.values()])
        if trains:
            self._check_run_folder()
        check_report_folder(path)

    def write(self, source: Source, results: Sequence[Restoration]) -> None:
        restored = [result.restored for result in results]
        sd_name = self._sd_names[source.relative]
        try:
            with self._files.writing(source.relative) as means, self._files.writing(sd_name) as sds:
                write_means(means, source, restored)
                write_sds(sds, source, restored)
        except EavaeError:
            raise
        except Exception as error:  # encoders refuse odd files in too many ways to list
            raise EavaeError(f"It cannot be written in its own format ({error}). Save it as TIFF first.") from error

    def note(self, result: Restoration) -> None:
        has_doubts = bool(result.doubts)
        self._shown[has_doubts] += not result.error
        self.entries.append(entry_of(result, is_shown=self._shown[has_doubts] <= MOST_SHOWN))

    def write_page(self, settings: dict[str, Any], run: Run) -> None:
        facts = {"settings": settings, "run": run.path and str(run.path)}
        restoration_report(self.entries, facts).save(self.path)

    def _check_run_folder(self) -> None:
        """Only a run that `restore` made is replaced."""
        folder = RunFolder(self.run_path)
        if not folder.is_vacant() and not (
            holds_run(self.run_path) and folder.read_manifest().data.like == NOISY_PATCHES
        ):
            raise UsageError(f"{self.run_path} exists, and is not a run that restore made. Give another --out.")
