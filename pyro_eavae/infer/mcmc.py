"""HMC for many observations at once (Neal, 2011), and Pyro's NUTS as a second opinion on it.

Pyro's samplers treat a batch as one chain. Here each observation has its own step size and its own accept decision.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value
from pyro.infer.mcmc.util import initialize_model
from torch import Tensor

from pyro_eavae.distributions.helpers import deep_copy
from pyro_eavae.infer.log_density import LogDensity
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.infer.reparam import standard_log_density, with_globals_fixed
from pyro_eavae.infer.traces import Draws, Particles, VectorisedProgram

TARGET_ACCEPTANCE = 0.75
OVERDISPERSION = 2.0
TRAJECTORY_LENGTH = 2.0  # in sds. A quarter turn, π / 2, would forget the start if the posterior were the fitted Normal
FEWEST_LEAPFROG_STEPS, MOST_LEAPFROG_STEPS = 3, 24
LEAST_JITTER, MOST_JITTER = 0.3, 1.5  # a random factor on the step size
WARM_UP_SHARE, TUNING_MOVES = 0.15, 20
TREE_DEPTH = 6
DRAWS_PER_DIMENSION = 10  # to estimate a full covariance
LEAST_VARIANCE = 1e-12


class State(NamedTuple):
    """Where the chains are, (chains, N, size), with the posterior's log density and its gradient there."""

    position: Tensor
    log_joint: Tensor
    gradient: Tensor

    @classmethod
    def at(cls, posterior: LogDensity, position: Tensor) -> "State":
        return cls(position, *posterior.with_gradient(position))

    def tempered(self, beta: float) -> tuple[Tensor, Tensor]:
        """The log density and gradient of Normal^(1 − β) · posterior^β, at the inverse temperature β."""
        log_density = beta * self.log_joint + (1 - beta) * standard_log_density(self.position).sum(-1)
        return log_density, beta * self.gradient - (1 - beta) * self.position


def hmc_move(
    posterior: LogDensity, start: State, step_size: Tensor, steps: int, beta: float = 1
) -> tuple[State, Tensor]:
    """One transition of some leapfrog steps, and its probability of acceptance. `step_size` is (N,)."""
    jitter, threshold = posterior.program.uniform(len(start.position), 2).unbind(-1)
    # Jitter keeps trajectories from looping, and its short steps free a chain from a funnel's neck.
    step_size = (step_size * (LEAST_JITTER + (MOST_JITTER - LEAST_JITTER) * jitter))[..., None]
    start_momentum = posterior.draw(len(start.position))
    start_density, gradient = start.tempered(beta)
    end, momentum = start, start_momentum + step_size * gradient / 2
    for step in range(1, steps + 1):
        end = State.at(posterior, end.position + step_size * momentum)
        end_density, gradient = end.tempered(beta)
        momentum = momentum + step_size * gradient / (2 if step == steps else 1)
    change = end_density - start_density + (start_momentum.square() - momentum.square()).sum(-1) / 2
    acceptance = change.nan_to_num(-torch.inf, -torch.inf).clamp(max=0).exp()
    is_accepted = threshold < acceptance
    state = State(
        end.position.where(is_accepted[..., None], start.position),
        end.log_joint.where(is_accepted, start.log_joint),
        end.gradient.where(is_accepted[..., None], start.gradient),
    )
    return state, acceptance


def warm_up(posterior: LogDensity, position: Tensor, moves: int, steps: int | None) -> tuple[State, Tensor]:
    """Move, while tuning each observation's step size on the mean acceptance of its chains, and `steps` if None."""
    state = State.at(posterior, position)
    step_size = position.new_full(position.shape[1:2], position.shape[-1] ** -0.25)
    for move in range(1, moves + 1):
        state, acceptance = hmc_move(posterior, state, step_size, steps or _steps_for(step_size))
        step_size = step_size * ((acceptance.mean(0) - TARGET_ACCEPTANCE) * 2 / move**0.6).exp()
    return state, step_size


def leapfrog_steps(posterior: LogDensity, chains: int, draws: int) -> int:
    """How many a move takes on observations like these. Settled beforehand, it cannot depend on the chunks' size."""
    return _steps_for(warm_up(posterior, posterior.draw(chains), min(TUNING_MOVES, draws), None)[1])


