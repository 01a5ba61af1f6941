"""What `restore` is compared with. Each takes a picture whose noise has sd 1, and has some settings to choose from."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import numpy as np
from skimage.restoration import denoise_nl_means, denoise_tv_chambolle, denoise_wavelet

Denoiser = Callable[[np.ndarray], np.ndarray]

PEERS: dict[str, dict[str, Denoiser]] = {
    "wavelets": {
        wavelet: partial(denoise_wavelet, sigma=1, wavelet=wavelet, rescale_sigma=False)
        for wavelet in ("db1", "db2", "sym8", "coif3")
    },
    "total variation": {
        f"weight {weight}": partial(denoise_tv_chambolle, weight=weight) for weight in (0.4, 0.6, 0.8, 1.1, 1.5, 2.2)
    },
    "non-local means": {
        f"patch {side}, h {h}": partial(denoise_nl_means, patch_size=side, patch_distance=7, h=h, sigma=1)
        for side in (5, 7)
        for h in (0.4, 0.55, 0.7, 0.9)
    },
}


def by_bm3d(noisy: np.ndarray, periodogram: np.ndarray | None = None) -> np.ndarray:
    """Its thresholds expect a picture from 0 to 1. For noise that is not white, give the expected periodogram."""
    import bm3d

    vars(np).setdefault("trapz", np.trapezoid)  # bm3d 4.0 calls it by the name that NumPy has dropped
    profile = bm3d.BM3DProfile()
    profile.num_threads = 1
    darkest, brightest = np.quantile(noisy, [0.01, 0.99])
    reach = brightest - darkest
    noise = 1 / reach if periodogram is None else periodogram / reach**2
    return darkest + reach * bm3d.bm3d((noisy - darkest) / reach, noise, profile)


if find_spec("bm3d"):  # it is for non-commercial use only, so nothing here installs it
    PEERS["BM3D"] = {"defaults": by_bm3d}
