"""Cut planes into overlapping patches, and blend patches into planes again."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

RIM = 2  # a patch's level is the mean over it and this many pixels around it
KAISER_BETA = 2.0


class Patches:
    """Squares of a plane (H, W), whose top left pixels are `corners` (N,), counted along the rows."""

    def __init__(self, corners: Tensor, shape: tuple[int, ...], side: int) -> None:
        self.corners, self.shape, self.side = corners, shape, side
        steps = torch.arange(side)
        self.pixels = corners[:, None] + (steps[:, None] * shape[1] + steps).flatten()

    @classmethod
    def covering(cls, shape: tuple[int, ...], side: int, stride: int) -> "Patches":
        rows, columns = (spaced(length - side + 1, stride) for length in shape)
        return cls((rows[:, None] * shape[1] + columns).flatten(), shape, side)

    def of(self, plane: Tensor) -> Tensor:
        """(N, 1, side, side)."""
        return plane.take(self.pixels).view(-1, 1, self.side, self.side)

    def levels(self, plane: Tensor) -> Tensor:
        """(N, 1, 1, 1). The rim leaves the patch's own mean to the model, which needs it when pixels are missing."""
        size = self.side + 2 * RIM
        across = avg_pool2d(plane[None], (1, size), 1, (0, RIM), count_include_pad=False)
        means = avg_pool2d(across, (size, 1), 1, (RIM, 0), count_include_pad=False)[0]
        return means[self.corners // self.shape[1], self.corners % self.shape[1]].view(-1, 1, 1, 1)

    def add_up(self, values: Tensor) -> Tensor:
        """The plane in which each pixel is the sum of the patches' `values` that fall on it."""
        total = values.new_zeros(self.shape[0] * self.shape[1])
        return total.scatter_add_(0, self.pixels.flatten(), values.flatten()).view(self.shape)


def spaced(count: int, stride: int) -> Tensor:
    """Every `stride`-th of `count` positions, and the last."""
    return torch.tensor(sorted({*range(0, count, stride), count - 1}))


def taper(side: int) -> Tensor:
    """Weights (side, side) that trust a patch's middle more than its rim."""
    window = torch.kaiser_window(side, periodic=False, beta=KAISER_BETA)
    return torch.outer(window, window)
