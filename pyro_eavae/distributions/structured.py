"""The distribution of a whole picture whose residual is correlated, and has a noise level of its own.

In an orthonormal basis, coefficient k of the residual is Normal with the variance a · (T_k + b). T is the usual
spectrum. The gain a ≥ 1 and the white noise b ≥ 0 belong to the picture, and are summed out over a grid.
"""

import hashlib
import math
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_eavae.distributions.spectrum import PICTURE, Basis, conditional_mean, log_det_of_hidden

GAINS, LOG_GAIN_STEP = 64, 0.15  # a runs from 1 to about 10,000
WHITES, LOG_WHITE_STEP = 24, math.log(2)  # the least variance plus b runs from that variance to 10⁷ times it
TAIL = 4.0  # the prior's weight falls as this power of either factor
VALUES_SUMMED = 512  # under a mask each b costs a solve, so larger pictures sum fewer of them: the likeliest
ROUGH, FINE = 10.0, 0.1  # tolerances of a solve: enough to choose b, and enough for a density
SEARCH_ROUNDS, LEAST_UNEVENNESS = 4, 1e-6
MOST_REMEMBERED = 4096

_log_dets: dict[bytes, float] = {}


class Levels(NamedTuple):
    """Some values of b by their numbers (..., K); and at each, the whole residual and the log joint of every a."""

    whites: Tensor
    residuals: Tensor
    log_joint: Tensor


