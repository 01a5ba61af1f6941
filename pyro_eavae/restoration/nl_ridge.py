"""The second pass: NL-Ridge's second step (Herbreteau and Kervrann, 2022), in which similar patches inform each other.

An earlier estimate, the pilot, says which k patches are alike and how they vary together. That k × k covariance C is
the prior for the k values at each position in the patch, so the posterior is Wiener's: its mean is C (C + I)⁻¹ times
the noisy values, and its covariance is that same matrix.

Correlated noise changes only C, which is then taken from partly whitened patches.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.batching import chunk_size
from pyro_eavae.restoration.patches import SIDE, spaced, taper
from pyro_eavae.restoration.spectrum import WHITE, covariance_power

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
    patches = (planes - planes.mean((1, 2), keepdim=True)).permute(1, 2, 0)
    patches = patches.unfold(0, grouping.side, 1).unfold(1, grouping.side, 1)
    height, width = patches.shape[:2]
    numbers = torch.arange(height * width).view(height, width)
    members = min(grouping.members, min(height, grouping.radius) * min(width, grouping.radius))
    groups = []
    for rows in spaced(height, grouping.stride).split(SEARCHED_TOGETHER):
        near_rows = _within_radius(rows, grouping.radius)
        # Column by column, so that each search window is one stretch of memory.
        band = patches[near_rows].transpose(0, 1).contiguous().flatten(2)
        band_numbers = numbers[near_rows].T.contiguous()
        norms = band.square().sum(-1)
        for columns in spaced(width, grouping.stride).split(SEARCHED_TOGETHER):
            near = _within_radius(columns, grouping.radius)
            candidates = band[near].flatten(0, 1)
            references = ((columns[:, None] - near.start) * band.shape[1] + rows - near_rows.start).view(-1, 1)
            distances = torch.addmm(norms[near].flatten(), candidates[references[:, 0]], candidates.T, alpha=-2)
            distances.scatter_(1, references, -torch.inf)  # even among ties, a patch is in its own group
            nearest = torch.from_numpy(np.argpartition(distances.numpy(), members - 1)[:, :members])
            groups.append(band_numbers[near].flatten()[nearest])
    return torch.cat(groups)


def _filter(
    noisy: Tensor, pilot: Tensor, spectrum: np.ndarray, groups: Tensor, grouping: Grouping
) -> tuple[Tensor, Tensor]:
    side, members = grouping.side, groups.shape[1]
    noisy_patches, pilot_patches = _all_patches(noisy, side), _all_patches(pilot, side)
    if (spectrum != WHITE).any():
        pilot_patches = (pilot_patches - pilot_patches.mean()) @ _partial_whitening(spectrum, side)
    means = torch.zeros_like(noisy_patches)
    variances, weights = torch.zeros(2, len(means))
    for chunk in groups.split(chunk_size(members * side**2, most=GROUPS_AT_ONCE)):
        rows = chunk.flatten()
        readings = noisy_patches.index_select(0, rows).unflatten(0, chunk.shape)
        guesses = pilot_patches.index_select(0, rows).unflatten(0, chunk.shape)
        wiener = _wiener_matrix(guesses, grouping.boost)
        level = readings.mean((1, 2), keepdim=True)
        estimates = (wiener @ readings.sub_(level)).add_(level)
        weight = 1 / wiener.square().sum(-1).clamp(min=1 / members)  # the less noise an estimate lets through, the more
        means.index_add_(0, rows, estimates.mul_(weight[..., None]).flatten(0, 1))
        variances.index_add_(0, rows, (wiener.diagonal(dim1=1, dim2=2) * weight).flatten())
        weights.index_add_(0, rows, weight.flatten())
    mean, variance, total = (_blend(each, noisy.shape, side) for each in (means, variances[:, None], weights[:, None]))
    return mean / total, variance.clamp(min=0) / total


def _partial_whitening(spectrum: np.ndarray, side: int) -> Tensor:
    """A matrix (side², side²) that flattens the noise's spectrum in part, and leaves its variance at 1."""
    covariance = covariance_power(spectrum, 1).view(4 * [SIDE])[:side, :side, :side, :side].reshape(side**2, -1)
    variances, axes = torch.linalg.eigh(covariance)
    gains = variances**WHITENING_POWER
    return axes * gains @ axes.T * (BELIEVED_SHARE / (gains.square() * variances).mean()).sqrt()


def _blend(patches: Tensor, shape: tuple[int, ...], side: int) -> Tensor:
    """The tapered sum of a patch at every position, given as (positions, side²), or (positions, 1) if each is flat."""
    height, width = shape[0] - side + 1, shape[1] - side + 1
    layers = patches.T.contiguous().view(-1, height, width).expand(side**2, -1, -1)
    total = patches.new_zeros(shape)
    for (row, column), layer, weight in zip(np.ndindex(side, side), layers, taper(side).flatten().tolist()):
        total[row : row + height, column : column + width].add_(layer, alpha=weight)
    return total


def _wiener_matrix(guesses: Tensor, boost: float) -> Tensor:
    """C (C + I)⁻¹ for groups (N, members, side²) of the pilot's patches."""
    guesses = guesses - guesses.mean((1, 2), keepdim=True)
    noisy_covariance = (guesses @ guesses.mT).mul_(boost / guesses.shape[-1])
    diagonal = noisy_covariance.diagonal(dim1=1, dim2=2)
    diagonal += 1 + ROUNDING_GUARD * diagonal.sum(1, keepdim=True)
    return torch.eye(guesses.shape[1]) - torch.cholesky_inverse(torch.linalg.cholesky(noisy_covariance))


def _all_patches(plane: Tensor, side: int) -> Tensor:
    return plane.unfold(0, side, 1).unfold(1, side, 1).reshape(-1, side**2)


def _within_radius(positions: Tensor, radius: int) -> slice:
    return slice(max(0, int(positions[0]) - radius), int(positions[-1]) + radius + 1)
