"""The tables of named parts, and `make_parts`: the one way in which a part gets into a model."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.devices import seeded
from pyro_eavae.distributions.summaries import check_latent_prior, check_scale_prior, prior_centre, prior_quantiles
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.models import likelihoods
from pyro_eavae.models.column_noise import ColumnNoise
from pyro_eavae.models.config import FIRST_SIGMA, USER_MODULE, Architecture
from pyro_eavae.models.decoders import ConvDecoder, LinearDecoder, Regression, takes_covariates
from pyro_eavae.models.guides import families
from pyro_eavae.models.guides.conditional import ConditionalEncoder
from pyro_eavae.models.guides.encoder import Encoder, Generative
from pyro_eavae.models.guides.factor import FactorEncoder
from pyro_eavae.models.guides.mean_field import ConvEncoder, DenseEncoder, MeanFieldEncoder, OwnEncoder
from pyro_eavae.models.guides.wiener import OrthogonalDecoder, WienerEncoder
from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.params import make_self_contained
from pyro_eavae.models.prior_parts import ModulePrior, Prior, Scale, as_part
from pyro_eavae.models.structured_images import StructuredImages
from pyro_eavae.observations import Observations

Entry = TypeVar("Entry")
TRIAL_BATCH = 7  # no image has this many channels or so few rows, so a mixed-up dimension shows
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


def make_parts(settings: Architecture, given: GivenParts) -> tuple[Architecture, Generative, Encoder]:
    """Check the chosen parts, write them into the settings, and make the remaining parts to suit them."""
    with seeded(given.seed):
        settings, scale_prior, latent_prior = _with_priors(settings, given)
    with seeded(given.seed), torch.no_grad():
        scale = Scale(scale_prior, settings.scale_count, settings.units)

        if given.likelihood is None:
            likelihood = named(LIKELIHOODS, settings.likelihood, "likelihood")(settings)
        else:
            _check_likelihood(given.likelihood, settings)
            without_sigma = {"likelihood": USER_MODULE, "sigma": FIRST_SIGMA, "learn_sigma": False}
            settings = settings.model_copy(update=without_sigma)
            likelihood = as_likelihood(given.likelihood, settings)

        make_decoder = named(DECODERS, settings.network, "network")
        if (decoder := given.decoder) is None:
            decoder = make_decoder(settings)
        else:
            _check_decoder(decoder, settings)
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
            encoder = OwnEncoder(settings, generative, given.encoder, _count_features(given.encoder, settings))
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
        check_scale_prior(scale.at_medians(), settings.scales)
        suited = families.scale_family_for(scale.at_medians()) if is_chosen else settings.scale_guide
        updates |= {"scale_guide": given.scale_guide or suited}
        updates |= {"scale_prior": scale.spec} if is_chosen else {}
    elif given.scale_prior is not None or given.scale_guide is not None:
        raise UsageError(f"{settings.model} has no scale. To give it a scale prior, start from a gamma- model.")

    is_chosen = given.latent_prior is not None
    latent = as_part(given.latent_prior if is_chosen else settings.latent_prior.create(), settings.learns("z"))
    check_latent_prior(latent.at_medians(), settings.units)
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


# A user's modules are tried as soon as they are given, so that the error can say what was expected of them.


def _check_decoder(decoder: Any, settings: Architecture) -> None:
    expected = f"The decoder must map z (N, {settings.units}) to {describe_batch(settings.shape)}"
    if settings.scale_count:
        expected += f", since latents={settings.latents} counts the scale"
    _try(decoder, (settings.units,), settings, expected, lambda output: output.shape[1:] == settings.shape)


def _check_likelihood(likelihood: Any, settings: Architecture) -> None:
    expected = (
        f"The likelihood must map a signal, shaped as {describe_batch(settings.shape)}, to a Distribution of single "
        "pixels or values, with that batch shape and no to_event"
    )
    _try(likelihood, settings.shape, settings, expected, lambda found: found.batch_shape[1:] == settings.shape)


def _count_features(encoder: Any, settings: Architecture) -> int:
    expected = f"The encoder must map {describe_batch(settings.shape)} to features (N, F)"
    return _try(encoder, settings.shape, settings, expected, lambda features: features.dim() == 2).shape[1]


def _try(module: Any, shape: tuple[int, ...], settings: Architecture, expected: str, is_right: Callable) -> Any:
    if not isinstance(module, nn.Module):
        raise UsageError(f"{expected}, and be an instance of nn.Module. This is {module!r:.60}.")
    example = [torch.zeros(TRIAL_BATCH, *shape)]
    if settings.covariates and takes_covariates(module):
        classes, numbers = torch.zeros(TRIAL_BATCH).long(), torch.zeros(TRIAL_BATCH, settings.covariates)
        example.append(classes if settings.has_classes else numbers)
    try:
        with evaluating(module), seeded(0), torch.no_grad(), poutine.block():
            make_self_contained(module.float(), *example)  # it was float64 if that was the default when it was made
            result = module(*example)
    except Exception as error:  # a user's code can fail in any way
        raise UsageError(f"{expected}. For N = {TRIAL_BATCH} it failed: {error}") from error
    with contextlib.suppress(AttributeError, TypeError):  # a result of another kind
        rows = result.batch_shape[:1] if isinstance(result, Distribution) else result.shape[:1]
        if rows == (TRIAL_BATCH,) and is_right(result) and not getattr(result, "event_shape", ()):
            return result
    raise UsageError(f"{expected}. For N = {TRIAL_BATCH} it gave {_in_words(result)}.")


def describe_batch(shape: tuple[int, ...]) -> str:
    return f"{'vectors' if len(shape) == 1 else 'images'} (N, {', '.join(map(str, shape))})"


def _in_words(result: Any) -> str:
    if isinstance(result, Distribution):
        return f"batch shape {tuple(result.batch_shape)} and event shape {tuple(result.event_shape)}"
    return f"a tensor {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
