"""`run.json`: what a run is, and what makes two runs the same."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field
from torch import Tensor

from pyro_eavae import __version__
from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.preparation import PixelKind, Preparation
from pyro_eavae.data.splits import SPLITS, SplitRecord
from pyro_eavae.files import digest
from pyro_eavae.infer.guide_check import GuideCheck
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.settings import Settings
from pyro_eavae.training.plan import Plan

FORMAT_VERSION = 4
USUAL_LOSS = "TraceMeanField_ELBO"
MOST_LISTED_VALUES, MOST_LISTED_DIFFERENCES, DIGEST_LENGTH = 8, 3, 12


class DataRecord(Settings):
    """The run's data, and how it was prepared.

    Data that was passed from memory has no `source`. It `is_kept` if the folder holds it, and a folder may also hold
    its covariates alone. `pictures` is the length of the split record. `covariates`, `labels` and `groups` are
    digests, by which data that is passed in later is recognised.
    """

    source: Source | None
    like: str
    sizes: tuple[int, int, int]
    kind: PixelKind
    log: bool
    gain: float
    whitened: bool
    levels: tuple[float, float] | None = None
    pictures: int | None = None
    covariates: str | None = None
    labels: str | None = None
    groups: str | None = None
    is_kept: bool = False
    keeps_covariates: bool = False

    @classmethod
    def of(cls, data: Data) -> "DataRecord":
        train, val, test = (len(getattr(data, split)) for split in SPLITS)
        preparation = dict(vars(data.preparation))
        whitening = preparation.pop("whitening")  # it has a file of its own
        return cls(
            **preparation,
            whitened=whitening is not None,
            source=data.source,
            like=data.like,
            sizes=(train, val, test),
            pictures=None if data.split_record is None else len(data.split_record.fingerprints),
            covariates=short_digest([data.covariates[split] for split in SPLITS]) if data.covariates else None,
            labels=short_digest(sorted(data.labels.items())) if data.labels else None,
            groups=short_digest(sorted(data.groups.items())) if data.groups else None,
        )

    @property
    def has_file(self) -> bool:
        return self.is_kept or self.keeps_covariates

    def defining_settings(self) -> dict[str, object]:
        source = self.source.model_dump(exclude={"root", "range_from_bits"}) if self.source else {}
        source |= {key: Path(source[key]).name for key in ("name", "substitute") if source.get(key)}
        settings = source | {"sizes": self.sizes, "covariates' checksum": self.covariates}
        return {f"data {name}": value for name, value in settings.items()}


class Parent(Settings):
    """The weights that training began from, if they were not new ones. `path` is their run's folder, if any."""

    digest: str
    path: str | None = None


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "pyro-ppl", "numpy")}
    return {"pyro-eavae": __version__, "python": platform.python_version(), **libraries}


class Manifest(Settings):
    """A run's settings.

    `run_id` is a digest of how the run began, and `twin` that of the twin which `svi` gave it. `variant` is the name
    that the user gave it. `own_parts` names the user's classes, by the argument of `build` that gives each, and
    `own_constants` is a digest of their buffers and frozen weights. `checks` is the number of validations, and is None
    until the run has finished.
    """

    format_version: int = FORMAT_VERSION
    run_id: str = ""
    twin: str | None = None
    architecture: Architecture
    variant: str | None = None
    own_parts: dict[str, str] = {}
    own_constants: str | None = None
    parent: Parent | None = None
    data: DataRecord
    plan: Plan
    loss: str = USUAL_LOSS
    has_detector: bool = True
    learned_priors: dict[str, dict[str, str]] = {}
    guide_check: GuideCheck | None = None
    versions: dict[str, str] = Field(default_factory=_versions)
    checks: int | None = None

    @property
    def is_finished(self) -> bool:
        return self.checks is not None

    def defining_settings(self) -> dict[str, object]:
        """All that decides the training, but for a user's code. Seeds of one variant differ in `seed` alone."""
        others = {"loss": self.loss, "own parts": sorted(self.own_parts), "parent": self.parent and self.parent.digest}
        return {**dict(self.architecture), **dict(self.plan), **self.data.defining_settings(), **others}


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

    def with_settings(self, **changes: Any) -> "Provenance":
        return self._replace(settings=self.settings.model_copy(update=changes))

    def with_data_record(self, **changes: Any) -> "Provenance":
        return self.with_settings(data=self.settings.data.model_copy(update=changes))

    def has_other_pictures(self, other: SplitRecord | None) -> bool:
        return bool(self.split_record and other and not self.split_record.has_same_pictures(other))


def differences(saved: dict[str, Any], asked: dict[str, Any], ignored: tuple[str, ...] = ()) -> str:
    """The first few settings that differ, in words. It is empty if none does."""
    keys = [key for key in saved | asked if saved.get(key) != asked.get(key) and key not in ignored]
    return "; ".join(f"{key} is {saved.get(key)}, not {asked.get(key)}" for key in keys[:MOST_LISTED_DIFFERENCES])


def short_digest(value: Any) -> str:
    return digest(value)[:DIGEST_LENGTH]


def learned_priors(vae: EAVAE) -> dict[str, dict[str, str]]:
    """By site and parameter, for people to read. The exact values are among the weights."""

    def in_words(values: Tensor) -> str:
        if values.numel() > MOST_LISTED_VALUES:
            return f"{values.numel()} values from {values.min():.3g} to {values.max():.3g}"
        return ", ".join(f"{value:.4g}" for value in values.flatten().tolist())

    learned = {site: prior.learned() for site, prior in vae.parts.priors.items()}
    return {site: {name: in_words(value) for name, value in each.items()} for site, each in learned.items() if each}
