"""`restore` against its twins and its peers: python benchmarks/restoration.py CLEAN [--real NOISY REFERENCE]

CLEAN is a folder of 8-bit grey pictures, to which noise is added. `restore` is never told the noise. The peers are, and
each takes the setting that does best on these very pictures.
"""

import os
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from machine import hardware, run_python
from restoration_peers import PEERS
from skimage.restoration import inpaint_biharmonic

import pyro_eavae as ea
from pyro_eavae.data.files import find_files, read_stacks
from pyro_eavae.restoration.noise import Noise

CLI = Path(__file__).resolve().parents[1] / "cli.py"
STUDIES = ("noise", "twins", "real", "holes", "growth")
WHITE, Z_90 = 255, 1.645
HOLE, SHARE_IN_HOLES, SHARE_MISSING = 6, 0.05, 0.3
TWINS: dict[str, dict[str, Any]] = {
    "8 scales": {},
    "1 scale": {"scales": 1},
    "twin, Normal z": {"model": "vae-normal"},
    "twin, Laplace z": {"model": "vae-laplace"},
}

Pictures = Sequence[np.ndarray]


def read(folder: str) -> list[np.ndarray]:
    return [stack.values()[0, 0] for file in find_files([folder]) for stack in read_stacks(file)]


def with_noise(clean: Pictures, sigma: float) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.normal(picture, sigma).astype("f4") for picture in clean]


def psnr(estimates: Pictures, clean: Pictures) -> float:
    errors = [np.mean((estimate.astype(float) - truth) ** 2) for estimate, truth in zip(estimates, clean)]
    return float(np.mean(10 * np.log10(WHITE**2 / np.array(errors))))


def joined(pictures: Pictures) -> np.ndarray:
    return np.concatenate([picture.ravel() for picture in pictures])


def tell(name: str, means: Pictures, stds: Pictures, clean: Pictures, seconds: float) -> None:
    error, std = joined(means) - joined(clean), joined(stds)
    inside, fifths = np.abs(error) <= Z_90 * std, np.array_split(np.argsort(std), 5)
    print(
        f"  {name}: {psnr([mean.clip(0, WHITE) for mean in means], clean):.2f} dB, {seconds:.0f} CPU s; inside the 90% "
        f"interval {inside.mean():.3f}, by fifths {' '.join(f'{inside[rows].mean():.3f}' for rows in fifths)}; the "
        f"widest fifth errs {error[fifths[-1]].std() / error[fifths[0]].std():.1f} times as much as the narrowest"
    )


