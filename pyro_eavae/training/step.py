"""One step of stochastic variational inference: a gradient, and an update by Adam (Kingma and Ba, 2015)."""

import math

import torch
from pyro.infer import ELBO
from torch import Tensor
from torch.optim.adam import adam

from pyro_eavae.devices import has_bf16, keep_freed_memory
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.observations import Observations
from pyro_eavae.training import distributed
from pyro_eavae.training.ica import spare_unit_masks
from pyro_eavae.training.objective import Gradients, Objective
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.traced import TRIAL_COEFFICIENTS, TracedGradients, differences

# Tracing and compiling pay for themselves in about this many steps. The plan decides, and never a clock, so that a
# resumed run decides alike.
STEPS_TO_TRACE, STEPS_TO_COMPILE = 50, 5000
STEPS_TO_COMPILE_IF_LARGE, LARGE_RUN = 1000, 1e12  # steps × batch size × weights
# How far rounding may move a batch's loss, for each value, and its gradient, as a share of its length.
BF16_NATS, BF16_SHARE = 0.01, 0.25
# Adam moves a weight by about its rate in a step, and a prior's few parameters have much further to go than a filter's.
PRIOR_RATE_MULTIPLIER = 10
ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}
# Multiply-adds in a batch's forward pass. Below this, threads meet so often that one busy core stalls them all.
WORK_FOR_SEVERAL_THREADS = 2 * 10**8
PIXELS_PER_USE = 64  # of a typical weight in our convolutional networks
VANISHING = 1e-25  # from there, a dead unit's weight takes some 500 steps to turn subnormal


def threads_for(vae: EAVAE, plan: Plan) -> int:
    """One thread for small work on a CPU. The choice never rests on a clock, so a resumed run makes it alike."""
    pixels = math.prod(vae.architecture.shape[1:])
    uses = max(1, pixels // PIXELS_PER_USE) if vae.architecture.network == "conv" else 1
    work = plan.batch_size * uses * sum(weight.numel() for weight in vae.parameters())
    return 1 if work < WORK_FOR_SEVERAL_THREADS and vae.device.type == "cpu" else torch.get_num_threads()


class TrainingStep:
    """Takes the gradient from a Pyro ELBO, or from the traced graph of the default one, and updates the weights.

    Every batch has the form of the `example`. Call `prepare` before each round of steps. `state` holds Adam's moments
    by the weight's name. Adam is called as a function, because an `Optimizer` takes seconds to import torch's compiler.
    """

    gradients: Gradients

    def __init__(self, vae: EAVAE, plan: Plan, example: Observations, loss: ELBO | None = None) -> None:
        self.vae, self.plan, self.is_stock = vae, plan, not plan.tuned or loss is not None
        self.weights = {name: weight for name, weight in vae.named_parameters() if weight.requires_grad}
        self.state: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            weight.data = weight.data.contiguous()  # fused Adam pairs tensors by their memory, whatever their strides
            self.state[f"{name}/step"] = torch.zeros((), device=weight.device)
            self.state |= {f"{name}/{moment}": torch.zeros_like(weight) for moment in ("exp_avg", "exp_avg_sq")}
        of_priors = {weight for prior in vae.parts.priors.values() for weight in prior.hyperparameters()}
        self.of_priors = [name for name, weight in self.weights.items() if weight in of_priors]
        self.of_networks = [name for name in self.weights if name not in self.of_priors]
        self.in_fp32 = Objective(vae, example, plan.fading, loss)
        # A user's networks would hand bf16 to distributions.
        may_round = has_bf16(vae.device) and not vae.parts.has_user_code
        self.in_bf16 = Objective(vae, example, plan.fading, bf16=True) if may_round else None
        self.graphs: dict[Objective, TracedGradients] = {}

    def prepare(self, batch: Observations) -> None:
        """Choose how the next steps are taken. Only the weights and the batch decide, so a resumed run agrees."""
        self.gradient_masks = spare_unit_masks(self.vae)
        if self.is_stock:
            self.gradients = self.in_fp32.stock
            return
        keep_freed_memory()
        objective = self.in_bf16 if self.in_bf16 and self._rounds_harmlessly(self.in_bf16, batch) else self.in_fp32
        if objective in self.graphs:
            self.graphs[objective].verify(batch)
        elif self.plan.steps >= STEPS_TO_TRACE or self.vae.parts.has_user_code or not batch.values.is_cpu:
            self.graphs[objective] = TracedGradients(objective, batch, self._is_worth_compiling())
        self.gradients = self.graphs.get(objective, objective)

    def __call__(self, batch: Observations, coefficients: Tensor, rate: float) -> Tensor:
        """Train on this process's share of a batch. The `coefficients` are as for `Gradients`, for the whole batch."""
        loss, *listed = distributed.all_reduce_sum(list(self.gradients(batch, coefficients)))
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

    def drop_vanishing(self) -> None:
        """A dead unit's weights and moments decay into subnormal numbers, on which many CPUs are very slow."""
        for values in (*self.weights.values(), *self.state.values()):
            values.detach().masked_fill_(values.abs() < VANISHING, 0)

    def _rounds_harmlessly(self, in_bf16: Objective, batch: Observations) -> bool:
        """bf16 has three digits, which are too few once the model's noise is far below its signal."""
        errors, lengths = differences(self.vae, in_bf16, self.in_fp32, batch)
        nats = errors[0] / (TRIAL_COEFFICIENTS[2] * batch.values.numel())
        return bool(nats < BF16_NATS and errors[1:].norm() < BF16_SHARE * lengths[1:].norm())

    def _is_worth_compiling(self) -> bool:
        """A GPU's time goes on the number of kernels, so fusing them gains more there, as it does in a large model."""
        work = self.plan.steps * self.plan.batch_size * sum(weight.numel() for weight in self.weights.values())
        gains_more = self.vae.device.type == "cuda" or work >= LARGE_RUN
        return self.plan.steps >= (STEPS_TO_COMPILE_IF_LARGE if gains_more else STEPS_TO_COMPILE)

    @torch.no_grad()
    def _update(self, names: list[str], gradients: dict[str, Tensor], rate: float, weight_decay: float) -> None:
        adam(
            params=[self.weights[name] for name in names],
            grads=[gradients[name].contiguous() for name in names],
            exp_avgs=[self.state[f"{name}/exp_avg"] for name in names],
            exp_avg_sqs=[self.state[f"{name}/exp_avg_sq"] for name in names],
            max_exp_avg_sqs=[],
            state_steps=[self.state[f"{name}/step"] for name in names],
            lr=rate,
            weight_decay=weight_decay,
            **ADAM,  # type: ignore[arg-type]
        )
