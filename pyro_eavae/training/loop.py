"""The training loop: rounds of steps, each ended by validation and a checkpoint."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice

import numpy as np
import pyro
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.images import Images, batches, spread_rows
from pyro_eavae.devices import seeded
from pyro_eavae.errors import EavaeError
from pyro_eavae.models.elbo import loss_terms
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.training import workers
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.step import Step
from pyro_eavae.training.warm_start import warm_start

log = logging.getLogger(__name__)
STEPS_PER_GLANCE = 20


@dataclass
class Checkpoint:
    """All that a run needs to go on. Batches and noise follow from the seed and the step, so they need no state."""

    weights: dict[str, Tensor]
    best: dict[str, Tensor]
    optimiser: dict[str, Tensor] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)

    @property
    def step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0


def first_checkpoint(vae: EAVAE, data: Data, plan: Plan) -> Checkpoint:
    if plan.warm_start and not vae.is_trained:
        log.info("Starting the filters from ICA.")
        with seeded(plan.seed):
            warm_start(vae, data.train)
    return Checkpoint(_snapshot(vae), _snapshot(vae))


def train(vae: EAVAE, data: Data, plan: Plan, state: Checkpoint, save: Callable[[Checkpoint], None]) -> Checkpoint:
    """Train on from `state`, and leave the model with its best validation weights."""
    vae.load_state_dict(state.weights)
    images = _resident(data.train, vae.device)
    step = Step(vae, plan, images[workers.shard(torch.arange(plan.batch_size))].to(vae.device))
    step.restore(state.optimiser)
    rows = _batch_rows(len(images), plan, state.step, images.device)
    shown = log.isEnabledFor(logging.INFO) and workers.rank() == 0
    pause = 0.2 if sys.stderr.isatty() else 10  # a log file keeps every update
    with tqdm(desc="training", total=plan.steps, initial=state.step, mininterval=pause, disable=not shown) as bar:
        while not _is_done(plan, state):
            started = time.perf_counter()
            steps = range(state.step + 1, min(state.step + plan.check_every, plan.steps) + 1)
            with seeded(plan.seed, steps[0], workers.rank()):
                loss = _train_round(step, images, rows, plan, steps, bar)
            record = workers.by_leader(partial(_validate, vae, data.val, plan))
            if not math.isfinite(loss + record["val_loss"]):
                vae.load_state_dict(state.best)
                raise EavaeError(
                    f"The loss stopped being finite between steps {steps[0]} and {steps[-1]}. The checkpoint of step "
                    f"{state.step} is kept. Start again with a lower --learning-rate, or a larger --sigma."
                )
            seconds = time.perf_counter() - started + (state.history[-1]["seconds"] if state.history else 0)
            beta_z, beta_s = plan.betas(steps[-1])
            record = {"step": steps[-1], "train_loss": loss, **record, "beta_z": beta_z, "beta_s": beta_s}
            weights = _snapshot(vae)
            is_best = all(record["val_loss"] < earlier["val_loss"] for earlier in state.history)
            history = [*state.history, {**record, "seconds": seconds}]
            state = Checkpoint(weights, weights if is_best else state.best, step.state(), history)
            workers.by_leader(partial(save, state))
            bar.set_postfix(
                {name: f"{record[name]:.1f}" for name in ("val_loss", "reconstruction", "kl_z", "kl_s")}, refresh=False
            )
    vae.load_state_dict(state.best)
    vae.is_trained = True
    return state


def _train_round(step: Step, images: Images, rows: Iterator[Tensor], plan: Plan, steps: range, bar: tqdm) -> float:
    """The mean loss of the steps. It stays on the device until the round ends."""
    device, started = step.vae.device, time.perf_counter()
    batch_rows = list(islice(rows, len(steps)))
    weights = torch.tensor([(*plan.betas(n), 1 / len(batch)) for n, batch in zip(steps, batch_rows)], device=device)
    total = torch.zeros((), device=device)
    for done, (number, batch, weight) in enumerate(zip(steps, batch_rows, weights), 1):
        total += step(images[workers.shard(batch)].to(device), weight.clone(), plan.rate(number))
        bar.update()
        if number == min(STEPS_PER_GLANCE, plan.steps) and not bar.disable:
            total.item()  # wait, this once, for a GPU to catch up
            remaining = (time.perf_counter() - started) / done * plan.steps
            bar.write(f"Estimated training time: {tqdm.format_interval(remaining)} for {plan.steps:,} steps.")
    return float(total) / len(steps)


def _is_done(plan: Plan, state: Checkpoint) -> bool:
    """The steps are spent, or patience is. Checks taken while a β was still moving do not count against it."""
    if not state.history or plan.patience is None:
        return state.step >= plan.steps
    best = int(np.argmin([record["val_loss"] for record in state.history]))
    settled = [(record["beta_z"], record["beta_s"]) == plan.final_betas for record in state.history[best + 1 :]]
    return state.step >= plan.steps or sum(settled) >= plan.patience


@torch.no_grad()
def _validate(vae: EAVAE, images: Images, plan: Plan) -> dict[str, float]:
    """Always with the final βs and the same noise, so that checks compare."""
    rows = spread_rows(len(images), plan.check_images)
    with seeded(0), pyro.validation_enabled(False):
        terms = [loss_terms(vae, images[batch]) for batch in batches(rows)]
    error, kl_z, kl_s = (sum(float(part[site].sum()) for part in terms if site in part) / len(rows) for site in "xzs")
    beta_z, beta_s = plan.final_betas
    return {"val_loss": error + beta_z * kl_z + beta_s * kl_s, "reconstruction": error, "kl_z": kl_z, "kl_s": kl_s}


def _batch_rows(size: int, plan: Plan, done: int, device: torch.device) -> Iterator[Tensor]:
    """The rows of each batch after the first `done`. Each epoch has its own seeded order."""
    first, skipped = divmod(done, math.ceil(size / plan.batch_size))
    for epoch in count(first):
        order = torch.from_numpy(np.random.default_rng([plan.seed, epoch]).permutation(size)).to(device)
        yield from order.split(plan.batch_size)[skipped if epoch == first else 0 :]


def _resident(images: Images, device: torch.device) -> Images:
    """The images in the device's memory, unless they would take more than half of what is free."""
    if device.type == "cuda" and isinstance(images, Tensor) and images.nbytes > torch.cuda.mem_get_info(device)[0] / 2:
        return images
    return images.to(device)


def _snapshot(vae: EAVAE) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in vae.state_dict().items()}
