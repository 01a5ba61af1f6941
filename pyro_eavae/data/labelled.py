"""Small labelled images: MNIST and its relatives, MedMNIST, and any file in MedMNIST's layout."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.data.arrays import channels_last, read_archive
from pyro_eavae.data.dataset import SPLITS, Data, Source, shuffled_rows
from pyro_eavae.data.download import download
from pyro_eavae.data.images import batches
from pyro_eavae.data.intensity import to_unit_range
from pyro_eavae.data.preparation import conform
from pyro_eavae.errors import EavaeError, UsageError

MEDMNIST = tuple(
    f"{organ}mnist"
    for organ in (
        *("path", "chest", "derma", "oct", "pneumonia", "retina"),
        *("breast", "blood", "tissue", "organa", "organc", "organs"),
    )
)
IDX_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
SIZE_LIMIT = 8 * 2**30


def default_size(side: float) -> int:
    """Keep the images' own detail up to 64 pixels."""
    return int(np.clip(side, 32, 64))


def torchvision_set(class_name: str, source: Source) -> Data:
    import torchvision.datasets  # slow to import, and most runs do not need it

    dataset = getattr(torchvision.datasets, class_name)
    files = [Path(source.root, class_name, "raw", name) for name in IDX_FILES]
    if missing := [file for file in files if not file.is_file()]:
        download(lambda folder: dataset(folder, download=True), missing, f"{dataset.mirrors[-1]} (unzipped)")
    arrays = []
    for file in files:
        try:
            arrays.append(torchvision.datasets.mnist.read_sn3_pascalvincent_tensor(str(file)).numpy())
        except (RuntimeError, AssertionError, ValueError):
            raise EavaeError(f"{file} is cut off or damaged. Delete it to download it again.") from None
    images, labels, test_images, test_labels = arrays
    train, val = np.split(shuffled_rows(len(images)).numpy(), [len(images) * 4 // 5])
    return _data(source, "mnist", [images[train], images[val], test_images], [labels[train], labels[val], test_labels])


def medmnist_set(name: str, source: Source) -> Data:
    file = Path(source.substitute or Path(source.root, f"{name}.npz"))
    if not file.is_file() and not source.substitute:
        from medmnist import INFO  # importing medmnist creates ~/.medmnist, so only when it must
        from torchvision.datasets.utils import download_url

        url, md5 = INFO[name]["url"], INFO[name]["MD5"]
        download(lambda folder: download_url(url, folder, file.name, md5), [file], url)
    return medmnist_layout(file, source)


def medmnist_layout(file: Path, source: Source) -> Data:
    arrays = read_archive(file)
    if missing := [f"{split}_images" for split in SPLITS if f"{split}_images" not in arrays]:
        raise EavaeError(f"{file} is not in MedMNIST's layout: it lacks {', '.join(missing)}.")
    images = [arrays[f"{split}_images"] for split in SPLITS]
    labels = [arrays.get(f"{split}_labels", np.empty(0)) for split in SPLITS]
    return _data(source, "chestmnist", images, labels)


def _data(source: Source, like: str, images: list[np.ndarray], labels: list[np.ndarray]) -> Data:
    images = [channels_last(array) for array in images]
    if not all(len(array) for array in images):
        raise EavaeError(f"{source.name} has an empty split. Training, validation and test each need images.")
    size = source.size or default_size(max(images[0].shape[1:3]))
    colour = images[0].shape[3] >= 3 if source.colour is None else source.colour
    shape = (3 if colour else 1, size, size)
    if sum(map(len, images)) * np.prod(shape) * 4 > SIZE_LIMIT:
        raise UsageError(f"At {size}×{size} this set passes the limit of {SIZE_LIMIT >> 30} GiB. Lower --size.")
    train, val, test = (_prepared(array, shape, source) for array in images)
    # One class per image; ChestMNIST's 14 findings per image are no classes.
    has_classes = all(classes.size == len(array) for classes, array in zip(labels, images))
    if not has_classes:
        return Data(train, val, test, like=like)
    numbers = np.unique(np.concatenate([classes.ravel() for classes in labels]), return_inverse=True)[1]
    by_split = torch.from_numpy(numbers).split(list(map(len, images)))
    return Data(train, val, test, like=like, labels=dict(zip(SPLITS, by_split)))


def _prepared(images: np.ndarray, shape: tuple[int, int, int], source: Source) -> Tensor:
    prepared = torch.empty(len(images), *shape)
    for target, pixels in zip(batches(prepared, 2048), np.split(images, range(2048, len(images), 2048))):
        target.copy_(conform(to_unit_range(pixels, source.intensity_range), shape))
    return prepared
