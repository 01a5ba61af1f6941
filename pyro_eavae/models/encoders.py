"""The paper's mean-field encoders, and what every encoder returns."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from pyro_eavae.models.decoders import Shape, coarsest_grid

BRANCH_UNITS = 20


class Encoding(NamedTuple):
    """Location and spread: of s, each (N,), and of z given s, each (..., N, units). A plain VAE has no s."""

    s: tuple[Tensor, Tensor] | None
    z: Callable[[Tensor | None], tuple[Tensor, Tensor]]


def positive(raw: Tensor) -> Tensor:
    """Softplus with a floor. An unbounded exp here ends in NaN."""
    return softplus(raw) + 1e-4


def dense_layers(sizes: tuple[int, ...]) -> nn.Sequential:
    return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.Softplus()) for pair in pairwise(sizes)))


class MeanFieldEncoder(nn.Module):
    """A plain network whose z ignores s. The scale is read from the last layer, or by a branch off the first."""

    def __init__(self, layers: nn.Sequential, sizes: list[int], units: int, scaled: bool, branch: bool) -> None:
        super().__init__()
        self.layers = layers
        self.z_head = nn.Linear(sizes[-1], 2 * units)
        self.branch = dense_layers((sizes[0], BRANCH_UNITS)) if scaled and branch else None
        self.s_head = nn.Linear(BRANCH_UNITS if branch else sizes[-1], 2) if scaled else None

    def arrange(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def forward(self, x: Tensor) -> Encoding:
        first, *rest = self.layers
        early = late = first(self.arrange(x))
        for layer in rest:
            late = layer(late)
        z = _location_and_spread(self.z_head(late.flatten(1)).to(x.dtype))
        if self.s_head is None:
            return Encoding(None, lambda _: z)
        features = late.flatten(1) if self.branch is None else self.branch(early.flatten(1))
        location, spread = _location_and_spread(self.s_head(features).to(x.dtype))
        return Encoding((location[:, 0], spread[:, 0]), lambda _: z)


class DenseEncoder(MeanFieldEncoder):
    def __init__(self, shape: Shape, hidden: tuple[int, ...], units: int, scaled: bool, branch: bool) -> None:
        super().__init__(dense_layers((math.prod(shape), *hidden)), list(hidden), units, scaled, branch)


class ConvEncoder(MeanFieldEncoder):
    def __init__(self, shape: Shape, channels: tuple[int, ...], units: int, scaled: bool, branch: bool) -> None:
        depth = len(channels)
        height, width = (side * 2**depth for side in coarsest_grid(shape, depth))
        layers = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.ReLU())
            for inputs, outputs in pairwise((shape[0], *channels))
        ]
        sizes = [count * height * width // 4**level for level, count in enumerate(channels, 1)]
        super().__init__(nn.Sequential(*layers), sizes, units, scaled, branch)
        self.padding = (0, width - shape[2], 0, height - shape[1])

    def arrange(self, x: Tensor) -> Tensor:
        # Only activations are channels-last. Pyro's parameter store would copy such weights, and train the copy.
        return pad(x, self.padding).to(memory_format=torch.channels_last)


def _location_and_spread(outputs: Tensor) -> tuple[Tensor, Tensor]:
    location, raw_spread = outputs.chunk(2, dim=-1)
    return location, positive(raw_spread)
