"""`score` and `encode`: what a run makes of new images."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
import xarray as xr

from pyro_eavae.data.intensity import Range
from pyro_eavae.devices import keep_freed_memory
from pyro_eavae.errors import EavaeError, UsageError, warn
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.detector import Detector
from pyro_eavae.scoring.inputs import Inputs, Prepared, prepared_chunks
from pyro_eavae.scoring.statistics import STATISTICS, measure, steady_posterior

MEASURES = [*STATISTICS, "elbo", "outlier_score"]
COLUMNS = ["path", "width", "scale", "outlier_score", "p_value", "flagged", "error", "elbo", *list(STATISTICS)[2:]]


CONSERVATIVE = (
    "This run was calibrated on single patches, and a picture's score is the mean of many. Its p-values are therefore "
    "too high, and it flags too little. Go by outlier_score, or train with --patches on 100 or more pictures."
)


def score(
    run: Run, inputs: Inputs, false_alarm_rate: float = 0.05, intensity_range: Range | None = None
) -> pd.DataFrame:
    """One row per image, from files, folders or an array. A higher `outlier_score` is stranger.

    An image is `flagged` if its `p_value` against held-out images is at most `false_alarm_rate`.
    One that cannot be read has only its `path` and an `error`.
    """
    tables = (table for table, _ in score_chunks(run, inputs, false_alarm_rate, intensity_range))
    return pd.concat(tables, ignore_index=True)


def score_chunks(
    run: Run, inputs: Inputs, false_alarm_rate: float, intensity_range: Range | None
) -> Iterator[tuple[pd.DataFrame, list[Prepared]]]:
    """The rows of `score` a few hundred at a time, with the inputs that they describe."""
    detector = detector_of(run)
    _check_rate(false_alarm_rate, len(detector.calibration))
    keep_freed_memory()
    for chunk in prepared_chunks(run, inputs, intensity_range):
        x = torch.cat([item.x for item in chunk])
        if not detector.on_pictures and any(len(item.x) > 1 for item in chunk):
            warn(CONSERVATIVE)
        values = torch.empty(0, len(MEASURES), dtype=torch.float64)
        if len(x):
            measured = measure(run.vae, [x], with_elbo=True)
            values = torch.column_stack([measured.statistics, measured.elbo, detector.scores(measured)])
        means = torch.stack([part.mean(0) for part in values.split([len(item.x) for item in chunk])])
        scored = means.isfinite().all(1).numpy()
        table = pd.DataFrame(means.numpy(), columns=MEASURES).assign(
            p_value=detector.p_values(means[:, -1].contiguous()).numpy()
        )
        table["flagged"] = (table["p_value"] <= false_alarm_rate).astype("boolean")
        table.loc[~scored] = None
        table["path"] = pd.Series([item.path for item in chunk], dtype=object)
        overflow = "Its values are too large for the model."
        table["error"] = pd.Series(
            [item.error or ("" if ok else overflow) for item, ok in zip(chunk, scored)], dtype=object
        )
        yield table[COLUMNS], chunk


def encode(run: Run, inputs: Inputs, intensity_range: Range | None = None) -> xr.Dataset:
    """`z_mean`, `z_std` (path, unit), `s_mean`, `s_std` and `error` (path). A patch model gives a row per patch."""
    paths, errors, parts = [], [], []
    for chunk in prepared_chunks(run, inputs, intensity_range):
        for item in chunk:
            paths += [f"{item.path}[patch {index}]" for index in range(len(item.x))] if len(item.x) > 1 else [item.path]
            errors += [item.error] * max(1, len(item.x))
        x = torch.cat([item.x if len(item.x) else torch.zeros(1, *item.x.shape[1:]) for item in chunk])
        parts.append(vars(steady_posterior(run.vae, x)))
    moments = {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}
    for values in moments.values():
        values[np.array(errors) != ""] = np.nan
    variables = {name: (("path", "unit")[: values.ndim], values) for name, values in moments.items()}
    return xr.Dataset({**variables, "error": ("path", errors)}, {"path": paths})


def detector_of(run: Run) -> Detector:
    if not run._detector:
        raise EavaeError(f"The run is unfinished, so it has no outlier score yet. Use `svi --resume --out {run.path}`.")
    return Detector(**run._detector)


def _check_rate(rate: float, held_out: int) -> None:
    if not 0 < rate < 1:
        raise UsageError(f"The false-alarm rate must lie between 0 and 1 (got {rate}).")
    if rate < 1 / (held_out + 1):
        raise EavaeError(
            f"Too few images for a false-alarm rate of {rate:g}: the run has {held_out} held-out calibration images, "
            f"so its lowest rate is {math.ceil(1e4 / (held_out + 1)) / 1e4:g}. Raise the rate, or train on more images."
        )
