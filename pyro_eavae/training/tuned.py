"""The tuned loss and gradients: the Pyro program's arithmetic, recorded once and replayed.

Pyro's handlers cost more than a small model's arithmetic, and `torch.compile` cannot see through them. So
`model` and `guide` run once under `make_fx`, backward pass included. The recording holds tensor operations only;
it can be compiled, or captured as a CUDA graph, and never waits for the host.
"""

import logging
from collections.abc import Callable, Sequence

import pyro
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from pyro_eavae.devices import keep_freed_memory, seeded
from pyro_eavae.errors import warn
from pyro_eavae.models.elbo import loss_terms
from pyro_eavae.models.vae import EAVAE

log = logging.getLogger(__name__)

# From a batch and the weights (β of z, β of s, 1 / batch size) to the loss and then one gradient per parameter.
Gradients = Callable[[Tensor, Tensor], Sequence[Tensor]]


class TunedGradients:
    """The loss and gradients of `TraceMeanField_ELBO`. A recording fixes the batch size, so only that size replays."""

    def __init__(self, vae: EAVAE, example: Tensor, bf16: bool, compiled: bool) -> None:
        self.vae, self.bf16, self.batch_size = vae, bf16, len(example)
        self.parameters = [parameter for parameter in vae.parameters() if parameter.requires_grad]
        self.replay: Gradients = self.eager
        keep_freed_memory()
        with seeded(0):
            self._record(example, example.new_ones(3), compiled)

    def __call__(self, x: Tensor, weights: Tensor) -> Sequence[Tensor]:
        return (self.replay if len(x) == self.batch_size else self.eager)(x, weights)

    def eager(self, x: Tensor, weights: Tensor) -> Sequence[Tensor]:
        beta_z, beta_s, share = weights.unbind()
        with pyro.validation_enabled(False), torch.autocast(x.device.type, torch.bfloat16, self.bf16):
            loss = share * torch.stack(list(loss_terms(self.vae, x, beta_z, beta_s).values())).sum()
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        # Fused Adam reads a gradient as if it were laid out like its parameter.
        return [loss.detach(), *(gradient.contiguous() for gradient in gradients)]

    def _record(self, x: Tensor, weights: Tensor, compiled: bool) -> None:
        try:
            # The parameters are named as inputs so that the recording reads their current values.
            graph = make_fx(lambda _, x, weights: self.eager(x, weights))(self.parameters, x, weights)
        except RuntimeError:
            warn("The model branches on its data, so its step cannot be recorded. Training works, but is slower.")
            return
        graph.graph.eliminate_dead_code()
        graph.recompile()
        values = [parameter.detach() for parameter in self.parameters]
        self.replay = lambda x, weights: graph(values, x, weights)
        if compiled:
            log.info("Compiling the training step.")
            try:
                # torch's own generator is faster than the compiler's on a CPU, and draws what stock Pyro would.
                fast = torch.compile(graph, fullgraph=True, dynamic=False, options={"fallback_random": True})
                fast(values, x, weights)
                self.replay = lambda x, weights: fast(values, x.contiguous(), weights)
            except Exception as error:  # the compiler's failures share no class
                reason = str(error).strip().splitlines()[0]
                warn(f"The step could not be compiled ({reason}). Training works, but is slower.")
        if x.is_cuda:
            self.replay = _as_cuda_graph(self.replay, x, weights)


def _as_cuda_graph(function: Gradients, x: Tensor, weights: Tensor) -> Gradients:
    """One launch in place of hundreds. Inputs are copied into fixed buffers, and the outputs are reused."""
    x, weights = x.clone(), weights.clone()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            function(x, weights)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            outputs = function(x, weights)
    except RuntimeError as error:
        warn(f"The step could not be captured as a CUDA graph ({error}). Training works, but is slower.")
        return function

    def replay(new_x: Tensor, new_weights: Tensor) -> Sequence[Tensor]:
        x.copy_(new_x)
        weights.copy_(new_weights)
        graph.replay()
        return outputs

    return replay
