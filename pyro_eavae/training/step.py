"""One step of stochastic variational inference, with one fused Adam."""

from collections.abc import Sequence

import pyro
import torch
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from torch import Tensor

from pyro_eavae.devices import has_bf16
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.training import workers
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.tuned import Gradients, TunedGradients

# Compiling takes about half a minute. It is decided from the plan, never from a clock, so a resumed run decides alike.
STEPS_TO_COMPILE, WORK_TO_COMPILE = 5000, 1e12


class Step:
    """Takes the gradient from `TraceMeanField_ELBO`, or from the tuned recording of it, and updates the weights."""

    def __init__(self, vae: EAVAE, plan: Plan, example: Tensor, compiled: bool | None = None) -> None:
        self.vae, self.clip_norm = vae, plan.clip_norm
        self.parameters = {name: value for name, value in vae.named_parameters() if value.requires_grad}
        self.optimiser = torch.optim.Adam(
            self.parameters.values(), plan.learning_rate, weight_decay=plan.weight_decay, fused=True
        )
        self.gradients: Gradients = self._stock_gradients
        if plan.tuned and len(example):
            if compiled is None:
                work = plan.steps * plan.batch_size * sum(value.numel() for value in self.parameters.values())
                compiled = plan.steps >= STEPS_TO_COMPILE or (plan.steps >= 1000 and work >= WORK_TO_COMPILE)
            self.gradients = TunedGradients(vae, example, has_bf16(vae.device), compiled)

    def __call__(self, x: Tensor, weights: Tensor, rate: float) -> Tensor:
        """Train on this process's share of a batch. `weights` is (β of z, β of s, 1 / the whole batch's size)."""
        loss, *gradients = self.loss_and_gradients(x, weights)
        for parameter, gradient in zip(self.parameters.values(), gradients):
            parameter.grad = gradient
        if self.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.clip_norm, foreach=True)
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss

    def loss_and_gradients(self, x: Tensor, weights: Tensor) -> list[Tensor]:
        nothing = (torch.zeros_like(like) for like in (weights[0], *self.parameters.values()))
        results = list(self.gradients(x, weights) if len(x) else nothing)
        workers.add_up(results)
        return results

    def state(self) -> dict[str, Tensor]:
        """Adam's moments, by parameter name."""
        return {
            f"{name}/{key}": moment
            for name, parameter in self.parameters.items()
            for key, moment in self.optimiser.state.get(parameter, {}).items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, moment in state.items():
            name, _, kind = key.partition("/")
            self.optimiser.state[self.parameters[name]][kind] = moment.to(self.vae.device, copy=True)

    def _stock_gradients(self, x: Tensor, weights: Tensor) -> Sequence[Tensor]:
        beta_z, beta_s, share = weights.unbind()
        # Validation would turn a diverged run into a traceback, before the loop can explain it.
        with pyro.validation_enabled(False), poutine.scale(scale=share):
            loss = TraceMeanField_ELBO().loss_and_grads(self.vae.model, self.vae.guide, x, beta_z, beta_s)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters.values()]
        self.optimiser.zero_grad()
        return [x.new_tensor(loss), *gradients]
