"""The Explaining-Away VAE (Catoni et al., 2024) as a Pyro program.

    model:  s ~ p(s)        z ~ p(z)        x ~ likelihood(s · f(z))
    guide:  s ~ q(s | x)    z ~ q(z | s, x)

A small s explains a faint observation away, and then z falls back to its prior. Without s this is a plain VAE.
"""

from typing import Any

import pyro
import pyro.distributions as dist
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.devices import torch_defaults
from pyro_eavae.distributions.helpers import masked
from pyro_eavae.errors import UsageError
from pyro_eavae.infer import predictive
from pyro_eavae.infer.posterior import impute, reconstruct
from pyro_eavae.models.base import BaseVAE
from pyro_eavae.models.decoders import decode_any
from pyro_eavae.models.guides.encoder import Encoding, StandaloneEncoder
from pyro_eavae.models.posterior import Posterior, decode, posterior
from pyro_eavae.models.queries import GUIDE_METHODS

Beta = float | Tensor
Latents = tuple[Tensor | None, Tensor]  # s, which a plain VAE lacks, and z


class EAVAE(BaseVAE):
    """An Explaining-Away VAE, or a plain VAE if it has no scale. Make one with `build`.

    A batch is images (N, C, H, W) or vectors (N, D). The site `z` is (N, units), and `s` is (N,), or (N, scales) if
    there are several. A subclass may override any method from `model` to `z_guide`, and is passed to `build` as
    `model_class`. Its `model` and `guide` take `(self, x, *args, **kwargs)`.

    Parameters
    ----------
    architecture : Architecture
        The sizes and the names of the parts.
    given : GivenParts, optional
        The parts that were passed to `build`. By default, every part is the one that `architecture` names.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> vae = ea.build("gamma-laplace", ea.load_data("photos", size=6, patch_count=1000))
    >>> vae.scale_prior.concentration
    tensor(2.)
    """

    def model(
        self, x: Tensor, beta_z: Beta = 1.0, beta_s: Beta = 1.0, mask: Any = None, covariates: Any = None
    ) -> Latents:
        """The generative model, p(s) p(z) p(x | s, z).

        Parameters
        ----------
        x : Tensor
            The observed batch.
        beta_z, beta_s : float or Tensor, default 1
            The weights of the two KL terms, which training anneals.
        mask : boolean Tensor, optional
            Broadcasts to `x`. Values where it is False are left out of the likelihood.
        covariates : Tensor, optional
            Classes (N,) or numbers (N, K). Required if the model was built with them.

        Returns
        -------
        s, z : Tensor
            The sampled latents, for a subclass that adds sites. A plain VAE's s is None.
        """
        batch = self._batch(x, mask, covariates)
        with self.once_per_data_set(x):  # a hierarchical prior samples its own sites here
            s_prior, z_prior = self.s_prior(), self.z_prior()
        with pyro.plate("images", len(x), device=self.device):
            with poutine.scale(scale=beta_s):
                s = None if s_prior is None else pyro.sample("s", s_prior)
            with poutine.scale(scale=beta_z):
                z = pyro.sample("z", z_prior)
            pyro.sample("x", masked(self.x_given(z, s, batch.covariates), batch.mask), obs=batch.values)
        return s, z

    def guide(
        self, x: Tensor, beta_z: Beta = 1.0, beta_s: Beta = 1.0, mask: Any = None, covariates: Any = None
    ) -> Latents:
        """The approximate posterior, q(s | x) q(z | s, x).

        Parameters
        ----------
        x, beta_z, beta_s, mask, covariates
            As for `model`.

        Returns
        -------
        s, z : Tensor
            As for `model`.
        """
        encoding = self.encode(x, mask=mask, covariates=covariates)
        with self.once_per_data_set(x):
            for prior in self.parts.priors.values():
                prior.guide()  # of a hierarchical prior's own sites
        with pyro.plate("images", len(x), device=self.device):
            with poutine.scale(scale=beta_s):
                s_guide = self.s_guide(encoding)
                s = None if s_guide is None else pyro.sample("s", s_guide)
            with poutine.scale(scale=beta_z):
                z = pyro.sample("z", self.z_guide(encoding, s))
        return s, z

    def s_prior(self) -> Distribution | None:
        """p(s), or None for a plain VAE."""
        prior, count = self.scale.prior, self.scale.count
        if prior is None:
            return None
        return prior() if count == 1 else prior.of_event(count)

    def z_prior(self) -> Distribution:
        """p(z). Its event is all the units of one observation."""
        return self.latent.of_event(self.architecture.units)

    def x_given(self, z: Tensor, s: Tensor | None, covariates: Tensor | None = None) -> Distribution:
        """p(x | s, z): the likelihood of the signal s · f(z).

        Parameters
        ----------
        z : Tensor
            (..., N, units).
        s : Tensor or None
            (..., N), or None for a plain VAE.
        covariates : Tensor, optional
            Inside `model`, the default is those of the batch.

        Returns
        -------
        Distribution
            Its event is one observation.
        """
        if s is not None and self.scale.count > 1:  # several scales act as one, and a gain on each unit
            gains, s = self.scale.gains(s), self.scale.overall(s)
            z = z * gains / s[..., None]
        if (covariates := self._covariates(covariates)) is None or self.regression is None:
            output = decode_any(self.decoder, z)
        else:
            output = self.regression.decode(self.decoder, z, covariates)
        f, dims = self.parts.likelihood.link(output), len(self.architecture.shape)
        signal = f if s is None else s[(..., *[None] * dims)] * f
        likelihood = self.likelihood(signal)
        return likelihood if likelihood.event_shape else dist.Independent(likelihood, dims)

    def encode(self, x: Tensor, mask: Any = None, covariates: Any = None) -> Encoding:
        """Run the encoder, once for both sites.

        Parameters
        ----------
        x, mask, covariates
            As for `model`.

        Returns
        -------
        Encoding
            Its `s` is q(s | x), and its `z` is the function from s to q(z | s, x).
        """
        return self._encode(self._batch(x, mask, covariates))

    def s_guide(self, encoding: Encoding) -> Distribution | None:
        """q(s | x), from the result of `encode`, or None for a plain VAE."""
        return encoding.s

    def z_guide(self, encoding: Encoding, s: Tensor | None) -> Distribution:
        """q(z | s, x).

        Parameters
        ----------
        encoding : Encoding
            From `encode`.
        s : Tensor or None
            The sampled scale, (..., N). A mean-field encoder ignores it.

        Returns
        -------
        Distribution
            Its event is all the units of one observation.
        """
        return encoding.z(s)

    def once_per_data_set(self, x: Tensor) -> poutine.messenger.Messenger:
        """Weigh a global site by the batch's share of the training set, so that an epoch counts its KL once.

        Parameters
        ----------
        x : Tensor
            The batch.

        Returns
        -------
        Messenger
            A `poutine.scale`. Sample the site inside it, both in `model` and in `guide`.
        """
        return poutine.scale(scale=max(len(x), 1) / max(self.training_size, len(x)))

    # Questions to the program. `infer` answers them, for any model and guide.

    @torch_defaults()
    def posterior(self, x: Any, *, refine: bool | None = None, mask: Any = None, covariates: Any = None) -> Posterior:
        """The posterior of each observation's latents. It is deterministic, and on x's device.

        Parameters
        ----------
        x : Tensor, array, sparse matrix or DataFrame
            Any number of images (N, C, H, W) or vectors (N, D), prepared as in training. NaN is missing. A DataFrame's
            columns and covariates are found by name.
        refine : bool, optional
            False gives the guide's answer. True fits each observation a posterior of its own, which is slower.
            By default, the guide answers if `fit` measured it as accurate, and otherwise it is refined.
        mask : boolean Tensor or array, optional
            Broadcasts to `x`. Values where it is False are ignored, whatever they hold.
        covariates : Tensor, array or DataFrame, optional
            Classes (N,) or numbers (N, K). Required if the model was built with them.

        Returns
        -------
        Posterior

        Raises
        ------
        UsageError
            If a shape is wrong, covariates are missing, or the model cannot be refined. Unless `refine` is False, also
            if the likelihood cannot have made the values.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> vae.posterior(data.test[:5]).z_std.shape
        torch.Size([5, 8])
        """
        return posterior(self, self.queries.observations(x, mask, covariates), refine)

    @torch_defaults()
    def reconstruct(self, x: Any, *, refine: bool | None = None, mask: Any = None, covariates: Any = None) -> Tensor:
        """Decode each observation's posterior means.

        Parameters
        ----------
        x, refine, mask, covariates
            As for `posterior`.

        Returns
        -------
        Tensor
            With the shape of `x`.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> vae.reconstruct(data.test[:5]).shape
        torch.Size([5, 1, 6, 6])
        """
        return reconstruct(self, self.queries.observations(x, mask, covariates), refine)

    @torch_defaults()
    def impute(
        self, x: Any, mask: Any = None, count: int = 100, *, refine: bool | None = None, covariates: Any = None
    ) -> Tensor:
        """Draw the missing values of each observation from their posterior predictive, given the seen ones.

        Parameters
        ----------
        x, mask, refine, covariates
            As for `posterior`. A value is missing if it is NaN, or if `mask` is False there.
        count : int, default 100
            The number of draws.

        Returns
        -------
        Tensor
            (count, N, ...), with the seen values as they are. A table's columns are in the order of `data.columns`.

        Raises
        ------
        UsageError
            As for `posterior`, or if `count` is below 1.

        Examples
        --------
        >>> import torch, pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> vae.impute(data.test[:5], mask=torch.arange(6) < 4, count=20).shape
        torch.Size([20, 5, 1, 6, 6])
        """
        if count < 1:
            raise UsageError(f"The number of draws must be at least 1, and it is {count}.")
        draws = impute(self, self.queries.observations(x, mask, covariates), count, refine)
        return self.architecture.data_schema.in_units_of(x, draws)

    @torch_defaults()
    def decode(self, z: Tensor, s: Tensor | None = None, *, covariates: Any = None) -> Tensor:
        """The mean observation for some latents. It has gradients if `z` or `s` requires them.

        Parameters
        ----------
        z : Tensor
            (..., N, units).
        s : Tensor, optional
            (..., N). The default is 1.
        covariates : Tensor or array, optional
            As for `posterior`.

        Returns
        -------
        Tensor
            (..., N, C, H, W) or (..., N, D), on z's device.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> q = vae.posterior(data.test[:5], refine=False)
        >>> vae.decode(q.z_mean, 2 * q.s_mean).shape
        torch.Size([5, 1, 6, 6])
        """
        return decode(self, z, s, covariates)

    @torch_defaults()
    def sample(self, count: int, noise: bool = False, *, covariates: Any = None) -> Tensor:
        """Draw new observations from the model.

        Parameters
        ----------
        count : int
            How many.
        noise : bool, default False
            Whether to add the likelihood's noise to their means.
        covariates : Tensor or array, optional
            As for `posterior`, with one row for each draw.

        Returns
        -------
        Tensor
            (count, C, H, W) or (count, D), on the CPU.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> vae.sample(3).shape
        torch.Size([3, 1, 6, 6])
        """
        return predictive.sample(self, count, noise, covariates)

    @torch_defaults()
    def as_encoder(self) -> nn.Module:
        """A copy of the guide as a plain module, with gradients. It takes any dtype, and `torch.export` takes it.

        Returns
        -------
        nn.Module
            From a batch x, and its covariates if the model has any, to (z_mean, z_std, s_mean, s_std).

        Raises
        ------
        UsageError
            If a subclass has its own guide, whose moments have no closed form.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> z_mean, z_std, s_mean, s_std = vae.as_encoder()(data.test[:5])
        >>> z_std.requires_grad
        True
        """
        if self.queries.overrides(*GUIDE_METHODS):
            raise UsageError(
                f"as_encoder needs our guide's closed-form moments, and {type(self).__name__} has a guide of its own. "
                "Use posterior(x, refine=False), or trace the guide to differentiate through its draws."
            )
        blank = self.queries.blank_observations(1)
        example = self._checked_batch(blank.values, None, blank.covariates)
        return StandaloneEncoder(self.encoder, self.parts.generative, example)
