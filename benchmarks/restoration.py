"""`restore` against its twins and its peers: python benchmarks/restoration.py DATA [--only STUDY]

DATA holds `set12/`, which are clean 8-bit grey pictures, and `confocal/` and `camera/`, each with `noisy/` and
`reference/`. `restore` is never told the noise. The peers are, and each takes the setting that does best on these very
pictures.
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
from restoration_peers import PEERS, by_bm3d
from scipy.ndimage import gaussian_filter, uniform_filter
from skimage.data import shepp_logan_phantom
from skimage.restoration import inpaint_biharmonic
from skimage.transform import iradon, radon, resize

import pyro_eavae as ea
from pyro_eavae.data.formats.io import read_stacks
from pyro_eavae.restoration.noise import Noise

CLI = Path(__file__).resolve().parents[1] / "cli.py"
STUDIES = ["growth", "noise", "confocal", "camera", "ct", "photons", "few-photons", "faults", "twins"]
STUDIES += ["scattered-holes", "square-holes"]
WHITE, Z_90 = 255, 1.645
PHANTOM_SIDE, ANGLES, PHOTONS_PER_RAY, DENSEST_RAY = 256, 360, 10_000, 4
BLUR_WIDTHS = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
SHARE_FAULTY = 0.002
HOLE, SHARE_IN_HOLES, SHARE_MISSING = 6, 0.05, 0.3
TWINS: dict[str, dict[str, Any]] = {
    "8 scales": {},
    "1 scale": {"scales": 1},
    "twin, Normal z": {"model": "vae-normal"},
    "twin, Laplace z": {"model": "vae-laplace"},
}

Pictures = Sequence[np.ndarray]


def read(folder: Path) -> list[np.ndarray]:
    stacks = (stack for file in sorted(folder.iterdir()) for stack in read_stacks(file))
    return [stack.values()[0].transpose(1, 2, 0).squeeze() for stack in stacks]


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


def tell_peers(noisy: Pictures, noises: Sequence[Noise], clean: Pictures, names: Sequence[str] = ()) -> None:
    """They work on stabilised pictures, which come back by the unbiased inverse."""
    for name in names or PEERS:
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


def noise_study(clean: Pictures, sigmas: Sequence[float]) -> None:
    for sigma in sigmas:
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


def real_study(folder: Path) -> None:
    noisy, references = read(folder / "noisy"), read(folder / "reference")
    print(f"Real noise, {folder.name}: {psnr(noisy, references):.2f} dB")
    results = in_python("restore", noisy, references)
    print("  by picture:", *(f"{psnr([each.mean], [truth]):.2f}" for each, truth in zip(results, references)))
    if noisy[0].ndim == 2:
        tell_peers(noisy, [result.noise[0][0] for result in results], references)


def ct_study() -> None:
    """Poisson noise in the projections, and filtered back-projection. The truth is that of the noiseless ones."""
    angles = np.linspace(0, 180, ANGLES, endpoint=False)
    projections = radon(WHITE * resize(shepp_logan_phantom(), 2 * [PHANTOM_SIDE], anti_aliasing=True), angles)
    unit = projections.max() / DENSEST_RAY
    counts = np.random.default_rng(0).poisson(PHOTONS_PER_RAY * np.exp(-projections / unit))
    for name in ("ramp", "hann"):
        noisy = iradon(-unit * np.log(counts / PHOTONS_PER_RAY), angles, filter_name=name)
        clean = iradon(projections, angles, filter_name=name)
        (result,), inside = ea.restore([noisy]), clean != 0
        covered = np.mean((np.abs(result.mean - clean) <= Z_90 * result.std)[inside])
        print(f"A phantom, with the {name} filter: {psnr([noisy], [clean]):.2f} dB")
        print(f"  restore: {psnr([result.mean], [clean]):.2f} dB; inside the 90% interval {covered:.3f}")
        if "BM3D" in PEERS:
            periodogram = uniform_filter(np.abs(np.fft.fft2(noisy - clean)) ** 2, 9, mode="wrap")
            print(f"  BM3D, told the spectrum: {psnr([by_bm3d(noisy, periodogram)], [clean]):.2f} dB")


def photon_study(pictures: Pictures, peak: float) -> None:
    """Each picture's brightest pixel expects `peak` photons. The results are those in the files."""
    rng, clean, photon = np.random.default_rng(0), [WHITE / each.max() * each for each in pictures], WHITE / peak
    counts = [rng.poisson(each / photon).astype("u1") for each in clean]
    means, stds, seconds, _ = by_command(counts)
    means, stds, noisy = ([photon * each.astype(float) for each in arrays] for arrays in (means, stds, counts))
    print(f"Counts with a peak of {peak}: {psnr(noisy, clean):.2f} dB")
    tell("restore", means, stds, clean, seconds)
    print("  its light over the true:", *(f"{mean.mean() / truth.mean():.3f}" for mean, truth in zip(means, clean)))
    blurs = [
        [psnr([gaussian_filter(each, width)], [truth]) for width in BLUR_WIDTHS] for each, truth in zip(noisy, clean)
    ]
    print(f"  each picture's best Gaussian blur: {np.max(blurs, 1).mean():.2f} dB")
    if "BM3D" in PEERS:
        noises = [Noise(photon * each.mean(), photon, each.mean(), 0, each.max(), clips_below=True) for each in noisy]
        tell_peers(noisy, noises, clean, ["BM3D"])


