"""The two ways to run a model: training it, and asking it questions."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch
from torch import nn

from pyro_eavae.devices import in_float32

# Pyro's handlers and torch's seed are global, so two threads that ran programs at once would corrupt them.
ONE_PROGRAM_AT_A_TIME = threading.RLock()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Without dropout or batch statistics, in full fp32, and with every module's mode put back afterwards.

    Pyro's validation is off: a strange image or a diverged trajectory must give NaN in its own row, not stop the rest.
    """
    with ONE_PROGRAM_AT_A_TIME, pyro.validation_enabled(False), in_float32():
        training = [each for each in module.modules() if each.training]
        precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
        for each in training:
            each.training = False
        try:
            yield
        finally:
            torch.backends.cudnn.conv.fp32_precision = precision  # type: ignore[attr-defined]
            for each in training:
                each.training = True
