"""The outlier score: how unlike in-domain images an image is, as a whole, in its texture, or in one region.

Width alone misses many outliers, so the mixture for the whole sees all the statistics, and the leading directions of
the posterior mean: what counts as a large error depends on what the image shows. Fitting never sees an outlier.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.images import spread, spread_batches
from pyro_eavae.errors import EavaeError
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.scoring.crops import Crops
from pyro_eavae.scoring.fine import FineModel, describe
from pyro_eavae.scoring.mixture import Mixture
from pyro_eavae.scoring.rarity import fit_rarity, rarity
from pyro_eavae.scoring.statistics import Measured, measure
from pyro_eavae.scoring.stored import flattened, rebuilt
from pyro_eavae.scoring.texture import FineStructure, grain_of

FIT_IMAGES, CALIBRATION_IMAGES = 10_000, 5_000
MOST_MEANS = 2**25  # of all units and images together
LATENT_DIRECTIONS = 4
FINER_FITS = 2  # for whole images. Patches are too many for so large a mixture
MOST_UNITS_IN_FULL = 512  # beyond which their covariance is too dear to decompose for a few directions
FEWEST_FOR_FINE_STRUCTURE = 30
GRAIN_IMAGES, PATCHES_AT_ONCE = 256, 1024
# A surprise in fine structure counts only among the rarest in-domain ones, and from there on twice as fast. Ordinary
# values of it then leave the order by the whole image alone.
FINE_SHARE, FINE_PACE = 0.06, 2.0
WHOLE, TEXTURE, REGION = range(3)


class Fine(NamedTuple):
    """`rarities` holds the knots for the surprise of the whole, of the texture and of the oddest region."""

    model: FineModel
    rarities: Tensor


class Detector:
    """Its attributes are named tensors, so that a run can store `vars(detector)`. The properties group them."""

    directions: Tensor
    calibration: Tensor  # the sorted scores of held-out images
    on_pictures = torch.tensor(False)  # whether a patch model was calibrated on whole pictures, not on single patches

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors)

    @property
    def mixture(self) -> Mixture:
        return rebuilt(Mixture, vars(self))

    @property
    def fine(self) -> Fine | None:
        """For models of whole images. Runs of format 1 have none."""
        return rebuilt(Fine, vars(self), "fine.") if "fine.rarities" in vars(self) else None

    @property
    def crops(self) -> Crops | None:
        """For patch models whose data held out whole pictures. Runs of format 1 have none."""
        return rebuilt(Crops, vars(self), "crops.") if "crops.patches" in vars(self) else None

    def surprise(self, measured: Measured) -> Tensor:
        """The negative log density of each row's statistics, (N,)."""
        # Rounded to fp32, which hides the order in which the sums were taken.
        return self.mixture.surprise(features_of(measured, self.directions)).float().double()

    def evidence(self, measured: Measured, x: Tensor) -> Tensor:
        """How strange each image is as a `WHOLE`, in `TEXTURE` and in a `REGION`, on one scale: (N, 3)."""
        assert self.fine, "this detector does not look at fine structure"
        texture, windows = self.fine.model.judge(x)
        surprises = (self.surprise(measured), texture, windows.amax((1, 2)))
        whole, *others = map(rarity, surprises, self.fine.rarities)
        return torch.stack([whole, *(FINE_PACE * (other + math.log(FINE_SHARE)) for other in others)], 1)

    def scores(self, measured: Measured, x: Tensor, counts: Sequence[int]) -> Tensor:
        """One for each picture, which has the next of `counts` rows. Higher is stranger."""
        if self.crops:
            pictures = self.patch_features(measured).split(list(counts))
            return torch.stack([self.crops.score(rows) for rows in pictures])
        rows = self.evidence(measured, x).amax(1).float().double() if self.fine else self.surprise(measured)
        return picture_means(rows, counts)

    def patch_features(self, measured: Measured) -> Tensor:
        return torch.column_stack([log_statistics(measured), self.surprise(measured)])

    def p_values(self, scores: Tensor, counts: Sequence[int]) -> Tensor:
        """The conformal p-value: the share of held-out images that are at least as strange, counting this one."""
        if self.crops:
            held_out = self.crops.calibration[[self.crops.size_for(count) for count in counts]]
            below = torch.searchsorted(held_out, scores[:, None])[:, 0]
        else:
            below = torch.searchsorted(self.calibration, scores)
        total = len(self.calibration)
        return (1 + total - below).double() / (1 + total)


