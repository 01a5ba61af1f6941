"""The models that the paper trains, grouped by the data that they share."""

from typing import Any, NamedTuple

from pyro_eavae.models.priors import split_name

PATCH_MODELS = ("softlaplace-laplace", "lognormal-laplace", "gamma-laplace")  # the paper's main model first
IMAGE_MODELS = ("lognormal-normal",)


class Study(NamedTuple):
    """EA-VAEs and their twins on one data set. `data` is a data name, or `patches`."""

    name: str
    data: str
    models: tuple[str, ...]
    experiments: tuple[int, ...]
    options: dict[str, Any] = {}


STUDIES = [
    Study("patches", "patches", PATCH_MODELS, (1, 2, 3, 7, 10, 11, 12), {"encoder": "mean-field"}),
    Study("patches-conditional", "patches", PATCH_MODELS, (1, 2, 3, 7, 10, 11, 12), {"encoder": "conditional"}),
    Study("mnist", "mnist", IMAGE_MODELS, (4, 5, 6, 7, 9)),
    Study("chestmnist", "chestmnist", IMAGE_MODELS, (4, 6, 7)),
    Study("cmnist", "cmnist", IMAGE_MODELS, (1, 3, 7)),
    Study("cfashionmnist", "cfashionmnist", IMAGE_MODELS, (1, 3, 7)),
    Study("cchestmnist", "cchestmnist", IMAGE_MODELS, (1, 3, 7)),
    Study("cmnist-3d", "cmnist", IMAGE_MODELS, (7, 8), {"latents": 3}),
]


def twin(model: str, preset: str) -> tuple[str, dict[str, str]]:
    """The label and build options of a model's plain twin. Models with equal settings share one."""
    scale, latent = split_name(model)
    if preset == "paper" and latent == "laplace" and scale != "gamma":
        return "vae-laplace-of-softlaplace", {"model": "vae-laplace", "twin_of": "softlaplace-laplace"}
    return f"vae-{latent}", {"model": f"vae-{latent}"}
