"""The terms of `TraceMeanField_ELBO`, kept apart by site. Pyro returns only their total, and waits for the host to."""

from functools import partial
from typing import Any

import numpy as np
import scipy.stats
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from pyro_eavae.devices import seeded
from pyro_eavae.infer.protocol import Node, Nodes, Program
from pyro_eavae.infer.reparam import for_every_observation, guide_at, noise_size
from pyro_eavae.infer.sites import enumerated_nodes, sample_nodes, trace_pair
from pyro_eavae.infer.traces import Draws, Particles, VectorisedProgram, scaled_and_masked


def loss_terms(program: Program, *args: Any, **kwargs: Any) -> Draws:
    """One draw of the loss of `model(*args, **kwargs)`, by site: −log p if it is observed, and the KL if not."""
    model, guide = map(sample_nodes, trace_pair(program, *args, **kwargs))
    if any(not node["is_observed"] and name not in guide for name, node in model.items()):
        run_model = partial(program.model, *args, **kwargs)
        nesting = max(len(node["fn"].batch_shape) for node in model.values())
        guide |= enumerated_nodes(run_model, guide, nesting, draw=False)
        values = {name: node["value"] for name, node in guide.items()}
        model = sample_nodes(poutine.trace(poutine.condition(run_model, values)).get_trace())
    terms: Draws = {}
    for name, node, term in _terms(model, guide):
        terms[name] = terms.get(name, 0) + scale_and_mask(term, node["scale"], node["mask"])
    return terms


def observation_losses(particles: Particles, guide: Nodes) -> Tensor:
    """−ELBO of each observation at a draw from the guide, (particles, N). Global sites belong to none."""
    model = particles.model(particles.replaying(guide))
    local = [(name, node, term) for name, node, term in _terms(model, guide) if particles.program.sites[name].is_local]
    losses = [particles.per_observation(name, scaled_and_masked(node, term)) for name, node, term in local]
    return torch.stack(losses).sum(0)


@torch.no_grad()
def sampled_losses(program: VectorisedProgram, count: int = 1) -> Tensor:
    """−ELBO of each observation, (N,), from `count` draws."""
    return program.collect(count, lambda each: observation_losses(each, each.guide()), is_random=True).mean(0)


@torch.no_grad()
def fixed_elbo(program: VectorisedProgram, draws: int = 2, skipped: int = 0) -> Tensor:
    """The ELBO of each observation, (N,), from the same quantiles of the guide for all, less the first `skipped`."""
    half = scipy.stats.qmc.LatinHypercube(skipped + noise_size(program.unobserved), rng=0).random(draws // 2)
    levels = torch.from_numpy(np.concatenate([half, 1 - half]))[:, skipped:]
    noise = for_every_observation(torch.special.ndtri(levels), program.x)
    with seeded(0):
        return -program.collect(len(noise), lambda each: observation_losses(each, guide_at(each, noise))).mean(0)


def closed_form_kl(guide: Distribution, prior: Distribution) -> Tensor | None:
    try:
        return kl_divergence(guide, prior)
    except NotImplementedError:
        return None


def _terms(model: Nodes, guide: Nodes) -> list[tuple[str, Node, Tensor]]:
    """Each term of the loss, with the site whose scale and mask Pyro gives it."""
    terms = []
    for name, node in model.items():
        if name not in guide:  # it is observed
            terms.append((name, node, -_log_prob(node)))
        elif (kl := closed_form_kl(guide[name]["fn"], node["fn"])) is not None:
            terms.append((name, guide[name], kl))
        else:
            terms += [(name, guide[name], _log_prob(guide[name])), (name, node, -_log_prob(node))]
    return terms + [(name, node, _log_prob(node)) for name, node in guide.items() if name not in model]


def _log_prob(node: Node) -> Tensor:
    return node["fn"].log_prob(node["value"])
