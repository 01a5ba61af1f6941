"""Data-parallel training under torchrun. Alone, a process is a world of one and these do nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from pyro_eavae.errors import EavaeError

T = TypeVar("T")
# The others wait while the first process fits ICA or the detector, and NCCL would give up after ten minutes.
# No short limit is needed, since torchrun ends them all if one dies.
LONGEST_WAIT = timedelta(days=7)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the process group that torchrun describes in the environment, if there is one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or _has_group():
        yield
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=LONGEST_WAIT)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _has_group() -> bool:
    """Some builds of torch lack `is_initialized` with the rest of the package."""
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if _has_group() else 0


def world_size() -> int:
    return distributed.get_world_size() if _has_group() else 1


def shard(rows: Tensor) -> Tensor:
    """This process's part of each batch's rows (..., batch size)."""
    return rows[..., rank() :: world_size()]


def all_reduce_sum(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's sum over the processes, in one message."""
    if world_size() == 1:
        return tensors
    total = torch.cat([tensor.flatten() for tensor in tensors])
    distributed.all_reduce(total)
    parts = total.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for tensor, part in zip(tensors, parts)]


def on_rank_zero(work: Callable[[], T]) -> T:
    """Do the work in the first process alone, and give all the others its result or its failure."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except (EavaeError, OSError) as error:
            outcome = [error]
    distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
