"""What a user hands to `restore`: files, folders and arrays, with their masks. Each is read whole, in its units."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pyro_eavae.data.formats.frames import VALUE_LIMIT, Frame, Layout, Stack
from pyro_eavae.data.formats.io import read_stacks, reading
from pyro_eavae.data.inputs import stack_of
from pyro_eavae.data.pictures import find_files, path_below
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.files import digest
from pyro_eavae.restoration.planes import TOO_FEW, Camera, FrameNoise, NoisyFrame, measure_noise, stabilised
from pyro_eavae.restoration.spikes import find_spikes
from pyro_eavae.restoration.tiling import SIDE

ENOUGH_FOR_NOISE = 128**2  # pixels: smaller frames of a stack share one estimate
FEWEST_FOR_NOISE = 24**2
# The steps of log roughness within which frames count as alike. The second is divided by √pixels.
LIKE_NOISE, ROUGHNESS_ERROR = 0.2, 8
MASK_RULE = "a mask is True, or white, where a pixel was seen"


@dataclass(frozen=True)
class NoisyStack:
    """A picture or stack. `pixels` and `seen` are (F, C, H, W), and `frames` have what else the file said of each.

    `masked_share` is the share of the pixels that a mask hides. Once they are found, `noises` has the noise of each
    frame, and `suspect` and `real` are the two masks of `find_spikes`, shaped like `seen`.
    """

    name: str
    pixels: np.ndarray
    seen: np.ndarray
    layout: Layout
    frames: list[Frame]
    masked_share: float = 0.0
    noises: Sequence[FrameNoise] = ()
    suspect: Any = None
    real: Any = None

    @classmethod
    def of(cls, name: str, stack: Stack) -> "NoisyStack":
        if (values := math.prod(stack.layout.shape)) > VALUE_LIMIT:
            raise EavaeError(f"It has {values:,} values, past the limit of {VALUE_LIMIT // 10**6} million. Split it.")
        frames = stack.frames()
        if len({frame.pixels.shape for frame in frames}) > 1:
            raise EavaeError("Its frames have different shapes.")
        pixels = np.stack([frame.pixels for frame in frames])
        height, width = pixels.shape[2:]
        if min(height, width) < SIDE:
            raise EavaeError(f"It is too small: {width}×{height}, and each side needs {SIDE} pixels.")
        if pixels.dtype.kind == "b":
            raise EavaeError("It has only black and white, so its noise cannot be measured.")
        seen = np.stack([frame.has_data for frame in frames])
        frames = [replace(frame, pixels=view) for frame, view in zip(frames, pixels)]  # one copy is enough
        # A palette, alpha or a rotation makes the frames differ from what the file stores.
        layout = stack.layout if stack.layout.frame_shape == pixels.shape[1:] else Layout.interleaved(*pixels.shape)
        return cls(f"{name}[{stack.key}]" if stack.key else name, pixels, seen, layout, frames)

    def masked(self, mask: np.ndarray) -> "NoisyStack":
        """`mask` is False where pixels are missing. It has the shape of the picture, or of its frames or channels."""
        count, _, height, width = self.pixels.shape
        if mask.shape in ((height, width), (count, height, width)) and mask.shape != self.layout.shape:
            seen = mask.reshape(-1, 1, height, width)
        elif mask.ndim == len(self.layout.shape) and all(a in (1, b) for a, b in zip(mask.shape, self.layout.shape)):
            whole = np.broadcast_to(mask, self.layout.shape)
            seen = np.stack([self.layout.channels_first(whole[self.layout.index(number)]) for number in range(count)])
        else:
            raise EavaeError(f"Its shape is {self.layout.shape}, and that of its mask is {mask.shape}.")
        return replace(self, seen=self.seen & seen, masked_share=1 - float(seen.mean()))

    def without_spikes(self) -> "NoisyStack":
        """The picture with its spikes found, and the suspect ones unseen.

        A pixel that is suspect in one channel is hidden in all, so that the channels can be restored together.
        """
        found = np.zeros((2, *self.seen[:, :1].shape), bool)
        for number, (pixels, seen, noise) in enumerate(self.noisy_frames()):
            for readings, channel in zip(stabilised(pixels, seen, noise.channels).numpy(), noise.channels):
                if not (channel.is_absent or channel.is_from_gaps):  # in a drawing, a lone pixel is a dot
                    found[:, number, 0] |= find_spikes(readings)
        suspect, real = found[0] & self.seen, found[1] & self.seen
        return replace(self, seen=self.seen & ~suspect, suspect=suspect, real=real)

    def measured(self, camera: Camera | None) -> "NoisyStack":
        """The picture with its `noises` measured. Small frames of about the same roughness share one estimate."""
        count, _, height, width = self.pixels.shape
        if not self.seen.any():
            raise EavaeError(f"Every pixel is missing ({MASK_RULE}).")
        if camera is None and self.seen.any(1).sum() < FEWEST_FOR_NOISE:
            raise EavaeError(TOO_FEW)
        together = math.ceil(ENOUGH_FOR_NOISE / (height * width))
        grades = _roughness_grades(self.pixels, self.seen) if together > 1 else np.zeros(count)
        noises: dict[int, FrameNoise] = {}
        for alike in (np.flatnonzero(grades == grade) for grade in np.unique(grades)):
            for group in np.array_split(alike, max(1, len(alike) // together)):
                noises |= dict.fromkeys(group, measure_noise(self.pixels[group], self.seen[group], camera))
        if all(noise.is_blank for noise in noises.values()):
            raise EavaeError("It is blank: every pixel has the same value, so there is nothing to restore.")
        return replace(self, noises=[noises[number] for number in range(count)])

    def noisy_frames(self) -> list[NoisyFrame]:
        return [NoisyFrame(*parts) for parts in zip(self.pixels, self.seen, self.noises)]


@dataclass(frozen=True)
class Input:
    """One file or array. `relative` is the path of its output.

    It is read once to train and again to be restored, so that only one need be in memory. Only its noise is kept.
    """

    content: Any
    name: str
    relative: Path
    mask: Any = None
    _noises: dict[str, Sequence[FrameNoise]] = field(default_factory=dict)  # by checksum, since a file may change

    def measured(self, camera: Camera | None) -> Iterator[NoisyStack]:
        """Its pictures, with their noise measured and their spikes found."""
        for picture in self.read():
            if (key := digest([picture.pixels, picture.seen])) not in self._noises:
                first = picture.measured(camera).without_spikes()
                self._noises[key] = first.measured(camera).noises if first.suspect.any() else first.noises
            yield replace(picture, noises=self._noises[key]).without_spikes()

    def read(self) -> list[NoisyStack]:
        if is_path(self.content):
            pictures = [NoisyStack.of(self.name, stack) for stack in read_stacks(self.content)]
        else:
            is_colour_first = getattr(self.content, "shape", ())[:-2] == (3,)  # as torch has it
            values = self.content.data if np.ma.is_masked(self.content) else self.content  # in their exact type
            with reading():
                pictures = [NoisyStack.of(self.name, stack_of(values, 3 if is_colour_first else None))]
        if np.ma.is_masked(self.content):
            pictures = [picture.masked(~np.ma.getmaskarray(self.content)) for picture in pictures]
        if self.mask is None:
            return pictures
        return [picture.masked(_read_mask(self.mask, picture)) for picture in pictures]


def _roughness_grades(pixels: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """A whole number for each frame, which changes where the finest detail of a channel does by more than chance."""
    grades, (height, width) = [], pixels.shape[2:]
    for frame, its_seen in zip(pixels, seen):
        finest = np.abs(np.diff(np.diff(np.where(its_seen, frame, np.nan), axis=1), axis=2))
        grades.append([np.log(np.median(each[each > 0])) if (each > 0).any() else 0 for each in finest])
    steps = (grades - np.median(grades, 0)) / max(LIKE_NOISE, ROUGHNESS_ERROR / (height * width) ** 0.5)
    return np.unique(steps.round() + 0, axis=0, return_inverse=True)[1]


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def find_inputs(pictures: Any, masks: Any, out: Path | None) -> list[Input]:
    """In the order given. A folder's files are in the order of their names."""
    items = [pictures] if _is_single(pictures) else list(pictures)
    if not items:
        raise UsageError("There are no pictures to restore.")
    mask_files = find_files([masks]) if is_path(masks) else []
    taken = set(map(os.path.realpath, mask_files))
    paths = [Path(os.path.abspath(item)) for item in items if is_path(item)]
    folders = [path if path.is_dir() else path.parent for path in paths]
    root = os.path.commonprefix([folder.parts for folder in folders])
    found: list[tuple[Any, str, Path]] = []
    for number, item in enumerate(items):
        if is_path(item):
            files = [file for file in find_files([item], without=out) if os.path.realpath(file) not in taken]
            found += [(file, file, path_below(root, Path(os.path.abspath(file)))) for file in files]
        else:
            found.append((item, f"picture {number}", Path(f"picture-{number}.npy")))
    if not found:
        raise UsageError("Every picture is also a mask. Keep the masks in a folder of their own.")
    if is_path(masks) and os.path.isdir(masks):
        masks = _masks_by_name([relative for *_, relative in found], mask_files, masks)
    elif masks is None or _is_single(masks):
        masks = [masks] * len(found)
    if len(masks := list(masks)) != len(found):
        raise UsageError(f"There are {len(found)} pictures and {len(masks)} masks. Give None for one that has none.")
    return [Input(*each, mask) for each, mask in zip(found, masks)]


