"""Restore one frame: to the noise's units, through the two passes, and back."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.progress import progress_bar
from pyro_eavae.restoration import nl_ridge, photons
from pyro_eavae.restoration.estimation import variance_beyond
from pyro_eavae.restoration.missing import widen_with_depth
from pyro_eavae.restoration.model import Moments, deviation_of, posterior_of
from pyro_eavae.restoration.noise import Noise
from pyro_eavae.restoration.planes import NoisyFrame
from pyro_eavae.restoration.spectrum import WHITE
from pyro_eavae.restoration.tiling import Index, tiles

# The second pass takes its pilot for the truth, so its variance is too small. These were chosen so that nine
# clean pixels in ten lay in the 90% interval, on the embedded photographs with simulated noise.
FIRST_PASS_SHARE, FIRST_PASS_SHARE_IF_CORRELATED, WIDENING = 0.1, 0.25, 1.6
KEPT_SHARE = 0.01  # of the variance of a patch's constant cosine: noise that is coarser than a patch stays
BEYOND_PATCHES = 4  # the depth in a hole from which patches see little
LEAST_CLIPPED_SHARE = 0.05  # of a tile's pixels: with more than this at black or white, its mean is corrected
LOCAL_MEAN_WIDTH = 16  # the sd, in pixels, of the blur that gives that correction
LONG_WAIT = 10  # seconds, after which the tiles of a frame, or the frames of a stack, get a progress bar


def restore_frame(vae: EAVAE | None, frame: NoisyFrame, second_pass: bool) -> photons.Estimate:
    """The mean and sd (C, H, W), in the frame's units. What was seen without noise stays as it is."""
    mean, std = _with_binning(vae, frame, second_pass)
    for pixels, seen, noise, its_mean, its_std in zip(frame.pixels, frame.seen, frame.noise.channels, mean, std):
        if noise.is_blank or not seen.any():
            its_mean[:], its_std[:] = (noise.level, 0) if seen.any() else (np.nan, np.nan)
            continue
        if noise.is_absent:
            its_mean[seen], its_std[seen] = pixels[seen], noise.sd
        elif frame.noise.is_white:  # the model has kept that noise as detail
            its_std[:] = np.sqrt(its_std**2 + variance_beyond(noise, np.where(seen, pixels, its_mean), its_mean))
        photons.add_back_residual(pixels, seen, noise, its_mean, its_std)
        widen_with_depth(its_std, its_mean, ~seen, BEYOND_PATCHES)
        widen_with_depth(its_std, its_mean, noise.is_saturated(pixels, its_mean), 1)
    return mean, std


def standard_draw(vae: EAVAE | None, frame: NoisyFrame) -> np.ndarray:
    """A field (C, H, W) of mean 0 and sd 1, whose pixels are correlated as in the model's posterior."""
    field = torch.zeros(frame.pixels.shape)
    for tile, deviation, variance in _by_tile(vae, frame, partial(_by_plane, deviation_of)):
        field[tile] = deviation / variance.sqrt()
    return field.nan_to_num(0).numpy()


def _with_binning(vae: EAVAE | None, frame: NoisyFrame, second_pass: bool) -> photons.Estimate:
    """Where a pixel has about one photon or less, the frame is also restored at half its resolution, and so on."""
    mean, std = np.zeros((2, *frame.pixels.shape), np.result_type(frame.pixels.dtype, np.float32))
    for tile, centres, variances in _by_tile(vae, frame, partial(_two_passes, second_pass)):
        for channel, noise in enumerate(frame.noise.channels):
            centre, sd = centres[channel].double().numpy(), variances[channel].sqrt().numpy()
            centre = _without_clipping_bias(centre, frame.pixels[tile][channel], frame.seen[tile][channel], noise)
            mean[tile][channel] = noise.unstabilise(centre).clip(*noise.limits)  # what lies beyond is unknown
            std[tile][channel] = (noise.unstabilise(centre + sd) - noise.unstabilise(centre - sd)) / 2
    if not photons.needs_binning(frame, mean):
        return mean, std
    return photons.blended(frame, (mean, std), _with_binning(vae, photons.binned(frame), second_pass))


def _without_clipping_bias(centre: np.ndarray, pixels: np.ndarray, seen: np.ndarray, noise: Noise) -> np.ndarray:
    """A channel's estimate (H, W), in units of the noise, shifted so that its local mean is that of the pixels.

    Clipping at black or white removes noise. The second pass favours patches with little noise, and so would pull the
    estimate towards the clipped value. Photon noise has a correction of its own, in `photons.add_back_residual`.
    """
    if noise.slope or np.isin(pixels[seen], noise.limits).sum() <= LEAST_CLIPPED_SHARE * seen.sum():
        return centre
    return centre + gaussian_filter(np.where(seen, noise.stabilise(pixels) - centre, 0), LOCAL_MEAN_WIDTH)


def _two_passes(second_pass: bool, vae: EAVAE, noisy: Tensor, seen: Tensor, spectra: np.ndarray) -> Moments:
    mean, first_variance = _by_plane(posterior_of, vae, noisy, seen, spectra)
    is_white = (spectra == WHITE).all()
    kept = 0 if is_white else KEPT_SHARE * torch.tensor(spectra[:, :1, None]).to(noisy)
    if not second_pass:
        return mean, first_variance + kept
    # Correlated noise has fewer independent values in a patch, and a third round would fit it.
    for grouping in nl_ridge.ROUNDS if is_white else nl_ridge.ROUNDS[:2]:
        mean, variance = nl_ridge.refine(noisy.where(seen, mean), mean, spectra, grouping)
    variance += (FIRST_PASS_SHARE if is_white else FIRST_PASS_SHARE_IF_CORRELATED) * first_variance.clamp(max=1)
    variance = WIDENING * variance / (1 + (WIDENING - 1) * variance)  # as if the prior's were that much larger
    return mean, variance.where(seen, variance.maximum(first_variance)) + kept


def _by_tile(vae: EAVAE | None, frame: NoisyFrame, work: Callable[..., Moments]) -> Iterator[tuple[Index, *Moments]]:
    """`work` gives the moments of a tile's planes, on the model's device. This yields the tile, and its channels'."""
    if vae is None or not frame.needs_model:
        return
    (planes, seen), mixing = frame.planes(), frame.noise.mixing
    for tile, around, inside in progress_bar([*tiles(*planes.shape[1:])], unit=" tiles", delay=LONG_WAIT, leave=False):
        on_device = (each[around].contiguous().to(vae.device) for each in (planes, seen))
        mean, variance = (each[inside].cpu() for each in work(vae, *on_device, frame.noise.spectra))
        yield tile, torch.tensordot(mixing, mean, 1), torch.tensordot(mixing.square(), variance, 1)


def _by_plane(work: Callable[..., Moments], vae: EAVAE, noisy: Tensor, seen: Tensor, spectra: np.ndarray) -> Moments:
    means, variances = zip(*(work(vae, *plane) for plane in zip(noisy, seen, spectra)))
    return torch.stack(means), torch.stack(variances)
