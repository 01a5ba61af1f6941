"""Paths or arrays, as a stream of inputs that are prepared the way the run's training images were."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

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

Inputs = str | Path | Iterable[str | Path] | np.ndarray | Tensor


class Prepared(NamedTuple):
    """`x` is (K, C, H, W): one image, the patches of one picture, or nothing where there is an `error`."""

    path: str
    x: Tensor
    error: str = ""


def prepared_chunks(run: Run, inputs: Inputs, intensity_range: Range | None) -> Iterator[list[Prepared]]:
    """A few batches' worth at a time, so that memory does not grow with the input."""
    chunk, size = [], 0
    for item in _prepare(run, inputs, intensity_range):
        chunk.append(item)
        size += max(1, len(item.x))
        if size >= 4 * BATCH:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _prepare(run: Run, inputs: Inputs, intensity_range: Range | None) -> Iterator[Prepared]:
    shape, source = run.vae.architecture.shape, run.settings.data.source
    stated = Source.checked(name="", intensity_range=intensity_range).intensity_range or (
        source.intensity_range if source else None
    )
    nothing = torch.empty(0, *shape)
    pictures: Iterable[Picture]
    if isinstance(inputs, np.ndarray | Tensor):
        array = inputs.detach().cpu().numpy() if isinstance(inputs, Tensor) else inputs
        if run.preparation.kind != "images" and array.dtype.kind == "f" and array.shape[1:] == shape and len(array):
            for index, x in enumerate(torch.tensor(array, dtype=torch.float32).split(1)):  # prepared already
                yield Prepared(
                    f"[{index}]", *((x, "") if x.isfinite().all() else (nothing, "It has NaN or infinite pixels."))
                )
            return
        pictures = decode_frames("", array_frames(array, stated))
    else:
        files = find_files([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
        if not files:
            raise EavaeError("No paths were given.")
        pictures = (picture for file in files for picture in read_file(file, stated))
    for name, pixels, error in pictures:
        try:
            item = (
                Prepared(name, nothing, str(error))
                if pixels is None
                else Prepared(name, run.preparation.apply(pixels, shape))
            )
        except EavaeError as refusal:
            item = Prepared(name, nothing, str(refusal))
        yield item
