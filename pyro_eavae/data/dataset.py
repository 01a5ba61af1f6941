"""A data set, and the settings that make it again."""

from dataclasses import dataclass, field

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pyro_eavae.data.images import Images, LazyImages, spread
from pyro_eavae.data.intensity import Range
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.errors import UsageError
from pyro_eavae.settings import Settings

SPLITS = ("train", "val", "test")


class Source(Settings):
    """Which data, and how it is cut. `name` is a data name or an absolute path."""

    name: str
    root: str = "data"
    substitute: str | None = None
    size: int | None = Field(default=None, ge=4, le=256)
    patches: bool = False
    patch_count: int = Field(default=100_000, ge=100, le=2_000_000)
    colour: bool | None = None
    intensity_range: Range | None = None
    group_by: str | None = None


@dataclass(frozen=True)
class Data:
    """Prepared images: `train`, `val` and `test` index as float32 tensors (N, C, H, W).

    `like` names the paper's data set that this one resembles, or is `own`; presets go by it.
    `labels` holds class numbers by split. `test_scenes` says which picture each test patch came from,
    when whole pictures were held out, and `test_grids` how many rows and columns of patches each picture gave.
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

    def __post_init__(self) -> None:
        for split in SPLITS:
            if not isinstance(images := getattr(self, split), LazyImages):
                if not (images := torch.as_tensor(images)).is_floating_point():
                    raise UsageError(f"{split} holds {images.dtype}. Scale the pixels to floats from 0 to 1.")
                object.__setattr__(self, split, images.detach().float().cpu())
            shape = tuple(images.shape)
            if len(shape) != 4 or not shape[0] or shape[1:] != self.shape:
                raise UsageError(f"Each split needs images (N, C, H, W) of one shape, and {split} is {shape}.")
        sample = spread(self.train, 64)
        if self.preparation.kind == "images" and not 0 <= sample.min() <= sample.max() <= 1 + 1e-6:
            object.__setattr__(self, "preparation", Preparation("contrast"))  # a user's tensors, centred on 0

    @property
    def shape(self) -> tuple[int, int, int]:
        return tuple(self.train.shape[1:])  # type: ignore[return-value]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{split}={len(getattr(self, split))}" for split in SPLITS)
        return f"Data({self.source.name if self.source else 'tensors'}, shape={self.shape}, {sizes})"


def shuffled_rows(count: int) -> Tensor:
    """One fixed order. Data never depends on a training seed, so that twins see the same split."""
    return torch.from_numpy(np.random.default_rng(0).permutation(count))
