"""One step of stochastic variational inference, with one fused Adam."""

from contextlib import nullcontext

import torch
from pyro.infer import ELBO
from torch import Tensor

from pyro_eavae.devices import has_bf16
from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.training import workers
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.tuned import TunedGradients

STEPS_TO_RECORD = 250  # recording takes as long as it saves in this many
# Compiling takes about half a minute. It is decided from the plan, never from a clock, so a resumed run decides alike.
STEPS_TO_COMPILE, STEPS_TO_COMPILE_IF_LARGE, LARGE_WORK = 5000, 1000, 1e12
# Adam moves a weight by about its rate in a step, and a prior's few parameters have much further to go than a filter's.
PRIOR_PACE = 10
PIXELS_PER_USE = 64  # of a typical weight in our convolutional networks
VANISHING, STEPS_PER_SWEEP = 1e-25, 100  # from there, a dead unit's weight takes some 500 steps to turn subnormal


def work_of_a_step(vae: EAVAE, plan: Plan) -> int:
    """Roughly, the multiply-adds of a batch's forward pass. A convolution uses each weight in many places."""
    _, height, width = vae.architecture.shape
    uses = max(1, height * width // PIXELS_PER_USE) if vae.architecture.network == "conv" else 1
    return plan.batch_size * uses * sum(weight.numel() for weight in vae.parameters())


class Step:
    """Takes the gradient from a Pyro ELBO, or from the tuned recording of the default one, and updates the weights."""

    def __init__(
        self, vae: EAVAE, plan: Plan, example: Tensor, loss: ELBO | None = None, compiled: bool | None = None
    ) -> None:
        self.vae, self.clip_norm = vae, plan.clip_norm
        self.weights = {name: weight for name, weight in vae.named_parameters() if weight.requires_grad}
        self.optimiser = torch.optim.Adam(self._groups(plan), plan.learning_rate, fused=True)
        self.objective = Objective(vae, example, plan.fading if len(example) else 0.0, loss)
        self.gradient_masks: dict[str, Tensor] = {}
        self.tuned = None
        if plan.tuned and loss is None and len(example):
            compiled = self._is_worth_compiling(plan) if compiled is None else compiled
            is_brief = plan.steps < STEPS_TO_RECORD and not compiled
            self.tuned = TunedGradients(self.objective, example, has_bf16(vae.device), compiled, is_brief)

    def __call__(self, x: Tensor, factors: Tensor, rate: float) -> Tensor:
        """Train on this process's share of a batch. The `factors` are as for `Gradients`, for the whole batch."""
        loss, *gradients = self.loss_and_gradients(x, factors)
        for (name, weight), gradient in zip(self.weights.items(), gradients):
            weight.grad = gradient.mul_(self.gradient_masks[name]) if name in self.gradient_masks else gradient
        if self.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.weights.values(), self.clip_norm, foreach=True)
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["pace"]
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss

    def loss_and_gradients(self, x: Tensor, factors: Tensor) -> list[Tensor]:
        if len(x):
            # An epoch can end on one image, which has no batch statistics.
            with evaluating(self.vae) if len(x) == 1 and self.vae.has_own_code else nullcontext():
                results = list((self.tuned or self.objective.stock)(x, factors))
        else:
            results = [torch.zeros_like(like) for like in (factors[0], *self.weights.values())]
        workers.add_up(results)
        return results

    def drop_vanishing(self) -> None:
        """A dead unit's weights and moments decay into subnormal numbers, on which many CPUs are very slow."""
        for values in (*self.weights.values(), *self.state().values()):
            values.detach().masked_fill_(values.abs() < VANISHING, 0)

    def verify(self, x: Tensor) -> None:
        if self.tuned:
            self.tuned.verify(x)

    def state(self) -> dict[str, Tensor]:
        """Adam's moments, by the weight's name."""
        return {
            f"{name}/{key}": moment
            for name, weight in self.weights.items()
            for key, moment in self.optimiser.state.get(weight, {}).items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, moment in state.items():
            name, _, kind = key.rpartition("/")
            self.optimiser.state[self.weights[name]][kind] = moment.to(self.vae.device, copy=True)

    def _groups(self, plan: Plan) -> list[dict]:
        of_priors = {weight for prior in self.vae.priors.values() for weight in prior.far_moving_weights()}
        weights = self.weights.values()
        return [
            {
                "params": [each for each in weights if each not in of_priors],
                "pace": 1,
                "weight_decay": plan.weight_decay,
            },
            {"params": [each for each in weights if each in of_priors], "pace": PRIOR_PACE},
        ]

    def _is_worth_compiling(self, plan: Plan) -> bool:
        work = plan.steps * plan.batch_size * sum(weight.numel() for weight in self.weights.values())
        return plan.steps >= (STEPS_TO_COMPILE_IF_LARGE if work >= LARGE_WORK else STEPS_TO_COMPILE)
