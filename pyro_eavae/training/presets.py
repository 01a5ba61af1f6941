"""The presets: a recipe of default settings for each kind of data. An EA-VAE and its plain twin get the same one.

`quick` and `full` are our own recipes, `paper` is the paper's table, and `long` is the paper's kind of model at a size
that two cores can train.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import pyro.distributions as dist
from torch.distributions import Distribution

from pyro_eavae.data.dataset import AUGMENTATION_NOISE, Data
from pyro_eavae.errors import UsageError
from pyro_eavae.models.priors import split_name
from pyro_eavae.training.plan import Anneal

PRESETS = ("quick", "long", "paper", "full")
PATCH_OPTIONS = {
    "long": {"size": 10},  # from random weights, filters form several times sooner than at 12×12
    "paper": {"size": 40, "patch_count": 640_000},
    "full": {"size": 40, "patch_count": 400_000},
}


@dataclass(frozen=True)
class Recipe:
    """The defaults of a model and of its training. A `sigma` of None is unknown, and so is learned."""

    latents: int = 16
    batch_size: int = 128
    learning_rate: float = 2e-3
    steps: int | None = None
    epochs: int | None = None
    likelihood: str = "normal"
    sigma: float | None = None
    network: str = "conv"
    encoder: str = "mean-field"
    hidden: tuple[int, ...] = ()
    scale_branch: bool = False
    tempers_scale: bool = False
    scale_guide: str | None = None
    latent_prior: Distribution | None = None
    beta_z: float | Anneal = 1
    beta_s: float | Anneal = 1
    weight_decay: float = 0.0
    clip_norm: float | None = None
    rate_schedule: Literal["constant", "one-cycle"] = "one-cycle"
    warm_start: bool = False
    patience: int | None = 10
    fading: float = 0.0
    check_every: int | None = None
    check_images: int = 4096
    caveat: str | None = None


class Request(NamedTuple):
    """What a recipe depends on besides the data. `network` and `encoder` are None where the user did not choose."""

    preset: str
    model: str
    twin_of: str | None = None
    network: str | None = None
    encoder: str | None = None


def choose_recipe(request: Request, data: Data) -> Recipe:
    if request.preset not in PRESETS:
        raise UsageError(f"Unknown preset {request.preset!r}. Choose from {', '.join(PRESETS)}.")
    if data.like == "vectors" and request.preset != "quick":
        raise UsageError(f"The {request.preset} preset is for images. For vectors, leave it out and raise --steps.")
    if request.preset == "paper":
        return _from_the_paper(request, data)
    if request.preset == "long":
        return _long(request, data)
    recipe = _quick(request, data)
    if request.preset == "quick":
        return recipe
    if (data.like, recipe.network) != ("patches", "dense"):
        raise UsageError("The full preset is the full-size dense model of patches. Use it with --data vanhateren.")
    return replace(recipe, steps=STEPS_IN_FULL)


# Our own recipes.

PATCH_SIGMA = 0.46
LATENTS_PER_PIXEL = 9 / 8  # as the paper's 1,800 for 40×40
USUAL_PATCH_SIDE, LARGEST_SMALL_PATCH = 12, 20
STEPS_IF_CONDITIONAL = 2500  # this encoder starts nearly right, and twice as many steps gain 0.1 nats
STEPS_IF_MEAN_FIELD, STEPS_IF_LARGE, STEPS_IN_FULL = 8000, 2000, 6000
CLIP_NORM = 100
FADING = 0.25

USER_IMAGE_BATCH = 64
USER_IMAGE_EPOCHS = 40  # more would overfit a few thousand images
FEWEST_IMAGE_STEPS, MOST_IMAGE_STEPS = 1000, 4000
USUAL_IMAGE_SIDE, STEPS_FOR_THE_LARGEST = 64, 500

MOST_VECTOR_UNITS = 128
ROWS_PER_UNIT, UNITS_FOR_ANY_ROWS = 16, 16  # more units than a table's rows support would learn its noise

CHANNELS = (16, 32, 64, 64, 64, 64, 64, 64)
COARSEST_SIDE, FEWEST_HALVINGS = 4, 3
UNITS_PER_PIXEL = 8 / 3  # in a dense encoder's layer, where the warm start needs two for each filter
WIDEST_FOR_PATCHES, WIDEST_FOR_IMAGES = 2600, 384
NARROWEST_FOR_VECTORS = 64
CORRECTION_WIDTH = 64


def _quick(request: Request, data: Data) -> Recipe:
    """The networks come first, and each kind of data then adds its own settings."""
    is_from_a_path = data.source is not None and Path(data.source.name).is_absolute()
    recipe = replace(_networks(request, data), fading=FADING if is_from_a_path else 0.0)
    complete = {"patches": _patches, "own": _user_images, "vectors": _vectors}.get(data.like, _named_images)
    return complete(recipe, data)


def _networks(request: Request, data: Data) -> Recipe:
    """The conditional encoder is the default wherever the decoder is linear."""
    network = request.network or ("dense" if data.like in ("patches", "vectors") else "conv")
    if network == "conv":
        if data.like == "vectors":
            raise UsageError("A convolutional network needs images, and this data is vectors. Use --network dense.")
        halvings = max(FEWEST_HALVINGS, math.ceil(math.log2(max(data.shape[1:]) / COARSEST_SIDE)))
        return Recipe(network=network, hidden=CHANNELS[:halvings])
    if request.encoder in (None, "conditional"):
        return Recipe(network=network, encoder="conditional", hidden=(CORRECTION_WIDTH,), warm_start=True)
    width = max(round(math.prod(data.shape) * UNITS_PER_PIXEL), NARROWEST_FOR_VECTORS if data.like == "vectors" else 1)
    width = min(width, WIDEST_FOR_PATCHES if data.like == "patches" else WIDEST_FOR_IMAGES)
    return Recipe(network=network, hidden=(width, width), warm_start=True)


def _patches(recipe: Recipe, data: Data) -> Recipe:
    pixels = math.prod(data.shape)
    steps = STEPS_IF_CONDITIONAL if recipe.encoder == "conditional" else STEPS_IF_MEAN_FIELD
    slowing = min(1, USUAL_PATCH_SIDE / data.shape[1]) ** 1.5  # Adam's noise in a filter grows with its pixels
    return replace(
        recipe,
        latents=round(pixels * LATENTS_PER_PIXEL),
        sigma=PATCH_SIGMA,
        steps=steps if pixels <= LARGEST_SMALL_PATCH**2 else STEPS_IF_LARGE,
        batch_size=256,
        learning_rate=recipe.learning_rate * slowing,
        beta_s=Anneal(start=2, end=1, hold=0.05, ramp=0.1),
    )


def _user_images(recipe: Recipe, data: Data) -> Recipe:
    """A fixed number of epochs, within limits; and fewer steps for large images, which cost more each."""
    for_the_epochs = max(len(data.train) * USER_IMAGE_EPOCHS // USER_IMAGE_BATCH, FEWEST_IMAGE_STEPS)
    affordable = max(MOST_IMAGE_STEPS * USUAL_IMAGE_SIDE**2 // math.prod(data.shape[1:]), STEPS_FOR_THE_LARGEST)
    steps = min(for_the_epochs, affordable, MOST_IMAGE_STEPS)
    return replace(recipe, likelihood="structured", steps=steps, batch_size=USER_IMAGE_BATCH, fading=FADING)


def _vectors(recipe: Recipe, data: Data) -> Recipe:
    """Half as many units as dimensions, so that the other half tell how large the noise is."""
    supported = max(len(data.train) // ROWS_PER_UNIT, UNITS_FOR_ANY_ROWS)
    units = min(math.ceil(data.shape[0] / 2), supported, MOST_VECTOR_UNITS)
    return replace(recipe, latents=units + 1, likelihood="structured", steps=2000, learning_rate=5e-3, fading=0.0)


def _named_images(recipe: Recipe, data: Data) -> Recipe:
    """The paper's model of the set, with smaller networks and a shorter training."""
    row = PAPER[data.like]
    recipe = replace(recipe, latents=row.latents, likelihood=row.likelihood, sigma=row.sigma, beta_z=row.beta_z)
    if data.like not in AUGMENTATION_NOISE:
        return replace(recipe, steps=4000)
    # Read from the last layer, s lags behind contrast. And the rare image of huge contrast would derail Adam.
    return replace(recipe, steps=8000, scale_branch=recipe.network == "conv", clip_norm=CLIP_NORM)


