"""What inference, training and reports ask of a model's Pyro program: `vae.queries`.

A closed-form shortcut applies only while the methods that it stands in for are not overridden, and it reads the parts
anew on every call. For a subclass that overrides them, the answer is read from traces.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Bernoulli, Distribution

from pyro_eavae.batching import chunk_size
from pyro_eavae.devices import seeded, torch_defaults
from pyro_eavae.distributions.helpers import centre_of, elementwise, noise_sd
from pyro_eavae.infer.predictive import likelihood_at
from pyro_eavae.infer.protocol import Moments, evaluating
from pyro_eavae.infer.reparam import Reparameterisation, with_globals_fixed
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.models.fingerprint import fingerprint
from pyro_eavae.models.guides.encoder import marginal_moments
from pyro_eavae.models.likelihoods import Measure
from pyro_eavae.models.prior_parts import ModulePrior
from pyro_eavae.models.reparam import reparameterisation_for
from pyro_eavae.observations import Observations

MODEL_METHODS, GUIDE_METHODS = ("model", "s_prior", "z_prior", "x_given"), ("guide", "encode", "s_guide", "z_guide")
VANISHING_SCALE = 1e-12
PRIOR_DRAWS = 20_000


class Queries:
    """A view of a model, which keeps nothing of its own. `infer.protocol` says what inference needs of it."""

    dimension_names: dict[str, tuple[str, ...]] = {"s": ("scale",), "z": ("unit",)}  # of the sites, in ArviZ

    def __init__(self, vae: Any) -> None:
        self.vae = vae

    def overrides(self, *methods: str) -> bool:
        return any(getattr(type(self.vae), name) is not self.vae._builtin_methods[name] for name in methods)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.vae.architecture.data_schema.columns

    @property
    def has_builtin_sites(self) -> bool:
        """Whether the sites are s, z and x as `EAVAE` samples them, so that nothing about them need be tried."""
        has_module_prior = any(isinstance(prior, ModulePrior) for prior in self.vae.parts.priors.values())
        has_users_likelihood = self.vae._built.given.likelihood is not None
        return not (has_module_prior or has_users_likelihood or self.overrides(*MODEL_METHODS, *GUIDE_METHODS))

    @property
    def reads_labels(self) -> bool:
        """Whether a subclass's `model` has an argument `labels`. Training then passes the data's."""
        return self.overrides("model") and "labels" in inspect.signature(self.vae.model).parameters

    def fingerprint(self) -> int:
        """It stays the same while the model does."""
        return fingerprint(self.vae)

    @property
    def guide_is_accurate(self) -> bool:
        """Whether the guide passed its check, and the model has not changed since."""
        return self.vae._checked is not None and self.vae._checked == self.fingerprint()

    def mark_guide(self, is_accurate: bool) -> None:
        """Record the result of the guide's check, for the model as it now is."""
        self.vae._checked = self.fingerprint() if is_accurate else None

    @torch_defaults()
    def prior_of(self, site: str) -> Distribution:
        """The prior of `s` or `z` of one observation, with global sites at their learned medians.

        If a subclass's `model` samples the site from a distribution of its own, it is an `Empirical` one of draws.
        """
        self.vae._refuse_edited_priors()
        if not self.overrides("model", f"{site}_prior"):
            return self.vae.parts.priors[site].at_medians()
        count = chunk_size(self.blank_observations(1).values.numel(), most=PRIOR_DRAWS)
        program = with_globals_fixed(VectorisedProgram(self.vae, self.blank_observations(count)))
        with torch.no_grad(), seeded(0), program.one_pass() as particles:
            node = particles.model()[site]
            declared = poutine.condition(getattr(self.vae, f"{site}_prior"), particles.fixed_values())()
            draws = particles.read(site, node["value"]).reshape(count, -1)
            draws = draws.squeeze(1) if site == "s" else draws
            densities = particles.per_observation(site, node["fn"].log_prob(node["value"]))[0]
            is_declared = declared is not None and declared.shape() == draws.shape[1:]
            if is_declared and declared.log_prob(draws).allclose(densities, atol=1e-4):
                return declared
        return dist.Empirical(draws, draws.new_zeros(count))

    def blank_distribution(self) -> Distribution:
        """The distribution of one observation's values as s goes to 0, with any further latents at their medians."""
        if not self.overrides("model", "x_given"):
            with evaluating(self.vae):
                return self.vae.parts.likelihood.at(0.0)
        program = with_globals_fixed(VectorisedProgram(self.vae, self.blank_observations(1)))
        sizes = {name: site.size for name, site in program.sites.items() if name in ("s", "z")}
        latents = {name: program.x.new_full((size,), VANISHING_SCALE) for name, size in sizes.items()}
        with torch.no_grad(), seeded(0), program.one_pass() as particles:
            return elementwise(likelihood_at(particles, latents, from_guide=False))

    @property
    def background(self) -> Tensor:
        """The observation that s = 0 draws, as a batch of one."""
        return centre_of(self.blank_distribution()).detach().reshape(1, *self.vae.architecture.shape)

    @property
    def noise_level(self) -> float:
        """The sd of the noise on the background. It is 0 for Bernoulli pixels, whose grey levels are not drawn."""
        blank = self.blank_distribution()
        return 0.0 if isinstance(blank, Bernoulli) else noise_sd(blank)

    @property
    def replaces_likelihood(self) -> bool:
        """Whether a subclass observes x under another kind of distribution than its likelihood module returns."""
        return type(self.blank_distribution()) is not type(self.vae.parts.likelihood.at(0.0))

    @property
    def measure(self) -> Measure:
        """Whether exp(log p(x)) is a `density`, a `probability` or a `pseudo-likelihood`."""
        if (declared := self.vae.parts.likelihood.measure) is not None and not self.replaces_likelihood:
            return declared
        blank = self.blank_distribution()
        return "probability" if blank.support.is_discrete else "density"  # type: ignore[union-attr]

    def observations(self, x: Any, mask: Any = None, covariates: Any = None) -> Observations:
        """What a user holds as a checked batch, on the device where it is. NaN is missing."""
        settings = self.vae.architecture
        batch = settings.data_schema.observations(x, mask, covariates)
        batch = self.vae._checked_batch(batch.values[:], batch.mask, batch.covariates)
        if batch.covariates is not None:
            settings.check_covariate_values(batch.covariates)
        return replace(batch, values=batch.values.to(next(self.vae.parameters()).dtype))

    def check_values(self, batch: Observations) -> None:
        """Refuse values that the likelihood cannot have made. Those that are masked, or not finite, are passed over."""
        seen = batch.values if batch.mask is None else batch.values[batch.mask.to(batch.values.device)]
        if seen.numel() and not self.overrides("model", "x_given"):
            self.vae.parts.likelihood.check(seen.detach().nan_to_num(0, 0, 0))

    def blank_observations(self, count: int) -> Observations:
        """A batch of zeros, on which the model can be run forwards. It has the first class, or the mean covariates."""
        vae = self.vae
        values = next(vae.parameters()).new_zeros(count, *vae.architecture.shape)
        return Observations(values, None, None if vae.regression is None else vae.regression.usual(count))

    def guide_moments(self, batch: Observations) -> Moments:
        """The guide's marginal means and sds in closed form. It is empty if a subclass has a guide of its own."""
        if self.overrides(*GUIDE_METHODS):
            return {}
        return marginal_moments(self.vae.encode(batch.values, batch.mask, batch.covariates), batch.values)

    def reparameterisation(self) -> Callable[..., Reparameterisation]:
        """Makes the handler that maps standard Normal noise to latents. Refinement and HMC work on that noise."""
        if self.overrides(*MODEL_METHODS, *GUIDE_METHODS):
            return Reparameterisation
        return reparameterisation_for(self.vae.architecture, self.prior_of("z"))
