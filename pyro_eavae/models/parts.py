"""The tables of named parts, and how a model holds its parts: `vae.parts`.

A part gets in only through `make_parts`, whether it is passed to `build` or assigned later. So whatever reads the part
is made to suit it, and the saved settings describe it.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import pyro.distributions as dist
import torch
from torch import nn

from pyro_eavae.devices import seeded, torch_defaults
from pyro_eavae.distributions.summaries import check_prior, prior_centre, prior_quantiles
from pyro_eavae.errors import UsageError
from pyro_eavae.models import likelihoods, validate
from pyro_eavae.models.column_noise import ColumnNoise
from pyro_eavae.models.config import FIRST_SIGMA, USER_MODULE, Architecture
from pyro_eavae.models.decoders import ConvDecoder, LinearDecoder, Regression
from pyro_eavae.models.fingerprint import checksum, outline
from pyro_eavae.models.guides import families
from pyro_eavae.models.guides.conditional import ConditionalEncoder
from pyro_eavae.models.guides.encoder import Encoder, Generative
from pyro_eavae.models.guides.factor import FactorEncoder
from pyro_eavae.models.guides.mean_field import ConvEncoder, DenseEncoder, MeanFieldEncoder, UserEncoder
from pyro_eavae.models.guides.wiener import OrthogonalDecoder, WienerEncoder
from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.prior_parts import ModulePrior, Prior, Scale, as_part
from pyro_eavae.models.structured_images import StructuredImages
from pyro_eavae.observations import Observations

Entry = TypeVar("Entry")
USUAL_SCALE_LEVEL = 0.7  # the quantile of its prior


def _mean_field(settings: Architecture, generative: Generative) -> Encoder:
    return (ConvEncoder if settings.network == "conv" else DenseEncoder)(settings, generative)


def _conditional(settings: Architecture, generative: Generative) -> Encoder:
    if isinstance(generative.likelihood, ColumnNoise) or (settings.has_missing and len(settings.shape) == 1):
        return FactorEncoder(settings, generative)
    return ConditionalEncoder(settings, generative)


def _structured(settings: Architecture) -> Likelihood:
    return ColumnNoise(settings) if len(settings.shape) == 1 else StructuredImages(settings)


LIKELIHOODS: dict[str, Callable[[Architecture], Likelihood]] = {
    "structured": _structured,
    "normal": likelihoods.NormalNoise,
    "bernoulli": likelihoods.BernoulliPixels,
    "student-t": likelihoods.StudentNoise,
    "laplace": likelihoods.LaplaceNoise,
    "poisson": likelihoods.PoissonCounts,
    "poisson-gain": likelihoods.PoissonCounts,
    "negative-binomial": likelihoods.NegativeBinomialCounts,
}
DECODERS: dict[str, Callable[[Architecture], nn.Module]] = {
    "dense": lambda settings: LinearDecoder(settings.units, settings.shape),
    "conv": lambda settings: ConvDecoder(
        settings.units, settings.shape, settings.hidden, settings.covariates, settings.is_smooth
    ),
    "orthogonal": lambda settings: OrthogonalDecoder(settings.units, settings.shape),
}
ENCODERS: dict[str, Callable[[Architecture, Generative], Encoder]] = {
    "conditional": _conditional,
    "mean-field": _mean_field,
    "wiener": WienerEncoder,
}


class GivenParts(NamedTuple):
    """What was passed to `build`, by its arguments' names. None leaves a thing as the settings have it."""

    scale_prior: Any = None
    latent_prior: Any = None
    likelihood: nn.Module | None = None
    decoder: nn.Module | None = None
    encoder: nn.Module | None = None
    scale_guide: str | None = None
    latent_guide: str | None = None
    seed: int = 0
    sample: Observations | None = None  # of the training data, from which some parts start


class Built(NamedTuple):
    """What a model was made from, and its parts as they were then. A trained model has no `checksums`."""

    given: GivenParts
    outlines: dict[str, list[Any]]
    checksums: dict[str, int]


