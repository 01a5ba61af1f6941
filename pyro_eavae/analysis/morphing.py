"""Experiment 5: is the posterior widest halfway between two classes?"""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import IMAGE, labelled, standard_error
from pyro_eavae.analysis.probe import Probe

STEPS = 51


def morphing(probe: Probe) -> xr.Dataset:
    assert probe.labels is not None
    members = [probe.labels == label for label in probe.labels.unique()]
    z, s = (torch.stack([moment[rows].mean(0) for rows in members]) for moment in (probe.q.z_mean, probe.q.s_mean))
    prototypes = probe.vae.decode(z, s)
    shares = torch.linspace(0, 1, STEPS)
    pairs = torch.combinations(torch.arange(len(members)))
    widths = torch.stack([probe.vae.posterior(blend(prototypes[a], prototypes[b], shares)).width for a, b in pairs])
    windows = np.linspace(0, 0.5, 26)
    peaks = count_peaks(widths.numpy(), windows)
    examples = torch.stack(
        [blend(prototypes[a], prototypes[b], shares[::10]) for a, b in pairs[:: len(pairs) // 3 + 1]]
    )
    return xr.Dataset(
        {
            "blends": labelled(examples, "blends of decoded class means", "example", "stage", *IMAGE),
            "width": labelled(widths.mean(0), "width, mean over pairs", "share"),
            "width_error": labelled(standard_error(widths), "standard error", "share"),
            "peaks_by_window": labelled(peaks, "pairs with a peak inside the window", "window"),
            "peaks": labelled(peaks[-1], "pairs with a peak between the ends"),
            "central_peaks": labelled(count_peaks(widths.numpy(), np.array([0.25]))[0], "pairs with a peak in ½ ± ¼"),
            "pairs": labelled(len(pairs), "pairs of classes"),
            "prior_sd": labelled(probe.prior_sd, "prior sd"),
        },
        {
            "share": labelled(shares, "share of the second image", "share"),
            "window": labelled(windows, "half-width of the window around ½", "window"),
        },
    )


def blend(first: Tensor, second: Tensor, shares: Tensor) -> Tensor:
    """Pixel blends along a new first dimension."""
    return torch.lerp(first, second, shares.reshape(-1, *[1] * first.dim()))


def count_peaks(curves: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """For each half-width, how many curves (N, steps) have a fitted parabola whose maximum is that near the middle."""
    curvature, slope, _ = np.polyfit(np.linspace(-0.5, 0.5, curves.shape[1]), curves.T.astype("f8"), 2)
    # The maximum lies at −slope / 2 curvature. The margin keeps rounding in a flat curve from counting.
    return ((curvature < -1e-9) & (np.abs(slope) < -2 * curvature * windows[:, None])).sum(1)
