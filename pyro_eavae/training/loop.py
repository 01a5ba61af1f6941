"""The training loop: rounds of steps, each ended by validation and a checkpoint."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from pyro.infer import ELBO
from torch import Tensor
from tqdm.auto import tqdm

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.images import Images, batches, spread_rows
from pyro_eavae.devices import seeded
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.models.elbo import loss_terms
from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.priors import is_named
from pyro_eavae.models.sites import read_sites
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.models.weights import AnotherModel, restore, snapshot, without_witness
from pyro_eavae.progress import progress_bar
from pyro_eavae.training import workers
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.spare_units import gradient_masks
from pyro_eavae.training.step import STEPS_PER_SWEEP, Step
from pyro_eavae.training.warm_start import warm_start

log = logging.getLogger(__name__)
STEPS_PER_GLANCE = 20
VAST_KL = 1e3  # nats for each latent

Metrics = dict[str, float]
Callback = Callable[[Metrics], bool | None]


@dataclass
class Checkpoint:
    """All that a run needs to go on. Batches and noise follow from the seed and the step, so they need no state."""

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
            warm_start(vae, data.train)
    weights = snapshot(vae, witnessed=vae.has_own_code)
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
    images = _resident(data.train, vae.device)
    step = Step(vae, plan, images[workers.shard(torch.arange(plan.batch_size))].to(vae.device), loss)
    step.restore(state.optimiser)
    rows = _batch_rows(len(images), plan, state.step, images.device)
    shown = log.isEnabledFor(logging.INFO) and workers.rank() == 0
    with progress_bar(desc="training", total=plan.steps, initial=state.step, disable=not shown) as bar:
        while not _is_done(plan, state):
            started = time.perf_counter()
            steps = range(state.step + 1, min(state.step + plan.check_every, plan.steps) + 1)
            step.gradient_masks = gradient_masks(vae)
            with seeded(plan.seed, steps[0], workers.rank()):
                train_loss = _train_round(step, images, rows, plan, steps, bar)
            metrics = workers.by_leader(partial(_validate, vae, data.val, plan, loss))
            if not math.isfinite(train_loss + metrics["val_loss"]):
                restore(vae, without_witness(state.best))
                raise _diverged(vae, data.val, plan, steps)
            seconds = time.perf_counter() - started + (state.history[-1]["seconds"] if state.history else 0)
            beta_z, beta_s = plan.betas(steps[-1])
            metrics = {"step": steps[-1], "train_loss": train_loss, **metrics}
            metrics |= {"beta_z": beta_z, "beta_s": beta_s, "seconds": seconds}
            weights = snapshot(vae, witnessed=vae.has_own_code)
            is_best = all(metrics["val_loss"] < earlier["val_loss"] for earlier in state.history)
            state = Checkpoint(weights, weights if is_best else state.best, step.state(), [*state.history, metrics])
            workers.by_leader(partial(save, state))
            bar.set_postfix(
                {name: f"{metrics[name]:.1f}" for name in ("val_loss", "reconstruction", "kl_z", "kl_s")}, refresh=False
            )
            if callback and workers.by_leader(partial(_asks_to_stop, callback, metrics)):
                break
    restore(vae, without_witness(state.best))  # a callback may have changed a setting of the user's code since
    vae.is_trained = True
    vae.eval()
    return replace(state, best=snapshot(vae, witnessed=vae.has_own_code))


def _train_round(step: Step, images: Images, rows: Iterator[Tensor], plan: Plan, steps: range, bar: tqdm) -> float:
    """The mean loss of the steps. It stays on the device until the round ends."""
    device, started = step.vae.device, time.perf_counter()
    batch_rows = list(islice(rows, len(steps)))
    listed = [(*plan.betas(n), 1 / len(batch), plan.weight_of_faded(n)) for n, batch in zip(steps, batch_rows)]
    factors = torch.tensor(listed, device=device)
    if step.vae.has_own_code:
        step.verify(images[workers.shard(max(batch_rows, key=len))].to(device))
    total = torch.zeros((), device=device)
    for done, (number, batch, its_factors) in enumerate(zip(steps, batch_rows, factors), 1):
        total += step(images[workers.shard(batch)].to(device), its_factors.clone(), plan.rate(number))
        if number % STEPS_PER_SWEEP == 0:
            step.drop_vanishing()
        bar.update()
        if number == min(STEPS_PER_GLANCE, plan.steps) and not bar.disable:
            total.item()  # wait, this once, for a GPU to catch up
            remaining = (time.perf_counter() - started) / done * plan.steps
            bar.write(f"Estimated training time: {tqdm.format_interval(remaining)} for {plan.steps:,} steps.")
    return float(total) / len(steps)


def _asks_to_stop(callback: Callback, metrics: Metrics) -> bool:
    """Only True does. A callback such as `lambda row: file.write(...)` returns a number without meaning anything."""
    answer = callback(dict(metrics))
    return isinstance(answer, bool | np.bool_ | torch.BoolTensor) and bool(answer)


def _is_done(plan: Plan, state: Checkpoint) -> bool:
    """The steps are spent, or patience is. Checks taken while a β was still moving do not count against it."""
    if not state.history or plan.patience is None:
        return state.step >= plan.steps
    best = int(np.argmin([record["val_loss"] for record in state.history]))
    settled = [(record["beta_z"], record["beta_s"]) == plan.final_betas for record in state.history[best + 1 :]]
    return state.step >= plan.steps or sum(settled) >= plan.patience


def _validate(vae: EAVAE, images: Images, plan: Plan, loss: ELBO | None = None) -> Metrics:
    """The loss at the final βs, and its terms without them: that of all observed sites, and each latent's KL."""

    def terms_at(betas: tuple[float, float]) -> Metrics:
        return _mean_over(vae, images, plan, lambda x: loss_terms(vae, x, *betas))

    weighted = terms = terms_at((1.0, 1.0))
    if loss is not None:
        weighted = _mean_over(vae, images, plan, lambda x: {"": loss.loss(vae.model, vae.guide, x, *plan.final_betas)})
    elif plan.final_betas != (1, 1):
        weighted = terms_at(plan.final_betas)
    sites = read_sites(vae, images[:1].to(vae.device))
    reconstruction = sum(term for name, term in terms.items() if sites[name].is_observed)
    kls = {f"kl_{name}": term for name, term in terms.items() if not sites[name].is_observed}
    return {"val_loss": sum(weighted.values()), "reconstruction": reconstruction, "kl_z": 0.0, "kl_s": 0.0, **kls}


