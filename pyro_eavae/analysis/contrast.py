"""Experiment 1: does the posterior start at the prior, and narrow with contrast?"""

import torch
import xarray as xr

from pyro_eavae.analysis.arrays import equal_groups, group_errors, group_means, labelled
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.images import spread

BINS = 20
GAMMA_PATCH_LIMIT = 2.0
FAINT = 1 / 3  # of the median contrast
FADINGS, FADED_IMAGES = (0, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1), 100


def contrast_response(probe: Probe) -> xr.Dataset:
    """Signal mean, signal variance and noise variance of the informative units, by contrast."""
    vae, units = probe.vae, probe.informative
    mean = probe.q.z_mean[:, units]
    noise = probe.variance_share(probe.q)
    shown = torch.arange(len(mean))
    if vae.architecture.scale_guide == "gamma-fixed" and probe.data.like == "patches":  # as the paper does
        shown = shown[probe.contrast <= max(GAMMA_PATCH_LIMIT, float(probe.contrast.median()))]
    bins = tuple(shown[rows] for rows in equal_groups(probe.contrast[shown], min(BINS, len(shown) // 5)))
    deviation = torch.zeros(len(mean))
    for rows in bins:
        deviation[rows] = (mean[rows] - mean[rows].mean(0)).square().mean(1) * len(rows) / max(len(rows) - 1, 1)
    curves = {}
    for name, label, values in [
        ("noise_variance", "noise variance / prior variance", noise),
        ("signal_mean", "signal mean, ‖μ‖", mean.norm(dim=1)),
        ("signal_variance", "signal variance", deviation),
    ]:
        curves[name] = labelled(group_means(values, bins), label, "contrast")
        curves[f"{name}_error"] = labelled(group_errors(values, bins), "standard error", "contrast")
    signal, variance = (torch.from_numpy(curves[name].values) for name in ("signal_mean", "signal_variance"))
    top_noise = noise[equal_groups(probe.contrast, 10)[-1]].mean()
    result = xr.Dataset(
        {
            **curves,
            "blank": labelled(probe.blank_variance, "noise variance / prior variance, blank image"),
            "top_tenth": labelled(top_noise, "noise variance / prior variance, top tenth by contrast"),
            "mean_growth": labelled(signal[-1] / signal[0], "signal mean, last bin / first"),
            "variance_growth": labelled(variance[-1] / variance[0], "signal variance, last bin / first"),
            "late_growth": labelled(signal[-1] / signal[len(bins) * 3 // 4], "signal mean, last bin / upper quartile"),
        },
        {"contrast": labelled(group_means(probe.contrast, bins), "contrast (pixel sd)", "contrast")},
    )
    has_faint_images = probe.contrast[bins[0]].mean() < FAINT * probe.contrast.median()
    return result if has_faint_images else result.merge(_under_fading(probe))


def _under_fading(probe: Probe) -> xr.Dataset:
    """Ordinary pictures are all clear, so their own curve shows nothing of explaining away."""
    x = spread(probe.x, FADED_IMAGES)
    faded = (probe.faded(x, share) for share in FADINGS)
    variances = torch.stack([probe.variance_share(probe.vae.posterior(images)).mean() for images in faded])
    return xr.Dataset(
        {"faded_variance": labelled(variances, "noise variance / prior variance", "fading")},
        {"fading": labelled(torch.tensor(FADINGS), "test images, faded to this share of their contrast", "fading")},
    )
