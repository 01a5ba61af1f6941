"""The outlier detector: fit it to normal inputs, and assess new ones.

Its densities are fitted to the training split, and its scores are calibrated on held-out normal inputs. Neither step
sees an outlier, or a test split that the user supplied.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, get_args, get_type_hints

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from pyro_eavae.batching import CPU, join_batches, subsample, subsample_batches, subsample_rows
from pyro_eavae.data.dataset import Data
from pyro_eavae.errors import EavaeError
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.observations import Observations
from pyro_eavae.outliers.crops import CropDensity, Tiling, fit_crops
from pyro_eavae.outliers.density import FeatureDensity, TextureDensity, TextureScores
from pyro_eavae.outliers.features import BATCH, Features, column_units, in_full_batches, measure
from pyro_eavae.outliers.p_values import DEFAULT_RATE, FEWEST_HELD_OUT, Calibration, fit_tail, tail_nll
from pyro_eavae.outliers.texture import Texture, describe, grain_of, window_grid

log = logging.getLogger(__name__)

# Bounds on the work of fitting. A patch costs about as much as a small image, and tells far less.
FIT_IMAGES, CALIBRATION_IMAGES, ROWS_AT_ONCE = 5_000, 5_000, 512
FIT_PATCHES, STRIP_PATCHES, PICTURE_PATCHES = 1_024, 2_000, 100_000
MOST_PICTURES, MOST_STRIPS, MOST_PATCHES_PER_SIDE = 500, 40, 64
FULL_SIZE_PIXELS, FEWEST_AT_FULL_SIZE = 2**27, 100
GRAIN_IMAGES = 256

LARGER_FITS = 2  # for whole images and vectors
FEWEST_FOR_TEXTURE, SHORTEST_SIDE_FOR_TEXTURE = 30, 4
# Texture counts only when it is among the rarest 6% of normal images, and from there on twice as fast. An ordinary
# texture then leaves the ranking to the image as a whole.
TEXTURE_TAIL, TEXTURE_WEIGHT = 0.06, 2.0
WHOLE, TEXTURE, REGION = range(3)


class TextureDetector(NamedTuple):
    """Texture at one resolution. `tails` has the knots of `tail_nll` for the `WHOLE`, the `TEXTURE` and a `REGION`."""

    density: TextureDensity
    tails: Tensor

    def scores(self, x: Tensor, device: torch.device = CPU, batch_size: int = BATCH) -> TextureScores:
        """Only pictures at their own resolution are large enough to be worth a GPU's launches."""
        grain, grid = float(self.density.grain), self.density.window_mean.shape

        def work(rows: Tensor) -> TextureScores:
            return self.density.scores(describe(x[rows].to(device), grain, grid))

        return TextureScores(*in_full_batches(work, x, device, batch_size))

    def surprisals(self, nll: Tensor, scores: TextureScores) -> Tensor:
        """How unusual each image is as a `WHOLE`, in `TEXTURE` and in a `REGION`, (N, 3). Its score is the largest."""
        whole, *others = map(tail_nll, (nll, scores.nll, scores.window_sds.amax((1, 2))), self.tails)
        weighted = [TEXTURE_WEIGHT * (other + math.log(TEXTURE_TAIL)) for other in others]
        return torch.stack([whole, *weighted], 1).float().double()


class Detector(NamedTuple):
    """A patch model has `crops`, with a row of the calibration for each size.

    A model of whole images has `texture`, with row 0. If its pictures were shrunk for training it also has
    `full_texture`, with row 1, which sees them as they came. `full_sides` is the range of their longer sides.

    A model of measurements has `units`, which put its columns on one scale.
    """

    density: FeatureDensity
    calibration: Calibration
    crops: CropDensity | None = None
    texture: TextureDetector | None = None
    full_texture: TextureDetector | None = None
    full_sides: Tensor | None = None
    units: Tensor | None = None

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        return _unflatten(cls, tensors)


def check_detectable(data: Data) -> None:
    """Say before training if too little is held out for `score` to work at its default rate."""
    count = len(torch.cat(list(_normal_groups(data).values())).unique())
    if count < FEWEST_HELD_OUT and not (data.preparation.kind == "patches" and data.pictures):  # they give bands
        log.warning(
            f"Only {count} unrelated observations are held out, and the outlier score needs {FEWEST_HELD_OUT}. The "
            f"model will train, but `score` may refuse a false-alarm rate of {DEFAULT_RATE}."
        )


