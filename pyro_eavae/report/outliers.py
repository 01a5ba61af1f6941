"""What `score` shows beside its table: a map of each picture, and a page of the top outliers with their reasons."""

from collections.abc import Iterable, Sequence
from os.path import abspath, commonprefix, splitext
from pathlib import Path, PurePath
from urllib.parse import quote

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad, softplus

from pyro_eavae.data.pictures import path_below
from pyro_eavae.files import Outputs, WriteError
from pyro_eavae.outliers.assessment import Assessment
from pyro_eavae.outliers.detector import REGION, TEXTURE, Detector
from pyro_eavae.outliers.features import STATISTICS, TINY, as_images
from pyro_eavae.outliers.texture import TEXTURE_FEATURES
from pyro_eavae.report.mosaic import as_png, mosaic
from pyro_eavae.report.page import Report
from pyro_eavae.report.section import Image, Table
from pyro_eavae.runs.run import Run

TOP_OUTLIERS = 24
MID_GREY_SDS, NOTABLE_SDS = 4.0, 2.0
ONE_SD_ABOVE = 0.841  # the quantile of a Normal
LEAST_WIDTH = 96
HEADER = ["image", "reconstruction", "residual", "map", "path", "score", "p-value", "flagged", "why"]
QUESTION = (
    "Which images are least like those that the model learned from? A p-value is the share of held-out normal images "
    "that score at least as high. A residual is the image minus the model's reconstruction of it."
)
READING = (
    "In a residual, mid-grey is no error, and each has its own scale. A map shows where an image is unusual. All maps "
    f"share one scale: black is usual, and mid-grey is {MID_GREY_SDS:g} sds above it."
)
OF_PATCHES = "Each row shows a picture's least likely patch, beside the map of the whole picture."


def most_unusual(scored: list[tuple[str, Assessment]]) -> list[tuple[str, Assessment]]:
    """Scores compare only within one size of picture, so they only break ties."""
    return sorted(scored, key=lambda pair: (pair[1].p_value, -pair[1].score))[:TOP_OUTLIERS]


def top_outliers_page(run: Run, top: Sequence[tuple[str, Assessment]], rate: float, summary: list[str]) -> Report:
    """A row for each path and its assessment."""
    detector, rows = Detector.from_tensors(run.detector), []
    shown = map_stems([path for path, _ in top], suffixes=True)  # a page that is shared names no folder above them
    for path, found in top:
        mean = run.vae.reconstruct(found.observation.values, refine=False, **found.observation.keywords)
        x = found.observation.values.where(~found.observation.values.isnan(), mean)
        level, unit = (0.0, 1.0) if detector.units is None else detector.units
        x, mean = (as_images((each - level) / unit) for each in (x, mean))
        pictures = [_picture("image", x), _picture("reconstruction", mean), _picture("residual", x - mean, each=True)]
        small_map = outlier_map(detector, found)
        small_map.thumbnail((2 * LEAST_WIDTH, 2 * LEAST_WIDTH))
        pictures.append(Image("map", as_png(np.asarray(small_map), LEAST_WIDTH), "png"))
        verdict = ["yes", _reason(detector, found)] if found.p_value <= rate else ["no", "nothing beyond the usual"]
        rows.append([*pictures, shown[path], found.score, found.p_value, *verdict])
    notes = [QUESTION, *summary, READING, *([OF_PATCHES] if detector.crops else [])]
    return Report(f"The top {len(rows)} outliers", notes, [], lead=[Table("", HEADER, rows)])


class MapFolder:
    """A PNG file for each picture, in a folder laid out like the inputs. `failures` says which could not be written."""

    def __init__(self, run: Run, folder: Path, files: Sequence[str], outputs: Outputs) -> None:
        self._run, self._folder, self._outputs, self._stems = run, folder, outputs, map_stems(files)
        self.failures: list[str] = []
        outputs.check(*map(self._path, files))

    def add(self, scored: Iterable[tuple[str, Assessment]]) -> None:
        detector = Detector.from_tensors(self._run.detector)
        for picture, found in scored:
            try:
                with self._outputs.writing(self._path(picture)) as scratch:
                    outlier_map(detector, found).save(scratch, "PNG")
            except WriteError as error:
                self.failures.append(str(error))

    def _path(self, picture: str) -> Path:
        """A picture's name is its file's, and then perhaps a frame's in brackets: `c.tif[3]` gets `c[3].png`."""
        file = picture
        while file and file not in self._stems:
            file = file.rpartition("[")[0]
        return self._folder / f"{self._stems[file]}{quote(picture.removeprefix(file), safe='[] ')}.png"


