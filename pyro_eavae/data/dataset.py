"""A data set, and the settings that make it again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.utils.data import Dataset

from pyro_eavae.data.images import Images, LazyImages, batches
from pyro_eavae.data.intensity import OutOfRange, Range, Scaling
from pyro_eavae.data.ledger import SPLITS, Ledger, fingerprint
from pyro_eavae.data.levels import preparation_for
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.torch_datasets import DatasetImages
from pyro_eavae.errors import UsageError
from pyro_eavae.settings import Settings

MEDMNIST = tuple(
    f"{organ}mnist"
    for organ in (
        *("path", "chest", "derma", "oct", "pneumonia", "retina"),
        *("breast", "blood", "tissue", "organa", "organc", "organs"),
    )
)
# From what a user may give as `like` to the name of a recipe.
NOISY_PATCHES = "noisy"  # what `restore` learns from: patches in units of their noise
LIKES = {
    **{name: name for name in ("own", "patches", "mnist", "cmnist", "cfashionmnist", "cchestmnist")},
    **dict.fromkeys(("photos", "vanhateren", "paper-patches"), "patches"),
    "fashionmnist": "mnist",
    NOISY_PATCHES: NOISY_PATCHES,
    **dict.fromkeys(MEDMNIST, "chestmnist"),
}


class Source(Settings):
    """Which data, and how it is cut. `name` is a data name or an absolute path.

    `rules` is the run format whose rules read and split the files.
    """

    name: str
    root: str = "data"
    substitute: str | None = None
    size: int | None = Field(default=None, ge=4, le=256)
    patches: bool = False
    patch_count: int = Field(default=100_000, ge=100, le=2_000_000)
    colour: bool | None = None
    intensity_range: Range | None = None
    out_of_range: OutOfRange = "refuse"
    group_by: str | None = None
    rules: Literal[1, 2] = 2

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.intensity_range, self.out_of_range, only_from_16_bits=self.rules == 1)


@dataclass(frozen=True)
class Data:
    """Prepared images: `train`, `val` and `test` index as float32 tensors (N, C, H, W).

    Each may be given as a tensor, an array or a `torch.utils.data.Dataset`, which is read a batch at a time.
    `pixel_range` says which of their values are black and white, so that a run can take raw pictures later.

    `preparation` alone says what the pixels are. `like` only picks the defaults of training: it names a data set that
    this one resembles, or is `own`. `labels` holds class numbers by split. `test_scenes` says which picture each test
    patch came from, when whole pictures were held out, and `test_grids` how many rows and columns of patches each
    picture gave. `ledger` says which of a source's pictures went where.
    """

    train: Images
    val: Images
    test: Images
    preparation: Preparation = field(default_factory=Preparation)
    like: str = "own"
    labels: dict[str, Tensor] = field(default_factory=dict)
    test_scenes: Tensor | None = None
    source: Source | None = None
    test_grids: Tensor | None = None
    pixel_range: Range | None = None
    ledger: Ledger | None = None

    def __post_init__(self) -> None:
        for split in SPLITS:
            object.__setattr__(self, split, images := _as_images(getattr(self, split), split))
            shape = tuple(images.shape)
            if len(shape) != 4 or not all(shape) or shape[1:] != self.shape:
                raise UsageError(f"Each split needs images (N, C, H, W) of one shape, and {split} is {shape}.")
        labels = {split: each.cpu() if isinstance(each, Tensor) else each for split, each in self.labels.items()}
        object.__setattr__(self, "labels", labels)
        if self.like not in LIKES:
            raise UsageError(f"like names a data set: one of {', '.join(LIKES)}. This is {self.like!r}.")
        is_of_patches = self.like == "own" and self.preparation.kind == "patches"
        object.__setattr__(self, "like", "patches" if is_of_patches else LIKES[self.like])
        if self.pixel_range is not None or (self.source is None and self.preparation.kind == "images"):
            stated = Source.checked(name="", intensity_range=self.pixel_range).intensity_range
            object.__setattr__(self, "preparation", preparation_for(self.train, stated))

    @property
    def shape(self) -> tuple[int, int, int]:
        return tuple(self.train.shape[1:])  # type: ignore[return-value]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{split}={len(getattr(self, split))}" for split in SPLITS)
        return f"Data({self.source.name if self.source else 'tensors'}, shape={self.shape}, {sizes})"


def ledger_of(data: Data) -> Ledger | None:
    """A source's own ledger, or one of the tensors. Images that a Dataset transforms at random are not in it."""
    if data.source is not None:
        return data.ledger
    fingerprints, places = [], []
    for split in SPLITS:
        images = getattr(data, split)
        if isinstance(images, Tensor) or _is_repeatable(images):
            fingerprints += [fingerprint(image) for batch in batches(images, 64) for image in batch.numpy()]
            places += [split] * len(images)
    return Ledger(fingerprints, places)


def shuffled_rows(count: int) -> Tensor:
    """One fixed order. Data never depends on a training seed, so that twins see the same split."""
    return torch.from_numpy(np.random.default_rng(0).permutation(count))


def class_numbers(labels: Sequence[np.ndarray], fewest: int = 2) -> dict[str, Tensor]:
    """Each split's labels as numbers from 0, or nothing if there are too few classes. Numerals sort by value."""
    joined = np.concatenate(labels)
    if joined.dtype.kind == "U" and all(label.isascii() and label.isdigit() for label in set(joined)):
        joined = np.char.zfill(joined, joined.dtype.itemsize)
    classes, numbers = np.unique(joined, return_inverse=True)
    return dict(zip(SPLITS, torch.from_numpy(numbers).split(list(map(len, labels))))) if len(classes) >= fewest else {}


def _as_images(images: Any, split: str) -> Images:
    if isinstance(images, LazyImages):
        return images
    if isinstance(images, Dataset) or (hasattr(images, "__getitem__") and not _is_array_like(images)):
        return DatasetImages(images)
    try:
        tensor = torch.as_tensor(np.ascontiguousarray(images) if isinstance(images, np.ndarray) else images)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{split} must be a tensor, an array or a Dataset. This is {images!r:.60}.") from None
    if not tensor.is_floating_point():
        raise UsageError(f"{split} holds {tensor.dtype}. Scale the pixels to floats from 0 to 1.")
    return tensor.detach().float().cpu()


def _is_array_like(images: Any) -> bool:
    return isinstance(images, Tensor | np.ndarray | list | tuple | str | dict)


def _is_repeatable(images: LazyImages, trials: int = 32) -> bool:
    return images[:trials].nan_to_num().equal(images[:trials].nan_to_num())
