"""The first pass: the model's posterior for overlapping patches, blended into one plane."""

from collections.abc import Callable

import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_eavae.models.cosines import OrthogonalDecoder
from pyro_eavae.models.distributions import quantile
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.models.wiener import NormalWithFactors
from pyro_eavae.restoration.patches import Patches, taper

STRIDE = 3
PATCHES_AT_ONCE, HOLED_PATCHES_AT_ONCE = 2048, 128  # more no longer fit the processor's cache
LEAST_VARIANCE = 1e-3
FILL_WEIGHT = 1e-24  # the smooth fill counts only where no patch does

Moments = tuple[Tensor, Tensor]


@torch.no_grad()
def posterior_of(vae: EAVAE, plane: Tensor, seen: Tensor) -> Moments:
    """The mean and variance (H, W). A patch counts more at a pixel the surer it is of it."""
    side = vae.architecture.shape[-1]
    patches = Patches.covering(plane.shape, side, STRIDE)
    patches = Patches(patches.corners[patches.of(seen).flatten(1).any(1)], plane.shape, side)
    levels = patches.levels(plane)
    mean, variance = for_each_patch(vae, patches.of(plane) - levels, patches.of(seen), _at_median_scales)
    weight = taper(side) / variance.clamp(min=LEAST_VARIANCE).square()
    total = patches.add_up(weight) + FILL_WEIGHT
    blended = (patches.add_up(weight * (mean + levels)) + FILL_WEIGHT * plane) / total
    return blended, (patches.add_up(weight * variance) + FILL_WEIGHT) / total


@torch.no_grad()
def deviation_of(vae: EAVAE, plane: Tensor, seen: Tensor) -> Moments:
    """A random departure (H, W) from the posterior mean, and its variance. Patches are drawn independently."""
    side = vae.architecture.shape[-1]
    patches = Patches.covering(plane.shape, side, side // 2)
    deviation, variance = for_each_patch(vae, patches.of(plane) - patches.levels(plane), patches.of(seen), _drawn)
    weight = taper(side) / variance.clamp(min=LEAST_VARIANCE)
    return patches.add_up(weight * deviation), patches.add_up(weight.square() * variance)


def for_each_patch(
    vae: EAVAE, x: Tensor, seen: Tensor, answer: Callable[[EAVAE, Tensor, Tensor | None], Moments]
) -> Moments:
    """Two values for each pixel of patches (N, 1, side, side). Those with as many holes are taken together."""
    holes, order = (~seen).flatten(1).sum(1).sort(stable=True)
    results = torch.empty_like(x), torch.empty_like(x)
    chunks: list[tuple[Tensor, Tensor | None]] = [(rows, None) for rows in order[holes == 0].split(PATCHES_AT_ONCE)]
    chunks += [(rows, seen[rows]) for rows in order[holes > 0].split(HOLED_PATCHES_AT_ONCE)]
    with pyro.validation_enabled(False):
        for rows, mask in chunks:
            if len(rows):
                for result, values in zip(results, answer(vae, x[rows], mask)):
                    result[rows] = values.cpu().view(-1, *x.shape[1:])
    return results


def _at_median_scales(vae: EAVAE, x: Tensor, mask: Tensor | None) -> Moments:
    """Averaging over the scales costs more, and restored no better."""
    encoding = vae.encode(x, mask)
    s = None if encoding.s is None else quantile(encoding.s, torch.tensor(0.5, device=vae.device))
    z = encoding.z(s)
    return vae.x_given(z.mean, s).mean, _pixel_variance(vae, z, s)


def _drawn(vae: EAVAE, x: Tensor, mask: Tensor | None) -> Moments:
    encoding = vae.encode(x, mask)
    s = None if encoding.s is None else encoding.s.sample()
    z = encoding.z(s)
    return vae.x_given(z.sample() - z.mean, s).mean, _pixel_variance(vae, z, s)


def _pixel_variance(vae: EAVAE, z: Distribution, s: Tensor | None) -> Tensor:
    """Of the clean patch, (N, pixels): the decoder is linear."""
    assert isinstance(vae.decoder, OrthogonalDecoder)
    filters, gains = vae.decoder.weight.T, torch.as_tensor(vae.scale.gains(s))
    if not isinstance(z, NormalWithFactors):
        return (gains.square() * z.variance) @ filters.square()
    shared = (z.factors.transpose(0, 1) * gains) @ filters
    return (gains.square() * z.diagonal) @ filters.square() + shared.square().sum(0)
