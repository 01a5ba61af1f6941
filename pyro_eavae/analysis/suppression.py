"""Experiment 12: is a stronger response suppressed more?"""

import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import equal_groups, group_errors, group_means, labelled, rank_correlation
from pyro_eavae.analysis.probe import Probe


def normalisation_index(probe: Probe) -> xr.Dataset:
    """Per image, the slope of μ on L over the informative units. Smaller means more suppression."""
    mean = probe.q.z_mean[:, probe.informative]
    index, clear = slopes(probe.responses, mean), probe.contrast > probe.noise_level
    result = xr.Dataset({"noise_level": labelled(probe.noise_level, "noise level σ")})
    # A flat patch, such as burnt-out sky, has only rounding error for L, and any slope at all.
    defined = index.isfinite() & (probe.contrast > 1e-3 * probe.noise_level)
    for name, label, values in [("signal", "‖μ‖", mean.norm(dim=1)), ("contrast", "contrast", probe.contrast)]:
        bins = equal_groups(values[defined], 20)
        result = result.assign_coords({name: labelled(group_means(values[defined], bins), label, name)})
        result[f"by_{name}"] = labelled(group_means(index[defined], bins), "normalisation index", name)
        result[f"by_{name}_error"] = labelled(group_errors(index[defined], bins), "standard error", name)
        tenths = group_means(index[clear], equal_groups(values[clear], 10))
        result[f"at_low_{name}"] = labelled(tenths[0], f"index above the noise level, bottom tenth by {label}")
        result[f"at_high_{name}"] = labelled(tenths[-1], f"index above the noise level, top tenth by {label}")
        result[f"{name}_correlation"] = labelled(
            rank_correlation(index[clear], values[clear]), f"rank correlation with {label}, above the noise level"
        )
    return result


def slopes(x: Tensor, y: Tensor) -> Tensor:
    """The least-squares slope of each row of y on that row of x."""
    x = x - x.mean(1, keepdim=True)
    return (x * y).sum(1) / x.square().sum(1)
