"""The `structured` likelihood of vectors: a noise variance for each column, and a noise level for each row."""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.distributions.student_t import DiagonalStudentT
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.likelihoods import LEAST_SIGMA, AddedNoise

FIRST_NOISE_SHARE = 0.3  # of the spread of vectors: where a learned σ starts
SD_PER_MEDIAN_DEVIATION = 1.4826  # in a Normal
NOISE_OF_A_CONSTANT = 0.01  # of its value, or of 1 if that is 0
# A row's likeliest level is (degrees + its squared residuals) / (degrees + D). With at least D / 3 degrees, that never
# falls below a quarter. Otherwise a faint row would bring its own faint noise, and never be explained away.
FEWEST_DEGREES, FEWEST_DEGREES_PER_COLUMN = 4.0, 1 / 3


class ColumnNoise(AddedNoise):
    """A multivariate Student's t. Each column has its own `offset`, `unit` and σ, so its units do not matter.

    With as many units of z as columns, the data cannot tell noise from signal, and σ stays where it starts.
    """

    has_sigma = False  # none that a user could give
    offset: nn.Buffer
    unit: nn.Buffer

    def __init__(self, settings: Architecture) -> None:
        super().__init__(settings)
        columns = settings.shape[0]
        del self.log_sigma
        log_sigma = torch.full((columns,), math.log(FIRST_NOISE_SHARE))  # in each column's unit
        self.log_sigma = nn.Parameter(log_sigma) if settings.units < columns else nn.Buffer(log_sigma)
        self.unit, self.least_sigma = nn.Buffer(torch.ones(columns)), nn.Buffer(torch.zeros(columns))
        self.margin = nn.Buffer(torch.ones(columns))  # see `allow_for_overfitting`
        self.fewest_degrees = max(FEWEST_DEGREES, FEWEST_DEGREES_PER_COLUMN * columns)
        self.log_extra_degrees = nn.Parameter(torch.tensor(-1.0))  # as a share of the fewest

    @property
    def sigma(self) -> Tensor:
        return torch.hypot(self.margin * self.unit * self.log_sigma.exp(), self.least_sigma)

    @property
    def degrees(self) -> Tensor:
        return self.fewest_degrees * (1 + self.log_extra_degrees.exp())

    def forward(self, signal: Tensor) -> Distribution:
        return DiagonalStudentT(self.degrees, self.mean(signal), self.sigma)

    def init_from_data(self, x: Tensor) -> None:
        """By medians, which a wild value does not move. Values that equal the median do not count in the spread."""
        median = x.median(0).values
        is_tie = x == median
        spread = SD_PER_MEDIAN_DEVIATION * (x - median).abs().masked_fill(is_tie, torch.nan).nanmedian(0).values
        self.unit.copy_(spread.where(spread > 0, median.abs().where(median != 0, 1)))
        self.offset.copy_(median if (stated := self.settings.background) is None else torch.tensor(stated))
        # Ties would draw σ to 0. The floor rises with their share, to about the sd of a column that is nearly all ties.
        ties = is_tie.float().mean(0)
        least = (ties.square() * ((1 - ties) / 2).sqrt()).clamp(min=LEAST_SIGMA)
        self.least_sigma.copy_(self.unit * least.where(spread > 0, NOISE_OF_A_CONSTANT))

    def allow_for_overfitting(self, counts: Tensor) -> None:
        """After training on `counts` values of each column, widen its σ to that of new rows.

        With p weights fitted to n values, the variance grows by (n + p) / (n − p): see Akaike (1970).
        """
        if isinstance(self.log_sigma, nn.Parameter):
            weights = self.settings.weights_per_column
            self.margin.copy_(((counts + weights) / (counts - weights).clamp(min=1)).sqrt())

    def describe(self) -> str:
        return f"noise with a σ for each column and a level for each row ({self.degrees.item():.3g} degrees of freedom)"
