"""Each kind of work on a GPU, beside this machine's CPU, as one table: python benchmarks/gpu.py"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import skimage.data
import torch
from contenders import STEPS, ours, stock_pyro
from machine import hardware
from torch import Tensor

import pyro_eavae as ea
from pyro_eavae.devices import pick_device
from pyro_eavae.training.planning import make_plan

REPOSITORY = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")
NOISE = 20  # grey levels, in the picture that is restored


class Size(NamedTuple):
    """What is passed to each job. The CPU refines only `scans_on_cpu` of the scans, and its time is scaled up."""

    patches: dict[str, Any]
    training: dict[str, Any]
    side: int
    scans: int
    scans_on_cpu: int
    audit: dict[str, Any]
    picture_side: int


FULL = Size({}, {}, 64, 1000, 50, {"images": 16, "draws": 100}, 256)
SMALL = Size({"size": 6, "patch_count": 500}, {"steps": 3}, 8, 4, 2, {"images": 5, "draws": 4, "chains": 2}, 72)
Row = tuple[str, float, float, str]  # the job, its seconds on the device and on the CPU, and how the results agree


def timed(job: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    result = job()
    wait()
    return time.perf_counter() - started, result


def on_both(job: Callable[[torch.device], Any], device: torch.device) -> tuple[float, float, Any, Any]:
    """The two times, and the two results. If the device is the CPU, the job runs once."""
    found = {each: timed(partial(job, each), each) for each in dict.fromkeys([device, CPU])}
    (seconds, result), (cpu_seconds, cpu_result) = found[device], found[CPU]
    return seconds, cpu_seconds, result, cpu_result


def steps(device: torch.device, size: Size) -> Iterator[Row]:
    """A thousand steps of the default model, once it is traced and compiled."""
    data = ea.load_data("photos", **size.patches)
    for name, contender in {"our step": ours, "stock Pyro's step": stock_pyro}.items():
        times = []
        for each in dict.fromkeys([device, CPU]):
            vae = ea.build("gamma-laplace", data).to(each)
            plan = make_plan(vae, data, **size.training)
            take_steps = contender(vae, plan, data.train[: plan.batch_size].to(each))
            times.append(min(timed(take_steps, each)[0] for _ in range(2 if size is SMALL else 10)) * 1000 / STEPS)
        yield f"{name}, 1,000 times", times[0], times[-1], ""


def readme(device: torch.device, size: Size, folder: Path) -> Row:
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (size.patches | size.training).items()]

    def train(each: torch.device) -> float:
        out = Path(tempfile.mkdtemp(dir=folder), "run")
        command = ["svi", "--model=gamma-laplace", "--twin", f"--device={each}", f"--out={out}", *options]
        subprocess.run([sys.executable, REPOSITORY / "cli.py", *command], stdout=sys.stderr, check=True)
        return ea.load(out).metrics["val_loss"].min()

    seconds, cpu_seconds, loss, cpu_loss = on_both(train, device)
    return "the README's command", seconds, cpu_seconds, f"validation loss {loss:.2f}; CPU {cpu_loss:.2f}"


def crops(count: int, side: int, first_row: int) -> Tensor:
    """Whole images, from a band of a photograph. They stand in for scans, which would need a download."""
    band = torch.from_numpy(skimage.data.camera()[first_row : first_row + 170]) / 255
    everywhere = band.unfold(0, side, 3).unfold(1, side, 3).flatten(0, 1)
    return everywhere[torch.randperm(len(everywhere), generator=torch.Generator().manual_seed(0))[:count], None]


def inference(device: torch.device, size: Size, folder: Path) -> Iterator[Row]:
    train, val, test = (crops(max(40, size.scans), size.side, first_row) for first_row in (85, 255, 340))
    data = ea.Data(train, val, test)
    vae = ea.build("lognormal-normal", data, latents=4 if size is SMALL else None)
    ea.fit(vae, data, device=device, out=folder / "scans", detector=False, steps=size.training.get("steps", 900))
    runs = {each: ea.load(folder / "scans", each, data=data) for each in (device, CPU)}

    seconds, q = timed(lambda: runs[device].vae.posterior(data.test[: size.scans]), device)
    cpu_seconds, on_cpu = timed(lambda: runs[CPU].vae.posterior(data.test[: size.scans_on_cpu]), CPU)
    gap = ((q.z_mean[: size.scans_on_cpu] - on_cpu.z_mean) / on_cpu.z_std).abs().median()
    job = f"the posterior of {size.scans:,} images (CPU: scaled from {size.scans_on_cpu})"
    yield job, seconds, cpu_seconds * size.scans / size.scans_on_cpu, f"median gap of the means: {gap:.1g} sd"

    seconds, cpu_seconds, *reports = on_both(lambda each: ea.audit(runs[each], nuts_images=0, **size.audit), device)
    found, on_cpu = (report["coverage"].results[runs[CPU].name]["z_coverage_90"].mean() for report in reports)
    yield f"audit of {size.audit['images']} images", seconds, cpu_seconds, f"z's coverage {found:.2f}; CPU {on_cpu:.2f}"


def restoration(device: torch.device, size: Size) -> Row:
    clean = skimage.data.camera()[100:, 150:][: size.picture_side, : size.picture_side]
    noisy = np.random.default_rng(0).normal(clean, NOISE)

    def error(each: torch.device) -> float:
        (restored,) = ea.restore([noisy], device=each, **size.training)
        return float(np.square(restored.mean - clean).mean() ** 0.5)

    seconds, cpu_seconds, found, on_cpu = on_both(error, device)
    return f"restore of {size.picture_side}² pixels", seconds, cpu_seconds, f"rms error {found:.2f}; CPU {on_cpu:.2f}"


@click.command(help=__doc__)
@click.option("--device", "device_name", default="cuda", help="With cpu, every job runs at a small size.")
def main(device_name: str) -> None:
    try:
        device = pick_device(device_name)
    except ea.EavaeError as error:
        raise SystemExit(str(error)) from None
    size = SMALL if device == CPU else FULL
    with tempfile.TemporaryDirectory() as name:
        rows = [*steps(device, size), readme(device, size, Path(name)), *inference(device, size, Path(name))]
    rows.append(restoration(device, size))
    print(f"\nDevice: {hardware(device)}\nCPU: {hardware(CPU)}\n")
    print("| job | device, s | CPU, s | CPU / device | results |\n|" + 5 * " --- |")
    for job, seconds, cpu_seconds, agreement in rows:
        print(f"| {job} | {seconds:.2f} | {cpu_seconds:.2f} | {cpu_seconds / seconds:.1f} | {agreement} |")


if __name__ == "__main__":
    main()
