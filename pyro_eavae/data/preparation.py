"""From a picture to what the model sees: scaling, and then resizing, or cutting and whitening patches."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from pydantic import AfterValidator
from torch import Tensor
from torch.nn.functional import interpolate

from pyro_eavae.batching import Images, batches, chunk_size, subsample, subsample_rows
from pyro_eavae.errors import EavaeError, UsageError

LUMA = torch.tensor([0.299, 0.587, 0.114], dtype=torch.float32)
SMALLEST_DEFAULT_SIZE, LARGEST_DEFAULT_SIZE = 32, 64
MOST_PATCHES_TO_WHITEN = 200_000
KEPT_COMPONENTS = math.pi / 4  # the share of a square that its inscribed circle covers
MID_GREY, DARKEST = 0.5, 1 / 65535
DROPPED_GAIN = 1e-5  # of the whitening's largest: a kept component has at least 3e-4, and a dropped one only rounding

UNIT_RANGE = (0.0, 1.0)
STRAY_SHARE = 0.001  # of the pixels at each end, which must not decide the range
SLACK, NOISE_MARGIN, LEAST_SPAN = 0.02, 0.25, 0.6  # as shares of a range
BRIGHTEST_SCALED = 100  # past this, pixels are still in a file's units, such as 0 to 255
MOST_SAMPLED = 256

Shape = tuple[int, ...]
PixelKind = Literal["images", "contrast", "patches", "unscaled", "vectors"]
OutOfRange = Literal["refuse", "clip", "keep"]


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if not bounds[0] < bounds[1]:
        raise ValueError("LOW must be below HIGH")
    return bounds


Range = Annotated[tuple[float, float], AfterValidator(_ordered)]


class Scaling(NamedTuple):
    """The black and white that the user has `stated`, and what becomes of values beyond them.

    Files of unsigned integers with fewer than `from_bits` bits keep their own black and white.
    """

    stated: Range | None = None
    out_of_range: OutOfRange = "refuse"
    from_bits: int = 0


@dataclass(frozen=True)
class Preparation:
    """What a model's pixels are.

    `images` lie in [0, 1], `contrast` images are centred on 0, and `patches` are whitened. `unscaled` images have
    black and white at `levels`, if those are known. `vectors` are taken as they are.

    A new picture for a patch model is multiplied by `gain` (after its logarithm, if `log`): one number for all
    pictures, since their contrast is the signal.
    """

    kind: PixelKind = "images"
    log: bool = False
    gain: float = 1.0
    whitening: Tensor | None = None
    levels: tuple[float, float] | None = None

    def apply(self, picture: Tensor, shape: Shape) -> Tensor:
        """A picture (C, H, W) in [0, 1] as model inputs (K, *shape): one image, or a grid of patches."""
        if self.kind == "patches":
            return self.whiten(self.scene(cut(picture, shape)))
        black, white = self.black_and_white()
        return conform(for_channels(picture, shape[0])[None], shape) * (white - black) + black

    def undo(self, x: Tensor, originals: Tensor | None = None) -> Tensor:
        """Model inputs (..., C, H, W) as pixels with black at 0 and white at 1.

        Whitening drops a patch's mean, which comes back from the raw patches in `originals`, or else is mid-grey. It
        also drops the finest components, which do not come back.
        """
        if self.kind != "patches":
            black, white = self.black_and_white()
            return (x - black) / (white - black)
        if self.whitening is None:
            raise EavaeError("The run's patches came whitened, and it does not know how. They cannot be un-whitened.")
        inverse = torch.linalg.pinv(self.whitening.double(), rtol=DROPPED_GAIN, hermitian=True).float()
        originals = torch.full_like(x, MID_GREY) if originals is None else originals
        means = self.scene(originals).mean((-3, -2, -1), keepdim=True)
        scene = ((x.flatten(-3) @ inverse).reshape(x.shape) + means) / self.gain
        return scene.exp() if self.log else scene

    def black_and_white(self) -> tuple[float, float]:
        """Their values in a whole image, as the model sees it."""
        if self.kind == "vectors":
            raise EavaeError("The run was trained on vectors, which have no black and white.")
        if self.kind != "unscaled":
            return (-MID_GREY, MID_GREY) if self.kind == "contrast" else (0.0, 1.0)
        if self.levels is None:
            raise EavaeError(
                "The run was trained on tensors whose black and white it does not know. Give it floats like those "
                "tensors, or train on Data(..., pixel_range=(black, white))."
            )
        return self.levels

    def whiten(self, patches: Tensor) -> Tensor:
        """Take each patch's mean away, and decorrelate what is left."""
        pixels = _centred(patches)
        return (pixels if self.whitening is None else pixels @ self.whitening).reshape(patches.shape)

    def scene(self, picture: Tensor) -> Tensor:
        """A picture in [0, 1], in the units that `whiten` takes."""
        return (picture.clamp(min=DARKEST).log() if self.log else picture) * self.gain


