"""A user's picture or stack, whole and in its own units, with the pixels that were seen and their noise."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pyro_eavae.data.frames import VALUE_LIMIT, Frame, Layout, Stack
from pyro_eavae.errors import EavaeError
from pyro_eavae.restoration.blocks import cut_blocks
from pyro_eavae.restoration.estimation import estimate_noise, usual_range
from pyro_eavae.restoration.frames import NoisyFrame
from pyro_eavae.restoration.learning import SIDE
from pyro_eavae.restoration.noise import Noise

FEWEST_FOR_NOISE = 24**2  # pixels
WIDEST_RANGE = 1e6  # in sds of the noise, which float32 must still resolve
ENOUGH_FOR_NOISE = 128**2  # smaller frames of a stack share one estimate


@dataclass(frozen=True)
class Picture:
    """`pixels` and `seen` are (F, C, H, W). `frames` have what else the file said of each, such as its padding."""

    name: str
    pixels: np.ndarray
    seen: np.ndarray
    layout: Layout
    frames: list[Frame]
    key: str = ""

    @classmethod
    def of(cls, name: str, stack: Stack) -> "Picture":
        if (values := math.prod(stack.layout.shape)) > VALUE_LIMIT:
            raise EavaeError(f"It has {values:,} values, past the limit of {VALUE_LIMIT // 10**6} million. Split it.")
        frames = [stack.frame(number) for number in range(len(stack))]
        if len({frame.pixels.shape for frame in frames}) != 1:
            raise EavaeError("It holds no frames, or frames of different shapes.")
        pixels = np.stack([frame.pixels for frame in frames])
        if min(pixels.shape[2:]) < SIDE:
            raise EavaeError(
                f"It is too small: {pixels.shape[3]}×{pixels.shape[2]}, and each side needs {SIDE} pixels."
            )
        if pixels.dtype.kind == "b":
            raise EavaeError("It has only black and white, so its noise cannot be measured.")
        seen = np.isfinite(pixels)
        for its_seen, frame in zip(seen, frames):
            if frame.padding is not None:
                its_seen &= ~frame.padding
        frames = [replace(frame, pixels=own) for frame, own in zip(frames, pixels)]
        full_name = f"{name}[{stack.key}]" if stack.key else name
        return cls(full_name, pixels, seen, _layout(stack.layout, pixels.shape), frames, stack.key)

    def without(self, mask: np.ndarray) -> "Picture":
        """`mask` is False where pixels are missing. It has the shape of the picture, or of its frames or channels."""
        count, _, height, width = self.pixels.shape
        if mask.shape in ((height, width), (count, height, width)) and mask.shape != self.layout.shape:
            seen = mask.reshape(-1, 1, height, width)
        elif mask.ndim == len(self.layout.shape) and all(a in (1, b) for a, b in zip(mask.shape, self.layout.shape)):
            whole = np.broadcast_to(mask, self.layout.shape)
            seen = np.stack([self.layout.channels_first(whole[self.layout.index(number)]) for number in range(count)])
        else:
            raise EavaeError(f"Its shape is {self.layout.shape}, and that of its mask is {mask.shape}.")
        return replace(self, seen=self.seen & seen)

    def noises(self, sigma: float | None) -> list[list[Noise]]:
        """For each channel of each frame."""
        count, _, height, width = self.pixels.shape
        if not self.seen.any():
            raise EavaeError("Every pixel is missing. A mask is True, or white, where a pixel was seen.")
        groups = np.array_split(np.arange(count), max(1, count // math.ceil(ENOUGH_FOR_NOISE / (height * width))))
        noises = []
        for group in groups:
            pixels, seen = (array[group[0] : group[-1] + 1].swapaxes(0, 1) for array in (self.pixels, self.seen))
            noises += [[_noise(*channel, sigma) for channel in zip(pixels, seen)]] * len(group)
        if all(noise.is_blank for frame in noises for noise in frame):
            raise EavaeError("It is blank: every pixel has the same value, so there is nothing to restore.")
        return noises

    def noisy_frames(self, noises: list[list[Noise]]) -> list[NoisyFrame]:
        return [NoisyFrame(*parts) for parts in zip(self.pixels, self.seen, noises)]


def _noise(pixels: np.ndarray, seen: np.ndarray, sigma: float | None) -> Noise:
    values = pixels[seen]
    if not values.size or values.min() == values.max():
        return Noise.blank(float(values[0]) if values.size else 0.0)
    blocks = cut_blocks(pixels, seen)
    noise = estimate_noise(values, blocks)
    can_be_measured = values.size >= FEWEST_FOR_NOISE and len(blocks.mean) > 0
    if sigma is None and not can_be_measured:
        raise EavaeError("It is too small, or too few of its pixels were seen, to measure its noise. Give --sigma.")
    if sigma is not None:
        noise = replace(noise, variance=sigma**2, slope=0.0, measured_sd=noise.sd if can_be_measured else None)
    if noise.most - noise.least > WIDEST_RANGE * min(noise.sd, usual_range(values)):
        raise EavaeError(
            f"Its values run from {noise.least:g} to {noise.most:g}, over a million times its noise. "
            "If one of them stands for missing data, make it NaN, or give a mask."
        )
    return noise


def _layout(stored: Layout, shape: tuple[int, ...]) -> Layout:
    """The file's own, unless a palette, alpha or a rotation has changed the frames' shape."""
    count, channels, height, width = shape
    if stored.frame_shape == shape[1:]:
        return stored
    sizes = {axis: size for axis, size in zip("QYXS", (count, height, width, channels)) if size > 1}
    return Layout(tuple(sizes.values()), "".join(sizes))
