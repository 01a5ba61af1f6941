"""Which sites a model has, read from traces of its `model` and `guide`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.modes import evaluating

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE

Node = dict[str, Any]  # a site in a trace


class Site(NamedTuple):
    """`batch` and `event` are the value's shape for one draw. `image_axis` is the images' place in `batch`."""

    batch: tuple[int, ...]
    event: tuple[int, ...]
    image_axis: int | None
    is_observed: bool
    is_discrete: bool
    in_model: bool
    in_guide: bool
    free_event: tuple[int, ...]  # the event's shape without its constraint: a simplex has one number fewer

    @property
    def is_local(self) -> bool:
        return self.image_axis is not None

    @property
    def plates(self) -> tuple[int, ...]:
        """The sizes of the plates other than the images'."""
        return tuple(size for axis, size in enumerate(self.batch) if axis != self.image_axis)


_OF_OUR_PROGRAMS: WeakKeyDictionary["EAVAE", dict[str, Site]] = WeakKeyDictionary()  # whose sites never change


def sample_nodes(trace: poutine.Trace) -> Iterator[tuple[str, Node]]:
    """Without plates, parameters and `pyro.deterministic`, none of which has a density."""
    for name, node in trace.nodes.items():
        if node["type"] == "sample" and not site_is_subsample(node) and not node["infer"].get("_deterministic"):
            yield name, node


def trace_pair(vae: "EAVAE", *args: Any, **kwargs: Any) -> tuple[poutine.Trace, poutine.Trace]:
    """The model, replayed on one draw from the guide; and that guide."""
    guide = poutine.trace(vae.guide).get_trace(*args, **kwargs)
    return poutine.trace(poutine.replay(vae.model, guide)).get_trace(*args, **kwargs), guide


def read_sites(vae: "EAVAE", example: Tensor) -> dict[str, Site]:
    if vae.overrides("model", "guide", *vae.pieces) or any(prior.spec.own for prior in vae.priors.values()):
        return _read(vae, example)
    if vae not in _OF_OUR_PROGRAMS:
        _OF_OUR_PROGRAMS[vae] = _read(vae, example)
    return _OF_OUR_PROGRAMS[vae]


@torch.no_grad()
def _read(vae: "EAVAE", example: Tensor) -> dict[str, Site]:
    """A site belongs to its image if its outermost plate has the batch's size. Two sizes rule out a coincidence."""
    with evaluating(vae), seeded(0), poutine.block():
        pair, triple = (_nodes(vae, example[:1].repeat(size, 1, 1, 1)) for size in (2, 3))
    if pair.keys() != triple.keys():
        changing = ", ".join(sorted(pair.keys() ^ triple.keys()))
        raise UsageError(f"The sites {changing} come and go. Every call needs the same sites, in vectorised plates.")
    return {name: _site(node, _outer_size(node) == 2 and _outer_size(triple[name]) == 3) for name, node in pair.items()}


def _nodes(vae: "EAVAE", x: Tensor) -> dict[str, Node]:
    model, guide = trace_pair(vae, x)
    of_model, of_guide = dict(sample_nodes(model)), dict(sample_nodes(guide))
    nodes = of_guide | of_model
    return {name: node | {"in_model": name in of_model, "in_guide": name in of_guide} for name, node in nodes.items()}


def _outer_size(node: Node) -> int | None:
    frames = node["cond_indep_stack"]
    return frames[0].size if frames and frames[0].vectorized else None


def _site(node: Node, is_local: bool) -> Site:
    batch, event, support = tuple(node["fn"].batch_shape), tuple(node["fn"].event_shape), node["fn"].support
    image_axis = len(batch) + node["cond_indep_stack"][0].dim if is_local else None
    has_no_free_form = node["is_observed"] or support.is_discrete
    free_event = event if has_no_free_form else tuple(biject_to(support).inverse_shape(event))
    return Site(
        batch,
        event,
        image_axis,
        node["is_observed"],
        support.is_discrete,
        node["in_model"],
        node["in_guide"],
        free_event,
    )
