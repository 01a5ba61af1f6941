"""Run `model` and `guide` for many draws at once, whatever sites and plates they have.

Outside this file a site's values are (draws, N, ...), or (draws, ...) if it is global.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

from pyro_eavae.chunks import chunk_size
from pyro_eavae.devices import seeded
from pyro_eavae.models.encoders import Encoding
from pyro_eavae.models.enumerated import enumerated_nodes
from pyro_eavae.models.masks import Unseen, without_unseen
from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.sites import Node, Site, read_sites, sample_nodes

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE

Draws = dict[str, Tensor]
Nodes = dict[str, Node]


@effectful(type="encode")
def encoded(vae: "EAVAE", x: Tensor, mask: Tensor | None) -> Encoding:
    """`vae.encode`, as a statement that a handler can answer from memory."""
    return vae.encode(x) if mask is None else vae.encode(x, mask)


class Program:
    """A model and a batch of images. `held` has values for any sites that are not drawn."""

    def __init__(self, vae: "EAVAE", x: Tensor, mask: Tensor | None = None) -> None:
        self.vae = vae
        self.held: Draws = {}
        self._take(x, mask)
        self.sites = read_sites(vae, self.x[:1].nan_to_num(0, 0, 0))
        self.nesting = max(len(site.batch) for site in self.sites.values())
        is_ours = not vae.overrides("model", "guide", "x_given", "z_prior", "s_guide", "z_guide")
        self.broadcasts = (is_ours and all(site.is_local for site in self.sites.values())) or self._try_broadcasting()

    def holding(self, values: Draws) -> Self:
        """The same program with some global sites fixed, each at one draw."""
        other = copy.copy(self)
        other.held = {
            name: value.reshape(self.sites[name].batch + self.sites[name].event) for name, value in values.items()
        }
        other.broadcasts = self.broadcasts or other._try_broadcasting()
        return other

    def on(self, x: Tensor, mask: Tensor | None = None) -> Self:
        """The same program, for other images."""
        other = copy.copy(self)
        other._take(x, mask)
        return other

    @property
    def latents(self) -> dict[str, Site]:
        """The model's sites that are drawn."""
        is_drawn = {name: site.in_model and not site.is_observed for name, site in self.sites.items()}
        return {name: site for name, site in self.sites.items() if is_drawn[name] and name not in self.held}

    def collect(self, count: int, work: Callable[["Pass"], Draws]) -> Draws:
        """Do `work` for `count` draws, in as few passes as memory and the program allow."""
        values_each = len(self.x) * max(self.x[0].numel(), self.vae.architecture.latents)
        size = chunk_size(values_each) if self.broadcasts else 1
        with evaluating(self.vae), poutine.block():
            parts = [work(Pass(self, slice(start, min(start + size, count)))) for start in range(0, count, size)]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def run(self, function: Callable[..., Any]) -> None:
        """Call `model` or `guide` on the images. A user's is given the mask if it can take one, and masked anyway."""
        if self.mask is None:
            function(self.x)
        elif not self.vae.overrides("model", "guide"):
            function(self.x, mask=self.mask)
        else:
            arguments = inspect.signature(function).parameters.values()
            takes_mask = any(each.name == "mask" or each.kind is each.VAR_KEYWORD for each in arguments)
            with Unseen(self.mask):
                function(self.x, **({"mask": self.mask} if takes_mask else {}))

    def _take(self, x: Tensor, mask: Tensor | None) -> None:
        self.x = x.to(next(self.vae.parameters()))
        self.mask = None if mask is None else mask.to(self.x.device)
        if mask is not None and self.vae.overrides("model", "guide"):
            self.x = without_unseen(self.vae.pixels, self.x, self.mask)[0]
        self.memory = _Memory(self.x)

    @torch.no_grad()
    def _try_broadcasting(self) -> bool:
        """A user's program need not allow for a leading dimension of draws. If not, it is run once for each."""
        trial = self.on(self.x[:1].nan_to_num(0, 0, 0).repeat(2, 1, 1, 1))

        def densities(each: Pass) -> Draws:
            given = each.given(draws)
            guide, model = each.guide(given), each.model(given)
            return {"guide": each.log_density(guide), "model": each.log_density(model)}

        with seeded(0):
            trial.broadcasts = False
            draws = trial.collect(3, lambda each: each.values(each.guide()))
            one_by_one = trial.collect(3, densities)
            trial.broadcasts = True
            try:
                trial.collect(3, lambda each: each.values(each.model()) | each.values(each.guide()))
                together = trial.collect(3, densities)
                torch.testing.assert_close(together, one_by_one, rtol=1e-3, atol=1e-3)
            except Exception:  # a user's code can fail in any way
                return False
        return True


