"""log p(x) by annealed importance sampling, and what plain importance weights say about a guide."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from pyro_eavae.checks.hmc import State, Stride, hmc_move, warm_up
from pyro_eavae.checks.whitened import MOST_LATENTS_WORTH_FITTING, Whitened, log_standard_normal
from pyro_eavae.chunks import chunk_size
from pyro_eavae.data.images import batches
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.answers import as_images
from pyro_eavae.models.program import Draws, Pass, Program
from pyro_eavae.models.target import Target
from pyro_eavae.models.vae import EAVAE

MOST_LEAPS = 3
PILOT_CHAINS, PILOT_MOVES = 4, 15


class Evidence(NamedTuple):
    """log p(x) in nats, and the root-mean-square error to expect of it. Each is (N,)."""

    log_likelihood: Tensor
    error: Tensor


def log_likelihood(vae: EAVAE, x: Tensor, temperatures: int = 100, chains: int = 8, seed: int = 0) -> Tensor:
    """log p(x) in nats for each image (N, C, H, W). `evidence` gives its error too."""
    return evidence(vae, x, temperatures, chains, seed).log_likelihood


@torch.no_grad()
def evidence(vae: EAVAE, x: Any, temperatures: int = 100, chains: int = 8, seed: int = 0) -> Evidence:
    """log p(x) of each image (N, C, H, W) and its error, annealing from the refined posterior to the true one.

    The estimate's exponential is unbiased, so it errs low, and less so with more `temperatures`. The error is read
    from the spread between `chains`. Global sites are held at their guides' medians.
    """
    x = as_images(vae, x)
    if min(temperatures, chains, len(x)) < 1:
        raise UsageError("log p(x) needs at least one image, one temperature and one chain.")
    target = Target(vae, x[:1], purpose="log p(x)")
    for_the_fit = min(target.size, MOST_LATENTS_WORTH_FITTING) ** 2
    size = chunk_size(max(chains * max(x[0].numel(), target.size), for_the_fit))
    with seeded(seed):
        parts = [anneal(Whitened.fitted(target.on(batch)), temperatures, chains) for batch in batches(x, size)]
    return Evidence(*(torch.cat(values).to(x.device) for values in zip(*parts)))


def anneal(posterior: Whitened, temperatures: int, chains: int) -> Evidence:
    heats = [level / temperatures for level in range(temperatures + 1)]
    log_weights = annealed_weights(posterior, posterior.draw(chains), heats)
    estimate = log_weights.logsumexp(0) - math.log(chains)
    return Evidence(estimate.float(), _expected_error(log_weights).float())


def annealed_weights(posterior: Whitened, position: Tensor, heats: Sequence[float]) -> Tensor:
    """Log weights (chains, N) of chains that start from exact draws at the first heat.

    From 0 to 1 their mean is below log p(x). From 1 to 0, minus their mean is above it.
    """
    stride = _tuned_stride(posterior) if len(heats) > 2 else None
    state = State.at(posterior, position)
    log_weights = torch.zeros_like(state.log_joint, dtype=torch.float64)
    for before, heat in zip(heats, heats[1:]):
        log_weights += (heat - before) * (state.log_joint - log_standard_normal(state.position))
        if stride and heat != heats[-1]:
            state, _ = hmc_move(posterior, state, stride, heat)
    return log_weights


@torch.no_grad()
def guide_weights(program: Program, count: int) -> Tensor:
    """log p(x, latents) − log q(latents) for draws from the guide, (count, N). Their mean is the ELBO."""

    def work(each: Pass) -> Draws:
        guide = each.guide()
        return {"weights": each.log_density(each.model(each.replaying(guide))) - each.log_density(guide)}

    return program.collect(count, work)["weights"]


def refined_weights(posterior: Whitened, count: int) -> Tensor:
    """The same, for draws from the fitted Normal."""
    position = posterior.draw(count)
    return posterior.log_joint(position) - log_standard_normal(position)


def pareto_k(log_weights: Tensor) -> Tensor:
    """The tail index of each image's weights (draws, N). Above 0.7, the guide is no safe importance proposal."""
    tail = math.ceil(min(0.2 * len(log_weights), 3 * len(log_weights) ** 0.5))
    top = log_weights.double().cpu().topk(tail + 1, dim=0).values
    excesses = (top[:-1] - top[-1]).clamp(max=700).expm1().T
    # An exact guide's weights differ by rounding alone, and have no tail to fit.
    return torch.tensor([fit_generalized_pareto(row[row > 0])[0] if row.median() > 1e-4 else 0.0 for row in excesses])


def _tuned_stride(posterior: Whitened) -> Stride:
    """From chains that are thrown away, since tuning on the way would bias the weights."""
    return warm_up(posterior, posterior.draw(PILOT_CHAINS), PILOT_MOVES, MOST_LEAPS)[1]


def _expected_error(log_weights: Tensor) -> Tensor:
    """If the log weights are Normal. Where one chain outweighs the rest, averaging gains nothing."""
    if len(log_weights) < 2:
        return torch.full_like(log_weights[0], torch.nan)
    of_one_chain = log_weights.var(0)
    variance = torch.minimum(of_one_chain.expm1() / len(log_weights), of_one_chain)
    bias = variance / 2
    return (variance + bias.square()).sqrt()