class StructuredNormal(dist.TorchDistribution):
    """Of pictures (..., C, H, W) around `loc`. With a mask, `log_prob` is that of the values where it is True."""

    arg_constraints: dict = {}
    support = constraints.independent(constraints.real, 3)

    def __init__(self, loc: Tensor, basis: Basis, spectrum: Tensor, seen: Tensor | None = None) -> None:
        self.loc, self.basis, self.spectrum, self.seen = loc, basis, spectrum, seen
        log_gains = LOG_GAIN_STEP * torch.arange(GAINS, dtype=loc.dtype, device=loc.device)
        log_whites = LOG_WHITE_STEP * torch.arange(WHITES, dtype=loc.dtype, device=loc.device)
        self.gains, self.whites = log_gains.exp(), spectrum.min() * log_whites.expm1()
        self.log_prior = (-TAIL * log_whites).log_softmax(0)[:, None] + (-TAIL * log_gains).log_softmax(0)
        super().__init__(loc.shape[:-3], loc.shape[-3:], validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "StructuredNormal":
        return StructuredNormal(self.loc.expand(*batch_shape, *self.event_shape), self.basis, self.spectrum, self.seen)

    def marginal(self, mask: Tensor) -> "StructuredNormal":
        return StructuredNormal(self.loc, self.basis, self.spectrum, mask if self.seen is None else mask & self.seen)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        weights = self.log_prior.exp() * self.gains
        variances = weights.sum() * self.spectrum + weights.sum(1) @ self.whites
        return Basis(*(vectors.square() for vectors in self.basis)).pictures(variances).expand_as(self.loc)

    def mean_given(self, value: Tensor) -> Tensor:
        """The mean, plus the flat level that each channel of the picture has of its own."""
        residual = value - self.loc
        if self.seen is not None:
            residual = conditional_mean(residual.where(self.seen, 0), ~self.seen, self.basis, self.spectrum, ROUGH)
        return self.loc + residual.mean((-2, -1), keepdim=True)

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        level = dist.Categorical(logits=self.log_prior.flatten()).sample((*sample_shape, *self.batch_shape))
        return self.loc + _each(self.gains[level % GAINS]).sqrt() * self._noise(level // GAINS)

    def log_prob(self, value: Tensor) -> Tensor:
        with torch.autocast(value.device.type, enabled=False):  # the spectrum spans more digits than bf16 has
            if self.seen is None:
                log_dets = self._every_variance().log().sum(0)
                log_joint = self._log_joint(self._distances(value - self.loc), log_dets, self.spectrum.numel())
                return (self.log_prior + log_joint).logsumexp((-2, -1))
            levels = self._levels(value - self.loc, self.seen)
            return (levels.log_joint - self._log_dets(levels.whites, self.seen)[..., None] / 2).logsumexp((-2, -1))

    @torch.no_grad()
    def fill(self, value: Tensor, mask: Tensor) -> Tensor:
        """A draw of the hidden values given the seen ones: their mean, plus the error of that mean for fresh noise."""
        levels = self._levels(value - self.loc, mask)
        log_joint = levels.log_joint
        if levels.whites.shape[-1] > 1:
            log_joint = log_joint - self._log_dets(levels.whites, mask)[..., None] / 2
        level = dist.Categorical(logits=log_joint.flatten(-2), validate_args=False).sample()
        chosen = (level // GAINS)[..., None]
        white = levels.whites.take_along_dim(chosen, -1).squeeze(-1)
        mean = levels.residuals.take_along_dim(_each(chosen), -4).squeeze(-4)
        noise = self._noise(white)
        error = noise - conditional_mean(noise, ~mask, self.basis, self._variances(white), FINE)
        return value.where(mask, self.loc + mean + _each(self.gains[level % GAINS]).sqrt() * error)

    def _variances(self, white: Tensor) -> Tensor:
        return self.spectrum + _each(self.whites[white])

    def _noise(self, white: Tensor) -> Tensor:
        """Residuals at a = 1."""
        sds = self._variances(white).sqrt()
        return self.basis.pictures(sds * torch.randn_like(sds))

    def _log_joint(self, distance: Tensor, log_det: Tensor, count: Tensor | int) -> Tensor:
        """Of `count` values at every a, (..., GAINS), from their squared Mahalanobis distance at a = 1."""
        return -(distance[..., None] / self.gains + count * (2 * math.pi * self.gains).log() + log_det[..., None]) / 2

    def _every_variance(self) -> Tensor:
        """The variance of each coefficient at a = 1, for every value of b: (D, WHITES)."""
        return self.spectrum.reshape(-1, 1) + self.whites

    def _distances(self, residual: Tensor) -> Tensor:
        """The squared Mahalanobis distance at a = 1, (..., WHITES)."""
        return self.basis.coefficients(residual).flatten(-3).square() @ self._every_variance().reciprocal()

    @torch.no_grad()
    def _search(self, residual: Tensor, seen: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """A rough log joint of every b, (..., WHITES), and the residual as it was last filled.

        Each round solves at one b, and goes on to the b that then looks likeliest. Any fill bounds every b's distance.
        The seen values' log determinant exceeds their share of the whole one, by more the more they are scattered. That
        excess is measured at the b that is solved, and taken to grow with the variance of the log spectrum.
        """
        logs = self._every_variance().log()
        shares, unevenness = count[..., 0] * logs.mean(0), logs.var(0, correction=0) + LEAST_UNEVENNESS
        filled = residual.where(seen, 0)
        distances = self._distances(filled)
        excess, is_solved = torch.zeros_like(distances), torch.zeros_like(distances, dtype=torch.bool)
        white = torch.zeros_like(is_solved[..., :1], dtype=torch.long)
        for _ in range(SEARCH_ROUNDS):
            if not (is_new := ~is_solved.gather(-1, white)).any():
                break
            hidden = ~seen & is_new[..., None, None]
            filled = conditional_mean(filled, hidden, self.basis, self._variances(white[..., 0]), ROUGH)
            distances = distances.minimum(self._distances(filled))
            measured = logs.sum(0)[white] + self._log_dets(white, seen) - count[..., 0] * logs.mean(0)[white]
            excess = excess.where(is_solved | ~is_new, measured * unevenness / unevenness[white])
            is_solved = is_solved.scatter(-1, white, True)
            log_joint = (self.log_prior + self._log_joint(distances, shares + excess, count)).amax(-1)
            white = log_joint.argmax(-1, keepdim=True)
        return log_joint, filled

    def _levels(self, residual: Tensor, seen: Tensor) -> Levels:
        """For the likeliest values of b. Their log joint lacks the determinant of the hidden block."""
        count = seen.sum(PICTURE)[..., None, None].to(residual.dtype)
        rough_log_joint, rough = self._search(residual, seen, count)
        whites = rough_log_joint.topk(min(WHITES, max(1, VALUES_SUMMED // self.spectrum.numel()))).indices
        variances, seen = self._variances(whites), seen.unsqueeze(-4)
        filled = conditional_mean(rough.unsqueeze(-4).expand_as(variances), ~seen, self.basis, variances, FINE)
        # The hidden values minimise the distance, so its gradient need not pass through them.
        residuals = residual.unsqueeze(-4).where(seen, filled)
        distances = (self.basis.coefficients(residuals).square() / variances).sum(PICTURE)
        log_joint = self._log_joint(distances, variances.log().sum(PICTURE), count)
        return Levels(whites, residuals, self.log_prior[whites] + log_joint)

    def _log_dets(self, whites: Tensor, seen: Tensor) -> Tensor:
        """Of the precision's hidden block, at each b. Inference asks again at every step, so they are remembered."""
        masks = seen.expand(*seen.shape[:-3], *self.event_shape).reshape(-1, *self.event_shape)
        number = torch.arange(len(masks), device=seen.device).reshape(*seen.shape[:-3], 1)
        pairs, pair_of = (number * WHITES + whites).unique(return_inverse=True)
        covariance = torch.cat([part.flatten() for part in (self.spectrum, *self.basis)])
        of_covariance = hashlib.sha256(covariance.cpu().numpy().tobytes()).digest()
        on_host, found = masks.cpu().numpy(), []
        if len(_log_dets) > MOST_REMEMBERED:
            _log_dets.clear()
        for row, white in (divmod(pair, WHITES) for pair in pairs.tolist()):
            key = hashlib.sha256(of_covariance + bytes([white]) + on_host[row].tobytes()).digest()
            if key not in _log_dets:
                _log_dets[key] = log_det_of_hidden(~masks[row], self.basis, 1 / (self.spectrum + self.whites[white]))
            found.append(_log_dets[key])
        return self.loc.new_tensor(found)[pair_of]


def _each(values: Tensor) -> Tensor:
    """One number for each picture, shaped to broadcast against its pixels."""
    return values[..., None, None, None]
