"""Decoders: f(z), from (N, units) to images (N, C, H, W) or vectors (N, D). Covariates c make it f(z, c)."""

import inspect
import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, embedding

from pyro_eavae.models.config import Architecture

Shape = tuple[int, ...]
RIDGE = 1e-3
WILD_SDS = 5  # a covariate this far from its median, such as a code of −9999, does not count in its mean


def coarsest_grid(shape: Shape, depth: int) -> tuple[int, int]:
    """The size of an image after `depth` halvings, rounded up."""
    return math.ceil(shape[1] / 2**depth), math.ceil(shape[2] / 2**depth)


def activation(is_smooth: bool) -> nn.Module:
    """The paper's networks have ReLUs. SiLUs give a posterior without kinks, which is refined in fewer steps."""
    return nn.SiLU() if is_smooth else nn.ReLU(inplace=True)


def decode_any(decoder: nn.Module, z: Tensor, *others: Tensor) -> Tensor:
    """f(z) for any leading dimensions. The decoder sees one, as torch's convolutions and batch norms need."""
    leading = z.shape[:-1]
    outputs = decoder(*(each.reshape(math.prod(leading), *each.shape[len(leading) :]) for each in (z, *others)))
    return outputs.reshape(*leading, *outputs.shape[1:])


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
        taps = self.weight.unflatten(2, (2, 2)).unflatten(4, (2, 2)).flip(2, 4)
        phases = taps.permute(1, 3, 5, 0, 2, 4).flatten(0, 2)
        phases = phases.contiguous(memory_format=torch.channels_last)  # or the gradient comes back in a slow layout
        assert self.bias is not None
        planes = conv2d(x, phases, self.bias.repeat_interleave(4), padding=1).unflatten(1, (-1, 2, 2))
        images = planes.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)  # as pixel_shuffle, but faster
        return images[..., 1:-1, 1:-1]


class ConvDecoder(nn.Module):
    """A linear layer, then transposed convolutions that mirror the encoder's."""

    def __init__(
        self, units: int, shape: Shape, channels: tuple[int, ...], covariates: int = 0, is_smooth: bool = False
    ) -> None:
        super().__init__()
        self.shape, self.grid = shape, (channels[-1], *coarsest_grid(shape, len(channels)))
        self.project = nn.Linear(units + covariates, math.prod(self.grid))
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise((*reversed(channels), shape[0])):
            self.layers.extend([activation(is_smooth), Upsample(inputs, outputs)])

    def forward(self, z: Tensor, regressors: Tensor | None = None) -> Tensor:
        inputs = z if regressors is None else torch.cat([z, regressors], -1)
        features = self.project(inputs).reshape(-1, *self.grid).contiguous(memory_format=torch.channels_last)
        images = self.layers(features)[..., : self.shape[1], : self.shape[2]]
        return images.to(z.dtype).reshape(*z.shape[:-1], *self.shape)


def takes_covariates(module: nn.Module) -> bool:
    """Whether a user's decoder or encoder asks for them, by an argument of that name."""
    return "covariates" in inspect.signature(module.forward).parameters


class Regression(nn.Module):
    """Turns covariates into regressors (N, K), which are one-hot classes or standardised numbers.

    Our convolutional decoder takes the regressors beside z, and a user's may take the covariates as they were given.
    To the output of any other decoder, a linear `effect` of the regressors is added.
    """

    def __init__(self, settings: Architecture, decoder: nn.Module) -> None:
        super().__init__()
        self.shape, self.classes = settings.shape, settings.classes
        self.mean, self.sd = nn.Buffer(torch.zeros(settings.covariates)), nn.Buffer(torch.ones(settings.covariates))
        is_added = not (isinstance(decoder, ConvDecoder) or takes_covariates(decoder))
        self.effect = nn.Linear(settings.covariates, math.prod(self.shape), bias=False) if is_added else None

    def forward(self, covariates: Tensor) -> Tensor:
        if self.classes:
            return embedding(covariates, self.sd.diag())  # one-hot, without the wait for a GPU that `one_hot` has
        return (covariates.to(self.mean) - self.mean) / self.sd

    def usual(self, count: int) -> Tensor:
        """Valid covariates for `count` observations: the first class, or the mean numbers."""
        if self.classes:
            return self.mean.new_full((count,), self.classes[0], dtype=torch.long)
        return self.mean.expand(count, -1)

    def decode(self, decoder: nn.Module, z: Tensor, covariates: Tensor) -> Tensor:
        """f(z, c), for z (..., N, units)."""
        regressors = self(covariates)
        if self.effect is not None:
            return decode_any(decoder, z) + self.effect(regressors).to(z.dtype).unflatten(-1, self.shape)
        leading = np.broadcast_shapes(z.shape[:-1], regressors.shape[:-1])
        given = regressors if isinstance(decoder, ConvDecoder) else covariates
        return decode_any(decoder, z.expand(*leading, -1), given.expand(*leading, *given.shape[1:]))

    def init_from_data(self, covariates: Tensor, signal: Tensor) -> None:
        """Start the effect at the ridge regression of a sample's signal, (N, ...), on its covariates."""
        if not self.classes:
            sd = covariates.std(0, correction=0)
            is_wild = (covariates - covariates.median(0).values).abs() > WILD_SDS * sd
            self.mean.copy_(covariates.masked_fill(is_wild, torch.nan).nanmean(0))
            self.sd.copy_(sd.where(sd > 0, 1))
        if self.effect is not None:
            regressors = self(covariates).double()
            gram = regressors.T @ regressors + RIDGE * torch.eye(regressors.shape[1], device=regressors.device)
            self.effect.weight.copy_(torch.linalg.solve(gram, regressors.T @ signal.flatten(1).double()).T)
