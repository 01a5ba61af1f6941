"""`build`: a name, a recipe and the user's choices, made into a model."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyro_eavae.batching import batches, chunk_size, subsample, subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.models.column_noise import FIRST_NOISE_SHARE
from pyro_eavae.models.config import MOST_COVARIATES, USER_MODULE, Architecture, is_gain
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.guides.families import scale_family_for
from pyro_eavae.models.parts import GivenParts, has_sigma
from pyro_eavae.models.prior_parts import PriorLike
from pyro_eavae.models.priors import LATENT_PRIORS, SCALE_PRIORS, PriorSpec, split_name
from pyro_eavae.models.validate import try_program
from pyro_eavae.observations import Observations
from pyro_eavae.schema import listed
from pyro_eavae.settings import given
from pyro_eavae.training.presets import Recipe, choose_recipe

FROM_THE_RECIPE = "latents", "network", "encoder", "hidden", "scale_branch", "tempers_scale", "likelihood", "background"
SAMPLED_IMAGES, MOST_SAMPLED_ROWS = 256, 20_000
# The training values that a column needs for each of its weights. With 3, its 90% intervals held 0.88 of new values.
VALUES_PER_WEIGHT = 3
MID_GREY = 0.5
LARGEST_PIXEL_SIZE = 20  # their root mean square
MOST_LATENTS_ANYWAY, MOST_LATENTS_PER_VALUE = 4096, 2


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
    """Make an untrained model that suits the data. The preset chooses whatever is left as None.

    Parameters
    ----------
    model : str
        `<scale>-<latent>`, such as `gamma-laplace`. The scale is `gamma`, `lognormal`, `softlaplace`, or `vae` for a
        plain VAE. The latent is `laplace` or `normal`.
    data : Data
        It gives the shape of an observation, any covariates, and the preset's defaults.
    scale_prior, latent_prior : Distribution or nn.Module, optional
        In place of the named priors: a Pyro distribution, or a module whose `forward()` returns one.
    learn_prior : {"s", "z", "both"}, optional
        Fit the parameters of these priors too. Vectors fit those of the named prior of s anyway, under
        `negative-binomial`, or under `structured` with the conditional encoder.
    likelihood : str or nn.Module, optional
        `structured`, which is the default for vectors and for your own images; `normal`, `laplace` or `student-t`,
        which are white noise of one σ; `bernoulli`; or for counts `negative-binomial`, `poisson` or `poisson-gain`. Or
        a module from the signal s · f(z), shaped as a batch, to the distribution of its single values.
    decoder : nn.Module, optional
        Your own f, from z (N, units) to a batch. It is given the covariates if it has an argument `covariates`.
    encoder : str or nn.Module, optional
        `conditional` or `mean-field`. Or a module from a batch to features (N, F), to which heads for s and z are
        added. It is given the covariates if it has an argument `covariates`.
    model_class : type, default EAVAE
        A subclass of `EAVAE` with methods of its own.
    latents : int, optional
        The paper's D. It counts the scale, so an EA-VAE has `latents` − 1 units of z.
    scales : int, default 1
        The number of scale latents. Several need a linear decoder.
    network : {"dense", "conv"}, optional
        A linear decoder with a dense encoder, or convolutional networks.
    hidden : tuple of int, optional
        The widths of the encoder's layers, or their numbers of channels.
    scale_branch : bool, optional
        Infer s from a branch off a mean-field encoder's first layer, and not from its last.
    reads_contrast : bool, optional
        Give a mean-field encoder divisive normalisation. It is on for your own images, and for counts.
    sigma : float, optional
        The sd of white noise, in the data's units. This or `learn_sigma` chooses `normal` in place of `structured`.
    learn_sigma : bool, optional
        By default σ is learned only if neither you nor the preset gives it.
    background : float, optional
        What s = 0 draws. The default is 0.5 for whole images, 0 for patches, and each column's centre for vectors.
    scale_guide : {"gamma", "gamma-fixed", "lognormal", "softlaplace"}, optional
        The family of q(s | x). By default it suits the prior.
    latent_guide : {"tilted-laplace", "laplace", "normal"}, optional
        The family of q(z | s, x). By default it suits the prior.
    preset : {"quick", "long", "paper", "full"}, default "quick"
        The defaults of the model and of its training.
    twin_of : str, optional
        The EA-VAE whose settings a plain VAE takes.
    seed : int, default 0
        It fixes the first weights.

    Returns
    -------
    EAVAE

    Raises
    ------
    UsageError
        If a name is unknown, or a part does not fit. The message says what was expected.

    Examples
    --------
    >>> import pyro.distributions as dist
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> vae = ea.build("gamma-laplace", data, scale_prior=dist.Exponential(1.0), latents=17)
    >>> vae.architecture.units
    16
    """
    arguments = dict(locals())
    scale_name, latent_name = split_name(model)
    _check_call(model, twin_of, seed, model_class)
    user_likelihood, user_encoder = (None if isinstance(part, str) else part for part in (likelihood, encoder))
    has_gain = isinstance(likelihood, str) and is_gain(likelihood, data.shape)
    encoder_name = USER_MODULE if user_encoder is not None else encoder
    if encoder is None and (decoder is not None or has_gain):
        encoder_name = "mean-field"  # the conditional one needs x to be linear in z
    if network is None and (scales or 1) > 1:
        network = "dense"
    recipe = choose_recipe(data, preset, model, twin_of, network, encoder_name)  # type: ignore[arg-type]
    if recipe.get("caveat"):
        warn(recipe["caveat"])
    if user_encoder is not None:
        recipe["scale_branch"] = False

    is_of_vectors = len(data.shape) == 1
    # Only white noise has one σ, and for images one background.
    has_background = background is not None and not is_of_vectors
    if recipe["likelihood"] == "structured" and (sigma is not None or learn_sigma is not None or has_background):
        recipe["likelihood"] = "normal"
    recipe["background"] = {"images": MID_GREY, "vectors": None}.get(data.preparation.kind, 0.0)
    recipe["reads_contrast"] = bool(recipe.get("fading")) or has_gain
    likelihood_name = USER_MODULE if user_likelihood is not None else likelihood
    recipe |= given({"encoder": encoder_name, "likelihood": likelihood_name, "reads_contrast": reads_contrast})
    recipe |= given({"latents": latents, "hidden": hidden, "scale_branch": scale_branch, "background": background})

    is_structured = recipe["likelihood"] == "structured"
    named_scale_prior = SCALE_PRIORS[scale_name]
    named_latent_prior = recipe.get("latent_prior") or LATENT_PRIORS[latent_name]
    has_one_scale = named_scale_prior is not None and (scales or 1) == 1
    can_read_contrast = has_one_scale and recipe["encoder"] in ("mean-field", USER_MODULE)
    if reads_contrast and not can_read_contrast:
        raise UsageError("reads_contrast needs a mean-field encoder, and a model with one scale.")
    # While new networks draw worse than nothing, a learned prior would take s to 0 for good. These infer s at once.
    starts_near_s = (is_structured and recipe["encoder"] == "conditional") or likelihood == "negative-binomial"
    sample = _training_sample(data)
    architecture = Architecture.checked(
        **{name: recipe.get(name) for name in FROM_THE_RECIPE},
        **_covariate_settings(data),
        **_noise_settings(recipe, sigma, learn_sigma, sample.values),
        model=f"{scale_name}-{latent_name}",
        preset=preset,
        twin_of=twin_of,
        shape=data.shape,
        data_schema=data.schema,
        has_missing=data.has_missing,
        scales=scales,
        is_smooth=is_structured and not is_of_vectors,
        reads_contrast=can_read_contrast and recipe["reads_contrast"],
        # The named priors and their guides. `make_parts` replaces them by any that were chosen.
        scale_prior=named_scale_prior and PriorSpec.of(named_scale_prior),
        scale_guide=named_scale_prior and (recipe.get("scale_guide") or scale_family_for(named_scale_prior)),
        latent_prior=PriorSpec.of(named_latent_prior),
        latent_guide=latent_name,
        learn_prior=learn_prior,
        learns_named_scale=is_of_vectors and has_one_scale and starts_near_s,
    )
    if architecture.latents > (most := max(MOST_LATENTS_ANYWAY, MOST_LATENTS_PER_VALUE * math.prod(data.shape))):
        raise UsageError(f"latents: the limit for data {data.shape} is {most:,} (got {architecture.latents:,}).")

    _refuse_rare_columns(data, VALUES_PER_WEIGHT * architecture.weights_per_column)
    latent_prior = named_latent_prior if latent_prior is None else latent_prior
    parts = scale_prior, latent_prior, user_likelihood, decoder, user_encoder
    with seeded(seed, 1):  # for any layers of a subclass's own
        vae = model_class(architecture, GivenParts(*parts, scale_guide, latent_guide, seed, sample))
    vae.training_size = len(data.train)
    if background is not None and user_likelihood is None and _has_other_background(vae, background):
        raise UsageError(f"The {recipe['likelihood']} likelihood sets its own background. Use --likelihood normal.")
    try_program(vae, sample)
    if likelihood is None and is_structured and not is_of_vectors and vae.queries.replaces_likelihood:
        # Structured noise explains an image's overall brightness, so the mean of `x_given` leaves that out. A subclass
        # that puts other noise around this mean would lose the brightness.
        arguments["likelihood"] = "normal"
        return build(**arguments)
    return vae


def _has_other_background(vae: EAVAE, background: float) -> bool:
    return bool(torch.as_tensor(vae.parts.likelihood.background).ne(background).any())


def _training_sample(data: Data) -> Observations:
    """What a model sets its buffers from. Medians, baselines and regressions need more rows than a contrast does."""
    count = SAMPLED_IMAGES
    if len(data.shape) == 1 or data.covariates:
        count = max(count, chunk_size(math.prod(data.shape), most=MOST_SAMPLED_ROWS))
    sample = data.observations("train", subsample_rows(len(data.train), count)).to(torch.device("cpu"))
    values = sample.values if sample.mask is None else _hot_deck(sample.values, sample.mask)
    if sample.mask is not None and data.columns and not (is_seen := sample.mask.any(0)).all():
        values[:, ~is_seen] = _rare_columns(data, (~is_seen).nonzero()[:, 0], len(values))
    return Observations(values.nan_to_num(0, 0, 0), None, sample.covariates)  # `fit` will name any infinite value


def _rare_columns(data: Data, columns: Tensor, count: int) -> Tensor:
    """`count` values for each of some columns that a sample has missed, from the whole training split."""
    whole = torch.cat([batch[:, columns] for batch in batches(data.train)])
    return subsample(_hot_deck(whole, ~whole.isnan()), count)


def _refuse_rare_columns(data: Data, fewest: int) -> None:
    """The decoder would overfit the few values of a mostly empty column, and give it far too narrow error bars."""
    fewest = min(fewest, math.ceil(len(data.train) / 2))
    if rare := [name for name, count in zip(data.columns, data.value_counts.tolist()) if count < fewest]:
        raise UsageError(
            f"A column needs {fewest:,} values in the training rows, and these have fewer: {listed(rare)}. Leave them "
            "out with --ignore, or lower --latents."
        )


def _hot_deck(x: Tensor, seen: Tensor) -> Tensor:
    """Fill each dimension's holes with its seen values in turn, which keeps its distribution."""
    seen_first = (~seen).argsort(dim=0, stable=True)
    return x.where(seen, x.gather(0, seen_first.gather(0, (~seen).cumsum(0) % seen.sum(0).clamp(min=1))))