@torch.no_grad()
def _mean_over(vae: EAVAE, images: Images, plan: Plan, terms_of: Callable[[Tensor], dict[str, Any]]) -> Metrics:
    """Per image, and always with the same noise, so that checks compare."""
    rows, totals = spread_rows(len(images), plan.check_images), Counter[str]()
    with evaluating(vae), seeded(0):
        for batch in batches(rows):
            terms = terms_of(images[batch].to(vae.device))
            totals.update({name: float(torch.as_tensor(term).sum()) for name, term in terms.items()})
    return {name: total / len(rows) for name, total in totals.items()}


def _diverged(vae: EAVAE, images: Images, plan: Plan, steps: range) -> EavaeError:
    """The model has its last good weights. A user's prior whose KL is already vast with those is to blame."""
    metrics = _validate(vae, images, plan)
    kls = {name.removeprefix("kl_"): abs(value) for name, value in metrics.items() if name.startswith("kl_")}
    swapped = {site: prior.spec for site, prior in vae.priors.items() if not is_named(prior.spec)}
    vast = [site for site in swapped if not kls[site] < VAST_KL * vae.architecture.latents]
    advice = "Start again with a lower --learning-rate, or a larger --sigma."
    if vast:
        advice = f"The KL of {vast[0]} was {kls[vast[0]]:.3g} before that: its prior, {swapped[vast[0]]}, is too "
        advice += "extreme for its guide. Start again with a prior whose mass lies nearer to 1."
    elif swapped:
        listed = " or ".join(map(str, swapped.values()))
        advice = f"The prior {listed} may be too extreme: try --clip-norm 100, or a milder one. {advice}"
    elif not math.isfinite(metrics["val_loss"]):
        advice = "It was not finite before any step either. Scale the images to about 1, and check any code of yours."
    return EavaeError(
        f"The loss stopped being finite between steps {steps[0]} and {steps[-1]}. The checkpoint of step "
        f"{steps[0] - 1} is kept. {advice}"
    )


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