# The paper's kind of model, trained for as long as two cores allow.

LONG_BATCH, LONG_RATE = 64, 3e-3  # on a CPU an image costs the same in any batch, and small ones learn more from it
LONG_STEPS = {"patches": 60_000, "mnist": 32_000, "chestmnist": 16_000, **dict.fromkeys(AUGMENTATION_NOISE, 16_000)}
LONG_STEPS_IF_CONDITIONAL = 5000
LONG_UNITS_PER_PIXEL = 1.76  # a little over two for each dimension that whitening keeps
USUAL_NAMED_SIDE = 32


def _long(request: Request, data: Data) -> Recipe:
    if data.like not in LONG_STEPS:
        raise UsageError("The long preset is for patches and the paper's data sets. For other images, raise --steps.")
    recipe = _quick(request._replace(encoder=request.encoder or "mean-field"), data)
    recipe = replace(recipe, patience=None, check_every=4000, check_images=12_000)
    if data.like == "patches":
        if recipe.encoder == "conditional":  # not the paper's kind, so there is nothing to be faithful to
            return recipe if recipe.steps == STEPS_IF_LARGE else replace(recipe, steps=LONG_STEPS_IF_CONDITIONAL)
        width = min(round(math.prod(data.shape) * LONG_UNITS_PER_PIXEL), WIDEST_FOR_PATCHES)
        hidden = (width, width) if recipe.network == "dense" else recipe.hidden
        return replace(recipe, hidden=hidden, warm_start=False, steps=LONG_STEPS["patches"])
    is_augmented = data.like in AUGMENTATION_NOISE
    return replace(
        recipe,
        batch_size=LONG_BATCH,
        learning_rate=recipe.learning_rate if is_augmented else LONG_RATE,
        scale_branch=recipe.network == "conv",
        tempers_scale=is_augmented,
        steps=LONG_STEPS[data.like] * USUAL_NAMED_SIDE // max(data.shape[1], USUAL_NAMED_SIDE),
        weight_decay=PAPER[data.like].weight_decay,
    )


