"""The conditional encoder for tables, whose columns differ in their noise and whose rows may have holes.

Weighted by the noise, and without a row's hidden values, the filters are far from orthogonal. So each unit responds to
what the other units leave of the row, as in the posterior of factor analysis.
"""

import torch
from torch import Tensor, nn

from pyro_eavae.models.column_noise import ColumnNoise
from pyro_eavae.models.guides.conditional import ConditionalEncoder, Responses
from pyro_eavae.models.guides.encoder import Generative
from pyro_eavae.observations import Observations

ITERATIONS, ITERATIONS_WITH_HOLES = 4, 12
TINY = 1e-20
FAINT = 0.1  # a unit with less precision than this takes hardly any of the noise


@torch.no_grad()
def ridge_scores(rows: Tensor, filters: Tensor, seen: Tensor | None, iterations: int) -> Tensor:
    """The z that minimises |seen · (row − filters z)|² + |z|², for rows (..., D) that are 0 in their holes.

    Preconditioned conjugate gradients (Hestenes and Stiefel, 1952) need no matrix for each row.
    """
    gram = filters.T @ filters
    diagonal = 1 + (filters.square().sum(0) if seen is None else seen @ filters.square())
    residual = rows @ filters
    scores, direction = torch.zeros_like(residual), residual / diagonal
    size = (residual * direction).sum(-1, keepdim=True)
    for _ in range(iterations):
        image = direction + (direction @ gram if seen is None else (direction @ filters.T * seen) @ filters)
        step = size / ((direction * image).sum(-1, keepdim=True) + TINY)
        scores, residual = scores + step * direction, residual - step * image
        scaled = residual / diagonal
        earlier, size = size, (residual * scaled).sum(-1, keepdim=True)
        direction = scaled + size / (earlier + TINY) * direction
    return scores


class FactorEncoder(ConditionalEncoder):
    handles_masks = True
    summaries = 3  # the row's size, its noise level, and the share of it that was seen

    def respond(self, batch: Observations, generative: Generative, centre: Tensor) -> Responses:
        _, _, decoder, likelihood, regression = generative
        assert isinstance(decoder, nn.Linear)
        with torch.autocast(batch.values.device.type, enabled=False):  # the noise can be less than a bf16 step
            x, sigma = (self.linearisation or likelihood).linearised(batch.values)
            bias = decoder.bias
            if regression is not None and regression.effect is not None:
                bias = bias + regression.effect(regression(batch.covariates))
            seen = torch.ones_like(x) if batch.mask is None else batch.mask.to(x.dtype)

            # From here on, each column's noise is the unit. The row and the bias go through side by side.
            filters, rows = decoder.weight / sigma[..., None], torch.stack([x, bias.expand_as(x)]) / sigma * seen
            whole = filters.square().sum(0)
            if batch.mask is None:
                precision, scores = whole, ridge_scores(rows, filters, None, ITERATIONS)
            else:
                precision, scores = seen @ filters.square(), ridge_scores(rows, filters, seen, ITERATIONS_WITH_HOLES)
            residuals = (rows - scores @ filters.T) * seen
            from_residuals = residuals @ filters
            response, from_bias = from_residuals + precision * scores

            level = torch.ones_like(x[:, :1])
            if isinstance(likelihood, ColumnNoise):
                with torch.no_grad():
                    outside = residuals - from_residuals / (precision + FAINT) @ filters.T * seen
                    free = seen.sum(-1, keepdim=True) - (precision / (precision + FAINT)).sum(-1, keepdim=True)
                    level = (likelihood.degrees + _unexplained(*outside)) / (likelihood.degrees + free.clamp(min=0))

        rms = (rows[0].square().mean(-1, keepdim=True) / level + 1).sqrt()
        pattern = (rows[0] / (filters.detach().square().sum(1) + 1).sqrt() / level.sqrt()).asinh()
        return Responses(
            inputs=[pattern, rms.log(), level.log().asinh(), seen.mean(-1, keepdim=True)],
            response=response / level,
            from_bias=from_bias / level,
            from_centres=precision * centre / level,
            precision=precision / level,
            shift_size=(precision / level + 1).sqrt(),
            for_scale=((from_residuals[0] + whole * scores[0]) / level.sqrt(), whole),
        )


def _unexplained(row: Tensor, bias: Tensor) -> Tensor:
    """The squared length of what is left of each row by the multiple of the bias that suits it, (N, 1)."""
    multiple = (row * bias).sum(-1, keepdim=True) / (bias.square().sum(-1, keepdim=True) + 1)
    return (row - multiple * bias).square().sum(-1, keepdim=True)
