"""log p(x) by annealed importance sampling (Neal, 2001), or by plain importance sampling where that will do."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_eavae.errors import UsageError
from pyro_eavae.infer.fullrank import MOST_LATENTS_TO_PRECONDITION, preconditioned
from pyro_eavae.infer.guide_check import needs_refining
from pyro_eavae.infer.log_density import LogDensity
from pyro_eavae.infer.mcmc import State, hmc_move, warm_up
from pyro_eavae.infer.protocol import Program
from pyro_eavae.infer.reparam import standard_log_density
from pyro_eavae.infer.traces import VectorisedProgram, gather
from pyro_eavae.observations import Observations

LEAPFROG_STEPS = 3
CHAINS = 8
PILOT_CHAINS, PILOT_MOVES = 4, 15
IMPORTANCE_DRAWS = 64
MOST_LOG_WEIGHT_SD = 1.5  # beyond this, so few importance draws no longer give log p(x) within about 0.4 nats


class Evidence(NamedTuple):
    """log p(x) in nats, and the root-mean-square error to expect of it. Each is (N,)."""

    log_likelihood: Tensor
    error: Tensor


def log_likelihood(
    vae: Program, x: Any, temperatures: int = 100, chains: int = CHAINS, seed: int = 0, **known: Any
) -> Tensor:
    """Estimate log p(x) of each observation. `evidence` gives the estimate's error too.

    Parameters
    ----------
    vae : EAVAE
        The model.
    x : Tensor or array
        Images (N, C, H, W) or vectors (N, D).
    temperatures, chains, seed
        As for `evidence`.
    **known
        `mask` and `covariates`, as for `evidence`.

    Returns
    -------
    Tensor
        log p(x) in nats, (N,).

    Raises
    ------
    UsageError
        If `x` does not suit the model, or the model has a discrete latent.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> ea.log_likelihood(ea.build("gamma-laplace", data, latents=9), data.test[:4], temperatures=5).shape
    torch.Size([4])
    """
    return evidence(vae, x, temperatures, chains, seed, **known).log_likelihood


def evidence(
    vae: Program,
    x: Any,
    temperatures: int = 100,
    chains: int = CHAINS,
    seed: int = 0,
    *,
    mask: Any = None,
    covariates: Any = None,
) -> Evidence:
    """Estimate log p(x) of each observation and its error, by annealing from the posterior's approximation.

    The estimate's exponential is unbiased, so it errs low, and less so with more temperatures. The likelihood of any
    other observed site is left out, and global sites are fixed at their guides' medians.

    Parameters
    ----------
    vae : EAVAE
        The model.
    x : Tensor or array
        Images (N, C, H, W) or vectors (N, D).
    temperatures : int, default 100
        The number of annealing steps.
    chains : int, default 8
        The number of chains for each observation. The error is read from their spread.
    seed : int, default 0
        Fixes the random numbers.
    mask : Tensor, optional
        Boolean, and broadcasts to `x`. Only the values where it is True count.
    covariates : Tensor, optional
        Classes (N,) or numbers (N, K), for a model that was fitted with them.

    Returns
    -------
    Evidence
        A named tuple of `log_likelihood` and its root-mean-square `error`, each (N,) and in nats.

    Raises
    ------
    UsageError
        If `x` does not suit the model, or the model has a discrete latent.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> ea.evidence(ea.build("gamma-laplace", data, latents=9), data.test[:4], temperatures=5).error.shape
    torch.Size([4])
    """
    batch = vae.queries.observations(x, mask, covariates)
    vae.queries.check_values(batch)
    if min(temperatures, chains, len(batch)) < 1:
        raise UsageError("log p(x) needs at least one observation, one temperature and one chain.")
    with torch.inference_mode(False), torch.no_grad():  # HMC takes its own gradients
        first, is_refined = LogDensity(VectorisedProgram(vae, batch[:1])), needs_refining(vae, batch)
        from_guide = _annealed(first, batch, ~is_refined, temperatures, chains, seed, fits=False)
        from_fit = _annealed(first, batch, is_refined, temperatures, chains, seed, fits=True)
        return gather(chain(from_guide, from_fit), batch)


@torch.no_grad()
def held_out(program: Program, batch: Observations, temperatures: int = 20, seed: int = 0) -> Tensor:
    """A quick log p(x), its error and the guide's ELBO of x, (3, N).

    It comes from importance sampling from the guide, and from annealing only where that is unreliable.
    """
    first = LogDensity(VectorisedProgram(program, batch[:1]))

    def weigh(chunk: VectorisedProgram) -> Tensor:
        guide = LogDensity(chunk, exact=True, of_x_alone=True)
        return guide.log_weights(guide.draw(IMPORTANCE_DRAWS))

    chunks = first.program.chunks(weigh, batch, IMPORTANCE_DRAWS * first.size + first.program.size, seed=seed)
    log_weights = gather(chunks, batch, axis=1).cpu()
    estimate, error = _from_weights(log_weights)
    # Even weights prove nothing alone: a guide that is too narrow has them too, and its estimate is far too low.
    is_even = log_weights.std(0) < (MOST_LOG_WEIGHT_SD if first.data_sites == ["x"] else 0)
    is_annealed = ~is_even | needs_refining(program, batch)
    for rows, annealed in _annealed(first, batch, is_annealed, temperatures, CHAINS, seed + 1, fits=True):
        estimate[rows], error[rows] = (values.cpu() for values in annealed)
    return torch.stack([estimate, error, log_weights.mean(0)])


def anneal(posterior: LogDensity, temperatures: int, chains: int) -> Evidence:
    betas = [level / temperatures for level in range(temperatures + 1)]
    return _from_weights(annealed_weights(posterior, posterior.draw(chains), betas))


def annealed_weights(posterior: LogDensity, position: Tensor, betas: Sequence[float]) -> Tensor:
    """Log weights (chains, N) of chains that start from exact draws at the first inverse temperature.

    From 0 to 1 their mean is below log p(x). From 1 to 0, minus their mean is above it.
    """
    # The step size is tuned on chains that are thrown away, since tuning on the way would bias the weights.
    moves = min(PILOT_MOVES, len(betas) - 2)
    _, step_size = warm_up(posterior, posterior.draw(PILOT_CHAINS), moves, LEAPFROG_STEPS)
    state = State.at(posterior, position)
    log_weights = torch.zeros_like(state.log_joint, dtype=torch.float64)
    for before, beta in zip(betas, betas[1:]):
        log_weights += (beta - before) * (state.log_joint - standard_log_density(state.position).sum(-1))
        if beta != betas[-1]:
            state, _ = hmc_move(posterior, state, step_size, LEAPFROG_STEPS, beta)
    return log_weights


def _annealed(
    first: LogDensity, batch: Observations, is_wanted: Tensor, temperatures: int, chains: int, seed: int, fits: bool
) -> Iterator[tuple[Tensor, Evidence]]:
    """The wanted rows and their evidence, a chunk at a time.

    With `fits`, the chains start from a Gaussian that is fitted to each posterior. Otherwise they start from the guide.
    """

    def work(chunk: VectorisedProgram) -> Evidence:
        density = LogDensity(chunk, of_x_alone=True)
        return anneal(preconditioned(density) if fits else density, temperatures, chains)

    values_each = max(chains, min(first.size, MOST_LATENTS_TO_PRECONDITION)) * first.program.size
    return first.program.chunks(work, batch, values_each, is_wanted.nonzero()[:, 0], seed)


def _from_weights(log_weights: Tensor) -> Evidence:
    """The error assumes that the log weights are Normal. Where one outweighs the rest, averaging gains nothing."""
    count = len(log_weights)
    of_one = log_weights.var(0) if count > 1 else torch.full_like(log_weights[0], torch.nan)
    variance = torch.minimum(of_one.expm1() / count, of_one)
    bias = variance / 2
    return Evidence((log_weights.logsumexp(0) - math.log(count)).float(), (variance + bias.square()).sqrt().float())
