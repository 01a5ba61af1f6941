"""log p(x) by annealed importance sampling, and what plain importance weights say about the guide."""

import math
from functools import partial

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from pyro_eavae.checks.hmc import hmc_move, warm_up
from pyro_eavae.checks.target import Target
from pyro_eavae.data.images import batches
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.vae import EAVAE

LEAPS = 4


def log_likelihood(vae: EAVAE, x: Tensor, temperatures: int = 100, chains: int = 8, seed: int = 0) -> Tensor:
    """log p(x) in nats for each image (N, C, H, W), annealing from the guide to the posterior.

    Its exponential is unbiased, so it errs low, and less so with more `temperatures`.
    """
    if min(temperatures, chains, len(x)) < 1:
        raise UsageError("log p(x) needs at least one image, one temperature and one chain.")
    size = max(1, 2**18 // (chains * x[0].numel()))
    with seeded(seed), torch.no_grad():
        return torch.cat([_anneal(Target(vae, batch), temperatures, chains) for batch in batches(x, size)]).to(x.device)


@torch.no_grad()
def importance_weights(target: Target, count: int) -> Tensor:
    """log p(x, latents) − log q(latents) for guide draws, (count, N). Their mean is the ELBO."""
    positions = (target.from_guide(len(chunk)) for chunk in torch.arange(count).split(50))
    return torch.cat([target.log_joint(position) - target.log_guide(position) for position in positions])


def pareto_k(log_weights: Tensor) -> Tensor:
    """The tail index of each image's weights (draws, N). Above 0.7, the guide is no safe importance proposal."""
    tail = math.ceil(min(0.2 * len(log_weights), 3 * len(log_weights) ** 0.5))
    top = log_weights.double().cpu().topk(tail + 1, dim=0).values
    excesses = (top[:-1] - top[-1]).clamp(max=700).expm1().T
    # An exact guide's weights differ by rounding alone, and have no tail to fit.
    return torch.tensor([fit_generalized_pareto(row[row > 0])[0] if row.median() > 1e-4 else 0.0 for row in excesses])


def _anneal(target: Target, temperatures: int, chains: int) -> Tensor:
    def tempered(heat: float, position: Tensor) -> Tensor:
        return torch.lerp(target.log_guide(position), target.log_joint(position), heat)

    # The step is tuned on chains that are thrown away, since tuning on the way would bias the weights.
    pilot = target.from_guide(100)
    step = warm_up(target.log_joint, pilot[:4], pilot.std(0), min(45, temperatures), LEAPS)[1].mean(0)
    position = target.from_guide(chains)
    log_weights = torch.zeros_like(position[..., 0], dtype=torch.float64)
    for level in range(1, temperatures + 1):
        log_weights += (target.log_joint(position) - target.log_guide(position)) / temperatures
        if level < temperatures:
            position = hmc_move(partial(tempered, level / temperatures), position, step, LEAPS)[0]
    return (log_weights.logsumexp(0) - math.log(chains)).float()
