"""A run's inputs, prepared a chunk at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from pyro_eavae.data.inputs import Inputs, Prepared
from pyro_eavae.data.intensity import OutOfRange, Range
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.statistics import BATCH

__all__ = ["Inputs", "Prepared", "prepared_chunks"]


def prepared_chunks(
    run: Run, inputs: Inputs, intensity_range: Range | None, out_of_range: OutOfRange | None = None
) -> Iterator[list[Prepared]]:
    """A few batches' worth at a time, so that memory does not grow with the input."""
    chunks = _chunks(run._preparer(intensity_range, out_of_range).stream(inputs))
    with ThreadPoolExecutor(1) as reader:  # the next chunk is read while the networks work on this one
        coming = reader.submit(next, chunks, None)
        while chunk := coming.result():
            coming = reader.submit(next, chunks, None)
            yield chunk


def _chunks(items: Iterator[Prepared]) -> Iterator[list[Prepared]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += max(1, len(item.x))
        if size >= 4 * BATCH:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
