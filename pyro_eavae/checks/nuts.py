"""A second opinion on our HMC: Pyro's NUTS, on the density that Pyro itself reads from `model`. No guide takes part."""

import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value
from pyro.infer.mcmc.util import initialize_model
from torch import Tensor

from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.program import Draws, Program

TREE_DEPTH = 6
DRAWS_PER_DIMENSION = 10  # to estimate a full covariance
LEAST_VARIANCE = 1e-12


@torch.enable_grad()
def sample_nuts(program: Program, earlier: Draws, draws: int) -> Draws:
    """Draws (draws, N, ...) by site, as one joint chain. Slow: for a few images.

    Some `earlier` draws give it its start and its metric. If they are wrong, it is slower, but no less right.
    """
    axes = {name: 1 + (site.image_axis or 0) for name, site in program.latents.items()}
    earlier = {name: earlier[name].movedim(1, axis).to(program.x) for name, axis in axes.items()}
    start = init_to_value(values={name: values[-1] for name, values in earlier.items()})
    model = poutine.condition(program.vae.model, program.held)
    with evaluating(program.vae):
        _, potential, unconstrain, _ = initialize_model(model, (program.x,), init_strategy=start)
        free = {name: unconstrain[name](values) for name, values in earlier.items()}
        centre, factor = _centre_and_factor(torch.cat([values.flatten(1) for values in free.values()], 1))

        def by_site(white: Tensor) -> Draws:
            flat = centre + (white * factor if factor.dim() == 1 else white @ factor.T)
            parts = flat.split([values[0].numel() for values in free.values()], -1)
            return {name: part.unflatten(-1, free[name].shape[1:]) for name, part in zip(free, parts)}

        kernel = NUTS(
            potential_fn=lambda values: potential(by_site(values["white"])),
            max_tree_depth=TREE_DEPTH,
            adapt_mass_matrix=False,
        )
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
