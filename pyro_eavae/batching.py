"""Sets of images or vectors, held or made on demand, and how much of one goes through a device at once."""

import mmap
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.devices import keep_freed_memory

Result = TypeVar("Result")
CPU = torch.device("cpu")
VALUES_AT_ONCE = 2**21  # on a CPU: 8 MB is large enough to hide Python's cost, and near the processor's cache
BYTES_FOR_A_VALUE = 128  # on a GPU: room for 32 tensors of a chunk's size
ASSUMED_MEMORY = 2**34  # of a device that does not say what it has free


class LazyImages:
    """Indexes like a float32 tensor (N, C, H, W) or (N, D), without holding one."""

    dtype, device = torch.float32, CPU
    shape: torch.Size

    def take(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Tensor | np.ndarray | list[int]) -> Tensor:
        if isinstance(index, int):
            return self.take(torch.tensor([range(len(self))[index]], device=CPU))[0]
        if isinstance(index, slice):
            return self.take(torch.tensor(range(len(self))[index], dtype=torch.long, device=CPU))
        rows = torch.as_tensor(index, device=CPU)
        return self.take(rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows % len(self))


Images = Tensor | LazyImages


class Subset(LazyImages):
    """Some rows of a memory-mapped array, or of another lazy set."""

    def __init__(self, whole: np.ndarray | LazyImages, rows: np.ndarray) -> None:
        self.whole, self.rows, self.shape = whole, rows, torch.Size((len(rows), *whole.shape[1:]))

    def take(self, rows: Tensor) -> Tensor:
        return torch.as_tensor(self.whole[self.rows[rows.cpu().numpy()]], device=CPU)


def map_temporary(file: IO[bytes]) -> np.ndarray:
    """The bytes of an open `tempfile.TemporaryFile`, mapped into memory. Do not close the file.

    Closing deletes it, which Windows forbids while it is mapped. So it is closed when the last view of it has gone.
    """
    file.flush()
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    weakref.finalize(mapping, file.close)
    return np.frombuffer(mapping, np.uint8)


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


def subsample_rows(total: int, count: int) -> Tensor:
    """At most `count` row numbers, evenly spaced."""
    return torch.linspace(0, total - 1, min(count, total), dtype=torch.float64, device=CPU).round().long()


def subsample_batches(images: Images, count: int, size: int = 512) -> Iterator[Tensor]:
    """The images of `subsample` a batch at a time, for sets whose sample would not fit in memory."""
    return (images[rows] for rows in subsample_rows(len(images), count).split(size))


def subsample(images: Images, count: int) -> Tensor:
    """At most `count` images, evenly spaced, so that a sorted set is still represented."""
    return images[subsample_rows(len(images), count)]


def contrast(x: Tensor, dims: int = 3) -> Tensor:
    """The sd over the last `dims` dimensions: 3 for images (..., C, H, W), and 1 for vectors (..., D)."""
    return x.std(dim=tuple(range(-dims, 0)), correction=0)


def chunk_size(values_each: int, most: int | None = None, device: torch.device = CPU) -> int:
    """How many items to take together on a device, when each needs `values_each` numbers in memory. At least one."""
    budget = VALUES_AT_ONCE if device.type == "cpu" else free_memory(device) // BYTES_FOR_A_VALUE
    size = max(1, budget // max(1, values_each))
    return size if most is None else min(size, most)


def in_chunks(
    work: Callable[[slice], Result], count: int, values_each: int, device: torch.device, most_on_cpu: int | None = None
) -> Iterator[Result]:
    """`work(rows)` for consecutive slices of `count` items, as large as suit the device.

    A slice that runs out of memory is tried again at half the size, so `work` must be safe to repeat.
    """
    keep_freed_memory()
    start, size = 0, chunk_size(values_each, most_on_cpu if device.type == "cpu" else None, device)
    while start < count:
        stop = min(start + size, count)
        try:
            result = work(slice(start, stop))
        except torch.OutOfMemoryError:
            if not (size := (stop - start) // 2):
                raise
        else:
            yield result
            start = stop


def free_memory(device: torch.device) -> int:
    """In bytes, with what torch holds in its cache and does not use."""
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return ASSUMED_MEMORY
    cached = backend.memory_reserved(device) - backend.memory_allocated(device) if device.type == "cuda" else 0
    return backend.mem_get_info(device)[0] + cached
