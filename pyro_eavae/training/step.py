"""One step of stochastic variational inference: a gradient, and an update by Adam (Kingma and Ba, 2015)."""

import math
from contextlib import nullcontext

import torch
from pyro.infer import ELBO
from torch import Tensor
from torch.optim.adam import adam

from pyro_eavae.devices import has_bf16, keep_freed_memory
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.observations import Observations
from pyro_eavae.training import distributed
from pyro_eavae.training.objective import Gradients, Objective
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.traced import TracedGradients

# Tracing and compiling pay for themselves in about this many steps. The plan decides, and never a clock, so that a
# resumed run decides alike.
STEPS_TO_TRACE, STEPS_TO_COMPILE = 50, 5000
STEPS_TO_COMPILE_IF_LARGE, LARGE_RUN = 1000, 1e12  # steps × batch size × weights
# Adam moves a weight by about its rate in a step, and a prior's few parameters have much further to go than a filter's.
PRIOR_RATE_MULTIPLIER = 10
ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}
# Multiply-adds in a batch's forward pass. Below this, threads meet so often that one busy core stalls them all.
WORK_FOR_SEVERAL_THREADS = 2 * 10**8
PIXELS_PER_USE = 64  # of a typical weight in our convolutional networks
VANISHING = 1e-25  # from there, a dead unit's weight takes some 500 steps to turn subnormal


def threads_for(vae: EAVAE, plan: Plan) -> int:
    """One thread for small work. The choice never rests on a clock or the load, so a resumed run makes it alike."""
    pixels = math.prod(vae.architecture.shape[1:])
    uses = max(1, pixels // PIXELS_PER_USE) if vae.architecture.network == "conv" else 1
    work = plan.batch_size * uses * sum(weight.numel() for weight in vae.parameters())
    return 1 if work < WORK_FOR_SEVERAL_THREADS else torch.get_num_threads()


class Step:
    """Takes the gradient from a Pyro ELBO, or from the traced graph of the default one, and updates the weights.

    It calls Adam as a function, because every `torch.optim.Optimizer` imports torch's compiler, which takes seconds.
    `state` holds Adam's moments by the weight's name, and `gradient_masks` what to multiply some gradients by.
    """

    def __init__(self, vae: EAVAE, plan: Plan, example: Observations, loss: ELBO | None = None) -> None:
        self.vae, self.plan = vae, plan
        self.weights = {name: weight for name, weight in vae.named_parameters() if weight.requires_grad}
        self.gradient_masks: dict[str, Tensor] = {}
        self.state: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            self.state[f"{name}/step"] = torch.zeros((), device=weight.device)
            self.state |= {f"{name}/{moment}": torch.zeros_like(weight) for moment in ("exp_avg", "exp_avg_sq")}
        of_priors = {weight for prior in vae.priors.values() for weight in prior.hyperparameters()}
        self.of_priors = [name for name, weight in self.weights.items() if weight in of_priors]
        self.of_networks = [name for name in self.weights if name not in self.of_priors]
        self.gradients = self._choose_gradients(example, loss)

    def __call__(self, batch: Observations, coefficients: Tensor, rate: float) -> Tensor:
        """Train on this process's share of a batch. The `coefficients` are as for `Gradients`, for the whole batch."""
        loss, *listed = self.loss_and_gradients(batch, coefficients)
        gradients = dict(zip(self.weights, listed))
        for name in self.gradient_masks.keys() & gradients:
            gradients[name] = gradients[name] * self.gradient_masks[name]
        if self.plan.clip_norm:
            norm = torch.nn.utils.get_total_norm(list(gradients.values()), foreach=True)
            shrink = (self.plan.clip_norm / (norm + 1e-6)).clamp(max=1)
            gradients = {name: shrink * gradient for name, gradient in gradients.items()}
        self._update(self.of_networks, gradients, rate, self.plan.weight_decay)
        self._update(self.of_priors, gradients, rate * PRIOR_RATE_MULTIPLIER, weight_decay=0.0)
        return loss

    def loss_and_gradients(self, batch: Observations, coefficients: Tensor) -> list[Tensor]:
        if len(batch):
            # An epoch can end on one observation, which has no batch statistics.
            with evaluating(self.vae) if len(batch) == 1 and self.vae.has_own_code else nullcontext():
                results = list(self.gradients(batch, coefficients))
        else:
            results = [torch.zeros_like(like) for like in (coefficients[0], *self.weights.values())]
        return distributed.all_reduce_sum(results)

    def drop_vanishing(self) -> None:
        """A dead unit's weights and moments decay into subnormal numbers, on which many CPUs are very slow."""
        for values in (*self.weights.values(), *self.state.values()):
            values.detach().masked_fill_(values.abs() < VANISHING, 0)

    def verify(self, batch: Observations) -> None:
        if isinstance(self.gradients, TracedGradients):
            self.gradients.verify(batch)

    def _choose_gradients(self, example: Observations, loss: ELBO | None) -> Gradients:
        vae, plan = self.vae, self.plan
        bf16 = has_bf16(vae.device) and not vae.has_own_code  # a user's networks would hand bf16 to distributions
        objective = Objective(vae, example, plan.fading if len(example) else 0.0, loss, bf16)
        if not plan.tuned or loss is not None or not len(example):
            return objective.stock
        keep_freed_memory()
        if plan.steps < STEPS_TO_TRACE and not vae.has_own_code:
            return objective
        is_large = plan.steps * plan.batch_size * sum(weight.numel() for weight in self.weights.values()) >= LARGE_RUN
        is_worth_compiling = plan.steps >= (STEPS_TO_COMPILE_IF_LARGE if is_large else STEPS_TO_COMPILE)
        return TracedGradients(objective, example, is_worth_compiling)

    @torch.no_grad()
    def _update(self, names: list[str], gradients: dict[str, Tensor], rate: float, weight_decay: float) -> None:
        adam(
            params=[self.weights[name] for name in names],
            grads=[gradients[name] for name in names],
            exp_avgs=[self.state[f"{name}/exp_avg"] for name in names],
            exp_avg_sqs=[self.state[f"{name}/exp_avg_sq"] for name in names],
            max_exp_avg_sqs=[],
            state_steps=[self.state[f"{name}/step"] for name in names],
            lr=rate,
            weight_decay=weight_decay,
            **ADAM,  # type: ignore[arg-type]
        )
