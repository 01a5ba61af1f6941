"""Factor analysis that neither missing values nor wild ones spoil, as the start of a model of a table.

Each round regresses the rows on their covariates, takes the leading principal axes of the rest in units of the noise,
and measures the noise again. Holes are drawn from the fit so far, which is stochastic EM (Celeux and Diebolt, 1985).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_eavae.models.guides.factor import ITERATIONS_WITH_HOLES, ridge_scores

ROUNDS = 40
ROWS_PER_FACTOR = 4
ORDINARY = 2.0  # a row counts fully up to this multiple of the median squared distance, and beyond it ever less
WEAKEST = 0.1  # the variance of a factor that the data do not need, in units of the noise
RIDGE = 1e-6
PSEUDO_ROWS = 2  # they keep a noise variance from sliding to 0 where the data do not say (Chung et al., 2013)


class Factors(NamedTuple):
    """row = design @ `coefficients` + `noise` · (`axes` @ (`sds` · z) + ε), for standard Normal z and ε.

    `whitened` (N, D) is the rows' second term in units of the noise: holes are filled, and wild rows shrunk.
    """

    coefficients: Tensor
    noise: Tensor
    axes: Tensor
    sds: Tensor
    whitened: Tensor


def factor_analysis(x: Tensor, seen: Tensor, design: Tensor, count: int, least_noise: Tensor) -> Factors:
    """Fit up to `count` factors to roughly standardised rows (N, D), with the regressors `design` (N, K).

    The noise is measured with at most half as many factors as columns, since more leave it undetermined.
    """
    rows, columns = x.shape
    x, design = x.double().where(seen, 0), design.double()
    measured = slice(-max(1, min(-(-columns // 2), rows // ROWS_PER_FACTOR)), None)
    noise = torch.ones_like(x[0])
    # A row with an extreme regressor also starts as an outlier. Otherwise the regression would bend to fit it.
    deviations = (design - design.median(0).values).abs()
    usual = deviations.where(deviations > 0, torch.nan).nanmedian(0).values
    distances = x.square().sum(1) + (deviations / usual).square().nansum(1)
    axes = torch.randn(columns, min(count, columns)).to(x)
    for remaining in reversed(range(ROUNDS)):
        shrink = (ORDINARY * (distances.median() + 1) / distances).clamp(max=1)[:, None]
        weighted = shrink.square() * design
        ridge = RIDGE * torch.eye(design.shape[1]).to(x)
        coefficients = torch.linalg.solve(weighted.T @ design + ridge, weighted.T @ x)
        white = (x - design @ coefficients) / noise
        shrunk, total = shrink * white, shrink.square().sum()

        axes = torch.linalg.qr(shrunk.T @ (shrunk @ axes)).Q  # one step of subspace iteration
        variances, turn = torch.linalg.eigh((shrunk @ axes).T @ (shrunk @ axes) / total)
        axes, variances = axes @ turn, (variances - 1).clamp(min=WEAKEST)
        if not remaining:
            break

        used, loadings = axes[:, measured], (axes * variances.sqrt())[:, measured]
        explained = (variances / (variances + 1))[measured]
        residuals = white - (white @ used * explained) @ used.T
        distances = (white * residuals).sum(1)
        if not seen.all():  # a draw from the fit, moved to agree with the seen values, is a draw given them
            draw = torch.randn(rows, len(explained)).to(x) @ loadings.T + torch.randn_like(x)
            scores = ridge_scores((white - draw) * seen, loadings, seen.to(x), ITERATIONS_WITH_HOLES)
            x = x.where(seen, design @ coefficients + noise * (draw + scores @ loadings.T))
        # MacKay's update: the squared residuals over their degrees of freedom. EM's crawls where the noise is small.
        ratio = ((shrink * residuals).square().sum(0) + PSEUDO_ROWS) / (total * (1 - used.square() @ explained))
        earlier, noise = noise, (noise * ratio.sqrt()).clamp(min=least_noise)
        axes = axes * (earlier / noise)[:, None]
    return Factors(coefficients.float(), noise.float(), axes.float(), variances.sqrt().float(), shrunk.float())
