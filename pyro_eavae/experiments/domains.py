"""Is the posterior wide for images of another kind? Experiment 7 of Catoni et al. (2024)."""

import numpy as np
import scipy.ndimage
import scipy.stats
import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.batching import subsample
from pyro_eavae.data.corruptions import shuffle_pixels
from pyro_eavae.data.dataset import Source
from pyro_eavae.data.datasets.foreign import foreign_images, foreign_sources
from pyro_eavae.data.sources import data_root
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.results import Variables, labelled

TEST_SET, SHUFFLED = "test set", "shuffled"
IMAGES, RECONSTRUCTED = 2000, 200
DENSITY_BINS, TRIMMED = 200, 0.005
NORMAL_IQR = 1.349  # in sds


def other_domains(evaluation: Evaluation) -> dict[str, Source | None]:
    """Where each lies in the data root, or None if it is absent."""
    data, substitutes = evaluation.data, {"chestmnist": evaluation.xrays} if evaluation.xrays else {}
    return foreign_sources(data, data.source.root if data.source else data_root(), substitutes)


def domains_of(evaluation: Evaluation, count: int) -> dict[str, Tensor]:
    """At most `count` images of each domain. The model's own comes first."""
    test, foreign = subsample(evaluation.x, count), foreign_images(evaluation.data, other_domains(evaluation))
    return {TEST_SET: test, SHUFFLED: shuffle_pixels(test)} | {key: subsample(x, count) for key, x in foreign.items()}


def foreign_domains(evaluation: Evaluation) -> Variables:
    """Width, s and the sharpness of reconstructions, in each domain."""
    domains = domains_of(evaluation, IMAGES)
    posteriors = [evaluation.guide(x) for x in domains.values()]
    widths, scales = [q.width for q in posteriors], [q.scale.mean() for q in posteriors]
    aurocs, modes = [auroc(widths[0], width) for width in widths[1:]], [second_mode(w.numpy()) for w in widths]
    drawn = torch.stack([sharpness(evaluation.reconstruct(subsample(x, RECONSTRUCTED))) for x in domains.values()])
    padded = torch.nn.utils.rnn.pad_sequence(widths, batch_first=True, padding_value=torch.nan)
    examples = torch.cat([x[:1] for x in domains.values()])
    pairs = torch.stack([examples, evaluation.reconstruct(examples)], 1)
    return {
        "relative_width": labelled(padded.nanmean(1) / evaluation.prior_sd, "mean width / the prior's", "domain"),
        "auroc": labelled([np.nan, *aurocs], "AUROC of width", "domain"),
        "second_mode": labelled(modes, "second mode (standard errors)", "domain"),
        "scale": labelled(scales, "mean s", "domain"),
        "sharpness": labelled(drawn / drawn[0], "sharpness of reconstructions / the test set's", "domain"),
        "widths": labelled(padded, "width", "domain", "sample"),
        "examples": labelled(pairs, "an image and its reconstruction", "domain", "version"),
        "prior_sd": labelled(evaluation.prior_sd, "prior sd"),
        "lowest_auroc": labelled(min(aurocs), "lowest AUROC of width"),
        "foreign_scale": labelled(max(scales[1:]), "highest mean s of another domain"),
        "foreign_second_mode": labelled(max(modes[1:]), "clearest second mode of another domain"),
        "domain": list(domains),
    }


def compare_sharpness(eavae: xr.Dataset, twin: xr.Dataset) -> Variables:
    """On the foreign domain where the EA-VAE's reconstructions are sharpest against its twin's."""
    domain = (eavae["sharpness"] / twin["sharpness"]).drop_sel(domain=TEST_SET).fillna(1).idxmax().item()
    return {
        "sharpness": labelled(eavae["sharpness"].sel(domain=domain), f"the EA-VAE's sharpness on {domain}"),
        "twin_sharpness": labelled(twin["sharpness"].sel(domain=domain), "the twin's"),
    }


def sharpness(x: Tensor) -> Tensor:
    """The root mean square of the steps between neighbouring pixels."""
    return torch.cat([x.diff(dim=axis).flatten() for axis in (-1, -2)]).square().mean().sqrt()


def auroc(inliers: Tensor, outliers: Tensor) -> float:
    """The chance that an outlier has the higher value."""
    return float(scipy.stats.mannwhitneyu(outliers, inliers).statistic) / (len(inliers) * len(outliers))


def second_mode(values: np.ndarray) -> float:
    """How many standard errors a second peak of the density stands above the valley that parts it from a higher one.

    It is 0 for a single peak, and does not change when the values are shifted or stretched. The density is a Gaussian
    kernel estimate with Silverman's bandwidth.
    """
    from scipy.signal import find_peaks  # slow to import, and a run's own report does not need it

    values = values.astype("f8")
    low, first, third, high = np.quantile(values, [TRIMMED, 0.25, 0.75, 1 - TRIMMED])
    if high <= low:
        return 0.0
    bandwidth = 0.9 * min(values.std(), (third - first) / NORMAL_IQR) * len(values) ** -0.2
    counts = np.histogram(values, DENSITY_BINS, (low, high))[0]
    sd_in_bins = max(1.0, bandwidth * DENSITY_BINS / (high - low))
    density = scipy.ndimage.gaussian_filter1d(counts.astype("f8"), sd_in_bins, mode="constant")
    density = np.pad(density, 1)  # so that a peak can lie at either end
    peaks, found = find_peaks(density, prominence=0)
    # Counts are Poisson, so a smoothed count has its own size times the kernel's sum of squares as its variance.
    sum_of_squares = 1 / (2 * np.sqrt(np.pi) * sd_in_bins)
    heights, valleys = density[peaks], density[peaks] - found["prominences"]
    scores = (heights - valleys) / np.sqrt((heights + valleys) * sum_of_squares)
    return float(np.delete(scores, heights.argmax()).max(initial=0))
