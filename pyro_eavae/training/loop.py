"""The training loop: rounds of steps, each ended by a validation and a checkpoint."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice

import numpy as np
import torch
from pyro.infer import ELBO
from torch import Tensor
from tqdm.auto import tqdm

from pyro_eavae.batching import batches, subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.devices import seeded
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.infer.elbo import loss_terms
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.infer.sites import read_sites
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.fingerprint import AnotherModel, restore, snapshot, without_fingerprint
from pyro_eavae.models.priors import is_named
from pyro_eavae.observations import Observations
from pyro_eavae.progress import progress_bar
from pyro_eavae.training import distributed
from pyro_eavae.training.ica import spare_unit_masks, warm_start
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.step import Step

log = logging.getLogger(__name__)
STEPS_BEFORE_THE_ESTIMATE = 20  # of the time that training will take
STEPS_BETWEEN_FLUSHES = 100  # of vanishing weights to zero

Metrics = dict[str, float]
Callback = Callable[[Metrics], bool | None]


@dataclass
class Checkpoint:
    """All that a run needs to go on. Batches and noise follow from the seed and the step, so they need no state.

    `best` holds the weights with the lowest validation loss, and `history` one row of metrics for each validation.
    """

    weights: dict[str, Tensor]
    best: dict[str, Tensor]
    optimiser: dict[str, Tensor] = field(default_factory=dict)
    history: list[Metrics] = field(default_factory=list)

    @property
    def step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0


def first_checkpoint(vae: EAVAE, data: Data, plan: Plan) -> Checkpoint:
    if plan.warm_start and vae.is_as_built:
        log.info("Starting the filters from ICA.")
        with seeded(plan.seed):
            warm_start(vae, data)
    weights = snapshot(vae, with_fingerprint=vae.has_own_code)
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
    """Train on from `state`, and leave the model with its best validation weights, in evaluation mode."""
    try:
        restore(vae, state.weights)
    except AnotherModel as error:
        raise UsageError(f"The run was started in another model: {error}.") from None
    vae.train()
    training_set = TrainingSet(data, plan, vae.device)
    step = Step(vae, plan, training_set.share_of(torch.arange(plan.batch_size)), loss)
    for name, moment in state.optimiser.items():
        step.state[name].copy_(moment)
    is_shown = log.isEnabledFor(logging.INFO) and distributed.rank() == 0
    with progress_bar(desc="training", total=plan.steps, initial=state.step, disable=not is_shown) as bar:
        while not _is_done(plan, state):
            started = time.perf_counter()
            steps = range(state.step + 1, min(state.step + plan.check_every, plan.steps) + 1)
            with seeded(plan.seed, steps[0], distributed.rank()):
                train_loss = _train_round(step, training_set, steps, bar)
            metrics = distributed.on_rank_zero(partial(_validate, vae, data, plan, loss))
            if not math.isfinite(train_loss + metrics["val_loss"]):
                restore(vae, without_fingerprint(state.best))
                raise _diverged(vae, steps)

            seconds = time.perf_counter() - started + (state.history[-1]["seconds"] if state.history else 0)
            beta_z, beta_s = plan.betas(steps[-1])
            metrics = {"step": steps[-1], "train_loss": train_loss, **metrics}
            metrics |= {"beta_z": beta_z, "beta_s": beta_s, "seconds": seconds}
            weights = snapshot(vae, with_fingerprint=vae.has_own_code)
            is_best = all(metrics["val_loss"] < earlier["val_loss"] for earlier in state.history)
            state = Checkpoint(weights, weights if is_best else state.best, step.state, [*state.history, metrics])
            distributed.on_rank_zero(partial(save, state))

            shown = {name: f"{metrics[name]:.1f}" for name in ("val_loss", "reconstruction", "kl_z", "kl_s")}
            bar.set_postfix(shown, refresh=False)
            if callback and distributed.on_rank_zero(partial(_asks_to_stop, callback, metrics)):
                break
    restore(vae, without_fingerprint(state.best))  # a callback may have changed a setting of the user's code since
    vae.is_trained = True
    vae.eval()
    return replace(state, best=snapshot(vae, with_fingerprint=vae.has_own_code))


class TrainingSet:
    """The training split, on the device unless it would take more than half of the memory that is free there."""

    def __init__(self, data: Data, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        # The values may be a set that makes its batches on demand, which is indexed as a tensor is.
        self.all = Observations(data.train, covariates=data.covariates.get("train"))  # type: ignore[arg-type]
        has_room = device.type != "cuda" or 4 * data.train.shape.numel() < torch.cuda.mem_get_info(device)[0] / 2
        if isinstance(data.train, Tensor) and has_room:
            self.all = self.all.to(device)

    def rows_after(self, done: int) -> Iterator[Tensor]:
        """The rows of each batch after the first `done`. Each epoch has its own seeded order."""
        first, skipped = divmod(done, math.ceil(len(self.all) / self.plan.batch_size))
        for epoch in count(first):
            order = torch.from_numpy(np.random.default_rng([self.plan.seed, epoch]).permutation(len(self.all)))
            yield from order.to(self.all.values.device).split(self.plan.batch_size)[skipped if epoch == first else 0 :]

    def share_of(self, rows: Tensor) -> Observations:
        """This process's part of a batch."""
        return self.all[distributed.shard(rows)].to(self.device)


