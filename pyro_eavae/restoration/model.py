"""The EA-VAE of noisy patches: what it learns from, how it starts, and its posterior for a whole plane.

The likelihood of a patch is Normal with the noise's covariance Σ. The model sees patches multiplied by Σ^−½, for which
that is the usual likelihood with σ = 1. So one model serves pictures of any noise.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_eavae.batching import subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.distributions.helpers import quantile
from pyro_eavae.errors import EavaeError
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.guides.wiener import NormalWithFactors, OrthogonalDecoder, ScaleHead
from pyro_eavae.observations import Observations
from pyro_eavae.restoration.patches import SIDE, Patches, taper
from pyro_eavae.restoration.planes import NoisyFrame
from pyro_eavae.restoration.spectrum import covariance_power

PATCHES, FEWEST_PATCHES, HELD_OUT = 50_000, 256, 1000
CANDIDATES_PER_PATCH, FEWEST_PER_FRAME = 3, 400
LARGEST_CONTRAST = 1e4  # in sds of the noise: a patch with a wilder value would derail the training
LOG_POWER_OF_NOISE, ITS_VARIANCE = 0.53, 0.3  # the mean and variance of log(1 + ε²)
LEAST_EXCESS = 0.04  # over either
FIRST_SHRINKAGE = 0.7  # the scales start as this share of what the principal components say

STRIDE = 3
PATCHES_AT_ONCE, HOLED_PATCHES_AT_ONCE = 2048, 128  # more no longer fit the processor's cache
LEAST_VARIANCE = 1e-3
FILL_WEIGHT = 1e-24  # the smooth fill counts only where no patch does

Moments = tuple[Tensor, Tensor]  # a mean and a variance


def sample_patches(frames: Sequence[NoisyFrame], share: float) -> Tensor:
    """These frames' share of the training patches (N, SIDE²)."""
    count = share * PATCHES
    sampled = subsample_rows(len(frames), math.ceil(count / FEWEST_PER_FRAME)).tolist()
    return torch.cat([_random_patches(frames[number], count / len(sampled)) for number in sampled])


def _random_patches(frame: NoisyFrame, count: float) -> Tensor:
    """Whitened, and without their levels. Complete ones are preferred; holes get the smooth fill and fresh noise."""
    samples = []
    for plane, seen, spectrum in zip(*frame.planes(), frame.noise.spectra):
        rows, columns = (length - SIDE + 1 for length in plane.shape)
        wanted = min(math.ceil(count / len(frame.noise.spectra)), rows * columns)
        places = torch.randint(rows * columns, (CANDIDATES_PER_PATCH * wanted,))
        corners = places // columns * plane.shape[1] + places % columns
        holes = (~Patches(corners, plane.shape).of(seen)).sum(1)
        patches = Patches(corners[holes.argsort(stable=True)[:wanted]], plane.shape)
        x = (patches.of(plane) - patches.levels(plane)) @ covariance_power(spectrum, -1 / 2)
        samples.append(x + torch.randn_like(x) * ~patches.of(seen))
    return torch.cat(samples)


