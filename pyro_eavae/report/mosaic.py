"""Many images as one picture."""

import io
import math

import numpy as np
from PIL import Image

WHITE, MAGENTA = 255, np.reshape([255, 0, 255], (3, 1, 1))
LEAST_WIDTH, DARK = 512, 0.4
STRAY_SHARE, OVERSHOOT = 0.0025, 0.25  # a few pixels may be anywhere, and the rest a little past [0, 1]


def mosaic(images: np.ndarray, each: bool = False) -> np.ndarray:
    """Images (rows, columns, C, H, W), or (N, C, H, W) in a square, as RGB bytes (height, width, 3).

    Pixels in [0, 1] show as they are, or stretched if all are dark. Signed ones show 0 as mid-grey, on one scale for
    all or, with `each`, per image. The first row, which has the real images, decides which they are and sets that
    scale, unless it is blank. Channels that are neither grey nor colour lie side by side. NaN is magenta.
    """
    if images.shape[-3] not in (1, 3):
        images = np.concatenate(np.split(images, images.shape[-3], axis=-3), axis=-1)
    is_missing, images = np.isnan(images).any(-3, keepdims=True), np.nan_to_num(images)
    real = images[0] if images.ndim == 5 and np.ptp(images[0, 0]) else images
    darkest, brightest = np.quantile(real, [STRAY_SHARE, 1 - STRAY_SHARE])
    if each or darkest < -OVERSHOOT or brightest > 1 + OVERSHOOT:
        reach = np.abs(images).max((-3, -2, -1), keepdims=True) if each else max(-darkest, brightest)
        images = 0.5 + images / np.maximum(2 * reach, 1e-12)
    elif 0 < brightest < DARK:
        images = images / brightest
    columns = images.shape[1] if images.ndim == 5 else math.ceil(math.sqrt(len(images)))
    tiles = np.where(is_missing, MAGENTA, (255 * images.clip(0, 1)).round()).reshape(-1, 3, *images.shape[-2:])
    # White tiles fill the last row, and each tile has a white line below it and to its right.
    tiles = np.pad(tiles.astype("u1"), [(0, -len(tiles) % columns), (0, 0), (0, 1), (0, 1)], constant_values=WHITE)
    return np.block(list(map(list, np.split(tiles, len(tiles) // columns)))).transpose(1, 2, 0)[:-1, :-1]


def as_png(grid: np.ndarray, least_width: int = LEAST_WIDTH) -> bytes:
    """Enlarged by a whole factor, so that pixels stay sharp."""
    zoom = math.ceil(least_width / grid.shape[1])
    content = io.BytesIO()
    Image.fromarray(grid.repeat(zoom, 0).repeat(zoom, 1)).save(content, "PNG")
    return content.getvalue()
