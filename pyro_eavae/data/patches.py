"""Whitened patches from large scenes, with test patches from pixels that training never saw."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.images import batches
from pyro_eavae.data.ledger import SPLITS, STRIPS, Ledger
from pyro_eavae.data.preparation import Preparation, fit_whitening, tile_grid
from pyro_eavae.errors import EavaeError, UsageError

DEFAULT_SIZE, LARGEST_SIZE = 12, 40
SIZE_LIMIT = 8 * 2**30
MOST_WHITENED = 4 * LARGEST_SIZE**2  # the whitening matrix has the square of this
FEWEST_TO_CALIBRATE = 20  # whole pictures, for a false-alarm rate of 0.05

Scene = Callable[[], Tensor]  # read on demand: thousands of scenes do not fit in memory


def patch_size(source: Source) -> int:
    size = source.size or DEFAULT_SIZE
    if size > LARGEST_SIZE:
        raise UsageError(f"Patches can be at most {LARGEST_SIZE} pixels wide, and --size is {size}.")
    return size


def patch_data(
    scenes: Sequence[Scene], source: Source, preparation: Preparation, ledger: Ledger, mirror: bool = False
) -> Data:
    """Cut and whiten. The ledger places each scene whole in one split, or has it give a strip to each."""
    size, count = patch_size(source), source.patch_count
    shape = (len(scenes[0]()), size, size)
    if count * math.prod(shape) * 4 > SIZE_LIMIT:
        raise UsageError(f"{count:,} such patches pass the limit of {SIZE_LIMIT >> 30} GiB. Lower --patch-count.")
    if count < (fewest := math.ceil(2.5 * math.prod(shape))):
        raise UsageError(f"Whitening {size}×{size} patches needs a --patch-count of at least {fewest:,}.")
    if math.prod(shape) > MOST_WHITENED:
        raise UsageError(f"A patch can have at most {MOST_WHITENED:,} values, and these are {shape}. Lower --size.")
    counts = {"train": count * 4 // 5, "val": count // 5, "test": count // 10}
    generator = torch.Generator().manual_seed(0)
    patches, test_scenes, test_grids = {}, None, None
    for split in SPLITS:
        whole = [(scene, place) for scene, place in zip(scenes, ledger.places) if place == split]
        striped = [(scene, place) for scene, place in zip(scenes, ledger.places) if place in STRIPS]
        own = whole + striped if split == "train" else whole or striped
        if split == "test" and whole and (source.group_by or len(whole) >= FEWEST_TO_CALIBRATE):
            grids = list(_within_budget(tile_grid(scene(), size) for scene, _ in whole))  # as `score` tiles a picture
            patches[split] = torch.cat([grid.flatten(0, 1) for grid in grids])
            test_grids = torch.tensor([grid.shape[:2] for grid in grids])
            test_scenes = torch.arange(len(grids)).repeat_interleave(test_grids.prod(1))
            continue
        patches[split] = torch.empty(counts[split], *shape, dtype=torch.float32)
        # Not NumPy's permutation: an epoch's order with the same seed would sort the patches by scene again.
        order = torch.randperm(counts[split], generator=torch.Generator().manual_seed(0))
        for (read, place), rows in zip(own, order.tensor_split(len(own))):
            scene = read()
            columns = _columns(scene, place, split, size)
            patches[split][rows] = _cut(scene, columns, size, len(rows), generator, mirror and split == "train")
    if preparation.whitening is None:
        preparation = replace(preparation, whitening=fit_whitening(patches["train"]))
    for images in patches.values():
        for batch in batches(images, 8192):
            batch.copy_(preparation.whiten(batch))
    train, val, test = patches.values()
    return Data(train, val, test, preparation, test_scenes=test_scenes, test_grids=test_grids, ledger=ledger)


def _within_budget(grids: Iterator[Tensor]) -> Iterator[Tensor]:
    total = 0
    for grid in grids:
        yield grid
        if (total := total + grid.nbytes) > SIZE_LIMIT / 8:
            return


def _columns(scene: Tensor, place: str, split: str, size: int) -> Tensor:
    """The columns at which a patch lies wholly inside the split's share of the scene.

    The held-out strips, 16% and 20% of the width, move from scene to scene: a photograph is softer at its edges.
    """
    _, height, width = scene.shape
    if place not in STRIPS:
        return torch.arange(width - size + 1)
    position = torch.arange(width, dtype=torch.float32) / width - 0.16 * STRIPS.index(place)
    owner = torch.bucketize(position, position.new_tensor([0, 0.16, 0.36]), right=True) % len(SPLITS)
    if height < size or 0.16 * width < size + 1:
        raise EavaeError(
            f"A {width}×{height} picture is too small to give {size}×{size} patches to training, validation and "
            "test. Lower --size, or train on whole images."
        )
    return (owner == SPLITS.index(split)).unfold(0, size, 1).all(1).nonzero()[:, 0]


def _cut(scene: Tensor, columns: Tensor, size: int, count: int, generator: torch.Generator, mirror: bool) -> Tensor:
    windows = scene.unfold(1, size, 1).unfold(2, size, 1).permute(1, 2, 0, 3, 4)
    rows, picks = (torch.randint(places, (count,), generator=generator) for places in (len(windows), len(columns)))
    patches = windows[rows, columns[picks]]
    if mirror:
        patches[::2] = patches[::2].flip(-1)
        patches[: count // 2] = patches[: count // 2].flip(-2)
    return patches
