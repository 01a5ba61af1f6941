"""Does a sample have more than one mode?"""

import numpy as np
import scipy.ndimage
import scipy.signal

BINS, TRIMMED = 200, 0.005
NORMAL_IQR = 1.349  # in sds


def second_mode(values: np.ndarray) -> float:
    """How many standard errors a second peak of the density stands above the valley that parts it from a higher one.

    It is 0 for a single peak, and does not change when the values are shifted or stretched. The density is a Gaussian
    kernel estimate with Silverman's bandwidth.
    """
    values = values.astype("f8")
    low, first, third, high = np.quantile(values, [TRIMMED, 0.25, 0.75, 1 - TRIMMED])
    if high <= low:
        return 0.0
    bandwidth = 0.9 * min(values.std(), (third - first) / NORMAL_IQR) * len(values) ** -0.2
    counts = np.histogram(values, BINS, (low, high))[0]
    sd_in_bins = max(1.0, bandwidth * BINS / (high - low))
    density = scipy.ndimage.gaussian_filter1d(counts.astype("f8"), sd_in_bins, mode="constant")
    density = np.pad(density, 1)  # so that a peak can lie at either end
    peaks, found = scipy.signal.find_peaks(density, prominence=0)
    # Counts are Poisson, so a smoothed count has its own size times the kernel's sum of squares as its variance.
    sum_of_squares = 1 / (2 * np.sqrt(np.pi) * sd_in_bins)
    heights, valleys = density[peaks], density[peaks] - found["prominences"]
    scores = (heights - valleys) / np.sqrt((heights + valleys) * sum_of_squares)
    return float(np.delete(scores, heights.argmax()).max(initial=0))
