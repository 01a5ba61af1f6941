"""Decoders: f(z), from (..., units) to (..., C, H, W)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

Shape = tuple[int, int, int]


def coarsest_grid(shape: Shape, depth: int) -> tuple[int, int]:
    """The size of an image after `depth` halvings, rounded up."""
    return math.ceil(shape[1] / 2**depth), math.ceil(shape[2] / 2**depth)


def decode_any(decoder: nn.Module, z: Tensor) -> Tensor:
    """f(z) for any leading dimensions. The decoder sees one, as torch's convolutions and batch norms need."""
    images = decoder(z.reshape(-1, z.shape[-1]))
    return images.reshape(*z.shape[:-1], *images.shape[1:])


class LinearDecoder(nn.Linear):
    def __init__(self, units: int, shape: Shape) -> None:
        super().__init__(units, math.prod(shape))
        self.shape = shape

    def forward(self, z: Tensor) -> Tensor:
        # Under autocast a network answers in bf16. Distribution arithmetic must not inherit that.
        return super().forward(z).to(z.dtype).unflatten(-1, self.shape)


class Upsample(nn.ConvTranspose2d):
    """A transposed convolution that doubles the size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 4, stride=2, padding=1)

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.out_channels > 3:
            return super().forward(x)
        # torch's kernel is slow for an image's few channels. This is the same map, as one 2×2 convolution for each
        # of the four phases of the output, interleaved.
        phases = (
            self.weight.unflatten(2, (2, 2)).unflatten(4, (2, 2)).flip(2, 4).permute(1, 3, 5, 0, 2, 4).flatten(0, 2)
        )
        phases = phases.contiguous(memory_format=torch.channels_last)  # or the gradient comes back in a slow layout
        assert self.bias is not None
        planes = conv2d(x, phases, self.bias.repeat_interleave(4), padding=1).unflatten(1, (-1, 2, 2))
        images = planes.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)  # as pixel_shuffle, but faster
        return images[..., 1:-1, 1:-1]


class ConvDecoder(nn.Module):
    """A linear layer, then transposed convolutions that mirror the encoder's."""

    def __init__(self, units: int, shape: Shape, channels: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.grid = shape, (channels[-1], *coarsest_grid(shape, len(channels)))
        self.project = nn.Linear(units, math.prod(self.grid))
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise((*reversed(channels), shape[0])):
            self.layers.extend([nn.ReLU(inplace=True), Upsample(inputs, outputs)])

    def forward(self, z: Tensor) -> Tensor:
        features = self.project(z).reshape(-1, *self.grid).contiguous(memory_format=torch.channels_last)
        images = self.layers(features)[..., : self.shape[1], : self.shape[2]]
        return images.to(z.dtype).reshape(*z.shape[:-1], *self.shape)
