"""HMC for many images at once. Pyro's NUTS treats a batch as one chain; here each image has its own step and accept."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_eavae.checks.whitened import Whitened, log_standard_normal
from pyro_eavae.models.program import Draws

TARGET_ACCEPTANCE = 0.75
OVERDISPERSION = 2.0
# In sds. A quarter turn, π / 2, would forget the start if the posterior were the fitted Normal.
TRAJECTORY = 2.0
FEWEST_LEAPS, MOST_LEAPS = 3, 24
SHORTEST_STEP, LONGEST_STEP = 0.3, 1.5  # as factors on the tuned one
WARM_UP_SHARE, FEWEST_WARM_UP_MOVES = 0.15, 20


class State(NamedTuple):
    """Where the chains are, (chains, N, size), with the posterior's log density and its gradient there."""

    position: Tensor
    log_joint: Tensor
    gradient: Tensor

    @classmethod
    def at(cls, posterior: Whitened, position: Tensor) -> "State":
        return cls(position, *posterior.with_gradient(position))

    def tempered(self, heat: float) -> tuple[Tensor, Tensor]:
        """The log density and gradient of the standard Normal^(1 − heat) · the posterior^heat."""
        log_density = heat * self.log_joint + (1 - heat) * log_standard_normal(self.position)
        return log_density, heat * self.gradient - (1 - heat) * self.position


class Stride(NamedTuple):
    """Each image's step, (N,), and how many of them make a move."""

    step: Tensor
    leaps: int

    @classmethod
    def of(cls, step: Tensor, most_leaps: int = MOST_LEAPS) -> "Stride":
        """Enough leaps for all but the slowest fifth of the images."""
        needed = math.ceil(TRAJECTORY / float(step.quantile(0.2)))
        return cls(step, min(max(needed, FEWEST_LEAPS), most_leaps))


class Chains(NamedTuple):
    """Each site's values are (chain, draw, image, ...), and `log_density` is (chain, draw, image)."""

    latents: Draws
    log_density: Tensor


def hmc_move(posterior: Whitened, start: State, stride: Stride, heat: float = 1.0) -> tuple[State, Tensor]:
    """One transition, and the chance that it had of being accepted."""
    # Jitter keeps trajectories from looping, and its short steps free a chain from a funnel's neck.
    step = stride.step[:, None] * torch.empty_like(start.position[..., :1]).uniform_(SHORTEST_STEP, LONGEST_STEP)
    start_momentum = torch.randn_like(start.position)
    start_density, gradient = start.tempered(heat)
    end, momentum = start, start_momentum + step * gradient / 2
    for leap in range(1, stride.leaps + 1):
        end = State.at(posterior, end.position + step * momentum)
        end_density, gradient = end.tempered(heat)
        momentum = momentum + step * gradient / (2 if leap == stride.leaps else 1)
    change = end_density - start_density + (start_momentum.square() - momentum.square()).sum(-1) / 2
    chance = change.nan_to_num(-torch.inf, -torch.inf).clamp(max=0).exp()
    is_accepted = torch.rand_like(chance) < chance
    state = State(
        end.position.where(is_accepted[..., None], start.position),
        end.log_joint.where(is_accepted, start.log_joint),
        end.gradient.where(is_accepted[..., None], start.gradient),
    )
    return state, chance


def warm_up(posterior: Whitened, position: Tensor, moves: int, most_leaps: int = MOST_LEAPS) -> tuple[State, Stride]:
    """Move, while tuning each image's step on the mean acceptance of its chains."""
    state = State.at(posterior, position)
    stride = Stride.of(position.new_full(position.shape[1:2], position.shape[-1] ** -0.25), most_leaps)
    for move in range(1, moves + 1):
        state, chance = hmc_move(posterior, state, stride)
        stride = Stride.of(stride.step * ((chance.mean(0) - TARGET_ACCEPTANCE) * 2 / move**0.6).exp(), most_leaps)
    return state, stride


def sample_hmc(posterior: Whitened, chains: int = 4, draws: int = 300) -> Chains:
    """Chains start from the fitted Normal widened twofold, so that R-hat can tell if they have not forgotten it."""
    moves = max(round(WARM_UP_SHARE * draws), FEWEST_WARM_UP_MOVES)
    state, stride = warm_up(posterior, OVERDISPERSION * posterior.draw(chains), moves)
    positions, densities = [], []
    for _ in range(draws):
        state, _ = hmc_move(posterior, state, stride)
        positions.append(state.position)
        densities.append(state.log_joint)
    latents = posterior.latents(torch.stack(positions, 1).flatten(0, 1))
    by_chain = {name: values.unflatten(0, (chains, draws)).cpu() for name, values in latents.items()}
    return Chains(by_chain, torch.stack(densities, 1).cpu())