def map_stems(files: Sequence[str], suffixes: bool = False) -> dict[str, str]:
    """Each file's path below the folder that all share, without its suffix unless it is asked for or needed."""
    paths = {file: PurePath(abspath(file)) for file in files}
    shared = commonprefix([path.parent.parts for path in paths.values()])
    names = {file: path_below(shared, path).as_posix() for file, path in paths.items()}
    stems = {file: splitext(name)[0] for file, name in names.items()}
    clash = len({stem.casefold() for stem in stems.values()}) < len(set(names.values()))
    return names if suffixes or clash else stems


def outlier_map(detector: Detector, found: Assessment) -> PIL.Image.Image:
    """Where a picture is unusual, at its own size: nearly black for the usual, and mid-grey `MID_GREY_SDS` above it."""
    sds = _patch_sds(detector, found) if detector.crops else _region_sds(detector, found)
    excess = softplus(sds.nan_to_num(torch.inf))
    return PIL.Image.fromarray((255 - 255 * MID_GREY_SDS / (excess + MID_GREY_SDS)).round().byte().numpy())


def _patch_sds(detector: Detector, found: Assessment) -> Tensor:
    """Each pixel takes the nll of its nearest patch, on a scale of quantiles, which a heavy tail does not move."""
    assert detector.crops and found.tiling and found.patch_nlls is not None
    usual, (tops, lefts, side) = detector.crops.patch_nlls, found.tiling
    sds = (found.patch_nlls - usual.median()) / (usual.quantile(ONE_SD_ABOVE) - usual.median()).clamp(min=1e-3)
    borders = [(starts[1:] + starts[:-1] + side - 1) / 2 for starts in (tops, lefts)]
    rows, columns = (torch.bucketize(torch.arange(length), each) for length, each in zip(found.size, borders))
    return sds.float()[rows][:, columns]


def _region_sds(detector: Detector, found: Assessment) -> Tensor:
    """The larger of a window's texture, and of a region's error against that in normal images' worst regions."""
    mixture, column = detector.density.mixture, list(STATISTICS).index("worst_region")
    grids = [((found.features.region_errors + TINY).log() - mixture.centre[column]) / mixture.sd[column]]
    if found.texture:
        grids.append(found.texture.window_sds)
    # The windows' centres stop one stride short of the edges, and a frame fills that gap.
    framed = [pad(grid.float()[None], (1, 1, 1, 1), mode="replicate") for grid in grids]
    return torch.cat([interpolate(each, found.size, mode="bilinear", align_corners=True)[0] for each in framed]).amax(0)


def _reason(detector: Detector, found: Assessment) -> str:
    if found.texture and found.cause == REGION:
        return f"the texture in one region ({found.texture.window_sds.max():+.1f} sd)"
    if found.texture and found.cause == TEXTURE:
        return _largest_deviations(found.texture.deviations[0], TEXTURE_FEATURES, "textures")
    mixture, count = detector.density.mixture, len(STATISTICS)
    deviations = (found.features.log_statistics[0] - mixture.centre[:count]) / mixture.sd[:count]
    reason = _largest_deviations(deviations, STATISTICS.values(), "values")
    if found.tiling and found.patch_nlls is not None:
        row, column = divmod(int(found.patch_nlls.argmax()), len(found.tiling.lefts))
        return f"at row {found.tiling.tops[row]}, column {found.tiling.lefts[column]}: {reason}"
    return reason


def _largest_deviations(deviations: Tensor, names: Iterable[str], subject: str) -> str:
    ranked = sorted(zip(deviations.tolist(), names), key=lambda pair: -abs(pair[0]))
    odd = [f"{name} {'high' if sd > 0 else 'low'} ({sd:+.1f} sd)" for sd, name in ranked[:2] if abs(sd) > NOTABLE_SDS]
    return "; ".join(odd) or f"an unusual combination of ordinary {subject}"


def _picture(name: str, x: Tensor, each: bool = False) -> Image:
    return Image(name, as_png(mosaic(np.asarray(x), each), LEAST_WIDTH), "png")
