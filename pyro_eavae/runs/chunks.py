"""New inputs as a run's model takes them, a chunk at a time, so that memory does not grow with their number."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from pyro_eavae.batching import chunk_size
from pyro_eavae.data.inputs import Prepared
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.observations import Observations
from pyro_eavae.progress import progress_bar
from pyro_eavae.runs.run import Run

MOST_VALUES = 2**26  # in a chunk, which the host must hold too
FEWEST_VALUES_EACH = 1024  # an input's Python objects take about as much memory
TOO_LARGE = "Its values are too large for the model, or of a kind that its likelihood cannot have made."


def prepared_chunks(run: Run, inputs: Any, covariates: Any = None, **reading: Any) -> Iterator[list[Prepared]]:
    """The next chunk is read while the caller works on this one. `reading` is as for `Run.prepare`."""
    items = run.preparer(**reading).stream(inputs, covariates)
    budget = chunk_size(1, MOST_VALUES, run.vae.device)

    def read() -> list[Prepared]:
        chunk, values = [], 0
        while values < budget and (item := next(items, None)):
            chunk.append(item)
            values += max(FEWEST_VALUES_EACH, item.x.numel() + (0 if item.picture is None else item.picture.numel()))
        return chunk

    with ThreadPoolExecutor(1) as reader, progress_bar(unit=" inputs", delay=3, leave=False) as progress:
        coming = reader.submit(read)
        while chunk := coming.result():
            coming = reader.submit(read)
            yield chunk
            progress.update(len(chunk))


def observations_of(vae: EAVAE, items: Sequence[Prepared]) -> Observations:
    """The inputs as one batch. Each patch has its picture's covariates."""
    known = [item.covariates.repeat_interleave(len(item.x), 0) for item in items if item.covariates is not None]
    return vae.queries.observations(torch.cat([item.x for item in items]), None, torch.cat(known) if known else None)


def size_of(item: Prepared) -> tuple[int, ...]:
    """The height and width of the input as it came. A vector has one row."""
    return (1, *(item.x[0] if item.picture is None else item.picture).shape)[-2:]
