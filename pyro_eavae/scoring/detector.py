"""The outlier score: how unlikely an image's statistics are under a mixture fitted to in-domain images.

Width alone misses many outliers, so the mixture sees all the statistics, and the leading directions of the
posterior mean: what counts as a large error depends on what the image shows.
"""

import warnings
from dataclasses import dataclass, replace

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.images import spread_batches
from pyro_eavae.errors import EavaeError
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.scoring.statistics import STATISTICS, Measured, measure

FIT_IMAGES, CALIBRATION_IMAGES = 10_000, 5_000
LATENT_DIRECTIONS = 4
COMPONENT_CHOICES = (1, 2, 4, 8, 16, 32)
IMAGES_PER_COMPONENT = 100


@dataclass(frozen=True)
class Detector:
    """Tensors only, so that a run can store it. `calibration` holds the sorted scores of held-out images."""

    directions: Tensor
    centre: Tensor
    unit: Tensor
    log_weights: Tensor
    means: Tensor
    whiteners: Tensor
    calibration: Tensor
    # Whether a patch model was calibrated on whole pictures, not on single patches.
    on_pictures: Tensor = torch.tensor(False)

    def scores(self, measured: Measured) -> Tensor:
        """The negative log density of each row, (N,). Higher is stranger."""
        # Rounded to fp32, which hides the order in which the sums were taken.
        return -self._log_densities(self._standard(measured)).logsumexp(1).float().double()

    def p_values(self, scores: Tensor) -> Tensor:
        """The conformal p-value: the share of held-out images that are at least as strange, counting this one."""
        count = len(self.calibration)
        return (1 + count - torch.searchsorted(self.calibration, scores)).double() / (1 + count)

    def reason(self, measured: Measured) -> str:
        """Which statistics of the strangest row lie furthest from those of the in-domain images most like it."""
        features = self._standard(measured)
        densities = self._log_densities(features)
        row = densities.logsumexp(1).argmin()
        component = densities[row].argmax()
        whitener = self.whiteners[component]
        sds = torch.linalg.inv(whitener @ whitener.T).diagonal().sqrt()
        deviations = ((features[row] - self.means[component]) / sds)[: len(STATISTICS)].tolist()
        ranked = sorted(zip(deviations, STATISTICS.values()), key=lambda pair: -abs(pair[0]))
        odd = [f"{name} {'high' if sd > 0 else 'low'} ({sd:+.1f} sd)" for sd, name in ranked[:2] if abs(sd) > 2]
        return "; ".join(odd) or "an unusual combination of ordinary values"

    def _standard(self, measured: Measured) -> Tensor:
        return (_features(measured, self.directions) - self.centre) / self.unit

    def _log_densities(self, features: Tensor) -> Tensor:
        """(N, components)."""
        white = torch.einsum("nkf,kfg->nkg", features[:, None] - self.means, self.whiteners)
        return self.log_weights + self.whiteners.diagonal(dim1=1, dim2=2).log().sum(1) - white.square().sum(-1) / 2


def fit_detector(vae: EAVAE, data: Data) -> Detector:
    """Fit on training and validation images, and calibrate on test images, which nothing else has seen."""
    seen = measure(vae, (x for part in (data.val, data.train) for x in spread_batches(part, FIT_IMAGES // 2)))
    centred = seen.z_mean - seen.z_mean.mean(0)
    directions = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -LATENT_DIRECTIONS:]
    features = _features(seen, directions)
    if not features.isfinite().all():
        raise EavaeError("The trained model gives non-finite posteriors. Start again with a lower --learning-rate.")
    centre, unit = features.mean(0), features.std(0).clamp(min=1e-3)
    mixture = _best_mixture((features - centre) / unit)
    parts = (torch.tensor(part) for part in (mixture.weights_, mixture.means_, mixture.precisions_cholesky_))
    weights, means, whiteners = parts
    detector = Detector(directions, centre, unit, weights.log(), means, whiteners, torch.empty(0))
    if data.test_scenes is None:
        held_out = detector.scores(measure(vae, spread_batches(data.test, CALIBRATION_IMAGES)))
    else:
        pictures = torch.arange(len(data.test)).split(data.test_scenes.bincount().tolist())[:CALIBRATION_IMAGES]
        held_out = torch.stack([detector.scores(measure(vae, [data.test[rows]])).mean() for rows in pictures])
    return replace(detector, calibration=held_out.sort().values, on_pictures=torch.tensor(data.test_scenes is not None))


def _features(measured: Measured, directions: Tensor) -> Tensor:
    return torch.cat([(measured.statistics + 1e-9).log(), measured.z_mean @ directions], 1)


def _best_mixture(features: Tensor) -> GaussianMixture:
    """The number of components is chosen by BIC."""
    points = features.numpy()
    sizes = [size for size in COMPONENT_CHOICES if size == 1 or size * IMAGES_PER_COMPONENT <= len(points)]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fits = [GaussianMixture(size, reg_covar=1e-3, tol=1e-2, random_state=0).fit(points) for size in sizes]
    return min(fits, key=lambda mixture: mixture.bic(points))
