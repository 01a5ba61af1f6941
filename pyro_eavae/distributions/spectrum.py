"""The covariance of a picture's residual, held as variances in a separable basis, so that no D×D matrix is needed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

PICTURE = (-3, -2, -1)  # the dimensions of channels, rows and columns
STEPS_BETWEEN_TESTS, MOST_STEPS = 3, 600  # of conjugate gradients. Each test of convergence makes a GPU wait
PRECONDITIONER_POWER = 0.6  # 1 suits one large hole, and takes five times as many steps for scattered pixels
BLOCK = 512  # hidden values whose determinant is taken together


class Basis(NamedTuple):
    """An orthonormal basis for each dimension of a picture, with one vector in each column."""

    channels: Tensor
    rows: Tensor
    columns: Tensor

    def coefficients(self, pictures: Tensor) -> Tensor:
        """Of pictures (..., C, H, W), in the same shape."""
        planes = self.rows.mT @ (pictures @ self.columns)
        return planes if len(self.channels) == 1 else torch.einsum("...chw,ck->...khw", planes, self.channels)

    def pictures(self, coefficients: Tensor) -> Tensor:
        return Basis(*(vectors.mT for vectors in self)).coefficients(coefficients)

    def scaled(self, pictures: Tensor, factors: Tensor) -> Tensor:
        """The product with the matrix whose eigenvectors are this basis, and whose eigenvalues are `factors`."""
        return self.pictures(factors * self.coefficients(pictures))


def principal_axes(pictures: Tensor, dim: int) -> Tensor:
    """A basis for one dimension: the constant vector, and then the principal axes of the rest, the strongest first."""
    lines = pictures.movedim(dim, -1).flatten(0, -2)
    size = lines.shape[1]
    steps = torch.arange(size).to(lines)
    cosines = torch.cos(torch.outer(steps + 0.5, steps * math.pi / size))
    constant, others = (cosines / cosines.norm(dim=0)).tensor_split([1], 1)
    centred = lines @ others
    axes = torch.linalg.eigh((centred.T @ centred).double()).eigenvectors.flip(1).to(lines)
    return torch.cat([constant, others @ axes], 1)


@torch.no_grad()
def conditional_mean(start: Tensor, hidden: Tensor, basis: Basis, variances: Tensor, tolerance: float) -> Tensor:
    """`start`, with its hidden values replaced by their mean given the others, under a Normal of mean 0.

    That mean minimises the squared Mahalanobis distance. Conjugate gradients (Hestenes and Stiefel, 1952) find it, with
    the hidden block of a power of the covariance as their preconditioner. A picture stops when its distance falls by
    less than `tolerance` times its mean square, whatever the other pictures do.
    """

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(PICTURE, keepdim=True)

    precisions, coefficients = variances.reciprocal(), basis.coefficients(start)
    distance = dot(coefficients, precisions * coefficients)
    # The steps need only those rows and columns of each picture that have a hidden value.
    rows, columns = _selection(hidden.any(-1), start), _selection(hidden.any(-2), start)
    basis, hidden = (
        Basis(basis.channels, rows @ basis.rows, columns @ basis.columns),
        rows @ hidden.to(start) @ columns.mT,
    )
    descent = -hidden * basis.pictures(precisions * coefficients)
    change, direction = torch.zeros_like(descent), torch.zeros_like(descent)
    preconditioner = variances**PRECONDITIONER_POWER
    earlier_product, goes_on = torch.ones_like(distance), distance.isfinite()
    for _ in range(MOST_STEPS // STEPS_BETWEEN_TESTS):
        gain = torch.zeros_like(distance)
        for _ in range(STEPS_BETWEEN_TESTS):
            preconditioned = basis.scaled(descent, preconditioner).mul_(hidden)
            product = dot(descent, preconditioned)
            direction = preconditioned.addcmul_(direction, (product / earlier_product).nan_to_num(0, 0, 0))
            curved = basis.scaled(direction, precisions).mul_(hidden)
            length = (product / dot(direction, curved)).nan_to_num(0, 0, 0) * goes_on
            change.addcmul_(direction, length)
            descent.addcmul_(curved, -length)
            gain, earlier_product = gain + length * product, product
        distance = distance - gain
        goes_on = gain > tolerance * (distance / math.prod(start.shape[-3:])).clamp(min=1)
        if not goes_on.any():
            break
    return start + rows.mT @ change @ columns


def _selection(is_needed: Tensor, pictures: Tensor) -> Tensor:
    """Rows of the identity, (..., 1, count, size), that pick each picture's needed lines, and some spare ones."""
    is_needed = is_needed.any(-2, keepdim=True)
    count = max(1, int(is_needed.sum(-1).max()))
    lines = is_needed.argsort(dim=-1, descending=True, stable=True)[..., :count]
    return torch.eye(is_needed.shape[-1]).to(pictures)[lines]


@torch.no_grad()
def log_det_of_hidden(hidden: Tensor, basis: Basis, precisions: Tensor) -> float:
    """The log determinant of the precision's block for one picture's hidden values.

    The values are taken in blocks, in reading order, and each is conditioned on the one before it (Vecchia, 1988).
    That is exact for up to two blocks. Beyond, it neglects the precision between values that lie far apart.
    """
    row, column, channel = hidden.permute(1, 2, 0).nonzero().T
    total = 0.0
    for start in range(0, len(row), BLOCK):
        window = slice(max(0, start - BLOCK), start + BLOCK)
        block = _precision_block([channel[window], row[window], column[window]], basis, precisions)
        total += 2 * float(torch.linalg.cholesky(block).diagonal()[start - window.start :].log().sum())
    return total


def _precision_block(places: Sequence[Tensor], basis: Basis, precisions: Tensor) -> Tensor:
    """Between the values at some places, which are given by channel, row and column. A line is one channel's row."""
    channels, rows, columns = (vectors.double() for vectors in basis)
    lines, line_of = torch.stack(list(places[:2]), 1).unique(dim=0, return_inverse=True)
    of_lines = (channels[lines[:, 0], :, None] * rows[lines[:, 1], None]).flatten(1)
    between_lines = torch.einsum("ak,bk,kj->abj", of_lines, of_lines, precisions.double().flatten(0, 1))
    of_columns = columns[places[2]]
    block = columns.new_empty(len(line_of), len(line_of))
    for line, to_others in enumerate(between_lines):
        block[line_of == line] = of_columns[line_of == line] @ (to_others[line_of] * of_columns).T
    return block
