"""Calls in joblib's workers. One that fails costs only itself, and no worker outlives the process that started it.

Nothing here imports torch, so a worker that gets no call costs little.
"""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import NamedTuple

from joblib import Parallel, delayed

from pyro_eavae.errors import EavaeError, EavaeWarning, warn

Calls = Mapping[str, Callable[[], object]]
POLLING_SECONDS = 0.1
DIED = "Its process died, perhaps for lack of memory."

_one_call_at_a_time = threading.Lock()  # Dask's workers have several threads, and warnings are caught process-wide


class Outcome(NamedTuple):
    name: str
    error: EavaeError | None = None
    warnings: tuple[str, ...] = ()


@contextmanager
def started(calls: Calls, jobs: int | None) -> Iterator[Iterator[Outcome]]:
    """Start the calls, and give their outcomes as they come. An exception in the block stops the workers.

    With one job there are no workers, and each call is made when its outcome is asked for.
    """
    parallel = Parallel(
        jobs,
        return_as="generator_unordered",
        batch_size=1,
        pre_dispatch="n_jobs",
        initializer=_follow_parent,
        initargs=(os.getpid(),),
    )
    outcomes = parallel(delayed(_attempt)(name, call) for name, call in calls.items())
    try:
        yield map(_with_warnings_given, outcomes)
    except BaseException as error:
        outcomes.throw(error)  # joblib kills its workers, and raises it again


def make_all(calls: Calls, jobs: int | None) -> Generator[Outcome, None, None]:
    """The outcome of every call. A worker's death stops them all, and the first is then tried alone."""
    pending, is_alone = dict(calls), False
    while pending:
        first = next(iter(pending))
        try:
            with started({first: pending[first]} if is_alone else dict(pending), jobs) as outcomes:
                for outcome in outcomes:
                    del pending[outcome.name]
                    yield outcome
        except BrokenProcessPool:
            if is_alone:
                del pending[first]
                yield Outcome(first, EavaeError(DIED))
        is_alone = not is_alone


def worker_number() -> int:
    """The workers of one pool have consecutive numbers, at the end of their names. Any other process has 0."""
    number = multiprocessing.current_process().name.rpartition("-")[2]
    return int(number) if number.isdecimal() else 0


def _attempt(name: str, call: Callable[[], object]) -> Outcome:
    failure = None
    with _one_call_at_a_time, warnings.catch_warnings(record=True, action="always", category=EavaeWarning) as caught:
        try:
            call()
        except EavaeError as error:
            failure = error
        except Exception as error:  # a user's code can fail in any way, and its exception may not pickle
            failure = EavaeError(f"{type(error).__name__}: {error}")
    return Outcome(name, failure, tuple(str(each.message) for each in caught if each.category is EavaeWarning))


def _with_warnings_given(outcome: Outcome) -> Outcome:
    for message in outcome.warnings:
        warn(message)
    return outcome


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does: a worker that trained on would keep its folder locked."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLLING_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.getppid() == parent:  # not so where a launcher stands between the two
        threading.Thread(target=watch, daemon=True).start()
