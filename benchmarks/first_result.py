"""Time a first result, from a cold compiler cache, against another checkout: python benchmarks/first_result.py OTHER"""

import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import torch
from machine import hardware

THIS = Path(__file__).resolve().parents[1]
SHORT_FIT = """
import time, pyro_eavae as ea
data = ea.load_data("photos")
vae = ea.build("gamma-laplace", data)
started = time.perf_counter()
run = ea.fit(vae, data, steps=800)
print(time.perf_counter() - started, run.metrics["val_loss"].min())
"""

Result = tuple[float, list[float]]  # seconds, and the validation loss of each model that was trained


def run_cold(checkout: Path, folder: Path, *arguments: object) -> str:
    """What a Python process prints, with that checkout's package and an empty compiler cache."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


def svi_with_twin(checkout: Path, folder: Path) -> Result:
    started = time.perf_counter()
    run_cold(checkout, folder, checkout / "cli.py", "svi", "--model", "gamma-laplace", "--twin", "--out", "run")
    seconds = time.perf_counter() - started
    tables = [(folder / name / "metrics.csv").read_text().splitlines() for name in ("run", "run-twin")]
    return seconds, [min(float(row["val_loss"]) for row in csv.DictReader(table)) for table in tables]


def short_fit(checkout: Path, folder: Path) -> Result:
    seconds, loss = map(float, run_cold(checkout, folder, "-c", SHORT_FIT).split())
    return seconds, [loss]


def in_a_new_folder(job: Callable[[Path, Path], Result], checkout: Path) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return job(checkout, Path(folder))


@click.command(help=__doc__)
@click.argument("other", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--rounds", default=1, help="Take turns this many times, and report medians.")
def main(other: Path, rounds: int) -> None:
    print(f"{hardware(torch.device('cpu'))}\n")
    print("| job | seconds | the other's | ratio | validation loss | the other's |" + "\n|" + 6 * " --- |")
    for name, job in {"svi --twin": svi_with_twin, "fit(steps=800)": short_fit}.items():
        turns = [(in_a_new_folder(job, THIS), in_a_new_folder(job, other)) for _ in range(rounds)]
        ours, theirs = (statistics.median(seconds for seconds, _ in results) for results in zip(*turns))
        losses = " | ".join(", ".join(f"{loss:.2f}" for loss in found) for _, found in turns[0])
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {losses} |", flush=True)


if __name__ == "__main__":
    main()
