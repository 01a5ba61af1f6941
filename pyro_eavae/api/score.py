"""`score`: which new images do not belong."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from pyro_eavae.data.dataset import Inputs, as_covariates
from pyro_eavae.data.inputs import Prepared
from pyro_eavae.data.preparation import OutOfRange, Range
from pyro_eavae.devices import keep_freed_memory
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.outliers.assessment import Assessment, assess
from pyro_eavae.outliers.calibration import DEFAULT_RATE
from pyro_eavae.outliers.detector import Detector
from pyro_eavae.outliers.features import STATISTICS
from pyro_eavae.progress import progress_bar
from pyro_eavae.runs.run import Run

MEASURES = [*STATISTICS, "elbo", "outlier_score", "p_value"]
COLUMNS = ["path", "width", "scale", "outlier_score", "p_value", "flagged", "error", "elbo", *list(STATISTICS)[2:]]
CHUNK_ROWS, CHUNK_PIXELS = 256, 2**22
TOO_LARGE = "Its values are too large for the model."
SAMPLES_PATCHES = (
    "This run's detector comes from an earlier release. It sees only a sample of a large picture's patches, and its "
    "false-alarm rate may not hold for pictures of another size than in training. Train again for one that does."
)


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
    inputs : path, array, Tensor, Pillow image or Dataset, or a list of them
        Files, folders, pictures of any size, or a batch (N, C, H, W) or (N, D).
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

    Raises
    ------
    EavaeError
        If the run has no detector, or held out too little for this rate.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> run = ea.fit(ea.build("gamma-laplace", data), data, steps=20)
    >>> ea.score(run, 1000 * data.test[:2])["flagged"].tolist()
    [True, True]
    """
    chunks = prepared_chunks(run, inputs, intensity_range, out_of_range, covariates)
    return pd.concat([table for table, _ in score_chunks(run, chunks, false_alarm_rate)], ignore_index=True)


def score_chunks(
    run: Run, chunks: Iterator[list[Prepared]], rate: float
) -> Iterator[tuple[pd.DataFrame, list[tuple[str, Assessment]]]]:
    """For each chunk: its rows of `score`, and the path and the assessment of each input that has a score."""
    detector = _checked_detector(run, rate)
    keep_freed_memory()
    for chunk in chunks:
        readable = [row for row, item in enumerate(chunk) if not item.error]
        if detector.crops and detector.crops.most_per_side and any(len(item.x) > 1 for item in chunk):
            warn(SAMPLES_PATCHES)
        values, scored = np.full((len(chunk), len(MEASURES)), np.nan), []
        errors = [item.error for item in chunk]
        for row, found in zip(readable, assess(run, detector, [chunk[row] for row in readable])):
            if found.measures.isfinite().all() and math.isfinite(found.score):
                values[row] = [*found.measures.tolist(), found.score, found.p_value]
                scored.append((chunk[row].path, found))
            else:
                errors[row] = TOO_LARGE
        table = pd.DataFrame(values, columns=MEASURES)
        table["flagged"] = (table["p_value"] <= rate).astype("boolean").mask(table["p_value"].isna())
        table["path"] = pd.Series([item.path for item in chunk], dtype=object)
        table["error"] = pd.Series(errors, dtype=object)
        yield table[COLUMNS], scored


def prepared_chunks(
    run: Run, inputs: Inputs, intensity_range: Range | None, out_of_range: OutOfRange | None, covariates: Any = None
) -> Iterator[list[Prepared]]:
    """The inputs as the model takes them, a few hundred at a time, so that memory does not grow with their number."""
    items = run.preparer(intensity_range, out_of_range).stream(inputs)
    chunks = _in_chunks(items if covariates is None else _with_covariates(items, covariates))
    # The next chunk is read while the networks work on this one.
    with ThreadPoolExecutor(1) as reader, progress_bar(unit=" inputs", delay=3, leave=False) as progress:
        coming = reader.submit(next, chunks, None)
        while chunk := coming.result():
            coming = reader.submit(next, chunks, None)
            yield chunk
            progress.update(len(chunk))


def _with_covariates(items: Iterator[Prepared], covariates: Any) -> Iterator[Prepared]:
    rows = as_covariates(covariates).split(1)
    for item, row in zip_longest(items, rows):
        if item is None or row is None:
            raise UsageError(f"covariates needs one row for each input, and its {len(rows)} rows do not match them.")
        yield item._replace(covariates=row)


def _in_chunks(items: Iterator[Prepared]) -> Iterator[list[Prepared]]:
    chunk, rows, pixels = [], 0, 0
    for item in items:
        chunk.append(item)
        rows += max(1, len(item.x))
        pixels += 0 if item.picture is None else item.picture.numel()
        if rows >= CHUNK_ROWS or pixels >= CHUNK_PIXELS:
            yield chunk
            chunk, rows, pixels = [], 0, 0
    if chunk:
        yield chunk


def _checked_detector(run: Run, rate: float) -> Detector:
    if not run.settings.is_finished:
        raise EavaeError(f"The run is unfinished, so it has no outlier score yet. Use `svi --resume --out {run.path}`.")
    if not run.detector:
        raise UsageError(
            "This run has no outlier detector: it was fitted with detector=False, or by restore. To get one, train "
            "with svi, or go on from these weights with `fit(run.vae, data, steps=1, detector=True)`."
        )
    if not 0 < rate < 1:
        raise UsageError(f"The false-alarm rate must lie between 0 and 1 (got {rate}).")
    detector = Detector.from_tensors(run.detector)
    if rate < (lowest := detector.calibration.lowest_rate):
        raise EavaeError(
            f"The run held out too few unrelated observations for a false-alarm rate of {rate:g}. Its lowest rate is "
            f"{math.ceil(1e4 * lowest) / 1e4:g}. Raise the rate, or train on more data."
        )
    return detector