def _train_round(step: Step, training_set: TrainingSet, steps: range, bar: tqdm) -> float:
    """The mean loss of the steps. It stays on the device until the round ends."""
    plan, device, started = step.plan, step.vae.device, time.perf_counter()
    batch_rows = list(islice(training_set.rows_after(steps[0] - 1), len(steps)))
    listed = [(*plan.betas(n), 1 / len(rows), plan.weight_of_faded(n)) for n, rows in zip(steps, batch_rows)]
    coefficients = torch.tensor(listed, device=device)
    step.gradient_masks = spare_unit_masks(step.vae)
    if step.vae.has_own_code:
        step.verify(training_set.share_of(max(batch_rows, key=len)))
    total = torch.zeros((), device=device)
    for index, number in enumerate(steps):
        total += step(training_set.share_of(batch_rows[index]), coefficients[index].clone(), plan.rate(number))
        if number % STEPS_BETWEEN_FLUSHES == 0:
            step.drop_vanishing()
        bar.update()
        if number == min(STEPS_BEFORE_THE_ESTIMATE, plan.steps) and not bar.disable:
            total.item()  # wait, this once, for a GPU to catch up
            seconds = (time.perf_counter() - started) / (index + 1) * plan.steps
            bar.write(f"Estimated training time: {tqdm.format_interval(seconds)} for {plan.steps:,} steps.")
    return float(total) / len(steps)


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

    def means(betas: tuple[float, float], elbo: ELBO | None = None) -> Metrics:
        totals = Counter[str]()
        with evaluating(vae), seeded(0):  # the same noise each time, so that validations can be compared
            for some in batches(rows):
                batch = data.observations("val", some).to(vae.device)
                if elbo is None:
                    terms = loss_terms(vae, batch.values, *betas, **batch.keywords)
                    totals.update({name: float(term.sum()) for name, term in terms.items()})
                else:
                    totals["total"] += elbo.loss(vae.model, vae.guide, batch.values, *betas, **batch.keywords)
        return {name: float(total) / len(rows) for name, total in totals.items()}

    terms, sites = means((1.0, 1.0)), read_sites(vae)
    weighted = terms if loss is None and plan.final_betas == (1, 1) else means(plan.final_betas, loss)
    reconstruction = sum(term for name, term in terms.items() if sites[name].is_observed)
    kls = {f"kl_{name}": term for name, term in terms.items() if not sites[name].is_observed}
    return {"val_loss": sum(weighted.values()), "reconstruction": reconstruction, "kl_z": 0.0, "kl_s": 0.0, **kls}


def _diverged(vae: EAVAE, steps: range) -> EavaeError:
    advice = "Check that the data is scaled to about 1, or start again with a lower --learning-rate or larger --sigma."
    if swapped := [str(prior.spec) for prior in vae.priors.values() if not is_named(prior.spec)]:
        advice = f"The prior {' or '.join(swapped)} may be too extreme: try --clip-norm 100, or a milder one. {advice}"
    return EavaeError(
        f"The loss stopped being finite between steps {steps[0]} and {steps[-1]}. The weights from before that are "
        f"kept. {advice}"
    )
