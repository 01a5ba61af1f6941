"""How many threads a command works with. The library alone never changes a caller's."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

USERS_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# Multiply-adds in a batch's forward pass. Below this, threads meet so often that one busy core stalls them all.
WORK_FOR_SEVERAL_THREADS = 2 * 10**8

_may_choose = ContextVar("may_choose", default=False)


@contextmanager
def choosing_threads() -> Iterator[None]:
    """Around a command. It lets the functions below act, unless the user has set the number of threads."""
    token = _may_choose.set(not any(os.environ.get(name) for name in USERS_SETTINGS))
    try:
        yield
    finally:
        _may_choose.reset(token)


def threads_for(work: int) -> AbstractContextManager:
    """One thread for small work. The choice never rests on a clock or the load, so a resumed run makes it alike."""
    return _threads(1) if work < WORK_FOR_SEVERAL_THREADS else nullcontext()


def leaving_a_core_to_the_reader() -> AbstractContextManager:
    """Files are read beside the networks. If the reader has to share a core with one of their threads, all stall."""
    import torch  # late, so that `--help` stays quick

    return _threads(max(1, torch.get_num_threads() - 1))


@contextmanager
def _threads(count: int) -> Iterator[None]:
    if not _may_choose.get():
        yield
        return
    import torch
    from threadpoolctl import threadpool_limits

    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count):  # those of NumPy and scikit-learn
            yield
    finally:
        torch.set_num_threads(usual)
