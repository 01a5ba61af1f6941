"""`score`: which new images do not belong."""

import math
from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor

from pyro_eavae.data.intensity import OutOfRange, Range
from pyro_eavae.devices import keep_freed_memory
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.detector import Detector, picture_means
from pyro_eavae.scoring.doubts import doubts
from pyro_eavae.scoring.inputs import Inputs, Prepared, prepared_chunks
from pyro_eavae.scoring.statistics import STATISTICS, measure

MEASURES = [*STATISTICS, "elbo", "outlier_score", "p_value"]
COLUMNS = ["path", "width", "scale", "outlier_score", "p_value", "flagged", "error", "elbo", *list(STATISTICS)[2:]]
TOO_LARGE = "Its values are too large for the model."


def score(
    run: Run,
    inputs: Inputs,
    false_alarm_rate: float = 0.05,
    intensity_range: Range | None = None,
    out_of_range: OutOfRange | None = None,
) -> pd.DataFrame:
    """One row per image, from files, folders or an array. A higher `outlier_score` is stranger.

    An image is `flagged` if its `p_value` against held-out images is at most `false_alarm_rate`.
    One that cannot be read has only its `path` and an `error`.
    """
    tables = (table for table, _ in score_chunks(run, inputs, false_alarm_rate, intensity_range, out_of_range))
    return pd.concat(tables, ignore_index=True)


def score_chunks(
    run: Run, inputs: Inputs, false_alarm_rate: float, intensity_range: Range | None, out_of_range: OutOfRange | None
) -> Iterator[tuple[pd.DataFrame, list[Prepared]]]:
    """The rows of `score` a few hundred at a time, with the inputs that they describe."""
    detector = detector_of(run)
    _check_rate(false_alarm_rate, len(detector.calibration))
    keep_freed_memory()
    for chunk in prepared_chunks(run, inputs, intensity_range, out_of_range):
        x, counts = torch.cat([item.x for item in chunk]), [len(item.x) for item in chunk]
        for doubt in doubts(detector, counts):
            warn(doubt)
        values = torch.full((len(chunk), len(MEASURES)), torch.nan, dtype=torch.float64)
        if len(x):
            values[torch.tensor(counts) > 0] = _measures(run, detector, x, [count for count in counts if count])
        scored = values.isfinite().all(1).numpy()
        table = pd.DataFrame(values.numpy(), columns=MEASURES)
        table["flagged"] = (table["p_value"] <= false_alarm_rate).astype("boolean")
        table.loc[~scored] = None
        table["path"] = pd.Series([item.path for item in chunk], dtype=object)
        table["error"] = pd.Series(
            [item.error or ("" if ok else TOO_LARGE) for item, ok in zip(chunk, scored)], dtype=object
        )
        yield table[COLUMNS], chunk


def detector_of(run: Run) -> Detector:
    run._refuse_if_restoring()
    if not run._detector:
        raise EavaeError(f"The run is unfinished, so it has no outlier score yet. Use `svi --resume --out {run.path}`.")
    return Detector(**run._detector)


def _measures(run: Run, detector: Detector, x: Tensor, counts: list[int]) -> Tensor:
    """The `MEASURES` of pictures, each of which has the next of `counts` rows of x."""
    is_first_format = run.settings.format_version == 1  # its scores stay as they were
    measured = measure(run.vae, [x], elbo="fp32" if is_first_format else "quickest")
    means = picture_means(torch.column_stack([measured.statistics, measured.elbo]), counts)
    scores = detector.scores(measured, x, counts)
    return torch.column_stack([means, scores, detector.p_values(scores, counts)])


def _check_rate(rate: float, held_out: int) -> None:
    if not 0 < rate < 1:
        raise UsageError(f"The false-alarm rate must lie between 0 and 1 (got {rate}).")
    if rate < 1 / (held_out + 1):
        raise EavaeError(
            f"Too few images for a false-alarm rate of {rate:g}: the run has {held_out} held-out calibration images, "
            f"so its lowest rate is {math.ceil(1e4 / (held_out + 1)) / 1e4:g}. Raise the rate, or train on more images."
        )
