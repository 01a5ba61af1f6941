"""Time a training step against other ways to take it, interleaved in one run: python benchmarks/step.py"""

import math
import os
import statistics
import time
from importlib.util import find_spec
from itertools import accumulate

import click
import pyro.distributions as dist
import torch
from contenders import STEPS, Steps, floor, numpyro, ours, plain_torch, pythae, stock_pyro
from machine import hardware
from torch import Tensor, nn

import pyro_eavae as ea
from pyro_eavae.data.dataset import Source
from pyro_eavae.devices import pick_device
from pyro_eavae.training.planning import make_plan

# The model, the preset, and the data that random pixels stand in for. A step's cost does not depend on the pixels.
CASES = {
    "quick": ("gamma-laplace", "quick", "patches", 12),
    "mean-field": ("gamma-laplace", "quick", "patches", 12),
    "own-likelihood": ("gamma-laplace", "quick", "patches", 12),
    "paper-dense": ("gamma-laplace", "paper", "patches", 40),
    "paper-conv": ("lognormal-normal", "paper", "mnist", 32),
}
PEERS = {"mean-field": [numpyro], "paper-conv": [pythae]}  # each joins in where its package is installed


class OwnPixels(nn.Module):
    """A likelihood as a user would write it."""

    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, signal: Tensor) -> dist.Distribution:
        return dist.StudentT(4.0, signal, self.log_scale.exp())


def milliseconds(steps: Steps, device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    wait()
    started = time.perf_counter()
    steps()
    wait()
    return 1000 * (time.perf_counter() - started) / STEPS


def peak_megabytes(steps: Steps) -> float:
    """The most that tensors take on a CPU during the steps, beyond the weights and the optimiser's state."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        steps()
    assert profile.kineto_results
    changes = sorted(
        (event.start_ns(), event.nbytes()) for event in profile.kineto_results.events() if event.name() == "[memory]"
    )
    return max(accumulate(change for _, change in changes), default=math.nan) / 1e6  # JAX's arrays are not seen


def reserved_bytes(device: torch.device) -> int:
    """A CUDA graph replays inside memory that it has reserved, so the figures for allocated memory miss it."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--device", "device_name", default="auto")
@click.option("--rounds", default=7)
@click.option("--one-core", is_flag=True, help="Keep every contender to one core (Linux only).")
def main(cases: tuple[str, ...], device_name: str, rounds: int, one_core: bool) -> None:
    if one_core:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # JAX has no setting for its threads
        torch.set_num_threads(1)
    device = pick_device(device_name)
    print(f"{hardware(device)}\n\n| case | step | ms | time / ours | peak MB |\n| --- | --- | --- | --- | --- |")
    for case in cases or CASES:
        model, preset, like, side = CASES[case]
        images = torch.rand(4096, 1, side, side) if like == "mnist" else torch.randn(4096, 1, side, side)
        data = ea.Data(images, images, images, like=like, source=Source(name=like))
        contenders, reserved = {}, {}
        peers = [peer for peer in PEERS.get(case, []) if find_spec(peer.__name__)]
        for make in [ours, stock_pyro, plain_torch, *peers, floor]:
            likelihood = OwnPixels() if case == "own-likelihood" else None
            encoder = "mean-field" if case == "mean-field" else None
            vae = ea.build(model, data, preset=preset, likelihood=likelihood, encoder=encoder).to(device)
            plan = make_plan(vae, data)
            torch.cuda.empty_cache()
            before = reserved_bytes(device)
            contenders[make.__name__] = make(vae, plan, images[: plan.batch_size].to(device))
            contenders[make.__name__]()
            reserved[make.__name__] = (reserved_bytes(device) - before) / 1e6  # with the optimiser's state
        times = [{name: milliseconds(steps, device) for name, steps in contenders.items()} for _ in range(rounds)]
        for name, steps in contenders.items():
            median = statistics.median(turn[name] for turn in times)
            ratio = statistics.median(turn[name] / turn["ours"] for turn in times)
            megabytes = reserved[name] if device.type == "cuda" else peak_megabytes(steps)
            print(f"| {case} | {name} | {median:.1f} | {ratio:.2f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
