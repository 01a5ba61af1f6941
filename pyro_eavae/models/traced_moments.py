"""The moments of s and z under any guide, from fixed draws."""

import torch

from pyro_eavae.devices import seeded
from pyro_eavae.models.distributions import moments_of
from pyro_eavae.models.posterior import Posterior, even_levels, mixture_moments
from pyro_eavae.models.program import Draws, Pass, Program
from pyro_eavae.models.transport import Transport, noise_at, noise_size, split_noise

FIXED_DRAWS = 128


def traced_moments(program: Program) -> Posterior:
    """Averages each site's moments given the earlier sites. Where those have no closed form, its values stand in."""
    sites = {name: site for name, site in program.sites.items() if not site.is_observed}
    noise = split_noise(noise_at(even_levels(FIXED_DRAWS, noise_size(sites)), program.x), sites)
    names = [name for name in ("z", "s") if name in sites]

    def work(each: Pass) -> Draws:
        nodes = each.guide(Transport(each, noise))
        found: Draws = {}
        for name in names:
            value = nodes[name]["value"]
            mean, sd = moments_of(nodes[name]["fn"]) or (value, torch.zeros_like(value))
            found |= {f"{name} mean": each.read(name, mean), f"{name} sd": each.read(name, sd)}
        return found

    with seeded(0):
        found = program.collect(FIXED_DRAWS, work)
    weights = program.x.new_full((FIXED_DRAWS,), 1 / FIXED_DRAWS)
    moments = {name: mixture_moments(weights, found[f"{name} mean"], found[f"{name} sd"]) for name in names}
    return Posterior.of(moments["z"], moments.get("s"))
