"""Densities of the features of normal inputs, as plain tensors that a run can store.

An input is unusual where its negative log density (nll) is high. Modelling the density of a VAE's statistics, and not
thresholding its likelihood, follows Morningstar et al. (2021), "Density of States Estimation".
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.utils.extmath import randomized_svd
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from pyro_eavae.outliers.features import BATCH, Features
from pyro_eavae.outliers.texture import Texture

ROWS_PER_COMPONENT = 100
SMALLEST_SD = 1e-3
LATENT_DIRECTIONS = 4
# The numbers of components among which BIC chooses.
FEATURE_COMPONENTS, TEXTURE_COMPONENTS, WINDOW_COMPONENTS = (1, 2, 4, 8, 16, 32), (1, 2, 4, 8), (12,)
FIT_WINDOWS = 10_000
POOLED_SHARE = 0.2  # of a window's variance. One in a corner that was always blank would otherwise have none


class Mixture(NamedTuple):
    """A Gaussian mixture of features that were standardised by `centre` and `sd`."""

    centre: Tensor
    sd: Tensor
    log_weights: Tensor
    means: Tensor
    whiteners: Tensor  # the Cholesky factors of the precisions

    @classmethod
    def fit(cls, features: Tensor, sizes: Sequence[int], larger_fits: int = 0) -> Self:
        """From rows (N, F). Of the `sizes` that so many rows can support, BIC chooses one.

        BIC tends to choose too few components, and one fit is noisy. So the chosen fit is averaged with `larger_fits`
        of twice its size, from other starts.
        """
        features = features.double()
        if len(features) == 1:  # scikit-learn needs two rows
            features = features.repeat(2, 1)
        centre, sd = features.mean(0), features.std(0).clamp(min=SMALLEST_SD)
        points = ((features - centre) / sd).numpy()
        most = max(1, len(points) // ROWS_PER_COMPONENT)
        candidates = [_fitted(points, size) for size in sizes if size <= most] or [_fitted(points, 1)]
        best = min(candidates, key=lambda mixture: mixture.bic(points))
        fits = [best, *(_fitted(points, min(2 * best.n_components, most), 1 + start) for start in range(larger_fits))]
        parts = zip(*((fit.weights_ / len(fits), fit.means_, fit.precisions_cholesky_) for fit in fits))
        weights, means, whiteners = (torch.tensor(np.concatenate(part)) for part in parts)
        return cls(centre, sd, weights.log(), means, whiteners)

    def nll(self, features: Tensor) -> Tensor:
        """The negative log density of rows (..., F), up to a constant."""
        # Rounding to float32 hides the order in which the sums were taken.
        return -self._log_densities(features.double()).logsumexp(0).float().double()

    def excess_nll(self, features: Tensor) -> Tensor:
        """The nll under each row's best component, above the least that any row can have. It is quicker than `nll`."""
        return float(self._log_peaks().max()) - self._log_densities(features).amax(0)

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.centre.to(features)) / self.sd.to(features)

    def _log_peaks(self) -> Tensor:
        return self.log_weights + self.whiteners.diagonal(dim1=1, dim2=2).log().sum(1)

    def _log_densities(self, features: Tensor) -> Tensor:
        """(components, ...), in the features' precision. With rows last, each sum runs over whole vectors."""
        columns = self.standardise(features).reshape(-1, len(self.centre)).T.contiguous()
        components = zip(self._log_peaks().tolist(), self.means.to(columns), self.whiteners.to(columns))
        densities = [
            peak - (whitener.T @ (columns - mean[:, None])).square_().sum(0) / 2 for peak, mean, whitener in components
        ]
        return torch.stack(densities).reshape(len(densities), *features.shape[:-1])


class FeatureDensity(NamedTuple):
    """The joint density of the log statistics and of the posterior mean along its principal `directions`.

    The posterior mean is there because what counts as a large error depends on what the image shows.
    """

    directions: Tensor
    mixture: Mixture

    @classmethod
    def fit(cls, features: Features, larger_fits: int) -> Self:
        centred = (features.z_mean - features.z_mean.mean(0)).numpy()
        directions = torch.from_numpy(randomized_svd(centred, LATENT_DIRECTIONS, random_state=0)[2].T.copy())
        return cls(directions, Mixture.fit(_coordinates(features, directions), FEATURE_COMPONENTS, larger_fits))

    def nll(self, features: Features) -> Tensor:
        return self.mixture.nll(_coordinates(features, self.directions))


class TextureScores(NamedTuple):
    """How unusual the texture of some images is."""

    nll: Tensor  # (N,), of each image's texture as a whole
    deviations: Tensor  # (N, len(TEXTURE_FEATURES)): each feature's distance from its mean, in sds
    window_sds: Tensor  # (N, rows, columns): each window's nll against those at the same place in normal images


class TextureDensity(NamedTuple):
    """One mixture for the texture of whole images, and one for that of their windows."""

    grain: Tensor
    images: Mixture
    windows: Mixture
    window_mean: Tensor  # (rows, columns), of `_smoothed_nll` in normal images
    window_sd: Tensor

    @classmethod
    def fit(cls, texture: Texture, grain: float) -> Self:
        all_windows = texture.windows.flatten(0, 2)
        sample = torch.randperm(len(all_windows), generator=torch.Generator().manual_seed(0))[:FIT_WINDOWS]
        windows = Mixture.fit(all_windows[sample], WINDOW_COMPONENTS)
        window_nll = _smoothed_nll(windows, texture.windows)
        variance = window_nll.var(0)
        window_sd = variance.lerp(variance.mean(), POOLED_SHARE).sqrt().clamp(min=SMALLEST_SD)
        images = Mixture.fit(texture.images, TEXTURE_COMPONENTS)
        return cls(torch.tensor(grain, dtype=torch.float64), images, windows, window_nll.mean(0), window_sd)

    def scores(self, texture: Texture) -> TextureScores:
        window_sds = (_smoothed_nll(self.windows, texture.windows) - self.window_mean) / self.window_sd
        return TextureScores(self.images.nll(texture.images), self.images.standardise(texture.images), window_sds)


def _coordinates(features: Features, directions: Tensor) -> Tensor:
    return torch.cat([features.log_statistics, features.z_mean @ directions], 1)


def _smoothed_nll(mixture: Mixture, windows: Tensor) -> Tensor:
    """The logarithm, averaged with the neighbours', so that an odd region outweighs one very odd window."""
    log_nll = torch.cat([mixture.excess_nll(part).log1p() for part in windows.split(BATCH)])
    framed = pad(log_nll, (1, 1, 1, 1), mode="replicate")
    return avg_pool2d(avg_pool2d(framed, 2, stride=1), 2, stride=1)


def _fitted(points: np.ndarray, size: int, seed: int = 0) -> GaussianMixture:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return GaussianMixture(size, reg_covar=1e-3, tol=1e-2, random_state=seed).fit(points)
