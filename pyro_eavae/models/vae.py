"""The Explaining-Away VAE as a Pyro program."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any, Self

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.errors import UsageError
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.conditional import ConditionalEncoder
from pyro_eavae.models.decoders import ConvDecoder, LinearDecoder
from pyro_eavae.models.encoders import ConvEncoder, DenseEncoder, Encoding
from pyro_eavae.models.families import LATENT_FAMILIES, SCALE_FAMILIES
from pyro_eavae.models.likelihoods import BernoulliPixels, Likelihood, NormalPixels
from pyro_eavae.models.posterior import Posterior, mixture_moments, quadrature
from pyro_eavae.models.priors import map_tensors, prior_variance

Beta = float | Tensor


class EAVAE(nn.Module):
    """s ~ p(s), z ~ p(z), x ~ likelihood(s · f(z)). Without a scale prior it is a plain VAE.

    Make one with `build`. Images are batches (N, C, H, W); the site `s` is (N,) and `z` is (N, units).
    """

    def __init__(self, architecture: Architecture, scale_prior: Distribution | None, latent_prior: Distribution):
        super().__init__()
        self.architecture, self.scale_prior, self.latent_prior = architecture, scale_prior, latent_prior
        self.likelihood, self.encoder, self.decoder = _parts(architecture, latent_prior)
        self.is_trained = False  # once it is, `fit` goes on from its weights, with no warm start
        self._take_store_name()

    def model(self, x: Tensor, beta_z: Beta = 1.0, beta_s: Beta = 1.0) -> None:
        """p(s) p(z) p(x | s, z)."""
        pyro.module(self.store_name, self)
        with pyro.plate("images", len(x)):
            with poutine.scale(scale=beta_s):
                s = None if self.scale_prior is None else pyro.sample("s", self.scale_prior)
            with poutine.scale(scale=beta_z):
                z = pyro.sample("z", self.z_prior())
            pyro.sample("x", self.x_given(z, s), obs=x.to(self.device))

    def guide(self, x: Tensor, beta_z: Beta = 1.0, beta_s: Beta = 1.0) -> None:
        """q(s | x) q(z | s, x)."""
        pyro.module(self.store_name, self)
        encoding = self.encode(x)
        with pyro.plate("images", len(x)):
            with poutine.scale(scale=beta_s):
                s = None if self.scale_prior is None else pyro.sample("s", self.s_guide(encoding))
            with poutine.scale(scale=beta_z):
                pyro.sample("z", self.z_guide(encoding, s))

    def z_prior(self) -> Distribution:
        return self.latent_prior.expand([self.architecture.units]).to_event(1)

    def x_given(self, z: Tensor, s: Tensor | None) -> Distribution:
        """The likelihood of images (..., C, H, W). Its `.mean` is the decoded image."""
        signal = self.decoder(z)
        return self.likelihood(signal if s is None else s[..., None, None, None] * signal).to_event(3)

    def s_guide(self, encoding: Encoding) -> Distribution:
        assert encoding.s and self.architecture.scale_guide, "a plain VAE has no s"
        return SCALE_FAMILIES[self.architecture.scale_guide](*encoding.s)

    def z_guide(self, encoding: Encoding, s: Tensor | None) -> Distribution:
        return LATENT_FAMILIES[self.architecture.latent_guide](*encoding.z(s)).to_event(1)  # type: ignore[attr-defined]

    def encode(self, x: Tensor) -> Encoding:
        if x.shape[1:] != (shape := self.architecture.shape):
            raise UsageError(f"The model takes batches (N, {str(shape)[1:-1]}), and this one is {tuple(x.shape)}.")
        return self.encoder(x.to(next(self.parameters())))

    @torch.no_grad()
    def posterior(self, x: Any) -> Posterior:
        """The guide's marginal moments for any number of images (N, C, H, W). Deterministic, and on x's device."""
        size = max(1, min(512, 2**17 // self.architecture.units))
        pieces = (torch.as_tensor(x[start : start + size]) for start in range(0, max(len(x), 1), size))
        return Posterior.join(self.moments(self.encode(piece), piece.device) for piece in pieces)

    def moments(self, encoding: Encoding, device: torch.device) -> Posterior:
        """The marginal moments of one encoded batch."""
        if encoding.s is None:
            z_mean, z_std = encoding.z(None)
            s_mean, s_std = z_mean.new_ones(len(z_mean)), z_mean.new_zeros(len(z_mean))
        else:
            guide = self.s_guide(encoding)
            nodes, weights = quadrature(guide, encoding.s[0])
            try:
                s_mean, s_std = guide.mean, guide.stddev
            except NotImplementedError:
                s_mean, s_std = mixture_moments(weights, nodes, torch.zeros_like(nodes))
            z_mean, z_std = encoding.z(nodes)
            if z_mean.dim() > 2:  # z depends on s
                z_mean, z_std = mixture_moments(weights, z_mean, z_std)
        return Posterior(*(moment.to(device) for moment in (z_mean, z_std, s_mean, s_std)))

    @torch.no_grad()
    def decode(self, z: Tensor, s: Tensor | None = None) -> Tensor:
        """The mean image (..., C, H, W) for z (..., units) and s (...), on z's device."""
        return self.x_given(z.to(self.device), None if s is None else s.to(self.device)).mean.to(z.device)

    def reconstruct(self, x: Tensor) -> Tensor:
        """Images decoded from their posterior means."""
        q = self.posterior(x)
        return self.decode(q.z_mean, q.s_mean)

    @torch.no_grad()
    def sample(self, count: int, noise: bool = False) -> Tensor:
        """Draw (count, C, H, W) images from the model: their means, or with the likelihood's noise."""
        blank = torch.zeros(count, *self.architecture.shape)
        pixels = poutine.trace(self.model).get_trace(blank).nodes["x"]["fn"]
        return (pixels.sample() if noise else pixels.mean).cpu()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def noise_level(self) -> float:
        """The Normal likelihood's σ, or 0 for Bernoulli pixels."""
        return float(self.likelihood.sigma.detach()) if isinstance(self.likelihood, NormalPixels) else 0.0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the priors follow `.to`."""
        self.scale_prior, self.latent_prior = map_tensors([self.scale_prior, self.latent_prior], fn)
        return super()._apply(fn, recurse)

    def _take_store_name(self) -> None:
        """Pyro's parameter store is global: of two models with one name, the second would never train."""
        self.store_name = f"eavae-{uuid.uuid4().hex[:12]}"
        weakref.finalize(self, _ABANDONED.append, self.store_name)
        store = pyro.get_param_store()
        while _ABANDONED:  # cleared here, since a finaliser may fire while the store is being read
            prefix = _ABANDONED.pop()
            for name in [name for name in store.keys() if name.startswith(prefix)]:  # noqa: SIM118
                del store[name]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_store_name()


_ABANDONED: list[str] = []


def _parts(settings: Architecture, latent_prior: Distribution) -> tuple[Likelihood, nn.Module, nn.Module]:
    likelihood: Likelihood = (
        NormalPixels(settings.sigma, settings.learn_sigma, settings.background)
        if settings.likelihood == "normal"
        else BernoulliPixels()
    )
    shape, hidden, units, scaled = settings.shape, settings.hidden, settings.units, settings.scale_prior is not None
    if settings.network == "conv":
        encoder = ConvEncoder(shape, hidden, units, scaled, settings.scale_branch)
        return likelihood, encoder, ConvDecoder(units, shape, hidden)
    decoder = LinearDecoder(units, shape)
    if settings.encoder == "mean-field":
        return likelihood, DenseEncoder(shape, hidden, units, scaled, settings.scale_branch), decoder
    centre, variance = float(getattr(latent_prior, "loc", 0)), prior_variance(latent_prior)[0]
    return likelihood, ConditionalEncoder(decoder, likelihood, hidden, scaled, centre, variance), decoder
