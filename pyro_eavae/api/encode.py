"""`encode`: the posterior of new images or vectors, as a labelled table."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pyro_eavae.data.dataset import Inputs
from pyro_eavae.data.inputs import Prepared
from pyro_eavae.data.preparation import OutOfRange, Range
from pyro_eavae.runs.chunks import TOO_LARGE, observations_of, prepared_chunks, size_of
from pyro_eavae.runs.run import Run

SITE_DIMS = {"z": "unit", "s": "scale"}
NOWHERE = -1


def encode(
    run: Run,
    inputs: Inputs,
    intensity_range: Range | None = None,
    out_of_range: OutOfRange | None = None,
    *,
    refine: bool | None = None,
    covariates: Any = None,
) -> xr.Dataset:
    """The posterior mean and sd of each latent, for new images or vectors.

    Parameters
    ----------
    run : Run
        A run, from `fit` or `load`.
    inputs : path, DataFrame, array, Tensor, Pillow image or Dataset, or a list of them
        Files, folders, pictures of any size, or a batch (N, C, H, W) or (N, D). A table's columns and covariates are
        found by name, and NaN in it is missing.
    intensity_range : (float, float), optional
        Black and white, in the files' own units. By default, as in training.
    out_of_range : {"refuse", "clip", "keep"}, optional
        What to do with values past black or white. By default, as in training.
    refine : bool, optional
        As in `EAVAE.posterior`. False gives the guide's answer, which is quicker, and True always refines it.
    covariates : Tensor or array, optional
        Classes (N,) or numbers (N, K), one row for each input, if the model was fitted with them.

    Returns
    -------
    xarray.Dataset
        `z_mean` and `z_std` (path, unit), `s_mean` and `s_std` (path), or (path, scale) with several scales, and the
        same pair for any other site. An input that cannot be read has NaNs and an `error`. A patch model gives a row
        for each patch, with its `picture`, and the `row` and `column` of its top left pixel there. A table's rows keep
        their `index`, as text. A DataFrame's is also the `path`.

    Raises
    ------
    EavaeError
        If a path does not exist, or the covariates do not match the inputs or the model.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> run = ea.fit(ea.build("gamma-laplace", data, latents=10), data, steps=20, detector=False)
    >>> ea.encode(run, data.test[:3], refine=False)["s_mean"].shape
    (3,)
    """
    chunks = prepared_chunks(run, inputs, covariates, intensity_range=intensity_range, out_of_range=out_of_range)
    codes = xr.concat([_encode_chunk(run, chunk, refine) for chunk in chunks], "path")
    if isinstance(inputs, pd.DataFrame):
        codes["path"] = inputs.index.to_numpy() if inputs.index.nlevels == 1 else codes["index"].values
    unused = [] if run.preparation.kind == "patches" else ["picture", "row", "column"]
    return codes.drop_vars(unused if (codes["index"] != "").any() else [*unused, "index"])


def _encode_chunk(run: Run, chunk: list[Prepared], refine: bool | None) -> xr.Dataset:
    rows = (row for item in chunk for row in _describe_rows(item))
    paths, names, pictures, tops, lefts, errors = map(list, zip(*rows))
    readable, read_rows = [item for item in chunk if not item.error], np.flatnonzero([not error for error in errors])
    batch = observations_of(run.vae, readable) if readable else run.vae.queries.blank_observations(0)
    q = run.vae.posterior(batch.values, refine=refine, **batch.keywords)
    moments = {"z_mean": q.z_mean, "z_std": q.z_std, "s_mean": q.s_mean, "s_std": q.s_std}
    for site in sorted(q.mean.keys() - SITE_DIMS.keys()):
        for name, values in (("mean", q.mean[site]), ("std", q.std[site])):
            moments[f"{site}_{name}"] = values[..., None].flatten(1).squeeze(1)
    is_finite = np.isfinite(np.column_stack([values.cpu() for values in moments.values()])).all(1)
    for row in read_rows[~is_finite]:
        errors[row] = TOO_LARGE

    codes = xr.Dataset(coords={"path": paths, "index": ("path", names)})
    for name, values in moments.items():
        site = name.rpartition("_")[0]
        column = np.full((len(paths), *values.shape[1:]), np.nan, np.float32)
        column[read_rows[is_finite]] = values.cpu().numpy()[is_finite]
        codes[name] = (("path", SITE_DIMS.get(site, f"{site}_dim"))[: column.ndim], column)
    return codes.assign(error=("path", errors), picture=("path", pictures), row=("path", tops), column=("path", lefts))


def _describe_rows(item: Prepared) -> list[tuple[str, str, str, int, int, str]]:
    """For each row that an input gives: its name, index, picture, top left pixel there, and any error."""
    if len(item.x) <= 1:
        corner = NOWHERE if item.error else 0
        return [(item.path, "" if item.index is None else str(item.index), item.path, corner, corner, item.error)]
    side = item.x.shape[-1]
    columns = size_of(item)[1] // side
    return [
        (f"{item.path}[patch {number}]", "", item.path, number // columns * side, number % columns * side, "")
        for number in range(len(item.x))
    ]
