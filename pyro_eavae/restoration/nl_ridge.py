"""The second pass: NL-Ridge's second step (Herbreteau and Kervrann, 2022), in which similar patches inform each other.

An earlier estimate, the pilot, says which k patches are alike and how they vary together. That k × k covariance C is
the prior for the k values at each position in the patch, so the posterior is Wiener's: its mean is C (C + I)⁻¹ times
the noisy values, and its covariance is that same matrix.

Correlated noise changes only C, which is then taken from partly whitened patches.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d

from pyro_eavae.batching import in_chunks
from pyro_eavae.restoration.spectrum import WHITE, covariance_power
from pyro_eavae.restoration.tiling import SIDE, Patches, spaced, taper

NOISY_SHARE = 0.5  # of the picture that is searched: the pilot alone has lost the faintest detail
SEARCHED_PLANES = 3
SEARCHED_TOGETHER = 4  # patches along each side of a square that shares one search window
ROUNDING_GUARD = 1e-6  # keeps C + I invertible in float32 where the contrast is thousands of times the noise
# Full whitening would let the finest frequencies decide, where there is little noise to remove. The pilot also holds
# more of a correlated noise than of a white one, so less of its variation is believed.
WHITENING_POWER, BELIEVED_SHARE = -1 / 3, 0.35
GROUPS_AT_ONCE = 128  # more no longer fit the processor's cache


class Grouping(NamedTuple):
    """Every `stride` pixels, the `members` most alike patches within `radius`. `boost` multiplies their covariance."""

    side: int
    members: int
    stride: int
    radius: int
    boost: float


ROUNDS = (
    Grouping(side=8, members=24, stride=6, radius=12, boost=1.2),
    Grouping(side=8, members=64, stride=7, radius=24, boost=1.3),
    Grouping(side=6, members=48, stride=5, radius=16, boost=1.3),
)


def refine(noisy: Tensor, pilot: Tensor, spectra: np.ndarray, grouping: Grouping) -> tuple[Tensor, Tensor]:
    """The mean and variance of planes (P, H, W) whose noise has sd 1. The strongest planes decide what is alike."""
    groups = similar_patches(torch.lerp(pilot[:SEARCHED_PLANES], noisy[:SEARCHED_PLANES], NOISY_SHARE), grouping)
    means, variances = zip(*(_filter(*planes, groups, grouping) for planes in zip(noisy, pilot, spectra)))
    return torch.stack(means), torch.stack(variances)


def similar_patches(planes: Tensor, grouping: Grouping) -> Tensor:
    """Groups (N, members) of patches, numbered along the rows. Together they cover the planes (P, H, W)."""
    side, members, stride, radius, _ = grouping
    planes = planes - planes.mean((1, 2), keepdim=True)
    patches = planes.permute(1, 2, 0).unfold(0, side, 1).unfold(1, side, 1)
    norms = planes.square().sum(0).unfold(0, side, 1).sum(-1).unfold(1, side, 1).sum(-1)
    height, width = patches.shape[:2]
    members = min(members, min(height, radius) * min(width, radius))
    rows, columns = (torch.tensor(spaced(length, stride)) for length in (height, width))
    windows = [_within_radius(block, radius) for block in columns.split(SEARCHED_TOGETHER)]
    barrier = torch.full((len(columns), width), torch.inf)  # added to distances, it keeps each search in its window
    for block, window in zip(barrier.split(SEARCHED_TOGETHER), windows):
        block[:, window] = 0
    barrier, columns = barrier.to(planes.device), columns.to(planes.device)

    def search(band: Tensor, norms: Tensor, references: Tensor, blocks: slice) -> Tensor:
        """Among the patches of a band (columns, rows, ...), for those `references` that lie in some blocks."""
        near = slice(windows[blocks][0].start, windows[blocks][-1].stop)
        chosen = slice(blocks.start * SEARCHED_TOGETHER, blocks.stop * SEARCHED_TOGETHER)
        candidates, first = band[near].flatten(2).flatten(0, 1), near.start * band.shape[1]
        places = references[chosen].flatten() - first
        distances = torch.addmm(norms[near].flatten(), candidates[places], candidates.T, alpha=-2)
        distances.scatter_(1, places[:, None], -torch.inf)  # even among ties, a patch is in its group
        if band.is_cpu:  # it takes one block at a time, and NumPy selects faster
            return torch.from_numpy(np.argpartition(distances.numpy(), members - 1)[:, :members] + first)
        distances.view(-1, references.shape[1], *norms[near].shape).add_(barrier[chosen, None, near, None])
        return distances.topk(members, largest=False, sorted=False).indices + first

    groups = []
    for block, on_device in zip(rows.split(SEARCHED_TOGETHER), rows.to(planes.device).split(SEARCHED_TOGETHER)):
        near = _within_radius(block, radius)
        band, tall = patches[near].transpose(0, 1), len(norms[near])
        band = band.contiguous() if band.is_cpu else band  # its many windows are then each one stretch of memory
        work = partial(search, band, norms[near].T, columns[:, None] * tall + on_device - near.start)
        found = torch.cat(list(in_chunks(work, len(windows), SEARCHED_TOGETHER**2 * width * tall, planes.device, 1)))
        groups.append((found % tall + near.start) * width + found // tall)
    return torch.cat(groups)


def _filter(
    noisy: Tensor, pilot: Tensor, spectrum: np.ndarray, groups: Tensor, grouping: Grouping
) -> tuple[Tensor, Tensor]:
    side, members, window = grouping.side, groups.shape[1], taper(grouping.side).to(noisy)
    whitening = None if (spectrum == WHITE).all() else _partial_whitening(spectrum, side).to(noisy)
    pilot = pilot - pilot.mean()

    def estimate(rows: slice) -> tuple[Patches, Tensor, Tensor]:
        patches = Patches(groups[rows], noisy.shape[1], side)
        readings, guesses = patches.of(noisy), patches.of(pilot)
        wiener = _wiener_matrix(guesses if whitening is None else guesses @ whitening, grouping.boost)
        level = readings.mean((1, 2), keepdim=True)
        weight = 1 / wiener.square().sum(-1).clamp(min=1 / members)  # the less noise an estimate lets through, the more
        means = (wiener @ readings.sub_(level)).add_(level).mul_(weight[..., None]).mul_(window.flatten())
        return patches, means, torch.stack([wiener.diagonal(dim1=1, dim2=2) * weight, weight])

    # A patch has one variance and one weight, so these are added up by patch, and spread over its pixels at the end.
    mean, sums = torch.zeros_like(noisy), noisy.new_zeros(2, 1, *(length - side + 1 for length in noisy.shape))
    for patches, means, others in in_chunks(estimate, len(groups), members * side**2, noisy.device, GROUPS_AT_ONCE):
        patches.add_to(mean, means)
        sums.view(2, -1).index_add_(1, patches.numbers.flatten(), others.flatten(1))
    variance, total = conv2d(sums, window[None, None], padding=side - 1)[:, 0]
    return mean / total, variance.clamp(min=0) / total


def _partial_whitening(spectrum: np.ndarray, side: int) -> Tensor:
    """A matrix (side², side²) that flattens the noise's spectrum in part, and leaves its variance at 1."""
    covariance = covariance_power(spectrum, 1).view(4 * [SIDE])[:side, :side, :side, :side].reshape(side**2, -1)
    variances, axes = torch.linalg.eigh(covariance)
    gains = variances**WHITENING_POWER
    return axes * gains @ axes.T * (BELIEVED_SHARE / (gains.square() * variances).mean()).sqrt()


def _wiener_matrix(guesses: Tensor, boost: float) -> Tensor:
    """C (C + I)⁻¹ for groups (N, members, side²) of the pilot's patches."""
    guesses = guesses - guesses.mean((1, 2), keepdim=True)
    noisy_covariance = (guesses @ guesses.mT).mul_(boost / guesses.shape[-1])
    diagonal = noisy_covariance.diagonal(dim1=1, dim2=2)
    diagonal += 1 + ROUNDING_GUARD * diagonal.sum(1, keepdim=True)
    identity = torch.eye(guesses.shape[1], device=guesses.device)
    return identity - torch.cholesky_inverse(torch.linalg.cholesky_ex(noisy_covariance).L)


def _within_radius(positions: Tensor, radius: int) -> slice:
    return slice(max(0, int(positions[0]) - radius), int(positions[-1]) + radius + 1)
