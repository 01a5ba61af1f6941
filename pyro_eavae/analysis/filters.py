"""Experiment 2: what have the units learned?"""

import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import IMAGE, labelled
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.images import spread, spread_rows

SHOWN, RECONSTRUCTED = 64, 2000


def filters(probe: Probe) -> xr.Dataset:
    """Reconstructions, receptive fields and the informative units; for a linear decoder, its columns too."""
    units, shape = probe.informative, probe.x.shape[1:]
    examples = probe.x[probe.contrast.argsort()[spread_rows(len(probe.x), 10)[-8:]]]
    pairs = torch.stack([examples, probe.vae.reconstruct(examples)])
    some = spread(probe.x, RECONSTRUCTED)
    error = (probe.vae.reconstruct(some) - some).square().mean()
    result = {
        "reconstructions": labelled(pairs, "test images, by rising contrast", "version", "example", *IMAGE),
        "explained": labelled(1 - error / some.var(), "share of the pixels' variance that is reconstructed"),
        "unit_effect": labelled(probe.unit_effects, "change in reconstructions without the unit", "unit"),
        "threshold": labelled(probe.threshold, "least change of an informative unit"),
        "informative_units": labelled(len(units), "informative units"),
        "units": labelled(probe.vae.architecture.units, "units of z"),
    }
    if len(units):
        mean = probe.q.z_mean[:, spread(units, SHOWN)]
        # Centred, or on images with a common background every field would show that background.
        fields = (mean - mean.mean(0)).T @ probe.x.flatten(1) / len(mean)
        result["receptive_fields"] = labelled(fields.unflatten(1, shape), "receptive fields", "shown", *IMAGE)
    if len(units) and probe.filters is not None:
        columns = probe.filters[units].unflatten(1, shape)
        result |= {
            "columns": labelled(spread(columns, SHOWN), "decoder columns", "shown", *IMAGE),
            "localisation": labelled(localisation(columns).median(), "localisation of the filters"),
            "orientation": labelled(orientation(columns).median(), "orientation of the filters"),
        }
    return xr.Dataset(result, {"version": ["image", "reconstruction"]})


def localisation(columns: Tensor) -> Tensor:
    """The share of each filter's energy in its strongest tenth of pixels, for (N, C, H, W)."""
    energy = columns.square().sum(1).flatten(1)
    return energy.topk(max(1, round(energy.shape[1] / 10)), dim=1).values.sum(1) / energy.sum(1)


def orientation(columns: Tensor) -> Tensor:
    """|Σ P exp(2iθ)| / Σ P over each filter's power spectrum: 1 for a grating, and near 0 for a dot."""
    power = torch.fft.fft2(columns).abs().square().sum(1)
    vertical, horizontal = (torch.fft.fftfreq(side) for side in power.shape[1:])
    direction = torch.exp(2j * torch.atan2(vertical[:, None], horizontal))
    direction[0, 0] = 0  # the mean has no angle
    return (power * direction).sum((1, 2)).abs() / power.sum((1, 2))
