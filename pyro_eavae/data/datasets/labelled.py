"""Small labelled images: MNIST and its relatives, MedMNIST, and any file in MedMNIST's layout.

Their contrast-augmented forms are c · (x − ½) + noise, with ten draws of each image, made a batch at a time.
"""

import http.client
import math
import socket
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.batching import LazyImages, batches, chunk_size
from pyro_eavae.data import splits
from pyro_eavae.data.dataset import MEDMNIST, Data, MissingData, Source, class_numbers, shuffled_rows
from pyro_eavae.data.formats.arrays import ROLES, archive_shapes, array_layout, map_archive, read_archive
from pyro_eavae.data.formats.frames import Frame
from pyro_eavae.data.pictures import to_unit_range
from pyro_eavae.data.preparation import Preparation, Shape, check_channels, conform, default_size
from pyro_eavae.data.splits import SPLITS, ResumeState, SplitRecord, find_recorded, fingerprint, without_split
from pyro_eavae.errors import EavaeError, UsageError, warn

IDX_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
NATIVE_SIZES = (64, 128, 224)  # besides 28
TIMEOUT_SECONDS = 30
IN_MEMORY_LIMIT = 8 * 2**30
SCALED_TOGETHER = 2048
DRAWS, NOISE_POOL = 10, 2**22

Arrays = list[np.ndarray]  # one for each split


class ConvertedImages(LazyImages):
    """Some rows of a stored array (N, C, H, W), scaled and resized as they are asked for."""

    def __init__(self, stored: np.ndarray, rows: np.ndarray, shape: Shape, source: Source) -> None:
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


