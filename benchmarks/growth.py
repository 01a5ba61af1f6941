"""What ten times the input costs, in training and in scoring: python benchmarks/growth.py RUN FOLDER"""

import os
import shutil
import tempfile
from itertools import cycle, islice
from pathlib import Path

import click
import torch
from machine import hardware, run_python

import pyro_eavae as ea
from pyro_eavae.data.pictures import find_files

CLI = Path(__file__).resolve().parents[1] / "cli.py"
TRAIN = """
import sys, pyro_eavae as ea
data = ea.load_data("photos", patch_count=int(sys.argv[1]))
ea.fit(ea.build("gamma-laplace", data), data, steps=1500, check_every=250, out=sys.argv[2])
"""


def training(scratch: Path) -> None:
    print("| patches | their MB | ms per step | peak MB |\n| --- | --- | --- | --- |")
    for count in (100_000, 1_000_000):
        _, memory = run_python("-c", TRAIN, count, scratch / f"run{count}")
        run = ea.load(scratch / f"run{count}")
        step = 1000 * run.metrics["seconds"].diff().median() / 250
        print(f"| {count:,} | {sum(run.settings.data.sizes) * 144 * 4 / 1e6:.0f} | {step:.2f} | {memory:.0f} |")


def scoring(run: str, folder: str, scratch: Path) -> None:
    """The folder's files are repeated. The time for one file is taken as the start-up."""
    originals = [shutil.copy(file, scratch / f"{n}{Path(file).suffix}") for n, file in enumerate(find_files([folder]))]
    print("\n| files | seconds | files per second after start-up | peak MB |\n| --- | --- | --- | --- |")
    start_up, _ = run_python(CLI, "score", run, originals[0], "--out", scratch / "scores.csv")
    for count in (10_000, 100_000):
        (copies := scratch / f"files{count}").mkdir()
        for number, file in enumerate(islice(cycle(originals), count)):
            os.link(file, copies / f"{number}{Path(file).suffix}")
        seconds, memory = run_python(CLI, "score", run, copies, "--out", scratch / f"scores{count}.csv")
        print(f"| {count:,} | {seconds:.1f} | {count / (seconds - start_up):,.0f} | {memory:.0f} |")


@click.command(help=__doc__)
@click.argument("run")
@click.argument("folder")
def main(run: str, folder: str) -> None:
    print(hardware(torch.device("cpu")), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        training(Path(scratch))
        scoring(run, folder, Path(scratch))


if __name__ == "__main__":
    main()