def fit_detector(vae: EAVAE, data: Data) -> dict[str, Tensor]:
    """A detector for a trained model, as the named tensors that a run stores."""
    is_of_patches = data.preparation.kind == "patches"
    units = None
    if len(data.shape) == 1 and vae.queries.measure == "density":  # counts have one unit already
        units = column_units(vae, data.observations("train", subsample_rows(len(data.train), ROWS_AT_ONCE)))
    chunks = subsample_rows(len(data.train), FIT_PATCHES if is_of_patches else FIT_IMAGES).split(ROWS_AT_ONCE)
    measured = (measure(vae, data.observations("train", rows), units) for rows in chunks)
    # The regions' errors are not needed here, and for a wide table they are as large as its rows.
    features = Features(*join_batches(each._replace(region_errors=torch.empty(0)) for each in measured))
    if not (features.statistics.isfinite().all() and features.z_mean.isfinite().all()):
        raise EavaeError("The trained model gives non-finite posteriors. Start again with a lower --learning-rate.")
    density = FeatureDensity.fit(features, larger_fits=0 if is_of_patches else LARGER_FITS)
    if is_of_patches:
        detector = _fit_to_patches(vae, data, density)
    else:
        detector = _fit_to_images(vae, data, density, density.nll(features), units)
    # The names follow the nested tuples, as `density.mixture.means` does.
    named = {keystr(path).removeprefix("."): part for path, part in tree_leaves_with_path(detector) if part is not None}
    return {name: part.clone(memory_format=torch.contiguous_format) for name, part in named.items()}


def patch_features(density: FeatureDensity, features: Features) -> Tensor:
    """What is averaged over a picture's patches, (K, F): the log statistics, and last the nll."""
    return torch.column_stack([features.log_statistics, density.nll(features)])


def _normal_groups(data: Data) -> dict[str, Tensor]:
    """The pictures' groups in each held-out split that has only normal inputs. A user's test split may hold anything.

    Where the data names no groups, each picture is its own, with a number that the other split does not use.
    """
    splits = ("val", "test") if data.test_is_normal else ("val",)
    unrelated = {split: 2 * torch.arange(len(getattr(data, split))) + (split == "test") for split in splits}
    return {split: (data.groups or unrelated)[split] for split in splits}


