"""Compile a recorded step, and spend as little time as possible on doing so."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

Compiled = Callable[..., Sequence[Tensor]]

OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # torch's generator is faster than the compiler's on a CPU, and draws what Pyro would
    "cpp.enable_floating_point_contract_flag": "fast",  # a product and a sum in one instruction
}
# Together these halve the C++ compiler's time. An old compiler may fail with them, and then gets the usual way.
SHORT_CUTS: dict[str, Any] = {
    "cpp_wrapper": True,  # one file for all kernels, so torch's headers are read once
    "cpp_cache_precompile_headers": False,
    "cpp.vec_isa_ok": True,  # no trial builds for the processor's vector instructions
}
CHATTY_LOGGERS = ("torch.utils.cpp_extension", "torch._inductor.ir")  # about absent CUDA, and about how they call ops


def compile_our_step(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Compiled:
    """Without the checks that `torch.compile` makes on each call, which only a user's code needs."""
    with _quietly():
        if inputs[0].is_cpu:
            with suppress(Exception):  # the compiler's failures share no class
                return _standalone(graph, inputs, OPTIONS | SHORT_CUTS)
        return _standalone(graph, inputs, OPTIONS)


def compile_any_step(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Compiled:
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options=OPTIONS)
    with _quietly():
        compiled(*inputs)
    return compiled


def _standalone(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Compiled:
    from torch._inductor import standalone_compile  # slow to import

    for node in graph.graph.nodes:
        node.meta.clear()  # the C++ wrapper would mix the recording's fake tensors with its own
    settings = {"config_patches": options}
    compiled = standalone_compile(graph, inputs, dynamic_shapes="from_example_inputs", options=settings)
    compiled(*inputs)
    return compiled


@contextmanager
def _quietly() -> Iterator[None]:
    def is_an_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    for name in CHATTY_LOGGERS:
        logging.getLogger(name).addFilter(is_an_error)
    try:
        yield
    finally:
        for name in CHATTY_LOGGERS:
            logging.getLogger(name).removeFilter(is_an_error)
