"""A preset and the user's overrides, made into a model and a plan."""

import math
from typing import Any

from torch.distributions import Distribution, Gumbel

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.images import spread_batches
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.elbo import sampled_kl_sites
from pyro_eavae.models.families import latent_family_for, scale_family_for
from pyro_eavae.models.priors import LATENT_PRIORS, SCALE_PRIORS, PriorSpec, check_prior, split_name
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.settings import given
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.presets import choose_preset

CHECKS = 25


def build(
    model: str,
    data: Data,
    *,
    scale_prior: Distribution | None = None,
    latent_prior: Distribution | None = None,
    preset: str = "quick",
    twin_of: str | None = None,
    seed: int = 0,
    **overrides: Any,
) -> EAVAE:
    """An untrained model, such as `gamma-laplace`, that suits the data. The priors replace those of the name.

    Overrides: `latents`, `network`, `encoder`, `hidden`, `scale_branch`, `likelihood`, `sigma`, `learn_sigma`,
    `scale_guide` and `latent_guide`. `twin_of` names the EA-VAE whose settings a plain VAE takes.
    """
    scale, latent = split_name(model)
    overrides = given(overrides)
    if twin_of and (scale != "vae" or split_name(twin_of) not in [(s, latent) for s in SCALE_PRIORS if s != "vae"]):
        raise UsageError(f"{model} cannot be the twin of {twin_of}: a twin is the vae- model with an EA-VAE's latent.")
    if scale == "vae" and (scale_prior is not None or "scale_guide" in overrides):
        raise UsageError(f"{model} has no scale. To give it a scale prior, start from gamma-{latent}.")
    if not 0 <= seed < 2**32:
        raise UsageError(f"seed: it must be from 0 to 2³² − 1 (got {seed}).")
    defaults, _, note = choose_preset(preset, model, twin_of, data, overrides.get("network"), overrides.get("encoder"))
    if note:
        warn(note)
    usual_latent_prior = defaults.pop("latent_prior", LATENT_PRIORS[latent])
    latent_prior = usual_latent_prior if latent_prior is None else latent_prior
    check_prior(latent_prior, "z")
    defaults |= {"latent_prior": PriorSpec.of(latent_prior), "latent_guide": latent_family_for(latent_prior)}
    if scale_prior is None:
        scale_prior = SCALE_PRIORS[scale]
    else:
        defaults.pop("scale_guide", None)
    if scale_prior is not None:
        check_prior(scale_prior, "s")
        defaults = {"scale_prior": PriorSpec.of(scale_prior), "scale_guide": scale_family_for(scale_prior), **defaults}
    if "sigma" in overrides or "likelihood" in overrides:  # a σ that is given is fixed; one that is unknown is learned
        is_normal = overrides.get("likelihood", defaults["likelihood"]) == "normal"
        if "sigma" in overrides and not is_normal:
            raise UsageError("The Bernoulli likelihood has no σ. Add --likelihood normal.")
        defaults["learn_sigma"] = is_normal and "sigma" not in overrides | defaults
    defaults["background"] = 0.5 if data.preparation.kind == "images" else 0.0
    identity = {"model": f"{scale}-{latent}", "preset": preset, "twin_of": twin_of, "shape": data.shape}
    architecture = Architecture.checked(**defaults | overrides | identity)
    with seeded(seed):
        vae = EAVAE(architecture, scale_prior, latent_prior)
        sampled = sampled_kl_sites(vae)
    if sampled:
        warn(f"The KL of {' and '.join(sampled)} has no closed form for this prior and guide, so it is sampled.")
    return vae


def make_plan(vae: EAVAE, data: Data, **overrides: Any) -> Plan:
    """The plan of the model's preset. Overrides are the fields of `Plan`, and `epochs`."""
    settings, overrides = vae.architecture, given(overrides)
    if "steps" in overrides and "epochs" in overrides:
        raise UsageError("Give steps or epochs, not both.")
    for name in ("epochs", "batch_size"):
        if not 1 <= overrides.get(name, 1) <= 10**6:
            raise UsageError(f"{name}: it must be from 1 to 1,000,000 (got {overrides[name]}).")
    preset = choose_preset(settings.preset, settings.model, settings.twin_of, data, settings.network, settings.encoder)
    values = preset.plan | overrides
    if isinstance(vae.latent_prior, Gumbel):  # its gradient grows as exp(−z), so one rare unit would derail Adam
        values.setdefault("clip_norm", 100)
    if values.get("warm_start") and settings.network != "dense":
        raise UsageError("The warm start needs a linear decoder. Use --network dense.")
    values["batch_size"] = min(values["batch_size"], len(data.train))
    steps_per_epoch = math.ceil(len(data.train) / values["batch_size"])
    if (epochs := values.pop("epochs", None)) and "steps" not in overrides:
        values["steps"] = epochs * steps_per_epoch
    usual = steps_per_epoch if settings.preset == "paper" else min(max(math.ceil(values["steps"] / CHECKS), 20), 1000)
    return Plan.checked(**{"check_every": usual} | values)


def check_data(vae: EAVAE, data: Data) -> None:
    """Refuse images that the model cannot be trained on."""
    if data.shape != vae.architecture.shape:
        raise UsageError(f"The model was built for images {vae.architecture.shape}, and the data's are {data.shape}.")
    for images in (data.train, data.val):
        for batch in spread_batches(images, 4096 if data.source else len(images)):  # loaders have checked every pixel
            low, high = float(batch.min()), float(batch.max())
            if not math.isfinite(low + high):
                raise UsageError("The images have NaN or infinite pixels.")
            if vae.architecture.likelihood == "bernoulli" and (low < -1e-6 or high > 1 + 1e-6):
                raise UsageError(
                    f"The Bernoulli likelihood needs pixels from 0 to 1, and these run from {low:.3g} to {high:.3g}. "
                    "Use --likelihood normal."
                )
