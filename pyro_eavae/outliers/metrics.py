"""How well scores separate known outliers."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from pyro_eavae.errors import UsageError


def outlier_metrics(inliers: ArrayLike, outliers: ArrayLike) -> dict[str, float]:
    """Measure how well scores separate known outliers from normal inputs.

    Parameters
    ----------
    inliers : array_like
        The scores (N,) of normal inputs, such as the `outlier_score` column of `score`. NaNs are left out.
    outliers : array_like
        The scores (M,) of known outliers, which count as the positives.

    Returns
    -------
    dict
        `auroc`, the area under the ROC curve; `aupr`, the average precision; and `fpr_at_95_recall`, the share of
        normal inputs that are flagged when 95% of the outliers are.

    Raises
    ------
    EavaeError
        If either set has no score.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> ea.outlier_metrics([0, 1, 2, 4], [3, 5])["auroc"]
    0.875
    """
    normal, unusual = _without_nan(inliers), _without_nan(outliers)
    if not (len(normal) and len(unusual)):
        raise UsageError("The metrics need at least one scored normal image and one scored outlier.")
    truth, scores = np.repeat([0, 1], [len(normal), len(unusual)]), np.concatenate([normal, unusual])
    false_alarms, recall, _ = roc_curve(truth, scores, drop_intermediate=False)
    return {
        "auroc": float(roc_auc_score(truth, scores)),
        "aupr": float(average_precision_score(truth, scores)),
        "fpr_at_95_recall": float(false_alarms[np.argmax(recall >= 0.95)]),
    }


def _without_nan(scores: ArrayLike) -> np.ndarray:
    values = np.asarray(scores.detach().cpu().double() if isinstance(scores, torch.Tensor) else scores, float)
    return values[~np.isnan(values)]
