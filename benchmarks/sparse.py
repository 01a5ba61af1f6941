"""Memory and time for a sparse matrix of counts, 20,000 wide with 2% filled: python benchmarks/sparse.py [ROWS]."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

import pyro_eavae as ea

COLUMNS, FILLED, STEPS = 20_000, 0.02, 200


def counts(rows: int) -> scipy.sparse.csr_array:
    random = np.random.default_rng(0)
    blocks = (scipy.sparse.random_array((500, COLUMNS), density=FILLED, rng=random) for _ in range(rows // 500))
    return scipy.sparse.vstack([(3 * block).ceil().astype("f4").tocsr() for block in blocks])


def timed(name: str, work: Callable[[], Any]) -> Any:
    start = time.process_time()
    result = work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    print(f"{name}: {time.process_time() - start:.0f} CPU seconds, and a peak of {peak:.2f} GB so far", flush=True)
    return result


if __name__ == "__main__":
    matrix = timed("make", lambda: counts(int(sys.argv[1]) if sys.argv[1:] else 50_000))
    data = timed("load", lambda: ea.load_data(matrix))
    vae = timed("build", lambda: ea.build("lognormal-normal", data, likelihood="negative-binomial"))
    timed("fit", lambda: ea.fit(vae, data, steps=STEPS, device="cpu"))
