"""AUROC of the outlier score, beside width alone and PCA: python benchmarks/outliers.py RUN... --foreign NAME|PATH"""

from pathlib import Path

import click
import numpy as np
import torch
from sklearn.decomposition import PCA
from torch import Tensor

import pyro_eavae as ea
from pyro_eavae.data.corruptions import blur, shuffle_pixels
from pyro_eavae.data.images import spread
from pyro_eavae.scoring.inputs import prepared_chunks

IMAGES = 2000


def images_of(run: ea.Run, source: str) -> Tensor:
    """All images of a folder, or the test images of a data set, at the run's size."""
    if Path(source).is_dir():
        return torch.cat([item.x for chunk in prepared_chunks(run, source, None) for item in chunk])
    return spread(ea.load_data(source, size=run.vae.architecture.shape[-1]).test, IMAGES)


def corrupted(x: Tensor) -> dict[str, Tensor]:
    side, covered = x.shape[-1], x.clone()
    covered[..., 3 * side // 8 : 5 * side // 8, 3 * side // 8 : 5 * side // 8] = 0
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return {
        "blur, sd 2 px": blur(x, 2).clamp(0, 1),
        "noise, sd 0.1": (x + 0.1 * noise).clamp(0, 1),
        "shuffled pixels": shuffle_pixels(x),
        "upside down": x.flip(-2),
        "black square, ¼ wide": covered,
    }


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True)
@click.option("--usual", help="In-domain images. [default: the run's test set]")
@click.option("--foreign", multiple=True)
def main(folders: tuple[str, ...], usual: str | None, foreign: tuple[str, ...]) -> None:
    runs = [ea.load(folder) for folder in folders]
    data = runs[0].load_data()
    x = images_of(runs[0], usual) if usual else spread(data.test, IMAGES)
    pca = PCA(runs[0].vae.architecture.latents, random_state=0).fit(spread(data.train, 10_000).flatten(1).numpy())

    def scores(images: Tensor) -> dict[str, np.ndarray]:
        tables, pixels = {run.name: ea.score(run, images) for run in runs}, images.flatten(1).numpy()
        return {
            **{name: table["outlier_score"].to_numpy() for name, table in tables.items()},
            "width alone": tables[runs[0].name]["width"].to_numpy(),
            "PCA error": np.square(pixels - pca.inverse_transform(pca.transform(pixels))).mean(1),
        }

    baseline = scores(x)
    print(f"| against | {' | '.join(baseline)} |\n|{' --- |' * (len(baseline) + 1)}")
    for name, images in ({Path(source).name: images_of(runs[0], source) for source in foreign} | corrupted(x)).items():
        aurocs = [ea.outlier_metrics(baseline[method], found)["auroc"] for method, found in scores(images).items()]
        print(f"| {name} | {' | '.join(f'{auroc:.3f}' for auroc in aurocs)} |")
    for run in runs:
        print(f"\n{run.name} flags {ea.score(run, x)['flagged'].mean():.1%} of the usual images at a rate of 0.05.")


if __name__ == "__main__":
    main()
