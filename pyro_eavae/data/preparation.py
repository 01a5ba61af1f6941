"""From a picture to what the model sees: resizing, or cutting and whitening patches."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from pyro_eavae.data.images import batches, spread_rows
from pyro_eavae.errors import EavaeError

LUMA = torch.tensor([0.299, 0.587, 0.114], dtype=torch.float32)
MOST_TILES = 32  # along each side
MID_GREY, DARKEST = 0.5, 1 / 65535
DROPPED_GAIN = 1e-5  # of the whitening's largest: a kept component has at least 3e-4, and a dropped one only rounding

Shape = tuple[int, ...]
PixelKind = Literal["images", "contrast", "patches", "own"]


@dataclass(frozen=True)
class Preparation:
    """What a model's pixels are.

    `images` lie in [0, 1], `contrast` images are centred on 0, and `patches` are whitened. A user's `own` tensors have
    black and white at `levels`, which may be guessed, or unknown.

    A new picture for a patch model is multiplied by `gain` (after its logarithm, if `log`): one number for all
    pictures, since their contrast is the signal.
    """

    kind: PixelKind = "images"
    log: bool = False
    gain: float = 1.0
    whitening: Tensor | None = None
    levels: tuple[float, float] | None = None
    is_guessed: bool = False

    def apply(self, picture: Tensor, shape: Shape) -> Tensor:
        """A picture (C, H, W) in [0, 1] as model inputs (K, *shape): one image, or a grid of patches."""
        if self.kind == "patches":
            return self.whiten(self._scene(cut(picture, shape)))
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
        means = self._scene(originals).mean((-3, -2, -1), keepdim=True)
        scene = ((x.flatten(-3) @ inverse).reshape(x.shape) + means) / self.gain
        return scene.exp() if self.log else scene

    def black_and_white(self) -> tuple[float, float]:
        """Their values in a whole image, as the model sees it."""
        if self.kind != "own":
            return (-MID_GREY, MID_GREY) if self.kind == "contrast" else (0.0, 1.0)
        if self.levels is None:
            raise EavaeError(
                "The run was trained on tensors whose black and white it does not know. Give it floats like those "
                "tensors, or train on Data(..., pixel_range=(black, white))."
            )
        return self.levels

    def whiten(self, patches: Tensor) -> Tensor:
        pixels = _centred(patches)
        return (pixels if self.whitening is None else pixels @ self.whitening).reshape(patches.shape)

    def _scene(self, picture: Tensor) -> Tensor:
        return (picture.clamp(min=DARKEST).log() if self.log else picture) * self.gain


def fit_whitening(patches: Tensor) -> Tensor:
    """The matrix that whitens the top π/4 of the principal components and rotates back to pixels."""
    patches = patches[:200_000]
    covariance = torch.zeros(2 * [patches[0].numel()], dtype=torch.float64)
    for batch in map(_centred, batches(patches, 8192)):
        covariance += batch.T @ batch / len(patches)
    variances, axes = torch.linalg.eigh(covariance)
    if variances[-1] < 1e-12:
        raise EavaeError("Every training patch is blank, so there is nothing to whiten or to learn.")
    kept = int(len(variances) * math.pi / 4)
    variances, axes = variances[-kept:].clamp(min=1e-7 * variances[-1]), axes[:, -kept:]
    return (axes * variances.rsqrt() @ axes.T).float()


def cut(picture: Tensor, shape: Shape) -> Tensor:
    """A picture's patches for a model of `shape`, still raw."""
    return tiles(for_channels(picture, shape[0]), shape[-1])


def tiles(scene: Tensor, size: int) -> Tensor:
    """The patches of `tile_grid`, row by row."""
    return tile_grid(scene, size).flatten(0, 1)


def tile_grid(scene: Tensor, size: int) -> Tensor:
    """Patches (rows, columns, C, size, size) that cover the scene (C, H, W), thinned evenly if there are too many."""
    if min(scene.shape[1:]) < size:
        raise EavaeError(f"It is {scene.shape[2]}×{scene.shape[1]}, smaller than the model's {size}×{size} patch.")
    grid = scene.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4)
    rows, columns = (spread_rows(count, MOST_TILES) for count in grid.shape[:2])
    return grid[rows[:, None], columns]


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
    if target.kind == "patches" or (target.kind == "own" and target.levels is None):
        return standard
    unit = x if origin.kind == "images" else (standard / 6 + 0.5).clamp(0, 1)
    black, white = target.black_and_white()
    return unit * (white - black) + black


def _centred(patches: Tensor) -> Tensor:
    pixels = patches.flatten(1)
    return pixels - pixels.mean(1, keepdim=True)
