"""Experiment 6: does the posterior widen as an image is blurred or drowned in noise?"""

import torch
import xarray as xr

from pyro_eavae.analysis.arrays import IMAGE, labelled
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.corruptions import add_noise, blur
from pyro_eavae.data.images import spread

SWEEPS = {
    "blur": (blur, [0, 0.5, 1, 2, 4, 8, 12, 16], "blur sd (pixels)"),
    "noise": (add_noise, [0, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1], "noise sd"),
}
PAPER_SIDE = 32  # a larger image is blurred further, up to half of its width as there


def corruption(probe: Probe) -> xr.Dataset:
    x = spread(probe.x, 500)
    result = xr.Dataset({"prior_sd": labelled(probe.prior_sd, "prior sd")})
    examples = []
    for name, (corrupt, usual_levels, label) in SWEEPS.items():
        stretch = max(1, x.shape[-1] / PAPER_SIDE) if name == "blur" else 1
        levels = [stretch * level for level in usual_levels]
        posteriors = [probe.vae.posterior(corrupt(x, level)) for level in levels]
        widths = torch.stack([q.width.mean() for q in posteriors])
        result = result.assign_coords({name: labelled(levels, label, name)})
        result[f"{name}_width"] = labelled(widths, "width", name)
        result[f"{name}_ratio"] = labelled(widths[-1] / widths[0], f"width under full {name} / clean")
        if probe.vae.scale.count:
            result[f"{name}_scale"] = labelled(torch.stack([q.scale.mean() for q in posteriors]), "mean s", name)
        examples.append(torch.cat([corrupt(x[:1], level) for level in levels]))
    examples_label = "one image along each sweep"
    return result.assign(
        examples=labelled(torch.stack(examples), examples_label, "kind", "level", *IMAGE)
    ).assign_coords(kind=list(SWEEPS))
