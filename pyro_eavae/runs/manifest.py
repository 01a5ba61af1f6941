"""`run.json`: what a run is, and what makes two runs the same."""

import dis
import inspect
import platform
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from pydantic import Field
from pyro.infer import ELBO
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae import __version__
from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.preparation import PixelKind
from pyro_eavae.data.splits import SPLITS
from pyro_eavae.distributions.helpers import arguments_of
from pyro_eavae.errors import UsageError
from pyro_eavae.files import digest
from pyro_eavae.infer.guide_check import GuideCheck
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.prior_parts import ModulePrior
from pyro_eavae.settings import Settings
from pyro_eavae.training.plan import Plan

FORMAT_VERSION = 3
USUAL_LOSS = "TraceMeanField_ELBO"
MOST_LISTED_VALUES, MOST_LISTED_DIFFERENCES = 8, 3
LIBRARIES = ("builtins", "torch", "pyro", "pyro_eavae")
BOOKKEEPING = {*vars(nn.Module()), "store_name", "training_size", "provenance"}  # attributes that are not the user's
DIGEST_LENGTH, DEEPEST_VALUE = 12, 6


class DataRecord(Settings):
    """The run's data, and how it was prepared.

    Data that was passed as tensors has no `source`, and `is_kept` if the folder holds it. `pictures` is the length of
    the split record, and `covariates` a digest of the covariates, where there are any.
    """

    source: Source | None
    like: str
    sizes: tuple[int, int, int]
    kind: PixelKind
    log: bool
    gain: float
    whitened: bool
    levels: tuple[float, float] | None = None
    is_guessed: bool = False
    pictures: int | None = None
    is_kept: bool = False
    covariates: str | None = None

    @classmethod
    def of(cls, data: Data, is_kept: bool) -> "DataRecord":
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
            is_kept=is_kept,
            covariates=short_digest([data.covariates[split] for split in SPLITS]) if data.covariates else None,
        )

    @property
    def has_file(self) -> bool:
        """Whether the folder has a `data.safetensors`. Covariates are always saved."""
        return self.is_kept or self.covariates is not None


class Parent(Settings):
    """The weights that training began from, if they were not new ones. `path` is their run's folder, if any."""

    digest: str
    path: str | None = None


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "pyro-ppl", "numpy")}
    return {"pyro-eavae": __version__, "python": platform.python_version(), **libraries}


class Manifest(Settings):
    """A run's settings.

    `variant` is the name that the user gave it. `own_parts` names the user's classes, by the argument of `build` that
    gives each, and `code_digest` is a digest of their code and values. `checks` is the number of rows of metrics, and
    is None until the run has finished.
    """

    format_version: int = FORMAT_VERSION
    architecture: Architecture
    variant: str | None = None
    own_parts: dict[str, str] = {}
    code_digest: str | None = None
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

    def choices(self) -> dict[str, object]:
        """All that decides the training. Runs whose choices differ in `seed` alone are seeds of one variant."""
        source = self.data.source.model_dump(exclude={"root", "range_from_bits"}) if self.data.source else {}
        source |= {key: Path(source[key]).name for key in ("name", "substitute") if source.get(key)}
        return {
            **dict(self.architecture),
            **dict(self.plan),
            **{f"data {name}": value for name, value in source.items()},
            "data sizes": self.data.sizes,
            "data covariates": self.data.covariates,
            "loss": self.loss,
            "own parts": sorted(self.own_parts),
            "own code": self.code_digest,
            "parent": self.parent and self.parent.digest,
        }

    def require_same(self, asked: "Manifest", folder: Path, ignored: tuple[str, ...] = ()) -> None:
        """Refuse to go on with other choices. Only where the data lies may differ."""
        if self.data.pictures and asked.data.pictures:
            ignored += ("data name",)  # the split record knows the pictures under any name
        if listed := differences(self.choices(), asked.choices(), ignored):
            raise UsageError(f"The run in {folder} has other settings: {listed}. Give another --out.")


def differences(saved: dict[str, Any], asked: dict[str, Any], ignored: tuple[str, ...] = ()) -> str:
    """The first few settings that differ, in words. It is empty if none does."""
    keys = [key for key in saved | asked if saved.get(key) != asked.get(key) and key not in ignored]
    return "; ".join(f"{key} is {saved.get(key)}, not {asked.get(key)}" for key in keys[:MOST_LISTED_DIFFERENCES])


def short_digest(value: Any) -> str:
    return digest(value)[:DIGEST_LENGTH]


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


def own_code_digest(vae: EAVAE) -> str | None:
    """A digest of the code and the values of a user's parts. Weights that start at random count by their shape."""
    if not vae.has_own_code:
        return None
    priors = [prior.at_medians() for prior in vae.priors.values() if not isinstance(prior, ModulePrior)]
    described = [_described(priors)]
    for module in vae.modules():
        if _package(type(module)) == "pyro_eavae":
            continue
        is_layer = hasattr(module, "reset_parameters")
        weights = [
            weight.shape if weight.requires_grad and (is_layer or len(weight.unique()) > 1) else weight
            for weight in module.parameters(recurse=False)
        ]
        classes = [vars(each) for each in type(module).__mro__ if _package(each) not in LIBRARIES]
        attributes = _public(vars(module)) if module is vae else vars(module)  # the model's private ones are ours
        values = {name: attributes[name] for name in sorted(attributes.keys() - BOOKKEEPING)}
        described.append(_described([type(module), *map(_methods, classes), values, weights, *module.buffers(False)]))
    return short_digest(described)


def _described(value: Any, depth: int = DEEPEST_VALUE) -> Any:
    """A value as plain data that is the same in every process. A function is its bytecode and the values it reads."""
    if value is None or isinstance(value, str | int | float | Tensor | np.ndarray | np.generic):
        return value
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, [_described(each, depth) for each in value.co_consts]]
    if isinstance(value, FunctionType) and _package(value) not in LIBRARIES:
        value = inspect.unwrap(value)  # the model wraps a subclass's methods
        names = [each.argval for each in dis.get_instructions(value.__code__) if each.opname == "LOAD_GLOBAL"]
        read = [value.__globals__.get(name) for name in names]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        value = [value.__code__, value.__defaults__, value.__kwdefaults__, *read, *closure]
    elif isinstance(value, partial):
        value = [value.func, value.args, value.keywords]
    elif isinstance(value, Distribution):
        value = [type(value), *(_public(vars(value)) | arguments_of(value)).values()]
    elif hasattr(value, "__dict__") and not (hasattr(value, "__name__") or isinstance(value, nn.Module)):
        value = [type(value), *_public(vars(value)).values()]
    elif isinstance(value, dict):
        value = [each for item in value.items() for each in item]
    if isinstance(value, list | tuple) and depth:
        return [_described(each, depth - 1) for each in value]
    return getattr(value, "__name__", type(value).__name__)


def _public(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in sorted(values) if not name.startswith("_")}


def _methods(members: Any) -> dict[str, Any]:
    """Of a class: its methods and its constants."""
    found = {name: getattr(each, "fget", getattr(each, "__func__", each)) for name, each in sorted(members.items())}
    return {name: each for name, each in found.items() if isinstance(each, FunctionType) or name[:2] != "__"}


def _package(defined: type | FunctionType) -> str:
    return str(defined.__module__).partition(".")[0]
