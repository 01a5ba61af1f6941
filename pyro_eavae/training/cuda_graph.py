"""A step as a CUDA graph: one launch in place of hundreds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_eavae.training.objective import Gradients

WARM_UP_CALLS = 3


class CudaGraph:
    """Inputs are copied into fixed buffers, and the outputs are reused."""

    def __init__(self, function: Gradients, x: Tensor, factors: Tensor) -> None:
        self.function = function  # it owns constants that the graph reads, and that the graph does not keep alive
        self.x, self.factors = x.clone(), factors.clone()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(x.device):
            # Without a stream of its own, torch would capture on one that it made for the first GPU ever used.
            usual, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(usual)
            try:
                with torch.cuda.stream(side):
                    for _ in range(WARM_UP_CALLS):
                        function(self.x, self.factors)
                with torch.cuda.graph(self.graph, stream=side):
                    self.outputs = function(self.x, self.factors)
            finally:
                torch.cuda.set_stream(usual)  # a failed capture leaves its own stream current
            usual.wait_stream(side)

    def __call__(self, x: Tensor, factors: Tensor) -> Sequence[Tensor]:
        self.x.copy_(x)
        self.factors.copy_(factors)
        self.graph.replay()
        return self.outputs
