"""The tuned loss and gradients: the Pyro program's arithmetic, recorded once and replayed.

Pyro's handlers cost more than a small model's arithmetic, and `torch.compile` cannot see through them. So
`model` and `guide` run once under `make_fx`, backward pass included. The recording holds tensor operations only;
it can be compiled, or captured as a CUDA graph, and never waits for the host.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from pyro_eavae.devices import keep_freed_memory, seeded
from pyro_eavae.errors import warn
from pyro_eavae.models.program_checks import keeps_state_in_python
from pyro_eavae.training.compiler import compile_any_step, compile_our_step
from pyro_eavae.training.cuda_graph import CudaGraph
from pyro_eavae.training.objective import Gradients, Objective

log = logging.getLogger(__name__)

TRIAL_FACTORS = (0.7, 1.3, 0.1, 0.9)
TOLERANCE = 1e-3


class TunedGradients:
    """The loss and gradients of `TraceMeanField_ELBO`. A recording fixes the batch size, so only that size replays.

    A user's code may do what a recording misses. So its recording is compared with stock Pyro, which takes over if
    the two ever differ. Our own models are not recorded for a run that `is_brief`.
    """

    def __init__(
        self, objective: Objective, example: Tensor, bf16: bool, compiled: bool, is_brief: bool = False
    ) -> None:
        self.objective, self.vae, self.batch_size = objective, objective.vae, len(example)
        self.is_trusted = not self.vae.has_own_code
        self.bf16 = bf16 and self.is_trusted  # a user's heads would hand bf16 to distributions
        self.recorded: Gradients | None = None
        self.replay: Gradients = objective.stock
        keep_freed_memory()
        if is_brief and self.is_trusted:
            self.replay = self.eager
            return
        with self._rehearsing():
            self._record(example, example.new_ones(len(TRIAL_FACTORS)), compiled)

    def __call__(self, x: Tensor, factors: Tensor) -> Sequence[Tensor]:
        if len(x) == self.batch_size:
            return self.replay(x, factors)
        return self.eager(x, factors) if self.is_trusted else self.objective.stock(x, factors)

    def eager(self, x: Tensor, factors: Tensor) -> Sequence[Tensor]:
        with torch.autocast(x.device.type, torch.bfloat16, self.bf16):
            return self.objective.traced(x, factors)

    def verify(self, x: Tensor) -> None:
        """Compare the recording with stock Pyro on a batch that it was not made from, at today's weights."""
        if self.is_trusted or self.recorded is None or len(x) != self.batch_size:
            return
        try:
            ours, stock = (self._trial(gradients, x) for gradients in (self.recorded, self.objective.stock))
        except (RuntimeError, IndexError):
            self._give_up("its recording failed on another batch")
            return
        slack = 1e-2 * TOLERANCE * torch.stack([part.norm() for part in stock[1:]]).norm()
        if any((found - right).norm() > TOLERANCE * right.norm() + slack for found, right in zip(ours, stock)):
            self._give_up("its recording and stock Pyro disagree")

    def _trial(self, gradients: Gradients, x: Tensor) -> list[Tensor]:
        """The loss and the gradients, and then how the step changed each buffer."""
        before = [buffer.float().clone() for buffer in self.vae.buffers()]
        with self._rehearsing():
            results = gradients(x, x.new_tensor(TRIAL_FACTORS))
            return [
                *results,
                *((buffer.float() - old).nan_to_num(0) for buffer, old in zip(self.vae.buffers(), before)),
            ]

    def _record(self, x: Tensor, factors: Tensor, compiled: bool) -> None:
        if not self.is_trusted and keeps_state_in_python(self.vae, x):
            return self._give_up("it keeps state, or draws random numbers, outside torch")
        weights = self.objective.weights
        try:
            # The weights are named as inputs so that the recording reads their current values.
            graph = make_fx(lambda x, factors, *_: self._watched(x, factors))(x, factors, *weights)
        except (RuntimeError, TypeError):
            return self._give_up("it branches on its data, or takes numbers out of torch")
        if any(map(_has_a_shape_from_data, graph.graph.nodes)):
            return self._give_up("the shapes of its tensors depend on its data")
        graph.graph.eliminate_dead_code()
        graph.recompile()
        values = [weight.detach() for weight in weights]
        self.recorded = self.replay = lambda x, factors: graph(x, factors, *values)
        self.verify(x.roll(1, 0).flip(-1))
        if self.recorded is not None and compiled:
            log.info("Compiling the training step.")
            try:
                compile_step = compile_our_step if self.is_trusted else compile_any_step
                fast = compile_step(graph, [x.contiguous(), factors, *values])
                self.replay = lambda x, factors: fast(x.contiguous(), factors, *values)
            except Exception as error:  # the compiler's failures share no class
                reason = str(error).strip().splitlines()[0]
                warn(f"The step could not be compiled ({reason}). Training works, but is slower.")
        if self.recorded is not None and x.is_cuda:
            try:
                self.replay = CudaGraph(self.replay, x, factors)
            except RuntimeError as error:
                warn(f"The step could not be captured as a CUDA graph ({error}). Training works, but is slower.")
        return None

    def _watched(self, x: Tensor, factors: Tensor) -> Sequence[Tensor]:
        with nullcontext() if self.is_trusted else _NoExports():
            return self.eager(x, factors)

    def _give_up(self, reason: str) -> None:
        self.recorded, self.replay = None, self.objective.stock
        warn(f"The model's step cannot be recorded: {reason}. Training takes stock Pyro's path, which is slower.")

    @contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """Steps that leave no mark on the random stream, or on buffers such as a batch norm's."""
        buffers = [(buffer, buffer.clone()) for buffer in self.vae.buffers()]
        try:
            with seeded(0):
                yield
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)


class _NoExports(TorchFunctionMode):
    """A recording would keep whatever NumPy or Python made of one batch, as a constant."""

    def __torch_function__(self, function: Callable, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise RuntimeError(f"{function.__name__} cannot be recorded")
        return function(*args, **kwargs or {})


def _has_a_shape_from_data(operation: torch.fx.Node) -> bool:
    """As `x[x > 0]` and `unique` have. A recording would keep the shapes of one batch."""
    if operation.target is torch.ops.aten.index.Tensor:
        return any(each is not None and each.meta["val"].dtype == torch.bool for each in operation.args[1])  # type: ignore[union-attr]
    return torch.Tag.dynamic_output_shape in getattr(operation.target, "tags", ())