def fault_study(clean: Pictures) -> None:
    noisy, rng = with_noise(clean, 15), np.random.default_rng(1)
    faulty = [np.where(rng.random(x.shape) < SHARE_FAULTY, rng.choice([0, WHITE], x.shape), x) for x in noisy]
    print(f"Normal noise of 15, and {SHARE_FAULTY:.1%} of the pixels stuck at black or white")
    results = in_python("restore", faulty, clean)
    in_python("restore, without the stuck pixels", noisy, clean, run=results[0].run)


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
    if PEERS:
        print("  after biharmonic inpainting:")
        tell_peers(filled, known(25, len(clean)), clean, ["non-local means"])


def growth_study(clean: Pictures) -> None:
    print("One large picture, by the whole command")
    for side in (256, 1280, 4096):
        large = np.pad(clean[-1], (0, side), mode="symmetric")[:side, :side]
        *_, seconds, memory = by_command(with_noise([large], 25))
        print(f"  {side}²: {seconds:.0f} CPU s, {seconds / side**2 * 1e6:.1f} per megapixel, {memory:.0f} MB")


@click.command()
@click.argument("data", type=Path)
@click.option("--only", type=click.Choice(STUDIES), multiple=True)
@click.option("--sigma", "sigmas", type=float, multiple=True, default=(25, 15, 50), help="For the study of noise.")
@click.option("--peers/--no-peers", default=True)
def main(data: Path, only: Sequence[str], sigmas: Sequence[float], peers: bool) -> None:
    clean = read(data / "set12")
    studies = {
        "growth": lambda: growth_study(clean),  # first, since a child's peak memory is never below its parent's
        "noise": lambda: noise_study(clean, sigmas),
        "confocal": lambda: real_study(data / "confocal"),
        "camera": lambda: real_study(data / "camera"),
        "ct": ct_study,
        "photons": lambda: photon_study(read(data / "confocal" / "reference"), peak=2),
        "few-photons": lambda: photon_study(read(data / "confocal" / "reference"), peak=0.8),
        "faults": lambda: fault_study(clean[:7]),
        "scattered-holes": lambda: hole_study(clean, scattered),
        "square-holes": lambda: hole_study(clean, square_holes),
        "twins": lambda: twin_study(clean),
    }
    if not peers:
        PEERS.clear()
    print(hardware(torch.device("cpu")))
    warnings.showwarning = lambda message, *_: print(f"  Warning: {message}")
    for name in only or STUDIES:
        studies[name]()


if __name__ == "__main__":
    main()
