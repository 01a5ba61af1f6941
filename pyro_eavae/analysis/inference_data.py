"""The one module that touches ArviZ, whose 0.23 and 1.x differ in most of their interface.

The groups are built with xarray, and only `hdi`, `rhat` and `ess`, on which the two agree, are called.
"""

import tempfile
import warnings
from functools import cache
from getpass import getuser
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xarray as xr
from filelock import FileLock
from torch import Tensor

from pyro_eavae.analysis.arrays import IMAGE, labelled
from pyro_eavae.atomic import replacing
from pyro_eavae.data.images import batches
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.draws import Draws, guide_draws, replicate
from pyro_eavae.models.vae import EAVAE

DIMS = {"s": ("image",), "z": ("image", "unit"), "x": ("image", *IMAGE)}
HDI = 0.9
CHAINS = 2  # the draws are independent; two chains only keep ArviZ's diagnostics defined
VALUE_LIMIT = 2**29


@cache
def _arviz() -> ModuleType:
    """Imported late because it is slow, and under a lock because first imports race on a stamp file."""
    lock = FileLock(Path(tempfile.gettempdir(), f"pyro-eavae-arviz-{getuser()}.lock"))
    with lock, warnings.catch_warnings(action="ignore", category=FutureWarning):
        import arviz
    return arviz


def to_arviz(vae: EAVAE, x: Tensor, draws: int = 200, seed: int = 0) -> Any:
    """The guide's posterior for images (N, C, H, W), in ArviZ's structure, as two chains of `draws`.

    It has the groups posterior, prior, prior_predictive, posterior_predictive, log_likelihood and observed_data.
    ArviZ 0.23 gets an `InferenceData`, and 1.x a `DataTree`; both have `to_netcdf`.
    """
    count = CHAINS * draws
    if not 0 < count * x.numel() <= VALUE_LIMIT:
        raise UsageError(f"{draws} draws of {len(x)} images make none, or over 2 GiB, of replicates. Change either.")
    posterior, prior, log_likelihood = [], [], []
    with seeded(seed), torch.no_grad():
        for batch in batches(x, max(1, 2**21 // (count * x[0].numel()))):
            latents = guide_draws(vae, batch.to(vae.device), count)
            log_likelihood.append({"x": vae.x_given(latents["z"], latents.get("s")).log_prob(batch.to(vae.device))})
            posterior.append(replicate(vae, batch, count, latents))
            prior.append(replicate(vae, batch, count))
    groups = {"log_likelihood": _group(log_likelihood), "observed_data": _indexed({"x": (DIMS["x"], x.cpu().numpy())})}
    for name, parts in (("posterior", posterior), ("prior", prior)):
        group = _group(parts)
        groups |= {name: group.drop_dims(IMAGE), f"{name}_predictive": group[["x"]]}
    arviz = _arviz()
    return arviz.InferenceData(**groups) if arviz.__version__.startswith("0.") else xr.DataTree.from_dict(groups)


def save_netcdf(content: Any, path: Path) -> None:
    """Save an xarray dataset, or ArviZ's structure."""
    with replacing(path) as scratch:
        content.to_netcdf(str(scratch), engine="h5netcdf")


def summarise(vae: EAVAE, x: Tensor, draws: int = 500) -> xr.Dataset:
    """Per image, from guide draws: the mean, sd and 90% HDI of s, and the mean sd and HDI length of z."""
    size = max(1, 2**22 // (CHAINS * draws * vae.architecture.units))
    with seeded(0):
        return xr.concat(
            [_summary(_group([guide_draws(vae, part, CHAINS * draws)])) for part in batches(x, size)], "image"
        )


def _summary(posterior: xr.Dataset) -> xr.Dataset:
    # The interval is averaged over units, and ArviZ takes them one at a time.
    thinned = posterior.isel(unit=slice(None, None, -(-posterior.sizes["unit"] // 16)))
    intervals = _arviz().hdi(thinned, HDI)
    means, sds = posterior.mean(("chain", "draw")), posterior.std(("chain", "draw"), ddof=1)
    z_low, z_high = np.moveaxis(intervals["z"].values, -1, 0)
    summary = {
        "width": labelled(sds["z"].mean("unit"), "width (mean sd of z)", "image"),
        "z_interval": labelled((z_high - z_low).mean(-1), "mean length of z's 90% HDI", "image"),
    }
    if "s" in posterior:
        low, high = intervals["s"].values.T
        summary |= {
            "s_mean": labelled(means["s"], "posterior mean of s", "image"),
            "s_sd": labelled(sds["s"], "posterior sd of s", "image"),
            "s_low": labelled(low, "90% HDI of s, from", "image"),
            "s_high": labelled(high, "90% HDI of s, to", "image"),
        }
    return xr.Dataset(summary)


def convergence(chains: Tensor) -> tuple[Tensor, Tensor]:
    """Rank-normalised R-hat and bulk ESS of draws (chain, draw, image, quantity). NaN where a chain never moved."""
    draws = xr.Dataset({"value": (("chain", "draw", "image", "quantity"), chains.double().cpu().numpy())})
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        r_hat, ess = (torch.tensor(measure(draws)["value"].values) for measure in (_arviz().rhat, _arviz().ess))
    return r_hat, ess


def _group(parts: list[Draws]) -> xr.Dataset:
    variables = {}
    for name in parts[0]:
        values = torch.cat([part[name] for part in parts], 1).unflatten(0, (CHAINS, -1))
        variables[name] = (("chain", "draw", *DIMS[name])[: values.dim()], values.cpu().numpy())
    return _indexed(variables)


def _indexed(variables: dict[str, Any]) -> xr.Dataset:
    group = xr.Dataset(variables)
    return group.assign_coords({dim: np.arange(size) for dim, size in group.sizes.items()})
