"""Three ways to make a traced graph run faster: simplify it, compile it, and capture it as a CUDA graph."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, fx

from pyro_eavae.errors import warn

log = logging.getLogger(__name__)
aten = torch.ops.aten

Function = Callable[..., Sequence[Tensor]]

ARITHMETIC = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul", aten.div.Tensor: "div"}
# Other frequent operations, each of which takes the same arguments as the tensor's method of its name.
SAME_AS_METHODS = {
    *(aten.abs, aten.exp, aten.log, aten.neg, aten.reciprocal, aten.sign, aten.sqrt),
    *(aten.addcmul, aten.clamp, aten.gt, aten.lerp, aten.lt, aten.mm, aten.pow, aten.sum),
    *(aten.expand, aten.new_full, aten.select, aten.squeeze, aten.t, aten.unsqueeze, aten.view),
}
COMPILER_OPTIONS = {
    "fallback_random": True,  # torch's generator is faster than the compiler's on a CPU, and draws what Pyro would
    "cpp.enable_floating_point_contract_flag": "fast",  # a product and a sum in one instruction
}
CPU_OPTIONS = {
    "pattern_matcher": False,  # it would undo `_product_then_bias`
    # Together these halve the C++ compiler's time.
    "cpp_wrapper": True,  # one file for all kernels, so torch's headers are read once
    "cpp_cache_precompile_headers": False,
    "cpp.vec_isa_ok": True,  # no trial builds for the processor's vector instructions
}
# log(1 + t) / t for t from 0 to 1, from the highest power down. It was fitted to five parts in 10⁷.
LOG1P = (-0.00846795, 0.0436669, -0.10681352, 0.17661173, -0.24454023, 0.33265414, -0.49996374, 0.99999952)
CHATTY_LOGGERS = ("torch.utils.cpp_extension", "torch._inductor.ir")  # about absent CUDA, and about how they call ops
WARM_UP_CALLS = 3


def simplify(traced: fx.GraphModule) -> Function:
    """The same numbers, with less overhead in the operations that are most of a graph.

    Each becomes a tensor's method, which is quicker to call than an operator. A sum or a product works in place where
    its first operand is a temporary, and its Python number is made into a tensor once, and not at every call.
    """
    module = fx.GraphModule({}, copy.deepcopy(traced.graph))
    for node in list(module.graph.nodes):
        if node.target not in ARITHMETIC or not isinstance(node.args[0], fx.Node):
            continue
        first, second = node.args
        is_temporary = first.op == "call_method" and len(first.users) == 1 and first.meta == node.meta
        node.op, node.target = "call_method", ARITHMETIC[node.target] + ("_" if is_temporary else "")
        if isinstance(second, int | float) and first.meta["dtype"] == torch.float32:
            setattr(module, name := f"{node.name}_number", torch.tensor(second, dtype=torch.float32, device="cpu"))
            with module.graph.inserting_before(node):
                node.update_arg(1, module.graph.create_node("get_attr", name))
    # This comes second, because the loop above takes any method's result for a new tensor that it may overwrite.
    # A view is not one: it shares its memory with the tensor that it was made from.
    for node in module.graph.nodes:
        operation: Any = getattr(node.target, "overloadpacket", None)
        if operation in SAME_AS_METHODS and isinstance(node.args[0], fx.Node):
            node.op, node.target = "call_method", operation.__name__
    module.recompile()
    return module.forward


def compile_graph(traced: fx.GraphModule, captured: list[Tensor], arguments: list[Tensor]) -> Function | None:
    """The graph as fused kernels, for tensors like the `arguments`. Without a compiler it warns, and gives None."""
    from torch._inductor import standalone_compile  # slow to import

    log.info("Compiling the training step.")
    if arguments[0].is_cpu:
        quicker = {aten.softplus.default: _polynomial_softplus, aten.addmm.default: _product_then_bias}
        for node in traced.graph.nodes:
            if node.target in quicker and node.args == tuple(node.all_input_nodes) and not node.kwargs:
                node.target = quicker[node.target]
        traced.recompile()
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


def _polynomial_softplus(x: Tensor) -> Tensor:
    """The compiler inlines a polynomial, where it would call a slow `log1p`."""
    t = torch.exp(-x.float().abs())
    return (x.clamp(min=0) + t * reduce(lambda total, term: total * t + term, LOG1P)).to(x.dtype)  # type: ignore[arg-type, return-value]


def _product_then_bias(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Apart from the product, the sum is fused into the next kernel."""
    return x @ weight + bias


def as_cuda_graph(function: Function, arguments: list[Tensor]) -> Function | None:
    """One launch in place of hundreds. If the capture fails it warns, and gives None."""
    try:
        return _CudaGraph(function, arguments)
    except RuntimeError as error:
        warn(f"The step could not be captured as a CUDA graph ({error}). Training works, but is slower.")
        return None


class _CudaGraph:
    """Arguments are copied into fixed buffers, and every call returns the same output tensors."""

    def __init__(self, function: Function, arguments: list[Tensor]) -> None:
        self.function = function  # it owns constants that the graph reads, and that the graph does not keep alive
        self.buffers = [argument.clone() for argument in arguments]
        self.graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.device(arguments[0].device):
            # Without a stream of its own, torch would capture on one that it made for the first GPU ever used.
            usual, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(usual)
            try:
                with torch.cuda.stream(side):
                    for _ in range(WARM_UP_CALLS):
                        function(*self.buffers)
                with torch.cuda.graph(self.graph, stream=side):
                    self.outputs = function(*self.buffers)
            finally:
                torch.cuda.set_stream(usual)  # a failed capture leaves its own stream current
            usual.wait_stream(side)

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        for buffer, argument in zip(self.buffers, arguments):
            buffer.copy_(argument)
        self.graph.replay()
        return self.outputs
