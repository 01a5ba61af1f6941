"""A Gaussian mixture as plain tensors, so that a run can store it."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor

COMPONENT_CHOICES = (1, 2, 4, 8, 16, 32)
ROWS_PER_COMPONENT = 100
SMALLEST_UNIT = 1e-3


class Mixture(NamedTuple):
    """It describes features after subtracting `centre` and dividing by `unit`."""

    centre: Tensor
    unit: Tensor
    log_weights: Tensor
    means: Tensor
    whiteners: Tensor

    @classmethod
    def fit(cls, features: Tensor, sizes: Sequence[int] = COMPONENT_CHOICES, finer_fits: int = 0) -> Self:
        """From rows (N, F). Of the `sizes` that so many rows can support, BIC chooses one.

        That fit is averaged with `finer_fits` of twice its size, from other starts. BIC is shy, and one fit is noisy.
        """
        features = features.double()
        centre, unit = features.mean(0), features.std(0).clamp(min=SMALLEST_UNIT)
        points = ((features - centre) / unit).numpy()
        most = max(1, len(points) // ROWS_PER_COMPONENT)
        candidates = [_fitted(points, size) for size in sizes if size <= most] or [_fitted(points, 1)]
        best = min(candidates, key=lambda mixture: mixture.bic(points))
        fits = [best, *(_fitted(points, min(2 * best.n_components, most), 1 + start) for start in range(finer_fits))]
        parts = zip(*((fit.weights_ / len(fits), fit.means_, fit.precisions_cholesky_) for fit in fits))
        weights, means, whiteners = (torch.tensor(np.concatenate(part)) for part in parts)
        return cls(centre, unit, weights.log(), means, whiteners)

    def surprise(self, features: Tensor) -> Tensor:
        """The negative log density of rows (..., F), up to a constant."""
        return -self._log_densities(features).logsumexp(0)

    def excess(self, features: Tensor) -> Tensor:
        """The surprise under each row's best component, above the least that any row can have. It is quicker."""
        return float(self._log_peaks().max()) - self._log_densities(features).amax(0)

    def deviations(self, row: Tensor) -> Tensor:
        """How many sds each feature of one row (F,) lies from the component that suits the row best."""
        component = self._log_densities(row).argmax()
        whitener = self.whiteners[component]
        sds = torch.linalg.inv(whitener @ whitener.T).diagonal().sqrt()
        return ((row - self.centre) / self.unit - self.means[component]) / sds

    def _log_peaks(self) -> Tensor:
        return self.log_weights + self.whiteners.diagonal(dim1=1, dim2=2).log().sum(1)

    def _log_densities(self, features: Tensor) -> Tensor:
        """(components, ...), in the features' precision. With rows last, each sum runs over whole vectors."""
        standard = (features - self.centre.to(features)) / self.unit.to(features)
        columns = standard.reshape(-1, len(self.centre)).T.contiguous()
        densities = [
            peak - (whitener.T @ (columns - mean[:, None])).square_().sum(0) / 2
            for peak, mean, whitener in zip(
                self._log_peaks().tolist(), self.means.to(columns), self.whiteners.to(columns)
            )
        ]
        return torch.stack(densities).reshape(len(densities), *features.shape[:-1])


def _fitted(points: np.ndarray, size: int, seed: int = 0) -> GaussianMixture:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return GaussianMixture(size, reg_covar=1e-3, tol=1e-2, random_state=seed).fit(points)
