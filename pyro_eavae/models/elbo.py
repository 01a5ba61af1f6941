"""The terms of `TraceMeanField_ELBO`, kept apart by site. Pyro returns only their total, and waits for the host to."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from pyro_eavae.models.enumerated import enumerated_nodes
from pyro_eavae.models.program import Draws, Nodes, Pass, Program, weighed
from pyro_eavae.models.sites import Node, sample_nodes, trace_pair

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE


def loss_terms(vae: "EAVAE", *args: Any) -> Draws:
    """One draw of the loss of `model(*args)`, by site: −log p for one that is observed, and the KL for a latent."""
    model, guide = (dict(sample_nodes(trace)) for trace in trace_pair(vae, *args))
    if any(not node["is_observed"] and name not in guide for name, node in model.items()):
        nesting = max(len(node["fn"].batch_shape) for node in model.values())
        guide |= enumerated_nodes(partial(vae.model, *args), guide, nesting, draw=False)
        values = {name: node["value"] for name, node in guide.items()}
        replayed = poutine.trace(poutine.condition(vae.model, values)).get_trace(*args)
        model = {name: node | {"is_observed": model[name]["is_observed"]} for name, node in sample_nodes(replayed)}
    terms: Draws = {}
    for name, node, term in _terms(model, guide):
        terms[name] = terms.get(name, 0) + scale_and_mask(term, node["scale"], node["mask"])
    return terms


def image_losses(each: Pass, model: Nodes, guide: Nodes) -> Tensor:
    """−ELBO of each image, (draws, N). Global sites belong to none."""
    local = [(name, node, term) for name, node, term in _terms(model, guide) if each.program.sites[name].is_local]
    return torch.stack([each.per_image(name, weighed(node, term)) for name, node, term in local]).sum(0)


@torch.no_grad()
def sampled_losses(program: Program, count: int = 1) -> Tensor:
    """−ELBO of each image, (N,), from `count` draws."""

    def work(each: Pass) -> Draws:
        guide = each.guide()
        return {"loss": image_losses(each, each.model(each.replaying(guide)), guide)}

    return program.collect(count, work)["loss"].mean(0)


def closed_form_kl(guide: Distribution, prior: Distribution) -> Tensor | None:
    try:
        return kl_divergence(guide, prior)
    except NotImplementedError:
        return None


def _terms(model: Nodes, guide: Nodes) -> list[tuple[str, Node, Tensor]]:
    """Each term of the loss, with the site whose scale and mask Pyro gives it."""
    terms = []
    for name, node in model.items():
        if node["is_observed"]:
            terms.append((name, node, -_log_prob(node)))
        elif name not in guide:  # a global site that is held
            continue
        elif (kl := closed_form_kl(guide[name]["fn"], node["fn"])) is not None:
            terms.append((name, guide[name], kl))
        else:
            terms += [(name, guide[name], _log_prob(guide[name])), (name, node, -_log_prob(node))]
    return terms + [(name, node, _log_prob(node)) for name, node in guide.items() if name not in model]


def _log_prob(node: Node) -> Tensor:
    return node["fn"].log_prob(node["value"])
