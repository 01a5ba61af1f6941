"""The presets: one recipe for each kind of data. An EA-VAE and its plain twin get the same one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import pyro.distributions as dist
from torch.distributions import Distribution

from pyro_eavae.data.dataset import NOISY_PATCHES, Data
from pyro_eavae.data.sources import AUGMENTATION_NOISE
from pyro_eavae.errors import UsageError
from pyro_eavae.models.priors import split_name
from pyro_eavae.training.plan import Anneal

PRESETS = ("quick", "long", "paper", "full")
PATCH_OPTIONS = {
    "quick": {},
    "long": {"size": 10},  # from random weights, filters form several times sooner than at 12×12
    "paper": {"size": 40, "patch_count": 640_000},
    "full": {"size": 40, "patch_count": 400_000},
}


@dataclass(frozen=True)
class Recipe:
    """The defaults of a model and of its training. A `sigma` of None is unknown, and so is learned."""

    latents: int
    batch_size: int
    learning_rate: float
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
    checks_each_epoch: bool = False
    check_every: int | None = None
    check_images: int | None = None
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
    if request.preset == "paper":
        return _from_the_paper(request, data)
    if request.preset == "long":
        return _long(request, data)
    recipe = RECIPES[data.like](request, data)
    if request.preset == "full" and (data.like, recipe.network) != ("patches", "dense"):
        raise UsageError("The full preset is the full-size dense model of patches. Use it with --data vanhateren.")
    return recipe


# Our own recipes.

PATCH_SIGMA = 0.46
LATENTS_PER_PIXEL = 9 / 8  # as the paper's 1,800 for 40×40
USUAL_PATCH_SIDE, LARGEST_SMALL_PATCH = 12, 20
RATE = 2e-3
CLIP_NORM = 100
FADING = 0.25

OWN_BATCH, OWN_EPOCHS = 64, 40  # after which a few thousand images are overfitted
FEWEST_OWN_STEPS, MOST_OWN_STEPS = 1000, 4000
USUAL_OWN_SIDE, STEPS_FOR_THE_LARGEST = 64, 500

CHANNELS = (16, 32, 64, 64, 64, 64, 64, 64)
COARSEST_SIDE, FEWEST_HALVINGS = 4, 3
UNITS_PER_PIXEL = 8 / 3  # of a dense encoder: room for the warm start's two units per filter
WIDEST_FOR_PATCHES, WIDEST_FOR_IMAGES = 2600, 384
CORRECTION_WIDTH = READER_WIDTH = 64


def _patches(request: Request, data: Data) -> Recipe:
    pixels, side = math.prod(data.shape), data.shape[1]
    is_small = pixels <= LARGEST_SMALL_PATCH**2
    # The conditional encoder starts nearly right, and gains nothing from more.
    steps_if_small = 5000 if _is_conditional(request, "dense") else 8000
    recipe = Recipe(
        latents=round(pixels * LATENTS_PER_PIXEL),
        sigma=PATCH_SIGMA,
        network="dense",
        steps=6000 if request.preset == "full" else steps_if_small if is_small else 2000,
        batch_size=256,
        learning_rate=RATE * min(1, USUAL_PATCH_SIDE / side) ** 1.5,  # Adam's noise in a filter grows with its pixels
        beta_s=Anneal(start=2, end=1, hold=0.05, ramp=0.1),
        fading=FADING if _is_a_users(data) else 0.0,
    )
    return _with_networks(recipe, request, data, WIDEST_FOR_PATCHES)


def _own_images(request: Request, data: Data) -> Recipe:
    recipe = Recipe(
        latents=16, steps=_steps_for_own_images(data), batch_size=OWN_BATCH, learning_rate=RATE, fading=FADING
    )
    return _with_networks(recipe, request, data, WIDEST_FOR_IMAGES)


def _named_images(request: Request, data: Data) -> Recipe:
    """The paper's model of the set, with smaller networks and a shorter training."""
    row = PAPER[data.like]
    recipe = Recipe(
        latents=row.latents,
        likelihood=row.likelihood,
        sigma=row.sigma,
        beta_z=row.beta_z,
        steps=4000,
        batch_size=128,
        learning_rate=RATE,
        fading=FADING if _is_a_users(data) else 0.0,
    )
    return _with_networks(recipe, request, data, WIDEST_FOR_IMAGES)


def _contrast_augmented(request: Request, data: Data) -> Recipe:
    """Read from the last layer, s lags behind contrast. And the rare image of huge contrast would derail Adam."""
    recipe = _named_images(request, data)
    return replace(recipe, scale_branch=recipe.network == "conv", steps=8000, clip_norm=CLIP_NORM)


def _noisy_patches(_request: Request, data: Data) -> Recipe:
    return Recipe(
        latents=math.prod(data.shape),
        sigma=1.0,
        network="orthogonal",
        encoder="wiener",
        hidden=(READER_WIDTH,),
        steps=600,
        batch_size=256,
        learning_rate=1e-2,
        clip_norm=CLIP_NORM,
    )


RECIPES: dict[str, Callable[[Request, Data], Recipe]] = {
    "patches": _patches,
    "own": _own_images,
    NOISY_PATCHES: _noisy_patches,
    "mnist": _named_images,
    "chestmnist": _named_images,
    **dict.fromkeys(AUGMENTATION_NOISE, _contrast_augmented),
}


