"""What every reader gives and every writer takes: stacks of frames, in the file's units."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from pyro_eavae.errors import EavaeError

PIXEL_LIMIT = 64_000_000
VALUE_LIMIT = 4 * PIXEL_LIMIT  # over all channels
MOST_FRAMES = 10**8

# What is written: pixels of the same type as the file's, pixels as floats, or their standard deviations.
Kind = Literal["same", "float", "sd"]

# EXIF's and TIFF's orientation codes: those that exchange rows and columns, and the axes that each then reverses.
TRANSPOSING = (5, 6, 7, 8)
REVERSED_AXES = {2: (2,), 3: (1, 2), 4: (1,), 6: (2,), 7: (1, 2), 8: (1,)}


@dataclass(frozen=True)
class Frame:
    """One picture, with what its file says about the pixels.

    Attributes
    ----------
    pixels
        (C, H, W), without alpha. They may hold NaN.
    white
        The largest value of the file's depth. Floats and signed values have none.
    step
        The spacing of the values that the file can store, or 0 if it stores floats.
    has_units
        Whether the pixels are a measurement, such as Hounsfield units, whose range the depth does not bound.
    is_inverted
        Whether the lowest value is shown as white.
    alpha, is_premultiplied
        The opacity (1, H, W), where 1 is opaque, and whether the pixels have been multiplied by it.
    missing
        (C, H, W), True where the file stores its mark for "no data".
    orientation
        The EXIF code by which the stored pixels were turned upright.
    patient
        Who is shown, in a DICOM file.
    is_read_otherwise
        Whether a lookup table, a palette's byte order or a mark for no data makes the values differ from those shown.
    """

    pixels: np.ndarray
    white: int | None
    step: float = 1
    has_units: bool = False
    is_inverted: bool = False
    alpha: np.ndarray | None = None
    is_premultiplied: bool = False
    missing: np.ndarray | None = None
    orientation: int = 1
    patient: str = ""
    is_read_otherwise: bool = False

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Frame":
        """A frame that declares nothing but its data type."""
        if pixels.dtype.kind not in "buif":
            raise EavaeError(f"It holds values of type {pixels.dtype}, not pixels.")
        if pixels.dtype.kind == "b":
            return cls(pixels, 1)
        has_depth = pixels.dtype.kind == "u" and pixels.itemsize <= 2
        return cls(pixels, np.iinfo(pixels.dtype).max if has_depth else None, step=int(pixels.dtype.kind != "f"))

    @property
    def has_data(self) -> np.ndarray:
        """(C, H, W), False at NaN, infinities and the file's mark for no data."""
        return np.isfinite(self.pixels) if self.missing is None else np.isfinite(self.pixels) & ~self.missing

    def split_alpha(self, channel: int, is_premultiplied: bool = False) -> "Frame":
        """Take this channel out of the pixels, as their alpha."""
        alpha, colours = self.pixels[[channel]] / self._opaque, np.delete(self.pixels, channel, axis=0)
        return replace(self, pixels=colours, alpha=alpha, is_premultiplied=is_premultiplied)

    def samples(self, alpha_channel: int = -1) -> np.ndarray:
        """The pixels with their alpha, if they have any, put back as this channel."""
        if self.alpha is None:
            return self.pixels
        alpha = self.alpha if self.pixels.dtype.kind == "f" else (self.alpha * self._opaque).round()
        return np.insert(self.pixels, [alpha_channel % (len(self.pixels) + 1)], alpha, axis=0)

    def upright(self, orientation: int) -> "Frame":
        def turn(values: Any) -> Any:
            values = values.swapaxes(1, 2) if orientation in TRANSPOSING else values
            return np.flip(values, REVERSED_AXES.get(orientation, ()))

        arrays = {name: turn(values) for name, values in vars(self).items() if isinstance(values, np.ndarray)}
        return replace(self, **arrays, orientation=orientation)

    def as_stored(self) -> "Frame":
        """Undo `upright`. Every orientation is its own inverse, but for the two quarter turns."""
        return replace(self.upright({6: 8, 8: 6}.get(self.orientation, self.orientation)), orientation=self.orientation)

    @property
    def _opaque(self) -> int:
        return 1 if self.pixels.dtype.kind == "f" else self.white or np.iinfo(self.pixels.dtype).max


@dataclass(frozen=True)
class Layout:
    """How frames lie in an array. `axes` has a letter for each dimension, as in tifffile.

    Y and X are rows and columns, C and S are channels, and any other letter counts frames.
    """

    shape: tuple[int, ...]
    axes: str

    @classmethod
    def interleaved(cls, count: int, channels: int, height: int, width: int) -> "Layout":
        """Frames with their channels last. One frame or one channel has no axis."""
        sizes = zip("QYXS", (count, height, width, channels))
        kept = {axis: size for axis, size in sizes if size != 1 or axis in "YX"}
        return cls(tuple(kept.values()), "".join(kept))

    def planar(self, channels: int) -> "Layout":
        """The same frames, with a page for each of so many channels."""
        if self.axes.endswith("YX") and "S" not in self.axes and channels == self.frame_shape[0]:
            return self
        sizes = [(self.axes[axis], self.shape[axis]) for axis in self._frame_axes] + [("C", channels)] * (channels > 1)
        return Layout((*(size for _, size in sizes), *self.frame_shape[1:]), "".join(axis for axis, _ in sizes) + "YX")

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

    `key` names it, if it is one of an archive's several arrays. A palette, alpha or a rotation makes the frames differ
    from what `layout` says is stored.
    """

    layout: Layout
    frame: Callable[[int], Frame]
    key: str = ""
    is_alone: bool = True

    def __post_init__(self) -> None:
        channels, height, width = self.layout.frame_shape
        if width * height > PIXEL_LIMIT:
            raise EavaeError(f"It is {width}×{height}, past the limit of {PIXEL_LIMIT // 10**6} megapixels.")
        if channels * width * height > VALUE_LIMIT:
            raise EavaeError(f"With {channels} channels it is past the limit of {VALUE_LIMIT // 10**6} million values.")
        if len(self) > MOST_FRAMES:
            raise EavaeError(f"It declares {len(self):,} frames, past the limit of {MOST_FRAMES:,}.")
        if 0 in self.layout.shape:
            raise EavaeError("It holds no pixels.")

    def __len__(self) -> int:
        return self.layout.count

    def frames(self) -> list[Frame]:
        return [self.frame(number) for number in range(len(self))]

    def values(self) -> np.ndarray:
        """All pixels, as (F, C, H, W)."""
        return np.stack([frame.pixels for frame in self.frames()])


class Revision(NamedTuple):
    """New pixels for the file `original`: each of its stacks, with frames that are turned as the file stores them.

    `recipe` tells one set of revisions from another that was made with other settings.
    """

    original: Path
    stacks: list[Stack]
    kind: Kind
    recipe: str


class Metadata(NamedTuple):
    """What a TIFF can say of a picture from another format. Only the first two go into an sd file."""

    geometry: dict[str, Any] = {}
    dpi: tuple[float, float] | None = None
    texts: dict[str, str] = {}
    icc_profile: bytes | None = None
    exif: Any = None