def _check_call(model: str, twin_of: str | None, seed: int, model_class: Any) -> None:
    scale, latent = split_name(model)
    if twin_of:
        other_scale, other_latent = split_name(twin_of)
        if scale != "vae" or other_scale == "vae" or other_latent != latent:
            raise UsageError(f"{model} cannot be the twin of {twin_of}: a twin is a vae- model with the same latent.")
    if not 0 <= seed < 2**32:
        raise UsageError(f"seed: it must be from 0 to 2³² − 1 (got {seed}).")
    if not (isinstance(model_class, type) and issubclass(model_class, EAVAE)):
        raise UsageError(f"model_class must be a subclass of EAVAE, and this is {model_class!r:.60}.")


def _covariate_settings(data: Data) -> dict[str, Any]:
    if not data.covariates:
        return {}
    train = data.covariates["train"]
    if train.is_floating_point():
        return {"covariates": train.shape[1]}
    held_out = torch.cat([data.covariates["val"], data.covariates["test"]])
    if len(unseen := held_out[~torch.isin(held_out, train)]):
        raise UsageError(f"The class {int(unseen[0])} is held out and never trained on, so its effect is unknown.")
    absent = sorted(set(range(min(int(train.max()), MOST_COVARIATES))) - set(train.tolist()))
    return {"covariates": int(train.max()) + 1, "has_classes": True, "absent_classes": absent}


