"""`build`: a name, a recipe and the user's choices, made into a model."""

import inspect
import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.images import spread
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.models.architecture import OWN, Architecture
from pyro_eavae.models.families import TILTED, latent_family_for, scale_family_for
from pyro_eavae.models.parts import can_tilt, has_sigma, make_parts
from pyro_eavae.models.prior_facts import check_latent_prior, check_scale_prior
from pyro_eavae.models.prior_parts import Prior, PriorLike, as_part
from pyro_eavae.models.priors import LATENT_PRIORS, SCALE_PRIORS, split_name
from pyro_eavae.models.program_checks import check_program, complete, sampled_kl_sites
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.settings import explaining_unknown_options, first_given
from pyro_eavae.training.presets import Recipe, Request, choose_recipe

SAMPLED_IMAGES, TRIAL_IMAGES = 256, 3
MID_GREY = 0.5
MOST_LATENTS_ANYWAY, MOST_LATENTS_PER_PIXEL = 4096, 2


@explaining_unknown_options
def build(
    model: str,
    data: Data,
    *,
    scale_prior: PriorLike | None = None,
    latent_prior: PriorLike | None = None,
    learn_prior: Literal["s", "z", "both"] | None = None,
    likelihood: str | nn.Module | None = None,
    decoder: nn.Module | None = None,
    encoder: str | nn.Module | None = None,
    model_class: type[EAVAE] = EAVAE,
    latents: int | None = None,
    scales: int | None = None,
    network: str | None = None,
    hidden: tuple[int, ...] | None = None,
    scale_branch: bool | None = None,
    reads_contrast: bool | None = None,
    sigma: float | None = None,
    learn_sigma: bool | None = None,
    background: float | None = None,
    scale_guide: str | None = None,
    latent_guide: str | None = None,
    preset: str = "quick",
    twin_of: str | None = None,
    seed: int = 0,
) -> EAVAE:
    """An untrained model, such as `gamma-laplace`, that suits the data. The preset chooses whatever is left as None.

    Your own parts, whose weights train with the rest:

    - `scale_prior`, `latent_prior`: a Pyro distribution, or a module whose `forward()` returns one. `learn_prior`
      fits the parameters of a distribution.
    - `likelihood`: a name, or a module from the signal (..., C, H, W) to a distribution of single pixels.
    - `decoder`: a module from z (N, units) to (N, C, H, W). `latents` counts the scale, so units = latents − 1.
    - `encoder`: a name, or a module from images (N, C, H, W) to features (N, F).
    - `model_class`: a subclass of `EAVAE` with its own `model` and `guide`.

    `reads_contrast=False` leaves out the divisive normalisation that a mean-field encoder has for your own images.
    `twin_of` names the EA-VAE whose settings a plain VAE takes. `seed` fixes the first weights.
    """
    scale_name, latent_name = split_name(model)
    _check_call(model, twin_of, seed, model_class, asks_for_a_scale=scale_prior is not None or scale_guide is not None)
    own_likelihood, own_encoder = (None if isinstance(part, str) else part for part in (likelihood, encoder))
    encoder_name = OWN if own_encoder is not None else encoder
    if decoder is not None and encoder is None:
        encoder_name = "mean-field"  # the conditional one reads our linear decoder's filters
    if network is None and (scales or 1) > 1:
        network = "dense"
    recipe = choose_recipe(Request(preset, model, twin_of, network, encoder_name), data)  # type: ignore[arg-type]
    if recipe.caveat:
        warn(recipe.caveat)
    encoder_name = first_given(encoder_name, recipe.encoder)
    likelihood_name = OWN if own_likelihood is not None else first_given(likelihood, recipe.likelihood)

    with seeded(seed):
        usual_scale_guide = recipe.scale_guide if scale_prior is None else None
        scale = _prior_part(first_given(scale_prior, SCALE_PRIORS[scale_name]), "s", learn_prior)
        latent = _prior_part(
            first_given(latent_prior, recipe.latent_prior, LATENT_PRIORS[latent_name]), "z", learn_prior
        )
    assert latent is not None
    can_read_contrast = encoder_name in ("mean-field", OWN) and scale is not None and (scales or 1) == 1
    if reads_contrast and not can_read_contrast:
        raise UsageError("reads_contrast needs a mean-field encoder, and a model with one scale.")
    architecture = Architecture.checked(
        model=f"{scale_name}-{latent_name}",
        preset=preset,
        twin_of=twin_of,
        shape=data.shape,
        latents=first_given(latents, recipe.latents),
        scales=scales,
        network=recipe.network,
        own_decoder=decoder is not None,
        encoder=encoder_name,
        hidden=first_given(hidden, recipe.hidden),
        scale_branch=first_given(scale_branch, recipe.scale_branch and own_encoder is None),
        tempers_scale=recipe.tempers_scale,
        reads_contrast=can_read_contrast and first_given(reads_contrast, recipe.fading > 0),
        likelihood=likelihood_name,
        **_noise_settings(likelihood_name, sigma, learn_sigma, recipe),
        background=first_given(background, MID_GREY if data.preparation.kind == "images" else 0.0),
        scale_prior=scale and scale.spec,
        latent_prior=latent.spec,
        learn_prior=learn_prior,
        scale_guide=scale and first_given(scale_guide, usual_scale_guide, scale_family_for(scale.typical())),
        latent_guide=TILTED,  # until the prior has been checked
    )
    if architecture.latents > (most := max(MOST_LATENTS_ANYWAY, MOST_LATENTS_PER_PIXEL * math.prod(data.shape))):
        raise UsageError(f"latents: the limit for images {data.shape} is {most:,} (got {architecture.latents:,}).")
    if scale:
        check_scale_prior(scale.typical(), architecture.scales)
    check_latent_prior(latent.typical(), architecture.units)
    usual_latent_guide = TILTED if can_tilt(encoder_name, latent) else latent_family_for(latent.typical())
    architecture = architecture.model_copy(update={"latent_guide": first_given(latent_guide, usual_latent_guide)})

    sample = spread(data.train, SAMPLED_IMAGES)
    with seeded(seed):
        parts = make_parts(
            architecture, scale, latent, likelihood=own_likelihood, decoder=decoder, features=own_encoder
        )
        vae = model_class(architecture, scale, latent, parts)
        vae.training_size, vae.preparation = len(data.train), data.preparation
        with torch.no_grad():
            vae.pixels.adapt(sample)
            vae.encoder.adapt(sample)
        _try_out(vae, sample[:TRIAL_IMAGES])
    return vae