def _held_out(data: Data, most: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    """About `most` rows of the normal splits, a few hundred at a time: their split, their numbers and their groups."""
    groups = _normal_groups(data)
    sizes = {split: len(getattr(data, split)) for split in groups}
    for split, size in sizes.items():
        for rows in subsample_rows(size, math.ceil(most * size / sum(sizes.values()))).split(ROWS_AT_ONCE):
            yield split, rows, groups[split][rows]


def _without_copies(features: Iterable[Tensor]) -> list[int]:
    """The numbers of the pictures whose features are distinct."""
    return list({each.numpy().tobytes(): number for number, each in enumerate(features)}.values())


def _fit_to_images(vae: EAVAE, data: Data, density: FeatureDensity, nll: Tensor, units: Tensor | None) -> Detector:
    """Also for vectors. `nll` is that of the training images."""
    texture, full_texture, full_sides, most = None, None, None, CALIBRATION_IMAGES
    shortest_side = min(data.shape[1:], default=0)
    if shortest_side >= SHORTEST_SIDE_FOR_TEXTURE and len(nll) >= FEWEST_FOR_TEXTURE and not data.has_missing:
        grain = grain_of(subsample(data.train, GRAIN_IMAGES))
        grid = window_grid(data.shape[1:])
        found = [describe(x, grain, grid) for x in subsample_batches(data.train, FIT_IMAGES, BATCH)]
        texture = _fit_texture(found, grain, nll)
        if pictures := data.pictures.get("train"):
            found, sides = _describe_at_full_size(pictures, grain, grid, vae.device)
            full_texture, full_sides = _fit_texture(found, grain, nll), torch.tensor([min(sides), max(sides)])
            if len(found) < min(len(pictures), FIT_IMAGES):  # they are too large to read them all
                most = len(found)

    parts = []
    for split, rows, groups in _held_out(data, most):
        batch = data.observations(split, rows)
        features = measure(vae, batch, units)
        held_out_nll = density.nll(features)
        scores = [held_out_nll]
        if texture:
            scores = [texture.surprisals(held_out_nll, texture.scores(batch.values)).amax(1)]
        if full_texture:
            each = (full_texture.scores(data.pictures[split][row]()[None], vae.device, 1) for row in rows.tolist())
            scores.append(full_texture.surprisals(held_out_nll, TextureScores(*join_batches(each))).amax(1))
        parts.append([torch.stack(scores, 1), features.statistics, groups])
    all_scores, statistics, groups = join_batches(parts)
    distinct = _without_copies(statistics)
    calibration = Calibration.fit(all_scores[distinct].unbind(1), groups[distinct])
    return Detector(density, calibration, None, texture, full_texture, full_sides, units)


def _describe_at_full_size(
    pictures: Sequence[Callable[[], Tensor]], grain: float, grid: Sequence[int], device: torch.device
) -> tuple[list[Texture], list[int]]:
    """The texture and the longer side of each picture in a random sample, which is smaller if they are large."""
    found, sides, pixels = [], [], 0
    for row in torch.randperm(len(pictures), generator=torch.Generator().manual_seed(0))[:FIT_IMAGES].tolist():
        picture = pictures[row]()
        found.append(describe(picture[None].to(device), grain, grid))
        sides.append(max(picture.shape[1:]))
        pixels += picture[0].numel()
        if pixels > FULL_SIZE_PIXELS and len(found) >= FEWEST_AT_FULL_SIZE:
            break
    return found, sides


def _fit_texture(found: Iterable[Texture], grain: float, nll: Tensor) -> TextureDetector:
    """Every third image is kept back for the tails, since a mixture flatters the images that it was fitted to."""
    columns = join_batches(found)
    kept_back = torch.arange(len(columns[0])) % 3 == 0
    density = TextureDensity.fit(Texture(*(column[~kept_back] for column in columns)), grain)
    scores = density.scores(Texture(*(column[kept_back] for column in columns)))
    tails = [fit_tail(values) for values in (nll, scores.nll, scores.window_sds.amax((1, 2)))]
    return TextureDetector(density, torch.stack(tails))


def _fit_to_patches(vae: EAVAE, data: Data, density: FeatureDensity) -> Detector:
    if data.pictures:
        patches, tilings, groups = _cut_held_out_pictures(data)
        features = patch_features(density, measure(vae, Observations(patches)))
    else:  # the patches came ready cut, so each counts as a picture
        batches = ((data.observations(split, rows), groups) for split, rows, groups in _held_out(data, STRIP_PATCHES))
        features, groups = join_batches((patch_features(density, measure(vae, x)), groups) for x, groups in batches)
        tilings = [Tiling.of(data.shape[1:], data.shape[-1])] * len(features)
    parts = features.split([math.prod(tiling.shape) for tiling in tilings])
    distinct = _without_copies(parts)
    grids = [parts[number].unflatten(0, tilings[number].shape) for number in distinct]
    crops, calibration = fit_crops(grids, max(tiling.area for tiling in tilings), groups[distinct])
    return Detector(density, calibration, crops)


def _cut_held_out_pictures(data: Data) -> tuple[Tensor, list[Tiling], Tensor]:
    """The whitened patches of a random sample of the held-out pictures, with each picture's tiling and group."""
    groups_of, side = _normal_groups(data), data.shape[-1]
    splits = list(groups_of)
    held_out = [([read], group) for split in splits for read, group in zip(data.pictures[split], groups_of[split])]
    budget, most_per_side = PICTURE_PATCHES, MOST_PATCHES_PER_SIDE
    if data.split_record and set(splits).isdisjoint(data.split_record.splits):
        # Each picture gave only a strip to each split. Side by side, its strips come closest to a whole picture.
        held_out = list(zip(map(list, zip(*(data.pictures[split] for split in splits))), groups_of["val"]))
        budget, most_per_side = STRIP_PATCHES, math.isqrt(STRIP_PATCHES // min(len(held_out), MOST_STRIPS))
    generator = torch.Generator().manual_seed(0)
    patches, tilings, groups = [], [], []
    for number in torch.randperm(len(held_out), generator=generator)[:MOST_PICTURES].tolist():
        readers, group = held_out[number]
        *first, last = (read() for read in readers)
        # Trimming a strip to whole patches keeps any patch from lying across the seam.
        scene = torch.cat([*(strip[..., : strip.shape[-1] // side * side] for strip in first), last], -1)
        tilings.append(Tiling.of(scene.shape[1:], side).cropped(most_per_side, generator))
        patches.append(data.preparation.whiten(tilings[-1].cut(scene)))
        groups.append(group)
        if sum(map(len, patches)) >= budget:
            break
    return torch.cat(patches), tilings, torch.stack(groups)


def _unflatten(kind: Any, tensors: dict[str, Tensor], prefix: str = "") -> Any:
    """Nested named tuples from the tensors' dotted names. A field without tensors keeps its default, None."""
    fields = {}
    for name, annotation in get_type_hints(kind).items():
        if prefix + name in tensors:
            fields[name] = tensors[prefix + name]
        elif any(key.startswith(f"{prefix}{name}.") for key in tensors):
            field_kind, *_ = get_args(annotation) or [annotation]
            fields[name] = _unflatten(field_kind, tensors, f"{prefix}{name}.")
    return kind(**fields)