def _noise_settings(recipe: Recipe, sigma: float | None, learn: bool | None, x: Tensor) -> dict[str, Any]:
    """A σ that the user or the recipe gives is fixed, and one that is unknown is learned, unless `learn` says."""
    likelihood = recipe["likelihood"]
    fixes_what_is_learned = learn is False and likelihood == "structured"
    if not has_sigma(likelihood) and (sigma is not None or learn or fixes_what_is_learned):
        raise UsageError(f"The {likelihood} likelihood has no σ to give or to learn. Use --likelihood normal.")
    if has_sigma(likelihood) and (sigma is not None or recipe.get("sigma")):
        return {"sigma": recipe["sigma"] if sigma is None else sigma, "learn_sigma": bool(learn)}
    x = x.double()
    if x.dim() == 2:  # vectors come in any units
        sigma = float(f"{FIRST_NOISE_SHARE * x.var(0, correction=0).mean().sqrt():.2g}") or None
    elif (has_sigma(likelihood) or likelihood == "structured") and x.square().mean().sqrt() > LARGEST_PIXEL_SIZE:
        raise UsageError(
            f"The pixels run up to {float(x.abs().max()):.3g}, and the networks and σ start out for values near 1. "
            "Scale the images to the range 0 to 1, or use the Poisson likelihood for counts."
        )
    return {"sigma": sigma, "learn_sigma": learn is None or learn} if has_sigma(likelihood) else {}
