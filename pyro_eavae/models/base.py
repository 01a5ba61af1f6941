"""What a model is besides its Pyro program: how it holds its parts, and what it knows about itself.

Two rules keep it from going stale.

- A part gets in only through `parts.make_parts`, whether it is passed to `build` or assigned later.
- A closed-form shortcut applies only while the methods that it stands in for are not overridden, and it reads the
  parts anew on every call. So loading weights keeps every shortcut, and a subclass loses those that it replaces.
"""

import zlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import effectful
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution

from pyro_eavae.batching import chunk_size
from pyro_eavae.devices import seeded
from pyro_eavae.distributions.helpers import centre_of, elementwise, noise_sd
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.predictive import likelihood_at
from pyro_eavae.infer.protocol import Moments, evaluating
from pyro_eavae.infer.reparam import Reparameterisation, with_globals_fixed
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.models import conditioning, validate
from pyro_eavae.models.config import OWN, Architecture
from pyro_eavae.models.guides.encoder import Encoding, Generative, marginal_moments
from pyro_eavae.models.likelihoods import Likelihood, Measure
from pyro_eavae.models.params import RegisteredModule, registering
from pyro_eavae.models.parts import ENCODERS, Choices, as_likelihood, describe_batch, make_parts, usual_scale
from pyro_eavae.models.prior_parts import ModulePrior, Prior
from pyro_eavae.models.reparam import reparameterisation_for
from pyro_eavae.observations import Observations

MODEL_METHODS, GUIDE_METHODS = ("model", "s_prior", "z_prior", "x_given"), ("guide", "encode", "s_guide", "z_guide")
ASSIGNABLE = ("scale_prior", "latent_prior", "likelihood", "decoder")
NOT_ASSIGNABLE = ("architecture", "encoder", "scale", "latent", "regression")
IMPUTATIONS = 10
VANISHING_SCALE = 1e-12
PRIOR_DRAWS = 20_000


