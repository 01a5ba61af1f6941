"""`run.json`: what a run is, and the version of the folder's format."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator
from pyro.infer import ELBO
from torch import Tensor

from pyro_eavae import __version__
from pyro_eavae.data.dataset import SPLITS, Data, Source
from pyro_eavae.data.ledger import Ledger
from pyro_eavae.data.sources import is_a_path
from pyro_eavae.errors import UsageError
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.settings import Settings
from pyro_eavae.training.plan import Plan

FORMAT_VERSION = 2
USUAL_LOSS = "TraceMeanField_ELBO"
MOST_LISTED_VALUES = 8


class DataRecord(Settings):
    """The source is None for data that was passed as tensors. `pictures` counts the ledger's, if there is one."""

    source: Source | None
    like: str
    sizes: tuple[int, int, int]
    kind: Literal["images", "contrast", "patches", "own"]
    log: bool
    gain: float
    whitened: bool
    levels: tuple[float, float] | None = None
    is_guessed: bool = False
    pictures: int | None = None

    @field_validator("source", mode="before")
    @classmethod
    def _format_1_by_default(cls, source: object) -> object:
        return {"rules": 1} | source if isinstance(source, dict) else source

    @classmethod
    def of(cls, data: Data, ledger: Ledger | None = None) -> "DataRecord":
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
            pictures=None if ledger is None else len(ledger.places),
        )


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "pyro-ppl", "numpy")}
    return {"pyro-eavae": __version__, "python": platform.python_version(), **libraries}


class Manifest(Settings):
    """`checks` is the number of rows in the metrics table. It is written last, and marks the run as finished.

    Every field that format 1 lacks has a default that means what that format did.
    """

    format_version: int = FORMAT_VERSION
    architecture: Architecture
    own_parts: dict[str, str] = {}
    data: DataRecord
    plan: Plan
    loss: str = USUAL_LOSS
    learned_priors: dict[str, dict[str, str]] = {}
    versions: dict[str, str] = Field(default_factory=_versions)
    checks: int | None = None

    def own_code(self) -> dict[str, str]:
        """The user's parts, by the argument of `build` that gives each. Format 1 marked only priors."""
        priors = {name: getattr(self.architecture, name) for name in ("scale_prior", "latent_prior")}
        return {name: str(prior) for name, prior in priors.items() if prior and prior.own} | self.own_parts

    def require_same(self, asked: "Manifest", folder: Path) -> None:
        """Refuse to go on with other settings. Only where the data lies may differ."""
        if others := self.differences(asked):
            raise UsageError(f"The run in {folder} has other settings: {'; '.join(others[:3])}. Give another --out.")

    def differences(self, asked: "Manifest") -> list[str]:
        saved, wanted = self._choices(), asked._choices()
        if self.data.pictures and all(each.data.source and is_a_path(each.data.source) for each in (self, asked)):
            del wanted["data name"]  # the ledger knows the pictures under any name
        return [f"{key} is {saved.get(key)}, not {new}" for key, new in wanted.items() if new != saved.get(key)]

    def _choices(self) -> dict[str, object]:
        source = self.data.source.model_dump(exclude={"root", "rules"}) if self.data.source else {}
        source |= {key: Path(source[key]).name for key in ("name", "substitute") if source.get(key)}
        data = {f"data {name}": value for name, value in source.items()}
        others = {"loss": self.loss, "own code": sorted(self.own_code()), "the size of the splits": self.data.sizes}
        return {**dict(self.architecture), **dict(self.plan), **data, **others}


def describe_loss(loss: ELBO | None) -> str:
    if loss is None:
        return USUAL_LOSS
    options = {name: getattr(loss, name) for name in ("num_particles", "alpha") if hasattr(loss, name)}
    return f"{type(loss).__name__}({', '.join(f'{name}={value}' for name, value in options.items())})"


def learned_priors(vae: EAVAE) -> dict[str, dict[str, str]]:
    """By site and parameter, for people to read. The exact values are among the weights."""

    def in_words(values: Tensor) -> str:
        if values.numel() > MOST_LISTED_VALUES:
            return f"{values.numel()} values from {values.min():.3g} to {values.max():.3g}"
        return ", ".join(f"{value:.4g}" for value in values.flatten().tolist())

    learned = {site: prior.learned() for site, prior in vae.priors.items()}
    return {site: {name: in_words(value) for name, value in each.items()} for site, each in learned.items() if each}
