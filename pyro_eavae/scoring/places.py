"""Where in a picture its patches lie."""

import torch
from torch import Tensor

from pyro_eavae.data.preparation import tile_grid
from pyro_eavae.scoring.inputs import Prepared


def size_of(item: Prepared) -> tuple[int, int]:
    return item.size or (item.x.shape[2], item.x.shape[3])


def patch_starts(item: Prepared) -> tuple[Tensor, Tensor]:
    """The first pixel row of each row of a picture's patches, and the first pixel column of each column."""
    if len(item.x) == 1:
        return torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    (height, width), side = size_of(item), item.x.shape[-1]
    # Pixel numbers are cut just as the pixels were.
    rows = tile_grid(torch.arange(height)[:, None].expand(1, height, side), side)[:, 0, 0, 0, 0]
    columns = tile_grid(torch.arange(width).expand(1, side, width), side)[0, :, 0, 0, 0]
    return rows, columns


def patch_corners(item: Prepared) -> Tensor:
    """The row and column of each patch's top left pixel, (K, 2)."""
    return torch.cartesian_prod(*patch_starts(item))
