"""Where the work runs, and with which random numbers."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from pyro_eavae.errors import EavaeError, UsageError, warn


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


def new_tensors_beside(tensor: torch.Tensor) -> AbstractContextManager:
    """Inside, a user's `dist.Gamma(4.0, 4.0)` or `torch.zeros(3)` is made on the GPU that the model is on."""
    return nullcontext() if tensor.is_cpu else tensor.device


@contextmanager
def in_float32() -> Iterator[None]:
    """Make new tensors float32, as the networks and the images are, and put the caller's default back afterwards."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        if usual != torch.float32:  # or a call that began inside another thread's would undo that one's restoring
            torch.set_default_dtype(usual)


@contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """Draw from a stream that the keys fix, and leave the caller's own stream as it was."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    with torch.random.fork_rng(gpus):
        # Not torch.manual_seed: it seeds every GPU, even those not yet started, and only these are put back.
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's buffers back to the system. Faulting them in again can halve the speed."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**29)
        libc.mallopt(mmap_threshold, 2**25)
