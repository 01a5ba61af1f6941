"""The page of `restore`: before, after, the error map and what was removed, and the checks of the last."""

from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import xarray as xr

from pyro_eavae.files import without_paths
from pyro_eavae.report.mosaic import as_png
from pyro_eavae.report.page import Report
from pyro_eavae.report.panels import Histogram
from pyro_eavae.report.section import Image, Section, Table, show
from pyro_eavae.restoration.residuals import CHECKS
from pyro_eavae.restoration.result import Restoration
from pyro_eavae.results import labelled
from pyro_eavae.settings import Settings

SHOWN_SIDE = 208
MOST_SHOWN = 16  # of the pictures with warnings, and again of those without
REMOVED_REACH = 3  # the sds of noise that are black and white
VIEWS = ("before", "after", "sd", "removed")
READING = (
    f"Each row shows the middle of a picture, up to {SHOWN_SIDE} pixels each way. Missing pixels are magenta. In the "
    "sd, bright is uncertain. What was removed should be featureless noise: anything you can recognise in it was lost."
)
CARRIED = (
    "The files keep their pixel size, calibration and text. Thumbnails, layers, overlays, XMP, signatures and makers' "
    "binary blocks are never carried, and an sd file has only geometry and calibration."
)
CAUTION = "A restored picture is an estimate, and no basis for a diagnosis."
ABOUT = (READING, CARRIED, CAUTION)
LABELS: dict[Any, str] = {"size": "size of what was removed"}
MISSING_COLOUR = (255, 0, 255)


class Page:
    """It keeps a few numbers and thumbnails of each restoration, so that the picture itself can be let go."""

    def __init__(self) -> None:
        self.numbers: list[dict[str, Any]] = []
        self.skipped: list[str] = []
        self.rows: dict[bool, list[list[Any]]] = {True: [], False: []}  # by whether they have warnings

    def add(self, name: str, result: Restoration) -> None:
        """A page is made to be shared, so neither `name` nor an error shows the folders of this machine."""
        if result.error:
            self.skipped.append(f"{name}: {without_paths(result.error)}")
            return
        picture, _, std = result.restored
        self.numbers.append(
            {
                "picture": name,
                "noise sd": result.sigma,
                "noise variance per unit of brightness": np.median([n.slope for frame in result.noise for n in frame]),
                "spectrum": "white" if all(noise.is_white for noise in picture.noises) else "correlated",
                "share missing": 1 - picture.seen.mean(),
                "hot or dead pixels": int((picture.suspect & ~picture.real).any(1).sum()),
                "mean sd": float(np.nanmean(std)),
                **result.checks,
                "warnings": "; ".join(result.doubts),
            }
        )
        if len(rows := self.rows[bool(result.doubts)]) < MOST_SHOWN:
            rows.append(_row(name, result))

    def report(self, settings: Settings) -> Report:
        numbers = pd.DataFrame(self.numbers).set_index("picture")
        table = {name: labelled(numbers[name].tolist(), LABELS.get(name, name), "picture") for name in numbers}
        checks = Section(
            "checks",
            "The noise, and what was removed",
            {"all pictures": xr.Dataset(table, {"picture": list(numbers.index)})},
            [Histogram("size", marks={"least that noise gives": CHECKS["size"].least, "most": CHECKS["size"].most})],
            notes=[
                f"{name}: noise gives {c.least:g} to {c.most:g}. Otherwise {c.meaning}." for name, c in CHECKS.items()
            ],
            question="Was it only noise that was removed?",
            terms="Each check is a ratio, for one picture.",
        )
        lead = [Table("", ("picture", *VIEWS), self.rows[True] + self.rows[False])]
        facts = {"settings": settings.model_dump(exclude_unset=True)}
        summary = _summary(numbers, len(self.skipped))
        return Report("Restored pictures", summary, [checks], self.skipped, facts, lead, about=ABOUT)


def _summary(numbers: pd.DataFrame, skipped: int) -> list[str]:
    summary = [f"Restored {len(numbers):,} of {len(numbers) + skipped:,} pictures."]
    if warned := numbers["warnings"].ne("").sum():
        summary.append(f"There are warnings about {warned:,}, whose pixels and error bars deserve less trust.")
    elif numbers["size"].notna().any():
        summary.append("What was removed looks like the noise that the model assumed.")
    if unchecked := numbers["size"].isna().sum():
        summary.append(f"{unchecked:,} had too few usable pixels to check what was removed.")
    if faulty := numbers["hot or dead pixels"].sum():
        summary.append(f"{faulty:,} lone hot or dead pixels were filled. Their intervals hold their readings too.")
    return summary


def views_of(result: Restoration) -> tuple[list[np.ndarray], float]:
    """The four pictures as RGB bytes, and the sd that is brightest. Of a stack, the middle frame."""
    picture, means, stds = result.restored
    frame = len(means) // 2
    top, left = (max(0, length - SHOWN_SIDE) // 2 for length in means.shape[2:])
    channels = slice(3 if means.shape[1] >= 3 else 1)
    window = (frame, channels, slice(top, top + SHOWN_SIDE), slice(left, left + SHOWN_SIDE))
    seen, mean, std = picture.seen[window], np.nan_to_num(means[window]), np.nan_to_num(stds[window]).mean(0)
    has_data = np.isfinite(stds[window])
    before = np.where(seen, picture.pixels[window], mean)
    black, white = np.quantile(mean[has_data] if has_data.any() else mean, [0.001, 0.999])
    widest = float(np.quantile(std, 0.995))
    greys = [(each - black) / ((white - black) or 1) for each in (before, mean)]
    if picture.frames[frame].is_inverted:
        greys = [1 - each for each in greys]
    removed = (before - mean) / (result.sigma or 1)
    views = [_as_rgb(each) for each in (*greys, 0.5 + removed / (2 * REMOVED_REACH))]
    views[0][~seen.all(0)] = MISSING_COLOUR
    views.insert(2, matplotlib.colormaps["viridis"](std / (widest or 1), bytes=True)[..., :3])
    return views, widest


def _row(name: str, result: Restoration) -> list[Any]:
    views, widest = views_of(result)
    images = [Image(title, as_png(view, SHOWN_SIDE // 2 + 1), "png") for title, view in zip(VIEWS, views)]
    warning = f" Warning: {'; '.join(result.doubts)}." if result.doubts else ""
    return [f"{name}. Noise sd {show(result.sigma)}. The sd's scale ends at {show(widest)}.{warning}", *images]


def _as_rgb(values: np.ndarray) -> np.ndarray:
    grey_or_colour = (255 * values.clip(0, 1)).round().astype("u1").transpose(1, 2, 0)
    return np.broadcast_to(grey_or_colour, (*grey_or_colour.shape[:2], 3)).copy()
