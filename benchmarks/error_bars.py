"""Whether a model's error bars hold against pictures that it was not shown: python benchmarks/error_bars.py RUN..."""

from collections.abc import Iterator

import click
import torch
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor

import pyro_eavae as ea
from pyro_eavae.batching import subsample, subsample_rows
from pyro_eavae.data.corruptions import blur

DRAWS, HALF_WIDTH = 39, 1.645  # of a 90% interval: from the second least to the second greatest draw, or in sds
NOISE_SD, BLUR_SD = 0.5, 8
NEIGHBOURS, LABELLED, CLASSIFIED = 10, 1000, 400

Figures = Iterator[tuple[str, float]]


def is_inside(draws: Tensor, truth: Tensor) -> Tensor:
    ordered = draws.sort(0).values
    return (ordered[1] <= truth) & (truth <= ordered[-2])


def agreement(first: ea.Posterior, second: ea.Posterior) -> float:
    """The share of units whose means differ by less than their two error bars allow."""
    return float(((first.z_mean - second.z_mean).abs() < HALF_WIDTH * first.z_std.hypot(second.z_std)).float().mean())


def hole(vae: ea.EAVAE, x: Tensor) -> Figures:
    middle, seen = slice(3 * x.shape[-1] // 8, 5 * x.shape[-1] // 8), torch.ones(x.shape[1:], dtype=torch.bool)
    seen[:, middle, middle] = False
    draws, truth = vae.impute(x, mask=seen, count=DRAWS)[..., ~seen], x[..., ~seen]
    yield "hole: pixels inside", float(is_inside(draws, truth).float().mean())
    yield "hole: means inside", float(is_inside(draws.mean(-1), truth.mean(-1)).float().mean())
    yield "hole: rms error", float(((draws.mean(0) - truth).square().mean() - draws.var(0).mean() / DRAWS).sqrt())


def halves(vae: ea.EAVAE, x: Tensor) -> Figures:
    left = torch.arange(x.shape[-1]) < x.shape[-1] // 2
    yield "the halves agree", agreement(vae.posterior(x, mask=left), vae.posterior(x, mask=~left))


def whole(vae: ea.EAVAE, x: Tensor, others: dict[str, Tensor]) -> Figures:
    clean, noisy = vae.posterior(x), vae.posterior(x + NOISE_SD * torch.randn_like(x))
    yield "width", float(clean.width.mean())
    yield "noise: agrees with the clean z", agreement(clean, noisy)
    yield "noise: width over the clean one", float(noisy.width.mean() / clean.width.mean())
    for name, level in {"black": 0.0, "grey": 0.5, "white": 1.0}.items():
        yield f"width on flat {name}", float(vae.posterior(torch.full_like(x[:1], level)).width)
    yield "reconstruction: rms error", float((vae.reconstruct(x) - x).square().mean().sqrt())
    for name, unusual in others.items():
        widths = torch.cat([clean.width, vae.posterior(unusual).width])
        yield f"AUROC of the width: {name}", roc_auc_score(torch.arange(len(widths)) >= len(x), widths)


def classes(vae: ea.EAVAE, data: ea.Data, split: str) -> Figures:
    def codes(split: str, count: int) -> tuple[Tensor, Tensor]:
        rows = subsample_rows(len(getattr(data, split)), count)
        return vae.posterior(getattr(data, split)[rows]).z_mean, data.labels[split][rows]

    classifier = KNeighborsClassifier(NEIGHBOURS).fit(*codes("train", LABELLED))
    yield "class from z", classifier.score(*codes(split, CLASSIFIED))


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True)
@click.option("--split", type=click.Choice(["val", "test"]), default="test")
@click.option("--images", default=100)
@click.option("--foreign", help="A folder of other pictures. The width is then scored as a sign of them, and of blur.")
def main(folders: tuple[str, ...], split: str, images: int, foreign: str | None) -> None:
    for run in map(ea.load, folders):
        torch.manual_seed(0)
        data = run.load_data()
        x = subsample(getattr(data, split), images)
        others = {"foreign": subsample(run.prepare(foreign), images), "blur": blur(x, BLUR_SD)} if foreign else {}
        parts = [whole(run.vae, x, others), hole(run.vae, x), halves(run.vae, x)]
        print(f"{run.path}, {len(x)} pictures")
        for part in [*parts, classes(run.vae, data, split)] if data.labels else parts:
            for name, figure in part:
                print(f"  {name}: {figure:.3f}", flush=True)


if __name__ == "__main__":
    main()
