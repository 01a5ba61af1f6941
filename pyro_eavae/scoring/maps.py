"""Where in a picture the surprise lies, as grey bytes on one scale for all pictures."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad, softplus

from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.detector import Detector
from pyro_eavae.scoring.inputs import Prepared
from pyro_eavae.scoring.places import patch_starts, size_of
from pyro_eavae.scoring.score import detector_of
from pyro_eavae.scoring.statistics import BATCH, REGIONS, STATISTICS, full_batch, measure
from pyro_eavae.scoring.texture import window_means

MID_GREY_SDS = 4.0
ONE_SD_ABOVE = 0.841  # the quantile of a Normal


def surprise_maps(run: Run, items: Sequence[Prepared]) -> Iterator[np.ndarray]:
    """One map (H, W) for each picture, at its own size. Each must have been scored without an error."""
    if not items:
        return
    detector, x = detector_of(run), torch.cat([item.x for item in items])
    if run.preparation.kind == "patches":
        sds = _patch_sds(run, detector, x).split([len(item.x) for item in items])
        yield from map(_of_nearest_patch, map(brightness, sds), items)
        return
    grids = [torch.cat([_residual_sds(run, detector, batch) for batch in x.split(BATCH)])]
    if detector.fine:
        grids.append(detector.fine.model.judge(x)[1])
    planes = torch.stack([_enlarged(grid, x.shape[2:]) for grid in grids]).amax(0)
    for plane, item in zip(brightness(planes).numpy(), items):
        yield np.asarray(Image.fromarray(plane).resize(size_of(item)[::-1], Image.Resampling.BILINEAR))


def brightness(sds: Tensor) -> Tensor:
    """Nearly black for the usual, and mid-grey `MID_GREY_SDS` above it."""
    excess = softplus(sds.nan_to_num(torch.inf))
    return (255 - 255 * MID_GREY_SDS / (excess + MID_GREY_SDS)).round().byte()


def _patch_sds(run: Run, detector: Detector, x: Tensor) -> Tensor:
    """Each patch's surprise against that of held-out ones, by quantiles that a heavy tail does not move."""
    usual = detector.crops.patch_surprises if detector.crops else detector.calibration
    unit = (usual.quantile(ONE_SD_ABOVE) - usual.median()).clamp(min=1e-3)
    return (detector.surprise(measure(run.vae, [x])) - usual.median()) / unit


def _of_nearest_patch(values: Tensor, item: Prepared) -> np.ndarray:
    """Patches leave a margin, and those of a large picture have gaps between them."""
    centres = [starts + (item.x.shape[-1] - 1) / 2 for starts in patch_starts(item)]
    borders = [(each[1:] + each[:-1]) / 2 for each in centres]
    rows, columns = (torch.bucketize(torch.arange(side), each) for side, each in zip(size_of(item), borders))
    return values.reshape(len(centres[0]), -1)[rows][:, columns].numpy()


def _residual_sds(run: Run, detector: Detector, x: Tensor) -> Tensor:
    """The error in each region, against that in the worst region of in-domain images."""
    energy = (x - run.vae.reconstruct(full_batch(x))[: len(x)]).square().mean(1)
    rows, columns = (max(1, min(REGIONS, side) - 1) for side in x.shape[2:])
    column = list(STATISTICS).index("worst_region")
    centre, unit = float(detector.mixture.centre[column]), float(detector.mixture.unit[column])
    return ((window_means(energy, (rows, columns)) + 1e-9).log() - centre) / unit


def _enlarged(windows: Tensor, size: Sequence[int]) -> Tensor:
    """Interpolate between the windows' centres. They stop one stride short of the edges, which the frame fills."""
    framed = pad(windows[:, None], (1, 1, 1, 1), mode="replicate")
    return interpolate(framed, tuple(size), mode="bilinear", align_corners=True)[:, 0]