def _with_networks(recipe: Recipe, request: Request, data: Data, widest: int) -> Recipe:
    network = request.network or recipe.network
    if network == "conv":
        halvings = max(FEWEST_HALVINGS, math.ceil(math.log2(max(data.shape[1:]) / COARSEST_SIDE)))
        return replace(recipe, network=network, encoder="mean-field", hidden=CHANNELS[:halvings])
    if _is_conditional(request, recipe.network):
        return replace(recipe, network=network, encoder="conditional", hidden=(CORRECTION_WIDTH,), warm_start=True)
    width = min(round(math.prod(data.shape) * UNITS_PER_PIXEL), widest)
    return replace(recipe, network=network, encoder="mean-field", hidden=(width, width), warm_start=True)


def _is_conditional(request: Request, usual_network: str) -> bool:
    """The conditional encoder is the default wherever the decoder is linear."""
    return (request.network or usual_network) != "conv" and request.encoder in (None, "conditional")


def _steps_for_own_images(data: Data) -> int:
    """A fixed number of epochs, within limits; and fewer steps for large images, which cost more each."""
    for_the_epochs = max(len(data.train) * OWN_EPOCHS // OWN_BATCH, FEWEST_OWN_STEPS)
    affordable = max(MOST_OWN_STEPS * USUAL_OWN_SIDE**2 // math.prod(data.shape[1:]), STEPS_FOR_THE_LARGEST)
    return min(for_the_epochs, affordable, MOST_OWN_STEPS)


def _is_a_users(data: Data) -> bool:
    """Whether it was loaded by a path, and not by a data name."""
    return data.source is not None and Path(data.source.name).is_absolute()


# The paper's kind of model, trained for as long as two cores allow.

LONG_BATCH, LONG_RATE = 64, 3e-3  # on a CPU an image costs the same in any batch, and small ones learn more from it
LONG_STEPS = {"patches": 60_000, "mnist": 32_000, "chestmnist": 16_000, **dict.fromkeys(AUGMENTATION_NOISE, 16_000)}
LONG_UNITS_PER_PIXEL = 1.76  # a little over two for each dimension that whitening keeps
USUAL_NAMED_SIDE = 32


def _long(request: Request, data: Data) -> Recipe:
    if data.like not in LONG_STEPS:
        raise UsageError("The long preset is for patches and the paper's data sets. For other images, raise --steps.")
    request = request._replace(encoder=request.encoder or "mean-field")
    recipe = replace(RECIPES[data.like](request, data), patience=None, check_every=4000, check_images=12_000)
    if data.like == "patches":
        if recipe.encoder == "conditional":  # not the paper's kind, so there is nothing to be faithful to
            return recipe
        width = min(round(math.prod(data.shape) * LONG_UNITS_PER_PIXEL), WIDEST_FOR_PATCHES)
        hidden = (width, width) if recipe.network == "dense" else recipe.hidden
        return replace(recipe, hidden=hidden, warm_start=False, steps=LONG_STEPS["patches"])
    is_augmented = data.like in AUGMENTATION_NOISE
    return replace(
        recipe,
        batch_size=LONG_BATCH,
        learning_rate=RATE if is_augmented else LONG_RATE,
        scale_branch=recipe.network == "conv",
        tempers_scale=is_augmented,
        steps=LONG_STEPS[data.like] * USUAL_NAMED_SIDE // max(data.shape[1], USUAL_NAMED_SIDE),
        weight_decay=PAPER[data.like].weight_decay,
    )


# The paper's settings.


def _arrow(start: float) -> Anneal:
    """Hold for 100 of 5,000 epochs, then move to 1 over the next 100."""
    return Anneal(start=start, end=1, hold=0.02, ramp=0.02)


_IMAGES = Recipe(
    latents=5,
    likelihood="bernoulli",
    batch_size=128,
    learning_rate=1e-3,
    weight_decay=1e-5,
    epochs=500,
    rate_schedule="constant",
    patience=None,
    checks_each_epoch=True,
)
_AUGMENTED = replace(_IMAGES, likelihood="normal", learning_rate=1e-4)
_PATCHES = replace(_IMAGES, latents=1800, likelihood="normal", network="dense", learning_rate=3e-5)
_MAIN_MODEL = replace(
    _PATCHES, sigma=0.4, latent_prior=dist.Laplace(0.0, 1.0), weight_decay=1e-6, batch_size=512, epochs=5000
)
PAPER = {
    "patches": replace(_MAIN_MODEL, beta_s=_arrow(10)),
    "patches, twin": replace(_MAIN_MODEL, beta_z=_arrow(0.01)),
    "patches, gamma": replace(_PATCHES, sigma=0.46, beta_s=2, epochs=10_000),
    "mnist": replace(_IMAGES, beta_z=4),
    "chestmnist": _IMAGES,
    "cmnist": replace(_AUGMENTED, latents=10, sigma=AUGMENTATION_NOISE["cmnist"]),
    "cfashionmnist": replace(_AUGMENTED, latents=10, sigma=AUGMENTATION_NOISE["cfashionmnist"]),
    "cchestmnist": replace(_AUGMENTED, latents=4, sigma=AUGMENTATION_NOISE["cchestmnist"]),
}
PAPER_HIDDEN = {"dense": (2000, 2000), "conv": (64, 128, 256)}


def _from_the_paper(request: Request, data: Data) -> Recipe:
    scale, latent = split_name(request.model)
    name, is_listed = _paper_row(request, data)
    row = PAPER[name]
    network = request.network or row.network
    return replace(
        row,
        network=network,
        hidden=PAPER_HIDDEN["conv" if network == "conv" else "dense"],
        scale_branch=network == "conv" or scale == "gamma",
        scale_guide="gamma-fixed" if scale == "gamma" else None,
        latent_prior=row.latent_prior if latent == "laplace" else None,
        caveat=None
        if is_listed
        else f"The paper has no row for {request.model} on this data, so the nearest is used: {name}.",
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