def _steps_for(step_size: Tensor) -> int:
    """Enough for all but the slowest fifth of the observations."""
    needed = math.ceil(TRAJECTORY_LENGTH / float(step_size.quantile(0.2)))
    return min(max(needed, FEWEST_LEAPFROG_STEPS), MOST_LEAPFROG_STEPS)


def sample_hmc(posterior: LogDensity, chains: int, draws: int, steps: int | None = None) -> tuple[Draws, Tensor]:
    """Each site's draws (chain, draw, N, ...), and their log density (chain, draw, N).

    Chains start from the approximation widened twofold, so that R-hat can tell if they have not forgotten it.
    """
    steps = steps or leapfrog_steps(posterior, chains, draws)
    moves = max(round(WARM_UP_SHARE * draws), min(TUNING_MOVES, draws))
    state, step_size = warm_up(posterior, OVERDISPERSION * posterior.draw(chains), moves, steps)
    positions, densities = [], []
    for _ in range(draws):
        state, _ = hmc_move(posterior, state, step_size, steps)
        positions.append(state.position)
        densities.append(state.log_joint)
    latents = posterior.latents(torch.stack(positions, 1).flatten(0, 1))
    by_chain = {name: values.unflatten(0, (chains, draws)).cpu() for name, values in latents.items()}
    return by_chain, torch.stack(densities, 1).cpu()


@torch.enable_grad()
def sample_nuts(program: VectorisedProgram, earlier: Draws, draws: int) -> Draws:
    """Draws (draws, N, ...) by site, from the density that Pyro itself reads from `model`. Slow: for a few rows.

    Some `earlier` draws give it its start and its metric. If they are wrong, it is slower, but no less right.
    """
    if not program.x.is_cpu:  # it is one chain that decides at every step, so a GPU would only make it wait
        program = with_globals_fixed(VectorisedProgram(deep_copy(program.source).cpu(), program.batch))
    axes = {name: 1 + (site.observation_axis or 0) for name, site in program.latents.items()}
    earlier = {name: earlier[name].movedim(1, axis).to(program.x) for name, axis in axes.items()}
    start = init_to_value(values={name: values[-1] for name, values in earlier.items()})
    model = partial(program.source.model, **program.batch.keywords)
    model = poutine.condition(model, Particles(program, slice(0, 1)).fixed_values())
    with evaluating(program.source):
        _, potential, unconstrain, _ = initialize_model(model, (program.x,), init_strategy=start)
        free = {name: unconstrain[name](values) for name, values in earlier.items()}
        centre, factor = _centre_and_factor(torch.cat([values.flatten(1) for values in free.values()], 1))

        def by_site(white: Tensor) -> Draws:
            flat = centre + (white * factor if factor.dim() == 1 else white @ factor.T)
            parts = flat.split([values[0].numel() for values in free.values()], -1)
            return {name: part.unflatten(-1, free[name].shape[1:]) for name, part in zip(free, parts)}

        def whitened_potential(values: Draws) -> Tensor:
            return potential(by_site(values["white"]))

        kernel = NUTS(potential_fn=whitened_potential, max_tree_depth=TREE_DEPTH, adapt_mass_matrix=False)
        first = {"white": torch.randn_like(centre)}
        sampler = MCMC(kernel, draws, warmup_steps=draws // 3, initial_params=first, disable_progbar=True)
        sampler.run()
    found = by_site(sampler.get_samples()["white"].detach())
    return {name: unconstrain[name].inv(found[name]).movedim(axis, 1).cpu() for name, axis in axes.items()}


def _centre_and_factor(draws: Tensor) -> tuple[Tensor, Tensor]:
    """A square root of the covariance or, from too few draws for that, the sds."""
    if len(draws) < DRAWS_PER_DIMENSION * draws.shape[1]:
        return draws.mean(0), draws.var(0).clamp(min=LEAST_VARIANCE).sqrt()
    variances, axes = torch.linalg.eigh(torch.atleast_2d(draws.double().T.cov()))
    return draws.mean(0), (axes * variances.clamp(min=LEAST_VARIANCE).sqrt()).to(draws)
