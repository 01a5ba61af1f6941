"""Many images as one picture."""

import io
import math

import numpy as np
from PIL import Image

GAP_COLOUR = (255, 255, 255)
LEAST_WIDTH, DARK = 512, 0.4
STRAY_SHARE, OVERSHOOT = 0.0025, 0.25  # a few pixels may be anywhere, and the rest a little past [0, 1]


def mosaic(images: np.ndarray, each: bool = False) -> np.ndarray:
    """Images (rows, columns, C, H, W), or (N, C, H, W) in a square, as RGB bytes (height, width, 3).

    Pixels in [0, 1] show as they are, or stretched if all are dark. Signed ones show 0 as mid-grey, on one scale for
    all or, with `each`, per image. The first row, which has the real images, decides which they are and sets that
    scale, unless it is blank. Channels that are neither grey nor colour lie side by side.
    """
    images = np.nan_to_num(images)
    if images.shape[-3] not in (1, 3):
        images = np.concatenate(np.split(images, images.shape[-3], axis=-3), axis=-1)
    real = images[0] if images.ndim == 5 and np.ptp(images[0, 0]) else images
    darkest, brightest = np.quantile(real, [STRAY_SHARE, 1 - STRAY_SHARE])
    if each or darkest < -OVERSHOOT or brightest > 1 + OVERSHOOT:
        reach = np.abs(images).max((-3, -2, -1), keepdims=True) if each else max(-darkest, brightest)
        images = 0.5 + images / np.maximum(2 * reach, 1e-12)
    elif 0 < brightest < DARK:
        images = images / brightest
    columns = images.shape[1] if images.ndim == 5 else math.ceil(math.sqrt(len(images)))
    tiles = (255 * images.clip(0, 1)).round().astype("u1").reshape(-1, *images.shape[-3:]).transpose(0, 2, 3, 1)
    height, width = tiles.shape[1] + 1, tiles.shape[2] + 1
    grid = np.full((math.ceil(len(tiles) / columns) * height - 1, columns * width - 1, 3), GAP_COLOUR, "u1")
    for index, tile in enumerate(tiles):
        top, left = index // columns * height, index % columns * width
        grid[top : top + height - 1, left : left + width - 1] = tile if tile.shape[-1] == 3 else tile[..., :1]
    return grid


def as_png(grid: np.ndarray, least_width: int = LEAST_WIDTH) -> bytes:
    """Enlarged by a whole factor, so that pixels stay sharp."""
    zoom = math.ceil(least_width / grid.shape[1])
    content = io.BytesIO()
    Image.fromarray(grid.repeat(zoom, 0).repeat(zoom, 1)).save(content, "PNG")
    return content.getvalue()
