"""Paths, arrays or Pillow's images, as a stream of inputs that are prepared the way a run's training images were."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from pyro_eavae.batching import LazyImages, batches, chunk_size
from pyro_eavae.data.contents import parts_of
from pyro_eavae.data.dataset import Inputs, Source
from pyro_eavae.data.formats.arrays import array_stack
from pyro_eavae.data.formats.frames import Frame, Stack
from pyro_eavae.data.formats.io import reading
from pyro_eavae.data.formats.pillow import image_frame, image_layout
from pyro_eavae.data.pictures import NOT_FINITE, Picture, find_files, pictures_of
from pyro_eavae.data.preparation import OutOfRange, Preparation, Range, Scaling, Shape, conform, cut, for_channels
from pyro_eavae.data.torch_datasets import DatasetImages
from pyro_eavae.data.vectors import read_tables
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.schema import Schema, as_frame, is_table, require_same_index


class Prepared(NamedTuple):
    """`x` is (K, *shape): one image or vector, the patches of one picture, or nothing where there is an `error`.

    `picture` is (C, H, W) from 0 to 1, at its own resolution. It is None for what was a model input already.
    `covariates` has one row, if the input came from an archive or a table that has some. `index` is a table's row name.
    """

    path: str
    x: Tensor
    error: str = ""
    picture: Tensor | None = None
    covariates: Tensor | None = None
    index: Any = None


@dataclass(frozen=True)
class Preparer:
    """A run's way from pictures to model inputs of `shape`, with the options of one call. None means as in training."""

    preparation: Preparation
    shape: Shape
    source: Source | None
    intensity_range: Range | None = None
    out_of_range: OutOfRange | None = None
    check_picture: Callable[[Picture], None] | None = None  # it may refuse a picture that the run cannot take
    schema: Schema = field(default_factory=Schema)

    def __post_init__(self) -> None:
        Source.checked(name="", intensity_range=self.intensity_range, out_of_range=self.out_of_range)
        if self.preparation.kind == "vectors" and self.intensity_range:
            raise UsageError("The run takes vectors as they are, so --intensity-range does not apply.")

    def stream(self, inputs: Inputs, covariates: Any = None) -> Iterator[Prepared]:
        """Each input in turn. `covariates` have a row for each, and take the place of any that the inputs hold."""
        if covariates is None:
            return self._stream(inputs, may_be_prepared=True)
        require_same_index(inputs, covariates=covariates)
        unnamed = replace(self, schema=self.schema.model_copy(update={"covariates": ()}))
        return _with_covariates(unnamed._stream(inputs, may_be_prepared=True), self.schema.covariates_of(covariates))

    def _stream(self, inputs: Inputs, may_be_prepared: bool) -> Iterator[Prepared]:
        """If they `may_be_prepared`, a batch of floats in the model's shape is taken for model inputs."""
        if isinstance(inputs, Dataset):
            inputs = DatasetImages(inputs)
        if isinstance(inputs, pd.Series) and self.preparation.kind != "vectors":  # of paths, or of pictures
            inputs = inputs.tolist()
        if hasattr(inputs, "shape") or isinstance(inputs, Image.Image) or is_table(inputs):
            return self._array("", inputs, may_be_prepared)
        items: Any = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        if not isinstance(items, Iterable) or not (items := list(items)):
            raise UsageError(f"Give files, folders, arrays or Pillow images. This is {inputs!r:.60}.")
        if all(isinstance(item, str | os.PathLike) for item in items):
            files = find_files(items)
            items = files if any(map(os.path.isdir, items)) else items  # a list of files keeps its repeats
        return chain.from_iterable(
            self._file(os.fspath(item)) if isinstance(item, str | os.PathLike) else self._array(f"[{number}]", item)
            for number, item in enumerate(items)
        )

    def joined(self, pictures: Inputs) -> Tensor:
        """Raw pictures as one batch of model inputs. A picture that cannot be used is an error."""
        return torch.cat([item.x for item in self._all(pictures)])

    def raw_patches(self, pictures: Inputs) -> Tensor:
        """The patches of `joined`, as they were before whitening."""
        return torch.cat([cut(item.picture, self.shape) for item in self._all(pictures) if item.picture is not None])

    def _all(self, pictures: Inputs) -> Iterator[Prepared]:
        for item in self._stream(pictures, may_be_prepared=False):
            if item.error:
                raise EavaeError(f"{item.path or 'The input'}: {item.error}")
            yield item

    def _batch(self, batch: np.ndarray | Tensor, may_be_prepared: bool) -> Iterator[Prepared]:
        array, scaling = _as_array(batch), self._scaling()
        if may_be_prepared and array.dtype.kind == "f" and not self.intensity_range:
            if array.shape[1:] == self.shape and self._holds_model_inputs(array):
                return (self._as_it_is("", x) for x in array)
            if isinstance(batch, Tensor):  # such as the run's own images, which its stored range has scaled already
                scaling = scaling._replace(stated=None)
        return map(self._prepared, pictures_of("", [array_stack(array, None, "QCYX")], scaling))

    def _holds_model_inputs(self, batch: np.ndarray) -> bool:
        """Whitened patches have a mean of 0, so a batch without a negative pixel is raw."""
        if self.preparation.whitening is not None:
            return not (np.nanmin(batch, initial=0) == 0 < np.nanmax(batch, initial=0))
        return self.preparation.kind != "images"

    def _as_it_is(self, name: str, pixels: np.ndarray) -> Prepared:
        x = torch.tensor(np.ascontiguousarray(pixels[None]), dtype=torch.float32)
        if not x.isfinite().all():
            return self._refused(name, NOT_FINITE)
        return Prepared(name, conform(for_channels(x[0], self.shape[0])[None], self.shape))

    def _array(self, name: str, array: Any, may_be_prepared: bool = False) -> Iterator[Prepared]:
        if self.preparation.kind == "vectors":
            return self._vectors(name, array)
        if isinstance(array, LazyImages) or (not name and getattr(array, "shape", ())[1:] == self.shape and len(array)):
            chunks = batches(array, 1) if isinstance(array, LazyImages) else [array]
            items = (item for chunk in chunks for item in self._batch(chunk, may_be_prepared))
            return (item._replace(path=f"[{row}]") for row, item in enumerate(items))
        return map(self._prepared, pictures_of(name, _stacks(array, self.shape[0]), self._scaling()))

    def _file(self, file: str) -> Iterator[Prepared]:
        """Its pictures or vectors, each with its covariates if an archive has some."""
        try:
            if self.preparation.kind == "vectors":
                ignore = self.source.ignore if self.source else ()
                width = None if self.schema.columns else self.shape[0]
                tables = read_tables(file, ignore, width, self.schema.class_covariates)
                for key, (values, known, _) in tables.items():
                    yield from self._vectors(
                        f"{file}[{key}]" if len(tables) > 1 else file, values, known.get("covariates")
                    )
                return
            for part in parts_of(file):
                items = map(self._prepared, part.read(self._scaling(), self.shape[0]))
                given = part.annotations.get("covariates")
                yield from items if given is None else _with_covariates(items, self.schema.covariates_of(given))
        except EavaeError as refusal:
            yield self._refused(file, str(refusal))

    def _vectors(self, name: str, values: Any, covariates: Any = None) -> Iterator[Prepared]:
        """One for each row of (N, D), or for a lone vector (D,). They are taken as they are, and NaN is missing."""
        vectors, index = self.schema.values_of(values), None
        if is_table(values):
            values = as_frame(values)
            covariates = values if self.schema.covariates else None
            index = values.index
        if vectors.shape[-1:] != self.shape or len(vectors.shape) > 2 or not len(vectors):
            raise UsageError(f"The run takes vectors (N, {self.shape[0]}), and these are {tuple(vectors.shape)}.")
        is_alone = len(vectors.shape) == 1
        coded = None if covariates is None else self.schema.covariates_of(covariates)
        chunks = [vectors[:][None]] if is_alone else batches(vectors, chunk_size(self.shape[0]))
        for row, x in enumerate(x for chunk in chunks for x in chunk.detach().cpu().float().split(1)):
            item = Prepared(name if is_alone else f"{name}[{row}]", x)
            if x.isinf().any() or x.isnan().all():
                item = self._refused(item.path, "It has an infinite value, or no value at all.")
            yield item._replace(
                covariates=None if coded is None else coded[row : row + 1], index=None if index is None else index[row]
            )

    def _scaling(self) -> Scaling:
        """A user's tensors were never checked against a range, so neither are the floats that follow them."""
        usual = self.source.scaling if self.source else Scaling(out_of_range="keep")
        if self.intensity_range:
            usual = Scaling(self.intensity_range, usual.out_of_range if self.source else "refuse", usual.from_bits)
        return usual._replace(out_of_range=self.out_of_range or usual.out_of_range)

    def _prepared(self, picture: Picture) -> Prepared:
        try:
            if self.check_picture and picture.frame:
                self.check_picture(picture)
            if picture.frame and self._is_in_training_units(picture.frame):
                return self._as_it_is(picture.name, picture.frame.pixels)
            if picture.pixels is None:
                raise EavaeError(picture.error)
            x = self.preparation.apply(picture.pixels, self.shape)
        except EavaeError as refusal:
            return self._refused(picture.name, str(refusal))
        if self.preparation.kind == "patches" and self.preparation.whitening is None:
            warn("The run's patches came whitened, and it does not know how. Scores of raw pictures mean little.")
        return Prepared(picture.name, x, picture=for_channels(picture.pixels, self.shape[0]))

    def _is_in_training_units(self, frame: Frame) -> bool:
        """Floats for a run on a user's tensors are like those tensors, unless they could as well be a picture."""
        if self.preparation.kind != "unscaled" or self.intensity_range or frame.pixels.dtype.kind != "f":
            return False
        if frame.pixels.min() >= 0 and 0 < frame.pixels.max() <= 1 and self.preparation.levels:
            black, white = self.preparation.levels
            raise EavaeError(
                f"Its floats could be a picture from 0 to 1, or like the training tensors, from {black:g} to "
                f"{white:g}. Say which with --intensity-range."
            )
        return True

    def _refused(self, name: str, reason: str) -> Prepared:
        return Prepared(name, torch.empty(0, *self.shape, dtype=torch.float32), reason)


def stack_of(picture: Any, channels: int | None = None) -> Stack:
    """An array, a tensor or a Pillow image as frames in its own units."""
    if isinstance(picture, Image.Image):
        return Stack(image_layout(picture), reading()(lambda _: image_frame(picture)))
    return array_stack(_as_array(picture), channels)


def _with_covariates(items: Iterable[Prepared], covariates: Tensor) -> Iterator[Prepared]:
    for item, row in zip_longest(items, covariates.detach().cpu().split(1)):
        if item is None or row is None:
            raise UsageError(f"The covariates need one row for each input, and their {len(covariates)} do not match.")
        yield item._replace(covariates=row)


def _as_array(images: Any) -> np.ndarray:
    if np.ma.is_masked(images):
        return images.astype("f4").filled(np.nan)
    if not isinstance(images, Tensor):
        return np.asarray(images)
    return (images.float() if images.dtype == torch.bfloat16 else images).detach().cpu().numpy()


def _stacks(picture: Any, channels: int) -> Iterator[Stack]:
    with reading():
        yield stack_of(picture, channels)
