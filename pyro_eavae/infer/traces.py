"""Run `model` and `guide` for many particles at once, whatever sites and plates they have.

A particle is one joint draw of the sites. Outside this file, a local site's values are (particles, N, ...), and a
global site's are (particles, ...).
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, Self, TypeVar

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.utils._pytree import tree_map

from pyro_eavae.batching import CPU, in_chunks
from pyro_eavae.devices import seeded
from pyro_eavae.infer.protocol import Node, Nodes, Program, evaluating
from pyro_eavae.infer.sites import Sites, deterministic_nodes, enumerated_nodes, read_all_sites, sample_nodes
from pyro_eavae.observations import Observations
from pyro_eavae.progress import progress_bar

Draws = dict[str, Tensor]
Result = TypeVar("Result")
TRIAL_PARTICLES = 3
ACTIVATIONS = 4  # how many times larger than its sites a network's layers are taken to be
MOST_ROWS_ON_A_CPU = 256
DRAWS_AT_ONCE = 64  # of `uniform`, which works in double precision


class VectorisedProgram:
    """A program and a batch of observations. `fixed` has one value for each site that is not to be drawn."""

    def __init__(self, source: Program, batch: Observations) -> None:
        self.source = source
        self.fixed: Draws = {}
        self.sites, self.deterministic = read_all_sites(source)
        self.nesting = max(len(site.batch) for site in self.sites.values())
        self.size = sum(site.size for site in (self.sites | self.deterministic).values())  # for one observation
        self._take(batch)
        # These two are worked out only when needed, and once for all batches.
        self.broadcasts = cache(self._try_broadcasting)
        self.reparameterisation = cache(source.queries.reparameterisation)

    def on(self, batch: Observations, rows: Tensor | None = None) -> Self:
        """The same program, for other observations: all of a batch, or some of its rows."""
        other = copy.copy(self)
        other._take(batch, rows)
        return other

    def chunks(
        self,
        work: Callable[[Self], Result],
        batch: Observations,
        values_each: int,
        rows: Tensor | None = None,
        seed: int | None = None,
        is_random: bool = False,
    ) -> Iterator[tuple[Tensor, Result]]:
        """Do `work` on all or some rows of a batch, as many at once as suit the device. Yields them with each result.

        Chance must not depend on the chunks' size. So work that draws from `uniform` gives a `seed`, from which each
        chunk starts. Work that draws in any other way `is_random`, and gets the CPU's chunks on every device.
        """
        every = torch.arange(len(batch), device=CPU) if rows is None else rows

        def on_chunk(some: slice) -> tuple[Tensor, Result]:
            with nullcontext() if seed is None else seeded(seed):
                return every[some], work(self.on(batch, every[some]))

        device = CPU if is_random else self.x.device
        with progress_bar(None, "inferring", len(every), unit=" rows", delay=3, leave=False) as progress:
            for done, result in in_chunks(on_chunk, len(every), values_each, device, MOST_ROWS_ON_A_CPU):
                yield done, result
                progress.update(len(done))

    def uniform(self, count: int, size: int) -> Tensor:
        """Random numbers (count, N, size), of which a row gets the same whichever others are in its chunk.

        Row n gets (a + n b) mod 1, for uniform a and b. Any two rows are then independent (Carter and Wegman, 1979).
        """
        pairs = torch.rand(2, count, 1, size, dtype=torch.float64, device=self.x.device)
        parts = [a.addcmul(self._stream_numbers, b).frac_().to(self.x) for a, b in pairs.split(DRAWS_AT_ONCE, 1)]
        return torch.cat(parts)

    def normal(self, count: int, size: int) -> Tensor:
        """The same, as standard Normal noise."""
        largest = 1 - torch.finfo(self.x.dtype).eps
        return self.uniform(count, size).mul_(2).sub_(1).clamp_(-largest, largest).erfinv_().mul_(2**0.5)

    def fixing(self, values: Draws) -> Self:
        """The same program with some sites fixed. A local site gets the same value for every observation."""
        other = copy.copy(self)
        other.fixed = self.fixed | values
        other.broadcasts = cache(other._try_broadcasting)
        return other

    @property
    def unobserved(self) -> Sites:
        """The sites that are drawn, with any that only the guide has."""
        return {name: site for name, site in self.sites.items() if not site.is_observed and name not in self.fixed}

    @property
    def latents(self) -> Sites:
        """The model's sites that are drawn."""
        return {name: site for name, site in self.unobserved.items() if site.in_model}

    @contextmanager
    def one_pass(self, count: int = 1) -> Iterator["Particles"]:
        """For `count` particles at once. Handlers outside do not see the program's sites."""
        with evaluating(self.source), poutine.block():
            yield Particles(self, slice(0, count))

    def collect(
        self, count: int, work: Callable[["Particles"], Result], runs_model: bool = True, is_random: bool = False
    ) -> Result:
        """Do `work` for `count` particles, in as few passes as memory and the program allow. See `chunks` on chance.

        It returns a tensor (particles, ...), or dicts and tuples of them, and the passes' tensors are concatenated.
        """
        is_vectorised = count > 1 and self.broadcasts(runs_model)
        size = self.size if runs_model else sum(site.size for site in self.unobserved.values())
        values_each = ACTIVATIONS * len(self.x) * size
        device = CPU if is_random else self.x.device
        limits = (values_each, device) if is_vectorised else (values_each, CPU, 1)
        with evaluating(self.source), poutine.block():
            parts = list(in_chunks(lambda rows: work(Particles(self, rows)), count, *limits))
        return parts[0] if len(parts) == 1 else _concatenated(parts)

    def _take(self, batch: Observations, rows: Tensor | None = None) -> None:
        weight = next(self.source.parameters())
        batch = batch if rows is None else batch[rows]
        self.batch = Observations(batch.values[:].to(weight.dtype), **batch.keywords).to(weight.device)
        self.x = self.batch.values
        self.rows = torch.arange(len(batch), device=weight.device) if rows is None else rows
        self._stream_numbers = self.rows.to(weight.device, non_blocking=True)[:, None]
        self.encoding_cache = _EncodingCache(self.source.queries.has_builtin_sites)

    @torch.no_grad()
    def _try_broadcasting(self, with_model: bool) -> bool:
        """A user's guide or model need not allow for a leading dimension of particles. Then it runs once for each."""
        if self.source.queries.has_builtin_sites and not self.deterministic:
            return True
        trial = self.on(self.source.queries.blank_observations(2))

        def results(particles: Particles) -> Draws:
            found = {"/guide": particles.log_density(particles.guide(particles.given(draws)))}
            if with_model:
                found["/model"] = particles.log_density(particles.model(particles.given(draws)))
                found |= particles.deterministic_values()
            return found

        try:
            with seeded(0), trial.one_pass(TRIAL_PARTICLES) as together:
                draws = (together.values(together.model()) if with_model else {}) | together.values(together.guide())
                one_by_one = [results(Particles(trial, slice(row, row + 1))) for row in range(TRIAL_PARTICLES)]
                torch.testing.assert_close(results(together), _concatenated(one_by_one), rtol=1e-3, atol=1e-3)
        except Exception:  # a user's code can fail in any way
            return False
        return True


