"""Discrete sites that the guide leaves to enumeration. Given the other latents, their posterior is exact."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import infer_discrete

from pyro_eavae.models.sites import Node, sample_nodes


@torch.no_grad()
def enumerated_nodes(model: Callable[[], Any], guide: dict[str, Node], nesting: int, draw: bool) -> dict[str, Node]:
    """The nodes that the guide lacks, each a point at a draw from that posterior, or else at its mode.

    With them the ELBO is still a lower bound, and falls short of the enumerated one only where a site is in doubt.
    """
    given = poutine.condition(model, {name: node["value"] for name, node in guide.items() if not node["is_observed"]})
    inferred = infer_discrete(
        given, first_available_dim=-nesting - 1, temperature=int(draw), strict_enumeration_warning=False
    )
    nodes = {name: node for name, node in sample_nodes(poutine.trace(inferred).get_trace()) if not node["is_observed"]}
    return {name: node | {"fn": dist.Delta(node["value"], 0.0, node["fn"].event_dim)} for name, node in nodes.items()}
