"""Features of an image's texture, which a few latents cannot hold: window by window, and over the whole image.

Pixels are counted in grains. A grain is the smallest difference worth telling from none, and it keeps the logarithms of
flat regions finite.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

GRAINS_PER_SD = 250  # about the rounding error of an 8-bit photograph
# In grains. Larger first and second differences count alike, so that an object's edges do not drown a faint pattern.
FAINT, STRONG = 4.0, 8.0
WINDOW_STRIDE, MOST_WINDOWS = 4, 15  # along each side. A window is two strides wide
FLOOR = 1e-4  # added to a share or a power before its logarithm

TEXTURE_FEATURES = (
    "roughness across",
    "roughness down",
    "fine detail across",
    "fine detail down",
    "finest detail",
    "coarser detail across",
    "coarser detail down",
    "colour detail",
    "unevenness of the finest detail",
    "share of equal neighbours",
    "regular grid of edges",
    "straight edges",
    "vertical stripes",
    "strongest vertical line",
    "horizontal stripes",
    "strongest horizontal line",
    "repeating pattern",
)


class Texture(NamedTuple):
    """The texture features of N images."""

    images: Tensor  # (N, len(TEXTURE_FEATURES))
    windows: Tensor  # (N, rows, columns, features)


def grain_of(x: Tensor) -> float:
    """One grain for all images, from a sample of those that were trained on."""
    return float(x[x.isfinite()].double().std(correction=0)) / GRAINS_PER_SD or 1.0


def describe(x: Tensor, grain: float, grid: Sequence[int]) -> Texture:
    """Describe images (N, C, H, W) of any size, in a `grid` of (rows, columns) windows. The result is on the CPU."""
    x = x / grain
    grey = x.mean(1)
    framed = pad(grey, (2, 2, 2, 2), mode="replicate")
    # Arithmetic in place keeps the planes in the processor's cache.
    across, down = (_shifted(framed, 0, 1) - grey).abs_(), (_shifted(framed, 1, 0) - grey).abs_()
    edges = (_edge_pattern(_flatness(across).mean(1)) + _edge_pattern(_flatness(down).mean(2))) / 2
    curve_across, curve_down = _curvature(framed, 0, 1), _curvature(framed, 1, 0)
    limited_across, limited_down = curve_across.clamp(-STRONG, STRONG), curve_down.clamp(-STRONG, STRONG)
    finest = _curvature(pad(curve_across, (2, 2, 2, 2), mode="replicate"), 1, 0)
    coarser = [_curvature(framed, 0, 2), _curvature(framed, 2, 0)]
    bands = [across, down, curve_across, curve_down, finest, *coarser]
    energies = [_window_means(band.square_(), grid) for band in bands]
    detail = torch.stack([*energies, _colour_detail(x, grid)], -1).log1p()
    finest_detail = detail[..., TEXTURE_FEATURES.index("finest detail")]

    # 1 / (1 + step²) is 1 where a pixel equals its neighbour, and near 0 beyond a few grains.
    equal = _window_means(across.add_(1).reciprocal_() + down.add_(1).reciprocal_(), grid) / 2
    texture = [
        detail.mean((1, 2)),
        finest_detail.std((1, 2), correction=0),
        _log(equal.mean((1, 2))),
        edges,
        _stripes(limited_across.mean(1) / STRONG),
        _stripes(limited_down.mean(2) / STRONG),
        _repetition(limited_across.add_(limited_down)),
    ]
    typical_detail = finest_detail.flatten(1).median(1).values  # which a fault in one region does not move
    others = [
        equal,
        _window_means(grey, grid) / GRAINS_PER_SD,
        typical_detail[:, None, None].expand_as(equal),  # a window is also odd if it is unlike the rest
    ]
    return Texture(torch.column_stack(texture).cpu(), torch.cat([detail, torch.stack(others, -1)], -1).cpu())


def window_grid(size: Sequence[int]) -> tuple[int, int]:
    """How many rows and columns of windows cover an image of (H, W). Neighbours overlap by half."""
    rows, columns = (min(MOST_WINDOWS, max(1, side // WINDOW_STRIDE - 1)) for side in size)
    return rows, columns


def _window_means(planes: Tensor, grid: Sequence[int]) -> Tensor:
    """(N, H, W) to (N, rows, columns). Matrix products are much faster than pooling."""
    down, across = (_window_weights(side, count, planes.device) for side, count in zip(planes.shape[1:], grid))
    return down.expand(len(planes), -1, -1).bmm(planes) @ across.T


@lru_cache(maxsize=256)
def _window_weights(side: int, count: int, device: torch.device) -> Tensor:
    """(count, side): each row averages the pixels of one window."""
    stride = side / (count + 1)
    centres, pixels = stride * torch.arange(1, count + 1), torch.arange(side) + 0.5
    inside = ((pixels - centres[:, None]).abs() <= max(stride, 0.5)).float()
    return (inside / inside.sum(1, keepdim=True)).to(device)


def _shifted(framed: Tensor, down: int, across: int) -> Tensor:
    """Each pixel's neighbour at an offset, from planes with a frame of two pixels."""
    height, width = framed.shape[1] - 4, framed.shape[2] - 4
    return framed.narrow(1, 2 + down, height).narrow(2, 2 + across, width)


def _curvature(framed: Tensor, down: int, across: int) -> Tensor:
    """The second difference along an offset."""
    return (_shifted(framed, down, across) + _shifted(framed, -down, -across)).sub_(_shifted(framed, 0, 0), alpha=2)


def _colour_detail(x: Tensor, grid: Sequence[int]) -> Tensor:
    """The roughness of what the mean of the channels leaves out."""
    if x.shape[1] == 1:
        return x.new_zeros(len(x), *grid)
    colour = pad(x - x.mean(1, keepdim=True), (0, 1, 0, 1), mode="replicate")
    steps = colour.diff(dim=2)[..., :-1].square() + colour.diff(dim=3)[..., :-1, :].square()
    return _window_means(steps.mean(1), grid)


def _flatness(steps: Tensor) -> Tensor:
    """1 for no step, falling to a half at `FAINT`."""
    return (steps + FAINT).reciprocal_().mul_(FAINT)


def _edge_pattern(profile: Tensor) -> Tensor:
    """From how flat each column or row is: the strongest period, as blocks leave, and the mean power."""
    changes = profile.diff(dim=1, prepend=profile[:, :1])
    changes[:, -1] = 0  # the last step leads into the frame
    power = torch.fft.rfft(changes, n=2 * changes.shape[1]).abs().square()
    return _log(torch.stack([power.amax(1), power.mean(1)], 1))


def _stripes(profile: Tensor) -> Tensor:
    """From the mean curvature of each column or row: how far whole lines stand out, on average and at most."""
    power = profile.square()
    return _log(torch.stack([power.mean(1), power.amax(1)], 1))


def _repetition(planes: Tensor) -> Tensor:
    """How far the strongest wave, of any direction, stands above the others."""
    parts = torch.view_as_real(torch.fft.rfft2(planes, norm="ortho")).square_()
    power = (parts[..., 0] + parts[..., 1]).flatten(1)
    return _log(power.amax(1)) - _log(power.mean(1))


def _log(values: Tensor) -> Tensor:
    return (values + FLOOR).log()
