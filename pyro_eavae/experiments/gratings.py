"""Experiment 13, which is not the paper's: do units answer gratings as neurons of the visual cortex do?

Gratings are drawn in raw pixels (in log intensity, for a model of that), and whitened as any picture would be.
A unit's response is its posterior mean, less that for a blank. Every figure is a median over units.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.batching import contrast, subsample
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.models.posterior import Posterior
from pyro_eavae.results import Variables, labelled

UNITS, SHOWN_UNITS = 48, 4
ANGLES, PHASES = torch.arange(16) * math.pi / 16, torch.arange(8) * 2 * math.pi / 8
FREQUENCIES = torch.linspace(0.1, 0.45, 8)  # cycles per pixel
CLEAR_PATCH = 0.95  # full contrast gives a typical grating, once whitened, this quantile of the patches' contrast
CONTRASTS = torch.tensor([0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1])
TUNING_CONTRASTS = torch.tensor([1 / 4, 1 / 2, 1])
TURNS = torch.linspace(-90, 90, 25)  # degrees
SUPPRESSED_CONTRAST, RADII = 1 / 2, 12


class Grating(NamedTuple):
    angle: Tensor
    frequency: Tensor
    phase: Tensor

    def draw(self, side: int) -> Tensor:
        """(..., side, side), with an amplitude of 1. The fields broadcast."""
        angle, frequency, phase = (each[..., None, None] for each in self)
        places = torch.arange(side) - (side - 1) / 2
        return torch.cos(2 * math.pi * frequency * (places * angle.cos() + places[:, None] * angle.sin()) + phase)


class Screen:
    """Shows raw patterns (..., side, side) to a model, with an amplitude of 1 as full contrast."""

    def __init__(self, evaluation: Evaluation) -> None:
        assert evaluation.filters is not None
        self.evaluation, self.filters, self.side = evaluation, evaluation.filters, evaluation.x.shape[-1]
        self.candidates = torch.cartesian_prod(ANGLES, FREQUENCIES, PHASES)
        whitened = self._whiten(Grating(*self.candidates.T).draw(self.side))
        self.gain = evaluation.contrast.quantile(CLEAR_PATCH) / contrast(whitened).square().mean().sqrt()
        self.candidate_pixels = whitened.flatten(1)
        self.rest = evaluation.guide(evaluation.blank).z_mean[0]

    def preferred(self, unit: int) -> Grating:
        """The grating to which the unit's filter responds most."""
        return Grating(*self.candidates[(self.candidate_pixels @ self.filters[unit]).argmax()])

    def posterior(self, patterns: Tensor) -> Posterior:
        return self.evaluation.guide(self.gain * self._whiten(patterns))

    def response(self, unit: int, patterns: Tensor) -> Tensor:
        return (self.posterior(patterns).z_mean[:, unit] - self.rest[unit]).reshape(patterns.shape[:-2])

    def linear_response(self, unit: int, patterns: Tensor) -> Tensor:
        return self._whiten(patterns).flatten(1) @ self.filters[unit]

    def _whiten(self, patterns: Tensor) -> Tensor:
        raw = patterns.reshape(-1, 1, self.side, self.side).expand(-1, *self.evaluation.x.shape[1:])
        return self.evaluation.data.preparation.whiten(raw)


