"""A recipe and the user's options, made into a plan; and what is checked before training starts."""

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
from pyro_eavae.training.plan import MOST_VALIDATED, Anneal, Plan
from pyro_eavae.training.presets import CLIP_NORM, choose_recipe

VALIDATIONS = 25  # in a run, within the limits below
FEWEST_STEPS_IN_A_ROUND, MOST_STEPS_IN_A_ROUND = 20, 1000
TRAINED_PER_VALIDATED = 12  # observations in a round, at least, so that validation takes a twentieth of the time
LIGHTER_THAN_A_NORMAL = 2.5  # the power p in a tail like exp(−|z|^p)
CHECKED_ROWS, TRIAL_ROWS = 4096, 3
LARGEST_VALUE = 1e12  # its square must fit in fp32, with room for σ and for sums


def make_plan(vae: EAVAE, data: Data, **options: Any) -> Plan:
    """The plan of the model's preset. The options are the fields of `Plan`, and `epochs`."""
    settings, options = vae.architecture, given(options)
    if "steps" in options and "epochs" in options:
        raise UsageError("Give steps or epochs, not both.")
    for name in ("epochs", "batch_size"):
        if not 1 <= options.get(name, 1) <= 10**6:
            raise UsageError(f"{name}: it must be from 1 to 1,000,000 (got {options[name]}).")
    if options.get("warm_start") and not isinstance(vae.decoder, LinearDecoder):
        raise UsageError("The warm start needs our linear decoder. Use --network dense.")
    recipe = choose_recipe(data, settings.preset, settings.model, settings.twin_of, settings.network, settings.encoder)
    is_ours = isinstance(vae.decoder, LinearDecoder) and not settings.own_decoder
    if not (is_ours and all(weight.requires_grad for weight in vae.decoder.parameters())):
        recipe["warm_start"] = False
    if tail_power(vae.queries.prior_of("z")) > LIGHTER_THAN_A_NORMAL:
        recipe["clip_norm"] = CLIP_NORM  # the gradient grows faster than z does, so one rare unit would derail Adam

    fields = recipe | options
    fields["batch_size"] = min(fields["batch_size"], len(data.train))
    steps_per_epoch = math.ceil(len(data.train) / fields["batch_size"])
    if "epochs" in fields and "steps" not in options:
        fields["steps"] = fields["epochs"] * steps_per_epoch
    if settings.preset == "paper":  # it keeps the best epoch
        fields = {"check_every": steps_per_epoch, "check_images": len(data.val)} | fields
    fields.setdefault("check_every", _steps_in_a_round(fields["steps"], fields["batch_size"], len(data.val)))
    plan = Plan.checked(**{name: fields.get(name) for name in Plan.model_fields})
    return plan if vae.queries.has_builtin_sites else _without_ignored_betas(plan, vae, data, options)


def _without_ignored_betas(plan: Plan, vae: EAVAE, data: Data, options: dict[str, Any]) -> Plan:
    """A β must reach both `model` and `guide`. If it does not, a preset's gives way, and a user's is refused."""
    ignored = validate.try_user_code(lambda: validate.sites_that_ignore_beta(vae, _trial_batch(vae, data)))
    for site, side in ignored.items():
        name = f"beta_{site}"
        beta, fault = getattr(plan, name), f"The {side} does not scale {site} by {name}"
        if beta.start == beta.end == 1:
            continue
        if name in options:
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
    if vae.architecture.likelihood == "structured" and data.has_missing and len(data.shape) > 1:
        raise UsageError("The structured likelihood cannot train on pictures with NaN. Use --likelihood normal.")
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


def _steps_in_a_round(steps: Any, batch_size: int, held_out: int) -> int:
    usual = math.ceil(steps / VALIDATIONS) if isinstance(steps, int) else 0  # `Plan` will say what else is wrong
    fewest = max(FEWEST_STEPS_IN_A_ROUND, TRAINED_PER_VALIDATED * min(held_out, MOST_VALIDATED) // batch_size)
    return min(max(usual, fewest), MOST_STEPS_IN_A_ROUND)
