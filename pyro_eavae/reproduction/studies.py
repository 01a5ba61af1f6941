"""The models that the paper trains, grouped by the data that they share."""

from typing import Any, NamedTuple

from pyro_eavae.models.priors import split_name

PATCH_MODELS = ("softlaplace-laplace", "lognormal-laplace", "gamma-laplace")  # the paper's main model first
IMAGE_MODELS = ("lognormal-normal",)
PATCH_EXPERIMENTS = (1, 2, 3, 7, 10, 11, 12, 13)
ORIGINALS = {"patches": "the paper's patches", "chestmnist": "ChestMNIST", "chestmnist-64": "ChestMNIST at 64×64"}


class Study(NamedTuple):
    """EA-VAEs and their twins on one data set. `data` is a data name, or one of `ORIGINALS`."""

    name: str
    data: str
    models: tuple[str, ...]
    experiments: tuple[int, ...]
    options: dict[str, Any] = {}
    is_slow: bool = False  # the quick preset leaves it out, unless it is asked for

    def variants(self, preset: str) -> dict[str, dict[str, Any]]:
        """The options of `build` for each model and twin, by its label."""
        models = {model: {"model": model} for model in self.models} | dict(twin(model, preset) for model in self.models)
        shared = {"preset": preset, "reads_contrast": False, **self.options}  # the paper's encoders are plain networks
        return {label: options | shared for label, options in models.items()}


STUDIES = [
    Study("patches", "patches", PATCH_MODELS, PATCH_EXPERIMENTS, {"encoder": "mean-field"}),
    Study("patches-conditional", "patches", PATCH_MODELS, PATCH_EXPERIMENTS, {"encoder": "conditional"}),
    Study("mnist", "mnist", IMAGE_MODELS, (4, 5, 6, 7, 9)),
    Study("chestmnist", "chestmnist", IMAGE_MODELS, (4, 6, 7)),
    Study("cmnist", "cmnist", IMAGE_MODELS, (1, 3, 7)),
    Study("cfashionmnist", "cfashionmnist", IMAGE_MODELS, (1, 3, 7)),
    Study("cchestmnist", "cchestmnist", IMAGE_MODELS, (1, 3, 7)),
    Study("cmnist-3d", "cmnist", IMAGE_MODELS, (7, 8), {"latents": 3}),
    Study("chestmnist-64", "chestmnist-64", IMAGE_MODELS, (6,), is_slow=True),
]


def twin(model: str, preset: str) -> tuple[str, dict[str, str]]:
    """The label and build options of a model's plain twin. Models with equal settings share one."""
    scale, latent = split_name(model)
    if preset == "paper" and latent == "laplace" and scale != "gamma":
        return "vae-laplace-of-softlaplace", {"model": "vae-laplace", "twin_of": "softlaplace-laplace"}
    return f"vae-{latent}", {"model": f"vae-{latent}"}
