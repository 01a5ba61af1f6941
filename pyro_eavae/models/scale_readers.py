"""How the conditional encoder reads s from the responses of the decoder's filters.

Both readers take each unit's `response` (N, units) and `evidence` (units,), and give a location and a spread per scale.
response² / evidence is the unit's power: how far its response stands out from the noise.
"""

import torch
from torch import Tensor, nn

from pyro_eavae.models.encoders import location_and_spread, positive

HIDDEN = 64
SUMMARIES = 5
PACE = 4  # only sets how fast the network learns
LOW_FLOOR, HIGH_FLOOR = 0.5, 6  # powers below these count as noise
UNUSED = 0.1  # of the mean evidence: a unit with less hardly counts
LARGEST_DIFFERENCE = 3


class OneScaleReader(nn.Sequential):
    """Reads s from how large the responses are, and how sparse."""

    def __init__(self) -> None:
        super().__init__(*_network(SUMMARIES, 2))

    def forward(self, response: Tensor, evidence: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        evidence = evidence + 1e-6
        power = response.square() / evidence
        amplitude, floored_amplitude = (power + LOW_FLOOR).sqrt(), (power + HIGH_FLOOR).sqrt()

        # A clear image tells s by the mean amplitude of the units in use, in units of z.
        in_use = evidence / (evidence + UNUSED * evidence.mean())
        in_units_of_z = in_use * evidence.rsqrt() / in_use.sum()
        level = _log_total(in_units_of_z * amplitude)
        level_over_noise = level - in_units_of_z.sum().log()

        # A faint one tells it by the moments of the amplitude, with the strongest filters counting most.
        by_evidence = evidence / evidence.sum()
        first_moment = _log_total(by_evidence * floored_amplitude)
        second_moment = _log_total(by_evidence * power)
        third_moment = _log_total(by_evidence * power * floored_amplitude)

        # These averages differ little from the level, and their differences carry the sparseness.
        differences = (
            _log_total(in_units_of_z * floored_amplitude) - level,
            first_moment - level_over_noise,
            second_moment / 2 - level_over_noise,
            third_moment / 3 - level_over_noise,
        )
        bounded = [difference.clamp(-LARGEST_DIFFERENCE, LARGEST_DIFFERENCE) for difference in differences]
        with torch.autocast(response.device.type, enabled=False):  # the posterior of s can be narrower than a bf16 step
            shift, raw_spread = super().forward(PACE * torch.cat([level, *bounded], -1)).chunk(2, -1)
        return level + shift / PACE, positive(raw_spread - 1)


class SeveralScalesReader(nn.Sequential):
    """Reads the scales from the power of every unit."""

    def __init__(self, units: int, scales: int) -> None:
        super().__init__(*_network(units, 2 * scales))

    def forward(self, response: Tensor, evidence: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        power = response.square() / (evidence + 1e-6)
        with torch.autocast(response.device.type, enabled=False):
            return location_and_spread(super().forward(power.log1p()))


def _network(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, outputs)]


def _log_total(terms: Tensor) -> Tensor:
    return (terms.sum(-1, keepdim=True) + 0.01).log()
