"""The EA-VAE of noisy patches: what it learns from, how it starts, and its posterior for a whole plane.

The likelihood of a patch is Normal with the noise's covariance Σ. The model sees patches multiplied by Σ^−½, for which
that is the usual likelihood with σ = 1. So one model serves pictures of any noise.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_eavae.batching import in_chunks, subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.distributions.helpers import quantile
from pyro_eavae.errors import EavaeError
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.guides.wiener import NormalWithFactors, OrthogonalDecoder, ScaleHead
from pyro_eavae.observations import Observations
from pyro_eavae.restoration.planes import NoisyFrame
from pyro_eavae.restoration.spectrum import covariance_power
from pyro_eavae.restoration.tiling import SIDE, Patches, patch_means, spaced, taper

PATCHES, FEWEST_PATCHES, HELD_OUT = 50_000, 256, 1000
CANDIDATES_PER_PATCH, FEWEST_PER_FRAME = 3, 400
LARGEST_CONTRAST = 1e4  # in sds of the noise: a patch with a wilder value would derail the training
LOG_POWER_OF_NOISE = 0.53  # the mean of log(1 + ε²)
LEAST_EXCESS = 0.04  # over that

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
        levels = patch_means(plane)
        wanted = min(math.ceil(count / len(frame.noise.spectra)), len(levels))
        numbers = torch.randint(len(levels), (CANDIDATES_PER_PATCH * wanted,))
        holes = (~Patches(numbers, plane.shape[1]).of(seen)).sum(1)
        patches = Patches(numbers[holes.argsort(stable=True)[:wanted]], plane.shape[1])
        x = (patches.of(plane) - levels[patches.numbers, None]) @ covariance_power(spectrum, -1 / 2)
        samples.append(x + torch.randn_like(x) * ~patches.of(seen))
    return torch.cat(samples)


def as_data(patches: Tensor) -> Data:
    """The splits overlap in the pictures. They serve to watch the fit, and are no test of it on other pictures."""
    patches = torch.from_numpy(np.unique(patches[patches.abs().amax(1) <= LARGEST_CONTRAST], axis=0))
    if len(patches) < FEWEST_PATCHES:
        raise EavaeError("The pictures are nearly blank, or have next to no noise, so there is nothing to learn from.")
    patches = patches[torch.randperm(len(patches))].view(-1, 1, SIDE, SIDE)
    held_out = min(HELD_OUT, len(patches) // 8)
    val, test, train = patches.split([held_out, held_out, len(patches) - 2 * held_out])
    return Data(train, val, test, Preparation("unscaled"))


@torch.no_grad()
def start_from_the_powers(vae: EAVAE, x: Tensor) -> None:
    """Amplitudes start at each cosine's typical response, which may be thousands of times the noise."""
    assert isinstance(vae.decoder, OrthogonalDecoder)
    log_power = (x.flatten(1) @ vae.decoder.cosines).square().log1p().mean(0)
    typical_power = (log_power - LOG_POWER_OF_NOISE).clamp(min=LEAST_EXCESS).expm1()
    vae.decoder.log_amplitude.copy_(typical_power.log() / 2)
    if isinstance(vae.encoder.s_head, ScaleHead):
        vae.encoder.s_head.centre.copy_(log_power)


def posterior_of(vae: EAVAE, plane: Tensor, seen: Tensor, spectrum: np.ndarray) -> Moments:
    """The clean plane's mean and variance (H, W). A patch counts more at a pixel the surer it is of it."""
    window, sums = taper(SIDE).flatten().to(plane), FILL_WEIGHT * torch.stack([plane, *2 * [torch.ones_like(plane)]])
    for patches, mean, variance in _by_patch(vae, plane, seen, spectrum, draws=False):
        weight = window / variance.clamp(min=LEAST_VARIANCE).square()
        for total, values in zip(sums, (weight * mean, weight * variance, weight)):
            patches.add_to(total, values)
    return sums[0] / sums[2], sums[1] / sums[2]


def deviation_of(vae: EAVAE, plane: Tensor, seen: Tensor, spectrum: np.ndarray) -> Moments:
    """A random departure (H, W) from the posterior mean, and its variance. Patches are drawn independently."""
    window, sums = taper(SIDE).flatten().to(plane), plane.new_zeros(2, *plane.shape)
    for patches, deviation, variance in _by_patch(vae, plane, seen, spectrum, draws=True):
        weight = window / variance.clamp(min=LEAST_VARIANCE)
        patches.add_to(sums[0], weight * deviation)
        patches.add_to(sums[1], weight.square() * variance)
    return sums[0], sums[1]


def _by_patch(
    vae: EAVAE, plane: Tensor, seen: Tensor, spectrum: np.ndarray, draws: bool
) -> Iterator[tuple[Patches, Tensor, Tensor]]:
    """Chunks of patches, with their posterior mean, or a draw's departure from it, and the variance of each pixel.

    The mean is that at the median scales. Averaging over the scales costs more, and restores no better.
    """
    whitening, colouring = (covariance_power(spectrum, power).to(plane) for power in (-1 / 2, 1 / 2))
    filters, levels = vae.decoder.weight.detach().T @ colouring, patch_means(plane)  # type: ignore[operator]

    @torch.no_grad()
    @pyro.validation_enabled(False)
    def infer(numbers: Tensor, has_holes: bool, rows: slice) -> tuple[Patches, Tensor, Tensor]:
        patches, level = Patches(numbers[rows], plane.shape[1]), levels[numbers[rows], None]
        x = (patches.of(plane) - level).view(-1, 1, SIDE, SIDE)
        batch = Observations(x, patches.of(seen).view_as(x) if has_holes else None)
        guide = vae.encoder(batch, vae.parts.generative, whitening)
        s = guide.s and (guide.s.sample() if draws else quantile(guide.s, x.new_full((), 0.5)))
        z, gains = guide.z(s), torch.as_tensor(vae.scale.gains(s), device=x.device)
        values = gains * (z.sample() - z.mean) @ filters if draws else gains * z.mean @ filters + level
        return patches, values, _pixel_variance(z, gains, filters)

    height, width = (length - SIDE + 1 for length in plane.shape)
    rows, columns = (torch.tensor(spaced(each, SIDE // 2 if draws else STRIDE)) for each in (height, width))
    numbers = (rows[:, None] * width + columns).flatten().to(plane.device)
    missing, order = patch_means((~seen).float(), rim=0)[numbers].sort(stable=True)  # like numbers of holes go together
    whole, holed = numbers[order[missing == 0]], numbers[order[(missing > 0) & ((missing < 1) | draws)]]
    yield from in_chunks(partial(infer, whole, False), len(whole), SIDE**2, plane.device, PATCHES_AT_ONCE)
    yield from in_chunks(partial(infer, holed, True), len(holed), SIDE**4, plane.device, HOLED_PATCHES_AT_ONCE)


def _pixel_variance(z: Distribution, gains: Tensor, filters: Tensor) -> Tensor:
    if not isinstance(z, NormalWithFactors):
        return (gains.square() * z.variance) @ filters.square()
    shared = (z.factors.transpose(0, 1) * gains) @ filters
    return (gains.square() * z.diagonal) @ filters.square() + shared.square().sum(0)
