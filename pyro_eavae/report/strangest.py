"""The page of the strangest scored images."""

import numpy as np
import PIL.Image
from torch import Tensor

from pyro_eavae.report.exports import Tally
from pyro_eavae.report.mosaic import as_png, mosaic
from pyro_eavae.report.page import Image, Report, Table
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.maps import MID_GREY_SDS, surprise_maps
from pyro_eavae.scoring.places import patch_corners
from pyro_eavae.scoring.reasons import reason
from pyro_eavae.scoring.score import detector_of
from pyro_eavae.scoring.statistics import measure

LEAST_WIDTH = 96
HEADER = ["image", "reconstruction", "residual", "surprise", "path", "score", "p-value", "flagged", "why"]
QUESTION = (
    "Which images are least like those that the model learned from? A p-value is the share of held-out images that "
    "look at least as strange. A residual is the image minus the model's reconstruction of it."
)
READING = (
    "In a residual, mid-grey is no error, and each has its own scale. The maps of surprise share one scale: black is "
    f"usual, and mid-grey is {MID_GREY_SDS:g} sds above it. The reasons compare an image with the in-domain images "
    "most like it."
)
OF_PATCHES = "Each row shows a picture's strangest patch, beside the map of the whole picture."


def strangest_page(run: Run, tally: Tally, rate: float, summary: list[str]) -> Report:
    detector, rows = detector_of(run), []
    is_of_patches = run.preparation.kind == "patches"
    maps = surprise_maps(run, [item for _, _, item in tally.strangest])
    for (score, p_value, item), surprise in zip(tally.strangest, maps):
        measured = measure(run.vae, [item.x])
        strangest = int(detector.surprise(measured).argmax())
        x, why = item.x[strangest][None], reason(detector, measured, item.x)
        if p_value > rate:
            why = "nothing beyond the usual"
        elif is_of_patches:
            why = "at row {}, column {}: {}".format(*patch_corners(item)[strangest].tolist(), why)
        mean = run.vae.reconstruct(x)
        pictures = [_picture("image", x), _picture("reconstruction", mean), _picture("residual", x - mean, each=True)]
        shown = _map(surprise, None if is_of_patches else x.shape[2:])
        rows.append([*pictures, shown, item.path, score, p_value, "yes" if p_value <= rate else "no", why])
    notes = [QUESTION, *summary, READING, *([OF_PATCHES] if is_of_patches else [])]
    return Report(f"The {len(rows)} strangest images", notes, [], lead=Table("", HEADER, rows))


def _picture(name: str, x: Tensor, each: bool = False) -> Image:
    return Image(name, as_png(mosaic(np.asarray(x), each), LEAST_WIDTH), "png")


def _map(surprise: np.ndarray, size: tuple[int, ...] | None) -> Image:
    """At the (height, width) of the image beside it or, without one, as a thumbnail."""
    picture = PIL.Image.fromarray(surprise)
    if size:
        picture = picture.resize((size[1], size[0]))
    else:
        picture.thumbnail((2 * LEAST_WIDTH, 2 * LEAST_WIDTH))
    return Image("surprise", as_png(np.asarray(picture), LEAST_WIDTH), "png")
