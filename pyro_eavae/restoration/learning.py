"""From noisy planes to the patches that a model learns from, and to that model before it is trained."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.data.dataset import NOISY_PATCHES, Data
from pyro_eavae.data.images import spread_rows
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.errors import EavaeError
from pyro_eavae.models.cosines import OrthogonalDecoder
from pyro_eavae.models.priors import split_name
from pyro_eavae.models.scales import SeveralScales
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.models.wiener import PowerReader
from pyro_eavae.restoration.frames import NoisyFrame
from pyro_eavae.restoration.patches import Patches
from pyro_eavae.restoration.planes import Planes, planes_of
from pyro_eavae.training.assemble import build

SIDE, SCALES = 10, 8
PATCHES, FEWEST_PATCHES, HELD_OUT = 50_000, 256, 1000
LARGEST_CONTRAST = 1e4  # in sds of the noise: a patch with a wilder value would derail the training
CANDIDATES_PER_PATCH, FEWEST_PER_FRAME = 3, 400
CUE_OF_NOISE, CUE_VARIANCE_OF_NOISE = 0.53, 0.3  # the mean and variance of log(1 + ε²)
LEAST_EXCESS = 0.04  # over either
FIRST_CAUTION = 0.7  # the scales start as this share of what the principal components say


def sample_patches(frames: Sequence[NoisyFrame], share: float) -> Tensor:
    """These frames' share of the training patches (N, 1, SIDE, SIDE), without their levels."""
    count = share * PATCHES
    sampled = spread_rows(len(frames), math.ceil(count / FEWEST_PER_FRAME)).tolist()
    return torch.cat([_random_patches(planes_of(*frames[number]), count / len(sampled)) for number in sampled])


def _random_patches(planes: Planes, count: float) -> Tensor:
    """Complete ones are preferred. What they lack is the smooth fill, with fresh noise."""
    samples = []
    for plane, seen in zip(planes.values, planes.seen):
        rows, columns = (length - SIDE + 1 for length in plane.shape)
        wanted = min(math.ceil(count / len(planes.values)), rows * columns)
        places = torch.randint(rows * columns, (CANDIDATES_PER_PATCH * wanted,))
        corners = places // columns * plane.shape[1] + places % columns
        holes = (~Patches(corners, plane.shape, SIDE).of(seen)).flatten(1).sum(1)
        patches = Patches(corners[holes.argsort(stable=True)[:wanted]], plane.shape, SIDE)
        x = patches.of(plane) - patches.levels(plane)
        samples.append(x + torch.randn_like(x) * ~patches.of(seen))
    return torch.cat(samples)


def as_data(patches: Tensor) -> Data:
    """The splits overlap in the pictures. They serve to watch the fit, and are no test of it on other pictures."""
    patches = patches[patches.flatten(1).abs().amax(1) <= LARGEST_CONTRAST]
    fingerprints = (patches.flatten(1).double() * torch.randn(SIDE**2, dtype=torch.float64)).sum(1)
    distinct = torch.from_numpy(np.unique(fingerprints, return_index=True)[1])
    if len(distinct) < FEWEST_PATCHES:
        raise EavaeError("The pictures are nearly blank, or have next to no noise, so there is nothing to learn from.")
    patches = patches[distinct[torch.randperm(len(distinct))]]
    held_out = min(HELD_OUT, len(patches) // 8)
    val, test, train = patches.split([held_out, held_out, len(patches) - 2 * held_out])
    return Data(train, val, test, Preparation("patches"), NOISY_PATCHES)


def build_for(data: Data, model: str, scales: int | None, seed: int) -> EAVAE:
    has_scale = split_name(model)[0] != "vae"
    scales = scales or (SCALES if has_scale else 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The pixels run up to")  # these parts start from the data, at any size
        vae = build(model, data, latents=SIDE**2 + has_scale * scales, scales=scales, network="orthogonal", seed=seed)
    _start_from_the_powers(vae, data.train[:])
    return vae


@torch.no_grad()
def _start_from_the_powers(vae: EAVAE, x: Tensor) -> None:
    """Amplitudes start at each cosine's typical response, and scales as the ways in which those vary together."""
    assert isinstance(vae.decoder, OrthogonalDecoder)
    cues = (x.flatten(1) @ vae.decoder.cosines).square().log1p()
    typical_power = (cues.mean(0) - CUE_OF_NOISE).clamp(min=LEAST_EXCESS).expm1()
    vae.decoder.log_amplitude.copy_(typical_power.log() / 2)
    reader = vae.encoder.reader
    if not isinstance(reader, PowerReader):
        return
    variances, axes = (part[..., -vae.scale.count :] for part in torch.linalg.eigh(torch.cov(cues.T)))
    axes = axes * axes.sum(0).sign()
    reader.centre.copy_(cues.mean(0))
    reader.direct.weight.copy_(FIRST_CAUTION * (axes / variances.clamp(min=CUE_VARIANCE_OF_NOISE).sqrt()).T)
    if isinstance(vae.scale, SeveralScales):
        beyond_noise = (variances - CUE_VARIANCE_OF_NOISE).clamp(min=LEAST_EXCESS)
        vae.scale.loadings.copy_(FIRST_CAUTION * (axes * beyond_noise.sqrt()).T)
