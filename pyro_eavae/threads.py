"""How many threads a command trains with. The library alone never changes a caller's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

USERS_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# Multiply-adds in a batch's forward pass. Below this, threads meet so often that one busy core stalls them all.
WORK_FOR_SEVERAL_THREADS = 2 * 10**8

_may_choose = ContextVar("may_choose", default=False)


@contextmanager
def choosing_threads() -> Iterator[None]:
    """Around a command. It lets `threads_for` act, unless the user has set the number of threads."""
    token = _may_choose.set(not any(os.environ.get(name) for name in USERS_SETTINGS))
    try:
        yield
    finally:
        _may_choose.reset(token)


@contextmanager
def threads_for(work: int) -> Iterator[None]:
    """One thread for small work. The choice never rests on a clock or the load, so a resumed run makes it alike."""
    if not _may_choose.get() or work >= WORK_FOR_SEVERAL_THREADS:
        yield
        return
    import torch  # late, so that `--help` stays quick
    from threadpoolctl import threadpool_limits

    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):  # those of NumPy and scikit-learn
            yield
    finally:
        torch.set_num_threads(usual)
