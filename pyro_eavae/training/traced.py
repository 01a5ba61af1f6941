"""The loss and its gradients from a traced graph: the Pyro program's arithmetic, without its handlers.

Pyro's handlers cost more than a small model's arithmetic, and `torch.compile` cannot see through them. So `model` and
`guide` run once, backward pass included, while every tensor operation is noted down. Training replays that graph.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from pyro_eavae.devices import seeded
from pyro_eavae.errors import warn
from pyro_eavae.models.validate import keeps_state_in_python
from pyro_eavae.observations import Observations
from pyro_eavae.training.compiled import Function, as_cuda_graph, compile_graph
from pyro_eavae.training.objective import Gradients, Objective

aten = torch.ops.aten
TRIAL_COEFFICIENTS = (0.7, 1.3, 0.1, 0.9)  # all different, so that a graph which confuses them is found out
TOLERANCE = 1e-3
NEGLIGIBLE = 0.01  # of the whole gradient: a part that is shorter is judged as if it were this long
# Frequent operations that take the same arguments as the tensor's method of their name, which is quicker to call.
SAME_AS_METHODS = {
    *(aten.add, aten.div, aten.mul, aten.sub),
    *(aten.abs, aten.exp, aten.log, aten.neg, aten.reciprocal, aten.sign, aten.sqrt),
    *(aten.addcmul, aten.clamp, aten.gt, aten.lerp, aten.lt, aten.mm, aten.pow, aten.sum),
    *(aten.expand, aten.new_full, aten.select, aten.squeeze, aten.t, aten.unsqueeze, aten.view),
}


class TracedGradients:
    """Takes a batch and its coefficients, as an `Objective` does. Each batch must have the example's form.

    A user's code may do what a graph misses. So its graph is compared with stock Pyro, which takes over if the two
    ever differ. `replay` is None from then on.
    """

    def __init__(self, objective: Objective, example: Observations, compiled: bool = False) -> None:
        self.objective, self.vae = objective, objective.vae
        self.replay: Function | None = None
        example = Observations(example.values.contiguous(), **{k: v.contiguous() for k, v in example.keywords.items()})
        arguments = [example.values.new_tensor(TRIAL_COEFFICIENTS), *_tensors(example)]
        with _dry_run(self.vae):
            try:
                if self.vae.parts.has_user_code and keeps_state_in_python(self.vae, example):
                    raise Untraceable("it keeps state, or draws random numbers, outside torch")
                with _NoExports() if self.vae.parts.has_user_code else nullcontext():
                    graph, captured = trace(lambda: objective(example, arguments[0]), arguments)
            except (Untraceable, RuntimeError) as reason:  # the second if torch cannot run an operation while traced
                self._give_up(str(reason))
                return
            self.replay = partial(graph.forward, *captured)
            self.verify(example[list(reversed(range(len(example))))])
            if self.replay is not None and compiled:
                self.replay = compile_graph(graph, captured, arguments) or self.replay
            if self.replay is not None and example.values.is_cuda:
                self.replay = as_cuda_graph(self.replay, arguments)

    def __call__(self, batch: Observations, coefficients: Tensor) -> Sequence[Tensor]:
        if self.replay is None:
            return self.objective.stock(batch, coefficients)
        with torch.no_grad():
            return self.replay(coefficients, *_tensors(batch))

    def verify(self, batch: Observations) -> None:
        """Compare a user's graph with stock Pyro, on a batch that it was not made from and at today's weights."""
        if not (self.vae.parts.has_user_code and self.replay):
            return
        try:
            errors, lengths = differences(self.vae, self, self.objective.stock, batch)
        except (RuntimeError, IndexError):
            self._give_up("its graph failed on another batch")
            return
        if (errors > TOLERANCE * (lengths + NEGLIGIBLE * lengths[1:].norm())).any():
            self._give_up("its graph and stock Pyro disagree")

    def _give_up(self, reason: str) -> None:
        self.replay = None
        warn(f"The model's step cannot be traced: {reason}. Training takes stock Pyro's path, which is slower.")


def differences(vae: nn.Module, first: Gradients, second: Gradients, batch: Observations) -> Tensor:
    """How far two ways to take a step are apart, from the same noise, and how long the second's results are.

    Both rows have an entry for the loss, for each gradient, and for each buffer's change.
    """

    def trial(gradients: Gradients) -> list[Tensor]:
        before = [buffer.float().clone() for buffer in vae.buffers()]
        with _dry_run(vae):
            results = gradients(batch, batch.values.new_tensor(TRIAL_COEFFICIENTS))
            return [*results, *((buffer.float() - old).nan_to_num(0) for buffer, old in zip(vae.buffers(), before))]

    pairs = zip(trial(first), trial(second))
    return torch.stack([torch.stack([(found - right).norm(), right.norm()]) for found, right in pairs], 1)


def _tensors(batch: Observations) -> list[Tensor]:
    return [tensor.contiguous() for tensor in (batch.values, *batch.keywords.values())]


@contextmanager
def _dry_run(module: nn.Module) -> Iterator[None]:
    """For steps that must leave no mark on the random stream, or on buffers such as a batch norm's."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        with seeded(0):
            yield
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)


