"""The `structured` likelihood of whole pictures, and how its spectrum is measured from residuals."""

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import avg_pool2d

from pyro_eavae.distributions.spectrum import PICTURE, Basis, principal_axes
from pyro_eavae.distributions.structured import StructuredNormal
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.likelihoods import LEAST_SIGMA, Likelihood

LEAST_SHARE = 1e-4  # of the mean variance, for any one coefficient
LEAST_LEVEL_SHARE = 0.1  # of the pictures' variance, for their flat level: so a black or a white one costs little
NEIGHBOURS, NEIGHBOURS_WEIGHT = 5, 20  # the side of a window of coefficients, and the pictures that its mean counts as
LOUDEST = 2.0  # a picture counts for at most this many times the median one's power


class StructuredImages(Likelihood):
    """The residual has the variances `spectrum` in a basis whose first vector is flat. See `StructuredNormal`.

    That vector carries each picture's own level, so the signal has none. Training lowers `correlation` to 0, where the
    residual is white, and raises it to 1 again.
    """

    def __init__(self, settings: Architecture) -> None:
        super().__init__(settings)
        self.channels, self.rows, self.columns = (nn.Buffer(torch.eye(size)) for size in self.shape)
        self.spectrum, self.correlation = nn.Buffer(torch.ones(self.shape)), nn.Buffer(torch.ones(()))
        self.level, self.level_variance = nn.Buffer(torch.zeros(self.shape[0], 1, 1)), nn.Buffer(torch.ones(()))

    def forward(self, signal: Tensor) -> Distribution:
        variances = self.spectrum.mean().log().lerp(self.spectrum.log(), self.correlation).exp()
        variances[:, 0, 0] = self.level_variance * variances.numel()
        basis = Basis(self.channels, self.rows, self.columns)
        return StructuredNormal(self.level + without_level(signal), basis, variances)

    @property
    def background(self) -> Tensor:
        return self.level

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return without_level(x), self.spectrum.mean().sqrt()

    def init_from_data(self, x: Tensor) -> None:
        """Until `fit` has measured the model's own residual, that of principal components stands in for it."""
        levels, patterns = x.mean((2, 3), keepdim=True), without_level(x).flatten(1)
        self.level.copy_(levels.mean(0))
        least = LEAST_LEVEL_SHARE * patterns.square().mean() + LEAST_SIGMA**2
        self.level_variance.copy_((levels - self.level).square().mean().clamp(min=least))
        fitted, held_out = patterns[::2], patterns[len(x) > 1 :: 2]
        components = torch.linalg.svd(fitted, full_matrices=False).Vh[: self.settings.latents]
        residuals = (held_out - held_out @ components.T @ components).unflatten(1, self.shape)
        self.measure_spectrum(residuals, residuals)

    def measure_spectrum(self, seen: Tensor, held_out: Tensor) -> None:
        """The basis comes from the residuals of training pictures, and the variances from those of held-out ones."""
        basis = Basis(*(principal_axes(without_level(seen), dim) for dim in PICTURE))
        powers = basis.coefficients(without_level(held_out)).square()
        loudness = (powers / _floored(powers.mean(0))).mean(PICTURE, keepdim=True)
        power = (powers * (LOUDEST * loudness.median() / loudness).nan_to_num(1).clamp(max=1)).mean(0)
        # Neighbouring coefficients have like variances, which steadies those of a small held-out set.
        nearby = avg_pool2d(power, NEIGHBOURS, 1, NEIGHBOURS // 2, count_include_pad=False)
        power = _floored(power.lerp(nearby, NEIGHBOURS_WEIGHT / (NEIGHBOURS_WEIGHT + len(powers))))
        for buffer, value in zip((self.channels, self.rows, self.columns, self.spectrum), (*basis, power)):
            buffer.copy_(value)

    def describe(self) -> str:
        return f"correlated noise of sd {float(self.spectrum.mean().sqrt()):.3g}, with a level for each picture"


def without_level(pictures: Tensor) -> Tensor:
    return pictures - pictures.mean((-2, -1), keepdim=True)


def _floored(power: Tensor) -> Tensor:
    return power.clamp(min=LEAST_SHARE * power.mean() + LEAST_SIGMA**2)