def _check_call(model: str, twin_of: str | None, seed: int, model_class: Any, asks_for_a_scale: bool) -> None:
    scale, latent = split_name(model)
    if twin_of:
        other_scale, other_latent = split_name(twin_of)
        if scale != "vae" or other_scale == "vae" or other_latent != latent:
            raise UsageError(
                f"{model} cannot be the twin of {twin_of}: a twin is the vae- model with an EA-VAE's latent."
            )
    if scale == "vae" and asks_for_a_scale:
        raise UsageError(f"{model} has no scale. To give it a scale prior, start from gamma-{latent}.")
    if not 0 <= seed < 2**32:
        raise UsageError(f"seed: it must be from 0 to 2³² − 1 (got {seed}).")
    if not (isinstance(model_class, type) and issubclass(model_class, EAVAE)):
        raise UsageError(f"model_class must be a subclass of EAVAE, and this is {model_class!r:.60}.")
    try:
        inspect.signature(model_class).bind("architecture", "scale_prior", "latent_prior", "parts")
    except TypeError:
        raise UsageError(f"{model_class.__name__}.__init__ must take *args, and pass them on to EAVAE's.") from None


def _prior_part(prior: PriorLike | None, site: str, learn_prior: str | None) -> Prior | None:
    return None if prior is None else as_part(prior, learn=learn_prior in (site, "both"))


def _noise_settings(likelihood: str, sigma: float | None, learn: bool | None, recipe: Recipe) -> dict[str, Any]:
    """A σ that the user or the recipe gives is fixed, and one that is unknown is learned, unless `learn` says."""
    if not has_sigma(likelihood):
        if sigma is not None or learn:
            raise UsageError(f"The {likelihood} likelihood has no σ to give or to learn. Use --likelihood normal.")
        return {}
    sigma = first_given(sigma, recipe.sigma)
    return {"sigma": sigma, "learn_sigma": first_given(learn, sigma is None)}


def _try_out(vae: EAVAE, x: Tensor) -> None:
    """Bad pixels are left for `fit` to name."""
    x = x.nan_to_num(0, 0, 0)
    complete(vae, x)
    if vae.has_own_code:
        check_program(vae, x)
    if sampled := sampled_kl_sites(vae, x):
        warn(f"The KL of {' and '.join(sampled)} has no closed form for this prior and guide, so it is sampled.")
