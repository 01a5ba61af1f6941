"""Decoders: f(z), from (..., units) to (..., C, H, W)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

Shape = tuple[int, int, int]


def coarsest_grid(shape: Shape, depth: int) -> tuple[int, int]:
    """The size of an image after `depth` halvings, rounded up."""
    return math.ceil(shape[1] / 2**depth), math.ceil(shape[2] / 2**depth)


class LinearDecoder(nn.Linear):
    def __init__(self, units: int, shape: Shape) -> None:
        super().__init__(units, math.prod(shape))
        self.shape = shape

    def forward(self, z: Tensor) -> Tensor:
        # Under autocast a network answers in bf16. Distribution arithmetic must not inherit that.
        return super().forward(z).to(z.dtype).unflatten(-1, self.shape)


class ConvDecoder(nn.Module):
    """A linear layer, then transposed convolutions that mirror the encoder's."""

    def __init__(self, units: int, shape: Shape, channels: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.grid = shape, (channels[-1], *coarsest_grid(shape, len(channels)))
        self.project = nn.Linear(units, math.prod(self.grid))
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise((*reversed(channels), shape[0])):
            self.layers.extend([nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1)])

    def forward(self, z: Tensor) -> Tensor:
        features = self.project(z).reshape(-1, *self.grid).contiguous(memory_format=torch.channels_last)
        images = self.layers(features)[..., : self.shape[1], : self.shape[2]]
        return images.to(z.dtype).reshape(*z.shape[:-1], *self.shape)