class BaseVAE(RegisteredModule):
    """The parts of a model. `EAVAE` adds the Pyro program, whose methods are declared here."""

    model: Callable[..., None]
    guide: Callable[..., None]
    encode: Callable[..., Any]
    x_given: Callable[..., Distribution]
    s_prior: Callable[..., Any]
    z_prior: Callable[..., Distribution]
    _standard: dict[str, Callable]  # the methods as `EAVAE` has them

    def __init__(self, architecture: Architecture, choices: Choices | None = None) -> None:
        super().__init__()
        self.training_size = 1
        self.provenance: Any = None  # what its run knows of the data that it was trained on
        self._checked_state: int | None = None
        self._is_trained = False
        self._put_in(architecture, choices or Choices())

    def __init_subclass__(cls, **options: Any) -> None:
        """Wrap the program's methods, so that a subclass need not see to its weights, masks and covariates."""
        super().__init_subclass__(**options)
        if BaseVAE in cls.__bases__:
            cls.model, cls.guide = registering(cls.model, "model"), registering(cls.guide, "guide")
            cls._standard = {name: getattr(cls, name) for name in (*MODEL_METHODS, *GUIDE_METHODS)}
        for name, standard in cls._standard.items():
            if (method := getattr(cls, name)) is not standard and not hasattr(method, "is_registering"):
                setattr(cls, name, registering(conditioning.carrying_batch(method, name), name))

    # Putting parts in.

    def __setattr__(self, name: str, value: Any) -> None:
        if "_as_built" not in vars(self) or name not in (*ASSIGNABLE, *NOT_ASSIGNABLE, *self._standard):
            super().__setattr__(name, value)
        elif name in self._standard:
            raise UsageError(f"{name} cannot be assigned. Override it in a subclass, and pass that as model_class.")
        elif name in NOT_ASSIGNABLE or value is None or isinstance(value, str):
            raise UsageError(f"This {name} cannot be assigned. Choose it when you build the model: see ea.build.")
        else:
            self._assign(name, value)

    def _assign(self, name: str, part: Any) -> None:
        """A part that is refused leaves the model as it was."""
        sample = self._choices.sample
        if sample is None or _checksum(self.encoder) != self._as_built["encoder"]:
            raise UsageError(
                f"Another {name} needs another encoder, so it can be assigned only between build and training. Make a "
                f"new model with build(..., {name}=...). To keep the filters, copy the decoder's state_dict into it."
            )
        if name == "likelihood" and self.architecture.has_gain:
            raise UsageError(
                "This model's s is a gain on a Poisson rate, and its encoder was chosen for that. Make a new model "
                "with build(..., likelihood=...)."
            )
        before, like = vars(self) | {"_modules": dict(self._modules)}, next(self.parameters()).detach().clone()
        try:
            self.to("cpu", torch.float32)  # as new parts are
            self._put_in(self.architecture, self._choices._replace(**{name: part}), {"likelihood", "decoder"} - {name})
            validate.try_program(self, sample)
        except UsageError:
            vars(self).update(before)
            raise
        finally:
            self.to(like)

    def _put_in(self, settings: Architecture, choices: Choices, kept: Collection[str] = ()) -> None:
        """The parts that are named in `kept` stay as they are, with any weights that were set in them."""
        vars(self).pop("_as_built", None)  # which lets the assignments below through
        self.architecture, parts, encoder = make_parts(settings, choices)
        if "likelihood" not in kept:
            self.likelihood: nn.Module = parts.likelihood if choices.likelihood is None else choices.likelihood
        self.encoder = encoder
        if "decoder" not in kept:
            self.decoder: nn.Module = parts.decoder
        self.scale, self.latent, self.regression = parts.scale, parts.latent_prior, parts.regression
        # A chosen prior is remembered as the module that now holds it, so that it is not made a second time.
        scale_prior = None if choices.scale_prior is None else self.scale.prior
        latent_prior = None if choices.latent_prior is None else self.latent
        self._choices = choices._replace(scale_prior=scale_prior, latent_prior=latent_prior)
        made = {"likelihood": parts.likelihood, "decoder": parts.decoder, "encoder": encoder}
        self._signatures = {name: _signature(part) for name, part in made.items()}
        self._as_built = {"decoder": _checksum(parts.decoder), "encoder": _checksum(encoder)}

    def unexplained_signal(self, batch: Observations) -> Tensor:
        """The batch in units of the signal s · f(z), less what its covariates explain. ICA starts the filters from it.

        Parameters
        ----------
        batch : Observations
            On the model's device.

        Returns
        -------
        Tensor
            (N, values in one observation).

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> vae.unexplained_signal(data.observations("test", slice(5))).shape
        torch.Size([5, 36])
        """
        signal = self.observation_model.linearised(batch.values)[0].flatten(1)
        if self.regression is None or self.regression.effect is None:
            return signal
        effect = self.regression.effect(self.regression(batch.covariates))
        return signal - usual_scale(self.scale, self.architecture) * effect

    def adopt_guide(self, saved: Architecture) -> None:
        """Take the guide that a run of an earlier release was trained with, so that its weights fit. `load` does this.

        Parameters
        ----------
        saved : Architecture
            The run's settings.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> vae.adopt_guide(vae.architecture.model_copy(update={"latent_guide": "laplace"}))
        """
        older = {name: getattr(saved, name) for name in ("latent_guide", "reads_contrast")}
        settings = self.architecture.model_copy(update=older)
        if settings != self.architecture and settings.encoder == saved.encoder != OWN:
            with seeded(0):
                encoder = ENCODERS[saved.encoder](settings, self.generative).to(self.device)
            super().__setattr__("architecture", settings)
            super().__setattr__("encoder", encoder)
            self._signatures = self._signatures | {"encoder": _signature(encoder)}

    # The parts, and their state.

    @property
    def scale_prior(self) -> Distribution | None:
        """The prior of one scale, with its parameters as they now are. It can be assigned before training."""
        return self.scale.prior() if self.scale.prior else None

    @property
    def latent_prior(self) -> Distribution:
        """The prior of z as it was given, with its parameters as they now are. It can be assigned before training."""
        return self.latent()

    @property
    def priors(self) -> dict[str, Prior]:
        """The modules that hold the priors, by site."""
        return {site: part for site, part in (("s", self.scale.prior), ("z", self.latent)) if part}

    @property
    def observation_model(self) -> Likelihood:
        """The likelihood module, with the methods of ours even if it is a user's."""
        likelihood = self.likelihood
        return likelihood if isinstance(likelihood, Likelihood) else as_likelihood(likelihood, self.architecture)

    @property
    def generative(self) -> Generative:
        """The parts of the generative model, as an encoder is handed them."""
        return Generative(self.scale, self.latent, self.decoder, self.observation_model, self.regression)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.parameters()).device

    @property
    def own_parts(self) -> dict[str, str]:
        """The classes of the parts that are a user's code, by their arguments of `build`. A run cannot store these."""
        settings = self.architecture
        parts = {"model_class": type(self).__name__} if BaseVAE not in type(self).__bases__ else {}
        priors = {"scale_prior": settings.scale_prior, "latent_prior": settings.latent_prior}
        parts |= {name: str(spec) for name, spec in priors.items() if spec and spec.own}
        for name, signature in self._signatures.items():
            chosen, part = getattr(self._choices, name), getattr(self, name)
            if chosen is not None or _signature(part) != signature:  # or a layer inside it was replaced
                parts[name] = type(part if chosen is None else chosen).__name__
        return parts

    @property
    def has_own_code(self) -> bool:
        """Whether there are `own_parts`."""
        return bool(self.own_parts)

    @property
    def is_standard(self) -> bool:
        """Whether the sites are s, z and x as `EAVAE` samples them, so that nothing about them need be tried."""
        has_module_prior = any(isinstance(prior, ModulePrior) for prior in self.priors.values())
        return not (has_module_prior or self._choices.likelihood is not None or self._overrides(*self._standard))

    @property
    def is_trained(self) -> bool:
        """Whether `fit` has trained the model, or `load` has filled it."""
        return self._is_trained

    @is_trained.setter
    def is_trained(self, is_trained: bool) -> None:
        self._is_trained, self._choices = is_trained, self._choices._replace(sample=None)

    @property
    def is_as_built(self) -> bool:
        """Whether nothing has yet trained, loaded or set the networks' weights."""
        unchanged = (_checksum(getattr(self, name)) == checksum for name, checksum in self._as_built.items())
        return not self.is_trained and all(unchanged)

    @property
    def guide_is_accurate(self) -> bool:
        """Whether the guide passed its check, and the model has not changed since."""
        return self._checked_state is not None and self._checked_state == self._state_checksum()

    def mark_guide(self, is_accurate: bool) -> None:
        """Record the result of the guide's check, for the weights as they now are. `fit` and `load` do this.

        Parameters
        ----------
        is_accurate : bool
            If True, `posterior` gives the guide's answer by default. Otherwise it refines that answer.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> vae.mark_guide(False)
        >>> vae.guide_is_accurate
        False
        """
        self._checked_state = self._state_checksum() if is_accurate else None

    def _state_checksum(self) -> int:
        """Of the weights, and of any plain numbers that a user's modules keep as attributes."""
        ours = ("training", "training_size", "_is_trained", "_checked_state")
        attributes = [item for module in self.modules() for item in vars(module).items() if item[0] not in ours]
        numbers = [value for _, value in attributes if isinstance(value, int | float)]
        return zlib.crc32(np.array(numbers, float).tobytes(), _checksum(self))

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not self._standard[name] for name in methods)

    # What the program's distributions are. For a subclass, they are read from traces.

    def prior_of(self, site: str) -> Distribution:
        """The prior that the program gives to a site of one observation, with global sites at their learned medians.

        Parameters
        ----------
        site : {"s", "z"}
            The site's name.

        Returns
        -------
        Distribution
            If a subclass's `model` samples the site from a distribution of its own, an `Empirical` one of draws.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> round(vae.prior_of("z").variance.item(), 3)
        1.0
        """
        if not self._overrides("model", f"{site}_prior"):
            return self.priors[site].at_medians()
        count = chunk_size(self.blank_observations(1).values.numel(), most=PRIOR_DRAWS)
        program = with_globals_fixed(VectorisedProgram(self, self.blank_observations(count)))
        with torch.no_grad(), seeded(0), program.one_pass() as particles:
            node = particles.model()[site]
            declared = poutine.condition(getattr(self, f"{site}_prior"), particles.fixed_values())()
            draws = particles.read(site, node["value"]).reshape(count, -1)
            draws = draws.squeeze(1) if site == "s" else draws
            densities = particles.per_observation(site, node["fn"].log_prob(node["value"]))[0]
            is_declared = declared is not None and declared.shape() == draws.shape[1:]
            if is_declared and declared.log_prob(draws).allclose(densities, atol=1e-4):
                return declared
        return dist.Empirical(draws, draws.new_zeros(count))

    def blank_distribution(self) -> Distribution:
        """The program's distribution of the single values of one observation, as s goes to 0.

        Returns
        -------
        Distribution
            Any further latents are at their medians.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> float(vae.blank_distribution().mean.abs().max())
        0.0
        """
        if not self._overrides("model", "x_given"):
            with evaluating(self):
                return self.observation_model.at(0.0)
        program = with_globals_fixed(VectorisedProgram(self, self.blank_observations(1)))
        sizes = {name: site.size for name, site in program.sites.items() if name in ("s", "z")}
        latents = {name: program.x.new_full((size,), VANISHING_SCALE) for name, size in sizes.items()}
        with torch.no_grad(), seeded(0), program.one_pass() as particles:
            return elementwise(likelihood_at(particles, latents, from_guide=False))

    @property
    def background(self) -> Tensor:
        """The observation that s = 0 draws, as a batch of one."""
        return centre_of(self.blank_distribution()).detach().reshape(1, *self.architecture.shape)

    @property
    def noise_level(self) -> float:
        """The sd of the noise on the background. It is 0 for Bernoulli pixels, whose grey levels are not drawn."""
        blank = self.blank_distribution()
        return 0.0 if isinstance(blank, Bernoulli) else noise_sd(blank)

    @property
    def measure(self) -> Measure:
        """Whether exp(log p(x)) is a `density`, a `probability` or a `pseudo-likelihood`."""
        blank, likelihood = self.blank_distribution(), self.observation_model
        if type(blank) is type(likelihood.at(0.0)) and likelihood.measure is not None:
            return likelihood.measure
        return "probability" if blank.support.is_discrete else "density"  # type: ignore[union-attr]

    # The rest of `infer.protocol.Program`.

    def observations(self, x: Any, mask: Any = None, covariates: Any = None) -> Observations:
        """A user's arrays as a checked batch, on the device where they are.

        Parameters
        ----------
        x, mask, covariates
            As for `posterior`.

        Returns
        -------
        Observations

        Raises
        ------
        UsageError
            If a shape is wrong, or covariates are missing, unknown or not expected.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> len(vae.observations(data.test[:5].numpy()))
        5
        """
        x = conditioning.as_tensor(x if isinstance(x, list) else x[:])
        batch = self._checked(x.to(next(self.parameters()).dtype), mask, covariates)
        if batch.covariates is not None:
            conditioning.check_covariate_values(batch.covariates, self.architecture)
        return batch

    def check_values(self, batch: Observations) -> None:
        """Refuse values that the likelihood cannot have made. Those that are masked, or not finite, are passed over.

        Parameters
        ----------
        batch : Observations
            From `observations`.

        Raises
        ------
        UsageError
            For example, for negative counts.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> ea.build("gamma-laplace", data, latents=9).check_values(data.observations("test"))
        """
        seen = batch.values if batch.mask is None else batch.values[batch.mask.to(batch.values.device)]
        if seen.numel() and not self._overrides("model", "x_given"):
            self.observation_model.check(seen.detach().nan_to_num(0, 0, 0))

    def blank_observations(self, count: int) -> Observations:
        """A batch of zeros, on which the model can be run forwards. It has the first class, or the mean covariates.

        Parameters
        ----------
        count : int
            The size of the batch.

        Returns
        -------
        Observations

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> vae.blank_observations(2).values.shape
        torch.Size([2, 1, 6, 6])
        """
        values = next(self.parameters()).new_zeros(count, *self.architecture.shape)
        return Observations(values, None, None if self.regression is None else self.regression.usual(count))

    def guide_moments(self, batch: Observations) -> Moments:
        """The guide's marginal means and sds in closed form.

        Parameters
        ----------
        batch : Observations
            From `observations`.

        Returns
        -------
        dict
            A mean and an sd by site. It is empty if a subclass draws s or z in its own way.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> sorted(vae.guide_moments(data.observations("test", slice(5))))
        ['s', 'z']
        """
        if self._overrides(*GUIDE_METHODS):
            return {}
        return marginal_moments(self.encode(batch.values, **batch.keywords), batch.values)

    def reparameterisation(self) -> Callable[..., Reparameterisation]:
        """The map from standard Normal noise to latents, in whose coordinates refinement and HMC work.

        Returns
        -------
        callable
            It makes the Pyro handler that applies the map.

        Examples
        --------
        >>> import pyro_eavae as ea
        >>> data = ea.load_data("photos", size=6, patch_count=1000)
        >>> vae = ea.build("gamma-laplace", data, latents=9)
        >>> vae.reparameterisation().__name__
        'Reparameterisation'
        """
        if self._overrides(*self._standard):
            return Reparameterisation
        return reparameterisation_for(self.architecture, self.prior_of("z"))

    def _checked(self, x: Tensor, mask: Any, covariates: Any) -> Observations:
        settings = self.architecture
        if x.shape[1:] != settings.shape:
            raise UsageError(f"The model takes {describe_batch(settings.shape)}, and this batch is {tuple(x.shape)}.")
        if covariates is not None or settings.covariates:
            covariates = conditioning.as_covariates(covariates, settings, len(x))
        return Observations(x, None if mask is None else conditioning.as_mask(mask, x.shape), covariates)

    def _batch(self, x: Tensor, mask: Any, covariates: Any) -> Observations:
        """The arguments of `model`, `guide` or `encode`, on the model's device, with the background in the holes."""
        current = conditioning.CURRENT_BATCH.get()
        if current is not None and current.values.shape == x.shape:  # a subclass did not pass them on
            mask = current.mask if mask is None else mask
            covariates = current.covariates if covariates is None else covariates
        batch = self._checked(x.to(next(self.parameters())), mask, covariates)
        if batch.mask is None and batch.covariates is None:
            return batch
        batch = batch.to(self.device)
        if batch.mask is None:
            return batch
        # Even a NaN that is masked would spoil the gradients.
        return replace(batch, values=batch.values.where(batch.mask, self.observation_model.background))

    def _covariates(self, covariates: Any) -> Tensor | None:
        """Those given to `x_given`, or else those of the batch that a subclass's `model` was called with."""
        if covariates is None and (current := conditioning.CURRENT_BATCH.get()) is not None:
            covariates = current.covariates
        if covariates is None and self.regression is None:
            return None
        count = 1 if covariates is None else len(covariates)
        return conditioning.as_covariates(covariates, self.architecture, count).to(self.device)

    @effectful(type="encode")
    def _encode(self, batch: Observations) -> Encoding:
        """An effect, so that inference can answer it from memory while only the particles change."""
        if batch.mask is not None and not self.encoder.handles_masks:
            batch = replace(batch, values=self._impute(batch.values, batch.mask, batch.covariates))
        return self.encoder(batch, self.generative)

    @torch.no_grad()
    def _impute(self, x: Tensor, mask: Tensor, covariates: Tensor | None) -> Tensor:
        """Fill the holes from the batch's own reconstruction, again and again: encoders learned on whole data."""
        if x.dim() == 4:  # an image's holes start at its mean level in each channel
            background = self.observation_model.background
            x = x.where(mask, background + _seen_level(x - background, mask))
        with evaluating(self):
            for _ in range(IMPUTATIONS):
                moments = marginal_moments(self.encoder(Observations(x, None, covariates), self.generative), x)
                s_mean = moments["s"][0] if "s" in moments else None
                likelihood = self.x_given(moments["z"][0], s_mean, covariates)
                mean = centre_of(likelihood)
                if x.dim() == 4 and hasattr(likelihood, "marginal"):  # its mean leaves out the image's flat level
                    mean = mean + _seen_level(x - mean, mask)
                x = x.where(mask, mean)
        return x


def _seen_level(images: Tensor, mask: Tensor) -> Tensor:
    """The mean of each channel's seen pixels, or 0 if it has none."""
    return (images * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True).clamp(min=1)


def _checksum(module: nn.Module) -> int:
    """Of the weights and buffers, whatever their device and precision."""
    checksum = 0
    for values in module.state_dict().values():
        checksum = zlib.crc32(values.cpu().float().contiguous().numpy().tobytes(), checksum)
    return checksum


def _signature(part: nn.Module) -> list[str]:
    return [f"{type(module).__module__}.{type(module).__name__}" for module in part.modules()]
