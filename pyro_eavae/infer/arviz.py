"""The one module that touches ArviZ, whose 0.23 and 1.x differ in most of their interface.

The groups are built with xarray, and only `rhat` and `ess`, on which the two agree, are called.
"""

import math
import os
import tempfile
import warnings
import zlib
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xarray as xr
from filelock import FileLock
from torch import Tensor

from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.posterior import posterior
from pyro_eavae.infer.predictive import comparable_x, replicate
from pyro_eavae.infer.protocol import Program
from pyro_eavae.infer.traces import Draws, VectorisedProgram
from pyro_eavae.observations import Observations
from pyro_eavae.results import IMAGE, VECTOR, with_column_names

CHAINS = 2  # the draws are independent; two chains only keep ArviZ's diagnostics defined
VALUE_LIMIT = 2**29
NOT_FOR_LOO = (
    "az.loo and az.compare cannot rank these models, so there is no log_likelihood group. The group "
    "conditional_log_likelihood holds log p(x | latents), and each observation's latents were inferred from it alone. "
    "What they would estimate is held-out log p(x), which ppc ranks by, and evidence gives."
)


@cache
def import_arviz() -> ModuleType:
    """Imported late because it is slow, and under a lock because first imports race on a file in the home folder."""
    home = zlib.crc32(os.fsencode(os.path.expanduser("~")))  # a user need not have a name
    lock = FileLock(Path(tempfile.gettempdir(), f"pyro-eavae-arviz-{home}.lock"), mode=0o666)
    if not os.access(os.path.expanduser("~"), os.W_OK):  # as under `docker --user`
        scratch = tempfile.mkdtemp(prefix="pyro-eavae-")
        for name in ("HOME", "XDG_CACHE_HOME"):
            os.environ.setdefault(name, scratch)
    with lock, warnings.catch_warnings(action="ignore", category=FutureWarning):
        import arviz
    return arviz


def to_arviz(
    vae: Program,
    x: Any,
    draws: int = 200,
    seed: int = 0,
    *,
    refine: bool | None = None,
    mask: Any = None,
    covariates: Any = None,
) -> Any:
    """Give the posterior of some observations to ArviZ, with every site of the model.

    Parameters
    ----------
    vae : EAVAE
        The model.
    x : Tensor or array
        Images (N, C, H, W) or vectors (N, D).
    draws : int, default 200
        The number of independent draws in each of two chains.
    seed : int, default 0
        Fixes the random numbers.
    refine : bool, optional
        As for `EAVAE.posterior`. False gives the guide's answer.
    mask : Tensor, optional
        Boolean, and broadcasts to `x`. Where it is False, values are ignored, and `observed_data` holds NaN.
    covariates : Tensor, optional
        Classes (N,) or numbers (N, K), for a model that was fitted with them. They are kept in `constant_data`.

    Returns
    -------
    InferenceData or DataTree
        The first with ArviZ 0.23, and the second with 1.x. The groups are `posterior`, `prior`, `prior_predictive`,
        `posterior_predictive`, `conditional_log_likelihood` and `observed_data`. No group is called `log_likelihood`,
        so `az.loo` refuses: from log p(x | latents) it would give a plausible, wrong number. Use `evidence`.

    Raises
    ------
    UsageError
        If `x` does not suit the model, or the draws would be none, or over 2 GiB.

    Examples
    --------
    >>> import pyro_eavae as ea
    >>> data = ea.load_data("photos", size=6, patch_count=1000)
    >>> inference = ea.to_arviz(ea.build("gamma-laplace", data, latents=9), data.test[:4], draws=50)
    >>> inference["posterior"]["z"].shape
    (2, 50, 4, 8)
    """
    groups = arviz_groups(vae, vae.queries.observations(x, mask, covariates), draws, seed, refine)
    arviz = import_arviz()
    return arviz.InferenceData(**groups) if arviz.__version__.startswith("0.") else xr.DataTree.from_dict(groups)


def arviz_groups(
    source: Program, batch: Observations, draws: int, seed: int, refine: bool | None, rows: Tensor | None = None
) -> dict[str, xr.Dataset]:
    """`rows` are the observations' indices, which count from 0 by default."""
    count = CHAINS * draws
    if not 0 < count * math.prod(batch.values.shape) <= VALUE_LIMIT:
        raise UsageError(f"{draws} draws of {len(batch)} observations make none, or over 2 GiB. Change either.")
    program = VectorisedProgram(source, batch)
    with seeded(seed):
        from_posterior = replicate(program, count, posterior(source, batch, refine).sample(count))
        from_prior = replicate(program, count)
    x = batch.values if batch.mask is None else batch.values.where(batch.mask, torch.nan)
    given_latents = _group(from_posterior.log_likelihoods, program, rows)
    groups = {
        "conditional_log_likelihood": given_latents.assign_attrs(note=NOT_FOR_LOO),
        "observed_data": _group(from_posterior.observed | {"x": x}, program, rows, has_draws=False),
    }
    if batch.covariates is not None:
        groups["constant_data"] = _group({"covariates": batch.covariates}, program, rows, has_draws=False)
    for name, replicates in (("posterior", from_posterior), ("prior", from_prior)):
        groups[name] = _group(replicates.latents, program, rows)
        groups[f"{name}_predictive"] = _group(replicates.data | {"x": comparable_x(program, replicates)}, program, rows)
    return groups


def convergence(chains: Tensor) -> tuple[Tensor, Tensor]:
    """Rank-normalised R-hat and bulk ESS of draws (chain, draw, row, quantity). NaN where a chain never moved."""
    arviz = import_arviz()
    draws = xr.Dataset({"value": (("chain", "draw", "row", "quantity"), chains.double().cpu().numpy())})
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        r_hat, ess = (torch.tensor(measure(draws)["value"].values) for measure in (arviz.rhat, arviz.ess))
    return r_hat, ess


def _group(values: Draws, program: VectorisedProgram, rows: Tensor | None, has_draws: bool = True) -> xr.Dataset:
    """Dimensions that the program does not name are numbered."""
    row_dim, x_dims = ("observation", VECTOR) if program.x.dim() == 2 else ("image", IMAGE)
    global_sites = [name for name, site in (program.sites | program.deterministic).items() if not site.is_local]
    variables = {}
    for name, array in values.items():
        array = array.unflatten(0, (CHAINS, -1)) if has_draws else array
        dims = [*(["chain", "draw"] if has_draws else []), *([] if name in global_sites else [row_dim])]
        named = (program.source.queries.dimension_names | {"x": x_dims}).get(name, ())
        dims += [named[axis] if axis < len(named) else f"{name}_{axis}" for axis in range(array.dim() - len(dims))]
        variables[name] = (dims, array.cpu().numpy())
    group = xr.Dataset(variables)
    indices = {dim: np.arange(size) for dim, size in group.sizes.items()}
    group = group.assign_coords(indices if rows is None else indices | {row_dim: rows.numpy()})
    return with_column_names(group, columns) if (columns := program.source.queries.columns) else group
