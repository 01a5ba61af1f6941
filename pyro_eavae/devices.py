"""Where the work runs, and with which random numbers."""

import ctypes
import os
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache

import numpy as np
import torch

from pyro_eavae.errors import EavaeError, UsageError, warn

# Pyro's handlers and torch's generators are global, so two threads that ran programs at once would corrupt them.
ONE_PROGRAM_AT_A_TIME = threading.RLock()
PRODUCTS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. Under torchrun, each process takes its own GPU."""
    name = str(name)
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise UsageError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= (count := torch.cuda.device_count()):
        raise EavaeError(f"Device {name!r} is not available: torch sees {count} CUDA devices. Use --device cpu.")
    try:
        torch.ones(1, device=f"cuda:{index}").item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):  # the card is older or newer than any that torch was built for
            raise
        fault = f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}"
        if name != "auto":
            raise EavaeError(f"{fault}. Install a build that has.") from None
        warn(f"{fault}, so the CPU is used. Install a build that has.")
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 products are native. Emulated ones are slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def new_tensors_on(device: torch.device) -> AbstractContextManager:
    """Inside, `torch.zeros(3)` or `dist.Gamma(4.0, 4.0)` is made on this device, whatever the caller's default is."""
    return nullcontext() if device == torch.get_default_device() else device  # a device's context slows every call


@contextmanager
def in_float32() -> Iterator[None]:
    """Make new tensors float32, and keep matrix products from rounding to TF32 or bf16 at a user's setting.

    Only what differs is set and put back, or a call that began inside another thread's would undo that one's restoring.
    """
    with ExitStack() as stack:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if any(backend.fp32_precision not in ("none", "ieee") for backend in PRODUCTS):
            for backend in PRODUCTS:
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            with suppress(RuntimeError):  # torch has two kinds of switch. Reading this one fails if the other was used
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def torch_defaults() -> Iterator[None]:
    """What our code assumes, and each public call sets: full float32, and new tensors on the CPU unless it says so."""
    with in_float32(), new_tensors_on(torch.device("cpu")):
        yield


@contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """Draw from a stream that the keys fix, on any device, and leave the caller's own streams as they were."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    with ONE_PROGRAM_AT_A_TIME, ExitStack() as stack:
        # Not torch.manual_seed: it also leaves a seed for CUDA that has not started, which cannot be taken back.
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing each step's buffers back to the system. Faulting them in again can halve the speed."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**29)
        libc.mallopt(mmap_threshold, 2**25)
