"""A recipe and the user's choices, made into a plan; and what is checked before it is carried out."""

import copy
import math
from typing import Any

import torch
from pyro.infer import ELBO, Trace_ELBO, TraceEnum_ELBO, TraceTMC_ELBO
from torch import Tensor

from pyro_eavae.data.dataset import SPLITS, Data
from pyro_eavae.data.images import spread_batches
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.models.decoders import LinearDecoder
from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.prior_facts import tail_power
from pyro_eavae.models.program_checks import (
    check_program,
    explained,
    global_sites_counted_per_batch,
    sites_that_ignore_beta,
    why_not_mean_field,
)
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.settings import first_given, given
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.presets import CLIP_NORM, Request, choose_recipe

CHECKS = 25
FEWEST_STEPS_BETWEEN_CHECKS, MOST_STEPS_BETWEEN_CHECKS = 20, 1000
LIGHTER_THAN_A_NORMAL = 2.5
CHECKED_IMAGES = 4096
LARGEST_PIXEL = 1e12  # its square must fit in fp32, with room for σ and for sums


def make_plan(vae: EAVAE, data: Data, **choices: Any) -> Plan:
    """The plan of the model's preset. The choices are the fields of `Plan`, and `epochs`."""
    settings, choices = vae.architecture, given(choices)
    if "steps" in choices and "epochs" in choices:
        raise UsageError("Give steps or epochs, not both.")
    for name in ("epochs", "batch_size"):
        if not 1 <= choices.get(name, 1) <= 10**6:
            raise UsageError(f"{name}: it must be from 1 to 1,000,000 (got {choices[name]}).")
    is_linear = isinstance(vae.decoder, LinearDecoder)
    starts_at_random = not settings.own_decoder and all(weight.requires_grad for weight in vae.decoder.parameters())
    if choices.get("warm_start") and not is_linear:
        raise UsageError("The warm start needs our linear decoder. Use --network dense.")
    request = Request(settings.preset, settings.model, settings.twin_of, settings.network, settings.encoder)
    recipe = choose_recipe(request, data)

    batch_size = min(choices.pop("batch_size", recipe.batch_size), len(data.train))
    steps_per_epoch = math.ceil(len(data.train) / batch_size)
    epochs = choices.pop("epochs", recipe.epochs)
    steps = choices.pop("steps", recipe.steps if epochs is None else epochs * steps_per_epoch)
    # Under such a prior the gradient grows faster than z does, so that one rare unit would derail Adam.
    has_steep_tail = tail_power(vae.latent.typical()) > LIGHTER_THAN_A_NORMAL
    between_checks = recipe.check_every or _steps_between_checks(steps)
    usual = {
        "learning_rate": recipe.learning_rate,
        "rate_schedule": recipe.rate_schedule,
        "weight_decay": recipe.weight_decay,
        "clip_norm": first_given(recipe.clip_norm, CLIP_NORM if has_steep_tail else None),
        "beta_z": recipe.beta_z,
        "beta_s": recipe.beta_s,
        "fading": recipe.fading,
        "warm_start": recipe.warm_start and is_linear and starts_at_random,
        "patience": recipe.patience,
        "check_every": steps_per_epoch if recipe.checks_each_epoch else between_checks,
        "check_images": len(data.val) if recipe.checks_each_epoch else recipe.check_images,
    }
    return Plan.checked(steps=steps, batch_size=batch_size, **usual | choices)


def check_data(vae: EAVAE, data: Data) -> None:
    """Refuse images that the model cannot be trained on, or calibrated on afterwards."""
    if data.shape != vae.architecture.shape:
        raise UsageError(f"The model was built for images {vae.architecture.shape}, and the data's are {data.shape}.")
    for split in SPLITS:
        images = getattr(data, split)
        for batch in spread_batches(images, CHECKED_IMAGES if data.source else len(images)):  # loaders check them all
            seen = vae.pixels.seen(batch)
            pixels = batch if seen is None else batch.where(seen, 0)
            if not pixels.isfinite().all():
                raise UsageError(f"The {split} images have NaN or infinite pixels.")
            if (largest := float(pixels.abs().max())) > LARGEST_PIXEL:
                raise UsageError(f"The {split} images have pixels as large as {largest:.3g}. Scale them to about 1.")
            vae.pixels.check(batch)


def choose_loss(vae: EAVAE, x: Tensor, plan: Plan, loss: ELBO | None) -> ELBO | None:
    """The user's ELBO, or None for `TraceMeanField_ELBO`. It says where a user's program will not train as it reads."""
    if not (loss is None or isinstance(loss, ELBO)):
        raise UsageError(f"loss must be an instance of a Pyro ELBO, such as Trace_ELBO(). This is {loss!r:.60}.")
    loss = _without_jit(loss)
    if vae.has_own_code:
        check_program(vae, x, enumerates=isinstance(loss, TraceEnum_ELBO | TraceTMC_ELBO))
    if loss is not None:
        with evaluating(vae), seeded(0), torch.no_grad():
            explained(lambda: loss.loss(vae.model, vae.guide, x, *plan.final_betas), type(loss).__name__)
    if not vae.has_own_code:
        return loss
    betas = dict(zip(("z", "s"), plan.final_betas))
    for site in sites_that_ignore_beta(vae, x):
        if betas[site] != 1:
            warn(f"The guide does not scale {site} by beta_{site}, so β = {betas[site]:g} has no effect.")
    if plan.batch_size < vae.training_size and (sites := global_sites_counted_per_batch(vae, x)):
        warn(
            f"The global site {sites[0]!r} is counted once in each batch, as in stock SVI, so its prior weighs "
            f"{vae.training_size / plan.batch_size:.3g} times too much. "
            "Sample it under `with self.once_per_data_set(x):`."
        )
    if loss is None and (reason := why_not_mean_field(vae, x)):
        warn(
            f"TraceMeanField_ELBO cannot apply, since {reason}. Training takes stock Pyro's Trace_ELBO, and is slower."
        )
        return Trace_ELBO()
    return loss


def _without_jit(loss: ELBO | None) -> ELBO | None:
    """A `Jit` ELBO keeps the first call's batch size and mode for good. The class that it speeds up does not."""
    if loss is None or not (type(loss).__name__.startswith("Jit") and type(loss).__module__.startswith("pyro.")):
        return loss
    plain = copy.copy(loss)
    plain.__class__ = type(loss).__bases__[0]
    return plain


def _steps_between_checks(steps: Any) -> int:
    if not isinstance(steps, int | float):  # `Plan` will say what is wrong with it
        return FEWEST_STEPS_BETWEEN_CHECKS
    return min(max(math.ceil(steps / CHECKS), FEWEST_STEPS_BETWEEN_CHECKS), MOST_STEPS_BETWEEN_CHECKS)