def unit_range_or_none(images: Images) -> Range | None:
    """Black and white, if the pixels run from 0 to 1 but for some noise."""
    pixels = subsample(images, chunk_size(math.prod(images.shape[1:]), MOST_SAMPLED)).numpy()
    if not (pixels := pixels[np.isfinite(pixels)]).size:
        return UNIT_RANGE
    least, most = np.quantile(pixels, [STRAY_SHARE, 1 - STRAY_SHARE])
    if most > BRIGHTEST_SCALED and least >= -NOISE_MARGIN * most:
        raise UsageError(
            f"The images' values reach {most:.0f}, and training expects pixels from 0 to 1. Divide them by the value "
            "of white, such as 255. To take counts as they are, give pixel_range=(0, largest count)."
        )
    darkest = -NOISE_MARGIN if most >= LEAST_SPAN else -SLACK
    return UNIT_RANGE if least >= darkest and most <= 1 + NOISE_MARGIN else None


def default_size(side: float) -> int:
    """The side of a model of whole images, which keeps their own detail up to 64 pixels."""
    return int(min(max(side, SMALLEST_DEFAULT_SIZE), LARGEST_DEFAULT_SIZE))


def fit_whitening(patches: Tensor) -> Tensor:
    """The matrix that whitens the top π/4 of the principal components and rotates back to pixels (ZCA).

    The rest lie in the corners of the frequency plane, where only diagonal gratings exist.
    """
    patches = patches[:MOST_PATCHES_TO_WHITEN]
    covariance = torch.zeros(2 * [patches[0].numel()], dtype=torch.float64)
    for batch in map(_centred, batches(patches, 8192)):
        covariance += batch.T @ batch / len(patches)
    variances, axes = torch.linalg.eigh(covariance)
    if variances[-1] < 1e-12:
        raise EavaeError("Every training patch is blank, so there is nothing to whiten or to learn.")
    kept = int(len(variances) * KEPT_COMPONENTS)
    variances, axes = variances[-kept:].clamp(min=1e-7 * variances[-1]), axes[:, -kept:]
    return (axes * variances.rsqrt() @ axes.T).float()


def cut(picture: Tensor, shape: Shape, most: int | None = None) -> Tensor:
    """The raw patches that cover a picture (C, H, W), row by row, thinned evenly to `most` along each side."""
    channels, _, size = shape
    if min(picture.shape[1:]) < size:
        raise EavaeError(f"It is {picture.shape[2]}×{picture.shape[1]}, smaller than the model's {size}×{size} patch.")
    grid = for_channels(picture, channels).unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4)
    rows, columns = (subsample_rows(count, most or count) for count in grid.shape[:2])
    return grid[rows[:, None], columns].flatten(0, 1)


def for_channels(picture: Tensor, wanted: int) -> Tensor:
    """The picture (C, H, W), if a model of `wanted` channels can take it.

    A bare array cannot say that its last channel is alpha, but a white one that is one too many can be nothing else.
    """
    if len(picture) in (2, 4) and wanted in (1, 3) and bool((picture[-1] == 1).all()):
        picture = picture[:-1]
    check_channels(len(picture), wanted)
    return with_channels(picture, wanted)


def check_channels(given: int, wanted: int) -> None:
    """Grey and colour stand in for each other. No other channels do."""
    if given != wanted and {given, wanted} != {1, 3}:
        advice = " If its last channel is alpha, pass a PNG file or a Pillow image." if given in (2, 4) else ""
        raise EavaeError(f"It has {given} channel{'s' * (given > 1)}, and the model takes {wanted}.{advice}")


def with_channels(x: Tensor, channels: int) -> Tensor:
    """Grey to colour by repeating, or colour to grey by luma, for (..., C, H, W)."""
    if x.shape[-3] == channels:
        return x
    grey = (x * LUMA[:, None, None]).sum(-3, keepdim=True) if x.shape[-3] == 3 else x.mean(-3, keepdim=True)
    return grey.expand(*x.shape[:-3], channels, -1, -1)


def conform(x: Tensor, shape: Shape) -> Tensor:
    """Images (N, C, H, W) with the channels and size of `shape`: Pillow's bilinear filter, without its rounding."""
    x = with_channels(x, shape[0])
    if x.shape[2:] == shape[1:]:
        return x
    # The filter's weights sum to 1 only up to rounding.
    return interpolate(x.contiguous(), shape[1:], mode="bilinear", antialias=True).clamp(x.min(), x.max())


def across_domains(x: Tensor, origin: Preparation, target: Preparation, shape: Shape) -> Tensor:
    """Another data set's prepared images as input for a model of `target`, by the paper's rules."""
    x = conform(x, shape)
    standard = (x - x.mean()) / x.std().clamp(min=1e-8)
    if target.kind == "patches" or (target.kind == "unscaled" and target.levels is None):
        return standard
    unit = x if origin.kind == "images" else (standard / 6 + 0.5).clamp(0, 1)
    black, white = target.black_and_white()
    return unit * (white - black) + black


def _centred(patches: Tensor) -> Tensor:
    pixels = patches.flatten(1)
    return pixels - pixels.mean(1, keepdim=True)
