"""AUROC of the outlier score, beside width alone and PCA: python benchmarks/outliers.py RUN... --foreign NAME|PATH"""

import io
import time
from pathlib import Path

import click
import numpy as np
import scipy.ndimage
import torch
from PIL import Image
from sklearn.decomposition import PCA
from torch import Tensor
from torch.nn.functional import interpolate

import pyro_eavae as ea
from pyro_eavae.batching import subsample
from pyro_eavae.data.corruptions import blur, shuffle_pixels
from pyro_eavae.outliers.detector import fit_detector

IMAGES = 500


def images_of(run: ea.Run, source: str) -> Tensor:
    """A sample of a folder, or of the test images of a data set, at the run's size."""
    if Path(source).is_dir():
        return subsample(run.prepare(source), IMAGES)
    return subsample(ea.load_data(source, size=run.vae.architecture.shape[-1]).test, IMAGES)


def noise_like(x: Tensor) -> Tensor:
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(0))


def with_square(x: Tensor, filling: Tensor) -> Tensor:
    """The middle square, a quarter wide, is taken from `filling`."""
    middle, result = slice(3 * x.shape[-1] // 8, 5 * x.shape[-1] // 8), x.clone()
    result[..., middle, middle] = filling[..., middle, middle]
    return result


def jpeg(x: Tensor, quality: int) -> Tensor:
    planes = (255 * x).round().byte().flatten(0, 1).numpy()
    for plane in planes:
        file = io.BytesIO()
        Image.fromarray(plane).save(file, "JPEG", quality=quality)
        plane[:] = Image.open(file)
    return torch.from_numpy(planes).reshape(x.shape) / 255


def corrupted(x: Tensor) -> dict[str, Tensor]:
    return {
        "blur, sd 2 px": blur(x, 2).clamp(0, 1),
        "noise, sd 0.1": (x + 0.1 * noise_like(x)).clamp(0, 1),
        "shuffled pixels": shuffle_pixels(x),
        "upside down": x.flip(-2),
        "black square, ¼ wide": with_square(x, torch.zeros_like(x)),
        "JPEG, quality 4": jpeg(x, 4),
    }


def finely_corrupted(x: Tensor) -> dict[str, Tensor]:
    """Rounded to 8 bits, as files are."""
    halved = interpolate(x, scale_factor=0.5, mode="area")
    faults = {
        "JPEG, quality 20": jpeg(x, 20),
        "blur, sd 0.7 px": blur(x, 0.7),
        "3×3 median filter": torch.from_numpy(scipy.ndimage.median_filter(x.numpy(), 3, axes=(2, 3))),
        "halved, and enlarged again": interpolate(halved, x.shape[2:], mode="bicubic"),
        "sharpened": 2 * x - blur(x, 1),
        "noise, sd 0.02": x + 0.02 * noise_like(x),
        "stripes, sd 0.02": x + 0.02 * noise_like(x)[..., :1],
        "16 grey levels": (15 * x).round() / 15,
        "noisy square, sd 0.05": with_square(x, x + 0.05 * noise_like(x)),
        "blurred square, sd 2 px": with_square(x, blur(x, 2)),
    }
    return {name: (255 * images.clamp(0, 1)).round() / 255 for name, images in faults.items()}


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True)
@click.option("--usual", help="Normal images. [default: the run's test set]")
@click.option("--foreign", multiple=True)
@click.option("--fine", is_flag=True, help="Add slight faults in texture.")
@click.option("--refit", is_flag=True, help="Fit each run's detector again, in memory, to measure a change to it.")
def main(folders: tuple[str, ...], usual: str | None, foreign: tuple[str, ...], fine: bool, refit: bool) -> None:
    runs = [ea.load(folder) for folder in folders]
    data = runs[0].load_data()
    for run in runs if refit else ():
        start = time.process_time()
        run.detector.clear()
        run.detector.update(fit_detector(run.vae, data))
        print(f"Fitting the detector of {run.name} took {time.process_time() - start:.1f} s of CPU.\n")
    x = images_of(runs[0], usual) if usual else subsample(data.test, IMAGES)
    pca = PCA(runs[0].vae.architecture.latents, random_state=0).fit(subsample(data.train, 10_000).flatten(1).numpy())

    def scores(images: Tensor) -> dict[str, np.ndarray]:
        tables, pixels = {run.name: ea.score(run, images) for run in runs}, images.flatten(1).numpy()
        return {
            **{name: table["outlier_score"].to_numpy() for name, table in tables.items()},
            "width alone": tables[runs[0].name]["width"].to_numpy(),
            "PCA error": np.square(pixels - pca.inverse_transform(pca.transform(pixels))).mean(1),
        }

    baseline = scores(x)
    print(f"| against | {' | '.join(baseline)} |\n|{' --- |' * (len(baseline) + 1)}")
    unusual = {Path(source).name: images_of(runs[0], source) for source in foreign} | corrupted(x)
    for name, images in (unusual | (finely_corrupted(x) if fine else {})).items():
        aurocs = [ea.outlier_metrics(baseline[method], found)["auroc"] for method, found in scores(images).items()]
        print(f"| {name} | {' | '.join(f'{auroc:.3f}' for auroc in aurocs)} |")
    for run in runs:
        print(f"\n{run.name} flags {ea.score(run, x)['flagged'].mean():.1%} of the usual images at a rate of 0.05.")


if __name__ == "__main__":
    main()
