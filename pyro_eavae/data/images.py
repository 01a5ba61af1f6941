"""Sets of images: a tensor, or something that is indexed like one and makes its batches on demand."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor


class LazyImages:
    """Indexes like a float32 tensor (N, C, H, W), without holding one."""

    dtype, device = torch.float32, torch.device("cpu")
    shape: torch.Size

    def take(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def to(self, device: torch.device) -> "LazyImages":
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Tensor | np.ndarray | list[int]) -> Tensor:
        if isinstance(index, int):
            return self.take(torch.tensor([range(len(self))[index]]))[0]
        if isinstance(index, slice):
            return self.take(torch.tensor(range(len(self))[index], dtype=torch.long))
        rows = torch.as_tensor(index)
        return self.take(rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows % len(self))


class MappedImages(LazyImages):
    """Some rows of a memory-mapped array."""

    def __init__(self, store: np.ndarray, rows: np.ndarray) -> None:
        self.store, self.rows, self.shape = store, rows, torch.Size((len(rows), *store.shape[1:]))

    def take(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(np.asarray(self.store[self.rows[rows.cpu().numpy()]]))


Images = Tensor | LazyImages


def batches(images: Images, size: int = 512) -> Iterator[Tensor]:
    return (images[start : start + size] for start in range(0, len(images), size))


def join_batches(parts: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    """Concatenate each of the batches' results.

    Pieces of like size are merged on the way. Hundreds of small ones, left between each batch's large temporaries,
    can keep gigabytes of freed memory from being used again.
    """
    held: list[list[Tensor]] = []
    for part in parts:
        held.append(list(part))
        while len(held) > 1 and len(held[-2][0]) <= len(held[-1][0]):
            held[-2:] = [[torch.cat(pair) for pair in zip(*held[-2:])]]
    return [torch.cat(column) for column in zip(*held)]


def spread_rows(total: int, count: int) -> Tensor:
    """At most `count` row numbers, evenly spaced."""
    return torch.linspace(0, total - 1, min(count, total), dtype=torch.float64).round().long()


def spread_batches(images: Images, count: int, size: int = 512) -> Iterator[Tensor]:
    """The images of `spread` a batch at a time, for sets whose sample would not fit in memory."""
    return (images[rows] for rows in spread_rows(len(images), count).split(size))


def spread(images: Images, count: int) -> Tensor:
    """At most `count` images, evenly spaced, so that a sorted set is still represented."""
    return images[spread_rows(len(images), count)]


def contrast(x: Tensor) -> Tensor:
    """The pixel sd of each image in (..., C, H, W)."""
    return x.std(dim=(-3, -2, -1), correction=0)
