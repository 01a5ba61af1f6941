"""A linear decoder whose filters stay orthogonal. They start as the cosines of the DCT."""

import numpy as np
import scipy.fft
import torch
from torch import Tensor, nn

from pyro_eavae.errors import UsageError
from pyro_eavae.models.decoders import LinearDecoder, Shape

TURNING_PACE = 0.02  # only sets how fast the filters turn


def frequencies(side: int) -> Tensor:
    """The vertical and horizontal frequency (side², 2) of each cosine, from the constant one to the finest."""
    pairs = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    return pairs[pairs.sum(1).argsort(stable=True)]


def cosine_basis(side: int) -> Tensor:
    """The orthonormal DCT of a square patch, in float64: (pixels, cosines), in the order of `frequencies`."""
    waves = torch.from_numpy(scipy.fft.idct(np.eye(side), norm="ortho", axis=0))
    vertical, horizontal = frequencies(side).T
    return (waves[:, None, vertical] * waves[None, :, horizontal]).flatten(0, 1)


class OrthogonalDecoder(LinearDecoder):
    """One filter per pixel: a learned rotation of the cosines, each with its own amplitude. It has no bias."""

    def __init__(self, units: int, shape: Shape) -> None:
        channels, height, width = shape
        if channels != 1 or height != width or units != height * width:
            raise UsageError("The orthogonal decoder needs square grey images, and one unit for each pixel.")
        nn.Module.__init__(self)  # not nn.Linear's: the weight is computed
        self.shape = shape
        self.cosines = nn.Buffer(cosine_basis(width).float(), persistent=False)
        self.turn = nn.Parameter(torch.zeros(units, units))
        self.log_amplitude = nn.Parameter(torch.zeros(units))

    def basis(self) -> Tensor:
        """The filters at unit length, (pixels, units). Cayley's transform of a skew matrix is a rotation."""
        with torch.autocast(self.turn.device.type, enabled=False):
            skew = TURNING_PACE * (self.turn - self.turn.T)
            identity = torch.eye(len(skew)).to(skew)
            return self.cosines @ (2 * torch.linalg.inv_ex(identity + skew).inverse - identity)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.basis() * self.log_amplitude.exp()

    def forward(self, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):  # the noise can be smaller than a bf16 step of the signal
            return (z @ self.weight.T).unflatten(-1, self.shape)
