"""Two ways to make a traced graph run faster: compile it, and capture it as a CUDA graph."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, fx

from pyro_eavae.errors import warn

log = logging.getLogger(__name__)

Function = Callable[..., Sequence[Tensor]]

# torch's generator is faster than the compiler's on a CPU, and draws what Pyro would.
COMPILER_OPTIONS = {"fallback_random": True}
CPU_OPTIONS = {
    # Together these halve the C++ compiler's time.
    "cpp_wrapper": True,  # one file for all kernels, so torch's headers are read once
    "cpp_cache_precompile_headers": False,
    "cpp.vec_isa_ok": True,  # no trial builds for the processor's vector instructions
}
CHATTY_LOGGERS = ("torch.utils.cpp_extension", "torch._inductor.ir")  # about absent CUDA, and about how they call ops
WARM_UP_CALLS = 3


def compile_graph(traced: fx.GraphModule, captured: list[Tensor], arguments: list[Tensor]) -> Function | None:
    """The graph as fused kernels, for tensors like the `arguments`. Without a compiler it warns, and gives None."""
    from torch._inductor import standalone_compile  # slow to import

    log.info("Compiling the training step.")
    inputs: list = [tensor.detach() for tensor in captured]
    options = {"config_patches": COMPILER_OPTIONS | (CPU_OPTIONS if arguments[0].is_cpu else {})}
    for name in CHATTY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        compiled = standalone_compile(traced, inputs + arguments, dynamic_shapes="from_example_inputs", options=options)
        compiled(*inputs, *arguments)
    except Exception as error:  # the compiler's failures share no class
        reason = str(error).strip().partition("\n")[0]
        warn(f"The step could not be compiled ({reason}). Training works, but is slower.")
        return None
    return partial(compiled, *inputs)


def as_cuda_graph(function: Function, arguments: list[Tensor]) -> Function:
    """One launch in place of hundreds. If the capture fails it warns, and gives the function back."""
    buffers, graph, device = [each.clone() for each in arguments], torch.cuda.CUDAGraph(), arguments[0].device
    generator = torch.cuda.default_generators[device.index]
    spare_state = generator.clone_state()
    # Without a stream of its own, torch would capture on one that it made for the first GPU ever used.
    usual, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    side.wait_stream(usual)
    try:
        # A failed capture does not put the stream back, and this outer context does.
        with torch.no_grad(), torch.cuda.device(device), torch.cuda.stream(side):
            for _ in range(WARM_UP_CALLS):
                function(*buffers)
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):  # NCCL has a thread too
                outputs = function(*buffers)
    except RuntimeError as error:
        generator.graphsafe_set_state(spare_state)  # its own is still marked as capturing, and would refuse to draw
        warn(f"The step could not be captured as a CUDA graph ({error}). Training works, but is slower.")
        return function
    finally:
        usual.wait_stream(side)

    def replay(_owner_of_constants: Function, *arguments: Tensor) -> Sequence[Tensor]:
        """Every call returns the same tensors. The graph reads constants that only `function` keeps alive."""
        for buffer, argument in zip(buffers, arguments):
            buffer.copy_(argument)
        graph.replay()
        return outputs

    return partial(replay, function)