class Particles:
    """One pass through the program, for the particles in `rows`."""

    def __init__(self, program: VectorisedProgram, rows: slice) -> None:
        self.program, self.rows, self.count = program, rows, rows.stop - rows.start
        self.has_plate = self.count > 1
        self._deterministic: Nodes = {}

    def guide(self, handler: Messenger | None = None) -> Nodes:
        """With the sites that it leaves to enumeration: drawn or, if a handler sets the others, at their modes."""
        program = self.program
        nodes = sample_nodes(self._trace(program.source.guide, handler))
        if all(site.guide is not None for site in program.latents.values()):
            return nodes
        model = partial(self._run, program.source.model)
        return nodes | enumerated_nodes(model, nodes, program.nesting + self.has_plate, draw=handler is None)

    def model(self, handler: Messenger | None = None) -> Nodes:
        trace = self._trace(self.program.source.model, handler)
        self._deterministic = deterministic_nodes(trace)
        return sample_nodes(trace)

    def given(self, draws: Draws) -> Messenger:
        """A handler that gives sites this pass's rows of some draws."""
        rows = {name: draws[name][self.rows].to(self.program.x.device) for name in draws.keys() & self.program.sites}
        return poutine.condition(data={name: self.write(name, values) for name, values in rows.items()})

    def replaying(self, nodes: Nodes) -> Messenger:
        return poutine.condition(data={name: node["value"] for name, node in nodes.items()})

    def values(self, nodes: Nodes) -> Draws:
        """Of the sites that are drawn."""
        return {name: self.read(name, nodes[name]["value"]) for name in self.program.unobserved if name in nodes}

    def deterministic_values(self) -> Draws:
        """Of the `pyro.deterministic` sites in the latest run of the model."""
        values = {}
        for name, site in self.program.deterministic.items():
            shape = site.batch_of(len(self.program.x))
            value = self._deterministic[name]["value"].reshape(-1, *shape).expand(self.count, *shape)
            values[name] = value if site.observation_axis is None else value.movedim(1 + site.observation_axis, 1)
        return values

    def log_density(self, nodes: Nodes) -> Tensor:
        """Of each observation's own sites, with their scales and masks, (particles, N)."""
        terms = [
            self.per_observation(name, scaled_and_masked(node, node["fn"].log_prob(node["value"])))
            for name, node in nodes.items()
            if self.program.sites[name].is_local
        ]
        return sum(terms[1:], terms[0]) if terms else self.program.x.new_zeros(self.count, len(self.program.x))

    def per_observation(self, name: str, terms: Tensor) -> Tensor:
        """Add up a local site's terms over its other plates, (particles, N)."""
        terms = self.read(name, terms, event=())
        return terms.flatten(2).sum(-1) if terms.dim() > 2 else terms

    def read(self, name: str, value: Tensor, event: tuple[int, ...] | None = None) -> Tensor:
        """From a trace's layout to ours. They are mostly the same."""
        site = self.program.sites[name]
        shape = (*site.batch_of(len(self.program.x)), *(site.event if event is None else event))
        if value.shape != (self.count, *shape):
            value = value.expand((*self._particle_shape(name), *shape)).reshape(self.count, *shape)
        return value.movedim(1 + site.observation_axis, 1) if site.observation_axis else value

    def write(self, name: str, value: Tensor) -> Tensor:
        """From our layout to a trace's."""
        axis = self.program.sites[name].observation_axis
        value = value.movedim(1, 1 + axis) if axis else value
        shape = (*self._particle_shape(name), *value.shape[1:])
        return value if value.shape == shape else value.reshape(shape)

    def fixed_values(self) -> Draws:
        """Those of `program.fixed`, as one draw has them in a trace."""
        values, count = {}, len(self.program.x)
        for name, value in self.program.fixed.items():
            site = self.program.sites[name]
            values[name] = value.reshape(site.batch_of(1) + site.event).expand(site.batch_of(count) + site.event)
        return values

    def _particle_shape(self, name: str) -> tuple[int, ...]:
        """The dimensions that the plate of particles puts before a site's own."""
        unused_plates = self.program.nesting - len(self.program.sites[name].batch)
        return (self.count, *[1] * unused_plates) if self.has_plate else ()

    def _trace(self, function: Callable[..., Any], handler: Messenger | None) -> poutine.Trace:
        with poutine.trace() as tracer, handler or nullcontext():
            self._run(function)
        return tracer.trace

    def _run(self, function: Callable[..., Any]) -> None:
        program = self.program
        plate = pyro.plate("particles", self.count, dim=-program.nesting - 1) if self.has_plate else nullcontext()
        with poutine.condition(data=self.fixed_values()), program.encoding_cache, plate:
            function(program.x, **program.batch.keywords)


