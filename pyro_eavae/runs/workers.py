"""Calls in joblib's workers, or in Dask's. One that fails costs only itself.

Nothing here imports torch, so a worker that gets no call costs little.
"""

import itertools
import logging
import math
import os
import secrets
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from joblib import Parallel, delayed
from joblib.parallel import get_active_backend

from pyro_eavae.errors import EavaeError, EavaeWarning, warn

log = logging.getLogger(__name__)

Calls = Mapping[str, Callable[[], object]]
POLLING_SECONDS = 0.1
SECONDS_WITHOUT_WORKERS = 60  # time for an adaptive cluster to ask for more
DIED = "Its process died, perhaps for lack of memory."

_one_call_at_a_time = threading.Lock()  # Dask's workers have several threads, and warnings are caught process-wide


class Outcome(NamedTuple):
    name: str
    error: EavaeError | None = None
    warnings: tuple[str, ...] = ()


def make_all(calls: Calls, jobs: int | None) -> Generator[Outcome, None, None]:
    """The outcome of every call. A worker's death may take several with it, so the first is then tried alone."""
    client = getattr(get_active_backend()[0], "client", None)  # only the Dask back end has one
    pending, is_alone = dict(calls), False
    while pending:
        first = next(iter(pending))
        tried = {first: pending[first]} if is_alone else dict(pending)
        with closing(_on_dask(client, tried, jobs)) if client else started(tried, jobs) as outcomes:
            for outcome in outcomes:
                del pending[outcome.name]
                for message in outcome.warnings:
                    warn(message)
                yield outcome
        if is_alone and first in pending:
            del pending[first]
            yield Outcome(first, EavaeError(DIED))
        is_alone = not is_alone


@contextmanager
def started(calls: Calls, jobs: int | None) -> Iterator[Iterator[Outcome]]:
    """Start the calls, and give their outcomes as they come. A worker's death ends the block, and stops the others.

    With one job there are no workers, and each call is made when its outcome is asked for.
    """
    # joblib reuses workers that were started alike. Those would keep a user's modules as they first imported them.
    fresh = {"initializer": _follow_parent, "initargs": (os.getpid(), secrets.token_hex())}
    parallel = Parallel(jobs, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs", **fresh)
    with suppress(BrokenProcessPool):
        outcomes = parallel(delayed(_attempt)(name, call) for name, call in calls.items())
        try:
            yield outcomes
        except BaseException as error:
            outcomes.throw(error)  # joblib kills its workers, and raises it again


def _on_dask(client: Any, calls: Calls, jobs: int | None) -> Generator[Outcome, None, None]:
    """Not through joblib, which counts Dask's workers only once, and never reports a call whose worker keeps dying."""
    from distributed import KilledWorker

    waiting, last_seen = list(calls), math.inf
    running: dict[str, Any] = {}
    log.info("Sending the runs to the Dask cluster. They start as its workers do.")
    try:
        while waiting or running:
            if count := len(client.nthreads()):
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > SECONDS_WITHOUT_WORKERS and not getattr(client.cluster, "requested", 1):
                raise EavaeError(
                    "The Dask cluster has lost its workers, and expects no more. Add some, and call again."
                )
            # Each call carries the data, so few are sent ahead. The spare one asks an adaptive cluster to grow.
            while waiting and len(running) < (jobs if jobs and jobs > 0 else count + 1):
                name = waiting.pop(0)
                running[name] = client.submit(_attempt, name, calls[name], pure=False)
            time.sleep(POLLING_SECONDS)
            for name in [name for name, future in running.items() if future.done()]:
                with suppress(KilledWorker):
                    yield running.pop(name).result()
    finally:
        client.cancel(list(running.values()))


@cache
def worker_number(team: str) -> tuple[int, FileLock]:
    """The lowest number that no other process of this team holds on this machine, and the lock that keeps it."""
    locks = (FileLock(Path(tempfile.gettempdir(), f"eavae-{team}-{n}.lock"), 0) for n in itertools.count())
    for number, lock in enumerate(locks):  # noqa: B007
        with suppress(Timeout):
            lock.acquire()
            break
    return number, lock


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


def _follow_parent(parent: int, _token: str) -> None:
    """Leave Ctrl-C to the parent, and end when it does: a worker that trained on would keep its folder locked."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLLING_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Watch even if the parent has died already. Not on Windows, where the parent's process id does not change when it
    # dies, and may be that of a launcher.
    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