class Parts:
    """A view of a model, which keeps nothing of its own."""

    def __init__(self, vae: Any) -> None:
        self.vae = vae

    @property
    def priors(self) -> dict[str, Prior]:
        """The modules that hold the priors, by site."""
        return {site: part for site, part in (("s", self.vae.scale.prior), ("z", self.vae.latent)) if part}

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood module, with the methods of ours even if it is a user's."""
        return as_likelihood(self.vae.likelihood, self.vae.architecture)

    @property
    def generative(self) -> Generative:
        """The parts of the generative model, as an encoder is handed them."""
        return Generative(self.vae.scale, self.vae.latent, self.vae.decoder, self.likelihood, self.vae.regression)

    @property
    def user_classes(self) -> dict[str, str]:
        """The parts that are a user's code, by their arguments of `build`. So is one of ours that the user edited."""
        vae = self.vae
        found = {"model_class": type(vae).__name__} if vae._is_subclass else {}
        priors = {"scale_prior": vae.architecture.scale_prior, "latent_prior": vae.architecture.latent_prior}
        found |= {name: str(spec) for name, spec in priors.items() if spec and spec.own}
        for name, as_built in vae._built.outlines.items():
            chosen, part = getattr(vae._built.given, name), getattr(vae, name)
            if chosen is not None or outline([*part.modules()]) != as_built:
                found[name] = type(part if chosen is None else chosen).__name__
        return found

    @property
    def has_user_code(self) -> bool:
        return bool(self.user_classes)

    @property
    def are_as_built(self) -> bool:
        """Whether nothing has yet trained, loaded or set the networks' weights."""
        return self._is_as_built("decoder") and self._is_as_built("encoder")

    def _is_as_built(self, name: str) -> bool:
        return self.vae._built.checksums.get(name) == checksum(getattr(self.vae, name))

    def mark_trained(self) -> None:
        """From now on no part can be assigned, and the model keeps no sample of the data."""
        self.vae._built = Built(self.vae._built.given._replace(sample=None), self.vae._built.outlines, {})

    def assign(self, name: str, part: Any) -> None:
        if self.vae._built.given.sample is None or not self._is_as_built("encoder"):
            raise UsageError(
                f"Another {name} needs another encoder, so it can be assigned only between build and training. Make a "
                f"new model with build(..., {name}=...). To keep the filters, copy the decoder's state_dict into it."
            )
        if name == "likelihood" and self.vae.architecture.has_gain:
            raise UsageError(
                "This model's s is a gain on the rate of counts, and its encoder was chosen for that. Make a new model "
                "with build(..., likelihood=...)."
            )
        updates, changes = {}, {name: part}
        if name == "likelihood":  # `build` sets these two only for likelihoods of ours
            updates["learns_named_scale"] = False
            if self._is_as_built("decoder"):
                updates["is_smooth"], changes["decoder"] = False, self.vae._built.given.decoder
        self.rebuild(self.vae.architecture.model_copy(update=updates), **changes)

    @torch_defaults()
    def rebuild(self, settings: Architecture, **changes: Any) -> None:
        """Make the encoder anew, for other settings or parts. If they are refused, the model stays as it was."""
        vae, given = self.vae, self.vae._built.given._replace(**changes)
        before, template = vars(vae) | {"_modules": dict(vae._modules)}, next(vae.parameters()).detach().clone()
        try:
            vae.to("cpu", torch.float32)  # as new parts are
            self.put_in(settings, given, kept={"likelihood", "decoder"} - changes.keys())
            if given.sample is not None:
                validate.try_program(vae, given.sample)
        except UsageError:
            vars(vae).update(before)
            raise
        finally:
            vae.to(template)

    def put_in(self, settings: Architecture, given: GivenParts, kept: Collection[str] = ()) -> None:
        """The parts that are named in `kept` stay as they are, with any weights that were set in them."""
        vae = self.vae
        vae._built = None  # which lets the assignments below through
        vae.architecture, parts, encoder = make_parts(settings, given)
        likelihood = parts.likelihood if given.likelihood is None else given.likelihood
        made = {"likelihood": likelihood, "encoder": encoder, "decoder": parts.decoder}
        for name in (name for name in made if name not in kept):
            setattr(vae, name, made[name])
        vae.scale, vae.latent, vae.regression = parts.scale, parts.latent_prior, parts.regression
        # A chosen prior is remembered as the module that now holds it, so that it is not made a second time.
        scale_prior = None if given.scale_prior is None else vae.scale.prior
        latent_prior = None if given.latent_prior is None else vae.latent
        vae._built = Built(
            given._replace(scale_prior=scale_prior, latent_prior=latent_prior),
            {name: outline([*part.modules()]) for name, part in made.items()},
            {name: checksum(made[name]) for name in ("encoder", "decoder")},
        )


def make_parts(settings: Architecture, given: GivenParts) -> tuple[Architecture, Generative, Encoder]:
    """Check the chosen parts, write them into the settings, and make the remaining parts to suit them."""
    with seeded(given.seed):
        settings, scale_prior, latent_prior = _with_priors(settings, given)
    with seeded(given.seed), torch.no_grad():
        scale = Scale(scale_prior, settings.scale_count, settings.units)

        if given.likelihood is None:
            likelihood = named(LIKELIHOODS, settings.likelihood, "likelihood")(settings)
        else:
            validate.check_likelihood(given.likelihood, settings)
            without_sigma = {"likelihood": USER_MODULE, "sigma": FIRST_SIGMA, "learn_sigma": False}
            settings = settings.model_copy(update=without_sigma)
            likelihood = as_likelihood(given.likelihood, settings)

        make_decoder = named(DECODERS, settings.network, "network")
        if (decoder := given.decoder) is None:
            decoder = make_decoder(settings)
        else:
            validate.check_decoder(decoder, settings)
            settings = settings.model_copy(update={"own_decoder": True})
        _check_that_they_fit(settings, latent_prior, decoder)

        regression = Regression(settings, decoder) if settings.covariates else None
        if (sample := given.sample) is not None:
            likelihood.init_from_data(sample.values)
            if regression is not None and sample.covariates is not None:
                signal = likelihood.linearised(sample.values)[0]
                regression.init_from_data(sample.covariates, signal / usual_scale(scale, settings))

        generative = Generative(scale, latent_prior, decoder, likelihood, regression)
        if given.encoder is None:
            encoder = named(ENCODERS, settings.encoder, "encoder")(settings, generative)
        else:
            encoder = UserEncoder(settings, generative, given.encoder, validate.count_features(given.encoder, settings))
        if sample is not None and isinstance(encoder, MeanFieldEncoder) and encoder.contrast:
            encoder.contrast.init_from_data(sample.values, likelihood)
    return settings, generative, encoder


