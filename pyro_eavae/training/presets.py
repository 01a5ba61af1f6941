"""The presets: which architecture and plan suit which data. An EA-VAE and its plain twin get the same ones."""

import math
from typing import Any, NamedTuple

import pyro.distributions as dist

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.sources import AUGMENTATION_NOISE
from pyro_eavae.errors import UsageError
from pyro_eavae.models.priors import split_name
from pyro_eavae.training.plan import Anneal

PRESETS = ("quick", "paper", "full")
PATCH_OPTIONS = {
    "quick": {},
    "paper": {"size": 40, "patch_count": 640_000},
    "full": {"size": 40, "patch_count": 400_000},
}


class Row(NamedTuple):
    """A row of the paper's settings table. No σ means a Bernoulli likelihood."""

    latents: int
    sigma: float | None
    beta_z: float | Anneal
    beta_s: float | Anneal
    learning_rate: float
    weight_decay: float
    batch_size: int
    epochs: int


def _arrow(start: float) -> Anneal:
    """Hold for 100 of 5,000 epochs, then move to 1 over the next 100."""
    return Anneal(start=start, end=1, hold=0.02, ramp=0.02)


PAPER = {
    "patches": Row(1800, 0.4, 1, _arrow(10), 3e-5, 1e-6, 512, 5000),
    "patches, twin": Row(1800, 0.4, _arrow(0.01), 1, 3e-5, 1e-6, 512, 5000),
    "patches, gamma": Row(1800, 0.46, 1, 2, 3e-5, 1e-5, 128, 10_000),
    "mnist": Row(5, None, 4, 1, 1e-3, 1e-5, 128, 500),
    "chestmnist": Row(5, None, 1, 1, 1e-3, 1e-5, 128, 500),
    "cmnist": Row(10, AUGMENTATION_NOISE["cmnist"], 1, 1, 1e-4, 1e-5, 128, 500),
    "cfashionmnist": Row(10, AUGMENTATION_NOISE["cfashionmnist"], 1, 1, 1e-4, 1e-5, 128, 500),
    "cchestmnist": Row(4, AUGMENTATION_NOISE["cchestmnist"], 1, 1, 1e-4, 1e-5, 128, 500),
}


class Preset(NamedTuple):
    architecture: dict[str, Any]
    plan: dict[str, Any]
    note: str | None = None


def choose_preset(
    name: str, model: str, twin_of: str | None, data: Data, network: str | None, encoder: str | None
) -> Preset:
    if name not in PRESETS:
        raise UsageError(f"Unknown preset {name!r}. Choose from {', '.join(PRESETS)}.")
    network = network or ("dense" if data.like == "patches" else "conv")
    if name == "paper":
        return _paper(model, twin_of, data, network)
    if name == "full" and (data.like, network) != ("patches", "dense"):
        raise UsageError("The full preset is the full-size dense model of patches. Use it with --data vanhateren.")
    return _ours(name, data, network, encoder)


def _ours(name: str, data: Data, network: str, encoder: str | None) -> Preset:
    pixels = math.prod(data.shape)
    if data.like == "patches":
        architecture = {"likelihood": "normal", "sigma": 0.46, "latents": round(pixels * 9 / 8)}
        steps = 6000 if name == "full" else 8000 if pixels <= 400 else 2000
        rate = 2e-3 * min(1, 12 / data.shape[1]) ** 1.5  # Adam's noise in a filter grows with its pixels
        beta_s = Anneal(start=2, end=1, hold=0.05, ramp=0.1)
        plan = {"steps": steps, "batch_size": 256, "learning_rate": rate, "beta_s": beta_s}
    elif data.like == "own":
        architecture = {"likelihood": "normal", "learn_sigma": True, "latents": 16}
        # About 40 epochs, after which a few thousand images are overfitted; fewer steps for larger images.
        steps = min(max(len(data.train) * 40 // 64, 1000), 4000, max(500, 4000 * 64**2 // math.prod(data.shape[1:])))
        plan = {"steps": steps, "batch_size": 64, "learning_rate": 2e-3}
    else:
        row = PAPER[data.like]
        architecture = {**_likelihood(row), "latents": row.latents}
        plan = {"steps": 4000, "batch_size": 128, "learning_rate": 2e-3, "beta_z": row.beta_z}
        if data.like in AUGMENTATION_NOISE:
            architecture["scale_branch"] = network == "conv"  # read from the last layer, s lags behind contrast
            plan |= {"steps": 8000, "clip_norm": 100}  # the rare image of huge contrast would derail Adam
    if network == "conv":
        halvings = max(3, math.ceil(math.log2(max(data.shape[1:]) / 4)))
        architecture |= {"encoder": "mean-field", "hidden": (16, 32, 64, 64, 64, 64, 64, 64)[:halvings]}
    elif encoder == "mean-field":  # wide enough for the warm start's two units per filter
        architecture |= {"hidden": 2 * (min(round(pixels * 8 / 3), 2600 if data.like == "patches" else 384),)}
    else:
        architecture |= {"encoder": "conditional", "hidden": (64,)}
    return Preset({**architecture, "network": network}, {**plan, "warm_start": network == "dense", "patience": 10})


def _paper(model: str, twin_of: str | None, data: Data, network: str) -> Preset:
    scale, latent = split_name(model)
    row_scale = scale if scale != "vae" else split_name(twin_of)[0] if twin_of else "gamma"
    if data.like == "patches":
        key = "patches, gamma" if row_scale == "gamma" else "patches, twin" if scale == "vae" else "patches"
        is_listed = latent == "laplace" and data.shape == (1, 40, 40)
    else:
        key = data.like if data.like in PAPER else "chestmnist"
        is_listed = (
            latent == "normal" and scale in ("lognormal", "vae") and bool(data.source and data.source.name == key)
        )
    row = PAPER[key]
    architecture = {
        **_likelihood(row),
        "latents": row.latents,
        "network": network,
        "encoder": "mean-field",
        "hidden": (2000, 2000) if network == "dense" else (64, 128, 256),
        "scale_branch": network == "conv" or scale == "gamma",
    }
    if scale == "gamma":
        architecture["scale_guide"] = "gamma-fixed"
    if latent == "laplace" and key in ("patches", "patches, twin"):
        architecture["latent_prior"] = dist.Laplace(0.0, 1.0)
    plan = {name: value for name, value in row._asdict().items() if name not in ("latents", "sigma")}
    plan |= {"rate_schedule": "constant", "check_images": len(data.val)}
    note = f"The paper has no row for {model} on this data, so the nearest is used: {key}."
    return Preset(architecture, plan, None if is_listed else note)


def _likelihood(row: Row) -> dict[str, Any]:
    return {"likelihood": "normal", "sigma": row.sigma} if row.sigma else {"likelihood": "bernoulli"}
