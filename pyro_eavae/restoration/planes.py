"""A frame as the model sees it: grey planes whose noise is white, and of sd 1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.chunks import chunk_size
from pyro_eavae.restoration.blocks import cut_blocks
from pyro_eavae.restoration.gaps import fill_smoothly
from pyro_eavae.restoration.noise import Noise

SAMPLED_ROWS = 256
BLANK = 1e-5  # of the strongest plane's largest value: any less is rounding
SHARED_NOISE = 0.7  # a plane with less variance than this has lost noise to the first plane
LEAST_VARIANCE = 1e-4


class Planes(NamedTuple):
    """`values` and `seen` are (P, H, W), with holes filled smoothly. `mixing` (C, P) turns planes into channels."""

    values: Tensor
    seen: Tensor
    mixing: Tensor

    def as_channels(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The moments of the channels, from those of independent planes."""
        return torch.tensordot(self.mixing, mean, 1), torch.tensordot(self.mixing.square(), variance, 1)


def planes_of(pixels: np.ndarray, seen: np.ndarray, noises: Sequence[Noise]) -> Planes:
    """Channels (C, H, W) become their principal components, such as brightness and two colour differences.

    That leaves no plane for a channel that is blank, or a copy of another.
    """
    channels, is_seen = torch.empty(pixels.shape), torch.from_numpy(np.array(seen))
    for channel, values, its_seen, noise in zip(channels, pixels, is_seen, noises):
        for rows in row_chunks(values.shape):
            channel[rows] = torch.from_numpy(noise.stabilise(np.where(its_seen[rows], values[rows], noise.level)))
        channel.copy_(fill_smoothly(channel, its_seen))
    if len(channels) == 1 or not (is_seen == is_seen[0]).all():
        return Planes(channels, is_seen, torch.eye(len(channels)))
    axes = _principal_axes(channels)
    planes = torch.tensordot(axes.T, channels, 1)
    sds = _noise_of_components(planes, is_seen[0], sum(not noise.is_blank for noise in noises))
    return Planes(planes.div_(sds[:, None, None]), is_seen[: len(planes)], axes * sds)


def row_chunks(shape: tuple[int, ...]) -> list[slice]:
    size = chunk_size(shape[1])
    return [slice(start, start + size) for start in range(0, shape[0], size)]


def _principal_axes(channels: Tensor) -> Tensor:
    """(C, P), the strongest first. They are those of the detail, which is what the noise hides."""
    sample = channels[:, :: max(1, channels.shape[1] // SAMPLED_ROWS)].double()
    detail = (sample[..., 2:] - sample[..., :-2]).flatten(1)
    axes = torch.linalg.eigh(detail @ detail.T).eigenvectors.flip(1).float()
    reach = torch.stack([torch.tensordot(axis, channels, 1).abs().max() for axis in axes.T])
    return axes[:, reach >= BLANK * reach.max()]


def _noise_of_components(planes: Tensor, seen: Tensor, channels: int) -> Tensor:
    """The sd (P,). It is 1 unless channels share their noise, as after demosaicing. The total variance is kept."""
    variances = torch.ones(len(planes))
    for number in range(1, len(planes)):
        blocks = cut_blocks(planes[number, None].numpy(), seen[None].numpy())
        if len(blocks.mean) and (variance := blocks.flattest().rough_power.mean()) < SHARED_NOISE:
            variances[number] = max(variance, LEAST_VARIANCE)
    variances[0] = max(1, channels - float(variances[1:].sum()))
    return variances.sqrt()
