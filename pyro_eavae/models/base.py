"""What `EAVAE` needs besides its Pyro program: it is a module that holds parts, and takes batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.runtime import am_i_wrapped, effectful
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.distributions.helpers import centre_of, map_tensors, tensors_of
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.models import params
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.fingerprint import checksum
from pyro_eavae.models.guides.encoder import Encoding, marginal_moments
from pyro_eavae.models.parts import GivenParts, Parts
from pyro_eavae.models.prior_parts import FixedPrior, Prior
from pyro_eavae.models.queries import GUIDE_METHODS, MODEL_METHODS, Queries
from pyro_eavae.models.subclassing import enclosing_batch, wrapped
from pyro_eavae.observations import Observations
from pyro_eavae.schema import as_tensor

ASSIGNABLE = ("scale_prior", "latent_prior", "likelihood", "decoder")
NOT_ASSIGNABLE = ("architecture", "encoder", "scale", "latent", "regression", "parts", "queries")
FILLING_ROUNDS = 10


class BaseVAE(nn.Module):
    """`parts` says what a model is made of, and `queries` what its program does. Both serve this package's own code."""

    model: Callable[..., Any]
    guide: Callable[..., Any]
    x_given: Callable[..., Distribution]
    architecture: Architecture
    encoder: Any
    decoder: nn.Module
    likelihood: nn.Module
    scale: Any
    latent: Any
    regression: Any
    _builtin_methods: dict[str, Callable]  # as `EAVAE` has them

    def __init__(self, architecture: Architecture, given: GivenParts | None = None) -> None:
        super().__init__()
        self.training_size = 1
        self.provenance: Any = None  # what its run knows of the data that it was trained on
        self._shown_priors: list[tuple[Distribution, int]] = []  # see `_shown`
        self._checked = self._witness = None  # the fingerprint with which the guide passed, and the latest one's draws
        self.parts.put_in(architecture, given or GivenParts())

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if BaseVAE in cls.__bases__:
            cls.model, cls.guide = (wrapped(getattr(cls, name), name, is_users=False) for name in ("model", "guide"))
            cls._builtin_methods = {name: getattr(cls, name) for name in (*MODEL_METHODS, *GUIDE_METHODS)}
        for name, builtin in cls._builtin_methods.items():
            if (method := getattr(cls, name)) is not builtin and not hasattr(method, "is_wrapped"):
                setattr(cls, name, wrapped(method, name, is_users=True))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            params.isolate_pyro_modules(value)
        if not vars(self).get("_built") or name not in (*ASSIGNABLE, *NOT_ASSIGNABLE, *self._builtin_methods):
            super().__setattr__(name, value)
        elif name in self._builtin_methods:
            raise UsageError(f"{name} cannot be assigned. Override it in a subclass, and pass that as model_class.")
        elif name in NOT_ASSIGNABLE or value is None or isinstance(value, str):
            raise UsageError(f"This {name} cannot be assigned. Choose it when you build the model: see ea.build.")
        else:
            self.parts.assign(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_edited_priors()
        for weight in self.parameters():
            vars(weight).pop("unconstrained", None)  # a weak reference, which reading Pyro's store leaves
        return super().__getstate__()

    @property
    def parts(self) -> Parts:
        """What the model is made of."""
        return Parts(self)

    @property
    def queries(self) -> Queries:
        """What its program does, for inference and reports."""
        return Queries(self)

    @property
    def scale_prior(self) -> Distribution | None:
        """The prior of one scale, with its parameters as they now are. It can be assigned before training."""
        return self._shown(self.scale.prior) if self.scale.prior else None

    @property
    def latent_prior(self) -> Distribution:
        """The prior of z as it was given, with its parameters as they now are. It can be assigned before training."""
        return self._shown(self.latent)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.parameters()).device

    @property
    def _is_subclass(self) -> bool:
        return BaseVAE not in type(self).__bases__

    def _shown(self, prior: Prior) -> Distribution:
        """The prior as a user reads it.

        A learned prior is rebuilt from the weights at each use, so an edit to it would be lost in silence. The user
        therefore gets a copy, and `_refuse_edited_priors` raises an error if that copy has changed.
        """
        if isinstance(prior, FixedPrior) or am_i_wrapped():
            return prior()
        shown = map_tensors(prior(), torch.clone)
        self._shown_priors.append((shown, checksum(*tensors_of(shown).values())))
        return shown

    def _refuse_edited_priors(self) -> None:
        while self._shown_priors:
            prior, as_shown = self._shown_priors.pop()
            if checksum(*tensors_of(prior).values()) != as_shown:
                raise UsageError(
                    f"The prior {type(prior).__name__} is computed from the model's weights, so editing it changed "
                    "nothing. To start from other values, give a whole prior to build, or assign it before training."
                )

    def _checked_batch(self, x: Tensor, mask: Any, covariates: Any) -> Observations:
        params.refuse_loaded_store()
        self._refuse_edited_priors()
        if x.shape[1:] != self.architecture.shape:
            raise UsageError(f"The model takes {self.architecture.batch_in_words}, and this batch is {tuple(x.shape)}.")
        mask = None if mask is None else as_tensor(mask, "The mask").expand(x.shape)
        return Observations(x, mask, self.architecture.as_covariates(covariates, len(x)))

    def _batch(self, x: Tensor, mask: Any, covariates: Any) -> Observations:
        """The arguments of `model`, `guide` or `encode`, on the model's device, with the background in the holes.

        A subclass's method need not pass on its covariates, nor the mask of the very tensor that it was given.
        """
        if self._is_subclass and (enclosing := enclosing_batch()) is not None:
            mask = enclosing.mask if mask is None and x is enclosing.values else mask
            covariates = enclosing.covariates if covariates is None else covariates
        batch = self._checked_batch(x.to(next(self.parameters())), mask, covariates).to(self.device)
        if batch.mask is None:
            return batch
        # Even a NaN that is masked would spoil the gradients.
        return replace(batch, values=batch.values.where(batch.mask, self.parts.likelihood.background))

    def _covariates(self, covariates: Any) -> Tensor | None:
        """Those given to `x_given`, or else those of the batch that a subclass's `model` was called with."""
        if covariates is None and self._is_subclass and (enclosing := enclosing_batch()) is not None:
            covariates = enclosing.covariates
        known = self.architecture.as_covariates(covariates, 1 if covariates is None else len(covariates))
        return None if known is None else known.to(self.device)

    @effectful(type="encode")
    def _encode(self, batch: Observations) -> Encoding:
        """An effect, so that inference can answer it from memory while only the particles change."""
        if (mask := batch.mask) is not None and not self.encoder.handles_masks:
            if self.architecture.has_missing:  # the encoder was trained on holes filled in this way
                batch = replace(batch, values=self.parts.likelihood.filled(batch.values, mask), mask=None)
            else:
                batch = replace(batch, values=self._reconstruct_holes(batch.values, mask, batch.covariates))
        return self.encoder(batch, self.parts.generative)

    @torch.no_grad()
    def _reconstruct_holes(self, x: Tensor, mask: Tensor, covariates: Tensor | None) -> Tensor:
        """Fill the holes from the batch's own reconstruction, again and again: the encoder learned on whole data."""
        if x.dim() == 4:  # an image's holes start at its mean level in each channel
            background = self.parts.likelihood.background
            x = x.where(mask, background + _seen_level(x - background, mask))
        with evaluating(self), poutine.block():
            for _ in range(FILLING_ROUNDS):
                moments = marginal_moments(self.encoder(Observations(x, None, covariates), self.parts.generative), x)
                likelihood = self.x_given(moments["z"][0], moments["s"][0] if "s" in moments else None, covariates)
                mean = centre_of(likelihood)
                if x.dim() == 4 and hasattr(likelihood, "marginal"):  # its mean leaves out the image's flat level
                    mean = mean + _seen_level(x - mean, mask)
                x = x.where(mask, mean)
        return x


def _seen_level(images: Tensor, mask: Tensor) -> Tensor:
    """The mean of each channel's seen pixels, or 0 if it has none."""
    return (images * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True).clamp(min=1)
