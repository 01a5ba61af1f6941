"""Explaining-Away variational autoencoders in Pyro, with uncertainty that you can check."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "1.0.0"

# Imported on first use: torch takes seconds to load, and `eavae --help` does not need it.
_HOMES = {
    "Anneal": "training.plan",
    "Data": "data.dataset",
    "EAVAE": "models.vae",
    "EavaeError": "errors",
    "EavaeWarning": "errors",
    "Posterior": "models.posterior",
    "Report": "report.page",
    "Run": "runs.run",
    "SoftplusLaplace": "models.priors",
    "analyze": "report.analyze",
    "audit": "report.audit",
    "build": "training.assemble",
    "encode": "scoring.score",
    "fit": "workflow.fitting",
    "load": "runs.run",
    "load_data": "data.sources",
    "log_likelihood": "checks.evidence",
    "outlier_metrics": "scoring.metrics",
    "ppc": "report.ppc",
    "reproduce": "reproduction.reproduce",
    "score": "scoring.score",
    "to_arviz": "analysis.inference_data",
}

__all__ = [
    "EAVAE",
    "Anneal",
    "Data",
    "EavaeError",
    "EavaeWarning",
    "Posterior",
    "Report",
    "Run",
    "SoftplusLaplace",
    "analyze",
    "audit",
    "build",
    "encode",
    "fit",
    "load",
    "load_data",
    "log_likelihood",
    "outlier_metrics",
    "ppc",
    "reproduce",
    "score",
    "to_arviz",
]

if TYPE_CHECKING:
    from pyro_eavae.analysis.inference_data import to_arviz
    from pyro_eavae.checks.evidence import log_likelihood
    from pyro_eavae.data.dataset import Data
    from pyro_eavae.data.sources import load_data
    from pyro_eavae.errors import EavaeError, EavaeWarning
    from pyro_eavae.models.posterior import Posterior
    from pyro_eavae.models.priors import SoftplusLaplace
    from pyro_eavae.models.vae import EAVAE
    from pyro_eavae.report.analyze import analyze
    from pyro_eavae.report.audit import audit
    from pyro_eavae.report.page import Report
    from pyro_eavae.report.ppc import ppc
    from pyro_eavae.reproduction.reproduce import reproduce
    from pyro_eavae.runs.run import Run, load
    from pyro_eavae.scoring.metrics import outlier_metrics
    from pyro_eavae.scoring.score import encode, score
    from pyro_eavae.training.assemble import build
    from pyro_eavae.training.plan import Anneal
    from pyro_eavae.workflow.fitting import fit


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
