"""Is the posterior wide for an ambiguous image? Experiments 4, 5 and 6 of Catoni et al. (2024)."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.batching import subsample
from pyro_eavae.data.corruptions import add_noise, blur
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.results import Variables, curve_of_means, labelled

BLEND_STEPS, CORRUPTED_IMAGES = 51, 500
BLURS, NOISES = (0, 0.5, 1, 2, 4, 8, 12, 16), (0, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1)
CORRUPTIONS: dict[str, tuple[str, Callable[[Tensor, float], Tensor]]] = {
    "blur": ("blur", blur),
    "noise": ("noise, rescaled", add_noise),
    "noise_alone": ("noise alone", partial(add_noise, rescale=False)),
    "rescaling_alone": ("rescaling alone", partial(add_noise, keep_noise=False)),
}
PAPER_SIDE = 32  # a larger image is blurred further, up to half of its width as there


def average_image(evaluation: Evaluation) -> Variables:
    """The average of all images resembles everything, and so is like none of them."""
    average, widths = evaluation.x.mean(0, keepdim=True), evaluation.q.width
    shown = torch.cat([average, subsample(evaluation.x, 3)])
    width = evaluation.guide(average).width[0]
    pairs = torch.stack([shown, evaluation.reconstruct(shown)])
    return {
        "pictures": labelled(pairs, "the average image, and test images", "version", "image"),
        "test_widths": labelled(widths, "width of test images", "test_image"),
        "average_width": labelled(width, "width for the average image"),
        "share_wider": labelled((widths > width).double().mean(), "share of test images that are wider"),
        "prior_sd": labelled(evaluation.prior_sd, "prior sd"),
        "version": ["image", "reconstruction"],
    }


def morphing(evaluation: Evaluation) -> Variables:
    """Width along blends, in pixels, of the decoded means of each pair of classes."""
    q, classes = evaluation.q, evaluation.classes
    z, s = (torch.stack([moment[rows].mean(0) for rows in classes]) for moment in (q.z_mean, q.s_mean))
    prototypes = evaluation.vae.decode(z, s)
    shares = torch.linspace(0, 1, BLEND_STEPS)
    pairs = torch.combinations(torch.arange(len(classes)))
    widths = torch.stack([evaluation.guide(blend(prototypes[a], prototypes[b], shares)).width for a, b in pairs])
    windows = np.linspace(0, 0.5, 26)
    peaks = count_peaks(widths.numpy(), windows)
    shown = pairs[:: len(pairs) // 3 + 1]
    examples = torch.stack([blend(prototypes[a], prototypes[b], shares[::10]) for a, b in shown])
    return {
        "blends": labelled(examples, "blends of decoded class means", "example", "stage"),
        **curve_of_means("width", "width, mean over pairs", "share", widths.T),
        "peaks_by_window": labelled(peaks, "pairs with a peak inside the window", "window"),
        "peaks": labelled(peaks[-1], "pairs with a peak between the ends"),
        "central_peaks": labelled(count_peaks(widths.numpy(), np.array([0.25]))[0], "pairs with a peak in ½ ± ¼"),
        "pairs": labelled(len(pairs), "pairs of classes"),
        "share": labelled(shares, "share of the second image", "share"),
        "window": labelled(windows, "half-width of the window around ½", "window"),
    }


def blend(first: Tensor, second: Tensor, shares: Tensor) -> Tensor:
    """Pixel blends along a new first dimension."""
    return torch.lerp(first, second, shares.reshape(-1, *[1] * first.dim()))


def count_peaks(curves: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """For each half-width, how many curves (N, steps) have a fitted parabola whose maximum is that near the middle."""
    curvature, slope, _ = np.polyfit(np.linspace(-0.5, 0.5, curves.shape[1]), curves.T.astype("f8"), 2)
    # The maximum lies at −slope / 2 curvature. The margin keeps rounding in a flat curve from counting.
    return ((curvature < -1e-9) & (np.abs(slope) < -2 * curvature * windows[:, None])).sum(1)


def corruption(evaluation: Evaluation) -> Variables:
    """Width and s as images are blurred, and as they are drowned in noise.

    The paper rescales a noisy image to the clean one's range, which also fades it. The controls tell the two apart.
    """
    x = subsample(evaluation.x, CORRUPTED_IMAGES)
    blurs = [max(1, x.shape[-1] / PAPER_SIDE) * sd for sd in BLURS]
    result: Variables = {
        "prior_sd": labelled(evaluation.prior_sd, "prior sd"),
        "blur": labelled(blurs, "blur sd (pixels)", "blur"),
        "noise": labelled(NOISES, "noise sd", "noise"),
    }
    examples, curves = [], []
    for name, (label, corrupt) in CORRUPTIONS.items():
        dim, levels = ("blur", blurs) if name == "blur" else ("noise", NOISES)
        posteriors = [evaluation.guide(corrupt(x, level)) for level in levels]
        curves.append(widths := torch.stack([q.width.mean() for q in posteriors]))
        result[f"{name}_width"] = labelled(widths, f"width under {label}", dim)
        result[f"{name}_ratio"] = labelled(widths[-1] / widths[0], f"width under full {label} / clean")
        if evaluation.vae.scale.count:
            result[f"{name}_scale"] = labelled(torch.stack([q.scale.mean() for q in posteriors]), "mean s", dim)
        examples.append(torch.cat([corrupt(x[:1], level) for level in levels]))
    result["examples"] = labelled(torch.stack(examples), "one image at each level", "kind", "level")
    result["noise_controls"] = labelled(torch.stack(curves[1:]), "width", "control", "noise")
    kinds = [label for label, _ in CORRUPTIONS.values()]
    return result | {"kind": kinds, "control": kinds[1:]}
