"""A frame as the model sees it: grey planes whose noise is independent, of variance 1, and of a known spectrum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.batching import chunk_size
from pyro_eavae.errors import EavaeError
from pyro_eavae.restoration.estimation import estimate_noise, usual_range, varies
from pyro_eavae.restoration.missing import fill_smoothly
from pyro_eavae.restoration.noise import FEWEST_PHOTONS, Noise
from pyro_eavae.restoration.spectrum import LOW, LOWEST, MIDDLE, WHITE, Spectrum, measure_spectrum

WIDEST_RANGE = 1e6  # in sds of the noise, which float32 must still resolve
SAMPLED_ROWS = 256
BLANK = 1e-5  # of the strongest plane's largest value: any less is rounding
SHARED_NOISE = 0.7  # a plane with less variance than this has lost noise to the first plane
EVEN_MIX = 0.8  # the cosine between the first axis and grey, if that axis is brightness
CHROMA_RISE = 10  # the rise of the low band in the weakest plane, which white noise on a colour picture keeps below 2
MOST_OVER_COLOUR = 6  # the strongest plane's low band over the weakest one's lowest: more is texture, and no noise
UNEVEN_CHROMA = 2  # chroma noise's variance over that in the flattest patches, where a camera smooths it most
CLEAR_RISE = 2  # of the middle band over the finest, which white counts of few photons keep near 1
STEEP_GROWTH = 10  # the variance added from the typical brightness to the brightest, over the typical variance
LEAST_VARIANCE = 1e-4
WRONG_SD = 1.3  # the factor between a stated sd and the measured one
TOO_FEW = "It is too small, or too few of its pixels were seen, to measure its noise. Give --sigma."
TEXTURE_OR_NOISE = (
    "even its flattest places are coarser than white noise, and that was kept as texture (if it is noise, give its "
    "sd as --sigma)"
)


class Camera(NamedTuple):
    """Noise that the user states: its variance is `gain · (value − offset) + read_noise²`."""

    gain: float
    offset: float
    read_noise: float

    def applied_to(self, noise: Noise) -> Noise:
        variance = self.gain * (noise.level - self.offset) + self.read_noise**2
        if variance <= 0:
            raise EavaeError(f"Its mean is {noise.level:g}, which leaves no light above the offset of {self.offset:g}.")
        return replace(noise, variance=variance, slope=self.gain, is_absent=False)


class FrameNoise(NamedTuple):
    """Each channel's noise, how planes mix into channels (C, P), and each plane's spectrum (P, SIDE²) of mean 1."""

    channels: list[Noise]
    mixing: Tensor
    spectra: np.ndarray
    warnings: list[str]

    @property
    def is_white(self) -> bool:
        return bool((self.spectra == WHITE).all())

    @property
    def is_blank(self) -> bool:
        return all(channel.is_blank for channel in self.channels)

    @property
    def is_absent(self) -> bool:
        return all(channel.is_absent for channel in self.channels)


class NoisyFrame(NamedTuple):
    """`pixels` and `seen` are (C, H, W)."""

    pixels: np.ndarray
    seen: np.ndarray
    noise: FrameNoise

    @property
    def needs_model(self) -> bool:
        """Whether there is noise to remove, or a hole to fill from what was seen."""
        is_done = self.noise.is_blank or (self.noise.is_absent and self.seen.all())
        return bool(self.seen.any() and not is_done)

    def planes(self) -> tuple[Tensor, Tensor]:
        """The planes (P, H, W), with their holes filled smoothly, and where they were seen."""
        channels = stabilised(self.pixels, self.seen, self.noise.channels)
        planes = torch.tensordot(torch.linalg.pinv(self.noise.mixing), channels, 1)
        return planes, torch.tensor(self.seen[: len(planes)])


def stabilised(pixels: np.ndarray, seen: np.ndarray, noises: Sequence[Noise]) -> Tensor:
    """Channels (C, H, W) in units of their noise, with their holes filled smoothly."""
    channels, step = torch.empty(pixels.shape), chunk_size(pixels.shape[-1])
    for channel, values, its_seen, noise in zip(channels, pixels, seen, noises):
        for rows in (slice(top, top + step) for top in range(0, len(values), step)):  # float64 needs much memory
            channel[rows] = torch.from_numpy(noise.stabilise(np.where(its_seen[rows], values[rows], noise.level)))
        channel.copy_(fill_smoothly(channel, torch.tensor(its_seen)))
    return channels


def measure_noise(pixels: np.ndarray, seen: np.ndarray, camera: Camera | None) -> FrameNoise:
    """The noise that frames (F, C, H, W) share. It is white, unless they show that it is not."""
    by_channel = list(zip(pixels.swapaxes(0, 1), seen.swapaxes(0, 1)))
    measured = [_channel_noise(*channel, camera) for channel in by_channel]
    channels = [camera.applied_to(noise) if camera and not noise.is_blank else noise for noise in measured]
    if all(noise.is_absent or noise.is_from_gaps for noise in measured):  # no patch would show the noise alone
        return _as_white(channels, torch.eye(len(channels)), [], _disagreement(channels, measured))
    axes, spectra = _spectra_of_planes(pixels, seen, channels)
    if any(noise.photons_at(np.array(noise.level)) < FEWEST_PHOTONS for noise in channels):
        # So few photons show only coarse detail. Correlated noise then counts as white noise of its coarse power.
        rise = min((spectrum.rise(MIDDLE) for spectrum in spectra), default=1)
        measured = [noise.times(rise) if rise > CLEAR_RISE and not noise.is_counted else noise for noise in measured]
        channels = channels if camera else measured
        return _as_white(channels, axes, [], _disagreement(channels, measured))
    white = _as_white(channels, axes, spectra, _disagreement(channels, measured))
    if not spectra or all(noise.is_counted for noise in measured):
        return white
    # Texture can make a plane look correlated, but never white. So one white plane speaks for all.
    if any(each.is_white for each in spectra) and not _has_chroma_noise(axes, spectra):
        return white
    if camera is None:
        channels = [estimate_noise(*channel, is_correlated=True)[0] for channel in by_channel]
        if all(map(_grows_only_when_coarse, measured, channels)):
            return white._replace(warnings=[TEXTURE_OR_NOISE])
        axes, spectra = _spectra_of_planes(pixels, seen, channels)
    is_understated = camera and spectra[0].white_power < 1 / WRONG_SD**2
    is_texture = any(each.looks_like_texture for each in spectra) and not _has_chroma_noise(axes, spectra)
    if (is_texture or (spectra and spectra[0].is_too_coarse_for_noise)) and not is_understated:
        return white if camera else white._replace(warnings=[TEXTURE_OR_NOISE])
    powers = np.stack([spectrum.without_shading() for spectrum in spectra])
    powers[0] *= min(1, MOST_OVER_COLOUR * spectra[-1].power[LOWEST].mean() / powers[0, LOW].mean())
    mixing = axes * torch.from_numpy(powers.mean(1)).sqrt().float()
    variances = mixing.square().sum(1).clamp(min=LEAST_VARIANCE)
    measured = [noise.times(float(variance)) for noise, variance in zip(channels, variances)]
    channels = channels if camera else measured
    mixing /= variances.sqrt()[:, None]
    mixing[:, 1:] *= UNEVEN_CHROMA**0.5 if _has_chroma_noise(axes, spectra) else 1
    return FrameNoise(channels, mixing, powers / powers.mean(1, keepdims=True), _disagreement(channels, measured))


def _grows_only_when_coarse(fine: Noise, coarse: Noise) -> bool:
    """Whether the variance grows steeply with brightness in coarse detail, and not at all from pixel to pixel.

    Real noise would grow in both. So the coarse estimate has then measured the picture itself, such as its spots.
    """
    return fine.slope <= 0 and coarse.slope * (coarse.most - coarse.level) > STEEP_GROWTH * coarse.variance


def _channel_noise(pixels: np.ndarray, seen: np.ndarray, camera: Camera | None) -> Noise:
    noise, was_measured = estimate_noise(pixels, seen)
    if noise.is_blank:
        return noise
    if not was_measured:
        if camera is None:
            raise EavaeError(TOO_FEW)
        noise = camera.applied_to(noise)
    sd = (camera.applied_to(noise) if camera else noise).sd
    if noise.most - noise.least > WIDEST_RANGE * min(sd, usual_range(pixels[seen])):
        raise EavaeError(
            f"Its values run from {noise.least:g} to {noise.most:g}, over a million times its noise. "
            "If one of them stands for missing data, make it NaN, or give a mask."
        )
    return noise


def _spectra_of_planes(pixels: np.ndarray, seen: np.ndarray, noises: Sequence[Noise]) -> tuple[Tensor, list[Spectrum]]:
    """The colour directions (C, P), and the spectrum along each. There are no spectra if one cannot be measured."""
    channels = torch.stack([stabilised(*frame, noises) for frame in zip(pixels, seen)], 1)
    have_same_holes = (seen == seen[:, :1]).all()
    axes = _principal_axes(channels) if have_same_holes else torch.eye(len(channels))
    planes = torch.tensordot(axes.T, channels, 1).numpy()
    spectra = [
        measure_spectrum(plane, its_seen & varies(plane)) for plane, its_seen in zip(planes, seen.swapaxes(0, 1))
    ]
    return axes, [each for each in spectra if each] if all(spectra) else []


def _principal_axes(channels: Tensor) -> Tensor:
    """The principal components (C, P) of the detail in (C, F, H, W), such as brightness and two colour differences.

    The strongest is first. A channel that is blank, or a copy of another, adds none.
    """
    sample = channels[:, :, :: max(1, channels.shape[2] // SAMPLED_ROWS)].double()
    detail = (sample[..., 2:] - sample[..., :-2]).flatten(1)
    axes = torch.linalg.eigh(detail @ detail.T).eigenvectors.flip(1).float()
    reach = torch.stack([torch.tensordot(axis, channels, 1).abs().max() for axis in axes.T])
    return axes[:, reach >= BLANK * reach.max()]


def _has_chroma_noise(axes: Tensor, spectra: Sequence[Spectrum]) -> bool:
    """Demosaicing moves the finest noise to the plane of brightness, and leaves coarse noise in the colours."""
    has_brightness = float(axes[:, 0].sum().abs()) > EVEN_MIX * len(axes) ** 0.5
    is_shared = spectra[-1].white_power < SHARED_NOISE * spectra[0].white_power
    return has_brightness and is_shared and spectra[-1].rise(LOW) > CHROMA_RISE


def _as_white(channels: list[Noise], axes: Tensor, spectra: Sequence[Spectrum], warnings: list[str]) -> FrameNoise:
    """Each plane's variance is 1, unless channels share their noise. The total over the planes is kept."""
    variances = torch.ones(axes.shape[1])
    for number, spectrum in enumerate(spectra[1:], 1):
        if spectrum.white_power < SHARED_NOISE:
            variances[number] = max(spectrum.white_power, LEAST_VARIANCE)
    variances[0] = max(1, sum(not noise.is_blank for noise in channels) - float(variances[1:].sum()))
    return FrameNoise(channels, axes * variances.sqrt(), np.stack([WHITE] * len(variances)), warnings)


def _disagreement(assumed: Sequence[Noise], measured: Sequence[Noise]) -> list[str]:
    sds = [(ours.sd, theirs.sd) for ours, theirs in zip(assumed, measured) if not ours.is_blank]
    stated, found = np.median(sds or [(1, 1)], 0)
    if 1 / WRONG_SD < stated / found < WRONG_SD:
        return []
    return [f"the stated noise has an sd of {stated:.3g}, but it measures {found:.3g} in the picture's units"]
