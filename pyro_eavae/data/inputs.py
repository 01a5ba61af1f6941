"""Paths, arrays or Pillow's images, as a stream of inputs that are prepared the way a run's training images were."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from pyro_eavae.data.arrays import array_layout, array_stack
from pyro_eavae.data.dataset import Source
from pyro_eavae.data.everyday import image_frame, image_layout
from pyro_eavae.data.files import Picture, explained, pictures_of, read_file
from pyro_eavae.data.finding import find_files
from pyro_eavae.data.frames import Layout, Stack
from pyro_eavae.data.images import LazyImages
from pyro_eavae.data.intensity import NOT_FINITE, OutOfRange, Range, Scaling
from pyro_eavae.data.preparation import Preparation, check_channels, conform, cut
from pyro_eavae.data.torch_datasets import DatasetImages
from pyro_eavae.errors import EavaeError, UsageError, warn

One = str | Path | np.ndarray | Tensor | Image.Image
Inputs = One | Iterable[One] | Dataset | LazyImages


class Prepared(NamedTuple):
    """`x` is (K, C, H, W): one image, the patches of one picture, or nothing where there is an `error`.

    `size` is the picture's own (height, width). It is None for a tensor that was a model input already.
    """

    path: str
    x: Tensor
    error: str = ""
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class Preparer:
    """A run's way from pictures to model inputs of `shape`, with the options of one call. None means as in training."""

    preparation: Preparation
    shape: tuple[int, int, int]
    source: Source | None
    intensity_range: Range | None = None
    out_of_range: OutOfRange | None = None
    only_cuts: bool = False

    def __post_init__(self) -> None:
        Source.checked(name="", intensity_range=self.intensity_range, out_of_range=self.out_of_range)

    def stream(self, inputs: Inputs, may_be_prepared: bool = True) -> Iterator[Prepared]:
        """If they `may_be_prepared`, a batch of floats in the model's shape is taken for model inputs."""
        if isinstance(inputs, Dataset):
            inputs = DatasetImages(inputs)
        if isinstance(inputs, LazyImages):
            return chain.from_iterable(
                self._batch(inputs[row : row + 1], may_be_prepared, row) for row in range(len(inputs))
            )
        if isinstance(inputs, np.ndarray | Tensor) and tuple(inputs.shape[1:]) == self.shape and len(inputs):
            return self._batch(inputs, may_be_prepared)
        return map(self._prepared, self._pictures(inputs))

    def joined(self, pictures: Inputs) -> Tensor:
        """Raw pictures as one batch of model inputs. A picture that cannot be used is an error."""
        parts = []
        for item in self.stream(pictures, may_be_prepared=False):
            if item.error:
                raise EavaeError(f"{item.path or 'The picture'}: {item.error}")
            parts.append(item.x)
        return torch.cat(parts)

    def raw_patches(self, pictures: Inputs) -> Tensor:
        """The patches of `joined`, as they were before whitening."""
        return replace(self, only_cuts=True).joined(pictures)

    def _batch(self, batch: np.ndarray | Tensor, may_be_prepared: bool, first: int = 0) -> Iterator[Prepared]:
        array, scaling = as_array(batch), self._scaling()
        if may_be_prepared and array.dtype.kind == "f" and not self.intensity_range:
            if array.shape[1:] == self.shape and self._holds_model_inputs(array):
                for row, x in enumerate(array, first):
                    yield self._as_it_is(f"[{row}]", x)
                return
            if isinstance(batch, Tensor):  # such as the run's own images, which its stored range has scaled already
                scaling = scaling._replace(stated=None)
        pictures = pictures_of("", [array_stack(array, Layout(array.shape, "QCYX"))], scaling)
        for row, picture in enumerate(pictures, first):
            yield self._prepared(picture._replace(name=f"[{row}]"))

    def _holds_model_inputs(self, batch: np.ndarray) -> bool:
        """Whitened patches have a mean of 0, so a batch without a negative pixel is raw."""
        if self.preparation.whitening is not None:
            return not (np.nanmin(batch, initial=0) == 0 < np.nanmax(batch, initial=0))
        return self.preparation.kind != "images"

    def _as_it_is(self, name: str, pixels: np.ndarray) -> Prepared:
        x = torch.tensor(np.ascontiguousarray(pixels[None]), dtype=torch.float32)
        return Prepared(name, conform(x, self.shape)) if x.isfinite().all() else self._refused(name, NOT_FINITE)

    def _pictures(self, inputs: Inputs) -> Iterator[Picture]:
        scaling, channels = self._scaling(), self.shape[0]
        if isinstance(inputs, np.ndarray | Tensor | Image.Image):
            yield from pictures_of("", _stacks(inputs, channels), scaling)
            return
        if not isinstance(inputs, Iterable | os.PathLike):
            raise UsageError(f"Give files, folders, arrays or Pillow images. This is {inputs!r:.60}.")
        items: list[Any] = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        if not items:
            raise EavaeError("No images were given.")
        if all(isinstance(item, str | os.PathLike) for item in items):
            items = find_files(items)
        for number, item in enumerate(items):
            if isinstance(item, str | os.PathLike):
                yield from read_file(os.fspath(item), scaling, channels)
            else:
                yield from pictures_of(f"[{number}]", _stacks(item, channels), scaling)

    def _scaling(self) -> Scaling:
        """A user's tensors were never checked against a range, so neither are the floats that follow them."""
        usual = self.source.scaling if self.source else Scaling(out_of_range="keep")
        if self.intensity_range:
            low, high = self.intensity_range
            usual = Scaling((low, high), usual.out_of_range if self.source else "refuse", usual.only_from_16_bits)
        return usual._replace(out_of_range=self.out_of_range or usual.out_of_range)

    def _prepared(self, picture: Picture) -> Prepared:
        try:
            if self._is_in_training_units(picture):
                assert picture.frame
                check_channels(len(picture.frame.pixels), self.shape[0])
                return self._as_it_is(picture.name, picture.frame.pixels)
            if picture.pixels is None:
                raise EavaeError(picture.error)
            x = (cut if self.only_cuts else self.preparation.apply)(picture.pixels, self.shape)
        except EavaeError as refusal:
            return self._refused(picture.name, str(refusal))
        if doubt := self._doubt():
            warn(doubt)
        return Prepared(picture.name, x, size=(picture.pixels.shape[1], picture.pixels.shape[2]))

    def _is_in_training_units(self, picture: Picture) -> bool:
        """Floats for a run on a user's tensors are like those tensors, unless they could as well be a picture."""
        frame = picture.frame
        if self.preparation.kind != "own" or self.intensity_range or not frame or frame.pixels.dtype.kind != "f":
            return False
        if frame.pixels.min() >= 0 and 0 < frame.pixels.max() <= 1 and self.preparation.levels:
            black, white = self.preparation.levels
            raise EavaeError(
                f"Its floats could be a picture from 0 to 1, or like the training tensors, from {black:g} to "
                f"{white:g}. Say which with --intensity-range."
            )
        return True

    def _doubt(self) -> str:
        """What is not known about the way from a raw picture to this run's inputs."""
        preparation = self.preparation
        if preparation.kind == "patches" and preparation.whitening is None:
            return "The run's patches came whitened, and it does not know how. Scores of raw pictures mean little."
        if preparation.is_guessed or (preparation.kind == "contrast" and self.source is None):
            black, white = preparation.black_and_white()
            return (
                f"The run was trained on tensors, whose black is taken to be {black:g} and white {white:g}. To say "
                "so, or otherwise, train on Data(..., pixel_range=(black, white))."
            )
        return ""

    def _refused(self, name: str, reason: str) -> Prepared:
        return Prepared(name, torch.empty(0, *self.shape, dtype=torch.float32), reason)


def stack_of(picture: Any, channels: int | None = None) -> Stack:
    """An array, a tensor or a Pillow image as frames in its own units."""
    if isinstance(picture, Image.Image):
        return Stack(image_layout(picture), explained()(lambda _: image_frame(picture)))
    array = as_array(picture)
    return array_stack(array, array_layout(array.shape, channels))


def as_array(images: Any) -> np.ndarray:
    if not isinstance(images, Tensor):
        return np.asarray(images)
    return (images.float() if images.dtype == torch.bfloat16 else images).detach().cpu().numpy()


def _stacks(picture: Any, channels: int) -> Iterator[Stack]:
    with explained():
        yield stack_of(picture, channels)
