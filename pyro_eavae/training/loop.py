"""The training loop: rounds of steps, each ended by a validation and a checkpoint."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from pyro.infer import ELBO
from torch import Tensor
from tqdm.auto import tqdm

from pyro_eavae.batching import chunk_size, free_memory, in_chunks, join_batches, subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import seeded
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.infer.elbo import loss_terms
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.infer.sites import read_sites
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.fingerprint import restore, snapshot, without_fingerprint
from pyro_eavae.models.priors import is_named
from pyro_eavae.observations import Observations
from pyro_eavae.progress import progress_bar
from pyro_eavae.training import distributed, noise
from pyro_eavae.training.ica import warm_start
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.step import TrainingStep

log = logging.getLogger(__name__)
STEPS_BEFORE_THE_ESTIMATE = 20  # of the time that training will take
STEPS_BETWEEN_FLUSHES = 100  # of vanishing weights to zero
VALIDATED_AT_ONCE = 512  # on a CPU
ROOM_FOR_A_VALUE = 16  # free bytes on a GPU: the training set stays there if it takes about a quarter of them

Metrics = dict[str, float]
Callback = Callable[[Metrics], bool | None]


@dataclass
class Checkpoint:
    """All that a run needs to go on. Batches and noise follow from the seed and the step, so they need no state.

    `best` holds the weights with the lowest validation loss, and `history` one row of metrics for each validation.
    A run `is_stopped` once its callback has asked for that.
    """

    weights: dict[str, Tensor]
    best: dict[str, Tensor]
    optimiser: dict[str, Tensor] = field(default_factory=dict)
    history: list[Metrics] = field(default_factory=list)
    is_stopped: bool = False

    @property
    def step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0


def first_checkpoint(vae: EAVAE, data: Data, plan: Plan) -> Checkpoint:
    if plan.warm_start and vae.parts.are_as_built:
        log.info("Starting the filters from ICA.")
        with seeded(plan.seed):
            warm_start(vae, data)
    noise.start(vae)
    weights = snapshot(vae, with_fingerprint=vae.parts.has_user_code)
    return Checkpoint(weights, weights)


def train(
    vae: EAVAE,
    data: Data,
    plan: Plan,
    state: Checkpoint,
    save: Callable[[Checkpoint], None],
    loss: ELBO | None = None,
    callback: Callback | None = None,
) -> Checkpoint:
    """Train on from `state`, whose weights the model has. It ends with its best weights, in evaluation mode."""
    vae.train()
    training_set = TrainingSet(data, plan, vae.device, vae.queries.reads_labels)
    step = TrainingStep(vae, plan, training_set.batch(training_set.rows_of(range(1, 2))[0]), loss)
    for name, moment in state.optimiser.items():
        step.state[name].copy_(moment)
    is_shown = log.isEnabledFor(logging.INFO) and distributed.rank() == 0
    with progress_bar(desc="training", total=plan.steps, initial=state.step, disable=not is_shown) as bar:
        while not (state.is_stopped or _is_done(plan, state)):
            started = time.perf_counter()
            steps = range(state.step + 1, min(state.step + plan.check_every, plan.steps) + 1)
            noise.measure_while_white(vae, data)
            with seeded(plan.seed, steps[0], distributed.rank()):
                step.prepare(training_set.batch(training_set.rows_of(steps[:1])[0]))
                train_loss = float(_train_round(step, training_set, steps, bar))
            metrics = distributed.on_rank_zero(partial(_validate, vae, data, plan, loss))
            if not math.isfinite(train_loss + metrics["val_loss"]):
                restore(vae, without_fingerprint(state.best))
                raise _diverged(vae, steps)

            seconds = time.perf_counter() - started + (state.history[-1]["seconds"] if state.history else 0)
            beta_z, beta_s = plan.betas(steps[-1])
            metrics = {"step": steps[-1], "train_loss": train_loss, **metrics}
            metrics |= {"beta_z": beta_z, "beta_s": beta_s, "seconds": seconds}
            weights = snapshot(vae, with_fingerprint=vae.parts.has_user_code)
            is_best = all(metrics["val_loss"] < earlier["val_loss"] for earlier in state.history)
            state = Checkpoint(weights, weights if is_best else state.best, step.state, [*state.history, metrics])
            distributed.on_rank_zero(partial(save, state))

            shown = {name: f"{metrics[name]:.1f}" for name in ("val_loss", "reconstruction", "kl_z", "kl_s")}
            bar.set_postfix(shown, refresh=False)
            if callback and distributed.on_rank_zero(partial(_asks_to_stop, callback, metrics)):
                state.is_stopped = True  # saved, since measuring the model may yet take minutes
                distributed.on_rank_zero(partial(save, state))
    restore(vae, without_fingerprint(state.best))  # a callback may have changed a setting of the user's code since
    noise.finish(vae, data)
    vae.parts.mark_trained()
    vae.eval()
    return replace(state, best=snapshot(vae, with_fingerprint=vae.parts.has_user_code))


class TrainingSet:
    """The batches of the training split. All have one size, so that one graph takes every step."""

    def __init__(self, data: Data, plan: Plan, device: torch.device, with_labels: bool = False) -> None:
        if plan.batch_size < distributed.world_size():
            raise UsageError(f"A batch of {plan.batch_size} is too small for {distributed.world_size()} processes.")
        self.count, self.plan, self.device, self.on_device = len(data.train), plan, device, None
        self.read = partial(data.observations, "train", with_labels=with_labels)
        is_fixed = isinstance(data.train, Tensor) or data.source  # a user's Dataset may be augmented at each reading
        if device.type != "cpu" and is_fixed and ROOM_FOR_A_VALUE * data.train.shape.numel() < free_memory(device):
            parts = map(self.batch, torch.arange(self.count).split(chunk_size(math.prod(data.shape))))
            values, *known = join_batches((part.values, *part.keywords.values()) for part in parts)
            self.on_device = Observations(values, **dict(zip(self.read([0]).keywords, known)))

    def rows_of(self, steps: range) -> Tensor:
        """This process's rows for each of the steps, which count from 1.

        Each epoch has its own seeded order. Its last batch is filled up from the start of that order.
        """
        count, size = self.count, self.plan.batch_size
        per_epoch = math.ceil(count / size)
        first, skipped = divmod(steps[0] - 1, per_epoch)
        epochs = range(first, math.ceil(steps[-1] / per_epoch))
        orders = [np.random.default_rng([self.plan.seed, epoch]).permutation(count) for epoch in epochs]
        rows = torch.from_numpy(np.concatenate([np.resize(order, (per_epoch, size)) for order in orders]))
        rows = distributed.shard(rows[skipped : skipped + len(steps)]).contiguous()
        return rows if self.on_device is None else rows.to(self.device, non_blocking=True)

    def batch(self, rows: Tensor) -> Observations:
        if self.on_device is not None:
            return self.on_device[rows]
        batch, upload = self.read(rows), partial(Tensor.to, device=self.device, non_blocking=True)
        return Observations(upload(batch.values), **{name: upload(known) for name, known in batch.keywords.items()})


def _train_round(step: TrainingStep, training_set: TrainingSet, steps: range, bar: tqdm) -> Tensor:
    """The mean loss of the steps. The host never waits for the device here."""
    plan, device, started = step.plan, step.vae.device, time.perf_counter()
    listed = [(*plan.betas(number), 1 / plan.batch_size, plan.weight_of_faded(number)) for number in steps]
    all_coefficients = torch.tensor(listed).to(device, non_blocking=True)
    total = torch.zeros((), device=device)
    for number, rows, coefficients in zip(steps, training_set.rows_of(steps), all_coefficients):
        noise.blend(step.vae, number / plan.steps)
        total += step(training_set.batch(rows), coefficients.clone(), plan.rate(number))
        if number % STEPS_BETWEEN_FLUSHES == 0 and total.is_cpu:
            step.drop_vanishing()
        bar.update()
        if number == min(STEPS_BEFORE_THE_ESTIMATE, plan.steps) and total.is_cpu and not bar.disable:
            seconds = (time.perf_counter() - started) / (number - steps[0] + 1) * plan.steps
            bar.write(f"Estimated training time: {tqdm.format_interval(seconds)} for {plan.steps:,} steps.")
    return total / len(steps)


def _asks_to_stop(callback: Callback, metrics: Metrics) -> bool:
    """Only True does. A callback such as `lambda row: file.write(...)` returns a number without meaning anything."""
    answer = callback(dict(metrics))
    return isinstance(answer, bool | np.bool_ | torch.BoolTensor) and bool(answer)


def _is_done(plan: Plan, state: Checkpoint) -> bool:
    """The steps are spent, or patience is. Validations while a β was still moving do not count against it."""
    if not state.history or plan.patience is None:
        return state.step >= plan.steps
    best = int(np.argmin([row["val_loss"] for row in state.history]))
    settled = [(row["beta_z"], row["beta_s"]) == plan.final_betas for row in state.history[best + 1 :]]
    return state.step >= plan.steps or sum(settled) >= plan.patience


@torch.no_grad()
def _validate(vae: EAVAE, data: Data, plan: Plan, loss: ELBO | None) -> Metrics:
    """The loss at the final βs, and its terms without them: that of all observed sites, and each latent's KL."""
    rows = subsample_rows(len(data.val), plan.check_images)

    def totals(betas: tuple[float, float], elbo: ELBO | None, some: slice) -> Metrics:
        batch = data.observations("val", rows[some], with_labels=vae.queries.reads_labels).to(vae.device)
        if elbo is not None:
            return {"total": elbo.loss(vae.model, vae.guide, batch.values, *betas, **batch.keywords)}
        terms = loss_terms(vae, batch.values, *betas, **batch.keywords)
        return {name: float(term.sum()) for name, term in terms.items()}

    def means(betas: tuple[float, float], elbo: ELBO | None = None) -> Metrics:
        work = partial(totals, betas, elbo)
        with evaluating(vae), seeded(0):  # the same noise each time, so that validations can be compared
            parts = list(in_chunks(work, len(rows), math.prod(data.shape), vae.device, VALIDATED_AT_ONCE))
        return {name: float(sum(part[name] for part in parts)) / len(rows) for name in parts[0]}

    terms, latents = means((1.0, 1.0)), [name for name, site in read_sites(vae).items() if not site.is_observed]
    weighted = terms if loss is None and plan.final_betas == (1, 1) else means(plan.final_betas, loss)
    reconstruction = sum(term for name, term in terms.items() if name not in latents)
    kls = {f"kl_{name}": term for name, term in terms.items() if name in latents}
    return {"val_loss": sum(weighted.values()), "reconstruction": reconstruction, "kl_z": 0.0, "kl_s": 0.0, **kls}


def _diverged(vae: EAVAE, steps: range) -> EavaeError:
    advice = "Check that the data is scaled to about 1, or start again with a lower --learning-rate or larger --sigma."
    if swapped := [str(prior.spec) for prior in vae.parts.priors.values() if not is_named(prior.spec)]:
        advice = f"The prior {' or '.join(swapped)} may be too extreme: try --clip-norm 100, or a milder one. {advice}"
    return EavaeError(
        f"The loss stopped being finite between steps {steps[0]} and {steps[-1]}. The weights from before that are "
        f"kept. {advice}"
    )
