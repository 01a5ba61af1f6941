"""Limits on the number of threads. The caller's own number is never exceeded, and is put back afterwards."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

USERS_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@contextmanager
def at_most(count: int) -> Iterator[None]:
    """Limit the threads of torch, NumPy and scikit-learn."""
    import torch  # late, so that `--help` stays quick
    from threadpoolctl import threadpool_limits

    usual = torch.get_num_threads()
    torch.set_num_threads(min(count, usual))
    try:
        with threadpool_limits(min(count, usual)):
            yield
    finally:
        torch.set_num_threads(usual)


def leaving_a_core_to_the_reader() -> AbstractContextManager:
    """Files are read beside the networks. If the reader has to share a core with one of their threads, all stall."""
    import torch

    is_chosen_by_user = any(os.environ.get(name) for name in USERS_SETTINGS)
    return nullcontext() if is_chosen_by_user else at_most(max(1, torch.get_num_threads() - 1))
