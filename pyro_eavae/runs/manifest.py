"""`run.json`: what a run is, and the version of the folder's format."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from pyro_eavae import __version__
from pyro_eavae.data.dataset import SPLITS, Data, Source
from pyro_eavae.errors import UsageError
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.settings import Settings
from pyro_eavae.training.plan import Plan

FORMAT_VERSION = 1


class DataRecord(Settings):
    """The source is None for data that was passed as tensors."""

    source: Source | None
    like: str
    sizes: tuple[int, int, int]
    kind: Literal["images", "contrast", "patches", "own"]
    log: bool
    gain: float
    whitened: bool
    levels: tuple[float, float] | None = None
    is_guessed: bool = False

    @field_validator("source", mode="before")
    @classmethod
    def _format_1_by_default(cls, source: object) -> object:
        return {"rules": 1} | source if isinstance(source, dict) else source

    @classmethod
    def of(cls, data: Data) -> "DataRecord":
        train, val, test = (len(getattr(data, split)) for split in SPLITS)
        preparation = data.preparation
        return cls(
            source=data.source,
            like=data.like,
            sizes=(train, val, test),
            kind=preparation.kind,
            log=preparation.log,
            gain=preparation.gain,
            whitened=preparation.whitening is not None,
            levels=preparation.levels,
            is_guessed=preparation.is_guessed,
        )


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "pyro-ppl", "numpy")}
    return {"pyro-eavae": __version__, "python": platform.python_version(), **libraries}


class Manifest(Settings):
    """`checks` is the number of rows in the metrics table. It is written last, and marks the run as finished."""

    format_version: int = FORMAT_VERSION
    architecture: Architecture
    data: DataRecord
    plan: Plan
    versions: dict[str, str] = Field(default_factory=_versions)
    checks: int | None = None

    def require_same(self, asked: "Manifest", folder: Path) -> None:
        """Refuse to go on with other settings. Only where the data lies may differ."""
        saved = self._choices()
        if others := [
            f"{key} is {saved.get(key)}, not {new}" for key, new in asked._choices().items() if new != saved.get(key)
        ]:
            raise UsageError(f"The run in {folder} has other settings: {'; '.join(others[:3])}. Give another --out.")

    def _choices(self) -> dict[str, object]:
        source = self.data.source.model_dump(exclude={"root", "rules"}) if self.data.source else {}
        source |= {key: Path(source[key]).name for key in ("name", "substitute") if source.get(key)}
        data = {f"data {name}": value for name, value in source.items()}
        return {**dict(self.architecture), **dict(self.plan), **data, "the size of the splits": self.data.sizes}