def fit_detector(vae: EAVAE, data: Data) -> Detector:
    """Fit on training and validation images, and calibrate on test images, which nothing else has seen."""
    count = min(FIT_IMAGES, MOST_MEANS // vae.architecture.latents)
    seen = measure(vae, _seen_images(data, count))
    if not (seen.statistics.isfinite().all() and seen.z_mean.isfinite().all()):
        raise EavaeError("The trained model gives non-finite posteriors. Start again with a lower --learning-rate.")
    directions = _leading_directions(seen.z_mean)
    is_of_patches = data.preparation.kind == "patches"
    mixture = Mixture.fit(features_of(seen, directions), finer_fits=0 if is_of_patches else FINER_FITS)
    detector = Detector(directions=directions, **flattened(mixture))
    if data.test_scenes is not None:
        crops = _fit_crops(detector, vae, data)
        whole_pictures = {"calibration": crops.calibration[-1].clone(), "on_pictures": torch.tensor(True)}
        return Detector(**vars(detector), **whole_pictures, **flattened(crops, "crops."))
    if not is_of_patches and len(seen.statistics) >= FEWEST_FOR_FINE_STRUCTURE:
        detector = Detector(**vars(detector), **flattened(_fit_fine(data, count, detector.surprise(seen)), "fine."))
    return Detector(**vars(detector), calibration=_held_out_scores(detector, vae, data))


def picture_means(rows: Tensor, counts: Sequence[int]) -> Tensor:
    """The mean of each picture's rows."""
    if all(count == 1 for count in counts):
        return rows
    return torch.stack([part.mean(0) for part in rows.split(list(counts))])


def log_statistics(measured: Measured) -> Tensor:
    return (measured.statistics + 1e-9).log()


def features_of(measured: Measured, directions: Tensor) -> Tensor:
    return torch.cat([log_statistics(measured), measured.z_mean @ directions], 1)


def _seen_images(data: Data, count: int) -> Iterator[Tensor]:
    return (x for part in (data.val, data.train) for x in spread_batches(part, count // 2))


def _held_out_scores(detector: Detector, vae: EAVAE, data: Data) -> Tensor:
    """Sorted. Copies of an image, which agree in all their statistics too, count once."""
    rows = []
    for x in spread_batches(data.test, CALIBRATION_IMAGES):
        measured = measure(vae, [x])
        rows.append(torch.column_stack([detector.scores(measured, x, [1] * len(x)), measured.statistics]))
    return torch.cat(rows).unique(dim=0)[:, 0].contiguous()


def _leading_directions(z_mean: Tensor) -> Tensor:
    centred = z_mean - z_mean.mean(0)
    if centred.shape[1] > MOST_UNITS_IN_FULL:
        axes = randomized_svd(centred.numpy(), LATENT_DIRECTIONS, random_state=0)[2]
        return torch.from_numpy(axes.T.copy()).flip(1)
    return torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -LATENT_DIRECTIONS:]


def _fit_fine(data: Data, count: int, whole: Tensor) -> Fine:
    """Every third image is kept back to say how rare a surprise is: a mixture flatters those it was fitted to."""
    grain = grain_of(spread(data.train, GRAIN_IMAGES))
    found = describe(_seen_images(data, count), grain)
    kept_back = torch.arange(len(whole)) % 3 == 0
    model = FineModel.fit(FineStructure(*(part[~kept_back] for part in found)), grain)
    texture, windows = model.compare(FineStructure(*(part[kept_back] for part in found)))
    return Fine(model, torch.stack([fit_rarity(each) for each in (whole, texture, windows.amax((1, 2)))]))


def _fit_crops(detector: Detector, vae: EAVAE, data: Data) -> Crops:
    assert data.test_scenes is not None
    counts = [count for count in data.test_scenes.bincount().tolist() if count][:CALIBRATION_IMAGES]
    chunks = (data.test[rows] for rows in torch.arange(sum(counts)).split(PATCHES_AT_ONCE))
    pictures = torch.cat([detector.patch_features(measure(vae, [x])) for x in chunks]).split(counts)
    distinct = {rows.numpy().tobytes(): index for index, rows in enumerate(pictures)}.values()  # copies count once
    layouts = [[1, count] for count in counts] if data.test_grids is None else data.test_grids.tolist()
    return Crops.fit([pictures[index].unflatten(0, layouts[index]) for index in distinct])
