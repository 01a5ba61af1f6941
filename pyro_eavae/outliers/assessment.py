"""What a detector finds in new pictures: a score and a p-value for each, and what explains them."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_eavae.data.inputs import Prepared
from pyro_eavae.data.preparation import conform
from pyro_eavae.errors import warn
from pyro_eavae.observations import Observations
from pyro_eavae.outliers.crops import Tiling
from pyro_eavae.outliers.density import TextureScores
from pyro_eavae.outliers.detector import WHOLE, Detector, patch_features
from pyro_eavae.outliers.features import BATCH, Features, measure
from pyro_eavae.runs.chunks import observations_of, size_of
from pyro_eavae.runs.run import Run

ELBO_PATCHES = 1024  # of one picture. Their mean ELBO is only reported, and costs three times as much as the score
SMALLER_SIDE = 0.9  # of the smallest training picture. Below it, texture is judged at the size of the model
LARGER_SIDE = 1.25  # a picture that passes the largest training picture by more is shrunk to its size


class Assessment(NamedTuple):
    """Of one picture. For a patch model, `observation` and `features` are those of its least likely patch."""

    measures: Tensor  # the statistics and the ELBO, averaged over any patches
    score: float
    p_value: float
    size: tuple[int, ...]  # the picture's own height and width
    observation: Observations
    features: Features
    cause: int = WHOLE
    texture: TextureScores | None = None
    tiling: Tiling | None = None
    patch_nlls: Tensor | None = None  # (rows, columns)


def assess(run: Run, detector: Detector, items: Sequence[Prepared]) -> Iterator[Assessment]:
    """One assessment for each input. All of them must have been read without an error."""
    if not items:
        return iter(())
    return _assess_patches(run, detector, items) if detector.crops else _assess_images(run, detector, items)


def _assess_images(run: Run, detector: Detector, items: Sequence[Prepared]) -> Iterator[Assessment]:
    batch = observations_of(run.vae, items)
    features = measure(run.vae, batch, detector.units, wants_elbo=torch.ones(len(batch), dtype=torch.bool))
    measures, nll = torch.column_stack([features.statistics, features.elbo]), detector.density.nll(features)
    textures = detector.texture and detector.texture.scores(batch.values)
    surprisals = detector.texture.surprisals(nll, textures) if detector.texture and textures else nll[:, None]
    pictures = [_at_full_size(detector, item) if detector.full_texture else None for item in items]
    for shape, alike in groupby(range(len(items)), lambda row: getattr(pictures[row], "shape", None)):
        if shape and detector.full_texture and textures:
            rows = list(alike)
            found = detector.full_texture.scores(torch.cat(pictures[rows[0] : rows[-1] + 1]), run.vae.device, 1)  # type: ignore[arg-type]
            surprisals[rows] = detector.full_texture.surprisals(nll[rows], found)
            for column, at_full_size in zip(textures, found):
                column[rows] = at_full_size
    for row, (item, score, cause) in enumerate(zip(items, *(each.tolist() for each in surprisals.max(1)))):
        p_value = detector.calibration.p_value(score, int(pictures[row] is not None))
        texture = textures and TextureScores(*(column[[row]] for column in textures))
        yield Assessment(
            measures[row], score, p_value, size_of(item), batch[[row]], features.select([row]), cause, texture
        )


def _at_full_size(detector: Detector, item: Prepared) -> Tensor | None:
    """The picture (1, C, H, W), or None if it has less detail than the training pictures had."""
    assert detector.full_sides is not None
    smallest, largest = detector.full_sides.tolist()
    height, width = size_of(item)
    if item.picture is None or max(height, width) < SMALLER_SIDE * smallest:
        return None
    if max(height, width) <= LARGER_SIDE * largest:
        return item.picture[None]
    shrunk = (math.ceil(side * largest / max(height, width)) for side in (height, width))
    return conform(item.picture[None], (len(item.picture), *shrunk))


def _assess_patches(run: Run, detector: Detector, items: Sequence[Prepared]) -> Iterator[Assessment]:
    assert detector.crops
    most_per_side = int(detector.crops.most_per_side or 0)
    if most_per_side and any(len(item.x) > 1 for item in items):
        warn("This run's detector sees only some patches of a large picture. Train again for one that sees all.")
    tilings = [Tiling.of(size_of(item), item.x.shape[-1], most_per_side) for item in items]
    items = [_with_patches(run, item, tiling) for item, tiling in zip(items, tilings)]
    batch, counts = observations_of(run.vae, items), [len(item.x) for item in items]
    wants_elbo = [torch.arange(count) // BATCH % math.ceil(count / ELBO_PATCHES) == 0 for count in counts]
    features = measure(run.vae, batch, wants_elbo=torch.cat(wants_elbo))
    averaged = patch_features(detector.density, features)
    for item, tiling, rows in zip(items, tilings, torch.arange(len(batch)).split(counts)):
        measures = torch.cat([features.statistics[rows].mean(0), features.elbo[rows].nanmean()[None]])
        score, row = detector.crops.score(averaged[rows], tiling.area)
        nlls = averaged[rows, -1]
        worst = [int(rows[nlls.argmax()])]
        p_value = detector.calibration.p_value(score, row)
        found = Assessment(measures, score, p_value, size_of(item), batch[worst], features.select(worst))
        yield found._replace(tiling=tiling, patch_nlls=nlls.reshape(tiling.shape))


def _with_patches(run: Run, item: Prepared, tiling: Tiling) -> Prepared:
    if item.picture is None:  # it came as one whitened patch
        return item
    return item._replace(x=run.preparation.whiten(run.preparation.scene(tiling.cut(item.picture))))
