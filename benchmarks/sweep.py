"""Time 12 runs of 800 steps and their comparison: `sweep` here, against a loop over `fit` in another checkout.

    python benchmarks/sweep.py --against ../release-1.1 --jobs 2

Each contender starts in a new process, with an empty compiler cache. The sweep is then called again, and last with 4
runs and with 24, for its peak memory.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parents[1]
START = """
import pyro_eavae as ea
data = ea.load_data("photos")
models = ["gamma-laplace", "lognormal-laplace", "softlaplace-laplace", "vae-laplace"]
"""
LOOP = """
runs = [
    ea.fit(ea.build(model, data, seed=seed), data, steps={steps}, seed=seed, out=f"{{model}}-{{seed}}")
    for model in models
    for seed in range(3)
]
ea.ppc(runs).save("page")
"""
SWEEP = """
variants = {{model: dict(model=model) for model in models}}
ea.compare(ea.sweep(data, variants, seeds={seeds}, jobs={jobs}, steps={steps}, out="{out}"), "{out}", overwrite=True)
"""


def measure(label: str, code: str, checkout: Path, folder: str) -> float:
    """Print and return the seconds that a program takes. The memory is that of its largest process, on Linux."""
    with TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "TORCHINDUCTOR_CACHE_DIR": cache}
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-c", START + code], cwd=folder, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{label} failed.")
    print(f"{label:<24} {seconds:6.1f} s {usage.ru_maxrss / 1024:7.0f} MiB", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="a checkout whose loop over fit is timed")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--steps", type=int, default=800)
    options = parser.parse_args()

    def sweep(seeds: int, steps: int, out: str) -> str:
        return SWEEP.format(seeds=seeds, jobs=options.jobs, steps=steps, out=out)

    with TemporaryDirectory() as folder:
        ours = measure("sweep and compare", sweep(3, options.steps, "twelve"), HERE, folder)
        measure("the same call again", sweep(3, options.steps, "twelve"), HERE, folder)
        if options.against:
            theirs = measure("loop over fit, and ppc", LOOP.format(steps=options.steps), options.against, folder)
            print(f"The sweep takes {ours / theirs:.2f} of the loop's time.")
        for seeds in (1, 6):
            measure(f"{4 * seeds} runs of 20 steps", sweep(seeds, 20, f"memory-{seeds}"), HERE, folder)


if __name__ == "__main__":
    main()