def gratings(evaluation: Evaluation) -> Variables:
    screen = Screen(evaluation)
    radii = torch.logspace(0, math.log10(math.hypot(screen.side, screen.side)), RADII)  # the last covers any patch
    each = [_of_one_unit(screen, unit, radii) for unit in subsample(evaluation.informative, UNITS).tolist()]
    median = {name: torch.stack([unit[name] for unit in each]).nanmedian(0).values for name in each[0]}
    response, variance, widths = median["response"], median["variance"], median["half_widths"]
    examples = torch.stack([unit["examples"] for unit in each[:SHOWN_UNITS]], 1)[:, :, None]
    return {
        "response": labelled(response, "response / that at full contrast", "contrast"),
        "variance": labelled(variance, "posterior variance / prior variance", "contrast"),
        "tuning": labelled(median["tuning"], "response / the highest at that contrast", "level", "turn"),
        "by_size": labelled(median["by_size"], "response / the highest", "radius"),
        "examples": labelled(examples, "what four units are shown, before whitening", "kind", "unit"),
        "last_doubling": labelled(response[-1] / response[-2], "response at full contrast / at half"),
        "half_width": labelled(widths[-1], "half-width of tuning at half height, at full contrast (degrees)"),
        "broadening": labelled(widths[-1] / widths[0], "that width / the width at a quarter of the contrast"),
        "surround_suppression": labelled(median["surround"], "share of the response lost from the best size to full"),
        "linear_surround_suppression": labelled(median["linear_surround"], "the same for the linear filter"),
        "cross_suppression": labelled(median["cross"], "share of the response lost to an orthogonal grating"),
        "quenching": labelled(variance[-1] / variance[0], "posterior variance at full contrast / on a blank"),
        "contrast": labelled(CONTRASTS, "contrast of the preferred grating / full", "contrast"),
        "level": [f"contrast {level:g}" for level in TUNING_CONTRASTS.tolist()],
        "turn": labelled(TURNS, "angle from the preferred one (degrees)", "turn"),
        "radius": labelled(radii, "radius of the grating (pixels)", "radius"),
        "kind": ["preferred", "centre only", "crossed"],
    }


def _of_one_unit(screen: Screen, unit: int, radii: Tensor) -> dict[str, Tensor]:
    best = screen.preferred(unit)
    pattern = best.draw(screen.side)
    by_contrast = CONTRASTS[:, None, None] * pattern
    response = screen.response(unit, by_contrast)

    # A turned grating's best phase is unknown, so take the root mean square over a cycle.
    turned = Grating(best.angle + TURNS.deg2rad()[:, None], best.frequency, PHASES).draw(screen.side)
    tuning = screen.response(unit, TUNING_CONTRASTS.reshape(-1, 1, 1, 1, 1) * turned).square().mean(-1).sqrt()
    tuning = tuning / tuning.amax(1, keepdim=True)

    test = SUPPRESSED_CONTRAST * pattern
    discs = test * _discs(screen.filters[unit].reshape(-1, screen.side, screen.side), radii)
    by_size, linear = screen.response(unit, discs), screen.linear_response(unit, discs)
    # Over a cycle of its phase, the mask's own linear response cancels.
    crossed = test + SUPPRESSED_CONTRAST * Grating(best.angle + math.pi / 2, best.frequency, PHASES).draw(screen.side)
    return {
        "response": response / response[-1],
        "variance": screen.posterior(by_contrast).z_std[:, unit].square() / screen.evaluation.unit_variances[unit],
        "tuning": tuning,
        "half_widths": torch.tensor([half_width(curve) for curve in tuning]),
        "by_size": by_size / by_size.max(),
        "surround": 1 - by_size[-1] / by_size.max(),
        "linear_surround": 1 - linear[-1] / linear.max(),
        "cross": 1 - screen.response(unit, crossed).mean() / screen.response(unit, test),
        "examples": torch.stack([test, discs[RADII // 3], crossed[0]]),
    }


def half_width(tuning: Tensor) -> float:
    """Half of the angle, in degrees, over which a curve that peaks at 1 is above ½."""
    fine = np.interp(np.linspace(-90, 90, 1801), TURNS, tuning)
    return 90 * float((fine > 0.5).mean())


def _discs(column: Tensor, radii: Tensor) -> Tensor:
    """Windows (radii, side, side) with a soft edge, around the centre of a filter's energy."""
    energy, places = column.square().sum(0), torch.arange(column.shape[-1])
    row, across = ((energy.sum(axis) * places).sum() / energy.sum() for axis in (1, 0))
    distance = torch.hypot(places[:, None] - row, places - across)
    return (radii[:, None, None] + 0.5 - distance).clamp(0, 1)
