"""The Explaining-Away VAE as a Pyro program."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from pyro_eavae.data.dataset import Source
from pyro_eavae.data.ledger import Ledger
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.errors import UsageError
from pyro_eavae.models import answers
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.encoders import Encoding
from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.masks import fill_holes, only_seen, without_unseen
from pyro_eavae.models.own_parts import outlines, own_parts
from pyro_eavae.models.ownership import OwnsItsWeights
from pyro_eavae.models.part_checks import check_decoder
from pyro_eavae.models.parts import Parts, answering, check_that_they_fit, make_parts
from pyro_eavae.models.posterior import Posterior, closed_form_moments
from pyro_eavae.models.prior_facts import over
from pyro_eavae.models.prior_parts import Prior, PriorLike, as_part
from pyro_eavae.models.program import encoded

Beta = float | Tensor


class EAVAE(OwnsItsWeights):
    """s ~ p(s), z ~ p(z), x ~ likelihood(s · f(z)). Without a scale prior it is a plain VAE.

    Make one with `build`, which hands it its parts. Images are batches (N, C, H, W); the site `s` is (N,), or
    (N, scales) if there are several, and `z` is (N, units).

    A subclass may write its own `model` and `guide`, with the arguments `(self, x, *args, **kwargs)`.
    """

    pieces = ("z_prior", "x_given", "s_guide", "z_guide", "encode")

    def __init__(
        self,
        architecture: Architecture,
        scale_prior: PriorLike | None,
        latent_prior: PriorLike,
        parts: Parts | None = None,
    ) -> None:
        super().__init__()
        parts = parts or make_parts(architecture, scale_prior, latent_prior)
        self.architecture = architecture
        self.likelihood, self.encoder, self.decoder = parts.likelihood, parts.encoder, parts.decoder
        self.scale, self.latent = parts.scale, parts.latent_prior
        self.is_trained = False
        self.outlines, self._first_weights = outlines(self), self._weight_totals()
        # Of the data that the model was built for, or last trained on.
        self.training_size = 1
        self.preparation: Preparation | None = None
        self.trained_on: Ledger | Source | None = None  # so that further training holds none of it out

    def model(self, x: Tensor, beta_z: Beta = 1.0, beta_s: Beta = 1.0, mask: Tensor | None = None) -> None:
        """p(s) p(z) p(x | s, z). Pixels where `mask` is False are left out."""
        x, mask = without_unseen(self.pixels, x.to(next(self.parameters())), mask)
        with self.once_per_data_set(x):
            s_prior, z_prior = self.scale.distribution(), self.z_prior()
        with pyro.plate("images", len(x)):
            with poutine.scale(scale=beta_s):
                s = self.scale.sample(s_prior)
            with poutine.scale(scale=beta_z):
                z = pyro.sample("z", z_prior)
            images = self.x_given(z, s)
            pyro.sample("x", images if mask is None else only_seen(images, mask), obs=x)

    def guide(self, x: Tensor, beta_z: Beta = 1.0, beta_s: Beta = 1.0, mask: Tensor | None = None) -> None:
        """q(s | x) q(z | s, x)."""
        encoding = encoded(self, x, mask)
        with self.once_per_data_set(x):
            for prior in self.priors.values():
                prior.guide()
        with pyro.plate("images", len(x)):
            with poutine.scale(scale=beta_s):
                s = self.scale.sample(self.s_guide(encoding))
            with poutine.scale(scale=beta_z):
                pyro.sample("z", self.z_guide(encoding, s))

    def once_per_data_set(self, x: Tensor) -> poutine.messenger.Messenger:
        """Sample a global site inside this, in `model` and in `guide`, so that an epoch counts its KL once."""
        return poutine.scale(scale=max(len(x), 1) / max(self.training_size, len(x)))

    def z_prior(self) -> Distribution:
        return over(self.latent_prior, self.architecture.units)

    def x_given(self, z: Tensor, s: Tensor | None) -> Distribution:
        """The likelihood of images (..., C, H, W). Its `.mean` is the decoded image."""
        return dist.Independent(self.likelihood(self.scale.signal(self.decoder, z, s)), 3)

    def s_guide(self, encoding: Encoding) -> Distribution | None:
        return encoding.s

    def z_guide(self, encoding: Encoding, s: Tensor | None) -> Distribution:
        return encoding.z(s)

    def encode(self, x: Tensor, mask: Tensor | None = None) -> Encoding:
        if x.shape[1:] != (shape := self.architecture.shape):
            raise UsageError(f"The model takes batches (N, {str(shape)[1:-1]}), and this one is {tuple(x.shape)}.")
        x, mask = without_unseen(self.pixels, x.to(next(self.parameters())), mask)
        if mask is not None and not self.encoder.fills_holes:
            x = fill_holes(self, x, mask)
        return self.encoder(x, mask)

    def posterior(self, x: Any, *, refine: bool = False, mask: Any = None) -> Posterior:
        """The marginal moments for any number of images (N, C, H, W). Deterministic, and on x's device.

        They are the guide's or, with `refine`, those of a posterior fitted to each image from the guide's start.
        `mask` is boolean and broadcasts to x. Where it is False, pixels are ignored, whatever they hold.
        """
        return answers.refined_posterior(self, x, mask) if refine else answers.guide_posterior(self, x, mask)

    def moments(self, encoding: Encoding, device: torch.device) -> Posterior:
        """The marginal moments of one encoded batch."""
        return closed_form_moments(self, encoding).to(device)

    def decode(self, z: Tensor, s: Tensor | None = None) -> Tensor:
        """The mean image (..., C, H, W) for z (..., units) and s (...), on z's device."""
        return answers.decode(self, z, s)

    def reconstruct(self, x: Tensor, *, mask: Any = None) -> Tensor:
        """Images decoded from their posterior means."""
        return answers.reconstruct(self, x, mask)

    def sample(self, count: int, noise: bool = False) -> Tensor:
        """Draw (count, C, H, W) images from the model: their means, or with the likelihood's noise."""
        return answers.sample(self, count, noise)

    @property
    def scale_prior(self) -> Distribution | None:
        """The prior of one scale, with its parameters as they now are. A hierarchical one samples its own sites."""
        return self.scale.prior() if self.scale.prior else None

    @property
    def latent_prior(self) -> Distribution:
        return self.latent()

    @property
    def priors(self) -> dict[str, Prior]:
        """The parts that give the priors, by site."""
        return {site: part for site, part in (("s", self.scale.prior), ("z", self.latent)) if part}

    @property
    def pixels(self) -> Likelihood:
        """The likelihood, as something to ask about its noise and its background."""
        return answering(self.likelihood, self.architecture.shape)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def noise_level(self) -> float:
        """The likelihood's σ, or 0 for Bernoulli pixels."""
        return self.pixels.noise_level

    @property
    def has_own_code(self) -> bool:
        return bool(own_parts(self))

    @property
    def is_as_built(self) -> bool:
        """Whether nothing has yet trained, loaded or set the networks' weights."""
        return not self.is_trained and self._first_weights == self._weight_totals()

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass, or an assignment to this model, has replaced any of these methods."""
        return any(name in vars(self) or getattr(type(self), name) is not getattr(EAVAE, name) for name in methods)

    def _weight_totals(self) -> list[float]:
        weights = (*self.decoder.parameters(), *self.encoder.parameters())
        return [float(weight.detach().cpu().double().numpy().sum()) for weight in weights]

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning a prior replaces its part. The encoder goes on reading the decoder that the model has."""
        if name == "decoder" and "decoder" in self._modules:
            check_decoder(value, self.architecture)
            check_that_they_fit(self.architecture, self.latent, value)
            self.encoder.generative = self.encoder.generative._replace(decoder=value)
        if name == "scale_prior":
            self.scale.prior = as_part(value).to(self.device)
        elif name == "latent_prior":
            self.latent = as_part(value).to(self.device)
        else:
            super().__setattr__(name, value)
