"""`score`: which new images do not belong."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from pyro_eavae.data.dataset import Inputs
from pyro_eavae.data.inputs import Prepared
from pyro_eavae.data.preparation import OutOfRange, Range
from pyro_eavae.errors import EavaeError, UsageError
from pyro_eavae.outliers.assessment import Assessment, assess
from pyro_eavae.outliers.detector import Detector
from pyro_eavae.outliers.features import STATISTICS
from pyro_eavae.outliers.p_values import DEFAULT_RATE
from pyro_eavae.runs.chunks import TOO_LARGE, prepared_chunks
from pyro_eavae.runs.run import Run

MEASURES = [*STATISTICS, "elbo", "outlier_score", "p_value"]
FIRST_COLUMNS = ["index", "path", "width", "scale", "outlier_score", "p_value", "flagged", "error", "elbo"]
COLUMNS = [*FIRST_COLUMNS, *(name for name in STATISTICS if name not in FIRST_COLUMNS)]


def score(
    run: Run,
    inputs: Inputs,
    false_alarm_rate: float = DEFAULT_RATE,
    intensity_range: Range | None = None,
    out_of_range: OutOfRange | None = None,
    *,
    covariates: Any = None,
) -> pd.DataFrame:
    """Score new images or vectors, and flag those that are unlike the run's training data.

    Parameters
    ----------
    run : Run
        A finished run, from `fit` or `load`.
    inputs : path, DataFrame, array, Tensor, Pillow image or Dataset, or a list of them
        Files, folders, pictures of any size, or a batch (N, C, H, W) or (N, D). A table's columns and covariates are
        found by name, and NaN in it is missing.
    false_alarm_rate : float, default 0.05
        The share of normal inputs that may be flagged. A lower rate r needs about 1 / r held-out observations.
    intensity_range : (float, float), optional
        Black and white, in the files' own units. By default, as in training.
    out_of_range : {"refuse", "clip", "keep"}, optional
        What to do with values past black or white. By default, as in training.
    covariates : Tensor or array, optional
        Classes (N,) or numbers (N, K), one row for each input, if the model was fitted with them.

    Returns
    -------
    pandas.DataFrame
        One row for each input, with its `path`, `outlier_score` (higher is more unusual), `p_value`, whether it is
        `flagged`, and the statistics behind the score. An input that cannot be read has only its `path` and an `error`.
        A table's rows keep their index.

    Raises
    ------
    EavaeError
        If the run has no detector, its model has changed since training, or it held out too little for this rate.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20)
    >>> ea.score(run, 1000 * data.test[:2])["flagged"].tolist()
    [True, True]
    """
    chunks = prepared_chunks(run, inputs, covariates, intensity_range=intensity_range, out_of_range=out_of_range)
    table = pd.concat([table for table, _ in score_chunks(run, chunks, false_alarm_rate)], ignore_index=True)
    names = table.pop("index")
    if isinstance(inputs, pd.DataFrame):
        return table.set_axis(inputs.index)
    return table if names.isna().all() else table.set_axis(names.fillna(table["path"]).tolist())


def score_chunks(
    run: Run, chunks: Iterator[list[Prepared]], rate: float
) -> Iterator[tuple[pd.DataFrame, list[tuple[str, Assessment]]]]:
    """For each chunk: its rows of `score`, with `index` as a column; and each scored input's path and assessment."""
    detector = _checked_detector(run, rate)
    for chunk in chunks:
        readable = [row for row, item in enumerate(chunk) if not item.error]
        values, scored = np.full((len(chunk), len(MEASURES)), np.nan), []
        errors = [item.error for item in chunk]
        for row, found in zip(readable, assess(run, detector, [chunk[row] for row in readable])):
            if all(map(math.isfinite, measures := [*found.measures.tolist(), found.score, found.p_value])):
                values[row] = measures
                scored.append((chunk[row].path, found))
            else:
                errors[row] = TOO_LARGE
        texts = {"index": [item.index for item in chunk], "path": [item.path for item in chunk], "error": errors}
        table = pd.DataFrame(values, columns=MEASURES).join(pd.DataFrame(texts, dtype=object))
        table["flagged"] = (table["p_value"] <= rate).astype("boolean").mask(table["p_value"].isna())
        yield table[COLUMNS], scored


def _checked_detector(run: Run, rate: float) -> Detector:
    if not run.settings.is_finished:
        raise EavaeError(f"The run is unfinished, so it has no outlier score yet. Use `svi --resume --out {run.path}`.")
    if not run.detector:
        raise UsageError(
            "This run has no outlier detector: it was fitted with detector=False, or by restore. To get one, train "
            "with svi, or go on from these weights with `fit(run.vae, data, steps=1, detector=True)`."
        )
    run.require_unchanged()
    if not 0 < rate < 1:
        raise UsageError(f"The false-alarm rate must lie between 0 and 1 (got {rate}).")
    detector = Detector.from_tensors(run.detector)
    if rate < (lowest := detector.calibration.lowest_rate):
        raise EavaeError(
            f"The run held out too few unrelated observations for a false-alarm rate of {rate:g}. Its lowest rate is "
            f"{math.ceil(1e4 * lowest) / 1e4:g}. Raise the rate, or train on more data."
        )
    return detector
