"""Experiment 3: does the scale follow contrast?"""

import xarray as xr

from pyro_eavae.analysis.arrays import equal_groups, labelled, rank_correlation
from pyro_eavae.analysis.inference_data import summarise
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.images import spread
from pyro_eavae.models.prior_facts import prior_quantiles


def scale_response(probe: Probe) -> xr.Dataset:
    """ArviZ's summary of s for 60 images across the contrast range, and rank correlation over all."""
    assert probe.vae.scale.prior
    rows = spread(probe.contrast.argsort(), 60)
    s, clear = probe.q.s_mean, probe.contrast > probe.noise_level
    correlation = rank_correlation(s[clear], probe.contrast[clear])
    tenths = equal_groups(probe.contrast, 10)
    summary = summarise(probe.vae, probe.x[rows]).rename(image="contrast")
    return summary.assign(
        rank_correlation=labelled(correlation, "rank correlation of s with contrast, above the noise level"),
        growth=labelled(s[tenths[-1]].mean() / s[tenths[0]].mean(), "mean s, top tenth by contrast / bottom tenth"),
        s_below_noise=labelled(s[~clear].mean(), "mean s below the noise level"),
        s_above_noise=labelled(s[clear].mean(), "mean s above the noise level"),
        noise_level=labelled(probe.noise_level, "noise level σ"),
        prior_median=labelled(prior_quantiles(probe.vae.scale.prior.typical(), [0.5])[0], "prior median of s"),
    ).assign_coords(contrast=labelled(probe.contrast[rows], "contrast (pixel sd)", "contrast"))
