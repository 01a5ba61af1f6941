"""Contrast-augmented sets: c · (x − ½) + noise, ten draws per image, made a batch at a time."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from pyro_eavae.data.dataset import SPLITS, Data
from pyro_eavae.data.images import LazyImages
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.errors import UsageError

DRAWS = 10
NOISE_POOL = 2**22


class ContrastAugmented(LazyImages):
    """Row i is a draw of base image i mod N, and is the same in any batch.

    Its noise is a window into one seeded pool, which needs no generator per image and so is quick on any device.
    """

    def __init__(self, base: Tensor, sigma: float, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.base, self.shape = base, torch.Size((DRAWS * len(base), *base.shape[1:]))
        self.factors = torch.randn(len(self), generator=generator, dtype=torch.float32).exp()
        self.pool = sigma * torch.randn(NOISE_POOL + base[0].numel(), generator=generator, dtype=torch.float32)
        self.offsets = torch.randint(NOISE_POOL, (len(self),), generator=generator)

    def take(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.base.device)
        clean = self.base[rows % len(self.base)] - 0.5
        noise = self.pool.unfold(0, self.base[0].numel(), 1)[self.offsets[rows]]
        return self.factors[rows, None, None, None] * clean + noise.reshape(clean.shape)

    def to(self, device: torch.device) -> "ContrastAugmented":
        moved = copy.copy(self)
        moved.device = device
        vars(moved).update({name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)})
        return moved


def contrast_augmented(data: Data, like: str, sigma: float) -> Data:
    if isinstance(data.train, LazyImages):
        raise UsageError(f"At this size {like} does not fit in memory. Lower --size.")
    train, val, test = (ContrastAugmented(getattr(data, split), sigma, seed) for seed, split in enumerate(SPLITS))
    labels = {split: classes.repeat(DRAWS) for split, classes in data.labels.items()}
    return replace(data, train=train, val=val, test=test, preparation=Preparation("contrast"), like=like, labels=labels)
