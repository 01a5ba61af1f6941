"""What every reader gives: stacks of frames, in the file's own units."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pyro_eavae.errors import EavaeError

PIXEL_LIMIT = 64_000_000
VALUE_LIMIT = 4 * PIXEL_LIMIT  # over all channels
MOST_FRAMES = 10**8

# By EXIF's and TIFF's orientation code: whether rows and columns are exchanged, and which are then reversed.
ORIENTATIONS = {
    2: (False, (2,)),
    3: (False, (1, 2)),
    4: (False, (1,)),
    5: (True, ()),
    6: (True, (2,)),
    7: (True, (1, 2)),
    8: (True, (1,)),
}


@dataclass(frozen=True)
class Frame:
    """One picture. `pixels` is (C, H, W), without alpha, and may hold NaN.

    `white` is the largest value of the file's depth, or None if it has none, as floats and signed values do not.
    `has_units` marks a measurement, such as Hounsfield units, whose range that depth does not bound.
    `opacity`, from 0 to 1, and `padding`, True outside the scanned field, are (1, H, W).
    """

    pixels: np.ndarray
    white: int | None
    has_units: bool = False
    is_inverted: bool = False
    opacity: np.ndarray | None = None
    padding: np.ndarray | None = None

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Frame":
        """A frame that declares nothing but its data type."""
        if pixels.dtype.kind not in "buif":
            raise EavaeError(f"It holds values of type {pixels.dtype}, not pixels.")
        if pixels.dtype.kind == "b":
            return cls(pixels, 1)
        has_depth = pixels.dtype.kind == "u" and pixels.itemsize <= 2
        return cls(pixels, np.iinfo(pixels.dtype).max if has_depth else None)

    def with_alpha(self, channel: int, is_premultiplied: bool = False) -> "Frame":
        """Take this channel out of the pixels, as their opacity."""
        alpha, colours = self.pixels[[channel]], np.delete(self.pixels, channel, axis=0)
        opaque = self.white or (1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max)
        return replace(self, pixels=colours, opacity=None if is_premultiplied else (alpha / opaque).clip(0, 1))

    def upright(self, orientation: int) -> "Frame":
        if orientation not in ORIENTATIONS:
            return self
        is_transposed, reversed_axes = ORIENTATIONS[orientation]

        def turned(values: np.ndarray) -> np.ndarray:
            return np.flip(values.swapaxes(1, 2) if is_transposed else values, reversed_axes)

        return replace(self, pixels=turned(self.pixels), opacity=None if self.opacity is None else turned(self.opacity))


@dataclass(frozen=True)
class Layout:
    """How frames lie in an array. `axes` has a letter for each dimension, as in tifffile.

    Y and X are rows and columns, C and S are channels, and any other letter counts frames.
    """

    shape: tuple[int, ...]
    axes: str

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self._frame_axes)

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        *channels, height, width = (self.shape[axis] for axis in self._picture_axes)
        return math.prod(channels), height, width

    def index(self, number: int) -> tuple[int | slice, ...]:
        """What picks one frame out of the array."""
        places = np.unravel_index(number, [self.shape[axis] for axis in self._frame_axes])
        fixed = dict(zip(self._frame_axes, map(int, places)))
        return tuple(fixed.get(axis, slice(None)) for axis in range(len(self.shape)))

    def channels_first(self, picked: np.ndarray) -> np.ndarray:
        """What `index` picked, as (C, H, W)."""
        ranks = np.argsort(np.argsort(self._picture_axes))
        return np.asarray(picked).transpose(ranks).reshape(self.frame_shape)

    def stored(self, frames: np.ndarray) -> np.ndarray:
        """Frames (F, C, H, W) in this layout."""
        order = [*self._frame_axes, *self._picture_axes]
        return frames.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))

    @property
    def _frame_axes(self) -> list[int]:
        return [axis for axis, letter in enumerate(self.axes) if letter not in "CSYX"]

    @property
    def _picture_axes(self) -> list[int]:
        return [self.axes.index(letter) for letter in "CSYX" if letter in self.axes]


@dataclass(frozen=True)
class Stack:
    """The frames of one array, series or file. `frame` decodes one, by its number, while the file is open.

    Unless it `is_alone` in its file, `key` may name it. A palette, alpha or a rotation makes the frames differ from
    what `layout` says is stored.
    """

    layout: Layout
    frame: Callable[[int], Frame]
    key: str = ""
    is_alone: bool = True

    def __post_init__(self) -> None:
        check_size(*self.layout.frame_shape)
        if len(self) > MOST_FRAMES:
            raise EavaeError(f"It declares {len(self):,} frames, past the limit of {MOST_FRAMES:,}.")

    def __len__(self) -> int:
        return self.layout.count

    def values(self) -> np.ndarray:
        """All pixels, as (F, C, H, W)."""
        return np.stack([self.frame(number).pixels for number in range(len(self))])


def stack_or_refusal(make: Callable[[], Stack], key: str, is_alone: bool) -> Stack:
    """One of a file's stacks. If it cannot be made, one whose only frame says why, and the rest are still read."""
    try:
        return replace(make(), key=key, is_alone=is_alone)
    except EavaeError as error:
        reason = str(error)

    def refuse(_number: int) -> Frame:
        raise EavaeError(reason)

    return Stack(Layout((1, 1), "YX"), refuse, key, is_alone)


def check_size(channels: int, height: int, width: int) -> None:
    if width * height > PIXEL_LIMIT:
        raise EavaeError(f"It is {width}×{height}, past the limit of {PIXEL_LIMIT // 10**6} megapixels.")
    if channels * width * height > VALUE_LIMIT:
        raise EavaeError(
            f"It is {width}×{height} with {channels} channels, past the limit of {VALUE_LIMIT // 10**6} million values."
        )
    if not channels * width * height:
        raise EavaeError("It holds no pixels.")