def by_command(pictures: Pictures) -> tuple[Pictures, Pictures, float, float]:
    """The means, the sds, the CPU seconds and the peak MB of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{number:04}" for number in range(len(pictures))]
        for name, picture in zip(names, pictures):
            np.save(Path(folder, name), picture)
        out, before = Path(folder, "out"), sum(os.times()[2:4])
        _, memory = run_python(CLI, "restore", folder, "--out", out)
        means, stds = ([np.load(out / f"{name}{suffix}.npy") for name in names] for suffix in ("", ".sd"))
    return means, stds, sum(os.times()[2:4]) - before, memory


def in_python(name: str, noisy: Pictures, clean: Pictures, **options: Any) -> list[ea.Restoration]:
    started = time.process_time()
    results = ea.restore(noisy, **options)
    tell(name, [each.mean for each in results], [each.std for each in results], clean, time.process_time() - started)
    return results


def tell_peers(noisy: Pictures, noises: Sequence[Noise], clean: Pictures, names: Sequence[str] = tuple(PEERS)) -> None:
    """They work on stabilised pictures, which come back by the unbiased inverse."""
    for name in names:
        trials = []
        for setting, denoise in PEERS[name].items():
            started = time.process_time()
            means = [noise.unstabilise(denoise(noise.stabilise(each))) for each, noise in zip(noisy, noises)]
            seconds = time.process_time() - started
            trials.append((psnr([mean.clip(0, WHITE) for mean in means], clean), seconds, setting))
        quality, seconds, setting = max(trials)
        print(f"  {name} ({setting}): {quality:.2f} dB, {seconds:.1f} CPU s")


def known(sigma: float, count: int) -> list[Noise]:
    return [Noise(sigma**2, 0, WHITE / 2, 0, WHITE)] * count


def noise_study(clean: Pictures) -> None:
    for sigma in (25, 15, 50):
        noisy = with_noise(clean, sigma)
        print(f"Normal noise of {sigma}: {psnr(noisy, clean):.2f} dB")
        means, stds, seconds, _ = by_command(noisy)
        tell("restore, the whole command", means, stds, clean, seconds)
        tell_peers(noisy, known(sigma, len(clean)), clean)


def twin_study(clean: Pictures) -> None:
    noisy = with_noise(clean, 25)
    print("Normal noise of 25, by model")
    for name, options in TWINS.items():
        results = in_python(f"{name}, alone", noisy, clean, second_pass=False, **options)
        in_python(f"{name}, with the second pass", noisy, clean, run=results[0].run)


def real_study(noisy: Pictures, references: Pictures) -> None:
    print(f"Real noise: {psnr(noisy, references):.2f} dB")
    results = in_python("restore", noisy, references)
    in_python("restore, without the second pass", noisy, references, run=results[0].run, second_pass=False)
    tell_peers(noisy, [result.noise[0][0] for result in results], references)


def scattered(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.random(shape) < SHARE_MISSING


def square_holes(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    missing = np.zeros(shape, bool)
    for top, left in rng.integers(np.subtract(shape, HOLE), size=(int(SHARE_IN_HOLES * missing.size / HOLE**2), 2)):
        missing[top : top + HOLE, left : left + HOLE] = True
    return missing


def hole_study(clean: Pictures, damage: Callable[..., np.ndarray]) -> None:
    noisy, rng = with_noise(clean, 25), np.random.default_rng(1)
    holes = [damage(picture.shape, rng) for picture in clean]
    missing = joined(holes)
    print(f"Normal noise of 25, and {missing.mean():.0%} missing: {damage.__name__}")
    results = in_python("restore", noisy, clean, masks=[~each for each in holes])
    error, std = joined([each.mean for each in results]) - joined(clean), joined([each.std for each in results])
    inside = np.mean(np.abs(error[missing]) <= Z_90 * std[missing])
    print(f"  in the holes: mean sd {std[missing].mean():.2f} against {std[~missing].mean():.2f}, inside {inside:.3f}")
    filled = [inpaint_biharmonic(picture, hole) for picture, hole in zip(noisy, holes)]
    print("  after biharmonic inpainting:")
    tell_peers(filled, known(25, len(clean)), clean, ["non-local means"])


def growth_study(clean: Pictures) -> None:
    print("One large picture, by the whole command")
    for side in (256, 1280, 4096):
        large = np.pad(clean[-1], (0, side), mode="symmetric")[:side, :side]
        *_, seconds, memory = by_command(with_noise([large], 25))
        print(f"  {side}²: {seconds:.0f} CPU s, {seconds / side**2 * 1e6:.1f} per megapixel, {memory:.0f} MB")


@click.command()
@click.argument("folder", metavar="CLEAN")
@click.option("--real", nargs=2, metavar="NOISY REFERENCE", help="Folders of real noisy pictures, and of clean ones.")
@click.option("--only", type=click.Choice(STUDIES), multiple=True)
def main(folder: str, real: tuple[str, str] | None, only: Sequence[str]) -> None:
    clean, chosen = read(folder), only or STUDIES
    print(hardware(torch.device("cpu")))
    warnings.showwarning = lambda message, *_: print(f"  Warning: {message}")
    if "growth" in chosen:  # first, since a child's peak memory is never below its parent's
        growth_study(clean)
    if "noise" in chosen:
        noise_study(clean)
    if "real" in chosen and real:
        real_study(*map(read, real))
    if "holes" in chosen:
        hole_study(clean, scattered)
        hole_study(clean, square_holes)
    if "twins" in chosen:
        twin_study(clean)


if __name__ == "__main__":
    main()
