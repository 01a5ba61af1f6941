"""Small labelled images: MNIST and its relatives, MedMNIST, and any file in MedMNIST's layout."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.chunks import chunk_size
from pyro_eavae.data.arrays import array_layout, map_archive, read_archive
from pyro_eavae.data.dataset import Data, Source, class_numbers, shuffled_rows
from pyro_eavae.data.download import download
from pyro_eavae.data.frames import Frame
from pyro_eavae.data.images import LazyImages, batches
from pyro_eavae.data.intensity import to_unit_range
from pyro_eavae.data.ledger import SPLITS, Ledger, Past, fingerprint, follow, without_leaks
from pyro_eavae.data.preparation import check_channels, conform
from pyro_eavae.errors import EavaeError, warn

IDX_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
NATIVE_SIZES = (64, 128, 224)  # besides 28
SMALLEST_DEFAULT, LARGEST_DEFAULT = 32, 64
IN_MEMORY_LIMIT = 8 * 2**30
SCALED_TOGETHER = 2048


class ConvertedImages(LazyImages):
    """Some rows of a stored array (N, C, H, W), scaled and resized as they are asked for."""

    def __init__(self, stored: np.ndarray, rows: np.ndarray, shape: tuple[int, int, int], source: Source) -> None:
        self.stored, self.rows, self.source, self.shape = stored, rows, source, torch.Size((len(rows), *shape))

    def take(self, rows: Tensor) -> Tensor:
        pixels = self.stored[self.rows[rows.cpu().numpy()]]
        return conform(to_unit_range(Frame.of(pixels), self.source.scaling), self.shape[1:])

    def in_memory(self) -> Tensor:
        images = torch.empty(self.shape, dtype=torch.float32)
        size = chunk_size(self.stored[0].size, SCALED_TOGETHER)
        for target, batch in zip(batches(images, size), batches(self, size)):
            target.copy_(batch)
        return images


def default_size(side: float) -> int:
    """Keep the images' own detail up to 64 pixels."""
    return int(np.clip(side, SMALLEST_DEFAULT, LARGEST_DEFAULT))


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
    stored = [images[:, None], images[:, None], test_images[:, None]]
    return _data(source, "mnist", stored, [labels, labels, test_labels], [train, val, np.arange(len(test_images))])


def medmnist_set(name: str, source: Source, past: Past) -> Data:
    if source.substitute:
        return medmnist_layout(Path(source.substitute), source, past, is_published=True)
    is_native = source.size in NATIVE_SIZES and source.rules > 1
    suffix = f"_{source.size}" if is_native else ""
    file = Path(source.root, f"{name}{suffix}.npz")
    if not file.is_file():
        from medmnist import INFO  # importing medmnist creates ~/.medmnist, so only when it must
        from torchvision.datasets.utils import download_url

        url, md5 = INFO[name][f"url{suffix}"], INFO[name][f"MD5{suffix}"]
        download(lambda folder: download_url(url, folder, file.name, md5), [file], url)
    if not is_native and not past.is_reload and (source.size or 0) > SMALLEST_DEFAULT:
        warn(f"--size {source.size} enlarges {name}'s 28×28 images. It has more detail at sizes 64, 128 and 224.")
    return medmnist_layout(file, source, past, is_published=True, is_large=is_native)


def medmnist_layout(file: Path, source: Source, past: Past, is_published: bool = False, is_large: bool = False) -> Data:
    """A published set keeps its splits to the last image, so that results on it can be compared."""
    arrays = map_archive(file) if is_large else read_archive(file)
    if missing := [f"{split}_images" for split in SPLITS if f"{split}_images" not in arrays]:
        raise EavaeError(f"{file} is not in MedMNIST's layout: it lacks {', '.join(missing)}.")
    stored = [_channels_first(arrays[f"{split}_images"], file) for split in SPLITS]
    labels = [arrays.get(f"{split}_labels", np.empty(0)) for split in SPLITS]
    places = [split for split, images in zip(SPLITS, stored) for _ in images]
    ledger = Ledger([fingerprint(image) for images in stored for image in images], places, past.known())
    if past.is_reload and past.ledger:
        rows, ledger = _recorded_rows(past.ledger, ledger, file)
    else:
        keeps_all = (is_published or source.rules == 1) and not past.ledger
        rows = list(range(len(places))) if keeps_all else without_leaks(ledger)
        ledger = ledger.select(rows)
    starts = np.cumsum([0, *map(len, stored)])
    by_split = [np.array(rows)[np.array(ledger.places) == split] - start for split, start in zip(SPLITS, starts)]
    return _data(source, "chestmnist", stored, labels, by_split, ledger)


def _recorded_rows(recorded: Ledger, now: Ledger, file: Path) -> tuple[list[int], Ledger]:
    """An image that has moved to another of the file's splits counts as gone."""
    _, found = follow(recorded, now.fingerprints, str(file))
    if found.has_same_pictures(now):
        return list(range(len(now.places))), found
    row_of = {entry: row for row, entry in enumerate(zip(now.fingerprints, now.places))}
    entries = list(zip(found.fingerprints, found.places))
    kept = [number for number, entry in enumerate(entries) if entry in row_of]
    if len(kept) < len(entries):
        warn(
            f"{file} has changed since training: {len(entries) - len(kept):,} images changed splits, and are left out."
        )
    return [row_of[entries[number]] for number in kept], found.select(kept)


def _channels_first(images: np.ndarray, file: Path) -> np.ndarray:
    if not images.ndim or not len(images):
        raise EavaeError(f"{file} has an empty split. Training, validation and test each need images.")
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif":
        raise EavaeError(f"{file} holds {images.dtype} of shape {images.shape}, which is no stack of pictures.")
    images = images[..., None] if images.ndim == 3 else images
    return np.moveaxis(images, array_layout(images.shape).axes.index("C"), 1)


def _data(
    source: Source,
    like: str,
    stored: list[np.ndarray],
    labels: list[np.ndarray],
    rows: list[np.ndarray],
    ledger: Ledger | None = None,
) -> Data:
    size = source.size or default_size(max(stored[0].shape[2:]))
    channels = {None: stored[0].shape[1], True: 3, False: 1}[source.colour]
    for images in stored:
        check_channels(images.shape[1], channels)
    shape = (channels, size, size)
    lazy = [ConvertedImages(images, own, shape, source) for images, own in zip(stored, rows)]
    fits = sum(map(len, rows)) * math.prod(shape) * 4 <= IN_MEMORY_LIMIT
    train, val, test = (images.in_memory() if fits else images for images in lazy)
    # One class per image; ChestMNIST's 14 findings per image are no classes.
    has_classes = all(classes.size == len(images) for classes, images in zip(labels, stored))
    numbers = class_numbers([each.ravel()[own] for each, own in zip(labels, rows)], fewest=1) if has_classes else {}
    return Data(train, val, test, like=like, labels=numbers, source=source, ledger=ledger)