class Pass:
    """One run of the program, for the draws in `rows`."""

    def __init__(self, program: Program, rows: slice) -> None:
        self.program, self.rows, self.count = program, rows, rows.stop - rows.start

    def guide(self, handler: Messenger | None = None) -> Nodes:
        """With the sites that it leaves to enumeration: drawn or, if a handler sets the others, at their modes."""
        program, nodes = self.program, self._trace(self.program.vae.guide, handler)
        if all(site.in_guide for site in program.latents.values()):
            return nodes
        model = partial(self._run, program.vae.model)
        return nodes | enumerated_nodes(model, nodes, program.nesting + program.broadcasts, draw=handler is None)

    def model(self, handler: Messenger | None = None) -> Nodes:
        return self._trace(self.program.vae.model, handler)

    def given(self, draws: Draws) -> Messenger:
        """A handler that gives sites this pass's rows of some draws."""
        device = self.program.x.device
        return _Give({name: self.write(name, values[self.rows].to(device)) for name, values in draws.items()})

    def replaying(self, nodes: Nodes) -> Messenger:
        return _Give({name: node["value"] for name, node in nodes.items()})

    def values(self, nodes: Nodes) -> Draws:
        """Of the sites that are drawn."""
        return {name: self.read(name, node["value"]) for name, node in self.drawn(nodes).items()}

    def drawn(self, nodes: Nodes) -> Nodes:
        return {name: node for name, node in nodes.items() if not node["is_observed"] and name not in self.program.held}

    def log_density(self, nodes: Nodes) -> Tensor:
        """Of each image's own sites, with their scales and masks, (draws, N)."""
        local = {name: node for name, node in nodes.items() if self.program.sites[name].is_local}
        terms = [
            self.per_image(name, weighed(node, node["fn"].log_prob(node["value"]))) for name, node in local.items()
        ]
        return torch.stack(terms).sum(0)

    def per_image(self, name: str, terms: Tensor) -> Tensor:
        """Add up a local site's terms over its other plates, (draws, N)."""
        return self.read(name, terms, event=()).reshape(self.count, len(self.program.x), -1).sum(-1)

    def read(self, name: str, value: Tensor, event: tuple[int, ...] | None = None) -> Tensor:
        """From a trace's layout to ours."""
        site, batch = self.program.sites[name], self._batch(name)
        event = site.event if event is None else event
        value = value.expand((*self._lead(batch), *batch, *event)).reshape(self.count, *batch, *event)
        return value if site.image_axis is None else value.movedim(1 + site.image_axis, 1)

    def write(self, name: str, value: Tensor) -> Tensor:
        """From our layout to a trace's."""
        site, batch = self.program.sites[name], self._batch(name)
        value = value if site.image_axis is None else value.movedim(1, 1 + site.image_axis)
        return value.reshape((*self._lead(batch), *value.shape[1:]))

    def _batch(self, name: str) -> tuple[int, ...]:
        site = self.program.sites[name]
        return tuple(len(self.program.x) if axis == site.image_axis else size for axis, size in enumerate(site.batch))

    def _lead(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """The dimensions that the plate of draws puts before a site's own."""
        return (self.count, *[1] * (self.program.nesting - len(batch))) if self.program.broadcasts else ()

    def _trace(self, function: Callable[..., Any], handler: Messenger | None) -> Nodes:
        with poutine.trace() as tracer, handler or nullcontext():
            self._run(function)
        return dict(sample_nodes(tracer.trace))

    def _run(self, function: Callable[..., Any]) -> None:
        with _Give(self.program.held), self.program.memory, self._draws():
            self.program.run(function)

    @contextmanager
    def _draws(self) -> Iterator[None]:
        if not self.program.broadcasts:
            yield
            return
        with pyro.plate("draws", self.count, dim=-self.program.nesting - 1):
            yield


def weighed(node: Node, terms: Tensor) -> Tensor:
    """Apply a site's scale and mask. What a subsampling plate scales by belongs to the data set, not to an image."""
    scale = node["scale"]
    for frame in node["cond_indep_stack"]:
        if frame.vectorized and frame.full_size not in (None, frame.size):
            scale = scale * frame.size / frame.full_size
    return scale_and_mask(terms, scale, node["mask"])


class _Give(Messenger):
    """Sets sites' values. Unlike `poutine.condition`, it does not mark them as observed."""

    def __init__(self, values: Draws) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, message: Node) -> None:
        if message["name"] in self.values and not message["is_observed"]:
            message["value"] = self.values[message["name"]]


class _Memory(Messenger):
    """Encodes a batch once for all passes, and skips lending the weights to Pyro's store, since nothing trains."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.x = x
        self.encoding: Encoding | None = None

    def _pyro_encode(self, message: Node) -> None:
        if message["args"][1] is self.x:
            if self.encoding is None:
                with torch.no_grad():
                    self.encoding = message["fn"](*message["args"])
            message["value"] = self.encoding

    def _pyro_lend(self, message: Node) -> None:
        message["done"] = True
