"""Which sites a program has, read from traces of its `model` and `guide`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.poutine.util import site_is_subsample
from torch.distributions import Distribution, biject_to

from pyro_eavae.devices import seeded
from pyro_eavae.distributions.helpers import elementwise
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.protocol import Nodes, Program, evaluating


class Site(NamedTuple):
    """A site is local if each observation has its own value, and global if all share one.

    `batch` and `event` are the value's shape in one draw, and `observation_axis` is the observations' place in `batch`.
    """

    batch: tuple[int, ...]
    event: tuple[int, ...]
    observation_axis: int | None
    example: Distribution  # the site's distribution on a blank batch: the model's, if it has the site
    is_observed: bool = False
    in_model: bool = True
    guide: Distribution | None = None  # its guide on that batch, if it has one

    @property
    def is_local(self) -> bool:
        return self.observation_axis is not None

    @property
    def is_discrete(self) -> bool:
        return self.example.support.is_discrete  # type: ignore[union-attr]

    @property
    def is_data(self) -> bool:
        """Observed, and not a `pyro.factor`, which only adds a term to the density."""
        return self.is_observed and not isinstance(self.example, dist.Unit)

    @property
    def plates(self) -> tuple[int, ...]:
        """The sizes of the plates other than the observations'."""
        return tuple(size for axis, size in enumerate(self.batch) if axis != self.observation_axis)

    @property
    def size(self) -> int:
        """How many numbers it has for one observation."""
        return math.prod((*self.plates, *self.event))

    def batch_of(self, count: int) -> tuple[int, ...]:
        """`batch`, for this number of observations."""
        return tuple(count if axis == self.observation_axis else size for axis, size in enumerate(self.batch))

    @property
    def unconstrained_event(self) -> tuple[int, ...]:
        """The event's shape without its constraint: a simplex has one number fewer."""
        support = elementwise(self.example).support
        if self.is_discrete or not support.event_dim:  # type: ignore[union-attr]
            return self.event  # asking torch would import SymPy, which takes half a second
        return tuple(biject_to(support).inverse_shape(self.event))


Sites = dict[str, Site]
# A standard program keeps its sites for as long as it keeps its modules, whose ids are stored beside them.
_CACHE: WeakKeyDictionary[Program, tuple[list[int], tuple[Sites, Sites]]] = WeakKeyDictionary()


def sample_nodes(trace: poutine.Trace) -> Nodes:
    """Without plates, parameters and `pyro.deterministic`, none of which has a density."""
    samples = [node for node in trace.nodes.values() if node["type"] == "sample" and not site_is_subsample(node)]
    return {node["name"]: node for node in samples if not node["infer"].get("_deterministic")}


def deterministic_nodes(trace: poutine.Trace) -> Nodes:
    return {name: node for name, node in trace.nodes.items() if node.get("infer", {}).get("_deterministic")}


def trace_pair(program: Program, *args: Any, **kwargs: Any) -> tuple[poutine.Trace, poutine.Trace]:
    """The model, replayed on one draw from the guide; and that guide."""
    guide = poutine.trace(program.guide).get_trace(*args, **kwargs)
    return poutine.trace(poutine.replay(program.model, guide)).get_trace(*args, **kwargs), guide


def read_sites(program: Program) -> Sites:
    """The sites that have a density, in the model or in the guide."""
    return read_all_sites(program)[0]


def read_all_sites(program: Program) -> tuple[Sites, Sites]:
    """The sites that have a density, and the model's deterministic sites."""
    if not program.queries.has_builtin_sites:
        return _read(program)
    modules = list(map(id, program.modules()))
    if program not in _CACHE or _CACHE[program][0] != modules:
        _CACHE[program] = modules, _read(program)
    return _CACHE[program][1]


@torch.no_grad()
def _read(program: Program) -> tuple[Sites, Sites]:
    """A site is local if it grows with the batch, so the program is run on two observations, and on three."""
    with evaluating(program), seeded(0), poutine.block():
        batches = [program.queries.blank_observations(count).to(next(program.parameters()).device) for count in (2, 3)]
        (model, guide), (larger_model, larger_guide) = (trace_pair(program, b.values, **b.keywords) for b in batches)
    of_model, of_guide = sample_nodes(model), sample_nodes(guide)
    nodes, larger = of_guide | of_model, sample_nodes(larger_guide) | sample_nodes(larger_model)
    if changing := ", ".join(sorted(nodes.keys() ^ larger.keys())):
        raise UsageError(f"The sites {changing} come and go. Every call needs the same sites, in vectorised plates.")
    sampled, deterministic = {}, {}
    for name, node in nodes.items():
        batch, event = tuple(node["fn"].batch_shape), tuple(node["fn"].event_shape)
        axis = _growing_axis(batch, larger[name]["fn"].batch_shape)
        its_guide = of_guide[name]["fn"] if name in of_guide else None
        sampled[name] = Site(batch, event, axis, node["fn"], node["is_observed"], name in of_model, its_guide)
    for name, node in deterministic_nodes(model).items():
        # By default such a site declares its whole value one event, so only the value's shape says anything.
        shape = tuple(node["value"].shape)
        deterministic[name] = Site(shape, (), _growing_axis(shape, larger_model.nodes[name]["value"].shape), node["fn"])
    return sampled, deterministic


def _growing_axis(for_two: tuple[int, ...], for_three: tuple[int, ...]) -> int | None:
    return next((axis for axis, sizes in enumerate(zip(for_two, for_three)) if sizes == (2, 3)), None)


@torch.no_grad()
def enumerated_nodes(model: Callable[[], Any], guide: Nodes, nesting: int, draw: bool) -> Nodes:
    """The discrete sites that the guide leaves out, as points: drawn from their exact posterior, or at its mode.

    With them the ELBO is still a lower bound, and falls short of the enumerated one only where a site is in doubt.
    """
    conditioned = poutine.condition(model, {name: node["value"] for name, node in guide.items()})
    inferred = infer_discrete(conditioned, -nesting - 1, temperature=int(draw), strict_enumeration_warning=False)
    nodes = sample_nodes(poutine.trace(inferred).get_trace())
    discrete = {name: node for name, node in nodes.items() if not node["is_observed"]}
    return {name: one | {"fn": dist.Delta(one["value"], 0.0, one["fn"].event_dim)} for name, one in discrete.items()}