def as_data(patches: Tensor) -> Data:
    """The splits overlap in the pictures. They serve to watch the fit, and are no test of it on other pictures."""
    patches = patches[patches.abs().amax(1) <= LARGEST_CONTRAST]
    fingerprints = (patches.double() * torch.randn(SIDE**2, dtype=torch.float64)).sum(1)
    distinct = torch.from_numpy(np.unique(fingerprints, return_index=True)[1])
    if len(distinct) < FEWEST_PATCHES:
        raise EavaeError("The pictures are nearly blank, or have next to no noise, so there is nothing to learn from.")
    patches = patches[distinct[torch.randperm(len(distinct))]].view(-1, 1, SIDE, SIDE)
    held_out = min(HELD_OUT, len(patches) // 8)
    val, test, train = patches.split([held_out, held_out, len(patches) - 2 * held_out])
    return Data(train, val, test, Preparation("own"))


@torch.no_grad()
def start_from_the_powers(vae: EAVAE, x: Tensor) -> None:
    """Amplitudes start at each cosine's typical response, and scales as the ways in which those vary together."""
    assert isinstance(vae.decoder, OrthogonalDecoder)
    log_powers = (x.flatten(1) @ vae.decoder.cosines).square().log1p()
    typical_power = (log_powers.mean(0) - LOG_POWER_OF_NOISE).clamp(min=LEAST_EXCESS).expm1()
    vae.decoder.log_amplitude.copy_(typical_power.log() / 2)
    head = vae.encoder.s_head
    if not isinstance(head, ScaleHead):
        return
    variances, axes = (part[..., -vae.scale.count :] for part in torch.linalg.eigh(torch.cov(log_powers.T)))
    axes = FIRST_SHRINKAGE * axes * axes.sum(0).sign()
    head.centre.copy_(log_powers.mean(0))
    head.direct.weight.copy_((axes / variances.clamp(min=ITS_VARIANCE).sqrt()).T)
    if vae.scale.count > 1:
        vae.scale.loadings.copy_((axes * (variances - ITS_VARIANCE).clamp(min=LEAST_EXCESS).sqrt()).T)


def posterior_of(vae: EAVAE, plane: Tensor, seen: Tensor, spectrum: np.ndarray) -> Moments:
    """The clean plane's mean and variance (H, W). A patch counts more at a pixel the surer it is of it."""
    patches = Patches.covering(plane.shape, STRIDE)
    patches = Patches(patches.corners[patches.of(seen).any(1)], plane.shape)
    levels = patches.levels(plane)
    mean, variance = _for_patches(vae, patches.of(plane) - levels, patches.of(seen), spectrum, draws=False)
    weight = taper(SIDE).flatten() / variance.clamp(min=LEAST_VARIANCE).square()
    total = patches.add_up(weight) + FILL_WEIGHT
    blended = (patches.add_up(weight * (mean + levels)) + FILL_WEIGHT * plane) / total
    return blended, (patches.add_up(weight * variance) + FILL_WEIGHT) / total


def deviation_of(vae: EAVAE, plane: Tensor, seen: Tensor, spectrum: np.ndarray) -> Moments:
    """A random departure (H, W) from the posterior mean, and its variance. Patches are drawn independently."""
    patches = Patches.covering(plane.shape, SIDE // 2)
    x = patches.of(plane) - patches.levels(plane)
    deviation, variance = _for_patches(vae, x, patches.of(seen), spectrum, draws=True)
    weight = taper(SIDE).flatten() / variance.clamp(min=LEAST_VARIANCE)
    return patches.add_up(weight * deviation), patches.add_up(weight.square() * variance)


@torch.no_grad()
@pyro.validation_enabled(False)
def _for_patches(vae: EAVAE, x: Tensor, seen: Tensor, spectrum: np.ndarray, draws: bool) -> Moments:
    """The posterior mean of patches (N, SIDE²), or a draw's departure from it, and the variance of each pixel.

    The mean is that at the median scales. Averaging over the scales costs more, and restores no better.
    """
    whitening = covariance_power(spectrum, -1 / 2).to(vae.device)
    filters = vae.decoder.weight.T @ covariance_power(spectrum, 1 / 2).to(vae.device)  # type: ignore[operator]
    holes, order = (~seen).sum(1).sort(stable=True)  # patches with as many holes are taken together
    chunks = [*order[holes == 0].split(PATCHES_AT_ONCE), *order[holes > 0].split(HOLED_PATCHES_AT_ONCE)]
    values, variances = torch.empty_like(x), torch.empty_like(x)
    for rows in filter(len, chunks):
        images, mask = (each[rows].view(-1, 1, SIDE, SIDE).to(vae.device) for each in (x, seen))
        guide = vae.encoder(Observations(images, None if mask.all() else mask), vae.generative, whitening)
        s = guide.s and (guide.s.sample() if draws else quantile(guide.s, images.new_tensor(0.5)))
        z, gains = guide.z(s), torch.as_tensor(vae.scale.gains(s))
        values[rows] = (gains * (z.sample() - z.mean if draws else z.mean) @ filters).cpu()
        variances[rows] = _pixel_variance(z, gains, filters).cpu()
    return values, variances


def _pixel_variance(z: Distribution, gains: Tensor, filters: Tensor) -> Tensor:
    if not isinstance(z, NormalWithFactors):
        return (gains.square() * z.variance) @ filters.square()
    shared = (z.factors.transpose(0, 1) * gains) @ filters
    return (gains.square() * z.diagonal) @ filters.square() + shared.square().sum(0)
