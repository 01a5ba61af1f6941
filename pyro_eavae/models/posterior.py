"""What `infer/` finds, in the EA-VAE's own terms: the scale s and the latents z."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.errors import UsageError
from pyro_eavae.infer import posterior as generic
from pyro_eavae.infer.elbo import fixed_elbo
from pyro_eavae.infer.predictive import blank_batch, mean_of_x
from pyro_eavae.infer.protocol import Moments
from pyro_eavae.infer.reparam import with_globals_fixed
from pyro_eavae.infer.traces import Draws, VectorisedProgram
from pyro_eavae.models.base import BaseVAE
from pyro_eavae.models.fingerprint import checksum
from pyro_eavae.observations import Observations


@dataclass(frozen=True)
class Posterior:
    """The posterior of each of N observations, as `EAVAE.posterior` returns it.

    Parameters
    ----------
    mean, std : dict of Tensor
        The marginal mean and sd, (N, ...), of every continuous or deterministic site that belongs to an observation.
    sampler : callable
        What `sample` calls.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> q = ea.build("gamma-laplace", data, latents=9).posterior(data.test[:4])
    >>> q.mean["z"].shape, q.s_std.shape, q.sample(100)["z"].shape
    (torch.Size([4, 8]), torch.Size([4]), torch.Size([100, 4, 8]))
    """

    mean: dict[str, Tensor]
    std: dict[str, Tensor]
    sampler: Callable[[int], Draws] = field(repr=False, compare=False)

    @property
    def z_mean(self) -> Tensor:
        """The mean of z, (N, units)."""
        return self.mean["z"].flatten(1)

    @property
    def z_std(self) -> Tensor:
        """The sd of z, (N, units)."""
        return self.std["z"].flatten(1)

    @property
    def s_mean(self) -> Tensor:
        """The mean of s, (N,), or (N, scales) if there are several. A plain VAE is the case s = 1."""
        return _by_scale(self.mean["s"]) if "s" in self.mean else self.z_mean.new_ones(len(self.z_mean))

    @property
    def s_std(self) -> Tensor:
        """The sd of s, (N,), or (N, scales) if there are several. It is 0 for a plain VAE."""
        return _by_scale(self.std["s"]) if "s" in self.std else self.z_mean.new_zeros(len(self.z_mean))

    @property
    def width(self) -> Tensor:
        """The mean sd of z, (N,), which is the paper's measure of uncertainty."""
        return self.z_std.mean(-1)

    @property
    def scale(self) -> Tensor:
        """One number for each observation, (N,). It is `s_mean`, or the geometric mean of several."""
        return self.s_mean if self.s_mean.dim() == 1 else self.s_mean.log().mean(-1).exp()

    def sample(self, count: int = 1) -> dict[str, Tensor]:
        """Draw all the model's latent and deterministic sites together.

        Parameters
        ----------
        count : int, default 1
            The number of draws.

        Returns
        -------
        dict of Tensor
            By site: (count, N, ...), or (count, ...) for a global site.

        Raises
        ------
        UsageError
            If `count` is below 1, or the data or the model's weights have changed since this posterior was made.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> q = ea.build("gamma-laplace", data, latents=9).posterior(data.test[:4])
        >>> q.sample(1000)["s"].quantile(0.95, dim=0).shape
        torch.Size([4])
        """
        if count < 1:
            raise UsageError(f"The number of draws must be at least 1, and it is {count}.")
        return self.sampler(count)


class GuideSummary(NamedTuple):
    """What the guide makes of a batch: its moments, what its means decode to, and a rough ELBO (N,)."""

    posterior: Posterior
    reconstruction: Tensor
    elbo: Tensor


def posterior(vae: BaseVAE, batch: Observations, refine: bool | None = None) -> Posterior:
    inference = generic.posterior(vae, batch, refine)
    return _with_moments(inference.moments(), partial(_draws, vae, inference, _fingerprints(vae, inference.batch)))


@torch.no_grad()
def summarise_guide(vae: BaseVAE, batch: Observations, elbo: bool = False) -> GuideSummary:
    """For one chunk, which is encoded once. Nothing depends on chance, or on the other observations."""
    chunk, device = VectorisedProgram(vae, batch), batch.values.device
    moments = {name: (mean.to(device), sd.to(device)) for name, (mean, sd) in generic.guide_moments(chunk).items()}
    q = _with_moments(moments, lambda count: generic.posterior(vae, batch, refine=False).sample(count))
    # A plain VAE's z takes the quantiles that it has in an EA-VAE, after that of s.
    elbos = fixed_elbo(chunk, skipped=int("s" not in moments)) if elbo else torch.full_like(q.width, torch.nan)
    return GuideSummary(q, mean_of_x(chunk, q.mean, from_guide=True).to(device), elbos.to(device))


def decode(vae: BaseVAE, z: Tensor, s: Tensor | None = None, covariates: Any = None) -> Tensor:
    """The mean of x for z (..., N, units) and s (..., N), which is 1 by default. Other latents take their medians.

    Gradients are tracked if z or s asks for them. `covariates` are those of the N observations.
    """
    blank = VectorisedProgram(vae, vae.queries.blank_observations(1))
    scales = (blank.sites["s"].size,) if "s" in blank.sites and blank.sites["s"].size > 1 else ()
    s = z.new_ones(scales) if s is None else s
    leading = np.broadcast_shapes(z.shape[:-1], s.shape[: s.dim() - len(scales)])
    if not (count := math.prod(leading)):
        return z.new_zeros((*leading, *blank.x.shape[1:]))
    batch = blank_batch(vae, leading[-1] if leading else 1, covariates)
    repeated = blank.on(batch[torch.arange(count) % len(batch)])
    with torch.set_grad_enabled(torch.is_grad_enabled() and (z.requires_grad or s.requires_grad)):
        latents = {"z": z.expand((*leading, -1)).to(blank.x), "s": s.expand((*leading, *scales)).to(blank.x)}
        means = mean_of_x(with_globals_fixed(repeated), latents, is_seen=False)
        return means.reshape(*leading, *blank.x.shape[1:]).to(z.device)


def _draws(vae: BaseVAE, inference: generic.Inference, as_made: tuple[int, int], count: int) -> Draws:
    if _fingerprints(vae, inference.batch) != as_made:
        raise UsageError("The data or the weights have changed since this posterior was made. Make it again.")
    return inference.sample(count)


def _with_moments(moments: Moments, sampler: Callable[[int], Draws]) -> Posterior:
    return Posterior(generic.means_of(moments), {name: sd for name, (_, sd) in moments.items()}, sampler)


def _fingerprints(vae: BaseVAE, batch: Observations) -> tuple[int, int]:
    return vae.queries.fingerprint(), checksum(batch.values, *batch.keywords.values())


def _by_scale(moment: Tensor) -> Tensor:
    """Without any dimensions of size 1 that a user's plates have left."""
    return moment[..., None].flatten(1).squeeze(1)
