"""Try a user's modules as soon as they are given, and say what was expected of them."""

from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.errors import UsageError
from pyro_eavae.models.adoption import make_self_contained
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.modes import evaluating

# No image has this many channels or so few rows, so a mixed-up dimension shows.
TRIAL_BATCH = 7


def check_decoder(decoder: Any, settings: Architecture) -> None:
    z = torch.zeros(TRIAL_BATCH, settings.units)
    expected = f"The decoder must map z (N, {settings.units}) to images {_batch_of(settings.shape)}"
    if settings.scale_count:
        expected += f", since latents={settings.latents} counts the scale"
    images = _try(decoder, z, expected)
    if not isinstance(images, Tensor) or images.shape != (TRIAL_BATCH, *settings.shape):
        raise UsageError(f"{expected}. For N = {TRIAL_BATCH} it gave {_in_words(images)}.")


def check_likelihood(likelihood: Any, shape: tuple[int, ...]) -> None:
    signal = torch.zeros(TRIAL_BATCH, *shape)
    expected = (
        f"The likelihood must map a signal {_batch_of(shape)} to a Distribution of single pixels, with that batch "
        "shape and no to_event"
    )
    pixels = _try(likelihood, signal, expected)
    if not isinstance(pixels, Distribution) or pixels.batch_shape != signal.shape or pixels.event_shape:
        raise UsageError(f"{expected}. For N = {TRIAL_BATCH} it gave {_in_words(pixels)}.")


def count_features(encoder: Any, shape: tuple[int, ...]) -> int:
    expected = f"The encoder must map images {_batch_of(shape)} to features (N, F)"
    features = _try(encoder, torch.zeros(TRIAL_BATCH, *shape), expected)
    if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != TRIAL_BATCH:
        raise UsageError(f"{expected}. For N = {TRIAL_BATCH} it gave {_in_words(features)}.")
    return features.shape[1]


def _try(module: Any, example: Tensor, expected: str) -> Any:
    if not isinstance(module, nn.Module):
        raise UsageError(f"{expected}, and be an instance of nn.Module. This is {module!r:.60}.")
    try:
        with evaluating(module), torch.no_grad(), poutine.block():
            make_self_contained(module.float(), example)  # it was float64 if that was the default when it was made
            return module(example)
    except Exception as error:  # a user's code can fail in any way
        raise UsageError(f"{expected}. For N = {TRIAL_BATCH} it failed: {error}") from error


def _batch_of(shape: tuple[int, ...]) -> str:
    return f"(N, {', '.join(map(str, shape))})"


def _in_words(result: Any) -> str:
    if isinstance(result, Distribution):
        return f"batch shape {tuple(result.batch_shape)} and event shape {tuple(result.event_shape)}"
    return f"a tensor {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