class ContrastAugmented(LazyImages):
    """Row i is a draw of base image i mod N, and is the same in any batch.

    Its noise is a window into one seeded pool, which needs no generator per image.
    """

    def __init__(self, base: Tensor, sigma: float, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.base, self.shape = base, torch.Size((DRAWS * len(base), *base.shape[1:]))
        self.factors = torch.randn(len(self), generator=generator, dtype=torch.float32).exp()
        self.pool = sigma * torch.randn(NOISE_POOL + base[0].numel(), generator=generator, dtype=torch.float32)
        self.offsets = torch.randint(NOISE_POOL, (len(self),), generator=generator)

    def take(self, rows: Tensor) -> Tensor:
        rows = rows.cpu()
        clean = self.base[rows % len(self.base)] - 0.5
        noise = self.pool.unfold(0, self.base[0].numel(), 1)[self.offsets[rows]]
        return self.factors[rows, None, None, None] * clean + noise.reshape(clean.shape)


def contrast_augmented(data: Data, like: str, sigma: float) -> Data:
    if isinstance(data.train, LazyImages):
        raise UsageError(f"At this size {like} does not fit in memory. Lower --size.")
    labels = {split: classes.repeat(DRAWS) for split, classes in data.labels.items()}
    drawn: dict = {split: ContrastAugmented(getattr(data, split), sigma, seed) for seed, split in enumerate(SPLITS)}
    return replace(data, **drawn, preparation=Preparation("contrast"), like=like, labels=labels, pictures={})


def torchvision_set(class_name: str, source: Source) -> Data:
    import torchvision.datasets  # slow to import, and most runs do not need it

    dataset = getattr(torchvision.datasets, class_name)
    files = [Path(source.root, class_name, "raw", name) for name in IDX_FILES]
    if missing := [file for file in files if not file.is_file()]:
        _download(lambda folder: dataset(folder, download=True), missing, f"{dataset.mirrors[0]} (unzipped)")
    arrays = []
    for file in files:
        try:
            arrays.append(torchvision.datasets.mnist.read_sn3_pascalvincent_tensor(str(file)).numpy())
        except (RuntimeError, AssertionError, ValueError):
            raise EavaeError(f"{file} is cut off or damaged. Delete it to download it again.") from None
    images, labels, test_images, test_labels = arrays
    train, val = np.split(shuffled_rows(len(images)).numpy(), [len(images) * 4 // 5])
    stored = [images[:, None], images[:, None], test_images[:, None]]
    data = _data(source, "mnist", stored, [labels, labels, test_labels], [train, val, np.arange(len(test_images))])
    return replace(data, class_names=tuple(dataset.classes[int(number)] for number in data.class_names))


def medmnist_set(name: str, source: Source, resume: ResumeState) -> Data:
    if source.substitute:
        return medmnist_layout(Path(source.substitute), source, resume)
    is_native = source.size in NATIVE_SIZES
    suffix = f"_{source.size}" if is_native else ""
    file = Path(source.root, f"{name}{suffix}.npz")
    if not file.is_file():
        from medmnist import INFO  # importing medmnist creates ~/.medmnist, so only when it must
        from torchvision.datasets.utils import download_url

        url, md5 = INFO[name][f"url{suffix}"], INFO[name][f"MD5{suffix}"]
        _download(lambda folder: download_url(url, folder, file.name, md5), [file], url)
    if not is_native and not resume.is_reload and (source.size or 0) > default_size(28):
        warn(f"--size {source.size} enlarges {name}'s 28×28 images. It has more detail at sizes 64, 128 and 224.")
    return medmnist_layout(file, source, resume, is_large=is_native)


def has_medmnist_layout(path: Path) -> bool:
    """It has images for each split, and no covariates or groups."""
    keys = archive_shapes(path) if path.suffix.lower() == ".npz" and path.is_file() else {}
    roles = {ROLES.get(without_split(key)) for key in keys}
    return all(f"{split}_images" in keys for split in SPLITS) and roles.isdisjoint({"covariates", "groups"})


def medmnist_layout(file: Path, source: Source, resume: ResumeState, is_large: bool = False) -> Data:
    """A published set keeps its splits to the last image, so that results on it can be compared."""
    arrays = map_archive(file) if is_large else read_archive(file)
    if missing := [f"{split}_images" for split in SPLITS if f"{split}_images" not in arrays]:
        raise EavaeError(f"{file} is not in MedMNIST's layout: it lacks {', '.join(missing)}.")
    stored = [_channels_first(arrays[f"{split}_images"], file) for split in SPLITS]
    labels = [arrays.get(f"{split}_labels", np.empty(0)) for split in SPLITS]
    stated = [split for split, images in zip(SPLITS, stored) for _ in images]
    record = SplitRecord([fingerprint(image) for images in stored for image in images], stated, resume.known())
    rows = list(range(len(stated)))
    if resume.is_reload and resume.split_record:
        rows, _ = find_recorded(_tied_to_splits(resume.split_record), _tied_to_splits(record).fingerprints, str(file))
        record = replace(record, earlier=resume.split_record.earlier)
    elif resume.split_record or not (source.name in MEDMNIST or resume.is_reload):
        rows, _ = splits.without_held_out_copies(record)
    record = record.select(rows)
    starts = np.cumsum([0, *map(len, stored)])
    by_split = [np.array(rows)[record.rows_of(split)] - start for split, start in zip(SPLITS, starts)]
    return replace(_data(source, "chestmnist", stored, labels, by_split), split_record=record)


def _tied_to_splits(record: SplitRecord) -> SplitRecord:
    """With these fingerprints, an image that has moved to another of the file's splits counts as gone."""
    tied = [picture + SPLITS.index(split) for picture, split in zip(record.fingerprints, record.splits)]
    return replace(record, fingerprints=tied)


def _download(fetch: Callable[[Path], object], files: list[Path], origin: str) -> None:
    """Have `fetch` fill a scratch folder, then move `files` into place: a broken download leaves nothing behind."""
    folder = files[0].parent
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # torchvision sets none
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
            fetch(Path(scratch))
            for file in files:
                next(Path(scratch).rglob(file.name)).replace(file)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        names = ", ".join(file.name for file in files)
        reason = " ".join(str(error).split())
        raise MissingData(
            f"Could not download into {folder} ({reason}). Put {names} there, from {origin}, or give another "
            "--data-root."
        ) from None
    finally:
        socket.setdefaulttimeout(usual_timeout)


def _channels_first(images: np.ndarray, file: Path) -> np.ndarray:
    if not images.ndim or not len(images):
        raise EavaeError(f"{file} has an empty split. Training, validation and test each need images.")
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif":
        raise EavaeError(f"{file} holds {images.dtype} of shape {images.shape}, which is no stack of pictures.")
    images = images[..., None] if images.ndim == 3 else images
    return np.moveaxis(images, array_layout(images.shape).axes.index("C"), 1)


def _data(source: Source, like: str, stored: Arrays, labels: Arrays, rows: Arrays) -> Data:
    size = source.size or default_size(max(stored[0].shape[2:]))
    channels = {None: stored[0].shape[1], True: 3, False: 1}[source.colour]
    converted, numbers, pictures = [], dict[str, Any](), dict[str, Any]()
    for split, images, classes, chosen in zip(SPLITS, stored, labels, rows):
        check_channels(images.shape[1], channels)
        converted.append(ConvertedImages(images, chosen, (channels, size, size), source))
        if classes.size == len(images):  # ChestMNIST's 14 findings for each image are no classes
            numbers[split] = classes.ravel()[chosen]
        if max(stored[0].shape[2:]) > size:
            originals = ConvertedImages(images, chosen, (channels, *images.shape[2:]), source)
            pictures[split] = [partial(getitem, originals, row) for row in range(len(chosen))]
    fits = sum(math.prod(images.shape) for images in converted) * 4 <= IN_MEMORY_LIMIT
    train, val, test = (images.in_memory() if fits else images for images in converted)
    numbers, names = class_numbers(numbers) if len(numbers) == len(SPLITS) else ({}, ())
    return Data(train, val, test, like=like, labels=numbers, class_names=names, pictures=pictures, source=source)
