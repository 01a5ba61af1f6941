"""The one module that touches ArviZ, whose 0.23 and 1.x differ in most of their interface.

The groups are built with xarray, and only `hdi`, `rhat` and `ess`, on which the two agree, are called.
"""

import os
import tempfile
import warnings
import zlib
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import scipy.stats
import torch
import xarray as xr
from filelock import FileLock
from torch import Tensor

from pyro_eavae.analysis.arrays import IMAGE, labelled
from pyro_eavae.atomic import replacing
from pyro_eavae.chunks import chunk_size
from pyro_eavae.data.images import batches
from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.answers import as_images
from pyro_eavae.models.draws import guide_draws, look_alikes, replicate
from pyro_eavae.models.masks import as_mask
from pyro_eavae.models.program import Draws, Program
from pyro_eavae.models.target import with_globals_held
from pyro_eavae.models.vae import EAVAE

DIMS = {"s": ("scale",), "z": ("unit",), "x": IMAGE}  # those of any other site are numbered
HDI = 0.9
CHAINS = 2  # the draws are independent; two chains only keep ArviZ's diagnostics defined
VALUE_LIMIT = 2**29
NOT_FOR_LOO = (
    "az.loo and az.compare cannot rank these models. The log_likelihood group holds log p(x | latents), and each "
    "image's latents were inferred from that image alone, so leaving it out leaves only their prior, and k̂ passes 1. "
    "What they would estimate is held-out log p(x), which ppc ranks by."
)


@cache
def _arviz() -> ModuleType:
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


def to_arviz(vae: EAVAE, x: Tensor, draws: int = 200, seed: int = 0, *, refine: bool = False, mask: Any = None) -> Any:
    """The posterior for images (N, C, H, W), in ArviZ's structure, as two chains of `draws`.

    It is the guide's or, with `refine`, the refined one; `mask` is as for `posterior`. Every latent site is included.
    The groups are posterior, prior, prior_predictive, posterior_predictive, log_likelihood and observed_data.
    ArviZ 0.23 gets an `InferenceData`, and 1.x a `DataTree`; both have `to_netcdf`.
    """
    x, count = as_images(vae, x), CHAINS * draws
    if not 0 < count * x.numel() <= VALUE_LIMIT:
        raise UsageError(f"{draws} draws of {len(x)} images make none, or over 2 GiB, of replicates. Change either.")
    program = Program(vae, x, as_mask(mask, x.shape))
    with seeded(seed):
        if refine:  # a refined posterior is one given the global sites
            given = with_globals_held(program)
            posterior = replicate(given, count, vae.posterior(x, refine=True, mask=mask).sample(count))  # type: ignore[attr-defined]
        else:
            posterior = replicate(program, count, guide_draws(program, count))
        prior = replicate(program, count)
    groups = {
        "log_likelihood": _group({"x": posterior.log_likelihood}, program).assign_attrs(note=NOT_FOR_LOO),
        "observed_data": _indexed({"x": (("image", *IMAGE), x.cpu().numpy())}),
    }
    for name, replicates in (("posterior", posterior), ("prior", prior)):
        groups[name] = _group(replicates.latents, program)
        groups[f"{name}_predictive"] = _group({"x": look_alikes(program, replicates)}, program)
    arviz = _arviz()
    return arviz.InferenceData(**groups) if arviz.__version__.startswith("0.") else xr.DataTree.from_dict(groups)


def save_netcdf(content: Any, path: Path) -> None:
    """Save an xarray dataset, or ArviZ's structure."""
    with replacing(path) as scratch:
        content.to_netcdf(str(scratch), engine="h5netcdf")


def summarise(vae: EAVAE, x: Tensor, draws: int = 500) -> xr.Dataset:
    """Per image, from guide draws: the mean, sd and 90% HDI of s, and the mean sd and HDI length of z."""
    size, parts = chunk_size(CHAINS * draws * vae.architecture.units), []
    with seeded(0):
        for program in (Program(vae, part) for part in batches(x, size)):
            parts.append(_summary(_group(guide_draws(program, CHAINS * draws), program)))
    return xr.concat(parts, "image")


def _summary(posterior: xr.Dataset) -> xr.Dataset:
    posterior = posterior[[name for name in ("z", "s") if name in posterior]]
    if "scale" in posterior.dims:  # their geometric mean
        posterior = posterior.assign(s=posterior["s"].reduce(scipy.stats.gmean, "scale")).drop_vars("scale")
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


def _group(draws: Draws, program: Program) -> xr.Dataset:
    variables = {}
    for name, values in draws.items():
        dims = ["chain", "draw", *(["image"] if program.sites[name].is_local else [])]
        values = values.unflatten(0, (CHAINS, -1))
        usual = DIMS.get(name, ())
        dims += [usual[axis] if axis < len(usual) else f"{name}_{axis}" for axis in range(values.dim() - len(dims))]
        variables[name] = (dims, values.cpu().numpy())
    return _indexed(variables)


def _indexed(variables: dict[str, Any]) -> xr.Dataset:
    group = xr.Dataset(variables)
    return group.assign_coords({dim: np.arange(size) for dim, size in group.sizes.items()})
