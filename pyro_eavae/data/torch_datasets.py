"""A `torch.utils.data.Dataset` as a set of images or vectors, read a batch at a time."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from pyro_eavae.batching import LazyImages
from pyro_eavae.data.preparation import Scaling
from pyro_eavae.errors import UsageError

IMAGE_KEYS = ("image", "img", "pixel_values", "x")
MOST_CHANNELS = 4  # of an image that is taken to have its channels last


class DatasetImages(LazyImages):
    """An item is an image, a tuple that starts with one, or a dict that has one under `image`.

    An image is (C, H, W) or (H, W), in floats or bytes, or is Pillow's. A vector is (D,).
    Floats and counts are taken as they are.
    """

    def __init__(self, dataset: Dataset) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not len(dataset):
            raise UsageError("The Dataset must have a length above 0, and take an index, since training shuffles it.")
        self.dataset: Any = dataset
        self.shape = torch.Size((len(dataset), *_image(dataset[0]).shape))
        has_channels_last = len(self.shape) == 4 and self.shape[3] <= MOST_CHANNELS < self.shape[1]
        if len(self.shape) not in (2, 4) or has_channels_last:
            raise UsageError(
                f"The Dataset's items must be (C, H, W), (H, W) or (D,), and its first is {tuple(self.shape[1:])}."
            )

    def take(self, rows: Tensor) -> Tensor:
        batch = torch.empty(len(rows), *self.shape[1:], dtype=torch.float32)
        for target, number in zip(batch, rows.tolist()):
            if (image := _image(self.dataset[number])).shape != target.shape:
                raise UsageError(
                    f"Item {number} of the Dataset is {tuple(image.shape)}, and the first is {tuple(target.shape)}. "
                    "Give it a transform that resizes."
                )
            target.copy_(image)
        return batch


def _image(item: Any) -> Tensor:
    if isinstance(item, Mapping):
        item = next((item[key] for key in IMAGE_KEYS if key in item), item)
    if isinstance(item, tuple | list):
        item = item[0]
    if not isinstance(item, Tensor | np.ndarray):
        return _pillow_image(item)
    image = item.detach() if isinstance(item, Tensor) else torch.from_numpy(item.copy())
    if image.ndim == 1:
        return image
    if image.dtype == torch.uint8:
        image = image / 255
    elif not image.is_floating_point():
        raise UsageError(f"The Dataset's images hold {image.dtype}. Scale the pixels to floats from 0 to 1.")
    return image[None] if image.ndim == 2 else image


def _pillow_image(item: Any) -> Tensor:
    # A Dataset of tensors needs no file format.
    from PIL import Image

    from pyro_eavae.data.formats.pillow import image_frame
    from pyro_eavae.data.pictures import to_unit_range

    if not isinstance(item, Image.Image):
        raise UsageError(
            f"An item of the Dataset must be an image or a vector, or start with one. This is {item!r:.60}."
        )
    return to_unit_range(image_frame(item), Scaling())