class Untraceable(Exception):
    """A graph would keep what one batch decided. The text says how."""


def trace(run: Callable[[], Sequence[Tensor]], arguments: list[Tensor]) -> tuple[fx.GraphModule, list[Tensor]]:
    """The operations that `run` does, as `graph(*captured, *arguments)`; and the `captured` tensors, such as weights.

    torch's `make_fx` does the same, but imports the compiler and takes as long as several hundred steps.
    """
    tracer = _Tracer()
    for argument in reversed(arguments):
        tracer.node_of(argument)
    with tracer:
        results = run()
    tracer.graph.output([tracer.node_of(result) for result in results])
    tracer.graph.eliminate_dead_code()
    return fx.GraphModule({}, tracer.graph), tracer.inputs[: -len(arguments)]


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph, self.nodes = fx.Graph(), WeakIdKeyDictionary()
        self.inputs: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, only to tell it to stay out

    def node_of(self, tensor: Tensor) -> fx.Node:
        """A tensor that no operation of the graph has made becomes its first input."""
        if tensor not in self.nodes:
            with self.graph.inserting_before(None):
                self._remember(tensor, self.graph.placeholder(f"input_{len(self.inputs)}"))
            self.inputs.insert(0, tensor)
        return self.nodes[tensor]

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse_what_depends_on_data(operation, args)
        if operation is aten.lift_fresh.default:  # `torch.tensor(...)`, which the program may go on to change in place
            operation = aten.clone.default
        operands = tree_map_only(Tensor, self.node_of, (args, kwargs or {}))
        result = operation(*args, **kwargs or {})
        if operation is aten.detach.default:
            self.nodes[result] = self.nodes[args[0]]
        elif operation.overloadpacket in SAME_AS_METHODS and isinstance(args[0], Tensor) and "out" not in operands[1]:
            self._remember(result, self.graph.call_method(operation.overloadpacket.__name__, *operands))
        else:
            self._remember(result, self.graph.call_function(operation, *operands))
        return result

    def _remember(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self.nodes[result] = node
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self._remember(part, self.graph.call_function(operator.getitem, (node, index)))


def _refuse_what_depends_on_data(operation: Any, args: Any) -> None:
    if torch.Tag.data_dependent_output in operation.tags:
        raise Untraceable("it branches on its data, or takes numbers out of torch")
    has_shape_from_data = torch.Tag.dynamic_output_shape in operation.tags
    if operation is aten.index.Tensor:  # `x[x > 0]` has, and `x[rows]` has not
        has_shape_from_data = any(index is not None and index.dtype == torch.bool for index in args[1])
    if has_shape_from_data:
        raise Untraceable("the shapes of its tensors depend on its data")


class _NoExports(TorchFunctionMode):
    """These three take numbers out of torch without an operation that the tracer would see."""

    def __torch_function__(self, function: Callable, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise Untraceable("it takes numbers out of torch")
        return function(*args, **kwargs or {})
