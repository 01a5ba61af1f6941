"""Explaining-Away variational autoencoders in Pyro, with uncertainty that you can check."""

import lazy_loader

__version__ = "1.0.0"

# The names in __init__.pyi are imported on first use: torch takes seconds to load, and `eavae --help` does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
