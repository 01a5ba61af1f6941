"""Experiment 8: in a three-dimensional latent space, which directions carry contrast?"""

import math

import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import labelled
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.images import contrast
from pyro_eavae.models.prior_facts import prior_quantiles

SIDE, REACH = 21, 2.0
PLANES = ((0, 1), (0, 2), (1, 2))


def latent_maps(probe: Probe) -> xr.Dataset:
    """Contrast of decoded images on the three central planes. Coordinates are in prior sds; s goes by quantile."""
    vae, scale = probe.vae, probe.vae.scale
    axis = torch.linspace(-REACH, REACH, SIDE)

    def contrast_at(points: Tensor) -> Tensor:
        z = points[..., : vae.architecture.units] * probe.prior_sd
        if not scale.prior:
            return contrast(vae.decode(z))
        levels = torch.special.ndtr(points[..., 2])
        s = torch.tensor(prior_quantiles(scale.prior.typical(), levels.flatten().tolist())).reshape(levels.shape)
        return contrast(vae.decode(z, s))

    planes = torch.zeros(len(PLANES), SIDE, SIDE, 3)
    for plane, (across, up) in zip(planes, PLANES):
        plane[..., across], plane[..., up] = axis, axis[:, None]
    maps = contrast_at(planes)
    variation = maps.std((1, 2)) / maps.mean((1, 2))
    names = [*(f"z{number}" for number in range(1, vae.architecture.units + 1)), *scale.sites]
    result = xr.Dataset(
        {
            "maps": labelled(maps, "decoded contrast", "plane", "up", "across"),
            "variation": labelled(variation, "sd / mean of contrast", "plane"),
            "evenest": labelled(
                variation[0] if scale.count else variation.min(),
                "sd / mean of contrast at fixed s (plain VAE: on its evenest plane)",
            ),
        },
        {
            "plane": [f"{names[across]}, {names[up]}" for across, up in PLANES],
            "up": labelled(axis, "second latent (prior sds)", "up"),
            "across": labelled(axis, "first latent (prior sds)", "across"),
        },
    )
    if scale.count:
        return result
    latitude, longitude = torch.linspace(-math.pi / 2, math.pi / 2, SIDE), torch.linspace(-math.pi, math.pi, 2 * SIDE)
    ring, height = latitude.cos()[:, None], latitude.sin()[:, None].expand(-1, 2 * SIDE)
    sphere = REACH * torch.stack([ring * longitude.cos(), ring * longitude.sin(), height], -1)
    return result.assign(
        sphere=labelled(contrast_at(sphere), "decoded contrast on the 2-sd sphere", "latitude", "longitude")
    ).assign_coords(
        latitude=labelled(latitude.rad2deg(), "latitude (degrees)", "latitude"),
        longitude=labelled(longitude.rad2deg(), "longitude (degrees)", "longitude"),
    )
