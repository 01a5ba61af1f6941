"""Whitened patches from large scenes, with test patches from pixels that training never saw."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyro_eavae.batching import batches
from pyro_eavae.data.dataset import Data, Scene, Source
from pyro_eavae.data.preparation import Preparation, Shape, cut, fit_whitening
from pyro_eavae.data.splits import SPLITS, STRIPS, SplitRecord, numbered
from pyro_eavae.errors import EavaeError, UsageError

DEFAULT_SIZE, LARGEST_SIZE = 12, 40
SIZE_LIMIT = 8 * 2**30
MOST_WHITENED = 4 * LARGEST_SIZE**2  # the whitening matrix has the square of this
FEWEST_TO_TILE = 20  # whole test pictures. Fewer give patches at random
MOST_TILES = 32  # along each side of a test picture
PATCHES_PER_VALUE = 2.5  # the fewest that estimate a covariance
VAL_STRIP, TEST_STRIP = 0.16, 0.2  # as shares of a scene's width


def patch_size(source: Source) -> int:
    size = source.size or DEFAULT_SIZE
    if size > LARGEST_SIZE:
        raise UsageError(f"Patches can be at most {LARGEST_SIZE} pixels wide, and --size is {size}.")
    return size


def patch_data(
    scenes: Sequence[Scene],
    groups: Sequence[Hashable],
    source: Source,
    preparation: Preparation,
    record: SplitRecord,
    mirror: bool = False,
) -> Data:
    """Cut and whiten. By the record, each scene lies whole in one split, or gives a strip to each."""
    size, count = patch_size(source), source.patch_count
    shape = (len(scenes[0]()), size, size)
    _check_size(shape, count)
    counts = {"train": count * 4 // 5, "val": count // 5, "test": count // 10}
    striped = [row for row, layout in enumerate(record.splits) if layout in STRIPS]
    scenes_of = {split: record.rows_of(split) or striped for split in SPLITS[1:]}
    generator = torch.Generator().manual_seed(0)
    patches: dict[str, Tensor] = {}
    scene_of: dict[str, Tensor] = {}
    for split, chosen in {"train": record.rows_of("train") + striped, **scenes_of}.items():
        if split == "test" and chosen is not striped and (source.group_by or len(chosen) >= FEWEST_TO_TILE):
            grids = list(_tiles([scenes[row] for row in chosen], shape))
            patches[split] = torch.cat(grids)
            scene_of[split] = torch.tensor([row for row, grid in zip(chosen, grids) for _ in grid])
            continue
        patches[split] = torch.empty(counts[split], *shape, dtype=torch.float32)
        # Not NumPy's permutation: an epoch's order with the same seed would sort the patches by scene again.
        order = torch.randperm(counts[split], generator=torch.Generator().manual_seed(0))
        scene_of[split] = torch.empty_like(order)
        for row, targets in zip(chosen, order.tensor_split(len(chosen))):
            scene = scenes[row]()
            columns = _columns(scene, record.splits[row], split, size)
            drawn = _at_random(scene, columns, size, len(targets), generator)
            if mirror and split == "train":
                drawn[::2] = drawn[::2].flip(-1)
                drawn[: len(drawn) // 2] = drawn[: len(drawn) // 2].flip(-2)
            patches[split][targets], scene_of[split][targets] = drawn, row
    if preparation.whitening is None:
        preparation = replace(preparation, whitening=fit_whitening(patches["train"]))
    for images in patches.values():
        for batch in batches(images, 8192):
            batch.copy_(preparation.whiten(batch))
    pictures = {
        split: [partial(_held_out_part, scenes[row], record.splits[row], split, size) for row in chosen]
        for split, chosen in scenes_of.items()
    }
    numbers = torch.from_numpy(numbered(groups))
    by_scene, by_patch = ({split: numbers[rows] for split, rows in each.items()} for each in (scenes_of, scene_of))
    train, val, test = patches.values()
    data = Data(train, val, test, preparation, pictures=pictures, source=source, split_record=record)
    return replace(data, groups=by_scene, scenes=by_patch)


def _check_size(shape: Shape, count: int) -> None:
    values = math.prod(shape)
    if count * values * 4 > SIZE_LIMIT:
        raise UsageError(f"{count:,} such patches pass the limit of {SIZE_LIMIT >> 30} GiB. Lower --patch-count.")
    if count < (fewest := math.ceil(PATCHES_PER_VALUE * values)):
        raise UsageError(f"Whitening {shape[1]}×{shape[2]} patches needs a --patch-count of at least {fewest:,}.")
    if values > MOST_WHITENED:
        raise UsageError(f"A patch can have at most {MOST_WHITENED:,} values, and these are {shape}. Lower --size.")


def _tiles(scenes: Sequence[Scene], shape: Shape) -> Iterator[Tensor]:
    """A grid of patches from each scene, until they fill an eighth of the limit."""
    total = 0
    for scene in scenes:
        yield (grid := cut(scene(), shape, MOST_TILES))
        if (total := total + grid.nbytes) > SIZE_LIMIT / 8:
            return


def _held_out_part(scene: Scene, layout: str, split: str, size: int) -> Tensor:
    columns = _columns(pixels := scene(), layout, split, size)
    return pixels[..., columns[0] : columns[-1] + size]


def _columns(scene: Tensor, layout: str, split: str, size: int) -> Tensor:
    """The columns at which a patch lies wholly inside the split's share of the scene.

    The held-out strips move from layout to layout, because a photograph is softer at its edges.
    """
    _, height, width = scene.shape
    if layout not in STRIPS:
        return torch.arange(width - size + 1)
    if height < size or VAL_STRIP * width < size + 1:
        raise EavaeError(
            f"A {width}×{height} picture is too small to give {size}×{size} patches to training, validation and "
            "test. Lower --size, or train on whole images."
        )
    position = torch.arange(width, dtype=torch.float32) / width - VAL_STRIP * STRIPS.index(layout)
    edges = position.new_tensor([0, VAL_STRIP, VAL_STRIP + TEST_STRIP])
    owner = torch.bucketize(position, edges, right=True) % len(SPLITS)  # training has both sides
    return (owner == SPLITS.index(split)).unfold(0, size, 1).all(1).nonzero()[:, 0]


def _at_random(scene: Tensor, columns: Tensor, size: int, count: int, generator: torch.Generator) -> Tensor:
    windows = scene.unfold(1, size, 1).unfold(2, size, 1).permute(1, 2, 0, 3, 4)
    rows, picks = (torch.randint(total, (count,), generator=generator) for total in (len(windows), len(columns)))
    return windows[rows, columns[picks]]