def _is_single(value: Any) -> bool:
    return is_path(value) or hasattr(value, "shape") or isinstance(value, Image.Image) or not np.iterable(value)


def _masks_by_name(pictures: list[Path], files: list[str], folder: str | Path) -> list[str | None]:
    """A mask has its picture's relative path, with any suffix."""
    relatives = {Path(os.path.relpath(file, folder)): file for file in files}
    stems = {relative.with_suffix(""): file for relative, file in relatives.items()}
    masks = [relatives.get(name) or stems.get(name) or stems.get(name.with_suffix("")) for name in pictures]
    if not any(masks):
        raise UsageError(f"No mask in {folder} is named as a picture is, such as {pictures[0]}.")
    if lacking := [name for name, mask in zip(pictures, masks) if mask is None]:
        warn(f"{len(lacking)} pictures have no mask in {folder}, and are taken as whole. The first is {lacking[0]}.")
    return masks


def _read_mask(mask: Any, picture: NoisyStack) -> np.ndarray:
    """True where a pixel was seen."""
    if not is_path(mask) and not isinstance(mask, Image.Image):
        values = np.asarray(mask)
        return _two_valued(values, values != 0)
    try:
        with reading():
            stacks = read_stacks(mask) if is_path(mask) else [stack_of(mask)]
            frames = next(stack.frames() for stack in stacks)
    except EavaeError as error:
        raise EavaeError(f"Its mask is of no use. {error}") from None
    seen = np.stack([_seen_in(frame) for frame in frames])
    if (seen == seen[:, :1]).all():
        return seen[0, 0] if len(seen) == 1 else seen[:, 0]
    return picture.layout.stored(seen) if seen.shape == picture.pixels.shape else seen


def _seen_in(mask: Frame) -> np.ndarray:
    """A mask with transparent holes may show anything elsewhere, unless it is drawn in black and white as well."""
    opaque = np.ones((1, *mask.pixels.shape[1:]), bool) if mask.alpha is None else mask.alpha > 0
    if not opaque.all() and len(np.unique(mask.pixels[:, opaque[0]])) != 2:
        return opaque
    return _two_valued(mask.pixels, (mask.pixels != 0) & opaque & mask.has_data)


def _two_valued(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "buif" or len(np.unique(values[seen])) > 1:
        raise EavaeError("Its mask must hold only two values: 0 where a pixel is missing, and one other elsewhere.")
    return seen
