"""Explaining away at a glance: what the posterior of z holds for a blank, a faint and a clear image."""

import torch
import xarray as xr

from pyro_eavae.analysis.arrays import IMAGE, labelled
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.devices import seeded
from pyro_eavae.models.draws import guide_draws
from pyro_eavae.models.program import Program

FADINGS = {"blank": 0.0, "faint": 0.35, "clear": 1.0}
CLEAR_QUANTILE = 0.9
DRAWS = 6


def first_look(probe: Probe) -> xr.Dataset:
    """One clear test image, faded. Every draw of z is decoded at the clear image's s, or a small s would hide it."""
    clear = probe.x[probe.contrast.argsort()[int(CLEAR_QUANTILE * len(probe.x))]]
    x = torch.cat([probe.faded(clear, share) for share in FADINGS.values()])
    q = probe.vae.posterior(x)
    with seeded(0):
        z = guide_draws(Program(probe.vae, x), DRAWS)["z"]
    decoded = probe.vae.decode(z, q.s_mean[-1].expand(DRAWS, *q.s_mean.shape))
    pictures = torch.cat([x[None], decoded]).transpose(0, 1)
    return xr.Dataset(
        {
            "pictures": labelled(pictures, f"the image, then {DRAWS} draws of z, decoded", "image", "draw", *IMAGE),
            **{
                name: labelled(share, f"posterior variance / prior variance, {name} image")
                for name, share in zip(FADINGS, probe.variance_share(q))
            },
        },
        {"image": list(FADINGS)},
    )
