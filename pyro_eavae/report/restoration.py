"""The page of `restore`: before, after, the error map and what was removed, and the checks of the last."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import xarray as xr

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.report.mosaic import as_png
from pyro_eavae.report.page import Image, Report, Section, Table, show
from pyro_eavae.restoration.residue import CHECKS
from pyro_eavae.restoration.result import Restoration

SHOWN_SIDE = 208
REMOVED_REACH = 3  # the sds of noise that are black and white
VIEWS = ("before", "after", "sd", "removed")
HEADER = ("picture", *VIEWS)
READING = (
    f"Each row shows the middle of a picture, up to {SHOWN_SIDE} pixels each way. Missing pixels are magenta. In the "
    "sd, bright is uncertain. What was removed should be featureless noise: anything you can recognise in it was lost."
)
CAUTION = "A restored picture is an estimate, and no basis for a diagnosis."
MISSING_COLOUR = (255, 0, 255)


class Entry(NamedTuple):
    """What the page keeps of a restoration, so that the picture itself can be let go. Not all have a `row`."""

    name: str
    error: str | None
    doubts: list[str]
    numbers: dict[str, float]
    row: list[Any] | None


def entry_of(result: Restoration, is_shown: bool) -> Entry:
    if result.error:
        return Entry(result.name, result.error, [], {}, None)
    picture, _, std, _ = result.restored
    numbers = {
        "noise sd": result.sigma,
        "noise variance per unit of brightness": np.median([noise.slope for frame in result.noise for noise in frame]),
        "share missing": 1 - picture.seen.mean(),
        "mean sd": np.nanmean(std),
        **result.checks,
    }
    numbers = {name: float(value) for name, value in numbers.items()}
    return Entry(result.name, None, result.doubts, numbers, _row(result) if is_shown else None)


def summary_of(entries: Sequence[Entry]) -> list[str]:
    failed, doubted = sum(bool(entry.error) for entry in entries), sum(bool(entry.doubts) for entry in entries)
    checked = sum(not math.isnan(entry.numbers.get("size", math.nan)) for entry in entries)
    summary = [f"Restored {len(entries) - failed:,} of {len(entries):,} pictures."]
    if doubted:
        summary.append(f"There are warnings about {doubted:,}, whose pixels and error bars deserve less trust.")
    elif checked:
        summary.append("What was removed looks like the noise that the model assumed.")
    if unchecked := len(entries) - failed - checked:
        summary.append(f"{unchecked:,} had too few usable pixels for the check.")
    return summary


def restoration_report(entries: Sequence[Entry], facts: dict[str, Any]) -> Report:
    restored = [entry for entry in entries if not entry.error]
    rows = [entry.row for entry in sorted(restored, key=lambda entry: not entry.doubts) if entry.row]
    columns = {name: [entry.numbers[name] for entry in restored] for name in (restored[0].numbers if restored else ())}
    table = {name: labelled(np.array(values), name, "picture") for name, values in columns.items()}
    table["doubts"] = labelled(["; ".join(entry.doubts) for entry in restored], "warnings", "picture")
    checks = Section(
        "checks",
        "The noise, and what was removed",
        {"all pictures": xr.Dataset(table, {"picture": [entry.name for entry in restored]})},
        notes=[
            f"{name}: white noise gives {c.least:g} to {c.most:g}. Otherwise {c.meaning}." for name, c in CHECKS.items()
        ],
        tabled=["picture"],
    )
    skipped = [f"{entry.name}: {entry.error}" for entry in entries if entry.error]
    summary = [*summary_of(entries), READING, CAUTION]
    return Report("Restored pictures", summary, [checks], skipped, facts, Table("", HEADER, rows))


def views_of(result: Restoration) -> tuple[list[np.ndarray], float]:
    """The four pictures as RGB bytes, and the sd that is brightest. Of a stack, the middle frame."""
    picture, means, stds, _ = result.restored
    frame = len(means) // 2
    top, left = (max(0, length - SHOWN_SIDE) // 2 for length in means.shape[2:])
    channels = slice(3 if means.shape[1] >= 3 else 1)
    window = (frame, channels, slice(top, top + SHOWN_SIDE), slice(left, left + SHOWN_SIDE))
    seen, mean, std = picture.seen[window], np.nan_to_num(means[window]), np.nan_to_num(stds[window]).mean(0)
    before = np.where(seen, picture.pixels[window], mean)
    black, white = np.quantile(mean, [0.001, 0.999])
    widest = float(np.quantile(std, 0.995))
    greys = [(each - black) / ((white - black) or 1) for each in (before, mean)]
    if picture.frames[frame].is_inverted:
        greys = [1 - each for each in greys]
    noises = result.noise[frame]
    removed = [noise.stabilise(noisy) - noise.mean_reading(clean) for noise, noisy, clean in zip(noises, before, mean)]
    views = [_as_rgb(each) for each in (*greys, 0.5 + seen * np.stack(removed) / (2 * REMOVED_REACH))]
    views[0][~seen.all(0)] = MISSING_COLOUR
    views.insert(2, matplotlib.colormaps["viridis"](std / (widest or 1), bytes=True)[..., :3])
    return views, widest


def _row(result: Restoration) -> list[Any]:
    views, widest = views_of(result)
    images = [Image(name, as_png(view, SHOWN_SIDE // 2 + 1), "png") for name, view in zip(VIEWS, views)]
    doubts = f" Warning: {'; '.join(result.doubts)}." if result.doubts else ""
    return [f"{result.name}. Noise sd {show(result.sigma)}. The sd's scale ends at {show(widest)}.{doubts}", *images]


def _as_rgb(values: np.ndarray) -> np.ndarray:
    grey_or_colour = (255 * values.clip(0, 1)).round().astype("u1").transpose(1, 2, 0)
    return np.broadcast_to(grey_or_colour, (*grey_or_colour.shape[:2], 3)).copy()
