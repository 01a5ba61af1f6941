"""The tables of named parts, and how settings and a user's modules become the parts of a model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import pyro.distributions as dist
from torch import nn

from pyro_eavae.errors import UsageError
from pyro_eavae.models.architecture import OWN, Architecture
from pyro_eavae.models.conditional import ConditionalEncoder
from pyro_eavae.models.cosines import OrthogonalDecoder
from pyro_eavae.models.decoders import ConvDecoder, LinearDecoder
from pyro_eavae.models.encoders import ConvEncoder, DenseEncoder, Encoder, Generative, OwnEncoder
from pyro_eavae.models.families import LATENT_FAMILIES, SCALE_FAMILIES, TILTED
from pyro_eavae.models.likelihoods import (
    BernoulliPixels,
    LaplacePixels,
    Likelihood,
    NormalPixels,
    OwnLikelihood,
    StudentPixels,
)
from pyro_eavae.models.part_checks import check_decoder, check_likelihood, count_features
from pyro_eavae.models.poisson import PoissonPixels
from pyro_eavae.models.prior_parts import ModulePrior, Prior, PriorLike, as_part
from pyro_eavae.models.scales import Scale, make_scale
from pyro_eavae.models.wiener import WienerEncoder

Entry = TypeVar("Entry")


def _mean_field(settings: Architecture, generative: Generative) -> Encoder:
    return (ConvEncoder if settings.network == "conv" else DenseEncoder)(settings, generative)


LIKELIHOODS: dict[str, type[Likelihood]] = {
    "normal": NormalPixels,
    "bernoulli": BernoulliPixels,
    "student-t": StudentPixels,
    "laplace": LaplacePixels,
    "poisson": PoissonPixels,
}
DECODERS: dict[str, Callable[[Architecture], nn.Module]] = {
    "dense": lambda settings: LinearDecoder(settings.units, settings.shape),
    "conv": lambda settings: ConvDecoder(settings.units, settings.shape, settings.hidden),
    "orthogonal": lambda settings: OrthogonalDecoder(settings.units, settings.shape),
}
ENCODERS: dict[str, Callable[[Architecture, Generative], Encoder]] = {
    "conditional": ConditionalEncoder,
    "mean-field": _mean_field,
    "wiener": WienerEncoder,
}


class Parts(NamedTuple):
    scale: Scale
    latent_prior: Prior
    decoder: nn.Module
    likelihood: nn.Module
    encoder: Encoder


def make_parts(
    settings: Architecture,
    scale_prior: PriorLike | None,
    latent_prior: PriorLike,
    *,
    likelihood: nn.Module | None = None,
    decoder: nn.Module | None = None,
    features: nn.Module | None = None,
) -> Parts:
    """Each part is the module that is given, once its shapes are checked, or else the one that the settings name."""
    scale_part = None if scale_prior is None else as_part(scale_prior, settings.learns("s"))
    scale = make_scale(scale_part, settings.scales, settings.units)
    latent_part = as_part(latent_prior, settings.learns("z"))

    if likelihood is None:
        likelihood = named(LIKELIHOODS, settings.likelihood, "likelihood").from_settings(settings)
    else:
        check_likelihood(likelihood, settings.shape)
    make_decoder = named(DECODERS, settings.network, "network")
    if decoder is None:
        decoder = make_decoder(settings)
    else:
        check_decoder(decoder, settings)
    check_that_they_fit(settings, latent_part, decoder)

    generative = Generative(scale, latent_part, decoder, answering(likelihood, settings.shape))
    if features is None:
        encoder = named(ENCODERS, settings.encoder, "encoder")(settings, generative)
    else:
        encoder = OwnEncoder(settings, generative, features, count_features(features, settings.shape))
    return Parts(scale, latent_part, decoder, likelihood, encoder)


def answering(likelihood: nn.Module, shape: tuple[int, ...]) -> Likelihood:
    """Any likelihood module, as one that answers the questions of `Likelihood`."""
    if not isinstance(likelihood, Likelihood):
        return OwnLikelihood(likelihood, shape)
    likelihood.shape = shape
    return likelihood


def named(table: Mapping[str, Entry], name: str, kind: str) -> Entry:
    if name not in table:
        raise UsageError(f"Unknown {kind} {name!r}. Choose from {', '.join(table)}.")
    return table[name]


def has_sigma(likelihood: str) -> bool:
    return likelihood != OWN and named(LIKELIHOODS, likelihood, "likelihood").has_sigma


def can_tilt(encoder: str, latent_prior: Prior) -> bool:
    """Whether the guide can be the prior times the conditional encoder's message."""
    is_laplace = not isinstance(latent_prior, ModulePrior) and type(latent_prior()) is dist.Laplace
    return encoder in ("conditional", "wiener") and is_laplace


def check_that_they_fit(settings: Architecture, latent_prior: Prior, decoder: nn.Module) -> None:
    is_linear = isinstance(decoder, LinearDecoder)
    if settings.encoder == "conditional" and not is_linear:
        raise UsageError("The conditional encoder needs a linear decoder of ours. Use --network dense, or mean-field.")
    if settings.scales > 1 and not is_linear:
        raise UsageError("Several scales need our linear decoder. Use --network dense.")
    if settings.scale_count:
        named(SCALE_FAMILIES, str(settings.scale_guide), "scale guide")
    named({**LATENT_FAMILIES, TILTED: None}, settings.latent_guide, "latent guide")
    if settings.latent_guide == TILTED and not can_tilt(settings.encoder, latent_prior):
        raise UsageError(f"The guide {TILTED} needs a Laplace prior and the conditional encoder.")
