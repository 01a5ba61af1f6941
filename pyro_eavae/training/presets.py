"""The presets: a recipe of default settings for each kind of data. An EA-VAE and its plain twin get the same one.

`quick` and `full` are our own recipes, `paper` is the paper's table, and `long` is the paper's kind of model at a size
that two cores can train.
"""

import math
from pathlib import Path
from typing import Any

import pyro.distributions as dist

from pyro_eavae.data.dataset import AUGMENTATION_NOISE, Data
from pyro_eavae.errors import UsageError
from pyro_eavae.models.priors import split_name
from pyro_eavae.training.plan import Anneal

# Fields of `Architecture` and of `Plan`, which have the defaults of the rest. Without a `sigma`, σ is learned. A recipe
# may also have `epochs` in place of `steps`, and a `caveat` for the user.
Recipe = dict[str, Any]

PRESETS = ("quick", "long", "paper", "full")
PATCH_OPTIONS = {
    "long": {"size": 10},  # from random weights, filters form several times sooner than at 12×12
    "paper": {"size": 40, "patch_count": 640_000},
    "full": {"size": 40, "patch_count": 400_000},
}
USUAL = {"latents": 16, "likelihood": "normal", "batch_size": 128, "learning_rate": 2e-3, "patience": 10}


def choose_recipe(
    data: Data, preset: str, model: str, twin_of: str | None, network: str | None, encoder: str | None
) -> Recipe:
    """`network` and `encoder` are None where the user did not choose."""
    if preset not in PRESETS:
        raise UsageError(f"Unknown preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    if data.like == "vectors" and preset != "quick":
        raise UsageError(f"The {preset} preset is for images. For vectors, leave it out and raise --steps.")
    network = network or ("dense" if data.like in ("patches", "vectors") else "conv")
    if preset == "paper":
        return _from_the_paper(data, model, twin_of, network)
    if preset == "long":
        return _long(_quick(data, network, encoder or "mean-field"), data)
    if preset == "quick":
        return _quick(data, network, encoder)
    if (data.like, network) != ("patches", "dense"):
        raise UsageError("The full preset is the full-size dense model of patches. Use it with --data vanhateren.")
    return dict(_quick(data, network, encoder), steps=STEPS_IN_FULL)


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


def _quick(data: Data, network: str, encoder: str | None) -> Recipe:
    """The networks come first, and each kind of data then adds its own settings."""
    is_from_a_path = data.source is not None and Path(data.source.name).is_absolute()
    recipe = dict(USUAL, **_networks(data, network, encoder), network=network, fading=FADING if is_from_a_path else 0.0)
    complete = {"patches": _patches, "own": _user_images, "vectors": _vectors}.get(data.like, _named_images)
    return complete(recipe, data)


def _networks(data: Data, network: str, encoder: str | None) -> Recipe:
    """The conditional encoder is the default wherever the decoder is linear."""
    if network == "conv":
        if data.like == "vectors":
            raise UsageError("A convolutional network needs images, and this data is vectors. Use --network dense.")
        halvings = max(FEWEST_HALVINGS, math.ceil(math.log2(max(data.shape[1:]) / COARSEST_SIDE)))
        return {"encoder": "mean-field", "hidden": CHANNELS[:halvings]}
    if encoder in (None, "conditional"):
        return {"encoder": "conditional", "hidden": (CORRECTION_WIDTH,), "warm_start": True}
    width = max(round(math.prod(data.shape) * UNITS_PER_PIXEL), NARROWEST_FOR_VECTORS if data.like == "vectors" else 1)
    width = min(width, WIDEST_FOR_PATCHES if data.like == "patches" else WIDEST_FOR_IMAGES)
    return {"encoder": "mean-field", "hidden": (width, width), "warm_start": True}


def _patches(recipe: Recipe, data: Data) -> Recipe:
    pixels = math.prod(data.shape)
    steps = STEPS_IF_CONDITIONAL if recipe["encoder"] == "conditional" else STEPS_IF_MEAN_FIELD
    slowing = min(1, USUAL_PATCH_SIDE / data.shape[1]) ** 1.5  # Adam's noise in a filter grows with its pixels
    return dict(
        recipe,
        latents=round(pixels * LATENTS_PER_PIXEL),
        sigma=PATCH_SIGMA,
        steps=steps if pixels <= LARGEST_SMALL_PATCH**2 else STEPS_IF_LARGE,
        batch_size=256,
        learning_rate=recipe["learning_rate"] * slowing,
        beta_s=Anneal(start=2, end=1, hold=0.05, ramp=0.1),
    )


def _user_images(recipe: Recipe, data: Data) -> Recipe:
    """A fixed number of epochs, within limits; and fewer steps for large images, which cost more each."""
    for_the_epochs = max(len(data.train) * USER_IMAGE_EPOCHS // USER_IMAGE_BATCH, FEWEST_IMAGE_STEPS)
    affordable = max(MOST_IMAGE_STEPS * USUAL_IMAGE_SIDE**2 // math.prod(data.shape[1:]), STEPS_FOR_THE_LARGEST)
    steps = min(for_the_epochs, affordable, MOST_IMAGE_STEPS)
    return dict(recipe, likelihood="structured", steps=steps, batch_size=USER_IMAGE_BATCH, fading=FADING)


def _vectors(recipe: Recipe, data: Data) -> Recipe:
    latents = vector_latents(data.shape[0], len(data.train))
    return dict(recipe, latents=latents, likelihood="structured", steps=2000, learning_rate=5e-3, fading=0.0)


def vector_latents(columns: int, rows: int) -> int:
    """The scale, and half as many units as columns, so that the other half tell how large the noise is."""
    return 1 + min(math.ceil(columns / 2), max(rows // ROWS_PER_UNIT, UNITS_FOR_ANY_ROWS), MOST_VECTOR_UNITS)


def _named_images(recipe: Recipe, data: Data) -> Recipe:
    """The paper's model of the set, with smaller networks and a shorter training."""
    recipe = recipe | {name: PAPER[data.like].get(name) for name in ("latents", "likelihood", "sigma", "beta_z")}
    if data.like not in AUGMENTATION_NOISE:
        return dict(recipe, steps=4000)
    # Read from the last layer, s lags behind contrast. And the rare image of huge contrast would derail Adam.
    return dict(recipe, steps=8000, scale_branch=recipe["network"] == "conv", clip_norm=CLIP_NORM)


# The paper's kind of model, trained for as long as two cores allow.

LONG_BATCH, LONG_RATE = 64, 3e-3  # on a CPU an image costs the same in any batch, and small ones learn more from it
LONG_STEPS = {"patches": 60_000, "mnist": 32_000, "chestmnist": 16_000, **dict.fromkeys(AUGMENTATION_NOISE, 16_000)}
LONG_STEPS_IF_CONDITIONAL = 5000
LONG_UNITS_PER_PIXEL = 1.76  # a little over two for each dimension that whitening keeps
USUAL_NAMED_SIDE = 32


def _long(quick: Recipe, data: Data) -> Recipe:
    if data.like not in LONG_STEPS:
        raise UsageError("The long preset is for patches and the paper's data sets. For other images, raise --steps.")
    recipe = dict(quick, patience=None, check_every=4000, check_images=12_000)
    if data.like == "patches":
        if recipe["encoder"] == "conditional":  # not the paper's kind, so there is nothing to be faithful to
            return recipe if recipe["steps"] == STEPS_IF_LARGE else dict(recipe, steps=LONG_STEPS_IF_CONDITIONAL)
        width = min(round(math.prod(data.shape) * LONG_UNITS_PER_PIXEL), WIDEST_FOR_PATCHES)
        hidden = (width, width) if recipe["network"] == "dense" else recipe["hidden"]
        return dict(recipe, hidden=hidden, warm_start=False, steps=LONG_STEPS["patches"])
    is_augmented = data.like in AUGMENTATION_NOISE
    return dict(
        recipe,
        batch_size=LONG_BATCH,
        learning_rate=recipe["learning_rate"] if is_augmented else LONG_RATE,
        scale_branch=recipe["network"] == "conv",
        tempers_scale=is_augmented,
        steps=LONG_STEPS[data.like] * USUAL_NAMED_SIDE // max(data.shape[1], USUAL_NAMED_SIDE),
        weight_decay=PAPER[data.like]["weight_decay"],
    )


# The paper's settings.

_PAPER = dict(USUAL, encoder="mean-field", weight_decay=1e-5, epochs=500, rate_schedule="constant", patience=None)
_IMAGES = dict(_PAPER, latents=5, likelihood="bernoulli", learning_rate=1e-3)
_AUGMENTED = dict(_PAPER, learning_rate=1e-4)
_PATCHES = dict(_PAPER, latents=1800, learning_rate=3e-5)
_MAIN_MODEL = dict(_PATCHES, sigma=0.4, latent_prior=dist.Laplace(0, 1), weight_decay=1e-6, batch_size=512, epochs=5000)
PAPER: dict[str, Recipe] = {
    # β is constant for 100 of the 5,000 epochs, and is then annealed linearly to 1 over 100.
    "patches": dict(_MAIN_MODEL, beta_s=Anneal(start=10, hold=0.02, ramp=0.02)),
    "patches, twin": dict(_MAIN_MODEL, beta_z=Anneal(start=0.01, hold=0.02, ramp=0.02)),
    "patches, gamma": dict(_PATCHES, sigma=0.46, beta_s=2, epochs=10_000),
    "mnist": dict(_IMAGES, beta_z=4),
    "chestmnist": _IMAGES,
    "cmnist": dict(_AUGMENTED, latents=10, sigma=0.25),
    "cfashionmnist": dict(_AUGMENTED, latents=10, sigma=0.25),
    "cchestmnist": dict(_AUGMENTED, latents=4, sigma=0.1),
}
PAPER_HIDDEN = {"dense": (2000, 2000), "conv": (64, 128, 256)}


def _from_the_paper(data: Data, model: str, twin_of: str | None, network: str) -> Recipe:
    """The nearest row of the paper's table, with a caveat unless the paper has this very pair of model and data."""
    scale, latent = split_name(model)
    if data.like == "patches":
        has_gamma = split_name(twin_of or "gamma-laplace")[0] == "gamma" if scale == "vae" else scale == "gamma"
        row = "patches, gamma" if has_gamma else "patches, twin" if scale == "vae" else "patches"
        is_listed = latent == "laplace" and data.shape == (1, 40, 40)
    else:
        row = data.like if data.like in PAPER else "chestmnist"
        is_the_papers_data = data.source is not None and data.source.name == row
        is_listed = is_the_papers_data and latent == "normal" and scale in ("lognormal", "vae")
    return dict(
        PAPER[row],
        network=network,
        hidden=PAPER_HIDDEN["conv" if network == "conv" else "dense"],
        scale_branch=network == "conv" or scale == "gamma",
        scale_guide="gamma-fixed" if scale == "gamma" else None,
        latent_prior=PAPER[row].get("latent_prior") if latent == "laplace" else None,
        caveat=None if is_listed else f"The paper has no row for {model} on this data, so the nearest is used: {row}.",
    )
