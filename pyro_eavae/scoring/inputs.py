"""Paths or arrays, as a stream of inputs that are prepared the way the run's training images were."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.data.dataset import Source
from pyro_eavae.data.files import Picture, decode_frames, find_files, read_file
from pyro_eavae.data.formats import array_frames
from pyro_eavae.data.intensity import Range
from pyro_eavae.errors import EavaeError
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.statistics import BATCH

Inputs = str | Path | Iterable[str | Path] | Iterable[np.ndarray] | np.ndarray | Tensor


class Prepared(NamedTuple):
    """`x` is (K, C, H, W): one image, the patches of one picture, or nothing where there is an `error`.

    `size` is the picture's own (height, width). It is None for a tensor that was a model input already.
    """

    path: str
    x: Tensor
    error: str = ""
    size: tuple[int, int] | None = None


def prepared_chunks(run: Run, inputs: Inputs, intensity_range: Range | None) -> Iterator[list[Prepared]]:
    """A few batches' worth at a time, so that memory does not grow with the input."""
    chunks = _chunks(_prepare(run, inputs, intensity_range))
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


def _prepare(run: Run, inputs: Inputs, intensity_range: Range | None) -> Iterator[Prepared]:
    shape, source = run.vae.architecture.shape, run.settings.data.source
    stated = Source.checked(name="", intensity_range=intensity_range).intensity_range
    nothing = torch.empty(0, *shape)
    is_batch = isinstance(inputs, np.ndarray | Tensor) and inputs.shape[1:] == shape and len(inputs) > 0
    is_prepared = is_batch and not stated and _as_array(inputs).dtype.kind == "f"
    if is_prepared and run.preparation.kind != "images":
        for index, x in enumerate(torch.tensor(_as_array(inputs), dtype=torch.float32).split(1)):
            is_finite = x.isfinite().all()
            yield Prepared(
                f"[{index}]", x if is_finite else nothing, "" if is_finite else "It has NaN or infinite pixels."
            )
        return
    if source and not (stated or (is_prepared and isinstance(inputs, Tensor))):
        stated = source.intensity_range
    for name, pixels, error in _pictures(inputs, stated):
        try:
            if pixels is None:
                raise EavaeError(error)
            item = Prepared(name, run.preparation.apply(pixels, shape), size=(pixels.shape[1], pixels.shape[2]))
        except EavaeError as refusal:
            item = Prepared(name, nothing, str(refusal))
        yield item


def _pictures(inputs: Inputs, stated: Range | None) -> Iterator[Picture]:
    if isinstance(inputs, np.ndarray | Tensor):
        return decode_frames("", array_frames(_as_array(inputs), stated))
    items: list[Any] = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not items:
        raise EavaeError("No images were given.")
    if isinstance(items[0], str | os.PathLike):
        return chain.from_iterable(read_file(file, stated) for file in find_files(items))
    arrays = enumerate(map(_as_array, items))
    return chain.from_iterable(decode_frames(f"[{index}]", array_frames(array, stated)) for index, array in arrays)


def _as_array(images: Any) -> np.ndarray:
    return images.detach().cpu().numpy() if isinstance(images, Tensor) else np.asarray(images)
