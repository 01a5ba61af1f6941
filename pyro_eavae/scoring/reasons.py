"""Why a picture scores as it does, in words."""

from collections.abc import Iterable

from torch import Tensor

from pyro_eavae.scoring.detector import REGION, TEXTURE, Detector, features_of
from pyro_eavae.scoring.statistics import STATISTICS, Measured
from pyro_eavae.scoring.texture import TEXTURE_FEATURES, fine_structure

NOTABLE_SDS = 2


def reason(detector: Detector, measured: Measured, x: Tensor) -> str:
    """For one image (1, C, H, W), or for the strangest of a picture's patches."""
    if detector.fine:
        model, cause = detector.fine.model, detector.evidence(measured, x)[0].argmax()
        if cause == REGION:
            return f"fine structure in one region ({model.judge(x)[1].max():+.1f} sd)"
        if cause == TEXTURE:
            texture = fine_structure(x, float(model.grain)).texture[0].double()
            return _oddest(model.textures.deviations(texture), TEXTURE_FEATURES, "fine structure")
    row = features_of(measured, detector.directions)[detector.surprise(measured).argmax()]
    return _oddest(detector.mixture.deviations(row), STATISTICS.values(), "values")


def _oddest(deviations: Tensor, names: Iterable[str], subject: str) -> str:
    ranked = sorted(zip(deviations.tolist(), names), key=lambda pair: -abs(pair[0]))
    odd = [f"{name} {'high' if sd > 0 else 'low'} ({sd:+.1f} sd)" for sd, name in ranked[:2] if abs(sd) > NOTABLE_SDS]
    return "; ".join(odd) or f"an unusual combination of ordinary {subject}"
