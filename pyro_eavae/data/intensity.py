"""Stored pixel values to [0, 1]: by the format's range or the user's, never by the image's own."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from pydantic import AfterValidator
from torch import Tensor

from pyro_eavae.data.frames import Frame
from pyro_eavae.errors import EavaeError

WHITE_12, WHITE_16 = 2**12 - 1, 2**16 - 1
HIGHEST_FLOAT_WHITE = 2
NOISY_MEANS = (-0.5, 1.5)  # noise takes single floats anywhere, but not their mean
NOT_FINITE = "It has NaN or infinite pixels."


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if not bounds[0] < bounds[1]:
        raise ValueError("LOW must be below HIGH")
    return bounds


Range = Annotated[tuple[float, float], AfterValidator(_ordered)]
OutOfRange = Literal["refuse", "clip", "keep"]


class Scaling(NamedTuple):
    """The user's black and white, and what becomes of values beyond them.

    Runs of format 1 were trained with a `stated` range that held `only_from_16_bits`.
    """

    stated: Range | None = None
    out_of_range: OutOfRange = "refuse"
    only_from_16_bits: bool = False


BY_THE_FILE = Scaling()


class AmbiguousRange(EavaeError):
    """The file does not say which value is white."""


def to_unit_range(frame: Frame, scaling: Scaling) -> Tensor:
    """A frame's pixels as float32, with black at 0 and white at 1. What is transparent or padding is black."""
    measured = frame.pixels if frame.padding is None else frame.pixels[~frame.padding]
    if not measured.size:
        return torch.zeros(frame.pixels.shape, dtype=torch.float32)
    least, most = float(measured.min()), float(measured.max())
    if not np.isfinite([least, most]).all():
        raise EavaeError(NOT_FINITE)
    values = f"Its values run from {least:g} to {most:g}"
    if scaling.stated and _is_meant_for(frame, scaling, least, most):
        low, high = scaling.stated
    else:
        low, high = 0, _white(frame, scaling, values, least, most, measured)
    if scaling.out_of_range == "refuse" and (least < low or most > high):
        raise EavaeError(
            f"{values}, outside the intensity range {low:g} to {high:g}. Widen --intensity-range, or give "
            "--out-of-range clip or keep."
        )
    unit = frame.pixels.astype("f8")
    unit = high - unit if frame.is_inverted else np.subtract(unit, low, out=unit)
    unit /= high - low
    if scaling.out_of_range == "clip":
        unit.clip(0, 1, out=unit)
    if frame.opacity is not None:
        unit *= frame.opacity
    if frame.padding is not None:
        unit[frame.padding] = 0
    return torch.from_numpy(unit).float().contiguous()


def _is_meant_for(frame: Frame, scaling: Scaling, least: float, most: float) -> bool:
    """One range serves a mixed folder, so it passes over the files that it cannot describe."""
    assert scaling.stated
    (low, high), kind = scaling.stated, frame.pixels.dtype.kind
    if kind == "b":
        return False
    if kind == "f" and not frame.has_units:  # a range of whole counts is not meant for fractions of one count
        return not (least >= 0 and most <= 1 and high - low >= 255 and (frame.pixels % 1).any())
    if kind != "u" or frame.white is None or frame.white >= WHITE_16:
        return True
    if scaling.only_from_16_bits:
        return False
    is_for_floats = high <= HIGHEST_FLOAT_WHITE < most
    return frame.has_units or (low >= 0 and high <= frame.white and not is_for_floats)


def _white(frame: Frame, scaling: Scaling, values: str, least: float, most: float, measured: np.ndarray) -> float:
    """White by the file alone."""
    ask = f"{values}, and it does not say which is white. Give --intensity-range LOW HIGH"
    if frame.pixels.dtype.kind == "f" and not frame.has_units:
        is_noisy = not (least >= 0 and most <= 1) and NOISY_MEANS[0] <= measured.mean(dtype="f8") <= NOISY_MEANS[1]
        if (least >= 0 and most <= 1) or (is_noisy and scaling.out_of_range != "refuse"):
            return 1
        raise AmbiguousRange(ask + (", or --out-of-range keep if noise took them past 0 and 1." if is_noisy else "."))
    if frame.white is None or least < 0 or most > frame.white:
        raise AmbiguousRange(ask + ".")
    if frame.white == WHITE_16 and 0 < most <= WHITE_12:
        raise AmbiguousRange(
            f"{values}: it could be 12 bits stored in 16, or a dark 16-bit image. Give --intensity-range 0 4095, "
            "or 0 65535."
        )
    return frame.white
