"""Explaining-Away variational autoencoders in Pyro, with uncertainty that you can check."""

from inspect import isfunction
from typing import Any

import lazy_loader

__version__ = "3.0.0"

# The names in __init__.pyi are imported on first use: torch takes seconds to load, and `eavae --help` does not need it.
_find, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    """Every public function works alike, whatever default type and device the caller has set in torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pyro_eavae.devices import torch_defaults

    with torch_defaults():
        found = _find(name)
    if isfunction(found):
        found = torch_defaults()(found)
        found.__module__ = __name__  # where pickle will look for it
    globals()[name] = found
    return found
