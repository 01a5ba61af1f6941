"""The page of the strangest scored images."""

import numpy as np
from torch import Tensor

from pyro_eavae.report.exports import Tally
from pyro_eavae.report.mosaic import as_png, mosaic
from pyro_eavae.report.page import Image, Report, Table
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.score import detector_of
from pyro_eavae.scoring.statistics import measure


def strangest_page(run: Run, tally: Tally, rate: float, summary: list[str]) -> Report:
    detector, rows = detector_of(run), []
    for score, p_value, item in tally.strangest:
        measured = measure(run.vae, [item.x])
        x = item.x[detector.scores(measured).argmax()][None]
        mean = run.vae.reconstruct(x)
        pictures = [_picture("image", x), _picture("reconstruction", mean), _picture("residual", x - mean, each=True)]
        rows.append(
            [*pictures, item.path, score, p_value, "yes" if p_value <= rate else "no", detector.reason(measured)]
        )
    header = ["image", "reconstruction", "residual", "path", "score", "p-value", "flagged", "why"]
    reading = (
        "In a residual, mid-grey is no error, and each has its own scale. A patch model shows a picture's strangest "
        "patch. The reasons compare an image with the in-domain images most like it."
    )
    return Report(f"The {len(rows)} strangest images", [*summary, reading], [], lead=Table("", header, rows))


def _picture(name: str, x: Tensor, each: bool = False) -> Image:
    return Image(name, as_png(mosaic(np.asarray(x), each), 96), "png")