def usual_scale(scale: Scale, settings: Architecture, level: float = USUAL_SCALE_LEVEL) -> float:
    """The s of an ordinary observation, which relates its signal to f(z). A gain is not part of the signal."""
    if scale.prior is None or settings.has_gain:
        return 1.0
    return prior_quantiles(scale.prior.at_medians(), [level])[0]


def as_likelihood(module: nn.Module, settings: Architecture) -> Likelihood:
    """Any likelihood module, with the methods of `Likelihood`."""
    return module if isinstance(module, Likelihood) else likelihoods.UserLikelihood(module, settings)


def has_sigma(likelihood: str) -> bool:
    return likelihood != USER_MODULE and getattr(named(LIKELIHOODS, likelihood, "likelihood"), "has_sigma", False)


def named(table: Mapping[str, Entry], name: str, kind: str) -> Entry:
    if name not in table:
        raise UsageError(f"Unknown {kind} {name!r}. Choose from {', '.join(table)}.")
    return table[name]


def _with_priors(settings: Architecture, given: GivenParts) -> tuple[Architecture, Prior | None, Prior]:
    """A prior that was chosen brings the guide family that suits it, unless a family was chosen too."""
    scale, updates = None, dict[str, Any]()
    if (named_prior := settings.scale_prior) is not None:
        if is_chosen := given.scale_prior is not None:
            settings = settings.model_copy(update={"learns_named_scale": False})
        scale = as_part(given.scale_prior if is_chosen else named_prior.create(), settings.learns("s"))
        check_prior(scale.at_medians(), "scale", settings.scales)
        suited = families.scale_family_for(scale.at_medians()) if is_chosen else settings.scale_guide
        updates |= {"scale_guide": given.scale_guide or suited}
        updates |= {"scale_prior": scale.spec} if is_chosen else {}
    elif given.scale_prior is not None or given.scale_guide is not None:
        raise UsageError(f"{settings.model} has no scale. To give it a scale prior, start from a gamma- model.")

    is_chosen = given.latent_prior is not None
    latent = as_part(given.latent_prior if is_chosen else settings.latent_prior.create(), settings.learns("z"))
    check_prior(latent.at_medians(), "latent", settings.units)
    if is_chosen:
        suited = families.TILTED if _can_tilt(settings, latent) else families.latent_family_for(latent.at_medians())
        updates |= {"latent_prior": latent.spec, "latent_guide": given.latent_guide or suited}
    return settings.model_copy(update=updates), scale, latent


def _can_tilt(settings: Architecture, latent_prior: Prior) -> bool:
    is_laplace = not isinstance(latent_prior, ModulePrior) and type(latent_prior()) is dist.Laplace
    return settings.encoder in ("conditional", "wiener") and is_laplace


def _check_that_they_fit(settings: Architecture, latent_prior: Prior, decoder: nn.Module) -> None:
    is_linear = isinstance(decoder, LinearDecoder)
    if settings.encoder == "conditional" and (not is_linear or settings.has_gain):
        raise UsageError(
            "The conditional encoder needs a linear decoder of ours, and s as a contrast. "
            'Build the model with encoder="mean-field".'
        )
    if settings.scales > 1 and (not is_linear or settings.has_gain):
        raise UsageError("Several scales need our linear decoder, and cannot be gains. Use --network dense.")
    if settings.encoder == "wiener" and (settings.covariates or prior_centre(latent_prior.at_medians()).any()):
        raise UsageError("The wiener encoder needs a prior that is centred on 0, and takes no covariates.")
    if settings.scale_count:
        named(families.SCALE_FAMILIES, str(settings.scale_guide), "scale guide")
    named({**families.LATENT_FAMILIES, families.TILTED: None}, settings.latent_guide, "latent guide")
    if settings.latent_guide == families.TILTED and not _can_tilt(settings, latent_prior):
        raise UsageError(f"The guide {families.TILTED} needs a Laplace prior and the conditional encoder.")