# The paper's settings.

_PAPER = Recipe(learning_rate=1e-3, weight_decay=1e-5, epochs=500, rate_schedule="constant", patience=None)
_IMAGES = replace(_PAPER, latents=5, likelihood="bernoulli")
_AUGMENTED = replace(_PAPER, learning_rate=1e-4)
_PATCHES = replace(_PAPER, latents=1800, network="dense", learning_rate=3e-5)
_MAIN_MODEL = replace(
    _PATCHES, sigma=0.4, latent_prior=dist.Laplace(0.0, 1.0), weight_decay=1e-6, batch_size=512, epochs=5000
)
PAPER = {
    # β is constant for 100 of the 5,000 epochs, and is then annealed linearly to 1 over 100.
    "patches": replace(_MAIN_MODEL, beta_s=Anneal(start=10, hold=0.02, ramp=0.02)),
    "patches, twin": replace(_MAIN_MODEL, beta_z=Anneal(start=0.01, hold=0.02, ramp=0.02)),
    "patches, gamma": replace(_PATCHES, sigma=0.46, beta_s=2, epochs=10_000),
    "mnist": replace(_IMAGES, beta_z=4),
    "chestmnist": _IMAGES,
    "cmnist": replace(_AUGMENTED, latents=10, sigma=0.25),
    "cfashionmnist": replace(_AUGMENTED, latents=10, sigma=0.25),
    "cchestmnist": replace(_AUGMENTED, latents=4, sigma=0.1),
}
PAPER_HIDDEN = {"dense": (2000, 2000), "conv": (64, 128, 256)}


def _from_the_paper(request: Request, data: Data) -> Recipe:
    scale, latent = split_name(request.model)
    name, is_listed = _paper_row(request, data)
    row = PAPER[name]
    network = request.network or row.network
    caveat = f"The paper has no row for {request.model} on this data, so the nearest is used: {name}."
    return replace(
        row,
        network=network,
        hidden=PAPER_HIDDEN["conv" if network == "conv" else "dense"],
        scale_branch=network == "conv" or scale == "gamma",
        scale_guide="gamma-fixed" if scale == "gamma" else None,
        latent_prior=row.latent_prior if latent == "laplace" else None,
        caveat=None if is_listed else caveat,
    )


def _paper_row(request: Request, data: Data) -> tuple[str, bool]:
    """The nearest row of the paper's table, and whether the paper has this very pair of model and data."""
    scale, latent = split_name(request.model)
    if data.like != "patches":
        name = data.like if data.like in PAPER else "chestmnist"
        is_the_papers_model = latent == "normal" and scale in ("lognormal", "vae")
        return name, is_the_papers_model and data.source is not None and data.source.name == name
    is_listed = latent == "laplace" and data.shape == (1, 40, 40)
    scale_of_the_pair = scale if scale != "vae" else split_name(request.twin_of or "gamma-laplace")[0]
    if scale_of_the_pair == "gamma":
        return "patches, gamma", is_listed
    return "patches, twin" if scale == "vae" else "patches", is_listed
