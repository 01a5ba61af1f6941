"""Experiment 4: is the posterior wide for the average image, which resembles everything?"""

import torch
import xarray as xr

from pyro_eavae.analysis.arrays import IMAGE, labelled
from pyro_eavae.analysis.inference_data import summarise
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.images import spread


def average_image(probe: Probe) -> xr.Dataset:
    average, examples = probe.x.mean(0, keepdim=True), spread(probe.x, 3)
    shown = torch.cat([average, examples])
    width = probe.vae.posterior(average).width[0]
    pairs = torch.stack([shown, probe.vae.reconstruct(shown)])
    return (
        summarise(probe.vae, shown)
        .assign(
            pictures=labelled(pairs, "the average image, and test images", "version", "image", *IMAGE),
            test_widths=labelled(probe.q.width, "width of test images", "test_image"),
            average_width=labelled(width, "width for the average image"),
            mean_test_width=labelled(probe.q.width.mean(), "mean width of test images"),
            share_wider=labelled((probe.q.width > width).double().mean(), "share of test images that are wider"),
            prior_sd=labelled(probe.prior_sd, "prior sd"),
        )
        .assign_coords(
            image=["average", *(f"test image {number + 1}" for number in range(len(examples)))],
            version=["image", "reconstruction"],
        )
    )
