"""`encode`: the posterior of new images, as a labelled table."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.data.intensity import OutOfRange, Range
from pyro_eavae.models.posterior import Posterior
from pyro_eavae.models.vae import EAVAE
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.inputs import Inputs, Prepared, prepared_chunks
from pyro_eavae.scoring.places import patch_corners
from pyro_eavae.scoring.score import TOO_LARGE
from pyro_eavae.scoring.statistics import steady_posterior

DIMS = {"z_mean": "unit", "z_std": "unit", "s_mean": "scale", "s_std": "scale"}  # after `path`, if there is one
NOWHERE = -1


def encode(
    run: Run,
    inputs: Inputs,
    intensity_range: Range | None = None,
    out_of_range: OutOfRange | None = None,
    *,
    refine: bool = False,
) -> xr.Dataset:
    """`z_mean`, `z_std` (path, unit), `s_mean`, `s_std` and `error` (path). With several scales, s is (path, scale).

    A patch model gives a row per patch, with its `picture`, and the `row` and `column` of its top left pixel there.
    With `refine`, the moments are those of `posterior(x, refine=True)`.
    """
    chunks = prepared_chunks(run, inputs, intensity_range, out_of_range)
    return xr.concat([_encode_chunk(run, chunk, refine) for chunk in chunks], "path")


def _encode_chunk(run: Run, chunk: list[Prepared], refine: bool) -> xr.Dataset:
    owners = [item for item in chunk for _ in range(max(1, len(item.x)))]
    was_read = np.array([not item.error for item in owners])
    moments = {}
    for name, values in vars(_posterior(run.vae, torch.cat([item.x for item in chunk]), refine)).items():
        moments[name] = np.full((len(owners), *values.shape[1:]), np.nan, values.numpy().dtype)
        moments[name][was_read] = values.numpy()
    is_finite = np.isfinite(np.column_stack(list(moments.values()))).all(1)
    for array in moments.values():
        array[~is_finite] = np.nan
    errors = [item.error or ("" if ok else TOO_LARGE) for item, ok in zip(owners, is_finite)]
    variables = {name: (("path", DIMS[name])[: array.ndim], array) for name, array in moments.items()}
    codes = xr.Dataset({**variables, "error": ("path", errors)}, {"path": _row_names(chunk)})
    if run.preparation.kind != "patches":
        return codes
    corners = torch.cat([patch_corners(item) if len(item.x) else torch.full((1, 2), NOWHERE) for item in chunk])
    rows, columns = corners.T.numpy()
    return codes.assign(picture=("path", [item.path for item in owners]), row=("path", rows), column=("path", columns))


def _posterior(vae: EAVAE, x: Tensor, refine: bool) -> Posterior:
    if not len(x):
        return vae.posterior(x)
    return vae.posterior(x, refine=True) if refine else steady_posterior(vae, x)


def _row_names(chunk: list[Prepared]) -> list[str]:
    names = []
    for item in chunk:
        names += [f"{item.path}[patch {index}]" for index in range(len(item.x))] if len(item.x) > 1 else [item.path]
    return names