def gather(chunks: Iterable[tuple[Tensor, Result]], batch: Observations, axis: int = 0) -> Result:
    """The results of `chunks` as one, on the batch's device. The observations lie along `axis`."""

    def blank(part: Tensor) -> Tensor:
        return part.new_empty((*part.shape[:axis], len(batch), *part.shape[axis + 1 :]), device=batch.values.device)

    whole: Any = None
    for rows, result in chunks:
        whole = tree_map(blank, result) if whole is None else whole
        index = rows.to(batch.values.device)
        tree_map(lambda target, part, index=index: target.index_copy_(axis, index, part.to(target)), whole, result)
    return whole


def scaled_and_masked(node: Node, terms: Tensor) -> Tensor:
    """Apply a site's scale and mask. A subsampling plate's scale belongs to the data set, and is left out."""
    scale = node["scale"]
    for frame in node["cond_indep_stack"]:
        if frame.vectorized and frame.full_size not in (None, frame.size):
            scale = scale * frame.size / frame.full_size
    return scale_and_mask(terms, scale, node["mask"])


def _concatenated(parts: list[Result]) -> Result:
    return tree_map(lambda *tensors: torch.cat(tensors), *parts)


class _EncodingCache(Messenger):
    """Encodes a batch once for all passes, and skips registering the weights with Pyro, since nothing trains.

    A guide offers its encoder to this cache as an effect of the type `encode`, on a module and a batch.
    """

    def __init__(self, has_one_input: bool) -> None:
        super().__init__()
        self.has_one_input = has_one_input
        self.module: Any = None
        self.inputs: list[Tensor] = []
        self.encoding: Any = None

    def _pyro_encode(self, message: Node) -> None:
        module, batch = message["args"]
        inputs = [batch.values, *batch.keywords.values()]
        if any(tensor.requires_grad for tensor in inputs) and torch.is_grad_enabled():
            return
        # A user's guide may encode other things too. Applying a mask makes a new tensor, so only values can tell.
        is_same = module is self.module and len(inputs) == len(self.inputs)
        if not (is_same and (self.has_one_input or all(a is b or a.equal(b) for a, b in zip(inputs, self.inputs)))):
            with torch.no_grad():
                self.module, self.inputs, self.encoding = module, inputs, message["fn"](module, batch)
        message["value"] = self.encoding

    def _pyro_register_weights(self, message: Node) -> None:
        message["done"] = True
