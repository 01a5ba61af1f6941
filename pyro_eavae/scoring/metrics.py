"""How well scores separate known outliers."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from pyro_eavae.errors import UsageError


def outlier_metrics(inliers: ArrayLike, outliers: ArrayLike) -> dict[str, float]:
    """`auroc`, `aupr` and `fpr_at_95_recall` of two sets of scores. Outliers are the positives; NaNs are left out."""
    usual, strange = _without_nan(inliers), _without_nan(outliers)
    if not (len(usual) and len(strange)):
        raise UsageError("The metrics need at least one scored ordinary image and one scored outlier.")
    truth, scores = np.repeat([0, 1], [len(usual), len(strange)]), np.concatenate([usual, strange])
    false_alarms, recall, _ = roc_curve(truth, scores, drop_intermediate=False)
    return {
        "auroc": float(roc_auc_score(truth, scores)),
        "aupr": float(average_precision_score(truth, scores)),
        "fpr_at_95_recall": float(false_alarms[np.argmax(recall >= 0.95)]),
    }


def _without_nan(scores: ArrayLike) -> np.ndarray:
    values = np.asarray(scores.detach().cpu().double() if isinstance(scores, torch.Tensor) else scores, float)
    return values[~np.isnan(values)]
