"""Reference posteriors. Pyro's NUTS treats a batch as one chain; here each image has its own step and accept."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value
from torch import Tensor

from pyro_eavae.checks.target import Target

Density = Callable[[Tensor], Tensor]
TARGET_ACCEPTANCE = 0.75
OVERDISPERSION = 2.0


class Chains(NamedTuple):
    """`positions` is (chain, draw, image, P), and `log_density` is (chain, draw, image)."""

    positions: Tensor
    log_density: Tensor


def hmc_move(density: Density, position: Tensor, step: Tensor, leaps: int) -> tuple[Tensor, Tensor, Tensor]:
    """One transition, with a step per coordinate. Gives the new position, its density and the acceptance chance."""
    # Jitter keeps trajectories from looping, and its short steps free a chain from a funnel's neck.
    step = step * (0.1 + 1.4 * torch.rand_like(position[..., :1]))
    start_momentum = torch.randn_like(position)
    start_density, gradient = _with_gradient(density, position)
    proposal, momentum = position, start_momentum.addcmul(step, gradient, value=0.5)
    for leap in range(1, leaps + 1):
        proposal = proposal.addcmul(step, momentum)
        end_density, gradient = _with_gradient(density, proposal)
        momentum = momentum.addcmul(step, gradient, value=0.5 if leap == leaps else 1.0)
    change = end_density - start_density + (start_momentum.square() - momentum.square()).sum(-1) / 2
    accepted, chance = _accept(change)
    return proposal.where(accepted[..., None], position), end_density.where(accepted, start_density), chance


def warm_up(density: Density, position: Tensor, scale: Tensor, moves: int, leaps: int) -> tuple[Tensor, Tensor]:
    """Move in three stages, while tuning each image's step per coordinate. Gives the last position and that step."""
    for stage in range(3):
        size = torch.full_like(position[..., :1], 0.5 * position.shape[-1] ** -0.25)
        visited = []
        for move in range(1, max(2, moves // 3) + 1):
            position, _, chance = hmc_move(density, position, size * scale, leaps)
            size = size * ((chance[..., None] - TARGET_ACCEPTANCE) * 2 / move**0.6).exp()
            if stage < 2 and move > moves // 6:
                visited.append(torch.stack([position, _with_gradient(density, position)[1]]))
        if stage < 2:
            # Between the marginal sd and the conditional one: s is wide on its own, and tight given z.
            sd, gradient_sd = torch.stack(visited).std(0, correction=0)
            scale = 0.9 * (sd / gradient_sd).sqrt().nan_to_num(0, 0, 0).quantile(0.5, 0) + 0.1 * scale
    return position, size * scale


def sample_hmc(target: Target, chains: int = 4, draws: int = 600, leaps: int = 16) -> Chains:
    """Chains start from the guide widened twofold, so that R-hat can tell if they have not forgotten it."""
    pilot = target.from_guide(100)
    centre, scale = pilot.mean(0), pilot.std(0)
    position = centre + OVERDISPERSION * (target.from_guide(chains) - centre)
    position, step = warm_up(target.log_joint, position, scale, draws * 2 // 5, leaps)
    positions, densities = position.new_empty(chains, draws, *position.shape[1:]), []
    for draw in range(draws):
        position, density, _ = hmc_move(target.log_joint, position, step, leaps)
        for _ in range(3 if target.scaled else 0):
            position, density = _trade_scale(target, position, density)
        positions[:, draw] = position
        densities.append(density)
    return Chains(positions, torch.stack(densities, 1))


def sample_nuts(target: Target, draws: int) -> Tensor:
    """Positions (draw, image, P) from Pyro's NUTS, as one joint chain. Slow: for a few images."""
    start = {name: value[0] for name, value in target.latents(target.from_guide(1)).items()}
    kernel = NUTS(target.vae.model, max_tree_depth=6, init_strategy=init_to_value(values=start))
    sampler = MCMC(kernel, draws, warmup_steps=draws // 2, disable_progbar=True)
    with torch.enable_grad():
        sampler.run(target.x)
    latents = sampler.get_samples()
    return torch.cat([latents["z"], latents["s"].log()[..., None]], -1) if target.scaled else latents["z"]


@torch.no_grad()
def _trade_scale(target: Target, position: Tensor, density: Tensor) -> tuple[Tensor, Tensor]:
    """A Metropolis move along the ridge on which s · z is constant, where HMC is slowest."""
    units = position.shape[-1] - 1
    jump = 2 * torch.randn_like(position[..., -1:]) / units**0.5
    proposal = torch.cat([position[..., :-1] * torch.exp(-jump), position[..., -1:] + jump], -1)
    proposed = target.log_joint(proposal)
    accepted, _ = _accept(proposed - density - units * jump[..., 0])
    return proposal.where(accepted[..., None], position), proposed.where(accepted, density)


def _accept(log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    chance = log_ratio.nan_to_num(-torch.inf, -torch.inf).clamp(max=0).exp()
    return torch.rand_like(chance) < chance, chance


@torch.enable_grad()
def _with_gradient(density: Density, position: Tensor) -> tuple[Tensor, Tensor]:
    position = position.detach().requires_grad_()
    value = density(position)
    return value.detach(), torch.autograd.grad(value.sum(), position)[0]
