"""Stored pixel values to [0, 1]: by the format's range or the user's, never by the image's own."""

from typing import Annotated

import numpy as np
import torch
from pydantic import AfterValidator
from torch import Tensor

from pyro_eavae.errors import EavaeError


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if not bounds[0] < bounds[1]:
        raise ValueError("LOW must be below HIGH")
    return bounds


Range = Annotated[tuple[float, float], AfterValidator(_ordered)]


class AmbiguousRange(EavaeError):
    """The file does not say which value is white."""


def to_unit_range(
    pixels: np.ndarray, stated: Range | None, bits: int | None = None, is_inverted: bool = False
) -> Tensor:
    """Stored pixels (..., H, W, C) as float32 (..., C, H, W). Alpha is laid over black.

    `stated` is the user's range, and `bits` the depth that the file declares beyond its data type.
    """
    if pixels.dtype.kind not in "buif":
        raise EavaeError(f"It holds values of type {pixels.dtype}, not pixels.")
    has_alpha = pixels.shape[-1] in (2, 4)
    colours = pixels[..., :-1] if has_alpha else pixels
    least, most = float(colours.min()), float(colours.max())
    if not np.isfinite([least, most]).all():
        raise EavaeError("It has NaN or infinite pixels.")
    low, high = _range(colours, least, most, stated, bits)
    unit = (high - colours.astype("f8") if is_inverted else colours.astype("f8") - low) / (high - low)
    if has_alpha:
        alpha = pixels[..., -1:]
        unit *= alpha / (np.iinfo(alpha.dtype).max if alpha.dtype.kind == "u" and alpha.max() > high else high)
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(unit, -1, -3), "f4"))


def _range(pixels: np.ndarray, least: float, most: float, stated: Range | None, bits: int | None) -> Range:
    values = f"Its values run from {least:g} to {most:g}"
    dtype = pixels.dtype
    fits_unit = dtype.kind == "f" and bits is None and least >= 0 and most <= 1
    # A range of whole counts, such as 0 to 4095, is not meant for a picture that holds only fractions of one count.
    if dtype.kind == "b" or (fits_unit and (not stated or (stated[1] - stated[0] >= 255 and (pixels % 1).any()))):
        return 0, 1
    if dtype.kind == "u" and (depth := bits or 8 * dtype.itemsize) < 16:  # the file itself says what white is
        stated = 0, 2**depth - 1
    if stated:
        if least < stated[0] or most > stated[1]:
            raise EavaeError(f"{values}, outside the intensity range {stated[0]:g} to {stated[1]:g}.")
        return stated
    bits = bits or (16 if dtype.kind == "u" and dtype.itemsize == 2 else None)
    if bits is None or least < 0 or most >= 2**bits:
        raise AmbiguousRange(f"{values}, and it does not say which is white. Give --intensity-range LOW HIGH.")
    if bits == 16 and 0 < most < 2**12:
        raise AmbiguousRange(
            f"{values}: it could be 12 bits stored in 16, or a dark 16-bit image. Give --intensity-range 0 4095, "
            "or 0 65535."
        )
    return 0, 2**bits - 1
