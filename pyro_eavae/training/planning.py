"""A recipe and the user's choices, made into a plan; and what is checked before training starts."""

import copy
import math
from functools import partial
from typing import Any

import torch
from pyro.infer import ELBO, Trace_ELBO, TraceEnum_ELBO, TraceTMC_ELBO

from pyro_eavae.batching import subsample_batches
from pyro_eavae.data.dataset import SPLITS, Data
from pyro_eavae.devices import seeded
from pyro_eavae.distributions.summaries import tail_power
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.models import validate
from pyro_eavae.models.decoders import LinearDecoder
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.observations import Observations
from pyro_eavae.settings import given
from pyro_eavae.training.plan import Anneal, Plan
from pyro_eavae.training.presets import CLIP_NORM, Request, choose_recipe

VALIDATIONS = 25  # in a run, within the limits below
FEWEST_STEPS_IN_A_ROUND, MOST_STEPS_IN_A_ROUND = 20, 1000
TRAINED_PER_VALIDATED = 12  # observations in a round, at least, so that validation takes a twentieth of the time
LIGHTER_THAN_A_NORMAL = 2.5  # the power p in a tail like exp(−|z|^p)
CHECKED_ROWS, TRIAL_ROWS = 4096, 3
LARGEST_VALUE = 1e12  # its square must fit in fp32, with room for σ and for sums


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
    usual = {name: value for name, value in vars(recipe).items() if name in Plan.model_fields}
    usual |= {"steps": steps, "batch_size": batch_size}
    usual["warm_start"] = recipe.warm_start and is_linear and starts_at_random
    if tail_power(vae.queries.prior_of("z")) > LIGHTER_THAN_A_NORMAL:
        usual["clip_norm"] = CLIP_NORM  # the gradient grows faster than z does, so one rare unit would derail Adam
    if settings.preset == "paper":  # it keeps the best epoch
        usual |= {"check_every": steps_per_epoch, "check_images": len(data.val)}
    elif recipe.check_every is None:
        usual["check_every"] = _steps_in_a_round(steps, batch_size, min(len(data.val), recipe.check_images))
    plan = Plan.checked(**usual | choices)
    return plan if vae.queries.has_builtin_sites else _without_ignored_betas(plan, vae, data, choices)


def _without_ignored_betas(plan: Plan, vae: EAVAE, data: Data, choices: dict[str, Any]) -> Plan:
    """A β must reach both `model` and `guide`. If it does not, a preset's gives way, and a user's is refused."""
    for site, side in validate.try_user_code(
        lambda: validate.sites_that_ignore_beta(vae, _trial_batch(vae, data))
    ).items():
        name = f"beta_{site}"
        beta, fault = getattr(plan, name), f"The {side} does not scale {site} by {name}"
        if beta.start == beta.end == 1:
            continue
        if name in choices:
            raise UsageError(f"{fault}. Sample it under `poutine.scale(scale={name})` there, or leave {name} at 1.")
        if beta.end != 1:
            warn(f"{fault}, so training takes β = 1 in place of the preset's {beta.end:g}.")
        plan = plan.model_copy(update={name: Anneal()})
    return plan


def _trial_batch(vae: EAVAE, data: Data) -> Observations:
    return data.observations("train", slice(TRIAL_ROWS), vae.queries.reads_labels).to(vae.device)


def check_data(vae: EAVAE, data: Data) -> None:
    """Refuse data that the model cannot be trained on, or tested on afterwards."""
    if data.shape != vae.architecture.shape:
        raise UsageError(f"The model was built for the shape {vae.architecture.shape}, and the data's is {data.shape}.")
    if vae.queries.reads_labels and not data.labels.keys() >= {"train", "val"}:
        raise UsageError("The model has an argument `labels`, and the data has none.")
    noun, unit = ("vectors", "values") if len(data.shape) == 1 else ("images", "pixels")
    for split in SPLITS:
        whole = getattr(data, split)
        count = CHECKED_ROWS if data.source else len(whole)  # a source has checked all of its own
        for batch in subsample_batches(whole, count):
            if batch.isinf().any():
                raise UsageError(f"The {split} {noun} have infinite {unit}.")
            if not data.has_missing and batch.isnan().any():
                raise UsageError(f"The {split} {noun} have NaN, which is taken as missing only in arrays and tables.")
            if (largest := float(batch.nan_to_num(0).abs().max())) > LARGEST_VALUE:
                raise UsageError(f"The {split} {noun} have {unit} as large as {largest:.3g}. Scale them to about 1.")
            vae.parts.likelihood.check(batch.nan_to_num(0))


def choose_loss(vae: EAVAE, data: Data, plan: Plan, loss: ELBO | None) -> ELBO | None:
    """The user's ELBO, or None for `TraceMeanField_ELBO`. It says where a user's program will not train as it reads."""
    if not (loss is None or isinstance(loss, ELBO)):
        raise UsageError(f"loss must be an instance of a Pyro ELBO, such as Trace_ELBO(). This is {loss!r:.60}.")
    loss = _without_jit(loss)
    batch = _trial_batch(vae, data)
    if vae.parts.has_user_code:
        validate.check_program(vae, batch, enumerates=isinstance(loss, TraceEnum_ELBO | TraceTMC_ELBO))
    if loss is not None:
        trial = partial(loss.loss, vae.model, vae.guide, batch.values, *plan.final_betas, **batch.keywords)
        with evaluating(vae), seeded(0), torch.no_grad():
            validate.try_user_code(trial, type(loss).__name__)
    if not vae.parts.has_user_code:
        return loss
    if plan.batch_size < vae.training_size and (sites := validate.global_sites_counted_per_batch(vae, batch)):
        warn(
            f"The global site {sites[0]!r} is counted once in each batch, as in stock SVI, so its prior weighs "
            f"{vae.training_size / plan.batch_size:.3g} times too much. "
            "Sample it under `with self.once_per_data_set(x):`."
        )
    if loss is None and (reason := validate.why_not_mean_field(vae, batch)):
        warn(f"TraceMeanField_ELBO cannot apply, since {reason}. Training takes Pyro's Trace_ELBO, and is slower.")
        return Trace_ELBO()
    return loss


def _without_jit(loss: ELBO | None) -> ELBO | None:
    """A `Jit` ELBO keeps the first call's batch size and mode for good. The class that it speeds up does not."""
    if loss is None or not (type(loss).__name__.startswith("Jit") and type(loss).__module__.startswith("pyro.")):
        return loss
    plain = copy.copy(loss)
    plain.__class__ = type(loss).__bases__[0]
    return plain


def _steps_in_a_round(steps: Any, batch_size: int, validated: int) -> int:
    usual = math.ceil(steps / VALIDATIONS) if isinstance(steps, int) else 0  # `Plan` will say what else is wrong
    fewest = max(FEWEST_STEPS_IN_A_ROUND, TRAINED_PER_VALIDATED * validated // batch_size)
    return min(max(usual, fewest), MOST_STEPS_IN_A_ROUND)
