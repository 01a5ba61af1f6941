"""A batch of observations as one value, whether they are images or vectors."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Observations:
    """A batch of N observations, with what else is known about each.

    Parameters
    ----------
    values : Tensor
        Images (N, C, H, W) or vectors (N, D).
    mask : Tensor, optional
        Boolean, of the same shape, and False where a value was not seen.
    covariates : Tensor, optional
        Class numbers (N,) as integers, or numbers (N, K) as floats.
    labels : Tensor, optional
        Class numbers (N,), with -1 for none. Only a model that has an argument `labels` is given them.
    """

    values: Tensor
    mask: Tensor | None = None
    covariates: Tensor | None = None
    labels: Tensor | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor | list[int]) -> "Observations":
        return Observations(self.values[rows], **{name: known[rows] for name, known in self.keywords.items()})

    @property
    def keywords(self) -> dict[str, Tensor]:
        """Those of the other fields that are present, as in `model(batch.values, **batch.keywords)`."""
        known = {"mask": self.mask, "covariates": self.covariates, "labels": self.labels}
        return {name: value for name, value in known.items() if value is not None}

    def to(self, device: torch.device) -> "Observations":
        return Observations(self.values.to(device), **{name: known.to(device) for name, known in self.keywords.items()})
